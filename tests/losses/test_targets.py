import numpy as np
import pytest

from flowunc import InputError, ops
from flowunc.distributions import Point
from flowunc.losses import flow_loss
from flowunc.losses.targets import (
    downsample_flow_targets,
    extract_flow_targets,
    sample_flow_targets,
)
from flowunc.models import Stage

POINTS = ops.pixel_grid(2, 3, 4)[None]


def test_sample_flow_targets_interpolates_at_stage_points():
    batch = {"flow": ops.pixel_grid(8, 12)[None]}
    np.testing.assert_allclose(
        sample_flow_targets(Stage(Point(POINTS), POINTS), batch).flow, POINTS
    )
    with pytest.raises(InputError, match="needs its `points`"):
        flow_loss(Point(POINTS), batch)


@pytest.mark.quick
def test_downsample_flow_targets_applies_triangle_filter_to_valid_labels(random):
    flow, valid = random.normal(size=(1, 16, 24, 2)), random.random((1, 16, 24)) < 0.65
    rows, columns = (
        np.maximum(1 - np.abs(np.arange(n) - np.arange(1.5, n, 4)[:, None]) / 4, 0)
        for n in (16, 24)
    )
    total, valid_weight, invalid_weight = (
        np.einsum("iy,jx,nyx...->nij...", rows, columns, x)
        for x in (flow * valid[..., None], valid, ~valid)
    )
    expected_valid = invalid_weight <= valid_weight / 2
    assert 0.2 < expected_valid.mean() < 0.8
    target = downsample_flow_targets(
        extract_flow_targets({"flow": flow, "valid": valid}), (4, 6), 2 / 3
    )
    np.testing.assert_array_equal(target.valid, expected_valid)
    np.testing.assert_allclose(
        target.flow[expected_valid], (total / valid_weight[..., None])[expected_valid], atol=1e-6
    )
    assert downsample_flow_targets(
        extract_flow_targets({"flow": flow, "valid": valid}), (4, 6), 0.01
    ).valid.all()
