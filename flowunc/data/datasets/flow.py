"""The examples of each flow layout: the public datasets, and a user's directory of pairs.

A public dataset's pairs are enumerated from its flow files.
"""

import codecs
import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from natsort import natsorted

from flowunc.data.datasets.base import (
    Example,
    Item,
    apply_custom_masks,
    enter_doubled_directory,
    glob_extracted,
    read_integer_image,
)
from flowunc.data.formats import FLOW_SUFFIXES, MAP_SUFFIXES, read_flow, read_map
from flowunc.data.images import IMAGE_SUFFIXES
from flowunc.data.labels import MASK_NAMES
from flowunc.errors import InputError
from flowunc.filesystem import index_files_by_stem, read_bytes, resolve_path

CHAIRS_SPLIT_LIST = "FlyingChairs_train_val.txt"
_RENDER_PASSES = "clean", "final"
_THINGS_MAX_COMPONENT = 1000  # Pixels, as in RAFT's training.
# Each role's stem endings and suffixes. A file may instead be in a directory with the role's name.
_CUSTOM_FILE_ROLES: dict[str, tuple[tuple[str, ...], Collection[str]]] = {
    "image1": (("_image1", "_img1"), IMAGE_SUFFIXES),
    "image2": (("_image2", "_img2"), IMAGE_SUFFIXES),
    "flow": (("_flow",), FLOW_SUFFIXES),
    "occluded": (("_occluded",), MAP_SUFFIXES),
}
_CUSTOM_FILE_ROLES |= {name: ((f"_{name}",), MAP_SUFFIXES) for name in MASK_NAMES}


@dataclasses.dataclass(frozen=True)
class _PairReader:
    """Reads one pair's files when called. Construction checks that both frames exist."""

    image1: Path
    image2: Path
    flow: Path
    occluded: Path | None = None  # A mask.
    non_occluded_flow: Path | None = None  # The same flow, but invalid at occluded pixels.
    stride: int = 1  # Flow vectors per image pixel, along each axis.
    max_component: float = math.inf  # Flow components of this magnitude are rendering errors.
    masks: tuple[Path, ...] = ()  # Each is positive at labelled pixels.
    check_orientation: bool = False  # It reopens the files, and public datasets have no EXIF tags.

    def __post_init__(self) -> None:
        for path in (self.image1, self.image2):
            if not path.is_file():
                raise InputError(f"{path}: no such file, but {self.flow} needs this frame")

    def __call__(self) -> Item:
        flow, valid = (x[:: self.stride, :: self.stride] for x in read_flow(self.flow))
        if max(flow.max(), -flow.min()) >= self.max_component:
            valid = valid & (np.abs(flow) < self.max_component).all(-1)
            flow = np.where(valid[..., None], flow, 0)

        def check_size(path: Path, array: np.ndarray) -> np.ndarray:
            if array.shape[:2] != valid.shape:
                raise InputError(
                    f"{path}: is {array.shape[1]}x{array.shape[0]}, but the flow in {self.flow} "
                    f"is {valid.shape[1]}x{valid.shape[0]}"
                )
            return array

        label_paths = [self.flow, self.occluded, *self.masks] if self.check_orientation else []
        item = {
            "image1": check_size(self.image1, read_integer_image(self.image1, label_paths)),
            "image2": check_size(self.image2, read_integer_image(self.image2, label_paths)),
            "flow": np.ascontiguousarray(flow),
            "valid": np.ascontiguousarray(valid),
        }
        item = apply_custom_masks(item, self.masks, valid.shape)
        valid = item["valid"]
        if self.occluded:
            item["occluded"] = check_size(self.occluded, read_map(self.occluded) > 0) & valid
        if self.non_occluded_flow:
            item["occluded"] = (
                ~check_size(self.non_occluded_flow, read_flow(self.non_occluded_flow)[1]) & valid
            )
        return item


def list_chairs_examples(root: Path) -> Iterator[Example]:
    ancestors = [
        directory
        for directory in resolve_path(root).parents[:3]
        if not str(directory).endswith("://")
    ]
    candidates = [directory / CHAIRS_SPLIT_LIST for directory in (root, *ancestors)]
    split_list = next(filter(_get_existing_file, candidates), None)
    codes = read_bytes(split_list).removeprefix(codecs.BOM_UTF8).split() if split_list else []
    splits = {
        number: {b"1": "train", b"2": "validation"}.get(code, "")
        for number, code in enumerate(codes, 1)
    }
    for flow in _glob_sorted(root, "[0-9]" * 5 + "_flow.flo"):
        name = flow.name[:5]
        split = splits.get(int(name), "")
        if split_list and not split:
            raise InputError(f"{split_list}: line {int(name)} must be 1 or 2, for pair {name}")
        reader = _PairReader(root / f"{name}_img1.ppm", root / f"{name}_img2.ppm", flow)
        yield Example(name, reader, split=split)


def list_things_examples(root: Path) -> Iterator[Example]:
    """The left camera in both directions, in every render pass that exists."""
    directories = {name: _find_archive_root(root, f"frames_{name}pass") for name in _RENDER_PASSES}
    passes = [name for name, directory in directories.items() if directory.is_dir()]
    flows = _glob_sorted(
        _find_archive_root(root, "optical_flow"), "*/*/*/into_*/left/*_[0-9][0-9][0-9][0-9]_L.pfm"
    )
    flow_set = set(flows)
    for render_pass, flow in itertools.product(passes, flows):
        *sequence, direction = flow.parts[-6:-2]
        first = flow.stem[-6:-2]
        second = _offset_frame_number(first, 1 if direction == "into_future" else -1)
        # A sequence's last flow file has no second frame.
        if flow.with_name(flow.name.replace(first, second)) in flow_set:
            frames = directories[render_pass].joinpath(*sequence, "left")
            reader = _PairReader(
                frames / f"{first}.png",
                frames / f"{second}.png",
                flow,
                max_component=_THINGS_MAX_COMPONENT,
            )
            name = "/".join([render_pass, *sequence, direction, first])
            yield Example(
                name, reader, render_pass, "train" if sequence[0] == "TRAIN" else "validation"
            )


def list_things_subset_examples(root: Path) -> Iterator[Example]:
    for part, split in (("train", "train"), ("val", "validation")):
        directory = enter_doubled_directory(root / part)
        frames = enter_doubled_directory(directory / "image_clean") / "left"
        for flow in _glob_sorted(directory, "flow/left/into_*/[0-9]*.flo"):
            direction = flow.parent.name
            second = _offset_frame_number(flow.stem, 1 if direction == "into_future" else -1)
            reader = _PairReader(
                frames / f"{flow.stem}.png",
                frames / f"{second}.png",
                flow,
                max_component=_THINGS_MAX_COMPONENT,
            )
            yield Example(f"{part}/{direction}/{flow.stem}", reader, split=split)


def list_sintel_examples(root: Path) -> Iterator[Example]:
    """Every pixel is valid, as in the papers' tables, which ignore the `invalid` masks."""
    directories = {x: enter_doubled_directory(root / x) for x in (*_RENDER_PASSES, "occlusions")}
    for render_pass, flow in itertools.product(
        _RENDER_PASSES, _glob_sorted(root, "flow/*/frame_*.flo")
    ):
        scene = flow.parent.name
        frames = [
            directories[render_pass] / scene / f"{_offset_frame_number(flow.stem, offset)}.png"
            for offset in (0, 1)
        ]
        # The passes use the same flow files, and either pass may lack the frames.
        if any(frame.is_file() for frame in frames):
            mask = _get_existing_file(directories["occlusions"] / scene / f"{flow.stem}.png")
            reader = _PairReader(frames[0], frames[1], flow, occluded=mask)
            yield Example(
                f"{render_pass}/{scene}/{flow.stem}", reader, render_pass, has_occlusion=bool(mask)
            )


def list_kitti_examples(root: Path) -> Iterator[Example]:
    """KITTI 2012, in colour if those frames exist, or KITTI 2015."""
    frames = next(root / x for x in ("colored_0", "image_0", "image_2") if (root / x).is_dir())
    frames, non_occluded_flows = map(enter_doubled_directory, (frames, root / "flow_noc"))
    for flow in _glob_sorted(root, "flow_occ/*_10.png"):
        second = frames / f"{_offset_frame_number(flow.stem, 1)}.png"
        non_occluded_flow = _get_existing_file(non_occluded_flows / flow.name)
        reader = _PairReader(frames / flow.name, second, flow, non_occluded_flow=non_occluded_flow)
        yield Example(flow.stem, reader, has_occlusion=bool(non_occluded_flow))


def list_middlebury_examples(root: Path) -> Iterator[Example]:
    sequences = _find_archive_root(root, "other-data")
    for flow in _glob_sorted(root, "other-gt-flow/*/flow10.flo"):
        frames = sequences / flow.parent.name
        yield Example(
            frames.name, _PairReader(frames / "frame10.png", frames / "frame11.png", flow)
        )


def list_hd1k_examples(root: Path) -> Iterator[Example]:
    frames = enter_doubled_directory(root / "hd1k_input") / "image_2"
    for flow in _glob_sorted(root, "hd1k_flow_gt/flow_occ/*_[0-9][0-9][0-9][0-9].png"):
        next_flow = flow.with_stem(_offset_frame_number(flow.stem, 1))
        if next_flow.is_file():  # A sequence's last flow file has no second frame.
            yield Example(flow.stem, _PairReader(frames / flow.name, frames / next_flow.name, flow))


def list_spring_examples(root: Path) -> Iterator[Example]:
    """Both cameras in both directions. Of a pixel's four flow vectors, the top left is used."""
    for flow in _glob_sorted(root, "*/flow_[FB]W_*/flow_[FB]W_*_[0-9][0-9][0-9][0-9].flo5"):
        sequence = flow.parent.parent
        _, direction, camera, first = flow.stem.split("_")
        image1, image2 = (
            sequence / f"frame_{camera}/frame_{camera}_{_offset_frame_number(first, offset)}.png"
            for offset in (0, 1 if direction == "FW" else -1)
        )
        name = f"{sequence.name}/{flow.parent.name}/{flow.stem}"
        yield Example(name, _PairReader(image1, image2, flow, stride=2))


def list_tartanair_examples(root: Path) -> Iterator[Example]:
    """One environment or a directory of them. Every pixel is valid: the masks are not read."""
    pattern = "*/P*/flow/" + "[0-9]" * 6 + "_*_flow.npy"
    paths_by_name: dict[str, Path] = {}
    for flow in sorted(root.glob(pattern), key=str) + _glob_sorted(root, f"*/{pattern}"):
        trajectory, (first, second, *_) = flow.parent.parent, flow.stem.split("_")
        name = "/".join([*trajectory.relative_to(root).parts[-3:], first])
        if paths_by_name.setdefault(name, flow) != flow:
            raise InputError(f"{flow} and {paths_by_name[name]} are the same pair; keep one")
        image1, image2 = (
            trajectory / f"image_left/{number}_left.png" for number in (first, second)
        )
        yield Example(name, _PairReader(image1, image2, flow))


def _glob_sorted(root: Path, pattern: str) -> list[Path]:
    paths = glob_extracted(root, pattern)
    return sorted((path for path in paths if not path.name.startswith(".")), key=str)


def _find_archive_root(root: Path, name: str) -> Path:
    """Returns the directory `name`, which may have been extracted into one named as its archive."""
    if (root / name).is_dir():
        return enter_doubled_directory(root / name)
    candidates = [path for path in root.glob(f"*/{name}") if path.parent.name != "__MACOSX"]
    return min(candidates, key=str, default=root / name)


def _get_existing_file(path: Path) -> Path | None:
    return path if path.is_file() else None


def _offset_frame_number(stem: str, offset: int) -> str:
    """Adds `offset` to the number that ends `stem`: frame_0009 and 1 give frame_0010."""
    prefix = stem.rstrip("0123456789")
    digits = stem[len(prefix) :]
    if not digits:
        raise InputError(f"{stem}: a flow file's name must end in its frame's number")
    return f"{prefix}{int(digits) + offset:0{len(digits)}}"


def list_custom_examples(root: Path) -> Iterator[Example]:
    """A user's pairs, whose files are matched by stem."""
    indices = {role: _index_role_files(root, role) for role in _CUSTOM_FILE_ROLES}
    common_masks = tuple(filter(_get_existing_file, [root / "mask.png"]))
    # A directory of segmentations may cover frames that are in no pair.
    names = {name for role, index in indices.items() if role != "mask" for name in index}
    for name in natsorted(names):
        paths = {role: index[name] for role, index in indices.items() if name in index}
        if missing := [role for role in ("image1", "image2", "flow") if role not in paths]:
            raise InputError(
                f"{next(iter(paths.values()))}: no {' or '.join(missing)} file matches its name"
            )
        masks = tuple(paths[role] for role in MASK_NAMES if role in paths) + common_masks
        reader = _PairReader(
            paths["image1"],
            paths["image2"],
            paths["flow"],
            paths.get("occluded"),
            masks=masks,
            check_orientation=True,
        )
        yield Example(name, reader, has_occlusion="occluded" in paths)


def _get_file_role(path: Path) -> str | None:
    """Returns the first role that matches: NAME_valid_mask also ends in "_mask"."""
    roles = _CUSTOM_FILE_ROLES.items()
    return next((role for role, (endings, _) in roles if path.stem.endswith(endings)), None)


def _index_role_files(root: Path, role: str) -> dict[str, Path]:
    endings, suffixes = _CUSTOM_FILE_ROLES[role]

    def get_pair_name(path: Path) -> str:
        return path.stem.removesuffix(next(filter(path.stem.endswith, endings), ""))

    paths = list(glob_extracted(root, f"{role}/*"))
    candidates = (path for path in root.glob("*") if path.stem.endswith(endings))
    paths += [path for path in candidates if _get_file_role(path) == role]
    return index_files_by_stem(sorted(paths), suffixes, get_stem=get_pair_name)
