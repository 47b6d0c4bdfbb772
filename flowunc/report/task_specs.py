"""What a report measures, tabulates and draws for one image of each task.

The scoring functions take `Maps`: per-pixel arrays by name, each from `flatten_and_pad`.

    mean, ground_truth, valid    always present
    image, occluded              if the dataset has them
    uncertainty                  in an unknown unit, so only its ranking is scored
    expected_error, radius_90    in the unit of the error: pixels or degrees
    probability, log_prob        the error's cumulative probability, and the label's log density
    oracle_epe, member_variance  for a flow prediction that has members
    error                        added by `TaskSpec.score_image`
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowunc import metrics, tasks
from flowunc.data.formats import FLOW_SUFFIXES
from flowunc.data.normal_maps import NORMALS_SUFFIXES
from flowunc.distributions import Direction, Point
from flowunc.metrics import Estimate, Ratio
from flowunc.metrics.accuracy import ANGLE_THRESHOLDS, format_threshold_key
from flowunc.ops.backend import allocate_aligned_array
from flowunc.report import panels
from flowunc.report.colours import flow_scale

type Maps = dict[str, Any]


class ImageScores(NamedTuple):
    """The scores of one method on one image.

    Attributes:
        maps: The scored maps, including "error".
        scores: Each score's total and weight, by its JSON key.
        curves: "sparsification", "oracle" and "coverage", where the maps define them.
        invalid_flags: For each checked map, whether a labelled pixel has an invalid value.
    """

    maps: Maps
    scores: dict[str, Ratio]
    curves: dict[str, Array]
    invalid_flags: dict[str, Array]


class Column(NamedTuple):
    """How a score is displayed. Tables omit the columns in which no method has a value."""

    key: str
    label: str
    averaging: str
    percent: bool = False
    primary: bool = False  # Whether it appears in the text table and in the paired differences.


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    """The parts of a report that differ between optical flow and surface normals.

    Attributes:
        name: The task's key in `flowunc.tasks.TASKS`.
        title: The task's name in a heading.
        point_class: The distribution that wraps a prediction without uncertainty.
        suffixes: The suffixes of prediction and ground-truth files.
        accuracy_columns: The accuracy scores. The first orders the images from best to worst.
        score_image: Scores one image's flattened maps.
        draw_image: Visualises one image's (H, W, ...) maps.
        ranking_options: The arguments of each additional, unnormalised sparsification, by name.
        ranking_columns: The areas of those sparsification curves.
        list_warnings: Returns notes about suspicious scores of one method.
    """

    name: str
    title: str
    point_class: type[Point]
    suffixes: tuple[str, ...]
    accuracy_columns: tuple[Column, ...]
    score_image: Callable[[Maps], ImageScores]
    draw_image: Callable[[Maps], np.ndarray]
    ranking_options: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    ranking_columns: tuple[Column, ...] = ()
    list_warnings: Callable[[dict[str, Estimate]], list[str]] = lambda _: []


# Both tasks

INVALID_VALUE_MESSAGES = {
    "error": "no finite prediction",
    "uncertainty": "an uncertainty of NaN",
    "expected_error": "an expected error that is negative or not finite",
    "radius_90": "a 90% radius that is negative or not finite",
    "probability": "a probability of NaN",
    "log_prob": "a likelihood of NaN",
}
UNCERTAINTY_COLUMNS = {
    "Ranking": (
        Column("ause_per_image", "AUSE", "per image", primary=True),
        Column("ausc_per_image", "AUSC", "per image"),
        Column("aurg_per_image", "AURG", "per image"),
        Column("ause_pooled", "AUSE", "pooled"),
    ),
    "Calibration": (
        Column("nll_per_image", "NLL (nats)", "per image", primary=True),
        Column("coverage_50_per_image", "In 50% radius", "per image", percent=True),
        Column("coverage_90_per_image", "In 90% radius", "per image", percent=True, primary=True),
        Column("calibration_error_per_image", "Coverage error", "per image", percent=True),
        Column("calibration_error_of_mean", "Coverage error", "of the mean curve", percent=True),
        Column("expected_over_actual", "Expected / actual error", "ratio of per-image means"),
    ),
}


def flatten_and_pad(array: Any) -> Array:
    """Reshapes (H, W, ...) to (1, P, ...), zero-padding P to a bucket size to limit compilation."""
    array = np.asarray(array)
    pixel_count, channel_shape = array.shape[0] * array.shape[1], array.shape[2:]
    multiple = max(2**14, 2 ** (pixel_count.bit_length() - 4))
    row = allocate_aligned_array(
        (1, -(-pixel_count // multiple) * multiple, *channel_shape), array.dtype
    )
    row[0, :pixel_count], row[0, pixel_count:] = array.reshape(pixel_count, *channel_shape), 0
    return jax.device_put(row, may_alias=True)


def get_ranking_map(maps: Maps) -> Array:
    """Returns the map that ranks the pixels, or else the error: a pool's median needs some key."""
    return next(maps[key] for key in ("uncertainty", "expected_error", "error") if key in maps)


def _add_uncertainty_scores(maps: Maps, accuracy_scores: dict[str, Ratio]) -> ImageScores:
    results = _compute_uncertainty_scores(
        {key: maps[key] for key in ("valid", *INVALID_VALUE_MESSAGES) if key in maps}
    )
    accuracy_scores, (scores, curves, invalid_flags) = jax.tree.map(
        np.asarray, (accuracy_scores, results)
    )
    return ImageScores(maps, accuracy_scores | scores, curves, invalid_flags)


@jax.jit
def _compute_uncertainty_scores(
    maps: Maps,
) -> tuple[dict[str, Ratio], dict[str, Array], dict[str, Array]]:
    error, valid_mask = maps["error"], maps["valid"]
    scores: dict[str, Ratio] = {}
    curves: dict[str, Array] = {}

    def compute_mean(values: Array) -> Ratio:
        return metrics.masked(values, valid_mask).per_image()

    if "uncertainty" in maps or "expected_error" in maps:
        sparsification = metrics.sparsification(error, get_ranking_map(maps), valid_mask)
        curves |= {"sparsification": sparsification.curve, "oracle": sparsification.oracle}
        for area in "ause", "ausc", "aurg":
            scores[f"{area}_per_image"] = Ratio(getattr(sparsification, area), 1)
    if "expected_error" in maps:
        expected_error = compute_mean(maps["expected_error"])
        scores["expected_over_actual"] = Ratio(expected_error.total, compute_mean(error).total)
    if "radius_90" in maps:
        scores["coverage_90_per_image"] = compute_mean(error <= maps["radius_90"])
    if "probability" in maps:
        curves["coverage"] = curve = metrics.coverage(maps["probability"], valid_mask)
        for level in 50, 90:
            coverage = curve[metrics.LEVELS.tolist().index(level / 100)]
            scores[f"coverage_{level}_per_image"] = Ratio(coverage, 1)
        scores["calibration_error_per_image"] = Ratio(metrics.calibration_error(curve), 1)
        scores["nll_per_image"] = compute_mean(-maps["log_prob"])

    def has_invalid_value(name: str) -> Array:
        values, is_distance = maps[name], name in ("error", "expected_error", "radius_90")
        in_range = (values >= 0) & (values < np.inf) if is_distance else ~jnp.isnan(values)
        return (valid_mask & ~in_range).any()

    return (
        scores,
        curves,
        {name: has_invalid_value(name) for name in INVALID_VALUE_MESSAGES if name in maps},
    )


# Optical flow

_FLOW_COLUMNS = (
    Column("epe_per_image", "EPE (px)", "per image", primary=True),
    Column("epe_pooled", "EPE (px)", "pooled"),
    Column("median_error_pooled", "Median (px)", "pooled"),
    Column("fl_all_pooled", "Fl-all", "pooled", percent=True, primary=True),
    Column("fl_visible_pooled", "Fl, visible", "pooled", percent=True),
    Column("over_1px_per_image", "1 px or over", "per image", percent=True),
    Column("over_3px_pooled", "Over 3 px", "pooled", percent=True),
    Column("under_1px_pooled", "Under 1 px", "pooled", percent=True),
    Column("under_3px_pooled", "Under 3 px", "pooled", percent=True),
    Column("under_5px_pooled", "Under 5 px", "pooled", percent=True),
    Column("epe_visible_pooled", "EPE, visible (px)", "pooled"),
    Column("epe_occluded_pooled", "EPE, occluded (px)", "pooled"),
    Column("epe_speed_0_10_pooled", "EPE, speed under 10 (px)", "pooled"),
    Column("epe_speed_10_40_pooled", "EPE, speed 10 to 40 (px)", "pooled"),
    Column("epe_speed_40_up_pooled", "EPE, speed 40 or over (px)", "pooled"),
    Column("oracle_epe_per_image", "Oracle EPE (px)", "per image", primary=True),
    Column("member_variance_per_image", "Member variance (px^2)", "per image", primary=True),
)
_MEMBER_MAP_NAMES = "oracle_epe", "member_variance"


def _score_flow(maps: Maps) -> ImageScores:
    error, scores = _compute_flow_accuracy(
        *map(maps.get, ("mean", "ground_truth", "valid", "occluded"))
    )
    scores |= _compute_image_means(
        {name: maps[name] for name in _MEMBER_MAP_NAMES if name in maps}, maps["valid"]
    )
    return _add_uncertainty_scores(maps | {"error": error}, scores)


@jax.jit
def _compute_flow_accuracy(
    flow: Array, target: Array, *masks: Any
) -> tuple[Array, dict[str, Ratio]]:
    return metrics.endpoint_error(flow, target), metrics.flow_accuracy(flow, target, *masks)


@jax.jit
def _compute_image_means(maps: Maps, valid_mask: Array) -> dict[str, Ratio]:
    return {
        f"{name}_per_image": metrics.masked(values, valid_mask).per_image()
        for name, values in maps.items()
    }


def _draw_flow_comparison(maps: Maps) -> np.ndarray:
    scale = flow_scale(np.where(maps["valid"][..., None], maps["ground_truth"], 0))
    draw_flow = functools.partial(panels.flow_panel, scale=scale)
    return panels.draw_comparison(maps, draw_flow, "flow", panels.error_panel, "px")


FLOW_SPEC = TaskSpec(
    name=tasks.FLOW.name,
    title="Optical flow",
    point_class=Point,
    suffixes=FLOW_SUFFIXES,
    accuracy_columns=_FLOW_COLUMNS,
    score_image=_score_flow,
    draw_image=_draw_flow_comparison,
)


# Surface normals

_NORMALS_COLUMNS = (
    Column("mean_error_per_image", "Mean (deg)", "per image"),
    Column("mean_error_pooled", "Mean (deg)", "pooled", primary=True),
    Column("median_error_pooled", "Median (deg)", "pooled", primary=True),
    Column("rmse_pooled", "RMSE (deg)", "pooled"),
    *(
        Column(
            format_threshold_key(threshold),
            f"Under {threshold:g} deg",
            "pooled",
            percent=True,
            primary=threshold == 11.25,
        )
        for threshold in ANGLE_THRESHOLDS
    ),
)
# The three sparsification metrics of Bae et al. The paper does not say whether it pools the
# images, so both the pooled and the per-image areas are reported.
_NORMALS_RANKING_OPTIONS: dict[str, dict[str, Any]] = {
    "mean": {"metric": "mean"},
    "rmse": {"metric": "rmse"},
    "11_25": {"metric": "outliers", "threshold": 11.25},
}
_NORMALS_RANKING_LABELS = "mean (deg)", "RMSE (deg)", "11.25 deg or over"
_NORMALS_RANKING_COLUMNS = tuple(
    Column(
        f"{area}_{name}_{averaging}",
        f"{area.upper()}, {label}",
        averaging.replace("_", " "),
        percent=name == "11_25",
    )
    for averaging in ("pooled", "per_image")
    for area in ("ausc", "ause")
    for name, label in zip(_NORMALS_RANKING_OPTIONS, _NORMALS_RANKING_LABELS, strict=True)
)


def _score_normals(maps: Maps) -> ImageScores:
    error, scores = _compute_normals_accuracy(maps["mean"], maps["ground_truth"], maps["valid"])
    if "uncertainty" in maps or "expected_error" in maps:
        scores |= _compute_normals_ranking(error, get_ranking_map(maps), maps["valid"])
    return _add_uncertainty_scores(maps | {"error": error}, scores)


@jax.jit
def _compute_normals_accuracy(
    normals: Array, target: Array, valid_mask: Array
) -> tuple[Array, dict[str, Ratio]]:
    scores = metrics.normal_accuracy(normals, target, valid_mask)
    for index, axis in enumerate("xyz"):
        product = normals[..., index] * target[..., index]
        signed_sum, absolute_sum = (
            metrics.masked(values, valid_mask).total for values in (product, jnp.abs(product))
        )
        scores[f"agreement_{axis}_pooled"] = Ratio(signed_sum, absolute_sum)
    return metrics.angular_error(normals, target), scores


@jax.jit
def _compute_normals_ranking(
    error: Array, uncertainty: Array, valid_mask: Array
) -> dict[str, Ratio]:
    scores = {}
    for name, options in _NORMALS_RANKING_OPTIONS.items():
        areas = metrics.sparsification(error, uncertainty, valid_mask, normalise=False, **options)
        scores[f"ausc_{name}_per_image"] = Ratio(areas.ausc, 1)
        scores[f"ause_{name}_per_image"] = Ratio(areas.ause, 1)
    return scores


def _detect_flipped_axes(estimates: dict[str, Estimate]) -> list[str]:
    """Warns of a mismatched axis convention, which would otherwise resemble an inaccurate model."""
    flipped = [axis for axis in "xyz" if estimates[f"agreement_{axis}_pooled"].value < -0.5]
    note = f"The sign of {' and '.join(flipped)} is mostly opposite to the truth's: check the axes."
    return [note] if flipped else []


def _draw_normals_comparison(maps: Maps) -> np.ndarray:
    return panels.draw_comparison(
        maps, panels.draw_normals_panel, "normals", panels.draw_angle_panel, "deg"
    )


NORMALS_SPEC = TaskSpec(
    name=tasks.NORMALS.name,
    title="Surface normals",
    point_class=Direction,
    suffixes=NORMALS_SUFFIXES,
    accuracy_columns=_NORMALS_COLUMNS,
    score_image=_score_normals,
    draw_image=_draw_normals_comparison,
    ranking_options=_NORMALS_RANKING_OPTIONS,
    ranking_columns=_NORMALS_RANKING_COLUMNS,
    list_warnings=_detect_flipped_axes,
)

TASK_SPECS = {spec.name: spec for spec in (FLOW_SPEC, NORMALS_SPEC)}
