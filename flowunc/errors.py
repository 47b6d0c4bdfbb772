"""The exceptions that flowunc raises, and context managers that convert others to one line."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterator

# The distributions that setup.cfg's markers exclude on Python 3.15 and later.
EXCLUDED_DISTRIBUTIONS = frozenset({"array-record", "grain", "h5py", "tensorflow-datasets"})
_DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class InputError(ValueError):
    """An array, file or option is invalid. The message names it and the rule that it violates."""


class DivergedError(FloatingPointError):
    """A loss or a parameter became NaN or infinite during training."""


class MissingLibraryError(ModuleNotFoundError):
    """A feature requires a library that is not installed. The message names both."""


@contextlib.contextmanager
def prefix_errors(source: str | os.PathLike[str]) -> Iterator[None]:
    """Prefixes the message of any `InputError` with `source`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


@contextlib.contextmanager
def wrap_parse_errors(source: str | os.PathLike[str], problem: str) -> Iterator[None]:
    """Converts any exception to an `InputError` that names `source`, `problem` and the cause.

    Parsers raise exceptions of many types on corrupt input.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = f"it has no {error}" if type(error) is KeyError else str(error)
        cause = " ".join(cause.split())[:300] or type(error).__name__
        raise InputError(f"{source}: {problem} ({cause})") from None


def find_disk_full_cause(message: str) -> str | None:
    """Returns the text of a disk-full errno in `message`. Orbax and ArrayRecord report no errno."""
    return next((x for x in map(os.strerror, _DISK_FULL_ERRNOS) if x in message), None)


@contextlib.contextmanager
def wrap_disk_full_errors(
    path: str | os.PathLike[str], get_hint: Callable[[], str]
) -> Iterator[None]:
    """Converts a disk-full error to an `OSError` that names `path` and ends in `get_hint()`."""
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        if not isinstance(error, InputError) and (cause := find_disk_full_cause(str(error))):
            raise OSError(f"{path}: {cause.lower()}; {get_hint()}") from error
        raise


@contextlib.contextmanager
def require_library(module_name: str, feature: str) -> Iterator[None]:
    """Wraps the import of `module_name`, and raises `MissingLibraryError` if it is not installed.

    Args:
        module_name: the library's top-level module.
        feature: what needs the library, as the subject of the error message.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != module_name:  # The library is installed, but one of its imports failed.
            raise
        distribution = module_name.replace("_", "-")
        if distribution in EXCLUDED_DISTRIBUTIONS and sys.version_info >= (3, 15):
            hint = "which flowunc installs only on Python 3.12 to 3.14; use one of those versions"
        else:
            hint = f"which is not installed; run `pip install {distribution}`"
        message = f"{feature} requires {distribution}, {hint}"
        raise MissingLibraryError(message, name=module_name) from None
