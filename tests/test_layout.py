"""The package's layers, and the concepts that one module owns."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import flowunc

pytestmark = pytest.mark.quick

PACKAGE = Path(flowunc.__file__).parent
LAYERS = [
    *("errors", "limits", "tasks", "filesystem", "ops", "distributions", "models", "losses"),
    *("metrics", "ensembles", "adaptation", "data", "storage", "inference", "report", "training"),
    *("configs", "cli", "__main__"),
]
SOURCES = {
    ".".join(("flowunc", *path.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path.read_text("utf-8")
    for path in PACKAGE.rglob("*.py")
}


def find_imports(source):
    """The package's modules that `source` imports anywhere, including inside functions."""
    modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would be missing from the graph"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            modules |= {name if name in SOURCES else node.module for name in names}
    return modules & SOURCES.keys()


def find_modules_containing(*fragments):
    return {name for name, source in SOURCES.items() if any(map(source.__contains__, fragments))}


@pytest.fixture(scope="module")
def import_graph():
    return {name: find_imports(source) for name, source in SOURCES.items() if name != "flowunc"}


def test_modules_import_only_earlier_layers(import_graph):
    for name, imported_names in import_graph.items():
        allowed = LAYERS[: LAYERS.index(name.split(".")[1]) + 1]
        if "configs" in allowed:  # The public names belong to the layers before this one.
            imported_names = imported_names - {"flowunc"}
        assert {each.partition(".")[2].split(".")[0] for each in imported_names} <= {*allowed}, name


def test_imports_form_no_cycle(import_graph):
    order = list(graphlib.TopologicalSorter(import_graph).static_order())
    assert order.index("flowunc.inference.predictor") < order.index("flowunc.inference.model")


def test_only_ops_selects_by_backend():
    modules = find_modules_containing("default_backend", "is_cpu_backend", "flowunc.ops.cpu")
    assert {name.split(".")[1] for name in modules} == {"ops"}


def test_one_module_names_the_calibration_collection():
    modules = find_modules_containing('"calibration"')
    assert {name for name in modules if not name.startswith("flowunc.report")} == {
        "flowunc.models.variables"
    }


def test_help_imports_no_jax_and_importing_changes_no_jax_option():
    script = """
import sys, flowunc.cli.main
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
for name in flowunc.__all__:
    getattr(flowunc, name)
assert before.items() <= jax.config.values.items()
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
