"""Most tests use a quadratic, whose distance to the minimum each SGD step scales by 0.9."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from flowunc import InputError
from flowunc.adaptation import inner_loop

INITIAL_PARAMS, SGD = {"a": jnp.array(2.0), "b": jnp.array(3.0)}, optax.sgd(0.1)


def adapt_params(params, weight=1.0, optimizer=SGD, steps=3, **options):
    def compute_loss(params):
        return weight * (params["a"] - params["b"]) ** 2 / 2

    return inner_loop(
        compute_loss, params, optimizer, steps, **{"mask": {"a": True, "b": False}} | options
    )


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.quick
def test_inner_loop_second_order_differentiates_frozen_params_weights_and_step_sizes(remat):
    def compute_adapted_a(params, weight, step_size):
        return adapt_params(params, weight, step_sizes=step_size, remat=remat)["a"]

    value, (params_gradient, weight_gradient, step_size_gradient) = jax.value_and_grad(
        compute_adapted_a, (0, 1, 2)
    )(INITIAL_PARAMS, 1.0, 1.0)
    assert value == pytest.approx(3 - 0.9**3)
    assert (params_gradient["a"], params_gradient["b"]) == pytest.approx((0.9**3, 1 - 0.9**3))
    assert (weight_gradient, step_size_gradient) == pytest.approx((0.3 * 0.9**2,) * 2)


@pytest.mark.quick
def test_inner_loop_first_order_treats_updates_as_constants():
    def compute_adapted_a(params, step_size):
        return adapt_params(params, step_sizes=step_size, second_order=False)["a"]

    value, (params_gradient, step_size_gradient) = jax.value_and_grad(compute_adapted_a, (0, 1))(
        INITIAL_PARAMS, 1.0
    )
    assert (value, step_size_gradient) == pytest.approx((3 - 0.9**3, 1 - 0.9**3))
    assert params_gradient == {"a": 1, "b": 0}


@pytest.mark.parametrize("second_order", [False, True])
def test_inner_loop_keeps_frozen_params_bit_identical_under_weight_decay(second_order):
    result = adapt_params(
        INITIAL_PARAMS, optimizer=optax.adamw(0.1, weight_decay=0.5), second_order=second_order
    )
    assert result["b"] == 3
    assert result["a"] != 2


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
def test_inner_loop_first_order_rejects_gradient_of_loss_weight(wrap):
    compute_adapted_a = wrap(
        lambda params, weight: adapt_params(params, weight, second_order=False)["a"]
    )
    assert jax.grad(compute_adapted_a)(INITIAL_PARAMS, 1.0)["a"] == 1
    with pytest.raises(InputError, match="second_order=True"):
        jax.grad(compute_adapted_a, 1)(INITIAL_PARAMS, 1.0)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(0.1),
        optax.lion(0.1, weight_decay=0),
        optax.chain(optax.clip_by_global_norm(0.5), optax.rmsprop(optax.linear_schedule(1, 0, 4))),
    ],
)
def test_inner_loop_matches_python_loop_and_has_finite_derivative_at_zero_gradient(optimizer):
    def compute_loss(params):
        return jnp.sin(params["a"]) ** 2

    expected, state = INITIAL_PARAMS, optimizer.init(INITIAL_PARAMS)
    for _ in range(3):
        updates, state = optimizer.update(jax.grad(compute_loss)(expected), state, expected)
        expected = optax.apply_updates(expected, updates)
    assert inner_loop(compute_loss, INITIAL_PARAMS, optimizer)["a"] == pytest.approx(
        float(expected["a"]), 1e-5
    )
    assert inner_loop(compute_loss, INITIAL_PARAMS, optimizer)["b"] == 3
    gradient = jax.grad(lambda params: sum(inner_loop(compute_loss, params, optimizer).values()))(
        INITIAL_PARAMS
    )
    assert np.isfinite([*gradient.values()]).all()


def test_inner_loop_has_exact_derivative_at_zero_gradient():
    derivative = jax.grad(lambda b: adapt_params({"a": jnp.array(2.0), "b": b})["a"])(2.0)
    assert derivative == pytest.approx(1 - 0.9**3)


@pytest.mark.quick
def test_inner_loop_stacks_aux_of_all_steps():
    _, aux = inner_loop(lambda x: (x**2 / 2, x), jnp.array(1.0), SGD, 3, has_aux=True)
    np.testing.assert_allclose(aux, [1, 0.9, 0.81], 1e-6)


def test_inner_loop_memory_and_code_size_do_not_grow_with_steps():
    data = jnp.ones((4096, 8))

    def measure_memory_and_code_size(steps, **options):
        def compute_outer_loss(weights, data):
            def compute_loss(weights):
                return jnp.tanh(jnp.tanh(data @ weights) @ weights).mean()

            return compute_loss(
                inner_loop(compute_loss, weights, optax.adam(0.1), steps, **options)
            )

        lowered = jax.jit(jax.grad(compute_outer_loss)).lower(jnp.eye(8), data)
        memory = lowered.compile().memory_analysis().temp_size_in_bytes
        return memory, lowered.as_text().count("\n")

    one_step, five_steps, fifty_steps = (
        measure_memory_and_code_size(steps, second_order=False) for steps in (1, 5, 50)
    )
    assert five_steps == fifty_steps
    assert fifty_steps[0] < 1.5 * one_step[0]
    without_remat, with_remat = (
        [measure_memory_and_code_size(steps, remat=remat) for steps in (5, 50)]
        for remat in (False, True)
    )
    assert without_remat[1][0] > 5 * without_remat[0][0]
    assert with_remat[1][0] < 1.2 * with_remat[0][0]
    assert without_remat[0][1] == without_remat[1][1]


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_inner_loop_with_large_sgd_rate_has_exact_derivative_at_zero_gradient(momentum):
    def adapt_to_target(target):
        optimizer = optax.sgd(5.0, momentum)
        return inner_loop(lambda x: 0.01 * (x - target) ** 2, jnp.array(2.0), optimizer, 2)

    derivative = jax.jit(jax.grad(adapt_to_target))(2.0)
    assert derivative == pytest.approx(0.1 + 0.1 * (0.9 + momentum))


def test_inner_loop_accumulates_updates_below_half_precision_resolution():
    params = {"a": np.ones((), jnp.bfloat16), "b": np.ones((), np.float16), "count": np.int32(3)}

    def adapt_params(params):
        return inner_loop(lambda x: x["count"] * x["a"] + 0 * x["b"], params, optax.adam(1e-3), 125)

    assert jax.jit(adapt_params)(params) == {"a": 0.875, "b": 1, "count": 3}


def test_inner_loop_rejects_params_without_floating_point_array():
    with pytest.raises(InputError, match=r"`params` must have a floating-point array.*int32"):
        inner_loop(lambda x: 1.0 * x**2, 2, SGD)


def test_inner_loop_descends_on_complex_params():
    result = jax.jit(lambda z: inner_loop(lambda z: (z * z.conj()).real / 2, z, SGD))(1 + 2j)
    assert complex(result) == pytest.approx(0.9**3 * (1 + 2j))
