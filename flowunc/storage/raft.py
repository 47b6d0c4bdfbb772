"""Conversion of the state dicts of RAFT, GMA and SEA-RAFT."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

import flax.linen as nn
import numpy as np

from flowunc.errors import InputError
from flowunc.models import raft
from flowunc.storage.state_dict import (
    StateDict,
    VariableShapes,
    assign_variables,
    convert_key_to_path,
    get_variable_shapes,
)

_POSITION_TABLE_KEYS = "att.pos_emb.rel_height.weight", "att.pos_emb.rel_width.weight"
# GMA registers these in every variant, but uses the tables only in the positional ones.
_POSITION_INDEX_KEY = r"att\.pos_emb\.rel_ind"
_POSITION_KEYS = rf"{_POSITION_INDEX_KEY}|att\.pos_emb\.rel_(height|width)\.weight"
_MAX_Z_SCORE = 8  # Untrained tables exceed it with a probability below 1e-7.
# SEA-RAFT's options that change the meaning of its scale channels, and their published values.
_MIXTURE_OPTIONS = {"use_var": True, "var_min": 0, "var_max": 10}
_TORCHVISION_TO_AUTHORS = {
    r"^feature_encoder\.": "fnet.",
    r"^context_encoder\.": "cnet.",
    r"^([fc]net)\.conv\.": r"\1.conv2.",
    r"\.convnormrelu\.": ".convnormrelu1.",
    r"\.convnormrelu(\d)\.0\.": r".conv\1.",
    r"\.convnormrelu(\d)\.1\.": r".norm\1.",
    r"\.motion_encoder\.conv(?:(c)orr|(f)low)?(\d?)\.0\.": r".encoder.conv\1\2\3.",
    r"\.recurrent_block\.convgru(\d)\.(conv[zrq])\.": r".gru.\2\1.",
    r"^mask_predictor\.convrelu\.0\.": "mask.0.",
    r"^mask_predictor\.conv\.": "mask.2.",
}
_AUTHORS_TO_FLAX = {
    r"^fnet\.": "features.",
    r"^cnet\.": "context.",
    r"\.(layer\d)\.(\d+)\.": r".\1_\2.",
    r"\.bn(\d)\.": r".norm\1.",
    r"\.final_conv\.": ".conv2.",
    r"\.downsample\.0\.": ".shortcut.",
    r"\.(downsample\.1|norm3)\.": ".shortcut_norm.",  # One layer, stored under both names.
    r"^update_block\.encoder\.": "motion.",
    r"^update_block\.": "",
    r"^gru\.(conv[zrq])\.": r"gru.\g<1>1.",
    r"^(mask|upsample_weight)\.": "mask_head.",
    r"^(\w+_head)\.0\.": r"\1.conv1.",
    r"^(\w+_head)\.2\.": r"\1.conv2.",
    r"^att\.pos_emb\.(rel_\w+)\.weight$": r"aggregator.\1",
    r"^att\.": "aggregator.",
    r"^refine\.(\d)\.": r"refiners_\1.",
    r"(norm\d?)\.weight$": r"\1.scale",
    r"\.weight$": ".kernel",
}


def convert_raft(
    state_dict: StateDict,
    module: nn.Module | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    name: str = "",
) -> tuple[nn.Module, dict[str, Any]]:
    """Converts a state dict of the authors or of torchvision to a module and its variables.

    Args:
        state_dict: The arrays, by PyTorch key.
        module: A module to return instead of the inferred one. If it is of the RAFT family, the
            arrays must fit it.
        options: The training options stored in the checkpoint, which name variants with equal keys.
        name: The checkpoint's file or repository name, which identifies SEA-RAFT's Spring weights.

    Raises:
        InputError: If the keys match no supported network, the arrays do not match the module, or
            the variant is unsupported or ambiguous.
    """
    target_module = _infer_module({_convert_key(key) for key in state_dict})
    if target_module is None:
        first_keys = ", ".join(sorted(state_dict)[:3]) or "none"
        raise InputError(
            "not a flowunc model, nor a checkpoint of RAFT, GMA or SEA-RAFT, or of Bae et al. "
            f"(its {len(state_dict)} keys start with: {first_keys})"
        )
    if isinstance(module, raft.RAFTBase):
        target_module = module.clone(head=None)
    elif isinstance(target_module, raft.GMA):
        target_module = target_module.clone(attention=_infer_attention(state_dict, options or {}))
    elif isinstance(target_module, raft.SEARAFT):
        target_module = target_module.clone(**_infer_sea_raft_fields(options or {}, name))
    shapes = _get_shapes(target_module)
    has_tables = "params/aggregator/rel_height" in shapes
    ignored_keys = _POSITION_INDEX_KEY if has_tables else _POSITION_KEYS
    variables = assign_variables(state_dict, target_module, shapes, _convert_key, ignored_keys)
    return module or target_module, variables


def convert_resnet_encoders(state_dict: StateDict, module: raft.SEARAFT) -> dict[str, Any]:
    """Returns variables for both of SEA-RAFT's encoders, from a ResNet of torchvision or timm.

    Only the ResNet's stem and first three stages are used.

    Raises:
        InputError: If the arrays do not match the encoders of `module`.
    """
    trunk = {key: array for key, array in state_dict.items() if not re.match(r"layer4\.|fc\.", key)}
    encoders = {f"{net}.{key}": array for net in ("fnet", "cnet") for key, array in trunk.items()}
    if "conv1.weight" in trunk and trunk["conv1.weight"].ndim == 4:
        # The context encoder's input is both frames.
        encoders["cnet.conv1.weight"] = np.tile(trunk["conv1.weight"], (1, 2, 1, 1))
    for key, array in list(encoders.items()):
        if array.ndim == 4:
            encoders.setdefault(key.replace(".weight", ".bias"), np.zeros(len(array)))
    shapes = {
        path: shape
        for path, shape in _get_shapes(raft.SEARAFT(blocks=module.blocks)).items()
        if re.match(r"\w+/(features|context)/(?!conv2/)", path)
    }
    return assign_variables(encoders, module, shapes, _convert_key, _POSITION_KEYS)


def _convert_key(key: str) -> str:
    return convert_key_to_path(key, _TORCHVISION_TO_AUTHORS | _AUTHORS_TO_FLAX)


def _infer_module(paths: Collection[str]) -> raft.RAFTBase | None:
    def has_param(pattern: str) -> bool:
        return any(re.match(f"params/{pattern}", path) for path in paths)

    if has_param("refiners_"):
        constructor: Any = (
            raft.SEARAFTMedium if has_param(r"\w+/layer\d_[2-5]/") else raft.SEARAFTSmall
        )
    elif has_param("aggregator/"):
        constructor = raft.GMA
    elif has_param("gru/|params/motion/convc1/"):
        constructor = raft.RAFTSmall if has_param(r"\w+/layer\d_\d/conv3/") else raft.RAFTLarge
    else:
        return None
    # Fine-tuning on small batches would otherwise overwrite the batch statistics.
    return constructor(frozen_statistics=True)


def _infer_attention(state_dict: StateDict, options: Mapping[str, Any]) -> str:
    """All variants of GMA have the same keys, but each trains only the arrays that it uses."""
    if options.keys() & {"position_only", "position_and_content"}:
        variants = (name for name in ("position_only", "position_and_content") if options.get(name))
        return next(variants, "content")
    tables = (state_dict[key] for key in _POSITION_TABLE_KEYS if key in state_dict)
    if any(map(_is_table_trained, tables)) or _has_only_queries_trained(state_dict):
        raise InputError(
            "its attention weights were trained as in a positional variant of GMA "
            "(--position_only or --position_and_content), but it does not record which. Open it "
            "with flowunc.load(path, module=flowunc.models.GMA(attention=...)), passing "
            "'position_only', 'position_and_content' or 'content'"
        )
    return "content"


def _is_table_trained(table: np.ndarray) -> bool:
    """Tests whether a position table differs from its initial, standard normal, distribution.

    Training changes the rows of small offsets most, and adjacent rows alike. So for windows around
    the centre row, the statistics are the squares of the entries and of the column sums.
    """
    if table.ndim != 2 or not 0 < np.abs(table).max(initial=0) < np.inf:  # Zeros have no effect.
        return False
    table, center = table.astype(np.float64), len(table) // 2
    table /= min(np.sqrt(np.mean(table**2)), 1)  # Weight decay also shrinks an unused table.
    for radius in 0, 1, 4, 12, 40, center:
        window = table[max(center - radius, 0) : center + radius + 1]
        for samples in window, window.sum(0) / np.sqrt(len(window)):
            if abs(np.mean(samples**2) - 1) > _MAX_Z_SCORE * np.sqrt(2 / samples.size):
                return True
    return False


def _has_only_queries_trained(state_dict: StateDict) -> bool:
    """With `position_only`, the key projection gets no gradient and stays in its initial range."""
    kernel = state_dict.get("att.to_qk.weight")
    if kernel is None or kernel.shape != (256, 128, 1, 1):
        return False
    max_query, max_key = np.abs(kernel.astype(np.float32)).reshape(2, -1).max(1)
    initial_bound = 1.01 * 128**-0.5  # PyTorch's default, with a margin for rounding to bfloat16.
    return bool(max_key < initial_bound < max_query)


def _infer_sea_raft_fields(options: Mapping[str, Any], name: str) -> dict[str, Any]:
    for option, expected in _MIXTURE_OPTIONS.items():
        if options.get(option, expected) != expected:
            raise InputError(
                f"is a variant of SEA-RAFT with {option}={options[option]}, but the uncertainty is "
                f"implemented only for {option}={expected}. For its flow alone, open it with "
                "flowunc.load(path, module=flowunc.models.SEARAFT(...))"
            )
    # The authors resize the frames by 2 ** scale, with a scale of -1 for Spring and otherwise 0.
    scale = options.get("scale", -1 if re.search(r"(?<![a-z])spring(?![a-z])", name.lower()) else 0)
    if scale not in range(-4, 1):
        raise InputError(
            f"is a variant of SEA-RAFT with scale={scale}, but only integers in -4..0 are supported"
        )
    return {
        "downscale": 2 ** -int(scale),
        "iterations": options.get("iters", raft.SEARAFT.iterations),
    }


@functools.lru_cache(maxsize=8)
def _get_shapes(module: raft.RAFTBase) -> VariableShapes:
    return get_variable_shapes(module, image_count=2)
