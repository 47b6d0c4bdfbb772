import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flowunc
from flowunc.distributions import Laplace, Point
from flowunc.distributions.ensemble import Hypotheses
from flowunc.ensembles import Ensemble
from flowunc.ensembles.merging import Merged
from flowunc.inference.composition import with_merger, with_refiner
from flowunc.losses import likelihood_loss
from flowunc.models.merger import LightMerger

FLOWS, SCALES = np.float32([[1, 0], [3, 2]]), np.float32([[0.5, 1], [1, 2]])


class ConstantHypotheses(nn.Module):
    """Two constant hypotheses, followed by a batch norm that is the identity in inference mode."""

    flows: tuple = tuple(map(tuple, FLOWS.tolist()))
    predictive: bool = True

    @nn.compact
    def __call__(self, image1, image2, train=False):
        flows = self.param("flows", lambda _: jnp.array(self.flows))
        flows = nn.BatchNorm(not train, epsilon=0)(
            jnp.broadcast_to(flows, (*image1.shape[:3], 2, 2))
        )
        log_scales = jnp.broadcast_to(np.log(SCALES), flows.shape)
        return Hypotheses.from_members(
            Laplace(flows, log_scales) if self.predictive else Point(flows)
        )


class ConstantFlow(nn.Module):
    @nn.compact
    def __call__(self, image1, image2):
        flow = self.param("flow", nn.initializers.normal(1), (2,))
        return Point(jnp.broadcast_to(flow, (*image1.shape[:3], 2)))


def init_model(module):
    frame = np.zeros((1, 8, 8, 3), np.float32)
    return flowunc.Model(module, jax.jit(module.init)(jax.random.key(0), frame, frame))


def test_light_merger_initially_returns_mean_and_total_variance(view):
    model = with_merger(init_model(ConstantHypotheses()), LightMerger(features=4))
    result = model(view(height=13, width=22), view(1, height=13, width=22))
    np.testing.assert_allclose(result.mean, np.broadcast_to([2, 1], (13, 22, 2)), atol=1e-5)
    np.testing.assert_allclose(result.variance, np.broadcast_to([2.25, 6], (13, 22, 2)), rtol=1e-3)
    np.testing.assert_array_equal(result.members.mean[12, 21], FLOWS)
    np.testing.assert_allclose(result.members.scale[0, 0], SCALES, rtol=1e-6)


def test_merger_learns_to_select_hypothesis_and_keeps_source_frozen(view):
    source = init_model(ConstantHypotheses(((3.0, 0.0), (-3.0, 0.0))))
    batch = {
        "image1": np.stack([view(height=32, width=48)] * 2),
        "image2": np.stack([view(dx, height=32, width=48) for dx in (3, -3)]),
        "flow": np.broadcast_to(np.float32([[[[3, 0]]], [[[-3, 0]]]]), (2, 32, 48, 2)),
    }
    options = {"loss": likelihood_loss, "optimizer": optax.adam(1e-2), "progress": False}
    # Everything is trainable here, so only the stopped gradient and the mode protect the source.
    model = flowunc.train(
        with_merger(source, LightMerger(features=8)), [batch], steps=60, **options
    )
    source_variables = {collection: tree["source"] for collection, tree in model.variables.items()}
    jax.tree.map(np.testing.assert_array_equal, source_variables, source.variables)
    for dx in 3, -3:  # On another part of the photograph.
        result = model(view(90, 40, 32, 48), view(90 + dx, 40, 32, 48))
        assert np.abs(result.mean - np.array([dx, 0])).mean() < 0.3
        assert result.expected_error.mean() < 1


def test_merger_and_refiner_on_ensemble_keep_its_members(view):
    source = init_model(Ensemble(ConstantFlow(), 3))
    merger = LightMerger(predictive=False, features=4)
    model = with_refiner(with_merger(source, merger), merger)
    assert list(model.variables["params"]["source"]) == ["merger", "source"]
    result, flows = model(*[view(height=8, width=8)] * 2), source.variables["params"]["flow"]
    assert isinstance(result, Point)
    np.testing.assert_array_equal(result.members.mean[0, 0], flows)
    np.testing.assert_allclose(result.mean[7, 7], flows.mean(0), atol=1e-5)


@pytest.mark.quick
def test_merged_rejects_source_without_members():
    with pytest.raises(
        flowunc.InputError, match=r"nothing to merge: .*ConstantFlow returns a Point"
    ):
        init_model(Merged(ConstantFlow(), LightMerger()))
