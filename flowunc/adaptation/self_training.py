"""The objective of `flowunc.adapt`: a photometric loss, regularised towards a pseudo-label."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import struct
from jax import Array

from flowunc import ops
from flowunc.ensembles.fused import average_by_inverse_variance
from flowunc.losses import photometric
from flowunc.losses.supervised import average_per_image, endpoint_error
from flowunc.models.module_api import preprocess_images
from flowunc.ops.bilinear import warp_finite

_MAX_DISPLACEMENT = 3.0  # Pixels.


class Recipe(struct.PyTreeNode):
    """The hyperparameters of `flowunc.adapt`. experiments/fit_adapt.py selects the defaults.

    Attributes:
        guidance: The weight of the distance to the pseudo-label, per pixel of flow. The census
            term has weight 1.
        smoothness: The weight of the flow's second differences.
        target_displacement: The median change of the flow in the first step, as a fraction of the
            expected error. It determines the learning rate.
        max_learning_rate: The upper bound on that learning rate.
        blur: The standard deviation, in pixels, of the Gaussian blur before the census transform.
    """

    guidance: float = 0.05
    smoothness: float = 0.5
    target_displacement: float = 0.6
    max_learning_rate: float = 4e-4
    blur: float = 1.0


class AdaptationPair(struct.PyTreeNode):
    """One pair of frames, and the model's predictions for it before adaptation.

    Attributes:
        image1, image2: (1, H, W, 3) frames of any dtype that a model accepts.
        pseudo_label: (1, H, W, 2) flow towards which the prediction is regularised.
        expected_error: (1, H, W) expected endpoint error, in pixels.
        visible_mask: (1, H, W), true for the pixels that are also visible in frame 2.
        content_mask: (1, H, W), true for the pixels that are not padding.
    """

    image1: Array
    image2: Array
    pseudo_label: Array
    expected_error: Array
    visible_mask: Array
    content_mask: Array


def compute_pseudo_label(flows: Sequence[Array], expected_errors: Sequence[Array]) -> Array:
    """Moves the first (..., 2) flow towards the inverse-variance mean of all the flows.

    Averaging reduces small errors. Where the flows differ greatly, one of them is an outlier and
    the expected errors do not reliably identify it, so the change is below `_MAX_DISPLACEMENT`.
    """
    mean = average_by_inverse_variance(flows, expected_errors)
    fraction = _MAX_DISPLACEMENT / (_MAX_DISPLACEMENT + endpoint_error(mean, flows[0]))
    return flows[0] + fraction[..., None] * (mean - flows[0])


def compute_jump_penalty(flow: Array, initial_flow: Array, pair: AdaptationPair) -> Array:
    """Computes the mean flow change beyond `_MAX_DISPLACEMENT`, over the mean expected error.

    A change that large is a switch to another match. It can raise or lower the true error, and the
    census distance barely distinguishes the two cases.
    """
    excess_displacement = jnp.maximum(endpoint_error(flow, initial_flow) - _MAX_DISPLACEMENT, 0)
    return (
        average_per_image(excess_displacement, pair.content_mask)
        / average_per_image(pair.expected_error, pair.content_mask)
    )[0]


def compute_photometric_error(
    flow: Array, pair: AdaptationPair, blur: float = Recipe.blur
) -> Array:
    """Computes the mean census distance between frame 1 and warped frame 2 over visible pixels.

    Bilinear warping attenuates noise most at half-pixel offsets, which would bias the flow towards
    them. Blurring both frames first, with standard deviation `blur`, removes most of that noise.
    """
    kernel = jnp.exp(-((jnp.arange(-2, 3) / blur) ** 2) / 2)
    frames = photometric.convert_to_greyscale(
        jnp.stack(preprocess_images([pair.image1, pair.image2]))
    )
    for offsets in ([(i, 0) for i in range(-2, 3)], [(0, i) for i in range(-2, 3)]):
        taps = zip(kernel / kernel.sum(), ops.shifted(frames, offsets), strict=True)
        frames = ops.materialized(jnp.asarray(sum(weight * shifted for weight, shifted in taps)))
    warped = warp_finite(frames[1], flow, border="edge")
    return average_per_image(
        photometric.compute_census_distance(frames[0], warped, 1), pair.visible_mask
    )[0]


def compute_self_training_loss(flow: Array, pair: AdaptationPair, recipe: Recipe) -> Array:
    """Computes the scalar loss of a (1, H, W, 2) flow.

    The pseudo-label and smoothness terms constrain the flow in textureless and occluded regions,
    where the photometric term does not.
    """
    distance = average_per_image(endpoint_error(flow, pair.pseudo_label), pair.content_mask)[0]
    smoothness_loss = photometric.compute_smoothness_loss(
        flow, *preprocess_images([pair.image1]), order=2, edge_sensitivity=30.0
    )[0]
    return (
        compute_photometric_error(flow, pair, recipe.blur)
        + recipe.guidance * distance
        + recipe.smoothness * smoothness_loss
    )
