"""Tests of `Laplace`, and of the radial methods that its mixtures and rescalings have in common."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, stats

from flowunc.distributions import Laplace, LaplaceMixture
from flowunc.distributions.calibration import Rescaled, apply_calibration

SAMPLE_COUNT = 400_000
MEAN = jnp.array([3.0, -2.0])


def build_laplace(scales):
    return Laplace(MEAN, jnp.log(jnp.array(scales)))


def build_mixture(weights, scales, stretch):
    return LaplaceMixture(
        MEAN, jnp.log(jnp.array(weights)), jnp.log(jnp.array(scales)), jnp.array(stretch)
    )


def sample_laplace_errors(rng, scales):
    return rng.laplace(0, scales, (SAMPLE_COUNT, 2))


def sample_mixture_errors(rng, weights, scales, stretch):
    length = rng.gamma(2, rng.choice(scales, SAMPLE_COUNT, p=weights))
    angle, (p, q) = rng.uniform(0, 2 * np.pi, SAMPLE_COUNT), stretch
    return (length * [np.cos(angle), np.sin(angle)]).T @ linalg.expm([[p, q], [q, -p]])


CASES = {
    "equal-scale laplace": (build_laplace, sample_laplace_errors, [(0.7, 0.7)]),
    "anisotropic laplace": (build_laplace, sample_laplace_errors, [(0.1, 2.0)]),
    "isotropic mixture": (
        build_mixture,
        sample_mixture_errors,
        [(0.7, 0.3), (0.3, 2.0), (0.0, 0.0)],
    ),
    "heavy-tailed oblique mixture": (
        build_mixture,
        sample_mixture_errors,
        [(0.8, 0.15, 0.05), (0.05, 0.5, 4), (0.5, -0.6)],
    ),
    "rescaled": (
        lambda scales: Rescaled(build_laplace(scales), jnp.array(3.0)),
        lambda rng, scales: 3 * sample_laplace_errors(rng, scales),
        [(0.2, 0.4)],
    ),
}


@pytest.fixture(scope="module", params=CASES)
def distribution_and_errors(request):
    """A distribution, and errors that NumPy sampled from its definition."""
    build_distribution, sample_errors, arguments = CASES[request.param]
    return build_distribution(*arguments), sample_errors(np.random.default_rng(0), *arguments)


def test_summary_statistics_match_monte_carlo(distribution_and_errors):
    distribution, errors = distribution_and_errors
    lengths = np.linalg.norm(errors, axis=-1)
    np.testing.assert_allclose(distribution.expected_error, lengths.mean(), rtol=0.015)
    covariance = np.cov(errors.T)
    np.testing.assert_allclose(distribution.covariance, covariance, atol=0.04 * covariance.max())
    for p in (0.05, 0.5, 0.9, 0.99):
        assert (lengths <= float(distribution.radius(p))).mean() == pytest.approx(p, abs=0.003)
        assert distribution.probability(np.quantile(lengths, p)) == pytest.approx(p, abs=0.003)


def test_sample_follows_the_definition(distribution_and_errors):
    distribution, errors = distribution_and_errors
    batch = jax.tree.map(lambda x: jnp.broadcast_to(x, (50_000, *x.shape)), distribution)
    samples = np.asarray(batch.sample(jax.random.key(0)) - MEAN)
    for direction in ([1, 0], [0, 1], [1, 1], [1, -1]):
        assert stats.ks_2samp(samples @ direction, errors @ direction).statistic < 0.01


def test_log_prob_integrates_to_the_mass_of_a_box(distribution_and_errors):
    distribution, errors = distribution_and_errors
    x, y = np.meshgrid(np.arange(-0.499, 1, 0.002), np.arange(-0.999, 0.1, 0.002))
    mass = np.exp(distribution.log_prob(MEAN + np.dstack([x, y]))).sum(dtype=float) * 0.002**2
    in_box = ((errors > (-0.5, -1)) & (errors < (1, 0.1))).all(-1)
    assert mass == pytest.approx(in_box.mean(), abs=0.003)


def test_apply_calibration_scales_the_radius_and_keeps_the_mean(distribution_and_errors):
    distribution, _ = distribution_and_errors
    calibrated = apply_calibration(distribution, jnp.array([np.log(2), 0, 0, 0]))
    np.testing.assert_array_equal(calibrated.mean, MEAN)
    np.testing.assert_allclose(calibrated.radius(0.9), 2 * distribution.radius(0.9), rtol=1e-3)


@pytest.mark.quick
def test_laplace_matches_hand_computed_values():
    distribution = Laplace(jnp.zeros(2), jnp.log(jnp.array([0.5, 2.0])))
    assert -distribution.log_prob(jnp.array([1.0, 2.0])) == pytest.approx(3 + 2 * np.log(2))
    assert distribution.entropy == pytest.approx(3.3863, abs=1e-4)
    np.testing.assert_allclose(distribution.variance, [0.5, 8], rtol=1e-6)


@pytest.mark.parametrize("p", [0.01, 0.5, 0.9, 0.999])
def test_radius_inverts_probability_for_extreme_mixtures(random, p):
    pixel_count = 20_000
    distribution = LaplaceMixture(
        jnp.zeros((pixel_count, 2)),
        random.normal(0, 3, (pixel_count, 3)),
        random.uniform(-5.5, 5.5, (pixel_count, 3)),
        random.uniform(-0.55, 0.55, (pixel_count, 2)),
    )
    np.testing.assert_allclose(distribution.probability(distribution.radius(p)), p, atol=2e-3)


def test_radius_and_log_prob_have_correct_gradients():
    def compute_radius(log_factor):
        distribution = build_mixture((0.7, 0.3), (0.3, 2.0), (0.2, 0.1))
        return distribution.replace(log_scale=distribution.log_scale + log_factor).radius(0.9)

    # The radius is proportional to exp(log_factor), so all its derivatives equal it.
    radius = float(compute_radius(0.0))
    assert jax.grad(compute_radius)(0.0) == pytest.approx(radius, rel=1e-3)
    assert jax.grad(jax.grad(compute_radius))(0.0) == pytest.approx(radius, rel=1e-3)
    mixture = build_mixture((0.5, 0.5), (0.1, 1), (0.0, 0.0))
    gradient_at_mean = jax.grad(lambda distribution: distribution.log_prob(MEAN))(mixture)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient_at_mean))


def test_radius_rejects_a_percentage():
    with pytest.raises(ValueError, match="between 0 and 1"):
        build_laplace((1.0, 1.0)).radius(90)
