"""Ground truth, depth and intrinsics as users save them, and datasets as they extract them."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from PIL import ExifTags, Image

from flowunc import InputError
from flowunc.data.datasets import open_dataset, write_prepared
from flowunc.data.formats import read_flow, write_flow
from flowunc.data.rgbd import open_frames
from flowunc.ops.camera import normals_from_depth
from flowunc.report.predictions import score

DATA_TESTS = Path(__file__).parents[1] / "data"
toy = SimpleNamespace(**runpy.run_path(str(DATA_TESTS / "toy_normals.py")))
toy_flow = SimpleNamespace(**runpy.run_path(str(DATA_TESTS / "datasets/toy_flow.py")))


def write_rotated_png(path, upright, orientation):
    """Stores the pixels so that the EXIF `orientation` 1, 3 or 6 displays `upright`."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = np.rot90(upright, {1: 0, 3: 2, 6: 1}[orientation])
    Image.fromarray(stored.copy()).save(path, exif=exif)


@pytest.mark.parametrize("orientations", [(3, 3), (6, 6), (6, 1)])
def test_row_30_depth_is_aligned_with_rotated_colour(tmp_path, orientations):
    image, depth = toy.create_image(), toy.create_depth()
    image[:10], depth[:10] = 200, 0
    write_rotated_png(tmp_path / "a.png", image, orientations[0])
    write_rotated_png(tmp_path / "a_depth.png", depth, orientations[1])
    [item] = open_frames(tmp_path, intrinsics=toy.INTRINSICS)
    np.testing.assert_array_equal(item["image"], image)
    assert item["valid"].all(1).tolist() == [False] * 12 + [True] * 36
    np.testing.assert_allclose(item["normals"][item["valid"]] - toy.NORMAL, 0, atol=0.005)


@pytest.mark.parametrize("orientations", [(3, 1), (1, 3)])
def test_row_30_ambiguous_orientation_names_both_files(tmp_path, orientations):
    write_rotated_png(tmp_path / "a.png", toy.create_image(), orientations[0])
    write_rotated_png(tmp_path / "a_depth.png", toy.create_depth(), orientations[1])
    with pytest.raises(InputError, match=r"a\.png has EXIF orientation .*a_depth\.png"):
        open_frames(tmp_path, intrinsics=toy.INTRINSICS)[0]


@pytest.mark.parametrize("key", ["mask", "valid_mask"])
def test_row_32_mask_of_ground_truth_is_applied(tmp_path, key):
    flow, mask = np.full((8, 10, 2), (14, 0), np.float32), np.indices((8, 10))[1] < 5
    write_flow(tmp_path / "flow/a.flo", flow)
    (tmp_path / "truth").mkdir()
    np.savez(tmp_path / "truth/a.npz", flow=flow * mask[..., None], **{key: mask})
    [scores] = score(tmp_path / "flow", truth=tmp_path / "truth").scores
    assert scores.estimates["epe_per_image"].value == 0
    np.testing.assert_array_equal(read_flow(tmp_path / "truth/a.npz")[1], mask)


@pytest.mark.parametrize("shape", [(8, 10), (1, 8, 10), (8, 10, 2)])
def test_row_32_unused_array_is_named(tmp_path, shape):
    np.savez(tmp_path / "a.npz", flow=np.ones((8, 10, 2)), known=np.ones(shape), pose=np.eye(4))
    with pytest.raises(InputError, match=r"a\.npz: 'known' would be ignored"):
        read_flow(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "text",
    [
        "Kinect 2 colour camera, 64x48\n60.5 0 30.5\n0 50.5 25.5\n0 0 1",
        "K = array([[60.5,  0. , 30.5],\n  [ 0. , 50.5, 25.5],\n  [0., 0., 1.]], dtype=float32)",
        "fx = 60.5 px\nfy = 50.5 px\ncx = 30.5 px\ncy = 25.5 px",
        "f_x = 60.5\nf_y = 50.5\nc_x = 30.5\nc_y = 25.5",
        "fx_d = 70;\nfx_rgb = 60.5;\nfy_rgb = 50.5;\ncx_rgb = 30.5;\ncy_rgb = 25.5;",
        "60,5;0;30,5\n0;50,5;25,5\n0;0;1",
    ],
)
def test_row_37_typed_intrinsics_equal_the_clean_file(tmp_path, text):
    toy.write_rgbd_directory(tmp_path)
    (tmp_path / "intrinsics.txt").write_text(text)
    expected = open_frames(tmp_path, intrinsics=(60.5, 50.5, 30.5, 25.5))[0]
    np.testing.assert_equal(open_frames(tmp_path)[0], expected)


def test_row_37_focal_length_in_millimetres_is_rejected(tmp_path):
    depth, intrinsics = np.ones((480, 640)), (3.6, 3.6, 319.5, 239.5)
    toy.write_array(tmp_path / "a.png", np.zeros((480, 640, 3), np.uint8))
    toy.write_array(tmp_path / "a_depth.npy", depth)
    np.savetxt(tmp_path / "intrinsics.txt", intrinsics)
    with pytest.raises(InputError, match=r"fx=3\.6.*640x480"):
        normals_from_depth(depth, intrinsics)
    with pytest.raises(InputError, match=r"intrinsics\.txt: .*fx=3\.6"):
        open_dataset(tmp_path)[0]
    with pytest.raises(InputError, match=r"`intrinsics`: .*fx=3\.6"):
        open_frames(tmp_path, intrinsics=intrinsics)[0]


def test_row_44_degenerate_depth_is_rejected_with_its_shape():
    with pytest.raises(InputError, match=r"\(1, 5\)"):
        normals_from_depth(np.ones((1, 5)), (5, 5, 2, 0))


def test_row_45_prepared_dataset_on_s3_is_refused_when_opened(tmp_path, monkeypatch):
    from etils.epath import backend

    class MockFileSystem(MemoryFileSystem):
        protocol, root_marker, cachable = "s3", "", False
        store, pseudo_dirs = {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return str(path).removeprefix("s3://").strip("/")

    toy_flow.write_pairs(tmp_path / "pairs")
    write_prepared(open_dataset(tmp_path / "pairs"), tmp_path / "prepared")
    for path in (tmp_path / "prepared").iterdir():
        MockFileSystem().pipe(f"bucket/prepared/{path.name}", path.read_bytes())
    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda scheme: MockFileSystem)
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda scheme: MockFileSystem())
    with pytest.raises(InputError, match="cannot read from s3://; copy it to a local directory"):
        open_dataset("s3://bucket/prepared")


def test_row_46_tartanair_opens_with_doubled_environments(tmp_path):
    expected = toy_flow.write_tartanair(tmp_path / "single")
    for name in "office", "ocean":
        (tmp_path / "doubled" / name).mkdir(parents=True)
        (tmp_path / "single" / name).rename(tmp_path / "doubled" / name / name)
    dataset = open_dataset(tmp_path / "doubled")
    assert (dataset.kind, toy_flow.summarize_pairs(dataset)) == ("tartanair", expected)
