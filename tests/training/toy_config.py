"""A toy network with batch norm, dropout and two stages, as a user's config file."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from flowunc import ops
from flowunc.distributions import Laplace, Point
from flowunc.models import Stage


class Toy(nn.Module):
    width: int = 8

    @nn.compact
    def __call__(self, image1, image2, train=False):
        x = nn.Conv(self.width, (3, 3), use_bias=False, name="stem")(image2 - image1)
        x = nn.BatchNorm(use_running_average=not train, momentum=0.8)(x)
        x = nn.Dropout(0.1, deterministic=not train)(x)
        coarse = nn.Dense(2, name="coarse")(ops.average_pool(x, 2))
        fine = nn.Dense(4, name="fine")(x)
        points = jnp.broadcast_to(ops.pixel_grid(*coarse.shape[1:3], 2), coarse.shape)
        return [Stage(Point(coarse), points), Laplace(fine[..., :2], fine[..., 2:])]


@jax.jit
def toy_batch(key):
    """Samples a batch whose flow is proportional to the change in red and green."""
    image1, image2 = jax.random.uniform(key, (2, 8, 6, 6, 3))
    return {"image1": image1, "image2": image2, "flow": 4 * (image2 - image1)[..., :2]}


def get_config():
    return ConfigDict({"width": 8, "rate": 0.01, "train": {"steps": 60, "checkpoint_every": 2}})


def build(config):
    optimizer = optax.adam(config.rate)
    return {"model": Toy(config.width), "data": toy_batch, "optimizer": optimizer, **config.train}
