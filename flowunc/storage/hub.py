"""Downloads from the Hugging Face hub."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from flowunc.errors import InputError

_WEIGHTS_SUFFIXES = ".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".pkl", ".tar", ".npz"
_OUTPUT_DIRECTORIES = "runs/", "out/"  # Where the manual's examples and the commands write models.


def is_hub_name(source: str | os.PathLike) -> bool:
    """Returns whether `source` is a string "owner/name" that does not resemble a local path."""
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        return False
    return not (
        source.endswith(_WEIGHTS_SUFFIXES)
        or source.startswith(_OUTPUT_DIRECTORIES)
        or Path(source).parent.exists()
    )


def download_file(repo_id: str, filename: str) -> Path:
    """Returns the file's path in the hub's local cache, which also works offline.

    Raises:
        InputError: If the file is not cached and cannot be downloaded.
    """
    import huggingface_hub

    with _wrap_hub_errors(repo_id, filename):
        return Path(huggingface_hub.hf_hub_download(repo_id, filename))


def download_pinned_file(repo_id: str, filename: str, commit: str) -> Path:
    """Returns the cache path of the file at `commit`. A cached file needs no request to the hub.

    Raises:
        InputError: If the file is not cached and cannot be downloaded.
    """
    import huggingface_hub
    from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT

    if isinstance(
        path := huggingface_hub.try_to_load_from_cache(repo_id, filename, None, commit), str
    ):
        return Path(path)
    with _wrap_hub_errors(repo_id, filename):
        # One metadata request fails fast; a download would retry an unreachable hub for minutes.
        url = huggingface_hub.hf_hub_url(repo_id, filename, revision=commit)
        huggingface_hub.get_hf_file_metadata(url, timeout=HF_HUB_ETAG_TIMEOUT)
        return Path(huggingface_hub.hf_hub_download(repo_id, filename, revision=commit))


@contextlib.contextmanager
def _wrap_hub_errors(repo_id: str, filename: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
        return
    except errors.GatedRepoError:
        problem = "the Hugging Face model of that name is gated; log in and accept its terms"
    except errors.RepositoryNotFoundError:
        problem = "the Hugging Face hub has no public model of that name"
    except errors.LocalEntryNotFoundError as error:
        problem = (
            "the Hugging Face hub could not be reached, or rejected the request"
            f"{_format_cause(error.__cause__)}"
        )
    except errors.EntryNotFoundError:
        problem = f"the Hugging Face model of that name has no {filename}"
    except Exception as error:  # The HTTP library, and so the type, depends on the client version.
        problem = f"the download from the Hugging Face hub failed{_format_cause(error)}"
    raise InputError(f"{repo_id}: no such model on this machine, and {problem}")


def _format_cause(error: BaseException | None) -> str:
    lines = str(error or "").strip().splitlines()
    return f" ({lines[0]})" if lines else ""
