"""Metrics of accuracy and of uncertainty. Maps are (..., H, W), with a mask of valid pixels."""

from flowunc.metrics.accuracy import (
    angular_error,
    endpoint_error,
    flow_accuracy,
    member_variance,
    normal_accuracy,
    oracle_entropy,
    oracle_error,
)
from flowunc.metrics.aggregation import (
    Estimate,
    Ratio,
    RootRatio,
    interval,
    masked,
    paired_difference,
)
from flowunc.metrics.ause import Sparsification, sparsification
from flowunc.metrics.calibration import LEVELS, calibration_error, coverage
from flowunc.metrics.pool import Pool

__all__ = [
    "LEVELS",
    "Estimate",
    "Pool",
    "Ratio",
    "RootRatio",
    "Sparsification",
    "angular_error",
    "calibration_error",
    "coverage",
    "endpoint_error",
    "flow_accuracy",
    "interval",
    "masked",
    "member_variance",
    "normal_accuracy",
    "oracle_entropy",
    "oracle_error",
    "paired_difference",
    "sparsification",
]
