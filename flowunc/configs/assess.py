"""The shipped assessor: an uncertainty U-Net over the frozen flow network, sized for a CPU.

    flowunc train assess textures=textures/train -o runs/assess

docs/model-card.md has the cost and the result.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict, config_dict

from flowunc.configs.common.assessor_data import (
    SHIFTED_STYLES,
    FlowCorruptions,
    generate_shifted_pairs,
)
from flowunc.configs.flow import build_optimizer
from flowunc.data.scenes import Style, load_textures
from flowunc.errors import InputError
from flowunc.inference.model import Model, load
from flowunc.losses import assessment_loss
from flowunc.models import Assessor, CompactFlow

# The reference flow often fails in this style, so the assessor must learn when it is unreliable.
FAST_MOTION_STYLE = Style(padded=0, speed=(0.1, 0.9), motion_blur=0.7, fog=0.4, bending=2.0)


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "opinion": "flow",  # The compact network that computes the reference flow.
            "widths": Assessor.widths,
            "textures": "",  # A directory of photographs.
            "built_in_textures": 300,
            "batch": 2,  # Scenes, each with four erroneous flows.
            "size": (256, 384),
            "samples": 3,
            "learning_rate": 4e-3,
            "weight_decay": 0.05,
            "warmup_steps": 30,
            "decay_steps": 500,
            "train": {
                "steps": 1000,
                "minutes": config_dict.placeholder(float),
                "seed": 0,
                "log_every": 25,
                "checkpoint_every": 100,
            },
        }
    )


def build(config: ConfigDict) -> dict[str, Any]:
    reference = load(config.opinion)
    if not isinstance(reference.module, CompactFlow):
        raise InputError(
            f"opinion={config.opinion}: must be a CompactFlow, got "
            f"{type(reference.module).__name__}"
        )
    textures = jax.device_put(load_textures(config.textures, built_in=config.built_in_textures))
    styles = [
        dataclasses.replace(style, samples=config.samples)
        for style in (*SHIFTED_STYLES, SHIFTED_STYLES[0], FAST_MOTION_STYLE)
    ]
    variables = {"params": {"opinion": reference.variables["params"]}}
    corruptions = build_flow_corruptor(reference)
    return {
        "model": Model(Assessor(reference.module, config.widths), variables),
        "data": functools.partial(_sample_batch, textures, styles, corruptions, config),
        "loss": assessment_loss,
        "optimizer": build_optimizer(config),
        "trainable": "critic",
        **config.train,
    }


def build_flow_corruptor(reference: Model) -> FlowCorruptions:
    fast_model = Model(reference.module.clone(iterations=(2, 1, 1)), reference.variables)
    return FlowCorruptions(reference, fast_model)


def _sample_batch(
    textures: Array,
    styles: Sequence[Style],
    corruptions: FlowCorruptions,
    config: ConfigDict,
    key: Array,
) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    indices = rng.integers(2**20, 2**31, config.batch).tolist()  # Lower ones are for testing.
    examples = [
        pair | {"flow": corruptions(rng, pair), "truth": pair["flow"]}
        for pair in generate_shifted_pairs(textures, indices, rng, size=config.size, styles=styles)
    ]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *examples)
