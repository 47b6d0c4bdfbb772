"""Conversion of the state dicts of Bae et al. (2021), and of their encoder, timm's EfficientNet."""

import math
import re
from typing import Any

import flax.linen as nn

from flowunc.errors import InputError
from flowunc.models.normals.bae import PUBLISHED_SIZE, BaeDecoder, BaeNet
from flowunc.models.normals.efficientnet import VARIANTS, EfficientNet
from flowunc.storage.state_dict import (
    StateDict,
    assign_variables,
    convert_key_to_path,
    get_variable_shapes,
)

_ENCODER_PREFIX = "encoder.original_model."
# The layers after the head's convolution.
_IGNORED_KEYS = rf"({re.escape(_ENCODER_PREFIX)})?(bn2|classifier)\..*"
_RENAME_RULES = {
    r"\.original_model\.": ".",
    r"blocks\.(\d)\.(\d+)\.(se\.)?": r"blocks_\1_\2.",
    r"\._net\.0\.": ".conv1.",
    r"\._net\.1\.": ".norm1.",
    r"\._net\.3\.": ".conv2.",
    r"\._net\.4\.": ".norm2.",
    **{rf"(out_conv_res\d)\.{2 * layer}\.": rf"\1.dense{layer}." for layer in range(4)},
    r"((bn|norm)\d)\.weight$": r"\1.scale",
    r"\.weight$": ".kernel",
}


def is_bae_state_dict(state_dict: StateDict) -> bool:
    """Returns whether `state_dict` has the encoder and decoder keys of Bae et al.'s network."""
    return (
        f"{_ENCODER_PREFIX}conv_stem.weight" in state_dict
        and "decoder.up1._net.0.weight" in state_dict
    )


def convert_bae(
    state_dict: StateDict, module: nn.Module | None = None
) -> tuple[nn.Module, dict[str, Any]]:
    """Converts a state dict of Bae et al. to a module and its variables.

    The keys determine the normalisation, the widths and whether the decoder is the baseline. They
    do not determine the loss that it was trained with.

    Args:
        state_dict: The arrays, by PyTorch key.
        module: A module to return instead of the inferred one.

    Raises:
        InputError: If the arrays do not match the module.
    """

    def get_width(layer_name: str) -> int:
        if (key := f"decoder.{layer_name}.weight") not in state_dict or not state_dict[key].ndim:
            raise InputError(f"does not match BaeNet: it has no {key}")
        return len(state_dict[key])

    refined = "decoder.conv3.weight" not in state_dict
    decoder = BaeDecoder(
        (get_width("conv2"), *(get_width(f"up{level}._net.0") for level in range(1, 5))),
        "batch" if "decoder.up1._net.1.running_mean" in state_dict else "group",
        refined=refined,
        hidden=get_width("out_conv_res1.0") if refined else BaeDecoder.hidden,
    )
    inferred_module = BaeNet(
        EfficientNet(_infer_variant(state_dict, _ENCODER_PREFIX)),
        decoder,
        math.prod(PUBLISHED_SIZE),
    )
    target_module = module if isinstance(module, BaeNet) else inferred_module
    return module or inferred_module, _convert_variables(state_dict, target_module)


def convert_efficientnet(
    state_dict: StateDict, tensorflow: bool
) -> tuple[EfficientNet, dict[str, Any]]:
    """Converts timm's state dict for EfficientNet-B0 to B5 to a module and its variables."""
    module = EfficientNet(_infer_variant(state_dict, ""), tensorflow)
    return module, _convert_variables(state_dict, module)


def _infer_variant(state_dict: StateDict, prefix: str) -> int:
    block_count = sum(key.endswith(".conv_dw.weight") for key in state_dict)
    head_widths = [
        array.shape[:1] for key, array in state_dict.items() if key == f"{prefix}conv_head.weight"
    ]
    for variant in VARIANTS:
        module = EfficientNet(variant)
        expected_widths = [(module.scale_channels(1280),)]
        if block_count == sum(module.get_block_counts()) and head_widths == expected_widths:
            return variant
    raise InputError(
        f"matches none of EfficientNet-B0 to B5: it has {block_count} depthwise convolutions"
    )


def _convert_variables(state_dict: StateDict, module: nn.Module) -> dict[str, Any]:
    shapes = get_variable_shapes(module, image_count=1)
    return assign_variables(
        state_dict,
        module,
        shapes,
        lambda key: convert_key_to_path(key, _RENAME_RULES),
        _IGNORED_KEYS,
    )
