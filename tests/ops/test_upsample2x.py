import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from flowunc.ops.resolution import resize_aligned
from flowunc.ops.upsample2x import convolve_upsampled_2x, map_upsampled_2x, upsample_2x

LAYOUT = "NHWC", "HWIO", "NHWC"


@pytest.mark.parametrize(("height", "width"), [(8, 9), (7, 2), (1, 6)])
def test_upsample_2x_operations_match_explicit_resizing(random, height, width):
    image = random.normal(size=(2, -(-height // 2), -(-width // 2), 3)).astype(np.float32)
    kernel = random.normal(size=(3, 3, 3, 5)).astype(np.float32)

    @jax.jit
    def compute_actual_and_expected(image, kernel):
        resized = resize_aligned(image, height, width)
        convolved = lax.conv_general_dilated(resized, kernel, (1, 1), "SAME", None, None, LAYOUT)
        return [
            (upsample_2x(image, height, width), resized),
            (convolve_upsampled_2x(image, kernel, height, width), convolved),
            (map_upsampled_2x(jnp.sin, image, height, width), jnp.sin(resized)),
        ]

    for actual, expected in compute_actual_and_expected(image, kernel):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_upsample_2x_rejects_other_output_sizes():
    with pytest.raises(ValueError, match="input size n=4, got 9"):
        upsample_2x(np.zeros((1, 4, 4, 1)), 8, 9)
