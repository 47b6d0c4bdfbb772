"""What commit 79a1f24 stored opens, resumes and predicts as it did there."""

import json
import runpy
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import flowunc
from flowunc.data.datasets import open_dataset

record = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("record.py"))))


@pytest.fixture(scope="module")
def recorded_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(record.ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory


def assert_arrays_match(actual, path):
    with np.load(path) as expected:
        assert actual.keys() == set(expected)
        for name, values in actual.items():
            np.testing.assert_allclose(values, expected[name], rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", record.RUN_MODULES)
def test_recorded_run_resumes_to_the_same_weights(recorded_directory, name, capsys):
    model = record.train_run(name, recorded_directory / name, record.RESUMED_STEPS)
    assert f"Resuming at step {record.RECORDED_STEPS}" in capsys.readouterr().err
    variables = record.flatten_variables(model.variables)
    assert_arrays_match(variables, recorded_directory / f"{name}_resumed.npz")


@pytest.mark.parametrize("name", [*record.FLOW_MODULES, "bae_net"])
def test_module_keeps_its_variable_keys_and_shapes(recorded_directory, name):
    expected = json.loads((recorded_directory / "variable_shapes.json").read_text())
    assert record.get_variable_shapes(name) == expected[name]


def test_recorded_model_gives_the_same_prediction(recorded_directory):
    maps = record.predict_maps(flowunc.load(recorded_directory / "compact_flow.safetensors"))
    assert_arrays_match(maps, recorded_directory / "compact_flow.npz")


def test_recorded_prepared_dataset_holds_its_source_pairs(recorded_directory):
    dataset, pairs = open_dataset(recorded_directory / "prepared"), record.generate_pairs(2, 12, 16)
    assert len(dataset) == 2
    for index in range(2):
        np.testing.assert_array_equal(dataset[index]["flow"], pairs["flow"][index])
        for key in "image1", "image2":
            np.testing.assert_array_equal(dataset[index][key], np.uint8(255 * pairs[key][index]))
