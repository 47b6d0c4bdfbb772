"""EfficientNet against timm, and Bae et al.'s network against a plain PyTorch version."""

import runpy
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
import timm
import torch

import flowunc
from flowunc import InputError
from flowunc.cli.convert import run_convert
from flowunc.losses import normals_loss
from flowunc.models import BaeDecoder, BaeNet, EfficientNet
from flowunc.storage.bae import convert_bae, convert_efficientnet
from flowunc.storage.efficientnet import open_efficientnet
from flowunc.storage.state_dict import get_variable_shapes
from flowunc.training.optimizers import build_cosine_cycle_adamw

reference = runpy.run_path(str(Path(__file__).parents[1] / "experiments/torch_normals.py"))
Encoder, Network = reference["Encoder"], reference["Network"]
SMALL_NETWORK_OPTIONS = {
    "encoder": "tf_efficientnet_b0",
    "widths": (32, 32, 24, 16, 16),
    "hidden": 16,
}


def to_channels_first(array):
    return torch.from_numpy(np.moveaxis(np.array(array), -1, 1))


def to_channels_last(tensor):
    return tensor.detach().movedim(1, -1).numpy()


def get_state_arrays(network):
    return {name: tensor.numpy() for name, tensor in network.state_dict().items()}


def build_random_network(build_network, image):
    """Uses non-identity norm layers, with statistics that keep the activations from vanishing."""
    torch.manual_seed(0)
    network = build_network()
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.GroupNorm):
                layer.weight.uniform_(0.5, 1.0)
                layer.bias.uniform_(-0.5, 0.5)
                layer.momentum = 1.0
        network.train()(to_channels_first(image))
    return network.eval()


def assert_same_features(module, variables, encoder, image):
    with torch.no_grad():
        expected_levels = encoder.eval()(to_channels_first(image))
    for actual, expected in zip(
        jax.jit(module.apply)(variables, image), expected_levels, strict=True
    ):
        assert expected.std((2, 3)).mean() > 0.05
        np.testing.assert_allclose(actual, to_channels_last(expected), atol=1e-3)


def test_efficientnet_b0_matches_timm_on_published_weights(frames, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    module, variables = open_efficientnet("timm/efficientnet_b0.ra_in1k")
    assert module == EfficientNet(0, tensorflow=False)
    encoder = Encoder("efficientnet_b0.ra_in1k", pretrained=True)
    assert_same_features(module, variables, encoder, frames[0][:, :128])


@pytest.mark.parametrize("variant", range(5))
def test_convert_efficientnet_detects_each_smaller_variant(variant):
    network = timm.create_model(f"efficientnet_b{variant}")
    assert convert_efficientnet(get_state_arrays(network), False)[0].variant == variant


@pytest.mark.parametrize("prefix", ["", "tf_"])
def test_open_efficientnet_reads_padding_from_timm_config(tmp_path, prefix):
    network = timm.create_model(f"{prefix}efficientnet_b0")
    timm.models._hub.save_for_hf(network, tmp_path, safe_serialization=True)
    assert open_efficientnet(tmp_path)[0].tensorflow == bool(prefix)
    (tmp_path / "config.json").unlink()
    with pytest.raises(InputError, match=r"config\.json.*tensorflow=True"):
        open_efficientnet(tmp_path)
    assert open_efficientnet(tmp_path, tensorflow=True)[0].tensorflow


def assert_same_normals(model, network, image):
    with torch.no_grad():
        expected = to_channels_last(network(to_channels_first(image))[-1])
    prediction = model(image)
    assert expected.std((1, 2)).min() > 1e-3
    np.testing.assert_allclose(prediction.mean, expected[..., :3], atol=1e-4)
    np.testing.assert_allclose(prediction.kappa, expected[..., 3], atol=1e-4)


def test_bae_net_matches_reference_with_nyu_checkpoint_layout(tmp_path, frames):
    image = frames[0][:, :128, :147]  # The height is even at every level; the width is mostly odd.
    network = build_random_network(Network, image)
    state = {f"module.{name}": tensor for name, tensor in network.state_dict().items()}
    torch.save({"model": state, "iter": 7}, tmp_path / "nyu.pt")
    model = flowunc.load(tmp_path / "nyu.pt")
    assert model.module == BaeNet(max_pixels=480 * 640)
    encoder = {name: tree["encoder"] for name, tree in model.variables.items()}
    assert_same_features(EfficientNet(5), encoder, network.encoder, image)
    assert_same_normals(model, network, image[:1])


def test_convert_bae_accepts_scannet_checkpoint_keys():
    with torch.device("meta"):
        state = Network(norm="batch").state_dict()
    arrays = {name: np.broadcast_to(np.float32(0), x.shape) for name, x in state.items()}
    module, variables = convert_bae(arrays)
    assert module.decoder == BaeDecoder(norm="batch")
    assert len(jax.tree.leaves(variables)) == len(get_variable_shapes(module, 1))


def test_bae_baseline_matches_reference_after_conversion(tmp_path, frames):
    image = frames[0][:, :72, :90]
    network = build_random_network(
        lambda: Network(**SMALL_NETWORK_OPTIONS | {"hidden": None}, norm="batch"), image
    )
    torch.save({"model": network.state_dict()}, tmp_path / "baseline.pt")
    run_convert(str(tmp_path / "baseline.pt"), tmp_path / "out")
    assert_same_normals(flowunc.load(tmp_path / "out"), network, image)
    with pytest.raises(InputError, match="has no iterations"):
        run_convert(str(tmp_path / "baseline.pt"), tmp_path / "other", iterations=3)


def test_normals_loss_and_gradient_match_reference_with_guided_sampling(frames):
    image, random = frames[0][:, :64, :80], np.random.default_rng(0)
    labels = random.normal(size=image.shape).astype(np.float32)
    batch = {"normals": labels, "valid": random.random(image.shape[:3]) < 0.8}
    network = build_random_network(lambda: Network(**SMALL_NETWORK_OPTIONS, norm="batch"), image)
    module, variables = convert_bae(get_state_arrays(network))
    module = module.clone(encoder=module.encoder.clone(frozen_statistics=True))

    def compute_loss(decoder):
        merged_variables = variables | {"params": variables["params"] | {"decoder": decoder}}
        keys = {"sampling": jax.random.key(0)}
        stages, _ = module.apply(
            merged_variables, image, True, batch["valid"], rngs=keys, mutable=True
        )
        return normals_loss(stages, batch)[0], [stage.points for stage in stages[1:]]

    compute_loss_and_gradient = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))
    (value, points), gradient = compute_loss_and_gradient(variables["params"]["decoder"])

    masks = [np.zeros((2, 1, 64 // scale, 80 // scale), bool) for scale in (4, 2, 1)]
    for mask, stage_points in zip(masks, points, strict=True):
        cells = np.rint(
            stage_points * (np.array(mask.shape[:1:-1]) - 1) / np.array([79, 63])
        ).astype(int)
        mask[[[0], [1]], 0, cells[..., 1], cells[..., 0]] = True
    network.decoder.train()
    maps = network(to_channels_first(image), list(map(torch.from_numpy, masks)))
    maps[0], total = reference["resize_features"](maps[0], (64, 80)), 0
    for level, mask in zip(maps, [np.ones((2, 1, 1, 1), bool), *masks], strict=True):
        rows, columns = map(np.rint, map(np.linspace, (0, 0), (63, 79), level.shape[2:]))
        ground_truth, valid = (
            x[:, rows.astype(int)][:, :, columns.astype(int)] for x in batch.values()
        )
        theta = torch.cosine_similarity(
            level[:, :3].double(), to_channels_first(ground_truth)
        ).acos()
        kappa = level[:, 3]
        nll = kappa * theta + (2 * np.pi * (1 + (-np.pi * kappa).exp()) / (kappa**2 + 1)).log()
        total += nll[torch.from_numpy(valid & mask[:, 0])].mean()
    total.backward()
    assert value == pytest.approx(total.item(), rel=1e-5)
    gradients = {name: x.grad.numpy() for name, x in network.decoder.named_parameters("decoder")}
    expected = convert_bae(get_state_arrays(network) | gradients)[1]["params"]["decoder"]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=5e-4), gradient, expected)


def test_cosine_cycle_adamw_matches_pytorch_one_cycle():
    gradients = np.random.default_rng(0).normal(0, 0.05, (20, 4)).astype(np.float32)
    reference_params = torch.ones(4, requires_grad=True)
    adamw = torch.optim.AdamW([reference_params], weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adamw, 0.1, total_steps=20)
    optimizer, params = build_cosine_cycle_adamw(0.1, 20), np.ones(4, np.float32)
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for gradient in gradients:
        reference_params.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_(reference_params, 0.1)
        adamw.step()
        schedule.step()
        updates, state = update(gradient, state, params)
        params = params + updates
    np.testing.assert_allclose(params, reference_params.detach(), atol=1e-5)


def test_convert_bae_rejects_mismatched_checkpoint_by_name():
    arrays = get_state_arrays(Network(**SMALL_NETWORK_OPTIONS))
    del arrays["decoder.out_conv_res2.4.bias"]
    with pytest.raises(InputError, match="missing: params/decoder/out_conv_res2/dense2/bias"):
        convert_bae(arrays)
    with pytest.raises(InputError, match="none of EfficientNet-B0 to B5"):
        convert_efficientnet(get_state_arrays(timm.create_model("resnet18")), False)
