"""Every container of labels honours its mask, or names the array that it cannot use."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from PIL import ExifTags, Image

from flowunc import InputError, tasks
from flowunc.data.datasets import open_dataset
from flowunc.data.depth import read_depth
from flowunc.data.formats import read_flow, read_map, write_flow
from flowunc.data.labels import extract_labels
from flowunc.data.normal_maps import read_normals, write_normals

toy = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "toy_normals.py")))
MASK = np.indices((48, 64))[1] >= 9
FLOW, NORMALS = np.full((48, 64, 2), 3.0), np.tile(toy.NORMAL, (48, 64, 1))
CONTAINERS = pytest.mark.parametrize(
    ("suffix", "key", "field", "read_mask"),
    [
        (".npz", "flow", FLOW, lambda path: read_flow(path)[1]),
        (".flo5", "flow", FLOW, lambda path: read_flow(path)[1]),
        (".npz", "normals", NORMALS, lambda path: read_normals(path)[1]),
        (".npz", "depth", toy.create_depth(), lambda path: read_depth(path) > 0),
    ],
)


def write_archive(path, **arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
        return
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_custom_example(directory, label_name):
    labels = {"a_flow": FLOW, "a_normal": NORMALS, "a_depth": toy.create_depth()}
    for name in ("a_img1", "a_img2") if label_name == "a_flow" else ("a",):
        toy.write_array(directory / f"{name}.png", toy.create_image())
    toy.write_array(directory / f"{label_name}.npy", labels[label_name])
    np.savetxt(directory / "intrinsics.txt", toy.INTRINSICS)


@CONTAINERS
def test_archives_apply_masks(tmp_path, suffix, key, field, read_mask):
    for masks in (
        {"valid": MASK},
        {"Mask": np.uint8(255) * MASK[..., None]},
        {"valid_mask": np.where(MASK, 1, np.nan)[None], "mask": MASK},
    ):
        write_archive(path := tmp_path / f"a{suffix}", **{key: field}, **masks, K=np.eye(3))
        np.testing.assert_array_equal(read_mask(path), MASK)


@CONTAINERS
def test_archives_reject_ambiguous_arrays(tmp_path, suffix, key, field, read_mask):
    for arrays, message in (
        ({"invalid": ~MASK}, "'invalid' would be ignored"),
        ({"valid": MASK, "weights": MASK.T * 0.5}, "'weights' would be ignored"),
        ({"mask": MASK, "valid": ~MASK}, "'mask' and 'valid' differ"),
        ({"mask": MASK.T}, r"mask has shape \(64, 48\)"),
    ):
        write_archive(path := tmp_path / f"a{suffix}", **{key: field}, **arrays)
        with pytest.raises(InputError, match=message):
            read_mask(path)


def test_read_flow_skips_ignored_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", flow=FLOW, depth=MASK)
    np.testing.assert_array_equal(read_flow(tmp_path / "a.npz", ignore=["depth"])[0], FLOW)


def test_read_flow_rejects_pfm_whose_third_channel_varies(tmp_path):
    (tmp_path / "a.pfm").write_bytes(
        b"PF\n64 48\n-1\n" + np.dstack([FLOW, MASK]).astype("<f4").tobytes()
    )
    with pytest.raises(InputError, match="third channel"):
        read_flow(tmp_path / "a.pfm")


def test_read_map_gives_nan_at_transparent_pixels(tmp_path):
    Image.fromarray(np.uint8(255) * np.dstack([MASK | True, MASK])).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_map(tmp_path / "a.png"), np.where(MASK, 255, np.nan))


def test_numpy_masked_arrays_keep_their_mask(tmp_path):
    flow, normals = (np.ma.masked_equal(x * MASK[..., None] + 0, 0) for x in (FLOW, NORMALS))
    normals.data[~MASK] = 0, 0, 1
    write_flow(tmp_path / "a.flo", flow)
    write_normals(tmp_path / "a.npy", normals)
    np.testing.assert_array_equal(read_flow(tmp_path / "a.flo")[1], MASK)
    np.testing.assert_array_equal(read_normals(tmp_path / "a.npy")[1], MASK)
    np.testing.assert_array_equal(extract_labels({"flow": flow}, tasks.FLOW, "a")[1], MASK)


@pytest.mark.parametrize("mask_path", ["valid/a.png", "a_valid_mask.png", "mask/a.npy", "mask.png"])
@pytest.mark.parametrize("label_name", ["a_flow", "a_normal", "a_depth"])
def test_custom_layouts_apply_mask_files(tmp_path, label_name, mask_path):
    write_custom_example(tmp_path, label_name)
    toy.write_array(tmp_path / mask_path, np.uint8(255) * MASK)
    [item] = open_dataset(tmp_path)
    np.testing.assert_array_equal(item["valid"], MASK)


@pytest.mark.parametrize("label_name", ["a_flow", "a_normal", "a_depth"])
def test_custom_layouts_do_not_apply_segmentations(tmp_path, label_name):
    write_custom_example(tmp_path, label_name)
    classes = np.uint8(np.indices((48, 64))[0] // 12)
    toy.write_array(tmp_path / "valid/a.png", np.uint8(MASK) * (classes + 1))
    toy.write_array(tmp_path / "mask/unlabelled_frame.png", classes)
    for segmentation in classes, np.dstack([classes > 1, classes < 0, classes < 0]) * np.uint8(128):
        toy.write_array(tmp_path / "mask/a.png", segmentation)
        [item] = open_dataset(tmp_path)
        np.testing.assert_array_equal(item["valid"], MASK)


def test_mask_file_may_have_the_size_of_the_labels(tmp_path):
    write_custom_example(tmp_path, "a_normal")
    toy.write_array(tmp_path / "a.png", toy.create_image().repeat(2, 0).repeat(2, 1))
    toy.write_array(tmp_path / "a_mask.png", np.uint8(255) * MASK)
    np.testing.assert_array_equal(
        open_dataset(tmp_path)[0]["valid"], MASK.repeat(2, 0).repeat(2, 1)
    )


def test_vector_labels_reject_ambiguous_orientation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    Image.fromarray(toy.create_normal_map()).save(tmp_path / "normals.png", exif=exif)
    with pytest.raises(InputError, match=r"normals\.png: has EXIF orientation 3"):
        read_normals(tmp_path / "normals.png")
    for name in "a_img1.jpg", "a_img2.jpg":
        Image.fromarray(toy.create_image()).save(tmp_path / name, exif=exif)
    write_flow(tmp_path / "a_flow.flo", FLOW)
    with pytest.raises(InputError, match=r"a_img1\.jpg has EXIF orientation 3.*a_flow\.flo"):
        open_dataset(tmp_path)[0]


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"flow": FLOW, "known": MASK}, "'known' would be ignored"),
        ({"flow": FLOW.astype(np.uint16)}, "signed numeric dtype, got uint16"),
        ({"flow": FLOW[None]}, r"shape \(1, 48, 64, 2\)"),
    ],
)
def test_extract_labels_rejects_invalid_examples(example, message):
    with pytest.raises(InputError, match=message):
        extract_labels(example, tasks.FLOW, "a")
