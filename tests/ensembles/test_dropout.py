import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flowunc import InputError, Model
from flowunc.distributions import Laplace, Point
from flowunc.ensembles import Ensemble, MCDropout
from flowunc.models.layers import Conv

IMAGE = np.random.default_rng(0).random((5, 7, 3), np.float32)


class Net(nn.Module):
    width: int = 8

    @nn.compact
    def __call__(self, image, train=False):
        x = nn.BatchNorm(use_running_average=not train)(Conv(self.width)(image))
        x = nn.Dense(4)(x)
        return Laplace(x[..., :2], x[..., 2:])


class ScannedIdentity(nn.Module):
    """The scanned layer is the identity on ones, so the output equals the dropout mask."""

    @nn.compact
    def __call__(self, image):
        def scan_step(layer, carry, _):
            return carry, layer(jnp.ones((*image.shape[:3], 64)))

        layer = nn.Dense(64, kernel_init=lambda *_: jnp.eye(64))
        scan = nn.scan(
            scan_step, variable_broadcast="params", split_rngs={"params": False}, length=2
        )
        rgb_sum = nn.Dense(1, kernel_init=nn.initializers.ones)(jnp.ones_like(image))
        return Point(scan(layer, 0, None)[1][-1] * rgb_sum / 3)


def init_model(module):
    return Model(module, jax.jit(module.init)(jax.random.key(0), IMAGE[None]))


def test_dropout_applies_inside_scan_and_is_deterministic_without_key():
    model = Model(
        Ensemble(MCDropout(ScannedIdentity(), 0.25), 8, tied=True),
        init_model(ScannedIdentity()).variables,
    )
    values = np.asarray(model(IMAGE).members.mean)
    np.testing.assert_allclose(np.unique(values), [0, 4 / 3], rtol=1e-6)
    assert (values == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert (values[..., 0, :] == values[..., 1, :]).mean() == pytest.approx(0.625, abs=0.03)
    np.testing.assert_array_equal(model(IMAGE).members.mean, values)
    assert (model(IMAGE, key=jax.random.key(1)).members.mean != values).any()


def test_dropout_keeps_member_variables_and_rejects_invalid_fields():
    variables, expected = (init_model(module).variables for module in (MCDropout(Net()), Net()))
    jax.tree.map(np.testing.assert_array_equal, variables, expected)
    with pytest.raises(InputError, match="min_width"):
        init_model(MCDropout(Net(4)))
    with pytest.raises(InputError, match="rate"):
        MCDropout(Net(), 20)
