"""Reading a config file and applying command-line overrides.

A config is a Python file with two functions. `get_config()` returns an `ml_collections.ConfigDict`
of plain values, and `build(config)` converts it to the arguments of `flowunc.train`.
"""

import ast
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from flowunc.errors import InputError

_CONFIG_DIRECTORY = Path(__file__).parent.parent / "configs"


def read_config(
    source: str | os.PathLike[str], overrides: Sequence[str] = ()
) -> tuple[ConfigDict, Callable[[ConfigDict], dict[str, Any]]]:
    """Runs a config file.

    Args:
        source: the name of a shipped config, or the path of a Python file.
        overrides: changes to the config, each written `name=value`.

    Returns:
        The locked config with the overrides applied, and the file's `build` function.

    Raises:
        InputError: `source` is not a config, or an override is invalid.
    """
    shipped_paths = {path.stem: path for path in _CONFIG_DIRECTORY.glob("[a-z]*.py")}
    path = shipped_paths.get(source) if isinstance(source, str) else None
    path = path or Path(source).expanduser()
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"{source}: not a Python config file, nor one of {sorted(shipped_paths)}")
    if path not in shipped_paths.values():
        # Like a script, it may import modules from its directory.
        sys.path.insert(0, str(path.resolve().parent))
    namespace = runpy.run_path(str(path))
    if not {"get_config", "build"} <= namespace.keys():
        raise InputError(f"{source}: a config must define get_config() and build(config)")
    config = namespace["get_config"]().lock()
    for override in overrides:
        apply_override(config, override)
    return config, namespace["build"]


def apply_override(config: ConfigDict, override: str) -> None:
    """Applies `name=value` in place. The value is a Python literal unless the field is a string."""
    name, separator, text = override.partition("=")
    if not separator:
        raise InputError(f"{override}: an override must have the form name=value")
    try:
        value = text if isinstance(config[name], str) else ast.literal_eval(text)
        config.update_from_flattened_dict({name: value})
    except Exception as error:  # Python's parser and ConfigDict raise many exception types.
        raise InputError(f"{override}: {' '.join(str(error).split())}") from None
