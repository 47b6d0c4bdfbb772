"""The assessor's training data: procedural pairs under domain shift, and erroneous flows for them.

A network stays calibrated under degradations that are visible, such as more noise or blur. Real
video also has effects absent from training, where the apparent motion differs from the surface's.
So each pair has one of several styles, and three in four have one such effect. The same pairs
calibrate the flow network.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import cv2
import jax
import numpy as np
from jax import Array
from numpy.random import Generator

from flowunc.data.scenes import Scenes, Style

type Pair = dict[str, np.ndarray]
type FlowNetwork = Callable[[np.ndarray, np.ndarray], Any]  # Two frames to an object with `mean`.

SHIFTED_STYLES = (
    Style(padded=0),
    Style(padded=0, bending=3.0, objects=24, size=(0.03, 0.6)),
    Style(padded=0, relighting=3.0, fog=0.5),
    Style(padded=0, speed=(0.03, 0.5), parallax=1.0, motion_blur=0.6),
    Style(padded=0, texel=(0.35, 5.0), noise=(0.004, 0.05), defocus=2.5, compression=0.6),
)


def generate_shifted_pairs(
    textures: Array,
    indices: Iterable[int],
    rng: Generator,
    *,
    size: tuple[int, int] = (384, 768),
    styles: Sequence[Style] = SHIFTED_STYLES,
) -> Iterator[Pair]:
    """Yields a pair with uint8 frames for each index, which selects the scene, style and effect."""
    previous_frames = None
    for index in indices:
        scenes = Scenes(textures, 1, *size, styles[index % len(styles)])
        pair = jax.tree.map(lambda x: x[0], jax.device_get(scenes(jax.random.key(index))))
        frames = np.stack([pair["image1"], pair["image2"]])
        other_frames = frames[:, ::-1, ::-1] if previous_frames is None else previous_frames
        effect = (_add_turbulence, _add_reflection, _add_fixed_pattern_noise, None)[index % 4]
        shifted_frames = effect(rng, frames, other_frames) if effect else frames
        image1, image2 = (255 * shifted_frames.clip(0, 1)).round().astype(np.uint8)
        previous_frames = frames
        yield pair | {"image1": image1, "image2": image2}


@dataclasses.dataclass(frozen=True)
class FlowCorruptions:
    """Samples flows with the typical errors of several types of estimator.

    Attributes:
        network: the assessor's reference network.
        fast_network: the same network with fewer update iterations.
    """

    network: FlowNetwork
    fast_network: FlowNetwork

    def __call__(self, rng: Generator, pair: Pair) -> np.ndarray:
        """Returns (4, H, W, 2): the network's flow, a simulated one, a classical one, and any."""
        network_flow = self.sample_network_flow(rng, pair)
        variant = rng.choice(4, p=(0.3, 0.3, 0.25, 0.15))
        if variant == 0:
            extra_flow = sample_classical_flow(rng, pair)
        elif variant == 1:
            extra_flow = simulate_network_flow(rng, pair, network_flow)
        elif variant == 2:
            extra_flow = corrupt_ground_truth(rng, pair)
        else:
            extra_flow = add_gross_error(rng, network_flow)
        flows = [
            network_flow,
            simulate_network_flow(rng, pair, network_flow),
            sample_classical_flow(rng, pair),
            extra_flow,
        ]
        return np.stack(flows, dtype=np.float32)

    def sample_network_flow(self, rng: Generator, pair: Pair) -> np.ndarray:
        """Runs the network as is, or on mirrored frames, optionally fast or at half resolution.

        On mirrored frames it makes different errors in the same regions, as another network would.
        """
        frames = [pair["image1"], pair["image2"]]
        variant = rng.choice(["same", "mirrored", "fast", "half"], p=(0.12, 0.33, 0.15, 0.4))
        if variant == "same":
            return np.asarray(self.network(*frames).mean)
        sign_x, sign_y = ((-1, 1), (1, -1), (-1, -1))[rng.integers(3)]
        frames = [frame[::sign_y, ::sign_x, ::-1] for frame in frames]
        if variant == "half":
            frames = [_downsample_image(frame, 2) for frame in frames]
        flow = np.asarray((self.fast_network if variant == "fast" else self.network)(*frames).mean)
        if variant == "half":
            flow = 2 * _resize_to_match(flow, pair["flow"])
        return flow[::sign_y, ::sign_x] * np.array([sign_x, sign_y], np.float32)


def sample_classical_flow(rng: Generator, pair: Pair) -> np.ndarray:
    """Runs OpenCV's DIS at or near one of its presets, or Farneback's method."""
    grey1, grey2 = (cv2.cvtColor(pair[name], cv2.COLOR_RGB2GRAY) for name in ("image1", "image2"))
    initial_flow: Any = None
    if rng.random() < 0.2:
        window = int(rng.integers(9, 26))
        return cv2.calcOpticalFlowFarneback(
            grey1, grey2, initial_flow, 0.5, 4, window, 3, 5, 1.2, 0
        )
    preset = int(rng.choice(3, p=(0.15, 0.2, 0.65)))  # Ultrafast, fast and medium.
    dis = cv2.DISOpticalFlow.create(preset)
    if rng.random() < 0.35:
        dis.setPatchSize(int(rng.choice([8, 12])))
        dis.setVariationalRefinementIterations(int(rng.integers(10)))
    return dis.calc(grey1, grey2, initial_flow)


def simulate_network_flow(rng: Generator, pair: Pair, network_flow: np.ndarray) -> np.ndarray:
    """Simulates a network of stride 8: coarser than `network_flow`, but often more accurate."""
    ground_truth = pair["flow"]
    scale = rng.uniform(0.3, 1.4) + 0.4 * sample_smooth_noise(rng, ground_truth.shape, 96)[..., :1]
    error = scale.clip(0.1, 1.3) * (network_flow - ground_truth)
    if rng.random() < 0.4:  # Recovers large motion where `network_flow` misses it.
        error /= np.sqrt(1 + _compute_magnitude(error) / _sample_log_uniform(rng, 0.5, 10))
    flow = ground_truth + error
    if rng.random() < 0.3:
        flow = _remove_small_objects(rng, flow)
    return _degrade_boundaries(rng, _add_flow_noise(rng, flow, pair))


def corrupt_ground_truth(rng: Generator, pair: Pair) -> np.ndarray:
    """Adds typical errors to the ground truth, independently of the network's errors."""
    flow = pair["flow"]
    if rng.random() < 0.7:  # Occluded regions take the flow of the visible pixels around them.
        visible = ~pair["occluded"][..., None]
        weighted = _downsample_image(np.dstack([flow * visible, visible + np.float32(1e-3)]), 4)
        blurred = _resize_to_match(
            cv2.GaussianBlur(weighted, (0, 0), _sample_log_uniform(rng, 1, 8)), flow
        )
        weight = rng.uniform(0.2, 1) * ~visible
        flow = flow + weight.astype(np.float32) * (blurred[..., :2] / blurred[..., 2:] - flow)
    if rng.random() < 0.5:
        flow = _remove_small_objects(rng, flow)
    return _degrade_boundaries(rng, _add_flow_noise(rng, flow, pair))


def add_gross_error(rng: Generator, flow: np.ndarray) -> np.ndarray:
    """Zeroes, negates, scales, swaps, offsets, perturbs or rounds all or patches of `flow`."""
    magnitude = _sample_log_uniform(rng, 0.3, 30)
    corrupted_flow = (
        0 * flow,
        flow * ((-1, -1), (1, -1), (-1, 1))[rng.integers(3)],
        flow * _sample_log_uniform(rng, 0.25, 4),
        flow[..., ::-1],
        flow + magnitude * rng.standard_normal(2),
        flow + magnitude / 4 * rng.standard_normal(flow.shape, np.float32),
        flow.round(),
    )[rng.integers(7)]
    mask = sample_smooth_noise(rng, flow.shape, 48)[..., :1] > rng.choice([-np.inf, 0.7])
    return np.where(mask, corrupted_flow, flow)


def sample_smooth_noise(rng: Generator, size: Sequence[int], period: int) -> np.ndarray:
    """Returns (H, W, 2) noise of about unit variance, correlated over `period` pixels."""
    height, width = size[:2]
    shape = max(height // period, 1), max(width // period, 1), 2
    coarse_noise = rng.standard_normal(shape, np.float32)
    return cv2.resize(coarse_noise, (width, height), interpolation=cv2.INTER_CUBIC)


def displace_randomly(
    rng: Generator,
    image: np.ndarray,
    amplitude: float,
    period: int,
    interpolation: int = cv2.INTER_CUBIC,
) -> np.ndarray:
    """Warps `image` by smooth noise of about `amplitude` pixels."""
    rows, columns = np.indices(image.shape[:2], np.float32)
    points = np.dstack([columns, rows]) + amplitude * sample_smooth_noise(rng, image.shape, period)
    return cv2.remap(image, points, None, interpolation, None, cv2.BORDER_REPLICATE)  # type: ignore[call-overload]


def _add_reflection(rng: Generator, frames: np.ndarray, other_frames: np.ndarray) -> np.ndarray:
    """Blends in a faint second scene with independent motion, as on glass or a wet road."""
    return frames + rng.uniform(0.1, 0.3) * (other_frames - frames)


def _add_fixed_pattern_noise(rng: Generator, frames: np.ndarray, _: np.ndarray) -> np.ndarray:
    """Simulates uneven sensor gain and dirt on the lens, which are static."""
    size = frames.shape[1:3]
    pixel_gain = rng.normal(0, rng.uniform(0.005, 0.02), (*size, 1))
    return frames * (1 + pixel_gain + 0.05 * sample_smooth_noise(rng, size, 24)[..., :1])


def _add_turbulence(rng: Generator, frames: np.ndarray, _: np.ndarray) -> np.ndarray:
    """Displaces frame 2 by a fraction of a pixel, like warm air or rolling-shutter jitter."""
    return np.stack([frames[0], displace_randomly(rng, frames[1], rng.uniform(0.05, 0.3), 64)])


def _add_flow_noise(rng: Generator, flow: np.ndarray, pair: Pair) -> np.ndarray:
    """Adds smooth noise that grows with speed, and in textureless or occluded regions."""
    grey = cv2.cvtColor(pair["image1"], cv2.COLOR_RGB2GRAY)
    texture = _downsample_image(np.abs(cv2.Laplacian(_downsample_image(grey, 2), cv2.CV_32F)), 4)
    difficulty = (
        0.5 + 4 / (2 + texture) + 2 * _downsample_image(pair["occluded"].astype(np.float32), 8)
    )
    scale = _resize_to_match(cv2.blur(difficulty, (3, 3)), flow)[..., None]
    scale *= _sample_log_uniform(rng, 0.015, 0.2) * np.sqrt(1 + _compute_magnitude(flow) / 8)
    noise = sum(
        rng.uniform(0.2, 1) * sample_smooth_noise(rng, flow.shape, period)
        for period in (12, 32, 96)
    )
    return flow + scale * noise


def _remove_small_objects(rng: Generator, flow: np.ndarray) -> np.ndarray:
    factor = int(rng.choice([4, 8]))
    median = cv2.medianBlur(_downsample_image(flow, factor), 5)
    median = _resize_to_match(median, flow)
    return np.where(_compute_magnitude(median - flow) > 1, median, flow)


def _degrade_boundaries(rng: Generator, flow: np.ndarray) -> np.ndarray:
    """Slightly displaces the motion boundaries, or blurs them."""
    if rng.random() < 0.35:
        return displace_randomly(rng, flow, rng.uniform(0.3, 2), 12, cv2.INTER_LINEAR)
    interpolation = cv2.INTER_AREA if rng.random() < 0.5 else cv2.INTER_LINEAR
    return _resize_to_match(
        _downsample_image(flow, int(rng.choice([4, 8, 8, 8])), interpolation), flow
    )


def _downsample_image(
    image: np.ndarray, factor: int, interpolation: int = cv2.INTER_AREA
) -> np.ndarray:
    return cv2.resize(image, None, fx=1 / factor, fy=1 / factor, interpolation=interpolation)


def _resize_to_match(image: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return cv2.resize(image, reference.shape[1::-1], interpolation=cv2.INTER_LINEAR)


def _compute_magnitude(flow: np.ndarray) -> np.ndarray:
    return np.sqrt(flow[..., :1] ** 2 + flow[..., 1:] ** 2)


def _sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())
