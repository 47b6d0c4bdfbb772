import functools
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flowunc
from flowunc import DivergedError, InputError
from flowunc.cli.main import main
from flowunc.distributions import Laplace
from flowunc.models import CompactBackbone

helpers = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("helpers.py"))))
CONFIG = helpers.CONFIG
Toy = helpers.Toy
toy_batch = helpers.toy_batch
generate_batches = helpers.generate_batches
assert_same_variables = helpers.assert_same_variables
compute_squared_error = helpers.compute_squared_error
BATCHES = generate_batches(5)
train = functools.partial(flowunc.train, optimizer=optax.adam(0.03), progress=False)


def compute_flow_error(model):
    batch = toy_batch(jax.random.key(99))
    return float(jnp.abs(model(batch["image1"], batch["image2"]).mean - batch["flow"]).mean())


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_train_reduces_the_error(precision):
    model = train(Toy(), toy_batch, steps=150, precision=precision, accumulate=2)
    assert compute_flow_error(model) < 0.3  # Predicting zero gives 1.33.
    assert {leaf.dtype for leaf in jax.tree.leaves(model.variables)} == {np.dtype("float32")}
    assert (model.variables["batch_stats"]["BatchNorm_0"]["var"] != 1).all()


class Reiterable:
    def __iter__(self):
        return iter(BATCHES)


@pytest.mark.parametrize(
    "data",
    [lambda: toy_batch, lambda: BATCHES, Reiterable, lambda: iter(BATCHES * 2)],
    ids=["function", "list", "iterable", "iterator"],
)
def test_train_resumed_equals_uninterrupted(tmp_path, data):
    train(Toy(), data(), steps=3, run=tmp_path)
    resumed = train(Toy(), data(), steps=8, run=tmp_path)
    assert_same_variables(resumed, train(Toy(), data(), steps=8))
    assert_same_variables(resumed, flowunc.load(tmp_path, module=Toy()))
    assert_same_variables(resumed, train(Toy(), data(), steps=8, run=tmp_path))


def test_train_killed_at_random_times_equals_uninterrupted(tmp_path, random):
    command = [sys.executable, "-m", "flowunc", "train", CONFIG, "-o", str(tmp_path / "killed")]

    def get_checkpoint_step():
        names = [path.name for path in tmp_path.glob("killed/checkpoints/*")]
        return max((int(name) for name in names if name.isdigit()), default=0)

    # This run spends nearly all of its time saving, so the kills interrupt saves.
    for _ in range(3):
        previous_step = get_checkpoint_step()
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        while get_checkpoint_step() == previous_step and process.poll() is None:
            time.sleep(0.005)
        time.sleep(random.uniform(0, 0.05))
        process.kill()
        process.wait()
    assert 0 < get_checkpoint_step() < 60
    subprocess.run(command, check=True, capture_output=True)
    main(["train", CONFIG, "train.checkpoint_every=100", "-o", str(tmp_path / "uninterrupted")])
    assert_same_variables(
        *(flowunc.load(tmp_path / name, module=Toy()) for name in ("killed", "uninterrupted"))
    )
    assert not list(tmp_path.glob("killed/.partial*"))


def test_train_retains_the_last_checkpoint_on_divergence(tmp_path):
    batches = [*BATCHES, BATCHES[0] | {"image1": jnp.full((8, 6, 6, 3), np.nan)}, *BATCHES]
    with pytest.raises(DivergedError, match="nan at step 6; the checkpoint of step 4 is retained"):
        train(Toy(), batches, run=tmp_path, checkpoint_every=2)
    assert_same_variables(flowunc.load(tmp_path, module=Toy()), train(Toy(), BATCHES[:4]))


def test_train_evaluates_and_logs_periodically(tmp_path):
    models = []

    def evaluate(model):
        models.append(model)
        return {"error": compute_flow_error(model)}

    train(Toy(), toy_batch, steps=5, run=tmp_path, evaluate=evaluate, evaluate_every=2, log_every=1)
    assert len(models) == 3
    assert_same_variables(models[0], train(Toy(), toy_batch, steps=2))
    events = b"".join(path.read_bytes() for path in (tmp_path / "logs").iterdir())
    assert (events.count(b"train/loss"), events.count(b"evaluation/error")) == (5, 3)


def test_train_stops_and_saves_at_the_time_limit(tmp_path):
    model = train(Toy(), toy_batch, steps=10**6, minutes=0, run=tmp_path)
    assert_same_variables(model, flowunc.load(tmp_path, module=Toy()))


def test_train_fits_a_new_head_over_the_frozen_backbone(model, view):
    class CustomHead(nn.Module):
        @nn.compact
        def __call__(self, image1, image2):
            estimate = CompactBackbone(name="backbone")(image1, image2)
            log_scale = nn.Dense(2, name="head")(estimate.features)
            return Laplace(estimate.flow, estimate.upsample(log_scale))

    backbone = model.variables["params"]["backbone"]
    frames = view(0, 0, 60, 64)[None], view(3, 1, 60, 64)[None]
    batch = {"image1": frames[0], "image2": frames[1], "flow": np.full((1, 60, 64, 2), (3.0, 1))}
    initial_model = flowunc.Model(CustomHead(), {"params": {"backbone": backbone}})
    trained = train(initial_model, [batch], steps=60, trainable="head")
    jax.tree.map(np.testing.assert_array_equal, trained.variables["params"]["backbone"], backbone)
    prediction = trained(*frames)
    actual = np.linalg.norm(prediction.mean - batch["flow"], axis=-1).mean()
    assert prediction.expected_error.mean() == pytest.approx(actual, rel=0.4)


def test_train_reports_a_finished_run_and_never_overwrites_it(tmp_path, capsys):
    model = train(Toy(), iter(BATCHES), steps=5, run=tmp_path)
    assert_same_variables(model, train(Toy(), iter(BATCHES), steps=5, run=tmp_path))
    assert "already finished at step 5" in capsys.readouterr().err
    with pytest.raises(InputError, match="loss was 'flow_loss'"):
        train(Toy(), BATCHES, run=tmp_path, loss=compute_squared_error)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(InputError, match="a model but no checkpoint"):
        train(Toy(), BATCHES, run=tmp_path)


def test_train_retains_all_steps_when_data_fails_or_ends(tmp_path):
    with pytest.warns(UserWarning, match="exhausted at step 2 of 9"):
        model = train(Toy(), iter(BATCHES[:2]), steps=9)
    with pytest.raises(InputError, match=r"expected 0\.\.1"):
        train(Toy(), [*BATCHES[:2], jax.tree.map(lambda x: 255 * x, BATCHES[2])], run=tmp_path)
    assert_same_variables(model, flowunc.load(tmp_path, module=Toy()))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (toy_batch, {}, "`steps` or `minutes` is required"),
        ([], {}, "exhausted at step 0"),
        (BATCHES[0], {}, "got a single batch"),
        (BATCHES, {"accumulate": 3}, "divisible by .*accumulate=3, got 8"),
        (BATCHES, {"trainable": "heads"}, "no parameter .* 'heads'"),
        (BATCHES, {"trainable": ["fine", "corse"]}, "no parameter .* 'corse'"),
        ([{"image1": BATCHES[0]["image1"]}], {}, "module inputs .'image2'."),
        ([BATCHES[0] | {"image2": BATCHES[0]["image2"] * 255}], {}, "expected 0..1"),
        ([(BATCHES[0]["image1"] * 255,) * 2], {"loss": compute_squared_error}, "expected 0..1"),
        ([(BATCHES[0]["image1"],) * 2], {}, "`flow`"),
    ],
)
def test_train_rejects_invalid_input(data, options, message):
    with pytest.raises(InputError, match=message):
        train(Toy(), data, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "`steps` must be a positive integer, got 0"),
        ({"log_every": 0.5}, "`log_every` must be a positive integer, got 0.5"),
        ({"precision": "float16"}, "`precision` must be .* got 'float16'"),
    ],
)
def test_train_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        train(Toy(), BATCHES, **options)


def test_train_applies_inference_fields_only_to_the_result():
    class Scaled(nn.Module):
        factor: float = 1.0

        @nn.compact
        def __call__(self, x):
            return self.factor * self.param("w", nn.zeros, ())

    options = {"loss": lambda output, _: output, "optimizer": optax.sgd(1.0)}
    model = train(Scaled(), [(np.ones(1),)], inference_fields={"factor": 2.0}, **options)
    assert (model.module.factor, model.variables["params"]["w"]) == (2, -1)
