import functools
import runpy
from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import flowunc
from flowunc import DivergedError, InputError
from flowunc.data.augmentation import Augmentation
from flowunc.data.datasets import Dataset, Example
from flowunc.data.loading import Loader
from flowunc.distributions import Point
from flowunc.ensembles import Ensemble, MCDropout
from flowunc.inference.composition import ensemble, members
from flowunc.training.examples import Examples

helpers = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("helpers.py"))))
Toy = helpers.Toy
toy_batch = helpers.toy_batch
generate_batches = helpers.generate_batches
assert_same_variables = helpers.assert_same_variables
compute_mean_square = helpers.compute_mean_square
Offset = helpers.Offset
MIXED_WIDTHS = helpers.MIXED_WIDTHS
BATCHES = generate_batches(6)
ARRAYS = jax.tree.map(lambda *arrays: np.concatenate(arrays), *BATCHES)
PAIR = ARRAYS["image1"][0], ARRAYS["image2"][0]
# The clipping is active, so a gradient norm computed over all members would change the result.
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.05), optax.sgd(1.0, momentum=0.5))
train = functools.partial(flowunc.train, optimizer=OPTIMIZER, progress=False)


@pytest.mark.parametrize(
    ("data", "fraction"),
    [(lambda: toy_batch, 1), (lambda: iter(BATCHES), 1), (lambda: Examples(ARRAYS, 8), 0.67)],
    ids=["function", "iterator", "examples"],
)
def test_ensemble_member_equals_the_member_trained_alone(data, fraction):
    stacked = members(train(Ensemble(Toy(), 3, data_share=fraction), data(), steps=5, seed=4))
    single_member = train(
        Ensemble(Toy(), 7, data_share=fraction), data(), steps=5, seed=4, member=2
    )
    assert_same_variables(stacked[2], single_member, 1e-5)
    with pytest.raises(AssertionError):
        assert_same_variables(stacked[1], single_member, 1e-2)


@pytest.mark.parametrize(
    "module",
    [
        Ensemble(Toy(), 2, data_share=0.67),
        Ensemble(MCDropout(Toy()), 2, tied=True),
        Ensemble(Toy(), 2, cycle=2),
    ],
    ids=["bootstrapped", "dropout", "snapshots"],
)
def test_ensemble_resumed_equals_uninterrupted(tmp_path, module):
    train(module, BATCHES, steps=5, run=tmp_path)
    resumed = train(module, BATCHES, steps=6, run=tmp_path)
    assert_same_variables(resumed, train(module, BATCHES, steps=6))
    assert_same_variables(resumed, flowunc.load(tmp_path, module=module))
    prediction = resumed(*PAIR)
    assert prediction.members.mean.shape == (6, 6, 2, 2)
    assert prediction.epistemic.mean() > 1e-5


def test_ensemble_member_reads_only_its_subset_of_a_loader():
    def build_pair(n):
        item = {"image1": PAIR[0], "image2": PAIR[1], "flow": np.full((6, 6, 2), n, np.float32)}
        item |= {name: (255 * item[name]).astype(np.uint8) for name in ("image1", "image2")}
        return Example(str(n), lambda: item | {"valid": np.ones((6, 6), bool)})

    class Recorder(nn.Module):
        @nn.compact
        def __call__(self, image1):
            return self.param("counts", nn.zeros, (9,))

    def count_examples(counts, batch):
        return -counts[batch["flow"][:, 0, 0, 0].astype(int)].sum()

    identity = Augmentation(scale=(0, 0), stretch=0, flips=(0, 0), colour=0, erase=0)
    dataset = Dataset("nine", "pairs", tuple(map(build_pair, range(9))))
    loader = Loader(dataset, batch=3, crop=(6, 6), augmentation=identity, threads=1)
    module = Ensemble(Recorder(), 3, data_share=0.67)
    model = train(module, loader, loss=count_examples, optimizer=optax.sgd(1.0), steps=4)
    counts = np.asarray(model.variables["params"]["counts"])
    np.testing.assert_array_equal(np.sort(counts), [[0] * 3 + [2] * 6] * 3)
    assert len(np.unique(counts, axis=0)) == 3


class Slope(nn.Module):
    @nn.compact
    def __call__(self, x):
        return Point(self.param("w", nn.zeros, ()) * x)


def test_ensemble_reports_freezes_and_omits_a_diverged_member(tmp_path):
    """Each step subtracts 1 from a weight, and the loss is NaN only at -2."""

    def compute_loss(prediction, _):
        w = prediction.mean.mean()
        return w + jnp.where(w == -2, jnp.nan, 0)

    def build_ensemble(*weights):
        return ensemble(flowunc.Model(Slope(), {"params": {"w": np.float32(w)}}) for w in weights)

    run_training = functools.partial(
        train, data=[(np.ones((2, 2)),)], loss=compute_loss, optimizer=optax.sgd(1.0)
    )
    for steps in (4, 6):
        with pytest.warns(UserWarning, match="member 1 diverged at step 3"):
            model = run_training(build_ensemble(10, 0, 20), steps=steps, run=tmp_path, log_every=1)
    assert model.module.size == 2
    np.testing.assert_array_equal(model.variables["params"]["w"], [4, 14])
    assert_same_variables(model, flowunc.load(tmp_path, module=model.module))
    saved = ocp.CheckpointManager(tmp_path / "checkpoints").restore(
        6, args=ocp.args.StandardRestore()
    )
    np.testing.assert_array_equal(saved["state"]["variables"]["params"]["w"], [4, -2, 14])
    events = b"".join(path.read_bytes() for path in (tmp_path / "logs").iterdir())
    assert [events.count(b"member_%d/loss" % index) for index in range(3)] == [6, 2, 6]
    with pytest.warns(UserWarning, match="member 0"), pytest.raises(DivergedError, match="every"):
        run_training(build_ensemble(0, 1), steps=6)


@pytest.mark.parametrize(
    ("module", "data", "options", "message"),
    [
        (Ensemble(Toy(), 2, data_share=0.5), toy_batch, {}, "data_share=0.5 requires"),
        (Ensemble(Toy(), 2), BATCHES, {"member": 2}, r"must be in 0\.\.1, got 2"),
        (Ensemble(Toy(), 2, cycle=2), BATCHES, {"member": 0}, "got member=0"),
        (Toy(), BATCHES, {"member": 0}, "got member=0"),
        (Ensemble(Ensemble(Toy())), BATCHES, {}, "inner ensembles"),
        (Toy(), BATCHES, {"mesh": jax.make_mesh((1,), ("x",))}, "`mesh` must have the axes"),
        (flowunc.Model(Ensemble(Slope(), 2), {"params": {"w": np.ones(3)}}), [], {}, "for 3"),
    ],
)
def test_create_strategy_rejects_invalid_input(module, data, options, message):
    with pytest.raises(InputError, match=message):
        train(module, data, steps=1, **options)


def test_precompile_traces_each_shape_once():
    widths = []

    def record_width(prediction, batch):
        widths.append(batch["x"].shape[1])
        return compute_mean_square(prediction, batch)

    train(Offset(), MIXED_WIDTHS, loss=record_width, steps=6)
    assert widths == [3, 5]
