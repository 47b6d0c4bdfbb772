import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flowunc.distributions import Laplace, LaplaceMixture, Point
from flowunc.distributions.calibration import apply_calibration
from flowunc.distributions.ensemble import combine_members

MEANS = jnp.array([[1.0, 0], [3, 2]])
TWO_LAPLACE_MEMBERS = Laplace(MEANS, jnp.log(jnp.array([[0.5, 1], [1, 2]])))
HEAVY_TAILED_MIXTURE = LaplaceMixture(
    mean=jnp.array([4.0, -1]),
    logits=jnp.log(jnp.array([0.25, 0.7, 0.05])),
    log_scale=jnp.log(jnp.array([0.4, 0.05, 10])),
    stretch=jnp.array([0.3, -0.2]),
)


def stack_members(*members):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)


@pytest.mark.quick
def test_combine_members_matches_hand_computed_moments():
    combined = combine_members(TWO_LAPLACE_MEMBERS)
    np.testing.assert_allclose(combined.mean, [2, 1])
    np.testing.assert_allclose(combined.epistemic, [1, 1])
    np.testing.assert_allclose(combined.aleatoric, [1.25, 5], rtol=1e-6)
    np.testing.assert_allclose(combined.covariance, np.diag([2.25, 6]), rtol=1e-6)
    for empirical in (combine_members(TWO_LAPLACE_MEMBERS, True), combine_members(Point(MEANS))):
        np.testing.assert_array_equal(empirical.aleatoric, [0, 0])
        np.testing.assert_allclose(empirical.variance, [1, 1])
        # A variance of 1 is a scale of sqrt(1/2) on each axis.
        assert empirical.log_prob(jnp.array([3.0, 1])) == pytest.approx(-(2**0.5) - np.log(2))


def test_combine_members_gives_finite_values_and_gradients_for_equal_points():
    def compute_statistics(mean):
        combined = combine_members(Point(mean))
        return jnp.stack(
            [
                combined.expected_error,
                combined.radius(0.9),
                combined.probability(0.5),
                combined.log_prob(combined.mean + 1),
            ]
        )

    assert np.isfinite(compute_statistics(jnp.ones((3, 2)))).all()
    assert np.isfinite(
        jax.jit(jax.grad(lambda x: compute_statistics(x).sum()))(jnp.ones((3, 2)))
    ).all()


def test_combine_members_preserves_equal_mixtures_in_any_component_order():
    reordered = HEAVY_TAILED_MIXTURE.replace(
        logits=HEAVY_TAILED_MIXTURE.logits[::-1], log_scale=HEAVY_TAILED_MIXTURE.log_scale[::-1]
    )
    combined = combine_members(stack_members(HEAVY_TAILED_MIXTURE, reordered, HEAVY_TAILED_MIXTURE))
    for level in (0.5, 0.9, 0.99):
        np.testing.assert_allclose(
            combined.radius(level), HEAVY_TAILED_MIXTURE.radius(level), rtol=1e-3
        )
    np.testing.assert_allclose(
        combined.log_prob(jnp.zeros(2)), HEAVY_TAILED_MIXTURE.log_prob(jnp.zeros(2)), rtol=1e-4
    )


def test_combine_members_approximates_the_samples_of_different_mixtures(random):
    members = stack_members(*[HEAVY_TAILED_MIXTURE] * 8)
    members = members.replace(
        mean=members.mean + random.normal(size=(8, 2)),
        log_scale=members.log_scale + 0.3 * random.normal(size=(8, 3)),
        stretch=members.stretch + 0.2 * random.normal(size=(8, 2)),
    )
    combined = combine_members(members)
    np.testing.assert_allclose(jnp.trace(combined.covariance), combined.variance.sum(), rtol=1e-3)
    samples = jax.jit(jax.vmap(members.sample))(jax.random.split(jax.random.key(0), 20_000))
    errors = np.linalg.norm(samples - combined.mean, axis=-1)
    np.testing.assert_allclose(combined.expected_error, errors.mean(), rtol=0.1)
    for level in (0.5, 0.9, 0.99):
        np.testing.assert_allclose(combined.radius(level), np.quantile(errors, level), rtol=0.3)


def test_apply_calibration_scales_the_radius_and_keeps_the_members():
    combined = apply_calibration(
        combine_members(TWO_LAPLACE_MEMBERS), jnp.array([np.log(2), 0, 0, 0])
    )
    np.testing.assert_allclose(
        combined.radius(0.9), 2 * combine_members(TWO_LAPLACE_MEMBERS).radius(0.9), rtol=1e-5
    )
    np.testing.assert_array_equal(combined.members.mean, MEANS)
