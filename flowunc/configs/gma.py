"""GMA's published schedule (Jiang et al., 2021), one stage per run:

    flowunc train gma data.chairs=FlyingChairs -o runs/chairs
    flowunc train gma stage=things data.things=FlyingThings3D start_from=runs/chairs -o runs/things

It has run only for a few steps at a tiny size, so its cost and result are not known. docs/raft.md
lists where it differs from the authors' recipe.
"""

from typing import Any

from ml_collections import ConfigDict

from flowunc.configs.common.stages import build_stage, build_staged_config
from flowunc.configs.raft import REPEATS
from flowunc.models import GMA


def get_config() -> ConfigDict:
    stages = {  # Steps, batch, learning rate, crop, loss decay, weight decay, frozen statistics.
        "chairs": (120_000, 8, 2.5e-4, (368, 496), 0.8, 1e-4, False),
        "things": (120_000, 6, 1.25e-4, (400, 720), 0.8, 1e-4, False),
        "sintel": (120_000, 6, 1.25e-4, (368, 768), 0.85, 1e-5, False),
        "kitti": (50_000, 6, 1.25e-4, (288, 960), 0.85, 1e-5, False),
    }
    config = build_staged_config({"iterations": 12}, stages, REPEATS)
    config.train.precision = "bfloat16"
    return config


def build(config: ConfigDict) -> dict[str, Any]:
    return build_stage(config, GMA)
