"""Tests of the operations under jit, vmap, grad and grad of grad."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from flowunc import ops
from flowunc.ops.attention import build_attention
from flowunc.ops.convolution import apply_transposed_convolution
from flowunc.ops.correlation import compute_dilated_correlation
from flowunc.ops.correlation_pyramid import MAX_STORED_ELEMENTS, build_correlation_pyramid

OPERATIONS = {
    "sample": (ops.sample, (5, 6, 2), (7, 2)),
    "warp": (lambda image, flow: ops.warp(image, flow, border="edge"), (5, 6, 2), (5, 6, 2)),
    "correlation": (lambda a, b: ops.local_correlation(a, b, 2), (9, 5, 3), (9, 5, 3)),
    "convolve": (ops.convolve, (2, 5, 6, 2), (3, 5, 2, 3)),
    "strided": (lambda x, kernel: ops.convolve(x, kernel, stride=2), (5, 6, 2), (3, 3, 2, 3)),
    "resize": (lambda a, b: ops.resize_flow(a * b, 7, 3), (5, 6, 2), (5, 6, 2)),
    "upsample": (lambda a, b: ops.average_pool(ops.upsample(a * b, 4), 2), (3, 4, 2), (3, 4, 2)),
    "convex": (ops.convex_upsample, (3, 4, 2), (3, 4, 9, 4)),
    "fit": (lambda v, w: ops.local_affine_fit(v, jnp.exp(w), 2.0), (5, 6, 2), (5, 6, 1)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_derivatives_match_finite_differences(random, name):
    function, *shapes = OPERATIONS[name]
    with jax.enable_x64():
        arguments = [jnp.asarray(random.normal(1, 1, shape)) for shape in shapes]
        check_grads(jax.jit(function), arguments, order=2, eps=1e-6, atol=1e-5, rtol=1e-5)


@functools.cache
def jit_value_and_grad(name):
    function = OPERATIONS[name][0]
    return jax.jit(jax.value_and_grad(lambda *inputs: jnp.sin(function(*inputs)).sum(), (0, 1)))


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_under_vmap_matches_a_loop(random, name, axes):
    _, *shapes = OPERATIONS[name]
    stacks = [random.normal(1, 1, (3, *shape)).astype(np.float32) for shape in shapes]
    arguments = [
        stack[0] if axis is None else stack for stack, axis in zip(stacks, axes, strict=True)
    ]
    value_and_grad = jit_value_and_grad(name)
    mapped = jax.tree.leaves(jax.vmap(value_and_grad, axes)(*arguments))
    for index in range(3):
        unbatched = value_and_grad(
            *(x if axis is None else x[index] for x, axis in zip(arguments, axes, strict=True))
        )
        for actual, expected in zip(mapped, jax.tree.leaves(unbatched), strict=True):
            np.testing.assert_allclose(actual[index], expected, atol=2e-4, rtol=1e-4)


def test_transposed_convolution_and_dilated_correlation_have_second_derivatives(random):
    @jax.jit
    def apply_operations(image, kernel):
        upsampled = apply_transposed_convolution(image, kernel)
        return compute_dilated_correlation(upsampled, upsampled[:, ::-1], 1, 2)

    with jax.enable_x64():
        arguments = random.normal(size=(1, 2, 3, 2)), random.normal(size=(4, 4, 2, 2))
        check_grads(apply_operations, jax.device_put(arguments), 2, ["rev"])


def sample_pyramid(features1, features2, points, **options):
    return build_correlation_pyramid(features1, features2, 4, 2, **options)(points)


def apply_attention(queries, keys, values, **options):
    return build_attention(queries, keys, **options)(values)


@pytest.mark.parametrize(
    ("operation", "shapes"),
    [(sample_pyramid, [(1, 9, 10, 4)] * 2 + [(1, 9, 10, 2)]), (apply_attention, [(2, 9, 4)] * 3)],
)
def test_stored_and_on_demand_products_have_equal_derivatives(random, operation, shapes):
    def jit_derivatives(max_stored_elements):
        function = functools.partial(operation, max_stored_elements=max_stored_elements)
        gradient = jax.grad(lambda xs: jnp.sin(function(*xs)).sum())
        hessian_product = jax.grad(lambda xs: sum(map(jnp.vdot, gradient(xs), direction)))
        return jax.jit(lambda xs: (gradient(xs), hessian_product(xs)))

    arguments, direction = ([random.normal(size=shape) for shape in shapes] for _ in range(2))
    with jax.enable_x64():
        stored, on_demand = jit_derivatives(MAX_STORED_ELEMENTS), jit_derivatives(0)
        gradients, hessian_products = on_demand(arguments)
        forward, backward = (
            stored([x + step * d for x, d in zip(arguments, direction, strict=True)])[0]
            for step in (1e-7, -1e-7)
        )
        for index, expected in enumerate(stored(arguments)[0]):
            assert np.abs(expected).max() > 0.1
            np.testing.assert_allclose(gradients[index], expected, atol=1e-10)
            finite_difference = (forward[index] - backward[index]) / 2e-7
            np.testing.assert_allclose(hessian_products[index], finite_difference, atol=1e-5)


@pytest.mark.parametrize("differentiate", [False, True])
def test_pyramid_and_attention_use_memory_linear_in_the_pixels(differentiate):
    def compute_loss(features, points):
        tokens = features.reshape(1, -1, features.shape[-1])
        correlations = build_correlation_pyramid(features, features, 4, 3)(points)
        return jnp.sin(correlations).sum() + jnp.sin(build_attention(tokens, tokens)(tokens)).sum()

    def measure_temporary_bytes(height, width):
        shapes = [jax.ShapeDtypeStruct((1, height, width, c), jnp.float32) for c in (128, 2)]
        function = jax.grad(compute_loss) if differentiate else compute_loss
        return jax.jit(function).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    # The feature maps of 8K and 4K frames.
    assert measure_temporary_bytes(540, 960) < 4.5 * measure_temporary_bytes(270, 480) < 4.5 * 2e9
