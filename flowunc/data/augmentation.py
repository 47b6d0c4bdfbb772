"""RAFT's augmentations (Teed and Deng, 2020) for labelled pairs, on the host.

Resizing, flipping and cropping form one affine map, so the cost depends only on the crop's size.
"""

import dataclasses
from typing import NamedTuple

import cv2
import numpy as np

from flowunc import tasks
from flowunc.data.datasets import Item
from flowunc.data.images import to_unit_range
from flowunc.data.labels import convert_mask, extract_labels
from flowunc.errors import InputError

_MIN_DENSE_FRACTION = 0.95  # Labels that cover less of the frame are treated as sparse.
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The augmentation config for pairs with ground-truth flow.

    Sparse labels get no stretch, no vertical flip, and weaker jitter that is equal in both frames.

    Attributes:
        scale: the range of log2 of the resize factor.
        stretch: the largest additional change of each axis, also in log2.
        flips: the probabilities of a horizontal and of a vertical flip.
        colour: the strength of the colour jitter, in 0..2, where 1 is RAFT's.
        erase: the probability of filling boxes in frame 2 with its mean colour.

    Raises:
        InputError: if a value is out of range.
    """

    scale: tuple[float, float] = (-0.2, 0.6)
    stretch: float = 0.2
    flips: tuple[float, float] = (0.5, 0.1)
    colour: float = 1.0
    erase: float = 0.5

    def __post_init__(self) -> None:
        if len(self.scale) != 2 or not -8 <= self.scale[0] <= self.scale[1] <= 8:
            raise InputError(f"`scale` must be a (min, max) of log2 within -8..8, got {self.scale}")
        values = *self.flips, self.stretch, self.erase, self.colour / 2
        if len(self.flips) != 2 or not all(0 <= value <= 1 for value in values):
            raise InputError(
                "`stretch`, `erase` and two `flips` must be in 0..1, and `colour` in 0..2, "
                f"got {self}"
            )


class _CropTransform(NamedTuple):
    """Maps the frame's point (x, y) to `gain * (x, y) + offset` in the crop."""

    gain: np.ndarray
    offset: np.ndarray
    size: tuple[int, int]  # Width and height.

    def resample_array(
        self, array: np.ndarray, interpolation: int = cv2.INTER_LINEAR
    ) -> np.ndarray:
        matrix = np.column_stack([np.diag(self.gain), self.offset])
        return cv2.warpAffine(
            array, matrix, self.size, flags=interpolation, borderMode=cv2.BORDER_REPLICATE
        )


def augment_pair(
    item: Item, rng: np.random.Generator, *, crop: tuple[int, int], config: Augmentation
) -> Item:
    """Returns a random (height, width) crop, with float images in 0..1. Small frames are upsampled.

    An `occluded` mask is extended to the pixels whose match is erased or outside the crop.
    """
    name = item.get("name", "a pair")
    flow, valid = extract_labels(item, tasks.FLOW, name)  # Interpolation would spread NaN.
    if any(item[key].shape[:2] != valid.shape for key in tasks.FLOW.input_keys):
        raise InputError(
            f"{name}: the images have shapes {item['image1'].shape} and {item['image2'].shape}, "
            f"but `flow` has shape {flow.shape}"
        )
    item = item | {"flow": flow, "valid": valid}
    if "occluded" in item:
        item["occluded"] = convert_mask(item["occluded"], valid.shape, f"{name}: occluded")
    is_sparse = bool(item["valid"].mean() < _MIN_DENSE_FRACTION)
    transform = _sample_transform(rng, item["valid"].shape, crop, config, is_sparse)
    transform_labels = _transform_sparse_labels if is_sparse else _transform_dense_labels
    labels = transform_labels(item, transform)
    labels["flow"] *= transform.gain.astype(np.float32)

    image2, erased = item["image2"].copy(), np.zeros(item["valid"].shape, np.uint8)
    if rng.random() < config.erase:
        for _ in range(rng.integers(1, 3)):
            top, left = (rng.integers(side) for side in erased.shape)
            height, width = rng.integers(50, 100, 2)
            box = np.s_[top : top + height, left : left + width]
            image2[box], erased[box] = cv2.mean(item["image2"])[:3], 1
    if "occluded" in labels:
        is_match_missing = _sample_mask_at_targets(
            transform.resample_array(erased, cv2.INTER_NEAREST), labels["flow"]
        )
        labels["occluded"] = (labels["occluded"] | is_match_missing) & labels["valid"]

    images = [to_unit_range(transform.resample_array(image)) for image in (item["image1"], image2)]
    if is_sparse or rng.random() < 0.8:
        images = _jitter_colours(rng, images, config.colour, is_sparse)
    else:
        images = [_jitter_colours(rng, [image], config.colour, is_sparse)[0] for image in images]
    return {"image1": images[0], "image2": images[1], **labels}


def _sample_transform(
    rng: np.random.Generator,
    shape: tuple[int, int],
    crop: tuple[int, int],
    config: Augmentation,
    is_sparse: bool,
) -> _CropTransform:
    frame_size, size = np.array(shape[::-1]), np.array(crop[::-1])
    scale = np.ones(2)
    if rng.random() < 0.8:
        scale *= 2 ** rng.uniform(*config.scale)
        if not is_sparse and rng.random() < 0.8:
            scale *= 2 ** rng.uniform(-config.stretch, config.stretch, 2)
    scale *= max(1, *(size / (frame_size * scale)))
    max_corner = np.maximum(frame_size * scale - size, 0).astype(int)
    # Sparse labels are densest at the bottom and largest at the sides, so favour those edges.
    margin_before, margin_after = ((50, 0), (50, 20)) if is_sparse else ((0, 0), (0, 0))
    corner = rng.integers(np.negative(margin_before), max_corner + margin_after, endpoint=True)
    corner = corner.clip(0, max_corner)
    offset = (scale - 1) / 2 - corner  # Pixel centres have integer coordinates.
    flip = rng.random(2) < (config.flips[0], 0 if is_sparse else config.flips[1])
    gain, offset = np.where(flip, -scale, scale), np.where(flip, size - 1 - offset, offset)
    return _CropTransform(gain, offset, (crop[1], crop[0]))


def _transform_dense_labels(item: Item, transform: _CropTransform) -> Item:
    """Interpolates bilinearly. A vector is invalid if any invalid one contributes to it."""
    flow, valid = transform.resample_array(item["flow"]), np.ones(transform.size[::-1], bool)
    if not item["valid"].all():
        valid = transform.resample_array((~item["valid"]).astype(np.float32)) == 0
        flow[~valid] = 0
    labels = {"flow": flow, "valid": valid}
    if "occluded" in item:
        labels["occluded"] = (
            transform.resample_array(item["occluded"].astype(np.uint8), cv2.INTER_NEAREST) > 0
        )
    return labels


def _transform_sparse_labels(item: Item, transform: _CropTransform) -> Item:
    """Scatters each valid vector to the nearest output pixel, without interpolation."""
    rows, columns = np.nonzero(item["valid"])
    x = np.rint(columns * transform.gain[0] + transform.offset[0]).astype(int)
    y = np.rint(rows * transform.gain[1] + transform.offset[1]).astype(int)
    inside = (x >= 0) & (x < transform.size[0]) & (y >= 0) & (y < transform.size[1])
    source, target = (rows[inside], columns[inside]), (y[inside], x[inside])
    labels: Item = {}
    for key in ("flow", "valid", "occluded"):
        if key in item:
            labels[key] = np.zeros(transform.size[::-1] + item[key].shape[2:], item[key].dtype)
            labels[key][target] = item[key][source]
    return labels


def _sample_mask_at_targets(mask: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Returns `mask` at each pixel's flow target, and True where that is outside the image."""
    y, x = (np.arange(side, dtype=np.float32) for side in mask.shape)
    targets = flow[..., 0] + x, flow[..., 1] + y[:, None]
    return cv2.remap(mask, *targets, cv2.INTER_NEAREST, borderValue=1) > 0


def _jitter_colours(
    rng: np.random.Generator, images: list[np.ndarray], strength: float, is_sparse: bool
) -> list[np.ndarray]:
    """Applies one change of hue, saturation, contrast and brightness to all `images`."""
    max_factor_change, max_hue_angle = (0.3, 0.6) if is_sparse else (0.4, 1.0)
    saturation, contrast, brightness = 1 + strength * rng.uniform(
        -max_factor_change, max_factor_change, 3
    )
    angle = strength * rng.uniform(-max_hue_angle, max_hue_angle)
    hue = cv2.Rodrigues(np.full(3, angle / np.sqrt(3)))[0]  # A rotation about the grey axis.
    mixing = (saturation * np.eye(3) + (1 - saturation) * _LUMA_WEIGHTS) @ hue
    mean_luma = np.mean([_LUMA_WEIGHTS @ cv2.mean(image)[:3] for image in images])
    matrix = brightness * np.column_stack(
        [contrast * mixing, np.full(3, (1 - contrast) * mean_luma)]
    )
    return [cv2.transform(image, matrix).clip(0, 1) for image in images]
