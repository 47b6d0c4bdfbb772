import base64
import os
import struct
import sys
import zlib
from pathlib import Path, PurePath

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from flowunc.data import images
from flowunc.data.frames import open_frame_sequence, open_independent_frames
from flowunc.data.images import read_frames, read_image, read_stored_image, to_unit_range
from flowunc.data.scenes.textures import load_textures
from flowunc.errors import InputError, MissingLibraryError

_ROWS, _COLUMNS = np.indices((32, 48))
COLOUR = np.dstack([_COLUMNS / 47, _ROWS / 31, 0.1 + 0.8 * ((_ROWS < 16) & (_COLUMNS < 16))])
GREY = COLOUR[..., :2] @ [0.6, 0.4]
RGB = (255 * COLOUR).round().astype(np.uint8)
FRAMES = [np.roll(RGB, 16 * index, 1) for index in range(3)]
# Two uniform 64x64 tiles, from `avifenc --grid 2x1 --irot 1`.
TILED_AVIF = """
AAAAHGZ0eXBhdmlmAAAAAGF2aWZtaWYxbWlhZgAAAYltZXRhAAAAAAAAAChoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAbGli
YXZpZgAAAAAOcGl0bQAAAAAAAQAAADppbG9jAAAAAEQAAAMAAQAAAAEAAAGtAAAACAACAAAAAQAAAbUAAAAaAAMAAAABAAABzwAA
ABoAAABcaWluZgAAAAAAAwAAABppbmZlAgAAAAABAABncmlkQ29sb3IAAAAAGmluZmUCAAABAAIAAGF2MDFDb2xvcgAAAAAaaW5m
ZQIAAAEAAwAAYXYwMUNvbG9yAAAAABxpcmVmAAAAAAAAABBkaW1nAAEAAgACAAMAAACVaXBycAAAAGZpcGNvAAAAFGlzcGUAAAAA
AAAAgAAAAEAAAAAOcGl4aQAAAAABCAAAABNjb2xybmNseAABAA0ABoAAAAAJaXJvdAEAAAAUaXNwZQAAAAAAAABAAAAAQAAAAAxh
djFDgQAcAAAAACdpcG1hAAAAAAAAAAMAAQQBAgOEAAIFBQKGA4QAAwUFAoYDhAAAAERtZGF0AAAAAQCAAEASAAoJGBV//YYCGg1A
MgsQgAABALRYyfQrRBIACgkYFX/9hgIaDUAyCxCAAAEAtFO3j7cM
"""


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def quantize(values, white):
    return (values * white).round().astype(np.min_scalar_type(white))


def assert_reads_as(name, expected, tolerance=2e-5):
    expected = np.broadcast_to(np.atleast_3d(expected), COLOUR.shape)
    np.testing.assert_allclose(to_unit_range(read_image(name)), expected, atol=tolerance)


def save_frames(name, frames=FRAMES, **options):
    first, *others = map(Image.fromarray, frames)
    first.save(name, save_all=True, append_images=others, duration=50, **options)


def create_exif(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def compute_mean_error(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    return np.abs(np.asarray(actual, float) - np.asarray(expected)).mean()


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        *(("png", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
        *(("tif", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK")),
        *(("bmp", mode) for mode in ("1", "L", "P", "RGB", "RGBA")),
        *(("jp2", mode) for mode in ("L", "LA", "RGB", "RGBA")),
        *(("pnm", mode) for mode in ("1", "L", "RGB")),
        *(("jpg", mode) for mode in ("L", "RGB")),
        *(("webp", mode) for mode in ("RGB", "RGBA")),
        *(("avif", mode) for mode in ("L", "RGB", "RGBA")),
    ],
)
@pytest.mark.quick
def test_read_image_matches_pillow(suffix, mode, capfd):
    image = Image.fromarray(RGB).convert(mode)
    if "A" in mode:
        image.putalpha(100)
    image.save(name := f"é?a=%d.{suffix}")
    with Image.open(name) as expected:
        # Lossy decoders differ in rounding and chroma upsampling.
        tolerance = 0.6 if suffix in ("jpg", "webp", "avif") else 0
        assert read_image(name).dtype == np.uint8
        assert compute_mean_error(read_image(name), expected.convert("RGB")) <= tolerance
    assert not capfd.readouterr().err


@pytest.mark.parametrize("is_ascii", [False, True])
@pytest.mark.parametrize("maxval", [1, 15, 255, 1000, 4095, 40_000, 65535])
@pytest.mark.parametrize("values", [GREY, COLOUR], ids=["grey", "colour"])
def test_pnm_is_scaled_by_maxval_unless_read_as_stored(values, maxval, is_ascii):
    samples = quantize(values, maxval)
    raster = samples.astype(samples.dtype.newbyteorder(">")).tobytes()
    if is_ascii:
        raster = " ".join(map(str, samples.flat)).encode() + b"\n"
    magic = values.ndim + (0 if is_ascii else 3)
    Path("a.pnm").write_bytes(b"P%d\n# Comment\n48 32\n%d\n" % (magic, maxval) + raster)
    assert_reads_as("a.pnm", samples / maxval)
    np.testing.assert_array_equal(read_stored_image("a.pnm").samples, np.atleast_3d(samples))


@pytest.mark.parametrize("suffix", ["png", "tif", "jp2"])
def test_16_bit_samples_are_exact(suffix):
    samples = np.random.default_rng(0).integers(0, 2**16, (32, 48, 4), np.uint16)
    options = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if suffix == "jp2" else []
    cv2.imwrite(name := f"a.{suffix}", samples[..., [2, 1, 0, 3]], options)
    np.testing.assert_array_equal(read_stored_image(name).samples, samples, strict=True)
    np.testing.assert_array_equal(read_image(name), samples[..., :3], strict=True)


@pytest.mark.parametrize("bit_depth", [10, 12])
def test_avif_keeps_every_bit(bit_depth):
    samples = quantize(GREY, white := 2**bit_depth - 1)
    options = [cv2.IMWRITE_AVIF_DEPTH, bit_depth, cv2.IMWRITE_AVIF_QUALITY, 100]
    cv2.imwrite("a.avif", samples, options)
    assert_reads_as(Path("a.avif").rename("misnamed.jpg"), samples / white)
    np.testing.assert_array_equal(read_stored_image("misnamed.jpg").samples[..., 0], samples)


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize("dtype", ["u1", "u2", ">u2", "u4", "f2", "f4", "f8"])
def test_grey_tiff_has_white_at_one(dtype, photometric):
    white = 1 if "f" in dtype else np.iinfo(dtype).max
    samples = (GREY if "f" in dtype else quantize(GREY, white)).astype(dtype)
    tifffile.imwrite("a.tif", samples, photometric=photometric)
    values = samples.astype(float) / white
    assert_reads_as("a.tif", values if photometric == "minisblack" else 1 - values)


@pytest.mark.parametrize("dtype", ["u2", "u4", "i2", "i4", "f4", "f8"])
def test_read_stored_image_returns_tiff_samples_unchanged(dtype):
    samples = np.array([[0, 7, 30_000, np.nan if "f" in dtype else 1]], dtype)
    tifffile.imwrite("a.tif", samples)
    stored = read_stored_image("a.tif")
    np.testing.assert_array_equal(stored.samples, samples[..., None], strict=True)


@pytest.mark.parametrize(
    "options",
    [{"planarconfig": "separate"}, {"tile": (16, 16)}, {"bigtiff": True}, {"compression": "zlib"}],
    ids=str,
)
@pytest.mark.parametrize("expected", [quantize(COLOUR, 65535), COLOUR], ids=["uint16", "float64"])
def test_tiff_layouts_are_exact(expected, options):
    samples = expected.transpose(2, 0, 1) if "planarconfig" in options else expected
    tifffile.imwrite("a.tif", samples, photometric="rgb", **options)
    np.testing.assert_array_equal(read_stored_image("a.tif").samples, expected, strict=True)


@pytest.mark.parametrize("compression", ["lzw", "lzma", "zstd", "packbits", "jpeg"])
def test_compressed_tiff_is_read(compression):
    tifffile.imwrite("a.tif", RGB, compression=compression)
    assert compute_mean_error(read_image("a.tif"), RGB) <= (3 if compression == "jpeg" else 0)


def test_unsupported_colour_space_is_not_called_truncated():
    tifffile.imwrite("a.tif", RGB, photometric="cielab")
    with pytest.raises(InputError, match=r"a\.tif: expected a 2-D grey, RGB.*got CIELAB"):
        read_image("a.tif")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
def test_orientation_is_applied_to_images_and_animations(suffix, orientation):
    image = Image.fromarray(RGB)
    image.save(name := f"a.{suffix}", exif=create_exif(orientation))
    image.getexif()[274] = orientation
    expected = ImageOps.exif_transpose(image)
    assert compute_mean_error(read_image(name), expected) < 5
    stored = read_stored_image(name)
    assert stored.orientation == images.read_orientation(name) == orientation
    assert compute_mean_error(stored.samples, RGB) < 5
    if suffix != "jpg":
        save_frames(name, FRAMES[::-1], exif=create_exif(orientation))
        assert compute_mean_error(list(read_frames(name))[2], expected) < 5


@pytest.mark.parametrize("exif_orientation", [None, 1, 3])
def test_xmp_orientation_of_jpeg_is_ignored(exif_orientation):
    xmp = (
        b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF><rdf:Description tiff:Orientation="6"/>'
        b"</rdf:RDF></x:xmpmeta>"
    )
    exif = create_exif(exif_orientation) if exif_orientation else b""
    Image.fromarray(RGB).save("a.jpg", xmp=xmp, exif=exif)
    assert compute_mean_error(read_image("a.jpg"), cv2.imread("a.jpg", cv2.IMREAD_COLOR_RGB)) < 0.6


@pytest.mark.parametrize("exif", [create_exif(0), create_exif(9), b"Exif\0\0malformed"])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_invalid_orientation_is_ignored_or_reported(suffix, exif):
    Image.fromarray(RGB).save(name := f"a.{suffix}", exif=exif)
    if suffix == "png" and isinstance(exif, bytes):
        with pytest.raises(InputError, match="its EXIF data is malformed"):
            read_image(name)
    else:
        assert compute_mean_error(read_image(name), RGB) < 5


def test_thumbnails_and_default_images_are_not_frames():
    with tifffile.TiffWriter("a.tif") as writer:
        writer.write(RGB)
        writer.write(RGB[::2, ::2], subfiletype=1)
    save_frames("a.jpg", [RGB, RGB[::2, ::2]], format="MPO")
    assert compute_mean_error([read_image("a.tif"), read_image("a.jpg")], [RGB, RGB]) < 3
    save_frames("a.png", default_image=True)
    np.testing.assert_array_equal(list(read_frames("a.png")), FRAMES[1:])


def test_concatenated_pnm_images_are_frames():
    content = b"".join(b"P6 48 32 255\n" + frame.tobytes() for frame in FRAMES)
    Path("a.ppm").write_bytes(content)
    np.testing.assert_array_equal(list(read_frames("a.ppm")), FRAMES)
    Path("a.ppm").write_bytes(content[: len(content) // 2])
    with pytest.raises(InputError, match="frame 1 is truncated"):
        list(read_frames("a.ppm"))


@pytest.mark.parametrize("suffix", ["png", "webp", "avif"])
def test_partial_animation_frames_are_composited(suffix):
    frames = np.stack(3 * [np.dstack([RGB, np.full(GREY.shape, 255, np.uint8)])])
    frames[1, 4:8, 4:8, :3], frames[2, 20:28, 30:40, :3] = 255, 0
    save_frames(name := f"a.{suffix}", frames, lossless=True, quality=100, subsampling="4:4:4")
    tolerance = 3 if suffix == "avif" else 0
    np.testing.assert_allclose(list(read_frames(name)), frames[..., :3], atol=tolerance)


@pytest.mark.parametrize("suffix", ["tif", "png", "webp", "avif"])
def test_read_image_rejects_several_frames(suffix):
    save_frames(name := f"a.{suffix}")
    with pytest.raises(InputError, match=f"{name}: has 3 frames, but one image is expected"):
        read_image(name)


@pytest.mark.parametrize("open_frames", [open_frame_sequence, open_independent_frames])
def test_directory_includes_every_frame_of_each_file(open_frames):
    Path("frames").mkdir()
    save_frames("frames/a.tif")
    Image.fromarray(RGB).save("frames/b.png")
    Path("frames/c.png").touch()
    source, frames = open_frames(["frames"]), []
    with pytest.raises(InputError, match=r"c\.png: the file is empty"):
        frames.extend(source.frames)
    assert source.names == ["a_000000", "a_000001", "a_000002", "b", "c"]
    np.testing.assert_array_equal([frame.image for frame in frames], [*FRAMES, RGB])


@pytest.mark.parametrize("suffix", sorted(images.IMAGE_SUFFIXES - {".pgm"}))
def test_every_truncated_image_is_rejected(suffix):
    Image.fromarray(RGB).save(name := f"a{suffix}")
    content = Path(name).read_bytes()
    for length in [*range(1, len(content) - 8, len(content) // 20), len(content) - 8]:
        Path(name).write_bytes(content[:length])
        with pytest.raises(InputError, match=f"^{name}: truncated"):
            read_image(name)


@pytest.mark.parametrize("suffix", ["tif", "png", "webp", "avif"])
def test_every_truncated_multi_frame_file_is_rejected_after_intact_frames(suffix):
    save_frames(name := f"a.{suffix}", compression="tiff_lzw")  # Each header follows its pixels.
    content, expected = Path(name).read_bytes(), list(read_frames(name))
    for length in range(1, len(content) - 32, len(content) // 20):
        Path(name).write_bytes(content[:length])
        frames = []
        with pytest.raises(InputError, match=f"^{name}: .*truncated"):
            frames.extend(read_frames(name))
        np.testing.assert_array_equal(frames, expected[: len(frames)])


def test_harmless_jpeg_warning_is_ignored_and_hides_no_truncation():
    content = images.encode_image(RGB, ".jpg").replace(b"\xff\xdb", b"\0\1\xff\xdb", 1)
    Path("a.jpg").write_bytes(content)
    assert compute_mean_error(read_image("a.jpg"), RGB) < 3
    Path("a.jpg").write_bytes(content[:-100])
    with pytest.raises(InputError, match="truncated"):
        read_image("a.jpg")


@pytest.mark.parametrize("offset", [33, -12], ids=["before_pixels", "after_pixels"])
@pytest.mark.parametrize(
    ("chunk", "expected"),
    [
        (b"zTXtComment\0\0" + zlib.compress(bytes(2**21)), RGB),
        (b"eXIf" + create_exif(3).tobytes()[6:], RGB[::-1, ::-1]),
    ],
    ids=["large_text", "exif"],
)
def test_png_metadata_may_precede_or_follow_pixels(chunk, expected, offset):
    Path("a.png").write_bytes(insert_png_chunk(images.encode_image(RGB), chunk, offset))
    np.testing.assert_array_equal(read_image("a.png"), expected)


@pytest.mark.parametrize("convert_path", [str, PurePath])
def test_functions_accept_any_path_type_and_non_utf8_names(convert_path):
    paths = [convert_path(os.fsdecode(b"frames/\xff%d.png" % index)) for index in range(2)]
    for path in paths:
        images.write_image(path, RGB)
    assert images.list_images(convert_path("frames")) == list(map(Path, paths))
    for source in (open_frame_sequence(paths), open_independent_frames(paths)):
        np.testing.assert_array_equal([frame.image for frame in source.frames], [RGB, RGB])


def test_load_textures_uses_every_frame_and_rejects_values_out_of_range():
    save_frames("a.tif", [frame[:, :32] for frame in FRAMES])
    textures = load_textures(PurePath(), size=32, built_in=0)
    np.testing.assert_array_equal(textures, np.stack(FRAMES)[:, :, :32])
    tifffile.imwrite("b.tif", RGB.astype(np.float32), photometric="rgb")
    with pytest.raises(InputError, match=r"b\.tif: has float32 values from 0 to 255"):
        load_textures(".", size=32, built_in=0)


def insert_png_chunk(content, chunk, offset=33):
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return content[:offset] + chunk + content[offset:]


def test_animated_png_may_begin_with_large_metadata():
    save_frames("a.png")
    Path("a.png").write_bytes(
        insert_png_chunk(Path("a.png").read_bytes(), b"tEXta\0" + 9000 * b"x")
    )
    assert images.count_frames("a.png") == 3
    np.testing.assert_array_equal(list(read_frames("a.png")), FRAMES)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".bmp"])
def test_trailing_data_is_ignored(suffix):
    Path(name := f"a{suffix}").write_bytes(content := images.encode_image(RGB, suffix))
    expected = read_image(name)
    Path(name).write_bytes(content + images.encode_image(RGB[::2], suffix) + b"\0\0\0\x18ftypmp42")
    assert images.count_frames(name) == 1
    np.testing.assert_array_equal(read_image(name), expected)


@pytest.mark.parametrize("name", ["a%d.jpg", "pipe:a.png", "concat:a.ppm", "file:a?b.bmp"])
def test_file_name_selects_no_protocol_or_pattern(name):
    images.write_image(name, RGB)
    images.write_image("a1.jpg", 255 - RGB)
    assert compute_mean_error(read_image(name), RGB) < 3


def test_load_textures_reads_photographs_without_av(monkeypatch):
    Image.fromarray(RGB[:, :32]).save("a.jpg", exif=create_exif(6))
    cv2.imwrite("b.png", quantize(GREY[:, :32], 65535))
    Image.fromarray(RGB[:, :32]).save("c.tif")
    expected = [255 * to_unit_range(read_image(name)) for name in ("a.jpg", "b.png", "c.tif")]
    monkeypatch.setitem(sys.modules, "av", None)
    assert compute_mean_error(load_textures(".", size=32, built_in=1)[:3], expected) < 0.6
    with pytest.raises(MissingLibraryError, match="reading an image requires av"):
        read_image("a.jpg")


def test_binary_pnm_may_end_with_a_newline():
    Path("a.ppm").write_bytes(images.encode_image(RGB, ".ppm") + b"\n")
    np.testing.assert_array_equal(read_image("a.ppm"), RGB)


def test_progressive_jpeg_truncated_between_scans_is_rejected():
    Image.fromarray(RGB).save("a.jpg", progressive=True)
    content = Path("a.jpg").read_bytes()
    for length in range(content.rindex(b"\xff\xc4"), content.rindex(b"\xff\xda") + 12):
        Path("a.jpg").write_bytes(content[:length])
        with pytest.raises(InputError, match="truncated"):
            read_image("a.jpg")


@pytest.mark.parametrize("width", [47, 48])
def test_10_bit_subsampled_avif_matches_libavif(width):
    samples = quantize(COLOUR[:, :width], 1023)
    content = imagecodecs.avif_encode(samples, 90, bitspersample=10, pixelformat="yuv420", speed=10)
    Path("a.avif").write_bytes(content)
    expected = imagecodecs.avif_decode(content) / 1023
    assert compute_mean_error(to_unit_range(read_image("a.avif")), expected) < 2 / 255


def test_tiled_avif_is_assembled_and_oriented():
    Path("a.avif").write_bytes(base64.b64decode(TILED_AVIF))
    expected = np.rot90(np.array([[40, 220]]).repeat(64, 0).repeat(64, 1))
    np.testing.assert_allclose(read_image("a.avif")[..., 0], expected, atol=2)
    assert (images.count_frames("a.avif"), images.read_orientation("a.avif")) == (1, 8)
