"""The pipeline that RAFT, GMA and SEA-RAFT share: pad, encode, iterate, upsample and crop."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from flowunc import ops
from flowunc.distributions import Distribution
from flowunc.errors import InputError
from flowunc.models.layers import maybe_stop_gradient
from flowunc.models.module_api import ExecutionMode
from flowunc.models.outputs import Estimate, Stage
from flowunc.ops.bilinear import forward_interpolate_flow
from flowunc.ops.numerics import promote_to_float32

STRIDE = 8
type Padding = Literal["sintel", "kitti"]


class Padder(NamedTuple):
    """Pads a frame of `height` and `width` to multiples of 8, as published, and crops it back."""

    top: int
    left: int
    height: int
    width: int

    @classmethod
    def from_size(cls, height: int, width: int, padding: Padding) -> "Padder":
        top = 0 if padding == "kitti" else -height % STRIDE // 2
        return cls(top, -width % STRIDE // 2, height, width)

    def pad_image(self, image: Array) -> Array:
        rows = self.top, -self.height % STRIDE - self.top
        columns = self.left, -self.width % STRIDE - self.left
        return jnp.pad(image, [(0, 0), rows, columns, (0, 0)], mode="edge")

    def crop_tree(self, tree: Any) -> Any:
        """Removes the padding from each (N, H, W, ...) leaf."""
        top, left, height, width = self
        return jax.tree.map(lambda x: x[:, top : top + height, left : left + width], tree)


class EncodedFrame(struct.PyTreeNode):
    """A padded frame in -1..1, and its matching features at stride 8."""

    image: Array
    features: Array
    padder: Padder = struct.field(pytree_node=False)
    input_size: tuple[int, ...] = struct.field(pytree_node=False)  # Before any downscaling.


class PaddedEstimate(Estimate):
    """An estimate whose features are padded on all sides."""

    default_prediction: Distribution | None = None  # The network's output if it has no head.
    padder: Padder = struct.field(pytree_node=False, default=Padder(0, 0, 0, 0))

    def align_with_flow(self, values: Array) -> Array:
        values = self.padder.crop_tree(values)
        if self.shrink == 1:
            return values
        return crop_or_pad(ops.repeat_pixels(values, self.shrink), *self.flow.shape[1:3])


class RecurrentState(struct.PyTreeNode):
    """The state between two iterations. `flow` is in stride-8 cells, and at least float32."""

    hidden: Array
    flow: Array
    raw_mixture: Array | None = None  # SEA-RAFT's mixture logits and log scales.

    def add_iteration_axis(self) -> "RecurrentState":
        """Inserts an axis of length 1 after the batch axis."""
        return jax.tree.map(lambda x: x[:, None], self)


class RAFTBase(nn.Module):
    """Base class of the networks that refine flow iteratively at stride 8.

    A subclass sets up a `features` encoder, and defines `refine_flow` and `upsample_states`.

    Attributes:
        iterations: the number of updates. The variables do not depend on it.
        head: maps the last `Estimate` to a distribution, which replaces the published output.
        padding: "sintel" pads the top and the bottom equally; "kitti" pads only the bottom.
        frozen_statistics: whether batch normalisation uses its running statistics in training.
        stop_gradient: whether to block gradients through the flow between iterations, as
            published. With False, derivatives are exact.
        dtype: of the layers. Coordinates, flow and statistics are at least float32.

    Raises:
        InputError: if `iterations` or `padding` is invalid.
    """

    iterations: int = 12
    head: nn.Module | None = None
    padding: Padding = "sintel"
    frozen_statistics: bool = False
    stop_gradient: bool = True
    dtype: Any = None

    execution_mode: ClassVar[ExecutionMode] = ExecutionMode.STREAMING_ENCODE_DECODE
    supports_warm_start: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.iterations, int) or self.iterations < 1:
            raise InputError(f"`iterations` must be a positive integer, got {self.iterations!r}")
        if self.padding not in (paddings := get_args(Padding.__value__)):
            raise InputError(f"`padding` must be one of {paddings}, got {self.padding!r}")
        super().__post_init__()

    def __call__(
        self, image1: Array, image2: Array, train: bool = False
    ) -> Distribution | list[Stage]:
        """Predicts the flow from `image1` to `image2`.

        Args:
            image1, image2: (N, H, W, 3) RGB in 0..1, of any size.
            train: whether to return every iteration and to update the batch statistics.

        Returns:
            A distribution over (N, H, W, 2) flow in pixels; in training, a list of stages.
        """
        estimate = self.match(self.encode(image1, train), self.encode(image2, train), None, train)
        prediction = self._apply_head(estimate)
        return [*estimate.stages, Stage(prediction)] if train else prediction

    def encode(self, image: Array, train: bool = False) -> EncodedFrame:
        """Pads and encodes (N, H, W, 3) frames. A stream reuses the result for two pairs."""
        padder = Padder.from_size(image.shape[1], image.shape[2], self.padding)
        padded = 2 * padder.pad_image(promote_to_float32(image)) - 1
        features = self.features(padded, self.updates_statistics(train))
        return EncodedFrame(padded, features, padder, image.shape[1:3])

    def decode(
        self, frame1: EncodedFrame, frame2: EncodedFrame, previous_flow: Array | None = None
    ) -> Distribution:
        """Predicts the flow between two encoded frames.

        Args:
            frame1, frame2: results of `encode`.
            previous_flow: for a warm start, the (N, H, W, 2) flow into `frame1`, in pixels.

        Returns:
            A distribution over (N, H, W, 2) flow in pixels, without the padding.

        Raises:
            InputError: if `previous_flow` has the wrong shape, or the network has no warm start.
        """
        return self._apply_head(self.match(frame1, frame2, previous_flow))

    def match(
        self,
        frame1: EncodedFrame,
        frame2: EncodedFrame,
        previous_flow: Array | None = None,
        train: bool = False,
    ) -> PaddedEstimate:
        """Like `decode`, but returns the estimate that a head takes."""
        padder, initial_flow = frame1.padder, None
        if previous_flow is not None:
            if not self.supports_warm_start:
                raise InputError(
                    f"{type(self).__name__} regresses its initial flow, so `previous_flow` must "
                    f"be None, got an array of shape {previous_flow.shape}"
                )
            expected = len(frame1.image), padder.height, padder.width, 2
            if previous_flow.shape != expected:
                raise InputError(
                    f"`previous_flow` must have shape {expected}, got {previous_flow.shape}"
                )
            padded = padder.pad_image(promote_to_float32(previous_flow))
            initial_flow = forward_interpolate_flow(ops.average_pool(padded, STRIDE) / STRIDE)
        states = self.refine_flow(frame1, frame2, initial_flow, train)
        predictions, masks = self.upsample_states(states)
        *intermediate, last = map(padder.crop_tree, _unstack_iterations(predictions))
        return PaddedEstimate(
            flow=last.mean,
            features=states.hidden[:, -1],
            mask=None if masks is None else masks[:, -1],
            stages=[Stage(prediction) for prediction in intermediate],
            stride=STRIDE,
            stop_gradient=self.stop_gradient,
            default_prediction=last,
            padder=padder,
        )

    def refine_flow(
        self, frame1: EncodedFrame, frame2: EncodedFrame, initial_flow: Array | None, train: bool
    ) -> RecurrentState:
        """Returns (N, T, h, w, C) states: every iteration's in training, and otherwise the last."""
        raise NotImplementedError

    def upsample_states(self, states: RecurrentState) -> tuple[Distribution, Array | None]:
        """Returns the predictions on the padded frames, and any convex upsampling masks."""
        raise NotImplementedError

    def run_iterations(
        self,
        update_state: Callable[[Any, RecurrentState, Array], RecurrentState],
        state: RecurrentState,
        train: bool,
    ) -> RecurrentState:
        """Scans `update_state(module, state, points)`, where `points` are the flow's endpoints."""
        grid = ops.pixel_grid(*state.flow.shape[1:3])

        def scan_step(
            module: RAFTBase, state: RecurrentState, _: None
        ) -> tuple[RecurrentState, RecurrentState | None]:
            state = state.replace(flow=maybe_stop_gradient(state.flow, self.stop_gradient))
            state = update_state(module, state, grid + state.flow)
            return state, state if train else None

        last_state, all_states = nn.scan(
            scan_step,
            variable_broadcast="params",
            split_rngs={"params": False},
            out_axes=1,
            length=self.iterations,
            check_constancy_invariants=self.is_initializing(),  # The check traces the step twice.
        )(self, state, None)
        return last_state.add_iteration_axis() if all_states is None else all_states

    @nn.nowrap
    def updates_statistics(self, train: bool) -> bool:
        """Returns whether batch normalisation updates its running statistics in this mode."""
        return train and not self.frozen_statistics

    def _apply_head(self, estimate: PaddedEstimate) -> Any:
        return estimate.default_prediction if self.head is None else self.head(estimate)


class RAFTBackbone(nn.Module):
    """Adapts RAFT, GMA or SEA-RAFT to the backbone interface of `Headed`.

    Attributes:
        network: the network to run. The backbone has the same variables, with no extra nesting.
    """

    network: RAFTBase

    def setup(self) -> None:
        nn.share_scope(self, self.network)

    def __call__(self, image1: Array, image2: Array, train: bool = False) -> PaddedEstimate:
        """Maps two (N, H, W, 3) frames in 0..1 to an estimate with (N, H, W, 2) flow in pixels."""
        frame1, frame2 = (self.network.encode(image, train) for image in (image1, image2))
        return self.network.match(frame1, frame2, None, train)


def crop_or_pad(batch: Array, height: int, width: int) -> Array:
    """Crops (N, H, W, C) at the bottom and right, or repeats its last row and column."""
    return ops.pad_to(batch[:, :height, :width], height, width)


def _unstack_iterations(tree: Any) -> list[Any]:
    leaves, structure = jax.tree.flatten(tree)
    iterations = zip(*(jnp.unstack(leaf, axis=1) for leaf in leaves), strict=True)
    return [jax.tree.unflatten(structure, iteration) for iteration in iterations]
