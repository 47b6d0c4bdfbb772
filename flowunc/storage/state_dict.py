"""Third-party state dicts: reading one from a file, and mapping it onto a Flax variable tree."""

import os
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import traverse_util

from flowunc.errors import InputError
from flowunc.filesystem import as_path
from flowunc.storage.torch_reader import (
    FORMAT_ERRORS,
    AllocationBudget,
    Checkpoint,
    is_torch_archive,
    read_archive,
)

type StateDict = Mapping[str, np.ndarray]
type VariableShapes = Mapping[str, tuple[int, ...]]

_WRAPPER_PREFIXES = re.compile(r"^((module|_orig_mod)\.)+")  # From DataParallel and torch.compile.
_UNREADABLE_MESSAGE = "not a flowunc model or a checkpoint, or truncated"


def read_checkpoint(path: str | os.PathLike) -> dict[str, np.ndarray]:
    """Returns the state dict of `read_checkpoint_with_options`."""
    return read_checkpoint_with_options(path).state_dict


def read_checkpoint_with_options(path: str | os.PathLike) -> Checkpoint:
    """Reads a safetensors file or a file that `torch.save` wrote.

    The content determines the format, not the suffix.

    Returns:
        The arrays by key, without the prefixes of DataParallel and `torch.compile`. They keep their
        stored dtypes, and may be views of the same memory. Only `torch.save` stores options.

    Raises:
        InputError: If the file is not a readable checkpoint.
    """
    path = as_path(path)
    with path.open("rb") as file:
        header = file.read(64)
    if header.startswith(b"version https://git-lfs"):
        raise InputError("is a Git LFS pointer, not the weights; run `git lfs pull`")
    state_dict, options = _read_torch(path) if is_torch_archive(header) else _read_safetensors(path)
    unprefixed = {_WRAPPER_PREFIXES.sub("", key): array for key, array in state_dict.items()}
    return Checkpoint(unprefixed if len(unprefixed) == len(state_dict) else state_dict, options)


def convert_key_to_path(key: str, rename_rules: Mapping[str, str]) -> str:
    """Returns the Flax variable path for a PyTorch key, after each substitution in order."""
    for pattern, replacement in rename_rules.items():
        key = re.sub(pattern, replacement, key)
    collection = "batch_stats" if ".running_" in key else "params"
    return "/".join([collection, *key.replace(".running_", ".").split(".")])


def get_variable_shapes(module: nn.Module, image_count: int) -> VariableShapes:
    """Returns the shape of each variable by path, for a module that takes `image_count` images."""
    image = jax.ShapeDtypeStruct((1, 8, 8, 3), jnp.float32)
    variables = jax.eval_shape(lambda x: module.init(jax.random.key(0), *[x] * image_count), image)
    return {path: x.shape for path, x in traverse_util.flatten_dict(variables, sep="/").items()}


def assign_variables(
    state_dict: StateDict,
    module: nn.Module,
    shapes: VariableShapes,
    get_path: Callable[[str], str],
    ignored_keys: str,
) -> dict[str, Any]:
    """Builds a tree of float32 variables from `state_dict`.

    Args:
        state_dict: The arrays, in PyTorch's axis order.
        module: The module that an error message names.
        shapes: The expected shape of each variable, by path.
        get_path: A function from a PyTorch key to a variable path.
        ignored_keys: A regular expression for the keys to skip.

    Raises:
        InputError: With one line for each array that is unexpected, of the wrong shape or dtype,
            not finite, different from its duplicate, or missing.
    """
    variables: dict[str, np.ndarray] = {}
    problems = []
    for key, torch_array in sorted(state_dict.items()):
        if re.fullmatch(rf".*\.num_batches_tracked|{ignored_keys}", key):
            continue
        path, array = get_path(key), _to_channels_last(torch_array)
        if path not in shapes:
            problems.append(f"unexpected: {key} {torch_array.shape}")
        elif array.shape != shapes[path]:
            kernel_shape = (
                tuple(shapes[path][i] for i in (3, 2, 0, 1)) if "kernel" in path else None
            )
            expected_shape = kernel_shape or shapes[path]
            problems.append(f"wrong shape: {key} {torch_array.shape}, expected {expected_shape}")
        elif not jnp.issubdtype(torch_array.dtype, jnp.floating):  # Quantised, without its scale.
            problems.append(f"not floating-point: {key} ({torch_array.dtype})")
        elif not np.isfinite(array).all():
            problems.append(f"not finite: {key}")
        elif not np.array_equal(variables.get(path, array), array):
            problems.append(f"differs from its duplicate: {key}")
        variables[path] = array
    problems += [
        f"missing: {path} {shape}" for path, shape in shapes.items() if path not in variables
    ]
    if problems:
        summary = f"does not match {type(module).__name__}, with {len(problems)} mismatch(es):"
        raise InputError("\n  ".join([summary, *problems]))
    return traverse_util.unflatten_dict(variables, sep="/")


def _read_safetensors(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "np") as file:
            return Checkpoint({key: file.get_tensor(key) for key in file.keys()}, {})  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise InputError(f"{_UNREADABLE_MESSAGE} ({error})") from None


def _read_torch(path: Path) -> Checkpoint:
    budget = AllocationBudget(path.stat().st_size)
    # zipfile and pickletools warn about some malformed input, besides raising errors.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            return read_archive(file, budget)
        except InputError:
            raise
        except FORMAT_ERRORS as error:
            cause = " ".join(str(error)[:300].split()) or type(error).__name__
            raise InputError(f"{_UNREADABLE_MESSAGE} ({cause})") from None


def _to_channels_last(array: np.ndarray) -> np.ndarray:
    """Also expands the weight of a linear layer or a 1D convolution to a 2D convolution kernel."""
    if array.ndim in (2, 3):
        array = np.expand_dims(array, tuple(range(array.ndim, 4)))
    return np.asarray(array.transpose(2, 3, 1, 0) if array.ndim == 4 else array, np.float32, "C")
