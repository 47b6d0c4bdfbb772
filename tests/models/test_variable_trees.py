"""Every valid Flax variable tree trains, adapts, meta-trains, stacks, saves and loads."""

import dataclasses
import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct

import flowunc
from flowunc import InputError
from flowunc.adaptation import Adaptive
from flowunc.adaptation.self_training import AdaptationPair
from flowunc.distributions import Laplace
from flowunc.ensembles import MCDropout
from flowunc.inference.adapt import fine_tune_model
from flowunc.models import module_api

IMAGE1, IMAGE2 = np.random.default_rng(0).random((2, 1, 8, 8, 3), np.float32)
BATCH = {"image1": IMAGE1.repeat(8, 0), "image2": IMAGE2.repeat(8, 0)}


class ResidualStep(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(4)(x), None


class StandardLayers(nn.Module):
    """`nn.ConvLocal` makes its variables fit only one image size."""

    @nn.compact
    def __call__(self, image1, image2, train=False):
        x = nn.WeightNorm(nn.Conv(4, (1, 1)))(image2 - image1)
        x = nn.SpectralNorm(nn.Dense(4))(x, update_stats=train)
        x = nn.Dropout(0.1, deterministic=not train)(nn.BatchNorm(not train)(x))
        x = nn.ConvTranspose(4, (1, 1))(nn.ConvLocal(4, (1, 1))(nn.PReLU()(x)))
        rows = nn.LayerNorm()(x[:, :2, 0]) + nn.Embed(2, 4)(jnp.arange(2))
        rows = nn.GroupNorm(2)(rows) + nn.InstanceNorm()(nn.RMSNorm()(rows))
        row = nn.MultiHeadDotProductAttention(2)(rows)[:, 0]
        carry, row = nn.LSTMCell(4)((row, row), row)
        row, _ = nn.GRUCell(4)(carry[0], row)
        lift = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        row, _ = nn.scan(ResidualStep, length=2, **lift)()(row, None)
        row = nn.vmap(nn.Dense, in_axes=1, out_axes=1, **lift)(1)(row[..., None])[..., 0]
        row = nn.remat(nn.Dense)(4)(nn.jit(nn.Dense)(4)(row))
        x = nn.Einsum((4, 4), "nhwc,cd->nhwd")(x + row[:, None, None])
        return Laplace(x[..., :2], 0.1 * x[..., 2:])


class Affine(NamedTuple):
    scale: jax.Array
    indices: jax.Array


class Moments(struct.PyTreeNode):
    mean: jax.Array
    name: str = struct.field(pytree_node=False)


class UnusualVariables(nn.Module):
    @nn.compact
    def __call__(self, image1, image2, train=False):
        def add_param(name, value):
            return self.param(name, lambda _: value)

        partitioned = nn.with_partitioning(nn.initializers.normal(1), (None, "model"))
        x = nn.Dense(2, kernel_init=partitioned)(image2 - image1)
        logical = nn.with_logical_partitioning(nn.initializers.ones, ("features",))
        x *= self.param("logical", logical, (2,))
        x += add_param("bfloat16", jnp.zeros(2, jnp.bfloat16))
        x += add_param("float16", jnp.zeros(2, jnp.float16))
        x += add_param("a/b", jnp.zeros(2)) + add_param("a", {"b": jnp.ones(2), "": {}})["b"]
        x += add_param("name.with spaces é", {1: jnp.zeros(2)})[1]
        x += sum(add_param("tuple", (jnp.zeros(2), jnp.ones(2))))
        affine = add_param("affine", Affine(jnp.ones(2), jnp.array([1, 0])))
        x = x[..., affine.indices] * affine.scale * add_param("mask", jnp.ones(2, bool))
        x += len(add_param("empty", {}))

        count = self.variable("counters", "count", jnp.zeros, (), jnp.int32)
        key = self.variable("keys", "noise", jax.random.key, 7)
        carry = self.variable("carry", "state", lambda: (jnp.zeros(2), jnp.ones(2)))
        moments = self.variable("calibration", "moments", lambda: Moments(jnp.zeros(2), "flow"))
        if train and not self.is_initializing():
            count.value += 1
            key.value = jax.random.fold_in(key.value, 1)
            carry.value = carry.value[::-1]
        self.sow("losses", "activation", x)
        self.sow("carry", "activation", x)
        x = self.perturb("activation_offset", x) + carry.value[0] + moments.value.mean
        return Laplace(x, 0.1 * jax.random.normal(key.value, (2,)) + 0 * x)


class SquaredFlowLoss(nn.Module):
    def __call__(self, predict, image1, image2, drift):
        return compute_loss(predict(image1, image2), None) + drift


each_module = pytest.mark.parametrize("module", [StandardLayers(), UnusualVariables()], ids=type)


def compute_loss(prediction, batch):
    return jnp.mean((prediction.mean - 10) ** 2) + jnp.mean(prediction.log_scale**2)


@functools.cache
def build_model(module, seed=0):
    """Perturbs the parameters on the host, so that one compiled `init` serves every seed."""
    if not seed:
        variables = jax.jit(module_api.init_variables, static_argnums=0)(
            module, jax.random.key(0), [IMAGE1, IMAGE2]
        )
        return flowunc.Model(module, variables)
    variables = build_model(module).variables
    params = jax.tree.map(
        lambda x: np.asarray(x) + 0.1 * seed if x.dtype == np.float32 else x, variables["params"]
    )
    return flowunc.Model(module, variables | {"params": params})


def convert_to_numpy(tree):
    def convert_leaf(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return jax.tree.map(convert_leaf, tree)


def assert_same_types(actual, expected):
    actual, expected = (jax.tree.map(lambda x: (x.shape, x.dtype), x) for x in (actual, expected))
    assert actual == expected


def assert_same_variables(actual, expected):
    assert_same_types(actual, expected)
    jax.tree.map(np.testing.assert_array_equal, *map(convert_to_numpy, (actual, expected)))


def assert_round_trips(model, module, path):
    model.save(path)
    loaded = flowunc.load(path, module=module)
    assert loaded.module == model.module
    assert_same_variables(loaded.variables, model.variables)


def list_unchanged_params(before, after):
    equal = jax.tree.map(np.array_equal, before, after)
    paths = (path for path, is_equal in jax.tree.leaves_with_path(equal) if is_equal)
    return {jax.tree_util.keystr(path, simple=True, separator=":") for path in paths}


def train_model(model, **options):
    return flowunc.train(model, [BATCH], loss=compute_loss, progress=False, **options)


@each_module
def test_train_updates_every_parameter_and_model_round_trips(module, tmp_path):
    model = build_model(module, 1)
    # Weight decay also changes the parameters whose gradient is zero.
    optimizer = optax.chain(optax.add_decayed_weights(1), optax.sgd(0.1))
    trained = train_model(model, optimizer=optimizer)
    assert_same_types(trained.variables, model.variables)
    unchanged = list_unchanged_params(model.variables["params"], trained.variables["params"])
    assert unchanged == ({"affine:indices", "mask"} if "keys" in model.variables else set())
    assert_round_trips(trained, module, tmp_path / "model")


def test_train_updates_state_of_every_dtype_and_resumes(tmp_path):
    for steps in 1, 3:
        trained = train_model(
            UnusualVariables(), optimizer=optax.sign_sgd(2**-10), steps=steps, run=tmp_path
        )
    variables = convert_to_numpy(trained.variables)
    assert variables.keys() == {"params", "counters", "keys", "carry", "calibration"}
    assert variables["counters"] == {"count": 3}
    np.testing.assert_equal(variables["carry"], {"state": ([1, 1], [0, 0])})
    expected_key = functools.reduce(jax.random.fold_in, [1] * 3, jax.random.key(7))
    np.testing.assert_array_equal(variables["keys"]["noise"], jax.random.key_data(expected_key))
    for name in "bfloat16", "float16":  # Each step moves it by the learning rate.
        np.testing.assert_array_equal(variables["params"][name].astype(float), 3 * 2**-10)
    loaded = flowunc.load(tmp_path, module=UnusualVariables())
    assert_same_variables(loaded.variables, trained.variables)


@each_module
def test_ensemble_stacks_splits_and_round_trips(module, tmp_path):
    models = [build_model(module, 1), build_model(module, 2)]
    stacked = flowunc.ensemble(models)
    for member, model in zip(flowunc.members(stacked), models, strict=True):
        assert_same_variables(member.variables, model.variables)
    assert_round_trips(stacked, module, tmp_path / "model")
    initial = jax.eval_shape(stacked.module.init, jax.random.key(0), IMAGE1, IMAGE2)
    assert_same_types(initial, stacked.variables)


def test_ensemble_predicts_mean_of_members_and_trains():
    models = [build_model(UnusualVariables(), seed) for seed in (1, 2)]
    stacked, predict = flowunc.ensemble(models), jax.jit(UnusualVariables().apply)
    expected = np.mean([predict(model.variables, IMAGE1, IMAGE2).mean for model in models], 0)
    np.testing.assert_allclose(stacked(IMAGE1, IMAGE2).mean, expected, 1e-5)
    trained = train_model(stacked)
    assert_same_types(trained.variables, stacked.variables)
    assert trained.variables["counters"]["count"].tolist() == [1, 1]


@each_module
def test_adaptive_model_is_differentiable_in_training_mode_and_round_trips(module, tmp_path):
    fields = {"loss": SquaredFlowLoss(), "learn_step_sizes": True, "fixed_anchor": True}
    model = flowunc.adaptive(build_model(module), **fields)
    assert_round_trips(model, model.module, tmp_path / "model")
    rngs = module_api.make_rngs(jax.random.key(0))
    apply = functools.partial(model.module.apply, train=True, rngs=rngs)
    assert jax.eval_shape(apply, model.variables, IMAGE1, IMAGE2).mean.shape == (1, 8, 8, 2)


def test_meta_training_updates_every_parameter_and_keeps_state():
    fields = {"loss": SquaredFlowLoss(), "learn_step_sizes": True, "fixed_anchor": True}
    initial = build_model(UnusualVariables(), 1)
    model = flowunc.adaptive(initial, steps=1, optimizer="sgd", learning_rate=0.01, **fields)
    variables = train_model(model, optimizer=optax.sgd(0.1)).variables
    assert_same_types(variables["params"], model.variables["params"])
    unchanged = list_unchanged_params(initial.variables["params"], variables["params"]["member"])
    assert unchanged == {"affine:indices", "mask"}
    assert variables["params"]["log_step_sizes"]["a/b"] > 0  # A larger step lowers the loss.
    assert variables["counters"] == {"member": {"count": 0}}


def test_fine_tune_model_updates_every_parameter_in_its_dtype():
    model, mask = build_model(UnusualVariables(), 1), np.ones((1, 8, 8), bool)
    pseudo_label = model(IMAGE1, IMAGE2).mean + 0.5
    pair = AdaptationPair(*[np.zeros_like(IMAGE1)] * 2, pseudo_label, 1.0 * mask, mask, mask)
    adapted = fine_tune_model(model, [pair.replace(image1=IMAGE1, image2=IMAGE2)], steps=2)
    assert adapted.has_stale_calibration
    assert_same_types(adapted.variables, model.variables)
    unchanged = list_unchanged_params(model.variables["params"], adapted.variables["params"])
    assert unchanged == {"affine:indices", "mask"}


class NormalizedBlock(nn.Module):
    train: bool

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(nn.BatchNorm(not self.train)(nn.Dense(8)(x)))


class JittedLayers(nn.Module):
    block_class = nn.jit(NormalizedBlock)

    @nn.compact
    def __call__(self, image1, image2, train=False):
        x = self.block_class(train)(image2 - image1)
        return Laplace(x, x)


def test_wrappers_do_not_share_traces_of_jitted_layers():
    model = build_model(JittedLayers())
    adaptive = flowunc.adaptive(model, steps=0, loss=SquaredFlowLoss())

    @jax.jit
    def predict_flows(key):
        def predict_flow(module, variables, train, key=key):
            options = {"mutable": ["batch_stats"] if train else [], "rngs": {"dropout": key}}
            return module.apply(variables, IMAGE1, IMAGE2, train=train, **options)[0].mean

        return (
            [predict_flow(model.module, model.variables, train) for train in (False, True)],
            predict_flow(adaptive.module, adaptive.variables, True),
            [
                predict_flow(MCDropout(model.module), model.variables, False, member_key)
                for member_key in jax.random.split(key)
            ],
        )

    (frozen, normalized), meta_trained, samples = jax.device_get(predict_flows(jax.random.key(0)))
    np.testing.assert_allclose(meta_trained, frozen, 1e-5, 1e-6)
    for first, second in (frozen, normalized), (frozen, samples[0]), samples:
        assert np.abs(first - second).max() > 0.01


def test_adaptive_init_omits_sown_values():
    module = Adaptive(UnusualVariables(), SquaredFlowLoss())
    variables = jax.eval_shape(
        lambda key: module_api.init_variables(module, key, [IMAGE1, IMAGE2]), jax.random.key(0)
    )
    assert variables["carry"]["member"].keys() == {"state"}
    assert not jax.tree.leaves(variables["losses"])
    assert "perturbations" not in variables


def test_ensemble_rejects_members_whose_object_fields_differ():
    class Configured(nn.Module):
        options: dict = dataclasses.field(default_factory=dict)

        def __call__(self, image1, image2):
            raise NotImplementedError

    models = [flowunc.Model(Configured({"slope": slope}), {}) for slope in (1, 1, 2)]
    with pytest.raises(InputError, match=r"member 2 .*module.options is {'slope': 2}"):
        flowunc.ensemble(models)
