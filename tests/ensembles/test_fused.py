import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import flowunc
from flowunc import ops
from flowunc.distributions import Point
from flowunc.ensembles import Fused
from flowunc.ensembles.fused import fuse_predictions
from flowunc.models import FlowPrediction


def make_prediction(flow, scale):
    ones = jnp.ones_like(flow[..., :1])
    return FlowPrediction(flow, 0 * ones, jnp.log(scale * ones), 0 * flow, ones[..., 0])


class CentroidFlow(nn.Module):
    """Returns the exact displacement of one blob, under any flip and at any scale."""

    def __call__(self, image1, image2):
        grid = ops.pixel_grid(*image1.shape[1:3])
        centroid1, centroid2 = (
            (x[..., :1] * grid).sum((1, 2), keepdims=True) / x[..., :1].sum((1, 2), keepdims=True)
            for x in (image1, image2)
        )
        return make_prediction(centroid2 - centroid1 + 0 * grid, image1.shape[1] / 256)


def make_blob(x, y):
    rows, columns = np.indices((100, 120))
    return np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 50)


@pytest.mark.parametrize("max_pixels", [10**6, 64 * 64])
def test_fused_maps_each_view_back_to_input_grid(max_pixels):
    model = flowunc.Model(Fused(CentroidFlow(), (1.5, 0.75), max_pixels), {})
    prediction = model(make_blob(50, 50), make_blob(57, 46))
    assert prediction.mean.shape == (100, 120, 2)
    np.testing.assert_allclose(
        prediction.mean, np.broadcast_to([7, -4], prediction.mean.shape), atol=0.02
    )
    np.testing.assert_allclose(
        prediction.expected_error, 1, atol=0.02
    )  # Twice the scale, 128 / 256.


@pytest.mark.quick
def test_fuse_predictions_weights_by_inverse_variance_and_adds_disagreement():
    flows, errors = (jnp.array([[0.0, 0]]), jnp.array([[5.0, 0]])), (jnp.ones(1), 2 * jnp.ones(1))
    fused = fuse_predictions(flows, errors, make_prediction(flows[0], 0.5))
    np.testing.assert_allclose(fused.mean, [[1, 0]], atol=1e-6)
    np.testing.assert_allclose(fused.expected_error, (1 + 2) / 2 + (1 + 4) / 4, rtol=1e-3)


@pytest.mark.quick
def test_fused_rejects_member_without_mixture():
    class PointFlow(nn.Module):
        def __call__(self, image1, image2):
            return Point(image1[..., :2])

    with pytest.raises(flowunc.InputError, match=r"must return a FlowPrediction.*got Point"):
        flowunc.Model(Fused(PointFlow()), {})(make_blob(5, 5), make_blob(5, 5))
