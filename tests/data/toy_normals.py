"""Images, depth maps and normal maps of one plane, for tiny normals datasets."""

import cv2
import numpy as np

NORMAL = np.array([0.36, 0.48, 0.8])
INTRINSICS = 60, 50, 30, 25
CAMERA_MATRIX = [[60, 0, 30], [0, 50, 25], [0, 0, 1]]


def write_array(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, array)
    else:
        cv2.imwrite(str(path), array[..., ::-1] if array.ndim == 3 else array)


def create_image(level=7):
    return np.full((48, 64, 3), level, np.uint8)


def create_depth(stride=1):
    """Returns the 16-bit depth of a plane with the normal NORMAL."""
    y, x = stride * np.indices((48 // stride, 64 // stride)) + (stride - 1) / 2
    rays = np.dstack([(x - 30) / 60, (y - 25) / 50, np.ones(x.shape)])
    return np.rint(2e4 / (rays @ NORMAL)).astype(np.uint16)


def create_normal_map():
    """Returns NORMAL in 8 bits, with no label in the top row."""
    stored = np.tile(np.rint((NORMAL + 1) * 127.5).astype(np.uint8), (48, 64, 1))
    stored[0] = 0
    return stored


def assert_plane_item(item, level=7, invalid_count=0):
    assert (item["image"] == level).all()
    assert (item["normals"].shape, item["normals"].dtype) == ((48, 64, 3), np.float32)
    assert (~item["valid"]).sum() == invalid_count
    np.testing.assert_allclose(item["normals"][item["valid"]] - NORMAL, 0, atol=0.005)


def write_rgbd_directory(root):
    for level in range(3):
        write_array(root / f"rgb/{level}.png", create_image(level))
        write_array(root / f"depth/{level}.png", create_depth())
    np.savetxt(root / "intrinsics.txt", CAMERA_MATRIX)
    return root
