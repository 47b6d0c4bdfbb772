"""Every loss of an ensemble's prediction is the mean of its members' losses."""

import functools

import jax
import numpy as np
import pytest

from flowunc import losses
from flowunc.distributions import AngularVonMF, Hypotheses, Laplace
from flowunc.distributions.ensemble import combine_members
from flowunc.models import Stage

GRID = 1, 3, 4
RANDOM = np.random.default_rng(0)
BATCH = {
    name: RANDOM.random((*GRID, channel_count), np.float32)
    for name, channel_count in {"flow": 2, "normals": 3, "image": 3}.items()
}


def compute_unsupervised_loss(prediction, batch):
    loss = losses.UnsupervisedLoss(ssim=0, both_directions=False)
    return loss.apply({}, lambda *_: prediction, batch["image"], 1 - batch["image"])


def compute_assessment_loss(prediction, batch):
    stages = jax.tree.map(lambda field: field[None], [Stage(prediction)])
    return losses.assessment_loss(stages, {"truth": batch["flow"][None]}, ranking=0.5)


def build_hypotheses(*fields):
    return Hypotheses.from_members(Laplace(*fields))


FLOW_FAMILY, NORMALS_FAMILY = (Laplace, [(2,), (2,)]), (AngularVonMF, [(3,), ()])


@pytest.mark.parametrize(
    ("loss", "family", "channels"),
    [
        (losses.flow_loss, *FLOW_FAMILY),
        (losses.sequence_loss, *FLOW_FAMILY),
        (functools.partial(losses.multiscale_loss, weights=[2]), *FLOW_FAMILY),
        (losses.winner_loss, build_hypotheses, [(2, 2), (2, 2)]),
        (compute_assessment_loss, *FLOW_FAMILY),
        (compute_unsupervised_loss, *FLOW_FAMILY),
        (losses.normals_loss, *NORMALS_FAMILY),
        (losses.angular_loss, *NORMALS_FAMILY),
        (losses.l2_loss, *NORMALS_FAMILY),
        (losses.held_normals_loss, *NORMALS_FAMILY),
    ],
)
def test_loss_of_an_ensemble_is_the_mean_over_its_members(random, loss, family, channels):
    fields = [random.random((*GRID, 2, *shape), np.float32) for shape in channels]
    actual = jax.jit(lambda fields: loss(combine_members(family(*fields)), BATCH))(fields)
    compute_member_loss = jax.jit(lambda fields: loss(family(*fields), BATCH))
    first, second = (compute_member_loss([x[:, :, :, index] for x in fields]) for index in (0, 1))
    jax.tree.map(
        lambda mean, a, b: np.testing.assert_allclose(mean, (a + b) / 2, 1e-5),
        actual,
        first,
        second,
    )
