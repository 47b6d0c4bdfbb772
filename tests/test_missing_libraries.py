"""Only the features that need a library import it, and they name it if it is missing."""

import configparser
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import flowunc
from flowunc.cli.main import main
from flowunc.data.datasets import open_dataset, write_prepared
from flowunc.data.formats import read_flow, write_flow
from flowunc.data.images import write_image
from flowunc.data.loading import Loader
from flowunc.errors import EXCLUDED_DISTRIBUTIONS, require_library

ROOT = Path(__file__).parent.parent
FLOW = np.zeros((16, 16, 2), np.float32)


@pytest.fixture
def hide_module(monkeypatch):
    """A function that makes importing a module fail as if it were not installed."""
    return lambda module_name: monkeypatch.setitem(sys.modules, module_name, None)


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """One pair in ./pairs, with `tmp_path` as the working directory."""
    monkeypatch.chdir(tmp_path)
    for name in ("image1", "image2"):
        write_image(tmp_path / f"pairs/{name}/a.png", np.zeros((16, 16, 3), np.uint8))
    write_flow(tmp_path / "pairs/flow/a.flo", FLOW)
    return open_dataset("pairs")


def format_message(feature, distribution):
    hint = f"run `pip install {distribution}`"
    return f"{feature} requires {distribution}, which is not installed; {hint}"


def get_error_message(function, *arguments, **options):
    with pytest.raises(flowunc.MissingLibraryError) as caught:
        function(*arguments, **options)
    return str(caught.value)


def get_exit_message(command):
    with pytest.raises(SystemExit) as caught:
        main(command.split())
    return caught.value.code.removeprefix("flowunc: ")


def test_loader_names_grain(dataset, hide_module):
    hide_module("grain")
    expected = format_message("loading batches from a dataset", "grain")
    assert get_error_message(Loader, dataset, batch=1, crop=(8, 8)) == expected
    assert get_exit_message("train finetune data=pairs -o run") == expected


@pytest.mark.parametrize("distribution", ["tensorflow-datasets", "array-record"])
def test_prepared_datasets_name_their_libraries(distribution, dataset, hide_module):
    write_prepared(dataset, "prepared")
    hide_module(distribution.replace("-", "_"))

    expected = format_message("preparing a dataset", distribution)
    assert get_error_message(write_prepared, dataset, "copy") == expected
    assert get_exit_message("prepare pairs -o copy") == expected
    assert not Path("copy").exists()

    expected = format_message("prepared: reading a prepared dataset", distribution)
    assert get_error_message(open_dataset, "prepared") == expected
    assert get_exit_message("evaluate --data prepared -o report") == expected


def test_flo5_files_name_h5py(dataset, hide_module):
    write_flow("predictions/a.flo5", FLOW)
    hide_module("h5py")

    expected = format_message("writing a .flo5 file", "h5py")
    assert get_error_message(write_flow, "b.flo5", FLOW) == expected
    assert not Path("b.flo5").exists()

    expected = format_message("predictions/a.flo5: reading an HDF5 file", "h5py")
    assert get_error_message(read_flow, "predictions/a.flo5") == expected
    assert get_exit_message("score predictions --truth pairs/flow -o report") == expected


def test_video_names_av(tmp_path, monkeypatch, hide_module):
    monkeypatch.chdir(tmp_path)
    Path("clip.mp4").write_bytes(b"never decoded")
    monkeypatch.delitem(sys.modules, "flowunc.data.video", raising=False)
    hide_module("av")
    assert get_exit_message("flow clip.mp4") == format_message("reading or writing video", "av")


@pytest.mark.parametrize(
    ("module_name", "hint"), [("grain", "Python 3.12 to 3.14"), ("av", "pip install av")]
)
def test_installation_hint_on_python_315(module_name, hint, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 15, 0))
        with (
            pytest.raises(flowunc.MissingLibraryError, match=hint) as caught,
            require_library(module_name, "a feature"),
        ):
            raise ModuleNotFoundError(name=module_name)
    assert caught.value.name == module_name


def test_a_broken_library_is_not_reported_as_missing():
    error = ModuleNotFoundError(name="portpicker")
    with pytest.raises(ModuleNotFoundError) as caught, require_library("grain", "a feature"):
        raise error
    assert caught.value is error


def test_markers_exclude_the_listed_distributions_only_from_python_315():
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    requirements = list(map(Requirement, setup["options"]["install_requires"].strip().split("\n")))
    all_names = {requirement.name for requirement in requirements}
    for version in ("3.12", "3.13", "3.14", "3.15"):
        selected_names = {
            requirement.name
            for requirement in requirements
            if not requirement.marker or requirement.marker.evaluate({"python_version": version})
        }
        expected = EXCLUDED_DISTRIBUTIONS if version == "3.15" else set()
        assert all_names - selected_names == expected


def test_importing_and_training_load_none_of_these_libraries(tmp_path):
    script = """
import importlib, pkgutil, sys
import flowunc
from flowunc.cli.main import main

for module in pkgutil.walk_packages(flowunc.__path__, "flowunc."):
    if module.name not in ("flowunc.__main__", "flowunc.data.video"):
        importlib.import_module(module.name)
main(["train", sys.argv[1], "train.steps=2", "-o", sys.argv[2]])
loaded = {"array_record", "av", "grain", "h5py", "tensorflow_datasets"} & sys.modules.keys()
assert not loaded, loaded
"""
    config_path = ROOT / "tests/training/toy_config.py"
    subprocess.run([sys.executable, "-c", script, config_path, tmp_path], check=True)
    assert (tmp_path / "model.safetensors").is_file()
