import functools
import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

import flowunc
from flowunc import InputError
from flowunc.ensembles import Ensemble
from flowunc.training.optimizers import (
    average_weights,
    build_cosine_cycle_schedule,
    build_one_cycle_schedule,
    build_plateau_schedule,
    cosine_restarts,
)

helpers = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("helpers.py"))))
compute_mean_square = helpers.compute_mean_square
Offset = helpers.Offset
MIXED_WIDTHS = helpers.MIXED_WIDTHS
train = functools.partial(flowunc.train, progress=False)


@pytest.mark.quick
def test_plateau_schedule_warms_up_holds_and_decays():
    schedule = build_plateau_schedule(2.0, 100, warmup=4, decay=20)
    np.testing.assert_allclose([schedule(step) for step in (0, 3, 80, 90, 100)], [0.5, 2, 2, 1, 0])
    short = build_plateau_schedule(2.0, 10, warmup=1, decay=20)
    np.testing.assert_allclose([short(step) for step in (0, 5, 10)], [2, 1, 0])


def test_cosine_restarts_repeats_each_cycle():
    rates = [cosine_restarts(2.0, 4)(step) for step in range(9)]
    np.testing.assert_allclose(rates, 1 + np.cos(np.pi * (np.arange(9) % 4) / 4), atol=1e-6)
    assert cosine_restarts(2.0, 4, warmup=2)(0) == 1


def test_one_cycle_schedule_matches_the_released_test_time_rates():
    rates = jax.vmap(build_one_cycle_schedule(1e-5, 3))(np.arange(3))
    np.testing.assert_allclose(rates, [4.0e-7, 2.7e-6, 5.0e-6], 0.01)


def test_cosine_cycle_schedule_is_two_half_cosines():
    values = jax.vmap(build_cosine_cycle_schedule(1.0, 25.0, 0.0, 110))(
        np.array([0, 8, 32, 109, 500])
    )
    np.testing.assert_allclose(values, [1, 13 - 12 * np.cos(np.pi / 4), 25, 0, 0], atol=1e-5)


def test_average_weights_rejects_a_horizon_below_one():
    with pytest.raises(InputError, match="`horizon` must be at least 1"):
        average_weights(0)


def compute_mean(prediction, batch):
    return prediction.mean.mean()


@pytest.mark.parametrize("module", [Offset(), Ensemble(Offset(), 2)])
def test_average_weights_makes_train_return_the_moving_average(module):
    optimizer = optax.chain(optax.sgd(1.0), average_weights(3))
    model = train(module, MIXED_WIDTHS, loss=compute_mean, optimizer=optimizer, steps=60)
    # The weight falls by 1 per step, and an average with rate 1/3 lags by 2 steps.
    np.testing.assert_allclose(jax.tree.leaves(model.variables)[0], -58, rtol=1e-5)


def test_average_weights_resumes_to_the_same_average(tmp_path):
    optimizer = optax.chain(optax.sgd(0.2), average_weights(5))
    run = functools.partial(
        train, Offset(), MIXED_WIDTHS, loss=compute_mean_square, optimizer=optimizer
    )
    stopped = run(steps=20, run=tmp_path, minutes=0)
    resumed, expected = run(steps=20, run=tmp_path), run(steps=20)
    assert stopped.variables != expected.variables
    assert resumed.variables == expected.variables
    assert flowunc.load(tmp_path, module=Offset()).variables == expected.variables
