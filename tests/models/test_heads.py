import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flowunc
from flowunc import ops
from flowunc.losses import winner_loss
from flowunc.models import CompactBackbone, Estimate, Headed
from flowunc.models.heads import HypothesesHead
from flowunc.models.layers import Conv

SHIFT = 4


class SmallBackbone(nn.Module):
    """A backbone with one hidden convolution over both frames, at stride 4."""

    @nn.compact
    def __call__(self, image1, image2, train=False):
        features = nn.silu(Conv(8, 7, stride=4)(jnp.concatenate([image1, image2], -1)))
        return Estimate(ops.upsample(Conv(2, gain=0.1)(features), 4), features, None, [])


def sample_stripe_batch(key):
    """Samples stripes shifted by half a period, so both directions give identical frames."""
    phase_key, direction_key = jax.random.split(key)
    phase = jax.random.uniform(phase_key, (64, 1, 1, 1), maxval=2 * SHIFT)
    direction = jax.random.rademacher(direction_key, (64, 1, 1, 1))
    x = jnp.broadcast_to(jnp.arange(8.0)[:, None], (64, 8, 8, 3)) + phase
    image1, image2 = (
        0.5 + 0.4 * jnp.sin(np.pi * position / SHIFT) for position in (x, x - SHIFT * direction)
    )
    # Without noise in the labels, every flow between the two modes would have the same endpoint
    # error.
    flow = SHIFT * direction * jnp.array([1, 0]) + 0.5 * jax.random.normal(key, (64, 1, 1, 2))
    return {"image1": image1, "image2": image2, "flow": jnp.broadcast_to(flow, (64, 8, 8, 2))}


def train_and_predict(head):
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 400))
    options = {"loss": winner_loss, "optimizer": optimizer, "steps": 400, "progress": False}
    model = flowunc.train(Headed(SmallBackbone(), head), jax.jit(sample_stripe_batch), **options)
    test_batch = sample_stripe_batch(jax.random.key(7))
    return model(test_batch["image1"][:4], test_batch["image2"][:4])


def test_hypotheses_head_learns_both_modes_of_bimodal_flow():
    flows = np.asarray(train_and_predict(HypothesesHead(2)).members.mean)
    for motion in [SHIFT, 0], [-SHIFT, 0]:
        assert np.linalg.norm(flows - motion, axis=-1).min(-1).max() < 0.5


def test_headed_without_head_learns_mean_of_bimodal_flow():
    assert np.abs(train_and_predict(None).mean).max() < 1


@pytest.mark.quick
def test_hypotheses_head_initializes_each_hypothesis_as_best_for_some_pixels(random):
    head = HypothesesHead()
    features = random.normal(size=(1, 8, 8, 16)).astype(np.float32)
    estimate = Estimate(np.full((1, 30, 31, 2), 5, np.float32), features, None, [])
    flows = jax.jit(head.init_with_output)(jax.random.key(0), estimate)[0].members.mean
    ground_truth = 5 + 0.5 * random.normal(size=(1, 30, 31, 1, 2))
    best_indices = np.linalg.norm(flows - ground_truth, axis=-1).argmin(-1)
    assert np.bincount(best_indices.ravel(), minlength=8).min() > 0.04 * best_indices.size


def test_winner_loss_accepts_compact_backbone_stages():
    module = Headed(CompactBackbone((8, 8, 8, 24), (24, 8, 8), (1, 1, 1)), HypothesesHead(3))

    def compute_metrics(frame):
        stages, _ = module.init_with_output(jax.random.key(0), frame, frame, train=True)
        return winner_loss(stages, {"flow": frame[..., :2]})[1]

    names = set(jax.eval_shape(compute_metrics, np.zeros((1, 40, 50, 3), np.float32)))
    assert names == {"matching_nll", "epe", "winner_epe", "winner_nll", "variation"}
