"""Tests of `AxisMixture`. Those of `LaplaceMixture` are in test_laplace.py."""

import jax
import numpy as np
import pytest
from scipy import integrate, stats

from flowunc.distributions.mixtures import AxisMixture

parametrize_components = pytest.mark.parametrize(
    ("weight", "scale"), [(0.5, 1.0), (0.3, 4.0), (0.1, 60.0), (0.6, 800.0), (0.2, 22026.0)]
)


def build_mixture(weight, scale, shape=()):
    fields = [3, -1], np.log([weight, 1 - weight]) + 2, np.log([scale, 1])
    return AxisMixture(*(np.broadcast_to(np.float32(x), (*shape, 2)) for x in fields))


def compute_density(error, weight, scale):
    return weight * stats.laplace.pdf(error, 0, scale) + (1 - weight) * stats.laplace.pdf(error)


def integrate_disc_probability(radius, weight, scale):
    """Integrates over x the probability that y lies integrate_disc_probability the circle."""
    x = radius * np.sin(np.linspace(0, 1, 4001) ** 3 * np.pi / 2)
    y = np.sqrt(np.maximum(radius**2 - x**2, 0))
    y_probability = 1 - weight * np.exp(-y / scale) - (1 - weight) * np.exp(-y)
    return 2 * integrate.trapezoid(compute_density(x, weight, scale) * y_probability, x)


@parametrize_components
def test_axis_mixture_density_and_radii_match_integration(weight, scale):
    distribution, error = build_mixture(weight, scale), np.float32([0.7, -5])
    expected = np.log(compute_density(error, weight, scale)).sum()
    assert distribution.log_prob(distribution.mean + error) == pytest.approx(expected, 1e-5)
    for radius in 0.5, 3.0, 10.0, 40.0, 300.0:
        expected = integrate_disc_probability(radius, weight, scale)
        assert distribution.probability(radius) == pytest.approx(expected, abs=1e-3)
    for probability in 0.5, 0.9, 0.99:
        radius = float(distribution.radius(probability))
        assert integrate_disc_probability(radius, weight, scale) == pytest.approx(
            probability, abs=1e-3
        )


@parametrize_components
def test_axis_mixture_samples_match_its_moments(weight, scale):
    distribution, batch = build_mixture(weight, scale), build_mixture(weight, scale, (400_000,))
    errors = np.float64(jax.jit(AxisMixture.sample)(batch, jax.random.key(0)) - distribution.mean)
    assert distribution.expected_error == pytest.approx(
        np.linalg.norm(errors, axis=-1).mean(), 0.015
    )
    np.testing.assert_allclose(distribution.covariance, np.cov(errors.T), atol=0.04 * errors.var())
