"""Select the defaults of `flowunc.adapt` on unseen, shifted procedural scenes.

    python experiments/fit_adapt.py textures/held_out

A coordinate search from the default `Recipe` halves and doubles each hyperparameter in turn. A
pair's error ratio is its error after adaptation over its error before. The cost is the geometric
mean of the ratios, plus half of the largest ratio's excess over 1.
"""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import tyro

import flowunc
from flowunc.adaptation.self_training import Recipe
from flowunc.configs.common.assessor_data import generate_shifted_pairs
from flowunc.data.scenes import load_textures
from flowunc.inference.adapt import build_adaptation_pairs, fine_tune_model


def compute_endpoint_error(model: flowunc.Model, pair: dict[str, np.ndarray]) -> float:
    flow = np.asarray(model(pair["image1"], pair["image2"]).mean)
    return float(np.linalg.norm(flow - pair["flow"], axis=-1)[pair["valid"] > 0].mean())


def main(
    texture_directory: Path,
    /,
    model: str = "flow",
    pairs: int = 16,
    size: tuple[int, int] = (192, 384),
    only: tuple[str, ...] = (),
) -> None:
    """Prints the error ratios of each recipe, and then the best recipe.

    Args:
        texture_directory: photographs that the model was not trained on.
        model: the model to adapt.
        pairs: the number of image pairs.
        size: the (height, width) of the images.
        only: the fields of `Recipe` to vary. By default, all.
    """
    initial_model = flowunc.load(model)
    textures = jax.device_put(load_textures(texture_directory, built_in=48, seed=1))
    labelled_pairs = generate_shifted_pairs(
        textures, range(1000, 1000 + pairs), np.random.default_rng(0), size=size
    )
    cases = [
        (pair, build_adaptation_pairs(initial_model, [(pair["image1"], pair["image2"])]))
        for pair in labelled_pairs
    ]
    skipped_count = sum(not adaptation_pairs for _, adaptation_pairs in cases)
    print(f"{skipped_count} of {pairs} pairs are unusable for adaptation")

    def compute_cost(recipe: Recipe) -> float:
        ratios = []
        for pair, adaptation_pairs in cases:
            adapted_model = fine_tune_model(initial_model, adaptation_pairs, recipe=recipe)
            adapted_error = compute_endpoint_error(adapted_model, pair)
            ratios.append(adapted_error / compute_endpoint_error(initial_model, pair))
        mean_ratio, max_ratio = np.exp(np.log(ratios).mean()), max(ratios)
        print(f"{recipe}: ratio {mean_ratio:.3f}, worst {max_ratio:.3f}", flush=True)
        return mean_ratio + max(max_ratio - 1, 0) / 2

    costs = {Recipe(): compute_cost(Recipe())}
    for name in only or dataclasses.asdict(Recipe()):
        best = min(costs, key=costs.__getitem__)
        for factor in (0.5, 2):
            candidate = best.replace(**{name: factor * getattr(best, name)})
            costs[candidate] = compute_cost(candidate)
            if costs[candidate] < costs[best]:
                break
    print("Best:", min(costs, key=costs.__getitem__))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
