"""Losses. Each supervised one maps a module output and a batch to a scalar and logged metrics."""

from flowunc.losses.normals import angular_loss, held_normals_loss, l2_loss, normals_loss
from flowunc.losses.supervised import (
    assessment_loss,
    flow_loss,
    likelihood_loss,
    multiscale_loss,
    sequence_loss,
    winner_loss,
)
from flowunc.losses.unsupervised import PaperLoss, ReleasedLoss, UnsupervisedLoss

__all__ = [
    "PaperLoss",
    "ReleasedLoss",
    "UnsupervisedLoss",
    "angular_loss",
    "assessment_loss",
    "flow_loss",
    "held_normals_loss",
    "l2_loss",
    "likelihood_loss",
    "multiscale_loss",
    "normals_loss",
    "sequence_loss",
    "winner_loss",
]
