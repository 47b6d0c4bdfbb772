import jax
import numpy as np
import pytest

from flowunc import metrics
from flowunc.errors import InputError


def build_horizontal_flow(*lengths):
    return np.array([[[length, 0] for length in lengths]], np.float32)


def compute_accuracy(*arguments):
    return {name: float(ratio.mean()) for name, ratio in metrics.flow_accuracy(*arguments).items()}


@pytest.mark.quick
def test_flow_accuracy_distinguishes_pooled_from_per_image():
    flow = np.zeros((3, 10, 10, 2), np.float32)
    flow[0, ..., 0], flow[1, ..., 1] = 1, 10
    valid = np.zeros((3, 10, 10), bool)  # The third image is empty, so it is excluded.
    valid[0], valid[1, 0] = True, True
    results = compute_accuracy(flow, 0 * flow, valid)
    assert results["epe_per_image"] == pytest.approx(5.5)
    assert results["epe_pooled"] == pytest.approx(200 / 110)
    assert results["fl_all_pooled"] == pytest.approx(10 / 110)


@pytest.mark.filterwarnings("error")
def test_flow_accuracy_matches_numpy():
    random = np.random.default_rng(0)
    ground_truth = 40 * random.standard_normal((2, 90, 110, 2), np.float32)
    flow = ground_truth + 3 * random.standard_normal(ground_truth.shape, np.float32)
    valid, occluded = random.random((2, 2, 90, 110)) < [[[[0.9]], [[0.3]]]]
    error, speed = (
        np.linalg.norm(flow - ground_truth, axis=-1),
        np.linalg.norm(ground_truth, axis=-1),
    )
    outlier = (error > 3) & (error / speed > 0.05)
    expected = {
        "epe_per_image": error.mean((1, 2), where=valid).mean(),
        "epe_pooled": error[valid].mean(),
        "fl_all_pooled": outlier[valid].mean(),
        "over_1px_per_image": (error >= 1).mean((1, 2), where=valid).mean(),
        "over_3px_pooled": (error[valid] > 3).mean(),
        **{
            f"under_{threshold}px_pooled": (error[valid] < threshold).mean()
            for threshold in (1, 3, 5)
        },
        "epe_speed_0_10_pooled": error[valid & (speed < 10)].mean(),
        "epe_speed_10_40_pooled": error[valid & (speed >= 10) & (speed < 40)].mean(),
        "epe_speed_40_up_pooled": error[valid & (speed >= 40)].mean(),
        "epe_visible_pooled": error[valid & ~occluded].mean(),
        "epe_occluded_pooled": error[valid & occluded].mean(),
        "fl_visible_pooled": outlier[valid & ~occluded].mean(),
    }
    assert compute_accuracy(flow, ground_truth, valid, occluded) == pytest.approx(expected, 1e-5)
    mapped = jax.vmap(metrics.flow_accuracy)(flow, ground_truth, valid)["epe_pooled"]
    assert float(mapped.mean()) == pytest.approx(expected["epe_pooled"], 1e-5)


def test_flow_accuracy_uses_strict_thresholds_and_counts_static_outliers():
    results = compute_accuracy(
        build_horizontal_flow(1, 3, 5, 104), build_horizontal_flow(0, 0, 0, 100)
    )
    assert [results[f"under_{threshold}px_pooled"] for threshold in (1, 3, 5)] == [0, 0.25, 0.75]
    assert (results["over_3px_pooled"], results["fl_all_pooled"]) == (0.5, 0.25)
    assert np.isnan(results["epe_speed_10_40_pooled"])


def test_flow_accuracy_masks_non_finite_ground_truth_and_penalises_non_finite_flow():
    assert (
        compute_accuracy(
            build_horizontal_flow(2, 2, 2, 2), build_horizontal_flow(0, np.nan, np.inf, 1)
        )["epe_pooled"]
        == 1.5
    )
    results = compute_accuracy(
        build_horizontal_flow(0, 0, 0, np.nan), build_horizontal_flow(0, 0, 0, 0)
    )
    assert np.isnan(results["epe_pooled"])
    assert (results["fl_all_pooled"], results["under_5px_pooled"]) == (0.25, 0.75)


def test_flow_accuracy_rejects_mismatched_shapes():
    with pytest.raises(InputError, match="shapes"):
        metrics.flow_accuracy(build_horizontal_flow(1), build_horizontal_flow(1, 2))
    with pytest.raises(InputError, match="valid has shape"):
        metrics.flow_accuracy(
            build_horizontal_flow(1, 2), build_horizontal_flow(1, 2), np.ones(2, bool)
        )


def test_errors_are_exact_for_very_long_and_very_short_vectors():
    lengths = np.float32([[1e-12], [1e-6], [1e25]])
    angles = jax.jit(metrics.angular_error)(lengths * [1, 0, 0], lengths * [1, 1, 0])
    np.testing.assert_allclose(angles, 45, rtol=1e-6)
    errors = jax.jit(metrics.endpoint_error)(lengths * [3, 4], lengths * [0, 0])
    np.testing.assert_allclose(errors, 5 * lengths[:, 0], rtol=1e-6)
