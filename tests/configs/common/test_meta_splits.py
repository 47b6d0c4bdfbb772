import pytest

from flowunc import InputError
from flowunc.configs.common.meta_splits import split_meta_dataset
from flowunc.data.datasets import Dataset, Example


def build_dataset(layout, count, read=dict):
    return Dataset(layout, layout, tuple(Example(str(index), read) for index in range(count)))


def get_indices(dataset):
    return [int(example.name) for example in dataset.examples]


@pytest.mark.parametrize("split", [1, 2, 3])
@pytest.mark.parametrize(
    ("layout", "size", "labels"),
    [*(("kitti2015", 200, n) for n in (5, 10, 20, 100)), ("sintel", 1041, 20)],
)
def test_split_meta_dataset_partitions_the_dataset(layout, size, labels, split):
    labelled, test_indices = map(
        get_indices, split_meta_dataset(build_dataset(layout, size), labels, split)
    )
    assert len(labelled) == labels
    excluded = [104] if (size, labels) == (200, 20) else []
    assert sorted(labelled + test_indices + excluded) == list(range(size))


@pytest.mark.quick
def test_split_meta_dataset_rejects_an_incomplete_dataset_and_an_unknown_split():
    with pytest.raises(InputError, match="all 200 pairs"):
        split_meta_dataset(build_dataset("kitti2015", 4))
    with pytest.raises(InputError, match="20 of sintel"):
        split_meta_dataset(build_dataset("sintel", 1041), 5)
