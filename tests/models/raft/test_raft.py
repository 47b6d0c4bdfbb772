"""tests_torch/ compares these networks with their references. These tests need no PyTorch."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

import flowunc
from flowunc import InputError
from flowunc.distributions import Laplace, Point
from flowunc.distributions.mixtures import AxisMixture
from flowunc.models import Headed, LaplaceHead, MixtureHead
from flowunc.models.raft import (
    GMA,
    RAFT,
    SEARAFT,
    RAFTBackbone,
    RAFTSmall,
    SEARAFTLarge,
    SEARAFTMedium,
)

SMALL_RAFT, SMALL_SEA_RAFT = RAFTSmall(iterations=2), SEARAFT(iterations=2, blocks=(1, 1, 1))


@functools.cache
def trace_variable_shapes(module):
    image = jnp.zeros((1, 8, 8, 3))
    return jax.eval_shape(lambda: module.init(jax.random.key(0), image, image))


@functools.cache
def sample_variables(module):
    """Samples with NumPy, because compiling `init` would take longer than the tests."""
    random = np.random.default_rng(0)

    def sample_array(path, x):
        std = math.prod(x.shape[:3]) ** -0.5 if x.ndim == 4 else 0.05
        return random.normal(path[-1] in ("var", "scale"), std, x.shape).astype(np.float32)

    return traverse_util.path_aware_map(sample_array, trace_variable_shapes(module))


def make_image_pair(view, height, width):
    return [view(dx, 0, height, width)[None] / np.float32(255) for dx in (0, 3)]


def trace_outputs(module, size=(21, 30), **options):
    image = jnp.zeros((2, *size, 3))
    return jax.eval_shape(
        lambda v: module.apply(v, image, image, **options), trace_variable_shapes(module)
    )


@pytest.mark.parametrize(
    ("module", "count"),
    [
        (RAFT(), 5_257_536),
        (RAFTSmall(), 990_162),
        (GMA(), 5_879_873 - 2 * 319 * 128),  # Excludes the unused positional tables.
        (SEARAFT(), 8_883_460),
        (SEARAFTMedium(), 19_663_876),
        (SEARAFTLarge(), 19_663_876),
    ],
)
def test_raft_has_published_parameter_count(module, count):
    assert sum(x.size for x in jax.tree.leaves(trace_variable_shapes(module)["params"])) == count


@pytest.mark.parametrize("size", [(436, 1024), (150, 200), (1, 9)])
@pytest.mark.parametrize("module", [SMALL_RAFT, GMA(head=MixtureHead()), SMALL_SEA_RAFT])
def test_raft_outputs_have_input_size(module, size):
    assert {x.shape[:3] for x in jax.tree.leaves(trace_outputs(module, size))} == {(2, *size)}


@pytest.mark.parametrize(("module", "size"), [(SMALL_RAFT, (64, 64)), (SMALL_SEA_RAFT, (5, 20))])
def test_raft_returns_finite_flow_for_small_images(view, module, size):
    model = flowunc.Model(module, sample_variables(module))
    for images in make_image_pair(view, *size), np.zeros((2, 1, *size, 3)):
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(model(*images)))


def test_raft_training_returns_every_iteration_with_head_on_last():
    def trace_prediction_types(module):
        stages, _ = trace_outputs(module, train=True, mutable="batch_stats")
        assert {stage.prediction.mean.shape for stage in stages} == {(2, 21, 30, 2)}
        return [type(stage.prediction) for stage in stages]

    assert trace_prediction_types(SMALL_RAFT) == [Point, Point]
    assert trace_prediction_types(SMALL_RAFT.clone(head=LaplaceHead())) == [Point, Laplace]
    assert trace_prediction_types(SMALL_SEA_RAFT) == [AxisMixture] * 3
    assert trace_prediction_types(SMALL_SEA_RAFT.clone(head=LaplaceHead())) == [
        AxisMixture,
        AxisMixture,
        Laplace,
    ]


def test_frozen_statistics_prevents_updates_in_training():
    assert len(trace_outputs(SMALL_SEA_RAFT.clone(frozen_statistics=True), train=True)) == 3
    with pytest.raises(Exception, match='collection "batch_stats" is immutable'):
        trace_outputs(SMALL_SEA_RAFT, train=True)


@pytest.mark.parametrize(("padding", "top"), [("sintel", 2), ("kitti", 0)])
def test_raft_padding_is_as_published_for_flow_and_head(view, padding, top):
    module = SMALL_RAFT.clone(padding=padding, head=LaplaceHead())
    variables = sample_variables(module.clone(padding="sintel"))
    images = make_image_pair(view, 19, 29)
    padded = [np.pad(x, [(0, 0), (top, 5 - top), (1, 2), (0, 0)], "edge") for x in images]
    cropped = jax.jit(module.apply)(variables, *images)
    uncropped = flowunc.Model(module.clone(padding="sintel"), variables)(*padded)
    for actual, expected in zip(jax.tree.leaves(cropped), jax.tree.leaves(uncropped), strict=True):
        np.testing.assert_allclose(actual, expected[:, top : top + 19, 1:30], atol=1e-4)


def test_raft_backbone_has_same_variables_as_network():
    headed = Headed(RAFTBackbone(SMALL_SEA_RAFT), MixtureHead())
    assert (
        trace_variable_shapes(headed)["params"]["backbone"]
        == trace_variable_shapes(SMALL_SEA_RAFT)["params"]
    )
    assert {x.shape[:3] for x in jax.tree.leaves(trace_outputs(headed))} == {(2, 21, 30)}


def test_raft_warm_start_sets_initial_flow(view):
    variables = jax.tree.map(np.copy, sample_variables(SMALL_RAFT))
    for array in variables["params"]["flow_head"]["conv2"].values():
        array[:] = 0  # No iteration changes the flow.

    @jax.jit
    def decode_flow(variables, images, previous_flow):
        bound = SMALL_RAFT.bind(variables)
        return bound.decode(*map(bound.encode, images), previous_flow).mean

    images, previous_flow = (
        make_image_pair(view, 35, 43),
        np.broadcast_to(np.float32([9, -4]), (1, 35, 43, 2)),
    )
    np.testing.assert_allclose(
        decode_flow(variables, images, previous_flow), previous_flow, atol=1e-4
    )
    with pytest.raises(InputError, match=r"`previous_flow` must .*, got \(1, 2, 35, 43\)"):
        decode_flow(variables, images, np.moveaxis(previous_flow, -1, 1))


def test_raft_half_precision_stays_accurate_at_large_coordinates(view):
    images = [np.tile(x, (1, 1, 8, 1)) for x in make_image_pair(view, 16, 128)]
    full, half = (
        flowunc.Model(SMALL_RAFT.clone(dtype=dtype), sample_variables(SMALL_RAFT))(*images).mean
        for dtype in (None, jnp.bfloat16)
    )
    error = np.abs(half - full)
    assert half.dtype == np.float32
    assert 0 < error.mean() < 0.03 * np.abs(full).mean()
    assert (
        error[:, :, -256:].mean() < 1.5 * error[:, :, :256].mean()
    )  # Detects rounded coordinates.


@pytest.mark.parametrize("module", [GMA(iterations=2, head=MixtureHead()), SMALL_SEA_RAFT])
def test_raft_outputs_and_statistics_stay_float32_in_half_precision(module):
    output = trace_outputs(module.clone(dtype=jnp.bfloat16), train=True, mutable="batch_stats")
    assert {x.dtype for x in jax.tree.leaves(output)} == {np.dtype(np.float32)}


def test_raft_derivative_matches_finite_differences_without_stop_gradient(view):
    with jax.enable_x64():
        variables, images = jax.tree.map(
            np.float64, (sample_variables(SMALL_RAFT), make_image_pair(view, 16, 24))
        )

        def compute_flow_sum(module, shift):
            perturbed = jax.tree.map(lambda x: x, variables)
            perturbed["params"]["flow_head"]["conv2"]["bias"] += shift
            return module.apply(perturbed, *images).mean.sum()

        def build_jvp(module):
            return jax.jit(
                lambda x: jax.jvp(functools.partial(compute_flow_sum, module), (x,), (1.0,))
            )

        compute_exact_jvp = build_jvp(SMALL_RAFT.clone(stop_gradient=False))
        difference = float(compute_exact_jvp(1e-7)[0] - compute_exact_jvp(-1e-7)[0]) / 2e-7
        assert compute_exact_jvp(0.0)[1] == pytest.approx(difference, 1e-6)
        assert build_jvp(SMALL_RAFT)(0.0)[1] == pytest.approx(
            8 * 16 * 24 * 2
        )  # Only the last update contributes.


@pytest.mark.parametrize("field", [{"iterations": 0}, {"iterations": 2.0}, {"padding": "zero"}])
def test_raft_rejects_invalid_fields_by_name(field):
    with pytest.raises(InputError, match=f"`{next(iter(field))}`"):
        SMALL_RAFT.clone(**field)


def test_sea_raft_rejects_warm_start():
    def decode_flow(variables, image):
        bound = SMALL_SEA_RAFT.bind(variables)
        return bound.decode(bound.encode(image), bound.encode(image), image[..., :2])

    with pytest.raises(InputError, match="regresses its initial flow"):
        jax.eval_shape(decode_flow, trace_variable_shapes(SMALL_SEA_RAFT), jnp.zeros((1, 8, 8, 3)))
