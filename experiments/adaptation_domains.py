"""The adaptation study's data: for each domain, training pairs and test pairs, in three splits."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import jax
import numpy as np

from flowunc import ops
from flowunc.data.datasets import open_dataset
from flowunc.data.images import to_unit_range
from flowunc.data.scenes import Scenes, Style, load_textures

IMAGE_SIZE, SPLIT_COUNT = 128, 3
PAIR_KEYS = "image1", "image2", "flow", "valid"
_build_style = functools.partial(Style, samples=3, padded=0.0)
STYLES = {
    "Source": _build_style(objects=6, speed=(0.008, 0.3), size=(0.12, 0.9)),
    "Haze": _build_style(objects=6, speed=(0.03, 0.15), texel=(2, 5), fog=1, noise=(0.01, 0.04)),
    "Swarm": _build_style(
        objects=24, speed=(0.05, 0.2), size=(0.04, 0.25), bending=3, still_camera=1
    ),
}
type Pair = dict[str, Any]


@functools.cache
def get_renderer(domain: str) -> Scenes:
    """Each target domain has textures that neither initial model was trained on."""
    textures = load_textures(built_in=100, seed=list(STYLES).index(domain))
    return Scenes(jax.device_put(textures), 2, IMAGE_SIZE, IMAGE_SIZE, STYLES[domain])


@functools.cache
def render_pairs(domain: str, count: int, seed: int) -> list[Pair]:
    """The result is a prefix of that of any larger `count`."""
    keys = (jax.random.fold_in(jax.random.key(seed), index) for index in range(-(-count // 2)))
    batches = [jax.device_get(get_renderer(domain)(key)) for key in keys]
    pairs = [{name: batch[name][i] for name in PAIR_KEYS} for batch in batches for i in (0, 1)]
    return pairs[:count]


@functools.cache
def load_real_split(
    directories: Sequence[Path], split: int, max_train_count: int, max_test_count: int
) -> tuple[list[Pair], list[Pair]]:
    """Returns training pairs from every third scene, and test pairs from the other scenes."""
    scenes: dict[tuple[str, str], list[Any]] = {}
    for dataset in map(open_dataset, directories):
        for example in dataset.examples:
            scene_name = example.name.split("/")[1] if dataset.kind == "sintel" else example.name
            scenes.setdefault((dataset.kind, scene_name), []).append(example)
    groups: tuple[list[Any], list[Any]] = [], []
    for index, scene_key in enumerate(sorted(scenes)):
        groups[index % SPLIT_COUNT != split].extend(scenes[scene_key])
    train_pairs, test_pairs = (
        [_downsample_pair(example.read()) for example in group[:: -(-len(group) // max_count)]]
        for group, max_count in zip(groups, (max_train_count, max_test_count), strict=True)
    )
    return train_pairs, test_pairs


def pad_to_bucket(pair: Pair) -> Pair:
    """Pads the pair to one of a few sizes. `valid` is False on the padding."""
    height, width = pair["valid"].shape
    size = ops.bucket(height), ops.bucket(width)
    valid = np.pad(pair["valid"], [(0, size[0] - height), (0, size[1] - width)])
    return {name: ops.pad_to(pair[name], *size) for name in PAIR_KEYS[:3]} | {"valid": valid}


def _downsample_pair(pair: Pair) -> Pair:
    """Halves the resolution. The flow is averaged over the valid pixels of each 2x2 block."""
    height, width = (length // 2 for length in pair["valid"].shape)

    def average_blocks(array: np.ndarray) -> np.ndarray:
        cropped = array[: 2 * height, : 2 * width].astype(np.float32)
        return cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)

    valid_fraction = average_blocks(pair["valid"])
    frames = {name: average_blocks(to_unit_range(pair[name])) for name in PAIR_KEYS[:2]}
    flow = average_blocks(pair["flow"]) / np.maximum(2 * valid_fraction, 1e-3)[..., None]
    return frames | {"flow": flow, "valid": valid_fraction > 0}
