import functools
import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from tqdm import tqdm

import flowunc
from flowunc import InputError
from flowunc.training.examples import Examples
from flowunc.training.feed import RoundRobin, create_batch_source, validate_batches

helpers = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("helpers.py"))))
compute_mean_square = helpers.compute_mean_square
Offset = helpers.Offset
sample_width_3 = helpers.sample_width_3
MIXED_WIDTHS = helpers.MIXED_WIDTHS
train = functools.partial(flowunc.train, progress=False)


@pytest.mark.quick
def test_round_robin_alternates_sources_from_any_step():
    batches = create_batch_source(MIXED_WIDTHS).iterate_from(4, jax.random.key(0), repeat=True)
    assert [next(batches)["x"].shape[1] for _ in range(4)] == [5, 3, 3, 5]
    with pytest.raises(InputError, match="`sources` must hold at least one"):
        RoundRobin([])


def test_round_robin_accepts_numpy_sources_and_validates_their_batches():
    def sample_on_host(key):
        random = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        return {"x": random.normal(size=(8, 4, 2)), "name": ["frame"] * 8}

    train(Offset(), RoundRobin([sample_width_3, sample_on_host]), loss=compute_mean_square, steps=2)
    with pytest.raises(InputError, match="accumulate=3, got 8"):
        train(Offset(), MIXED_WIDTHS, loss=compute_mean_square, steps=2, accumulate=3)


@pytest.mark.quick
def test_select_member_subset_depends_only_on_seed_and_index():
    def read_indices(data, seed, index):
        subset = create_batch_source(data).select_member_subset(seed, index, 0.67)
        source = subset.iterate_from(0, None, repeat=True)
        return [int(n) for batch in itertools.islice(source, 40) for n in batch["n"]]

    for data in (Examples({"n": np.arange(30)}, 3), [{"n": [n]} for n in range(30)]):
        first = read_indices(data, 0, 1)
        assert len(set(first)) == len(set(first[:20])) == 20  # The first epoch has them all.
        assert first == read_indices(data, 0, 1)
        assert set(read_indices(data, 0, 2)) != set(first) != set(read_indices(data, 1, 1))


@pytest.mark.quick
@pytest.mark.parametrize("container", [list, iter])
def test_peek_batch_returns_the_first_batch_before_and_after_iteration(container):
    batches = [{"n": n} for n in range(3)]
    source = create_batch_source(container(batches))
    assert source.peek_batch() == batches[0]
    assert list(source.iterate_from(0, None, repeat=False)) == batches
    assert source.peek_batch() == batches[0]
    assert create_batch_source(container([])).peek_batch() is None


def test_train_with_steps_accepts_an_iterable_whose_length_raises():
    batch = {"x": np.ones((8, 3, 2), np.float32)}
    batches = tqdm((batch for _ in itertools.count()), disable=True)
    with pytest.raises((TypeError, AttributeError)):
        len(batches)
    model = train(Offset(), batches, loss=compute_mean_square, steps=2)
    assert model.variables["params"]["offset"] == pytest.approx(-2e-4, rel=0.01)


@pytest.mark.parametrize("name", ["mask", "valid_mask"])
def test_validate_batches_exposes_a_label_mask_as_valid(name):
    mask = np.uint8([[[0, 255]]])
    batch = {"x": np.ones(1), "flow": np.ones((1, 1, 2, 2)), name: mask[..., None]}
    assert next(validate_batches([batch], ["x"], 1, 1))["valid"].tolist() == [[[False, True]]]
    assert "valid" not in next(validate_batches([batch], ["x", name], 1, 1))
