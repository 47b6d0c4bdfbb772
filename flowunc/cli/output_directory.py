"""A command's output directory: its lock, its manifest, and the replacement of its results.

A manifest lists every path that a command wrote. Only those are ever replaced or deleted.

The lock is in a hidden staging directory. The names of its subdirectories record the state of a
commit, so that after a crash the next run completes or discards it:

    new       incomplete; discarded
    job       the state of a resumable command (see `job`); kept
    ready     complete; the previous results are being deleted
    arriving  complete; being moved into the output directory
    old       being deleted
"""

import contextlib
import itertools
import json
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from flowunc.errors import InputError, wrap_disk_full_errors, wrap_parse_errors
from flowunc.filesystem import (
    LOCK_FILENAME,
    check_local_path,
    is_directory_locked,
    list_staged_paths,
    lock_directory,
    sync_file,
    write_bytes,
)
from flowunc.limits import SHIPPED_MODELS

MANIFEST_FILENAME = ".flowunc-output"
JOB_DIRECTORY = Path(".partial", "job")  # Relative to the output directory.
_STAGING_SUBDIRECTORIES = "new", JOB_DIRECTORY.name, "ready", "arriving", "old"


def choose_default_directory(name: str) -> Path:
    """Return the first of out/NAME, out/NAME-2, out/NAME-3, ... that is not in use."""
    return _find_unused_path(Path("out", name))


@contextlib.contextmanager
def open_output_directory(
    path: Path, *, overwrite: bool = False, inputs: Iterable[str | Path] = ()
) -> Iterator[Path]:
    """Stage a command's results, and commit them to `path` if the block raises no exception.

    Args:
        path: The local output directory. It need not exist.
        overwrite: Whether to replace the results of a previous run.
        inputs: The command's input paths and model names. These are never replaced.

    Yields:
        The empty directory to write the results to.

    Raises:
        InputError: If `path` is remote, is locked, or contains files that cannot be replaced.
        OSError: If the disk is full.
    """
    check_local_path(path)
    path = path.expanduser()
    input_paths = resolve_input_paths(inputs)
    error_hint = "free some space or choose another -o, and run the command again"
    with wrap_disk_full_errors(path, lambda: error_hint), open_staging_directory(path) as staging:
        list_replaceable_entries(path, overwrite, input_paths)  # Fail before doing the work.
        (results_directory := staging / "new").mkdir()
        try:
            yield results_directory
        except (KeyboardInterrupt, SystemExit):
            print(
                f"Interrupted; {path} is unchanged, and the same command starts over",
                file=sys.stderr,
            )
            raise
        write_manifest(results_directory)
        try:  # Files may have been added to `path` while the command ran.
            check_replacement(results_directory, path, overwrite, input_paths)
        except InputError as error:
            fallback_directory = results_directory.rename(_find_unused_path(path.resolve()))
            raise InputError(f"{error}. These results are in {fallback_directory}") from None
        remove_job_directory(path)
        replace_results(results_directory, staging, path)


def resolve_input_paths(inputs: Iterable[str | Path]) -> list[Path]:
    """Return the absolute paths among a command's input paths and model names."""
    paths = (Path(source) for source in inputs if source not in SHIPPED_MODELS)
    return [path.expanduser().resolve() for path in paths]


# The manifest. Each line is a JSON list of relative paths, and a finished command leaves one line.


def write_manifest(directory: Path, names: Iterable[str] | None = None) -> None:
    """Record the relative paths `names`, or all under `directory`, as written by flowunc."""
    if names is None:
        names = [path.relative_to(directory).as_posix() for path in directory.rglob("*")]
    content = json.dumps(sorted(_add_parent_names(names))).encode()
    write_bytes(directory / MANIFEST_FILENAME, content, sync=True)


def extend_manifest(directory: Path, names: Iterable[str]) -> None:
    """Add relative paths to the manifest in constant time, before their files are created."""
    with (directory / MANIFEST_FILENAME).open("a") as file:
        file.write(f"\n{json.dumps(sorted(_add_parent_names(names)))}")
    sync_file(directory / MANIFEST_FILENAME)


def read_manifest(directory: Path) -> set[str]:
    """Return the relative paths that flowunc wrote, or raise `InputError`."""
    path = directory / MANIFEST_FILENAME
    with wrap_parse_errors(
        path, "is corrupt; delete the results manually, or choose another directory"
    ):
        first_line, *appended_lines = path.read_bytes().split(b"\n")
        names = json.loads(first_line)
        if not isinstance(names, list):
            raise ValueError(f"expected a list, got {type(names).__name__}")
        for line in appended_lines:
            with contextlib.suppress(ValueError):  # Truncated, so its files were not created.
                names += json.loads(line)
        return set(names)


def _add_parent_names(names: Iterable[str]) -> set[str]:
    paths = map(PurePosixPath, names)
    return {str(entry) for path in paths for entry in (path, *path.parents[:-1])}


# Replacing results.


def list_replaceable_entries(
    directory: Path, overwrite: bool, input_paths: Sequence[Path] = ()
) -> list[Path]:
    """List the files and subdirectories that a previous run wrote, children before parents.

    Raises:
        InputError: If `directory` is not empty and `overwrite` is false or the manifest is
            unusable, or if a result is an input or was replaced by a symbolic link.
    """
    if directory.is_file():
        raise InputError(f"{directory}: is a file, but -o must be a directory")
    if not has_visible_entries(directory):
        return []
    if not (directory / MANIFEST_FILENAME).exists():
        raise InputError(
            f"{directory}: is not empty, and --overwrite replaces only flowunc's results"
        )
    if not overwrite:
        raise InputError(f"{directory}: is not empty; choose another directory, or add --overwrite")
    entries = list(find_entries(directory, read_manifest(directory)))
    for entry in filter(Path.is_symlink, entries):
        raise InputError(f"{entry}: is a symbolic link, and flowunc did not write it")
    top_level_entries = [entry for entry in entries if entry.parent == directory]
    for entry, input_path in itertools.product(top_level_entries, input_paths):
        if input_path.is_relative_to(entry.resolve()) or input_path == directory.resolve():
            raise InputError(f"{entry}: replacing it would destroy the input {input_path}")
    return entries


def has_visible_entries(directory: Path) -> bool:
    return any(directory.glob("[!.]*"))


def find_entries(directory: Path, names: Collection[str], prefix: str = "") -> Iterator[Path]:
    """Yield the entries whose relative path is in `names`, children before parents.

    Symbolic links are not followed, so no name can refer to a path outside `directory`.
    """
    for entry in directory.glob("*" if prefix else "[!.]*"):
        if (name := prefix + entry.name) in names:
            if _is_real_directory(entry):
                yield from find_entries(entry, names, f"{name}/")
            yield entry


def remove_entries(entries: Iterable[Path]) -> None:
    """Delete files and empty directories. Symbolic links and non-empty directories remain."""
    for entry in itertools.filterfalse(Path.is_symlink, entries):
        if not entry.is_dir():
            entry.unlink(missing_ok=True)
        elif not any(entry.iterdir()):
            entry.rmdir()


def check_replacement(
    results_directory: Path, path: Path, overwrite: bool, input_paths: Sequence[Path]
) -> None:
    """Raise `InputError` unless `results_directory` can replace the results in `path`."""
    replaceable_entries = list_replaceable_entries(path, overwrite, input_paths)
    _check_name_conflicts(results_directory, path, set(replaceable_entries))


def replace_results(results_directory: Path, staging: Path, path: Path) -> None:
    """Move complete results to `path`. If this is interrupted, the next recovery completes it."""
    if has_visible_entries(path):  # A power loss must not destroy both sets of results.
        for file_path in filter(Path.is_file, results_directory.rglob("*")):
            sync_file(file_path)
    results_directory.rename(staging / "ready" if path.exists() else path)
    _commit_results(staging, path)


def create_conflict_error(path: Path) -> InputError:
    return InputError(f"{path}: already exists, and flowunc did not write it")


def _check_name_conflicts(
    source: Path, destination: Path, replaceable_entries: Collection[Path] = ()
) -> None:
    for entry in source.iterdir():
        if entry.name == MANIFEST_FILENAME:
            continue
        if entry.is_dir() and _is_real_directory(destination / entry.name):
            _check_name_conflicts(entry, destination / entry.name, replaceable_entries)
        elif os.path.lexists(target := destination / entry.name) and (
            target not in replaceable_entries or entry.is_dir() != target.is_dir()
        ):
            raise create_conflict_error(target)


def _commit_results(staging: Path, path: Path) -> None:
    """Replace the results in `path` with any complete staged ones. Idempotent if interrupted."""
    ready_directory, arriving_directory = staging / "ready", staging / "arriving"
    if ready_directory.exists():
        remove_entries(list_replaceable_entries(path, overwrite=True))
        ready_directory.rename(arriving_directory)
    if arriving_directory.exists():
        _check_name_conflicts(arriving_directory, path)
        path.mkdir(exist_ok=True)
        _merge_directory(arriving_directory, path)


def _merge_directory(source: Path, destination: Path) -> None:
    for entry in sorted(source.iterdir()):  # The manifest is first.
        if (target := destination / entry.name).is_dir():
            _merge_directory(entry, target)
        else:
            entry.replace(target)
    source.rmdir()


def _is_real_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


# The staging directory.


@contextlib.contextmanager
def open_staging_directory(path: Path) -> Iterator[Path]:
    """Lock the output directory `path`, complete any interrupted commit, and yield the staging.

    It is inside `path` if that exists, since it may be a mount point, and otherwise next to it.
    """
    staging = path / JOB_DIRECTORY.parent if path.is_dir() else _get_sibling_staging(path)
    if staging != _get_sibling_staging(path) and _get_sibling_staging(path).is_dir():
        # Recover a run that started before `path` was created.
        with _lock_and_recover_staging(_get_sibling_staging(path), path):
            pass
    with _lock_and_recover_staging(staging, path):
        yield staging


def remove_job_directory(path: Path) -> None:
    """Atomically delete the state of any job in the locked output directory `path`."""
    job_directory = path / JOB_DIRECTORY
    if job_directory.exists():
        shutil.rmtree(job_directory.rename(job_directory.with_name("old")))


def _find_unused_path(path: Path) -> Path:
    numbered_paths = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    candidates = itertools.chain([path], numbered_paths)
    return next(
        candidate
        for candidate in candidates
        if not os.path.lexists(candidate)
        and not is_directory_locked(_get_sibling_staging(candidate))
    )


def _get_sibling_staging(path: Path) -> Path:
    return path.resolve().parent / f".partial-{path.resolve().name}"


@contextlib.contextmanager
def _lock_and_recover_staging(staging: Path, path: Path) -> Iterator[None]:
    """Lock `staging`, commit or discard a killed run's results, and remove it if it ends empty."""
    subdirectories = [staging / name for name in _STAGING_SUBDIRECTORIES]
    if not (staging / LOCK_FILENAME).exists():  # flowunc creates it first, and deletes it last.
        for subdirectory in filter(Path.exists, subdirectories):
            raise create_conflict_error(subdirectory)
    with lock_directory(staging, path):
        _recover_staging(staging, path)
        try:
            yield
        finally:
            _recover_staging(staging, path)  # On failure, the next run finds the staged results.
            if not any(map(Path.exists, subdirectories)):
                with contextlib.suppress(OSError):  # It may contain the user's files.
                    (staging / LOCK_FILENAME).unlink()
                    staging.rmdir()


def _recover_staging(staging: Path, path: Path) -> None:
    _commit_results(staging, path)
    for directory in (staging / "new", staging / "old", *list_staged_paths(staging)):
        shutil.rmtree(directory, ignore_errors=True)
