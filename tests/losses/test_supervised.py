import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from flowunc import InputError, ops
from flowunc.distributions import Laplace, Point
from flowunc.distributions.ensemble import Hypotheses
from flowunc.distributions.matches import Matches
from flowunc.distributions.mixtures import AxisMixture
from flowunc.losses import flow_loss, likelihood_loss, multiscale_loss, sequence_loss, winner_loss
from flowunc.models import Stage

POINTS = ops.pixel_grid(2, 3, 4)[None]
# Only the first pixel is included: the others exceed `max_flow`, are NaN, and are masked.
SEQUENCE_BATCH = {
    "flow": np.float32([[[[3, 4], [300, 300], [np.nan, 0], [1, 1]]]]),
    "valid": np.array([[[True, True, True, False]]]),
}
ZEROS = np.zeros((1, 1, 4, 2), np.float32)


def compute_loss_and_gradient(loss, batch):
    def compute_loss(coarse, fine):
        stages = [Stage(Laplace(coarse, coarse / 10), POINTS), Laplace(fine, fine / 10)]
        return loss(stages, batch)[0]

    result = jax.value_and_grad(compute_loss, (0, 1))(
        jnp.ones((1, 2, 3, 2)), jnp.ones((1, 8, 12, 2))
    )
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(result)])


@pytest.mark.parametrize("loss", [flow_loss, likelihood_loss])
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, 1e10])
def test_flow_losses_ignore_invalid_and_masked_labels(random, loss, invalid_value):
    flow = random.normal(size=(1, 8, 12, 2)).astype(np.float32)
    valid = random.random((1, 8, 12)) < 0.5
    expected = compute_loss_and_gradient(loss, {"flow": flow, "valid": valid})
    assert np.isfinite(expected).all()
    non_finite_batch = {"flow": np.where(valid[..., None], flow, np.float32(invalid_value))}
    masked_batch = {"flow": np.where(valid[..., None], flow, np.float32(77)), "valid": valid}
    np.testing.assert_array_equal(compute_loss_and_gradient(loss, non_finite_batch), expected)
    np.testing.assert_array_equal(compute_loss_and_gradient(loss, masked_batch), expected)


@pytest.mark.parametrize("loss", [flow_loss, likelihood_loss])
def test_flow_losses_include_zero_flow_and_accept_empty_mask(loss):
    batch = {"flow": np.zeros((1, 8, 12, 2), np.float32)}
    assert (compute_loss_and_gradient(loss, batch)[-8 * 12 * 2 :] > 0).all()
    empty = compute_loss_and_gradient(loss, batch | {"valid": np.zeros((1, 8, 12), bool)})
    assert np.isfinite(empty[0])
    assert not empty[1:].any()


@pytest.mark.quick
def test_likelihood_loss_matches_scipy(random):
    mean, log_scale, flow = random.normal(size=(3, 2, 4, 5, 2))
    expected = -stats.laplace.logpdf(flow, mean, np.exp(log_scale)).sum(-1).mean()
    loss, _ = likelihood_loss([Laplace(mean, log_scale)] * 2, {"flow": flow}, decay=0.5)
    assert loss == pytest.approx(1.5 * expected, rel=1e-5)


def test_flow_loss_uncertainty_does_not_change_mean_gradient(random):
    mean, log_scale, flow = random.normal(size=(3, 1, 4, 5, 2))
    compute_gradient = jax.grad(lambda prediction: flow_loss(prediction, {"flow": flow})[0])
    laplace_gradient = compute_gradient(Laplace(mean, log_scale))
    np.testing.assert_allclose(laplace_gradient.mean, compute_gradient(Point(mean)).mean, atol=1e-7)
    assert np.abs(laplace_gradient.log_scale).min() > 0


def test_likelihood_loss_and_entropy_match_paper_example():
    prediction = Laplace(np.zeros((1, 1, 1, 2)), np.log([[[[0.5, 2]]]]))
    loss, _ = likelihood_loss(prediction, {"flow": np.array([[[[1.0, 2]]]])})
    assert loss - 2 * np.log(2) == pytest.approx(3.0)
    assert prediction.entropy.item() == pytest.approx(3.3863, abs=1e-4)


@pytest.mark.parametrize("predictive", [False, True])
def test_winner_loss_selects_by_distance_and_smooths_all_hypotheses(random, predictive):
    (flows, log_scales), ground_truth = (
        random.normal(size=(2, 2, 4, 5, 3, 2)),
        random.random((2, 4, 5, 2)),
    )
    errors = np.linalg.norm(flows - ground_truth[..., None, :], axis=-1)
    nlls = -stats.laplace.logpdf(ground_truth[..., None, :], flows, np.exp(log_scales)).sum(-1)
    assert (errors.argmin(-1) != nlls.argmin(-1)).any()
    winner_losses = np.take_along_axis(
        nlls if predictive else errors, errors.argmin(-1)[..., None], -1
    )
    variation = sum(np.abs(np.diff(flows, axis=axis)).sum() for axis in (1, 2))
    members = Laplace(flows, log_scales) if predictive else Point(flows)
    loss, metrics = jax.jit(winner_loss)(
        Hypotheses.from_members(members), {"flow": ground_truth}, smoothness=1
    )
    assert loss == pytest.approx((winner_losses.sum() + variation) / winner_losses.size, rel=1e-5)
    assert metrics["winner_epe"] == pytest.approx(errors.min(-1).mean(), rel=1e-5)


def test_winner_loss_has_gradient_only_at_labelled_winners():
    flows = np.broadcast_to(np.float32([[0, 0], [3, 0], [9, 9]]), (1, 2, 2, 3, 2))
    batch = {"flow": np.float32([[[[4, 0], [np.nan, 0]], [[-1, 0], [2, 0]]]])}
    gradient = jax.jit(
        jax.grad(lambda f: winner_loss(Hypotheses.from_members(Point(f)), batch)[0])
    )(flows)
    expected = np.zeros(flows.shape)
    expected[0, 0, 0, 1, 0], expected[0, 1, 0, 0, 0], expected[0, 1, 1, 1, 0] = -1, 1, 1
    np.testing.assert_allclose(gradient, expected / 3, atol=1e-6)


@pytest.mark.parametrize("loss", [likelihood_loss, winner_loss])
def test_flow_losses_use_fixed_weight_for_matches_and_skip_occlusions(loss):
    weights = np.full((1, 2, 2, 2, 2), np.log(0.25), np.float32)
    weights[0, 0, 0] = [[-50, 0], [-50, -50]]  # Wrong, but this cell is occluded.
    batch = {"flow": np.zeros((1, 8, 8, 2), np.float32), "occluded": np.zeros((1, 8, 8), bool)}
    batch["occluded"][0, :4, :4] = True
    point = Point(np.full((1, 8, 8, 2), [3, 4], np.float32))
    stages = [Stage(Matches(weights, 4), ops.pixel_grid(2, 2, 4)[None]), point, point]
    total, metrics = jax.jit(loss)(stages, batch)
    assert total == pytest.approx(0.15 * np.log(64) + 0.8 * 5 + 5)
    assert set(metrics) == {"matching_nll", "epe"}


def test_multiscale_loss_weights_levels_without_rescaling_vectors():
    levels = [Point(np.full((1, 2**n, 2**n, 2), [n, 0], np.float32)) for n in range(5)]
    batch = {"flow": np.full((1, 64, 64, 2), [8, 0], np.float32)}
    batch["flow"][0, ::5, ::3] = np.nan
    loss, metrics = jax.jit(multiscale_loss)(levels, batch)
    assert loss == pytest.approx((8 + 7 + 6) / 16 + 5 / 8 + 4 / 4)
    assert metrics["epe"] == pytest.approx(4)
    with pytest.raises(InputError, match="2 stage"):
        multiscale_loss(levels[:2], batch)


@pytest.mark.quick
def test_sequence_loss_averages_point_error_over_all_pixels():
    loss, metrics = sequence_loss([Point(ZEROS), Point(ZEROS + 3)], SEQUENCE_BATCH, decay=0.5)
    assert (loss, metrics["epe"]) == pytest.approx((0.5 * 7 / 8 + 1 / 8, 1))


def test_sequence_loss_averages_mixture_nll_over_included_pixels():
    loss, _ = sequence_loss(AxisMixture(ZEROS, ZEROS, ZEROS), SEQUENCE_BATCH)
    assert loss == pytest.approx(3.5 + np.log(2))


def test_sequence_loss_trains_scale_without_changing_mean_gradient():
    compute_gradient = jax.jit(
        jax.grad(lambda prediction: sequence_loss(prediction, SEQUENCE_BATCH)[0])
    )
    laplace_gradient = compute_gradient(Laplace(ZEROS, ZEROS))
    np.testing.assert_allclose(
        laplace_gradient.mean, compute_gradient(Point(ZEROS)).mean, atol=1e-7
    )
    np.testing.assert_allclose(
        laplace_gradient.log_scale[0, 0], [[-0.3, -0.45], *[[0, 0]] * 3], atol=1e-6
    )
