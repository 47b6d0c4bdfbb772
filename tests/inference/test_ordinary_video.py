"""The shipped flow models on static content, and on motion that is hard or impossible to match."""

import cv2
import numpy as np
import pytest
import skimage.data

import flowunc

HEIGHT, WIDTH = 384, 704  # As in test_shipped_flow.py, so that the compiled code is shared.
Y, X = np.indices((HEIGHT, WIDTH))
PHOTOGRAPH = skimage.data.stereo_motorcycle()[1]


@pytest.fixture(scope="module", params=["flow", "flow-fast", "flow-best"])
def shipped_model(request):
    return flowunc.load(request.param)


def crop_photograph(dx=0, dy=0):
    return PHOTOGRAPH[60 - dy :, 20 - dx :][:HEIGHT, :WIDTH].copy()


def add_noise(image, sigma):
    """Two uint8 frames of `image`, each with its own noise."""
    noise = np.random.default_rng(0).normal(0, sigma, (2, HEIGHT, WIDTH, 3))
    return (image + noise).clip(0, 255).round().astype(np.uint8)


def compress_jpeg(image):
    encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 60])[1]
    return cv2.imdecode(encoded, cv2.IMREAD_COLOR)


def build_black_frames():
    return add_noise(0, 0), ...


def build_slide():
    slide = np.full((HEIGHT, WIDTH, 3), (20, 30, 90), np.uint8)
    for baseline in range(80, 300, 60):
        cv2.putText(slide, "- A line of text", (60, baseline), 0, 1.2, (255, 255, 255), 2)
    return (slide, slide), ...


def build_stripes():
    return add_noise(128 + 80 * np.sin((X + 2 * Y) / 9)[..., None], 3), ...


def build_compressed_sky():
    sky = np.array([110, 160, 230]) + Y[..., None] / HEIGHT * np.array([70, 50, 15])
    return [compress_jpeg(frame) for frame in add_noise(sky, 3)], ...


def build_object_on_flat_background():
    frames = add_noise(60, 1)
    frames[0, 100:220, 300:420] = frames[1, 100:220, 318:438] = crop_photograph()[100:220, 300:420]
    return frames, (np.abs(Y - 160) > 80) | (np.abs(X - 369) > 90)


def build_pillarbox():
    distance = np.minimum(X, WIDTH - 1 - X)
    frames = np.stack([crop_photograph(), crop_photograph(4, 14)]) * (distance >= 96)[..., None]
    return frames, distance < 88


def build_banner():
    frames = np.stack([crop_photograph(), crop_photograph(12, 4)])
    for frame in frames:
        frame[300:360, 40:400] = 20, 20, 160
        cv2.putText(frame, "CAPTION", (60, 345), 0, 1.2, (255, 255, 255), 2)
    return frames, (np.abs(Y - 330) < 22) & (np.abs(X - 220) < 172)


@pytest.mark.parametrize(
    "build_case",
    [
        build_black_frames,
        build_slide,
        build_stripes,
        build_compressed_sky,
        build_object_on_flat_background,
        build_pillarbox,
        build_banner,
    ],
)
def test_shipped_model_covers_zero_flow_in_static_regions(shipped_model, build_case):
    frames, is_static = build_case()
    prediction = shipped_model(*frames)
    error = np.linalg.norm(prediction.mean, axis=-1)[is_static]
    assert error.mean() < 0.5
    assert (error <= np.asarray(prediction.radius(0.9))[is_static]).mean() > 0.85


def build_half_turn():
    flow = np.dstack([WIDTH - 1 - 2 * X, HEIGHT - 1 - 2 * Y])
    return (crop_photograph(), crop_photograph()[::-1, ::-1]), flow, ...


def build_fast_ball():
    frames = [cv2.circle(crop_photograph(), (x, 250), 22, (255, 140, 0), -1) for x in (480, 320)]
    return frames, np.array([-160, 0]), np.hypot(X - 480, Y - 250) < 21


@pytest.mark.parametrize("build_case", [build_half_turn, build_fast_ball])
def test_shipped_model_matches_or_covers_large_motion(shipped_model, build_case):
    frames, flow, is_scored = build_case()
    prediction = shipped_model(*frames)
    error = np.linalg.norm(prediction.mean - flow, axis=-1)[is_scored]
    radius = np.asarray(prediction.radius(0.9))[is_scored]
    assert (error <= radius).mean() > 0.6
    assert ((radius < 1) & (error > 3)).mean() < 0.02


def test_shipped_model_gives_a_frame_sized_radius_at_a_scene_cut(shipped_model):
    unrelated = cv2.resize(skimage.data.coffee(), (WIDTH, HEIGHT))
    prediction = shipped_model(crop_photograph(), unrelated)
    assert np.median(prediction.radius(0.9)) > HEIGHT / 2
