import functools
import os
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flowunc
from flowunc import InputError
from flowunc.adaptation import Adaptive
from flowunc.distributions import Point
from flowunc.losses import UnsupervisedLoss, likelihood_loss

L1_LOSS = UnsupervisedLoss(ssim=0, l1=1, smoothness=0, both_directions=False, occlusion=False)


class BatchNormNet(nn.Module):
    @nn.compact
    def __call__(self, image1, image2, train=False):
        x = nn.BatchNorm(not train, name="norm")(nn.Conv(4, (3, 3), name="body")(image1 - image2))
        return Point(nn.Dense(2, name="head")(nn.tanh(x)))


class ConstantFlow(nn.Module):
    @nn.compact
    def __call__(self, image1, image2):
        return Point(0 * image1[..., :2] + self.param("shift", nn.initializers.zeros, (2,)))


class LearnedLoss(nn.Module):
    """A loss that regresses the flow to a learned linear function of the brightness change."""

    @nn.compact
    def __call__(self, predict, image1, image2, drift):
        target = nn.Dense(2, kernel_init=nn.initializers.zeros)(image2 - image1)
        return jnp.square(predict(image1, image2).mean - target).mean()


@functools.cache
def init_batch_norm_net():
    blank = np.zeros((1, 8, 8, 3), np.float32)
    return jax.jit(BatchNormNet().init)(jax.random.key(0), blank, blank)


def build_adaptive_model(**fields):
    model = flowunc.Model(BatchNormNet(), init_batch_norm_net())
    return flowunc.adaptive(model, **{"loss": L1_LOSS, "learning_rate": 0.01} | fields)


def make_batch(pair_count=3):
    frames = np.random.default_rng(0).random((2, pair_count, 8, 8, 3), np.float32)
    return {"image1": frames[0], "image2": frames[1], "flow": frames[0, ..., :2]}


def train_model(model, data, steps=2, **options):
    options = {"loss": likelihood_loss, "optimizer": optax.adam(0.05), "progress": False} | options
    return flowunc.train(model, [data], steps=steps, **options)


def test_adaptive_prediction_matches_member_after_sgd_steps():
    model, frames = (
        build_adaptive_model(optimizer="sgd", learning_rate=0.5),
        [*make_batch(1).values()][:2],
    )
    params, batch_stats = (model.variables[name]["member"] for name in ("params", "batch_stats"))

    network = BatchNormNet()

    def predict(params, *frames):
        return network.apply({"params": params, "batch_stats": batch_stats}, *frames)

    compute_gradient = jax.jit(
        jax.grad(lambda p: L1_LOSS.apply({}, lambda *x: predict(p, *x), *frames))
    )
    unadapted = predict(params, *frames).mean
    for _ in range(3):
        params = optax.tree.add_scale(params, -0.5, compute_gradient(params))
    np.testing.assert_allclose(model(*frames).mean, predict(params, *frames).mean, atol=1e-5)
    np.testing.assert_allclose(model(*frames, steps=0).mean, unadapted, atol=1e-5)
    assert abs(model(*frames).mean - unadapted).max() > 1e-3


@pytest.mark.parametrize("train_mode", [False, True])
def test_adaptive_isolates_tasks_and_keeps_batch_stats(train_mode):
    model, (image1, image2, _) = build_adaptive_model(), make_batch().values()

    @jax.jit
    def apply_module(*frames):
        return model.module.apply(model.variables, *frames, train=train_mode, mutable=True)

    batch_prediction, variables = apply_module(image1, image2)
    jax.tree.map(np.testing.assert_array_equal, dict(variables), model.variables)
    np.testing.assert_allclose(
        batch_prediction.mean[2], model(image1[2], image2[2]).mean, atol=1e-5
    )


def test_adaptive_meta_trains_frozen_layers_and_step_sizes():
    model = build_adaptive_model(adapted="head", learn_step_sizes=True)
    trained_variables = train_model(model, make_batch()).variables
    kernels = [
        x["params"]["member"]["body"]["kernel"] for x in (model.variables, trained_variables)
    ]
    assert abs(kernels[0] - kernels[1]).min() > 0
    assert trained_variables["params"]["log_step_sizes"]["head"]["kernel"] != 0
    assert trained_variables["params"]["log_step_sizes"]["body"]["kernel"] == 0


def test_adaptive_learned_loss_is_trained_saved_and_resumed(tmp_path):
    """The two tasks need different shifts, so only adaptation with a learned loss fits both."""
    grey = np.full((2, 4, 4, 3), 0.5, np.float32)
    change = np.array([0.25, -0.25], np.float32)[:, None, None, None]
    data = {"image1": grey, "image2": grey + change, "flow": 0 * grey[..., :2] + 4 * change}
    module = Adaptive(ConstantFlow(), LearnedLoss(), optimizer="sgd", learning_rate=0.5)
    schedule = optax.adam(optax.linear_schedule(0.05, 0, 120))
    for steps in (60, 120):
        train_model(module, data, steps, run=tmp_path, optimizer=schedule)
    model = flowunc.Model(module, flowunc.load(tmp_path, module=module).variables)
    np.testing.assert_allclose(model(grey, grey + change).mean, data["flow"], atol=0.05)
    with pytest.raises(InputError, match="second_order=True"):
        train_model(module.clone(second_order=False), data)
    train_model(module.clone(second_order=False), data, trainable="member")


def test_adaptive_fixed_anchor_applies_in_training_only():
    pretrained = flowunc.Model(ConstantFlow(), {"params": {"shift": jnp.ones(2)}})
    loss = L1_LOSS.clone(l1=0, anchor=1.0)
    model = flowunc.adaptive(
        pretrained, loss=loss, steps=1, optimizer="sgd", learning_rate=0.25, fixed_anchor=True
    )
    shifted_variables = model.variables | {"params": {"member": {"shift": jnp.full(2, 3.0)}}}
    frames = [*make_batch(1).values()][:2]
    for train_mode, expected in ((True, 2), (False, 3)):
        np.testing.assert_allclose(
            model.module.apply(shifted_variables, *frames, train=train_mode).mean, expected
        )
    np.testing.assert_array_equal(
        train_model(model, make_batch()).variables["anchor"]["start"]["shift"], 1
    )


def test_adaptive_saves_built_in_model_with_loss_and_calibration(model, tmp_path):
    adaptive_model = flowunc.adaptive(model, loss=UnsupervisedLoss(learned=True), adapted=("head",))
    adaptive_model.save(tmp_path / "meta")
    loaded = flowunc.load(tmp_path / "meta")
    assert loaded.module == adaptive_model.module
    assert loaded.variables.keys() == {"params", "calibration"}
    assert loaded.variables["params"].keys() == {"member", "loss"}
    adaptive_model.using(optimizer=optax.adam(1e-5)).save(tmp_path / "optax")
    with pytest.raises(InputError, match="module="):
        flowunc.load(tmp_path / "optax")


@pytest.mark.parametrize(
    "fields", [{"steps": -1}, {"optimizer": "adamw"}, {"learning_rate": float("nan")}]
)
@pytest.mark.quick
def test_adaptive_rejects_invalid_fields(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        Adaptive(ConstantFlow(), **fields)


def test_adaptive_rejects_non_flow_model_for_photometric_loss():
    with pytest.raises(InputError, match="needs a flow model"):
        flowunc.adaptive(flowunc.load("assess"))


SHARDING_SCRIPT = """
import jax, numpy as np, optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from test_adaptive import build_adaptive_model, likelihood_loss, make_batch, train_model
from flowunc.training.feed import create_batch_source
from flowunc.training.strategies import create_strategy

model, data = build_adaptive_model(optimizer="sgd", learning_rate=0.5), make_batch(4)
unsharded = train_model(model, data, optimizer=optax.sgd(0.1), mesh=Mesh(jax.devices()[:1], "data"))
jax.default_backend = lambda: "tpu"  # Tasks are then vmapped, as on an accelerator.
sharded = train_model(model, data, optimizer=optax.sgd(0.1))
assert optax.tree.norm(optax.tree.sub(unsharded.variables, sharded.variables)) < 1e-5

@jax.jit
@jax.grad
def compute_gradient(params, batch):
    variables = model.variables | {"params": params}
    prediction = model.module.apply(variables, batch["image1"], batch["image2"])
    return ((prediction.mean - batch["flow"]) ** 2).mean()

custom_sharding = NamedSharding(Mesh(jax.devices(), "tasks"), PartitionSpec("tasks"))
arguments = model.variables["params"], jax.device_put(data, custom_sharding)
assert "manual_computation" in compute_gradient.lower(*arguments).as_text()
gradients = jax.device_get([compute_gradient(*arguments), compute_gradient(arguments[0], data)])
assert optax.tree.norm(optax.tree.sub(*gradients)) < 1e-4 * optax.tree.norm(gradients[0])

strategy = create_strategy(model, loss=likelihood_loss, optimizer=optax.sgd(0.1))
batches = strategy.read_batches(create_batch_source([data]), 0, repeat=True)
batch = strategy.shard_batch(next(batches))
print(strategy.train_step.lower(strategy.init_state(batch), batch, 0).compile().as_text())
"""


def test_adaptive_on_four_devices_communicates_only_gradients():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    program = subprocess.check_output(
        [sys.executable, "-c", SHARDING_SCRIPT],
        cwd=Path(__file__).parent,
        env=os.environ | flags,
        text=True,
    )
    assert "all-reduce(" in program
    assert "all-gather(" not in program
