import io
import struct
import tracemalloc
import zipfile
import zlib

import cv2
import h5py
import numpy as np
import pytest
from PIL import Image

from flowunc.data.formats import FLOW_SUFFIXES, read_flow, read_map, write_flow
from flowunc.errors import InputError

FLOW = np.random.default_rng(0).uniform(-500, 500, (5, 7, 2)).astype(np.float32)
VALID = np.random.default_rng(1).random((5, 7)) < 0.7
parametrize_suffix = pytest.mark.parametrize("suffix", FLOW_SUFFIXES)


@parametrize_suffix
@pytest.mark.quick
def test_flow_files_round_trip_flow_and_mask(tmp_path, suffix):
    path = tmp_path / f"флоу é{suffix.upper()}"
    write_flow(path, FLOW, VALID)
    flow, valid = read_flow(path)
    assert (flow.dtype, valid.dtype) == (np.float32, bool)
    np.testing.assert_array_equal(valid, VALID)
    tolerance = 1 / 128 if suffix == ".png" else 0  # Truncation would be off by up to 1/64.
    np.testing.assert_allclose(flow, FLOW * VALID[..., None], atol=tolerance, rtol=0)
    assert list(tmp_path.iterdir()) == [path]


@parametrize_suffix
def test_write_flow_marks_non_finite_flow_invalid_and_zero_flow_valid(tmp_path, suffix):
    written = np.zeros((2, 3, 2))
    written[0, :, 1] = np.nan, np.inf, -1e10
    write_flow(tmp_path / f"a{suffix}", written)
    flow, valid = read_flow(tmp_path / f"a{suffix}")
    assert valid.tolist() == [[False] * 3, [True] * 3]
    assert not flow.any()


@parametrize_suffix
def test_write_flow_ignores_masked_values(tmp_path, suffix):
    write_flow(tmp_path / f"a{suffix}", FLOW, VALID)
    write_flow(tmp_path / f"b{suffix}", np.where(VALID[..., None], FLOW, 9000), VALID)
    np.testing.assert_equal(read_flow(tmp_path / f"a{suffix}"), read_flow(tmp_path / f"b{suffix}"))


def test_flo_format_matches_opencv(tmp_path):
    write_flow(tmp_path / "flowunc.flo", FLOW, VALID)
    opencv_flow = cv2.readOpticalFlow(str(tmp_path / "flowunc.flo"))
    np.testing.assert_array_equal(opencv_flow[VALID], FLOW[VALID])
    assert (opencv_flow[~VALID] > 1e9).all()

    flow_with_sentinels = np.where(VALID[..., None], FLOW, np.float32(1.6666668e9))
    cv2.writeOpticalFlow(str(tmp_path / "opencv.flo"), flow_with_sentinels)
    np.testing.assert_equal(read_flow(tmp_path / "opencv.flo"), (FLOW * VALID[..., None], VALID))


def test_read_flow_decodes_kitti_channels(tmp_path):
    rgb = np.array([[[32768 + 96, 32768 - 128, 1], [9, 9, 0], [32768, 32768, 1]]], np.uint16)
    cv2.imwrite(str(tmp_path / "a.png"), rgb[..., ::-1])
    flow, valid = read_flow(tmp_path / "a.png")
    assert flow.tolist() == [[[1.5, -2], [0, 0], [0, 0]]]
    assert valid.tolist() == [[True, False, True]]


@pytest.mark.parametrize("value", [600, 512, -512.02])
def test_write_flow_rejects_kitti_overflow_and_preserves_existing_file(tmp_path, value):
    write_flow(tmp_path / "a.png", [[[-512, 511.98]]])
    with pytest.raises(InputError, match=r"a\.png.*-512 to 511"):
        write_flow(tmp_path / "a.png", [[[value, 0]]])
    assert read_flow(tmp_path / "a.png")[0].tolist() == [[[-512, 512 - 1 / 64]]]


def test_read_flow_rejects_non_kitti_png(tmp_path):
    cv2.imwrite(str(tmp_path / "colours.png"), np.ones((4, 4, 3), np.uint8))
    with pytest.raises(InputError, match="uint16"):
        read_flow(tmp_path / "colours.png")
    swapped = np.dstack([FLOW * 64 + 2**15, VALID]).astype(np.uint16)
    cv2.imwrite(str(tmp_path / "swapped.png"), swapped)
    with pytest.raises(InputError, match="red and blue"):
        read_flow(tmp_path / "swapped.png")


@pytest.mark.parametrize(
    ("header", "order"), [(b"PF\n7 5\n-1.0\n", "<"), (b"PF\r\n7 5\r\n2.5\r\n", ">")]
)
def test_read_flow_handles_pfm_byte_order_and_row_order(tmp_path, header, order):
    rows = np.dstack([FLOW, np.zeros((5, 7))])[::-1].astype(f"{order}f4")
    (tmp_path / "a.pfm").write_bytes(header + rows.tobytes())
    np.testing.assert_array_equal(read_flow(tmp_path / "a.pfm")[0], FLOW)


def test_write_flow_pfm_and_flo5_match_other_readers(tmp_path):
    write_flow(tmp_path / "a.pfm", FLOW)
    bgr = cv2.imread(str(tmp_path / "a.pfm"), cv2.IMREAD_UNCHANGED)
    np.testing.assert_array_equal(bgr[..., :0:-1], FLOW)
    write_flow(tmp_path / "a.flo5", FLOW, VALID)
    with h5py.File(tmp_path / "a.flo5") as file:
        np.testing.assert_array_equal(file["flow"], np.where(VALID[..., None], FLOW, np.nan))


@pytest.mark.parametrize(
    "saved",
    [
        FLOW.astype(">f8"),
        np.asfortranarray(FLOW),
        FLOW[None],
        FLOW.transpose(2, 0, 1),
        FLOW.transpose(2, 0, 1)[None],
    ],
)
def test_read_flow_accepts_common_array_layouts(tmp_path, saved):
    np.save(tmp_path / "a.npy", saved)
    np.savez_compressed(tmp_path / "unnamed.npz", saved)
    np.savez(tmp_path / "masked.npz", flow=saved, backward=-saved, valid=VALID * np.uint8(255))
    np.testing.assert_array_equal(read_flow(tmp_path / "a.npy")[0], FLOW)
    np.testing.assert_array_equal(read_flow(tmp_path / "unnamed.npz")[0], FLOW)
    np.testing.assert_equal(read_flow(tmp_path / "masked.npz"), (FLOW * VALID[..., None], VALID))


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (np.zeros((5, 7, 3)), r"\(5, 7, 3\)"),
        (np.zeros((3, 5, 7, 2)), r"\(3, 5, 7, 2\)"),
        (np.zeros((0, 7, 2)), "empty"),
        (np.zeros((5, 7, 2), np.uint16), "uint16"),
        (np.array({"flow": FLOW}), "pickled"),
    ],
)
def test_read_flow_rejects_invalid_arrays(tmp_path, saved, cause):
    np.save(tmp_path / "a.npy", saved)
    np.savez(tmp_path / "a.npz", flow=saved)
    for name in ("a.npy", "a.npz"):
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read_flow(tmp_path / name)


def test_read_flow_lists_keys_of_archive_without_flow(tmp_path):
    np.savez(tmp_path / "a.npz", forward=FLOW, backward=FLOW)
    with pytest.raises(InputError, match=r"'flow'.*forward.*backward"):
        read_flow(tmp_path / "a.npz")
    write_flow(tmp_path / "other.flo5", FLOW)
    with h5py.File(tmp_path / "a.flo5", "w") as file:
        file["disparity"] = FLOW[..., 0]
        file["flow"] = h5py.ExternalLink(tmp_path / "other.flo5", "flow")
    with pytest.raises(InputError, match=r"'flow'.*disparity"):
        read_flow(tmp_path / "a.flo5")


@parametrize_suffix
@pytest.mark.parametrize("retained_fraction", [0, 0.05, 0.5, 0.9])
def test_read_flow_names_truncated_file(tmp_path, suffix, retained_fraction):
    path = tmp_path / f"truncated{suffix}"
    write_flow(path, FLOW)
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=f"truncated{suffix}: "):
        read_flow(path)


def build_false_header(suffix, side):
    """Returns a tiny file whose header declares `side` x `side` pixels."""
    npy, archive = io.BytesIO(), io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": (side, side, 2)}
    np.lib.format.write_array_header_1_0(npy, header)
    if suffix == ".npz":
        with zipfile.ZipFile(archive, "w") as file:
            file.writestr("flow.npy", npy.getvalue())
    if suffix == ".flo5":
        with h5py.File(archive, "w") as file:
            file.create_dataset("flow", (side, side, 2), "f4", chunks=(8, 8, 2))[0, 0] = 1
    chunk = b"IHDR" + struct.pack(">iiBBBBB", side, side, 16, 2, 0, 0, 0)
    checksum = struct.pack(">I", zlib.crc32(chunk))
    return {
        ".flo": struct.pack("<4sii", b"PIEH", side, side),
        ".pfm": f"PF\n{side} {side}\n-1\n".encode(),
        ".png": b"\x89PNG\r\n\x1a\n\0\0\0\r" + chunk + checksum + b"\0\0\0\0IDAT",
        ".npy": npy.getvalue(),
    }.get(suffix, archive.getvalue())


@pytest.mark.parametrize(
    ("suffix", "side", "cause"),
    [(suffix, 30_000, "too large") for suffix in FLOW_SUFFIXES]
    + [(suffix, 4000, "truncated") for suffix in (".flo", ".pfm", ".npy", ".npz")]
    + [(".flo", -5, "empty")],
)
def test_read_flow_rejects_false_header_before_allocating(tmp_path, suffix, side, cause):
    (tmp_path / f"a{suffix}").write_bytes(build_false_header(suffix, side))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            read_flow(tmp_path / f"a{suffix}")
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_flow_files_reject_invalid_arguments(tmp_path):
    with pytest.raises(InputError, match=r"\.flo, \.png"):
        write_flow(tmp_path / "a.jpg", FLOW)
    with pytest.raises(InputError, match=r"\(2, 5, 7\)"):
        write_flow(tmp_path / "a.flo", FLOW.transpose(2, 0, 1))
    with pytest.raises(InputError, match="mask"):
        write_flow(tmp_path / "a.flo", FLOW, VALID[0])
    with pytest.raises(InputError, match="no such file"):
        read_flow(tmp_path / "a.flo")


def test_read_map_reads_every_format(tmp_path):
    values = np.arange(35, dtype=np.uint8).reshape(5, 7)
    np.save(tmp_path / "batch.npy", values[None, None].astype(np.float16))
    np.savez(tmp_path / "flowunc.npz", flow=FLOW, expected_error=values, radius=values + 1)
    np.savez(tmp_path / "named.npz", uncertainty=values, other=values + 1)
    np.savez(tmp_path / "only.npz", flow=FLOW, valid=VALID, sigma=values)
    cv2.imwrite(str(tmp_path / "grey.pfm"), values.astype(np.float32))
    Image.fromarray(values).save(tmp_path / "grey.png")
    Image.fromarray(values.astype(np.uint16)).save(tmp_path / "uint16.png")
    Image.fromarray(values).convert("RGBA").save(tmp_path / "rgba.png")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_map(path), values.astype("f4"), path.name, strict=True)


def test_read_map_rejects_ambiguous_files(tmp_path):
    cv2.imwrite(str(tmp_path / "heat.png"), cv2.applyColorMap(VALID * np.uint8(200), 2))
    np.save(tmp_path / "axes.npy", FLOW)
    np.savez(tmp_path / "two.npz", a=FLOW[..., 0], b=FLOW[..., 1])
    causes = {"heat.png": "colour", "axes.npy": "one value", "two.npz": "uncertainty"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read_map(tmp_path / name)
