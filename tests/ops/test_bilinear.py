import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import interpolate, ndimage

from flowunc import ops
from flowunc.ops.bilinear import forward_interpolate_flow


@pytest.mark.parametrize("size", [(7, 9), (1, 5), (1, 1)])
@pytest.mark.parametrize(("border", "mode"), [("zero", "grid-constant"), ("edge", "nearest")])
def test_sample_matches_scipy(random, assert_close, size, border, mode):
    image, points = random.normal(size=size), random.uniform(-2, 10, (200, 2))
    expected = ndimage.map_coordinates(image, points.T[::-1], order=1, mode=mode)
    assert_close(ops.sample(jnp.asarray(image)[..., None], points, border=border)[:, 0], expected)


def test_warp_uses_float32_coordinates_for_half_precision_input():
    stripes = (jnp.arange(1024) % 2).astype(jnp.bfloat16)[None, :, None]
    warped = ops.warp(stripes, jnp.full((1, 1024, 2), jnp.array([0.25, 0]), jnp.bfloat16))
    assert warped[0, 1000:1002, 0].tolist() == [0.25, 0.75]


@pytest.mark.quick
def test_warp_reconstructs_frame_1_from_frame_2(assert_close):
    image1, image2 = np.zeros((2, 256, 256, 1), np.float32)
    image1[128, 128] = image2[131, 133] = 1
    assert_close(jax.jit(ops.warp)(image2, np.full((256, 256, 2), (5.0, 3.0))), image1)


def test_inconsistent_marks_only_occluded_and_out_of_frame_pixels():
    forward, backward = np.zeros((2, 20, 30, 2), np.float32)
    forward[5:10, 5:12, 0], backward[5:10, 9:16, 0] = 4, -4
    forward[15, 28, 0] = 3
    expected = np.zeros((20, 30), bool)
    expected[5:10, 12:16] = expected[15, 28] = True
    np.testing.assert_array_equal(ops.inconsistent(forward, backward), expected)


def test_forward_interpolate_flow_selects_the_nearest_endpoint(random):
    flow = np.broadcast_to([2.3, -1.55], (20, 30, 2)) + 0.1 * random.normal(size=(20, 30, 2))
    flow[5:12, 8:15] += [-6.4, 3.3]
    grid = np.asarray(ops.pixel_grid(20, 30))
    endpoints = grid + flow
    in_bounds = ((endpoints > 0) & (endpoints < [30, 20])).all(-1)
    expected = interpolate.griddata(endpoints[in_bounds], flow[in_bounds], grid, "nearest")
    actual, out_of_frame = jax.jit(forward_interpolate_flow)(np.stack([flow, flow + 100]))
    assert np.isclose(actual, expected, atol=1e-5).all(-1).mean() > 0.995
    assert not out_of_frame.any()


def test_sample_reads_no_pixel_with_zero_weight():
    image = np.float32([[[np.nan], [1], [np.inf]]])
    points = np.float32([[1, 0], [-5, 0], [9, 9], [0.5, 0], [np.nan, 0]])
    values = jax.jit(ops.sample)(image, points)
    np.testing.assert_array_equal(values[:, 0], [1, 0, 0, np.nan, np.nan])
