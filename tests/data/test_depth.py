import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from flowunc import InputError
from flowunc.data.depth import read_depth, read_intrinsics
from flowunc.data.rgbd import open_frames

toy = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "toy_normals.py")))


@pytest.fixture
def rgbd_directory(tmp_path):
    return toy.write_rgbd_directory(tmp_path / "custom")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("k.txt", b"\xef\xbb\xbf# fx fy cx cy\r\n60 50 30 25\r\n"),
        ("k.txt", "60\t50\t30\t25".encode("utf-16")),
        ("k.txt", f"K = {np.array(toy.CAMERA_MATRIX, float)}".encode()),
        ("k.txt", b"60 0 30 0\n0 50 25 0\n0 0 1 0\n0 0 0 1"),
        ("k.txt", b"fx = 60\nfy = 50\ncx = 30\ncy = 25"),
        ("k.txt", b"cx: 30, cy: 25, FX: 60, FY: 50"),
        ("k.txt", "Kamera für Raum 12, 2024-03-12 10:30\n60 50 30 25".encode("cp1252")),
        ("k.txt", b"K:\n60 0 30\n0 50 25\n0 0 1\nDistortion:\n0.1 -0.2 0 0"),
        ("k.txt", b"camera_matrix:\n rows: 3\n cols: 3\n data: [60, 0, 30, 0, 50, 25, 0, 0, 1]"),
        (
            "k.txt",
            b"Camera.fx: 60px\nCamera.fy: 50px\nCamera.cx: 30\nCamera.cy: 25\nCamera.k1: 0.1",
        ),
        ("k.txt", b"{'cx': np.float64(30.0), 'cy': 25, 'fx': 60, 'fy': 50, 'scale': 1000}"),
        ("k.txt", b"cx cy fx fy\n30\n25\n60\n50"),
        ("k.txt", b"60,0 50,0 30,0 25,0"),
        ("k.csv", b",camera,cx,cy,fx,fy,k1\n0,Kinect,30,25,60,50,0.1"),
        ("k.csv", b"sep=;\nfx;fy;cx;cy\n60,0;50,0;30,0;25,0"),
        ("k.json", json.dumps({"color": {"K": toy.CAMERA_MATRIX, "D": [0, 0]}}).encode()),
        ("k.csv", b"fx,fy,cx,cy\n60,50,30,25"),
        ("k.csv", b"60;0;0\n0;50;0\n30;25;1"),
        ("k.json", json.dumps({"fx": 60, "fy": 50, "ppx": 30, "ppy": 25, "width": 64}).encode()),
        ("k.json", json.dumps({"intrinsic_matrix": [60, 0, 0, 0, 50, 0, 30, 25, 1]}).encode()),
    ],
)
@pytest.mark.quick
def test_read_intrinsics_parses_common_formats(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert tuple(read_intrinsics(tmp_path / name)) == toy.INTRINSICS


def test_read_depth_invalidates_holes_saturation_and_sky(rgbd_directory):
    uint16_depth, float_depth = toy.create_depth(), toy.create_depth() / 1e4
    uint16_depth[:10], uint16_depth[40:], float_depth[:10], float_depth[40:] = (
        65535,
        0,
        65504,
        np.nan,
    )
    (rgbd_directory / "depth/1.png").unlink()
    toy.write_array(rgbd_directory / "depth/0.png", uint16_depth)
    toy.write_array(rgbd_directory / "depth/1.npy", float_depth)
    for level in range(2):
        toy.assert_plane_item(
            open_frames(rgbd_directory)[level], level, invalid_count=(12 + 10) * 64
        )


@pytest.mark.parametrize(
    "text",
    ['"1,520.5","1,520.5",825.5,600', "1.520,5;1\xa0520,5;825,5;600", "1520.5,1520.5,825.5,600"],
)
def test_read_intrinsics_parses_thousands_separators(tmp_path, text):
    (tmp_path / "k.csv").write_text(text, "utf-8")
    assert read_intrinsics(tmp_path / "k.csv").tolist() == [1520.5, 1520.5, 825.5, 600]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fx = 35 mm\nfy = 35 mm\ncx = 30\ncy = 25", "got 35 mm"),
        ("fx,fy,cx,cy\n60,50,30,25\n61,50,30,25", "fx twice: 60.0 and 61.0"),
        ("Colour\n60 0 30 0 50 25 0 0 1\nDepth\n70 0 30 0 70 25 0 0 1", "several cameras"),
        ("fx = 60\nfy = 50\ncx = 30", "no single value for cy"),
        ("60 9 30\n0 50 25\n0 0 1", "no camera"),
        (
            "fx=60 fy=50 cx=30 cy=25 width=85 height=48",
            "for images of 85x48, but the image is 64x48",
        ),
    ],
)
def test_read_intrinsics_rejects_ambiguous_files(tmp_path, text, message):
    (tmp_path / "k.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_intrinsics(tmp_path / "k.txt", (48, 64))


def test_read_depth_selects_depth_and_invalidates_saturation_in_arrays(tmp_path):
    depth = np.array([[1000, 65535], [2000, 0]], np.uint16)
    np.save(tmp_path / "a.npy", depth)
    np.savez(tmp_path / "a.npz", uncertainty=np.ones((2, 2)), depth=depth)
    for name in "a.npy", "a.npz":
        assert read_depth(str(tmp_path / name)).tolist() == [[1000, 0], [2000, 0]]


@pytest.mark.parametrize(
    ("key", "sign", "message"), [("disparity", 1, "'disparity'"), ("depth", -1, "negative depth")]
)
def test_read_depth_rejects_other_quantities(tmp_path, key, sign, message):
    np.savez(tmp_path / "a.npz", **{key: sign * toy.create_depth().astype(float)})
    with pytest.raises(InputError, match=message):
        read_depth(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "fx\nfy\ncx\ncy\n525\n525\n319.5\n239.5"),
        ("a.txt", "fx\n525\nfy\n525\ncx\n319.5\ncy\n239.5"),
        ("a.txt", "fx = fy = 525\ncx = 319.5\ncy = 239.5"),
        ("a.txt", "Open CV calibration\n525 525 319.5 239.5"),
        ("a.txt", "fx = 525 px (3.6 mm)\nfy = 525 px (3.6 mm)\ncx = 319.5 px\ncy = 239.5 px"),
        ("a.json", '{"fl_x": 525, "fl_y": 525, "cx": 319.5, "cy": 239.5, "width": null}'),
    ],
)
def test_read_intrinsics_accepts_abbreviations_and_annotations(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_intrinsics(tmp_path / name, (480, 640)).tolist() == [525, 525, 319.5, 239.5]


def test_read_depth_accepts_distance_to_the_image_plane(tmp_path):
    np.savez(tmp_path / "a.npz", distance_to_image_plane=np.full((2, 2), 3.0))
    assert read_depth(tmp_path / "a.npz").tolist() == [[3, 3], [3, 3]]
