"""Bae et al.'s network. tests_torch/test_bae.py compares its values with PyTorch's."""

import math

import flax.linen as nn
import jax
import numpy as np
import pytest

import flowunc
from flowunc import InputError, ops
from flowunc.distributions import AngularVonMF
from flowunc.models import BaeDecoder, BaeNet, EfficientNet
from flowunc.storage.state_dict import get_variable_shapes


class SubsamplingEncoder(nn.Module):
    """A parameter-free encoder that compiles quickly."""

    def __call__(self, image, train=False):
        return [image[:, :: 2 << level, :: 2 << level] for level in range(5)]


def test_bae_net_has_published_parameter_count():
    sizes = {path: math.prod(shape) for path, shape in get_variable_shapes(BaeNet(), 1).items()}
    unused_count = 2 * 2048  # The authors' files also hold the norm after the encoder's head.
    assert (
        sum(n for path, n in sizes.items() if path.startswith("params/")) + unused_count
        == 72_422_336
    )
    assert (
        sum(n for p, n in sizes.items() if p.startswith("params/encoder")) + unused_count
        == 28_340_784
    )


@pytest.mark.parametrize("size", [(1, 1), (5, 130), (480, 640)])
def test_bae_net_output_and_sample_shapes_follow_image_size(size):
    network, image = BaeNet(SubsamplingEncoder()), np.zeros((2, *size, 3), np.float32)

    def trace_both_modes(image):
        stages, variables = network.init_with_output(jax.random.key(0), image, True)
        return stages, network.apply(variables, image)

    stages, prediction = jax.eval_shape(trace_both_modes, image)
    assert prediction.mean.shape == stages[0].prediction.mean.shape == image.shape
    counts = {(1, 1): [1, 1, 1], (5, 130): [26, 78, 260], (480, 640): [7680, 30720, 122880]}[size]
    assert [stage.points.shape for stage in stages[1:]] == [(2, count, 2) for count in counts]


def test_bae_net_downscales_large_images_and_reloads(tmp_path, random, view):
    decoder = BaeDecoder((8,) * 5, refined=False)
    network = BaeNet(SubsamplingEncoder(), decoder, max_pixels=24 * 32)
    image = view(height=48, width=64) / np.float32(255)
    shapes = jax.eval_shape(network.init, jax.random.key(0), image[None])
    model = flowunc.Model(network, jax.tree.map(lambda x: random.normal(size=x.shape), shapes))
    large, small = model(image), model(ops.resize(image, 24, 32))
    assert isinstance(large, AngularVonMF)
    np.testing.assert_allclose(np.linalg.norm(large.mean, axis=-1), 1, atol=1e-5)
    np.testing.assert_allclose(
        large.kappa, ops.resize(small.kappa[..., None], 48, 64)[..., 0], 1e-3
    )

    built_in = flowunc.Model(network.clone(encoder=EfficientNet(2, False)), model.variables)
    built_in.save(tmp_path / "model.safetensors")
    assert flowunc.load(tmp_path).module == built_in.module


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"norm": "GN"}, "`norm` must be 'group' or 'batch'"),
        ({"output": "l2"}, "`output` must be one of"),
        ({"widths": (12,) * 5}, "multiples of 8"),
        ({"share": 0}, "`share` must be above 0"),
        ({"output": "direction"}, "no kappa to sample by"),
        ({"beta": 70}, "`beta` must be from 0 to 1"),
        ({"dropout": 1}, "`dropout`"),
    ],
)
def test_bae_decoder_rejects_invalid_fields_by_name(fields, message):
    with pytest.raises(InputError, match=message):
        BaeDecoder(**fields)
