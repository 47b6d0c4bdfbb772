"""Plot error against time for the three shipped flow models, DIS and RAFT-small.

    python experiments/plot_frontier.py raft-small.pth MPI-Sintel KITTI --output docs/frontier.png

The error is the geometric mean, over the datasets' pairs, of the endpoint error relative to DIS's.
The time is for a 436x1024 pair, with the methods interleaved. RAFT-small is timed in PyTorch, and
scored through flowunc.
"""

import functools
from pathlib import Path

import numpy as np
import tyro
from benchmarks import baselines, prediction
from benchmarks.inputs import SINTEL_SIZE, load_stereo_pair
from benchmarks.timing import BenchmarkConfig, time_interleaved
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

import flowunc
from flowunc.data.datasets import open_dataset

SHIPPED_MODELS = "flow-fast", "flow", "flow-best"


def compute_relative_errors(raft_path: Path, directories: tuple[Path, ...]) -> dict[str, float]:
    models = {name: flowunc.load(name) for name in SHIPPED_MODELS}
    models["RAFT-small"] = flowunc.load(raft_path)
    errors = []
    for pair in (pair for directory in directories for pair in open_dataset(directory)):
        frames = pair["image1"], pair["image2"]
        flows = [baselines.compute_dis_flow(frames)]
        flows += [model(*frames).mean for model in models.values()]
        errors.append(
            [np.linalg.norm(flow - pair["flow"], axis=-1)[pair["valid"]].mean() for flow in flows]
        )
    print(f"{len(errors)} pairs")
    geometric_means = np.exp(np.log(errors).mean(0))
    return dict(zip(["DIS", *models], geometric_means / geometric_means[0], strict=True))


def measure_milliseconds() -> dict[str, float]:
    config = BenchmarkConfig(compile_torch=False, bfloat16=False)
    pair = load_stereo_pair(*SINTEL_SIZE)
    workloads = {
        name: prediction.build_flow_case(name, SINTEL_SIZE, "", config).workload
        for name in SHIPPED_MODELS
    }
    workloads["DIS"] = functools.partial(baselines.compute_dis_flow, pair)
    workloads |= prediction.build_flow_baselines("RAFT-small", pair, config)
    durations = time_interleaved(workloads, 4)
    return {name: 1e3 * np.median(seconds) for name, seconds in durations.items()}


def plot_frontier(points: dict[str, tuple[float, float]]) -> Figure:
    """`points` maps each method's name to its (milliseconds, relative error)."""
    figure = Figure((6.4, 3.2), dpi=130, layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="Time for 436x1024 on two CPU cores (ms)")
    axes.set(ylabel="Endpoint error over DIS's", ylim=(0.4, 1.08), xlim=(10, 2500))
    axes.plot(*zip(*(points[name] for name in SHIPPED_MODELS), strict=True), color="tab:blue")
    for name, point in points.items():
        colour = "tab:blue" if name in SHIPPED_MODELS else "dimgrey"
        axes.plot(*point, "o", color=colour)
        label = "RAFT-small, compiled" if name == "compiled" else name
        x_offset, alignment = (-5, "right") if name == "compiled" else (5, "left")
        position = {"xytext": (x_offset, 5), "textcoords": "offset points", "ha": alignment}
        axes.annotate(label.replace(", ", ",\n"), point, color=colour, **position)
    axes.set_xticks(ticks := [10, 30, 100, 300, 1000], map(str, ticks))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main(
    raft_path: Path, directories: tuple[Path, ...], /, output: Path = Path("frontier.png")
) -> None:
    errors = compute_relative_errors(raft_path, directories)
    points = {
        name: (milliseconds, errors.get(name, errors["RAFT-small"]))
        for name, milliseconds in measure_milliseconds().items()
    }
    for name, (milliseconds, error) in points.items():
        print(f"{name:20}{milliseconds:8.0f} ms{error:8.3f}")
    plot_frontier(points).savefig(output)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
