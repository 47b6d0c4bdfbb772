"""Models, data and assertions for the training tests, which load this file with `runpy`."""

import functools
import runpy
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from flowunc.distributions import Point
from flowunc.training.feed import RoundRobin

CONFIG = str(Path(__file__).with_name("toy_config.py"))
Toy, toy_batch = map(runpy.run_path(CONFIG).get, ["Toy", "toy_batch"])


def generate_batches(count):
    """Returns batches like `toy_batch`'s, from NumPy so that collection compiles nothing."""
    frames = np.random.default_rng(0).random((count, 2, 8, 6, 6, 3), np.float32)
    return [
        {"image1": image1, "image2": image2, "flow": 4 * (image2 - image1)[..., :2]}
        for image1, image2 in frames
    ]


def assert_same_variables(first, second, atol=0):
    compare = functools.partial(np.testing.assert_allclose, rtol=0, atol=atol)
    jax.tree.map(compare, first.variables, second.variables)


def compute_squared_error(prediction, batch):
    return jnp.square(prediction.mean - batch[1]).mean()


def compute_mean_square(prediction, batch):
    return jnp.square(prediction.mean).mean()


class Offset(nn.Module):
    @nn.compact
    def __call__(self, x):
        return Point(x + self.param("offset", nn.initializers.zeros, ()))


def sample_batch(width, key):
    return {"x": jax.random.normal(key, (8, width, 2))}


sample_width_3, sample_width_5 = (functools.partial(sample_batch, width) for width in (3, 5))
MIXED_WIDTHS = RoundRobin([sample_width_3, sample_width_5, sample_width_3])
