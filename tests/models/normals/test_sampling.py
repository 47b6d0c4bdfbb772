import jax
import numpy as np
import pytest

from flowunc.models.normals.sampling import compute_aligned_points, sample_uncertain_pixels

sample_pixels = jax.jit(sample_uncertain_pixels, static_argnums=(3, 4))


def test_sampling_takes_most_uncertain_labelled_pixels_and_others_uniformly(random):
    kappa = np.tile(random.permutation(100).reshape(10, 10).astype(np.float32), (3000, 1, 1))
    valid = np.ones((3000, 20, 20), bool)
    valid[:, :6] = False
    indices = np.asarray(sample_pixels(jax.random.key(0), kappa, valid, 0.4, 0.7))
    assert indices.shape == (3000, 40)
    assert (np.diff(indices) > 0).all()
    frequencies = np.bincount(indices.ravel(), minlength=100) / 3000
    uncertain_indices = 30 + np.argsort(kappa[0].ravel()[30:])[:28]
    assert (frequencies[uncertain_indices] == 1).all()
    np.testing.assert_allclose(np.delete(frequencies, uncertain_indices), 12 / 72, atol=0.03)


@pytest.mark.parametrize("beta", [0.0, 0.7, 1.0])
def test_sampling_returns_distinct_pixels_despite_ties_and_few_labels(beta):
    valid = np.zeros((1, 10, 10), bool)
    valid[0, 9, :5] = True
    indices = set(
        sample_pixels(jax.random.key(0), np.ones((1, 10, 10)), valid, 0.4, beta)[0].tolist()
    )
    assert len(indices) == 40
    assert indices >= set(range(90, 95)) or not beta


@pytest.mark.quick
def test_aligned_points_map_grid_corners_to_image_corners():
    points = compute_aligned_points(np.array([0, 4, 11]), (3, 4), (9, 13))
    np.testing.assert_allclose(points, [[0, 0], [0, 4], [12, 8]])
