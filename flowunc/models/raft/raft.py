"""RAFT (Teed and Deng, 2020) and its extension GMA (Jiang et al., 2021)."""

import functools
from collections.abc import Callable
from typing import Any, Literal, get_args

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowunc import ops
from flowunc.distributions import Point
from flowunc.errors import InputError
from flowunc.models.layers import (
    ConvParams,
    apply_batch_norm,
    apply_conv,
    apply_instance_norm,
    skip_norm,
)
from flowunc.models.raft.base import STRIDE, EncodedFrame, RAFTBase, RecurrentState
from flowunc.models.raft.encoder import Encoder
from flowunc.models.raft.update import ConvGRU, ConvHead, GRUFunction, MaskHead, MotionEncoder
from flowunc.ops.attention import build_attention
from flowunc.ops.correlation_pyramid import build_correlation_pyramid
from flowunc.ops.numerics import promote_to_float32
from flowunc.ops.resolution import resize_aligned_finite

type AttentionVariant = Literal["content", "position_only", "position_and_content"]
_MAX_POSITION_COUNT = 160  # Cells along each axis that GMA's position tables cover.


class RAFT(RAFTBase):
    """RAFT, in which a GRU refines the flow from lookups in an all-pairs correlation pyramid.

    Without a `head` it predicts a `Point`. See `RAFTBase` for the other fields and for the inputs.

    Attributes:
        small: whether to use the paper's small architecture, which upsamples bilinearly.
    """

    small: bool = False

    def setup(self) -> None:
        dtype = self.dtype
        if self.small:
            self.features = Encoder(
                128, (32, 64, 96), apply_instance_norm, bottleneck=True, dtype=dtype
            )
            self.context = Encoder(96 + 64, (32, 64, 96), skip_norm, bottleneck=True, dtype=dtype)
            self.motion = MotionEncoder(82, (96,), (64, 32), dtype)
            self.gru = ConvGRU(96, ((3, 3),), dtype)
            self.flow_head = ConvHead(2, width=128, dtype=dtype)
        else:
            self.features = Encoder(256, (64, 96, 128), apply_instance_norm, dtype=dtype)
            self.context = Encoder(128 + 128, (64, 96, 128), apply_batch_norm, dtype=dtype)
            self.motion = MotionEncoder(dtype=dtype)
            self.gru = ConvGRU(128, ((1, 5), (5, 1)), dtype)
            self.flow_head = ConvHead(2, dtype=dtype)
            self.mask_head = MaskHead(dtype=dtype)

    def refine_flow(
        self, frame1: EncodedFrame, frame2: EncodedFrame, initial_flow: Array | None, train: bool
    ) -> RecurrentState:
        radius = 3 if self.small else 4
        pyramid = build_correlation_pyramid(frame1.features, frame2.features, radius=radius)
        encoded = self.context(frame1.image, self.updates_statistics(train))
        hidden, context = jnp.split(encoded, [self.gru.width], -1)
        update_hidden = self.build_hidden_update(nn.relu(context))

        def update_state(module: RAFT, state: RecurrentState, points: Array) -> RecurrentState:
            hidden = update_hidden(state.hidden, module.motion(pyramid(points), state.flow))
            return RecurrentState(hidden, state.flow + module.flow_head(hidden))

        flow = promote_to_float32(jnp.zeros_like(hidden[..., :2]))
        flow = flow if initial_flow is None else initial_flow.astype(flow.dtype)
        return self.run_iterations(update_state, RecurrentState(jnp.tanh(hidden), flow), train)

    def build_hidden_update(self, context: Array) -> GRUFunction:
        """Returns the function from the hidden state and motion features to the next state."""
        return self.gru(context, self.motion.features)

    def upsample_states(self, states: RecurrentState) -> tuple[Point, Array | None]:
        flow = STRIDE * states.flow
        if self.small:
            height, width = flow.shape[-3:-1]
            return Point(resize_aligned_finite(flow, STRIDE * height, STRIDE * width)), None
        mask = self.mask_head(states.hidden)
        return Point(ops.convex_upsample(flow, mask, border="zero")), mask


RAFTLarge = functools.partial(RAFT, small=False)
RAFTSmall = functools.partial(RAFT, small=True)


class GMA(RAFT):
    """RAFT with global motion aggregation, which attends over pixels with similar context.

    It has one attention head. The other fields are those of `RAFT`.

    Attributes:
        attention: what a query is compared with: the "content" of each pixel, which is the paper's
            default, its relative position, or both. The positional variants accept frames of at
            most 1280x1280 pixels.

    Raises:
        InputError: if `attention` is invalid or, when called, if the frames are too large for it.
    """

    attention: AttentionVariant = "content"

    def __post_init__(self) -> None:
        if self.attention not in (variants := get_args(AttentionVariant.__value__)):
            raise InputError(f"`attention` must be one of {variants}, got {self.attention!r}")
        super().__post_init__()

    def setup(self) -> None:
        super().setup()
        self.aggregator = MotionAggregator(self.motion.features, self.dtype, self.attention)

    def build_hidden_update(self, context: Array) -> GRUFunction:
        update_hidden = self.gru(context, 2 * self.motion.features)
        aggregate_motion = self.aggregator(context)
        return lambda hidden, motion: update_hidden(
            hidden, jnp.concatenate([motion, aggregate_motion(motion)], -1)
        )


class MotionAggregator(nn.Module):
    """Returns a function that aggregates motion features with the context's self-attention."""

    width: int
    dtype: Any = None
    attention: AttentionVariant = "content"

    @nn.compact
    def __call__(self, context: Array) -> Callable[[Array], Array]:
        batch_size, channels = len(context), context.shape[-1]
        queries_and_keys = apply_conv(
            context, 2 * channels, 1, use_bias=False, dtype=self.dtype, name="to_qk"
        )
        queries, keys = jnp.split(queries_and_keys, 2, -1)
        if self.attention != "content":
            queries, keys = self._add_positions(queries, keys)
        attention = build_attention(
            *(x.reshape(batch_size, -1, x.shape[-1]) for x in (queries, keys))
        )
        value_kernel, _ = ConvParams(
            (1, 1, self.width, self.width), self.dtype, False, name="to_v"
        )()
        gamma = self.param("gamma", nn.initializers.zeros, (1,))

        def aggregate_motion(motion: Array) -> Array:
            attended = attention(motion.reshape(batch_size, -1, self.width) @ value_kernel[0, 0])
            return motion + (gamma * attended.reshape(motion.shape)).astype(motion.dtype)

        return aggregate_motion

    def _add_positions(self, queries: Array, keys: Array) -> tuple[Array, Array]:
        """Extends (N, h, w, C) queries and keys, so that their product has the positional term.

        A query gets its logit for each row and column, and a key its one-hot row and column.
        """
        *_, height, width, channels = queries.shape
        if max(height, width) > _MAX_POSITION_COUNT:
            raise InputError(
                f"with attention={self.attention!r}, the frames' height and width must be at most "
                f"{STRIDE * _MAX_POSITION_COUNT}, got {STRIDE * height}x{STRIDE * width} (padded)"
            )

        def embed_offsets(name: str, size: int) -> Array:
            shape = 1, 1, channels, 2 * _MAX_POSITION_COUNT - 1
            table = self.param(name, nn.initializers.normal(1), shape)[0, 0].astype(queries.dtype)
            indices = np.arange(size)
            return jnp.asarray(table)[:, indices - indices[:, None] + _MAX_POSITION_COUNT - 1]

        query_parts = [
            jnp.einsum("nyxc,cyv->nyxv", queries, embed_offsets("rel_height", height)),
            jnp.einsum("nyxc,cxu->nyxu", queries, embed_offsets("rel_width", width)),
        ]
        key_parts = [
            jnp.broadcast_to(one_hot, (*keys.shape[:3], one_hot.shape[-1])).astype(keys.dtype)
            for one_hot in (jnp.eye(height)[:, None], jnp.eye(width))
        ]
        if self.attention == "position_and_content":
            query_parts.append(queries)
            key_parts.append(keys)
        queries, keys = jnp.concatenate(query_parts, -1), jnp.concatenate(key_parts, -1)
        # `build_attention` divides by the root of the extended width, not of `channels`.
        return queries * (queries.shape[-1] / channels) ** 0.5, keys
