"""Pretrained DINOv2 encoders, which a model file may refer to by name instead of storing."""

import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flowunc.errors import InputError
from flowunc.filesystem import as_path, open_local_copy
from flowunc.models.normals.dinov2 import DINOv2
from flowunc.storage import hub
from flowunc.storage.state_dict import StateDict, read_checkpoint


class PinnedEncoder(NamedTuple):
    """The exact weights that an encoder name refers to."""

    revision: str  # A commit on the hub.
    digest: str  # Of the arrays and not of the file, so that it is independent of the file format.


DINOV2_SMALL = "facebook/dinov2-small"
PINNED_ENCODERS = {
    DINOV2_SMALL: PinnedEncoder(
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "b1820a25d8ef5e4c63a42f8f534586d66ec4b5e7d44c7c01598dff6b292c121e",
    )
}
_WEIGHTS_FILENAMES = "model.safetensors", "pytorch_model.bin"


def load_encoder_variables(
    name: str, module: DINOv2, local_path: str | os.PathLike | None = None
) -> dict[str, Any]:
    """Loads a pinned encoder's weights and verifies their digest.

    Args:
        name: A key of `PINNED_ENCODERS`.
        module: The encoder whose variables to return.
        local_path: The weights file or its directory. By default, the hub or its cache is used.

    Raises:
        InputError: If `name` is unknown, or if the weights are unavailable or not the pinned ones.
    """
    if name not in PINNED_ENCODERS:
        raise InputError(f"this version of flowunc has no encoder named {name!r}")
    path = (
        _download_weights(name) if local_path is None else _find_weights(name, as_path(local_path))
    )
    with open_local_copy(path) as local_file:
        try:
            state_dict = read_checkpoint(local_file)
            if compute_digest(state_dict) != PINNED_ENCODERS[name].digest:
                raise InputError(
                    f"holds other weights than {name}, which the decoder was trained with"
                )
        except InputError as error:
            raise InputError(f"{path}: {error}. {_format_download_hint(name)}") from None
    return convert_dinov2(state_dict, module)


def compute_digest(state_dict: StateDict) -> str:
    """Returns the SHA-256 of the arrays as little-endian float32, in the order of their keys."""
    hasher = hashlib.sha256()
    for key in sorted(state_dict):
        hasher.update(np.ascontiguousarray(state_dict[key], "<f4").data)
    return hasher.hexdigest()


def convert_dinov2(state_dict: StateDict, module: DINOv2) -> dict[str, Any]:
    """Converts a state dict of the transformers library to the variables of `module`.

    Blocks that `module` does not build are skipped.

    Raises:
        InputError: If an array is missing or has the wrong shape.
    """
    width, grid_size, stride = module.width, module.positions, module.stride

    def get_array(key: str, *shape: int) -> np.ndarray:
        if key not in state_dict or state_dict[key].shape != shape:
            raise InputError(
                f"does not match DINOv2 of width {width}: it has no {key} of shape {shape}"
            )
        return np.asarray(state_dict[key], np.float32)

    def convert_norm(name: str) -> dict[str, np.ndarray]:
        return {
            "scale": get_array(f"{name}.weight", width),
            "bias": get_array(f"{name}.bias", width),
        }

    def convert_linear(
        *names: str, in_features: int = width, out_features: int = width
    ) -> dict[str, np.ndarray]:
        return {
            "kernel": np.hstack(
                [get_array(f"{name}.weight", out_features, in_features).T for name in names]
            ),
            "bias": np.hstack([get_array(f"{name}.bias", out_features) for name in names]),
        }

    def convert_block(name: str) -> dict[str, Any]:
        qkv_names = (f"{name}.attention.attention.{part}" for part in ("query", "key", "value"))
        return {
            "attention": {
                "qkv": convert_linear(*qkv_names),
                "out": convert_linear(f"{name}.attention.output.dense"),
            },
            "fc1": convert_linear(f"{name}.mlp.fc1", out_features=4 * width),
            "fc2": convert_linear(f"{name}.mlp.fc2", in_features=4 * width),
            **{f"norm{i}": convert_norm(f"{name}.norm{i}") for i in (1, 2)},
            **{f"scale{i}": get_array(f"{name}.layer_scale{i}.lambda1", width) for i in (1, 2)},
        }

    positions = get_array("embeddings.position_embeddings", 1, 1 + grid_size**2, width)[0]
    patch_kernel = get_array(
        "embeddings.patch_embeddings.projection.weight", width, 3, stride, stride
    )
    params = {
        "patches": {
            "kernel": patch_kernel.transpose(2, 3, 1, 0).reshape(-1, width),
            "bias": get_array("embeddings.patch_embeddings.projection.bias", width),
        },
        "positions": positions[1:].reshape(grid_size, grid_size, width),
        "summary": get_array("embeddings.cls_token", 1, 1, width)[0, 0] + positions[0],
        "norm": convert_norm("layernorm"),
        **{f"block_{i}": convert_block(f"encoder.layer.{i}") for i in range(max(module.taps))},
    }
    return {"params": params}


def _download_weights(name: str) -> Path:
    try:
        return hub.download_pinned_file(name, _WEIGHTS_FILENAMES[0], PINNED_ENCODERS[name].revision)
    except InputError as error:
        raise InputError(f"the encoder {error}. {_format_download_hint(name)}") from None


def _find_weights(name: str, local_path: Path) -> Path:
    for path in (local_path, *(local_path / filename for filename in _WEIGHTS_FILENAMES)):
        if path.is_file():
            return path
    problem = f"has no {_WEIGHTS_FILENAMES[0]}" if local_path.is_dir() else "no such directory"
    raise InputError(f"{local_path}: {problem}. {_format_download_hint(name)}")


def _format_download_hint(name: str) -> str:
    revision = PINNED_ENCODERS[name].revision
    return (
        f"Fetch https://huggingface.co/{name}/resolve/{revision}/{_WEIGHTS_FILENAMES[0]} into a "
        "directory, and pass it to `flowunc normals` as --encoder DIRECTORY. For the other "
        "commands, `flowunc.load('normals', encoder=DIRECTORY).save(FILE)` writes a model file "
        "that includes the encoder"
    )
