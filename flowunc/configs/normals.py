"""The shipped decoder of normals, on features that a frozen DINOv2-small computes once.

    flowunc train normals data=NYUV2/train -o runs/normals
    python experiments/ship_normals.py runs/normals

docs/normals-model-card.md has the cost and the result.
"""

import dataclasses
import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict, config_dict

from flowunc.configs.common.normals_data import (
    EncodedViews,
    EncodeFunction,
    build_dinov2_encoder,
    evaluate_decoder,
)
from flowunc.configs.flow import build_optimizer
from flowunc.data.datasets import Dataset
from flowunc.data.rgbd import open_frames
from flowunc.errors import InputError
from flowunc.inference.model import Model, load
from flowunc.losses import held_normals_loss
from flowunc.models import PhotographNormals, TokenDecoder

_DECODER_FIELDS = "width", "blocks", "fine_width", "dropout"


def get_config() -> ConfigDict:
    fields = "field_of_view", "tokens", "taps", *_DECODER_FIELDS
    return ConfigDict(
        {
            "data": "",  # RGB-D frames of one size, wider than tall, whose names are numbers.
            "labelled": (46, 470, 42, 600),  # Outside these rows and columns, depth is inpainted.
            "border": 8,  # NYUv2's white margin.
            "set_aside": 10,  # Every n-th sequence of consecutive numbers is for validation.
            "encoder": "",  # A directory with DINOv2-small, instead of the hub.
            "cache": "runs/normals_cache",  # It takes 3 MB for each frame and view.
            "views": (0, 1, 2, 3, 4, 5),  # 0 is unchanged, 1 mirrored, the rest seed random views.
            "start_from": "",  # A model whose decoder provides the initial weights.
            "model": {name: getattr(PhotographNormals, name) for name in fields},
            "batch": 12,
            "learning_rate": 2.5e-3,
            "weight_decay": 0.4,
            "warmup_steps": 30,
            "decay_steps": 1000,
            "train": {
                "steps": 2000,
                "minutes": config_dict.placeholder(float),
                "seed": 0,
                "precision": "bfloat16",
                "log_every": 50,
                "checkpoint_every": 200,
                "evaluate_every": 400,
            },
        }
    )


def build(config: ConfigDict) -> dict[str, Any]:
    split_frames(config)  # Validates the frames before any download.
    return build_with_encoder(config, *build_dinov2_encoder(config))


def build_with_encoder(
    config: ConfigDict, encoder_name: str, encode: EncodeFunction
) -> dict[str, Any]:
    """Returns the arguments of `flowunc.train` for any encoder. `encoder_name` keys the cache."""
    train_views, validation_views = (
        _build_views(config, frames, encoder_name, encode) for frames in split_frames(config)
    )
    decoder = TokenDecoder(**{name: config.model[name] for name in _DECODER_FIELDS})
    return {
        "model": Model(decoder, _build_initial_variables(config, train_views)),
        "data": train_views.create_examples(config.views, config.batch, config.train.seed),
        "loss": held_normals_loss,
        "optimizer": build_optimizer(config),
        "evaluate": functools.partial(evaluate_decoder, validation_views.load_pass(0)),
        **config.train,
    }


def split_frames(config: ConfigDict) -> tuple[Dataset, Dataset]:
    """Returns the training frames and the validation frames. No room is in both."""
    if not config.data:
        raise InputError("`data` must name the RGB-D frames, as data=DIRECTORY, got ''")
    frames = open_frames(config.data)
    if invalid_names := [example.name for example in frames.examples if not example.name.isdigit()]:
        raise InputError(
            f"data={config.data}: frames must be numbered, with gaps between the rooms, got "
            f"{invalid_names[0]!r}"
        )
    numbers = [int(example.name) for example in frames.examples]
    sequence_indices = np.cumsum(np.diff(numbers, prepend=numbers[0] - 1) != 1)
    is_validation = sequence_indices % config.set_aside == 2 % config.set_aside
    if is_validation.all() or not is_validation.any():
        raise InputError(
            f"data={config.data}: set_aside={config.set_aside} must leave rooms for both training "
            f"and validation, got {sequence_indices[-1] + 1} sequence(s) of consecutive numbers"
        )

    def select_frames(mask: np.ndarray) -> Dataset:
        examples = tuple(frames.examples[index] for index in np.flatnonzero(mask))
        return dataclasses.replace(frames, examples=examples)

    return select_frames(~is_validation), select_frames(is_validation)


def _build_views(
    config: ConfigDict, frames: Dataset, encoder_name: str, encode: EncodeFunction
) -> EncodedViews:
    frame_names = [example.name for example in frames.examples]
    directory = Path(config.data).resolve()
    cache_name = repr((encoder_name, directory, frame_names, _stat_frames(directory, frame_names)))
    camera = config.model.field_of_view, config.labelled, config.border
    return EncodedViews(frames, encode, cache_name, Path(config.cache), *camera)


def _stat_frames(directory: Path, frame_names: list[str]) -> list[tuple[int, int]]:
    """Returns the size and modification time of the frames' files, so that a change is encoded."""
    paths = sorted([*directory.glob("*.*"), *directory.glob("*/*.*")])
    names = set(frame_names)
    stats = (path.stat() for path in paths if re.split(r"\D", path.name)[0] in names)
    return [(stat.st_size, stat.st_mtime_ns) for stat in stats]


def _build_initial_variables(config: ConfigDict, views: EncodedViews) -> dict[str, Any]:
    """Returns the decoder of `config.start_from`, or else only the feature statistics."""
    if config.start_from:
        variables = load(config.start_from, encoder=config.encoder or None).variables
        return {name: variables[name]["decoder"] for name in ("params", "constants")}
    sample = np.float32(views.load_pass(0)["features"][::8, ::2, ::2])
    moments = {"mean": sample.mean((0, 1, 2)), "deviation": sample.std((0, 1, 2)) + 1e-3}
    return {"constants": moments}
