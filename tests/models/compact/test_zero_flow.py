import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flowunc.models import CompactFlow
from flowunc.models.compact.encoder import Encoding
from flowunc.models.compact.zero_flow import ZeroFlowCues

WITHOUT_CUES = CompactFlow((8, 8, 8, 24), (24, 8, 8), (1, 1, 1))
WITH_CUES = WITHOUT_CUES.clone(zero_flow=True)
IMAGES = jax.random.uniform(jax.random.key(0), (2, 1, 64, 64, 3))


@pytest.fixture(scope="module")
def params():
    return jax.jit(WITH_CUES.init)(jax.random.key(0), *IMAGES)["params"]


def test_cues_add_parameters_only_outside_the_backbone_and_the_head(params):
    baseline = jax.eval_shape(WITHOUT_CUES.init, jax.random.key(0), *IMAGES)["params"]
    expected, actual = (jax.tree.map(lambda x: x.shape, tree) for tree in (baseline, params))
    assert actual.pop("cues")
    assert actual == expected


def test_cues_have_small_initial_effect_and_saturated_gate_gives_zero_flow(params):
    baseline = jax.jit(WITHOUT_CUES.apply)({"params": params}, *IMAGES).mean
    apply = jax.jit(WITH_CUES.apply)
    flow = apply({"params": params}, *IMAGES).mean
    assert np.abs(baseline).mean() > 0.5
    assert np.median(np.abs(flow - baseline)) < 0.05 * np.abs(baseline).mean()

    # A large bias makes every hidden channel positive, so positive gate weights saturate.
    saturated = jax.tree.map(jnp.copy, params)
    saturated["backbone"]["update4"]["read"]["bias"] += 1e3
    saturated["cues"]["stride4_gate"] += 10
    assert not apply({"params": saturated}, *IMAGES).mean.any()


def build_cues(images, dropout=0.0, train=False):
    colours = images.reshape(2, -1, 2, 4, 2, 4, 3).mean((3, 5))
    encodings = [Encoding((), x[..., :1], colour=c) for x, c in zip(images, colours, strict=True)]
    keys = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
    return ZeroFlowCues((4, 4, 4), dropout).init_with_output(keys, *encodings, train)[0]


@pytest.mark.quick
def test_cue_energies_match_numpy(random):
    images = random.random((2, 1, 8, 8, 3), np.float32)
    cell1, cell2 = images[:, 0, 4:, :4]
    expected = [
        np.square(cell2 - cell1)[..., 0].mean(),
        np.square((cell2 - cell1).mean((0, 1))).mean(),
        cell1[..., 0].var(),
    ]
    np.testing.assert_allclose(build_cues(images).energies[0, 1, 0], expected, rtol=1e-4)


def test_cue_dropout_disables_its_fraction_of_pairs_only_in_training():
    images = np.zeros((2, 1000, 8, 8, 3), np.float32)
    assert build_cues(images, 0.25).enabled.all()
    assert build_cues(images, 0.25, train=True).enabled.mean() == pytest.approx(0.75, abs=0.05)
