"""Opening a directory as a dataset: detect the layout, list the examples and filter them."""

import dataclasses
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from flowunc.data.datasets.base import Dataset, Example, enter_doubled_directory
from flowunc.data.datasets.flow import CHAIRS_SPLIT_LIST
from flowunc.data.datasets.layouts import LAYOUTS
from flowunc.data.datasets.prepared import INDEX_FILENAME, read_prepared
from flowunc.errors import InputError
from flowunc.filesystem import as_path, is_remote

_SEARCH_DEPTH = 3  # Archives extract into nested directories.


def open_dataset(
    folder: str | os.PathLike,
    *,
    split: str | None = None,
    subset: str | None = None,
    kind: str | None = None,
) -> Dataset:
    """Opens the labelled pairs or frames of a public, custom or prepared dataset.

    Args:
        folder: the dataset's directory, or an ancestor up to three levels above it that contains
            no other dataset. It may be in a bucket.
        split: "train", "validation" or "test". By default all, as separate subsets. For flow, only
            FlyingChairs and FlyingThings3D have labelled pairs that are not "train".
        subset: "clean" or "final", for Sintel and FlyingThings3D. By default both.
        kind: the name of the directory layout, such as "sintel", "pairs" or "rgbd". By default it
            is detected.

    Returns:
        A `Dataset`, which reads an example's files when it is indexed.

    Raises:
        InputError: if the directory has no labelled dataset or several, a file is missing, or
            `split`, `subset` or `kind` does not exist.
    """
    directory = as_path(folder)
    if kind is not None and kind not in LAYOUTS:
        raise InputError(f"`kind` must be one of {', '.join(LAYOUTS)}, got {kind!r}")
    dataset = _find_dataset(directory, kind)
    examples = _filter_examples(directory, dataset.examples, split, subset)
    return dataclasses.replace(dataset, examples=examples)


def _find_dataset(directory: Path, layout_name: str | None) -> Dataset:
    if not directory.is_dir():
        hint = _format_layout_hint(directory, layout_name)
        raise InputError(f"{directory}: no such directory; {hint}")
    layout_names = [layout_name] if layout_name else list(LAYOUTS)
    datasets = dict(_search_directory(directory, layout_names, _SEARCH_DEPTH))
    # A test split matches the layout but has no ground truth, so its dataset is empty.
    labelled = {root: dataset for root, dataset in datasets.items() if dataset}
    if not labelled:
        layout_name = next((dataset.kind for dataset in datasets.values()), layout_name)
        hint = _format_layout_hint(directory, layout_name)
        raise InputError(f"{directory}: found no frames with ground-truth flow or normals; {hint}")
    if len(labelled) > 1:
        roots = ", ".join(map(str, labelled))
        raise InputError(f"{directory}: contains several datasets; pass one of {roots}")
    return labelled.popitem()[1]


def _search_directory(
    directory: Path, layout_names: Sequence[str], depth: int
) -> Iterator[tuple[Path, Dataset]]:
    if not is_remote(directory) and not os.access(directory, os.R_OK | os.X_OK):
        return
    if (directory / INDEX_FILENAME).is_file():
        if (dataset := read_prepared(directory)).kind in layout_names:
            yield directory, dataset
    elif layout_name := next(
        (x for x in layout_names if LAYOUTS[x].matches_directory(directory)), None
    ):
        layout = LAYOUTS[layout_name]
        name = layout_name if layout.download_url else directory.resolve().name
        examples = tuple(layout.list_examples(directory))
        yield directory, Dataset(name, layout_name, examples, layout.task)
    elif depth:
        for child in sorted(directory.iterdir()):
            if child.is_dir() and not child.name.startswith((".", "__MACOSX")):
                # A doubled directory is not a level, unless it is a link, which could be a cycle.
                is_doubled = child.name == directory.name and not _is_link(child)
                yield from _search_directory(child, layout_names, depth - (not is_doubled))
    elif (child := enter_doubled_directory(directory)) != directory and not _is_link(child):
        yield from _search_directory(child, layout_names, 0)


def _is_link(path: Path) -> bool:
    return not is_remote(path) and path.is_symlink()


def _format_layout_hint(directory: Path, layout_name: str | None) -> str:
    """Describes `layout_name`, or else the layouts that the path names, or else all layouts."""
    path_text = re.sub(r"[^a-z0-9/]", "", "/".join(directory.parts[-3:]).lower())
    public_names = [name for name, layout in LAYOUTS.items() if layout.download_url]
    path_names = [name for name in public_names if name.replace("_", "") in path_text]
    if path_names == ["scannet"]:
        path_names.append("framenet")
    if not path_names and "kitti" in path_text:
        path_names = ["kitti2012", "kitti2015"]
    if names := [layout_name] if layout_name else path_names:
        return "; ".join(f"for {name}, {LAYOUTS[name].error_hint}" for name in names)
    return (
        f"{LAYOUTS['pairs'].error_hint}; for normals, {LAYOUTS['rgbd'].error_hint}; "
        f"or the publisher's directory of one of {', '.join(public_names)}"
    )


def _filter_examples(
    directory: Path, examples: Sequence[Example], split: str | None, subset: str | None
) -> tuple[Example, ...]:
    if split and not all(example.split for example in examples):
        problem = f"{directory}: lacks {CHAIRS_SPLIT_LIST}, from {LAYOUTS['chairs'].download_url}"
        if split != "train":
            raise InputError(f"{problem}, so it has no split {split!r}")
        warnings.warn(f"{problem}, so validation pairs count as training pairs", stacklevel=3)
        split = None
    for field, requested in (("split", split), ("subset", subset)):
        if requested:
            available = sorted({getattr(example, field) for example in examples} - {""})
            if requested not in available:
                raise InputError(
                    f"{directory}: has no {field} {requested!r}; its {field}s are {available}"
                )
            examples = [example for example in examples if getattr(example, field) == requested]
    if len({example.split for example in examples}) > 1:  # So that no metric pools two splits.
        examples = [
            dataclasses.replace(example, subset=f"{example.split} {example.subset}".strip())
            for example in examples
        ]
    return tuple(examples)
