"""Surface normals in the axes of a pinhole camera: x right, y down, z forward.

Normals point away from the camera, so a fronto-parallel wall is (0, 0, 1) and a level floor is
(0, 1, 0). NumPy input gives NumPy output, which keeps data loading off the accelerator.
"""

import functools
import math
import operator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from flowunc.errors import InputError, wrap_parse_errors

type Axes = Literal["flowunc", "opencv", "opengl"]

# OpenCV's normals use the same axes but face the camera. So do OpenGL's, with y up and z backward.
AXIS_MULTIPLIERS: dict[str, tuple[int, int, int]] = {
    "flowunc": (1, 1, 1),
    "opencv": (-1, -1, -1),
    "opengl": (-1, 1, 1),
}
INTRINSICS_FORMATS = "the four numbers `fx fy cx cy` or a 3x3 camera matrix, in image pixels"
_MAX_FIELD_OF_VIEW = 160  # Degrees. The widest rectilinear lenses reach about 135.
_MAX_FOCAL_LENGTH = 1e6  # Pixels: a 2,000 mm lens on a sensor with 2 micrometre pixels.
_MAX_FOCAL_RATIO = 10  # Of fx to fy, or of fy to fx.
_MAX_SKEW = 0.01  # As a fraction of fx.
_DEPTH_RANGE = 1e-30, 1e30  # Within it, the planes' coefficients are finite in float32.


def convert_normals(normals: Any, *, source: Axes = "flowunc", target: Axes = "flowunc") -> Any:
    """Converts normals from one axis convention to another.

    Args:
        normals: (..., 3) NumPy or JAX array.
        source: the convention of `normals`: "flowunc", "opencv" or "opengl".
        target: the convention of the result.

    Returns:
        (..., 3) normals with the array type and dtype of `normals`.

    Raises:
        InputError: if a convention is unknown, or `normals` are not signed 3-vectors.
    """
    if not {source, target} <= AXIS_MULTIPLIERS.keys():
        raise InputError(
            f"`source` and `target` must be one of {', '.join(AXIS_MULTIPLIERS)}, "
            f"got {source!r} and {target!r}"
        )
    if normals.shape[-1:] != (3,) or normals.dtype.kind in "bu":
        raise InputError(
            "`normals` must have shape (..., 3) and a signed dtype, "
            f"got {normals.shape} and {normals.dtype}"
        )
    return normals * np.multiply(AXIS_MULTIPLIERS[source], AXIS_MULTIPLIERS[target]).astype(
        normals.dtype
    )


def unpack_intrinsics(camera: Any) -> tuple[Any, Any]:
    """Returns (fx, fy, cx, cy) of a (4,), 3x3, 3x4 or 4x4 array, and whether it is well formed.

    A matrix may be transposed, as in MATLAB and Open3D. It is well formed if it has no skew and
    its last row is (0, 0, 1).
    """
    if camera.shape == (4,):
        return camera, True
    if camera.shape not in ((3, 3), (3, 4), (4, 4)):
        raise InputError(f"`intrinsics` must be {INTRINSICS_FORMATS}, got shape {camera.shape}")
    xp: Any = jnp if isinstance(camera, jax.Array) else np
    matrix = xp.where(camera[2, :2].any(), camera[:3, :3].T, camera[:3, :3])
    has_structure = (matrix[(1, 2, 2, 2), (0, 0, 1, 2)] == np.array([0, 0, 0, 1])).all()
    has_skew = abs(matrix[0, 1]) > _MAX_SKEW * abs(matrix[0, 0])
    return matrix[(0, 1, 0, 1), (0, 1, 2, 2)], has_structure & ~has_skew


def check_intrinsics(intrinsics: np.ndarray, shape: tuple[int, ...]) -> None:
    """Rejects an (fx, fy, cx, cy) that no pinhole camera has for an image of (H, W) `shape`."""
    if not _is_camera_possible(np, intrinsics, shape):
        fx, fy, cx, cy = intrinsics
        raise InputError(
            f"the focal length fx={fx:g}, fy={fy:g} with the principal point ({cx:g}, {cy:g}) is "
            f"impossible for an image of {shape[1]}x{shape[0]}. All four must be in pixels, not "
            f"millimetres, with a field of view under {_MAX_FIELD_OF_VIEW} degrees, and fx and fy "
            f"positive, under {_MAX_FOCAL_LENGTH:g} and within a factor of {_MAX_FOCAL_RATIO}"
        )


def _is_camera_possible(xp: Any, intrinsics: Any, shape: tuple[int, ...]) -> Any:
    """The principal point may be outside the image, as in a crop. NaN fails every comparison."""
    focal, centre = intrinsics[:2], intrinsics[2:]
    max_offset = xp.maximum(abs(centre), abs(np.array(shape[::-1]) - centre))
    min_focal = max_offset / math.tan(math.radians(_MAX_FIELD_OF_VIEW / 2))
    in_range = (focal > min_focal) & (focal < _MAX_FOCAL_LENGTH)
    return in_range.all() & (focal.max() / _MAX_FOCAL_RATIO <= focal.min())


def normals_from_depth(
    depth: Any, intrinsics: Any, *, smoothing: float | None = None, max_slope: float = 5.2
) -> tuple[Any, Any]:
    """Estimates unit surface normals and their validity mask from a depth map.

    Inverse depth is linear on a plane, so its gradient gives the plane's coefficients. These are
    averaged over valid pixels only, so a plane stays exact next to holes, depth discontinuities
    and the image border.

    Args:
        depth: (H, W) distance along the optical axis, in any unit. Non-finite values, and those
            outside 1e-30..1e30, such as zero, are holes.
        intrinsics: (fx, fy, cx, cy) or the 3x3 camera matrix, in the pixels of `depth`.
        smoothing: standard deviation of the Gaussian filter, in pixels. The default is the shorter
            side divided by 160.
        max_slope: tangent of the steepest surface. A steeper slope is a depth discontinuity.

    Returns:
        normals: (H, W, 3) float32 unit vectors, (0, 0, 1) where invalid.
        valid: (H, W) boolean mask. It is all false if traced `intrinsics` are impossible.

    Raises:
        InputError: if `depth` is not a real array of at least 2x2, an option is negative or NaN,
            or `intrinsics` are impossible for its size, as is a focal length in millimetres.
    """
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(intrinsics))
    xp: Any = jnp if is_traced or isinstance(depth, jax.Array) else np
    depth = xp.asarray(depth.filled(0) if isinstance(depth, np.ma.MaskedArray) else depth)
    if depth.ndim != 2 or min(depth.shape) < 2 or depth.dtype.kind in "bcOSU":
        raise InputError(
            "`depth` must be real numbers of shape (H, W), at least 2x2, "
            f"got {depth.dtype} of shape {depth.shape}"
        )
    height, width = depth.shape
    sigma = min(height, width) / 160 if smoothing is None else smoothing
    if not 0 <= sigma <= max(height, width):
        raise InputError(f"`smoothing` must be in 0..{max(height, width)} pixels, got {sigma}")
    if not isinstance(max_slope, jax.core.Tracer) and not max_slope >= 0:
        raise InputError(f"`max_slope` must be at least 0, got {max_slope}")
    camera, is_camera_valid = _convert_intrinsics(intrinsics, depth.shape, is_traced)
    fx, fy, cx, cy = camera

    with np.errstate(over="ignore"):
        depth = depth.astype(xp.float32)
    has_depth = (depth >= _DEPTH_RANGE[0]) & (depth <= _DEPTH_RANGE[1]) & is_camera_valid
    depth = xp.where(has_depth, depth, 1)
    inverse_depth = xp.where(has_depth, 1 / depth, 0)
    gradient_y, gradient_x = xp.gradient(inverse_depth)
    y, x = (xp.arange(size, dtype=xp.float32) for size in (height, width))
    plane = (
        fx * gradient_x,
        fy * gradient_y,
        inverse_depth - (x - cx) * gradient_x - (y[:, None] - cy) * gradient_y,
    )

    # Multiplying by the pixel's own depth before squaring avoids overflow in any unit.
    with np.errstate(over="ignore"):
        discontinuity = (plane[0] * depth) ** 2 + (plane[1] * depth) ** 2 > max_slope**2
    excluded = discontinuity | _find_spikes(xp, inverse_depth) | _dilate_mask(xp, ~has_depth, 1)
    blurred = [_blur_map(xp, xp.where(excluded, 0, coefficient), sigma) for coefficient in plane]
    scale = xp.maximum(xp.maximum(abs(blurred[0]), abs(blurred[1])), abs(blurred[2]))
    scale = scale if xp is np else jax.lax.stop_gradient(scale)
    normals = xp.stack([coefficient / xp.where(scale > 0, scale, 1) for coefficient in blurred], -1)
    squared_norm = normals[..., 0] ** 2 + normals[..., 1] ** 2 + normals[..., 2] ** 2
    # Depth sensors are least accurate next to discontinuities and holes.
    valid = ~_dilate_mask(xp, discontinuity | ~has_depth, max(1, round(4 * sigma / 3))) & (
        squared_norm > 0
    )
    unit_normals = normals / xp.sqrt(xp.where(valid, squared_norm, 1))[..., None]
    return xp.where(valid[..., None], unit_normals, xp.asarray([0, 0, 1], xp.float32)), valid


def _convert_intrinsics(
    intrinsics: Any, shape: tuple[int, ...], is_traced: bool
) -> tuple[Any, Any]:
    """Returns float32 (fx, fy, cx, cy) and whether they are valid. Concrete invalid ones raise."""
    if is_traced:
        camera, is_well_formed = unpack_intrinsics(jnp.asarray(intrinsics, jnp.float32))
        is_valid = is_well_formed & _is_camera_possible(jnp, camera, shape)
        return jnp.where(is_valid, camera, 1), is_valid
    with wrap_parse_errors("`intrinsics`", f"must be {INTRINSICS_FORMATS}"):
        values = np.asarray(intrinsics, np.float64)
    camera, is_well_formed = unpack_intrinsics(values)
    if not is_well_formed:
        raise InputError(
            f"`intrinsics` must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], got {values.tolist()}"
        )
    check_intrinsics(camera, shape)
    return camera.astype(np.float32), True


def _find_spikes(xp: Any, inverse_depth: Any) -> Any:
    """Marks pixels at under half the depth of two opposite neighbours.

    A central difference is zero there, and the filter would spread their large coefficients.
    """
    padded = xp.pad(inverse_depth, 1, mode="edge")
    vertical = xp.maximum(padded[:-2, 1:-1], padded[2:, 1:-1])
    horizontal = xp.maximum(padded[1:-1, :-2], padded[1:-1, 2:])
    return inverse_depth > 2 * xp.minimum(vertical, horizontal)


def _shift_rows(xp: Any, values: Any, radius: int) -> list[Any]:
    """The zero-padded (H, W) map at each vertical offset from -radius to radius."""
    padded = xp.pad(values, ((radius, radius), (0, 0)))
    return [padded[start : start + len(values)] for start in range(2 * radius + 1)]


def _blur_map(xp: Any, values: Any, sigma: float) -> Any:
    radius = math.ceil(3 * sigma)
    weights = [math.exp(-0.5 * (k / sigma) ** 2) if k else 1 for k in range(-radius, radius + 1)]
    for _ in range(2):
        taps = _shift_rows(xp, values, radius)
        values = xp.transpose(sum(weight * tap for weight, tap in zip(weights, taps, strict=True)))
    return values


def _dilate_mask(xp: Any, mask: Any, radius: int) -> Any:
    for _ in range(2):
        mask = functools.reduce(operator.or_, _shift_rows(xp, mask, radius)).T
    return mask
