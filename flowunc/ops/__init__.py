"""Array operations that support `jit`, `vmap`, `grad` and `grad` of `grad`.

Images are (..., H, W, C). Points and flow are (x, y) in pixels, and (0, 0) is the centre of the
top-left pixel. Only this package branches on the backend; its CPU kernels are in `ops.cpu`.
A non-finite value affects only the outputs that read it.
"""

from flowunc.ops.affine_fit import local_affine_fit
from flowunc.ops.backend import map_batch, map_examples, materialized
from flowunc.ops.bilinear import inconsistent, inside, pixel_grid, sample, warp
from flowunc.ops.convolution import convolve
from flowunc.ops.correlation import local_correlation, window_offsets
from flowunc.ops.resolution import (
    average_pool,
    bucket,
    convex_upsample,
    depth_to_space,
    image_mean,
    pad_to,
    repeat_pixels,
    resize,
    resize_flow,
    shifted,
    space_to_depth,
    upsample,
)

__all__ = [
    "average_pool",
    "bucket",
    "convex_upsample",
    "convolve",
    "depth_to_space",
    "image_mean",
    "inconsistent",
    "inside",
    "local_affine_fit",
    "local_correlation",
    "map_batch",
    "map_examples",
    "materialized",
    "pad_to",
    "pixel_grid",
    "repeat_pixels",
    "resize",
    "resize_flow",
    "sample",
    "shifted",
    "space_to_depth",
    "upsample",
    "warp",
    "window_offsets",
]
