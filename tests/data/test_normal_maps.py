import cv2
import numpy as np
import pytest
from PIL import Image

from flowunc import InputError
from flowunc.data.normal_maps import read_normals, write_normals


@pytest.fixture
def normals(random):
    vectors = random.normal(size=(6, 8, 3)) + np.array([0, 0, 3])
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def quantize_normals(normals):
    return np.rint((normals + 1) * 127.5).astype(np.uint8)


@pytest.mark.parametrize("suffix", [".png", ".npy", ".npz"])
@pytest.mark.parametrize("axes", ["flowunc", "opencv", "opengl"])
@pytest.mark.quick
def test_normal_maps_round_trip_normals_and_mask(tmp_path, normals, suffix, axes):
    normals[0, :4] = (1, 0, 0), (0, -1, 0), (np.nan, 0, 1), (0, 0, 0)
    original, valid = normals.copy(), np.arange(48).reshape(6, 8) != 20
    write_normals(path := tmp_path / f"n{suffix}", normals, valid, axes=axes)
    np.testing.assert_array_equal(normals, original)
    loaded, loaded_valid = read_normals(path, axes=axes)
    assert np.flatnonzero(~loaded_valid).tolist() == [2, 3, 20]
    np.testing.assert_allclose(loaded[loaded_valid], normals[loaded_valid], atol=4e-5)
    assert (loaded[~loaded_valid] == (0, 0, 1)).all()


def test_write_normals_stores_xyz_as_rgb(tmp_path):
    write_normals(tmp_path / "n.png", [[[1, 0, 0], [0, 1, 0]]], axes="opengl")
    stored = cv2.imread(str(tmp_path / "n.png"), cv2.IMREAD_UNCHANGED)[..., ::-1]
    assert stored.tolist() == [[[0, 32768, 32768], [32768, 65535, 32768]]]


def test_read_normals_accepts_common_encodings(tmp_path, normals):
    rgba = np.dstack([quantize_normals(normals), np.full((6, 8), 255, np.uint8)])
    rgba[0, :3] = (0, 0, 0, 255), (128, 128, 128, 255), (128, 128, 255, 0)
    Image.fromarray(rgba).save(tmp_path / "a.png")
    assert np.flatnonzero(~read_normals(tmp_path / "a.png")[1]).tolist() == [0, 1, 2]
    np.save(tmp_path / "b.npy", np.moveaxis(normals, -1, 0)[None].astype(np.float16))
    np.save(tmp_path / "c.npy", quantize_normals(normals))
    np.savez_compressed(tmp_path / "d.npz", normals.astype(">f8"), valid=np.ones((6, 8)))
    for name in "a.png", "b.npy", "c.npy", "d.npz":
        loaded, valid = read_normals(tmp_path / name)
        assert valid[1:].all()
        np.testing.assert_allclose(loaded[1:], normals[1:], atol=0.01)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda n: -n, "seen from behind.*opencv"),
        (lambda n: (n + 1) / 2, "does not contain unit vectors"),
        (lambda n: 255 * n, "does not contain unit vectors"),
        (lambda n: n[..., :2], r"shape \(6, 8, 2\)"),
    ],
)
def test_read_normals_rejects_invalid_encodings(tmp_path, normals, transform, message):
    np.save(tmp_path / "n.npy", transform(normals))
    with pytest.raises(InputError, match=message):
        read_normals(tmp_path / "n.npy")
