"""A model reports whether its uncertainty is calibrated."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import flowunc
from flowunc.distributions import Laplace, Point

pytestmark = pytest.mark.quick

CALIBRATION = {"calibration": {"coefficients": np.float32([0.5, 0, 0, 0])}}


class ConstantFlow(nn.Module):
    has_scale: bool = True
    iterations: int = 1
    stop_gradient: bool = True

    @nn.compact
    def __call__(self, image1, image2):
        shift = self.iterations * self.param("shift", nn.initializers.zeros, (2,))
        flow = jnp.broadcast_to(shift, (*image1.shape[:3], 2))
        return Laplace(flow, jnp.zeros_like(flow)) if self.has_scale else Point(flow)


def build_model(collections=CALIBRATION, **fields):
    variables = {"params": {"shift": np.ones(2, np.float32)}} | collections
    return flowunc.Model(ConstantFlow(**fields), variables)


def test_row_36_a_trained_model_reports_that_it_is_uncalibrated():
    image = np.zeros((1, 4, 4, 3), np.float32)
    trained = flowunc.train(
        build_model(),
        [{"image1": image, "image2": image}],
        loss=lambda output, batch: output.mean.sum(),
        progress=False,
    )
    assert build_model().calibration_status == "calibrated"
    assert build_model().calibration_status.notice is None
    assert trained.calibration_status == "uncalibrated"
    assert "is uncalibrated" in trained.calibration_status.notice


def test_row_36_a_changed_field_makes_the_calibration_stale_also_after_saving(tmp_path):
    model = build_model()
    assert model.using(iterations=1, stop_gradient=False).calibration_status == "calibrated"
    changed = model.using(iterations=2)
    changed.save(tmp_path / "model")
    reloaded = flowunc.load(tmp_path / "model", module=changed.module)
    assert changed.calibration_status == reloaded.calibration_status == "stale"
    np.testing.assert_equal(
        {name: np.asarray(array) for name, array in reloaded.variables["calibration"].items()},
        CALIBRATION["calibration"],
    )


def test_row_36_an_ensemble_is_uncalibrated_and_its_members_keep_their_status():
    ensemble = flowunc.ensemble([build_model(), build_model({})])
    assert ensemble.calibration_status == "uncalibrated"
    assert flowunc.mirrored(build_model()).calibration_status == "uncalibrated"
    statuses = [member.calibration_status for member in flowunc.members(ensemble)]
    assert statuses == ["calibrated", "uncalibrated"]


@pytest.mark.parametrize(
    ("collections", "assessed", "expected"),
    [
        ({}, False, "no_uncertainty"),
        (CALIBRATION, False, "no_uncertainty"),
        ({}, True, "assessed"),
        (CALIBRATION, True, "calibrated"),
    ],
)
def test_row_36_status_of_a_flow_without_uncertainty(collections, assessed, expected):
    model = dataclasses.replace(build_model(collections, has_scale=False), assessed=assessed)
    assert model.calibration_status == expected
