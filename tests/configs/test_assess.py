import jax
import numpy as np
import optax
import pytest

import flowunc
from flowunc.distributions import LaplaceMixture
from flowunc.losses import assessment_loss
from flowunc.models import CompactFlow, Stage
from flowunc.models.assessor import Assessor
from flowunc.training.config import read_config


def test_assessment_loss_matches_its_closed_form():
    # Errors of 1 and 6 px, under one isotropic component whose expected error is 2 px.
    mean = np.zeros((1, 2, 4, 4, 2), np.float32)
    mean[0, :, :, :, 0] = [[[1]], [[6]]]
    ground_truth = np.zeros((1, 4, 4, 2))
    ground_truth[0, 0, 0] = np.nan
    zero, points = np.zeros_like(mean), np.indices((4, 4), np.float32).T + 0 * mean
    stage = Stage(LaplaceMixture(mean, zero[..., :1], zero[..., :1], zero), points)
    loss, metrics = jax.jit(assessment_loss)([stage], {"flow": mean, "truth": ground_truth})
    error = np.array([1, 6])
    deviance = ((error * np.log(error / 2) - error + 2) / ((error + 2) / 2)).mean()
    assert metrics["nll"] == pytest.approx(3.5 + np.log(2 * np.pi), rel=1e-3)
    assert loss - metrics["nll"] == pytest.approx(deviance, rel=2e-3)


def test_assessor_training_fits_the_errors_and_agrees_with_inference(view, random):
    module = Assessor(CompactFlow((8, 8, 8, 8), (8, 8, 8), (1, 1, 1)), widths=(8, 8))
    frames = view(0, 0, 60, 64)[None], view(2, 0, 60, 64)[None]
    ground_truth = np.full((1, 60, 64, 2), (2, 0), np.float32)
    flows = random.laplace(ground_truth[:, None], [[[[0.1]]], [[[3]]]]).astype(np.float32)
    batch = {"image1": frames[0], "image2": frames[1], "flow": flows, "truth": ground_truth}
    options = {"loss": assessment_loss, "optimizer": optax.adam(0.02), "trainable": "critic"}
    model = flowunc.train(module, [batch], steps=60, progress=False, **options)

    @jax.jit
    def apply_both_modes(variables):
        images = [frame / 255 for frame in frames]
        (stage,) = module.apply(variables, *images, flows, train=True)
        return stage, module.apply(variables, *images, flows[:, 1])

    stage, prediction = apply_both_modes(model.variables)
    expected = stage.prediction.expected_error[0]
    error = np.linalg.norm(flows - ground_truth, axis=-1)[0]
    np.testing.assert_allclose(expected.mean((1, 2)), error.mean((1, 2)), rtol=0.4)
    x, y = np.asarray(stage.points[0, 1], int).transpose(2, 0, 1)
    np.testing.assert_allclose(expected[1], prediction.expected_error[0, y, x], rtol=1e-3)


def test_assess_config_gives_reproducible_batches_and_freezes_the_reference_network(model):
    config, build = read_config("assess", ["size=(128,128)", "batch=1", "built_in_textures=2"])
    arguments = build(config)
    assert arguments["trainable"] == "critic"
    reference_params = arguments["model"].variables["params"]["opinion"]
    jax.tree.map(np.testing.assert_array_equal, reference_params, model.variables["params"])
    first, second = (arguments["data"](jax.random.key(0)) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)
    assert (first["flow"].shape, first["truth"].shape) == ((1, 4, 128, 128, 2), (1, 128, 128, 2))
