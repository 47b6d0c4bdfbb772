"""Every command rejects an image or video that exceeds the size limits, from its header."""

import runpy
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from flowunc import InputError, filesystem, limits
from flowunc.cli.main import main
from flowunc.data import images, video
from flowunc.data.formats import read_flow
from flowunc.storage.module_spec import KINDS

toys = runpy.run_path(str(Path(__file__).with_name("toys.py")))


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encode_with_false_size(suffix, width, height):
    """Encode a small image whose header declares this size, so that decoding it must fail."""
    content = bytearray(cv2.imencode(suffix, np.zeros((8, 8, 3), np.uint8))[1])
    if suffix == ".png":
        struct.pack_into(">II", content, 16, width, height)
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    else:
        struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, height, width)
        # FFmpeg rejects a file that is too short for its size, without reporting that size.
        content[-4:] = bytes(min(width * height // 200, 2**20))
    return bytes(content)


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_command_does_not_decode_oversized_image(suffix):
    Path(name := f"huge{suffix}").write_bytes(encode_with_false_size(suffix, 8193, 4096))
    command = [sys.executable, "-m", "flowunc", "flow", name, name]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr.startswith(
        f"flowunc: {name}: is too large: 8193x4096 exceeds the limit of 33,554,432"
    )


@pytest.mark.parametrize(
    "command",
    [
        "flow pairs/0_img1.png pairs/0_img2.png --model global_shift",
        "flow wide.y4m --model global_shift",
        "normals wide.y4m",
        "assess pairs/0_img1.png pairs/0_img2.png pairs/0_flow.flo",
        "assess wide.y4m pairs",
        "adapt global_shift pairs",
        "adapt global_shift wide.y4m",
        "evaluate global_shift --data pairs",
        "calibrate global_shift --data pairs",
        "prepare pairs",
        "train finetune data=pairs start_from=global_shift",
        "score huge --truth huge",
    ],
)
def test_command_rejects_oversized_input(command, monkeypatch):
    monkeypatch.setitem(KINDS, "global_shift", toys["GlobalShift"])
    toys["save_global_shift"]("global_shift")
    toys["write_pairs"]("pairs", 1)
    images.write_image("pairs/0_img1.png", np.zeros((1, limits.MAX_SIDE + 1, 3), np.uint8))
    Path("wide.y4m").write_bytes(b"YUV4MPEG2 W8194 H4096 F25:1 C420jpeg\nFRAME\n")
    filesystem.write_bytes("huge/a.png", encode_with_false_size(".png", 8193, 4096))
    with pytest.raises(SystemExit, match=r"exceeds the limit|too large"):
        main([*command.split(), "-o", "out"])


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("size", [(8193, 4096), (12_000, 9000), (60_000, 60_000), (32_769, 8)])
def test_read_image_rejects_oversized_header(suffix, size):
    Path(name := f"huge{suffix}").write_bytes(encode_with_false_size(suffix, *size))
    with pytest.raises(
        InputError, match=f"^{name}: {'.*or' if size[1] == 60_000 else 'is'} too large"
    ):
        images.read_image(name)


def test_read_image_rejects_oversized_jpeg_2000_header():
    content = bytearray(images.encode_image(np.zeros((64, 64, 3), np.uint8), ".jp2"))
    # The SIZ segment declares the size of the image, and then that of a tile.
    for offset in (8, 24):
        struct.pack_into(">II", content, content.index(b"\xff\x4f\xff\x51") + offset, 12_000, 9000)
    Path("huge.jp2").write_bytes(content)
    with pytest.raises(InputError, match="too large"):
        images.read_image("huge.jp2")


def test_read_frames_rejects_oversized_second_page():
    cv2.imwritemulti("a.tif", [np.zeros((1, width), np.uint8) for width in (8, 32_769)])
    with pytest.raises(InputError, match=r"a\.tif: frame 1: is too large: 32769x1"):
        list(images.read_frames("a.tif"))


def test_check_image_size_accepts_limit_and_rejects_one_more_column():
    images.check_image_size(Path("a"), 8192, 4096)
    with pytest.raises(InputError, match="a: is too large: 8193x4096 exceeds the limit"):
        images.check_image_size(Path("a"), 8193, 4096)


def test_open_video_rejects_oversized_frame_after_small_header(monkeypatch):
    with Path("grows.mjpeg").open("wb") as file:
        for side in (64, 64, 512):
            file.write(images.encode_image(np.zeros((side, side, 3), np.uint8), ".jpg"))
    with av.open("grows.mjpeg") as container:
        assert [frame.width for frame in container.decode(video=0)] == [64, 64, 512]
    monkeypatch.setitem(images.DECODER_OPTIONS, "max_pixels", "100000")
    with pytest.raises(InputError, match="too large"):
        list(video.open_video(Path("grows.mjpeg")))


def test_open_video_reads_one_frame_per_hour():
    frames = 2 * (b"FRAME\n" + bytes(16 * 16 * 3 // 2))
    Path("slow.y4m").write_bytes(b"YUV4MPEG2 W16 H16 F1:3600 C420jpeg\n" + frames)
    clip = video.open_video(Path("slow.y4m"))
    assert (len(list(clip)), clip.rate > 0) == (2, True)


def test_read_flow_rejects_oversized_file():
    with Path("huge.flo").open("wb") as file:
        file.truncate(filesystem.MAX_FILE_BYTES + 1)  # A sparse file uses no disk space.
    with pytest.raises(
        InputError, match=r"huge\.flo: has 1,073,741,825 bytes, which exceeds the limit"
    ):
        read_flow("huge.flo")
