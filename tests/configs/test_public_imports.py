"""Users copy the configs, so a config may import only names that later versions retain."""

import ast
import importlib
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[2]
# What copies of version 0.3.0's finetune.py import.
FINETUNE_IMPORTS = {
    "flowunc.configs.flow.build_optimizer",
    "flowunc.data.augmentation.Augmentation",
    "flowunc.data.datasets.open_dataset",
    "flowunc.data.loading.Loader",
    "flowunc.data.loading.Settings",
    "flowunc.errors.InputError",
    "flowunc.inference.model.load",
}


def read_public_paths():
    """Returns the dotted path of every entry in docs/api.md."""
    paths, package = set(), None
    for line in (ROOT / "docs/api.md").read_text("utf-8").splitlines():
        if heading := re.match(r"## .*`(flowunc[\w.]*)`", line):
            package = heading[1]
        elif row := re.match(r"- `([\w.]+)", line):
            paths.add(f"{package}.{row[1]}")
    return paths


def test_configs_import_only_public_names_and_configs():
    allowed = read_public_paths() | FINETUNE_IMPORTS | {"flowunc.inference.model.Model"}
    imported = {
        f"{node.module}.{alias.name}"
        for path in (ROOT / "flowunc/configs").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("flowunc")
        for alias in node.names
    }
    assert {path for path in imported - allowed if not path.startswith("flowunc.configs.")} == set()


def test_finetune_imports_of_version_0_3_resolve():
    for path in FINETUNE_IMPORTS:
        module_name, _, name = path.rpartition(".")
        assert hasattr(importlib.import_module(module_name), name), path
