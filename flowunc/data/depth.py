"""The files that RGB-D sensors and renderers write: depth maps and pinhole intrinsics."""

import itertools
import json
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from flowunc.data import arrays
from flowunc.data.formats import MAP_SUFFIXES, read_map
from flowunc.data.images import read_stored_image
from flowunc.errors import InputError, prefix_errors, wrap_parse_errors
from flowunc.filesystem import as_path, read_bytes
from flowunc.ops.camera import INTRINSICS_FORMATS, check_intrinsics, unpack_intrinsics

_DEPTH_IMAGE_SUFFIXES = (".png", ".pgm", ".tif", ".tiff")
DEPTH_SUFFIXES = frozenset((*MAP_SUFFIXES, *_DEPTH_IMAGE_SUFFIXES))
INTRINSICS_SUFFIXES = (".txt", ".npy", ".json", ".csv")
# A larger ratio to the depth of the nearest surfaces indicates a renderer's sky.
_MAX_DEPTH_RATIO = 1000
_NOT_DEPTH_KEY = re.compile(r"(?i)disp|inv|distance(?!_to_image_plane)|range|uncertain|error|conf")

_PARAMETER_NAMES = "fx", "fy", "cx", "cy"
_SIZE_NAMES = "height", "width"
_NAME_ALIASES = {"ppx": "cx", "ppy": "cy", "fu": "fx", "fv": "fy", "cu": "cx", "cv": "cy"}
_NAME_ALIASES |= {"u0": "cx", "v0": "cy", "flx": "fx", "fly": "fy"}
# Qualifiers of the colour camera's parameters. Others, such as the "_d" of "fx_d", are retained.
_NAME_QUALIFIERS = re.compile(r"rgb|colou?r|camera|image|(?<=_)px$|[-_.]")
_MATRIX_KEYS = "k", "camk", "matrix", "intrinsicmatrix", "intrinsics"
_UNITS_AND_TYPES = re.compile(r"px|pixels?|dtype|(\w+\.)?(array|tensor|float\d*)")
_THOUSANDS_SPACE = re.compile(r"(?<![\d.,])([1-9]\d?)[\xa0\u202f'](?=\d{3}(?!\d))")
_THOUSANDS_SEPARATOR = re.compile(r"(?<![\d.,])([1-9]\d?)[,.](?=\d{3}[.,]\d)")
_NUMBER = re.compile(r"([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf))(?:px|f)?")

type _Row = list[str | float]  # The words and numbers of one line.


def read_depth(path: str | os.PathLike) -> np.ndarray:
    """Reads an upright float32 (H, W) depth map in the file's unit, with zero at invalid pixels.

    A depth is invalid if it is masked, transparent, not positive, not finite, 65535 in 16 bits, or
    a renderer's sky.
    """
    path = as_path(path)
    stored, depth = _read_depth_values(path)
    if stored.dtype.kind == "u" and stored.dtype.itemsize == 2:
        depth = np.where(depth == 65535, 0, depth)
    valid = np.isfinite(depth) & (depth > 0)
    # A single negative value is a marker of invalid depth.
    if not valid.any() and len(np.unique(depth[depth < 0])) > 1:
        raise InputError(
            f"{path}: has only negative depth, as in OpenGL's axes; negate it, so that it "
            "increases away from the camera"
        )
    if valid.any() and depth[valid].max() / _MAX_DEPTH_RATIO > depth[valid].min():
        valid &= depth / _MAX_DEPTH_RATIO <= np.quantile(depth[valid], 0.01)
    return np.where(valid, depth, 0).astype(np.float32)


def _read_depth_values(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Returns the stored array, and its float32 (H, W) form with NaN at masked pixels."""
    suffix = path.suffix.lower()
    if suffix in _DEPTH_IMAGE_SUFFIXES:
        image = read_stored_image(path)
        stored = image.samples
        is_colour = stored.shape[-1] >= 3 and (np.ptp(stored[..., :3], axis=2) > 0).any()
        if stored.dtype.itemsize == 1 or is_colour:
            raise InputError(
                f"{path}: is in colour or has 8 bits, so it is only a visualization of depth; save "
                "the sensor's values as a greyscale 16-bit PNG or as .npy"
            )
        return stored, arrays.convert_scalar_image(path, image)
    if suffix == ".npz":
        archive = arrays.NpzArchive(path)
        if _NOT_DEPTH_KEY.search(key := archive.find_key(("depth",), rank=2)):
            raise InputError(
                f"{path}: has the array {key!r}; expected 'depth', along the optical axis"
            )
        stored = archive[key]
        return stored, archive.mask_field(key, arrays.convert_to_plane(path, stored))
    stored = arrays.read_npy(path) if suffix == ".npy" else read_map(path)
    return stored, arrays.convert_to_plane(path, stored)


def read_intrinsics(
    path: str | os.PathLike, image_shape: tuple[int, ...] | None = None
) -> np.ndarray:
    """Reads (fx, fy, cx, cy) from .npy, JSON, or text with optional titles, names and units.

    If the file states a width and a height, they must equal those of the (H, W) `image_shape`.
    """
    path = as_path(path)
    if path.suffix.lower() == ".npy":
        return parse_intrinsics(arrays.read_npy(path), str(path))
    content = read_bytes(path)
    with wrap_parse_errors(path, f"must contain {INTRINSICS_FORMATS}"):
        # Names and numbers are ASCII, so the code page of a title is irrelevant.
        text = content.decode(json.detect_encoding(content), errors="replace")
        named_values, values = (_parse_json if path.suffix.lower() == ".json" else _parse_text)(
            text
        )
        stated_shape = tuple(float(named_values[x]) for x in _SIZE_NAMES if named_values.get(x))
    if image_shape and len(stated_shape) == 2 and stated_shape != image_shape:
        raise InputError(
            f"{path}: is for images of {stated_shape[1]:g}x{stated_shape[0]:g}, but the image is "
            f"{image_shape[1]}x{image_shape[0]}; scale the intrinsics, the width and the height"
        )
    return parse_intrinsics(values, str(path))


def parse_intrinsics(values: Any, source_name: str) -> np.ndarray:
    """Returns validated (fx, fy, cx, cy) from those four numbers, or a 3x3 or 4x4 camera matrix."""
    with wrap_parse_errors(source_name, f"must contain only {INTRINSICS_FORMATS}"):
        numbers = np.asarray(values, np.float64).ravel()
    if numbers.size == 4 and math.inf > numbers[0] / 1.4 > numbers[1] > 0:
        raise InputError(
            f"{source_name}: fx is {numbers[0]:g} but fy is {numbers[1]:g}. The order is fx fy cx "
            "cy; for pixels with that aspect ratio, use a 3x3 camera matrix"
        )
    if (unpacked := _unpack_matrix(numbers)) is not None:
        numbers = np.array(unpacked)
    if numbers.size != 4 or not np.isfinite(numbers).all() or numbers[:2].min() <= 0:
        text = np.array2string(numbers, threshold=16, max_line_width=999, suppress_small=True)
        raise InputError(
            f"{source_name}: must contain {INTRINSICS_FORMATS}, with positive fx and fy, got {text}"
        )
    return numbers


def rescale_intrinsics(
    intrinsics: np.ndarray,
    image_shape: tuple[int, ...],
    depth_shape: tuple[int, ...],
    source_name: str,
) -> np.ndarray:
    """Converts an image's intrinsics to a depth map's, for the same view. Shapes are (H, W)."""
    with prefix_errors(source_name):
        check_intrinsics(intrinsics, image_shape)
    size, scale = np.array(image_shape[::-1]), np.divide(depth_shape, image_shape)[::-1]
    centre = intrinsics[2:] / size
    if centre.max() > 1 or centre.min() < 0 or centre.max() < 0.3 or centre.min() > 0.7:
        raise InputError(
            f"{source_name}: the principal point ({intrinsics[2]:g}, {intrinsics[3]:g}) is far "
            f"from the centre of an image of {size[0]}x{size[1]}; expected {INTRINSICS_FORMATS}"
        )
    return np.concatenate([intrinsics[:2] * scale, (intrinsics[2:] + 0.5) * scale - 0.5])


def _unpack_matrix(numbers: Any) -> tuple[float, ...] | None:
    """Returns (fx, fy, cx, cy) if the flat `numbers` are a 3x3 or 4x4 camera matrix."""
    if len(numbers) not in (9, 16):
        return None
    intrinsics, is_well_formed = unpack_intrinsics(
        np.reshape(numbers, (math.isqrt(len(numbers)), -1))
    )
    return tuple(intrinsics.tolist()) if is_well_formed else None


def _normalize_name(name: str) -> str:
    """Maps spellings such as "f_x", "fx_rgb" and "Camera.fx" to "fx"."""
    name = _NAME_QUALIFIERS.sub("", name.lower())
    return _NAME_ALIASES.get(name, name)


def _collect_named_values(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    named_values: dict[str, Any] = {}
    for name, value in pairs:
        if named_values.setdefault(name, value) is not value and (
            name in _PARAMETER_NAMES and named_values[name] != value
        ):
            raise ValueError(f"it has {name} twice: {named_values[name]} and {value}")
    return named_values


def _parse_json(text: str) -> tuple[dict[str, Any], Any]:
    """Returns the values by normalized name, and the four numbers or the camera matrix."""
    stored = json.loads(
        text,
        object_pairs_hook=lambda pairs: _collect_named_values(
            (_normalize_name(key.strip()), value) for key, value in pairs
        ),
    )
    while isinstance(stored, dict | list) and len(stored) == 1:  # A wrapper around one camera.
        [stored] = stored.values() if isinstance(stored, dict) else stored
    if not isinstance(stored, dict):
        return {}, stored
    if "fx" not in stored and (keys := [key for key in _MATRIX_KEYS if key in stored]):
        return stored, stored[keys[0]]
    return stored, [stored[name] for name in _PARAMETER_NAMES]


def _parse_text(text: str) -> tuple[dict[str, Any], Any]:
    """As `_parse_json`. A comma between digits has the first meaning that gives a camera."""
    text = re.sub(r"(#|//|%)[^\r\n]*", "", text.lower().replace("\N{MINUS SIGN}", "-"))
    text = re.sub(r"(?<=px)[ \t]*\([^)\n]*mm\)", "", text)  # As in "520.9 px (3.6 mm)".
    text, errors = _THOUSANDS_SPACE.sub(r"\1", text), []
    for source in (text, _THOUSANDS_SEPARATOR.sub(r"\1", text)):
        for reading in (re.sub(r"(?<=\d),(?=\d)", ".", source), source):
            lines = unicodedata.normalize("NFKC", reading).splitlines()
            try:
                return _parse_rows(list(map(_split_line, lines)))
            except ValueError as error:
                errors.append(error)
    raise errors[0 if ";" in text else 1]


def _split_line(line: str) -> _Row:
    # The unnamed index column of a table's header is a word too.
    row: _Row = [""] if line.startswith((",", ";")) and "x" in line else []
    for token in re.findall(r"[^\s,;:=|\"'\[\](){}\ufffd\u200b\ufeff]+", line):
        if number := _NUMBER.fullmatch(token):
            row.append(float(number[1]))
        elif not _UNITS_AND_TYPES.fullmatch(token):
            row.append(_normalize_name(token))
    return row


def _parse_rows(rows: list[_Row]) -> tuple[dict[str, Any], Any]:
    for row in rows:
        if "mm" in row and "fx" in row and (numbers := _select_numbers(row)):
            raise ValueError(f"the focal length must be in pixels, got {numbers[0]:g} mm")
    named_values = _collect_named_values(_list_named_values(rows))
    if not named_values.keys().isdisjoint(_PARAMETER_NAMES):
        if missing_names := [name for name in _PARAMETER_NAMES if name not in named_values]:
            raise ValueError(f"it has no single value for {', '.join(missing_names)}")
        return named_values, [named_values[name] for name in _PARAMETER_NAMES]

    groups = _list_number_groups(rows)
    cameras = {_unpack_matrix(group): group for group in groups}
    cameras.pop(None, None)
    candidates = set(cameras.values()) or {group for group in groups if len(group) == 4}
    if len(candidates) != 1:
        problem = "several cameras" if candidates else "no camera"
        raise ValueError(f"it has {problem} in the {len(groups[0])} numbers {list(groups[0])}")
    values = candidates.pop()
    names = [token for row in rows for token in row if token in _PARAMETER_NAMES]
    if len(values) == 4 and set(names) == set(
        _PARAMETER_NAMES
    ):  # A header whose values are on several lines.
        return named_values, [values[names.index(name)] for name in _PARAMETER_NAMES]
    return named_values, values


def _select_numbers(row: _Row) -> tuple[float, ...]:
    return tuple(token for token in row if isinstance(token, float))


def _list_named_values(rows: list[_Row]) -> Iterator[tuple[Any, Any]]:
    """Yields each known name with the number that follows it on its line, or is in its column."""
    header: _Row = []
    header_names: _Row = []
    for previous_row, row in itertools.pairwise([[], *rows]):
        names: _Row = [token for token in row if token in (*_PARAMETER_NAMES, *_SIZE_NAMES)]
        numbers = _select_numbers(row)
        if len(row) == len(names) == 1 and previous_row and previous_row == header[-1:]:
            header = header_names = header_names + names  # A header with one name per line.
        elif row[:2] == ["fx", "fy"] and len(row) == 3 and numbers:  # As in "fx = fy = 525".
            yield from ((name, numbers[0]) for name in names)
        elif any(row) and not numbers:
            header, header_names = row if len(names) > 1 else names, names
        elif names and len(names) == len(numbers):
            yield from zip(names, numbers, strict=True)
        elif names:
            for name, value, following in zip(row, row[1:], [*row[2:], ""], strict=False):
                if name in names and isinstance(value, float) and isinstance(following, str):
                    yield name, value
        elif len(numbers) >= len(header_names) and len(row) == len(header):
            yield from (pair for pair in zip(header, row, strict=True) if pair[0] in header_names)
        elif len(row) == len(numbers) == len(header_names):
            yield from zip(header_names, numbers, strict=True)


def _list_number_groups(rows: list[_Row]) -> list[tuple[float, ...]]:
    """Returns all numbers, then those under each title, with and without the title's own."""
    blocks: list[list[_Row]] = [[[]]]
    for row in filter(None, rows):
        if isinstance(row[0], str) or (len(row) > 1 and isinstance(row[-1], str)):
            blocks.append([])
        blocks[-1].append(row)
    selections = [rows, *blocks, *(block[1:] for block in blocks)]
    return [sum(map(_select_numbers, selection), ()) for selection in selections]
