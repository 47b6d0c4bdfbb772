import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flowunc.distributions import AngularVonMF, Direction, VonMF
from flowunc.errors import InputError
from flowunc.losses import angular_loss, l2_loss, normals_loss
from flowunc.models import Stage


def make_tilted_normals(degrees):
    theta = jnp.radians(jnp.asarray(degrees, float))
    return jnp.stack([jnp.sin(theta), 0 * theta, jnp.cos(theta)], -1)


def test_normals_losses_average_over_valid_pixels_of_batch():
    degrees = np.array([[[1.0, 20, 50]], [[120, 7, 7]]])
    valid = np.array([[[1, 1, 1]], [[1, 0, 0]]], bool)
    batch = {"normals": 0.98 * make_tilted_normals(degrees), "valid": valid}
    mean, kappa, theta = (
        make_tilted_normals(0 * degrees),
        jnp.full(valid.shape, 3.0),
        np.radians(degrees[valid]),
    )
    for loss, output, expected in [
        (angular_loss, Direction(mean), theta),
        (normals_loss, Direction(mean), theta),
        (l2_loss, Direction(mean), 2 - 2 * np.cos(theta)),
        (normals_loss, VonMF(mean, kappa), np.log(4 * np.pi * np.sinh(3) / 3) - 3 * np.cos(theta)),
        (
            normals_loss,
            AngularVonMF(mean, kappa),
            np.log(2 * np.pi * (1 + np.exp(-3 * np.pi)) / 10) + 3 * theta,
        ),
    ]:
        value, metrics = jax.jit(loss)([output, output], batch)
        assert value == pytest.approx(2 * expected.mean(), rel=1e-5)
        assert metrics["degrees"] == pytest.approx(47.75, rel=1e-5)


@pytest.mark.quick
def test_angular_loss_uses_nearest_label_for_sampled_stage():
    batch = {"normals": make_tilted_normals([[[10, 20, 30], [40, 50, 60]]])}
    stage = Stage(Direction(make_tilted_normals([[0, 0]])), jnp.array([[[1.6, 0.4], [0.3, 0.8]]]))
    assert jax.jit(angular_loss)([stage], batch)[1]["degrees"] == pytest.approx(35, rel=1e-5)


def test_angular_loss_has_finite_unit_gradient_near_0_and_180_degrees():
    degrees = jnp.array([[[0, 180, 0.001, 1, 179]]])
    batch = {"normals": make_tilted_normals(0 * degrees)}
    value, gradient = jax.jit(
        jax.value_and_grad(lambda mean: 5 * angular_loss(Direction(mean), batch)[0])
    )(make_tilted_normals(degrees))
    assert value == pytest.approx(np.radians(360.001), rel=1e-6)
    assert np.isfinite(gradient).all()
    np.testing.assert_allclose(np.linalg.norm(gradient[0, 0, 2:], axis=-1), 1, rtol=1e-4)


def test_normals_loss_includes_small_errors_and_recovers_large_kappa():
    distribution = AngularVonMF(
        make_tilted_normals(np.zeros((1, 100, 100))), jnp.full((1, 100, 100), 100.0)
    )
    batch = {"normals": jax.jit(distribution.sample)(jax.random.key(0))}
    compute_gradient = jax.jit(
        jax.grad(lambda k: normals_loss(distribution.replace(kappa=k), batch)[0])
    )
    assert compute_gradient(96.0) < 0 < compute_gradient(104.0)


def test_normals_loss_ignores_missing_labels():
    labels = jnp.array([[[[0, 1, 0], [np.nan, 0, 0], [0, 0, 0], [np.inf, 0, 1]]]])
    output = AngularVonMF(make_tilted_normals(np.zeros((1, 1, 4))), jnp.ones((1, 1, 4)))
    compute_loss_and_gradient = jax.jit(jax.value_and_grad(normals_loss, has_aux=True))
    (_, metrics), gradient = compute_loss_and_gradient(output, {"normals": labels})
    assert metrics["degrees"] == pytest.approx(90)
    assert not gradient.mean[0, 0, 1:].any()
    assert not gradient.kappa[0, 0, 1:].any()
    assert compute_loss_and_gradient(output, {"normals": 0 * labels.at[..., 0].set(0)})[0][0] == 0


def test_normals_loss_rejects_invalid_batch():
    output = Direction(make_tilted_normals(np.zeros((1, 2, 2))))
    with pytest.raises(InputError, match="true `normals`"):
        normals_loss(output, {"flow": np.zeros((1, 2, 2, 2))})
    with pytest.raises(InputError, match="needs its `points`"):
        normals_loss(output, {"normals": np.ones((1, 4, 4, 3))})
    with pytest.raises(InputError, match="must have shape"):
        normals_loss(output, {"normals": np.ones((1, 3, 2, 2))})
