import types

import numpy as np
import pytest

from flowunc.configs.common.assessor_data import FlowCorruptions, corrupt_ground_truth


@pytest.fixture
def pair(view):
    flow = np.full((96, 128, 2), (4, 2), np.float32)
    frames = view(0, 0, 96, 128), view(4, 2, 96, 128)
    return {"image1": frames[0], "image2": frames[1], "flow": flow, "occluded": flow[..., 0] < 0}


def estimate_global_shift(first, second):
    """A stub network: phase correlation, which finds one shift for the whole frame."""
    a, b = (np.fft.fft2(frame.mean(-1)) for frame in (first, second))
    peak = np.fft.ifft2(b * a.conj() / np.abs(b * a.conj())).real
    size = np.array(peak.shape)
    shift = (np.array(np.unravel_index(peak.argmax(), peak.shape)) + size // 2) % size - size // 2
    return types.SimpleNamespace(mean=np.full((*size, 2), shift[::-1], np.float32))


@pytest.mark.quick
def test_sample_network_flow_inverts_mirroring_and_downsampling(pair, random):
    corruptions = FlowCorruptions(estimate_global_shift, estimate_global_shift)
    for _ in range(25):
        np.testing.assert_allclose(
            corruptions.sample_network_flow(random, pair), pair["flow"], atol=1e-5
        )


@pytest.mark.quick
def test_flow_corruptions_are_reproducible_and_range_from_small_to_gross(pair):
    corruptions = FlowCorruptions(estimate_global_shift, estimate_global_shift)
    flows = np.stack([corruptions(np.random.default_rng(seed), pair) for seed in range(60)])
    assert (flows.shape, flows.dtype) == ((60, 4, 96, 128, 2), np.float32)
    np.testing.assert_array_equal(corruptions(np.random.default_rng(7), pair), flows[7])
    errors = np.linalg.norm(flows - pair["flow"], axis=-1).mean((2, 3))
    assert 0 < errors[:, 1:3].min() < errors[:, 1:3].max() < 2
    assert errors[:, 3].max() > 3


@pytest.mark.quick
def test_corrupt_ground_truth_affects_occlusions_and_small_objects(pair, random):
    pair["flow"][20:26, 20:26] = pair["flow"][50:90, 60:100] = (-9, 0)
    pair["occluded"][50:90, 60:72] = True
    flows = np.stack([corrupt_ground_truth(random, pair) for _ in range(30)])
    error = np.linalg.norm(flows - pair["flow"], axis=-1).mean(0)
    assert min(error[23, 23], error[70, 65]) > 5 * max(error[70, 85], error[20, 90])
