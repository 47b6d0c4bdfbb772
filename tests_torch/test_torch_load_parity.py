"""`read_checkpoint` against `torch.load`, bit for bit, on files that these tests write."""

import collections
import io
import itertools
import runpy
import sys
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from torch import _weights_only_unpickler

from flowunc import InputError
from flowunc.storage.state_dict import read_checkpoint
from flowunc.storage.torch_globals import ALLOWED_GLOBALS

each_format = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
# These two private tables make the tests fail when a release of PyTorch adds a dtype.
TYPED_STORAGE_DTYPES = set(torch.storage._dtype_to_storage_type_map())
DTYPES = sorted(TYPED_STORAGE_DTYPES | torch.storage._new_dtypes(), key=str)
QUANTIZED_DTYPES = [x for x in DTYPES if str(x).startswith("torch.q")]
PACKED_DTYPES = [x for x in DTYPES if str(x).startswith(("torch.bits", "torch.float4"))]
ARRAY_DTYPES = [x for x in DTYPES if x not in QUANTIZED_DTYPES + PACKED_DTYPES]


@pytest.fixture
def save_file(tmp_path):
    def save_checkpoint(content, is_zip=True, **options):
        path = tmp_path / "checkpoint.pth"
        torch.save(content, path, _use_new_zipfile_serialization=is_zip, **options)
        return path

    return save_checkpoint


def load_reference(path):
    return torch.load(path, map_location="cpu", weights_only=False)


def make_random_tensor(dtype, element_count):
    """Random bit patterns, which include NaNs and subnormals."""
    generator = torch.Generator().manual_seed(0)
    shape, limit = (element_count * dtype.itemsize,), 2 if dtype == torch.bool else 256
    return torch.randint(limit, shape, dtype=torch.uint8, generator=generator).view(dtype)


def make_views(base):
    block = base.view(2, 3, 4, 5)
    views = {
        "contiguous": block,
        "tied": block,
        "stepped": block[1:, ::2, 1:3, ::3],
        "expanded": block[:, :1, 2].expand(3, 2, 4, 5),
        "windows": base.unfold(0, 7, 2),
        "diagonal": block.diagonal(0, 2, 3),
        "scalar": base[-1],
        "empty": block[:, :0],
        "empty_storage": base[:0].clone(),
        "separate_storage": base[:9].clone(),
    }
    views |= {f"permuted{x}": block.permute(x) for x in itertools.permutations(range(4))}
    random = Random(0)
    for index in range(20):
        shape = [random.randint(1, 4) for _ in range(random.randint(1, 4))]
        strides = [random.randint(0, 8) for _ in shape]
        views[f"random{index}"] = base.as_strided(shape, strides, random.randint(0, 20))
    return views


def assert_same_tensors(arrays, tensors):
    assert list(arrays) == list(tensors)
    for name, tensor in tensors.items():
        assert (f"torch.{arrays[name].dtype}", arrays[name].shape) == (
            str(tensor.dtype),
            tensor.shape,
        )
        flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).view(-1)
        expected = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        assert arrays[name].tobytes() == expected, name


@each_format
@pytest.mark.parametrize("dtype", ARRAY_DTYPES, ids=str)
def test_read_checkpoint_preserves_dtypes_strides_and_shared_storage(save_file, dtype, is_zip):
    views = make_views(make_random_tensor(dtype, 120))
    path = save_file(views, is_zip)
    # PyTorch writes the newer dtypes in the older format, but cannot read them back.
    expected = load_reference(path) if is_zip or dtype in TYPED_STORAGE_DTYPES else views
    arrays = read_checkpoint(path)
    assert_same_tensors(arrays, expected)
    for name, tensor in expected.items():
        if tensor.numel():
            for axis in np.flatnonzero(np.array(tensor.shape) > 1):
                assert arrays[name].strides[axis] == tensor.stride(axis) * dtype.itemsize, name
            is_shared = tensor.untyped_storage() is expected["contiguous"].untyped_storage()
            assert np.shares_memory(arrays[name], arrays["contiguous"]) == is_shared, name


@pytest.mark.parametrize("dtype", ARRAY_DTYPES, ids=str)
def test_read_checkpoint_preserves_numeric_values(save_file, dtype):
    tensor = torch.tensor([0.5, 1, 2, 64]) * (1 + 2j if dtype.is_complex else 1)
    path = save_file({"weight": tensor.to(dtype)})
    expected = load_reference(path)["weight"].to(torch.complex64 if dtype.is_complex else float)
    actual = read_checkpoint(path)["weight"].astype(expected.numpy().dtype)
    np.testing.assert_array_equal(actual, expected)


@each_format
@pytest.mark.parametrize("dtype", PACKED_DTYPES, ids=str)
def test_read_checkpoint_rejects_packed_dtype_by_name(save_file, dtype, is_zip):
    with pytest.raises(InputError, match=f"has the dtype {str(dtype).removeprefix('torch.')},"):
        read_checkpoint(save_file({"weight": make_random_tensor(dtype, 4)}, is_zip))


@each_format
@pytest.mark.parametrize("tensor_type", ["sparse", "nested", "meta", *QUANTIZED_DTYPES], ids=str)
@pytest.mark.filterwarnings("ignore")  # PyTorch marks several types as deprecated or prototypes.
def test_read_checkpoint_rejects_special_tensors_only_in_state_dict(save_file, tensor_type, is_zip):
    match tensor_type:
        case "sparse":
            tensor = torch.eye(3).to_sparse()
        case "nested":
            tensor = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
        case "meta":
            tensor = torch.ones(3, device="meta")
        case dtype:
            tensor, tensor_type = (
                torch.quantize_per_tensor(torch.ones(8), 0.5, 0, dtype),
                "quantized",
            )
    state = {"weight": torch.arange(3.0)}
    path = save_file({"extra": tensor, "model": state}, is_zip)
    assert_same_tensors(read_checkpoint(path), state)
    with pytest.raises(InputError, match=f"not plain arrays .'extra' is .*{tensor_type}"):
        read_checkpoint(save_file({"extra": tensor}, is_zip))


@each_format
def test_read_checkpoint_handles_parameters_attributes_and_lazy_flags(save_file, is_zip):
    values = torch.tensor([1 + 2j, 3 - 4j])
    tensors = {
        "parameter": torch.nn.Parameter(torch.arange(3.0)),
        "annotated_parameter": torch.nn.Parameter(torch.arange(4.0)),
        "annotated": torch.arange(5.0),
        "buffer": torch.nn.Buffer(torch.arange(6.0)),
        "conjugated": values.conj(),
        "negated": values.clone()._neg_view(),
    }
    tensors["annotated"].note = tensors["annotated_parameter"].note = "text"
    path = save_file(tensors, is_zip)
    assert_same_tensors(read_checkpoint(path), load_reference(path))


@each_format
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_read_checkpoint_reads_cuda_training_checkpoint(save_file, monkeypatch, protocol, is_zip):
    network = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3))
    optimizer = torch.optim.AdamW(network.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
    network(torch.rand(2, 2, 4, 4)).square().sum().backward()
    optimizer.step()
    content = {
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "state_dict": torch.nn.DataParallel(network).state_dict(),
        "random_states": [torch.get_rng_state(), np.random.RandomState(0).get_state()],
        "settings": [torch.device("cuda"), torch.float16, torch.Size([2]), Path("runs")],
        "best_error": np.float32(0.5),
    }
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
    path = save_file(content, is_zip, pickle_protocol=protocol)
    assert b"cuda:0" in path.read_bytes()
    state = load_reference(path)["state_dict"]
    expected = {name.removeprefix("module."): tensor for name, tensor in state.items()}
    assert_same_tensors(read_checkpoint(path), expected)


@pytest.mark.parametrize("dtype", [x for x in ARRAY_DTYPES if x in TYPED_STORAGE_DTYPES], ids=str)
def test_read_checkpoint_reads_big_endian_file(save_file, monkeypatch, dtype):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "byteorder", "big")
        path = save_file(make_views(make_random_tensor(dtype, 120)))
    assert_same_tensors(read_checkpoint(path), load_reference(path))


def test_read_checkpoint_reads_file_without_checksums(save_file):
    state = {"weight": torch.arange(3.0)}
    torch.serialization.set_crc32_options(False)
    try:
        path = save_file(state)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same_tensors(read_checkpoint(path), state)


def test_allowed_globals_include_pytorch_safe_globals():
    assert set(_weights_only_unpickler._get_allowed_globals()) - ALLOWED_GLOBALS == set()


@pytest.mark.parametrize("file_format", ["zip", "legacy"])
def test_torch_writer_output_loads_in_pytorch(file_format):
    writer = runpy.run_path(str(Path(__file__).parents[1] / "tests/storage/torch_writer.py"))
    arrays = {name: np.arange(6).reshape(2, 3).astype(name) for name in writer["STORAGE_CLASSES"]}
    state = collections.OrderedDict({name: writer["make_tensor"](x) for name, x in arrays.items()})
    data = writer["dump_checkpoint"](state, file_format)
    assert_same_tensors(arrays, load_reference(io.BytesIO(data)))
