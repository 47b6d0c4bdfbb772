import numpy as np
import pytest
from scipy import stats

from flowunc import metrics
from flowunc.metrics import Ratio
from flowunc.metrics.aggregation import sum_by_group


def test_interval_matches_scipy():
    random = np.random.default_rng(0)
    counts = random.integers(1, 100, 700)
    total = counts * random.lognormal(size=700)
    reference = stats.bootstrap(
        (total, counts),
        lambda total, counts, axis: total.sum(axis) / counts.sum(axis),
        paired=True,
        method="percentile",
        random_state=1,
    ).confidence_interval
    estimate = metrics.interval(Ratio(total, counts))
    assert estimate.value == pytest.approx(total.sum() / counts.sum())
    assert estimate[1:] == pytest.approx(tuple(reference), abs=0.015)


@pytest.mark.quick
def test_paired_difference_is_significant_where_separate_intervals_overlap():
    random = np.random.default_rng(0)
    baseline = Ratio(random.lognormal(size=30), np.ones(30))
    improved = Ratio(baseline.total - random.normal(0.05, 0.02, 30), np.ones(30))
    assert metrics.interval(improved).high > metrics.interval(baseline).value
    difference = metrics.paired_difference(improved, baseline)
    assert -0.07 < difference.low < difference.value < difference.high < -0.03


def test_interval_has_nan_bounds_for_one_image_and_a_nan_value_for_none():
    estimate = metrics.interval(Ratio(np.array([6.0, 0]), np.array([3.0, 0])))
    np.testing.assert_array_equal(estimate, [2, np.nan, np.nan])
    assert np.isnan(metrics.interval(Ratio(np.zeros(2), np.zeros(2)))).all()


def test_masked_counts_each_positive_element_of_the_mask_once():
    assert metrics.masked(np.float32([[1, 3, 50, 70]]), np.float32([[255, 1, 0, np.nan]])) == (4, 2)


def test_sum_by_group_is_accurate_for_millions_of_values():
    values = np.full((3000, 3000), np.nextafter(np.float32(2), 0))
    (total,), (count,) = sum_by_group(values, values > 0, np.zeros(values.shape, np.int32), 1)
    assert count == values.size
    assert total == pytest.approx(values.size * float(values[0, 0]), 2e-7)
