"""The prediction commands keep finished results, and delete no file that they did not write."""

from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from flowunc.cli.main import main


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_files(directory):
    paths = filter(Path.is_file, Path(directory).rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_median_flows(directory):
    paths = sorted(Path(directory).glob("flow/*.flo"))
    return [np.median(cv2.readOpticalFlow(str(path)), (0, 1)).round().tolist() for path in paths]


def test_row_34_keeps_the_pairs_before_an_empty_frame_and_continues(view):
    Path("frames").mkdir()
    for index in range(30):
        Image.fromarray(view(2 * index)).save(f"frames/{index:02}.png")
    Path("frames/30.png").touch()
    with pytest.raises(SystemExit, match=r"30\.png: the file is empty"):
        main(["flow", "frames"])
    assert read_median_flows("out/frames") == [[2, 0]] * 29
    assert Path("out/frames/INCOMPLETE.txt").is_file()

    write_times = {path: path.stat().st_mtime_ns for path in Path("out/frames/flow").iterdir()}
    Image.fromarray(view(63)).save("frames/30.png")
    main(["flow", "frames"])
    assert read_median_flows("out/frames") == [[2, 0]] * 29 + [[5, 0]]
    assert write_times == {path: path.stat().st_mtime_ns for path in write_times}
    assert not Path("out/frames/INCOMPLETE.txt").exists()


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_row_34_keeps_the_pairs_of_a_truncated_video_and_continues(view, name, options):
    with av.open(name, "w", options=options) as container:
        stream = container.add_stream("libx264", 5, {"crf": "10", "g": "8"}, width=120, height=100)
        for index in range(20):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view(3 * index))))
        container.mux(stream.encode(None))
    with av.open(name) as container:
        packet = list(container.demux())[10]  # The decoder still holds frames to reorder.
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: packet.pos + packet.size // 2])
    with pytest.raises(SystemExit, match="truncated"):
        main(["flow", name, "-o", "results"])
    flows = read_median_flows("results")
    assert 5 <= len(flows) <= 9
    assert flows == [[3, 0]] * len(flows)

    Path(name).write_bytes(content)
    main(["flow", name, "-o", "results"])
    main(["flow", name, "-o", "uninterrupted"])
    assert read_files("results") == read_files("uninterrupted")


def test_row_35_overwrite_replaces_only_the_files_that_flowunc_wrote(view):
    Image.fromarray(view()).save("a.png")
    Image.fromarray(view(4, 2)).save("b.png")
    main(["flow", "a.png", "b.png", "-o", "out"])
    user_files = dict.fromkeys(["flow/.notes.txt", ".partial/drafts/notes.txt"], b"user data")
    for name, content in user_files.items():
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_bytes(content)
    main(["flow", "b.png", "a.png", "-o", "out", "--overwrite"])
    assert read_median_flows("out") == [[-4, -2]]
    assert user_files.items() <= read_files("out").items()
