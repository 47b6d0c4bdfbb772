"""The manual's Python examples run as written."""

import re
from pathlib import Path
from unittest import mock

import matplotlib
import numpy as np
import pytest

from flowunc.data.formats import write_flow
from flowunc.data.images import write_image
from flowunc.data.normal_maps import write_normals

ROOT = Path(__file__).parent.parent
# data.md has a separate test below. The others need PyTorch or the hub, and run in tests_torch.
EXCLUDED_PAGES = "data", "normals", "normals-model-card", "raft"
PAGES = sorted(
    page.stem
    for page in ROOT.glob("docs/*.md")
    if "```python" in page.read_text("utf-8") and page.stem not in EXCLUDED_PAGES
)


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")


def run_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    namespace = {"__name__": "__main__"}
    exec("\n".join(blocks), namespace)
    return namespace


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_page_examples_run(page):
    assert "model" in run_examples(page)


def test_data_page_examples_run_up_to_the_first_batch(view):
    flow = np.ones((100, 120, 2), np.float32)
    for name in "000002_10.png", "KITTI/training/flow_occ/000002_10.png":
        write_flow(name, flow)
    write_flow("MPI-Sintel/training/flow/alley/frame_0001.flo", flow)
    for index in 0, 1:
        write_image(f"KITTI/training/image_2/000002_1{index}.png", view(index, index))
        write_image(f"MPI-Sintel/training/final/alley/frame_000{index + 1}.png", view(index, index))
    write_normals("opengl_normals.png", np.dstack([0 * flow, flow[..., 0]]), axes="opengl")
    with mock.patch("flowunc.train", autospec=True) as train:
        run_examples("docs/data.md")
    assert next(iter(train.call_args.args[1]))["flow"].shape == (8, 320, 512, 2)
