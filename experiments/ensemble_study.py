"""Table 2 of Ilg et al. (2018) and its sweep over SGDR pre-cycles, at a size that a CPU can train.

    python experiments/ensemble_study.py runs/study --real Sintel KITTI

The same command resumes. `--scale 10` trains ten times as long on ten times as many scenes.
docs/paper-ilg.md has the results.
"""

import dataclasses
import functools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal

import flax.linen as nn
import jax
import numpy as np
import tyro
from benchmarks.timing import measure_seconds
from common import Json, load_or_compute_json
from ensemble_findings import PRE_CYCLE_COUNTS, VARIANTS, write_findings

import flowunc
from flowunc import losses, models, ops
from flowunc.data.datasets import open_dataset
from flowunc.data.scenes import Scenes, Style, load_textures
from flowunc.ensembles import Ensemble, MCDropout
from flowunc.training.examples import Examples
from flowunc.training.optimizers import build_muon, cosine_restarts
from flowunc.training.snapshots import snapshots

MEMBER_COUNT, CYCLE_COUNT, BATCH_SIZE, IMAGE_SIZE = 8, 16, 4, 128
STYLE = Style(objects=6, speed=(0.008, 0.35), size=(0.12, 0.9), samples=3, padded=0.2)
type ModelBuilder = Callable[[], flowunc.Model]


@dataclasses.dataclass(frozen=True)
class Study:
    """Trains and scores every row that the output directory lacks, and writes the findings.

    Attributes:
        output_directory: for the runs, the scores, findings.md and the plots.
        real: datasets with ground-truth flow, which are scored as one.
        scale: multiplies the 1,600 steps of each network and the 2,000 training scenes.
        network: a narrow compact backbone, or FlowNetC at an eighth of its width.
        rows: the rows to run, such as Single. By default, all.
        workers: the number of processes. 2 trains the Emp and the Pred variant in parallel. Use 1
            on an accelerator.
    """

    output_directory: tyro.conf.Positional[Path]
    real: tuple[Path, ...] = ()
    scale: float = 1.0
    network: Literal["compact", "flownet"] = "compact"
    rows: tuple[str, ...] = ()
    workers: int = 2

    @property
    def cycle_length(self) -> int:
        """The steps of an SGDR cycle. As in the paper, a single network trains for eight cycles."""
        return max(1, round(200 * self.scale))

    def build_single_network(self, predictive: bool) -> nn.Module:
        if self.network == "flownet":
            return models.FlowNetC(predictive, width=1 / 8, unit=1.0)
        return models.Headed(_build_backbone(), models.LaplaceHead() if predictive else None)

    def build_hypotheses_network(self, predictive: bool) -> nn.Module:
        if self.network == "flownet":
            return models.FlowNetH(predictive, width=1 / 8, unit=1.0, count=MEMBER_COUNT)
        return models.Headed(_build_backbone(), models.HypothesesHead(MEMBER_COUNT, predictive))


def _build_backbone() -> nn.Module:
    return models.CompactBackbone((16, 24, 32, 32), (32, 24, 16), iterations=(2, 1, 1))


def render_scenes(count: int, seed: int) -> dict[str, np.ndarray]:
    """Renders a fixed dataset, so that members can take subsets. `seed` also sets the textures."""
    renderer = Scenes(jax.device_put(load_textures(seed=seed)), 10, IMAGE_SIZE, IMAGE_SIZE, STYLE)
    batches = []
    for key in jax.random.split(jax.random.key(seed), -(-count // 10)):
        batch = jax.device_get(renderer(key))
        frames = {name: 255 * batch[name].clip(0, 1) + 0.5 for name in ("image1", "image2")}
        batches.append(batch | {name: frame.astype(np.uint8) for name, frame in frames.items()})
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)


def get_model_builders(study: Study, variant: str) -> dict[str, ModelBuilder]:
    """Returns, for each row, the function that trains its model or loads its finished run."""
    predictive, default_step_count = variant == "Pred", MEMBER_COUNT * study.cycle_length
    loss_function = losses.multiscale_loss if study.network == "flownet" else losses.winner_loss
    loss = functools.partial(loss_function, smoothness=0.1)
    get_examples = functools.cache(
        lambda: Examples(render_scenes(round(2000 * study.scale), 0), BATCH_SIZE)
    )

    def load_or_train(
        name: str,
        initial_model: nn.Module | ModelBuilder,
        cycle_length: int = default_step_count,
        step_count: int = default_step_count,
        **options: Any,
    ) -> flowunc.Model:
        run_directory = study.output_directory / "runs" / f"{variant}-{name}"

        def train_model() -> Json:
            start_time = time.process_time()
            schedule = cosine_restarts(5e-3, cycle_length, warmup=25)
            flowunc.train(
                initial_model if isinstance(initial_model, nn.Module) else initial_model(),
                get_examples(),
                optimizer=build_muon(schedule, weight_decay=0.05),
                steps=step_count,
                run=run_directory,
                checkpoint_every=2 * study.cycle_length,
                config={"scale": study.scale},
                **{"loss": loss} | options,
            )
            return {"core_seconds": time.process_time() - start_time}

        record_path = study.output_directory / "training" / f"{run_directory.name}.json"
        load_or_compute_json(record_path, train_model)
        return dataclasses.replace(flowunc.load(run_directory), assessed=False)

    def build_merged(name: str, build_source: ModelBuilder) -> flowunc.Model:
        def attach_merger() -> flowunc.Model:
            return flowunc.with_merger(build_source(), models.LightMerger(predictive))

        step_count = default_step_count // 2
        return load_or_train(
            name,
            attach_merger,
            step_count,
            step_count,
            loss=losses.likelihood_loss,
            trainable="merger",
        )

    def build_sgdr(pre_cycle_count: int) -> flowunc.Model:
        module = Ensemble(network, MEMBER_COUNT, cycle=study.cycle_length)
        load_or_train("SGDR", module, study.cycle_length, CYCLE_COUNT * study.cycle_length)
        all_snapshots = snapshots(study.output_directory / "runs" / f"{variant}-SGDR")
        members = all_snapshots[pre_cycle_count : pre_cycle_count + MEMBER_COUNT]
        return flowunc.ensemble(members, empirical=not predictive)

    network = study.build_single_network(predictive)
    build_bootstrapped = functools.partial(
        load_or_train, "Bootstrapped", Ensemble(network, MEMBER_COUNT, data_share=0.67)
    )
    build_hypotheses = functools.partial(
        load_or_train, "Hypotheses", study.build_hypotheses_network(predictive)
    )
    builders: dict[str, ModelBuilder] = {
        "Single": lambda: load_or_train("Single", network),
        "Dropout": lambda: load_or_train(
            "Dropout", Ensemble(MCDropout(network), MEMBER_COUNT, tied=True)
        ),
        "Hypotheses-Merged": lambda: build_merged("Hypotheses-Merged", build_hypotheses),
        "SGDR": lambda: build_sgdr(PRE_CYCLE_COUNTS[-1]),
        **{
            f"SGDR-{count}": functools.partial(build_sgdr, count) for count in PRE_CYCLE_COUNTS[:-1]
        },
        "Bootstrapped": build_bootstrapped,
    }
    if predictive:
        builders["Bootstrapped-Merged"] = lambda: build_merged(
            "Bootstrapped-Merged", build_bootstrapped
        )
    return {row: builder for row, builder in builders.items() if row in (study.rows or builders)}


def train_and_score(study: Study, variant: str) -> None:
    test_scenes = render_scenes(300, seed=1)
    datasets: dict[str, Callable[[], Iterator[dict[str, Any]]]] = {
        "scenes": lambda: (
            {key: x[index] for key, x in test_scenes.items()} for index in range(300)
        )
    }
    if study.real:
        datasets["real"] = lambda: iterate_real_pairs(study.real)
    for row, build_model in get_model_builders(study, variant).items():
        model = wrap_with_padding(build_model())
        for dataset_name, iterate_examples in datasets.items():
            path = study.output_directory / "scores" / dataset_name / f"{variant}-{row}.json"
            load_or_compute_json(path, functools.partial(score_model, model, iterate_examples()))


def iterate_real_pairs(directories: tuple[Path, ...]) -> Iterator[dict[str, Any]]:
    for directory in directories:
        yield from ({**pair, "subset": ""} for pair in open_dataset(directory))


def score_model(model: Callable[..., Any], examples: Iterator[dict[str, Any]]) -> Json:
    return flowunc.evaluate(model, examples).to_dict()["results"][0]


def wrap_with_padding(model: flowunc.Model) -> Callable[..., Any]:
    """Pads the model's inputs to a few bucket sizes, which avoids most recompilation."""

    def predict(*frames: np.ndarray) -> Any:
        height, width = frames[0].shape[:2]
        padded = (ops.pad_to(frame, ops.bucket(height), ops.bucket(width)) for frame in frames)
        return jax.tree.map(lambda field: np.asarray(field)[:height, :width], model(*padded))

    return predict


def measure_latency(build_model: ModelBuilder) -> Json:
    model = build_model()
    frames = np.random.default_rng(0).integers(256, size=(2, 448, 1024, 3), dtype="u1")
    durations = [measure_seconds(lambda: jax.block_until_ready(model(*frames))) for _ in range(6)]
    return {"ms": 1e3 * statistics.median(durations[1:])}


def main(study: Study) -> None:
    directory = study.output_directory
    config = {"scale": study.scale, "network": study.network}
    stored_config = load_or_compute_json(directory / "study.json", lambda: config)
    if stored_config != config:
        raise SystemExit(
            f"the options must match {directory / 'study.json'}, which has {stored_config}, "
            f"got {config}"
        )
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(directory / "compiled"))
    with ProcessPoolExecutor(study.workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(functools.partial(train_and_score, study), VARIANTS))
    # Timing comes last, when no worker competes for the CPU.
    for row, build_model in get_model_builders(study, "Pred").items():
        if not row.startswith("SGDR-"):
            path = directory / "times" / f"{row}.json"
            load_or_compute_json(path, functools.partial(measure_latency, build_model))
    print(write_findings(directory))


if __name__ == "__main__":
    main(tyro.cli(Study, description=__doc__))
