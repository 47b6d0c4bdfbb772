"""Scoring of flow, normals and uncertainty files written by any tool."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import Array
from natsort import natsorted
from tqdm.auto import tqdm

from flowunc.data.arrays import NpzArchive, convert_to_plane
from flowunc.data.formats import FLOW_SUFFIXES, MAP_KEYS, MAP_SUFFIXES, read_flow, read_map
from flowunc.data.normal_maps import is_normal_map, read_normals
from flowunc.errors import InputError
from flowunc.filesystem import as_path, index_directory_tree, is_remote
from flowunc.ops.camera import Axes
from flowunc.report.accumulator import ScoreAccumulator, format_name_list
from flowunc.report.result import Report, disambiguate_names
from flowunc.report.task_specs import (
    FLOW_SPEC,
    NORMALS_SPEC,
    TASK_SPECS,
    ImageScores,
    Maps,
    TaskSpec,
    flatten_and_pad,
)

type Directories = str | os.PathLike | Sequence[str | os.PathLike]
type FileIndex = dict[str, Path]  # By relative path without suffix.
type FieldReader = Callable[..., tuple[np.ndarray, np.ndarray]]  # Returns (field, valid mask).
_THREAD_COUNT = min(os.cpu_count() or 1, 4)
_CALIBRATED_MAP_NAMES = "expected_error", "radius_90"  # These have the unit of the error.


class _MethodFiles(NamedTuple):
    predictions: FileIndex
    uncertainties: FileIndex
    read_prediction: FieldReader


def score(
    flow: Directories,
    uncertainty: Directories = (),
    *,
    truth: str | os.PathLike,
    confidence: bool = False,
    partial: bool = False,
    task: Literal["flow", "normals"] | None = None,
    axes: Axes | Sequence[Axes] = "flowunc",
    truth_axes: Axes = "flowunc",
) -> Report:
    """Scores directories of prediction files, matched by relative path without suffix.

    Only a few files are in memory at a time.

    Args:
        flow: One or more directories of predicted flow or normals. The first is the baseline.
        uncertainty: For each of those, a directory of (H, W) maps in any unit, where larger values
            mean higher uncertainty. "expected_error" and "radius_90" in an .npz file must be in
            pixels, or for normals in degrees.
        truth: The directory of ground-truth flow or normals.
        confidence: Whether larger values in the maps mean lower uncertainty.
        partial: Whether to score the files present in all directories, instead of raising an
            error if the names differ.
        task: The type of the files. By default it is detected from the first ground-truth file.
        axes: The axis convention of the predicted normals, for all directories or one for each.
        truth_axes: The axis convention of the ground-truth normals.

    Returns:
        A report with one `Scores` per directory in `flow`.

    Raises:
        InputError: If the arguments, file names or shapes do not match, a file cannot be read, or
            a prediction has an invalid value at a labelled pixel.
    """
    directories, uncertainty_directories = _convert_to_paths(flow), _convert_to_paths(uncertainty)
    [target_directory] = _convert_to_paths(truth)
    if not directories or len(uncertainty_directories) not in (0, len(directories)):
        raise InputError(
            "expected at least one flow directory, and one uncertainty directory for each or none; "
            f"got {len(directories)} flow and {len(uncertainty_directories)} uncertainty"
        )
    spec = _resolve_task_spec(target_directory, task)
    conventions = _broadcast_axes(axes, len(directories))
    read_target, *readers = (
        _create_reader(spec, convention) for convention in (truth_axes, *conventions)
    )
    field_files = {
        directory: index_directory_tree(directory, spec.suffixes)
        for directory in [target_directory, *directories]
    }
    uncertainty_files = {
        directory: index_directory_tree(directory, MAP_SUFFIXES)
        for directory in uncertainty_directories
    }
    names, notes = _intersect_names([*field_files.items(), *uncertainty_files.items()], partial)
    methods = [
        _MethodFiles(field_files[directory], uncertainty_files.get(map_directory, {}), reader)
        for directory, map_directory, reader in itertools.zip_longest(
            directories, uncertainty_directories, readers
        )
    ]
    accumulators = [
        ScoreAccumulator(spec, str(target_directory), method_name)
        for method_name in disambiguate_names(list(map(str, directories)))
    ]

    def read_and_score(name: str) -> tuple[tuple[int, int], list[ImageScores]]:
        target_path = field_files[target_directory][name]
        size, method_maps = _read_image_maps(name, target_path, read_target, methods, confidence)
        return size, list(map(spec.score_image, method_maps))

    progress = tqdm(names, unit="image", disable=None, leave=False)
    for name, (size, results) in zip(progress, _map_in_threads(read_and_score, names), strict=True):
        for accumulator, method, image_scores in zip(accumulators, methods, results, strict=True):
            accumulator.add_image(
                name,
                size,
                image_scores,
                prediction_source=method.predictions[name],
                uncertainty_source=method.uncertainties.get(name),
            )
    return Report(spec, [accumulator.compute_scores() for accumulator in accumulators], notes)


def _convert_to_paths(directories: Directories) -> list[Path]:
    sources = [directories] if isinstance(directories, str | os.PathLike) else list(directories)
    for source in filter(is_remote, sources):
        raise InputError(f"{source}: score reads only local directories; copy it from the bucket")
    return list(map(as_path, sources))


def _resolve_task_spec(target_directory: Path, task_name: str | None) -> TaskSpec:
    if task_name not in (None, *TASK_SPECS):
        raise InputError(f"task must be 'flow', 'normals' or None, got {task_name!r}")
    if task_name:
        return TASK_SPECS[task_name]
    first_path = min(index_directory_tree(target_directory, FLOW_SUFFIXES).values())
    try:
        read_flow(first_path)  # Flow is tried first: a KITTI flow PNG also decodes to unit vectors.
    except InputError:
        return NORMALS_SPEC if is_normal_map(first_path) else FLOW_SPEC
    return FLOW_SPEC


def _broadcast_axes(axes: Axes | Sequence[Axes], directory_count: int) -> list[Axes]:
    conventions = [axes] if isinstance(axes, str) else list(axes)
    if len(conventions) not in (1, directory_count):
        raise InputError(
            f"axes must have one value, or one per directory ({directory_count}), got {conventions}"
        )
    return conventions * (directory_count // len(conventions))


def _create_reader(spec: TaskSpec, axes: Axes) -> FieldReader:
    if spec is FLOW_SPEC and axes != "flowunc":
        raise InputError(
            f"axes and truth_axes apply only to normals, got {axes!r} with ground-truth flow"
        )
    return read_flow if spec is FLOW_SPEC else functools.partial(read_normals, axes=axes)


def _intersect_names(
    indexes: list[tuple[Path, FileIndex]], partial: bool
) -> tuple[list[str], list[str]]:
    """Returns the names present in every directory, and a note for each incomplete directory."""
    name_sets = [set(index) for _, index in indexes]
    all_names, common_names = set.union(*name_sets), set.intersection(*name_sets)
    mismatches = [
        f"{directory} lacks {format_name_list(natsorted(missing_names))}"
        for directory, index in indexes
        if (missing_names := all_names - index.keys())
    ]
    if not common_names or (mismatches and not partial):
        hint = f"; --partial scores the {len(common_names)} that match" if common_names else ""
        raise InputError(f"the file names do not match: {'; '.join(mismatches)}{hint}")
    return natsorted(common_names), [f"Left out, since {mismatch}." for mismatch in mismatches]


def _map_in_threads(function: Callable[[str], Any], names: list[str]) -> Iterator[Any]:
    """Yields `map(function, names)`, with a bounded number of pending results to limit memory."""
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        pending: collections.deque[Future] = collections.deque()
        for name in names:
            pending.append(executor.submit(function, name))
            if len(pending) > _THREAD_COUNT:
                yield pending.popleft().result()
        yield from map(Future.result, pending)


def _read_image_maps(
    name: str,
    target_path: Path,
    read_target: FieldReader,
    methods: list[_MethodFiles],
    confidence: bool,
) -> tuple[tuple[int, int], list[Maps]]:
    """Returns an image's (H, W) and, for each method, its flattened labels and predictions."""
    target, valid_mask = read_target(target_path)
    height, width = valid_mask.shape

    def validate_and_flatten(path: Path, array: np.ndarray, shape: tuple[int, ...]) -> Array:
        if array.shape != shape:
            raise InputError(
                f"{path}: has shape {array.shape}; expected {shape} to match {target_path}"
            )
        return flatten_and_pad(array)

    label_maps = {"ground_truth": flatten_and_pad(target), "valid": flatten_and_pad(valid_mask)}
    method_maps = []
    for predictions, uncertainties, read_prediction in methods:
        path = uncertainties.get(name)
        uncertainty_maps, used_keys = _read_uncertainty_maps(path, confidence) if path else ({}, [])
        ignore = used_keys if path and path.samefile(predictions[name]) else []
        field, predicted_mask = read_prediction(predictions[name], ignore=ignore)
        if not predicted_mask.all():
            field[~predicted_mask] = np.nan  # The reader's fill value must not be scored.
        maps = label_maps | {"mean": validate_and_flatten(predictions[name], field, target.shape)}
        if path:
            maps |= {
                key: validate_and_flatten(path, values, valid_mask.shape)
                for key, values in uncertainty_maps.items()
            }
        method_maps.append(maps)
    return (height, width), method_maps


def _read_uncertainty_maps(path: Path, confidence: bool) -> tuple[dict[str, np.ndarray], list[str]]:
    """Returns the maps, with NaN where the file masks them, and their keys in an .npz file."""
    if path.suffix.lower() != ".npz":
        return {"uncertainty": -read_map(path) if confidence else read_map(path)}, []
    archive = NpzArchive(path)
    keys = {key: key for key in _CALIBRATED_MAP_NAMES if key in archive.shapes}
    if keys and confidence:
        raise InputError(
            f"{path}: contains {' and '.join(keys)}, which is not a confidence; omit --confidence"
        )
    if "expected_error" not in keys:
        keys["uncertainty"] = archive.find_key(MAP_KEYS, rank=2)
    maps = {
        name: convert_to_plane(path, archive[key], keep_float16=True) for name, key in keys.items()
    }
    for values in maps.values():
        if (mask := archive.read_mask(values.shape)) is not None:
            values[~mask] = np.nan
    return {name: -x if confidence else x for name, x in maps.items()}, list(keys.values())
