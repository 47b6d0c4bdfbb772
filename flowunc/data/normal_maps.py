"""Reading and writing surface normals. The suffix selects the format.

Normals are float32 (H, W, 3) unit vectors in the axes of `flowunc.ops.camera`. They have an (H, W)
validity mask, and are (0, 0, 1) at invalid pixels.
"""

import os
from collections.abc import Collection
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from flowunc.data import arrays
from flowunc.data.images import encode_image, to_unit_range
from flowunc.data.labels import compute_vector_lengths, convert_mask, convert_to_float32
from flowunc.errors import InputError
from flowunc.filesystem import as_path, write_bytes
from flowunc.ops.camera import AXIS_MULTIPLIERS, Axes, convert_normals

NORMALS_SUFFIXES = (".png", ".npy", ".npz")


def read_normals(
    path: str | os.PathLike,
    *,
    axes: Axes = "flowunc",
    check: bool = True,
    ignore: Collection[str] = (),
) -> tuple[np.ndarray, np.ndarray]:
    """Reads a normal map and its validity mask.

    Args:
        path: a .png, .npy or .npz file. An .npz file may have a mask, as for `read_flow`.
        axes: the file's axis convention: "flowunc", "opencv" or "opengl".
        check: whether to reject a file whose vectors mostly are not of unit length, or belong to
            surfaces that face away from the camera.
        ignore: the names of further arrays in an .npz file that are not masks.

    Returns:
        normals: (H, W, 3) float32 unit vectors in flowunc's axes, and (0, 0, 1) where invalid.
        valid: (H, W) bool. Black, transparent, NaN and vectors far from unit length are invalid.

    Raises:
        InputError: if the file is missing or malformed, has an unused array of the map's size,
            `axes` is invalid, or the check fails.
    """
    _check_options(path := as_path(path), axes)
    vectors = convert_normals(_read_vectors(path, ignore), source=axes)
    lengths = compute_vector_lengths(vectors)
    if check and not _is_mostly_unit_length(lengths):
        raise InputError(
            f"{path}: does not contain unit vectors. A normal map has floats in -1..1, or integers "
            "v that encode 2 v / 255 - 1 (65535 in 16 bits)"
        )
    valid = np.abs(lengths - 1) < 0.5
    vectors /= np.where(valid, lengths, 1)[..., None]
    vectors[~valid] = 0, 0, 1
    if check and vectors[..., 2][valid].sum() < -0.3 * valid.sum():
        raise InputError(
            f"{path}: read as {axes!r}, its surfaces would be seen from behind. A facing wall is "
            "(0, 0, -1) in the axes 'opencv', and (0, 0, 1) in 'flowunc' and 'opengl'"
        )
    return vectors, valid


def write_normals(
    path: str | os.PathLike,
    normals: ArrayLike,
    valid: ArrayLike | None = None,
    *,
    axes: Axes = "flowunc",
) -> None:
    """Writes a normal map atomically.

    Args:
        path: a .png (16 bits), .npy or .npz file.
        normals: (H, W, 3) vectors in flowunc's axes. They are normalized, and zero or non-finite
            ones are written as invalid.
        valid: (H, W) mask, zero at invalid pixels.
        axes: the file's axis convention: "flowunc", "opencv" or "opengl".

    Raises:
        InputError: if the suffix, `axes` or a shape is invalid.
    """
    _check_options(path := as_path(path), axes)
    normals = convert_to_float32(normals)
    if normals.ndim != 3 or normals.shape[-1] != 3 or not normals.size:
        raise InputError(f"{path}: `normals` must have shape (H, W, 3), got {normals.shape}")
    lengths = compute_vector_lengths(normals)
    valid_mask = np.isfinite(lengths) & (lengths > 0)
    if valid is not None:
        valid_mask &= convert_mask(valid, valid_mask.shape, f"{path}: `valid`")
    normals = convert_normals(normals, target=axes)
    normals /= np.where(valid_mask, lengths, np.float32("nan"))[..., None]
    if path.suffix.lower() == ".png":
        normals[~valid_mask] = -1
        content = encode_image((normals * 32767.5 + 32768).astype(np.uint16))
    elif path.suffix.lower() == ".npy":
        content = arrays.encode_npy(normals)
    else:
        content = arrays.encode_npz("normals", normals)
    write_bytes(path, content)


def is_normal_map(path: Path) -> bool:
    try:
        suffix = path.suffix.lower()
        ignore = arrays.NpzArchive(path).shapes if suffix == ".npz" else ()
        return suffix in NORMALS_SUFFIXES and _is_mostly_unit_length(
            compute_vector_lengths(_read_vectors(path, ignore))
        )
    except InputError:
        return False


def _is_mostly_unit_length(lengths: np.ndarray) -> bool:
    """Ignores short vectors: many tools mark a missing normal with zeros or mid grey."""
    return bool((np.abs(lengths - 1) < 0.05).sum() >= 0.6 * (lengths > 0.1).sum())


def _check_options(path: Path, axes: str) -> None:
    if path.suffix.lower() not in NORMALS_SUFFIXES:
        raise InputError(
            f"{path}: a normal map's suffix must be one of {', '.join(NORMALS_SUFFIXES)}"
        )
    if axes not in AXIS_MULTIPLIERS:
        raise InputError(f"`axes` must be one of {', '.join(AXIS_MULTIPLIERS)}, got {axes!r}")


def _read_vectors(path: Path, ignore: Collection[str]) -> np.ndarray:
    """Returns float32 (H, W, 3), with NaN where the file marks a pixel as invalid."""
    if path.suffix.lower() == ".npy":
        return _decode_vectors(path, arrays.read_npy(path))
    if path.suffix.lower() == ".npz":
        archive = arrays.NpzArchive(path)
        key = archive.find_key(("normals", "normal"), rank=3)
        return archive.mask_field(key, _decode_vectors(path, archive[key]), ignore)
    image = arrays.read_vector_image(path)
    vectors = _decode_vectors(path, image[..., :3])
    if image.shape[-1] == 4:
        vectors[image[..., 3] == 0] = np.nan
    return vectors


def _decode_vectors(path: Path, stored: np.ndarray) -> np.ndarray:
    vectors = arrays.move_channels_last(stored, 3)
    if vectors.ndim != 3 or vectors.shape[-1] != 3:
        raise InputError(f"{path}: has shape {stored.shape}; expected (H, W, 3) or (3, H, W)")
    if vectors.dtype.kind != "u":
        return convert_to_float32(vectors).copy()
    is_black = (vectors[..., 0] | vectors[..., 1] | vectors[..., 2]) == 0
    vectors = 2 * to_unit_range(np.ascontiguousarray(vectors)) - 1
    vectors[is_black] = np.nan
    return vectors
