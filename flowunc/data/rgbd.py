"""RGB-D frames from any sensor, as a dataset of surface normals."""

import os

import numpy as np
from numpy.typing import ArrayLike

from flowunc.data.datasets import Dataset
from flowunc.data.datasets.normals import RGBD_LAYOUT_TEXT, list_rgbd_examples
from flowunc.data.depth import parse_intrinsics
from flowunc.errors import InputError
from flowunc.filesystem import as_path, resolve_path


def open_frames(
    folder: str | os.PathLike,
    *,
    intrinsics: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    **options: float,
) -> Dataset:
    """Opens a directory of RGB-D frames, labelled with normals computed from their depth.

    Args:
        folder: the directory, with `rgb/NAME.*` and `depth/NAME.*`, or `NAME.*` and `NAME_depth.*`.
        intrinsics: (fx, fy, cx, cy) or a camera matrix, in image pixels. By default they are read
            from `NAME_intrinsics.*`, or from `intrinsics.*` in the directory or its parent.
        mask: (H, W), zero where the labels of every frame are invalid. The default is `mask.png`
            in the directory or its parent, if it exists. A frame's own mask, `valid/NAME.*` or
            `mask/NAME.*`, applies too.
        options: `smoothing` and `max_slope`, for `flowunc.ops.camera.normals_from_depth`.

    Returns:
        A `Dataset` of the task "normals", whose labels have the size of the image.

    Raises:
        InputError: if an argument is invalid, or the directory has no frames or several splits.
    """
    directory = as_path(folder)
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory; expected {RGBD_LAYOUT_TEXT}")
    if options.keys() - {"smoothing", "max_slope"} or not all(x >= 0 for x in options.values()):
        raise InputError(
            f"the options are `smoothing` and `max_slope`, and must be at least 0, got {options}"
        )
    intrinsics = None if intrinsics is None else parse_intrinsics(intrinsics, "`intrinsics`")
    mask = None if mask is None else np.asanyarray(mask)
    if not (examples := tuple(list_rgbd_examples(directory, intrinsics, mask, **options))):
        raise InputError(f"{directory}: found no frames with depth; expected {RGBD_LAYOUT_TEXT}")
    if len(splits := {example.split for example in examples}) > 1:
        raise InputError(
            f"{directory}: contains several splits, {sorted(splits)}; pass the directory of one"
        )
    return Dataset(resolve_path(directory).name, "rgbd", examples, "normals")
