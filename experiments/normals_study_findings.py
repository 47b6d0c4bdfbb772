"""The tables and orderings of `normals_study.py`, from the scores in its output directory."""

import json
from pathlib import Path

import numpy as np
from common import Json, format_markdown_table

from flowunc.metrics import Ratio, interval, paired_difference

ROW_LABELS = {
    "l2": "L2",
    "vonmf": "vonMF",
    "angular": "Angular",
    "angular_vonmf": "AngMF",
    "all_pixels": "Dense MLPs",
    "beta_0": "Beta 0",
    "full": "Beta 0.7",
    "beta_1": "Beta 1",
    "drop": "Drop",
    "aug": "Aug",
    "drop_aug": "Drop+Aug",
}
BASELINES = "drop", "aug", "drop_aug"
# Each metric's label and display factor. The tables show means of the per-frame values.
ACCURACY_METRICS = {
    "mean_error_per_image": ("Mean", 1),
    "rmse_pooled": ("RMSE", 1),
    "under_5_pooled": ("% under 5", 100),
    "under_11_25_pooled": ("% under 11.25", 100),
    "under_30_pooled": ("% under 30", 100),
}
UNCERTAINTY_METRICS = {
    "ausc_mean_per_image": ("AUSC", 1),
    "ause_mean_per_image": ("AUSE", 1),
    "ause_rmse_per_image": ("AUSE, RMSE", 1),
    "ause_11_25_per_image": ("AUSE, % over 11.25", 100),
    "coverage_90_per_image": ("% in the 90% cone", 100),
}
METRICS = ACCURACY_METRICS | UNCERTAINTY_METRICS
MEAN, RMSE, UNDER_5, _, _ = ACCURACY_METRICS
AUSC, AUSE, *_ = UNCERTAINTY_METRICS
# The paper's results, as (metric, the better row, the worse row).
ORDERINGS = (
    (UNDER_5, "angular", "l2"),
    (RMSE, "l2", "angular"),
    (UNDER_5, "angular_vonmf", "vonmf"),
    (UNDER_5, "angular_vonmf", "angular"),
    (MEAN, "l2", "vonmf"),
    (MEAN, "angular", "angular_vonmf"),
    (MEAN, "all_pixels", "angular_vonmf"),
    (MEAN, "full", "all_pixels"),
    (MEAN, "full", "beta_0"),
    (MEAN, "full", "beta_1"),
    (MEAN, "full", "angular"),
    *((AUSE, "full", baseline) for baseline in BASELINES),
    (AUSE, "drop_aug", "drop"),
    (AUSE, "drop_aug", "aug"),
    (AUSC, "angular_vonmf", "vonmf"),
)
type Results = dict[str, list[Json]]  # By row, then by seed.


def get_row_label(row: str) -> str:
    return ROW_LABELS.get(row, row.replace("beta_", "Beta "))


def write_findings(directory: Path, rows: list[str], seed_count: int) -> str:
    """Writes findings.md into `directory`, and returns the Markdown."""
    rows = [row for row in ROW_LABELS | dict.fromkeys(rows) if row in rows]
    results = {
        row: [
            json.loads((directory / f"scores/{row}/{seed}.json").read_text())
            for seed in range(seed_count)
        ]
        for row in rows
    }
    tables = {
        "Accuracy": _format_scores(results, ACCURACY_METRICS),
        "Uncertainty": _format_scores(results, UNCERTAINTY_METRICS),
        "Orderings": _format_orderings(results),
    }
    text = "\n".join(f"### {title}\n\n{table}\n" for title, table in tables.items())
    (directory / "findings.md").write_text(text)
    return text


def _get_metric_values(runs: list[Json], metric: str) -> np.ndarray:
    """Returns (seeds, frames) values, in the displayed unit."""
    return METRICS[metric][1] * np.array([run["images"][metric] for run in runs], float)


def _average_seeds(values: np.ndarray) -> Ratio:
    return Ratio(values.mean(0), np.ones(values.shape[1]))


def _format_scores(results: Results, columns: dict[str, tuple[str, int]]) -> str:
    def format_cell(runs: list[Json], metric: str) -> str:
        estimate = interval(_average_seeds(_get_metric_values(runs, metric)))
        return "{:.2f} [{:.1f}, {:.1f}]".format(*estimate)

    rows = [
        [get_row_label(row), *(format_cell(runs, metric) for metric in columns)]
        for row, runs in results.items()
        if columns.keys() <= runs[0]["images"].keys()
    ]
    return format_markdown_table(["Row", *(label for label, _ in columns.values())], rows)


def _format_orderings(results: Results) -> str:
    rows = []
    for metric, better, worse in ORDERINGS:
        if not {better, worse} <= results.keys():
            continue
        first, second = (_get_metric_values(results[row], metric) for row in (better, worse))
        estimate = paired_difference(_average_seeds(first), _average_seeds(second))
        seed_differences = (first - second).mean(1)
        gains = np.array([*estimate, *seed_differences]) * (1 if metric.startswith("under") else -1)
        rows.append(
            [
                f"{get_row_label(better)} beats {get_row_label(worse)}",
                METRICS[metric][0],
                "{:+.2f} [{:+.2f}, {:+.2f}]".format(*estimate),
                ", ".join(f"{difference:+.2f}" for difference in seed_differences),
                "held" if (gains > 0).all() else "reversed" if (gains < 0).all() else "unclear",
            ]
        )
    header = ["Expected", "Metric", "First minus second", "Per seed", "Result"]
    return format_markdown_table(header, rows)
