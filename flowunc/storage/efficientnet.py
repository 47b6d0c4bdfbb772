"""Loading of pretrained EfficientNet encoders, from the hub or from local files."""

import json
import os
import re
from pathlib import Path
from typing import Any

from flowunc.errors import InputError, prefix_errors
from flowunc.filesystem import open_local_copy
from flowunc.models.normals.efficientnet import EfficientNet
from flowunc.storage import hub
from flowunc.storage.bae import convert_efficientnet
from flowunc.storage.resolver import resolve_weights_path
from flowunc.storage.state_dict import read_checkpoint

_CONFIG_FILENAME = "config.json"


def open_efficientnet(
    source: str | os.PathLike, *, tensorflow: bool | None = None
) -> tuple[EfficientNet, dict[str, Any]]:
    """Loads timm's weights for EfficientNet-B0 to B5.

    Args:
        source: A hub name such as "timm/efficientnet_b0.ra_in1k", a local copy of that repository,
            or a weights file.
        tensorflow: Whether the weights are `tf_efficientnet` ones, which use different padding. The
            arrays do not show this, so by default it is read from the config.json beside them.

    Returns:
        The encoder module and its NumPy variables.

    Raises:
        InputError: If the weights are unavailable or match no variant, or if `tensorflow` is None
            and config.json is missing or invalid.
    """
    path = resolve_weights_path(source)
    config_path = path.with_name(_CONFIG_FILENAME)
    if tensorflow is None and hub.is_hub_name(source):
        config_path = hub.download_file(str(source), _CONFIG_FILENAME)
    with prefix_errors(os.fspath(source)), open_local_copy(path) as local_path:
        tensorflow = _is_tensorflow_config(config_path) if tensorflow is None else tensorflow
        return convert_efficientnet(read_checkpoint(local_path), tensorflow)


def as_encoder(variables: dict[str, Any]) -> dict[str, Any]:
    """Nests an encoder's variables under "encoder", their path in a `BaeNet`.

    Args:
        variables: The encoder's variables by collection, as `open_efficientnet` returns them.

    Returns:
        A partial variable tree for a `BaeNet`.
    """
    return {collection: {"encoder": tree} for collection, tree in variables.items()}


def _is_tensorflow_config(config_path: Path) -> bool:
    try:
        architecture = json.loads(config_path.read_bytes())["architecture"]
        match = re.match(r"(tf_)?efficientnet_b[0-5]($|\.|_(a[ap]|ns)$)", architecture)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise InputError(
            f"needs timm's {_CONFIG_FILENAME} in the same directory to determine the padding; "
            "or pass tensorflow=True for `tf_efficientnet` weights and tensorflow=False for others"
        ) from None
    if not match:  # A variant such as efficientnet_blur_b0 has the same arrays, but other layers.
        raise InputError(
            f"its {_CONFIG_FILENAME} names the architecture {architecture!r}, but only "
            "efficientnet_b0 to b5 and tf_efficientnet_b0 to b5 are supported"
        )
    return bool(match[1])
