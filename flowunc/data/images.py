"""Reading and writing image files.

FFmpeg decodes images, as it does video. It misreads many TIFF files, so tifffile decodes those.
Pillow decodes textures, which must not require PyAV, as well as tiled AVIF and animated WebP.
"""

import contextlib
import io
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from natsort import natsorted, ns
from PIL import Image, ImageSequence

from flowunc.errors import InputError, require_library, wrap_parse_errors
from flowunc.filesystem import as_path, read_bytes, write_bytes
from flowunc.limits import MAX_PIXELS, SIZE_LIMIT_TEXT, check_image_size

_TIFF_SUFFIXES, _PNM_SUFFIXES = (".tif", ".tiff"), (".pgm", ".pnm", ".ppm")
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".jp2", ".jpeg", ".jpg", ".png", ".webp", *_TIFF_SUFFIXES, *_PNM_SUFFIXES}
)
# Decoders check this before they allocate a frame, and include their padding.
DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS + MAX_PIXELS // 8)}
_STILL_CODECS = "bmp", "jpeg2000", "mjpeg", "png", "webp"
_SEQUENCE_CODECS = "apng", "gif", "libdav1d", "pam", "pbm", "pgm", "ppm", "webp_anim"
_EXIF_MARKERS = {"png": (b"eXIf", b"Raw profile type"), "mjpeg": (b"Exif",), "pgm": (), "ppm": ()}
_UNREADABLE = "truncated, or not an image"
_ORIENTATION_TAG = 274
_DEFAULT_DISPOSITION = 1  # AV_DISPOSITION_DEFAULT, which marks the main image.
_TIFF_COLOUR_SPACES = "MINISBLACK", "MINISWHITE", "RGB", "PALETTE", "SEPARATED"
# SWS_BILINEAR | SWS_FULL_CHR_H_INT | SWS_ACCURATE_RND, which match libjpeg's chroma upsampling.
_CHROMA_INTERPOLATION = 0x2 | 0x2000 | 0x40000
# FFmpeg accepts a JPEG without an end marker, unless it reaches this invalid segment.
_INVALID_JPEG_SEGMENT = bytes(512) + b"\xff\xc4\0\3\xff"
_PNM_MAXVAL = re.compile(rb"P[2356](?:(?:\s|#.*)++(\d{1,5})){3}")


@dataclass(frozen=True)
class StoredImage:
    """An image as its file stores it.

    Attributes:
        samples: (H, W, C) grey, grey and alpha, RGB or RGBA values, which are not oriented.
        orientation: the EXIF orientation, from 1 to 8.
    """

    samples: np.ndarray
    orientation: int


def read_image(path: str | os.PathLike) -> np.ndarray:
    """Reads an image file as RGB, with its EXIF orientation applied.

    Args:
        path: a local file, or one in a bucket.

    Returns:
        (H, W, 3) array with at least the file's bit depth. White is an unsigned dtype's maximum,
        or 1 in float32. Greyscale is replicated, and alpha is dropped.

    Raises:
        InputError: if the file is missing, corrupt or too large, or has several frames.
    """
    return _convert_for_display(_decode_only_frame(as_path(path), is_scaled=True))


def read_stored_image(path: str | os.PathLike) -> StoredImage:
    """Reads an image of measurements, such as depth, without scaling its values to white."""
    return _decode_only_frame(as_path(path), is_scaled=False)


def read_frames(path: str | os.PathLike) -> Iterator[np.ndarray]:
    """Yields each page or animation frame of an image file, in the format of `read_image`."""
    return map(_convert_for_display, _decode_frames(as_path(path), is_scaled=True))


def count_frames(path: str | os.PathLike) -> int:
    """Returns the number of pages or animation frames of an image file, without decoding them."""
    if _is_tiff(path := as_path(path)):
        return sum(1 for _ in _iterate_tiff_pages(path))
    with _open_stream(path, content := read_bytes(path)) as stream:
        return stream.frames or sum(1 for _ in _read_packets(stream, content))


def read_frame_rate(path: str | os.PathLike) -> Fraction | None:
    """Returns an animation's frames per second, or None for a TIFF or PNM file."""
    if (path := as_path(path)).suffix.lower() in _TIFF_SUFFIXES + _PNM_SUFFIXES:
        return None
    with _open_stream(path, read_bytes(path)) as stream:
        return get_frame_rate(stream)


def read_orientation(path: str | os.PathLike) -> int:
    """Returns the EXIF orientation that `read_image` applies."""
    if _is_tiff(path := as_path(path)):
        return _get_page_orientation(next(_iterate_tiff_pages(path)))
    # FFmpeg reports it only for a decoded frame, which is too slow for every file of a dataset.
    with _open_stream(path, content := read_bytes(path)) as stream:
        markers = _EXIF_MARKERS.get(stream.codec_context.name)
        if markers is not None and not any(marker in content for marker in markers):
            return 1
    return next(_decode_frames(path, is_scaled=True)).orientation


def apply_orientation(array: np.ndarray, orientation: int) -> np.ndarray:
    """Rotates and mirrors the first two axes for display, by an EXIF orientation from 1 to 8."""
    if orientation in (5, 6, 7, 8):
        array = array.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(array[::row_step, ::column_step])


def _convert_for_display(image: StoredImage) -> np.ndarray:
    samples = image.samples
    rgb = samples[..., :3] if samples.shape[2] > 2 else np.dstack(3 * [samples[..., 0]])
    return apply_orientation(rgb, image.orientation)


def _is_tiff(path: Path) -> bool:
    return path.suffix.lower() in _TIFF_SUFFIXES


def _decode_frames(path: Path, *, is_scaled: bool) -> Iterator[StoredImage]:
    """Yields samples in which white is the dtype's maximum if `is_scaled`, else the stored ones."""
    return (_decode_with_tifffile if _is_tiff(path) else _decode_with_ffmpeg)(path, is_scaled)


def _decode_only_frame(path: Path, *, is_scaled: bool) -> StoredImage:
    first, *others = itertools.islice(_decode_frames(path, is_scaled=is_scaled), 2)
    if others:
        raise InputError(
            f"{path}: has {count_frames(path)} frames, but one image is expected; "
            "save each frame as a file"
        )
    return first


def _scale_samples(samples: np.ndarray, white: int, target_white: int) -> np.ndarray:
    if white == target_white:
        return samples
    return (samples * (target_white / white)).round().clip(0, target_white).astype(samples.dtype)


def open_container(file: Any, suffix: str, demuxer: str | None = None, **options: str) -> Any:
    """Opens a binary file object with FFmpeg, which is denied every other file and URL."""
    import av

    # The real name could select a protocol or a sequence pattern.
    file.name = f"input{suffix}" if suffix[1:].isalnum() else "input"
    options["protocol_whitelist"] = "none"
    return av.open(file, "r", demuxer, dict(DECODER_OPTIONS), options)


def get_frame_rate(stream: Any) -> Fraction:
    return Fraction(float(stream.guessed_rate or 25)).limit_denominator(1001) or Fraction(1, 1001)


def get_orientation(matrix: Any) -> int:
    """Converts a display matrix to an EXIF orientation. `frame.rotation` omits mirroring."""
    if matrix is None:
        return 1
    (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
    if abs(b) > abs(a):  # The matrix maps (x, y) to (a x + c y, b x + d y).
        return ((5, 6), (8, 7))[b < 0][c < 0]
    return ((1, 2), (4, 3))[d < 0][a < 0]


def convert_frame(frame: Any, *, has_alpha: bool = False, **options: Any) -> np.ndarray:
    """Applies a frame's colour matrix and range, and returns uint8 or uint16 RGB or RGBA."""
    if (bit_depth := _get_bit_depth(frame)) <= 8:
        return frame.to_ndarray(format="rgba" if has_alpha else "rgb24", **options)
    if frame.format.is_rgb:
        return frame.to_ndarray(format="rgba64le" if has_alpha else "rgb48le")
    # Packed output would have wrong colours if the chroma is subsampled and the width is odd.
    image = frame.to_ndarray(format="gbrap16le" if has_alpha else "gbrp16le", **options)
    # FFmpeg widens YUV and grey samples by a bit shift, which leaves white below 65535.
    is_full_range = frame.color_range == 2 or len(frame.format.components) < 3  # AVCOL_RANGE_JPEG
    white = 2**16 - 2 ** max(16 - bit_depth, 0) if is_full_range else 255 * 2**8
    return cv2.addWeighted(image, 65535 / white, image, 0, 0)


def _get_bit_depth(frame: Any) -> int:
    return max(component.bits for component in frame.format.components)


@contextlib.contextmanager
def _open_stream(path: Path, content: bytes) -> Iterator[Any]:
    """Yields the stream of the main image or animation, without decoding it."""
    # The empty whitelist prevents opening from decoding the image, which doubles the time.
    demuxer, options = None, {"codec_whitelist": "none"}
    if (suffix := path.suffix.lower()) in _PNM_SUFFIXES:  # It may be a concatenation of images.
        demuxer, options["frame_size"] = "image2pipe", str(len(content))
    elif content.find(b"\0\0\0\x08acTL", 0, max(content.find(b"IDAT"), 0)) > 0:
        demuxer = "apng"  # FFmpeg's probe misses this chunk after 2 KiB of metadata.
    with require_library("av", "reading an image"):
        import av  # noqa: F401  # A missing library is not a parse error.
    with (
        wrap_parse_errors(path, _UNREADABLE),
        open_container(io.BytesIO(content), suffix, demuxer, **options) as container,
    ):
        stream = max(
            container.streams.video, key=lambda x: (x.frames, x.disposition & _DEFAULT_DISPOSITION)
        )
        if (name := stream.codec_context.name) not in _STILL_CODECS + _SEQUENCE_CODECS:
            raise InputError(f"{path}: contains {name} data; expected the format of its suffix")
        yield stream


def _decode_with_ffmpeg(path: Path, is_scaled: bool) -> Iterator[StoredImage]:
    content = read_bytes(path)
    if not is_scaled and (header := _PNM_MAXVAL.match(content)):  # FFmpeg would scale by maxval.
        maxval = b"255" if int(header[1]) < 256 else b"65535"
        content = content[: header.start(1)] + maxval + content[header.end(1) :]
    with _open_stream(path, content) as stream:
        decoder = stream.codec_context
        frames = _decode_packets(path, stream, content)
        first = next(frames)
        # PyAV reports neither the tile grid of AVIF nor the orientation of an animated WebP.
        is_tiled = decoder.name == "libdav1d" and not stream.disposition & _DEFAULT_DISPOSITION
        if is_tiled or decoder.name == "webp_anim":
            if _get_bit_depth(first) > 8:
                raise InputError(f"{path}: is a tiled AVIF of over 8 bits; save it as PNG")
            yield from _decode_with_pillow(path, content)
            return
        # An animation declares its orientation once: on its first frame or its still image.
        still_side_data = stream.container.streams.video[0].codec_context.coded_side_data
        matrix = first.side_data.get("DISPLAYMATRIX", still_side_data.get("display_matrix"))
        for frame in itertools.chain([first], frames):
            samples = _extract_samples(frame, decoder, is_scaled)
            yield StoredImage(samples, get_orientation(matrix))


def _extract_samples(frame: Any, decoder: Any, is_scaled: bool) -> np.ndarray:
    bit_depth = max(_get_bit_depth(frame), 8)
    if frame.format.name in ("gray", "gray16be", "gray16le"):
        samples = frame.to_ndarray()[..., None]
    else:
        has_alpha = not is_scaled and len(frame.format.components) in (2, 4)
        samples = convert_frame(
            frame, has_alpha=has_alpha, threads=1, interpolation=_CHROMA_INTERPOLATION
        )
    white = np.iinfo(samples.dtype).max
    if decoder.name in ("jpeg2000", "mjpeg"):  # These shift samples to the highest bits.
        bit_depth = decoder.bits_per_raw_sample
        samples = _scale_samples(samples, white - (white >> bit_depth), white)
    return samples if is_scaled else _scale_samples(samples, white, 2**bit_depth - 1)


def _read_packets(stream: Any, content: bytes) -> Iterator[Any]:
    import av

    if (name := stream.codec_context.name) in _STILL_CODECS:
        # The parser would split off trailing data, such as a motion photo's video, as frames.
        return iter([av.Packet(content + _INVALID_JPEG_SEGMENT if name == "mjpeg" else content)])
    return (packet for packet in stream.container.demux(stream) if bytes(packet).strip(b" \r\n\0"))


def _decode_packets(path: Path, stream: Any, content: bytes) -> Iterator[Any]:
    import av

    decoder, frame_count = stream.codec_context, 0
    decoder.options = DECODER_OPTIONS | {"err_detect": "explode", "discard_damaged_percentage": "0"}
    decoder.thread_count = 1
    is_png = decoder.name in ("png", "apng")
    try:
        for packet in itertools.chain(_read_packets(stream, content), [None]):
            for frame in decoder.decode(packet):
                check_image_size(path, frame.width, frame.height)
                yield frame
                frame_count += 1
        if frame_count < max(stream.frames, 1) or (is_png and content.rfind(b"IEND") < 0):
            raise EOFError("the file ends early")
    except (av.FFmpegError, EOFError) as error:
        check_image_size(path, decoder.width, decoder.height)
        problem = f"{_UNREADABLE} that FFmpeg decodes"
        if frame_count:
            problem = f"frame {frame_count} is truncated or corrupt"
        elif is_png and b"eXIf" in content and decoder.width:
            problem += ", or its EXIF data is malformed"
        elif not decoder.width:  # FFmpeg discards a size that exceeds max_pixels.
            is_too_large = isinstance(error, av.error.ArgumentError) and decoder.name != "jpeg2000"
            size_problem = f"is too large, and exceeds {SIZE_LIMIT_TEXT}"
            problem = size_problem if is_too_large else f"{problem}, or too large"
        raise InputError(f"{path}: {problem} ({getattr(error, 'strerror', error)})") from None


def read_photograph_frames(path: Path) -> Iterator[np.ndarray]:
    """Like `read_frames` without PyAV, but with 8-bit colour, and neither TIFF nor JPEG 2000."""
    return map(_convert_for_display, _decode_with_pillow(path, read_bytes(path)))


def _decode_with_pillow(path: Path, content: bytes) -> Iterator[StoredImage]:
    formats = "AVIF", "BMP", "JPEG", "PNG", "PPM", "WEBP"
    with (
        wrap_parse_errors(path, _UNREADABLE),
        Image.open(io.BytesIO(content), "r", formats) as file,
    ):
        check_image_size(path, *file.size)
        # The other images of an MPO file are previews or gain maps.
        for frame in [file] if file.format == "MPO" else ImageSequence.Iterator(file):
            is_16_bit = frame.mode.startswith("I")
            samples = np.array(frame, np.uint16) if is_16_bit else np.array(frame.convert("RGB"))
            orientation = _validate_orientation(frame.getexif().get(_ORIENTATION_TAG))
            yield StoredImage(np.atleast_3d(samples), orientation)


def _validate_orientation(orientation: Any) -> int:
    return int(orientation) if orientation in range(1, 9) else 1


def _get_page_orientation(page: Any) -> int:
    return _validate_orientation(page.tags.valueof(_ORIENTATION_TAG))


def _iterate_tiff_pages(path: Path) -> Iterator[Any]:
    """Yields the pages of a TIFF file, except thumbnails and masks."""
    import tifffile

    content = read_bytes(path)
    with wrap_parse_errors(path, _UNREADABLE), tifffile.TiffFile(io.BytesIO(content)) as file:
        yield file.pages.first
        pages: Any = file.pages[1:]
        yield from (page for page in pages if not (page.is_reduced or page.is_mask))
        # The last page has a null offset to the next. tifffile only logs any other value.
        if not content.startswith(bytes(file.tiff.offsetsize), file.pages.next_page_offset):
            raise EOFError("a page is missing")


def _decode_with_tifffile(path: Path, is_scaled: bool) -> Iterator[StoredImage]:
    for index, page in enumerate(_iterate_tiff_pages(path)):
        source = f"{path}: frame {index}" if index else path
        with wrap_parse_errors(source, _UNREADABLE):
            samples = _decode_tiff_page(source, page, is_scaled)
        yield StoredImage(samples, _get_page_orientation(page))


def _decode_tiff_page(source: str | Path, page: Any, is_scaled: bool) -> np.ndarray:
    check_image_size(source, page.imagewidth, page.imagelength)
    check_image_size(source, page.tilewidth, page.tilelength)
    colour_space = page.photometric.name
    if colour_space == "YCBCR" and "JPEG" in page.compression.name:  # The codec converts it.
        colour_space = "RGB"
    if colour_space not in _TIFF_COLOUR_SPACES or page.imagedepth > 1 or page.samplesperpixel > 16:
        raise InputError(
            f"{source}: expected a 2-D grey, RGB, CMYK or palette image, got {colour_space} with "
            f"shape {page.shape}; save it as PNG"
        )
    data_end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
    if page.compression != 1 and data_end > page.parent.filehandle.size:
        raise EOFError("the file ends early")  # The JPEG codec would pad it.
    samples = np.concatenate(page.asarray(squeeze=False)[:, 0], -1)[..., :4]
    if colour_space == "PALETTE":
        palette = page.colormap.T // (256 if page.colormap.max() > 255 else 1)
        return palette.astype(np.uint8)[samples[..., 0].astype(int)]
    if samples.dtype == bool:
        samples = samples.astype(np.uint8)
    white = np.iinfo(samples.dtype).max if samples.dtype.kind in "iu" else 1
    if colour_space == "SEPARATED":
        rgb = (white - samples[..., :3]) * (1 - samples[..., 3:] / white)
        return (rgb.round() if white > 1 else rgb).astype(samples.dtype)
    if not is_scaled:
        return samples
    if samples.dtype.kind == "u":
        samples = _scale_samples(samples, 2**page.bitspersample - 1, white)
    elif samples.dtype.kind == "f":
        samples = samples.astype(np.float32)
    return white - samples if colour_space == "MINISWHITE" else samples


def encode_image(image: np.ndarray, suffix: str = ".png") -> bytes:
    """Encodes an (H, W, 3) RGB image in the format of `suffix`."""
    return cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()


def write_image(path: str | os.PathLike, image: np.ndarray) -> None:
    path = as_path(path)
    write_bytes(path, encode_image(image, path.suffix))


def list_images(directory: str | os.PathLike) -> list[Path]:
    """Lists a directory's images in natural order (2 before 10), without hidden files."""
    if not (directory := as_path(directory)).is_dir():
        raise InputError(f"{directory}: no such directory")
    paths = [
        path
        for path in directory.iterdir()
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")
    ]
    return natsorted(paths, key=lambda path: (path.stem, path.suffix), alg=ns.IGNORECASE)


def to_unit_range(image: np.ndarray) -> np.ndarray:
    """Converts an image to float32 in 0..1.

    Args:
        image: unsigned integers, which are divided by their dtype's maximum, or floats, which are
            only cast.

    Returns:
        A float32 array of the same shape.
    """
    if image.dtype.kind == "u":
        return image.astype(np.float32) / np.float32(np.iinfo(image.dtype).max)
    return image.astype(np.float32, copy=False)
