from pathlib import Path

import numpy as np
import pytest

from flowunc.cli.main import main
from flowunc.data.flow_files import index_flow_files, match_flow_files
from flowunc.data.formats import write_flow
from flowunc.data.frames import Frame, FrameSource
from flowunc.data.images import read_image, write_image
from flowunc.data.video import video_writer
from flowunc.errors import InputError
from flowunc.inference.assess import assess

SHIFT = np.full((100, 120, 2), (4, 2), np.float32)


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch, view):
    """Four frames with constant motion. The second of their three flows has an error of 10 px."""
    monkeypatch.chdir(tmp_path)
    for index in range(4):
        write_image(f"frames/{index + 8}.png", view(4 * index, 2 * index))
    for index, error in enumerate([0, 10, 0]):
        write_flow(f"flows/{index + 8}.flo", SHIFT + np.array([error, 0]))


def run_assess_command(arguments):
    main(["assess", *arguments.split()])


def detect_wrong_flows(output_directory):
    paths = Path(output_directory, "uncertainty").iterdir()
    return {path.stem: bool(np.median(np.load(path)["expected_error"]) > 5) for path in paths}


def test_assess_command_matches_the_library(view):
    flow = SHIFT.copy()
    flow[:9] = np.nan
    write_flow("sparse.png", flow)
    run_assess_command("frames/8.png frames/9.png sparse.png")
    expected = assess(view(), view(4, 2), flow)
    with np.load("out/8/uncertainty/8.npz") as stored:
        np.testing.assert_allclose(stored["expected_error"], expected.expected_error, rtol=1e-3)
        np.testing.assert_allclose(stored["radius_90"], expected.radius(0.9), rtol=2e-3)
    assert read_image("out/8/picture.png").shape[1] == 3 * 320


def test_assess_command_matches_a_directory_by_name_and_a_video_by_order(view):
    run_assess_command("frames flows -o named")
    assert detect_wrong_flows("named") == {"8": False, "9": True, "10": False}
    with video_writer(Path("clip.mp4"), 10) as append_frame:
        for index in range(4):
            append_frame(view(4 * index, 2 * index))
    run_assess_command("clip.mp4 flows --max-frames 3 -o ordered")
    assert detect_wrong_flows("ordered") == {"000000": False, "000001": True}
    assert Path("ordered/video.mp4").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("frames", "expected two images and a flow file"),
        ("frames/8.png frames/9.png", "expected two images and a flow file"),
        ("frames/8.png frames/9.png none.flo", "none.flo: no such flow file"),
        ("frames/8.png frames/9.png frames/10.png", "10.png: has 3 channel"),
        ("frames/8.png frames/9.png small.flo", r"small.flo: the flow has shape \(50, 120, 2\)"),
        ("frames flows --model flow", "must be a loaded assessor"),
        ("frames flows --max-frames 1", "needs 2 frames"),
    ],
)
def test_assess_command_rejects_invalid_input_and_writes_nothing(arguments, message):
    write_flow("small.flo", SHIFT[:50])
    with pytest.raises(SystemExit, match=message):
        run_assess_command(f"{arguments} -o results")
    assert not Path("results").exists()


def test_assess_command_keeps_the_pairs_before_a_missing_flow_file():
    with pytest.raises(SystemExit, match="no flow file named after frame 9; kept 1 pair"):
        run_assess_command("frames flows/8.flo -o results")
    assert detect_wrong_flows("results") == {"8": False}


@pytest.mark.quick
def test_match_flow_files_rejects_mismatched_names_and_counts():
    def match_names(names, sizes=None, limit=None, has_names=True):
        sizes = sizes or [1] * len(names)
        frames = [Frame(name, name, np.zeros(n)) for name, n in zip(names, sizes, strict=True)]
        frame_source = FrameSource(
            iter(frames[:limit]), len(frames), names=names if has_names else ()
        )
        pairs = match_flow_files(frame_source, index_flow_files(Path("flows")), limit=limit)
        return [(first.name, path.stem) for first, _, path in pairs]

    assert match_names(["9", "10", "11"]) == [("9", "9"), ("10", "10")]
    assert match_names("abcde", [1, 1, 2, 2, 2]) == [("a", "8"), ("c", "9"), ("d", "10")]
    assert match_names("abcd", limit=2) == [("a", "8")]
    with pytest.raises(InputError, match="has 3 flow files for 2 pair"):
        match_names("abc", limit=2)
    with pytest.raises(InputError, match="has 3 flow files for 1 pair"):
        match_names("abcd", limit=2, has_names=False)
    with pytest.raises(InputError, match="after frame 11, and 8 is named after no frame"):
        match_names(["9", "10", "11", "12"], limit=2)  # The file numbers are lower by one.
    with pytest.raises(InputError, match="has 3 flow files for 2 pair"):
        match_names("abc", limit=9)
    with pytest.raises(InputError, match="none for frame d"):
        match_names("abcde")
    write_flow("flows/8.npy", SHIFT)
    with pytest.raises(InputError, match="have the same name"):
        match_names("abcd")
