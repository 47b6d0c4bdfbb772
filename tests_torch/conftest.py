"""Tests that need PyTorch and ptlflow. `make test-torch` installs them and runs these."""

import os

import numpy as np
import pytest
import skimage.data

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"


@pytest.fixture(scope="session")
def frames():
    """A batch of two real image pairs, with odd height and width."""
    views = skimage.data.stereo_motorcycle()[:2]
    return [np.stack([x[100:231, 200:349], x[300:431, 50:199]]) / np.float32(255) for x in views]
