import jax
import numpy as np
import pytest

from flowunc.errors import InputError
from flowunc.ops.camera import convert_normals, normals_from_depth

INTRINSICS = 70.0, 90.0, 30.0, 26.0
Y, X = np.indices((48, 64))
RAYS = np.dstack([(X - 30) / 70, (Y - 26) / 90, np.ones((48, 64))])


def render_plane_depth(normal, distance=2.0):
    """The depth of the points P with normal . P = distance. It is negative behind the camera."""
    with np.errstate(divide="ignore"):
        return distance / (RAYS @ np.array(normal, float))


@pytest.mark.parametrize(
    "normal",
    [(0, 0, 1), (0, 1, 0), (1, 0, 0), (-1, 0, 0), (0.36, -0.48, 0.8)],
    ids=["facing wall", "floor", "right wall", "left wall", "oblique"],
)
@pytest.mark.parametrize("distance", [2e-3, 5e3])
def test_normals_from_depth_recovers_planes_in_any_unit(normal, distance):
    normals, valid = normals_from_depth(
        render_plane_depth(normal, distance), INTRINSICS, smoothing=1.5
    )
    assert valid.sum() > 100
    np.testing.assert_allclose(normals[valid] - normal, 0, atol=1e-4)


@pytest.mark.quick
def test_normals_from_depth_recovers_a_sphere():
    centre, squared_norm = np.array([0.1, 0, 3]), (RAYS**2).sum(-1)
    projection = RAYS @ centre
    with np.errstate(invalid="ignore"):
        depth = (
            projection - np.sqrt(projection**2 - squared_norm * (centre @ centre - 0.8**2))
        ) / squared_norm
    normals, valid = normals_from_depth(depth, INTRINSICS, smoothing=0)
    cosine = (normals * (centre - RAYS * depth[..., None]) / 0.8).sum(-1)[valid]
    assert valid.sum() > 800
    assert np.median(np.degrees(np.arccos(cosine.clip(max=1)))) < 0.2


def test_normals_from_depth_masks_holes_and_discontinuities_and_keeps_neighbours_exact():
    near, far = np.array([0.6, 0, 0.8]), np.array([0, 0.6, 0.8])
    depth = np.where(X < 32, render_plane_depth(near, 1), render_plane_depth(far, 3))
    holes = [10, 20, 30, 40], [10, 50, 12, 52]
    depth[holes] = 0, np.nan, np.inf, -1
    normals, valid = normals_from_depth(depth, INTRINSICS, smoothing=1.5)
    assert not valid[holes].any()
    assert not valid[:, 31:33].any()
    assert valid.mean() > 0.8
    expected = np.where((X < 32)[..., None], near, far)
    np.testing.assert_allclose(normals[valid], expected[valid], atol=2e-3)
    assert (normals[~valid] == (0, 0, 1)).all()

    matrix = np.array([[70, 0, 30], [0, 90, 26], [0, 0, 1]])
    compute_normals = jax.jit(lambda *x: normals_from_depth(*x, smoothing=1.5))
    jitted = compute_normals(depth, matrix)
    assert not np.any(compute_normals(depth, matrix * [[0], [1], [1]])[1])
    np.testing.assert_array_equal(compute_normals(depth, matrix.T)[0], jitted[0])
    np.testing.assert_allclose(jitted[0], normals, atol=1e-4)
    np.testing.assert_array_equal(jitted[1], valid)


@pytest.mark.filterwarnings("error")
def test_normals_from_depth_gives_no_valid_pixel_for_zero_depth():
    normals, valid = normals_from_depth(np.zeros((8, 8), np.uint16), INTRINSICS)
    assert np.isfinite(normals).all()
    assert not valid.any()


@pytest.mark.parametrize(
    ("axes", "expected"),
    [
        ("opencv", [[0, 0, -1], [0, -1, 0], [-1, 0, 0]]),
        ("opengl", [[0, 0, 1], [0, 1, 0], [-1, 0, 0]]),
    ],
)
def test_convert_normals_converts_to_and_from_other_axes(axes, expected):
    normals = np.eye(3, dtype=np.float32)[::-1]
    np.testing.assert_array_equal(convert_normals(normals, target=axes), expected)
    np.testing.assert_array_equal(convert_normals(np.float32(expected), source=axes), normals)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e-300, 1e-29, 1e-3, 1e29, 1e300, np.ma.masked])
def test_normals_from_depth_keeps_an_outlier_local(value):
    normal = 0.36, -0.48, 0.8
    depth = np.ma.array(render_plane_depth(normal))
    depth[20, 30] = value
    normals, valid = normals_from_depth(depth, INTRINSICS, smoothing=1.5)
    assert not valid[20, 30]
    assert valid[(abs(Y - 20) > 3) | (abs(X - 30) > 3)].all()
    np.testing.assert_allclose(normals[valid] - normal, 0, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"intrinsics": (0, 90, 30, 26)}, "fx=0,"),
        ({"intrinsics": (70, -90, 30, 26)}, "fy=-90"),
        ({"intrinsics": (np.inf, 90, 30, 26)}, "fx=inf"),
        ({"intrinsics": (1e9, 1e9, 30, 26)}, r"fx=1e\+09"),
        ({"intrinsics": (70, 9000, 30, 26)}, "fy=9000"),
        ({"intrinsics": (70, 90, np.nan, 26)}, r"\(nan, 26\)"),
        ({"intrinsics": np.eye(3)}, "fx=1,"),
        ({"intrinsics": np.full((3, 3), 70)}, r"must be \[\[fx, 0, cx\]"),
        ({"intrinsics": (70, 30, 26)}, r"shape \(3,\)"),
        ({"depth": np.ones((48, 64, 1))}, r"\(48, 64, 1\)"),
        ({"depth": np.ones((0, 64))}, r"\(0, 64\)"),
        ({"depth": np.ones((48, 64), bool)}, "got bool"),
        ({"smoothing": -1}, "`smoothing`.*-1"),
        ({"max_slope": np.nan}, "`max_slope`.*nan"),
    ],
)
def test_normals_from_depth_rejects_impossible_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        normals_from_depth(**{"depth": np.ones((48, 64)), "intrinsics": INTRINSICS} | arguments)


@pytest.mark.parametrize(
    ("normals", "target"),
    [(np.ones((4, 1)), "opencv"), (np.ones(3, np.uint8), "opencv"), (np.ones(3), "blender")],
)
def test_convert_normals_rejects_invalid_arguments(normals, target):
    with pytest.raises(InputError):
        convert_normals(normals, target=target)
