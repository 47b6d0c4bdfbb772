"""RAFT, GMA and SEA-RAFT against torchvision and ptlflow, with identical random weights."""

import functools
import math

import jax
import numpy as np
import pytest
import torch
from ptlflow.models.gma.gma import GMA
from ptlflow.models.sea_raft.sea_raft import SEARAFT_L, SEARAFT_M, SEARAFT_S
from torchvision.models.optical_flow import raft_large, raft_small

import flowunc
from flowunc import InputError
from flowunc.losses.supervised import sequence_loss
from flowunc.models import raft
from flowunc.storage.raft import convert_raft
from flowunc.training.optimizers import build_one_cycle_adamw

WIDTHS = [64, 128, 256]  # ptlflow's default, a tuple, raises an error.
REFERENCES = {
    "raft_small": (raft_small, raft.RAFTSmall),
    "raft_large": (raft_large, raft.RAFTLarge),
    "gma": (functools.partial(GMA, iters=12), raft.GMA),
    "sea_raft_s": (functools.partial(SEARAFT_S, block_dims=WIDTHS), raft.SEARAFTSmall),
    "sea_raft_m": (functools.partial(SEARAFT_M, block_dims=WIDTHS), raft.SEARAFTMedium),
    "sea_raft_l": (functools.partial(SEARAFT_L, block_dims=WIDTHS), raft.SEARAFTLarge),
}


@torch.no_grad()
def build_random_reference(name):
    """No variable keeps an initial value, such as 0 or 1, that would hide a conversion error."""
    torch.manual_seed(0)
    network = REFERENCES[name][0]().eval()
    for key, tensor in network.state_dict().items():
        if key.endswith("running_var"):
            tensor.uniform_(1, 3)
        elif key.endswith("gamma") or (key.endswith("weight") and tensor.ndim == 1):
            tensor.uniform_(0.5, 1)
        elif key.endswith(("running_mean", "bias")):
            tensor.uniform_(-0.1, 0.1)
    if name == "gma":  # Otherwise attention is almost uniform.
        network.att.to_qk.weight *= 10
    if name.startswith("sea"):  # The larger scale is then clipped at some pixels only.
        network.flow_head[2].weight[4] *= 30
        network.flow_head[2].bias[4] = 0
    return network


def convert_tensors(tensors):
    return convert_raft({key: tensor.detach().numpy() for key, tensor in tensors.items()})


def to_channels_first(array):
    return torch.tensor(np.moveaxis(array, -1, -3)).contiguous()


def to_channels_last(tensor):
    return np.moveaxis(tensor.detach().numpy(), -3, -1)


def run_reference(network, frames, **inputs):
    """Returns the outputs of every iteration, under ptlflow's names."""
    images = [to_channels_first(frame) for frame in frames]
    if hasattr(network, "fnet"):
        network.training = True  # This does not change the mode of its layers.
        return network({"images": torch.stack(images, 1).flip(2), **inputs})  # It takes BGR.
    padded = [torch.nn.functional.pad(2 * x - 1, (1, 2, 2, 3), "replicate") for x in images]
    return {"flow_preds": [flow[..., 2:-3, 1:-2] for flow in network(*padded)]}


def capture_outputs(*layers):
    outputs = [[] for _ in layers]
    for layer, captured in zip(layers, outputs, strict=True):
        layer.register_forward_hook(
            lambda _, __, output, captured=captured: captured.append(output)
        )
    return outputs


def make_labels(frames):
    random = np.random.default_rng(0)
    flow = random.normal(0, 5, (*frames[0].shape[:3], 2)).astype(np.float32)
    flow[:, :20] *= 100  # Many of these exceed the limit of 400 px.
    return {"flow": flow, "valid": random.random(flow.shape[:3]) < 0.8}


def convert_to_targets(batch):
    valid = to_channels_first(batch["valid"][..., None]).float()
    return {"flows": to_channels_first(batch["flow"])[:, None], "valids": valid[:, None]}


@pytest.mark.parametrize("name", REFERENCES)
@torch.no_grad()
def test_raft_stages_match_reference(name, frames):
    network = build_random_reference(name)
    encoders = (
        ("fnet", "cnet") if hasattr(network, "fnet") else ("feature_encoder", "context_encoder")
    )
    features, contexts = capture_outputs(*(getattr(network, encoder) for encoder in encoders))
    expected = run_reference(network, frames)

    detected_module, variables = convert_tensors(network.state_dict())
    module = REFERENCES[name][1](frozen_statistics=True)
    assert detected_module.clone(iterations=module.iterations) == module
    parameter_count = sum(
        x.numel() for key, x in network.named_parameters() if "pos_emb" not in key
    )
    assert sum(x.size for x in jax.tree.leaves(variables["params"])) == parameter_count

    @jax.jit
    def apply_both_modes(variables, *frames):
        def is_encoder(layer, _):
            return layer.path in (("features",), ("context",))

        stages, state = module.apply(variables, *frames, True, capture_intermediates=is_encoder)
        return stages, state["intermediates"], module.apply(variables, *frames)

    stages, intermediates, prediction = apply_both_modes(variables, *frames)
    for key, outputs in ("features", features), ("context", contexts):
        reference = to_channels_last(torch.cat(jax.tree.leaves(outputs)))
        actual = np.concatenate(intermediates[key]["__call__"])
        np.testing.assert_allclose(
            actual, reference, atol=1e-4 * reference.std(), rtol=1e-4, err_msg=key
        )

    flows = [to_channels_last(flow) for flow in expected["flow_preds"]]
    assert np.abs(flows[-1]).mean() > 1, "too little motion to test the lookup"
    for index, (stage, flow) in enumerate(zip(stages, flows, strict=True)):
        np.testing.assert_allclose(stage.prediction.mean, flow, 0, 1e-3, err_msg=f"stage {index}")
    np.testing.assert_allclose(prediction.mean, flows[-1], 0, 1e-3)
    print(
        name, "differs by", np.abs(prediction.mean - flows[-1]).max(), "of", np.abs(flows[-1]).max()
    )
    if "nf_preds" in expected:
        nll = to_channels_last(expected["nf_preds"][-1]).sum(-1)
        np.testing.assert_allclose(-prediction.log_prob(np.zeros(2)), nll, 1e-4, 1e-3)
        assert 0 < (prediction.log_scale[..., 0] > 0).mean() < 1


@torch.no_grad()
def test_gma_warm_start_matches_reference(frames):
    network, frames = build_random_reference("gma"), [frame[:1, :128, :144] for frame in frames]
    # One vector ends in each cell. With several, flowunc may select the second nearest.
    cells = np.random.default_rng(0).normal([2.2, -0.8], 0.05, (1, 16, 18, 2)).astype(np.float32)
    network.iters, previous = 2, {"flow_small": to_channels_first(cells)}
    expected = run_reference(network, frames, prev_preds=previous)["flow_preds"][-1]
    module, variables = convert_tensors(network.state_dict())

    @jax.jit
    def decode_flow(variables, frames, previous_flow):
        bound = module.clone(iterations=2).bind(variables)
        return bound.decode(*map(bound.encode, frames), previous_flow).mean

    flow = decode_flow(variables, frames, 8 * cells.repeat(8, 1).repeat(8, 2))
    np.testing.assert_allclose(flow, to_channels_last(expected), 0, 1e-3)


def test_raft_loss_and_gradients_match_reference(frames):
    network, batch = build_random_reference("raft_small"), make_labels(frames)
    loss = GMA().loss_fn(run_reference(network, frames), convert_to_targets(batch))
    loss.backward()
    module, variables = convert_tensors(network.state_dict())
    _, expected = convert_tensors({key: x.grad for key, x in network.named_parameters()})

    def compute_loss(variables, frames, batch):
        return sequence_loss(module.apply(variables, *frames, train=True), batch)[0]

    value, gradient = jax.jit(jax.value_and_grad(compute_loss))(variables, frames, batch)
    assert value == pytest.approx(loss.item(), 1e-4)
    for part, reference in expected["params"].items():
        actual, reference = (
            np.concatenate(jax.tree.leaves(tree), None)
            for tree in (gradient["params"][part], reference)
        )
        assert np.linalg.norm(actual - reference) < 0.01 * np.linalg.norm(reference), part


@torch.no_grad()
def test_sea_raft_loss_and_updated_statistics_match_reference(frames):
    network, batch = build_random_reference("sea_raft_s").train(), make_labels(frames)
    _, variables = convert_tensors({key: x.clone() for key, x in network.state_dict().items()})
    targets = convert_to_targets(batch)
    loss = network.loss_fn(run_reference(network, frames, **targets), targets)

    @jax.jit
    def compute_loss_and_statistics(variables, frames, batch):
        stages, changed = raft.SEARAFT().apply(variables, *frames, True, mutable="batch_stats")
        return sequence_loss(stages, batch)[0], changed["batch_stats"]

    value, statistics = compute_loss_and_statistics(variables, frames, batch)
    assert value == pytest.approx(loss.item(), 1e-4)
    # PyTorch's running variance is the unbiased one, which here is up to 1 / 646 larger.
    assert_close = functools.partial(np.testing.assert_allclose, rtol=2e-3, atol=1e-4)
    jax.tree.map(assert_close, statistics, convert_tensors(network.state_dict())[1]["batch_stats"])


def test_one_cycle_adamw_matches_pytorch():
    steps, random = 300, np.random.default_rng(0)
    reference_params, params = torch.nn.Parameter(torch.ones(3)), np.ones(3, np.float32)
    adamw = torch.optim.AdamW([reference_params], 0.01, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        adamw, 0.01, steps + 100, pct_start=0.05, cycle_momentum=False, anneal_strategy="linear"
    )
    optimizer = build_one_cycle_adamw(0.01, steps, 0.1)
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for gradient in random.normal(0.3, 0.7, (steps, 3)).astype(np.float32):
        updates, state = update(gradient, state, params)
        params, reference_params.grad = params + np.asarray(updates), torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_([reference_params], 1)
        adamw.step()
        schedule.step()
        np.testing.assert_allclose(params, reference_params.detach(), atol=2e-5)


@pytest.mark.parametrize("variant", ["position_only", "position_and_content"])
@torch.no_grad()
def test_positional_gma_matches_reference(variant, frames, tmp_path):
    network = GMA(iters=2, **{variant: True}).eval()
    network.load_state_dict(build_random_reference("gma").state_dict())
    checkpoint = {"state_dict": network.state_dict(), "hyper_parameters": dict(network.hparams)}
    torch.save(checkpoint, tmp_path / "gma.ckpt")
    frames = [x[:1] for x in frames]
    expected = to_channels_last(run_reference(network, frames)["flow_preds"][-1])
    model = flowunc.load(tmp_path / "gma.ckpt", iterations=2)
    np.testing.assert_allclose(model(*frames).mean, expected, 0, 1e-3)

    network.att.position_only = network.att.position_and_content = False
    content_flow = to_channels_last(run_reference(network, frames)["flow_preds"][-1])
    assert np.abs(content_flow - expected).max() > 0.01, "the positional term has too little effect"
    with pytest.raises(InputError, match="at most 1280"):
        jax.eval_shape(model.apply, model.variables, *np.zeros((2, 1, 8, 1281, 3), np.float32))


@torch.no_grad()
def test_spring_weights_match_half_size_protocol(frames, tmp_path):
    """As in the authors' `calc_flow`, with `scale=-1`, whose output drops an odd row and column."""
    network = build_random_reference("sea_raft_s")
    torch.save(network.state_dict(), path := tmp_path / "Tartan-C-T-TSKH-spring540x960-S.pth")
    frames = [x[:1].repeat(2, 1).repeat(2, 2)[:, 1:, 1:] for x in frames]
    resize = functools.partial(torch.nn.functional.interpolate, mode="bilinear")
    halves = [to_channels_last(resize(to_channels_first(x), scale_factor=0.5)) for x in frames]
    outputs = run_reference(network, halves)
    expected = to_channels_last(2 * resize(outputs["flow_preds"][-1], scale_factor=2))
    prediction = flowunc.load(path)(*frames)
    np.testing.assert_allclose(prediction.mean[:, :-1, :-1], expected, 0, 1e-3)
    log_scale = outputs["info_preds"][-1][:, 2].clip(0, 10) + math.log(2)
    np.testing.assert_allclose(prediction.log_scale[:, :-1:2, :-1:2, 0], log_scale, 0, 1e-3)
