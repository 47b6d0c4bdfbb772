"""Variable trees and the inner loop: rows 27, 41 and 42."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flowunc
from flowunc.adaptation import inner_loop
from flowunc.distributions import Point

SCALE_KEY = "Dense_0/kernel/scale"


class NormalizedFlow(nn.Module):
    @nn.compact
    def __call__(self, image1, image2):
        return Point(nn.WeightNorm(nn.Dense(2))(image2 - image1))


def test_row_27_parameter_key_with_slash_trains_saves_and_loads(tmp_path):
    image1, image2 = np.random.default_rng(0).random((2, 8, 4, 4, 3), np.float32)
    batch, module = {"image1": image1, "image2": image2}, NormalizedFlow()
    variables = jax.jit(module.init)(jax.random.key(0), image1, image2)

    def compute_loss(prediction, batch):
        return jnp.mean((prediction.mean - 1) ** 2)

    @jax.jit
    def apply_sgd_step(variables):
        gradient = jax.grad(lambda x: compute_loss(module.apply(x, image1, image2), None))(
            variables
        )
        return jax.tree.map(lambda x, g: x - 0.5 * g, variables, gradient)

    expected = apply_sgd_step(variables)
    options = {"loss": compute_loss, "optimizer": optax.sgd(0.5), "progress": False}
    model = flowunc.train(flowunc.Model(module, variables), [batch], **options)
    scale = model.variables["params"]["WeightNorm_0"][SCALE_KEY]
    np.testing.assert_allclose(scale, expected["params"]["WeightNorm_0"][SCALE_KEY], 1e-5)
    assert np.abs(scale - 1).min() > 0.01

    model.save(tmp_path / "model")
    loaded = flowunc.load(tmp_path / "model", module=module)
    jax.tree.map(np.testing.assert_array_equal, loaded.variables, model.variables)


@pytest.mark.parametrize("remat", [False, True])
def test_row_41_first_order_aux_has_gradient_with_constant_updates(remat):
    def compute_outer_loss(x, step_size):
        options = {"has_aux": True, "second_order": False, "remat": remat, "step_sizes": step_size}
        return inner_loop(lambda x: (x**2, (x - 1) ** 2), x, optax.sgd(0.1), 3, **options)[1].sum()

    gradients = jax.jit(jax.grad(compute_outer_loss, (0, 1)))(2.0, 1.0)
    # The iterates are 2, 1.6 and 1.28.
    assert gradients == pytest.approx((3.76, 1.2 * -0.4 + 0.56 * -0.72), 1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("second_order", [False, True])
def test_row_42_inner_loop_keeps_parameter_dtype(dtype, second_order):
    def adapt_params(x, rate, step_size):
        def compute_loss(x):
            assert x.dtype == dtype
            return x**2

        options = {"step_sizes": step_size, "second_order": second_order}
        return inner_loop(compute_loss, x, optax.sgd(rate), 3, **options)

    value, gradient = jax.jit(jax.value_and_grad(adapt_params))(
        np.array(2, dtype), np.float32(0.2), np.float32(0.5)
    )
    assert value.dtype == gradient.dtype == dtype
    assert float(value) == pytest.approx(2 * 0.8**3, 0.01)
    assert float(gradient) == pytest.approx(0.8**3 if second_order else 1, 0.02)


@pytest.mark.parametrize(
    "optimizer", [optax.adam(0.1), optax.adam(1e-5), optax.rmsprop(1e-3), optax.adamax(0.1)]
)
def test_row_42_meta_gradient_at_inner_optimum_has_ordinary_size(optimizer):
    def compute_outer_loss(x):
        return (inner_loop(lambda x: (x - 1) ** 2, x, optimizer, 3) - 3) ** 2

    assert jax.jit(jax.value_and_grad(compute_outer_loss))(1.0) == pytest.approx((4, -4))
