"""Checkpoint files written by PyTorch: valid, truncated and with executable content."""

import argparse
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torchvision.models.optical_flow import raft_small

import flowunc
from flowunc import InputError
from flowunc.models import raft
from flowunc.storage.raft import convert_resnet_encoders
from flowunc.storage.resolver import open_model
from flowunc.storage.state_dict import read_checkpoint

EXTERNAL_DATA_DIRECTORY = Path(__file__).parents[2] / "shared/data"
each_format = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


@pytest.fixture(scope="module")
def state():
    return raft_small().state_dict()


def save_checkpoint(content, path, is_zip=True):
    torch.save(content, path, _use_new_zipfile_serialization=is_zip)
    return path


def assert_file_holds_state(path, state):
    module, variables = open_model(path)
    assert module.small
    expected = state["update_block.flow_head.conv2.weight"].float().permute(2, 3, 1, 0)
    np.testing.assert_array_equal(variables["params"]["flow_head"]["conv2"]["kernel"], expected)


@each_format
@pytest.mark.parametrize(
    "wrap_state",
    [
        lambda state: state,
        lambda state: {f"module.{key}": tensor for key, tensor in state.items()},
        lambda state: {"state_dict": state, "epoch": 3, "loss": torch.ones(())},
        lambda state: {"model": state, "args": argparse.Namespace(lr=0.1)},
    ],
    ids=["bare", "parallel", "lightning", "script"],
)
def test_open_model_reads_each_format_and_wrapper(tmp_path, state, wrap_state, is_zip):
    assert_file_holds_state(
        save_checkpoint(wrap_state(state), tmp_path / "raft.ckpt", is_zip), state
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_open_model_reads_half_precision_files(tmp_path, state, dtype):
    half = {key: tensor.to(dtype) for key, tensor in state.items()}
    assert_file_holds_state(save_checkpoint(half, tmp_path / "raft.pt"), half)
    safetensors.torch.save_file(half, tmp_path / "raft.safetensors")
    assert_file_holds_state(tmp_path / "raft.safetensors", half)


@each_format
@pytest.mark.parametrize("fraction", [0.0001, 0.002, 0.5, 0.9999])
def test_open_model_names_truncated_file(tmp_path, state, is_zip, fraction):
    path = save_checkpoint(state, tmp_path / "cut.pth", is_zip)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=r"cut.pth: .*truncated"):
        open_model(path)


@each_format
def test_open_model_never_executes_pickled_code(tmp_path, state, is_zip):
    marker_path = tmp_path / "executed"

    class FileCreatingObject:
        def __reduce__(self):
            return open, (str(marker_path), "w")

    path = save_checkpoint(
        {"state_dict": state, "extra": FileCreatingObject()}, tmp_path / "bad.pth", is_zip
    )
    with pytest.raises(InputError, match=r"bad.pth: holds the Python object .*open.*run code"):
        open_model(path)
    assert not marker_path.exists()
    torch.load(path, weights_only=False)["extra"].close()
    assert marker_path.exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: torch.nn.Linear(2, 2).state_dict(), "nor a checkpoint of RAFT.*bias, weight"),
        (lambda: torch.nn.Linear(2, 2), r"Python object torch.nn.*Linear.*state_dict\(\)"),
        (lambda: [torch.ones(2)], "holds no state dict"),
        (lambda: {"w": torch.ones(2, device="meta")}, "not plain arrays"),
    ],
)
def test_open_model_names_unsupported_content(tmp_path, content, message):
    with pytest.raises(InputError, match=f"other.pth: .*{message}"):
        open_model(save_checkpoint(content(), tmp_path / "other.pth"))


@each_format
def test_convert_command_never_imports_pytorch(tmp_path, state, is_zip):
    script = "import sys, flowunc.cli.main as cli; cli.main(); assert 'torch' not in sys.modules"
    arguments = (
        "convert",
        save_checkpoint(state, tmp_path / "raft.pth", is_zip),
        "-o",
        tmp_path / "out",
    )
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert_file_holds_state(tmp_path / "out", state)


@torch.no_grad()
def test_convert_resnet_encoders_initializes_both_sea_raft_encoders(tmp_path):
    resnet = timm.create_model("resnet18", zero_init_last=False).eval()
    resnet.bn1.running_mean.uniform_(-1, 1)
    arrays = read_checkpoint(save_checkpoint(resnet.state_dict(), tmp_path / "resnet.pth"))
    initial_variables = convert_resnet_encoders(arrays, raft.SEARAFT())
    stem = resnet.conv1.weight.permute(2, 3, 1, 0)
    for name, copies in ("features", 1), ("context", 2):
        params = initial_variables["params"][name]
        np.testing.assert_array_equal(params["conv1"]["kernel"], stem.repeat(1, 1, copies, 1))
        shortcut = resnet.layer3[0].downsample[0].weight.permute(2, 3, 1, 0)
        np.testing.assert_array_equal(params["layer3_0"]["shortcut"]["kernel"], shortcut)
        mean = initial_variables["batch_stats"][name]["norm1"]["mean"]
        np.testing.assert_array_equal(mean, resnet.bn1.running_mean)
    with pytest.raises(InputError, match="missing: params/features/layer3_5/conv1/kernel"):
        convert_resnet_encoders(arrays, raft.SEARAFTMedium())


@pytest.mark.skipif(
    not EXTERNAL_DATA_DIRECTORY.exists(), reason="needs the authors' raft-small.pth"
)
def test_published_raft_small_recovers_translation(frames):
    model = flowunc.Model(*open_model(EXTERNAL_DATA_DIRECTORY / "checkpoints/raft-small.pth"))
    assert sum(x.size for x in jax.tree.leaves(model.variables)) == 990_162
    flow = model(frames[0][0, 3:, 5:], frames[0][0, :-3, :-5]).mean
    np.testing.assert_allclose(np.median(flow, (0, 1)), [5, 3], atol=0.25)
