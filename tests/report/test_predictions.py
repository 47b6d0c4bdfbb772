import os
import shutil
import tracemalloc

import cv2
import numpy as np
import pytest

from flowunc.data.formats import write_flow
from flowunc.errors import InputError
from flowunc.report.predictions import score

ERRORS = np.tile(np.float32([1, 2, 3, 4, 10]), (20, 1))
UNCERTAINTY = np.tile(np.float32([0.2, 0.1, 0.9, 0.3, 0.5]), (20, 1))
FLOW = np.dstack([ERRORS, 0 * ERRORS])
NAMES = "a/1", "b/1", "b/2.5"


@pytest.fixture
def root(tmp_path):
    for name in NAMES:
        write_flow(tmp_path / f"truth/{name}.png", 0 * FLOW)
        write_flow(tmp_path / f"flow/{name}.flo", FLOW)
        (tmp_path / "maps" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / f"maps/{name}.npy", UNCERTAINTY)
    return tmp_path


def score_directories(root, **options):
    return score(root / "flow", root / "maps", truth=root / "truth", **options)


def get_image_values(report, key):
    return report.to_dict()["results"][0]["images"][key]


def replace_pixel(array, value):
    array = array.copy()
    array[3, 3] = value
    return array


def write_npz_maps(root, **maps):
    for name in NAMES:
        (root / f"maps/{name}.npy").unlink(missing_ok=True)
        np.savez(root / f"maps/{name}.npz", **maps)


@pytest.mark.quick
def test_score_matches_files_of_any_format_by_name(root):
    (root / "flow/notes.txt").touch()
    (root / "flow/._1.flo").touch()
    (root / "maps/b/1.npy").unlink()
    cv2.imwrite(str(root / "maps/b/1.png"), (100 * UNCERTAINTY).astype(np.uint16))
    np.save(root / "maps/b/2.5.npy", np.log(ERRORS) - 5)  # Negative, as a log variance is.
    report = score_directories(root)
    assert get_image_values(report, "name") == list(NAMES)
    assert get_image_values(report, "epe_per_image") == [4, 4, 4]
    first, second, perfect = get_image_values(report, "ause_per_image")
    assert (first, perfect) == (second, 0)
    retained_counts = np.arange(100, 0, -1)
    means = [
        np.cumsum(np.repeat(order, 20))[retained_counts - 1] / retained_counts
        for order in ([2, 1, 4, 10, 3], ERRORS[0])
    ]
    assert first == pytest.approx((means[0] - means[1]).mean() / 4)


def test_score_confidence_reverses_ranking(root):
    expected = get_image_values(score_directories(root), "ause_per_image")
    write_npz_maps(root, arbitrary_key=1 - UNCERTAINTY)
    assert get_image_values(score_directories(root, confidence=True), "ause_per_image") == expected
    assert get_image_values(score_directories(root), "ause_per_image")[0] > expected[0]


def test_score_measures_calibration_of_maps_in_pixels(root):
    write_npz_maps(
        root, expected_error=np.float16(ERRORS / 2), radius_90=0 * ERRORS + 3, occlusion=UNCERTAINTY
    )
    report = score_directories(root)
    assert get_image_values(report, "coverage_90_per_image") == pytest.approx([0.6] * 3)
    assert get_image_values(report, "expected_over_actual") == [0.5] * 3
    assert "20% of the pixels count as tied" in str(report)
    with pytest.raises(InputError, match="not a confidence"):
        score_directories(root, confidence=True)


@pytest.mark.quick
def test_score_rejects_or_lists_unmatched_names(root):
    (root / "flow/a/1.flo").rename(root / "flow/a/one.flo")
    with pytest.raises(InputError, match=r"truth lacks a/one; .*flow lacks a/1; .* the 2 that"):
        score_directories(root)
    report = score_directories(root, partial=True)
    assert get_image_values(report, "name") == ["b/1", "b/2.5"]
    assert "flow lacks a/1" in str(report)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda root: write_flow(root / "flow/b/1.flo", replace_pixel(FLOW, np.nan)),
            "1.flo: .* no finite",
        ),
        (
            lambda root: np.save(root / "maps/b/1.npy", replace_pixel(UNCERTAINTY, np.nan)),
            "1.npy: .* NaN",
        ),
        (
            lambda root: write_npz_maps(root, expected_error=replace_pixel(UNCERTAINTY, -1)),
            "1.npz: .* negative",
        ),
        (
            lambda root: write_npz_maps(
                root, expected_error=UNCERTAINTY, radius_90=UNCERTAINTY * np.inf
            ),
            "1.npz: .* radius",
        ),
        (lambda root: np.save(root / "maps/b/1.npy", UNCERTAINTY.T), r"1.npy: has shape \(5, 20\)"),
        (
            lambda root: write_flow(root / "flow/b/1.flo", FLOW[1:]),
            r"1.flo: has shape \(19, 5, 2\)",
        ),
        (lambda root: write_flow(root / "flow/b/1.npy", FLOW), "have the same name"),
        (lambda root: os.truncate(root / "flow/b/1.flo", 100), "1.flo: truncated"),
        (lambda root: shutil.rmtree(root / "maps"), "maps: no such directory"),
        (
            lambda root: [shutil.rmtree(path) for path in root.glob("flow/*")],
            "flow: contains no file",
        ),
    ],
)
def test_score_names_corrupt_file(root, corrupt, message):
    corrupt(root)
    with pytest.raises(InputError, match=message):
        score_directories(root)


def test_score_requires_same_maps_for_every_image(root):
    write_npz_maps(root, expected_error=UNCERTAINTY, radius_90=UNCERTAINTY)
    np.savez(root / "maps/b/1.npz", expected_error=UNCERTAINTY)
    with pytest.raises(InputError, match=r"1\.npz: only some images have radius_90"):
        score_directories(root)


def test_score_ignores_unlabelled_pixels(root):
    write_flow(root / "truth/a/1.png", replace_pixel(0 * FLOW, np.nan))
    expected = score_directories(root).to_dict()
    write_flow(root / "flow/a/1.flo", replace_pixel(FLOW, np.nan))
    np.save(root / "maps/a/1.npy", replace_pixel(UNCERTAINTY, np.nan))
    assert score_directories(root).to_dict() == expected


def test_html_draws_example_whose_thumbnail_has_no_labelled_pixel(tmp_path):
    valid = np.zeros((2, 700), bool)
    valid[1, 1] = True
    write_flow(tmp_path / "truth/a.flo", np.ones((2, 700, 2)), valid)
    (tmp_path / "both").mkdir()
    np.savez(tmp_path / "both/a.npz", flow=np.zeros((2, 700, 2)), uncertainty=np.ones((2, 700)))
    report = score(tmp_path / "both", tmp_path / "both", truth=tmp_path / "truth")
    assert "data:image/jpeg" in report.to_html()


def test_score_memory_is_independent_of_file_count(tmp_path):
    def measure_peak_bytes(file_count):
        for index in range(file_count):
            write_flow(tmp_path / f"{index}.flo", np.zeros((400, 400, 2)))
        tracemalloc.start()
        score(tmp_path, truth=tmp_path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    baseline_bytes = measure_peak_bytes(10)
    assert (
        measure_peak_bytes(50) < baseline_bytes + 20 * 2**20
    )  # Retaining 40 more pairs would take 100 MB.


def test_score_uses_or_rejects_every_array_of_a_prediction(root):
    expected = get_image_values(score_directories(root), "ause_per_image")
    write_npz_maps(root, flow=FLOW, sigma=UNCERTAINTY)
    report = score(root / "maps", root / "maps", truth=root / "truth")
    assert get_image_values(report, "ause_per_image") == expected
    with pytest.raises(InputError, match="'sigma' would be ignored"):
        score(root / "maps", truth=root / "truth")
    write_npz_maps(root, sigma=UNCERTAINTY, mask=ERRORS < 10)
    with pytest.raises(InputError, match="an uncertainty of NaN"):
        score_directories(root)


def test_score_accepts_any_path_like(root):
    entries = {entry.name: entry for entry in os.scandir(root)}
    report = score(entries["flow"], entries["maps"], truth=entries["truth"])
    assert report.to_dict() == score_directories(root).to_dict()
