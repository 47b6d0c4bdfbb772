"""Colour maps for flow, normals and errors. Every result is uint8 RGB. Invalid flow is white."""

import cv2
import numpy as np
from numpy.typing import ArrayLike

from flowunc.ops.numerics import compute_valid_flow_mask

MIN_FLOW_SCALE = 2.0  # Pixels. Without a lower bound, noise in a static scene would saturate.
# The error ranges are fixed, so that colours are comparable between images.
ERROR_RANGE_PIXELS = (0.03, 30.0)
MAX_ANGLE_DEGREES = 60


def flow_scale(flow: ArrayLike) -> float:
    """Computes a colour scale for flow: the 99th percentile of its magnitude, at least 2 pixels.

    Args:
        flow: (H, W, 2) flow in pixels. Every second row and column is sampled.

    Returns:
        A magnitude in pixels, for the `scale` argument of `flow_colours`.
    """
    magnitude = np.linalg.norm(_zero_invalid_flow(np.asarray(flow)[::2, ::2]), axis=-1)
    return max(float(np.quantile(magnitude, 0.99)), MIN_FLOW_SCALE)


def flow_colours(flow: ArrayLike, scale: float | None = None) -> np.ndarray:
    """Maps flow to RGB, with direction as hue and magnitude as saturation.

    Args:
        flow: (H, W, 2) flow in pixels.
        scale: The magnitude in pixels that is fully saturated. Zero flow is white, and magnitudes
            above `scale` are darker. Defaults to `flow_scale(flow)`.

    Returns:
        (H, W, 3) uint8 RGB.
    """
    field = _zero_invalid_flow(flow)
    magnitude, angle = cv2.cartToPolar(field[..., 0], field[..., 1], angleInDegrees=True)
    saturation = magnitude.reshape(field.shape[:2]) / (scale or flow_scale(flow))
    brightness = 0.45 + 0.55 / np.maximum(saturation, 1)
    hsv = np.dstack([angle.reshape(saturation.shape), np.minimum(saturation, 1), brightness])
    return cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), alpha=255)


def normal_colours(normals: ArrayLike) -> np.ndarray:
    """Maps the x, y and z of surface normals to red, green and blue.

    Args:
        normals: (H, W, 3) unit vectors in flowunc's axis convention.

    Returns:
        (H, W, 3) uint8 RGB. Floors are green, and walls that face the camera are blue.
    """
    return cv2.convertScaleAbs(np.nan_to_num(np.asarray(normals, np.float32)) + 1, alpha=127.5)


def colourize_error(error: ArrayLike) -> np.ndarray:
    """Maps (H, W) errors to RGB, from black to yellow over `ERROR_RANGE_PIXELS` on a log scale."""
    min_error, max_error = ERROR_RANGE_PIXELS
    clipped_error = np.nan_to_num(np.asarray(error, np.float32)).clip(min_error, max_error)
    return _apply_inferno_map(np.log(clipped_error / min_error), np.log(max_error / min_error))


def colourize_angle(degrees: ArrayLike) -> np.ndarray:
    """Maps (H, W) angles to RGB, from black at 0 to yellow at `MAX_ANGLE_DEGREES`."""
    return _apply_inferno_map(np.nan_to_num(np.asarray(degrees, np.float32)), MAX_ANGLE_DEGREES)


def _zero_invalid_flow(flow: ArrayLike) -> np.ndarray:
    """Infinity and the 1e9 of .flo files would otherwise determine the colour scale."""
    field = np.asarray(flow, np.float32)
    valid_mask = compute_valid_flow_mask(field)
    return field if valid_mask.all() else np.where(valid_mask[..., None], field, np.float32(0))


def _apply_inferno_map(values: np.ndarray, max_value: float) -> np.ndarray:
    levels = cv2.convertScaleAbs(values, alpha=255 / max_value)
    return cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB)
