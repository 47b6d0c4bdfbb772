import os
from pathlib import Path

import numpy as np
import pytest

# Set before JAX starts, and inherited by the commands that tests run: a function is compiled once
# for all tests and later runs, and the user's cache is not modified.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache/jax")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.02"
    # Compilation dominates the suite's time, and LLVM's optimizations are half of it.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def model():
    import flowunc

    return flowunc.load("flow")


@pytest.fixture(scope="session")
def view():
    """A function that crops a held-out photograph, with its content shifted by (dx, dy)."""
    import skimage.data

    photograph = skimage.data.stereo_motorcycle()[0]

    def crop_photograph(dx=0, dy=0, height=100, width=120):
        return photograph[180 - dy : 180 - dy + height, 300 - dx : 300 - dx + width].copy()

    return crop_photograph
