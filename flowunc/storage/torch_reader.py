"""A reader for the files of `torch.save` that needs no PyTorch and runs no code from the file.

Both file formats hold a pickle and the storages that it refers to. `read_archive` opens the
archive, finds the tensor records in the parsed pickle, and creates a NumPy array for each. An
`AllocationBudget` bounds the memory in proportion to the file's size.
"""

import io
import math
import struct
import sys
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any, NamedTuple, TypeGuard

import jax.numpy as jnp  # noqa: F401  Registers bfloat16 and the other extended dtypes with NumPy.
import numpy as np

from flowunc.errors import InputError
from flowunc.storage import torch_globals
from flowunc.storage.inert_pickle import Call, Global, PersistentId, parse_pickle
from flowunc.storage.torch_globals import (
    ALLOWED_GLOBALS,
    MAPPING_CLASSES,
    STORAGE_TYPES,
    StorageType,
)

# One-byte elements grow 4 times as float32. The rest allows for tied weights and compression.
MAX_EXPANSION_RATIO = 16
BASE_BYTE_COUNT = 2**22

# zipfile raises RuntimeError for encryption and unknown features, and OSError for a bad offset.
FORMAT_ERRORS = (
    *(ValueError, EOFError, OverflowError, OSError, RuntimeError),
    *(struct.error, zipfile.BadZipFile, zlib.error),
)
_ZIP_SIGNATURE = b"PK\x03\x04"
_LEGACY_MAGIC_NUMBER, _LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001
_MAX_KEY_LENGTH = 64
# Parsed objects are far larger than their opcodes, so a pickle's size may exceed its file's
# size by at most this many bytes.
_MAX_PICKLE_EXCESS = 2**18
_MAX_RANK = 64  # NumPy's limit.
_MAX_WRAPPER_DEPTH = 4
_ARRAY_HEADER_SIZE = 128  # Bytes, and 16 more for each axis.
_MAX_NAME_LENGTH = 500
_STATE_DICT_KEYS = "state_dict", "model", "model_state_dict"
# Where Lightning and training scripts store the arguments of the network.
_OPTION_KEYS = "hyper_parameters", "hparams", "args", "config", "cfg"


class Checkpoint(NamedTuple):
    """The arrays of a third-party checkpoint, and the scalar training options stored with them."""

    state_dict: dict[str, np.ndarray]
    options: dict[str, bool | int | float]


class AllocationBudget:
    """A bound on the memory that a checkpoint may expand to, in proportion to its size."""

    def __init__(self, file_size: int) -> None:
        self.file_size = file_size
        self._limit = MAX_EXPANSION_RATIO * file_size + BASE_BYTE_COUNT
        self._reserved = 0

    def reserve_bytes(self, byte_count: int, description: str) -> None:
        """Call before allocating `byte_count` bytes for the object that `description` names."""
        self._reserved += byte_count
        if self._reserved > self._limit:
            raise InputError(
                f"with {description}, the total exceeds {self._limit:,} bytes, the limit for a "
                f"file of {self.file_size:,} bytes; save it uncompressed, with each tensor cloned"
            )


class _Archive(NamedTuple):
    root: Any  # From `parse_pickle`.
    read_storage: Callable[[str], bytes]  # By key, while the file is open.
    byte_order: str  # As in `sys.byteorder`.


class _StorageReference(NamedTuple):
    key: str
    storage_type: StorageType
    element_count: int
    element_offset: int  # Not 0 only for the storage views that PyTorch wrote before 0.4.

    @property
    def byte_count(self) -> int:
        return self.element_count * self.storage_type.element_size


def is_torch_archive(header: bytes) -> bool:
    """Whether a file whose first 64 bytes are `header` has either format."""
    magic_number = _LEGACY_MAGIC_NUMBER.to_bytes(10, "little")
    return header.startswith(_ZIP_SIGNATURE) or (header[:1] == b"\x80" and magic_number in header)


def read_archive(file: IO[bytes], budget: AllocationBudget) -> Checkpoint:
    """Returns the tensors of the file's state dict, in their stored dtypes, and its options.

    Raises:
        InputError: If the file has no state dict, names a global that is not allowed, or exceeds
            `budget`. A malformed file raises one of `FORMAT_ERRORS`.
    """
    archive = _open_archive(file, budget)
    reader = _TensorReader(archive, budget)
    records = _find_tensor_records(archive.root)
    state_dict = {name: reader.read_tensor(name, record) for name, record in records.items()}
    return Checkpoint(state_dict, _find_options(archive.root))


def _open_archive(file: IO[bytes], budget: AllocationBudget) -> _Archive:
    file.seek(0)
    is_zip = file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
    file.seek(0)
    return _open_zip(file, budget) if is_zip else _open_legacy(file, budget)


def _is_size(value: Any) -> bool:
    """Whether `value` is a non-negative int64, so that arithmetic on it takes constant time."""
    return type(value) is int and 0 <= value < 2**63


def _parse_storage_reference(persistent_id: Any) -> _StorageReference:
    match persistent_id:
        case tuple(("storage", Global(name), str(key), _, element_count)):
            offset = 0
        case tuple(("storage", Global(name), str(key), _, element_count, None)):
            offset = 0
        case tuple(("storage", Global(name), str(key), _, element_count, (_, offset, _))):
            pass
        case _:
            raise ValueError("a persistent ID of the pickle is not a storage")
    if name not in STORAGE_TYPES:
        raise ValueError(f"{name} is not a storage type")
    if len(key) > _MAX_KEY_LENGTH or not (_is_size(element_count) and _is_size(offset)):
        raise ValueError("a storage has an invalid key, size or offset")
    return _StorageReference(key, STORAGE_TYPES[name], element_count, offset)


def _open_zip(file: IO[bytes], budget: AllocationBudget) -> _Archive:
    archive = zipfile.ZipFile(file)
    # The one top-level directory is named after the file as it was saved.
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "constants.pkl" in entries:
        raise InputError("is a TorchScript archive, which holds code; save `model.state_dict()`")

    def read_entry(name: str) -> bytes:
        if name not in entries:
            raise ValueError(f"the zip archive has no entry {name!r}")
        return _read_zip_entry(archive, entries[name], budget)

    if "data.pkl" in entries:
        size = entries["data.pkl"].file_size
        if size > budget.file_size + _MAX_PICKLE_EXCESS:
            raise InputError(
                f"its pickle decompresses to {size:,} bytes, too many for a file of "
                f"{budget.file_size:,} bytes; save it uncompressed"
            )
    root, _ = parse_pickle(io.BytesIO(read_entry("data.pkl")), ALLOWED_GLOBALS)
    byte_order = read_entry("byteorder") if "byteorder" in entries else b"little"
    if byte_order not in (b"little", b"big"):
        raise ValueError(f"unknown byte order {byte_order[:20]!r}")
    return _Archive(root, lambda key: read_entry(f"data/{key}"), byte_order.decode())


def _read_zip_entry(
    archive: zipfile.ZipFile, entry: zipfile.ZipInfo, budget: AllocationBudget
) -> bytes:
    description = f"zip entry {entry.filename[-100:]!r}"
    # For the other methods, zipfile does not bound the size of a decompressed chunk.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(
            f"{description} has compression method {entry.compress_type}; "
            "flowunc reads only stored and deflated entries"
        )
    if entry.compress_size > budget.file_size:
        raise ValueError(f"{description} is larger than the file")
    # Entries can overlap, so the input counts as well as the output.
    budget.reserve_bytes(max(entry.file_size, entry.compress_size), description)
    if entry.CRC == 0:  # Written after `torch.serialization.set_crc32_options(False)`.
        del entry.CRC
    with archive.open(entry) as stream:
        return stream.read(entry.file_size)


def _open_legacy(file: IO[bytes], budget: AllocationBudget) -> _Archive:
    """Five pickles, then each storage's element count and data, little-endian on every host."""
    magic_number, version, _system_info = (parse_pickle(file, ())[0] for _ in range(3))
    if (magic_number, version) != (_LEGACY_MAGIC_NUMBER, _LEGACY_VERSION):
        raise ValueError("unknown magic number or format version")
    root, persistent_ids = parse_pickle(file, ALLOWED_GLOBALS)
    references = {x.key: x for x in map(_parse_storage_reference, persistent_ids)}
    keys, _ = parse_pickle(file, ())
    if not isinstance(keys, list):
        raise ValueError("the list of storage keys is missing")

    positions = {}
    for key in keys:
        if not isinstance(key, str) or key not in references:
            raise ValueError("the file lists a storage that its pickle does not refer to")
        reference, header = references[key], file.read(8)
        positions[key] = file.tell()
        if len(header) < 8 or positions[key] + reference.byte_count > budget.file_size:
            raise ValueError(f"storage {key!r} exceeds the remaining size of the file")
        if int.from_bytes(header, "little") != reference.element_count:
            raise ValueError(f"storage {key!r} does not have {reference.element_count} elements")
        file.seek(reference.byte_count, io.SEEK_CUR)

    def read_storage(key: str) -> bytes:
        if key not in positions:
            raise ValueError(f"the file has no data for storage {key!r}")
        budget.reserve_bytes(references[key].byte_count, f"storage {key!r}")
        file.seek(positions[key])
        return file.read(references[key].byte_count)

    return _Archive(root, read_storage, "little")


class _TensorView(NamedTuple):
    storage: _StorageReference
    dtype: np.dtype
    offset: int  # In elements, as the strides are.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_negated: bool  # PyTorch applies these two lazily.
    is_conjugated: bool


def _find_tensor_records(root: Any) -> dict[str, Call]:
    root_items = _get_mapping_items(root) or {}
    candidates = (_get_mapping_items(root_items.get(name)) for name in _STATE_DICT_KEYS)
    state = next((items for items in candidates if items is not None), root_items)
    records = {name: value for name, value in state.items() if _is_tensor(value)}
    if not records:
        raise InputError(f"holds no state dict, at its root or under one of {_STATE_DICT_KEYS}")
    for name in records:
        if len(name) > _MAX_NAME_LENGTH or not name.isprintable():  # Error messages quote names.
            raise InputError(
                f"tensor name {name[:50]!r} is unprintable or over {_MAX_NAME_LENGTH} characters"
            )
    return records


def _find_options(root: Any) -> dict[str, bool | int | float]:
    options: dict[str, Any] = {}
    for record in map((_get_mapping_items(root) or {}).get, _OPTION_KEYS):
        options |= record.items if isinstance(record, Call) else _get_mapping_items(record) or {}
    return {name: x for name, x in options.items() if isinstance(x, int | float) and abs(x) < 2**63}


def _get_mapping_items(record: Any) -> dict[str, Any] | None:
    """Returns the items with string keys, or None if `record` is not a mapping."""
    if isinstance(record, dict):
        return record
    if not (isinstance(record, Call) and record.function in MAPPING_CLASSES):
        return None
    items = {}
    match record.arguments:
        case (list(pairs),):  # Python 2 pickles an OrderedDict's items as its argument.
            for pair in pairs:
                match pair:
                    case str(key), value:
                        items[key] = value
    return items | record.items


def _is_tensor(record: Any) -> TypeGuard[Call]:
    return isinstance(record, Call) and record.function in torch_globals.TENSOR_FUNCTIONS


class _TensorReader:
    """Reads each storage once, so that tensors share memory as they did when saved."""

    def __init__(self, archive: _Archive, budget: AllocationBudget) -> None:
        self._archive = archive
        self._budget = budget
        self._buffers: dict[str, np.ndarray] = {}

    def read_tensor(self, name: str, record: Call) -> np.ndarray:
        """Returns the tensor in its stored dtype. A malformed `record` raises `ValueError`."""
        view = _parse_view(name, _unwrap_tensor(name, record))
        self._budget.reserve_bytes(
            _estimate_copy_size(view), f"tensor {name!r} of shape {view.shape}"
        )
        if 0 in view.shape:
            return np.empty(view.shape, view.dtype)
        array = _create_view(name, view, self._read_buffer(view.storage.key))
        if self._archive.byte_order != sys.byteorder:
            array = _swap_bytes(array)
        if view.is_conjugated:
            array = np.asarray(np.conjugate(array))
        return np.asarray(np.negative(array)) if view.is_negated else array

    def _read_buffer(self, key: str) -> np.ndarray:
        if key not in self._buffers:
            # Copied so that it is writable and aligned.
            self._buffers[key] = np.frombuffer(self._archive.read_storage(key), np.uint8).copy()
        return self._buffers[key]


def _unwrap_tensor(name: str, record: Call) -> Call:
    """Strips `nn.Parameter`, Python attributes and the device from around a dense tensor."""
    for _ in range(_MAX_WRAPPER_DEPTH):
        if tensor_type := torch_globals.UNSUPPORTED_TENSOR_TYPES.get(record.function):
            raise InputError(f"holds tensors that are not plain arrays ({name!r} is {tensor_type})")
        match record.function, record.arguments:
            case torch_globals.REBUILD_WITH_ATTRIBUTES, (Global(function), _, tuple(arguments), _):
                record = Call(function, arguments)
            case function, (Call() as wrapped, *_) if function in torch_globals.TENSOR_WRAPPERS:
                record = wrapped
            case _:
                return record
    raise ValueError(f"tensor {name!r} is nested in {_MAX_WRAPPER_DEPTH} or more wrappers")


def _parse_view(name: str, record: Call) -> _TensorView:
    dtype_name: str | None = None
    flags: dict[str, Any] = {}
    # The slice bounds the copy; a longer tail matches no pattern.
    match record.function, record.arguments[4:9]:
        case (torch_globals.REBUILD_V1, ()) | (torch_globals.REBUILD_V2, (_, _) | (_, _, None)):
            pass
        case torch_globals.REBUILD_V2, (_, _, dict(flags)):
            pass
        case torch_globals.REBUILD_V3, (_, _, Global(dtype_name)):
            pass
        case torch_globals.REBUILD_V3, (_, _, Global(dtype_name), dict(flags)):
            pass
        case _:
            raise ValueError(f"tensor {name!r} has invalid arguments for {record.function}")
    match record.arguments[:4]:
        case PersistentId(persistent_id), offset, tuple(shape), tuple(strides):
            storage = _parse_storage_reference(persistent_id)
        case _:
            raise ValueError(f"tensor {name!r} lacks a storage, an offset, a shape or strides")
    if not (len(shape) == len(strides) <= _MAX_RANK and all(map(_is_size, (*shape, *strides)))):
        raise ValueError(f"tensor {name!r} has an invalid shape or invalid strides")
    if not _is_size(offset):
        raise ValueError(f"tensor {name!r} has an invalid offset")
    dtype = _get_dtype(name, (dtype_name or storage.storage_type.dtype_name).removeprefix("torch."))
    is_negated = flags.get("neg") is True
    if is_negated and dtype == np.bool:
        raise ValueError(f"tensor {name!r} is boolean and negated")
    is_conjugated = flags.get("conj") is True and _is_complex(dtype)
    offset += storage.element_offset
    return _TensorView(storage, dtype, offset, shape, strides, is_negated, is_conjugated)


def _get_dtype(name: str, dtype_name: str) -> np.dtype:
    # Older releases of ml_dtypes lack some of the names.
    if dtype_name not in torch_globals.ARRAY_DTYPE_NAMES or dtype_name not in np.sctypeDict:
        raise InputError(f"tensor {name!r} has the dtype {dtype_name}, which NumPy lacks")
    return np.dtype(dtype_name)


def _is_complex(dtype: np.dtype) -> bool:
    return "complex" in dtype.name  # The extended dtypes' `kind` does not tell.


def _estimate_copy_size(view: _TensorView) -> int:
    """In bytes. A view is free, but the converters copy each one to contiguous float32."""
    # An empty axis counts as 1, because converters also allocate by the length of one axis.
    element_count = math.prod(max(length, 1) for length in view.shape)
    return element_count * max(view.dtype.itemsize, 4) + _ARRAY_HEADER_SIZE + 16 * len(view.shape)


def _create_view(name: str, view: _TensorView, buffer: np.ndarray) -> np.ndarray:
    if buffer.size < view.storage.byte_count:
        raise ValueError(
            f"storage {view.storage.key!r} has {buffer.size} bytes, not {view.storage.byte_count}"
        )
    axes, item_size = list(zip(view.shape, view.strides, strict=True)), view.dtype.itemsize
    last_index = view.offset + sum((length - 1) * stride for length, stride in axes)
    if (last_index + 1) * item_size > view.storage.byte_count:
        raise ValueError(
            f"tensor {name!r} reaches element {last_index} of a storage of "
            f"{view.storage.byte_count // item_size} elements"
        )
    # The stride of an axis of length 1 is arbitrary, and could overflow.
    strides = [stride * item_size if length > 1 else 0 for length, stride in axes]
    return np.ndarray(view.shape, view.dtype, buffer, view.offset * item_size, strides)


def _swap_bytes(array: np.ndarray) -> np.ndarray:
    swapped = array.copy(order="C")
    word_size = array.itemsize // 2 if _is_complex(array.dtype) else array.itemsize
    swapped.reshape(-1).view(f"u{word_size}").byteswap(inplace=True)
    return swapped
