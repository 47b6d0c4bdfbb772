"""The three shipped flow models, and the ellipses that odometry relies on."""

import cv2
import jax
import numpy as np
import pytest
import skimage.data

import flowunc
from flowunc.data.scenes import Scenes, Style, load_textures


@pytest.fixture(scope="module")
def models(model):
    return {"flow": model} | {name: flowunc.load(name) for name in ("flow-fast", "flow-best")}


def test_shipped_models_are_ordered_by_error_and_calibrated_on_a_real_pair(models):
    left, right, disparity = (x[:384, :704] for x in skimage.data.stereo_motorcycle())
    valid_mask, errors = np.isfinite(disparity), {}
    for name, model in models.items():
        p = model(left, right)
        error = np.hypot(p.mean[..., 0] + disparity, p.mean[..., 1])[valid_mask]
        errors[name] = error.mean()
        assert 0.8 < (error <= p.radius(0.9)[valid_mask]).mean() < 0.97, name
    assert errors["flow-best"] < errors["flow"] < errors["flow-fast"] < 4


def test_flow_best_saves_all_its_weights(models, tmp_path):
    models["flow-best"].save(tmp_path / "best.safetensors")
    assert (tmp_path / "best.safetensors").stat().st_size > 8e6
    reloaded = flowunc.load(tmp_path / "best.safetensors")
    assert reloaded.module == models["flow-best"].module
    expected_params = models["flow"].variables["params"]
    jax.tree.map(
        np.testing.assert_array_equal, reloaded.variables["params"]["member"], expected_params
    )


def test_lazy_maps_of_downscaled_frames_match_the_eager_prediction(models, view):
    model = models["flow-fast"].using(max_pixels=128 * 128)
    pair = view(0, 0, 150, 250), view(7, -3, 150, 250)
    lazy, eager = model(*pair), jax.jit(model.apply)(model.variables, *pair)
    assert np.median(np.linalg.norm(lazy.mean - np.array([7, -3]), axis=-1)) < 0.25
    for read_map in (
        lambda p: p.expected_error,
        lambda p: p.radius(0.9),
        lambda p: p.occlusion,
        lambda p: p.radius(np.linspace(0.1, 0.9, 150 * 250).reshape(150, 250)),
        lambda p: p.log_scale,
    ):
        np.testing.assert_allclose(read_map(lazy), read_map(eager), rtol=0.01, atol=1e-3)


def test_half_resolution_pass_finds_motion_of_half_the_frame(model):
    photograph = cv2.GaussianBlur(skimage.data.stereo_motorcycle()[0], (0, 0), 3)
    p = model(photograph[:384, 180:], photograph[:384, :-180])
    assert np.median(np.linalg.norm(p.mean[:, :-180] - np.array([180, 0]), axis=-1)) < 1


@pytest.mark.parametrize("degrees", [0, 20, 45, 70, 90, 115, 135, 160])
def test_covariance_is_elongated_along_an_edge_at_any_angle(model, degrees):
    edge_direction = np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
    y, x = np.indices((100, 120)) - np.array([50, 60])[:, None, None]
    distance = edge_direction[0] * y - edge_direction[1] * x
    rng = np.random.default_rng(degrees)
    frames = [
        0.5 + 0.3 * np.tanh(distance - offset) + rng.normal(0, 0.004, x.shape) for offset in (0, 3)
    ]
    is_near_edge = (np.abs(distance) < 2) & (np.hypot(x, y) < 30)
    variances, axes = np.linalg.eigh(np.asarray(model(*frames).covariance)[is_near_edge])
    assert np.median(np.degrees(np.arccos(np.abs(axes[..., 1] @ edge_direction).clip(max=1)))) < 12
    assert np.median(np.sqrt(variances[:, 1] / variances[:, 0])) > 2


def test_ellipses_have_nominal_coverage_on_validation_scenes(model):
    scenes = Scenes(load_textures(built_in=12, seed=5), 12, 128, 128, Style(padded=0))
    batch = scenes(jax.random.key(2**30))
    p = model(batch["image1"], batch["image2"])
    # The ground truth is in the 90% ellipse if a tenth of the samples are less likely than it.
    sample_log_probs = jax.lax.map(
        lambda key: p.log_prob(p.sample(key)), jax.random.split(jax.random.key(0), 29)
    )
    is_covered = (sample_log_probs < p.log_prob(batch["flow"])).sum(0) >= 3
    assert 0.85 < is_covered.mean() < 0.97
    isotropic = p.replace(stretch=0 * p.stretch)
    assert p.log_prob(batch["flow"]).mean() > isotropic.log_prob(batch["flow"]).mean() + 0.02
