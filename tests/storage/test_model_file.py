import dataclasses
import json
import os
import pickle
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import flowunc
from flowunc import InputError
from flowunc.models import CompactFlow
from flowunc.storage.model_file import SHIPPED_MODEL_PATHS, read_model, write_model
from flowunc.storage.resolver import open_model


class CustomModule(nn.Module):
    activation: object = nn.relu


def write_model_header(path, header):
    metadata = {"flowunc": json.dumps({"format": 1, "halved": []} | header)}
    safetensors.numpy.save_file({"params/w": np.ones(2)}, path, metadata)


def test_model_file_round_trips_exactly(tmp_path, model):
    module = CompactFlow(iterations=(2, 1, 1), dtype=jnp.bfloat16)
    flowunc.Model(module, model.variables).save(tmp_path / "模型.safetensors")
    loaded = flowunc.load(tmp_path / "模型.safetensors")
    assert loaded.module == module
    jax.tree.map(np.testing.assert_array_equal, loaded.variables, model.variables)


@pytest.mark.quick
def test_load_requires_module_argument_for_custom_module(tmp_path):
    variables = {"params": {"w": np.arange(6.0).reshape(2, 3).T.astype(jnp.bfloat16)}}
    flowunc.Model(CustomModule(), variables).save(tmp_path / "custom")
    with pytest.raises(InputError, match=r"CustomModule; open it with .*module="):
        flowunc.load(tmp_path / "custom")
    loaded = flowunc.load(tmp_path / "custom", module=CustomModule())
    np.testing.assert_array_equal(loaded.variables["params"]["w"], variables["params"]["w"])


@pytest.mark.quick
def test_load_never_imports_stored_name(tmp_path):
    write_model_header(tmp_path / "model", {"module": {"kind": "antigravity.fly", "fields": {}}})
    with pytest.raises(InputError, match="no model of the kind"):
        flowunc.load(tmp_path / "model")
    assert "antigravity" not in sys.modules


def test_load_rejects_newer_format_version(tmp_path):
    write_model_header(tmp_path / "model", {"format": 99})
    with pytest.raises(InputError, match="upgrade flowunc"):
        flowunc.load(tmp_path / "model")


@pytest.mark.parametrize(
    "content",
    [
        lambda: b"",
        lambda: SHIPPED_MODEL_PATHS["flow"].read_bytes()[:-9],
        lambda: pickle.dumps({"w": 1}),
        lambda: safetensors.numpy.save({"w": np.ones(1)}),
    ],
    ids=["empty", "truncated", "pickle", "foreign"],
)
def test_load_names_file_that_is_not_a_model(tmp_path, content):
    (tmp_path / "bad.pth").write_bytes(content())
    with pytest.raises(InputError, match=r"bad.pth: not a flowunc model"):
        flowunc.load(tmp_path / "bad.pth")


def test_load_lists_shipped_models_for_unknown_name():
    with pytest.raises(InputError, match=r"flwo: no such model.*'flow'"):
        flowunc.load("flwo")


def test_shipped_model_files_are_under_8_mb():
    assert all(path.stat().st_size < 8e6 for path in SHIPPED_MODEL_PATHS.values())


@pytest.mark.parametrize(
    "dtype", ["bool", "int4", "uint64", "float8_e4m3fn", "bfloat16", ">f4", "complex128"]
)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_model_file_round_trips_every_dtype_and_shape(tmp_path, dtype, shape):
    array = np.ones(shape, dtype).T
    write_model(tmp_path / "model", CustomModule(), {"state": {"x": array, "y": [None, array]}})
    state = read_model(tmp_path / "model", CustomModule())[1]["state"]
    assert state["y"][0] is None
    for loaded in state["x"], state["y"][1]:
        assert (loaded.dtype.name, loaded.shape) == (array.dtype.name, array.shape)
        np.testing.assert_array_equal(loaded, array)


def test_model_file_keeps_prng_implementation(tmp_path):
    key = jax.random.key(1, impl="rbg")
    write_model(tmp_path / "model", CustomModule(), {"keys": {"key": key}})
    assert read_model(tmp_path / "model", CustomModule())[1]["keys"]["key"] == key


def test_load_restores_keys_with_slash_from_file_without_variable_list(tmp_path):
    class Scaled(nn.Module):
        @nn.compact
        def __call__(self, image):
            return self.param("layer/scale", nn.initializers.ones, 2)

    header = {"format": 1, "halved": [], "module": {"kind": "custom", "fields": {}}}
    arrays = {"params/layer/scale": np.float32([2, 3])}
    safetensors.numpy.save_file(arrays, tmp_path / "model", {"flowunc": json.dumps(header)})
    variables = read_model(tmp_path / "model", Scaled())[1]
    np.testing.assert_equal(variables, {"params": {"layer/scale": [2, 3]}})


@pytest.mark.parametrize("value", ["text", np.array(["text"]), np.array([None])])
def test_write_model_names_variable_that_is_not_numeric(tmp_path, value):
    with pytest.raises(InputError, match="the variable state/name: must"):
        write_model(tmp_path / "model", CustomModule(), {"state": {"name": value}})
    assert not list(tmp_path.iterdir())


def test_save_replaces_only_empty_file_or_model(tmp_path):
    model, path = flowunc.Model(CompactFlow(), {"params": {"w": np.ones(2)}}), tmp_path / "model"
    foreign_content = safetensors.numpy.save({"w": np.ones(1)}, {"format": "pt"})
    path.write_bytes(foreign_content)
    with pytest.raises(InputError, match="model: exists and is not a flowunc model"):
        model.save(path)
    assert path.read_bytes() == foreign_content
    with pytest.raises(InputError, match="is a directory"):
        model.save(tmp_path)
    for content in b"", SHIPPED_MODEL_PATHS["flow"].read_bytes()[:-9]:
        path.write_bytes(content)
        model.save(path)
        np.testing.assert_equal(read_model(path)[1], model.variables)


def test_storage_functions_accept_str_and_path_like(tmp_path):
    @dataclasses.dataclass  # It is not hashable.
    class CustomPath:
        def __fspath__(self):
            return str(tmp_path / "model")

    for path in CustomPath(), os.fspath(CustomPath()):
        write_model(path, CompactFlow(), {"params": {"w": np.ones(1)}})
        assert read_model(path) == open_model(path) == (CompactFlow(), {"params": {"w": 1}})
