"""Resolution of a model source (shipped name, path or hub name) to a module and its variables."""

import os
import re
from pathlib import Path
from typing import Any

import flax.linen as nn

from flowunc.errors import InputError, prefix_errors
from flowunc.filesystem import as_path, open_local_copy, resolve_path
from flowunc.storage import hub
from flowunc.storage.bae import convert_bae, is_bae_state_dict
from flowunc.storage.model_file import (
    MODEL_FILENAME,
    SHIPPED_MODEL_PATHS,
    is_saved_model,
    read_model,
)
from flowunc.storage.raft import convert_raft
from flowunc.storage.state_dict import read_checkpoint_with_options


def open_model(
    source: str | os.PathLike,
    module: nn.Module | None = None,
    encoder: str | os.PathLike | None = None,
) -> tuple[nn.Module, dict[str, Any]]:
    """Reads a flowunc model file, or converts a third-party checkpoint.

    Args:
        source: A shipped model's name, a model file, a checkpoint, a directory that contains
            model.safetensors, or a hub name.
        module: A module to use instead of the stored or inferred one.
        encoder: The directory of the pretrained encoder, if the model file refers to one by name.

    Returns:
        The module and its NumPy variables.

    Raises:
        InputError: If `source` does not exist or is not a supported model.
    """
    weights_path = resolve_weights_path(source)
    with open_local_copy(weights_path) as path:
        if is_saved_model(path):
            return read_model(path, module, encoder)
        with prefix_errors(os.fspath(source) if hub.is_hub_name(source) else path):
            state_dict, options = read_checkpoint_with_options(path)
            if is_bae_state_dict(state_dict):
                return convert_bae(state_dict, module)
            name = _get_checkpoint_name(source, weights_path)
            return convert_raft(state_dict, module, options=options, name=name)


def resolve_weights_path(source: str | os.PathLike) -> Path:
    """Returns the path of the weights file, which is downloaded if `source` is a hub name.

    Raises:
        InputError: If there is no such file.
    """
    if hub.is_hub_name(source):
        return hub.download_file(str(source), MODEL_FILENAME)
    is_shipped = isinstance(source, str) and source in SHIPPED_MODEL_PATHS
    path = SHIPPED_MODEL_PATHS[str(source)] if is_shipped else as_path(source)
    if path.is_dir():
        path /= MODEL_FILENAME
    if not path.is_file():
        raise InputError(f"{path}: no such model; the shipped ones are {list(SHIPPED_MODEL_PATHS)}")
    return path


def _get_checkpoint_name(source: str | os.PathLike, path: Path) -> str:
    """Returns the name of the file, or of the hub repository that it is from, without the owner."""
    if hub.is_hub_name(source):
        return str(source).partition("/")[2]
    if path.stem not in ("model", "pytorch_model"):
        return path.stem
    match resolve_path(path.parent).parts:
        case (*_, directory, "snapshots", _) | (*_, directory):  # First, the hub cache's layout.
            name = directory.rpartition("--")[2]
    # Any other directory, such as "spring-2025", describes something other than the weights.
    return name if re.search("raft|tartan", name, re.IGNORECASE) else path.stem
