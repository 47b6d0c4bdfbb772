"""Two-stage modules, in which a second network takes a frozen network's prediction as input."""

from typing import Any

import flax.linen as nn
import jax
from jax import Array

from flowunc.distributions import Distribution, Laplace, Point
from flowunc.distributions.ensemble import convert_to_laplace_or_point
from flowunc.errors import InputError
from flowunc.models import module_api
from flowunc.models.flow_prediction import FlowPrediction, get_field_values
from flowunc.models.outputs import ModuleOutput


class MergedLaplace(Laplace):
    """A `Laplace` that also holds the `members` that were merged."""

    members: Distribution


class MergedPoint(Point):
    """A `Point` that also holds the `members` that were merged."""

    members: Distribution


class MergedMixture(FlowPrediction):
    """The result of applying the fallback assessor to a `MergedPoint`."""

    members: Distribution


_MERGED_TYPES = {Laplace: MergedLaplace, Point: MergedPoint, FlowPrediction: MergedMixture}


class Merged(nn.Module):
    """Merges the members of `source`'s prediction into one estimate with a `merger` network.

    The source runs in inference mode and gets no gradient. Train with `trainable="merger"`.

    Attributes:
        source: A flow module whose prediction has `members`: an ensemble or a multi-hypothesis
            network.
        merger: A module that maps two (N, H, W, 3) frames and the M members, a `Laplace` or
            `Point` with an (N, H, W, M, 2) mean, to a prediction.

    Raises:
        InputError: When called, if the source's prediction has no `members`.
    """

    source: nn.Module
    merger: nn.Module

    def __call__(self, image1: Array, image2: Array, train: bool = False) -> ModuleOutput:
        source_prediction = _predict_without_gradient(self.source, image1, image2)
        if not hasattr(source_prediction, "members"):
            raise InputError(
                "nothing to merge: `source` must predict `members`, but "
                f"{type(self.source).__name__} returns a {type(source_prediction).__name__}"
            )
        members = convert_to_laplace_or_point(source_prediction.members)
        output = self.merger(
            image1, image2, members, **module_api.get_mode_kwargs(self.merger, train)
        )
        return attach_members(output, source_prediction)


class Refined(nn.Module):
    """Refines the prediction of `source` with a `refiner` network.

    The source runs in inference mode and gets no gradient. Train with `trainable="refiner"`.

    Attributes:
        source: Any flow module.
        refiner: A module with the signature of `Merged.merger`. It receives the source's
            prediction as a single member.
    """

    source: nn.Module
    refiner: nn.Module

    def __call__(self, image1: Array, image2: Array, train: bool = False) -> ModuleOutput:
        source_prediction = _predict_without_gradient(self.source, image1, image2)
        member = jax.tree.map(
            lambda field: field[..., None, :], convert_to_laplace_or_point(source_prediction)
        )
        output = self.refiner(
            image1, image2, member, **module_api.get_mode_kwargs(self.refiner, train)
        )
        return attach_members(output, source_prediction)


def attach_members(output: Any, source_prediction: Distribution) -> Any:
    """Returns `output` with the `members` of `source_prediction`, if that has any."""
    if type(output) not in _MERGED_TYPES or not hasattr(source_prediction, "members"):
        return output
    merged_type = _MERGED_TYPES[type(output)]
    return merged_type(**get_field_values(output), members=source_prediction.members)


def _predict_without_gradient(source: nn.Module, *images: Array) -> Distribution:
    prediction = module_api.calibrate_last_stage(
        source(*images, **module_api.get_mode_kwargs(source, False)), {}
    )
    return jax.lax.stop_gradient(prediction)
