import jax
import numpy as np
import pytest
from scipy import special

from flowunc.ops.attention import build_attention
from flowunc.ops.correlation_pyramid import MAX_STORED_ELEMENTS


@pytest.mark.parametrize("max_stored_elements", [0, MAX_STORED_ELEMENTS])
def test_attention_matches_numpy(random, max_stored_elements):
    @jax.jit
    def apply_attention(queries, keys, values):
        return build_attention(queries, keys, max_stored_elements=max_stored_elements)(values)

    queries, keys, values = random.standard_normal((3, 2, 1100, 4), np.float32)  # Two row blocks.
    expected = special.softmax(queries @ keys.swapaxes(1, 2) / 2, -1) @ values
    np.testing.assert_allclose(apply_attention(queries, keys, values), expected, atol=1e-5)
