"""The rows of tables 1 to 3 in Ilg et al. (2018), at the paper's scale. A run trains one network:

    flowunc train ilg network=flownet_h data=FlyingChairs -o runs/h
    flowunc train ilg network=merger start_from=runs/h data=FlyingChairs -o runs/merged
    flowunc train ilg stage=things start_from=runs/merged data=FlyingThings3D -o runs/things

docs/paper-ilg.md has the command of every row and the differences from the paper. This config has
run only for a few steps at a tiny size, so its cost and result are not known.
"""

import dataclasses
import functools
from typing import Any

import jax
import optax
from ml_collections import ConfigDict

from flowunc import with_merger, with_refiner, with_source
from flowunc.configs.common.stages import get_long_run_options
from flowunc.data.augmentation import Augmentation
from flowunc.data.datasets import Dataset, open_dataset
from flowunc.data.loading import Loader
from flowunc.ensembles import Ensemble, MCDropout, Merged, Refined
from flowunc.errors import InputError
from flowunc.inference.model import Model, load
from flowunc.losses import multiscale_loss
from flowunc.models import FlowNetC, FlowNetH, FlowNetS, MergeNet, RefineNet
from flowunc.training.optimizers import cosine_restarts

_COLUMNS = "steps", "learning_rate", "halvings", "crop", "coverage", "hold_out"
_STAGES = {
    # The learning rate halves at `halvings`, or without any follows a cosine. `coverage` is passed
    # to the loss. `hold_out=n` reserves pairs 0, n, 2 n, ... of each directory for validation.
    "chairs": (600_000, 2e-4, (), (320, 448), 2 / 3, 0),
    "things": (250_000, 2e-5, (), (384, 768), 2 / 3, 0),
    "kitti": (600_000, 1e-4, (300_000, 400_000, 500_000), (320, 896), 0.01, 10),
}


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "network": "",  # A new network. If empty, the last one of `start_from` continues.
            "start_from": "",  # A run directory or a saved file.
            "source": "",  # A model that replaces the input of `start_from`'s last network.
            "predictive": True,  # The paper's "Pred". False is its "Emp".
            "width": 1.0,
            "batch_norm": True,  # Refiners never have it.
            "members": 8,
            "smoothness": 1.0,
            "sgdr": {"cycle": 75_000, "pre_cycles": 8},
            "stage": "chairs",
            "data": "",  # The stage's directories, comma-separated.
            **{name: dict(zip(_COLUMNS, row, strict=True)) for name, row in _STAGES.items()},
            "batch": 8,
            "augmentation": dataclasses.asdict(Augmentation(erase=0.0)),
            "weight_decay": 4e-4,
            "train": get_long_run_options(),
        }
    )


def build(config: ConfigDict) -> dict[str, Any]:
    if config.stage not in _STAGES:
        raise InputError(f"`stage` must be one of {', '.join(_STAGES)}, got {config.stage!r}")
    stage = config[config.stage]
    data, model = _build_loader(config, stage), _build_model(config)
    cycle = getattr(model.module, "cycle", None)
    if stage.halvings and not cycle:
        halvings = dict.fromkeys(stage.halvings, 0.5)
        schedule = optax.piecewise_constant_schedule(stage.learning_rate, halvings)
    else:
        schedule = cosine_restarts(stage.learning_rate, cycle or stage.steps)
    mask_kernels = functools.partial(jax.tree.map, lambda array: array.ndim > 1)
    decay = optax.add_decayed_weights(config.weight_decay, mask_kernels)  # Coupled, unlike AdamW.
    loss = functools.partial(multiscale_loss, smoothness=config.smoothness, coverage=stage.coverage)
    return {
        "model": model,
        "data": data,
        "loss": loss,
        "optimizer": optax.chain(decay, optax.adam(schedule)),
        "trainable": {Merged: "merger", Refined: "refiner"}.get(type(model.module)),
        "steps": cycle * (config.sgdr.pre_cycles + model.module.size) if cycle else stage.steps,
        **config.train,
    }


def _build_model(config: ConfigDict) -> Model:
    name, count = config.network, config.members
    refiner_options = {"predictive": config.predictive, "width": config.width}
    options = refiner_options | {"batch_norm": config.batch_norm}
    single = FlowNetC(**options)
    empirical = not config.predictive
    new_modules = {
        "flownet_s": FlowNetS(**options),
        "flownet_c": single,
        "flownet_h": FlowNetH(**options, count=count),
        "dropout": Ensemble(MCDropout(single, rate=0.2), count, empirical, tied=True),
        "sgdr": Ensemble(single, count, empirical, cycle=config.sgdr.cycle),
        "bootstrapped": Ensemble(single, count, empirical, data_share=0.67),
    }
    if name in new_modules and not config.start_from and not config.source:
        return Model(new_modules[name], {})
    if name not in ("", "merger", "refiner") or not config.start_from:
        raise InputError(
            f"`network` must be {'|'.join(new_modules)} without start_from or source, or else "
            "merger|refiner with start_from=RUN (start_from alone continues a run), got "
            f"network={name!r}, start_from={config.start_from!r}, source={config.source!r}"
        )
    model = load(config.start_from)
    if config.source:
        model = with_source(model, load(config.source))
    if name == "merger":
        return with_merger(model, MergeNet(**options), seed=config.train.seed)
    if name == "refiner":
        return with_refiner(model, RefineNet(**refiner_options), seed=config.train.seed)
    return model


def _build_loader(config: ConfigDict, stage: ConfigDict) -> Loader:
    directories = [directory.strip() for directory in config.data.split(",")]
    if not all(directories):
        raise InputError(
            f"`data` must name the pairs of stage={config.stage}, as data=DIRECTORY or "
            f"data=DIRECTORY,DIRECTORY, got {config.data!r}"
        )
    datasets = [open_dataset(directory, split="train") for directory in directories]
    if stage.hold_out:
        datasets = [_drop_validation_pairs(dataset, stage.hold_out) for dataset in datasets]
    return Loader(
        datasets,
        batch=config.batch,
        crop=stage.crop,
        augmentation=Augmentation(**config.augmentation),
        seed=config.train.seed,
    )


def _drop_validation_pairs(dataset: Dataset, interval: int) -> Dataset:
    examples = tuple(pair for index, pair in enumerate(dataset.examples) if index % interval)
    return dataclasses.replace(dataset, examples=examples)
