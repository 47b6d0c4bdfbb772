import functools
import runpy
from pathlib import Path
from types import SimpleNamespace

import optax
import pytest

import flowunc
from flowunc.ensembles import Ensemble
from flowunc.inference.composition import ensemble, members
from flowunc.training.snapshots import snapshots

helpers = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("helpers.py"))))
Toy = helpers.Toy
generate_batches = helpers.generate_batches
assert_same_variables = helpers.assert_same_variables
BATCHES = generate_batches(6)
train = functools.partial(flowunc.train, optimizer=optax.sgd(0.1, momentum=0.5), progress=False)


def test_snapshots_of_an_aborted_attempt_are_discarded(tmp_path):
    def generate_then_interrupt():
        yield from BATCHES[:4]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(Ensemble(Toy(), 2, cycle=3), generate_then_interrupt(), seed=7, run=tmp_path)
    assert len(snapshots(tmp_path, module=Toy())) == 1
    train(Ensemble(Toy(), 2, cycle=2), BATCHES, steps=4, run=tmp_path)
    assert len(snapshots(tmp_path, module=Toy())) == 2


def test_snapshots_equal_the_network_at_each_cycle_end(tmp_path):
    model = train(Ensemble(Toy(), 2, cycle=2), BATCHES, steps=7, run=tmp_path)
    loaded = snapshots(tmp_path, module=Toy())
    assert len(loaded) == 3
    assert_same_variables(loaded[1], train(Toy(), BATCHES, steps=4))
    assert_same_variables(model, ensemble(loaded[1:]))


def test_train_warns_about_too_few_cycles():
    with pytest.warns(UserWarning, match="5 steps produced only 2 of 3 members"):
        assert len(members(train(Ensemble(Toy(), 3, cycle=2), BATCHES, steps=5))) == 2
