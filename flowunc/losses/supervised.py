"""Supervised losses for optical flow.

A batch holds `flow` (N, H, W, 2) in pixels, and may hold the masks `valid` and `occluded`
(N, H, W). A module's output is one distribution, or a list of stages from first to last. The
loss and metrics of an ensemble's prediction are the means of those of its members.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array

from flowunc.distributions import Distribution, Point
from flowunc.distributions.ensemble import Hypotheses, average_over_members, select_nearest_member
from flowunc.distributions.matches import Matches
from flowunc.distributions.mixtures import AxisMixture
from flowunc.errors import InputError
from flowunc.losses.targets import (
    FlowTargets,
    downsample_flow_targets,
    extract_flow_targets,
    replace_masked_non_finite,
    sample_flow_targets,
)
from flowunc.models.outputs import ModuleOutput, Stage, convert_to_stages
from flowunc.ops.numerics import MAX_DIFFERENCE, clip_finite, compute_safe_abs, subtract_saturating

type LossMetrics = dict[str, Array]
type StageLoss = Callable[[Distribution, FlowTargets], tuple[Array, LossMetrics]]


def average_member_losses[Loss: Callable[..., Any]](loss: Loss) -> Loss:
    """Makes `loss` fit each member of an ensemble individually, and not their combination."""

    @functools.wraps(loss)
    def compute_mean_loss(output: ModuleOutput, *arguments: Any, **options: Any) -> Any:
        return average_over_members(lambda member: loss(member, *arguments, **options), output)

    return cast(Loss, compute_mean_loss)


@average_member_losses
def flow_loss(
    output: ModuleOutput,
    batch: Mapping[str, Array],
    *,
    decay: float = 0.8,
    likelihood: float = 0.15,
    matching: float = 0.15,
    occlusion: float = 0.5,
    ranking: float = 0.0,
) -> tuple[Array, LossMetrics]:
    """The default flow loss, which trains the uncertainty without changing the mean's gradient.

    The mean is trained on the square root of each image's endpoint error, so that scenes with large
    motion do not dominate. The scale is trained on the likelihood of that error, with the error's
    gradient stopped.

    Args:
        output: A distribution over flow, or a list of stages.
        batch: `flow` (N, H, W, 2), and optionally `valid` and `occluded` (N, H, W).
        decay: The weight of each stage relative to the next one.
        likelihood: The weight of the negative log likelihood.
        matching: The weight of a `Matches` stage.
        occlusion: The weight of the occlusion cross-entropy.
        ranking: The weight of the Poisson deviance between the expected and the actual errors.

    Returns:
        The scalar loss and the last stage's metrics: "epe" and, where they apply, "nll",
        "deviance", "occlusion_nll" and "matching_nll".

    Raises:
        InputError: If `batch` has no `flow`, or if the shapes do not match.
    """

    def compute_stage_loss(
        prediction: Distribution, targets: FlowTargets
    ) -> tuple[Array, LossMetrics]:
        error = average_per_image(endpoint_error(prediction.mean, targets.flow), targets.valid)
        total, metrics = jnp.sqrt(error + 0.05).mean(), {"epe": error.mean()}
        if not isinstance(prediction, Point):
            target = prediction.mean + jax.lax.stop_gradient(targets.flow - prediction.mean)
            metrics["nll"] = average_per_image(-prediction.log_prob(target), targets.valid).mean()
            total += likelihood * metrics["nll"]
            if ranking:
                metrics["deviance"] = _compute_deviance_loss(prediction, targets)
                total += ranking * metrics["deviance"]
        if "occluded" in batch and hasattr(prediction, "occlusion_logit"):
            logit = clip_finite(prediction.occlusion_logit, -MAX_DIFFERENCE, MAX_DIFFERENCE)
            cross_entropy = optax.sigmoid_binary_cross_entropy(logit, targets.occluded)
            metrics["occlusion_nll"] = average_per_image(cross_entropy, targets.valid).mean()
            total += occlusion * metrics["occlusion_nll"]
        return total, metrics

    return _sum_stage_losses(compute_stage_loss, output, batch, decay, matching)


@average_member_losses
def likelihood_loss(
    output: ModuleOutput, batch: Mapping[str, Array], *, decay: float = 0.8, matching: float = 0.15
) -> tuple[Array, LossMetrics]:
    """The negative log likelihood (Ilg et al., 2018), or the endpoint error for a `Point`.

    Args:
        output: A distribution over flow, or a list of stages.
        batch: `flow` (N, H, W, 2), and optionally `valid` and `occluded` (N, H, W).
        decay: The weight of each stage relative to the next one.
        matching: The weight of a `Matches` stage.

    Returns:
        The scalar loss and the last stage's metrics: "epe" and, where they apply, "nll" and
        "matching_nll".

    Raises:
        InputError: If `batch` has no `flow`, or if the shapes do not match.
    """
    return _sum_stage_losses(_compute_likelihood_term, output, batch, decay, matching)


@average_member_losses
def winner_loss(
    output: ModuleOutput,
    batch: Mapping[str, Array],
    *,
    smoothness: float = 0.1,
    decay: float = 0.8,
    matching: float = 0.15,
) -> tuple[Array, LossMetrics]:
    """The winner-takes-all loss: `likelihood_loss` of only the nearest of several `Hypotheses`.

    This is equations 14 to 16 of Ilg et al. (2018). The winner at each pixel is selected by its
    endpoint error, even if the loss is its likelihood.

    Args:
        output: A distribution over flow, or a list of stages.
        batch: `flow` (N, H, W, 2), and optionally `valid` and `occluded` (N, H, W).
        smoothness: The weight of the total variation of all hypotheses. The paper's value of 1 also
            smooths the flow that a `HypothesesHead` adds its offsets to, which lowers accuracy.
        decay: The weight of each stage relative to the next one.
        matching: The weight of a `Matches` stage.

    Returns:
        The scalar loss and the metrics of `likelihood_loss`. For `Hypotheses`, their names have the
        prefix "winner_", and "variation" is added.

    Raises:
        InputError: If `batch` has no `flow`, or if the shapes do not match.
    """
    stage_loss = functools.partial(_compute_winner_term, smoothness=smoothness)
    return _sum_stage_losses(stage_loss, output, batch, decay, matching)


@average_member_losses
def multiscale_loss(
    output: ModuleOutput,
    batch: Mapping[str, Array],
    *,
    weights: Sequence[float] = (1 / 16, 1 / 16, 1 / 16, 1 / 8, 1 / 4),
    smoothness: float = 1.0,
    coverage: float = 2 / 3,
) -> tuple[Array, LossMetrics]:
    """FlowNet's loss: a weighted sum of the mean losses of the pyramid levels.

    A level's loss is as in `winner_loss`: the endpoint error of a `Point`, the negative log
    likelihood of a distribution, or the loss of the nearest hypothesis.

    Args:
        output: One stage for each pyramid level, from coarse to fine.
        batch: `flow` (N, H, W, 2), and optionally `valid` and `occluded` (N, H, W).
        weights: The weight of each level, from coarse to fine.
        smoothness: The weight of the total variation of all hypotheses.
        coverage: The minimum labelled fraction of a level's pixel for it to be valid. Sparse ground
            truth, such as KITTI's, needs a small value.

    Returns:
        The scalar loss and the finest level's metrics, as for `winner_loss`.

    Raises:
        InputError: If `batch` has no `flow`, or if `weights` and `output` differ in length.
    """
    stages, targets = convert_to_stages(output), extract_flow_targets(batch)
    if len(stages) != len(weights):
        raise InputError(
            f"`weights` must have one value per stage, got {len(weights)} weights for "
            f"{len(stages)} stage(s); for a network other than FlowNet, use `likelihood_loss` or "
            "`winner_loss`"
        )
    total = jnp.zeros(())
    for stage, weight in zip(stages, weights, strict=True):
        level_targets = downsample_flow_targets(targets, stage.prediction.mean.shape[1:3], coverage)
        prediction = replace_masked_non_finite(stage.prediction, level_targets.valid)
        loss, metrics = _compute_winner_term(prediction, level_targets, smoothness)
        total += weight * loss
    return total, metrics


@average_member_losses
def sequence_loss(
    output: ModuleOutput,
    batch: Mapping[str, Array],
    *,
    decay: float = 0.8,
    max_flow: float = 400.0,
    likelihood: float = 0.15,
) -> tuple[Array, LossMetrics]:
    """The loss of RAFT, GMA and SEA-RAFT: an exponentially weighted sum over all iterations.

    For SEA-RAFT's mixture, a stage's loss is the negative log likelihood per axis, averaged over
    the included pixels. For any other stage it is RAFT's absolute error per axis, averaged over all
    pixels, with zero at the excluded ones.

    Args:
        output: A distribution over flow, or one stage for each iteration.
        batch: `flow` (N, H, W, 2), and optionally `valid` (N, H, W).
        decay: The weight of each stage relative to the next one.
        max_flow: Only valid pixels with a smaller flow magnitude, in pixels, are included.
        likelihood: For a head's distribution, the weight of the negative log likelihood of the
            error, whose gradient is stopped.

    Returns:
        The scalar loss and the last stage's metrics: "epe" and, for a distribution, "nll".

    Raises:
        InputError: If `batch` has no `flow`, or if the shapes do not match.
    """
    total, metrics = jnp.zeros(()), {}
    for stage in convert_to_stages(output):
        targets = sample_flow_targets(stage, batch)
        mask = targets.valid & (jnp.square(targets.flow).sum(-1) < max_flow**2)
        prediction = replace_masked_non_finite(stage.prediction, mask)
        error = subtract_saturating(targets.flow, prediction.mean)
        metrics["epe"] = average_over_batch(endpoint_error(prediction.mean, targets.flow), mask)
        if isinstance(prediction, AxisMixture):
            metrics["nll"] = average_over_batch(-prediction.log_prob(targets.flow), mask)
            stage_loss = metrics["nll"] / 2
        else:
            stage_loss = jnp.where(mask[..., None], jnp.abs(error), 0).mean()
            if not isinstance(prediction, Point):
                target = prediction.mean + jax.lax.stop_gradient(error)
                metrics["nll"] = average_over_batch(-prediction.log_prob(target), mask)
                stage_loss += likelihood * metrics["nll"]
        total = decay * total + stage_loss
    return total, metrics


@average_member_losses
def assessment_loss(
    output: list[Stage], batch: Mapping[str, Array], *, ranking: float = 1.0
) -> tuple[Array, LossMetrics]:
    """The assessor's loss: the negative log likelihood of each flow's error, plus a deviance.

    Args:
        output: The assessor's one stage, whose second axis indexes the flows of a pair.
        batch: "flow" holds the flows to assess, and "truth" the ground truth.
        ranking: The weight of the Poisson deviance between the expected and the actual errors.

    Returns:
        The scalar loss, and the metrics "nll" and "deviance".
    """
    (stage,) = convert_to_stages(output)
    targets = sample_flow_targets(stage, {**batch, "flow": batch["truth"]})
    # Each flow of a pair is averaged as a separate image.
    prediction, targets = jax.tree.map(
        lambda x: jax.lax.collapse(x, 0, 2), (stage.prediction, targets)
    )
    prediction = replace_masked_non_finite(prediction, targets.valid)
    metrics = {
        "nll": average_per_image(-prediction.log_prob(targets.flow), targets.valid).mean(),
        "deviance": _compute_deviance_loss(prediction, targets),
    }
    return metrics["nll"] + ranking * metrics["deviance"], metrics


def endpoint_error(flow: Array, truth: Array) -> Array:
    """The Euclidean distance between two flows, with a finite gradient where they are equal.

    Args:
        flow: (..., 2) predicted flow, in pixels.
        truth: (..., 2) ground-truth flow, in pixels.

    Returns:
        (...) distances in pixels, each at least 1e-4.
    """
    difference = subtract_saturating(flow, truth)
    return jnp.sqrt(difference[..., 0] ** 2 + difference[..., 1] ** 2 + 1e-8)


def average_per_image(values: Array, mask: Array) -> Array:
    """Returns the (N,) means of (N, ...) `values` over `mask`, or zero where the mask is empty."""
    axes = tuple(range(1, values.ndim))
    return jnp.where(mask, values, 0).sum(axes) / jnp.maximum(mask.sum(axes), 1)


def average_over_batch(values: Array, mask: Array) -> Array:
    """Returns the scalar mean of `values` over `mask`, or zero if the mask is empty."""
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)


def compute_poisson_deviance(error: Array, expected_error: Array) -> Array:
    """Computes the elementwise Poisson deviance, with the gradient of `error` stopped.

    Its expectation is minimal where `expected_error` is the mean of `error`.
    """
    error = jax.lax.stop_gradient(error)
    return error * jnp.log(error / expected_error) - error + expected_error


def _compute_deviance_loss(prediction: Distribution, targets: FlowTargets) -> Array:
    """Computes the Poisson deviance of the expected errors, normalised per image.

    A likelihood gives little weight to the few large errors that dominate a sparsification curve.
    The deviance weights each pixel by its fraction of the total error.
    """
    error, expected_error = endpoint_error(prediction.mean, targets.flow), prediction.expected_error
    deviance = average_per_image(compute_poisson_deviance(error, expected_error), targets.valid)
    scale = jax.lax.stop_gradient(average_per_image(error + expected_error, targets.valid)) / 2
    return (deviance / (scale + 1e-3)).mean()


def _sum_stage_losses(
    stage_loss: StageLoss,
    output: ModuleOutput,
    batch: Mapping[str, Array],
    decay: float,
    matching_weight: float,
) -> tuple[Array, LossMetrics]:
    """Sums `stage_loss` over the stages, each weighted by `decay` relative to the next one.

    A `Matches` stage supervises features and is not a flow estimate, so its weight does not decay.
    """
    total = matching_loss = jnp.zeros(())
    metrics: LossMetrics = {}
    for stage in convert_to_stages(output):
        prediction, targets = stage.prediction, sample_flow_targets(stage, batch)
        if isinstance(prediction, Matches):
            mask = targets.valid & ~targets.occluded
            prediction = replace_masked_non_finite(prediction, mask)
            nll = average_per_image(-prediction.log_prob(targets.flow), mask)
            metrics["matching_nll"] = nll.mean()
            matching_loss += matching_weight * nll.mean()
        else:
            prediction = replace_masked_non_finite(prediction, targets.valid)
            loss, stage_metrics = stage_loss(prediction, targets)
            total, metrics = decay * total + loss, metrics | stage_metrics
    return total + matching_loss, metrics


def _compute_likelihood_term(
    prediction: Distribution, targets: FlowTargets
) -> tuple[Array, LossMetrics]:
    error = average_per_image(endpoint_error(prediction.mean, targets.flow), targets.valid).mean()
    if isinstance(prediction, Point):
        return error, {"epe": error}
    nll = average_per_image(-prediction.log_prob(targets.flow), targets.valid).mean()
    return nll, {"epe": error, "nll": nll}


def _compute_winner_term(
    prediction: Distribution, targets: FlowTargets, smoothness: float
) -> tuple[Array, LossMetrics]:
    if not isinstance(prediction, Hypotheses):
        return _compute_likelihood_term(prediction, targets)
    loss, metrics = _compute_likelihood_term(
        select_nearest_member(prediction.members, targets.flow), targets
    )
    variation = _compute_total_variation(prediction.members.mean)
    metrics = {f"winner_{name}": value for name, value in metrics.items()}
    return loss + smoothness * variation, metrics | {"variation": variation}


def _compute_total_variation(flows: Array) -> Array:
    """Sums the absolute differences between neighbours of (N, H, W, M, 2) flows, per pixel."""
    batch_size, height, width = flows.shape[:3]
    flows = clip_finite(flows, -MAX_DIFFERENCE, MAX_DIFFERENCE)
    # With a zero gradient at zero, a constant field stays constant.
    total = sum(compute_safe_abs(jnp.diff(flows, axis=axis)).sum() for axis in (1, 2))
    return jnp.asarray(total) / (batch_size * height * width)
