from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import pytest

from flowunc import ops
from flowunc.ops import flax_interceptor
from flowunc.ops.flax_interceptor import use_fast_convolutions


@pytest.mark.parametrize(
    ("kernel_size", "options", "redirected"),
    [
        ((3, 3), {}, True),
        ((3, 5), {"strides": 2}, True),
        ((4, 2), {"strides": 2}, True),
        ((4, 4), {"strides": 4, "padding": "VALID"}, True),
        ((7, 1), {"strides": 3, "padding": ((5, 0), (1, 2))}, True),
        ((1, 1), {"strides": 2}, True),
        ((2, 3), {"padding": "CIRCULAR"}, True),
        ((3, 3), {"strides": (1, 2)}, False),
        ((3, 3), {"kernel_dilation": 2}, False),
        ((3, 3), {"feature_group_count": 2}, False),
        ((3,), {}, False),
    ],
)
def test_use_fast_convolutions_matches_flax(random, monkeypatch, kernel_size, options, redirected):
    convolve = mock.Mock(wraps=ops.convolve)
    monkeypatch.setattr(flax_interceptor, "convolve_finite", convolve)
    layer, image = (
        nn.Conv(2, kernel_size, use_bias=False, **options),
        random.normal(size=(2, 12, 9, 4)),
    )
    shapes = jax.eval_shape(layer.init, jax.random.key(0), image)
    variables = jax.tree.map(lambda leaf: random.normal(size=leaf.shape), shapes)
    with use_fast_convolutions():
        result = jax.jit(lambda: layer.apply(variables, image))()
    np.testing.assert_allclose(result, layer.apply(variables, image), atol=1e-4)
    assert convolve.call_count == redirected
