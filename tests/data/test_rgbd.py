import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from flowunc import InputError
from flowunc.data.datasets import open_dataset
from flowunc.data.rgbd import open_frames

toy = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "toy_normals.py")))
SAMPLES = Path(__file__).parents[3] / "shared/data"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the real samples")


@pytest.fixture
def rgbd_directory(tmp_path):
    return toy.write_rgbd_directory(tmp_path / "custom")


@pytest.mark.parametrize(
    ("image_path", "depth_path", "intrinsics_path"),
    [
        ("RGB/a.png", "Depth/a.tiff", "intrinsics.txt"),
        ("a.png", "a_depth.png", "a_intrinsics.txt"),
        ("a_img.png", "a_depth.npy", "a_intrins.txt"),
        ("frame-0.color.png", "frame-0.depth.pgm", "../camera-intrinsics.txt"),
        ("color/0.png", "depth/0.png", "intrinsic/intrinsic_color.txt"),
        ("rgb/1305031102.175304.png", "depth/1305031102.160407.png", "intrinsics.txt"),
    ],
)
@pytest.mark.parametrize("stride", [1, 2])
def test_open_frames_computes_normals_from_depth(
    tmp_path, image_path, depth_path, intrinsics_path, stride
):
    toy.write_array(tmp_path / "custom" / image_path, toy.create_image())
    toy.write_array(tmp_path / "custom" / depth_path, toy.create_depth(stride))
    (tmp_path / "custom" / intrinsics_path).parent.mkdir(exist_ok=True)
    np.savetxt(tmp_path / "custom" / intrinsics_path, toy.CAMERA_MATRIX)
    for dataset in open_frames(tmp_path / "custom"), open_dataset(tmp_path):
        assert (len(dataset), dataset.name, dataset.task) == (1, "custom", "normals")
        toy.assert_plane_item(dataset[0])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: (root / "intrinsics.txt").unlink(), "put the four numbers.*intrinsics.txt"),
        (lambda root: (root / "intrinsics.txt").write_text("60,5,50,5,30,25"), "must contain"),
        (
            lambda root: (root / "intrinsics.txt").write_text("30 25 15 12"),
            "far from the centre.*64x48",
        ),
        (lambda root: (root / "intrinsics.txt").write_text("60 30 50 25"), "The order is fx fy"),
        (
            lambda root: toy.write_array(root / "mask.png", toy.create_image()[:9]),
            r"mask.png: has shape \(9, 64\)",
        ),
        (lambda root: (root / "rgb/1.png").unlink(), "1.png: no colour image"),
        (
            lambda root: toy.write_array(root / "depth/0.png", toy.create_image()),
            "only a visualization of depth",
        ),
        (
            lambda root: toy.write_array(root / "depth/0.png", toy.create_depth()[:, :48]),
            "same view",
        ),
    ],
)
def test_open_frames_explains_invalid_directory(rgbd_directory, corrupt, message):
    corrupt(rgbd_directory)
    with pytest.raises(InputError, match=message):
        open_frames(rgbd_directory)[0]


def test_open_frames_applies_mask_to_every_frame(rgbd_directory):
    toy.write_array(rgbd_directory / "mask.png", toy.create_normal_map()[..., 0])
    toy.assert_plane_item(open_dataset(rgbd_directory)[1], 1, invalid_count=64)
    toy.assert_plane_item(
        open_frames(rgbd_directory, mask=np.indices((48, 64))[1] > 1)[2], 2, invalid_count=2 * 48
    )


def test_open_frames_accepts_intrinsics_argument(rgbd_directory):
    (rgbd_directory / "intrinsics.txt").unlink()
    toy.assert_plane_item(open_frames(rgbd_directory, intrinsics=toy.INTRINSICS)[2], 2)


@needs_samples
def test_open_frames_matches_tartanair_normals():
    computed = open_frames(SAMPLES / "rgbd/tartanair", smoothing=0)[0]
    expected = open_dataset(SAMPLES / "rgbd/tartanair")[0]
    common_valid = computed["valid"] & expected["valid"]
    assert common_valid.sum() > max(0.5 * expected["valid"].sum(), 0.99 * computed["valid"].sum())
    cosine = (computed["normals"] * expected["normals"]).sum(-1)[common_valid]
    assert np.degrees(np.arccos(np.median(cosine))) < 4


@needs_samples
def test_open_frames_matches_expected_kinect_table_normal():
    frame = open_frames(SAMPLES / "rgbd/tum", intrinsics=(520.9, 521.0, 325.1, 249.7))[0]
    table = np.s_[320:370, 150:350]
    assert frame["valid"][table].all()
    np.testing.assert_allclose(frame["normals"][table].mean((0, 1)), (0, 0.87, 0.5), atol=0.08)
