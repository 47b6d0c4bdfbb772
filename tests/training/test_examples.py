import functools
import itertools

import jax
import numpy as np
import pytest

from flowunc import InputError, tasks
from flowunc.data.datasets import Dataset, Example
from flowunc.data.loading import Loader
from flowunc.training.examples import Examples, split_held_out


@pytest.mark.quick
def test_examples_resume_at_any_step_with_a_distinct_key_per_batch():
    def attach_key(key, batch):
        return batch | {"key": jax.random.key_data(key)}

    examples = Examples({"n": np.arange(5)}, 2, transform=attach_key)
    batches = list(itertools.islice(examples, 5))
    first, second = np.reshape([batch["n"] for batch in batches], (2, 5)).tolist()
    assert sorted(first) == sorted(second) == [0, 1, 2, 3, 4]
    assert first != second
    assert len({tuple(batch["key"].tolist()) for batch in batches}) == 5
    jax.tree.map(np.testing.assert_array_equal, next(examples.iterate_from(3)), batches[3])
    with pytest.raises(InputError, match="first axis"):
        Examples({"a": np.ones(3), "b": np.ones(4)}, 2)


@pytest.mark.parametrize(
    ("count", "held_out_count"), [(1, 1), (2, 1), (5, 1), (6, 2), (95, 10), (1000, 64)]
)
def test_split_held_out_partitions_the_labels_of_a_loader(count, held_out_count):
    def read_pair(index):
        flow = np.arange(16 * index, 16 * (index + 1), dtype=np.float32).reshape(2, 4, 2)
        return {"flow": flow, "valid": np.ones((2, 4), bool)}

    def list_labels(items):
        return [label for item in items for label in item["flow"][item["valid"], 0].tolist()]

    examples = tuple(Example(str(n), functools.partial(read_pair, n)) for n in range(count))
    loader = Loader(dataset := Dataset("pairs", "pairs", examples), batch=1, crop=(2, 4))
    training_loader, held_out = split_held_out(loader, tasks.FLOW)
    held_out = list(held_out)
    assert len(held_out) == max(held_out_count, 2)
    assert all(item["valid"].any() for item in held_out)
    assert len(list_labels(held_out)) == (2 if count == 1 else 8 * held_out_count)
    labels = list_labels(training_loader.datasets[0]) + list_labels(held_out)
    assert sorted(labels) == list_labels(dataset)


def test_split_held_out_partitions_the_rows_of_examples():
    extras = {"camera": {"index": np.arange(3)}, "occluded": None}
    data = Examples({"flow": np.arange(20)}, 3, transform=lambda _, batch: batch | extras)
    training_data, held_out = split_held_out(data, tasks.FLOW)
    assert sorted(item["flow"] for item in held_out) == [9, 19]
    assert training_data.rows == [*range(9), *range(10, 19)]
