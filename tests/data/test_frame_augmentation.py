import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from flowunc import InputError
from flowunc.data.augmentation import Augmentation
from flowunc.data.frame_augmentation import FrameAugmentation, augment_frame
from flowunc.data.loading import Loader
from flowunc.data.rgbd import open_frames

toy = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "toy_normals.py")))


@pytest.fixture
def rgbd_directory(tmp_path):
    return toy.write_rgbd_directory(tmp_path / "custom")


def test_augment_frame_flip_matches_mirrored_scene(rgbd_directory, random):
    item = open_frames(rgbd_directory)[0] | {
        "image": random.integers(256, size=(48, 64, 3), dtype="u1")
    }
    item["valid"][:, :5] = False
    mirrored = augment_frame(
        item, random, crop=(48, 64), config=FrameAugmentation(flip=1, colour=0)
    )
    toy.write_array(rgbd_directory / "depth/0.png", toy.create_depth()[:, ::-1])
    expected = open_frames(rgbd_directory, intrinsics=(60, 50, 63 - 30, 25))[0]["normals"]
    np.testing.assert_allclose(mirrored["normals"], expected, atol=1e-4)
    np.testing.assert_allclose(mirrored["image"], item["image"][:, ::-1] / 255, atol=1e-6)
    np.testing.assert_array_equal(mirrored["valid"], item["valid"][:, ::-1])


@pytest.mark.parametrize("scale", [-3, -1, 0, 1])
def test_augment_frame_keeps_labels_aligned_with_image(random, scale):
    squares = np.kron(random.random((6, 8)) < 0.5, np.ones((8, 8), bool))
    item = {"image": np.dstack([squares] * 3) * 1.0, "valid": squares}
    item["normals"] = np.where(squares[..., None], toy.NORMAL, (0, 0, 1))
    config = FrameAugmentation(scale=(scale, scale), colour=0)
    crop = augment_frame(item, random, crop=(24, 20), config=config)
    assert crop["valid"].shape == (24, 20)
    np.testing.assert_array_equal(crop["image"][..., 0] > 0.5, crop["valid"])
    np.testing.assert_array_equal(crop["normals"][..., 1] > 0, crop["valid"])


def test_loader_resumes_and_augments_half_of_normals_frames(rgbd_directory):
    loader = Loader(open_frames(rgbd_directory)[2:], batch=100, crop=(8, 8), threads=1)
    batches = iter(loader)
    first, second = next(batches), next(batches)
    np.testing.assert_equal(next(loader.iterate_from(1)), second)
    assert first.keys() == {"image", "normals", "valid"}
    assert 30 < np.isclose(first["image"][:, 0, 0, 0], 2 / 255).sum() < 70
    assert 30 < (first["normals"][:, 0, 0, 0] < 0).sum() < 70
    with pytest.raises(InputError, match="takes `FrameAugmentation`"):
        Loader(open_frames(rgbd_directory), batch=1, crop=(8, 8), augmentation=Augmentation())


def test_augment_frame_treats_non_finite_normals_as_unlabelled(random):
    normals = np.tile(toy.NORMAL, (48, 64, 1))
    normals[0, :3] = (np.nan, 0, 1), (0, np.inf, 0), (0, 0, 0)
    item = {"image": toy.create_image(), "normals": normals, "valid": np.ones((48, 64), bool)}
    crop = augment_frame(item, random, crop=(48, 64), config=FrameAugmentation(flip=0))
    assert np.flatnonzero(~crop["valid"]).tolist() == [0, 1, 2]
    assert (crop["normals"][0, :3] == (0, 0, 1)).all()
