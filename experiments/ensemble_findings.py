"""The tables and plots of `ensemble_study.py`, from the scores in its output directory."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from common import Json, format_markdown_table
from matplotlib.figure import Figure

from flowunc.metrics import Ratio, paired_difference
from flowunc.report.html import get_series_colour

VARIANTS = "Pred", "Emp"  # The paper's predictive and empirical uncertainty.
ROWS = "Single", "Dropout", "SGDR", "Bootstrapped", "Bootstrapped-Merged", "Hypotheses-Merged"
PRE_CYCLE_COUNTS = 0, 2, 4, 6, 8  # The table's SGDR row uses the last.
DATASET_TITLES = {"scenes": "Unseen scenes", "real": "Real pairs"}
METRIC_LABELS = {
    "ause": "AUSE",
    "epe": "EPE",
    "oracle_epe": "Oracle EPE",
    "member_variance": "Variance",
}
# The paper's results, as (metric, the row with the lower value, the row with the higher value).
ORDERINGS = (
    ("ause", "Pred-Single", "Emp-Dropout"),
    ("ause", "Pred-Single", "Emp-SGDR"),
    ("ause", "Pred-Single", "Emp-Bootstrapped"),
    ("epe", "Emp-Single", "Pred-Single"),
    ("ause", "Pred-Bootstrapped", "Pred-Single"),
    ("ause", "Pred-Single", "Pred-Dropout"),
    ("epe", "Pred-Single", "Pred-Dropout"),
    ("ause", "Pred-Bootstrapped-Merged", "Pred-Bootstrapped"),
    ("epe", "Pred-Bootstrapped-Merged", "Pred-Bootstrapped"),
    ("ause", "Pred-Hypotheses-Merged", "Pred-Single"),
    ("ause", "Pred-Hypotheses-Merged", "Pred-Bootstrapped-Merged"),
    ("oracle_epe", "Pred-Hypotheses-Merged", "Pred-Bootstrapped"),
    ("member_variance", "Pred-Bootstrapped", "Pred-Hypotheses-Merged"),
    ("member_variance", "Pred-SGDR", "Pred-Bootstrapped"),
    ("epe", "Pred-SGDR", "Pred-SGDR-0"),
    ("ause", "Pred-SGDR", "Pred-SGDR-0"),
)
type Results = dict[str, Json]  # By variant and row, such as "Pred-Single".


def write_findings(directory: Path) -> str:
    """Writes findings.md and the plots into `directory`, and returns the Markdown."""
    datasets = {
        title: _read_results(directory / "scores" / name) for name, title in DATASET_TITLES.items()
    }
    datasets = {title: results for title, results in datasets.items() if results}
    timings = _read_results(directory / "times")
    sections = [
        f"### {title}\n\n{_format_scores(results, timings)}" for title, results in datasets.items()
    ]
    text = "\n\n".join([*sections, "### Orderings", _format_orderings(datasets)]) + "\n"
    (directory / "findings.md").write_text(text)
    _plot_sparsification(datasets).savefig(directory / "sparsification.png")
    _plot_pre_cycle_sweep(datasets).savefig(directory / "sweep.png")
    return text


def _read_results(directory: Path) -> Results:
    return {path.stem: json.loads(path.read_text()) for path in directory.glob("*.json")}


def _get_estimate(result: Json, metric: str) -> tuple[float, ...] | None:
    estimate = result["scores"].get(f"{metric}_per_image")
    return estimate and (estimate["value"], estimate["low"], estimate["high"])


def _format_estimate(estimate: tuple[float, ...] | None, metric: str, sign: str = "") -> str:
    digit_count = {"ause": 3, "member_variance": 1}.get(metric, 2)
    numbers = [f"{number:{sign}.{digit_count}f}" for number in estimate or ()]
    return "{} [{}, {}]".format(*numbers) if numbers else "-"


def _format_scores(results: Results, timings: Results) -> str:
    rows = [
        [
            f"{row}, {variant}",
            *(
                _format_estimate(_get_estimate(results[f"{variant}-{row}"], metric), metric)
                for metric in METRIC_LABELS
            ),
            f"{timings[row]['ms']:.0f}" if variant == "Pred" and row in timings else "-",
        ]
        for variant in reversed(VARIANTS)
        for row in ROWS
        if f"{variant}-{row}" in results
    ]
    return format_markdown_table(["Model", *METRIC_LABELS.values(), "ms"], rows)


def _format_orderings(datasets: dict[str, Results]) -> str:
    def format_comparison(metric: str, *results: Json) -> str:
        values = [np.array(result["images"][f"{metric}_per_image"], float) for result in results]
        difference = paired_difference(*(Ratio(x, np.ones_like(x)) for x in values))
        outcome = "held" if difference.high < 0 else "reversed" if difference.low > 0 else "unclear"
        return f"{outcome}: {_format_estimate(difference, metric, '+')}"

    rows = [
        [
            f"{METRIC_LABELS[metric]}: {lower} < {higher}",
            *(
                format_comparison(metric, results[lower], results[higher])
                for results in datasets.values()
            ),
        ]
        for metric, lower, higher in ORDERINGS
        if all({lower, higher} <= results.keys() for results in datasets.values())
    ]
    return format_markdown_table(["The paper's ordering", *datasets], rows)


def _create_figure(row_count: int, column_count: int) -> tuple[Figure, Any]:
    figure = Figure((4.6 * column_count, 2.9 * row_count + 0.5), dpi=100, layout="constrained")
    grid = figure.subplots(row_count, column_count, squeeze=False, sharex=True)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.92")
    return figure, grid


def _plot_sparsification(datasets: dict[str, Results]) -> Figure:
    figure, grid = _create_figure(2, len(datasets))
    removed_fractions = np.arange(100) / 100
    for (title, results), (curve_axes, gap_axes) in zip(datasets.items(), grid.T, strict=True):
        for variant, line_style in zip(VARIANTS, ("-", "--"), strict=True):
            for index, row in enumerate(ROWS):
                curves = results.get(f"{variant}-{row}", {}).get("curves", {})
                if "sparsification" in curves:
                    curve, oracle = np.array([curves["sparsification"], curves["oracle"]])
                    style = {"color": get_series_colour(index), "ls": line_style}
                    curve_axes.plot(removed_fractions, curve, label=f"{row}, {variant}", **style)
                    gap_axes.plot(removed_fractions, curve - oracle, **style)
        curve_axes.set(title=title, ylabel="Remaining mean error, normalised", ylim=(0, 1))
        gap_axes.set(xlabel="Fraction of pixels removed", ylabel="Gap to the oracle", ylim=0)
    figure.legend(*curve_axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _plot_pre_cycle_sweep(datasets: dict[str, Results]) -> Figure:
    figure, grid = _create_figure(2, len(datasets))
    for (title, results), column in zip(datasets.items(), grid.T, strict=True):
        for axes, metric in zip(column, ("epe", "ause"), strict=True):
            for index, variant in enumerate(VARIANTS):
                names = [f"{variant}-SGDR-{count}" for count in PRE_CYCLE_COUNTS[:-1]]
                names.append(f"{variant}-SGDR")
                if set(names) <= results.keys():
                    estimates = [_get_estimate(results[name], metric) for name in names]
                    value, low, high = np.array(estimates).T
                    colour = get_series_colour(index)
                    axes.plot(PRE_CYCLE_COUNTS, value, colour, marker="o", label=variant)
                    axes.fill_between(PRE_CYCLE_COUNTS, low, high, color=colour, alpha=0.12, lw=0)
            axes.set(ylabel=METRIC_LABELS[metric], xticks=PRE_CYCLE_COUNTS)
        column[0].set_title(title)
        column[1].set_xlabel("Pre-cycles dropped")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
