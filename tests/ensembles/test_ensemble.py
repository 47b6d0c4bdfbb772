import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flowunc
from flowunc import InputError, Model
from flowunc.distributions import AngularVonMF, Direction, Laplace, Point
from flowunc.distributions.spherical import normalize_vectors
from flowunc.ensembles import Ensemble, Mirrored
from flowunc.inference.composition import ensemble, members
from flowunc.models.layers import Conv

IMAGE = np.random.default_rng(0).random((5, 7, 3), np.float32)
assert_equal = functools.partial(jax.tree.map, np.testing.assert_array_equal)


class Net(nn.Module):
    width: int = 8

    @nn.compact
    def __call__(self, image, train=False):
        x = nn.BatchNorm(use_running_average=not train)(Conv(self.width)(image))
        x = nn.Dense(4)(x)
        return Laplace(x[..., :2], x[..., 2:])


@functools.cache
def jit_init(module):
    return jax.jit(module.init)


def init_model(module, seed=0):
    return Model(module, jit_init(module)(jax.random.key(seed), IMAGE[None]))


@pytest.fixture(scope="module")
def member_models():
    return [init_model(Net(), seed) for seed in range(3)]


def test_ensemble_combines_member_predictions(member_models):
    separate = [member_model(IMAGE) for member_model in member_models]
    means = np.stack([prediction.mean for prediction in separate], -2)
    prediction = ensemble(member_models)(IMAGE)
    np.testing.assert_allclose(prediction.members.mean, means, atol=1e-5)
    np.testing.assert_allclose(prediction.mean, means.mean(-2), atol=1e-5)
    np.testing.assert_allclose(prediction.epistemic, means.var(-2), atol=1e-5)
    np.testing.assert_allclose(
        prediction.aleatoric, np.mean([2 * member.scale**2 for member in separate], 0), rtol=1e-4
    )
    empirical = ensemble(member_models, empirical=True)(IMAGE[None])
    np.testing.assert_allclose(empirical.covariance[0, ..., 1, 1], means.var(-2)[..., 1], atol=1e-5)


def test_ensemble_preserves_member_calibration(member_models, tmp_path):
    doubling_calibration = {"calibration": {"coefficients": jnp.array([np.log(2), 0, 0, 0])}}
    models = [member_models[0], Model(Net(), member_models[1].variables | doubling_calibration)]
    ensemble(models).save(tmp_path / "two")
    ensemble_model = flowunc.load(tmp_path / "two", module=Ensemble(Net(), 2))
    errors = ensemble_model(IMAGE).members.expected_error
    for index, factor in enumerate([1, 2]):
        expected = factor * member_models[index](IMAGE).expected_error
        np.testing.assert_allclose(errors[..., index], expected, rtol=1e-4)
        assert_equal(members(ensemble_model)[index].variables, models[index].variables)


def test_nested_ensemble_has_variance_of_flat_ensemble(member_models):
    nested = ensemble([ensemble(member_models[:2]), ensemble(member_models[1:])])(IMAGE)
    flat = ensemble([*member_models[:2], *member_models[1:]])(IMAGE)
    np.testing.assert_allclose(nested.variance, flat.variance, rtol=1e-4)


def test_ensemble_of_shipped_models_saves_streams_calibrates_and_evaluates(model, view, tmp_path):
    ensemble(["flow", model]).save(tmp_path / "two")
    ensemble_model, frames = flowunc.load(tmp_path / "two"), (view(), view(3, 1))
    (prediction,), separate = flowunc.stream(ensemble_model, frames), model(*frames)
    np.testing.assert_allclose(prediction.radius(0.9), separate.radius(0.9), rtol=0.02)
    np.testing.assert_allclose(prediction.occlusion, separate.occlusion, atol=0.01)
    ground_truth = np.full((100, 120, 2), (3.3, 1), np.float32)
    pairs = [
        {"name": name, "image1": view(), "image2": view(3, 1), "flow": ground_truth}
        for name in "ab"
    ]
    result = flowunc.calibrate(ensemble_model, pairs)
    assert result.before[0.9] < 0.6 < 0.85 < result.after[0.9]
    assert_equal(members(result.model)[1].variables, model.variables)
    assert result.model(*frames).members.mean.shape == (100, 120, 2, 2)
    assert "AUSE" in str(flowunc.evaluate(result.model, pairs))


def test_ensemble_rejects_mismatched_members(member_models):
    with pytest.raises(InputError, match=r"member 1 .* module\.width is 9, not 8"):
        ensemble([member_models[0], init_model(Net(9))])
    partial = Model(Net(), {"params": member_models[0].variables["params"]})
    with pytest.raises(InputError, match=r"member 2 .* batch_stats/BatchNorm_0/mean is missing"):
        ensemble([*member_models[:2], partial])
    for models, message in [([], "one or more"), (member_models[0], "a list"), ([Net()], "models")]:
        with pytest.raises(InputError, match=message):
            ensemble(models)
    with pytest.raises(InputError, match="not an ensemble"):
        members(member_models[0])
    with pytest.raises(InputError, match="member axis"):
        Model(Ensemble(Net(), 2), member_models[0].variables)(IMAGE)


@pytest.mark.parametrize(
    "options", [{"size": 0}, {"cycle": 0.5}, {"data_share": 67}, {"tied": True, "cycle": 5}]
)
@pytest.mark.quick
def test_ensemble_rejects_invalid_fields(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Ensemble(Net(), **options)


def test_ensemble_inside_trained_module_stays_frozen(member_models):
    class Merger(nn.Module):
        source: nn.Module

        @nn.compact
        def __call__(self, image, train=False):
            means = self.source(image, train=train).members.mean
            return Point(nn.Dense(2, name="head")(means.reshape(*image.shape[:3], -1)))

    identity_calibration = {"calibration": {"coefficients": jnp.zeros(4)}}
    source = ensemble(
        [
            Model(Net(), member_model.variables | identity_calibration)
            for member_model in member_models
        ]
    )
    initial_variables = {name: {"source": tree} for name, tree in source.variables.items()}
    trained = flowunc.train(
        Model(Merger(source.module), initial_variables),
        [{"image": IMAGE[None], "flow": np.asarray(member_models[1](IMAGE[None]).mean)}],
        optimizer=optax.adam(optax.linear_schedule(0.1, 0, 300)),
        trainable="head",
        steps=300,
        progress=False,
    )
    assert_equal(
        {name: tree["source"] for name, tree in trained.variables.items()}, source.variables
    )
    np.testing.assert_allclose(trained(IMAGE).mean, member_models[1](IMAGE).mean, atol=0.05)


class GradientNormals(nn.Module):
    """Tilts the normal by the brightness gradient along x, which a flip negates, plus `bias`."""

    noise: float = 0.0

    @nn.compact
    def __call__(self, image):
        x = jnp.gradient(image[..., 0], axis=2) + self.param("bias", nn.initializers.zeros, ())
        if self.noise:
            x += self.noise * jax.random.normal(self.make_rng("dropout"))
        return AngularVonMF(normalize_vectors(jnp.stack([x, 0 * x, 1 + 0 * x], -1)), 10 + 0 * x)


def build_normals_model(bias, **fields):
    return flowunc.Model(GradientNormals(**fields), {"params": {"bias": jnp.float32(bias)}})


def test_mirrored_has_zero_error_for_equivariant_network(random):
    image = random.random((5, 7, 3), np.float32)
    prediction = flowunc.mirrored(build_normals_model(0))(image)
    assert isinstance(prediction.members, Direction)
    np.testing.assert_allclose(prediction.mean, build_normals_model(0)(image).mean, atol=1e-6)
    assert prediction.expected_error.max() < 1e-3


def test_mirrored_cancels_bias_and_reports_it_as_error(tmp_path):
    biased = build_normals_model(np.tan(np.radians(20)))
    biased.variables["calibration"] = {"coefficients": jnp.ones(4)}
    model = flowunc.mirrored(biased)
    model.save(tmp_path / "model.safetensors")
    prediction = flowunc.load(tmp_path, module=Mirrored(GradientNormals()))(np.zeros((5, 7, 3)))
    np.testing.assert_allclose(prediction.mean[..., 2], 1, atol=1e-6)
    np.testing.assert_allclose(prediction.expected_error, 20, rtol=1e-4)
    assert prediction.probability(prediction.radius(0.9)) == pytest.approx(0.9, abs=1e-4)


def test_mirrored_uses_distinct_key_for_each_pass():
    noisy = flowunc.Model(
        Ensemble(GradientNormals(0.1), 8, tied=True), build_normals_model(0).variables
    )
    means = flowunc.mirrored(noisy)(np.zeros((5, 7, 3))).members.mean
    assert len(np.unique(np.abs(means[0, 0, :, 0]))) == means.shape[2] == 16


def test_mirrored_accepts_ensemble_of_normals_models():
    two_members, image = (
        flowunc.ensemble([build_normals_model(0), build_normals_model(1)]),
        np.zeros((5, 7, 3)),
    )
    np.testing.assert_allclose(two_members(image).expected_error, np.hypot(22.5, 11.346), rtol=1e-4)
    np.testing.assert_allclose(two_members(image).distance(jnp.array([0, 0, 1])), 22.5, rtol=1e-5)
    np.testing.assert_allclose(flowunc.mirrored(two_members)(image).expected_error, 22.5, rtol=1e-4)


@pytest.mark.quick
def test_mirrored_negates_x_component_of_flipped_flow():
    class ConstantFlow(nn.Module):
        def __call__(self, image1, image2):
            return Point(jnp.broadcast_to(jnp.array([3.0, 2.0]), (*image1.shape[:3], 2)))

    prediction = flowunc.mirrored(flowunc.Model(ConstantFlow(), {}))(*np.zeros((2, 5, 7, 3)))
    np.testing.assert_allclose(prediction.mean[0, 0], [0, 2])
    np.testing.assert_allclose(prediction.spread, 3)
