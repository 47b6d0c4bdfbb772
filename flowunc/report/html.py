"""Rendering of formatted tables, plots and example images as self-contained HTML."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flowunc.data.images import encode_image
from flowunc.metrics import LEVELS
from flowunc.report.accumulator import Scores
from flowunc.report.task_specs import Column, TaskSpec

# Okabe and Ito's palette, which is distinguishable with colour vision deficiency.
_SERIES_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"


class Cell(NamedTuple):
    """A formatted score and its confidence interval."""

    value: str
    interval: str
    is_significant: bool


class Table(NamedTuple):
    """One row per score, with one cell per method."""

    title: str
    method_names: list[str]
    rows: list[tuple[Column, list[Cell]]]


class DatasetSection(NamedTuple):
    """One dataset's tables, and each method's `Scores` for the notes, plots and examples."""

    name: str
    method_scores: list[Scores]
    task_tables: list[Table]
    uncertainty_tables: list[Table]
    difference_table: Table | None


def render_html(
    spec: TaskSpec,
    sections: Sequence[DatasetSection],
    *,
    conventions: str,
    notes: Sequence[str],
    standalone: bool,
) -> str:
    """Renders a complete document or, unless `standalone`, a fragment with scoped styles."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("flowunc.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template("page.html" if standalone else "report.html").render(
        spec=spec,
        sections=sections,
        conventions=conventions,
        notes=notes,
        get_series_colour=get_series_colour,
        render_plots=_render_plots,
        render_example=lambda example: encode_image(spec.draw_image(example.maps), ".jpg"),
    )


def get_series_colour(index: int) -> str:
    """Returns the hexadecimal colour of a plot's series number `index`."""
    return _SERIES_COLOURS[index % len(_SERIES_COLOURS)]


def _render_plots(method_scores: list[Scores]) -> dict[str, bytes]:
    """Renders PNG plots by caption. They have no legend: the template writes one as text."""
    plots: dict[str, Figure] = {}

    def get_axes(caption: str, x_label: str, y_label: str) -> Axes:
        if caption not in plots:
            plots[caption] = Figure((4, 3.1), dpi=180, layout="constrained")
            new_axes = plots[caption].add_subplot(xlabel=x_label, ylabel=y_label, xlim=(0, 1))
            new_axes.spines[["top", "right"]].set_visible(False)
            new_axes.grid(color="0.92")
        return plots[caption].axes[0]

    for index, scores in enumerate(method_scores):
        curves, colour = scores.curves, get_series_colour(index)
        if "sparsification" in curves:
            curve, oracle = curves["sparsification"], curves["oracle"]
            fractions, x_label = np.arange(len(curve)) / len(curve), "Fraction of pixels removed"
            caption = "The error after removing the most uncertain pixels. Dashed: the oracle."
            curve_axes = get_axes(caption, x_label, "Mean error, normalised")
            curve_axes.plot(fractions, curve, colour)
            curve_axes.plot(fractions, oracle, colour, linestyle="--", linewidth=1)
            caption = "The difference from the oracle. Its area is the AUSE."
            error_axes = get_axes(caption, x_label, "Sparsification error")
            error_axes.plot(fractions, curve - oracle, colour)
        if "coverage" in curves:
            caption = "Calibration. Below the diagonal, the radii are too small."
            coverage_axes = get_axes(caption, "Predicted probability", "Observed coverage")
            coverage_axes.plot([0, 1], [0, 1], color="0.6", linestyle=":", zorder=1)
            coverage_axes.plot(LEVELS, curves["coverage"], colour, marker=".")
    return {caption: _encode_png(plot) for caption, plot in plots.items()}


def _encode_png(plot: Figure) -> bytes:
    plot.axes[0].set_ylim(bottom=0)
    plot.savefig(buffer := io.BytesIO(), format="png", metadata={"Software": None})
    return buffer.getvalue()
