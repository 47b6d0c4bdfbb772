import flax.linen as nn
import jax
import numpy as np
import pytest

import flowunc
from flowunc.configs import min as min_config
from flowunc.data.datasets import Dataset, Example
from flowunc.distributions import Point
from flowunc.models import GMA
from flowunc.training.config import read_config
from flowunc.training.step import TrainStep


def build_dataset(layout, count, read=dict):
    return Dataset(layout, layout, tuple(Example(str(index), read) for index in range(count)))


@pytest.fixture
def build_arguments(monkeypatch, view):
    pair = {"image1": view(0, 0, 24, 32), "image2": view(1, 0, 24, 32)}
    pair |= {"flow": np.full((24, 32, 2), [1, 0], np.float32), "valid": np.ones((24, 32), bool)}
    monkeypatch.setattr(
        min_config, "open_dataset", lambda _: build_dataset("kitti2015", 200, pair.copy)
    )

    def build(model, *overrides):
        monkeypatch.setattr(min_config, "load", lambda _: model)
        defaults = ["data=kitti", "start_from=model", "crop=16,24", "tasks=2"]
        config, _ = read_config("min", [*defaults, *overrides])
        return min_config.build(config)

    return build


@pytest.mark.parametrize("form", ["paper", "released"])
def test_min_step_of_each_form_accepts_gma(build_arguments, form):
    frame = np.zeros((1, 16, 24, 3), np.float32)
    shapes = jax.eval_shape(GMA().init, jax.random.key(0), frame, frame)
    variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    arguments = build_arguments(flowunc.Model(GMA(), variables), f"form={form}")
    meta_model = arguments["model"]
    assert meta_model.module.second_order == (form == "paper")
    train_step = TrainStep(meta_model.module, arguments["loss"], arguments["optimizer"])
    state = jax.eval_shape(train_step.init_state, meta_model.variables)
    next_state, _ = jax.eval_shape(
        train_step, state, next(iter(arguments["data"])), jax.random.key(0)
    )
    assert jax.tree.structure(next_state) == jax.tree.structure(state)


class Shift(nn.Module):
    def setup(self):
        self.shift = self.param("shift", lambda _: np.zeros(2, np.float32))

    def __call__(self, image1, image2):
        return Point(0 * image1[..., :2] + 1000 * self.shift)


# With more inner steps, SGD diverges on `Shift`, and the result depends on rounding.
@pytest.mark.parametrize("changes", [["form=released", "inner_steps=1"], ["method=finetune"]])
def test_min_run_updates_the_weights_and_evaluates_before_and_after_adaptation(
    build_arguments, changes
):
    initial_model = flowunc.Model(
        Shift(), {"params": {"shift": np.array([2e-4, 1e-5], np.float32)}}
    )
    arguments = build_arguments(initial_model, "train.steps=3", *changes)
    evaluate = arguments.pop("evaluate")
    metrics = evaluate(flowunc.train(**arguments, progress=False))
    assert abs(metrics["test_epe"] - 0.8) > 0.005
    assert metrics["test_epe_adapted"] < metrics["test_epe"]
