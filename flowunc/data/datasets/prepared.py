"""Prepared datasets: ArrayRecord shards in the format of tensorflow-datasets (TFDS).

No `DatasetBuilder` is created. A new one requests its metadata from a cloud bucket, and a restored
one imports the classes that its directory names.
"""

import collections
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from flowunc.data.datasets.base import Dataset, Example, Item
from flowunc.data.labels import convert_mask, extract_labels
from flowunc.errors import InputError, require_library, wrap_parse_errors
from flowunc.filesystem import as_path, check_local_path, read_bytes, stage_path
from flowunc.tasks import TASKS

# Lists the examples' names and splits, so that opening a dataset reads no record.
INDEX_FILENAME = "flowunc_pairs.json"
_FORMAT_VERSION = "1.0.0"
SHARD_SIZE = 256  # Records per shard.
_ERROR_HINT = "prepare the dataset again"


def write_prepared(dataset: Dataset, folder: str | os.PathLike, *, progress: bool = False) -> None:
    """Writes a lossless copy of a dataset as ArrayRecord shards, atomically.

    Args:
        dataset: the examples, whose images must all have one dtype.
        folder: the output directory, which must be local, and new or empty.
        progress: whether to show a progress bar.

    Raises:
        InputError: if the directory is invalid, an example is unreadable or the dtypes differ.
        MissingLibraryError: if tensorflow-datasets or array-record is not installed.
    """
    tfds = _import_tfds("preparing a dataset")
    check_local_path(directory := as_path(folder))
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory}: already exists, and is not an empty directory")
    task = dataset.task
    image_dtype = dataset[0][TASKS[task].input_keys[0]].dtype.name
    with (
        stage_path(directory) as staging_directory,
        tqdm(total=len(dataset), unit=dataset.unit, disable=not progress) as progress_bar,
    ):

        def generate_records(split: str) -> Iterator[Item]:
            for example in dataset.examples:
                if _get_shard_split(example.split) == split:
                    yield _build_record(example, task, image_dtype)
                    progress_bar.update()

        staging_directory.mkdir()
        identity = tfds.core.DatasetIdentity(
            dataset.kind, tfds.core.Version(_FORMAT_VERSION), str(staging_directory), __name__
        )
        info = tfds.core.DatasetInfo(builder=identity, features=_build_features(task, image_dtype))
        writer = tfds.core.SequentialWriter(info, SHARD_SIZE, file_format="array_record")
        splits = sorted({_get_shard_split(example.split) for example in dataset.examples})
        writer.initialize_splits(splits)
        writer.add_examples({split: generate_records(split) for split in splits})
        writer.close_all()
        rows = [
            [example.name, _get_base_subset(example), example.split, example.has_occlusion]
            for example in dataset.examples
        ]
        index = {"name": dataset.name, "kind": dataset.kind, "depth": image_dtype, "pairs": rows}
        (staging_directory / INDEX_FILENAME).write_text(
            json.dumps({"version": _FORMAT_VERSION, "task": task, **index})
        )


def read_prepared(directory: Path) -> Dataset:
    if os.fspath(directory).startswith("s3://"):
        raise InputError(
            f"{directory}: is a prepared dataset, and ArrayRecord cannot read from s3://; copy it "
            "to a local directory or to gs://, or pass the original dataset"
        )
    _import_tfds(f"{directory}: reading a prepared dataset")
    content = read_bytes(directory / INDEX_FILENAME)
    with wrap_parse_errors(
        directory / INDEX_FILENAME, f"corrupt, or from another version; {_ERROR_HINT}"
    ):
        index = json.loads(content)
        if index["version"] != _FORMAT_VERSION or index["depth"] not in ("uint8", "uint16"):
            raise ValueError(f"expected version {_FORMAT_VERSION}, and a depth of uint8 or uint16")
        if (task := index.get("task", "flow")) not in ("flow", "normals"):
            raise ValueError(f"expected the task 'flow' or 'normals', got {task!r}")
        shards = _ShardReader(directory, index["kind"], task, index["depth"])
        counts: collections.Counter[str] = collections.Counter()
        examples = []
        for name, subset, split, has_occlusion in index["pairs"]:
            if not all(isinstance(x, str) for x in (index["name"], name, subset, split)):
                raise ValueError("a name is not a string")
            shard_split = _get_shard_split(split)
            read = functools.partial(shards.read, shard_split, counts[shard_split], name)
            examples.append(Example(name, read, subset, split, has_occlusion))
            counts[shard_split] += 1
        dataset = Dataset(index["name"], index["kind"], tuple(examples), task)
        for split, count in counts.items():
            for record_index in range(0, count, SHARD_SIZE):
                if not (path := shards.get_path(split, record_index)).is_file():
                    raise InputError(f"{path}: no such file; {_ERROR_HINT}")
    return dataset


def _import_tfds(feature: str) -> Any:
    with require_library("tensorflow_datasets", feature):
        import tensorflow_datasets as tfds
    # TFDS imports it only at the first record, and does not install it on every platform.
    with require_library("array_record", feature):
        import array_record  # noqa: F401
    return tfds


class _ShardReader:
    def __init__(self, directory: Path, layout_name: str, task: str, image_dtype: str) -> None:
        self.keys = [*TASKS[task].input_keys, task, "valid"]
        self.directory, self.layout_name = directory, layout_name
        self.features = _build_features(task, image_dtype)

    def get_path(self, split: str, record_index: int) -> Path:
        shard_index = record_index // SHARD_SIZE
        return self.directory / f"{self.layout_name}-{split}.array_record-{shard_index:05}"

    def read(self, split: str, record_index: int, name: str) -> Item:
        from array_record.python.array_record_module import ArrayRecordReader

        path = self.get_path(split, record_index)
        # One reader per call, so that threads share no state and no file stays open.
        reader = ArrayRecordReader(str(path), "readahead_buffer_size:0")
        with wrap_parse_errors(path, f"truncated or corrupt; {_ERROR_HINT}"):
            [serialized] = reader.read([record_index % SHARD_SIZE])
            reader.close()
            record = self.features.deserialize_example_np(serialized)
            if record["name"] != _encode_name(name):
                raise InputError(f"{path}: does not match {INDEX_FILENAME}; {_ERROR_HINT}")
            keys = self.keys + ["occluded"] * bool(record.get("has_occlusion"))
            # Copies are writable, like the arrays of other datasets.
            return {key: record[key].copy() for key in keys}


def _build_features(task: str, image_dtype: str) -> Any:
    import tensorflow_datasets as tfds

    def create_tensor_feature(dtype: Any, *channels: int) -> Any:  # `Image` would need TensorFlow.
        return tfds.features.Tensor(shape=(None, None, *channels), dtype=dtype, encoding="bytes")

    features = {"name": tfds.features.Text(), "subset": tfds.features.Text()}
    features |= {
        key: create_tensor_feature(np.dtype(image_dtype).type, 3) for key in TASKS[task].input_keys
    }
    features |= {
        task: create_tensor_feature(np.float32, TASKS[task].channel_count),
        "valid": create_tensor_feature(np.bool_),
    }
    if task == "flow":
        features |= {"occluded": create_tensor_feature(np.bool_), "has_occlusion": np.bool_}
    return tfds.features.FeaturesDict(features)


def _build_record(example: Example, task: str, image_dtype: str) -> Item:
    item = example.read()
    if other_dtypes := {item[key].dtype.name for key in TASKS[task].input_keys} - {image_dtype}:
        raise InputError(
            f"{example.name}: has a {other_dtypes.pop()} frame, but the first example has "
            f"{image_dtype}; a prepared dataset must have one bit depth"
        )
    labels, valid = extract_labels(item, TASKS[task], example.name)
    record: Item = {key: item[key] for key in TASKS[task].input_keys} | {
        "name": _encode_name(example.name),
        "subset": _get_base_subset(example),
        task: labels,
        "valid": valid,
    }
    if task == "flow":
        occluded = item.get("occluded", np.zeros_like(valid))
        record["occluded"] = convert_mask(occluded, valid.shape, f"{example.name}: occluded")
        record["has_occlusion"] = example.has_occlusion
    return record


def _encode_name(name: str) -> bytes:
    return name.encode(errors="replace")  # A file's name need not be valid UTF-8.


def _get_shard_split(split: str) -> str:
    return split or "train"


def _get_base_subset(example: Example) -> str:
    """Removes the split's name, which `open_dataset` adds when it opens several."""
    return example.subset.removeprefix(example.split).strip()
