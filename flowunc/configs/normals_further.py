"""The shipped decoder's second stage: it continues the first, with four new views of each frame.

    flowunc train normals_further data=NYUV2/train -o runs/normals_further
    python experiments/ship_normals.py runs/normals_further

docs/normals-model-card.md has the cost and the result.
"""

from ml_collections import ConfigDict

from flowunc.configs import normals
from flowunc.configs.normals import build

__all__ = ["build", "get_config"]


def get_config() -> ConfigDict:
    config = normals.get_config()
    config.update(start_from="normals", views=(0, 1, 6, 7, 8, 9))
    config.update(learning_rate=2e-3, decay_steps=2400)
    config.train.update(steps=3000, seed=1)
    return config
