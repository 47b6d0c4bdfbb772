"""The rows of tables 1 to 6 in Bae et al. (2021), at the paper's scale. A run trains one network:

    flowunc train bae table=nyuv2 data=NYUV2 -o runs/nyu
    flowunc train bae table=scannet data=SCANNET -o runs/scannet
    flowunc train bae table=ablation row=vonmf data=SCANNET -o runs/vonmf

docs/paper-bae.md has the command of every row and the differences from the paper. This config has
run only for a few steps at a tiny size, so its cost and result are not known.
"""

import math
from typing import Any

from ml_collections import ConfigDict, config_dict

from flowunc.configs.common.stages import get_long_run_options
from flowunc.data.datasets import open_dataset
from flowunc.data.frame_augmentation import FrameAugmentation
from flowunc.data.loading import Loader
from flowunc.ensembles import Ensemble, Mirrored
from flowunc.errors import InputError
from flowunc.inference.model import Model
from flowunc.losses import l2_loss, normals_loss
from flowunc.models import BaeDecoder, BaeNet
from flowunc.storage.efficientnet import as_encoder, open_efficientnet
from flowunc.training.optimizers import build_cosine_cycle_adamw

DROPOUT_PASSES = 8
_COLUMNS = "batch", "norm", "every"  # `every=n` trains on frames 0, n, 2 n, ...
_TABLES = {"nyuv2": (4, "group", 1), "scannet": (16, "batch", 1), "ablation": (4, "batch", 5)}
_PLAIN = {"refined": False, "output": "direction"}
ROWS: dict[str, dict[str, Any]] = {  # How each row's decoder differs from the full model's.
    "full": {},
    "all_pixels": {"share": 1.0},
    "l2": _PLAIN,
    "angular": _PLAIN,
    "vonmf": _PLAIN | {"output": "vonmf"},
    "angular_vonmf": _PLAIN | {"output": "angular"},
    "aug": _PLAIN,
    "drop": _PLAIN | {"dropout": 0.2},
    "drop_aug": _PLAIN | {"dropout": 0.2},
}


def get_config() -> ConfigDict:
    fields = ("widths", "hidden", "share", "beta", "output")
    return ConfigDict(
        {
            "table": "nyuv2",
            "row": "full",
            "data": "",
            **{name: dict(zip(_COLUMNS, row, strict=True)) for name, row in _TABLES.items()},
            "encoder": "timm/tf_efficientnet_b5.ap_in1k",  # On the hub, or a local copy.
            "decoder": {name: getattr(BaeDecoder, name) for name in fields},  # `ROWS` overrides it.
            "size": (480, 640),  # The paper's. Frames are resized to cover it.
            "crop": config_dict.placeholder(tuple),  # The authors' option is (416, 544).
            "flip": 0.5,
            "colour": 0.5,
            "epochs": 5.0,
            "learning_rate": 3.57e-4,
            "weight_decay": 0.01,
            "clip": 0.1,
            "train": {
                "steps": config_dict.placeholder(int),  # Stops early, on the same schedule.
                **get_long_run_options(),
            },
        }
    )


def build(config: ConfigDict) -> dict[str, Any]:
    for name, choices in ("table", _TABLES), ("row", ROWS):
        if config[name] not in choices:
            raise InputError(f"`{name}` must be one of {', '.join(choices)}, got {config[name]!r}")
    table = config[config.table]
    decoder = BaeDecoder(norm=table.norm, **dict(config.decoder) | ROWS[config.row])
    data, frame_count = _build_loader(config, table)
    encoder, variables = open_efficientnet(config.encoder)
    network = BaeNet(encoder, decoder, math.prod(config.size))
    steps = math.ceil(config.epochs * frame_count / table.batch)
    optimizer_options = {"weight_decay": config.weight_decay, "clip": config.clip}
    return {
        "model": Model(wrap_in_ensemble(network, config.row), as_encoder(variables)),
        "data": data,
        "loss": l2_loss if config.row == "l2" else normals_loss,
        "optimizer": build_cosine_cycle_adamw(config.learning_rate, steps, **optimizer_options),
        **config.train,
        "steps": steps if config.train.steps is None else min(steps, config.train.steps),
    }


def wrap_in_ensemble(network: BaeNet, row: str) -> BaeNet | Ensemble:
    """The three baselines take their uncertainty from several passes of one network."""
    return {
        "drop": Ensemble(network, DROPOUT_PASSES, tied=True),
        "aug": Mirrored(network),
        "drop_aug": Mirrored(network, DROPOUT_PASSES),
    }.get(row, network)


def _build_loader(config: ConfigDict, table: ConfigDict) -> tuple[Loader, int]:
    """Returns the loader and the number of frames in an epoch."""
    if not config.data:
        raise InputError(f"table={config.table} requires its frames: set data=DIRECTORY")
    frames = open_dataset(config.data, split="train")[:: max(table.every, 1)]
    if frames.task != "normals":
        raise InputError(f"data={config.data}: must hold normals or depth, got {frames.task}")
    sides = zip(config.size, frames[0]["valid"].shape, strict=True)
    scale = math.log2(max(target / actual for target, actual in sides))
    augmentation = FrameAugmentation((scale, scale), config.flip, config.colour)
    crop, seed = config.crop or config.size, config.train.seed
    loader = Loader(frames, batch=table.batch, crop=crop, augmentation=augmentation, seed=seed)
    return loader, len(frames)
