import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from flowunc.distributions import Distribution, Point


def test_distribution_defaults_need_only_mean_log_prob_and_sample():
    class Normal(Distribution):
        mean: jax.Array

        def log_prob(self, value):
            return jax.scipy.stats.norm.logpdf(value, self.mean).sum(-1)

        def sample(self, key):
            return self.mean + jax.random.normal(key, self.mean.shape)

    normal = Normal(jnp.ones((50, 2)))
    assert normal.expected_error.mean() == pytest.approx(stats.rayleigh.mean(), rel=0.02)
    assert normal.radius(0.9).mean() == pytest.approx(stats.rayleigh.ppf(0.9), rel=0.02)
    assert normal.probability(1.0).mean() == pytest.approx(stats.rayleigh.cdf(1), abs=0.02)
    np.testing.assert_allclose(normal.covariance.mean(0), np.eye(2), atol=0.04)


@pytest.mark.quick
def test_point_raises_when_its_uncertainty_is_requested():
    point = Point(jnp.array([3.0, -2.0]))
    with pytest.raises(TypeError, match="no uncertainty"):
        _ = point.expected_error
    with pytest.raises(TypeError, match="no uncertainty"):
        point.radius(0.9)
