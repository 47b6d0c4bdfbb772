import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flowunc import metrics
from flowunc.distributions import Laplace


def test_coverage_counts_the_errors_within_each_radius():
    calibrated = Laplace(
        jnp.zeros((100, 200, 2)), jax.random.normal(jax.random.key(0), (100, 200, 2))
    )
    error = metrics.endpoint_error(calibrated.mean, calibrated.sample(jax.random.key(1)))
    valid = np.arange(200) < np.full((100, 1), 150)
    curve = metrics.coverage(calibrated.probability(error), valid)
    assert metrics.calibration_error(curve) < 0.006

    overconfident = calibrated.replace(log_scale=calibrated.log_scale - 1)
    curve = metrics.coverage(overconfident.probability(error), valid)
    assert curve[17] == pytest.approx(
        float((error <= overconfident.radius(0.9))[valid].mean()), abs=2e-4
    )
    assert metrics.calibration_error(curve) > 0.2


@pytest.mark.quick
def test_coverage_handles_extreme_probabilities_nan_and_empty_masks():
    probability = np.array([[[0, 0.5, 1, 1]], [[0, 0, 0, np.nan]], [[0, 0, 0, 0]]], np.float32)
    curves = metrics.coverage(probability, np.arange(3)[:, None, None] < np.full((1, 4), 2))
    np.testing.assert_array_equal(curves[0], [0.25] * 9 + [0.5] * 10)
    assert np.isnan(curves[1:]).all()
