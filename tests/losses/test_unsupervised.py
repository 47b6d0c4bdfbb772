"""The unsupervised loss and its photometric terms, against NumPy and SciPy references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from flowunc import InputError
from flowunc.distributions import Point
from flowunc.losses import PaperLoss, ReleasedLoss, UnsupervisedLoss, photometric
from flowunc.losses.unsupervised import compute_visible_mask
from flowunc.ops.bilinear import compute_range_map


def warp_image(image, flow):
    y, x = np.indices(flow.shape[:2]) + flow[..., ::-1].transpose(2, 0, 1)
    planes = [ndimage.map_coordinates(c, [y, x], order=1, mode="nearest") for c in image.T.mT]
    return np.dstack(planes)


def splat_flow(flow):
    height, width, _ = flow.shape
    total = np.zeros((height, width))
    for row, column in np.ndindex(height, width):
        y_weights = np.maximum(1 - abs(np.arange(height) - row - flow[row, column, 1]), 0)
        x_weights = np.maximum(1 - abs(np.arange(width) - column - flow[row, column, 0]), 0)
        total += np.outer(y_weights, x_weights)
    return total


def compute_ssim(x, y):
    def apply_box_filter(field):
        return ndimage.uniform_filter(field, (3, 3, 1), mode="constant")

    a, b = apply_box_filter(x), apply_box_filter(y)
    numerator = (2 * a * b + 1e-4) * (2 * (apply_box_filter(x * y) - a * b) + 9e-4)
    return (
        numerator
        / (a * a + b * b + 1e-4)
        / (apply_box_filter(x * x + y * y) - a * a - b * b + 9e-4)
    )


def compute_smoothness(flow, image, order):
    terms = []
    for field, frame in ((flow, image), (flow.swapaxes(0, 1), image.swapaxes(0, 1))):
        weight = np.exp(-10 * abs(frame[1:] - frame[:-1]).mean(-1, keepdims=True))
        difference = (
            field[1:] - field[:-1] if order == 1 else field[2:] - 2 * field[1:-1] + field[:-2]
        )
        terms.append((weight[order - 1 :] * abs(difference)).mean())
    return np.mean(terms)


def evaluate_loss(loss, frames, flows, drift=0.0, variables=None):
    """Evaluates `loss` with flows[0] as the forward flow and flows[1] as the backward flow."""

    def predict(source, _):
        forward = (source == frames[:1]).all((1, 2, 3), keepdims=True)
        return Point(jnp.where(forward, flows[0], flows[1]))

    return loss.apply(variables or {}, predict, frames[:1], frames[1:], drift)


@pytest.fixture
def scene(random):
    """Two random flows, and frames with a constant region, where `ReleasedLoss` smooths."""
    frames = random.random((2, 10, 12, 3)).astype(np.float32)
    frames[:, :4] = 0.8
    return frames, random.normal(0, 1.5, (2, 10, 12, 2)).astype(np.float32)


def test_paper_loss_matches_reference(scene):
    (image1, image2), (flow, _) = (part.astype(float) for part in scene)
    warped = warp_image(image2, flow)
    expected = 0.85 * (1 - compute_ssim(image1, warped)).mean() + 0.15 * abs(image1 - warped).mean()
    expected += 0.1 * compute_smoothness(flow, image1, 1)
    assert jax.jit(evaluate_loss, static_argnums=0)(PaperLoss(), *scene) == pytest.approx(
        expected, 1e-4
    )


def test_released_loss_matches_reference(scene):
    frames, flows = 255 * scene[0].astype(float), scene[1].astype(float)
    expected = 10 * 0.3
    for source_index, target_index, smoothness_weight in ((0, 1, 1), (1, 0, 1 / 10)):
        mask = (splat_flow(flows[target_index]) >= 0.2)[..., None]
        assert 0.5 < mask.mean() < 1
        image, warped = (
            mask * frames[source_index],
            mask * warp_image(frames[target_index], flows[source_index]),
        )
        structure = np.clip((1 - compute_ssim(image, warped)) / 2, 0, 1).mean()
        expected += 4 * (0.15 * abs(image - warped).mean() + 0.85 * structure) / mask.mean() / 2
        expected += (
            75
            * smoothness_weight
            * compute_smoothness(flows[source_index], frames[source_index], 2)
            / 2
        )
    result = jax.jit(evaluate_loss, static_argnums=0)(ReleasedLoss(), *scene, 0.3)
    assert result == pytest.approx(expected, 1e-4)


@pytest.mark.quick
def test_census_distance_matches_reference_and_ignores_brightness(random):
    image1, image2 = random.random((2, 1, 7, 8, 3)).astype(np.float32)
    compute_distance = jax.jit(photometric.compute_census_distance, static_argnums=2)
    greys = [255 * image[0] @ [0.299, 0.587, 0.114] for image in (image1, image2)]
    a, b = ((d := grey[1:6, 2:7] - grey[3, 4]) / np.sqrt(0.81 + d**2) for grey in greys)
    expected = ((a - b) ** 2 / (0.1 + (a - b) ** 2)).sum() / 24
    assert compute_distance(image1, image2, 2)[0, 3, 4] == pytest.approx(expected, 1e-4)
    assert compute_distance(image1, image1 + 0.2, 2).max() < 1e-5


def test_visible_mask_excludes_pixels_occluded_by_moving_square(scene):
    np.testing.assert_allclose(compute_range_map(scene[1])[0], splat_flow(scene[1][0]), atol=1e-5)
    backward, occluded = np.zeros((1, 10, 12, 2), np.float32), np.zeros((10, 12), bool)
    backward[0, 3:7, 5:9, 0] = -2  # The square was in columns 3 to 6.
    occluded[3:7, 7:9] = True
    np.testing.assert_array_equal(~compute_visible_mask(backward)[0], occluded)


def test_unsupervised_loss_masks_by_reverse_flow_unless_mask_is_passed(scene):
    frames, flows = scene
    loss = UnsupervisedLoss(ssim=0, l1=1, smoothness=0, both_directions=False)
    distance = abs(frames[0] - warp_image(frames[1], flows[0])).mean(-1)
    assert evaluate_loss(loss, *scene) == pytest.approx(
        distance[splat_flow(flows[1]) >= 0.2].mean(), 1e-4
    )
    mask = distance[None] > 0.3
    actual = loss.apply({}, lambda *_: Point(flows[:1]), frames[:1], frames[1:], visible_mask=mask)
    assert actual == pytest.approx(distance[mask[0]].mean(), 1e-4)


@pytest.mark.parametrize("loss", [ReleasedLoss(), UnsupervisedLoss(census=1.0)])
def test_unsupervised_loss_has_finite_gradients_for_degenerate_frames(loss, scene):
    frames, flows = scene
    compute_loss_and_gradient = jax.jit(
        jax.value_and_grad(lambda flows, frames: evaluate_loss(loss, frames, flows))
    )
    for case in (frames[[0, 0]], 0 * frames, 0 * frames + 1, frames):
        for motion in (0 * flows, flows, flows + 1000):  # The last leaves no pixel visible.
            assert all(np.isfinite(part).all() for part in compute_loss_and_gradient(motion, case))


def test_unsupervised_loss_gradient_of_learned_weight_equals_its_term(scene):
    loss = PaperLoss(learned=True)
    variables = loss.init(jax.random.key(0), lambda *_: Point(scene[1][:1]), *scene[0][:, None])
    gradient = jax.jit(jax.grad(lambda tree: evaluate_loss(loss, *scene, variables=tree)))(
        variables
    )["params"]
    assert gradient.keys() == {"log_ssim", "log_l1", "log_smoothness", "log_edge"}
    expected = 0.1 * compute_smoothness(scene[1][0], scene[0][0], 1)
    assert gradient["log_smoothness"] == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("fields", [{"order": 3}, {"l1": -1.0}, {"ssim": float("nan")}])
@pytest.mark.quick
def test_unsupervised_loss_rejects_invalid_fields(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        UnsupervisedLoss(**fields)
