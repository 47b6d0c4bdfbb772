"""Zero flow as a candidate, and the raw frame differences that indicate it.

The encoder normalises local contrast, so its descriptors cannot distinguish two identical
textureless regions from two unrelated ones. Raw differences can.
"""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from flowunc import ops
from flowunc.models.compact.encoder import Encoding, Level
from flowunc.models.layers import apply_symlog, maybe_stop_gradient
from flowunc.ops.bilinear import warp_finite
from flowunc.ops.numerics import promote_to_float32

_STRIDES = 16, 8, 4
_NOISE_FLOOR = 0.001  # A quarter of an 8-bit level.
_INITIAL_LOGIT = -5.0  # Added to a trained backbone, the cues start with almost no effect.


class LevelFeatures(struct.PyTreeNode):
    """The cues on one level's grid. Arrays are (N, H, W, C), and flow is in the level's cells."""

    colours: tuple[Array, Array]
    score: Array  # The descriptors' cosine similarity at zero flow.
    kernels: dict[str, Array]
    enabled: Array

    def embed_differences(self, flow: Array, score: Array) -> Array:
        """Embeds the comparison of `flow`, whose cosine similarity is `score`, with zero flow."""
        features = [_compare_colours(*self.colours, flow), 4 * (self.score - score)]
        return self.enabled * jnp.concatenate(features, -1) @ self.kernels["read"]

    def compute_zero_flow_weight(self, hidden: Array, score: Array) -> Array:
        """Returns the weight of zero flow, in 0..1, against the mixture of all other candidates."""
        learned = 4 * promote_to_float32(hidden) @ self.kernels["gate"]
        return self.enabled * nn.sigmoid(learned + 4 * (self.score - score) + _INITIAL_LOGIT)


class ZeroFlowFeatures(struct.PyTreeNode):
    """A pair's differences at stride 4, and the kernels that embed them."""

    colours: tuple[Array, Array]
    energies: Array  # Mean squares: the pixels' difference, the cells' difference, the contrast.
    pixel_differences: Array  # (N, H, W, 16): the absolute grey difference of each pixel.
    kernels: dict[str, dict[str, Array]]
    enabled: Array  # (N, 1, 1, 1): 0 for a pair that is dropped out, else 1.
    stop_gradient: bool = struct.field(pytree_node=False)

    def select_level(
        self, stride: int, level1: Level, level2: Level
    ) -> tuple[LevelFeatures, Array]:
        """Returns the cues on these levels' grid, with `stride`'s kernels, and a context term."""
        factor = self.energies.shape[1] // level1.descriptors.shape[1]
        colour1, colour2 = (ops.average_pool(colour, factor) for colour in self.colours)
        products = maybe_stop_gradient(level1.descriptors * level2.descriptors, self.stop_gradient)
        score = promote_to_float32(products).sum(-1, keepdims=True)
        kernels = self.kernels[f"stride{stride}"]
        features = _compress_energy(ops.average_pool(self.energies, factor))
        embedding = self.enabled * features @ kernels["context"]
        return LevelFeatures((colour1, colour2), score, kernels, self.enabled), embedding

    def embed_for_head(self, flow: Array) -> Array:
        """Returns a term for the features of the upsampling mask and the head, at `flow`."""
        # A failed match has an error of the order of the frame's size.
        log_size = math.log(4 * math.sqrt(flow.shape[1] * flow.shape[2]) / 512)
        features = [
            _compare_colours(*self.colours, maybe_stop_gradient(flow, self.stop_gradient)),
            _compress_energy(self.energies),
            apply_symlog(50 * self.pixel_differences) / 2,
            jnp.full_like(flow[..., :1], min(max(log_size, -0.8), 0.8)),
        ]
        return self.enabled * jnp.concatenate(features, -1) @ self.kernels["head"]["read"]


class ZeroFlowCues(nn.Module):
    """Maps two encodings to the `ZeroFlowFeatures` that `CompactBackbone.match` takes.

    The parameters are separate from the backbone's, so that a default `CompactBackbone` can run the
    shipped backbone weights with another head. `dropout` keeps it accurate without the cues.

    Attributes:
        widths: the updates' channels at strides 16, 8 and 4.
        dropout: the fraction of training pairs for which the cues are disabled.
    """

    widths: tuple[int, ...]
    dropout: float = 0.0
    stop_gradient: bool = True

    @nn.compact
    def __call__(
        self, encoding1: Encoding, encoding2: Encoding, train: bool = False
    ) -> ZeroFlowFeatures:
        def create_kernels(group: str, **shapes: tuple[int, int]) -> dict[str, Array]:
            return {
                name: self.param(f"{group}_{name}", nn.initializers.zeros, shape)
                for name, shape in shapes.items()
            }

        kernels = {"head": create_kernels("head", read=(22, self.widths[-1]))}
        for stride, width in zip(_STRIDES, self.widths, strict=True):
            group = f"stride{stride}"
            kernels[group] = create_kernels(
                group, context=(3, width), read=(3, width), gate=(width, 1)
            )

        enabled = jnp.ones((len(encoding1.grey), 1, 1, 1), encoding1.grey.dtype)
        if train and self.dropout:
            enabled *= jax.random.uniform(self.make_rng("dropout"), enabled.shape) >= self.dropout

        cells1, cells2 = (ops.space_to_depth(x.grey, 4) for x in (encoding1, encoding2))
        contrast = cells1 - cells1.mean(-1, keepdims=True)
        residuals = cells2 - cells1, encoding2.colour - encoding1.colour, contrast
        energies = jnp.concatenate([_compute_energy(x) for x in residuals], -1)
        colours = encoding1.colour, encoding2.colour
        return ZeroFlowFeatures(
            colours, energies, jnp.abs(residuals[0]), kernels, enabled, self.stop_gradient
        )


def _compare_colours(colour1: Array, colour2: Array, flow: Array) -> Array:
    """(..., 2): the colour difference at `flow`, and its excess over the one at zero flow."""
    at_flow, at_zero = (
        _compress_energy(_compute_energy(other - colour1))
        for other in (warp_finite(colour2, flow, border="edge"), colour2)
    )
    return jnp.concatenate([at_flow, 2 * (at_flow - at_zero)], -1)


def _compute_energy(residual: Array) -> Array:
    return jnp.square(residual).mean(-1, keepdims=True)


def _compress_energy(energy: Array) -> Array:
    """Maps energies from 0 to 1 logarithmically to about -1.5 to 2."""
    return jnp.log(energy + _NOISE_FLOOR**2) / 4 + 2
