"""Bae et al.'s augmentations (2021) for frames labelled with normals, on the host."""

import dataclasses

import cv2
import numpy as np

from flowunc import tasks
from flowunc.data.datasets.base import Item, build_normals_item
from flowunc.data.images import to_unit_range
from flowunc.data.labels import extract_labels
from flowunc.errors import InputError


@dataclasses.dataclass(frozen=True)
class FrameAugmentation:
    """The augmentation config for frames with ground-truth normals. The defaults are the paper's.

    Resizing and cropping do not rotate the normals. A flip negates their x component.

    Attributes:
        scale: the range of log2 of the resize factor.
        flip: the probability of a horizontal flip.
        colour: the probability of a change of gamma, brightness and tint.

    Raises:
        InputError: if a value is out of range.
    """

    scale: tuple[float, float] = (0.0, 0.0)
    flip: float = 0.5
    colour: float = 0.5

    def __post_init__(self) -> None:
        if len(self.scale) != 2 or not -8 <= self.scale[0] <= self.scale[1] <= 8:
            raise InputError(f"`scale` must be a (min, max) of log2 within -8..8, got {self.scale}")
        if not (0 <= self.flip <= 1 and 0 <= self.colour <= 1):
            raise InputError(f"`flip` and `colour` must be probabilities in 0..1, got {self}")


def augment_frame(
    item: Item, rng: np.random.Generator, *, crop: tuple[int, int], config: FrameAugmentation
) -> Item:
    """Returns a random (height, width) crop, with a float image in 0..1. Upsamples small frames."""
    normals, valid = extract_labels(item, tasks.NORMALS, item.get("name", "a frame"))
    image, shape = item["image"], np.array(item["image"].shape[:2])
    scale = max(2 ** rng.uniform(*config.scale), *(crop / shape))
    size = np.rint(shape * scale).astype(int)
    if scale != 1:
        interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
        image = cv2.resize(image, size[::-1].tolist(), interpolation=interpolation)
    top, left = rng.integers(size - crop, endpoint=True)
    frame = {
        key: value[top : top + crop[0], left : left + crop[1]]
        for key, value in build_normals_item(image, normals, valid).items()
    }
    if rng.random() < config.flip:
        frame = {key: value[:, ::-1] for key, value in frame.items()}
        frame["normals"] = frame["normals"] * np.array([-1, 1, 1], np.float32)
    frame["image"] = to_unit_range(frame["image"])
    if rng.random() < config.colour:
        gamma, gain = rng.uniform(0.9, 1.1), rng.uniform(0.75, 1.25) * rng.uniform(0.9, 1.1, 3)
        frame["image"] = np.minimum(frame["image"] ** gamma * gain.astype(np.float32), 1)
    return frame
