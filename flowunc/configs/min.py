"""The GMA runs of Min et al. (2023): meta-training, and the fine-tuning that it is compared with.

    flowunc train min data=KITTI start_from=gma-things.pth -o runs/meta
    flowunc train min data=KITTI start_from=gma-things.pth method=finetune -o runs/tuned

`labels` and `split` choose among the paper's sets, and `data` may be Sintel. At the end, the test
set's error is logged before and after adapting. It has run only for a few steps at a tiny size, so
its cost and result are not known. docs/paper-min.md lists the differences from the authors'.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import optax
from ml_collections import ConfigDict, config_dict

from flowunc import adaptive
from flowunc.adaptation import Adaptive
from flowunc.configs.common.meta_splits import split_meta_dataset
from flowunc.configs.common.stages import get_long_run_options
from flowunc.data.augmentation import Augmentation
from flowunc.data.datasets import Dataset, open_dataset
from flowunc.data.loading import Loader
from flowunc.errors import InputError
from flowunc.inference.model import Model, load
from flowunc.losses import PaperLoss, ReleasedLoss, sequence_loss
from flowunc.training.optimizers import build_one_cycle_adamw

FORMS: dict[str, dict[str, Any]] = {
    "paper": {"loss": PaperLoss(), "optimizer": "adam", "learning_rate": 1e-5, "remat": True},
    "released": {
        "loss": ReleasedLoss(),
        "optimizer": "sgd",
        "learning_rate": 5e-6,
        "second_order": False,
        "fixed_anchor": True,
    },
}
_CROPS = {"kitti2015": (288, 960), "sintel": (368, 768)}


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "data": "",  # KITTI 2015's directory, or Sintel's, of which the final pass is used.
            "start_from": "",  # GMA after Chairs, or after Chairs and Things.
            "method": "meta",  # Or "finetune".
            "form": "paper",  # Or "released", as in the authors' code.
            "labels": 20,
            "split": 1,
            "inner_steps": 3,
            "tasks": 5,
            "crop": config_dict.placeholder(tuple),  # By default, the authors' for the dataset.
            "learning_rates": {"meta": 5e-6, "finetune": 1.25e-4},
            "train": {
                "steps": 3200,
                **get_long_run_options(),
                "checkpoint_every": 200,
                "evaluate_every": 3200,
            },
        }
    )


def build(config: ConfigDict) -> dict[str, Any]:
    if not (config.data and config.start_from):
        raise InputError(
            "data=DIRECTORY and start_from=FILE are required, got "
            f"data={config.data!r}, start_from={config.start_from!r}"
        )
    for name, choices in (("method", config.learning_rates), ("form", FORMS)):
        if config[name] not in choices:
            raise InputError(f"`{name}` must be one of {list(choices)}, got {config[name]!r}")
    dataset = open_dataset(config.data)
    if is_sintel := dataset.kind == "sintel":
        dataset = open_dataset(config.data, subset="final")
    train_set, test_set = split_meta_dataset(dataset, config.labels, config.split)
    augmentation = Augmentation(scale=(0, 0), stretch=0.2 * is_sintel, flips=(0, 0))
    crop, model = config.crop or _CROPS[dataset.kind], load(config.start_from)
    fields = FORMS[config.form] | {"steps": config.inner_steps}
    final_only = config.method == "meta" and config.form == "paper"
    return {
        "model": adaptive(model, **fields) if config.method == "meta" else model,
        "data": Loader(
            train_set,
            batch=config.tasks,
            crop=crop,
            augmentation=augmentation,
            seed=config.train.seed,
        ),
        "loss": functools.partial(sequence_loss, decay=0.0 if final_only else 0.85),
        "optimizer": optax.adam(config.learning_rates[config.method]),
        "evaluate": functools.partial(
            evaluate_adaptation, test_set, config.form, config.inner_steps
        ),
        **config.train,
    }


def evaluate_adaptation(pairs: Dataset, form: str, steps: int, model: Model) -> dict[str, float]:
    """Returns two of the paper's columns: the mean endpoint error before and after adaptation."""
    if not isinstance(model.module, Adaptive):
        model = adaptive(model, **FORMS[form])
    if form == "released":  # The authors' code uses a different optimiser at test time.
        model = model.using(optimizer=build_one_cycle_adamw(1e-5, steps, 1e-5))

    def compute_error(pair: dict[str, Any], steps: int) -> float:
        flow = dataclasses.replace(model, assessed=False)(
            pair["image1"], pair["image2"], steps=steps
        ).mean
        return float(np.linalg.norm(flow - pair["flow"], axis=-1)[pair["valid"]].mean())

    means = np.mean([(compute_error(pair, 0), compute_error(pair, steps)) for pair in pairs], 0)
    return dict(zip(("test_epe", "test_epe_adapted"), means.tolist(), strict=True))
