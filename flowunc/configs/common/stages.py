"""Published training schedules: run options, and the stages of RAFT, GMA and SEA-RAFT."""

import functools
from typing import Any

from ml_collections import ConfigDict, config_dict

from flowunc.data.augmentation import Augmentation
from flowunc.data.datasets import open_dataset
from flowunc.data.loading import Loader
from flowunc.errors import InputError, prefix_errors
from flowunc.inference.model import Model
from flowunc.losses import sequence_loss
from flowunc.models import SEARAFT, LaplaceHead, MixtureHead
from flowunc.models.raft import RAFTBase
from flowunc.models.raft.sea_raft import RESNET34
from flowunc.storage.raft import convert_resnet_encoders
from flowunc.storage.resolver import open_model, resolve_weights_path
from flowunc.storage.state_dict import read_checkpoint
from flowunc.training.optimizers import build_one_cycle_adamw

_HEADS = {"": None, "mixture": MixtureHead(), "laplace": LaplaceHead()}
_FIRST_STAGES = "tartanair", "chairs"
_SCALES = {  # Ranges of log2 of the resize factor, for a stage with one dataset.
    "tartanair": (-0.2, 0.4),
    "chairs": (-0.1, 1.0),
    "things": (-0.4, 0.8),
    "kitti": (-0.2, 0.4),
    "spring": (-1.0, -0.8),
}
_SINTEL_STAGE_SCALES = {
    "sintel": (-0.2, 0.6),
    "kitti": (-0.3, 0.5),
    "hd1k": (-0.5, 0.2),
    "things": (-0.2, 0.6),
}
_COLUMNS = "steps", "batch", "learning_rate", "crop", "decay", "weight_decay", "frozen_statistics"


def get_long_run_options() -> dict[str, Any]:
    """Returns options of `flowunc.train` for a run that takes days."""
    return {
        "minutes": config_dict.placeholder(float),
        "seed": 0,
        "precision": "float32",
        "accumulate": 1,
        "calibrate": False,  # The published protocols train on all the data.
        "log_every": 100,
        "checkpoint_every": 5000,
    }


def build_staged_config(
    model: dict[str, Any], stages: dict[str, tuple], repeats: dict[str, int]
) -> ConfigDict:
    """Builds the config of a schedule in which each run trains one stage on its own data.

    Args:
        model: the fields of the network.
        stages: a row of `_COLUMNS` for each stage, in order.
        repeats: how often each dataset is repeated in the Sintel stage's mixture.
    """
    config = ConfigDict(
        {
            "stage": next(iter(stages)),
            "start_from": "",  # The previous stage's run directory, or any checkpoint.
            "model": model,  # With `start_from`, only `iterations` applies.
            "head": "",  # Or "mixture" or "laplace".
            "data": dict.fromkeys([*stages, *repeats], ""),  # Each dataset's directory.
            "train": {
                "steps": config_dict.placeholder(int),  # Stops early, on the same schedule.
                **get_long_run_options(),
            },
        }
    )
    for name, row in stages.items():
        config[name] = dict(zip(_COLUMNS, row, strict=True))
        config[name].flips = (0, 0) if name == "kitti" else Augmentation.flips
        if name == "sintel":
            config[name].repeats, config[name].scales = repeats, _SINTEL_STAGE_SCALES
        else:
            config[name].repeats, config[name].scales = {name: 1}, {name: _SCALES[name]}
    return config


def build_stage(config: ConfigDict, module_class: type[RAFTBase]) -> dict[str, Any]:
    """Returns the arguments of `flowunc.train` for `config.stage`."""
    stage_names = [name for name in config.data if name in config]
    if config.stage not in stage_names:
        raise InputError(f"`stage` must be one of {', '.join(stage_names)}, got {config.stage!r}")
    stage, step_limit = config[config.stage], config.train.steps
    # The Spring stage trains on half-size frames, so its model must halve them too.
    is_halved = module_class is SEARAFT and config.stage == "spring"
    return {
        "inference_fields": {"downscale": 2} if is_halved else {},
        "data": _build_loader(config, stage),
        "model": _build_model(config, stage, module_class),
        "loss": functools.partial(sequence_loss, decay=stage.decay),
        "optimizer": build_one_cycle_adamw(stage.learning_rate, stage.steps, stage.weight_decay),
        **config.train,
        "steps": stage.steps if step_limit is None else min(stage.steps, step_limit),
    }


def load_imagenet_encoders(module: SEARAFT, source: str) -> Model:
    """Returns a model that holds only its encoders' variables, from a ResNet checkpoint.

    `source` is a hub name or a file. "{depth}" in it is replaced by the encoders' depth.
    """
    source = source.replace("{depth}", "34" if module.blocks == RESNET34 else "18")
    path = resolve_weights_path(source)
    with prefix_errors(source):
        return Model(module, convert_resnet_encoders(read_checkpoint(path), module))


def _build_loader(config: ConfigDict, stage: ConfigDict) -> Loader:
    repeats = {name: count for name, count in stage.repeats.items() if count}
    if missing := [f"data.{name}=DIRECTORY" for name in repeats if not config.data[name]]:
        hint = f"; {config.stage}.repeats.NAME=0 omits a dataset" if len(repeats) > 1 else ""
        raise InputError(f"stage={config.stage} requires {' '.join(missing)}{hint}")
    subsets = {"things": "clean"} if config.stage == "sintel" else {}
    datasets = {
        name: open_dataset(config.data[name], split="train", subset=subsets.get(name))
        for name in repeats
    }
    return Loader(
        list(datasets.values()),
        batch=stage.batch,
        crop=stage.crop,
        weights=[repeats[name] * len(dataset) for name, dataset in datasets.items()],
        augmentation=[Augmentation(stage.scales[name], flips=stage.flips) for name in datasets],
        seed=config.train.seed,
    )


def _build_model(config: ConfigDict, stage: ConfigDict, module_class: type[RAFTBase]) -> Model:
    if config.head not in _HEADS:
        raise InputError(f"`head` must be one of {list(_HEADS)}, got {config.head!r}")
    if not config.start_from and config.stage not in _FIRST_STAGES:
        raise InputError(
            f"stage={config.stage} continues an earlier stage, so it requires start_from=DIRECTORY"
        )
    module, variables = (
        open_model(config.start_from) if config.start_from else (module_class(**config.model), {})
    )
    if type(module) is not module_class:
        raise InputError(
            f"start_from={config.start_from}: must be {module_class.__name__}, got "
            f"{type(module).__name__}"
        )
    module = module.clone(
        iterations=config.model.iterations,
        head=_HEADS[config.head] or module.head,
        frozen_statistics=stage.frozen_statistics,
    )
    if isinstance(module, SEARAFT):  # A stage's augmentation already resizes the frames.
        module = module.clone(downscale=1)
    return Model(module, variables)
