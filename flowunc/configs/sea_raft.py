"""SEA-RAFT's published schedule (Wang, Lipson and Deng, 2024), one stage per run:

    flowunc train sea_raft data.tartanair=TartanAir -o runs/tartan
    flowunc train sea_raft stage=chairs data.chairs=FlyingChairs start_from=runs/tartan -o runs/c

`model.blocks=3,4,6` gives the medium network. It has run only for a few steps at a tiny size, so
its cost and result are not known. docs/raft.md lists where it differs from the authors' recipe.
"""

from typing import Any

from ml_collections import ConfigDict

from flowunc.configs.common.stages import build_stage, build_staged_config, load_imagenet_encoders
from flowunc.models import SEARAFT


def get_config() -> ConfigDict:
    stages = {  # Steps, batch, learning rate, crop, loss decay, weight decay, frozen statistics.
        "tartanair": (300_000, 32, 4e-4, (480, 640), 0.85, 1e-5, False),
        "chairs": (100_000, 16, 2.5e-4, (368, 496), 0.8, 1e-4, False),
        "things": (120_000, 32, 4e-4, (432, 960), 0.85, 1e-5, False),
        "sintel": (300_000, 32, 4e-4, (432, 960), 0.85, 1e-5, False),
        "kitti": (10_000, 16, 1e-4, (432, 960), 0.85, 1e-5, False),
        "spring": (120_000, 32, 4e-4, (540, 960), 0.85, 1e-5, False),
    }
    repeats = {"sintel": 20, "kitti": 80, "hd1k": 30, "things": 1}
    config = build_staged_config({"iterations": 4, "blocks": SEARAFT.blocks}, stages, repeats)
    # The encoders' initial weights without `start_from`: a hub name or a file. Empty means random.
    config.imagenet = "timm/resnet{depth}.tv_in1k"
    return config


def build(config: ConfigDict) -> dict[str, Any]:
    arguments = build_stage(config, SEARAFT)
    if config.start_from or not config.imagenet:
        return arguments
    return arguments | {"model": load_imagenet_encoders(arguments["model"].module, config.imagenet)}
