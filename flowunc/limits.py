"""Limits and reserved values for input validation."""

import os

from flowunc.errors import InputError

MAX_PIXELS = 4096 * 8192  # Per image. Enough for 8K video.
# Models pad the short side, so a narrow image would cost far more than its pixel count suggests.
MAX_SIDE = 2**15
# These strings are interpreted as model names, never as paths.
SHIPPED_MODELS = ("flow", "flow-fast", "flow-best", "assess", "normals")
UNKNOWN_FLOW = 1e9  # Middlebury's .flo format marks invalid flow with any larger magnitude.
SIZE_LIMIT_TEXT = f"the limit of {MAX_PIXELS:,} pixels and {MAX_SIDE:,} per side; downscale it"


def check_image_size(path: str | os.PathLike, width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InputError(f"{path}: is too large: {width}x{height} exceeds {SIZE_LIMIT_TEXT}")
