import numpy as np
import pytest

from flowunc.report.panels import side_by_side


@pytest.mark.parametrize("size", [(1, 1), (16, 16), (2, 900), (900, 2), (437, 1023)])
@pytest.mark.quick
def test_side_by_side_has_even_bounded_size_for_any_input(size):
    visualization = side_by_side(
        np.zeros((*size, 3), np.uint16), np.zeros((*size, 2)), np.ones(size)
    )
    height, width, _ = visualization.shape
    assert (height % 2, width % 2, visualization.dtype) == (0, 0, np.uint8)
    assert height <= 700
    assert 960 <= width <= 1920
