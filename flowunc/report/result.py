"""The result of an evaluation, and its text, JSON and HTML forms."""

import collections
import dataclasses
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from flowunc.filesystem import write_bytes
from flowunc.metrics import LEVELS, Estimate, paired_difference
from flowunc.report.accumulator import Scores
from flowunc.report.task_specs import UNCERTAINTY_COLUMNS, Column, TaskSpec

if TYPE_CHECKING:  # The module imports Matplotlib, which is slow.
    from flowunc.report.html import DatasetSection, Table

_CONVENTIONS = (
    "A per-image score is the mean of the images' own scores; a pooled one counts all labelled "
    "pixels alike. Unless marked otherwise, AUSE, AUSC and AURG use the mean error, normalised. "
    "All take 100 steps, with ties averaged. Pooled ones and the median take values within 0.05% "
    "of each other as tied. Intervals hold 95% of 2,000 resamples of the images, and are too "
    "narrow if the images come from a few clips."
)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The scores of each method on each dataset. It prints as a table, or as HTML in a notebook.

    Attributes:
        task: The specification of the scored task. Its `name` is "flow" or "normals".
        scores: One `Scores` per dataset and method. A dataset's first method is its baseline.
        notes: Warnings that apply to the whole report.
    """

    task: TaskSpec
    scores: list[Scores]
    notes: Sequence[str] = ()

    def differences(self, scores: Scores) -> dict[str, Estimate]:
        """Computes a method's paired differences from the first method on the same dataset.

        Args:
            scores: An element of `self.scores`.

        Returns:
            By key, each score minus the first method's, with a 95% paired bootstrap interval.
            It is empty for the first method.
        """
        baseline = self._group_by_dataset()[scores.data][0]
        return {
            key: paired_difference(ratio, baseline.ratios[key])
            for key, ratio in scores.ratios.items()
            if key in baseline.ratios and scores is not baseline
        }

    def table(self) -> str:
        """Formats the primary scores and their 95% confidence intervals as text.

        Returns:
            A table with one row per dataset and method, followed by the notes.
        """
        columns = self._select_primary_columns(self.scores)
        rows = [
            ["", *(column.label for column in columns)],
            ["", *(column.averaging for column in columns)],
        ]
        headings = {}
        for dataset_name, method_scores in self._group_by_dataset().items():
            image_count = len(method_scores[0].names)
            headings[len(rows)] = f"{dataset_name}: {image_count} image{'s' * (image_count > 1)}\n"
            for scores in method_scores:
                estimates_by_label = {
                    scores.method: scores.estimates,
                    "  minus first": self.differences(scores),
                }
                rows += [
                    [f"  {label}", *_format_text_cells(columns, estimates)]
                    for label, estimates in estimates_by_label.items()
                    if estimates
                ]
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        lines = [
            headings.get(index, "") + "  ".join(map(str.ljust, row, widths)).rstrip()
            for index, row in enumerate(rows)
        ]
        method_notes = [
            f"{scores.method} on {scores.data}. {note}"
            for scores in self.scores
            for note in scores.notes
        ]
        return _escape_surrogates("\n".join([*lines, *self._list_notes(), *method_notes]))

    def to_dict(self) -> dict[str, Any]:
        """Converts everything except the example images to JSON-compatible values.

        Returns:
            The content of report.json. Rates are fractions in 0..1, and None means undefined.
        """

        def serialize_scores(scores: Scores) -> dict[str, Any]:
            with np.errstate(invalid="ignore", divide="ignore"):
                per_image = {
                    key: ratio.compute_metric(*ratio) for key, ratio in scores.ratios.items()
                }
            return {
                "data": scores.data,
                "method": scores.method,
                "calibration_status": scores.calibration_status,
                "scores": scores.estimates,
                "minus_first": self.differences(scores),
                "curves": scores.curves,
                "images": {"name": scores.names, **per_image},
                "notes": scores.notes,
            }

        return _convert_to_json_value(
            {
                "task": self.task.name,
                "conventions": _CONVENTIONS,
                "coverage_levels": LEVELS,
                "notes": list(self.notes),
                "results": list(map(serialize_scores, self.scores)),
            }
        )

    def to_html(self) -> str:
        """Renders all tables, the plots and the best and worst images as one HTML document.

        Returns:
            The content of report.html. It references no other file and contains no script.
        """
        return self._render_html(standalone=True)

    def save(self, folder: str | os.PathLike) -> None:
        """Writes report.json and report.html, replacing any existing ones.

        Args:
            folder: The output directory. It is created if necessary.
        """
        write_bytes(Path(folder, "report.json"), json.dumps(self.to_dict(), indent=1).encode())
        write_bytes(Path(folder, "report.html"), self.to_html().encode())

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return self._render_html(standalone=False)

    def _list_notes(self) -> list[str]:
        """Returns the report's notes, preceded by each model's calibration status."""
        statuses = {scores.method: scores.calibration_status for scores in self.scores}
        entries = [
            f"{method}: {status.replace('_', ' ')}" for method, status in statuses.items() if status
        ]
        return [f"Calibration status of {'; '.join(entries)}."] * bool(entries) + [*self.notes]

    def _group_by_dataset(self) -> dict[str, list[Scores]]:
        groups: dict[str, list[Scores]] = {}
        for scores in self.scores:
            groups.setdefault(scores.data, []).append(scores)
        return groups

    def _select_columns(self, method_scores: list[Scores]) -> dict[str, list[Column]]:
        """Returns, by table title, the columns in which at least one method has a value."""
        defined_keys = {
            key
            for scores in method_scores
            for key, estimate in scores.estimates.items()
            if not math.isnan(estimate.value)
        }
        task_columns = {
            "Accuracy": self.task.accuracy_columns,
            "Ranking, not normalised": self.task.ranking_columns,
        }
        return {
            title: defined_columns
            for title, columns in (task_columns | UNCERTAINTY_COLUMNS).items()
            if (defined_columns := [column for column in columns if column.key in defined_keys])
        }

    def _select_primary_columns(self, method_scores: list[Scores]) -> list[Column]:
        column_groups = self._select_columns(method_scores).values()
        return [column for columns in column_groups for column in columns if column.primary]

    def _render_html(self, *, standalone: bool) -> str:
        from flowunc.report.html import render_html

        sections = [self._build_html_section(group) for group in self._group_by_dataset().values()]
        return _escape_surrogates(
            render_html(
                self.task,
                sections,
                conventions=_CONVENTIONS,
                notes=self._list_notes(),
                standalone=standalone,
            )
        )

    def _build_html_section(self, method_scores: list[Scores]) -> "DatasetSection":
        from flowunc.report.html import DatasetSection

        estimates = [(scores.method, scores.estimates) for scores in method_scores]
        tables = [
            _build_html_table(title, columns, estimates)
            for title, columns in self._select_columns(method_scores).items()
        ]
        baseline, *others = method_scores
        difference_table = None
        if others:
            difference_table = _build_html_table(
                f"Minus {baseline.method}",
                self._select_primary_columns(method_scores),
                [(scores.method, self.differences(scores)) for scores in others],
                mark_significant=True,
            )
        return DatasetSection(
            name=baseline.data,
            method_scores=method_scores,
            task_tables=[table for table in tables if table.title not in UNCERTAINTY_COLUMNS],
            uncertainty_tables=[table for table in tables if table.title in UNCERTAINTY_COLUMNS],
            difference_table=difference_table,
        )


def disambiguate_names(names: Sequence[str]) -> list[str]:
    """Appends " #N", the position from 1, to each method or dataset name that is not unique."""
    counts = collections.Counter(names)
    return [
        f"{name} #{position}" if counts[name] > 1 else name
        for position, name in enumerate(names, 1)
    ]


def _build_html_table(
    title: str,
    columns: list[Column],
    method_estimates: list[tuple[str, dict[str, Estimate]]],
    *,
    mark_significant: bool = False,
) -> "Table":
    from flowunc.report.html import Cell, Table

    def build_cell(column: Column, estimate: Estimate | None) -> Cell:
        excludes_zero = estimate is not None and (estimate.low > 0 or estimate.high < 0)
        return Cell(*_format_estimate(column, estimate), mark_significant and excludes_zero)

    rows = [
        (
            column,
            [build_cell(column, estimates.get(column.key)) for _, estimates in method_estimates],
        )
        for column in columns
    ]
    return Table(title, [name for name, _ in method_estimates], rows)


def _format_text_cells(columns: list[Column], estimates: dict[str, Estimate]) -> list[str]:
    return [" ".join(_format_estimate(column, estimates.get(column.key))) for column in columns]


def _format_estimate(column: Column, estimate: Estimate | None) -> tuple[str, str]:
    """Formats a value and its interval."""

    def format_number(value: float) -> str:
        return f"{100 * value:.1f}" if column.percent else f"{value:.3f}"

    if estimate is None or math.isnan(estimate.value):
        return "-", ""
    value, low, high = estimate
    interval = "" if math.isnan(low) else f"[{format_number(low)}, {format_number(high)}]"
    return format_number(value) + "%" * column.percent, interval


def _escape_surrogates(text: str) -> str:
    """File names that are not valid UTF-8 decode to lone surrogates, which cannot be encoded."""
    return text.encode(errors="backslashreplace").decode()


def _convert_to_json_value(value: Any) -> Any:
    match value:
        case Estimate():
            return _convert_to_json_value(value._asdict())
        case dict():
            return {key: _convert_to_json_value(item) for key, item in value.items()}
        case list() | np.ndarray():
            return [_convert_to_json_value(item) for item in value]
        case float():
            return float(value) if math.isfinite(value) else None
    return value
