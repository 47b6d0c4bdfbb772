"""Meta-gradients through real flow networks, against central differences in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flowunc
from flowunc.losses import UnsupervisedLoss
from flowunc.losses.supervised import endpoint_error
from flowunc.models import RAFTSmall, module_api
from flowunc.models.raft import raft

# Small enough that no ReLU, and no pixel of the occlusion mask, switches.
FINITE_DIFFERENCE_STEP = 1e-7


@pytest.fixture(scope="module", autouse=True)
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="module")
def shallow_encoders():
    """Two of six blocks contain every type of layer, and compile in a third of the time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(raft, "Encoder", functools.partial(raft.Encoder, blocks=(0, 1, 1)))
        yield


@pytest.fixture(scope="module")
def frames(view, float64):
    noise = np.random.default_rng(0).normal(0, 0.01, (2, 1, 24, 32, 3))  # Avoids exact ties.
    return np.stack([view(0, 0, 24, 32), view(2, 1, 24, 32)])[:, None] / 255 + noise


def sample_like(tree, seed, scale=1.0):
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda x: scale * random.standard_normal(x.shape), tree)


def compute_central_difference(function, point, direction):
    forward, backward = (
        function(optax.tree.add_scale(point, step, direction))
        for step in (FINITE_DIFFERENCE_STEP, -FINITE_DIFFERENCE_STEP)
    )
    return float(forward - backward) / (2 * FINITE_DIFFERENCE_STEP)


def build_switchable_optimizer(adam):
    """Returns Adam if the traced flag `adam` is true and SGD otherwise, for one compilation."""
    sgd_optimizer, adam_optimizer = optax.sgd(0.02), optax.adam(1e-3, eps=1e-4)

    def update(gradient, state, params=None):
        adam_updates, state = adam_optimizer.update(gradient, state)
        sgd_updates = sgd_optimizer.update(gradient, sgd_optimizer.init(gradient))[0]
        return jax.tree.map(lambda a, b: jnp.where(adam, a, b), adam_updates, sgd_updates), state

    return optax.GradientTransformation(adam_optimizer.init, update)


@pytest.fixture(scope="module")
def meta_problem(frames, shallow_encoders):
    """The parameters, and the outer loss's `value_and_grad` in first and in second order."""
    network = RAFTSmall(iterations=2, stop_gradient=False)
    shapes = jax.eval_shape(network.init, jax.random.key(0), *frames)
    weights = jax.tree.map(lambda x: x / np.sqrt(x.size / x.shape[-1] + 20), sample_like(shapes, 0))
    loss = UnsupervisedLoss(anchor=0.1, learned=True)
    model = flowunc.adaptive(flowunc.Model(network, weights), loss=loss, steps=2)

    def compute_outer_loss(second_order, params, adam):
        module = model.module.clone(
            optimizer=build_switchable_optimizer(adam), second_order=second_order
        )
        if not second_order:
            params = params | {"loss": jax.lax.stop_gradient(params["loss"])}
        flow = module.apply({"params": params}, *frames).mean
        return endpoint_error(flow, jnp.array([2.0, 1.0])).mean()

    params = jax.tree.map(lambda x: np.asarray(x, float), model.variables["params"])
    return params, *(
        jax.jit(jax.value_and_grad(functools.partial(compute_outer_loss, x))) for x in (False, True)
    )


@pytest.mark.parametrize("adam", [False, True])
@pytest.mark.parametrize("part", ["member", "loss"])
def test_meta_gradient_matches_finite_differences_only_in_second_order(meta_problem, adam, part):
    params, first_order_function, second_order_function = meta_problem
    direction = sample_like(params, 1, 0.0) | {
        part: sample_like(params[part], 1, 0.01 if part == "member" else 1)
    }
    expected = compute_central_difference(
        lambda point: second_order_function(point, adam)[0], params, direction
    )
    second_order_derivative, first_order_derivative = (
        optax.tree.vdot(function(params, adam)[1], direction)
        for function in (second_order_function, first_order_function)
    )
    assert second_order_derivative == pytest.approx(expected, rel=1e-4)
    assert first_order_derivative != pytest.approx(expected, rel=0.02)
    assert first_order_function(params, adam)[0] == pytest.approx(
        float(second_order_function(params, adam)[0])
    )


def test_compact_flow_without_stop_gradient_matches_finite_differences(model, frames):
    params = jax.tree.map(lambda x: np.asarray(x, float), model.variables["params"])
    module = module_api.disable_stop_gradient(model.module.clone(iterations=(2, 1, 1), glances=0))

    @jax.jit
    @jax.value_and_grad
    def compute_loss(params):
        return module.apply({"params": params}, *frames).log_prob(jnp.array([2.5, 1.0])).mean()

    direction = sample_like(params, 2, 0.01)
    expected = compute_central_difference(lambda point: compute_loss(point)[0], params, direction)
    assert optax.tree.vdot(compute_loss(params)[1], direction) == pytest.approx(expected, rel=1e-4)
