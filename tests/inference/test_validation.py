"""Invalid inputs, through the public functions that validate them."""

import jax
import numpy as np
import pytest

import flowunc
from flowunc import InputError

pytestmark = pytest.mark.quick

FLOW = np.full((100, 120, 2), (4, 2), np.float32)


@pytest.fixture
def frames(view):
    return view(), view(4, 2)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.full((20, 30, 3), 200.0), "floats from 200 to 200; expected 0..1"),
        (np.full((20, 30, 3), -1.0), "expected 0..1"),
        (np.full((20, 30, 3), np.nan), "NaN"),
        (np.zeros((20, 30, 3), np.int64), "int64"),
        (np.zeros((20, 30, 2)), "1, 3 or 4 channels"),
        (np.zeros((3, 20, 30)), r"\(3, 20, 30\); expected \(H, W, C\).*channels-first"),
        (np.zeros((2, 3, 20, 30)), "channels-first"),
        (np.zeros((0, 30, 3)), "has shape"),
        (np.zeros((20, 31, 3)), "differ in size"),
        (np.broadcast_to(np.uint8(0), (9000, 9000, 3)), "exceeds the limit"),
        (np.zeros((1, 40_000, 3), np.uint8), "32,768 per side"),
        ("frame.png", "has shape"),
    ],
)
def test_model_rejects_invalid_images(model, image, message):
    with pytest.raises(InputError, match=message):
        model(np.zeros((20, 30, 3)), image)


@pytest.mark.parametrize(
    ("flow", "message"),
    [
        (np.zeros((104, 120, 2)), r"flow has shape \(104, 120, 2\).*differs in size"),
        (np.zeros((120, 100, 2)), "differs in size"),
        (np.zeros((2, 100, 120)), "channels-first"),
        (np.zeros((1, 2, 100, 120)), "channels-first"),
        (np.zeros((100, 120, 3)), "must have 2 channels"),
        (np.zeros((100, 120)), "must have 2 channels"),
        (np.zeros((3, 100, 120, 2)), "batch sizes differ"),
        (np.zeros((100, 120, 2), np.uint16), "flow is uint16"),
        (np.zeros((100, 120, 2), complex), "flow is complex128"),
        (None, "flow is a NoneType"),
    ],
)
def test_assess_rejects_invalid_flow(frames, flow, message):
    with pytest.raises(InputError, match=message):
        flowunc.assess(*frames, flow)


def test_assess_rejects_invalid_images_and_models(frames, model):
    with pytest.raises(InputError, match="images differ in size"):
        flowunc.assess(frames[0], frames[1][1:], FLOW)
    with pytest.raises(InputError, match="image2 has floats from"):
        flowunc.assess(frames[0], frames[1].astype(float), FLOW)
    with pytest.raises(InputError, match="loaded assessor, but it is a CompactFlow"):
        flowunc.assess(*frames, FLOW, model=model)
    with pytest.raises(InputError, match="channels-first"):
        jax.jit(flowunc.assess)(*frames, np.moveaxis(FLOW, -1, 0))
