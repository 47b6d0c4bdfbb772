import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from flowunc.data.datasets import open_dataset, write_prepared
from flowunc.errors import InputError

toy = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "toy_flow.py")))


def test_open_dataset_filters_splits_subsets_and_slices(tmp_path):
    toy.write_things(tmp_path / "things")
    write_prepared(open_dataset(tmp_path / "things"), tmp_path / "copy")
    for directory in (tmp_path / "things", tmp_path / "copy"):
        assert {x["subset"] for x in open_dataset(directory)} == {"train clean", "validation clean"}
        validation_split = open_dataset(directory, split="validation", subset="clean")
        assert [(x["subset"], x["name"][:10]) for x in validation_split] == [
            ("clean", "clean/TEST")
        ] * 2

    toy.write_sintel(tmp_path / "sintel")
    final = open_dataset(tmp_path / "sintel/training", subset="final")
    assert list(toy.summarize_pairs(final[1:])) == ["final/cave/frame_0035"]
    with pytest.raises(InputError, match=r"no split 'validation'.*train"):
        open_dataset(tmp_path / "sintel", split="validation")


def test_open_dataset_error_gives_layout_and_download_url(tmp_path):
    with pytest.raises(InputError, match=r"no such directory.*training/flow/.*sintel\.is\.tue"):
        open_dataset(tmp_path / "MPI-Sintel")
    with pytest.raises(InputError, match=r"flow_FW_left.*spring-benchmark\.org"):
        open_dataset(tmp_path, kind="spring")
    with pytest.raises(InputError, match=r"image1/NAME\.png.*chairs, things"):
        open_dataset(tmp_path)
    toy.write_kitti2015(tmp_path / "a")
    with pytest.raises(InputError, match=r"no frames with ground-truth flow.*flow_occ.*cvlibs"):
        open_dataset(tmp_path / "a/testing")


def test_open_dataset_rejects_several_datasets(tmp_path):
    toy.write_middlebury(tmp_path / "a")
    toy.write_chairs(tmp_path / "b")
    with pytest.raises(InputError, match="several datasets"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path, kind="chairs")) == 3


def double_directory(directory, outer_name=None):
    """Moves NAME to `outer_name`/NAME, by default NAME/NAME."""
    temporary = directory.rename(directory.with_name("temporary"))
    (outer := directory.with_name(outer_name or directory.name)).mkdir()
    temporary.rename(outer / directory.name)


@pytest.mark.parametrize("layout_name", toy.WRITERS)
def test_open_dataset_reads_archives_extracted_into_doubled_directories(tmp_path, layout_name):
    root = tmp_path / "download"
    toy.WRITERS[layout_name](root)
    expected = list(open_dataset(root))
    for directory in [*filter(Path.is_dir, root.iterdir()), root]:
        double_directory(directory)
    np.testing.assert_equal(list(open_dataset(tmp_path)), expected)


@pytest.mark.parametrize(
    ("layout_name", "outer_names"),
    [
        ("middlebury", {"other-data": "other-color-twoframes", "other-gt-flow": None}),
        ("things", {x: f"flyingthings3d__{x}" for x in ("frames_cleanpass", "optical_flow")}),
        ("sintel", dict.fromkeys(["training/clean", "training/flow", "training/occlusions"])),
        (
            "kitti2015",
            dict.fromkeys(["training/image_2", "training/flow_occ", "training/flow_noc"]),
        ),
    ],
)
def test_open_dataset_reads_separately_extracted_archives(tmp_path, layout_name, outer_names):
    toy.WRITERS[layout_name](tmp_path)
    expected = list(open_dataset(tmp_path))
    for name, outer_name in outer_names.items():
        double_directory(tmp_path / name, outer_name)
    np.testing.assert_equal(list(open_dataset(tmp_path)), expected)
