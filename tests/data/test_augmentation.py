import dataclasses

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from flowunc.data.augmentation import Augmentation, augment_pair
from flowunc.errors import InputError

IDENTITY = Augmentation(scale=(0, 0), stretch=0, flips=(0, 0), colour=0, erase=0)
GEOMETRY_ONLY = Augmentation(scale=(-0.5, 0.8), flips=(0.5, 0.5), colour=0, erase=0)


def create_ramp_pair(height=60, width=90, valid_fraction=1.0):
    """Frame 1's red and green encode each pixel's position, and frame 2 is an affine map of it."""
    points = np.stack(np.indices((height, width))[::-1], -1).astype(float)
    matrix, shift = np.array([[1.03, 0.02], [-0.04, 0.98]]), np.array([3, -2])
    valid = np.random.default_rng(0).random((height, width)) < valid_fraction

    def encode_positions(positions):
        return np.rint((np.dstack([positions, valid * 0]) + 20) * 256).astype(np.uint16)

    return {
        "image1": encode_positions(points),
        "image2": encode_positions((points - shift) @ np.linalg.inv(matrix)),
        "flow": ((points @ matrix + shift - points) * valid[..., None]).astype(np.float32),
        "valid": valid,
    }


def decode_positions(image):
    return image[..., :2] * 65535 / 256 - 20


def sample_crops(item, config, crop=(32, 48), count=30):
    rng = np.random.default_rng(0)
    return [augment_pair(item, rng, crop=crop, config=config) for _ in range(count)]


@pytest.mark.parametrize("valid_fraction", [1, 0.98, 0.3])
@pytest.mark.parametrize("size", [(60, 90), (20, 30)])
@pytest.mark.quick
def test_augment_pair_preserves_correspondence(valid_fraction, size):
    for output in sample_crops(create_ramp_pair(*size, valid_fraction), GEOMETRY_ONLY):
        assert output["image1"].shape == (32, 48, 3)
        y, x = np.indices((32, 48)) + np.moveaxis(output["flow"], -1, 0)[::-1]
        is_interior = output["valid"] & (x > 1) & (x < 46) & (y > 1) & (y < 30)
        sampled = [
            map_coordinates(decode_positions(output["image2"])[..., c], [y, x], order=1)
            for c in (0, 1)
        ]
        error = abs(np.stack(sampled, -1) - decode_positions(output["image1"]))[1:-1, 1:-1]
        assert error[is_interior[1:-1, 1:-1]].max() < 0.1
        assert not output["flow"][~output["valid"]].any()


def test_augment_pair_never_interpolates_sparse_flow():
    item = create_ramp_pair(valid_fraction=0.1)
    item["flow"][item["valid"]] = 4, -8
    item["occluded"] = item["valid"] & (np.indices((60, 90))[1] % 2 == 0)
    config = dataclasses.replace(GEOMETRY_ONLY, scale=(1, 1))
    outputs = sample_crops(item, config)
    vectors = {
        tuple(vector) for output in outputs for vector in output["flow"][output["valid"]].tolist()
    }
    assert vectors == {(4, -8), (-4, -8), (8, -16), (-8, -16)}  # No stretch, and no vertical flip.
    for output in outputs:
        x, y = np.rint(decode_positions(output["image1"])[output["valid"]]).astype(int).T
        assert item["valid"][y, x].all()
        assert len(set(zip(x, y, strict=True))) == len(x)
        assert output["occluded"][output["valid"]][item["occluded"][y, x]].all()


@pytest.mark.parametrize("valid_fraction", [1, 0.98, 0.3])
def test_augment_pair_identity_config_crops_exactly_at_every_offset(valid_fraction):
    item, corners = create_ramp_pair(34, 50, valid_fraction), set()
    for output in sample_crops(item, IDENTITY, count=300):
        left, top = np.rint(decode_positions(output["image1"])[0, 0]).astype(int)
        corners.add((left, top))
        window = np.s_[top : top + 32, left : left + 48]
        assert np.array_equal(output["flow"], item["flow"][window])
        assert np.array_equal(output["valid"], item["valid"][window])
        assert abs(output["image2"] - item["image2"][window] / 65535).max() < 1e-6
    assert corners >= {(0, 0), (0, 2), (2, 0), (2, 2)}


def test_augment_pair_marks_erased_and_cropped_matches_occluded():
    image = np.random.default_rng(0).integers(0, 256, (150, 200, 3), np.uint8)
    item = {
        "image1": image,
        "image2": np.roll(image, 5, axis=1),
        "flow": np.full((150, 200, 2), [5, 0], np.float32),
        "valid": np.ones((150, 200), bool),
        "occluded": np.zeros((150, 200), bool),
    }
    for output in sample_crops(
        item, dataclasses.replace(IDENTITY, erase=1), crop=(150, 200), count=5
    ):
        changed = abs(output["image2"][:, 5:] - output["image1"][:, :-5]).max(-1) > 1e-4
        assert changed.any()
        assert np.array_equal(output["occluded"][:, :-5], changed)
        assert output["occluded"][:, -5:].all()
    assert np.array_equal(item["image2"], np.roll(image, 5, axis=1))


@pytest.mark.parametrize(("valid_fraction", "low", "high"), [(1, 0.12, 0.28), (0.3, 0, 0)])
def test_augment_pair_jitters_asymmetrically_only_for_dense_labels(valid_fraction, low, high):
    item = create_ramp_pair(32, 48, valid_fraction)
    item["image1"] = item["image2"] = np.random.default_rng(0).integers(0, 256, (32, 48, 3), "u1")
    outputs = sample_crops(item, dataclasses.replace(IDENTITY, colour=1), count=200)
    assert (
        low <= np.mean([(output["image1"] != output["image2"]).any() for output in outputs]) <= high
    )
    images = np.stack([output["image1"] for output in outputs])
    assert (images.min(), images.max(), images.dtype) == (0, 1, np.float32)
    assert images.mean((1, 2, 3)).std() > 0.05


def test_augment_pair_preserves_greyscale():
    item = create_ramp_pair()
    item["image1"] = np.repeat(item["image1"][..., :1], 3, -1)
    assert all(
        np.ptp(output["image1"], axis=-1).max() < 1e-6
        for output in sample_crops(item, Augmentation())
    )


@pytest.mark.parametrize("options", [{"scale": (1, 0)}, {"flips": (0.5,)}, {"erase": 50}])
def test_augmentation_rejects_invalid_options(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Augmentation(**options)


@pytest.mark.parametrize("valid_fraction", [0.98, 0.3])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e10])
def test_augment_pair_treats_non_finite_flow_as_unlabelled(valid_fraction, value):
    item = create_ramp_pair(valid_fraction=valid_fraction)
    expected = sample_crops(item, GEOMETRY_ONLY, count=3)
    flow = np.where(item["valid"][..., None], item["flow"], value)
    for valid in np.uint8(255) * item["valid"], np.ones((60, 90), bool):
        outputs = sample_crops(item | {"flow": flow, "valid": valid}, GEOMETRY_ONLY, count=3)
        np.testing.assert_equal(outputs, expected)
