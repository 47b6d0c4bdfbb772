"""Opening RAFT checkpoints from files and from a mock hub.

tests_torch/ covers the files that PyTorch writes, and the keys of the other networks.
"""

import runpy
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import errors

import flowunc
from flowunc import InputError
from flowunc.cli.convert import run_convert
from flowunc.models.raft import GMA, RAFT
from flowunc.storage.resolver import open_model


def make_raft_state_dict():
    """Returns random weights for the large RAFT, with the keys and shapes of the authors' files."""
    random, arrays = np.random.default_rng(0), {}

    def add_conv(name, *shape):
        arrays[f"module.{name}.weight"] = random.random(shape, np.float32)
        arrays[f"module.{name}.bias"] = random.random(shape[0], np.float32)

    def add_norm(width, *names):
        for part in ("weight", "bias", "running_mean", "running_var") * ("cnet" in names[0]):
            array = random.random(width, np.float32)
            arrays.update({f"module.{name}.{part}": array.copy() for name in names})
            arrays[f"module.{names[0]}.num_batches_tracked"] = np.array(7)

    for net in "fnet", "cnet":
        add_conv(f"{net}.conv1", 64, 3, 7, 7)
        add_norm(64, f"{net}.norm1")
        for level, input_width, width in (1, 64, 64), (2, 64, 96), (3, 96, 128):
            for block, index in (0, 1), (0, 2), (1, 1), (1, 2):
                inputs = input_width if (block, index) == (0, 1) else width
                add_conv(f"{net}.layer{level}.{block}.conv{index}", width, inputs, 3, 3)
                add_norm(width, f"{net}.layer{level}.{block}.norm{index}")
            if level > 1:
                add_conv(f"{net}.layer{level}.0.downsample.0", width, input_width, 1, 1)
                add_norm(width, f"{net}.layer{level}.0.downsample.1", f"{net}.layer{level}.0.norm3")
        add_conv(f"{net}.conv2", 256, 128, 1, 1)
    for name, (outputs, inputs, size) in {
        "encoder.convc1": (256, 324, 1),
        "encoder.convc2": (192, 256, 3),
        "encoder.convf1": (128, 2, 7),
        "encoder.convf2": (64, 128, 3),
        "encoder.conv": (126, 256, 3),
        "flow_head.conv1": (256, 128, 3),
        "flow_head.conv2": (2, 256, 3),
        "mask.0": (256, 128, 3),
        "mask.2": (576, 256, 1),
    }.items():
        add_conv(f"update_block.{name}", outputs, inputs, size, size)
    for gate in "zrq":
        add_conv(f"update_block.gru.conv{gate}1", 128, 384, 1, 5)
        add_conv(f"update_block.gru.conv{gate}2", 128, 384, 5, 1)
    return arrays


@pytest.fixture(scope="module")
def state_dict():
    return make_raft_state_dict()


@pytest.fixture(autouse=True)
def hub_download(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download := mock.Mock())
    return download


def save_state_dict(arrays, path="raft.safetensors"):
    safetensors.numpy.save_file(arrays, path)
    return path


@pytest.mark.parametrize("omitted_key", ["nothing", "norm3", "downsample.1"])
def test_open_model_converts_raft_with_either_key_of_aliased_layer(state_dict, omitted_key):
    module, variables = open_model(
        save_state_dict({k: x for k, x in state_dict.items() if omitted_key not in k})
    )
    assert module == RAFT(frozen_statistics=True)
    kernel = variables["params"]["gru"]["convr1"]["kernel"]
    assert kernel[0, 4, 300, 9] == state_dict["module.update_block.gru.convr1.weight"][9, 300, 0, 4]
    variance = variables["batch_stats"]["context"]["layer2_0"]["shortcut_norm"]["var"]
    np.testing.assert_array_equal(variance, state_dict["module.cnet.layer2.0.norm3.running_var"])


def test_open_model_lists_all_mismatches_in_one_error(state_dict):
    arrays = state_dict | {
        "module.extra.weight": np.ones(3),
        "module.fnet.conv1.weight": np.ones((64, 4, 7, 7)),
        "module.fnet.conv2.weight": np.ones(5),
        "module.cnet.conv2.bias": np.full(256, np.nan),
        "module.cnet.layer3.0.norm3.bias": np.ones(128),
    }
    del arrays["module.update_block.mask.2.bias"]
    with pytest.raises(InputError) as error:
        open_model(save_state_dict(arrays))
    assert [line.strip() for line in str(error.value).splitlines()] == [
        "raft.safetensors: does not match RAFT, with 6 mismatch(es):",
        "not finite: cnet.conv2.bias",
        "differs from its duplicate: cnet.layer3.0.norm3.bias",
        "unexpected: extra.weight (3,)",
        "wrong shape: fnet.conv1.weight (64, 4, 7, 7), expected (64, 3, 7, 7)",
        "wrong shape: fnet.conv2.weight (5,), expected (256, 128, 1, 1)",
        "missing: params/mask_head/conv2/bias (576,)",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda arrays: safetensors.numpy.save(arrays)[:-9], "or truncated"),
        (lambda _: b"<!DOCTYPE html>", "not a flowunc model or a checkpoint"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda _: safetensors.numpy.save({"fc.bias": np.ones(1)}), "nor a checkpoint.*fc.bias"),
    ],
)
def test_open_model_names_corrupt_or_unsupported_file(tmp_path, state_dict, content, message):
    (tmp_path / "bad.pth").write_bytes(content(state_dict))
    with pytest.raises(InputError, match=f"^bad.pth: .*{message}"):
        open_model("bad.pth")


@pytest.mark.parametrize("file_format", ["zip", "legacy"])
def test_open_model_reads_pth_file_without_pytorch(state_dict, file_format):
    writer = runpy.run_path(str(Path(__file__).with_name("torch_writer.py")))
    state = {name: writer["make_tensor"](array) for name, array in state_dict.items()}
    Path("raft.pth").write_bytes(writer["dump_checkpoint"](state, file_format))
    module, variables = open_model("raft.pth")
    assert module == RAFT(frozen_statistics=True)
    np.testing.assert_equal(variables, open_model(save_state_dict(state_dict))[1])


def test_open_model_accepts_hub_name_and_snapshot_directory(tmp_path, state_dict, hub_download):
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.safetensors").symlink_to(
        save_state_dict(state_dict, tmp_path / "blob")
    )
    hub_download.return_value = str(tmp_path / "snapshot/model.safetensors")
    assert type(open_model("someone/raft-v1.0")[0]) is type(open_model("snapshot")[0]) is RAFT
    hub_download.assert_called_once_with("someone/raft-v1.0", "model.safetensors")


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (errors.RepositoryNotFoundError, "has no public model of that name"),
        (errors.GatedRepoError, "log in"),
        (errors.LocalEntryNotFoundError, "could not be reached"),
        (errors.EntryNotFoundError, "has no model.safetensors"),
        (ConnectionResetError, "download .* failed"),
    ],
)
def test_open_model_distinguishes_hub_errors(hub_download, failure, message):
    hub_download.side_effect = failure.__new__(
        failure
    )  # The client's versions take different arguments.
    with pytest.raises(InputError, match=f"^a/b: no such model on this machine, and .*{message}"):
        open_model("a/b")


@pytest.mark.parametrize(
    "source", ["runs/mien", "out/new", "mine/a", "models/raft.pth", "./a/b", "../b", "a/b/c", "a"]
)
@pytest.mark.quick
def test_open_model_does_not_send_mistyped_path_to_hub(tmp_path, hub_download, source):
    (tmp_path / "mine").mkdir()
    with pytest.raises(InputError, match="no such model; the shipped ones"):
        open_model(source)
    hub_download.assert_not_called()


def test_convert_command_writes_complete_model_or_nothing(tmp_path, state_dict):
    run_convert(save_state_dict(state_dict), tmp_path / "out", iterations=24, padding="kitti")
    module, variables = open_model("out")
    assert module == RAFT(iterations=24, padding="kitti", frozen_statistics=True)
    np.testing.assert_equal(variables, open_model("raft.safetensors")[1])
    with pytest.raises(InputError, match="`iterations`"):
        run_convert("raft.safetensors", tmp_path / "other", iterations=0)
    with pytest.raises(InputError, match="needs no converting"):
        run_convert("flow", tmp_path / "other")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "raft.safetensors"]


def test_load_accepts_checkpoint_with_module(state_dict):
    assert (
        flowunc.load(save_state_dict(state_dict), module=RAFT(iterations=3)).module.iterations == 3
    )


def test_open_model_validates_weights_against_passed_module(tmp_path, state_dict):
    safetensors.numpy.save_file(state_dict, tmp_path / "raft.safetensors")
    assert open_model(tmp_path / "raft.safetensors", RAFT(iterations=3))[0].iterations == 3
    with pytest.raises(InputError, match="does not match GMA"):
        open_model(tmp_path / "raft.safetensors", GMA())
