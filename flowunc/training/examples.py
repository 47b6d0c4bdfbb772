"""Finite training data: batches from arrays, and the examples held out for calibration."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from flowunc.data.labels import MASK_NAMES, extract_labels
from flowunc.errors import InputError
from flowunc.tasks import Task

type Item = dict[str, Any]

_HELD_OUT_FRACTION, _MAX_HELD_OUT_COUNT = 0.1, 64
_HELD_OUT_BLOCK_COUNT = 4
_HELD_OUT_PIXEL_FRACTION = 0.25  # Of a dataset's only example.
_HELD_OUT_KEY_SEED = 2**31 - 1  # Its keys differ from those of training with any usual `seed`.


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """An infinite stream of batches from arrays, reshuffled every epoch, for `flowunc.train`.

    Attributes:
        arrays: (example_count, ...) arrays by name. They may be memory-mapped, and are never copied
            in full.
        batch: the batch size. A batch is a dict of (batch, ...) arrays with the same names.
        seed: determines the order of the examples and the keys passed to `transform`.
        transform: maps a random key and a batch to a batch, for example by cropping and flipping.
        rows: the indices of the examples to use. By default, all.

    Raises:
        InputError: the first axes differ or are empty, `batch` is below 1, `seed` is negative, or
            `rows` is empty.
    """

    arrays: Mapping[str, Any] = dataclasses.field(repr=False)
    batch: int
    seed: int = 0
    transform: Callable[[Array, Any], Any] | None = None
    rows: Sequence[int] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        shapes = {name: np.shape(array) for name, array in self.arrays.items()}
        if len(sizes := {shape[:1] for shape in shapes.values()}) != 1 or sizes & {(), (0,)}:
            raise InputError(f"`arrays` must have one non-empty first axis, got shapes {shapes}")
        if self.batch < 1 or self.seed < 0 or not len(self.row_indices):
            raise InputError(
                "`batch` must be at least 1, `seed` at least 0 and `rows` non-empty, got "
                f"batch={self.batch}, seed={self.seed} and {len(self.row_indices)} row(s)"
            )

    def iterate_from(self, step: int) -> Iterator[Any]:
        """Yields the batches of `step`, `step + 1`, and so on."""
        rows, key = self.row_indices, jax.random.key(self.seed)

        @functools.lru_cache(maxsize=1)
        def shuffle_rows(epoch: int) -> np.ndarray:
            return np.random.default_rng([self.seed, epoch]).permutation(rows)

        for index in itertools.count(step):
            offsets = range(index * self.batch, (index + 1) * self.batch)
            batch_rows = np.array([shuffle_rows(n // len(rows))[n % len(rows)] for n in offsets])
            batch = {name: array[batch_rows] for name, array in self.arrays.items()}
            yield self.transform(jax.random.fold_in(key, index), batch) if self.transform else batch

    def select_subset(
        self, select_indices: Callable[[int], Sequence[int]], seed: int
    ) -> "Examples":
        """Returns the examples at `select_indices(example_count)`, reshuffled with `seed`."""
        rows = self.row_indices[select_indices(len(self.row_indices))].tolist()
        return dataclasses.replace(self, rows=rows, seed=(self.seed + seed) % 2**31)

    def __iter__(self) -> Iterator[Any]:
        return self.iterate_from(0)

    @property
    def row_indices(self) -> np.ndarray:
        """`rows`, or by default every index."""
        example_count = len(next(iter(self.arrays.values())))
        return np.arange(example_count) if self.rows is None else np.asarray(self.rows)


def is_loader(data: Any) -> bool:
    """Tests for a `Loader` without importing it, which requires OpenCV."""
    return hasattr(data, "replace_datasets")


def can_hold_out(data: Any, task: Task | None) -> bool:
    """Returns whether `data` is a finite set of examples with the labels of `task`."""
    if task is None:
        return False
    if isinstance(data, Examples):
        return task.label_key in data.arrays and len(data.row_indices) > 1
    return is_loader(data)


def split_held_out(data: Any, task: Task) -> tuple[Any, Iterator[Item]]:
    """Splits off the labels on which a trained model is calibrated.

    Args:
        data: a `Loader`, `Examples` with two or more rows, or a function from a key to a batch.
        task: determines the key of the labels.

    Returns:
        The remaining training data, and two or more examples, which are read lazily. A loader's
        are whole and not augmented.
    """
    items: Iterator[Item]
    if is_loader(data):
        datasets, held_out = zip(*(_split_dataset(x, task) for x in data.datasets), strict=True)
        count = sum(map(len, held_out))
        data, items = data.replace_datasets(datasets), itertools.chain(*held_out)
    elif isinstance(data, Examples):
        rows = data.row_indices
        is_held_out = _select_held_out(len(rows))
        count = int(is_held_out.sum())
        items = _iterate_rows(dataclasses.replace(data, rows=rows[is_held_out].tolist()))
        data = dataclasses.replace(data, rows=rows[~is_held_out].tolist())
    else:
        count, key = _MAX_HELD_OUT_COUNT, jax.random.key(_HELD_OUT_KEY_SEED)
        items = _iterate_rows(data(jax.random.fold_in(key, n)) for n in itertools.count())
    items = itertools.islice(items, count)
    if count == 1:  # `calibrate` cross-validates, so it needs two examples.
        items = (part for item in items for part in _split_labels(item, task, 0.5))
    return data, items


def _select_held_out(count: int) -> np.ndarray:
    """Returns a mask of a few contiguous blocks, since a video's adjacent frames are similar."""
    held_out_count = max(math.ceil(_HELD_OUT_FRACTION * count), 1 if count < 6 else 2)
    held_out_count = min(held_out_count, _MAX_HELD_OUT_COUNT)
    block_count = min(held_out_count, _HELD_OUT_BLOCK_COUNT)
    mask = np.zeros(count, bool)
    for index, part in enumerate(np.array_split(mask, block_count)):
        part[-len(range(index, held_out_count, block_count)) :] = True
    return mask


def _split_dataset(dataset: Any, task: Task) -> list[Any]:
    """Returns the training part and the held-out part. A single example's pixels are split."""
    if len(dataset) > 1:
        mask = _select_held_out(len(dataset))
        parts = [tuple(itertools.compress(dataset.examples, x)) for x in (~mask, mask)]
    else:

        def read_part(index: int) -> Item:
            return _split_labels(dataset.examples[0].read(), task, _HELD_OUT_PIXEL_FRACTION)[index]

        readers = (functools.partial(read_part, index) for index in range(2))
        parts = [(dataclasses.replace(dataset.examples[0], read=read),) for read in readers]
    return [dataclasses.replace(dataset, examples=examples) for examples in parts]


def _split_labels(item: Item, task: Task, fraction: float) -> list[Item]:
    """Returns two copies. The second has the rightmost `fraction` of the valid labels."""
    _, valid = extract_labels(item, task, item.get("name", "an example"))
    ranks = valid.T.cumsum().reshape(valid.T.shape).T
    is_right = ranks > (1 - fraction) * valid.sum()
    arrays = {name: array for name, array in item.items() if name not in MASK_NAMES}
    return [arrays | {"valid": valid & mask} for mask in (~is_right, is_right)]


def _iterate_rows(batches: Iterable[Any]) -> Iterator[Item]:
    for batch in batches:
        if not isinstance(batch, Mapping):
            raise InputError(f"calibration requires dict batches, got {type(batch).__name__}")
        # Other entries, such as nested dictionaries or None, are not inputs or labels.
        arrays = jax.device_get({name: x for name, x in batch.items() if getattr(x, "ndim", 0)})
        for row in zip(*arrays.values(), strict=True):
            yield dict(zip(arrays, row, strict=True))
