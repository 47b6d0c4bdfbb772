import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import flowunc
from flowunc import InputError
from flowunc.cli.main import main
from flowunc.data.formats import write_flow
from flowunc.data.images import write_image
from flowunc.distributions import Laplace, LaplaceMixture


class ScaleFromImage(nn.Module):
    """Predicts zero flow, with a log scale that is linear in frame 1's red channel."""

    mixture: bool

    def __call__(self, image1, image2):
        zero, log_scale = jnp.zeros_like(image1[..., :2]), 4 * image1[..., :1] - 2
        if self.mixture:
            return LaplaceMixture(zero, zero, log_scale + jnp.array([-0.8, 0.8]), zero)
        return Laplace(zero, log_scale + zero)


def generate_examples(random, factors, mixture=False):
    """Errors are `factor` times larger than predicted, and more so where the scale is small."""
    for factor in factors:
        image = random.random((50, 60, 3), np.float32)
        flow = random.laplace(0, 1, (50, 60, 2))
        if mixture:  # The tails are also heavier than predicted.
            length = random.gamma(2, np.exp(random.choice([-1.2, 1.2], (50, 60, 1))))
            flow *= length / np.linalg.norm(flow, axis=-1, keepdims=True)
        flow *= factor * np.exp(0.7 * (4 * image[..., :1] - 2))
        flow[0] = np.nan
        yield {"image1": image, "image2": image, "flow": flow}


@pytest.mark.parametrize("mixture", [False, True])
def test_calibrate_gives_nominal_coverage_after_saving_and_loading(tmp_path, random, mixture):
    result = flowunc.calibrate(
        flowunc.Model(ScaleFromImage(mixture), {}), generate_examples(random, [3] * 4, mixture)
    )
    assert result.before[0.9] < 0.7
    assert result.after == pytest.approx({p: p for p in result.after}, abs=0.025)

    result.model.save(tmp_path / "model")
    (example,) = generate_examples(random, [3], mixture)
    p = flowunc.load(tmp_path / "model", module=ScaleFromImage(mixture))(
        example["image1"], example["image2"]
    )
    is_covered = (np.linalg.norm(example["flow"], axis=-1) <= p.radius(0.9))[1:]
    is_confident = example["image1"][1:, :, 0] < 0.5
    assert [is_covered[is_confident].mean(), is_covered[~is_confident].mean()] == pytest.approx(
        [0.9, 0.9], abs=0.03
    )
    assert not p.mean.any()


def test_calibrate_reports_cross_validated_coverage(random):
    # A fit to either pair covers all or none of the other, so every coverage is one half.
    result = flowunc.calibrate(
        flowunc.Model(ScaleFromImage(True), {}), generate_examples(random, [0.1, 10])
    )
    assert result.after[0.9] == pytest.approx(0.5, abs=0.03)


@pytest.mark.quick
def test_calibrate_does_not_count_unlabelled_pairs(random):
    labelled, unlabelled = generate_examples(random, [1, 1])
    with pytest.raises(InputError, match="2 or more pairs with valid flow in `data`, got 1"):
        flowunc.calibrate(
            flowunc.Model(ScaleFromImage(True), {}), [labelled, unlabelled | {"valid": False}]
        )


def test_calibrate_command_saves_a_model_with_the_same_flow(tmp_path, model, view, random, capsys):
    for index in range(3):
        write_image(tmp_path / "pairs" / f"{index}_img1.png", view())
        write_image(tmp_path / "pairs" / f"{index}_img2.png", view(index))
        noisy_flow = random.laplace((index, 0), 1, (100, 120, 2))
        write_flow(tmp_path / "pairs" / f"{index}_flow.flo", noisy_flow)
    main(["calibrate", "flow", "--data", str(tmp_path / "pairs"), "-o", str(tmp_path / "out")])
    assert "Over 3 pairs" in capsys.readouterr().out
    before, after = (m(view(), view(1)) for m in (model, flowunc.load(tmp_path / "out")))
    np.testing.assert_array_equal(after.mean, before.mean)
    assert np.median(after.radius(0.5)) == pytest.approx(1.35, rel=0.3)
