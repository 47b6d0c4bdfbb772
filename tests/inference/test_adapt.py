"""`flowunc.adapt` and its command, in one file so that they share the compiled step."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import flowunc
from flowunc import InputError
from flowunc.adaptation.self_training import (
    Recipe,
    compute_jump_penalty,
    compute_self_training_loss,
)
from flowunc.cli.main import main
from flowunc.data.images import write_image
from flowunc.inference import adapt
from flowunc.inference.adapt import sample_image_pairs

SHIFT = np.array([5, 2])


def compute_error(model, image1, image2):
    return np.linalg.norm(model(image1, image2).mean - SHIFT, axis=-1).mean()


def have_equal_variables(model1, model2):
    return jax.tree.all(jax.tree.map(np.array_equal, model1.variables, model2.variables))


@pytest.fixture(scope="module")
def perturbed_model(model):
    """The shipped model with noise on its weights, so that adaptation can improve it."""
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: x + 0.25 * x.std() * rng.standard_normal(x.shape, np.float32),
        jax.device_get(model.variables["params"]),
    )
    return dataclasses.replace(
        model, variables=jax.device_put(model.variables | {"params": params})
    )


def test_adapt_lowers_the_error_and_does_not_modify_the_model(perturbed_model, view, tmp_path):
    pair, before = (view(), view(*SHIFT)), jax.tree.map(np.array, perturbed_model.variables)
    adapted = flowunc.adapt(perturbed_model, *pair)
    assert compute_error(adapted, *pair) < 0.8 * compute_error(perturbed_model, *pair)
    jax.tree.map(np.testing.assert_array_equal, perturbed_model.variables, before)
    assert adapted.module == perturbed_model.module
    adapted_on_floats = flowunc.adapt(perturbed_model, pair[0] / 255, pair[1] / 255)
    assert compute_error(adapted_on_floats, *pair) == pytest.approx(
        compute_error(adapted, *pair), 0.1
    )
    adapted.save(tmp_path / "adapted")
    assert have_equal_variables(flowunc.load(tmp_path / "adapted"), adapted)


def test_adapt_skips_pairs_without_motion(model, view, random):
    frame, blank = view(), np.zeros((100, 120, 3), np.uint8)
    noise = random.integers(120, 126, (2, 100, 120, 3), np.uint8)
    pairs = (frame, frame), (blank, blank), (blank, blank + 200), noise, (frame, view(-250, 150))
    for pair in pairs:
        assert have_equal_variables(flowunc.adapt(model, *pair), model)
    image1, image2 = (np.stack(side) for side in zip(*pairs, (frame, view(*SHIFT)), strict=True))
    assert have_equal_variables(
        flowunc.adapt(model, image1, image2), flowunc.adapt(model, frame, view(*SHIFT))
    )


def test_adapt_discards_diverged_updates(model, view, monkeypatch):
    for rate in (0.1, np.nan):
        monkeypatch.setattr(adapt, "_estimate_learning_rate", lambda *_, rate=rate: rate)
        assert have_equal_variables(flowunc.adapt(model, view(), view(*SHIFT), steps=2), model)


def test_cost_penalizes_jumps_more_than_it_rewards_a_lower_loss(model, view):
    (pair,) = adapt.build_adaptation_pairs(model, [(view(), view(*SHIFT))])
    pair = pair.replace(expected_error=np.full_like(pair.expected_error, 0.1))
    target_flow = np.broadcast_to(np.float32(SHIFT), pair.pseudo_label.shape)
    initial_flow, jumped_flow = target_flow + 0.3, target_flow.copy()
    jumped_flow[0, :20, :12, 0] += 23  # 2% of the pixels, 20 px beyond the jump threshold.
    assert compute_jump_penalty(initial_flow, target_flow, pair) == 0
    assert compute_jump_penalty(jumped_flow, target_flow, pair) == pytest.approx(0.02 * 20 / 0.1)
    assert compute_self_training_loss(jumped_flow, pair, Recipe()) < compute_self_training_loss(
        initial_flow, pair, Recipe()
    )
    costs = [
        adapt._compute_cost(flow, initial_flow, pair, Recipe())
        for flow in (target_flow, initial_flow, jumped_flow)
    ]
    assert costs[0] < costs[1] < costs[2]


def test_adapt_updates_only_trainable_parameters(perturbed_model, view):
    adapted = flowunc.adapt(
        perturbed_model, view(), view(*SHIFT), trainable="backbone/update4/answer"
    )
    changed = jax.tree.map(
        lambda a, b: bool((a != b).any()), perturbed_model.variables, adapted.variables
    )
    assert changed["params"]["backbone"]["update4"]["answer"] == {"bias": True, "kernel": True}
    assert sum(jax.tree.leaves(changed)) == 2


@pytest.mark.quick
def test_downscale_image_uses_an_integer_factor():
    for height, width, expected_height in ((960, 1280, 960), (1080, 1920, 540), (2160, 3840, 720)):
        assert len(adapt.downscale_image(np.zeros((height, width, 3), np.uint8))) == expected_height


def test_adapt_rejects_invalid_arguments(model, view):
    for arguments, options, message in [
        (("flow", view(), view(1)), {}, "flowunc.load"),
        ((flowunc.load("assess"), view(), view(1)), {}, "needs a flow model"),
        ((model, view(), view(height=90)), {}, "differ in size"),
        ((model, view(), 1.0 * view(1)), {}, "expected 0..1"),
        ((model, view(), view(1)), {"steps": 0}, "steps"),
        ((model, view(), view()), {"trainable": "tail"}, "no parameter matches"),
    ]:
        with pytest.raises(InputError, match=message):
            flowunc.adapt(*arguments, **options)


@pytest.mark.quick
def test_sample_image_pairs_is_evenly_spaced_and_disjoint():
    frames = (np.full((1, 1, 3), index // 2, np.uint16) for index in range(2000))  # Each twice.
    frame_indices = np.array(sample_image_pairs(frames, 10))[..., 0, 0, 0]
    assert frame_indices.shape == (10, 2)
    assert (frame_indices[:, 1] == frame_indices[:, 0] + 1).all()
    assert frame_indices[0, 0] == 0
    assert frame_indices[-1, 0] > 900
    assert 1 < np.diff(frame_indices[:, 0]).min() <= np.diff(frame_indices[:, 0]).max() <= 140


def test_adapt_command_saves_a_model_that_generalizes(
    perturbed_model, view, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    perturbed_model.save("perturbed")
    for index in range(10):
        write_image(f"frames/{index}.png", view(*index * SHIFT))
    main(["adapt", "perturbed", "frames", "-o", "run"])
    metrics = json.loads(Path("run/adaptation.json").read_text())
    assert (metrics["tuned_pairs"], metrics["scored_pairs"]) == (4, 1)
    assert f"{metrics['after']:.4f} after" in capsys.readouterr().out
    test_pair = view(*-3 * SHIFT), view(*-2 * SHIFT)
    assert compute_error(flowunc.load("run"), *test_pair) < compute_error(
        perturbed_model, *test_pair
    )

    with pytest.raises(SystemExit, match="found 1 usable pair"):
        main(["adapt", "flow", "frames", "--max-frames", "3", "-o", "short"])
    assert not Path("short").exists()
