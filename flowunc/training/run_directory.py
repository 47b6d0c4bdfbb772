"""A run directory: its metadata, checkpoints, latest model, snapshots and logs."""

import contextlib
import json
import logging
import os
import re
import shutil
import threading
import uuid
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from flax import traverse_util
from ml_collections import ConfigDict

from flowunc.errors import (
    InputError,
    find_disk_full_cause,
    wrap_disk_full_errors,
    wrap_parse_errors,
)
from flowunc.filesystem import (
    as_path,
    is_remote,
    lock_directory,
    open_local_copy,
    remove_staged_files,
    resolve_path,
    write_bytes,
)
from flowunc.inference.model import Model, load
from flowunc.limits import SHIPPED_MODELS
from flowunc.storage.model_file import FORMAT_VERSION, MODEL_FILENAME, is_saved_model, write_model
from flowunc.storage.module_spec import KINDS
from flowunc.training import multihost
from flowunc.training.loggers import TensorBoardWriter

type RunMetadata = dict[tuple[str, ...], Any]  # The JSON object, flattened to {key path: value}.

METADATA_FILE = "run.json"
_OWNER_FILE = ".owner"  # A bucket has no locks, so the last run to start writes its token here.
# These config keys set the length of a run and its reporting, so they may change when it resumes.
SCHEDULE_CONFIG_KEYS = "steps", "decay_steps"
_MUTABLE_CONFIG_KEYS = (
    *SCHEDULE_CONFIG_KEYS,
    *("minutes", "log_every", "checkpoint_every", "evaluate_every", "calibrate"),
)
_URL_SCHEME = re.compile(r"([a-zA-Z][\w+.-]+):/")  # pathlib collapses the two slashes to one.
_THREAD_TIMEOUT_SECONDS = 10


class RunDirectory:
    """An open run directory. Create it with `open_run`.

    Records and logs are written only once training progresses, so a rejected resumption leaves no
    trace.

    Attributes:
        path: the directory, local or in a bucket.
        checkpoint_step: the step of the latest checkpoint, or 0 if there is none.
    """

    def __init__(self, path: Path, encoded_metadata: bytes) -> None:
        self.path, self._owner_token = path, uuid.uuid4().hex.encode()
        if is_remote(path) and multihost.is_primary_host():
            write_bytes(path / _OWNER_FILE, self._owner_token)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._checkpoints = ocp.CheckpointManager(path / "checkpoints", options=options)
        self.checkpoint_step = self._checkpoints.latest_step() or 0
        self._pending_records = {METADATA_FILE: encoded_metadata}
        self._event_writer: TensorBoardWriter | None = None
        if multihost.is_primary_host():
            self._delete_stale_snapshots()

    def read_record(self, filename: str) -> Any:
        """Returns the JSON value that was stored with the checkpoints, or None if there is none."""
        if not self.checkpoint_step or not (path := self.path / filename).exists():
            return None
        with wrap_parse_errors(path, "is corrupt; restore or delete it"):
            return json.loads(path.read_bytes())

    def stage_record(self, filename: str, value: Any) -> None:
        """Stores a JSON value just before the next checkpoint."""
        self._pending_records[filename] = json.dumps(value).encode()

    def restore_checkpoint(self, abstract_state: Any) -> Any:
        """Reads the latest checkpoint. `abstract_state` may use a different sharding."""
        step, target = self.checkpoint_step, _pack_state(abstract_state)
        try:
            restored = self._checkpoints.restore(step, args=ocp.args.StandardRestore(target))
        except Exception as error:  # The type that Orbax raises depends on which file is corrupt.
            cause = str(error).partition("\n")[0][:200]
            earlier_steps = [other for other in self._checkpoints.all_steps() if other < step]
            hint = f"; delete it to resume from step {max(earlier_steps)}" if earlier_steps else ""
            raise InputError(
                f"{self.path}: checkpoint {step} is incomplete or corrupt, or was saved with a "
                f"different `model`, `optimizer` or `trainable` ({cause}){hint}"
            ) from error
        leaves = iter(jax.tree.leaves(restored))
        return jax.tree.map(
            lambda x: next(leaves) if x.size else jnp.zeros(x.shape, x.dtype, device=x.sharding),
            abstract_state,
        )

    def save_checkpoint(self, step: int, state: Any) -> None:
        """Writes `state` synchronously. All hosts must call it."""
        if is_remote(self.path):
            self._check_ownership()
        with multihost.broadcast_errors():
            while self._pending_records and multihost.is_primary_host():
                filename, content = self._pending_records.popitem()
                write_bytes(self.path / filename, content, sync=True)
        event_writer = self._open_event_writer()
        with _clean_up_failed_save(self.path):
            self._checkpoints.save(step, args=ocp.args.StandardSave(_pack_state(state)), force=True)
        self.checkpoint_step = step
        if event_writer:
            event_writer.upload_events()

    def save_model(self, model: Model, filename: str = MODEL_FILENAME) -> None:
        if multihost.is_primary_host():
            write_model(self.path / filename, model.module, model.variables, force=True)

    def save_snapshot(self, step: int, model: Model) -> None:
        self.save_model(model, f"snapshots/{step}.safetensors")

    def log_metrics(self, step: int, group: str, metrics: Mapping[str, float]) -> None:
        if event_writer := self._open_event_writer():
            event_writer.write_scalars(step, group, metrics)

    def close(self) -> None:
        with contextlib.closing(self._checkpoints):
            if self._event_writer:
                self._event_writer.close()

    def _open_event_writer(self) -> TensorBoardWriter | None:
        if self._event_writer is None and multihost.is_primary_host():
            self._event_writer = TensorBoardWriter(self.path / "logs", self.checkpoint_step + 1)
        return self._event_writer

    def _delete_stale_snapshots(self) -> None:
        """Snapshots after the checkpoint are from an aborted attempt, possibly of another run."""
        for step, path in list_snapshot_files(self.path).items():
            if step > self.checkpoint_step:
                with open_local_copy(path) as local_path:
                    is_snapshot = is_saved_model(local_path)
                if is_snapshot:
                    path.unlink()

    def _check_ownership(self) -> None:
        with multihost.broadcast_errors():
            owner_path = self.path / _OWNER_FILE
            if multihost.is_primary_host() and owner_path.read_bytes() != self._owner_token:
                raise InputError(f"{self.path}: another run has taken over this directory")


def check_run_path(path: str | PathLike) -> None:
    """Rejects a URL other than gs://, the only one to which Orbax writes checkpoints."""
    if (match := _URL_SCHEME.match(os.fspath(path))) and match[1] != "gs":
        raise InputError(
            f"{os.fspath(path)}: a run directory must be local or in a gs:// bucket, because "
            f"checkpoints cannot be written to {match[1]}://; train locally, then copy the run"
        )


@contextlib.contextmanager
def open_run(path: str | PathLike, metadata: dict[str, Any]) -> Iterator[RunDirectory]:
    """Starts or resumes a run, with exclusive use of its directory. All hosts must call it.

    Args:
        path: the run directory, local or in a bucket. It is created if it does not exist.
        metadata: the JSON values that identify the run, including "module" and "config".

    Raises:
        InputError: the directory is in use, holds other files, or holds a run with other metadata.
        OSError: the disk filled up, here or in the body of the `with` statement.
    """
    check_run_path(path)
    directory, encoded_metadata = resolve_path(as_path(path)), encode_metadata(metadata)

    def get_error_hint() -> str:
        steps = _list_checkpoint_steps(directory)
        outcome = f"resumes from step {max(steps)}" if steps else "starts over"
        return f"free some space, and the same command {outcome}"

    with wrap_disk_full_errors(directory, get_error_hint), contextlib.ExitStack() as stack:
        with multihost.broadcast_errors():
            if multihost.is_primary_host():
                stack.enter_context(_acquire_directory(directory, encoded_metadata))
        yield stack.enter_context(contextlib.closing(RunDirectory(directory, encoded_metadata)))


def list_snapshot_files(directory: str | PathLike) -> dict[int, Path]:
    """Returns the snapshot paths of a run by step, in ascending order."""
    paths = as_path(directory).glob("snapshots/*.safetensors")
    return dict(sorted((int(path.stem), path) for path in paths if path.stem.isdigit()))


def encode_metadata(metadata: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT_VERSION, **metadata}, indent=2, default=str).encode()


def read_metadata(path: Path) -> RunMetadata | None:
    """Returns None if the file is missing, corrupt or written by another tool."""
    with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError):
        metadata = json.loads(path.read_bytes())
        if {"format", "module", "config"} <= metadata.keys():
            return traverse_util.flatten_dict(metadata)
    return None


def check_metadata_matches(directory: Path, recorded: RunMetadata, encoded_metadata: bytes) -> None:
    """Raises `InputError` if resuming with `encoded_metadata` would change the recorded run."""
    current = traverse_util.flatten_dict(json.loads(encoded_metadata))
    recorded = _upgrade_metadata(recorded, current)
    differences = [
        f"{'.'.join(path)} was {recorded[path]!r}, not {current[path]!r}"
        for path in sorted(recorded.keys() & current.keys())  # A later version may add keys.
        if recorded[path] != current[path]
        and not (path[0] == "config" and path[-1] in _MUTABLE_CONFIG_KEYS)
    ]
    if differences:
        raise InputError(
            f"{directory}: holds another run ({'; '.join(differences)}); use a new directory"
        )


def override_model_from_run(
    arguments: dict[str, Any], config: ConfigDict, run: str | PathLike
) -> dict[str, Any]:
    """Returns the arguments of `train`, with the run's model if it started from a shipped one.

    A release may change a shipped network, but a run must resume with the one it started from.
    """
    directory = as_path(run)
    recorded = read_metadata(directory / METADATA_FILE) or {}
    started_from_shipped_model = any(
        config.get(key) in SHIPPED_MODELS and recorded.get(("config", key)) == config[key]
        for key in ("start_from", "opinion")
    )
    # An ensemble's file may lack members that diverged, and a custom module is not in the file.
    restorable_types = "adaptive", "assessor", "compact_flow", "photograph_normals", "token_decoder"
    if started_from_shipped_model and recorded["module", "kind"] in restorable_types:
        with contextlib.suppress(InputError):  # No model may have been saved yet.
            return arguments | {"model": load(directory)}
    return arguments


def _upgrade_metadata(recorded: RunMetadata, current: RunMetadata) -> RunMetadata:
    """Rewrites the module description of an earlier version as this version would record it."""
    upgraded = dict(recorded)
    # Version 0.1.0 recorded some modules that are now built in by class name, like custom ones.
    types_by_class_name = {module_class.__name__: name for name, module_class in KINDS.items()}
    for (*module_path, field), value in recorded.items():
        type_path = (*module_path, "kind")
        is_class_name = (type_path[0], field) == ("module", "name")
        if is_class_name and current.get(type_path) == types_by_class_name.get(str(value), 0):
            upgraded[type_path] = current[type_path]
    # A field that was added after the run started had its default value in that run.
    for path in current.keys() - upgraded.keys():
        if path[0] == "module" and path[-2:-1] == ("fields",):
            module_class = KINDS.get(upgraded.get((*path[:-2], "kind"), ""))
            if isinstance(default := getattr(module_class, path[-1], None), bool | int | float):
                upgraded[path] = default
    return upgraded


@contextlib.contextmanager
def _acquire_directory(directory: Path, encoded_metadata: bytes) -> Iterator[None]:
    """Locks the directory, checks that it is empty or holds this run, and writes the metadata."""
    metadata_path, model_path = directory / METADATA_FILE, directory / MODEL_FILENAME
    if directory.is_file() or (
        read_metadata(metadata_path) is None and any(directory.glob("[!.]*"))
    ):
        if model_path.exists() and _list_checkpoint_steps(directory):
            raise InputError(
                f"{metadata_path}: is missing or corrupt, so this may be another run; restore the "
                f"file, or start from {model_path} in a new directory"
            )
        raise InputError(f"{directory}: is not empty, and is not a run directory")
    with contextlib.nullcontext() if is_remote(directory) else lock_directory(directory):
        if _list_checkpoint_steps(directory):
            check_metadata_matches(directory, read_metadata(metadata_path) or {}, encoded_metadata)
        elif model_path.exists():
            raise InputError(
                f"{directory}: has a model but no checkpoint to resume; use a new directory"
            )
        else:
            write_bytes(metadata_path, encoded_metadata, sync=True)
        if not is_remote(directory):
            remove_staged_files(directory)
            remove_staged_files(directory / "snapshots")
        yield


@contextlib.contextmanager
def _clean_up_failed_save(directory: Path) -> Iterator[None]:
    """Frees the space of a partial checkpoint, and silences Orbax's log of a full disk.

    Each of its threads logs a traceback of the error that the save raises, some of them later.
    """

    def is_other_record(record: logging.LogRecord) -> bool:
        return not find_disk_full_cause(f"{record.getMessage()} {record.exc_info}")

    logger, earlier_threads = logging.getLogger("absl"), set(threading.enumerate())
    logger.addFilter(is_other_record)
    try:
        yield
    except Exception:
        for thread in set(threading.enumerate()) - earlier_threads:
            if type(thread).__module__.startswith("orbax."):
                threading.Thread.join(thread, _THREAD_TIMEOUT_SECONDS)  # Its own `join` may raise.
        if not is_remote(directory) and jax.process_count() == 1:
            for path in directory.glob("checkpoints/*.orbax-checkpoint-tmp*"):
                shutil.rmtree(path, ignore_errors=True)
        raise
    finally:
        logger.removeFilter(is_other_record)


def _pack_state(state: Any) -> Any:
    """Returns `state`, or a list of its non-empty arrays if Orbax cannot store it as a tree.

    Orbax rejects empty arrays, and names an array by joining its keys with ".".
    """
    arrays = {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
        if leaf.size
    }
    leaves = jax.tree.leaves(state)
    return state if len(arrays) == len(leaves) else [leaf for leaf in leaves if leaf.size]


def _list_checkpoint_steps(directory: Path) -> list[int]:
    return [int(path.name) for path in directory.glob("checkpoints/*") if path.name.isdecimal()]
