import jax
import numpy as np

from flowunc import ops


def test_local_affine_fit_matches_weighted_least_squares(random, assert_close):
    values, weights = random.normal(size=(9, 12, 2)), random.uniform(0.01, 1, (9, 12, 1))
    fit = ops.local_affine_fit(values, weights, 3.0)
    for y, x in [(0, 0), (4, 7), (8, 11)]:
        offsets = (np.indices((9, 12)).reshape(2, -1).T - (y, x)) / 3
        local_weights = weights.ravel() * np.exp(-np.abs(offsets).sum(1))
        design = np.column_stack([np.ones(len(local_weights)), offsets])
        weighted_design = design.T * local_weights / local_weights.sum()
        normal_matrix = weighted_design @ design + np.diag([0, 0.02, 0.02])
        coefficients = np.linalg.solve(normal_matrix, weighted_design @ values.reshape(-1, 2))
        assert_close(fit[y, x], coefficients[0])


def test_local_affine_fit_excludes_non_finite_values(assert_close):
    values, weights = np.full((4, 5, 1), 3, np.float32), np.ones((4, 5, 1), np.float32)
    values[1, 1] = values[2, 3] = np.nan
    weights[2, 3] = 0
    expected = np.full((4, 5, 1), 3.0)
    expected[1, 1] = np.nan
    assert_close(jax.jit(ops.local_affine_fit)(values, weights, 2.0), expected)
