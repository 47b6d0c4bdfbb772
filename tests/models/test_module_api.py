import pytest

from flowunc.models import GMA, Assessor, CompactFlow, FlowNetS, PhotographNormals
from flowunc.models.module_api import (
    ExecutionMode,
    ModuleWrapper,
    get_execution_mode,
    get_padded_size,
)


class OverridingFlow(CompactFlow):
    def __call__(self, image1, image2):
        return super().__call__(image2, image1)


class UnpaddedWrapper(ModuleWrapper):
    accepts_padded_inputs = False


@pytest.mark.quick
def test_get_execution_mode_is_inherited_unless_call_is_overridden():
    assert get_execution_mode(CompactFlow()) is ExecutionMode.BUCKETED_ENCODE_DECODE
    assert get_execution_mode(Assessor()) is ExecutionMode.BUCKETED
    assert get_execution_mode(GMA()) is ExecutionMode.STREAMING_ENCODE_DECODE
    assert get_execution_mode(PhotographNormals()) is ExecutionMode.WORKING_RESOLUTION
    assert get_execution_mode(FlowNetS()) is ExecutionMode.PLAIN
    assert get_execution_mode(OverridingFlow()) is ExecutionMode.PLAIN


def test_get_padded_size_pads_only_for_bucketed_modules():
    size = 100, 121
    bucket_size = CompactFlow().get_padded_size(*size)
    assert bucket_size != size
    for module in CompactFlow(), Assessor(), ModuleWrapper(CompactFlow()):
        assert get_padded_size(module, *size) == bucket_size
    for module in GMA(), OverridingFlow(), UnpaddedWrapper(CompactFlow()):
        assert get_padded_size(module, *size) == size
