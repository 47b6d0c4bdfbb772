"""Common defects of flow and meta-learning code that appear only in a full network or loop."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import jaxprs_in_params

import flowunc
from flowunc.adaptation import inner_loop
from flowunc.models.raft import GMA, RAFT


def get_largest_array_size(program):
    output_sizes = [math.prod(x.aval.shape) for equation in program.eqns for x in equation.outvars]
    nested_sizes = [
        get_largest_array_size(x)
        for equation in program.eqns
        for x in jaxprs_in_params(equation.params)
    ]
    return max(output_sizes + nested_sizes, default=0)


@pytest.mark.parametrize("module", [RAFT(iterations=1), GMA(iterations=1)])
def test_raft_allocates_no_all_pairs_volume_for_4k_pair(module):
    image = jax.ShapeDtypeStruct((1, 2160, 3840, 3), jnp.float32)
    program = jax.make_jaxpr(module.init_with_output)(jax.random.key(0), image, image)
    all_pairs_size = (270 * 480) ** 2  # 63 GiB in float32.
    assert math.prod(image.shape) < get_largest_array_size(program.jaxpr) < all_pairs_size / 40


def test_raft_flow_is_independent_of_other_pairs_in_batch(view, random):
    """RAFT has both batch and instance norms."""
    module = RAFT(iterations=1)
    frames = np.stack([view(shift, 0, 16, 24) for shift in range(3)]) / np.float32(255)
    shapes = jax.eval_shape(module.init, jax.random.key(0), frames, frames)

    def initialize_leaf(x):
        return np.ones(x.shape, "f") if x.ndim == 1 else random.normal(0, 0.03, x.shape).astype("f")

    model = flowunc.Model(module, jax.tree.map(initialize_leaf, shapes))
    predict = jax.jit(lambda variables, *pair: model.apply(variables, *pair).mean)
    darkened_frames = frames * np.float32([1, 1, 0.1])[:, None, None, None]
    first, second = (predict(model.variables, x[:-1], x[1:]) for x in (frames, darkened_frames))
    np.testing.assert_allclose(first[0], second[0], atol=1e-5)
    assert np.abs(first[1] - second[1]).max() > 1e-3


def test_inner_loop_memory_is_independent_of_step_count():
    def measure_temporary_bytes(step_count):
        def adapt_weights(weights, data):
            def compute_loss(weights):
                return jnp.tanh(jnp.tanh(data @ weights) @ weights).mean()

            return inner_loop(compute_loss, weights, optax.adam(0.1), step_count)

        compiled = jax.jit(adapt_weights).lower(jnp.eye(8), jnp.ones((4096, 8))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    one_step_bytes, five_step_bytes, fifty_step_bytes = map(measure_temporary_bytes, (1, 5, 50))
    assert five_step_bytes == fifty_step_bytes < 1.5 * one_step_bytes
