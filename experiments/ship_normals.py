"""Combine a trained decoder with its encoder, calibrate it, and store it as the shipped model.

    python experiments/ship_normals.py runs/normals

Calibration uses the run's validation frames. The final table scores the stored model on them,
unchanged and in other views, with `mirror=False`.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import numpy as np
import tyro
from ml_collections import ConfigDict

import flowunc
from flowunc.configs.common.normals_data import (
    View,
    load_pretrained_variables,
    render_view,
    restrict_labels_to_box,
)
from flowunc.configs.normals import split_frames
from flowunc.data.datasets.base import Item
from flowunc.models import PhotographNormals
from flowunc.models.variables import get_calibration
from flowunc.storage.dinov2 import DINOV2_SMALL
from flowunc.storage.model_file import SHIPPED_MODEL_PATHS, write_model
from flowunc.training.run_directory import METADATA_FILE

VIEWS = {
    "unchanged": View(),
    "zoomed and rolled 20 degrees": View(zoom=1.35, rotation_degrees=(0, 0, 20)),
    "zoomed and portrait": View(zoom=1.35, is_portrait=True),
}


def assemble_model(run: Path, config: ConfigDict) -> flowunc.Model:
    """Rounds the decoder to float16, so that calibration fits the weights as they are stored."""
    variables = {
        collection: {"decoder": tree} for collection, tree in flowunc.load(run).variables.items()
    }
    params = jax.tree.map(lambda x: x.astype(np.float16).astype(x.dtype), variables["params"])
    variables["params"] = params | {"encoder": load_pretrained_variables(config)["params"]}
    fields = config.model.to_dict() | {"taps": tuple(config.model.taps)}
    return flowunc.Model(PhotographNormals(**fields), jax.device_put(variables))


def generate_validation_views(config: ConfigDict, view: View) -> Iterator[Item]:
    for frame in split_frames(config)[1]:
        border = 0 if view == View() else config.border
        frame = restrict_labels_to_box(frame, config.labelled)
        yield render_view(frame, view, config.model.field_of_view, border=border)


def format_scores(model: flowunc.Model, frames: Iterable[Item]) -> str:
    errors, rows = [], []
    for frame in frames:
        prediction, valid = model(frame["image"]), frame["valid"]
        error = prediction.distance(frame["normals"])
        level = np.asarray(prediction.probability(error))[valid]
        ause = flowunc.sparsification(error, prediction.expected_error, valid).ause
        errors.append(np.asarray(error)[valid])
        rows.append([ause, (level <= 0.5).mean(), (level <= 0.9).mean()])
    return " | ".join(f"{x:.3f}" for x in (np.concatenate(errors).mean(), *np.mean(rows, 0)))


def main(run: Path, /, output: Path = SHIPPED_MODEL_PATHS["normals"], table: bool = True) -> None:
    config = ConfigDict(json.loads((run / METADATA_FILE).read_text())["config"])
    result = flowunc.calibrate(
        assemble_model(run, config), generate_validation_views(config, View())
    )
    model = result.model
    print(result, get_calibration(model.variables), sep="\n")
    write_model(output, model.module, model.variables, use_float16=True, encoder=DINOV2_SMALL)
    if table:
        model = flowunc.load(output, encoder=config.encoder or None, mirror=False)
        print("view | mean error | AUSE | in 50% | in 90%")
        for name, view in VIEWS.items():
            view_model = model.using(
                field_of_view=view.compute_field_of_view(config.model.field_of_view)
            )
            print(
                name,
                format_scores(view_model, generate_validation_views(config, view)),
                sep=" | ",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
