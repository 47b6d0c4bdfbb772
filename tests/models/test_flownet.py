import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

from flowunc.distributions import Laplace
from flowunc.losses import multiscale_loss
from flowunc.models.flownet import FlowNetC, FlowNetH, FlowNetS, MergeNet, RefineNet


def trace_variable_shapes(module, members=0, size=(64, 64)):
    frame, field = np.zeros((1, *size, 3), np.float32), np.zeros((1, *size, members, 2), np.float32)
    inputs = [frame, frame, Laplace(field, field)][: 3 if members else 2]
    return jax.eval_shape(module.init, jax.random.key(0), *inputs)


def fill_variables(variables, make_value):
    """Returns NumPy variables, which need no compilation. `make_value` takes a path and a shape."""
    flat = traverse_util.flatten_dict(variables, sep="/")
    flat = {path: np.broadcast_to(make_value(path, x.shape), x.shape) for path, x in flat.items()}
    return traverse_util.unflatten_dict(flat, sep="/")


def sample_variables(variables, random):
    def make_value(path, shape):
        if path.endswith("kernel"):
            return random.normal(size=shape) * (2 / np.prod(shape[:-1])) ** 0.5
        return random.uniform(0.5, 1.5, shape) - path.endswith(("bias", "mean"))

    return fill_variables(variables, make_value)


@pytest.mark.parametrize(
    ("module", "members", "count"),
    [
        (FlowNetC(predictive=False), 0, 39_175_298),
        (FlowNetS(predictive=False), 0, 38_676_514),
        (FlowNetC(), 0, 39_251_908),
        (FlowNetH(), 0, 40_408_448),
        (MergeNet(), 8, 38_928_740),
        (RefineNet(), 1, 38_775_076),
    ],
)
def test_flownet_has_published_parameter_count(module, members, count):
    variables = trace_variable_shapes(module, members)
    flat = traverse_util.flatten_dict(variables["params"], sep="/")
    assert sum(x.size for path, x in flat.items() if "_norm/" not in path) == count
    assert ("batch_stats" in variables) != isinstance(module, RefineNet)


def test_flownet_h_converts_raw_outputs_to_pixels_and_bounded_scales():
    module, raw = FlowNetH(width=1 / 32, count=2), np.array([20, 40, -60, 80, 0, 100, -1e4, 1e4])
    variables = fill_variables(
        trace_variable_shapes(module),
        lambda path, _: raw if path.endswith("head2/bias") else 1.0 * ("var" in path),
    )
    frame = np.zeros((1, 48, 80, 3), np.float32)
    members = jax.jit(module.apply)(variables, frame, frame).members
    assert members.mean.shape == members.log_scale.shape == (1, 48, 80, 2, 2)
    flows = np.array([[1, 2], [-3, 4]]) * [80 / 128, 48 / 64]
    np.testing.assert_allclose(members.mean[0, 7, 79], flows, rtol=1e-5)
    np.testing.assert_allclose(members.log_scale[0, 0, 3], [[0, 4.62117], [-10, 10]], rtol=1e-5)

    apply_training = functools.partial(module.apply, train=True, mutable="batch_stats")
    stages, _ = jax.eval_shape(apply_training, variables, frame, frame)
    assert [s.points.shape[1:3] for s in stages] == [(2**n, 2 * 2**n) for n in range(5)]


def test_refine_net_adds_residual_to_its_input():
    module, raw = RefineNet(width=1 / 32), np.array([20, -40, 400, 0])
    variables = fill_variables(
        trace_variable_shapes(module, 1), lambda path, _: raw * 1.0 if "head2/b" in path else 0.0
    )
    frame, ones = np.zeros((1, 64, 64, 3), np.float32), np.ones((1, 64, 64, 1, 2), np.float32)
    result = jax.jit(module.apply)(variables, frame, frame, Laplace(5 * ones, -ones))
    np.testing.assert_allclose(result.mean, np.broadcast_to([6, 3], (1, 64, 64, 2)), rtol=1e-5)
    np.testing.assert_allclose(result.log_scale[0, 9, 9], [19, -1], rtol=1e-5)


def test_flownet_c_matches_pytorch_reference(random):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    module = FlowNetC(predictive=False, width=1 / 16)
    variables = jax.tree.map(np.float32, sample_variables(trace_variable_shapes(module), random))
    frames = random.random((2, 1, 64, 128, 3), np.float32)
    params, statistics = (
        jax.tree.map(torch.tensor, variables[collection]["body"])
        for collection in ("params", "batch_stats")
    )

    def apply_conv(x, name, stride=1):
        kernel, bias = params[name]["kernel"], params[name]["bias"]
        if len(kernel) == 4:
            return functional.conv_transpose2d(x, kernel.permute(2, 3, 0, 1), bias, 2, 1)
        return functional.conv2d(x, kernel.permute(3, 2, 0, 1), bias, stride, len(kernel) // 2)

    def apply_block(x, name, stride=1, frame=""):
        norm = params[f"{name}{frame}_norm"] | statistics[f"{name}{frame}_norm"]
        x = functional.batch_norm(
            apply_conv(x, name, stride), *map(norm.get, ("mean", "var", "scale", "bias"))
        )
        return functional.leaky_relu(x, 0.1)

    features1, features2 = torch.tensor(frames).permute(0, 1, 4, 2, 3) - 0.4
    skips = {}
    for level in 1, 2, 3:
        features1, features2 = (
            apply_block(features1, f"conv{level}", 2),
            apply_block(features2, f"conv{level}", 2, "b"),
        )
        skips[level] = features1
    features2, steps = functional.pad(features2, [20] * 4), range(0, 41, 2)
    correlation = torch.stack(
        [(features1 * features2[..., y : y + 8, x : x + 16]).mean(1) for y in steps for x in steps],
        1,
    )
    skips[3] = x = apply_block(
        torch.cat(
            [apply_block(features1, "conv_redir"), functional.leaky_relu(correlation, 0.2)], 1
        ),
        "conv3_1",
    )
    for level in 4, 5, 6:
        skips[level] = x = apply_block(apply_block(x, f"conv{level}", 2), f"conv{level}_1")
    for level in 5, 4, 3, 2:
        coarse = apply_conv(apply_conv(x, f"head{level + 1}"), f"upsample{level}")
        x = torch.cat([skips[level], apply_block(x, f"upconv{level}"), coarse], 1)
    expected = 0.05 * functional.interpolate(
        apply_conv(x, "head2"), scale_factor=4, mode="bilinear"
    )

    result = jax.jit(module.apply)(variables, *frames).mean
    assert expected.std() > 0.01
    np.testing.assert_allclose(result, expected.permute(0, 2, 3, 1), atol=1e-5)


def test_flownet_h_gradient_matches_finite_differences(random):
    module = FlowNetH(width=1 / 64, count=2)
    variables, frames = (
        sample_variables(trace_variable_shapes(module), random),
        random.random((2, 3, 60, 70, 3)),
    )
    direction, batch = (
        sample_variables(variables["params"], random),
        {"flow": frames[0, ..., :2] - 0.5},
    )

    @jax.jit
    def compute_loss_and_derivative(step):
        def compute_loss(step):
            params = jax.tree.map(lambda x, d: x + step * d, variables["params"], direction)
            perturbed = variables | {"params": params}
            output, _ = module.apply(perturbed, *frames, train=True, mutable="batch_stats")
            return multiscale_loss(output, batch)[0]

        return jax.value_and_grad(compute_loss)(step)

    with jax.enable_x64():
        (loss_below, _), (_, derivative), (loss_above, _) = (
            compute_loss_and_derivative(s) for s in (-1e-8, 0.0, 1e-8)
        )
        assert float(derivative) == pytest.approx(float(loss_above - loss_below) / 2e-8, rel=1e-5)


@pytest.mark.quick
def test_flownet_c_returns_float32_in_half_precision():
    module, frame = FlowNetC(width=1 / 32, dtype=jnp.bfloat16), np.zeros((1, 9, 9, 3), np.float32)
    result = jax.eval_shape(module.apply, trace_variable_shapes(module), frame, frame)
    assert result.mean.dtype == result.log_scale.dtype == jnp.float32
