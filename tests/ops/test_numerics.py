import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flowunc.ops.numerics import (
    compute_valid_flow_mask,
    multiply_matrices_keep_gradient_dtype,
    promote_to_float32,
)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_valid_flow_mask_excludes_non_finite_and_unknown_vectors(dtype):
    flow = np.array([[0, -3], [9e8, 0], [1e9, 0], [0, -1e10], [np.nan, 0], [0, np.inf]], dtype)
    expected = [True, True, False, False, False, False]
    mask = compute_valid_flow_mask(flow)
    assert isinstance(mask, np.ndarray)
    assert mask.tolist() == expected
    assert jax.jit(compute_valid_flow_mask)(flow).tolist() == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_valid_flow_mask_accepts_half_precision(dtype):
    flow = np.array([[6e4, 0], [np.inf, 0]], dtype)
    assert compute_valid_flow_mask(flow).tolist() == [True, False]
    assert jax.jit(compute_valid_flow_mask)(flow).tolist() == [True, False]


def test_promote_to_float32_keeps_float64():
    assert promote_to_float32(np.ones(2, jnp.bfloat16)).dtype == np.float32
    with jax.enable_x64():
        assert promote_to_float32(np.ones(2)).dtype == np.float64


def test_multiply_matrices_keep_gradient_dtype_matches_matmul_gradients(random):
    left, right = random.standard_normal((2, 3, 3), np.float32)

    def compute_gradients(multiply):
        return jax.jit(jax.grad(lambda *x: jnp.sin(multiply(*x)).sum(), (0, 1)))(left, right)

    actual = compute_gradients(multiply_matrices_keep_gradient_dtype)
    np.testing.assert_allclose(actual, compute_gradients(jnp.matmul), atol=1e-5)
