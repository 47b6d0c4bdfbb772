"""Non-finite values in ops, distributions and metrics, and the losses of ensembles."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, stats

from flowunc import losses, metrics, ops
from flowunc.distributions import AxisMixture, Laplace, LaplaceMixture
from flowunc.ensembles import Ensemble


def test_row_28_resize_flow_keeps_a_nan_local(random):
    flow = random.normal(size=(32, 48, 2)).astype(np.float32)
    expected = 2 * ndimage.zoom(flow, (2, 2, 1), order=1, mode="nearest", grid_mode=True)
    flow[10, 20] = expected[19:23, 39:43] = np.nan
    np.testing.assert_allclose(ops.resize_flow(flow, 64, 96), expected, atol=1e-5)


def test_row_28_forward_backward_check_rejects_a_nan():
    forward, backward = np.zeros((2, 4, 6, 2), np.float32)
    forward[1, 1] = backward[2, 4] = np.nan
    is_inconsistent = jax.jit(ops.inconsistent)(forward, backward)
    assert np.argwhere(is_inconsistent).tolist() == [[1, 1], [2, 4]]


def test_row_28_flow_accuracy_excludes_unknown_flow_and_nan_in_the_mask():
    truth = np.float32([[[3, 4], [1e9, 0], [1e10, 1e10], [30, 40]]])
    accuracy = metrics.flow_accuracy(0 * truth, truth, np.float32([[1, 1, 1, np.nan]]))
    assert accuracy["epe_pooled"] == (5, 1)


@pytest.mark.parametrize(
    ("build_distribution", "expected_peak"),
    [
        (Laplace, 200 - np.log(4)),
        (lambda mean, log_scale: AxisMixture(mean, 0 * mean, log_scale), 200 - np.log(4)),
        (lambda mean, log_scale: LaplaceMixture(mean, 0 * mean, log_scale, 0 * mean), None),
    ],
)
def test_row_38_log_prob_is_finite_for_a_tiny_scale(build_distribution, expected_peak):
    def compute_log_prob(mean, log_scale):
        return build_distribution(mean, log_scale).log_prob(jnp.zeros(2))

    differentiate = jax.jit(jax.value_and_grad(compute_log_prob, (0, 1)))
    log_scale = np.full(2, -100, np.float32)
    peak, peak_gradients = differentiate(np.zeros(2, np.float32), log_scale)
    tail, (mean_gradient, scale_gradient) = differentiate(np.ones(2, np.float32), log_scale)
    assert np.isfinite([peak, tail]).all()
    assert np.isfinite([*peak_gradients, mean_gradient, scale_gradient]).all()
    assert tail < peak
    assert expected_peak is None or peak == pytest.approx(expected_peak)
    # Gradient ascent reduces the error and increases the scale.
    assert (peak_gradients[0] == 0).all()
    assert (mean_gradient < 0).all()
    assert (scale_gradient > 0).all()


@pytest.mark.parametrize(
    "compute_distance", [metrics.endpoint_error, lambda x, y: Laplace(x, x).distance(y)]
)
def test_row_39_distance_has_zero_gradient_at_zero_error(compute_distance):
    flow, truth = np.float32([[1, 2], [4, 6]]), np.float32([[1, 2], [1, 2]])
    value, gradient = jax.jit(jax.value_and_grad(lambda x: compute_distance(x, truth).sum()))(flow)
    assert value == 5
    np.testing.assert_allclose(gradient, [[0, 0], [0.6, 0.8]], rtol=1e-6)


def test_row_40_sparsification_is_an_auxiliary_output_under_grad():
    def compute_total(error):
        return error.sum(), metrics.sparsification(error, -error).ause

    gradient, ause = jax.grad(compute_total, has_aux=True)(jnp.array([[1.0, 2, 3, 6]]))
    np.testing.assert_array_equal(gradient, 1)
    curve, oracle = np.array([3, 11 / 3, 4.5, 6]), np.array([3, 2, 1.5, 1])
    assert ause == pytest.approx((curve - oracle).mean() / 3)


class ConstantFlow(nn.Module):
    @nn.compact
    def __call__(self, image1, image2):
        mean, log_scale = self.param("fields", nn.initializers.normal(1.0), (2, 2))
        ones = jnp.ones((*image1.shape[:3], 2))
        return Laplace(mean * ones, log_scale * ones)


def test_row_43_likelihood_loss_fits_each_member_of_an_ensemble(random):
    fields, flow = random.normal(size=(3, 2, 2)), random.normal(size=(1, 4, 5, 2))
    image = np.zeros((1, 4, 5, 3), np.float32)

    def compute_loss(variables):
        prediction = Ensemble(ConstantFlow(), size=3).apply(variables, image, image)
        return losses.likelihood_loss(prediction, {"flow": flow})[0]

    loss, gradient = jax.jit(jax.value_and_grad(compute_loss))({"params": {"fields": fields}})
    error, scale = flow.reshape(-1, 1, 2) - fields[:, 0], np.exp(fields[:, 1])
    assert loss == pytest.approx(-stats.laplace.logpdf(error, 0, scale).sum(-1).mean(), 1e-5)
    member_gradients = np.stack([-np.sign(error) / scale, 1 - abs(error) / scale], -2).mean(0)
    np.testing.assert_allclose(gradient["params"]["fields"], member_gradients / 3, atol=1e-5)
