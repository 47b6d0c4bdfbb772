import itertools

import jax
import numpy as np
import pytest
from jax import lax
from scipy import ndimage, signal

from flowunc import ops
from flowunc.ops import convolution
from flowunc.ops.convolution import apply_depthwise_convolution, apply_transposed_convolution


@pytest.mark.parametrize("kernel_size", [(1, 1), (3, 3), (1, 5), (7, 7)])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_convolve_matches_scipy(random, assert_close, kernel_size, stride):
    image, kernel = random.normal(size=(10, 13, 3)), random.normal(size=(*kernel_size, 3, 2))
    expected = [
        sum(signal.correlate2d(image[..., c], kernel[..., c, d], "same") for c in range(3))
        for d in range(2)
    ]
    actual = ops.convolve(image, kernel, stride=stride)
    assert_close(actual, np.dstack(expected)[::stride, ::stride])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("operation", "kernel_shape"),
    [(ops.convolve, (3, 5, 3, 2)), (apply_depthwise_convolution, (3, 5, 3))],
)
def test_cpu_convolution_matches_the_reference_implementation(
    random, monkeypatch, assert_close, operation, kernel_shape
):
    image, kernel = random.normal(size=(2, 8, 7, 3)), random.normal(size=kernel_shape)

    def convolve_with_backend(is_cpu):
        monkeypatch.setattr(convolution, "is_cpu_backend", lambda: is_cpu)
        return jax.jit(lambda *x: operation(*x, stride=2))(image, kernel)

    assert_close(convolve_with_backend(is_cpu=True), convolve_with_backend(is_cpu=False))


def test_depthwise_convolution_matches_scipy(random):
    image, kernel = random.normal(size=(2, 6, 9, 3)), random.normal(size=(7, 5, 3))
    actual = jax.jit(apply_depthwise_convolution)(image, kernel)
    for index, channel in itertools.product(range(2), range(3)):
        plane, taps = image[index, ..., channel], kernel[..., channel]
        expected = ndimage.correlate(plane, taps, mode="constant")
        np.testing.assert_allclose(actual[index, ..., channel], expected, atol=1e-5)


@pytest.mark.parametrize("same_padding", [False, True])
def test_depthwise_convolution_with_stride_matches_xla_for_both_paddings(random, same_padding):
    image, kernel = random.normal(size=(2, 8, 7, 3)), random.normal(size=(5, 5, 3))
    padding = "SAME" if same_padding else [(2, 2), (2, 2)]
    expected = lax.conv_general_dilated(
        image, kernel[:, :, None], (2, 2), padding, None, None, ("NHWC", "HWIO", "NHWC"), 3
    )
    convolve = jax.jit(
        lambda *x: apply_depthwise_convolution(*x, stride=2, same_padding=same_padding)
    )
    np.testing.assert_allclose(convolve(image, kernel), expected, atol=1e-5)


@pytest.mark.parametrize("size", [(1, 1), (3, 5)])
def test_transposed_convolution_adds_a_block_around_each_pixel(random, size):
    image, kernel = random.normal(size=(2, *size, 3)), random.normal(size=(4, 4, 3, 5))
    expected = np.zeros((2, 2 * size[0] + 2, 2 * size[1] + 2, 5))
    for y, x in np.ndindex(size):
        block = np.einsum("nc,ijcd->nijd", image[:, y, x], kernel)
        expected[:, 2 * y : 2 * y + 4, 2 * x : 2 * x + 4] += block
    actual = jax.jit(apply_transposed_convolution)(image, kernel)
    np.testing.assert_allclose(actual, expected[:, 1:-1, 1:-1], atol=1e-5)
