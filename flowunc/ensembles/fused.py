"""Test-time augmentation for flow, fused by inverse-variance weighting."""

from collections.abc import Sequence
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowunc import ops
from flowunc.errors import InputError
from flowunc.losses.supervised import endpoint_error
from flowunc.models.compact.network import CompactBackbone, compute_downscale_and_padding
from flowunc.models.flow_prediction import DownscaledPrediction, FlowPrediction
from flowunc.models.module_api import ExecutionMode
from flowunc.ops.numerics import promote_to_float32

# Each flip is (x_sign, y_sign). Successive scales alternate between the two pairs.
_FLIP_PAIRS = ((1, 1), (-1, -1)), ((-1, 1), (1, -1))


class Fused(nn.Module):
    """Runs `member` on flipped and rescaled views of the frames, and fuses the predictions.

    The errors of the views partly cancel, and the uncertainty grows where the views disagree.
    A call maps two (N, H, W, 3) frames in [0, 1] to a `FlowPrediction` of the same size.

    Attributes:
        member: A flow module that returns a `FlowPrediction`.
        enlargements: Scale factors to use in addition to 1. Each scale gives two flipped views.
        max_pixels: Frames with more pixels are downsampled first, as in `CompactBackbone`.

    Raises:
        InputError: When called, if `member` does not return a `FlowPrediction`.
    """

    member: nn.Module
    enlargements: tuple[float, ...] = (4 / 3,)
    max_pixels: int = CompactBackbone.max_pixels

    execution_mode: ClassVar[ExecutionMode] = ExecutionMode.BUCKETED

    def __call__(self, image1: Array, image2: Array) -> FlowPrediction:
        height, width = image1.shape[1:3]
        downscale_factor, *padded_size = compute_downscale_and_padding(
            height, width, self.max_pixels
        )
        frames = [
            ops.average_pool(promote_to_float32(ops.pad_to(x, *padded_size)), downscale_factor)
            for x in (image1, image2)
        ]
        views = [
            view
            for index, scale in enumerate((1, *self.enlargements))
            for view in self._predict_views(frames, scale, _FLIP_PAIRS[index % 2])
        ]
        flows, expected_errors, predictions = zip(*views, strict=True)
        fused = DownscaledPrediction.from_coarse_prediction(
            fuse_predictions(flows, expected_errors, predictions[0]), downscale_factor
        ).upsample_prediction()
        return jax.tree.map(lambda field: field[:, :height, :width], fused)

    @nn.nowrap
    def get_padded_size(self, height: int, width: int) -> tuple[int, int]:
        """Returns the (height, width) to which frames of the specified size are padded."""
        return compute_downscale_and_padding(height, width, self.max_pixels)[1:]

    def _predict_views(
        self, frames: list[Array], scale: float, flips: tuple[tuple[int, int], ...]
    ) -> list[tuple[Array, Array, FlowPrediction]]:
        """Returns each view's flow and expected error on the input grid, and its raw prediction."""
        batch_size, height, width, _ = frames[0].shape
        scaled_shape = batch_size, round(scale * height), round(scale * width), 3
        scaled_frames = [jax.image.resize(x, scaled_shape, "cubic").clip(0, 1) for x in frames]
        predictions = self.member(
            *(
                jnp.concatenate([x[:, ::y_sign, ::x_sign] for x_sign, y_sign in flips])
                for x in scaled_frames
            )
        )
        if not isinstance(predictions, FlowPrediction):
            raise InputError(
                "`member` of `Fused` must return a FlowPrediction, as a mixture head does, "
                f"got {type(predictions).__name__}"
            )
        views = []
        for index, (x_sign, y_sign) in enumerate(flips):
            prediction = jax.tree.map(
                lambda x, i=index: x[i * batch_size : (i + 1) * batch_size], predictions
            )
            flow = prediction.mean[:, ::y_sign, ::x_sign] * np.array([x_sign, y_sign], np.float32)
            expected_error = prediction.expected_error[:, ::y_sign, ::x_sign, None] / scale
            expected_error = ops.resize(expected_error, height, width)[..., 0]
            views.append((ops.resize_flow(flow, height, width), expected_error, prediction))
        return views


def average_by_inverse_variance(flows: Sequence[Array], expected_errors: Sequence[Array]) -> Array:
    """Averages (..., 2) flows, weighted by the inverse squares of their (...) expected errors."""
    precisions = [error**-2 for error in expected_errors]
    weights = [precision / sum(precisions) for precision in precisions]
    return jnp.asarray(sum(w[..., None] * flow for w, flow in zip(weights, flows, strict=True)))


def fuse_predictions(
    flows: Sequence[Array], expected_errors: Sequence[Array], first_prediction: FlowPrediction
) -> FlowPrediction:
    """Fuses the predictions of several views into one.

    Args:
        flows: Each view's (..., 2) flow, in pixels.
        expected_errors: Each view's (...) expected endpoint error, in pixels.
        first_prediction: The first view's distribution, which supplies the mixture's shape.

    Returns:
        `first_prediction`, centred on the inverse-variance mean. It is rescaled to the mean over
        views of the expected error plus half the view's distance from the fused flow.
    """
    mean = average_by_inverse_variance(flows, expected_errors)
    fused_error = sum(
        error + endpoint_error(flow, mean) / 2
        for flow, error in zip(flows, expected_errors, strict=True)
    ) / len(flows)
    log_factor = jnp.log(fused_error / expected_errors[0])[..., None]
    return first_prediction.replace(mean=mean, log_scale=first_prediction.log_scale + log_factor)
