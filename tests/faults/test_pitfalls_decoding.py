"""Images and videos are read as their files declare, and videos are written with colour tags."""

from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from flowunc.data import frames as frame_sources
from flowunc.data.images import read_image, to_unit_range
from flowunc.data.video import open_video, video_writer
from flowunc.errors import InputError

RAMP = np.arange(1024, dtype=np.uint16).reshape(32, 32)
FRAMES = np.random.default_rng(0).integers(0, 256, (12, 32, 48, 3), np.uint8)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_reads_as_ramp(name):
    expected = np.dstack(3 * [RAMP / 1023])
    np.testing.assert_allclose(to_unit_range(read_image(name)), expected, atol=2e-5)


@pytest.mark.parametrize(("name", "magic", "channel_count"), [("a.pgm", 5, 1), ("a.ppm", 6, 3)])
def test_row_29_pnm_maxval_is_white(name, magic, channel_count):
    samples = RAMP.repeat(channel_count).astype(">u2")
    Path(name).write_bytes(b"P%d 32 32 1023\n" % magic + samples.tobytes())
    assert_reads_as_ramp(name)


def test_row_29_10_bit_avif_is_scaled_to_white():
    cv2.imwrite("a.avif", RAMP, [cv2.IMWRITE_AVIF_DEPTH, 10, cv2.IMWRITE_AVIF_QUALITY, 100])
    assert_reads_as_ramp("a.avif")


def test_row_29_16_bit_white_is_zero_tiff_is_not_inverted():
    samples = (65535 * (1 - RAMP / 1023)).round().astype(np.uint16)
    tifffile.imwrite("a.tif", samples, photometric="miniswhite")
    assert_reads_as_ramp("a.tif")


def test_row_29_10_bit_video_keeps_every_level():
    header = b"YUV4MPEG2 W32 H32 F25:1 Cmono10 XCOLORRANGE=FULL\nFRAME\n"
    Path("a.y4m").write_bytes(header + RAMP.astype("<u2").tobytes())
    (frame,) = open_video(Path("a.y4m"))
    np.testing.assert_allclose(to_unit_range(frame)[..., 0], RAMP / 1023, atol=2e-5)


@pytest.mark.parametrize("function_name", ["open_frame_sequence", "open_independent_frames"])
@pytest.mark.parametrize("name", ["a.tif", "a.webp", "a.png"])
def test_row_31_multi_frame_file_is_a_sequence(name, function_name):
    first, *others = map(Image.fromarray, FRAMES)
    first.save(name, save_all=True, append_images=others, lossless=True, duration=50)
    with pytest.raises(InputError, match=f"{name}: has 12 frames, but one image is expected"):
        read_image(name)
    source = getattr(frame_sources, function_name)([Path(name)])
    frames = list(source.frames)
    np.testing.assert_array_equal([frame.image for frame in frames], FRAMES, strict=True)
    assert [frame.name for frame in frames] == source.names == [f"{i:06}" for i in range(12)]
    assert (source.count, source.rate, source.is_video) == (12, 10 if name == "a.tif" else 20, True)


def test_row_31_grey_float_tiff_is_read():
    tifffile.imwrite("a.tif", (RAMP / 1023).astype(np.float32))
    assert_reads_as_ramp("a.tif")


def test_row_34_truncated_video_yields_intact_frames_and_names_the_next():
    with video_writer(Path("a.mkv"), Fraction(25)) as write_frame:
        for frame in FRAMES:
            write_frame(frame)
    content = Path("a.mkv").read_bytes()
    Path("truncated.mkv").write_bytes(content[: len(content) * 5 // 6])
    frames = []
    with pytest.raises(InputError) as error_info:
        frames.extend(open_video(Path("truncated.mkv")))
    assert len(frames) >= 6
    assert f"truncated.mkv: frame {len(frames)} is truncated" in str(error_info.value)
    np.testing.assert_array_equal(frames, list(open_video(Path("a.mkv")))[: len(frames)])


def test_row_44_video_functions_accept_str_paths():
    with video_writer("x.mp4", 8) as write_frame:
        for level in (40, 200):
            write_frame(np.full((16, 16, 3), level, np.uint8))
    video = open_video("x.mp4")
    assert (video.rate, video.count) == (8, 2)
    np.testing.assert_allclose([frame.mean() for frame in video], [40, 200], atol=2)


def test_row_49_output_video_is_tagged_and_encoded_as_bt709():
    with video_writer(Path("a.mp4"), Fraction(8)) as write_frame:
        write_frame(np.full((16, 16, 3), (0, 200, 0), np.uint8))
    with av.open("a.mp4") as container:
        (frame,) = container.decode(video=0)
    luma, blue, red = (bytes(plane)[0] for plane in frame.planes)
    green = 255 * ((luma - 16) / 219 - (0.1873 * (blue - 128) + 0.4681 * (red - 128)) / 224)
    assert green == pytest.approx(200, abs=2)
    # In H.273, 1 is BT.709. In FFmpeg, range 1 is limited.
    assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == 4 * (1,)
