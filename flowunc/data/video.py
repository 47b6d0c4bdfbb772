"""Reading and writing video, one frame at a time."""

import contextlib
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from flowunc.data import images
from flowunc.errors import InputError, require_library
from flowunc.filesystem import as_path, check_local_path
from flowunc.limits import check_image_size

with require_library("av", "reading or writing video"):
    import av
    import av.logging
    from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

_MATROSKA, _MP4 = "matroska,webm", "mov,mp4,m4a,3gp,3g2,mj2"  # Names of demuxers.
_FORMATS_WITHOUT_LENGTHS = ("mpegts", "gif", "mjpeg", "jpeg_pipe")
# Scalers declare such pixel aspect ratios when they round a frame's size.
_SQUARE_PIXEL_TOLERANCE = 0.01
_LOGGING_LOCK = threading.Lock()


class _CorruptStreamError(Exception):
    """A stream is truncated or corrupt, although FFmpeg raised no error."""


@dataclass(frozen=True)
class Video:
    """An iterable of (H, W, 3) RGB frames with square pixels, in display orientation.

    Frames are uint8, or uint16 if the video has more than 8 bits per sample.

    Attributes:
        path: the video file.
        rate: frames per second.
        count: the number of frames that the header declares, if it declares one.
    """

    path: Path
    rate: Fraction
    count: int | None

    def __iter__(self) -> Iterator[np.ndarray]:
        return _decode_frames(self.path)


def open_video(path: str | os.PathLike) -> Video:
    """Opens a video, whose frames are decoded lazily.

    Args:
        path: a local file in any format that FFmpeg decodes.

    Returns:
        An iterable of (H, W, 3) RGB frames with square pixels, in display orientation. They are
        uint8, or uint16 if the video has more than 8 bits per sample. Its `rate` is in frames per
        second, and its `count` is the header's frame count or None.

    Raises:
        InputError: if the file is missing, has no video stream or exceeds the size limit.
            Iteration raises it at the first frame that is missing or corrupt.
    """
    with _open_container(path := as_path(path)) as (container, video, _):
        count = video.frames
        if count and container.format.name == _MP4:  # Its edit list may exclude frames.
            count = sum(not entry.is_discard for entry in video.index_entries)
        return Video(path, images.get_frame_rate(video), count or None)


@contextlib.contextmanager
def _open_container(path: Path) -> Iterator[tuple[Any, Any, list[str]]]:
    """Yields the container, its video stream, and the errors that opening logged."""
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    options = {"flv_full_metadata": "1"} if path.suffix.lower() == ".flv" else {}  # Its size.
    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(path.open("rb", buffering=0))
            with _capture_matroska_errors() as logged_errors:
                container = images.open_container(file, path.suffix, **options)
            stack.enter_context(container)
            video: Any = container.streams.best("video")
            if video is None or video.codec_context is None:
                raise InputError(f"{path}: contains no video stream that FFmpeg decodes")
            check_image_size(path, video.codec_context.width, video.codec_context.height)
            video.codec_context.options = dict(images.DECODER_OPTIONS)
            yield container, video, logged_errors
    except (av.FFmpegError, OSError) as error:
        raise InputError(
            f"{path}: not a video, or truncated, or a frame is too large ({error.strerror})"
        ) from None


@contextlib.contextmanager
def _capture_matroska_errors() -> Iterator[list[str]]:
    """Yields a list that is filled on exit. This demuxer skips missing data, and only logs it."""
    messages: list[str] = []
    with _LOGGING_LOCK, av.logging.Capture() as logs:
        level, skips_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
        av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)
        try:
            yield messages
        finally:
            av.logging.set_level(level)
            av.logging.set_skip_repeated(skips_repeated)
    messages += [message.strip() for _, name, message in logs if name == _MATROSKA]


def _decode_frames(path: Path) -> Iterator[np.ndarray]:
    """Yields each frame that precedes the first damaged one."""
    with _open_container(path) as (container, video, logged_errors):
        index = 0
        try:
            # An error skips the flush, which could return frames that follow a missing B-frame.
            for packet in itertools.chain(_read_packets(container, video, logged_errors), [None]):
                for frame in video.decode(packet):
                    if frame.is_corrupt:
                        raise _CorruptStreamError("the decoder concealed errors")
                    check_image_size(f"{path}: frame {index}", frame.width, frame.height)
                    image = _resample_to_square_pixels(
                        path, images.convert_frame(frame), float(video.sample_aspect_ratio or 1)
                    )
                    orientation = images.get_orientation(frame.side_data.get("DISPLAYMATRIX"))
                    yield images.apply_orientation(image, orientation)
                    index += 1
        except (_CorruptStreamError, av.FFmpegError) as error:
            cause = getattr(error, "strerror", error)
            raise InputError(
                f"{path}: frame {index} is truncated, corrupt or too large ({cause})"
            ) from None


def _read_packets(container: Any, video: Any, header_errors: list[str]) -> Iterator[Any]:
    """Yields the complete packets of `video`, then raises an error if the file is truncated."""
    pending_packet, last_packet, end_time = None, None, 0.0
    for packet in _demux_packets(container):
        last_packet = packet
        if packet.pts is not None:
            packet_end = (packet.pts + (packet.duration or 0)) * packet.time_base
            end_time = max(end_time, float(packet_end))
        if packet.stream is not video:
            continue
        if pending_packet is not None:
            yield pending_packet
            pending_packet = None
        if packet.is_corrupt:
            raise _CorruptStreamError("its packet is incomplete")
        if container.format.name in _FORMATS_WITHOUT_LENGTHS:
            pending_packet = packet  # It is known to be complete once another follows it.
        else:
            yield packet
    # Opening reads ahead, and may already reach the end of the file.
    is_truncated = any("ended prematurely" in message for message in header_errors)
    if is_truncated or _is_truncated(container, video, last_packet, end_time):
        raise _CorruptStreamError("the file ends early")
    if pending_packet is not None:
        yield pending_packet


def _demux_packets(container: Any) -> Iterator[Any]:
    packets = container.demux()
    while True:
        with _capture_matroska_errors() as logged_errors:
            packet = next(packets, None)
        if logged_errors:
            raise _CorruptStreamError(logged_errors[0])
        if packet is None:
            return
        if packet.size:  # An empty packet would flush the decoder.
            yield packet


def _is_truncated(container: Any, video: Any, last_packet: Any, end_time: float) -> bool:
    """Checks the end of a demuxed container, since FFmpeg treats most truncations as an end."""
    if last_packet is not None and last_packet.is_corrupt:
        return True
    match container.format.name:
        case name if name == _MP4:
            return any(entry.pos + entry.size > container.size for entry in video.index_entries)
        case "avi":  # FFmpeg scales the duration by the fraction of the file that exists.
            return (video.duration or 0) < video.frames < 2**30  # 2**30 is a placeholder.
        case "mpegts":
            return all(container.size % packet_size for packet_size in (188, 192, 204))
        case "yuv4mpegpipe" if last_packet is not None:
            return last_packet.pos + last_packet.size < container.size
        case "gif" if last_packet is not None:
            return not bytes(last_packet).rstrip(b"\0\r\n").endswith(b";")
        case "mjpeg" | "jpeg_pipe" if last_packet is not None:
            return b"\xff\xd9" not in bytes(last_packet)  # The end-of-image marker.
        case "flv" if (declared_size := container.metadata.get("filesize", "")).isdecimal():
            return container.size < int(declared_size)
        case "flv" | "asf" | "ivf" | "mxf":  # Their packets' durations may be estimates.
            duration = (container.duration or 0) / av.time_base
            return end_time < duration - 0.25 - 2 / float(video.guessed_rate or 25)
    return False


def _resample_to_square_pixels(path: Path, image: np.ndarray, pixel_aspect: float) -> np.ndarray:
    """Upsamples one axis, so that no detail is lost."""
    if abs(pixel_aspect - 1) <= _SQUARE_PIXEL_TOLERANCE:
        return image
    width = round(image.shape[1] * max(pixel_aspect, 1))
    height = round(image.shape[0] / min(pixel_aspect, 1))
    check_image_size(path, width, height)
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_CUBIC)


@contextlib.contextmanager
def video_writer(
    path: str | os.PathLike, rate: Fraction | float
) -> Iterator[Callable[[np.ndarray], None]]:
    """Opens an H.264 file for writing, as a context manager.

    The colours are converted to BT.709, and tagged as such. Equal frames give equal files.

    Args:
        path: the output file, whose suffix selects the container.
        rate: frames per second.

    Yields:
        A function that appends an (H, W, 3) uint8 or uint16 RGB frame. H and W must be even, and
        equal in all frames.

    Raises:
        InputError: if `rate` or a frame is invalid, or the container cannot hold H.264.
    """
    check_local_path(path := as_path(path))
    if not 0 < rate < math.inf:
        raise InputError(f"{path}: rate must be positive and finite, got {rate}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            container = stack.enter_context(
                av.open(str(path.absolute()), "w", container_options={"fflags": "+bitexact"})
            )
            video = container.add_stream(
                "libx264",
                Fraction(float(rate)).limit_denominator(10**5),
                {"crf": "20", "preset": "superfast"},
            )
        except ValueError as error:
            raise InputError(
                f"{path}: expected the suffix of a container for H.264, such as .mp4 ({error})"
            ) from None
        codec = video.codec_context
        codec.thread_count = 4  # The output depends on it, and the default depends on the machine.
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709

        def write_frame(image: np.ndarray) -> None:
            frame = _convert_to_bt709(path, np.asarray(image))
            if not codec.is_open:
                codec.width, codec.height = frame.width, frame.height
            elif (frame.width, frame.height) != (codec.width, codec.height):
                raise InputError(
                    f"{path}: expected a frame of {codec.width}x{codec.height} like the first, "
                    f"got {frame.width}x{frame.height}"
                )
            container.mux(video.encode(frame))

        def finish_file() -> None:
            if codec.is_open:
                container.mux(video.encode(None))
            container.close()

        try:
            yield write_frame
        except BaseException:
            # Keeps the buffered frames, but a second error must not replace the first.
            with contextlib.suppress(Exception):
                finish_file()
            raise
        finish_file()


def _convert_to_bt709(path: Path, image: np.ndarray) -> Any:
    pixel_format = {"uint8": "rgb24", "uint16": "rgb48le"}.get(image.dtype.name)
    has_valid_shape = image.size and image.shape[2:] == (3,)
    if not (pixel_format and has_valid_shape) or image.shape[0] % 2 or image.shape[1] % 2:
        raise InputError(
            f"{path}: expected an (H, W, 3) uint8 or uint16 frame with even H and W, got "
            f"{image.dtype} with shape {image.shape}"
        )
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format=pixel_format).reformat(
        format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
    )
