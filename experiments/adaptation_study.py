"""The tables of Min et al. (2023), with the compact network, at a size that a CPU can train.

    python experiments/adaptation_study.py runs/adaptation --kitti KITTI --sintel MPI-Sintel

The same command resumes. `--scale 6` trains six times as long, and tests on six times the pairs.
docs/paper-min.md has the results.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import tyro
from adaptation_domains import (
    IMAGE_SIZE,
    PAIR_KEYS,
    SPLIT_COUNT,
    Pair,
    get_renderer,
    load_real_split,
    pad_to_bucket,
    render_pairs,
)
from adaptation_findings import INNER_STEPS, TRANSFER_DOMAINS, write_findings
from common import Json, load_or_compute_json

import flowunc
from flowunc import losses, models
from flowunc.adaptation import Adaptive, inner_loop
from flowunc.data.augmentation import Augmentation, augment_pair
from flowunc.losses.supervised import average_per_image, endpoint_error
from flowunc.ops.backend import get_compiler_options
from flowunc.training.optimizers import build_muon, build_plateau_schedule
from flowunc.training.step import PyTree, TrainStep

NETWORK, LOSS = models.Headed(models.CompactBackbone()), losses.PaperLoss()
TRAIN_COUNT, TRAIN_COUNT_SWEEP = 20, (5, 60)
INNER_RATES, OUTER_RATES = (1e-5, 3e-5, 1e-4, 3e-4), (2e-5, 1e-4, 5e-4, 2e-3)
AUGMENTATION = Augmentation(scale=(0, 0), stretch=0, flips=(0.5, 0), colour=0.5, erase=0)
# (domain, training pair count, split, method). The methods are "start" (no training), "tuned"
# (fine-tuning), and "first" and "second" (meta-training of that order).
type Case = tuple[str, int, int, str]


@dataclasses.dataclass(frozen=True)
class Study:
    """Runs every case that is missing from the output directory, and writes the findings.

    Attributes:
        output_directory: for the weak initial model, the scores, findings.md and the plots.
        kitti, sintel: datasets with ground-truth flow. Each is one domain, at half its resolution.
        scale: multiplies each run's 60 steps, and the 12 test pairs of each split.
    """

    output_directory: tyro.conf.Positional[Path]
    kitti: tuple[Path, ...] = ()
    sintel: tuple[Path, ...] = ()
    scale: float = 1.0

    @property
    def real_domains(self) -> dict[str, tuple[Path, ...]]:
        return {
            name: directories
            for name, directories in {"KITTI": self.kitti, "Sintel": self.sintel}.items()
            if directories
        }

    def load_pairs(
        self, domain: str, split: int, train_count: int = TRAIN_COUNT
    ) -> tuple[list[Pair], list[Pair]]:
        """Returns the training pairs and the test pairs."""
        test_count = max(1, round(12 * self.scale))
        if domain in self.real_domains:
            return load_real_split(self.real_domains[domain], split, train_count, test_count)
        return (
            render_pairs(domain, train_count, 2 * split),
            render_pairs(domain, test_count, 2 * split + 1),
        )

    def load_or_compute(self, name: str, compute: Callable[[], Json]) -> Json:
        """Returns the result of `compute` and its "core_seconds", cached in `name`.json."""

        def compute_with_timing() -> Json:
            start_time = time.process_time()
            return compute() | {"core_seconds": time.process_time() - start_time}

        return load_or_compute_json(self.output_directory / f"{name}.json", compute_with_timing)


def pretrain_weak_params(study: Study) -> PyTree:
    """Trains the shipped model's backbone for far fewer steps, on small scenes."""
    step_count, run_directory = 800, study.output_directory / "weak"
    optimizer = build_muon(
        build_plateau_schedule(3e-3, step_count, warmup=30, decay=400), weight_decay=0.05
    )

    def train_network() -> Json:
        flowunc.train(
            NETWORK,
            get_renderer("Source"),
            optimizer=optimizer,
            steps=step_count,
            run=run_directory,
            checkpoint_every=200,
        )
        return {}

    study.load_or_compute("weak", train_network)
    return flowunc.load(run_directory).variables["params"]


@functools.cache
def build_train_step(method: str) -> tuple[TrainStep, Callable[..., Any]]:
    """Returns the step and its jitted form. The learning rates are state, so it compiles once."""
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.inject_hyperparams(optax.adam)(learning_rate=0.0)
    )
    train_step = TrainStep(NETWORK, losses.flow_loss, optimizer)
    if method != "tuned":
        module = Adaptive(
            NETWORK,
            LOSS,
            INNER_STEPS,
            second_order=method == "second",
            learning_rate=1.0,
            learn_step_sizes=True,
        )
        train_step = dataclasses.replace(train_step, module=module, trainable="member")
    return train_step, jax.jit(train_step, compiler_options=get_compiler_options())


def train_params(
    study: Study,
    method: str,
    params: PyTree,
    pairs: list[Pair],
    inner_rate: float,
    outer_rate: float,
) -> PyTree:
    """Every method trains on the same crops in the same order, one per step."""
    train_step, jitted_step = build_train_step(method)
    if method != "tuned":
        log_step_sizes = jax.tree.map(lambda _: np.log(np.float32(inner_rate)), params)
        params = {"member": params, "log_step_sizes": log_step_sizes}
    state, rng = train_step.init_state({"params": params}), np.random.default_rng(0)
    step_count, crop_size = max(1, round(60 * study.scale)), (IMAGE_SIZE, IMAGE_SIZE)
    for step in range(step_count):
        crop = augment_pair(pairs[step % len(pairs)], rng, crop=crop_size, config=AUGMENTATION)
        rate = np.float32(outer_rate * min((step + 1) / 5, 1 - step / step_count))
        state = state.replace(optimizer=optax.tree.set(state.optimizer, learning_rate=rate))
        batch = {name: crop[name][None] for name in PAIR_KEYS}
        state, _ = jitted_step(state, batch, jax.random.key(0))
    return state.variables["params"].get("member", state.variables["params"])


@functools.partial(jax.jit, static_argnums=3, compiler_options=get_compiler_options())
def compute_adaptation_errors(
    params: PyTree, pair: Pair, inner_rate: float, step_count: int
) -> tuple[jax.Array, jax.Array]:
    """Runs algorithm 2. Returns the error maps and their means after 0 to `step_count` steps."""
    pair = jax.tree.map(lambda array: array[None], pair)

    def compute_loss(params: PyTree) -> tuple[jax.Array, jax.Array]:
        frames = pair["image1"], pair["image2"]
        prediction = NETWORK.apply({"params": params}, *frames)
        error = endpoint_error(prediction.mean, pair["flow"])[0]
        return LOSS.apply({}, lambda *_: prediction, *frames), error

    errors = inner_loop(
        compute_loss,
        params,
        optax.adam(1.0),
        step_count + 1,
        step_sizes=inner_rate,
        second_order=False,
        has_aux=True,
    )[1]
    return errors, average_per_image(errors, pair["valid"].repeat(step_count + 1, 0))


def score_params(
    params: PyTree, pairs: list[Pair], inner_rate: float, maps_path: Path | None = None
) -> list[list[float]]:
    """Returns (pairs, steps + 1) endpoint errors, and saves the first pair's maps to `maps_path`.

    Pairs of `IMAGE_SIZE` take twice `INNER_STEPS`, to extend the plotted curves.
    """
    rows: list[list[float]] = []
    for pair in map(pad_to_bucket, pairs):
        step_count = INNER_STEPS * (2 if pair["valid"].size == IMAGE_SIZE**2 else 1)
        maps, means = compute_adaptation_errors(params, pair, inner_rate, step_count)
        if maps_path and not rows:
            masked_maps = np.where(pair["valid"], np.asarray(maps)[[0, INNER_STEPS]], np.nan)
            maps_path.parent.mkdir(exist_ok=True)
            np.savez_compressed(maps_path, frame=pair["image1"], errors=masked_maps)
        rows.append(means.tolist())
    return rows


def tune_learning_rates(study: Study, params: PyTree) -> Json:
    """Searches one grid for all methods, on a fourth split of both procedural domains."""
    splits = study.load_pairs("Haze", SPLIT_COUNT), study.load_pairs("Swarm", SPLIT_COUNT)
    train_pairs, test_pairs = (
        [pair for pairs in zip(haze, swarm, strict=True) for pair in pairs][: len(haze)]
        for haze, swarm in zip(*splits, strict=True)
    )

    def compute_error(params: PyTree, inner_rate: float, step: int) -> float:
        return float(np.mean(score_params(params, test_pairs, inner_rate), 0)[step])

    trials = {"inner": {rate: compute_error(params, rate, INNER_STEPS) for rate in INNER_RATES}}
    inner_rate = min(INNER_RATES, key=trials["inner"].__getitem__)
    for method, step in (("tuned", 0), ("first", INNER_STEPS)):
        trials[method] = {
            rate: compute_error(
                train_params(study, method, params, train_pairs, inner_rate, rate), inner_rate, step
            )
            for rate in OUTER_RATES
        }
    best_rates = {name: min(errors, key=errors.__getitem__) for name, errors in trials.items()}
    return {**best_rates, "tried": trials}


def run_case(
    study: Study, initialization: str, initial_params: PyTree, rates: Json, case: Case
) -> None:
    domain, train_count, split, method = case
    name = "-".join(map(str, (initialization, *case)))

    def train_and_score() -> Json:
        train_pairs, test_pairs = study.load_pairs(domain, split, train_count)
        inner_rate, outer_rate = rates["inner"], rates["tuned" if method == "tuned" else "first"]
        params = initial_params
        if method != "start":
            params = train_params(study, method, params, train_pairs, inner_rate, outer_rate)
        maps_path = study.output_directory / "maps" / f"{name}.npz" if split == 0 else None
        result = {"errors": score_params(params, test_pairs, inner_rate, maps_path)}
        is_transfer_case = (
            method in ("tuned", "first") and train_count == TRAIN_COUNT and initialization == "weak"
        )
        transfer_domain = TRANSFER_DOMAINS[domain]
        has_transfer_data = (
            domain not in study.real_domains or transfer_domain in study.real_domains
        )
        if is_transfer_case and has_transfer_data:
            transfer_pairs = study.load_pairs(transfer_domain, split)[1]
            result["elsewhere"] = score_params(params, transfer_pairs, inner_rate)
        return result

    study.load_or_compute(f"scores/{name}", train_and_score)


def main(study: Study) -> None:
    real_paths = {name: [*map(str, paths)] for name, paths in study.real_domains.items()}
    config = {"scale": study.scale, "real": real_paths}
    stored_config = study.load_or_compute("study", lambda: config)
    if not config.items() <= stored_config.items():
        raise SystemExit(
            f"the options must match {study.output_directory / 'study.json'}, which has "
            f"{stored_config}, got {config}"
        )
    jax.config.update("jax_compilation_cache_dir", str(study.output_directory / "compiled"))
    shipped_params = flowunc.load("flow").variables["params"]
    initial_params = {
        "strong": {"backbone": shipped_params["backbone"]},
        "weak": pretrain_weak_params(study),
    }
    main_methods = "start", "tuned", "first"
    runs: list[tuple[str, str, int, tuple[str, ...]]] = [
        (initialization, domain, TRAIN_COUNT, main_methods)
        for domain in ("Haze", "Swarm", *study.real_domains)
        for initialization in initial_params
    ]
    runs += [("weak", "Haze", train_count, main_methods[1:]) for train_count in TRAIN_COUNT_SWEEP]
    runs += [("weak", "Haze", TRAIN_COUNT, ("second",))]
    for initialization, domain, train_count, methods in runs:
        params = initial_params[initialization]
        rates = study.load_or_compute(
            f"rates/{initialization}", functools.partial(tune_learning_rates, study, params)
        )
        for split in range(SPLIT_COUNT):
            for method in methods:
                run_case(study, initialization, params, rates, (domain, train_count, split, method))
    print(write_findings(study.output_directory))


if __name__ == "__main__":
    main(tyro.cli(Study, description=__doc__))
