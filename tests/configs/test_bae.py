"""Every training command in docs/paper-bae.md builds, and each type of row trains."""

import re
from pathlib import Path
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import pytest

import flowunc
from flowunc import InputError
from flowunc.configs.bae import ROWS
from flowunc.data.images import write_image
from flowunc.distributions import VonMF
from flowunc.training.config import read_config

PAGE = (Path(__file__).parents[2] / "docs/paper-bae.md").read_text("utf-8")
RUNS = {
    run: overrides.split() for overrides, run in re.findall(r"train bae (.*) -o runs/(\w+)", PAGE)
}
TINY = ["size=24,32", "decoder.widths=8,8,8,8,8", "decoder.hidden=8"]


class Pooling(nn.Module):
    """An encoder that compiles quickly."""

    def __call__(self, image, train=False):
        return [image[:, :: 2 << level, :: 2 << level] for level in range(5)]


@pytest.fixture(scope="module")
def build_arguments(tmp_path_factory, view):
    directory = tmp_path_factory.mktemp("bae")
    for name in "NYUV2", "SCANNET":
        for n in range(10):
            write_image(directory / name / f"train/img/{n:06}.png", view(n, height=48, width=64))
            labels = np.full((48, 64, 3), [128, 128, 255], np.uint8)
            labels[:, 40:] = 0
            write_image(directory / name / f"train/norm/{n:06}.png", labels)

    def build_row(*overrides):
        mock_encoder = mock.patch(
            "flowunc.storage.efficientnet.open_efficientnet", return_value=(Pooling(), {})
        )
        overrides = [override.replace("data=", f"data={directory}/") for override in overrides]
        with mock_encoder:
            config, build = read_config("bae", [*overrides, *TINY])
            return build(config)

    return build_row


def test_bae_builds_every_row_of_the_manual(build_arguments):
    rows = {
        override[4:]
        for overrides in RUNS.values()
        for override in overrides
        if override.startswith("row=")
    }
    assert rows | {"full"} == set(ROWS)
    arguments = {run: build_arguments(*overrides) for run, overrides in RUNS.items()}
    assert [arguments[run]["steps"] for run in ("nyu", "scannet", "l2")] == [13, 4, 3]
    assert arguments["l2"]["loss"] is flowunc.losses.l2_loss
    assert arguments["beta"]["model"].module.decoder.beta == 0.6
    assert next(iter(arguments["scannet"]["data"]))["image"].shape == (16, 24, 32, 3)
    image = np.zeros((1, 8, 8, 3), np.float32)

    def get_output_shapes(run):
        init = arguments[run]["model"].module.init_with_output
        return jax.eval_shape(init, jax.random.key(0), image)[0]

    assert [get_output_shapes(run).members.mean.shape[3] for run in ("drop", "aug")] == [8, 2]
    assert isinstance(get_output_shapes("vonmf"), VonMF)


def test_bae_full_row_learns_and_samples_only_labelled_pixels(build_arguments, view):
    options = build_arguments(
        *RUNS["nyu"], "learning_rate=0.02", "epochs=40", "decoder.beta=1.0", "flip=0.0"
    )
    loss, max_x_values = options.pop("loss"), []

    def record_points(stages, batch):
        jax.debug.callback(max_x_values.append, stages[-1].points[..., 0].max())
        return loss(stages, batch)

    model = flowunc.train(**options, loss=record_points, progress=False)
    assert max(max_x_values) == 19
    assert model(view(height=24, width=32)).distance(np.array([0, 0, 1])).mean() < 10


def test_bae_drop_aug_row_trains_and_gives_sixteen_passes(build_arguments, view, tmp_path):
    options = build_arguments(*RUNS["drop_aug"], "train.steps=1")
    prediction = flowunc.train(**options, run=tmp_path, progress=False)(view(height=24, width=32))
    assert 0.1 < prediction.expected_error.min() <= prediction.expected_error.max() <= 90
    assert len(np.unique(prediction.members.mean[9, 9], axis=0)) == 16


@pytest.mark.parametrize(
    ("overrides", "message"),
    [([], "data=DIRECTORY"), (["table=3"], "one of nyuv2"), (["row=al"], "one of full")],
)
def test_bae_names_invalid_overrides(build_arguments, overrides, message):
    with pytest.raises(InputError, match=message):
        build_arguments(*overrides)
