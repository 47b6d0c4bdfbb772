"""`make` finds the project's Python, and never reuses an environment of another version."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # It may be a link to the real interpreter.
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def find_python(request, home_directory):
    """Run the script with only `home_directory`/bin on PATH."""
    environment = {"PATH": str(home_directory / "bin"), "HOME": str(home_directory)}
    command = [ROOT / "scripts/find-python", request]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "location", [f"bin/python{VERSION}", "bin/python3", f".pyenv/versions/{VERSION}.2/bin/python"]
)
def test_python_is_found_past_a_failing_shim(location, tmp_path):
    write_script(tmp_path / f"bin/python{VERSION}", "echo 'command not found' >&2; exit 127")
    write_script(tmp_path / location, f'exec "{sys.executable}" "$@"')
    result = find_python(VERSION, tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{sys.executable}\n", "")


def test_python_is_found_through_uv(tmp_path):
    write_script(tmp_path / "bin/uv", f'echo "{sys.executable}"')
    assert find_python(VERSION, tmp_path).stdout == f"{sys.executable}\n"


def test_an_interpreter_path_is_accepted(tmp_path):
    assert find_python(sys.executable, tmp_path).stdout == f"{sys.executable}\n"


@pytest.mark.parametrize("request_text", ["3.99", "3.1", "no/such/python"])
def test_a_missing_python_is_named_in_one_line(request_text, tmp_path):
    write_script(tmp_path / "bin/python3", f'exec "{sys.executable}" "$@"')
    result = find_python(request_text, tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    (message,) = result.stderr.splitlines()
    assert f"{request_text} is not" in message


@pytest.fixture
def run_make(tmp_path):
    """A function that runs `make install` in a project with an installed, mock environment."""
    for name in ("Makefile", "setup.cfg"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / ".python-version").write_text(f"{VERSION}\n")
    write_script(tmp_path / ".venv/bin/python", f"echo {VERSION}")
    write_script(tmp_path / ".venv/bin/pip", "exit 1")
    for name in ("pyvenv.cfg", ".installed"):
        (tmp_path / ".venv" / name).touch()
    # BIN sends `pip install` to a mock. An outer make's variables must not reach this one.
    write_script(tmp_path / "mock/pip", "touch pip-ran")
    environment = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["make", "install", "BIN=mock"]
    return lambda: subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
    )


def test_make_reuses_an_environment_of_the_same_version(run_make, tmp_path):
    assert run_make().stderr == ""
    assert not (tmp_path / "pip-ran").exists()


@pytest.mark.parametrize(
    ("body", "problem"),
    [("echo 3.11", "it has Python 3.11"), ("exit 127", "its interpreter does not run")],
)
def test_make_recreates_a_stale_environment(body, problem, run_make, tmp_path):
    write_script(tmp_path / ".venv/bin/python", body)
    (tmp_path / ".venv/stale-package").touch()
    assert run_make().stderr == f"Recreating .venv with Python {VERSION}: {problem}\n"
    assert f"version = {VERSION}." in (tmp_path / ".venv/pyvenv.cfg").read_text()
    assert not (tmp_path / ".venv/stale-package").exists()
    assert (tmp_path / "pip-ran").exists()
