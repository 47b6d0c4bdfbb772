"""A dataset as a sequence of lazily read examples, and the functions that build their items."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowunc.data.formats import read_map
from flowunc.data.images import IMAGE_SUFFIXES, read_image, read_orientation, read_stored_image
from flowunc.data.labels import convert_mask
from flowunc.errors import InputError
from flowunc.tasks import TASKS

_VALID_TAGS = "valid", "valid_mask"  # Unlike "mask", these never name a segmentation.
_MIN_BINARY_FRACTION = 0.9  # Of a mask's positive pixels. The others are on antialiased edges.

type Item = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Example:
    """One example's metadata, and the function that reads its arrays.

    Attributes:
        name: unique within the dataset.
        read: returns the example's images and labels, with the keys that `Dataset` lists.
        subset: a group that the benchmark reports separately, such as Sintel's "clean" and "final".
        split: "train", "validation" or "test", or empty if the dataset's split list is missing.
        has_occlusion: whether `read` returns an `occluded` mask.
    """

    name: str
    read: Callable[[], Item]
    subset: str = ""
    split: str = "train"
    has_occlusion: bool = False


@dataclasses.dataclass(frozen=True)
class Dataset(Sequence):
    """A sequence of labelled pairs or frames, which are read lazily.

    A slice is a smaller dataset, and an item is a dict of:

    - `name`, which is unique in the dataset, and `subset`, which is empty if there are none;
    - `image1` and `image2`, or for normals `image`: (H, W, 3) RGB, uint8 or uint16;
    - `valid`: (H, W) bool, where the pixel has a label;
    - `flow`: (H, W, 2) float32 in pixels, and zero where invalid, or `normals`: (H, W, 3) float32
      unit vectors, and (0, 0, 1) where invalid;
    - `occluded`: (H, W) bool, only if the pair has such labels.

    Attributes:
        name: identifies the dataset in reports.
        kind: the name of the directory layout, such as "sintel".
        examples: each example's metadata and reader.
        task: "flow" or "normals".
    """

    name: str
    kind: str
    examples: tuple[Example, ...] = dataclasses.field(repr=False)
    task: str = "flow"

    @property
    def unit(self) -> str:
        """The noun for one example: "pair" or "frame"."""
        return TASKS[self.task].example_unit

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return dataclasses.replace(self, examples=self.examples[index])
        example = self.examples[index]
        return {"name": example.name, "subset": example.subset, **example.read()}


def enter_doubled_directory(directory: Path) -> Path:
    """Returns NAME/NAME if it exists, as extracting NAME.zip into NAME creates, or else NAME."""
    inner_directory = directory / directory.name
    return inner_directory if inner_directory.is_dir() else directory


def glob_extracted(root: Path, pattern: str) -> Iterator[Path]:
    """Yields the matches of `pattern`, and those in which its first directory is doubled."""
    yield from root.glob(pattern)
    if "/" in pattern:
        for path in root.glob(f"{pattern.partition('/')[0]}/{pattern}"):
            outer_name, inner_name = path.relative_to(root).parts[:2]
            if outer_name == inner_name:
                yield path


def read_integer_image(path: Path, label_paths: Sequence[Path | None]) -> np.ndarray:
    """Reads an upright frame, and checks that no EXIF tag misaligns it with its label files."""
    image = read_image(path)
    if image.dtype not in (np.uint8, np.uint16):
        raise InputError(f"{path}: a frame must have 8 or 16 bits per channel, got {image.dtype}")
    orientation = read_orientation(path) if label_paths else 1
    # After a quarter turn, the size of an untagged label shows whether it is upright.
    is_size_decisive = orientation >= 5 and abs(image.shape[0] / image.shape[1] - 1) > 0.02
    for label_path in filter(None, label_paths):
        is_image = label_path.suffix.lower() in IMAGE_SUFFIXES
        label_orientation = read_orientation(label_path) if is_image else 1
        if label_orientation != orientation and not (label_orientation == 1 and is_size_decisive):
            raise InputError(
                f"{path} has EXIF orientation {orientation}, but {label_path} has "
                f"{label_orientation}, so their pixels may not be aligned; save both upright, "
                "without the tag"
            )
    return image


def apply_custom_masks(
    item: Item, masks: Sequence[Path | np.ndarray], label_shape: tuple[int, ...]
) -> Item:
    """Applies a user's masks, whose shape is the image's (H, W) or `label_shape`."""
    for mask in masks:
        if isinstance(mask, np.ndarray):
            item = apply_mask(item, mask, "`mask`")
        elif (values := _read_validity_mask(mask)) is not None:
            if values.shape == label_shape:
                values = _resize_nearest(values, item["valid"].shape)
            item = apply_mask(item, values, f"{mask}:")
    return item


def _read_validity_mask(path: Path) -> np.ndarray | None:
    """Returns None for a segmentation: a frame's own "mask" in colour, or with several labels."""
    stem, directory_name = path.stem.lower(), path.parent.name.lower()
    if stem == "mask" or stem.endswith(_VALID_TAGS) or directory_name in _VALID_TAGS:
        return read_map(path)
    if path.suffix.lower() == ".png":
        samples = read_stored_image(path).samples
        if samples.shape[-1] >= 3 and (samples[..., :2] != samples[..., 1:3]).any():
            return None
    values = read_map(path)
    labels = values[values > 0]
    is_binary = not labels.size or (labels == labels.max()).mean() >= _MIN_BINARY_FRACTION
    return values if is_binary else None


def apply_mask(item: Item, mask: np.ndarray, name: str) -> Item:
    """Invalidates the labels where the (H, W) `mask` is not positive. `name` is used in errors."""
    valid = item["valid"] & convert_mask(mask, item["valid"].shape, name)
    key, fill_value = ("flow", (0, 0)) if "flow" in item else ("normals", (0, 0, 1))
    labels = np.where(valid[..., None], item[key], np.array(fill_value, np.float32))
    return item | {key: labels, "valid": valid}


def build_normals_item(image: np.ndarray, normals: np.ndarray, valid: np.ndarray) -> Item:
    """Resizes the labels to the image by nearest neighbour, so that surfaces are not blended."""
    normals, valid = (_resize_nearest(labels, image.shape[:2]) for labels in (normals, valid))
    return {"image": image, "normals": normals, "valid": valid}


def _resize_nearest(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    for axis, size in enumerate(shape):
        if values.shape[axis] != size:
            values = values.take((2 * np.arange(size) + 1) * values.shape[axis] // (2 * size), axis)
    return np.ascontiguousarray(values)
