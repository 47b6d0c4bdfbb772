"""Which pixels have a label. Files, datasets and in-memory examples follow the same rules."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from flowunc import tasks
from flowunc.errors import InputError
from flowunc.limits import UNKNOWN_FLOW
from flowunc.ops.numerics import compute_valid_flow_mask

# The names of a mask that is positive at labelled pixels. The longest comes first, for patterns.
MASK_NAMES = "valid_mask", "valid", "mask"


def convert_to_float32(values: Any) -> np.ndarray:
    """Casts to float32. The masked entries of a `numpy.ma` array become NaN."""
    with np.errstate(over="ignore"):  # A value that overflows float32 is invalid in any case.
        if isinstance(values, np.ma.MaskedArray):
            return values.astype(np.float32).filled(np.nan)
        return np.asarray(values, np.float32)


def compute_vector_lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...k,...k", vectors, vectors))


def compute_label_mask(labels: np.ndarray) -> np.ndarray:
    """Returns where (..., 2) flow is valid, or where (..., 3) normals are finite and nonzero."""
    if labels.shape[-1] == tasks.FLOW.channel_count:
        return compute_valid_flow_mask(labels)
    lengths = compute_vector_lengths(labels)
    return np.isfinite(lengths) & (lengths > 0)


def convert_mask(mask: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Returns where `mask` is positive, as a bool array of `shape`. `name` is used in errors."""
    mask = np.ma.filled(mask, 0) if isinstance(mask, np.ma.MaskedArray) else np.asarray(mask)
    if mask.ndim == 0:  # It applies to every pixel.
        return np.full(shape, mask > 0)
    if mask.squeeze().shape != tuple(size for size in shape if size != 1):
        raise InputError(f"{name} has shape {mask.shape}; expected a mask of shape {shape}")
    return (mask if mask.dtype == bool else mask > 0).reshape(shape)


def merge_masks(
    masks: Mapping[str, Any], shape: tuple[int, ...], source: object
) -> np.ndarray | None:
    """Returns the validity mask, or None if `masks` is empty. Several masks must be equal."""
    converted = [convert_mask(mask, shape, f"{source}: {key}") for key, mask in masks.items()]
    if not all(np.array_equal(converted[0], other) for other in converted[1:]):
        raise InputError(
            f"{source}: the masks {' and '.join(map(repr, masks))} differ; keep only the one that "
            "marks the labelled pixels"
        )
    return converted[0] if converted else None


def extract_labels(
    example: Mapping[str, Any], task: tasks.Task, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns an example's ground truth and its validity mask, without modifying `example`.

    Args:
        example: has `task.label_key`, and optionally a mask under one of `MASK_NAMES`.
        task: determines the label's key and channel count.
        name: identifies the example in errors.

    Returns:
        labels: (H, W, C) float32, finite everywhere and below `UNKNOWN_FLOW`.
        valid: (H, W) bool, where both the mask and `compute_label_mask` are true.

    Raises:
        InputError: if a shape or the label's dtype is invalid, or a boolean map would be unused.
    """
    key, channel_count = task.label_key, task.channel_count
    if (dtype := np.asarray(example[key]).dtype).kind in "bucOSU":
        raise InputError(f"{name}: `{key}` must have a signed numeric dtype, got {dtype}")
    labels = convert_to_float32(example[key])
    if labels.ndim != 3 or labels.shape[-1] != channel_count or not labels.size:
        raise InputError(
            f"{name}: `{key}` has shape {labels.shape}; expected (H, W, {channel_count})"
        )
    size, is_flow = labels.shape[:2], channel_count == tasks.FLOW.channel_count
    mask = merge_masks({x: example[x] for x in MASK_NAMES if x in example}, size, name)
    if mask is None:
        _reject_unused_masks(example, size, name)
        mask = np.ones(size, bool)
    # Two reductions are faster than the per-pixel test, and NaN fails both comparisons.
    if not (is_flow and labels.min() > -UNKNOWN_FLOW and labels.max() < UNKNOWN_FLOW):
        has_label = compute_label_mask(labels)
        if not has_label.all():
            labels, mask = labels.copy(), mask & has_label
            labels[~has_label] = 0 if is_flow else (0, 0, 1)
    return labels, mask


def _reject_unused_masks(example: Mapping[str, Any], size: tuple[int, ...], name: str) -> None:
    for key, value in example.items():
        is_boolean = getattr(value, "dtype", None) == np.bool_
        if is_boolean and key != "occluded" and value.shape == size:
            raise InputError(
                f"{name}: the boolean map {key!r} would be ignored; name it 'valid' if it marks "
                "the labelled pixels, or else remove it"
            )
