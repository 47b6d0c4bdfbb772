"""Supervised losses for surface normals. All but `held_normals_loss` are from Bae et al. (2021).

A batch holds `normals` (N, H, W, 3), and may hold the mask `valid` (N, H, W). Each loss is the
unweighted sum over stages of a mean over all valid pixels of the batch. Unlike in the authors'
code, pixels with an error below 2.56 degrees are included: excluding them keeps kappa below 45.
The loss and metrics of an ensemble's prediction are the means of those of its members.
"""

from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array

from flowunc.distributions import Distribution, Point
from flowunc.distributions.spherical import compute_angle
from flowunc.losses.supervised import (
    LossMetrics,
    average_member_losses,
    average_over_batch,
    compute_poisson_deviance,
)
from flowunc.losses.targets import replace_masked_non_finite, sample_normal_targets
from flowunc.models.outputs import ModuleOutput, convert_to_stages
from flowunc.ops.numerics import subtract_saturating


@average_member_losses
def normals_loss(output: ModuleOutput, batch: Mapping[str, Array]) -> tuple[Array, LossMetrics]:
    """The negative log likelihood, or the angular loss for a `Direction`.

    Args:
        output: A distribution over normals, or a list of stages.
        batch: `normals` (N, H, W, 3), and optionally `valid` (N, H, W).

    Returns:
        The scalar loss, and the last stage's mean angular error as the metric "degrees".

    Raises:
        InputError: If `batch` has no `normals`, or if the shapes do not match.
    """

    def compute_pixel_loss(prediction: Distribution, target: Array) -> Array:
        if isinstance(prediction, Point):
            return compute_angle(prediction.mean, target)
        return -prediction.log_prob(target)

    return _sum_stage_losses(compute_pixel_loss, output, batch)


@average_member_losses
def angular_loss(output: ModuleOutput, batch: Mapping[str, Array]) -> tuple[Array, LossMetrics]:
    """The angle to the ground truth in radians, which trains no uncertainty.

    Args:
        output: A distribution over normals, or a list of stages.
        batch: `normals` (N, H, W, 3), and optionally `valid` (N, H, W).

    Returns:
        The scalar loss, and the last stage's mean angular error as the metric "degrees".

    Raises:
        InputError: If `batch` has no `normals`, or if the shapes do not match.
    """
    return _sum_stage_losses(
        lambda prediction, target: compute_angle(prediction.mean, target), output, batch
    )


@average_member_losses
def l2_loss(output: ModuleOutput, batch: Mapping[str, Array]) -> tuple[Array, LossMetrics]:
    """The squared distance to the ground truth, 2 - 2 cos(theta), which trains no uncertainty.

    Args:
        output: A distribution over normals, or a list of stages.
        batch: `normals` (N, H, W, 3), and optionally `valid` (N, H, W).

    Returns:
        The scalar loss, and the last stage's mean angular error as the metric "degrees".

    Raises:
        InputError: If `batch` has no `normals`, or if the shapes do not match.
    """

    def compute_pixel_loss(prediction: Distribution, target: Array) -> Array:
        squares = jnp.square(subtract_saturating(prediction.mean, target))
        return jnp.asarray(sum(jnp.moveaxis(squares, -1, 0)))

    return _sum_stage_losses(compute_pixel_loss, output, batch)


@average_member_losses
def held_normals_loss(
    output: ModuleOutput, batch: Mapping[str, Array], *, spread: float = 1.0
) -> tuple[Array, LossMetrics]:
    """The angular error, plus the Poisson deviance between it and the expected error.

    "Held" means that the deviance stops the gradient of the angular error. A network therefore
    cannot down-weight a difficult pixel by predicting high uncertainty, as it can under the
    likelihood. The deviance is minimal when the expected error is the mean error.

    Args:
        output: A distribution over normals, or a list of stages.
        batch: `normals` (N, H, W, 3), and optionally `valid` (N, H, W).
        spread: The weight of the deviance, which is the term that trains the uncertainty.

    Returns:
        The scalar loss, and the last stage's mean angular error as the metric "degrees".

    Raises:
        InputError: If `batch` has no `normals`, or if the shapes do not match.
    """

    def compute_pixel_loss(prediction: Distribution, target: Array) -> Array:
        error = compute_angle(prediction.mean, target)
        expected_error = jnp.radians(prediction.expected_error)
        return error + spread * compute_poisson_deviance(error, expected_error)

    return _sum_stage_losses(compute_pixel_loss, output, batch)


def _sum_stage_losses(
    pixel_loss: Callable[[Distribution, Array], Array],
    output: ModuleOutput,
    batch: Mapping[str, Array],
) -> tuple[Array, LossMetrics]:
    """If the last stage has sampled points, "degrees" is the mean over those points."""
    total = jnp.zeros(())
    for stage in convert_to_stages(output):
        target, valid_mask = sample_normal_targets(stage, batch)
        prediction = replace_masked_non_finite(stage.prediction, valid_mask)
        total += average_over_batch(pixel_loss(prediction, target), valid_mask)
    error = average_over_batch(compute_angle(prediction.mean, target), valid_mask)
    return total, {"degrees": jnp.degrees(error)}
