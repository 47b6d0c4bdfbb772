"""Arrays in .npy, .npz, PFM, HDF5 and PNG files. Headers are validated before allocation."""

import abc
import io
import math
import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import IO

import numpy as np

from flowunc.data.images import StoredImage, apply_orientation, read_stored_image
from flowunc.data.labels import MASK_NAMES, convert_to_float32, merge_masks
from flowunc.errors import InputError, require_library, wrap_parse_errors
from flowunc.filesystem import read_bytes
from flowunc.limits import MAX_PIXELS

MAX_ELEMENTS = 3 * MAX_PIXELS
# Scored together with the prediction that is stored beside them.
UNCERTAINTY_KEYS = "expected_error", "uncertainty", "radius_90"
_NPY_HEADER_BYTES = 2**14  # NumPy rejects longer headers too, but only after reading them.
_INVALID_NPZ_TEXT = "not an .npz file, or truncated"
_INVALID_HDF5_TEXT = "not an HDF5 file, or truncated"


def check_header_shape(
    path: Path, shape: tuple[int, ...], item_size: int, payload_bytes: int | None
) -> None:
    """Rejects a shape that is empty, too large, or inconsistent with `payload_bytes`."""
    element_count = math.prod(shape)
    if min(shape, default=1) < 1 or element_count > MAX_ELEMENTS:
        raise InputError(f"{path}: the header declares shape {shape}, which is empty or too large")
    if payload_bytes is not None and payload_bytes != element_count * item_size:
        raise InputError(
            f"{path}: truncated or corrupt: shape {shape} requires "
            f"{element_count * item_size:,} bytes, got {payload_bytes:,}"
        )


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype, int]:
    """Returns the shape, the dtype and the byte offset of the data."""
    header, npy = io.BytesIO(file.read(_NPY_HEADER_BYTES)), np.lib.format
    is_version_1 = npy.read_magic(header) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, _, dtype = read_header(header)
    return shape, dtype, header.tell()


def _read_npy_array(path: Path, file: IO[bytes], file_size: int) -> np.ndarray:
    shape, dtype, offset = _read_npy_header(file)
    if dtype.kind not in "biuf":
        raise InputError(
            f"{path}: expected a numeric dtype, got {dtype}; pickled objects are never loaded"
        )
    check_header_shape(path, shape, dtype.itemsize, file_size - offset)
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def move_channels_last(stored: np.ndarray, channels: int) -> np.ndarray:
    """Returns (H, W, C), detecting a channels-first layout and a batch of one from the shape."""
    array = stored[0] if stored.ndim == 4 and len(stored) == 1 else stored
    if array.ndim == 3 and len(array) == channels and array.shape[-1] > channels + 1:
        return np.moveaxis(array, 0, -1)
    return array


def encode_npy(array: np.ndarray) -> bytes:
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def encode_npz(key: str, array: np.ndarray) -> bytes:
    np.savez(buffer := io.BytesIO(), **{key: array})  # type: ignore[arg-type]
    return buffer.getvalue()


def read_npy(path: Path) -> np.ndarray:
    content = read_bytes(path)
    with wrap_parse_errors(path, "not a .npy file, or truncated"):
        return _read_npy_array(path, io.BytesIO(content), len(content))


class Archive(abc.ABC):
    """A file of named arrays that are decoded lazily. `shapes` maps each key to its shape."""

    path: Path
    shapes: dict[str, tuple[int, ...]]

    @abc.abstractmethod
    def __getitem__(self, key: str) -> np.ndarray: ...

    def find_key(self, preferred_keys: tuple[str, ...], rank: int) -> str:
        """Returns the first of `preferred_keys`, or else the only array of `rank` but for masks."""
        key_matches = [key for key in preferred_keys if key in self.shapes]
        rank_matches = [
            key
            for key, shape in self.shapes.items()
            if rank in (len(shape), sum(size != 1 for size in shape))
        ]
        if len(self.shapes) > 1:
            rank_matches = [key for key in rank_matches if key.lower() not in MASK_NAMES]
        if not key_matches and len(rank_matches) != 1:
            raise InputError(
                f"{self.path}: expected an array named {' or '.join(map(repr, preferred_keys))}, "
                f"got {self.shapes}"
            )
        return (key_matches or rank_matches)[0]

    def read_mask(self, size: tuple[int, ...]) -> np.ndarray | None:
        """Returns the validity mask, of shape `size`, or None if the file has none."""
        masks = {key: self[key] for key in self.shapes if key.lower() in MASK_NAMES}
        return merge_masks(masks, size, self.path)

    def mask_field(self, key: str, field: np.ndarray, ignore: Collection[str] = ()) -> np.ndarray:
        """Returns `field`, the float (H, W, ...) form of the array `key`, with NaN where invalid.

        Raises:
            InputError: if an array that is not in `ignore` could be a mask under another name.
        """
        mask = self.read_mask(field.shape[:2])
        # Beside a mask, a second vector field, such as the backward flow, is not ambiguous.
        mask_sizes = {math.prod(field.shape[:2]), *([field.size] if mask is None else [])}
        unused_keys = [
            other
            for other, shape in self.shapes.items()
            if shape
            and math.prod(shape) in mask_sizes
            and other not in (key, *UNCERTAINTY_KEYS, *ignore)
            and other.lower() not in MASK_NAMES
        ]
        if unused_keys:
            raise InputError(
                f"{self.path}: {' and '.join(map(repr, unused_keys))} would be ignored, despite "
                f"having the size of {key!r}. Name a mask 'valid', positive at valid pixels, and "
                "save other arrays in a separate file"
            )
        if mask is not None:
            field[~mask] = np.nan
        return field


class NpzArchive(Archive):
    def __init__(self, path: Path) -> None:
        self.path = path
        with wrap_parse_errors(path, _INVALID_NPZ_TEXT):
            self._archive = zipfile.ZipFile(io.BytesIO(read_bytes(path)))
            # `zipfile` decompresses the other methods with no memory limit.
            methods = {member.compress_type for member in self._archive.infolist()}
            if methods - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
                raise ValueError("it uses a compression method that NumPy does not write")
            self.shapes = {
                member.removesuffix(".npy"): _read_npy_header(self._archive.open(member))[0]
                for member in self._archive.namelist()
                if member.endswith(".npy")
            }

    def __getitem__(self, key: str) -> np.ndarray:
        member = self._archive.getinfo(f"{key}.npy")
        with wrap_parse_errors(self.path, _INVALID_NPZ_TEXT), self._archive.open(member) as file:
            return _read_npy_array(self.path, file, member.file_size)


class Hdf5Archive(Archive):
    def __init__(self, path: Path) -> None:
        with require_library("h5py", f"{path}: reading an HDF5 file"):
            import h5py

        self.path, self._content = path, read_bytes(path)
        with (
            wrap_parse_errors(path, _INVALID_HDF5_TEXT),
            h5py.File(io.BytesIO(self._content)) as file,
        ):
            keys: list[str] = []
            file.visit(keys.append)  # It follows only hard links, which stay within the file.
            self.shapes = dict.fromkeys(file, ()) | {
                key: getattr(file[key], "shape", None) or () for key in keys
            }

    def __getitem__(self, key: str) -> np.ndarray:
        import h5py

        path, content = self.path, io.BytesIO(self._content)
        with wrap_parse_errors(path, _INVALID_HDF5_TEXT), h5py.File(content) as file:
            # Links and external storage would read other files.
            stored = file[key] if isinstance(file.get(key, getlink=True), h5py.HardLink) else None
            if not isinstance(stored, h5py.Dataset) or stored.external or stored.is_virtual:
                raise InputError(f"{path}: expected an array named {key!r}, got {list(file)}")
            if stored.dtype.kind not in "biuf":
                raise InputError(f"{path}: expected a numeric dtype, got {stored.dtype}")
            for shape in (stored.shape, stored.chunks or ()):
                check_header_shape(path, shape, stored.dtype.itemsize, None)
            if not stored.id.get_storage_size():
                raise InputError(f"{path}: the array {key!r} was never written")
            return np.asarray(stored)


def read_pfm(path: Path) -> np.ndarray:
    """Returns (H, W, 1 or 3), top row first. As in flow datasets, the scale is not applied."""
    content = read_bytes(path)
    header = re.match(
        rb"P([Ff])\s+(\d{1,20})\s+(\d{1,20})\s+([-+]?)[\d.][\d.eE+-]*(?: *\r?\n| )", content
    )
    if not header:
        raise InputError(f"{path}: not a PFM file")
    shape = int(header[3]), int(header[2]), 3 if header[1] == b"F" else 1
    check_header_shape(path, shape, 4, len(content) - header.end())
    dtype = "<f4" if header[4] == b"-" else ">f4"
    return np.frombuffer(content, dtype, offset=header.end()).reshape(shape)[::-1]


def read_vector_image(path: Path) -> np.ndarray:
    """Returns the (H, W, C) samples, in RGB order, of an image that stores flow or normals."""
    image = read_stored_image(path)
    if image.orientation != 1:
        raise InputError(
            f"{path}: has EXIF orientation {image.orientation}, which does not say whether its "
            "vectors rotate with its pixels; save it upright, without the tag"
        )
    return image.samples


def convert_scalar_image(path: Path, image: StoredImage) -> np.ndarray:
    """Returns a greyscale image as upright float32 (H, W), with NaN where it is transparent."""
    samples = apply_orientation(image.samples, image.orientation)
    has_alpha = samples.shape[-1] in (2, 4)
    values = convert_to_float32(
        extract_grey_channel(path, samples[..., :-1] if has_alpha else samples)
    )
    return np.where(samples[..., -1] == 0, np.float32("nan"), values) if has_alpha else values


def extract_grey_channel(path: Path, image: np.ndarray) -> np.ndarray:
    if not all(
        np.array_equal(image[..., 0], image[..., channel], equal_nan=True)
        for channel in range(1, image.shape[-1])
    ):
        raise InputError(
            f"{path}: is in colour, but a map has one value per pixel; save it as greyscale"
        )
    return image[..., 0]


def convert_to_plane(path: Path, values: np.ndarray, *, keep_float16: bool = False) -> np.ndarray:
    """Returns a float32 (H, W) copy, without any batch or channel axis of length one.

    `keep_float16` leaves that cast to the caller's compiled code, because NumPy's is slow.
    """
    plane = values if values.ndim == 2 else values.squeeze()
    if plane.ndim != 2:
        raise InputError(f"{path}: has shape {values.shape}; expected one value per pixel, (H, W)")
    dtype = np.float16 if keep_float16 and plane.dtype == np.float16 else np.float32
    with np.errstate(over="ignore"):
        return np.array(plane, dtype, order="C")
