"""Panels: visualisations of a frame, flow, normals or an error map, each above its legend.

A panel of `size` (width, height) is a (height + LEGEND_HEIGHT, width, 3) uint8 RGB array, so
panels of one size can be concatenated.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import ArrayLike

from flowunc.data.images import to_unit_range
from flowunc.report.colours import (
    ERROR_RANGE_PIXELS,
    MAX_ANGLE_DEGREES,
    colourize_angle,
    colourize_error,
    flow_colours,
    flow_scale,
    normal_colours,
)

LEGEND_HEIGHT = 56
type Size = tuple[int, int]  # (width, height), as in OpenCV.
type DrawPanel = Callable[..., np.ndarray]
type ColourMap = Callable[[np.ndarray], np.ndarray]


def panel_size(height: int, width: int, longest: int = 640) -> Size:
    """Computes the (width, height) at which to draw an image's panels.

    Args:
        height: The image's height in pixels.
        width: The image's width in pixels.
        longest: The maximum length of the longer side, in pixels.

    Returns:
        Even (width, height), as video codecs require. The width is at least 320, to fit a legend;
        otherwise an image is never upscaled.
    """
    zoom = max(min(longest / max(height, width), 1), 320 / width)
    return 2 * round(width * zoom / 2), 2 * int(np.clip(round(height * zoom / 2), 1, longest // 2))


def side_by_side(
    image: np.ndarray,
    flow: ArrayLike,
    expected_error: ArrayLike,
    *,
    scale: float | None = None,
    size: Size | None = None,
) -> np.ndarray:
    """Draws a frame, its flow and the expected error in one row.

    Args:
        image: (H, W, 3) RGB, as unsigned integers or as floats in 0..1.
        flow: (H, W, 2) flow in pixels.
        expected_error: (H, W) expected endpoint error in pixels.
        scale: The flow magnitude in pixels that is fully saturated. Defaults to
            `flow_scale(flow)`; fix it to make several frames comparable.
        size: Each panel's (width, height). Defaults to `panel_size(H, W)`.

    Returns:
        (height + LEGEND_HEIGHT, 3 * width, 3) uint8 RGB.
    """
    size = size or panel_size(*image.shape[:2])
    return np.hstack(
        [
            frame_panel(image, size),
            flow_panel(flow, size, scale),
            error_panel(expected_error, size, "Expected error (px)"),
        ]
    )


def normals_side_by_side(
    image: np.ndarray,
    normals: ArrayLike,
    expected_error: ArrayLike | None = None,
    *,
    size: Size | None = None,
) -> np.ndarray:
    """Draws a frame, its normals and optionally the expected error in one row.

    Args:
        image: (H, W, 3) RGB, as unsigned integers or as floats in 0..1.
        normals: (H, W, 3) unit vectors.
        expected_error: (H, W) expected angular error in degrees, or None to omit its panel.
        size: Each panel's (width, height). Defaults to `panel_size(H, W)`.

    Returns:
        (height + LEGEND_HEIGHT, 2 * width or 3 * width, 3) uint8 RGB.
    """
    size = size or panel_size(*image.shape[:2])
    panels = [frame_panel(image, size), draw_normals_panel(normals, size)]
    if expected_error is not None:
        panels.append(draw_angle_panel(expected_error, size, "Expected error (deg)"))
    return np.hstack(panels)


def draw_comparison(
    maps: dict[str, np.ndarray],
    draw_field: DrawPanel,
    field_name: str,
    draw_error: DrawPanel,
    error_unit: str,
) -> np.ndarray:
    """Draws the frame, ground truth, prediction, error and uncertainty. Unlabelled pixels are grey.

    `maps` has (H, W, ...) "ground_truth", "mean", "error" and "valid", and optionally "image" and
    either "expected_error" or "uncertainty".
    """
    valid = maps["valid"]
    size = panel_size(valid.shape[0], valid.shape[1], longest=400)
    resized = {key: resize_nearest(values, size) for key, values in maps.items()}
    panels = [frame_panel(maps["image"], size)] if "image" in maps else []
    panels += [
        mask_panel(
            draw_field(resized["ground_truth"], size, title=f"True {field_name}"), resized["valid"]
        ),
        draw_field(resized["mean"], size, title=f"Predicted {field_name}"),
        mask_panel(draw_error(resized["error"], size, f"Error ({error_unit})"), resized["valid"]),
    ]
    if "expected_error" in maps:
        panels.append(draw_error(resized["expected_error"], size, f"Expected error ({error_unit})"))
    elif "uncertainty" in maps:
        # The unit is unknown, so each pixel is drawn as the error of the same rank.
        keys, errors = np.sort(maps["uncertainty"][valid]), np.sort(maps["error"][valid])
        midranks = (
            sum(np.searchsorted(keys, resized["uncertainty"], side) for side in ("left", "right"))
            // 2
        )
        matched_errors = np.append(errors, errors.max(initial=0))[midranks]
        panels.append(draw_error(matched_errors, size, "Uncertainty, as error of equal rank"))
    return np.hstack(panels)


def frame_panel(image: np.ndarray, size: Size, title: str = "Frame") -> np.ndarray:
    """Draws an image above a title.

    Args:
        image: (H, W, 3) RGB, as unsigned integers or as floats in 0..1.
        size: The panel's (width, height), without the legend.
        title: The legend's text.

    Returns:
        (height + LEGEND_HEIGHT, width, 3) uint8 RGB.
    """
    if image.dtype == np.uint8:  # Several times faster than floats, which matters for video.
        resized = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    else:
        resized = (
            (255 * _resize_area(to_unit_range(image), size).clip(0, 1)).round().astype(np.uint8)
        )
    return np.vstack([resized, _create_legend(size, title)])


def flow_panel(
    flow: ArrayLike, size: Size, scale: float | None = None, title: str = "Flow"
) -> np.ndarray:
    """Draws flow above a colour wheel.

    Args:
        flow: (H, W, 2) flow in pixels.
        size: The panel's (width, height), without the legend.
        scale: The flow magnitude in pixels that is fully saturated. Defaults to `flow_scale(flow)`.
        title: The legend's text.

    Returns:
        (height + LEGEND_HEIGHT, width, 3) uint8 RGB.
    """
    scale = scale or flow_scale(flow)
    legend = _create_legend(size, title)
    _draw_text(legend, f"hue: direction, rim: {scale:.3g} px", 8, 44, 0.45)
    _draw_colour_wheel(legend, lambda offsets: flow_colours(offsets, 1.0))
    return np.vstack([flow_colours(_resize_area(flow, size), scale), legend])


def error_panel(error: ArrayLike, size: Size, title: str) -> np.ndarray:
    """Draws an error map above a logarithmic colour bar from 0.03 to 30 pixels.

    Args:
        error: (H, W) actual or expected endpoint error in pixels.
        size: The panel's (width, height), without the legend.
        title: The legend's text.

    Returns:
        (height + LEGEND_HEIGHT, width, 3) uint8 RGB.
    """
    return _draw_log_scale_panel(error, size, title, {tick: tick for tick in (0.1, 1, 10)})


def draw_normals_panel(normals: ArrayLike, size: Size, title: str = "Normals") -> np.ndarray:
    """Draws (H, W, 3) normals above a sphere that serves as the colour key."""

    def colourize_sphere(offsets: np.ndarray) -> np.ndarray:
        depth = np.sqrt((1 - np.square(offsets).sum(-1)).clip(0))
        return normal_colours(np.dstack([-offsets, depth]))

    legend = _create_legend(size, title)
    _draw_text(legend, "key: a ball in these colours", 8, 44, 0.45)
    _draw_colour_wheel(legend, colourize_sphere)
    return np.vstack([normal_colours(_resize_area(normals, size)), legend])


def draw_angle_panel(degrees: ArrayLike, size: Size, title: str) -> np.ndarray:
    """Draws (H, W) angles above a linear colour bar."""
    bar_values = np.linspace(0, MAX_ANGLE_DEGREES, size[0] - 16)
    ticks = {tick: tick for tick in np.arange(10.0, MAX_ANGLE_DEGREES, 10).tolist()}
    return _draw_colour_bar_panel(degrees, size, title, ticks, bar_values, colourize_angle)


def draw_entropy_panel(entropy: ArrayLike, size: Size, title: str) -> np.ndarray:
    """Draws a two-axis Laplace's (H, W) entropy in nats, coloured as error = 2 * scale."""
    ticks = {nats: float(np.exp(nats / 2 - 1)) for nats in (-4.0, 0.0, 4.0, 8.0)}
    return _draw_log_scale_panel(np.exp(_resize_area(entropy, size) / 2 - 1), size, title, ticks)


def resize_nearest(field: np.ndarray, size: Size) -> np.ndarray:
    """Resizes without interpolation, which would bias sparse ground truth towards zero."""
    rows, columns = (
        np.arange(output_length) * input_length // output_length
        for output_length, input_length in zip(size[::-1], field.shape, strict=False)
    )
    return field[rows][:, columns]


def mask_panel(panel: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Fills the invalid pixels of `panel` with grey, in place, and returns it."""
    panel[:-LEGEND_HEIGHT][~valid_mask] = 150
    return panel


def _draw_log_scale_panel(
    error: ArrayLike, size: Size, title: str, ticks: dict[float, float]
) -> np.ndarray:
    bar_values = np.geomspace(*ERROR_RANGE_PIXELS, size[0] - 16)
    return _draw_colour_bar_panel(error, size, title, ticks, bar_values, colourize_error)


def _draw_colour_bar_panel(
    field: ArrayLike,
    size: Size,
    title: str,
    ticks: dict[float, float],
    bar_values: np.ndarray,
    colour_map: ColourMap,
) -> np.ndarray:
    """Draws `field` above a colour bar. `ticks` maps each label to its position in `bar_values`."""
    legend = _create_legend(size, title)
    legend[27:37, 8:-8] = colour_map(bar_values[None])
    for label, value in ticks.items():
        x = 8 + int(np.searchsorted(bar_values, value))
        legend[37:41, x] = 0
        _draw_text(legend, f"{label:g}", x - 4 * len(f"{label:g}"), 53, 0.42)
    return np.vstack([colour_map(_resize_area(field, size)), legend])


def _draw_colour_wheel(legend: np.ndarray, colour_map: ColourMap) -> None:
    offsets = np.dstack(np.meshgrid(*[np.linspace(-1, 1, 48)] * 2))
    disc_mask = np.linalg.norm(offsets, axis=-1) <= 1
    legend[4:52, -60:-12][disc_mask] = colour_map(offsets)[disc_mask]


def _resize_area(field: ArrayLike, size: Size) -> np.ndarray:
    return cv2.resize(np.asarray(field, np.float32), size, interpolation=cv2.INTER_AREA)


def _create_legend(size: Size, title: str) -> np.ndarray:
    legend = np.full((LEGEND_HEIGHT, size[0], 3), 238, np.uint8)
    _draw_text(legend, title, 8, 20, 0.55)
    return legend


def _draw_text(canvas: np.ndarray, text: str, x: int, y: int, font_scale: float) -> None:
    cv2.putText(
        canvas, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, font_scale, (20, 20, 20), 1, cv2.LINE_AA
    )
