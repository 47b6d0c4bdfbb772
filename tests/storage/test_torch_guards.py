"""Hostile .pth files. `read_bytes` also bounds the memory that each one takes."""

import io
import os
import pickle
import runpy
import struct
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from flowunc import InputError
from flowunc.storage import inert_pickle

writer = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("torch_writer.py"))))
each_format = pytest.mark.parametrize("file_format", ["zip", "legacy"])
VALUES = np.arange(6, dtype=np.float32)
STATE = {"weight": writer.make_tensor(VALUES)}
# Offsets of 32-bit fields in a record of the zip central directory.
COMPRESSED_SIZE_OFFSET, SIZE_OFFSET = 20, 24


def pack_opcodes(opcodes, file_format):
    """Return a checkpoint that runs `opcodes` before it builds a valid state dict."""
    pickled, storages = writer.dump_pickle(STATE, file_format)
    return writer.pack_archive(pickled[:2] + opcodes + pickled[2:], storages, file_format)


def patch_last_zip_entry(data, offset, value):
    patched = bytearray(data)
    struct.pack_into("<I", patched, data.rindex(b"PK\x01\x02") + offset, value)
    return patched


@each_format
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.quick
def test_read_checkpoint_rejects_function_without_invoking_it(
    read_bytes, tmp_path, file_format, protocol
):
    content = {"model": STATE, "extra": writer.Call(os.mkdir, str(tmp_path / "created"))}
    with pytest.raises(InputError, match=r"Python object \w+\.mkdir.*could run code"):
        read_bytes(writer.dump_checkpoint(content, file_format, protocol))
    assert not (tmp_path / "created").exists()


@each_format
def test_read_checkpoint_does_not_import_named_module(
    read_bytes, tmp_path, monkeypatch, file_format
):
    (tmp_path / "payload.py").write_text("run = print")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"Python object payload\.run"):
        read_bytes(pack_opcodes(b"cpayload\nrun\n", file_format))
    assert "payload" not in sys.modules


@each_format
@pytest.mark.parametrize(
    ("opcodes", "message"),
    [
        (pickle.BINUNICODE + struct.pack("<I", 2**31), "expected 2147483648 bytes"),
        (pickle.BINSTRING + struct.pack("<I", 2**30), "expected 1073741824 bytes"),
        (pickle.BINBYTES + struct.pack("<I", 2**31), "expected 2147483648 bytes"),
        (pickle.LONG4 + struct.pack("<I", 2**30), "not enough data"),
        (pickle.BINUNICODE8 + struct.pack("<Q", 2**40), "expected 1099511627776 bytes"),
        (pickle.BINBYTES8 + struct.pack("<Q", 2**40), "expected 1099511627776 bytes"),
        (pickle.BYTEARRAY8 + struct.pack("<Q", 2**40), "expected 1099511627776 bytes"),
        (b"N" + pickle.LONG_BINPUT + struct.pack("<I", 2**30), "memo index 1073741824 exceeds"),
        (pickle.LONG_BINGET + struct.pack("<I", 2**30), "memo index 1073741824 is undefined"),
        (b"Nq\x01h\x00", "memo index 0 is undefined"),
        (b"c" + b"a" * 1000 + b"\nb\n", "no newline"),
        (b"\x8c\x02a\n\x8c\x01b\x93", r"Python object a\\n\.b"),
        (b"NN\x93", "global is not a string"),
        (b"(ios\ngetcwd\n", "unsupported pickle opcode INST"),
        (b"\x82\x01", "unsupported pickle opcode EXT1"),
        (pickle.NEXT_BUFFER, "unsupported pickle opcode NEXT_BUFFER"),
        (b"N)R", "needs a global and a tuple"),
        (b"NNa", "appends to an object of type NoneType"),
        (b"]NNs", "sets items on an object of type list"),
        (b"}(Nu", "key without a value"),
        (b"t", "stack underflow"),
        (b"\xff", "opcode .* unknown"),
    ],
)
def test_read_checkpoint_rejects_malformed_pickle(read_bytes, file_format, opcodes, message):
    with pytest.raises(InputError, match=message):
        read_bytes(pack_opcodes(opcodes, file_format))


@each_format
@pytest.mark.parametrize(
    "opcodes",
    [
        pytest.param(pickle.FRAME + struct.pack("<Q", 2**40), id="huge_frame"),
        pytest.param(b"c__builtin__\nbytearray\nJ\xff\xff\xff\x7f\x85R", id="huge_bytearray"),
        pytest.param(b"cnumpy\nndarray\nJ\xff\xff\xff\x7f\x85R", id="huge_ndarray"),
        pytest.param(b"})" + b"q\x00h\x00\x86" * 200 + b"Ns", id="exponential_key"),
        pytest.param(b"()" + b"q\x00h\x00\x86" * 200 + b"\x91", id="exponential_set_element"),
        pytest.param(b"})" + b"\x85" * 50_000 + b"Ns", id="deep_key"),
        pytest.param(b"]" * 25_000 + b"a" * 24_999, id="deep_list"),
        pytest.param(
            b"ctorch\nSize\nq\x00" + b"h\x00" * 10_000 + b"N" + b"\x85R" * 10_000, id="deep_call"
        ),
        pytest.param(b"]q\x00h\x00a", id="cyclic_list"),
        pytest.param(b"}q\x00\x8c\x05modelh\x00s", id="cyclic_dict"),
    ],
)
def test_read_checkpoint_never_evaluates_expensive_objects(read_bytes, file_format, opcodes):
    data = pack_opcodes(opcodes, file_format)
    arrays = read_bytes(data, max_byte_count=2**19 + 100 * len(data))
    np.testing.assert_array_equal(arrays["weight"], VALUES)


def test_read_checkpoint_limits_opcode_count(read_bytes, monkeypatch):
    monkeypatch.setattr(inert_pickle, "MAX_OPCODE_COUNT", 1000)
    with pytest.raises(InputError, match="over 1,000 opcodes"):
        read_bytes(pack_opcodes(b"}" * 1000, "zip"))


@each_format
@pytest.mark.parametrize(
    ("offset", "shape", "strides", "message"),
    [
        (1, (6,), (1,), "reaches element 6 of a storage of 6"),
        (6, (), (), "reaches element 6 of"),
        (0, (2, 2), (5, 1), "reaches element 6 of"),
        (0, (5,), (2**62,), f"reaches element {2**64} of"),
        (2**62, (1,), (1,), f"reaches element {2**62} of"),
        (-1, (1,), (1,), "invalid offset"),
        (2**64, (1,), (1,), "invalid offset"),
        (5, (2,), (-1,), "invalid shape or invalid strides"),
        (0, (-1,), (1,), "invalid shape"),
        (0, (2.0,), (1,), "invalid shape"),
        (0, (2, 2), (1,), "invalid shape"),
        (0, (1,) * 65, (1,) * 65, "invalid shape"),
        (0, None, (1,), "lacks a storage, an offset, a shape or strides"),
        (0, (2**20, 2**20), (0, 0), r"shape \(1048576, 1048576\), the total exceeds"),
        (0, (2**40, 0, 1, 1), (1, 1, 1, 1), "the total exceeds"),
    ],
)
def test_read_checkpoint_rejects_invalid_view(
    read_bytes, file_format, offset, shape, strides, message
):
    content = {"weight": writer.make_view(writer.Storage(VALUES), offset, shape, strides)}
    with pytest.raises(InputError, match=f"tensor 'weight' .*{message}"):
        read_bytes(writer.dump_checkpoint(content, file_format))


@each_format
def test_allocation_budget_counts_overlapping_windows_in_full(read_bytes, file_format):
    storage = writer.Storage(np.zeros(4000, np.float32))
    content = {"weight": writer.make_view(storage, 0, (2000, 2000), (1, 1))}
    with pytest.raises(InputError, match="the total exceeds"):
        read_bytes(writer.dump_checkpoint(content, file_format))


@each_format
def test_allocation_budget_sums_views_of_one_storage(read_bytes, file_format):
    tensor = writer.make_tensor(np.zeros(2**14, np.uint8))
    content = {f"weight{index}": tensor for index in range(100)}
    with pytest.raises(InputError, match=r"tensor 'weight\d\d' .*, the total exceeds"):
        read_bytes(writer.dump_checkpoint(content, file_format))


@each_format
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"element_count": 2**40}, "storage '0' (has 24 bytes|exceeds the remaining size)"),
        ({"element_count": 5}, "storage of 5 elements|does not have 5 elements"),
        ({"element_count": -1}, "invalid key, size or offset"),
        ({"key": "0" * 65}, "invalid key"),
        ({"key": "../other"}, "no entry 'data/../other'|does not refer to"),
        ({"tag": "module"}, "is not a storage"),
        ({"storage_class": dict}, "builtins.dict is not a storage type"),
    ],
)
def test_read_checkpoint_rejects_invalid_storage(read_bytes, file_format, overrides, message):
    content = {"weight": writer.make_view(writer.Storage(VALUES, **overrides), 0, (6,), (1,))}
    with pytest.raises(InputError, match=message):
        read_bytes(writer.dump_checkpoint(content, file_format))


def wrap_in_parameters(tensor, depth):
    for _ in range(depth):
        tensor = writer.Call("torch._utils._rebuild_parameter", tensor, False, {})
    return tensor


@each_format
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([STATE], "holds no state dict"),
        ({"network": STATE}, "holds no state dict"),
        ({"a\nb": STATE["weight"]}, r"name 'a\\nb' is unprintable"),
        ({"a" * 501: STATE["weight"]}, "over 500 characters"),
        ({"w": wrap_in_parameters(STATE["weight"], 9)}, "nested in 4 or more wrappers"),
        ({"w": wrap_in_parameters(None, 1)}, "invalid arguments for .*_rebuild_parameter"),
        ({"w": writer.Call("torch._utils._rebuild_sparse_tensor")}, "'w' is sparse"),
        (
            {"w": writer.make_view(writer.Storage([True]), 0, (), (), {"neg": True})},
            "boolean and negated",
        ),
    ],
)
def test_read_checkpoint_names_unsupported_content(read_bytes, file_format, content, message):
    with pytest.raises(InputError, match=message):
        read_bytes(writer.dump_checkpoint(content, file_format))


@each_format
def test_read_checkpoint_rejects_every_truncation(read_bytes, file_format):
    data = writer.dump_checkpoint(STATE, file_format)
    for length in range(len(data)):
        with pytest.raises(InputError, match="truncated"):
            read_bytes(data[:length])


def test_read_checkpoint_rejects_highly_compressed_storage(read_bytes):
    content = {"weight": writer.make_view(writer.Storage(np.zeros(2**23, np.uint8)), 0, (1,), (1,))}
    data = writer.pack_zip(*writer.dump_pickle(content, "zip"), zipfile.ZIP_DEFLATED)
    with pytest.raises(InputError, match="zip entry 'archive/data/0', the total exceeds"):
        read_bytes(data)
    with pytest.raises(InputError, match="Bad CRC"):
        read_bytes(patch_last_zip_entry(data, SIZE_OFFSET, 1))


def test_read_checkpoint_rejects_highly_compressed_pickle(read_bytes):
    with pytest.raises(InputError, match="pickle decompresses to 1,000,000 bytes"):
        read_bytes(writer.pack_zip(b"}" * 10**6, {}, zipfile.ZIP_DEFLATED))


@pytest.mark.parametrize(
    ("offset", "message"),
    [(COMPRESSED_SIZE_OFFSET, "larger than the file"), (SIZE_OFFSET, "the total exceeds")],
)
def test_read_checkpoint_does_not_allocate_declared_entry_size(read_bytes, offset, message):
    with pytest.raises(InputError, match=message):
        read_bytes(patch_last_zip_entry(writer.dump_checkpoint(STATE, "zip"), offset, 2**31))


def test_read_checkpoint_verifies_zip_checksum(read_bytes):
    data = writer.dump_checkpoint(STATE, "zip").replace(VALUES.tobytes(), (-VALUES).tobytes())
    with pytest.raises(InputError, match="Bad CRC"):
        read_bytes(data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compression": zipfile.ZIP_BZIP2}, "compression method 12"),
        ({"byte_order": "middle"}, "unknown byte order b'middle'"),
    ],
)
def test_read_checkpoint_names_unsupported_zip_options(read_bytes, options, message):
    with pytest.raises(InputError, match=message):
        read_bytes(writer.pack_zip(*writer.dump_pickle(STATE, "zip"), **options))


def test_read_checkpoint_names_missing_pickle_entry(read_bytes):
    with pytest.raises(InputError, match=r"no entry 'data\.pkl'"):
        read_bytes(writer.dump_checkpoint(STATE, "zip").replace(b"data.pkl", b"data.npy"))


def test_read_checkpoint_rejects_torchscript_archive(read_bytes):
    with zipfile.ZipFile(
        stream := io.BytesIO(writer.dump_checkpoint(STATE, "zip")), "a"
    ) as archive:
        archive.writestr("archive/constants.pkl", pickle.dumps((), 2))
    with pytest.raises(InputError, match="is a TorchScript archive"):
        read_bytes(stream.getvalue())
