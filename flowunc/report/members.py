"""A visualisation of a flow prediction's hypotheses or ensemble members, and of its entropy."""

import os
from typing import Any

import jax
import numpy as np

from flowunc import metrics
from flowunc.data.images import write_image
from flowunc.data.labels import convert_to_float32
from flowunc.distributions import Distribution, Point
from flowunc.distributions.ensemble import convert_to_laplace_or_point
from flowunc.errors import InputError
from flowunc.inference.validation import convert_to_rgb
from flowunc.ops.numerics import compute_valid_flow_mask
from flowunc.report import panels
from flowunc.report.colours import flow_scale

_COLUMN_COUNT = 3


def picture(
    image: Any,
    prediction: Distribution,
    truth: Any = None,
    valid: Any = None,
    *,
    path: str | os.PathLike | None = None,
) -> np.ndarray:
    """Draws a grid of one pair's first frame, predicted flow, entropy and member flows.

    All flow panels use the same colour scale.

    Args:
        image: The (H, W, C) first frame.
        prediction: A distribution of (H, W, 2) flow. Each of its `members`, if any, gets a panel.
        truth: Optional (H, W, 2) ground-truth flow in pixels. It adds a row with the oracle error
            (that of the nearest member), the ground truth and the oracle entropy, in which
            unlabelled pixels are grey.
        valid: Optional (H, W) mask of the labelled pixels.
        path: Optional image file to write the result to.

    Returns:
        The visualisation as a uint8 RGB array, three panels wide.

    Raises:
        InputError: If `image` is not a single image, or another argument differs from it in size.
    """
    image = convert_to_rgb(image, "image")
    _validate_shapes(image, {"prediction": prediction.mean, "truth": truth, "valid": valid})
    size = panels.panel_size(image.shape[0], image.shape[1], longest=480)
    resized = jax.tree.map(lambda leaf: panels.resize_nearest(np.asarray(leaf), size), prediction)
    member_flows = resized.members.mean if hasattr(resized, "members") else resized.mean[:, :, None]
    scale = flow_scale(member_flows.reshape(size[1], -1, 2, order="F"))

    frame_tile = panels.frame_panel(image, size)
    blank_tile = np.full_like(frame_tile, 255)
    tiles = [frame_tile, panels.flow_panel(resized.mean, size, scale), blank_tile]
    if not isinstance(resized, Point):
        entropy = convert_to_laplace_or_point(resized).entropy
        tiles[2] = panels.draw_entropy_panel(entropy, size, "Entropy (nats)")
    if truth is not None:
        target: Any = convert_to_float32(truth)
        valid_mask = compute_valid_flow_mask(target) & (valid is None or np.asarray(valid) > 0)
        valid_mask = panels.resize_nearest(valid_mask, size)
        target = np.where(valid_mask[..., None], panels.resize_nearest(target, size), 0)
        oracle_error = metrics.oracle_error(member_flows, target)
        oracle_entropy = metrics.oracle_entropy(resized.mean, target)
        oracle_tiles = [
            panels.error_panel(oracle_error, size, "Oracle error (px)"),
            panels.flow_panel(target, size, scale, "True flow"),
            panels.draw_entropy_panel(oracle_entropy, size, "Oracle entropy (nats)"),
        ]
        tiles += [panels.mask_panel(tile, valid_mask) for tile in oracle_tiles]
    if hasattr(resized, "members"):
        tiles += [
            panels.flow_panel(member_flows[:, :, index], size, scale, f"Member {index}")
            for index in range(member_flows.shape[2])
        ]
    tiles += [blank_tile] * (-len(tiles) % _COLUMN_COUNT)
    row_starts = range(0, len(tiles), _COLUMN_COUNT)
    grid = np.vstack([np.hstack(tiles[start : start + _COLUMN_COUNT]) for start in row_starts])
    if path is not None:
        write_image(path, grid)
    return grid


def _validate_shapes(image: np.ndarray, arrays: dict[str, Any]) -> None:
    if image.ndim != 3:
        raise InputError(f"image must have shape (H, W, C), got {image.shape}")
    for name, array in arrays.items():
        expected_shape = image.shape[:2] if name == "valid" else (*image.shape[:2], 2)
        if array is not None and np.shape(array) != expected_shape:
            raise InputError(
                f"{name} must have shape {expected_shape} to match image, got {np.shape(array)}"
            )
