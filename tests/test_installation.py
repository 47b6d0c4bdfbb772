"""A wheel, an sdist and a git URL install and work away from the checkout: `make test-install`."""

import json
import os
import re
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.data

from flowunc.data.formats import write_flow
from flowunc.data.images import write_image
from flowunc.data.video import open_video, video_writer

pytestmark = pytest.mark.installation

ROOT = Path(__file__).parent.parent
UV = sys.executable, "-m", "uv", "--quiet"
TINY_OVERRIDES = """model.encoder_widths=8,8,8,24 model.update_widths=24,8,8
    changes.critic_widths=8,8 changes.iterations=1,1,1 changes.glances=0 shapes=((60,64),)
    batch_pixels=1 built_in_textures=3 train.steps=2 validation_batches=0"""


def run_command(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


def list_files(directory):
    paths = (path for path in directory.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(directory) for path in paths if path.is_file()}


def list_installed_files(bin_directory):
    (package,) = bin_directory.parent.glob("lib/*/site-packages/flowunc")
    return list_files(package)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a new repository. A stale egg-info would hide a file left unpackaged."""
    clone = tmp_path_factory.mktemp("clone")
    names = run_command(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT
    )
    for name in filter(None, names.split("\0")):
        if (ROOT / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name, follow_symlinks=False)
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"
    for arguments in ("init --quiet", "add .", "commit --no-gpg-sign --no-verify --message=Test"):
        run_command(*git, *arguments.split(), cwd=clone)
    return clone


@pytest.fixture(scope="module")
def sources(clone, tmp_path_factory):
    dist_directory = tmp_path_factory.mktemp("dist")
    # The wheel is built from the sdist. Without --python, uv may download an interpreter.
    run_command(*UV, "build", "--python", sys.executable, "--out-dir", dist_directory, clone)
    (wheel,), (sdist,) = dist_directory.glob("*.whl"), dist_directory.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


@pytest.fixture(scope="module", params=os.environ.get("PYTHONS", sys.executable).split())
def environment(request, tmp_path_factory):
    command = [ROOT / "scripts/find-python", request.param]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode and request.param[0].isdigit():
        pytest.skip(result.stderr.strip())
    assert result.returncode == 0, result.stderr
    directory = tmp_path_factory.mktemp("environment")
    run_command(*UV, "venv", "--python", result.stdout.strip(), directory)
    return directory


@pytest.fixture
def bin_directory(environment):
    """The environment's `bin`. It keeps the dependencies from one test to the next."""
    yield environment / "bin"
    run_command(*UV, "pip", "uninstall", "--python", environment, "flowunc")


@pytest.fixture(params=["wheel", "sdist", "git"])
def flowunc(request, sources, bin_directory, tmp_path):
    """The installed command, which runs in `tmp_path`."""
    run_command(*UV, "pip", "install", "--python", bin_directory.parent, sources[request.param])
    return lambda arguments: run_command(
        bin_directory / "flowunc", *arguments.split(), cwd=tmp_path
    )


def test_installation_is_complete_and_predicts(flowunc, clone, bin_directory, tmp_path):
    assert list_installed_files(bin_directory) == list_files(clone / "flowunc")
    assert list(bin_directory.parent.glob("lib/*/site-packages/flowunc-*/licenses/LICENSE"))

    error, motion = re.search(r"error: (\S+) px, on motion of (\S+) px", flowunc("demo")).groups()
    assert float(error) < float(motion) / 4

    # At the demo's size, which is compiled by now.
    for name, shift in (("a.png", 0), ("b.png", 3)):
        write_image(tmp_path / name, np.roll(skimage.data.stereo_motorcycle()[0], shift, axis=1))
    flowunc("flow a.png b.png -o pair")
    flow = cv2.readOpticalFlow(str(tmp_path / "pair/flow/a.flo"))
    assert np.median(flow, (0, 1)) == pytest.approx((3, 0), abs=0.5)


def test_installation_predicts_on_a_video(flowunc, view, tmp_path):
    with video_writer(tmp_path / "clip.mp4", Fraction(10)) as write_frame:
        for shift in (0, 3, 6):
            write_frame(view(shift))
    flowunc("flow clip.mp4 -o results")
    for name in ("000000", "000001"):
        flow = cv2.readOpticalFlow(str(tmp_path / f"results/flow/{name}.flo"))
        assert np.median(flow, (0, 1)) == pytest.approx((3, 0), abs=0.5)
        with np.load(tmp_path / f"results/uncertainty/{name}.npz") as uncertainty:
            assert uncertainty["expected_error"].shape == flow.shape[:2]
            assert 0 < np.median(uncertainty["expected_error"]) < 1
    assert len(list(open_video(tmp_path / "results/video.mp4"))) == 2


def test_prepare_runs_or_names_the_excluded_library(flowunc, bin_directory, view, tmp_path):
    for name in ("image1", "image2"):
        write_image(tmp_path / f"pairs/{name}/a.png", view())
    write_flow(tmp_path / "pairs/flow/a.flo", np.zeros((100, 120, 2), np.float32))
    if (
        run_command(bin_directory / "python", "-c", "import sys; print(sys.version_info < (3, 15))")
        == "True\n"
    ):
        assert "Wrote 1 pair" in flowunc("prepare pairs -o prepared")
    else:
        command = [bin_directory / "flowunc", "prepare", "pairs", "-o", "prepared"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        (message,) = result.stderr.splitlines()
        assert result.returncode == 1
        assert "requires tensorflow-datasets" in message
        assert "Python 3.12 to 3.14" in message


def test_installation_trains(flowunc, tmp_path):
    flowunc(f"train flow {TINY_OVERRIDES} -o trained")
    assert (tmp_path / "trained/checkpoints/2").is_dir()
    assert (tmp_path / "trained/model.safetensors").is_file()


@pytest.mark.parametrize("location", ["checkout", "upload"])
def test_notebook_first_cell_installs_the_package(
    location, sources, clone, bin_directory, tmp_path
):
    run_command(
        *UV, "pip", "install", "--python", bin_directory.parent, "pip", "ipython", sources["wheel"]
    )
    run_command(*UV, "pip", "uninstall", "--python", bin_directory.parent, "flowunc")
    cells = json.loads((clone / "notebooks/video.ipynb").read_text("utf-8"))["cells"]
    first_cell = next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    if location == "upload":
        shutil.copy(sources["wheel"], tmp_path)
    directory = tmp_path if location == "upload" else clone / "notebooks"
    ipython_option = f"--ipython-dir={tmp_path}"
    run_command(
        bin_directory / "ipython",
        ipython_option,
        "-c",
        f"{first_cell}\nimport flowunc",
        cwd=directory,
    )
    assert list_installed_files(bin_directory) == list_files(clone / "flowunc")
