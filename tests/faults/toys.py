"""A model that compiles quickly, and small inputs for it.

As a script, `toys.py SIGNAL FILE_NAME ARGUMENTS...` runs a command, and sends itself SIGNAL when
the command opens a path that ends with FILE_NAME.
"""

import os
import signal
import sys
from fractions import Fraction
from pathlib import Path

import cv2
import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import flowunc
from flowunc.cli.main import main
from flowunc.data.formats import write_flow
from flowunc.data.images import write_image
from flowunc.data.video import video_writer
from flowunc.distributions import Laplace
from flowunc.storage.module_spec import KINDS


class GlobalShift(nn.Module):
    """One flow vector per frame, from least squares on the brightness difference."""

    @nn.compact
    def __call__(self, image1, image2):
        gradients = jnp.stack(jnp.gradient(image1.mean(-1), axis=(2, 1)), -1)
        difference = (image1 - image2).mean(-1, keepdims=True)
        shift = (gradients * difference).sum((1, 2), keepdims=True)
        shift /= 1e-6 + jnp.square(gradients).sum((1, 2), keepdims=True)
        flow = jnp.broadcast_to(
            self.param("gain", nn.initializers.ones, 2) * shift, gradients.shape
        )
        return Laplace(flow, jnp.abs(gradients) - 1)


def save_global_shift(path):
    flowunc.Model(GlobalShift(), {"params": {"gain": np.ones(2, np.float32)}}).save(path)


def make_frame(index):
    """A smooth texture that moves one pixel to the right in each frame."""
    coarse = np.random.default_rng(0).integers(0, 256, (8, 16, 3), np.uint8)
    return cv2.resize(coarse, (128, 48), interpolation=cv2.INTER_CUBIC)[:, 64 - index :][:, :64]


def write_clip(path, count=6):
    with video_writer(Path(path), Fraction(10)) as append_frame:
        for index in range(count):
            append_frame(make_frame(index))


def write_pair(image1, image2, flow, index=0):
    write_image(image1, make_frame(index))
    write_image(image2, make_frame(index + 1))
    write_flow(flow, np.random.default_rng(index).laplace((1, 0), 0.3, (48, 64, 2)))


def write_pairs(directory, count=3):
    for index in range(count):
        names = (f"{directory}/{index}_{part}" for part in ("img1.png", "img2.png", "flow.flo"))
        write_pair(*names, index)


def snapshot_directory(directory):
    """Map every path, including hidden ones, to its content, or to False for a directory."""
    paths = Path(directory).rglob("*")
    return {
        path.relative_to(directory).as_posix(): path.is_file() and path.read_bytes()
        for path in paths
    }


if __name__ == "__main__":
    _, signal_name, file_name, *arguments = sys.argv

    def signal_on_open(event, event_arguments):
        if event == "open" and str(event_arguments[0]).endswith(file_name):
            os.kill(os.getpid(), signal.Signals[signal_name])

    KINDS["global_shift"] = GlobalShift
    sys.addaudithook(signal_on_open)
    main(arguments)
