"""Accumulation of one method's per-image scores over one dataset, for either task."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from flowunc import metrics
from flowunc.errors import InputError
from flowunc.metrics import Estimate, Ratio
from flowunc.report.task_specs import (
    INVALID_VALUE_MESSAGES,
    ImageScores,
    Maps,
    TaskSpec,
    get_ranking_map,
)

_EXAMPLE_COUNT = 2  # The number of best images to retain, and also of worst images.
_MAX_THUMBNAIL_SIDE = 640


class ScoredImage(NamedTuple):
    """An image's name, its mean error, and (H, W, ...) thumbnails of its maps."""

    name: str
    mean_error: float
    maps: Maps


@dataclasses.dataclass(frozen=True)
class Scores:
    """One method's results on one dataset.

    Attributes:
        data: The dataset's name, followed by the subset's if there is one.
        method: The name of the model or of the prediction directory.
        names: The names of the N scored images.
        estimates: Each score with its 95% confidence interval, if it has one.
        ratios: Each score's (N,) totals and weights, in the order of `names`.
        curves: The "sparsification", "oracle" and "coverage" curves, averaged over the images.
        examples: The best and the worst images, in order of increasing error.
        notes: Warnings about excluded images and suspicious scores.
        calibration_status: The model's, or None for a function or for files.
    """

    data: str
    method: str
    names: list[str]
    estimates: dict[str, Estimate]
    ratios: dict[str, Ratio]
    curves: dict[str, np.ndarray]
    examples: list[ScoredImage]
    notes: list[str]
    calibration_status: str | None = None


class ScoreAccumulator:
    """Stores a few scalars per image, fixed-size histograms, and thumbnails of a few examples."""

    def __init__(
        self,
        spec: TaskSpec,
        dataset_name: str,
        method_name: str,
        calibration_status: str | None = None,
    ) -> None:
        self._calibration_status = calibration_status
        self._spec, self._dataset_name, self._method_name = spec, dataset_name, method_name
        self._pools = {"mean": metrics.Pool()}
        self._image_names: list[str] = []
        self._map_names: set[str] = set()  # Those of the first image, which all must have.
        self._ratio_rows: dict[str, dict[int, tuple[float, float]]] = {}  # By key, then by image.
        self._ratio_types: dict[str, type[Ratio]] = {}
        self._curve_sums: dict[str, np.ndarray] = {}
        self._examples: list[ScoredImage] = []
        self._unlabelled_names: list[str] = []
        self._zero_error_names: list[str] = []

    def add_image(
        self,
        name: str,
        size: tuple[int, int],
        image_scores: ImageScores,
        *,
        prediction_source: object,
        uncertainty_source: object,
    ) -> None:
        """Adds the scores of an image of `size` (H, W). The two sources are named in errors.

        Raises:
            InputError: If a labelled pixel has an invalid value, or if the image has different
                uncertainty maps from the first image.
        """
        maps, scores, curves, invalid_flags = image_scores
        if not np.asarray(maps["valid"]).any():
            self._unlabelled_names.append(name)
            return
        for key, message in INVALID_VALUE_MESSAGES.items():
            if invalid_flags.get(key):
                source = prediction_source if key == "error" else uncertainty_source
                raise InputError(f"{source}: some labelled pixels have {message}")
        self._map_names = self._map_names or set(invalid_flags)
        if mismatched_names := sorted(self._map_names ^ invalid_flags.keys()):
            raise InputError(
                f"{uncertainty_source}: only some images have {' or '.join(mismatched_names)}; "
                "every image must have the same maps"
            )

        for key, options in self._spec.ranking_options.items():
            if key not in self._pools and "sparsification" in curves:
                self._pools[key] = metrics.Pool(**options)
        for pool in self._pools.values():
            pool.add(maps["error"], get_ranking_map(maps), maps["valid"])
        self._ratio_types |= {key: type(ratio) for key, ratio in scores.items()}
        image_index = len(self._image_names)
        for key, (total, weight) in scores.items():
            self._ratio_rows.setdefault(key, {})[image_index] = float(total), float(weight)
        for key, curve in curves.items():
            self._curve_sums[key] = self._curve_sums.get(key, 0) + np.asarray(curve, np.float64)
        self._image_names.append(name)
        mean_error = float(scores[self._spec.accuracy_columns[0].key].total)
        if mean_error == 0:
            self._zero_error_names.append(name)
        self._update_examples(ScoredImage(name, mean_error, maps), size)

    def _update_examples(self, candidate: ScoredImage, size: tuple[int, int]) -> None:
        """Retains `candidate` if it is among the best or the worst images so far."""
        examples, stride = self._examples, -(-max(size) // _MAX_THUMBNAIL_SIDE)
        is_full = len(examples) == 2 * _EXAMPLE_COUNT
        if is_full and (
            examples[_EXAMPLE_COUNT - 1].mean_error
            <= candidate.mean_error
            <= examples[_EXAMPLE_COUNT].mean_error
        ):
            return

        def create_thumbnail(row: Any) -> np.ndarray:
            pixels = np.asarray(row)[0, : size[0] * size[1]]
            return pixels.reshape(*size, *pixels.shape[1:])[::stride, ::stride].copy()

        examples.append(candidate._replace(maps=jax.tree.map(create_thumbnail, candidate.maps)))
        examples.sort(key=lambda example: example.mean_error)
        del examples[_EXAMPLE_COUNT:-_EXAMPLE_COUNT]

    def compute_scores(self) -> Scores:
        """Aggregates the added images.

        Raises:
            InputError: If no image had a labelled pixel.
        """
        image_count = len(self._image_names)
        if not image_count:
            raise InputError(f"{self._dataset_name}: no image has a labelled pixel")
        ratios = {
            key: self._ratio_types[key](
                *np.array([rows.get(index, (0, 0)) for index in range(image_count)]).T
            )
            for key, rows in self._ratio_rows.items()
        }
        estimates = {key: metrics.interval(ratio) for key, ratio in ratios.items()}
        pool = self._pools["mean"]
        estimates["median_error_pooled"] = Estimate(pool.median())
        curves = {key: total / image_count for key, total in self._curve_sums.items()}
        notes = [
            f"{description}: {format_name_list(names)}."
            for description, names in [
                ("Left out, with no labelled pixel", self._unlabelled_names),
                (
                    "With no error at all, and so an AUSE of 0",
                    self._zero_error_names if curves else [],
                ),
            ]
            if names
        ]
        if "sparsification" in curves:
            estimates["ause_pooled"] = Estimate(float(pool.sparsification().ause))
            if (tie_fraction := pool.compute_largest_tie_fraction()) > 0.05:
                notes.append(f"In the pooled AUSE, {tie_fraction:.0%} of the pixels count as tied.")
            for key in self._spec.ranking_options:
                areas = self._pools[key].sparsification(normalise=False)
                estimates[f"ausc_{key}_pooled"] = Estimate(float(areas.ausc))
                estimates[f"ause_{key}_pooled"] = Estimate(float(areas.ause))
        if "coverage" in curves:
            calibration_error = metrics.calibration_error(curves["coverage"])
            estimates["calibration_error_of_mean"] = Estimate(float(calibration_error))
        notes += self._spec.list_warnings(estimates)
        return Scores(
            self._dataset_name,
            self._method_name,
            self._image_names,
            estimates,
            ratios,
            curves,
            self._examples,
            notes,
            self._calibration_status,
        )


def format_name_list(names: Sequence[str], max_count: int = 5) -> str:
    """Joins up to `max_count` names, followed by the number of omitted ones."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
