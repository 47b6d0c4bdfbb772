from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from flowunc.data.images import to_unit_range
from flowunc.data.video import open_video, video_writer
from flowunc.errors import InputError

TEXTURE = np.random.default_rng(0).integers(0, 256, (8, 24, 3), np.uint8).repeat(4, 0).repeat(4, 1)
FRAMES = [TEXTURE[:, index : index + 48].copy() for index in range(16)]
# H.273's code of each matrix, with its red and blue luma weights.
MATRICES = {"bt601": (6, 0.299, 0.114), "bt709": (1, 0.2126, 0.0722), "bt2020": (9, 0.2627, 0.0593)}
CONTAINERS = {
    "a.mp4": {"options": {"movflags": "faststart"}},
    "fragmented.mp4": {"options": {"movflags": "frag_keyframe+empty_moov"}},
    "a.mkv": {},
    "live.mkv": {"options": {"live": "1"}},
    "a.webm": {"codec_name": "libvpx"},
    "a.avi": {},
    "a.flv": {},
    "a.ts": {},
    "a.y4m": {"codec_name": "rawvideo"},
    "a.gif": {"codec_name": "gif", "pix_fmt": "rgb8"},
    "a.mjpeg": {"codec_name": "mjpeg", "pix_fmt": "yuvj420p"},
}


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_clip(
    name, frames=FRAMES, *, codec_name="libx264", options=(), times=None, display=(), **fields
):
    frames = [av.VideoFrame.from_ndarray(x) if isinstance(x, np.ndarray) else x for x in frames]
    with av.open(name, "w", options=dict(options)) as container:
        video = container.add_stream(codec_name, 25)
        size = {"width": frames[0].width, "height": frames[0].height}
        for field, value in (size | fields).items():
            setattr(video.codec_context, field, value)
        if display:
            video.set_display_rotation(display[0], hflip=display[1])
        for frame, time in zip(frames, times or range(len(frames)), strict=True):
            frame.pts = time
            container.mux(video.encode(frame))
        container.mux(video.encode(None))


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 16])
def test_open_video_applies_matrix_range_and_bit_depth(bit_depth, matrix, is_full_range):
    code, red_weight, blue_weight = MATRICES[matrix]
    colours = np.array([[1, 1, 1], [0, 0, 0], [0.1, 0.8, 0.2], [0.9, 0.3, 0.6]])
    luma = colours @ [red_weight, 1 - red_weight - blue_weight, blue_weight]
    chroma = (colours[:, [2, 0]] - luma[:, None]) / (2 - 2 * np.array([blue_weight, red_weight]))
    unit, maximum = 2 ** (bit_depth - 8), 2**bit_depth - 1
    luma = luma * maximum if is_full_range else (16 + 219 * luma) * unit
    chroma = 128 * unit + chroma * (maximum if is_full_range else 224 * unit)
    fields = {"colorspace": code, "color_range": 1 + is_full_range}
    pixel_format = "yuv420p" if bit_depth == 8 else f"yuv420p{bit_depth}le"
    frames = [av.VideoFrame(16, 16, pixel_format) for _ in colours]
    for frame, levels in zip(frames, np.c_[luma, chroma].round(), strict=True):
        frame.colorspace, frame.color_range = fields.values()
        for plane, level in zip(frame.planes, levels, strict=True):
            np.frombuffer(plane, np.min_scalar_type(maximum))[:] = level
    write_clip("a.mkv", frames, codec_name="ffv1", pix_fmt=pixel_format, **fields)
    actual = [to_unit_range(frame)[8, 8] for frame in open_video("a.mkv")]
    np.testing.assert_allclose(actual, colours, atol=max(3 / maximum, 3e-4))
    np.testing.assert_allclose(actual[:2], colours[:2], atol=1e-4)


def test_open_video_keeps_16_bit_rgb_exact():
    samples = np.random.default_rng(0).integers(0, 2**16, (16, 16, 3), np.uint16)
    frame = av.VideoFrame.from_ndarray(samples, format="gbrp16le")
    write_clip("a.mkv", [frame], codec_name="ffv1", pix_fmt="gbrp16le")
    np.testing.assert_array_equal(list(open_video("a.mkv")), samples[None], strict=True)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_open_video_applies_rotation_and_mirroring(name, degrees, is_mirrored):
    write_clip(name, FRAMES[:1], codec_name="ffv1", pix_fmt="bgr0", display=(degrees, is_mirrored))
    expected = np.rot90(FRAMES[0], degrees // 90)[:, :: -1 if is_mirrored else 1]
    np.testing.assert_array_equal(list(open_video(name)), [expected])


@pytest.mark.parametrize(
    ("pixel_aspect", "degrees", "shape"),
    [("4/3", 0, (32, 64)), ("8/9", 0, (36, 48)), ("4/3", 90, (64, 32)), ("1281/1280", 0, (32, 48))],
)
def test_open_video_resamples_to_square_pixels(pixel_aspect, degrees, shape):
    write_clip("a.mp4", display=(degrees, False), sample_aspect_ratio=Fraction(pixel_aspect))
    assert {frame.shape for frame in open_video("a.mp4")} == {(*shape, 3)}


@pytest.mark.parametrize("name", CONTAINERS)
def test_truncated_video_is_rejected_after_intact_frames(name, capfd):
    write_clip(name, **CONTAINERS[name])
    content, expected = Path(name).read_bytes(), list(open_video(name))
    assert len(expected) == len(FRAMES)
    with av.open(name) as container:
        offsets = [packet.pos for packet in container.demux() if packet.size]
    # Formats that declare no length are valid if they end between packets.
    has_length = name.endswith((".mp4", ".mkv", ".webm", ".avi"))
    capfd.readouterr()
    for length in [
        offset + extra for offset in offsets[7::2] for extra in (0, 12)[1 - has_length :]
    ]:
        Path(name).write_bytes(content[:length])
        frames = []
        with pytest.raises(InputError) as error_info:
            frames.extend(open_video(name))
        assert f"{name}: frame {len(frames)} is truncated" in str(error_info.value)
        assert len(frames) >= 4
        np.testing.assert_array_equal(frames, expected[: len(frames)])
    assert not capfd.readouterr().err
    assert av.logging.get_level() is None


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.flv", "a.ts"])
def test_variable_frame_rate_is_not_called_truncated(name):
    write_clip(name, times=[*range(50, 64), 100, 400])
    assert len(list(open_video(name))) == len(FRAMES)


def test_playlist_opens_no_other_file():
    write_clip("a.mp4")
    Path("b.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(InputError, match=r"b\.mp4: not a video"):
        list(open_video("b.mp4"))


def test_count_excludes_frames_outside_the_edit_list():
    write_clip("a.mp4", times=range(-6, 10))
    video = open_video("a.mp4")
    assert video.count == len(list(video)) == 10


def test_open_video_rejects_concealed_frame():
    write_clip("a.avi", codec_name="mpeg4", gop_size=1)
    with av.open("a.avi") as container:
        packet = list(container.demux())[9]
    with Path("a.avi").open("r+b") as file:
        file.seek(packet.pos + packet.size // 2)
        file.write(bytes(packet.size // 3))
    with pytest.raises(InputError, match=r"a\.avi: frame 9 is truncated, corrupt"):
        list(open_video("a.avi"))


def test_video_writer_is_reproducible_and_accepts_16_bits_and_float_rate():
    frame = np.full((16, 16, 3), (10_000, 50_000, 30_000), np.uint16)
    for name in ("new/a.mp4", "new/b.mp4"):
        with video_writer(name, 29.97) as write_frame:
            for _ in range(3):
                write_frame(frame)
    assert Path("new/a.mp4").read_bytes() == Path("new/b.mp4").read_bytes()
    video = open_video("new/a.mp4")
    assert video.rate == Fraction(2997, 100)
    np.testing.assert_allclose(np.mean(list(video), (0, 1, 2)), frame[0, 0] / 257, atol=2)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAMES[0][1:], r"uint8 with shape \(31, 48, 3\)"),
        (FRAMES[0][..., 0], r"uint8 with shape \(32, 48\)"),
        (FRAMES[0] / 255, "got float64"),
        (FRAMES[0][2:], "48x32 like the first, got 48x30"),
    ],
)
def test_video_writer_rejects_invalid_frame_and_keeps_earlier_ones(frame, message):
    with pytest.raises(InputError, match=message), video_writer("a.mp4", 8) as write_frame:
        list(map(write_frame, [*FRAMES[:3], frame]))
    assert len(list(open_video("a.mp4"))) == 3


@pytest.mark.parametrize(
    ("name", "rate", "message"),
    [("a.mp4", 0, "rate .* got 0"), ("a.mp4", np.nan, "got nan"), ("a.webm", 8, "such as .mp4")],
)
def test_video_writer_rejects_invalid_arguments(name, rate, message):
    with pytest.raises(InputError, match=message), video_writer(name, rate):
        pass
    assert not Path(name).exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires Linux")
def test_video_writer_reports_full_disk():
    Path("a.mp4").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"), video_writer("a.mp4", 8) as write_frame:
        list(map(write_frame, FRAMES))
