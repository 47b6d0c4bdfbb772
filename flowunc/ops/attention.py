"""Attention weights that are reused for many sets of values, in memory linear in the pixels."""

import jax
from flax import struct
from jax import Array

from flowunc.ops.backend import map_row_blocks
from flowunc.ops.correlation_pyramid import MAX_STORED_ELEMENTS
from flowunc.ops.numerics import maybe_cast_to_bfloat16, multiply_matrices


class Attention(struct.PyTreeNode):
    """Maps (N, L, C) values to their (N, L, C) attention-weighted means.

    Attributes:
        queries, keys: (N, L, D).
        weights: (N, L, L), or None to recompute them block by block in every call.
    """

    queries: Array
    keys: Array
    weights: Array | None

    def __call__(self, values: Array) -> Array:
        def compute_blockwise_attention(queries: Array, keys: Array, values: Array) -> Array:
            def compute_block_attention(query_block: Array) -> Array:
                return multiply_matrices(_compute_weights(query_block, keys), values)

            return map_row_blocks(
                compute_block_attention, (queries,), len(keys), min_block_rows=128
            )

        if self.weights is None:
            return jax.vmap(compute_blockwise_attention)(self.queries, self.keys, values).astype(
                values.dtype
            )
        return multiply_matrices(self.weights, values).astype(values.dtype)


def build_attention(
    queries: Array, keys: Array, *, max_stored_elements: int = MAX_STORED_ELEMENTS
) -> Attention:
    """Builds softmax(Q K^T / sqrt(D)) for (N, L, D) `queries` and `keys`.

    The weights are stored if one example's have at most `max_stored_elements` elements.
    """
    store_weights = queries.shape[1] * keys.shape[1] <= max_stored_elements
    weights = maybe_cast_to_bfloat16(_compute_weights(queries, keys)) if store_weights else None
    return Attention(queries, keys, weights)


def _compute_weights(queries: Array, keys: Array) -> Array:
    logits = multiply_matrices(queries, keys.swapaxes(-1, -2)) * keys.shape[-1] ** -0.5
    return jax.nn.softmax(logits).astype(keys.dtype)
