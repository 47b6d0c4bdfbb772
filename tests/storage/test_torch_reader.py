"""Valid .pth files, read without PyTorch. tests_torch/ covers those that PyTorch itself writes."""

import argparse
import collections
import datetime
import runpy
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

writer = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("torch_writer.py"))))
each_format = pytest.mark.parametrize("file_format", ["zip", "legacy"])
WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)


def assert_same_arrays(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


@each_format
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict"])
@pytest.mark.quick
def test_read_checkpoint_finds_state_dict_in_training_checkpoint(
    read_bytes, file_format, protocol, key
):
    parameter = writer.Call("torch._utils._rebuild_parameter", writer.make_tensor(WEIGHT), True, {})
    state = collections.OrderedDict(
        {"module._orig_mod.weight": parameter, "module.count": writer.make_tensor(np.int64(7))}
    )
    state["module._extra_state"] = {"version": 1}
    state._metadata = {"": {"version": 1}}
    moments = collections.defaultdict(dict, {0: {"exp_avg": writer.make_tensor(WEIGHT + 1)}})
    content = {
        "optimizer": {"state": moments, "param_groups": [{"betas": (0.9, 0.99), "params": [0]}]},
        key: state,
        "args": argparse.Namespace(output=Path("runs"), sizes={1, 2}, tags=frozenset("ab")),
        "metrics": [np.float64(0.5), np.ones(3), 1j, 2**80, 2**3000, None, range(3)],
        "misc": [b"", b"\xff" * 300, bytearray(3), collections.deque([1]), "\udc80é"],
        "milestones": collections.Counter({10: 1}),
        "time": datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
    }
    arrays = read_bytes(writer.dump_checkpoint(content, file_format, protocol))
    assert_same_arrays(arrays, {"weight": WEIGHT, "count": np.int64(7)})


@each_format
@pytest.mark.quick
def test_read_checkpoint_returns_views_of_one_storage(read_bytes, file_format):
    values = np.arange(12, dtype=np.float32)
    storage = writer.Storage(values)
    content = {
        "transposed": writer.make_view(storage, 0, (4, 3), (1, 4)),
        "stepped": writer.make_view(storage, 5, (3,), (3,)),
        "expanded": writer.make_view(storage, 10, (3, 2), (0, 1)),
        "windows": writer.make_view(storage, 0, (10, 3), (1, 1)),
        "scalar": writer.make_view(storage, 11, (), ()),
        "unit_axis": writer.make_view(storage, 0, (1, 2), (2**63 - 1, 1)),
        "empty": writer.make_view(storage, 99, (0, 2), (2, 1)),
    }
    arrays = read_bytes(writer.dump_checkpoint(content, file_format))
    expected = {
        "transposed": values.reshape(3, 4).T,
        "stepped": values[5::3],
        "expanded": np.tile(values[10:], (3, 1)),
        "windows": np.lib.stride_tricks.sliding_window_view(values, 3),
        "scalar": values[11],
        "unit_axis": values[None, :2],
        "empty": np.empty((0, 2), np.float32),
    }
    assert_same_arrays(arrays, expected)
    assert np.shares_memory(arrays["transposed"], arrays["stepped"])
    assert arrays["transposed"].flags.writeable


@pytest.mark.parametrize("byte_order", ["little", "big"])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_read_checkpoint_supports_each_byte_order_and_compression(
    read_bytes, byte_order, compression
):
    expected = {name: WEIGHT.astype(name) for name in writer.STORAGE_CLASSES}
    expected |= {"complex64": WEIGHT * np.complex64(1 + 2j), "scalar": np.float32(3)}
    content = {name: writer.make_tensor(array) for name, array in expected.items()}
    data = writer.pack_zip(*writer.dump_pickle(content, "zip"), compression, byte_order)
    assert_same_arrays(read_bytes(data), expected)


@each_format
def test_read_checkpoint_applies_lazy_negation_and_conjugation(read_bytes, file_format):
    storage = writer.Storage(np.complex64([1 + 2j]))
    content = {flag: writer.make_view(storage, 0, (), (), {flag: True}) for flag in ("neg", "conj")}
    arrays = read_bytes(writer.dump_checkpoint(content, file_format))
    assert_same_arrays(arrays, {"neg": np.complex64(-1 - 2j), "conj": np.complex64(1 - 2j)})


def test_read_checkpoint_supports_pytorch_0_3_on_python_2(read_bytes):
    storage = writer.Storage(WEIGHT, view=("1", 2, 4))
    tensor = writer.Call("torch._utils._rebuild_tensor", storage, 1, (3,), (1,))
    content = writer.Call(collections.OrderedDict, [["weight", tensor]])
    data = writer.dump_checkpoint(content, "legacy")
    with_byte_string = data.replace(b"X\x06\x00\x00\x00weight", b"U\x06weight")
    assert with_byte_string != data
    assert_same_arrays(read_bytes(with_byte_string), {"weight": WEIGHT[1]})


@each_format
def test_read_checkpoint_skips_storages_outside_state_dict(read_bytes, file_format):
    content = {
        "optimizer": writer.make_tensor(np.zeros(2**20, np.float32)),
        "model": {"weight": writer.make_tensor(WEIGHT)},
    }
    arrays = read_bytes(writer.dump_checkpoint(content, file_format), max_byte_count=2**19)
    assert_same_arrays(arrays, {"weight": WEIGHT})


@each_format
def test_read_checkpoint_accepts_tensor_tied_twelve_times(read_bytes, file_format):
    tensor = writer.make_tensor(np.ones(2**20, np.float32))
    content = {f"blocks.{index}.weight": tensor for index in range(12)}
    assert len(read_bytes(writer.dump_checkpoint(content, file_format), 3 * 2**22)) == 12
