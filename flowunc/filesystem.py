"""File access for local paths and buckets: reads, atomic writes, locks and directory indices."""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NoReturn, cast

from flowunc.errors import InputError

MAX_FILE_BYTES = 2**30  # For a local file read into memory. The largest float64 array fits.
_BUCKET_URL = re.compile(r"(gs|s3):/+(.+)")  # pathlib collapses the two slashes to one.
LOCK_FILENAME = ".lock"
_STAGED_FILENAME = re.compile(r"\.partial-[0-9a-f]{8}(\.[^.]*)?")


def as_path(source: str | os.PathLike) -> Path:
    """Returns a local `Path`, or for gs:// and s3:// URLs a compatible `etils.epath.Path`."""
    if not (match := _BUCKET_URL.fullmatch(os.fspath(source))):
        return Path(source).expanduser()
    import fsspec
    from etils import epath

    try:
        fsspec.get_filesystem_class(match[1])
    except ImportError:
        package = {"gs": "gcsfs", "s3": "s3fs"}[match[1]]
        raise InputError(f"{source}: to access this bucket, pip install {package}") from None
    return cast(Path, epath.Path(f"{match[1]}://{match[2]}"))


def is_remote(path: str | os.PathLike) -> bool:
    return bool(_BUCKET_URL.fullmatch(os.fspath(path)))


def resolve_path(path: Path) -> Path:
    return path if is_remote(path) else path.resolve()


def check_local_path(path: Path) -> None:
    if is_remote(path):
        raise InputError(f"{path}: write this to a local directory, then copy it to the bucket")


def read_bytes(path: Path) -> bytes:
    """Returns a file's content, or raises `InputError` if it is unreadable, empty or too large."""
    source = as_path(path)
    try:
        if not is_remote(source) and (size := source.stat().st_size) > MAX_FILE_BYTES:
            raise InputError(
                f"{path}: has {size:,} bytes, which exceeds the limit of {MAX_FILE_BYTES:,}"
            )
        content = source.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {(error.strerror or type(error).__name__).lower()}") from None
    if not content:
        raise InputError(f"{path}: the file is empty")
    return content


@contextlib.contextmanager
def open_local_copy(path: Path) -> Iterator[Path]:
    """Yields `path` if it is local, and otherwise a temporary copy of the remote file."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        (copy_path := Path(directory, path.name)).write_bytes(read_bytes(path))
        try:
            yield copy_path
        except InputError as error:
            raise InputError(str(error).replace(str(copy_path), str(path))) from None


@contextlib.contextmanager
def stage_path(path: Path) -> Iterator[Path]:
    """Yields a hidden sibling path for a file or directory, and renames it to `path` on success."""
    check_local_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    staging_path = path.with_name(f".partial-{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        yield staging_path
        staging_path.replace(path)
    finally:
        if staging_path.is_dir():
            shutil.rmtree(staging_path)
        else:
            staging_path.unlink(missing_ok=True)


def list_staged_paths(directory: Path) -> list[Path]:
    """Lists what `stage_path` left in `directory` when its process was killed."""
    return [path for path in directory.glob(".partial-*") if _STAGED_FILENAME.fullmatch(path.name)]


def remove_staged_files(directory: Path) -> None:
    """Deletes the files of `list_staged_paths`. A directory may belong to a running command."""
    for path in list_staged_paths(directory):
        if path.is_file():
            path.unlink()


def sync_file(path: Path) -> None:
    """Calls fsync on a local file, so that its content survives a power loss."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_bytes(path: str | Path, content: bytes, *, sync: bool = False) -> None:
    """Writes a file atomically. `sync` calls fsync, so that the content survives a power loss."""
    if is_remote(path := as_path(path)):
        path.write_bytes(content)  # Uploads to a bucket are atomic.
        return
    with stage_path(path) as staging_path:
        staging_path.write_bytes(content)
        if sync:
            sync_file(staging_path)


def lock_directory(
    directory: Path, display_path: Path | None = None
) -> contextlib.AbstractContextManager[object]:
    """Creates a local directory and locks it. The lock is released if the process is killed.

    Raises:
        InputError: if it is already locked. The message names `display_path`, or `directory`.
    """
    import filelock  # Slow to import.

    directory.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(directory / LOCK_FILENAME).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"{display_path or directory}: another run is using this directory"
        ) from None


def is_directory_locked(directory: Path) -> bool:
    if not (directory / LOCK_FILENAME).exists():
        return False
    with contextlib.suppress(InputError), lock_directory(directory):
        return False
    return True


def index_files_by_stem(
    paths: Iterable[Path],
    suffixes: Collection[str],
    *,
    get_stem: Callable[[Path], str] | None = None,
) -> dict[str, Path]:
    """Maps each file's stem to its path, in the order of `paths`. Hidden files are skipped.

    Args:
        paths: the candidate files.
        suffixes: the lower-case suffixes to include.
        get_stem: computes a path's key. The default is `Path.stem`.

    Raises:
        InputError: if two files have the same key.
    """
    files: dict[str, Path] = {}
    for path in paths:
        if path.suffix.lower() in suffixes and not path.name.startswith("."):
            stem = get_stem(path) if get_stem else path.stem
            if files.setdefault(stem, path) != path:
                raise InputError(f"{path} and {files[stem]} have the same name {stem!r}; keep one")
    return files


def index_directory_tree(directory: Path, suffixes: Collection[str]) -> dict[str, Path]:
    """Indexes the files at any depth by their relative POSIX path, without the suffix.

    Raises:
        InputError: if `directory` is missing or unreadable, or has no such file or a duplicate.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")

    def get_relative_stem(path: Path) -> str:
        return path.relative_to(directory).with_suffix("").as_posix()

    files = index_files_by_stem(_walk_files(directory), suffixes, get_stem=get_relative_stem)
    if not files:
        raise InputError(f"{directory}: contains no file with a suffix in {', '.join(suffixes)}")
    return files


def _walk_files(directory: Path) -> Iterator[Path]:
    """Follows symbolic links, and skips hidden directories."""
    for parent, subdirectories, filenames in os.walk(
        directory, onerror=_raise_unreadable_directory, followlinks=True
    ):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        yield from (Path(parent, filename) for filename in filenames)


def _raise_unreadable_directory(error: OSError) -> NoReturn:
    raise InputError(f"{error.filename}: {str(error.strerror).lower()}")
