"""Four bootstrapped members. The variable MESH sets the mesh, and host 1 sends itself SIGNAL."""

import json
import os
import runpy
from pathlib import Path

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from flowunc.ensembles import Ensemble
from flowunc.training.examples import Examples

Toy = runpy.run_path(str(Path(__file__).with_name("toy_config.py")))["Toy"]


def get_config():
    train = {"steps": 12, "checkpoint_every": 2, "evaluate_every": 5, "progress": False}
    return ConfigDict({"members": 4, "train": train})


def build(config):
    image1, image2 = np.random.default_rng(0).random((2, 30, 6, 6, 3), np.float32)
    arrays = {"image1": image1, "image2": image2, "flow": 4 * (image2 - image1)[..., :2]}
    device_indices = json.loads(os.environ.get("MESH", "null"))

    def evaluate_and_signal(model):
        if "SIGNAL" in os.environ and jax.process_index() == 1:
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        return {"error": float(np.abs(model(image1[0], image2[0]).mean - arrays["flow"][0]).mean())}

    return {
        "model": Ensemble(Toy(), config.members, data_share=0.67) if config.members else Toy(),
        "data": Examples(arrays, 8),
        "optimizer": optax.chain(optax.clip_by_global_norm(0.05), optax.sgd(1.0, momentum=0.5)),
        "mesh": device_indices
        and jax.sharding.Mesh(
            np.array(jax.devices())[np.array(device_indices)], ("members", "data")
        ),
        "evaluate": evaluate_and_signal,
        **config.train,
    }
