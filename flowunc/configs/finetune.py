"""Fine-tune a flow model on labelled pairs, from one directory or a mixture of several.

    flowunc train finetune data=my_pairs -o runs/mine
    flowunc train finetune data=MPI-Sintel,KITTI weights=3,1 -o runs/mix

About a tenth of the pairs are held out, and the trained model is calibrated on them.
"""

import dataclasses
from typing import Any

from ml_collections import ConfigDict, config_dict

from flowunc.configs.flow import build_optimizer
from flowunc.data.augmentation import Augmentation
from flowunc.data.datasets import open_dataset
from flowunc.data.frame_augmentation import FrameAugmentation
from flowunc.data.loading import Loader
from flowunc.errors import InputError
from flowunc.inference.model import load


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "start_from": "flow",  # A shipped model's name, a run directory or a saved file.
            "data": "",  # Comma-separated directories for `open_dataset`.
            "weights": (),  # The sampling weight of each directory. By default, its pair count.
            "batch": 8,
            "crop": (320, 512),
            "augmentation": dataclasses.asdict(Augmentation()),
            "learning_rate": 2e-4,
            "weight_decay": 0.05,
            "warmup_steps": 50,
            "decay_steps": 1000,
            "train": {
                "steps": 2000,
                "minutes": config_dict.placeholder(float),
                "seed": 0,
                "precision": "float32",
                "accumulate": 1,
                "calibrate": True,  # False trains on all the data.
                "log_every": 50,
                "checkpoint_every": 200,
            },
        }
    )


def build_loader(
    config: ConfigDict, augmentation: Augmentation | FrameAugmentation, task: str
) -> Loader:
    """Builds the loader of `config.data`, whose labels must be of `task`: "flow" or "normals"."""
    directories = [directory.strip() for directory in config.data.split(",")]
    if not all(directories):
        unit = "pairs" if task == "flow" else "frames"
        raise InputError(
            f"`data` must name the labelled {unit}, as data=DIRECTORY or "
            f"data=DIRECTORY,DIRECTORY, got {config.data!r}"
        )
    datasets = [open_dataset(directory, split="train") for directory in directories]
    for directory, dataset in zip(directories, datasets, strict=True):
        if dataset.task != task:
            other_config = "finetune_normals" if task == "flow" else "finetune"
            raise InputError(
                f"{directory}: is labelled with {dataset.task}, not {task}; use the config "
                f"{other_config}"
            )
    return Loader(
        datasets,
        batch=config.batch,
        crop=config.crop,
        weights=config.weights or None,
        augmentation=augmentation,
        seed=config.train.seed,
    )


def build(config: ConfigDict) -> dict[str, Any]:
    loader = build_loader(config, Augmentation(**config.augmentation), "flow")
    return {
        "model": load(config.start_from),
        "data": loader,
        "optimizer": build_optimizer(config),
        **config.train,
    }
