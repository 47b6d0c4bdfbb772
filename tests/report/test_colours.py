import numpy as np
import pytest

from flowunc.report.colours import colourize_error, flow_colours


def test_flow_colours_draws_near_zero_flow_white(random):
    assert flow_colours(random.normal(0, 0.02, (30, 40, 2))).min() > 240


@pytest.mark.quick
def test_flow_colours_with_fixed_scale_is_consistent_between_frames():
    slow_flow, fast_flow = np.zeros((2, 4, 4, 2))
    slow_flow[0, 0] = fast_flow[0, 0] = 5, 0
    fast_flow[2:] = 0, 80
    for flow in (slow_flow, fast_flow):
        np.testing.assert_allclose(flow_colours(flow, 10)[0, 0], (255, 128, 128), atol=1)


@pytest.mark.quick
def test_colourize_error_brightness_increases_with_error():
    brightness = colourize_error(np.array([[0, 0.1, 1, 10, np.inf]])) @ [0.3, 0.6, 0.1]
    assert (np.diff(brightness) > 0).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e10])
def test_flow_colours_ignores_invalid_flow(value):
    flow, expected = np.full((2, 8, 8, 2), 5.0)
    flow[:4], expected[:4] = value, 0
    np.testing.assert_array_equal(flow_colours(flow), flow_colours(expected))
