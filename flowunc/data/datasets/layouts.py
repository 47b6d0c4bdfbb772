"""The table of dataset layouts: how each is detected, listed and described in errors."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

from flowunc.data.datasets import flow, normals
from flowunc.data.datasets.base import Example, glob_extracted

_FREIBURG_URL = "https://lmb.informatik.uni-freiburg.de/resources/datasets"
_BAE_URL = "https://github.com/baegwangbin"
_KITTI_URL = "https://www.cvlibs.net/datasets/kitti"


@dataclasses.dataclass(frozen=True)
class Layout:
    """One directory layout.

    Attributes:
        list_examples: yields the examples under a root directory.
        markers: glob patterns under the root, any of which identifies this layout, or a function
            that finds its directories.
        description: the expected files, for error messages.
        download_url: where a public dataset is published, or empty for a custom layout.
        task: "flow" or "normals".
    """

    list_examples: Callable[[Path], Iterator[Example]]
    markers: tuple[str, ...] | Callable[[Path], list[Path]]
    description: str
    download_url: str = ""
    task: str = "flow"

    def matches_directory(self, directory: Path) -> bool:
        if callable(self.markers):
            return bool(self.markers(directory))
        return any(any(glob_extracted(directory, marker)) for marker in self.markers)

    @property
    def error_hint(self) -> str:
        download = f"; download it from {self.download_url}" if self.download_url else ""
        return f"expected {self.description}{download}"


# The first match is used: KITTI 2012's extension has `image_2` too, and Chairs matches "pairs".
LAYOUTS = {
    "chairs": Layout(
        flow.list_chairs_examples,
        ("[0-9]" * 5 + "_img1.ppm",),
        "data/00001_img1.ppm, 00001_img2.ppm and 00001_flow.flo",
        f"{_FREIBURG_URL}/FlyingChairs.en.html",
    ),
    "things": Layout(
        flow.list_things_examples,
        ("optical_flow/T*/[ABC]", "frames_*pass/T*/[ABC]", "flyingthings3d__*/*/T*/[ABC]"),
        "frames_cleanpass/TRAIN/A/0000/left/0006.png (or frames_finalpass) and "
        "optical_flow/TRAIN/A/0000/into_future/left/*.pfm",
        f"{_FREIBURG_URL}/SceneDatasets.en.html",
    ),
    "things_subset": Layout(
        flow.list_things_subset_examples,
        ("train/image_clean", "val/image_clean"),
        "train/image_clean/left/0000000.png and train/flow/left/into_future/0000000.flo",
        f"{_FREIBURG_URL}/SceneDatasets.en.html",
    ),
    "sintel": Layout(
        flow.list_sintel_examples,
        ("flow/*/frame_*.flo", "clean/*/frame_*.png", "final/*/frame_*.png"),
        "training/clean/SCENE/frame_0001.png (or final) and training/flow/SCENE/frame_0001.flo",
        "http://sintel.is.tue.mpg.de/downloads",
    ),
    "kitti2012": Layout(
        flow.list_kitti_examples,
        ("colored_0/*_10.png", "image_0/*_10.png"),
        "training/colored_0/000000_10.png (or image_0) and training/flow_occ/000000_10.png",
        f"{_KITTI_URL}/eval_stereo_flow.php?benchmark=flow",
    ),
    "kitti2015": Layout(
        flow.list_kitti_examples,
        ("image_2/*_10.png",),
        "training/image_2/000000_10.png and training/flow_occ/000000_10.png",
        f"{_KITTI_URL}/eval_scene_flow.php?benchmark=flow",
    ),
    "middlebury": Layout(
        flow.list_middlebury_examples,
        ("other-gt-flow", "other-data"),
        "other-data/SEQUENCE/frame10.png and other-gt-flow/SEQUENCE/flow10.flo",
        "https://vision.middlebury.edu/flow/data/",
    ),
    "hd1k": Layout(
        flow.list_hd1k_examples,
        ("hd1k_flow_gt", "hd1k_input"),
        "hd1k_input/image_2/000000_0010.png and hd1k_flow_gt/flow_occ/000000_0010.png",
        "http://hci-benchmark.iwr.uni-heidelberg.de",
    ),
    "spring": Layout(
        flow.list_spring_examples,
        ("*/flow_[FB]W_*", "*/frame_left"),
        "train/0001/frame_left/frame_left_0001.png and "
        "train/0001/flow_FW_left/flow_FW_left_0001.flo5",
        "https://spring-benchmark.org",
    ),
    "tartanair": Layout(
        flow.list_tartanair_examples,
        tuple(
            f"{prefix}{difficulty}/P*/image_left"
            for prefix in ("", "*/")
            for difficulty in ("Easy", "Hard")
        ),
        "ENVIRONMENT/Easy/P000/image_left/000000_left.png (or Hard) and "
        "ENVIRONMENT/Easy/P000/flow/000000_000001_flow.npy",
        "https://theairlab.org/tartanair-dataset/",
    ),
    "pairs": Layout(
        flow.list_custom_examples,
        ("image1", "*_image1.*", "*_img1.*"),
        "image1/NAME.png, image2/NAME.png and flow/NAME.flo, or NAME_image1.png, NAME_image2.png "
        "and NAME_flow.flo, in any image and flow formats",
    ),
    "nyuv2": Layout(
        normals.list_nyuv2_examples,
        (
            *("train/norm", "test/norm"),
            *(f"{split}/{'[0-9]' * 6}_normal.png" for split in ("train", "test")),
        ),
        "test/img/000000.png and test/norm/000000.png, or test/000000_img.png and "
        "test/000000_normal.png, and train/ likewise",
        f"{_BAE_URL}/surface_normal_uncertainty or {_BAE_URL}/DSINE",
        "normals",
    ),
    "scannet": Layout(
        normals.list_scannet_examples,
        ("scene[0-9]*/*_normal.png",),
        "scene0532_00/000000_img.png and scene0532_00/000000_normal.png",
        f"{_BAE_URL}/DSINE",
        "normals",
    ),
    "framenet": Layout(
        normals.list_framenet_examples,
        ("scannet-frames",),
        f"{normals.FRAMENET_SPLIT_LIST} and scannet-frames/scene0000_00/frame-000000-color.png, "
        "with its -normal.png and -orient-mask.png",
        "https://github.com/hjwdzh/FrameNet",
        "normals",
    ),
    "normals": Layout(
        normals.list_custom_examples,
        normals.NORMAL_MAP_LABELS.find_directories,
        "rgb/NAME.png and normals/NAME.png, or NAME.png and NAME_normal.png",
        task="normals",
    ),
    "rgbd": Layout(
        normals.list_rgbd_examples,
        normals.DEPTH_LABELS.find_directories,
        normals.RGBD_LAYOUT_TEXT,
        task="normals",
    ),
}
