import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import skimage.data

import flowunc


def compute_distance(flow, other):
    return np.linalg.norm(np.asarray(flow) - np.asarray(other), axis=-1)


def stack_predictions(predictions):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *predictions)


@pytest.mark.parametrize("size", [(1, 1), (16, 16), (37, 53), (64, 64), (120, 120), (150, 200)])
def test_model_outputs_are_finite_and_of_the_input_size(model, view, size):
    p = model(view(0, 0, *size), view(1, 0, *size))
    outputs = {
        (): [p.expected_error, p.radius(0.9), p.log_prob(p.mean), p.occlusion],
        (2,): [p.mean, p.sample(jax.random.key(0))],
        (2, 2): [p.covariance],
    }
    for event_shape, arrays in outputs.items():
        assert all(x.shape == size + event_shape and np.isfinite(x).all() for x in arrays)


@pytest.mark.parametrize("shift", [(5, 5), (-7, 2), (30, -18)])
def test_model_predicts_x_y_flow_from_frame_1_to_frame_2(model, view, shift):
    assert np.median(compute_distance(model(view(), view(*shift)).mean, shift)) < 0.25


def test_model_is_confident_on_static_frames_and_uncertain_on_unrelated_ones(model, view):
    static, unrelated = model(view(), view()), model(view(), view(250, -200))
    assert np.median(compute_distance(static.mean, 0)) < 0.05
    assert np.median(static.probability(1.0)) > 0.99
    assert np.median(unrelated.expected_error) > 20 * np.median(static.expected_error)


def test_model_marks_pixels_that_leave_the_frame_as_occluded(model, view):
    occlusion = model(view(), view(-20, 0)).occlusion
    assert occlusion[:, :16].mean() > 0.8 > 0.1 > occlusion[:, 24:].mean()


def test_model_radii_have_nominal_coverage_on_a_real_pair(model):
    left, right, disparity = skimage.data.stereo_motorcycle()
    valid_mask, p = np.isfinite(disparity), model(left, right)
    error = np.hypot(p.mean[..., 0] + disparity, p.mean[..., 1])[valid_mask]
    assert error.mean() < 3
    assert 0.35 < (error <= p.radius(0.5)[valid_mask]).mean() < 0.65
    assert 0.82 < (error <= p.radius(0.9)[valid_mask]).mean() < 0.96
    is_confident = p.expected_error[valid_mask] < np.median(p.expected_error[valid_mask])
    assert error[is_confident].mean() < error[~is_confident].mean() / 4


@pytest.mark.parametrize(
    "convert_image",
    [
        lambda x: x / 255,
        lambda x: jnp.asarray(x / 255),
        lambda x: x.astype(np.uint16) * 257,
        lambda x: (x.astype(np.uint16) * 257).astype(">u2"),
        lambda x: x.astype(np.uint64) * (2**64 // 255),
        lambda x: np.dstack([x, x[..., 0]]),
    ],
    ids=["float64", "jax", "uint16", "big-endian", "uint64", "rgba"],
)
def test_model_gives_the_same_flow_for_other_image_encodings(model, view, convert_image):
    pair = view(), view(3, 1)
    assert compute_distance(model(*map(convert_image, pair)).mean, model(*pair).mean).max() < 0.01


def test_model_repeats_greyscale_channels(model, view):
    grey = view()[..., 1], view(3, 1)[..., 1]
    expected = model(*(np.dstack([x] * 3) for x in grey)).mean
    np.testing.assert_array_equal(model(*grey).mean, expected)
    np.testing.assert_array_equal(model(grey[0][..., None], grey[1]).mean, expected)


def test_model_batch_stream_and_apply_match_single_calls(model, view):
    frames = np.stack([view(), view(4, 0), view(5, 9)])
    expected = stack_predictions([model(*pair) for pair in itertools.pairwise(frames)])
    for actual in (
        model(frames[:-1], frames[1:]),
        stack_predictions(flowunc.stream(model, iter(frames))),
        jax.jit(jax.vmap(model.apply, (None, 0, 0)))(model.variables, frames[:-1], frames[1:]),
    ):
        assert compute_distance(actual.mean, expected.mean).max() < 0.01
        np.testing.assert_allclose(actual.expected_error, expected.expected_error, rtol=0.01)


def test_model_in_bfloat16_stays_close_at_large_coordinates(model):
    photograph = np.hstack(skimage.data.stereo_motorcycle()[:2])[200:264]
    pair = photograph[:, 3:1027], photograph[:, :1024]
    prediction = flowunc.Model(model.module.clone(dtype=jnp.bfloat16), model.variables)(*pair)
    assert {leaf.dtype for leaf in jax.tree.leaves(prediction)} == {np.dtype("float32")}
    assert compute_distance(prediction.mean, model(*pair).mean)[:, 512:].mean() < 0.03


def test_model_scales_a_downscaled_prediction_back_to_input_pixels(model, view):
    pair = view(), view(4, -2)
    uncalibrated = {"params": model.variables["params"]}
    small = flowunc.Model(model.module, uncalibrated)(*pair)
    downscaling_model = flowunc.Model(model.module.clone(max_pixels=128 * 128), uncalibrated)
    large = downscaling_model(*(x.repeat(3, 0).repeat(3, 1) for x in pair))
    assert compute_distance(large.mean[1::3, 1::3], 3 * small.mean).max() < 0.03
    np.testing.assert_allclose(large.radius(0.9)[1::3, 1::3], 3 * small.radius(0.9), rtol=0.01)
