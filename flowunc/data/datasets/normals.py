"""The examples of each normals layout: NYUv2, ScanNet, FrameNet, normal maps and RGB-D frames."""

import dataclasses
import functools
import io
import math
import pickle
import pickletools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from natsort import natsorted

from flowunc.data.datasets.base import (
    Example,
    Item,
    apply_custom_masks,
    apply_mask,
    build_normals_item,
    enter_doubled_directory,
    read_integer_image,
)
from flowunc.data.depth import (
    DEPTH_SUFFIXES,
    INTRINSICS_SUFFIXES,
    read_depth,
    read_intrinsics,
    rescale_intrinsics,
)
from flowunc.data.formats import MAP_SUFFIXES, read_map
from flowunc.data.images import IMAGE_SUFFIXES, read_orientation
from flowunc.data.labels import MASK_NAMES
from flowunc.data.normal_maps import NORMALS_SUFFIXES, read_normals
from flowunc.errors import InputError, prefix_errors, wrap_parse_errors
from flowunc.filesystem import index_files_by_stem, read_bytes, resolve_path
from flowunc.ops.camera import INTRINSICS_FORMATS, normals_from_depth

FRAMENET_SPLIT_LIST = "train_test_split.pkl"
RGBD_LAYOUT_TEXT = (
    "rgb/NAME.png and depth/NAME.png, or NAME.png and NAME_depth.png, and intrinsics.txt"
)
_SPLIT_NAMES = {"train": "train", "val": "validation", "validation": "validation", "test": "test"}
# A tag is the name of a subdirectory, or the end of a file's stem.
_IMAGE_TAGS = "rgb", "color", "colour", "image", "images", "img"
_MASK_TAGS = *MASK_NAMES, "depth_mask", "normal_mask", "normals_mask"
_INTRINSICS_TAGS = "intrinsics", "intrinsic", "intrins"
_COMMON_INTRINSICS_STEMS = (
    "intrinsics",
    "camera-intrinsics",
    "intrinsic",
    "intrinsic/intrinsic_color",
)
_MAX_TIME_OFFSET = 0.02  # Seconds between an image and its depth map, if stems are timestamps.

type _Mask = Path | np.ndarray


@dataclasses.dataclass(frozen=True)
class LabelType:
    """A type of label file. With matching colour images, it identifies a directory of frames."""

    tags: tuple[str, ...]
    suffixes: Collection[str]

    def index_files(self, root: Path) -> dict[str, Path]:
        return _index_tagged_files(root, self.tags, self.suffixes)

    def find_directories(self, root: Path) -> list[Path]:
        """Returns `root` if it has such frames, or else those of train/, val/ and test/ that do."""

        def has_frames(directory: Path) -> bool:
            return directory.is_dir() and bool(
                (labels := self.index_files(directory)) and _index_images(directory, labels)
            )

        if has_frames(root):
            return [root]
        return list(
            filter(has_frames, (enter_doubled_directory(root / name) for name in _SPLIT_NAMES))
        )

    def list_examples(
        self, root: Path, list_frames: Callable[[Path], Iterator[Example]]
    ) -> Iterator[Example]:
        """Yields `list_frames` of each such directory, whose name determines the split."""
        for directory in self.find_directories(root):
            prefix, root_name = (
                ("", resolve_path(root).name) if directory == root else (f"{directory.name}/", "")
            )
            split = _SPLIT_NAMES.get(root_name or directory.name, "train")
            for example in list_frames(directory):
                yield dataclasses.replace(example, name=prefix + example.name, split=split)


NORMAL_MAP_LABELS = LabelType(("normals", "normal", "norm"), NORMALS_SUFFIXES)
DEPTH_LABELS = LabelType(("depth", "depths"), DEPTH_SUFFIXES)


def list_custom_examples(root: Path) -> Iterator[Example]:
    """A user's normal maps, with optional masks. Their encoding and axes are checked."""
    list_frames = functools.partial(_list_normal_map_frames, is_custom=True)
    return NORMAL_MAP_LABELS.list_examples(root, list_frames)


def list_nyuv2_examples(root: Path) -> Iterator[Example]:
    return NORMAL_MAP_LABELS.list_examples(root, _list_normal_map_frames)


def list_scannet_examples(root: Path) -> Iterator[Example]:
    """DSINE's subset of ScanNet, which is a test split."""
    for scene in sorted(root.glob("scene*"), key=str):
        for example in _list_normal_map_frames(enter_doubled_directory(scene)):
            yield dataclasses.replace(example, name=f"{scene.name}/{example.name}", split="test")


def list_framenet_examples(root: Path) -> Iterator[Example]:
    """ScanNet with FrameNet's labels. Scenes that were not extracted are skipped."""
    directory = enter_doubled_directory(root / "scannet-frames")
    scenes = {path.name for path in directory.glob("scene*")}
    for split, paths in _read_split_list(root / FRAMENET_SPLIT_LIST).items():
        for path in paths:  # These are the authors' absolute paths; use the last two components.
            name = "/".join(path.split("/")[-2:]).removesuffix("-color.png")
            if name.partition("/")[0] in scenes:
                read = functools.partial(_read_framenet_frame, directory, name)
                yield Example(name, read, split=split)


def list_rgbd_examples(
    root: Path, intrinsics: np.ndarray | None = None, mask: np.ndarray | None = None, **options: Any
) -> Iterator[Example]:
    """RGB-D frames, labelled with `normals_from_depth(..., **options)`."""
    return DEPTH_LABELS.list_examples(
        root, lambda directory: _list_rgbd_frames(directory, intrinsics, mask, options)
    )


def _index_tagged_files(
    root: Path, tags: Collection[str], suffixes: Collection[str]
) -> dict[str, Path]:
    """Indexes the files that have one of `tags` by their stem without the tag."""
    tag_pattern = re.compile(rf"(?i)[-_.]({'|'.join(tags)})$")
    paths: list[Path] = []
    for path in root.glob("[!.]*"):
        if path.name.lower() in tags and path.is_dir():
            paths += [*path.glob("[!.]*"), *path.glob(f"{path.name}/[!.]*")]
        elif tag_pattern.search(path.stem):
            paths.append(path)
    return index_files_by_stem(
        sorted(paths), suffixes, get_stem=lambda path: tag_pattern.sub("", path.stem)
    )


def _index_images(root: Path, label_stems: Collection[str]) -> dict[str, Path]:
    """Indexes the tagged colour images or, if there are none, those with a label's stem."""
    untagged_paths = sorted(path for path in root.glob("[!.]*") if path.stem in label_stems)
    tagged_images = _index_tagged_files(root, _IMAGE_TAGS, IMAGE_SUFFIXES)
    return tagged_images or index_files_by_stem(untagged_paths, IMAGE_SUFFIXES)


def _list_frame_masks(
    root: Path, names: Iterable[str], common_mask: _Mask | None = None
) -> dict[str, tuple[_Mask, ...]]:
    """Returns each frame's own masks, if any, and `common_mask` or else `mask.png`."""
    local_masks = [_index_tagged_files(root, [tag], MAP_SUFFIXES) for tag in _MASK_TAGS]
    common_mask = _find_first_file(root, ["mask.png"]) if common_mask is None else common_mask
    common_masks = () if common_mask is None else (common_mask,)
    return {
        name: (*(index[name] for index in local_masks if name in index), *common_masks)
        for name in names
    }


def _list_normal_map_frames(directory: Path, is_custom: bool = False) -> Iterator[Example]:
    labels = NORMAL_MAP_LABELS.index_files(directory)
    images = _index_images(directory, labels)
    masks = _list_frame_masks(directory, labels) if is_custom else {}
    for name in natsorted(labels):
        if name not in images:
            raise InputError(f"{labels[name]}: no colour image matches its name")
        read = functools.partial(
            _read_normal_map_frame, images[name], labels[name], masks.get(name, ()), is_custom
        )
        yield Example(name, read)


def _read_normal_map_frame(
    image_path: Path, label_path: Path, masks: tuple[_Mask, ...], check: bool = False
) -> Item:
    image = _read_labelled_image(image_path, label_path, masks)
    normals, valid = read_normals(label_path, check=check)
    _check_aspect_ratio(image_path, image.shape, label_path, valid.shape)
    return apply_custom_masks(build_normals_item(image, normals, valid), masks, valid.shape)


def _read_labelled_image(path: Path, label_path: Path, masks: tuple[_Mask, ...]) -> np.ndarray:
    mask_paths = (mask for mask in masks if not isinstance(mask, np.ndarray))
    return read_integer_image(path, [label_path, *mask_paths])


def _read_framenet_frame(directory: Path, name: str) -> Item:
    image_path, label_path, mask_path = (
        directory / f"{name}-{tag}.png" for tag in ("color", "normal", "orient-mask")
    )
    item = _read_normal_map_frame(image_path, label_path, ())
    return apply_mask(item, read_map(mask_path), f"{mask_path}:")


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds only containers, strings and numbers: with no class or function, no code can run."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it references {module}.{name}, which is never loaded")


def _read_split_list(path: Path) -> dict[str, list[str]]:
    """Returns the paths of each split's colour images."""
    content = read_bytes(path)
    with wrap_parse_errors(path, "not FrameNet's lists of paths"):
        # The unpickler would allocate memory for any length or memo index in the file.
        for opcode, argument, _ in pickletools.genops(content):
            if "PUT" in opcode.name and int(argument or 0) > len(content):
                raise ValueError(f"it declares {argument} objects")
        stored = _RestrictedUnpickler(io.BytesIO(content)).load()
        return {
            _SPLIT_NAMES[split]: [str.strip(image_path) for image_path in stored[split][0]]
            for split in stored
            if split in _SPLIT_NAMES
        }


@dataclasses.dataclass(frozen=True)
class _RgbdReader:
    """Reads one RGB-D frame when called. The depth map may differ from the image in resolution."""

    image: Path
    depth: Path
    intrinsics: Path | np.ndarray
    masks: tuple[_Mask, ...]
    options: Mapping[str, Any]

    def __call__(self) -> Item:
        image = _read_labelled_image(self.image, self.depth, self.masks)
        depth = read_depth(self.depth)
        _check_aspect_ratio(self.image, image.shape, self.depth, depth.shape)
        if isinstance(self.intrinsics, np.ndarray):
            intrinsics, source_name = self.intrinsics, "`intrinsics`"
        else:
            intrinsics = read_intrinsics(self.intrinsics, image.shape[:2])
            source_name = str(self.intrinsics)
        self._check_principal_point(intrinsics[2:], np.array(image.shape[1::-1]), source_name)
        intrinsics = rescale_intrinsics(intrinsics, image.shape[:2], depth.shape, source_name)
        with prefix_errors(self.depth):
            normals, valid = normals_from_depth(depth, intrinsics, **self.options)
        return apply_custom_masks(
            build_normals_item(image, normals, valid), self.masks, valid.shape
        )

    def _check_principal_point(self, point: np.ndarray, size: np.ndarray, source_name: str) -> None:
        """Rejects intrinsics of the stored pixels, if an EXIF tag transposes them."""
        upright_offset, stored_offset = (math.dist(point, x / 2) for x in (size, size[::-1]))
        if stored_offset < upright_offset and read_orientation(self.image) >= 5:
            raise InputError(
                f"{source_name}: the principal point ({point[0]:g}, {point[1]:g}) is for an image "
                f"of {size[1]}x{size[0]}, but the EXIF orientation of {self.image} makes it "
                f"{size[0]}x{size[1]}; give the intrinsics of the upright image"
            )


def _list_rgbd_frames(
    root: Path, intrinsics: np.ndarray | None, mask: np.ndarray | None, options: Mapping[str, Any]
) -> Iterator[Example]:
    depths = DEPTH_LABELS.index_files(root)
    images = _index_images(root, depths)
    if depths.keys() != images.keys():
        depths = _match_by_timestamp(images, depths)
    intrinsics_paths = _index_tagged_files(root, _INTRINSICS_TAGS, INTRINSICS_SUFFIXES)
    common_intrinsics_path = _find_first_file(
        root, [stem + suffix for stem in _COMMON_INTRINSICS_STEMS for suffix in INTRINSICS_SUFFIXES]
    )
    masks = _list_frame_masks(root, depths, mask)
    for name in natsorted(depths):
        if name not in images:
            raise InputError(f"{depths[name]}: no colour image matches its name")
        frame_intrinsics = (
            intrinsics_paths.get(name, common_intrinsics_path) if intrinsics is None else intrinsics
        )
        if frame_intrinsics is None:
            raise InputError(
                f"{root}: normals from depth need the camera's intrinsics, and frame {name} has "
                f"none; put {INTRINSICS_FORMATS}, in {root / 'intrinsics.txt'}"
            )
        reader = _RgbdReader(images[name], depths[name], frame_intrinsics, masks[name], options)
        yield Example(name, reader)


def _match_by_timestamp(images: dict[str, Path], depths: dict[str, Path]) -> dict[str, Path]:
    """If stems are timestamps in seconds, as in TUM, maps each image's to the nearest depth map."""
    if not all(re.fullmatch(r"\d+\.\d+", stem) for stem in (*images, *depths)):
        return depths
    depth_stems = list(depths)
    timestamps, matches = np.array(depth_stems, np.float64), {}
    for stem in images:
        offsets = np.abs(timestamps - float(stem))
        if offsets.min() <= _MAX_TIME_OFFSET:
            matches[stem] = depths[depth_stems[offsets.argmin()]]
    return matches or depths


def _find_first_file(root: Path, filenames: list[str]) -> Path | None:
    """Searches `root`, and then its parent."""
    paths = (
        directory / name for directory in (root, resolve_path(root).parent) for name in filenames
    )
    return next((path for path in paths if path.is_file()), None)


def _check_aspect_ratio(
    image_path: Path, image_shape: tuple[int, ...], label_path: Path, label_shape: tuple[int, ...]
) -> None:
    relative_ratio = label_shape[1] / label_shape[0] * image_shape[0] / image_shape[1]
    if abs(relative_ratio - 1) > 0.02 or min(label_shape[:2]) < 2:
        raise InputError(
            f"{label_path}: is {label_shape[1]}x{label_shape[0]}, but {image_path} is "
            f"{image_shape[1]}x{image_shape[0]}; both must show the same view, at one aspect ratio"
        )
