"""Calibrate a trained flow model on unseen, shifted scenes, and store it as a shipped one.

    python experiments/ship_flow.py runs/flow --textures textures/held_out
    python experiments/ship_flow.py runs/flow_fast --textures textures/held_out --name flow-fast
    python experiments/ship_flow.py flow --textures textures/held_out --name flow-best --pairs 40

Each pair has unseen textures and one of five styles, and three in four have an effect that
is absent from training. A seventh as many pairs with large rotations are added, so that the fit
also covers radii of the frame's size. flow-best stores a reference to the weights of flow, so ship
it again after flow.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import tyro

import flowunc
from flowunc.configs.common.assessor_data import generate_shifted_pairs
from flowunc.data.scenes import VideoScenes, load_textures
from flowunc.data.scenes.mixtures import STYLES
from flowunc.ensembles import Fused
from flowunc.models.variables import get_calibration
from flowunc.storage.model_file import SHIPPED_MODEL_PATHS, write_model


def generate_rotated_pairs(textures: jax.Array, count: int) -> Iterator[dict[str, np.ndarray]]:
    style = dataclasses.replace(STYLES["rotating"], padded=0.0, cut=0.0, duplicate=0.0)
    scenes = VideoScenes(textures, 1, 384, 768, (style,))
    for index in range(count):
        yield {
            name: array[0] for name, array in jax.device_get(scenes(jax.random.key(index))).items()
        }


def main(
    source: str,
    /,
    textures: Path,
    name: Literal["flow", "flow-fast", "flow-best"] = "flow",
    pairs: int = 120,
    output: Path | None = None,
) -> None:
    model = flowunc.load(source, zero_flow_dropout=0.0)
    member = source if name == "flow-best" else None
    if member:
        # The member must not downscale the upsampled views again.
        module = Fused(model.module.clone(max_pixels=3 * Fused.max_pixels))
        model = flowunc.Model(module, {"params": {"member": model.variables["params"]}})
    texture_array = jax.device_put(load_textures(textures, built_in=48, seed=1))
    shifted_pairs = generate_shifted_pairs(texture_array, range(pairs), np.random.default_rng(0))
    result = flowunc.calibrate(
        model, itertools.chain(shifted_pairs, generate_rotated_pairs(texture_array, pairs // 7))
    )
    variables = result.model.variables
    print(result, get_calibration(variables), sep="\n")
    write_model(
        output or SHIPPED_MODEL_PATHS[name],
        model.module,
        variables,
        use_float16=True,
        member=member,
    )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
