import jax
import numpy as np
import pytest

from flowunc import ops
from flowunc.ops.correlation import compute_dilated_correlation


@pytest.mark.parametrize(("shape", "radius"), [((2, 9, 19, 5), 2), ((3, 2, 4), 4), ((12, 8, 3), 5)])
def test_local_correlation_matches_a_loop(random, assert_close, shape, radius):
    features1, features2 = random.normal(size=(2, *shape))
    height, width = shape[-3:-1]
    padded = np.pad(features2, [(0, 0)] * (len(shape) - 3) + [(radius, radius)] * 2 + [(0, 0)])
    expected = [
        (features1 * padded[..., y : y + height, x : x + width, :]).sum(-1)
        for y in range(2 * radius + 1)
        for x in range(2 * radius + 1)
    ]
    assert_close(ops.local_correlation(features1, features2, radius), np.stack(expected, -1))


@pytest.mark.parametrize("size", [pytest.param((5, 8), marks=pytest.mark.quick), (23, 26)])
def test_dilated_correlation_matches_a_loop(random, size):
    features1, features2 = random.normal(size=(2, 2, *size, 3))
    padded = np.pad(features2, [(0, 0), (20, 20), (20, 20), (0, 0)])
    expected = [
        (features1 * padded[:, y : y + size[0], x : x + size[1]]).sum(-1)
        for y in range(0, 41, 2)
        for x in range(0, 41, 2)
    ]
    correlate = jax.jit(compute_dilated_correlation, static_argnums=(2, 3))
    actual = correlate(features1, features2, 10, 2)
    np.testing.assert_allclose(actual, np.stack(expected, -1), atol=1e-5)
