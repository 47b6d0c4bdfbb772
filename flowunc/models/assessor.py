"""The network that predicts the uncertainty of a flow field from any source."""

import dataclasses
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowunc import ops
from flowunc.distributions import LaplaceMixture
from flowunc.models.compact.features import (
    ErrorScales,
    compute_error_scales,
    compute_geometry_features,
    compute_matching_features,
)
from flowunc.models.compact.network import CompactFlow
from flowunc.models.flow_prediction import FlowPrediction
from flowunc.models.heads import MIN_SCALE
from flowunc.models.layers import apply_symlog
from flowunc.models.module_api import ExecutionMode
from flowunc.models.outputs import Stage
from flowunc.models.uncertainty_unet import UncertaintyUNet
from flowunc.ops.numerics import compute_valid_flow_mask, promote_to_float32

UNKNOWN_SCALE = 2000.0  # In pixels: the scale of invalid flow, and the upper bound of all scales.


class Assessor(nn.Module):
    """Predicts the uncertainty of a given flow field, from any source, between two frames.

    A frozen flow network computes a reference flow. A small U-Net compares the two flows with each
    other and with the frames, and predicts the error distribution of the input flow.

    Attributes:
        opinion: the frozen network that computes the reference flow.
        widths: the U-Net's channels at strides 4, 8, 16, and so on up to 64.
        dtype: of the U-Net's layers.
    """

    opinion: CompactFlow = dataclasses.field(default_factory=CompactFlow)
    widths: tuple[int, ...] = (32, 48, 64, 64, 64)
    dtype: Any = None

    execution_mode: ClassVar[ExecutionMode] = ExecutionMode.BUCKETED

    @nn.compact
    def __call__(
        self, image1: Array, image2: Array, flow: Array, train: bool = False
    ) -> FlowPrediction | list[Stage]:
        """Predicts the error distribution of `flow`.

        Args:
            image1, image2: (N, H, W, 3) RGB in 0..1.
            flow: (N, H, W, 2) in pixels. In training it may be (N, K, H, W, 2): K flows that share
                one reference flow. Pixels that are NaN, infinite or marked as unknown get the scale
                `UNKNOWN_SCALE`.
            train: whether to predict only one pixel of every 4x4 cell.

        Returns:
            A prediction whose mean is `flow`; in training, one stage at the sampled pixels.
        """
        encoding1, encoding2 = self.opinion.encode(image1), self.opinion.encode(image2)
        estimate = self.opinion.match(encoding1, encoding2)
        reference, downscale_factor = self.opinion.head(estimate), estimate.shrink
        reference_error = 2 * reference.mean_scale[..., None]
        occlusion = ops.average_pool(reference.occlusion[..., None], 4 * downscale_factor)
        reference_matching = compute_matching_features(encoding1, encoding2, reference.mean)

        def compute_features(input_flow: Array) -> tuple[Array, ErrorScales]:
            input_flow = ops.pad_to(promote_to_float32(input_flow), *reference.mean.shape[1:3])
            input_flow = jnp.where(_compute_valid_mask(input_flow), input_flow, reference.mean)
            scales = compute_error_scales(
                input_flow, reference.mean, reference_error, downscale_factor
            )
            matching = compute_matching_features(encoding1, encoding2, input_flow)
            geometry = compute_geometry_features(input_flow, scales, downscale_factor)
            return jnp.concatenate([geometry, matching, matching - reference_matching], -1), scales

        unet = UncertaintyUNet(self.widths, 8, self.dtype, name="critic")
        context = jnp.concatenate([estimate.features / 2, 2 * occlusion], -1)
        height, width = flow.shape[-3:-1]
        if not train:
            features, scales = compute_features(flow)
            head_output = ops.upsample(ops.upsample(unet(context, features), 4), downscale_factor)
            head_output, scales, occlusion_logit = jax.tree.map(
                lambda x: x[:, :height, :width], (head_output, scales, reference.occlusion_logit)
            )
            mixture = _compute_mixture_parameters(flow, head_output, scales, downscale_factor)
            return FlowPrediction(flow, *mixture, occlusion_logit)

        flows = flow.reshape(len(flow), -1, height, width, 2).swapaxes(0, 1)
        pixels = _select_training_pixels(height, width)
        x, y = pixels[..., 0], pixels[..., 1]

        def compute_training_features(input_flow: Array) -> tuple[Array, Any]:
            features, scales = compute_features(input_flow)
            return features, jax.tree.map(lambda field: field[:, y, x], (input_flow, scales))

        features, (mean, scales) = jax.tree.map(
            lambda leaf: leaf.swapaxes(0, 1), ops.map_batch(compute_training_features, flows)
        )
        points = jnp.broadcast_to(pixels.astype(np.float32), mean.shape)
        head_output = unet(context[:, None], features)
        head_output = ops.sample(
            head_output, (points + 0.5) / (4 * downscale_factor) - 0.5, border="edge"
        )
        mixture = _compute_mixture_parameters(mean, head_output, scales, downscale_factor)
        return [Stage(LaplaceMixture(mean, *mixture), points)]

    @nn.nowrap
    def get_padded_size(self, height: int, width: int) -> tuple[int, int]:
        """Returns the (height, width) of the size bucket for frames of this size."""
        return self.opinion.get_padded_size(height, width)


def _compute_mixture_parameters(
    flow: Array, head_output: Array, scales: ErrorScales, downscale_factor: int
) -> tuple[Array, Array, Array]:
    """Returns the logits, log scales and stretch of a mixture of three components.

    The components are the cases that the input flow is correct, that the reference flow is correct,
    and that neither is. The U-Net only corrects scales that are measured at each pixel, so they
    keep sharp edges and follow errors of any magnitude.
    """
    logits, log_offsets, distance_weight, stretch_logit = jnp.split(head_output, [3, 6, 7], -1)
    distance, reference_error = scales.flow_distance, scales.reference_error
    base_scales = [
        jnp.sqrt(0.02 * downscale_factor * reference_error),
        distance / 2 + reference_error / 4,
        distance / 2 + reference_error + scales.flow_gradient / 4,
    ]
    log_scale = jnp.log(jnp.concatenate(base_scales, -1)) + 4 * jnp.tanh(log_offsets / 4)
    low, high = np.log([downscale_factor * MIN_SCALE, UNKNOWN_SCALE]).tolist()
    valid_mask = _compute_valid_mask(flow)
    log_scale = jnp.where(valid_mask, log_scale.clip(low, high), high)
    first_component = np.array([1, 0, 0], np.float32)
    logits = (
        2 * logits + distance_weight * apply_symlog(distance / reference_error) * first_component
    )
    # The ellipse is aligned with the difference of the two flows. Its axis ratio is at most 5.
    x, y = scales.difference_x, scales.difference_y
    stretch = jnp.concatenate([x * x - y * y, 2 * x * y], -1) / (
        distance**2 + (reference_error / 4) ** 2
    )
    return logits, log_scale, 0.8 * jnp.tanh(stretch_logit + 0.5) * stretch


def _compute_valid_mask(flow: Array) -> Array:
    return compute_valid_flow_mask(jnp.asarray(flow))[..., None]


def _select_training_pixels(height: int, width: int) -> np.ndarray:
    """Returns the (x, y) of one pixel per 4x4 cell, cycling through the 16 offsets in a cell."""
    row, column = np.indices((height // 4, width // 4))
    return np.stack([4 * column + row % 4, 4 * row + column % 4], -1)
