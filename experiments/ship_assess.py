"""Calibrate a trained assessor on unseen, shifted scenes, and store it as the shipped one.

    python experiments/ship_assess.py runs/assess --textures textures/held_out

The scenes have three times the area of those in training, and unseen textures. The final table
scores the stored model on further scenes. Its two baselines rank the same errors by the distance
from the reference flow, and by the reference network's expected error.
"""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

import flowunc
from flowunc.configs.assess import build_flow_corruptor
from flowunc.configs.common.assessor_data import generate_shifted_pairs
from flowunc.data.scenes import load_textures
from flowunc.inference.assess import assess
from flowunc.models.variables import get_calibration
from flowunc.storage.model_file import SHIPPED_MODEL_PATHS, write_model

SOURCES = ("network", "rival", "classical", "other")  # In the order of `FlowCorruptions`' output.
COLUMNS = ("EPE", "AUSE", "by distance", "by reference", "in 50%", "in 90%", "expected/actual")


def generate_examples(textures: jax.Array, indices: range) -> Iterator[dict[str, Any]]:
    """Yields each pair once per entry of `SOURCES`, with that source's flow as `estimate`."""
    corruptions = build_flow_corruptor(flowunc.load("flow"))
    rng = np.random.default_rng(indices.start)
    for pair in generate_shifted_pairs(textures, indices, rng):
        for source, estimate in zip(SOURCES, corruptions(rng, pair), strict=True):
            yield pair | {"estimate": estimate, "source": source}


def print_scores(model: flowunc.Model, examples: Iterable[dict[str, Any]]) -> None:
    reference_model, rows = flowunc.load("flow"), collections.defaultdict(list)
    for example in examples:
        images = example["image1"], example["image2"]
        if example["source"] == SOURCES[0]:  # The first example of a new pair.
            reference = reference_model(*images)
        prediction = assess(*images, example["estimate"], model=model)
        error, reference_distance = (
            np.linalg.norm(prediction.mean - flow, axis=-1)
            for flow in (example["flow"], reference.mean)
        )
        rankings = prediction.expected_error, reference_distance, reference.expected_error
        level = prediction.probability(error)
        row = [error.mean(), *(flowunc.sparsification(error, x).ause for x in rankings)]
        row += [(level <= 0.5).mean(), (level <= 0.9).mean()]
        row += [np.log(prediction.expected_error.mean() / error.mean())]
        rows[example["source"]].append(row)
    print("source", *COLUMNS, sep=" | ")
    for source, values in rows.items():
        *means, log_ratio = np.mean(values, 0)
        print(source, *(f"{x:.3f}" for x in (*means, np.exp(log_ratio))), sep=" | ")


def main(
    run: Path,
    /,
    textures: Path,
    pairs: int = 80,
    test_pairs: int = 40,
    output: Path = SHIPPED_MODEL_PATHS["assess"],
) -> None:
    texture_array = jax.device_put(load_textures(textures, built_in=48, seed=1))
    result = flowunc.calibrate(flowunc.load(run), generate_examples(texture_array, range(pairs)))
    print(result, get_calibration(result.model.variables), sep="\n")
    write_model(output, result.model.module, result.model.variables, use_float16=True)
    test_examples = generate_examples(texture_array, range(pairs, pairs + test_pairs))
    print_scores(flowunc.load(output), test_examples)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
