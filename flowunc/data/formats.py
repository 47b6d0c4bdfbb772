"""Reading and writing flow and uncertainty files. The suffix selects the format.

Flow is float32 (H, W, 2): (x, y) displacements in pixels, positive to the right and downwards. It
has an (H, W) validity mask, and is zero at invalid pixels.
"""

import functools
import io
import os
import struct
from collections.abc import Callable, Collection
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike

from flowunc.data import arrays
from flowunc.data.images import read_stored_image
from flowunc.data.labels import convert_mask, convert_to_float32
from flowunc.errors import InputError, require_library
from flowunc.filesystem import as_path, read_bytes, write_bytes
from flowunc.limits import UNKNOWN_FLOW
from flowunc.ops.numerics import compute_valid_flow_mask

MAP_SUFFIXES = (".npy", ".npz", ".pfm", ".png")
MAP_KEYS = "expected_error", "uncertainty"  # Of an .npz file, in order of preference.
KITTI_MAX_FLOW = (2**15 - 1) / 64  # The largest magnitude in a KITTI PNG, in pixels.


def read_flow(
    path: str | os.PathLike, *, ignore: Collection[str] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Reads a flow file and its validity mask.

    Args:
        path: a .flo, .png (KITTI), .pfm, .flo5, .npy or .npz file. An .npz or .flo5 file may have a
            mask named "valid", "valid_mask" or "mask", which is positive at valid pixels.
        ignore: the names of further arrays in such a file that are not masks.

    Returns:
        flow: (H, W, 2) float32 displacements in pixels, and zero where invalid.
        valid: (H, W) bool. NaN, infinity and each format's sentinel value are invalid.

    Raises:
        InputError: if the file is missing, malformed or too large, or has an unused array of
            the flow's size.
    """
    path = as_path(path)
    read, _ = _get_format(path)
    if isinstance(stored := read(path), arrays.Archive):
        key = stored.find_key(("flow",), rank=3)
        flow = stored.mask_field(key, _convert_to_flow(path, stored[key]), ignore)
    else:
        flow = _convert_to_flow(path, stored)
    valid = compute_valid_flow_mask(flow)
    if not valid.all():
        flow[~valid] = 0
    return flow, valid


def write_flow(path: str | os.PathLike, flow: ArrayLike, valid: ArrayLike | None = None) -> None:
    """Writes a flow file atomically.

    Args:
        path: a .flo, .png (KITTI), .pfm, .flo5, .npy or .npz file.
        flow: (H, W, 2) displacements in pixels. Non-finite vectors are written as invalid.
        valid: (H, W) mask, zero at invalid pixels.

    Raises:
        InputError: if the suffix or a shape is invalid, or the flow exceeds a KITTI PNG's range.
    """
    path, flow = as_path(path), convert_to_float32(flow).copy()
    _, encode = _get_format(path)
    if flow.ndim != 3 or flow.shape[-1] != 2 or not flow.size:
        raise InputError(f"{path}: `flow` must have shape (H, W, 2), got {flow.shape}")
    valid_mask = compute_valid_flow_mask(flow)
    if valid is not None:
        valid_mask &= convert_mask(valid, valid_mask.shape, f"{path}: `valid`")
    flow[~valid_mask] = np.nan
    try:
        content = encode(flow)
    except OverflowError as error:
        raise InputError(f"{path}: {error}") from None
    write_bytes(path, content)


def read_map(path: str | os.PathLike) -> np.ndarray:
    """Reads a scalar map, such as an uncertainty.

    Args:
        path: a .npy, .npz, .pfm or greyscale .png file. From an .npz, the array is
            "expected_error", "uncertainty", or else the only 2-D one.

    Returns:
        (H, W) float32 values as stored, including NaN. A PNG's EXIF orientation is applied, and
        its transparent pixels are NaN.

    Raises:
        InputError: if the file is missing or malformed, or has several values per pixel.
    """
    path = as_path(path)
    match path.suffix.lower():
        case ".npy":
            values = arrays.read_npy(path)
        case ".npz":
            archive = arrays.NpzArchive(path)
            values = archive[archive.find_key(MAP_KEYS, rank=2)]
        case ".pfm":
            values = arrays.extract_grey_channel(path, arrays.read_pfm(path))
        case ".png":
            values = arrays.convert_scalar_image(path, read_stored_image(path))
        case _:
            raise InputError(f"{path}: a map's suffix must be one of {', '.join(MAP_SUFFIXES)}")
    return arrays.convert_to_plane(path, values)


def _convert_to_flow(path: Path, stored: np.ndarray) -> np.ndarray:
    """Returns a float32 (H, W, 2) copy."""
    flow = arrays.move_channels_last(stored, 2)
    if flow.ndim != 3 or flow.shape[-1] != 2:
        raise InputError(
            f"{path}: has shape {stored.shape}; expected flow of (H, W, 2) or (2, H, W)"
        )
    if flow.dtype.kind in "bu":
        raise InputError(f"{path}: flow must have a signed dtype, got {flow.dtype}")
    with np.errstate(over="ignore"):  # A float64 that overflows float32 is invalid in any case.
        return np.array(flow, np.float32, order="C")


def _read_flo(path: Path) -> np.ndarray:
    content = read_bytes(path)
    if len(content) < 12 or not content.startswith(b"PIEH"):
        raise InputError(f"{path}: not a .flo file, which starts with PIEH and its size")
    width, height = struct.unpack_from("<ii", content, 4)
    arrays.check_header_shape(path, (height, width, 2), 4, len(content) - 12)
    return np.frombuffer(content, "<f4", offset=12).reshape(height, width, 2)


def _encode_flo(flow: np.ndarray) -> bytes:
    header = struct.pack("<4sii", b"PIEH", flow.shape[1], flow.shape[0])
    return header + np.nan_to_num(flow, nan=10 * UNKNOWN_FLOW).astype("<f4").tobytes()


def _read_kitti(path: Path) -> np.ndarray:
    image = arrays.read_vector_image(path)
    if image.dtype != np.uint16 or image.shape[-1] != 3:
        raise InputError(
            f"{path}: has {image.shape[-1]} channel(s) of {image.dtype}, but KITTI flow has 3 of "
            "uint16; a colour visualization of flow does not contain its values"
        )
    mask = image[..., 2]
    if ((mask != 0) & (mask != mask.max())).any():
        raise InputError(f"{path}: blue is not a mask, as in KITTI flow; are red and blue swapped?")
    flow = (image[..., :2].astype(np.float32) - 2**15) / 64
    return np.where((mask > 0)[..., None], flow, np.float32("nan"))


def _encode_kitti(flow: np.ndarray) -> bytes:
    levels = np.rint(np.nan_to_num(flow) * 64) + 2**15
    if levels.min() < 0 or levels.max() >= 2**16:
        raise OverflowError(
            f"the flow spans {np.nanmin(flow):g} to {np.nanmax(flow):g} px, but a KITTI PNG's "
            "range is -512 to 511.98; use .flo"
        )
    image = np.stack([compute_valid_flow_mask(flow), levels[..., 1], levels[..., 0]], -1).astype(
        np.uint16
    )
    return cv2.imencode(".png", image)[1].tobytes()


def _read_pfm(path: Path) -> np.ndarray:
    image = arrays.read_pfm(path)
    if image.shape[-1] != 3:
        raise InputError(f"{path}: has one channel, as a disparity does; flow in PFM has three")
    third_channel = image[..., 2]
    if np.fmin.reduce(third_channel, None) < np.fmax.reduce(third_channel, None):
        raise InputError(
            f"{path}: its third channel would be ignored, but is not constant. If it is a mask, "
            "store NaN flow at invalid pixels, and zeros in that channel"
        )
    return image[..., :2]


def _encode_pfm(flow: np.ndarray) -> bytes:
    header = f"PF\n{flow.shape[1]} {flow.shape[0]}\n-1.0\n".encode()
    return header + np.pad(flow[::-1], ((0, 0), (0, 0), (0, 1))).astype("<f4").tobytes()


def _encode_flo5(flow: np.ndarray) -> bytes:
    with require_library("h5py", "writing a .flo5 file"):
        import h5py

    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.create_dataset("flow", data=flow, compression="gzip", compression_opts=5)
    return buffer.getvalue()


# A reader and an encoder. The encoder's input, and the reader's output, mark invalid flow with NaN.
type _Format = tuple[Callable[[Path], np.ndarray | arrays.Archive], Callable[[np.ndarray], bytes]]
_FORMATS: dict[str, _Format] = {
    ".flo": (_read_flo, _encode_flo),
    ".png": (_read_kitti, _encode_kitti),
    ".pfm": (_read_pfm, _encode_pfm),
    ".flo5": (arrays.Hdf5Archive, _encode_flo5),
    ".npy": (arrays.read_npy, arrays.encode_npy),
    ".npz": (arrays.NpzArchive, functools.partial(arrays.encode_npz, "flow")),
}
FLOW_SUFFIXES = tuple(_FORMATS)


def _get_format(path: Path) -> _Format:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"{path}: a flow file's suffix must be one of {', '.join(FLOW_SUFFIXES)}")
    return _FORMATS[path.suffix.lower()]
