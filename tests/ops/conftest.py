import numpy as np
import pytest


@pytest.fixture
def assert_close():
    """An `assert_allclose` that does not broadcast."""

    def assert_same_shape_and_values(actual, expected):
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, atol=1e-4)

    return assert_same_shape_and_values
