import csv
import runpy
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from flowunc.data.datasets import open_dataset
from flowunc.errors import InputError

toy = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "toy_flow.py")))
SAMPLES = Path(__file__).parents[4] / "shared/data"


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the sample datasets")
def test_open_dataset_matches_sample_file_list():
    with (SAMPLES / "flow_pairs.tsv").open() as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    directories = "kitti2015", "kitti2012", "sintel", "middlebury", "chairs"
    items = (item for directory in directories for item in open_dataset(SAMPLES / directory))
    for item, row in zip(items, rows, strict=True):
        for key in ("image1", "image2"):
            assert np.array_equal(item[key], cv2.imread(str(SAMPLES / row[key]))[..., ::-1])
        if row["flow"].endswith(".flo"):
            expected_flow = cv2.readOpticalFlow(str(SAMPLES / row["flow"]))
            valid = (abs(expected_flow) < 1e9).all(-1)
        else:
            stored = cv2.imread(str(SAMPLES / row["flow"]), cv2.IMREAD_UNCHANGED)
            expected_flow, valid = stored[..., :0:-1] / 64 - 512, stored[..., 0] > 0
        assert np.array_equal(item["valid"], valid)
        assert np.array_equal(item["flow"], np.where(valid[..., None], expected_flow, 0))


@pytest.mark.quick
def test_open_dataset_reads_occlusion_masks(tmp_path):
    toy.write_sintel(tmp_path / "a")
    np.testing.assert_array_equal(open_dataset(tmp_path / "a")[0]["occluded"], np.eye(*toy.SHAPE))
    toy.write_kitti2015(tmp_path / "b")
    item = open_dataset(tmp_path / "b")[0]
    assert item["valid"][:, 0].tolist() == [False, True, True, True]
    assert item["occluded"][:, 0].tolist() == [False, True, False, False]


def test_things_layout_invalidates_rendering_errors(tmp_path):
    toy.write_things(tmp_path)
    labels = np.ones((*toy.SHAPE, 3), np.float32)
    labels[0, :4, 1] = np.nan, np.inf, -1000, 999
    cv2.imwrite(str(next(tmp_path.glob("*/TRAIN/*/*/into_future/left/*6_L.pfm"))), labels)
    item = open_dataset(tmp_path, split="train")[0]
    assert item["valid"][0].tolist() == [False, False, False, True, True, True]
    assert item["flow"][0, :, 1].tolist() == [0, 0, 0, 999, 1, 1]


def test_chairs_layout_follows_split_list(tmp_path):
    toy.write_chairs(tmp_path)
    assert list(toy.summarize_pairs(open_dataset(tmp_path, split="validation"))) == ["00002"]
    assert list(toy.summarize_pairs(open_dataset(tmp_path / "release", split="train"))) == [
        "00001",
        "00003",
    ]
    (tmp_path / "FlyingChairs_train_val.txt").write_text("1\n2\n")
    with pytest.raises(InputError, match=r"train_val\.txt: line 3"):
        open_dataset(tmp_path)
    (tmp_path / "FlyingChairs_train_val.txt").unlink()
    with pytest.raises(InputError, match=r"lacks FlyingChairs_train_val\.txt"):
        open_dataset(tmp_path, split="validation")
    with pytest.warns(UserWarning, match="validation pairs count as training"):
        assert len(open_dataset(tmp_path, split="train")) == 3


def test_sintel_layout_names_missing_frame(tmp_path):
    toy.write_sintel(tmp_path)
    (tmp_path / "training/final/cave/frame_0036.png").unlink()
    with pytest.raises(InputError, match=r"frame_0036\.png: no such file"):
        open_dataset(tmp_path)


def test_pairs_layout_rejects_mismatched_files(tmp_path):
    toy.write_pairs(tmp_path)
    toy.write_frame(tmp_path / "image2/car 10.bmp", 2, shape=(4, 5))
    with pytest.raises(InputError, match=r"car 10\.bmp: is 5x4.*6x4"):
        open_dataset(tmp_path)[1]
    toy.write_constant_flow(tmp_path / "flow/bus.flo", 0)
    with pytest.raises(InputError, match=r"bus\.flo: no image1 or image2"):
        open_dataset(tmp_path)
    toy.write_constant_flow(tmp_path / "flow/bus.npy", 0)
    with pytest.raises(InputError, match="have the same name 'bus'"):
        open_dataset(tmp_path)
