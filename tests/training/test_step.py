import functools
import runpy
from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flowunc
from flowunc import InputError
from flowunc.distributions import Point
from flowunc.ensembles import Refined
from flowunc.losses import likelihood_loss

helpers = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("helpers.py"))))
Toy = helpers.Toy
generate_batches = helpers.generate_batches
compute_squared_error = helpers.compute_squared_error
BATCHES = generate_batches(5)
train = functools.partial(flowunc.train, optimizer=optax.adam(0.03), progress=False)


class Linear(nn.Module):
    @nn.compact
    def __call__(self, x):
        return Point(nn.Dense(2, use_bias=False, name="layer")(x))


@pytest.mark.quick
@pytest.mark.parametrize("accumulate", [1, 4])
def test_train_step_matches_gradient_descent_in_numpy(random, accumulate):
    data = [(random.normal(size=(8, 3)), random.normal(size=(8, 2))) for _ in range(3)]
    kernel = random.normal(size=(3, 2)).astype(np.float32)
    initial_model = flowunc.Model(Linear(), {"params": {"layer": {"kernel": jnp.asarray(kernel)}}})
    model = train(
        initial_model,
        iter(data),
        loss=compute_squared_error,
        optimizer=optax.sgd(0.1),
        accumulate=accumulate,
    )
    np.testing.assert_array_equal(initial_model.variables["params"]["layer"]["kernel"], kernel)
    for x, y in data:
        kernel = kernel - 0.1 * 2 * x.T @ (x @ kernel - y) / y.size
    np.testing.assert_allclose(model.variables["params"]["layer"]["kernel"], kernel, atol=1e-5)


def test_train_step_uses_bfloat16_in_layers_and_float32_in_the_loss():
    dtypes = []

    class DtypeRecorder(nn.Module):
        @nn.compact
        def __call__(self, x):
            dtypes.append((y := nn.Dense(2)(x)).dtype)
            return Point(y)

    def compute_loss(prediction, batch):
        dtypes.append(prediction.mean.dtype)
        return compute_squared_error(prediction, batch)

    train(
        DtypeRecorder(),
        [(np.ones((2, 3)), np.ones((2, 2)))],
        loss=compute_loss,
        precision="bfloat16",
    )
    assert dtypes[-2:] == [jnp.bfloat16, jnp.float32]


def test_train_step_varies_dropout_by_step_and_seed():
    class DropoutOnly(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dropout(0.5, deterministic=False)(self.param("w", nn.zeros, (200,)))

    def get_retention_counts(seed):
        model = train(
            DropoutOnly(),
            [(np.ones(1),)] * 2,
            loss=lambda output, _: -output.sum() / 2,
            optimizer=optax.sgd(1.0),
            seed=seed,
        )
        return model.variables["params"]["w"].tolist()

    assert set(get_retention_counts(0)) == {0, 1, 2}
    assert get_retention_counts(0) != get_retention_counts(1)


def test_train_step_keeps_the_statistics_of_frozen_modules():
    def get_trained_variance(trainable):
        model = train(Toy(), BATCHES, trainable=trainable)
        return model.variables["batch_stats"]["BatchNorm_0"]["var"]

    assert (get_trained_variance("fine") == 1).all()
    assert (get_trained_variance(lambda path: "Norm" in path) != 1).all()


def test_train_step_accepts_flax_idioms_and_grey_batches_with_strings(tmp_path):
    class FlaxIdioms(nn.Module):
        widths: list
        norm: type = nn.BatchNorm

        @nn.compact
        def __call__(self, image1, image2, deterministic=True):
            x = self.norm(use_running_average=deterministic, name="norm")(image2 + image1)
            self.sow("activations", "x", x)
            return Point(nn.Dense(self.widths[0])(x))

    grey = BATCHES[0]["image1"][..., :1]
    batch = {"image1": grey, "image2": grey, "flow": BATCHES[0]["flow"], "name": list("abcdefgh")}
    model = train(FlaxIdioms([2]), [batch], loss=likelihood_loss, run=tmp_path)
    assert (model.variables["batch_stats"]["norm"]["mean"] > 0).all()
    assert model(grey[0], grey[0]).mean.shape == (6, 6, 2)


def test_init_variables_rejects_unknown_variables():
    with pytest.raises(InputError, match="params/stems/kernel"):
        train(flowunc.Model(Toy(), {"params": {"stems": {"kernel": np.ones(3)}}}), BATCHES)


def test_train_step_trains_and_resumes_any_variable_tree(tmp_path):
    class Mixed(nn.Module):
        @nn.compact
        def __call__(self, x):
            half = self.param("half", lambda _: jnp.ones(2, jnp.bfloat16))
            pair = self.param("pair", lambda _: (jnp.ones(()), jnp.array(3)))
            boxed = self.param("a.b", nn.with_partitioning(nn.ones, (None,)), (2,))
            phase = self.param("phase", lambda _: jnp.array(1 + 1j))
            self.param("empty", nn.ones, (0,))
            self.variable("state", "minimum", lambda: jnp.array(jnp.inf))
            self.variable("state", "key", jax.random.key, 7)
            self.variable("state", "count", lambda: jnp.array(50_000)).value += 1
            self.sow("state", "x", x)
            assert half.dtype == jnp.bfloat16
            return half.sum() + pair[0] * pair[1] + boxed.sum() + 100 * phase.imag

    initial_variables = {"params": {}, "state": {}, "notes": {"version": np.int8(2)}}
    for steps in 4, 8:
        variables = train(
            flowunc.Model(Mixed(), initial_variables),
            [(np.ones(2),)],
            loss=lambda output, _: output,
            optimizer=optax.sgd(2**-10),  # Below the resolution of bfloat16 at 1.
            steps=steps,
            run=tmp_path,
        ).variables
    params, state = variables["params"], variables["state"]
    assert (params["half"].dtype, params["half"].tolist()) == (jnp.bfloat16, [1 - 2**-7] * 2)
    assert [x.item() for x in params["pair"]] == [1 - 3 * 2**-7, 3]
    assert params["a.b"].value.tolist() == [1 - 2**-7] * 2
    assert (params["phase"].item(), params["empty"].shape) == (1 + (1 - 100 * 2**-7) * 1j, (0,))
    assert (state["count"].item(), state["minimum"].item()) == (50_009, np.inf)
    assert jax.random.key_data(state["key"]).tolist() == [0, 7]
    assert variables["notes"]["version"].item() == 2


def test_train_step_applies_no_weight_decay_to_the_source_of_a_stage():
    class Constant(nn.Module):
        @nn.compact
        def __call__(self, image1, image2, member=None):
            return Point(self.param("w", nn.ones, (2,)) + 0 * image1[..., :2])

    params = train(
        Refined(Constant(), Constant()),
        BATCHES[:1],
        loss=lambda prediction, _: 0 * prediction.mean.sum(),
        optimizer=optax.add_decayed_weights(-0.5),
    ).variables["params"]
    assert (params["source"]["w"].tolist(), params["refiner"]["w"].tolist()) == ([1, 1], [0.5, 0.5])
