"""Checkpoint variants that have the keys of the default network: row 47."""

import argparse
import functools
import json
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util

import flowunc
from flowunc import InputError
from flowunc.models import GMA, SEARAFT
from flowunc.storage.efficientnet import open_efficientnet

TORCH_WRITER = runpy.run_path(str(Path(__file__).parents[1] / "storage/torch_writer.py"))
TABLE_KEYS = "att.pos_emb.rel_height.weight", "att.pos_emb.rel_width.weight"
SPRING_NAME = "Tartan-C-T-TSKH-spring540x960-S"


@functools.cache
def make_zero_state_dict(module):
    """The converter also accepts flowunc's own layer names."""
    image = jax.ShapeDtypeStruct((1, 8, 8, 3), np.float32)
    variables = jax.eval_shape(module.init, jax.random.key(0), image, image)
    state_dict = {}
    for (_, *path), x in traverse_util.flatten_dict(variables).items():
        key = re.sub(r"\.(mean|var)$", r".running_\1", ".".join(path))
        key = key.replace(".kernel", ".weight").replace("aggregator.to_qk", "att.to_qk")
        array = np.zeros(x.shape, np.float16)
        state_dict[key] = array.transpose(3, 2, 0, 1).copy() if x.ndim == 4 else array
    return state_dict


def make_gma_state_dict():
    """The attention weights have PyTorch's initial distributions."""
    random = np.random.default_rng(0)
    arrays = {key: random.standard_normal((319, 128), np.float32) for key in TABLE_KEYS}
    arrays["att.to_qk.weight"] = random.uniform(-1, 1, (256, 128, 1, 1)) / 128**0.5
    return make_zero_state_dict(GMA()) | arrays


def save_checkpoint(path, state_dict, **entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {key: TORCH_WRITER["make_tensor"](array) for key, array in state_dict.items()}
    path.write_bytes(TORCH_WRITER["dump_checkpoint"]({"state_dict": tensors, **entries}, "zip"))
    return path


def test_row_47_spring_weights_run_on_half_size_frames(tmp_path):
    # The initial regression and one iteration each add (1, -0.5) cells of 8 half-size pixels.
    bias = {"flow_head.conv2.bias": np.float32([1, -0.5, 0, 0, 0, 0])}
    path = tmp_path / f"{SPRING_NAME}.safetensors"
    safetensors.numpy.save_file(make_zero_state_dict(SEARAFT()) | bias, path)
    prediction = flowunc.load(path, iterations=1)(*np.zeros((2, 49, 51, 3), np.uint8))
    assert prediction.mean.shape == (49, 51, 2)
    np.testing.assert_allclose(np.asarray(prediction.mean)[24, 24], [32, -16], 1e-5)
    np.testing.assert_allclose(np.exp(np.asarray(prediction.log_scale)), 2, 1e-5)


@pytest.mark.parametrize("evidence", ["table", "queries"])
def test_row_47_gma_weights_of_positional_variant_are_named(tmp_path, evidence):
    state_dict = make_gma_state_dict()
    if evidence == "table":  # A preference for near rows, well inside the initial noise.
        profile = np.exp(-((np.arange(-159, 160)[:, None] / 12) ** 2))
        state_dict[TABLE_KEYS[0]] += 0.5 * profile * np.resize([1, -1], 128)
    else:
        state_dict["att.to_qk.weight"][:128] *= 2
    safetensors.numpy.save_file(state_dict, tmp_path / "gma.safetensors")
    with pytest.raises(InputError, match=r"positional variant of GMA.*position_only"):
        flowunc.load(tmp_path / "gma.safetensors")


@pytest.mark.parametrize("table_scale", [1, 0.9, 0])
def test_gma_weights_with_untrained_tables_load_as_content_variant(tmp_path, table_scale):
    state_dict = make_gma_state_dict()
    state_dict |= {key: table_scale * state_dict[key] for key in TABLE_KEYS}
    state_dict["att.to_qk.weight"] *= 2
    model = flowunc.load(save_checkpoint(tmp_path / "gma.pth", state_dict))
    assert model.module == GMA(frozen_statistics=True)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({"hyper_parameters": {"position_only": True}}, "position_only"),
        ({"args": argparse.Namespace(position_and_content=True)}, "position_and_content"),
    ],
)
def test_stored_options_select_gma_variant(tmp_path, entries, expected):
    state_dict = make_gma_state_dict()
    model = flowunc.load(save_checkpoint(tmp_path / "gma.pth", state_dict, **entries))
    assert model.module.attention == expected
    table = model.variables["params"]["aggregator"]["rel_width"]
    np.testing.assert_array_equal(np.squeeze(np.asarray(table)).T, state_dict[TABLE_KEYS[1]])


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("sea_raft_s-spring-4d13c106.ckpt", {}, (2, 4)),
        (f"{SPRING_NAME}/model.safetensors", {}, (2, 4)),
        (f"models--owner--{SPRING_NAME}/snapshots/0a1b/model.safetensors", {}, (2, 4)),
        ("spring/Tartan-C-T-TSKH432x960-S.pth", {}, (1, 4)),
        ("spring-2025/model.pth", {}, (1, 4)),
        ("models--spring-lab--sea-raft/snapshots/0a1b/model.safetensors", {}, (1, 4)),
        ("offspring.pth", {"scale": 0, "iters": 12}, (1, 12)),
        ("last.pth", {"scale": -1}, (2, 4)),
    ],
)
def test_name_or_options_select_sea_raft_fields(tmp_path, name, options, expected):
    path = save_checkpoint(tmp_path / name, make_zero_state_dict(SEARAFT()), args=options)
    module = flowunc.load(path).module
    assert (module.downscale, module.iterations) == expected


def test_load_names_unsupported_sea_raft_mixture_and_integer_weights(tmp_path):
    state_dict = make_zero_state_dict(SEARAFT())
    with pytest.raises(InputError, match="variant of SEA-RAFT with var_min=-10"):
        flowunc.load(save_checkpoint(tmp_path / "a.pth", state_dict, args={"var_min": -10}))
    quantized = state_dict | {"flow_head.conv2.bias": np.ones(6, np.uint8)}
    with pytest.raises(InputError, match=r"not floating-point: flow_head.conv2.bias \(uint8\)"):
        flowunc.load(save_checkpoint(tmp_path / "b.pth", quantized))


def test_open_efficientnet_names_unsupported_architecture(tmp_path):
    safetensors.numpy.save_file({"w": np.ones(1)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "efficientnet_blur_b0"}))
    with pytest.raises(InputError, match="architecture 'efficientnet_blur_b0'"):
        open_efficientnet(tmp_path)
