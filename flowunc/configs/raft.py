"""RAFT's published schedule (Teed and Deng, 2020), one stage per run:

    flowunc train raft data.chairs=FlyingChairs -o runs/chairs
    flowunc train raft stage=things data.things=FlyingThings3D start_from=runs/chairs -o runs/things

`model.small=True` gives the small network. It has run only for a few steps at a tiny size, so its
cost and result are not known. docs/raft.md lists where it differs from the authors' recipe.
"""

from typing import Any

from ml_collections import ConfigDict

from flowunc.configs.common.stages import build_stage, build_staged_config
from flowunc.models import RAFT

REPEATS = {"sintel": 100, "kitti": 200, "hd1k": 5, "things": 1}


def get_config() -> ConfigDict:
    stages = {  # Steps, batch, learning rate, crop, loss decay, weight decay, frozen statistics.
        "chairs": (100_000, 10, 4e-4, (368, 496), 0.8, 1e-4, False),
        "things": (100_000, 6, 1.25e-4, (400, 720), 0.8, 1e-4, True),
        "sintel": (100_000, 6, 1.25e-4, (368, 768), 0.85, 1e-5, True),
        "kitti": (50_000, 6, 1e-4, (288, 960), 0.85, 1e-5, True),
    }
    return build_staged_config({"iterations": 12, "small": False}, stages, REPEATS)


def build(config: ConfigDict) -> dict[str, Any]:
    return build_stage(config, RAFT)
