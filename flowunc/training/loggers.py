"""Training metrics: the progress bar, averaging over steps, and TensorBoard event files."""

import tempfile
import time
from collections.abc import Callable, Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar
from tqdm.auto import tqdm

from flowunc.filesystem import is_remote, write_bytes

type ScalarWriter = Callable[[int, str, Mapping[str, float]], None]  # (step, group, metrics)


class MetricsLogger:
    """Shows metrics on a progress bar, and passes them to `write_scalars` if it is not None."""

    def __init__(
        self,
        write_scalars: ScalarWriter | None,
        log_every: int,
        *,
        initial_step: int,
        total_steps: int | None,
        show_progress: bool,
    ) -> None:
        self._write_scalars, self._log_every = write_scalars, log_every
        self._window: list[Mapping[str, Any]] = []
        self._progress_bar = tqdm(
            total=total_steps, initial=initial_step, disable=not show_progress, dynamic_ncols=True
        )

    def log_step(self, step: int, metrics: Mapping[str, Any], diverged_members: Set[int]) -> None:
        """Records scalars, or an ensemble's (member_count,) arrays, and logs every `log_every`."""
        self._window.append(metrics)
        self._progress_bar.update()
        if step % self._log_every == 0:
            self._log_window_means(step, diverged_members)

    def log_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        if not self._progress_bar.disable:
            summary = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
            self._progress_bar.write(f"step {step}: {summary}")
        if self._write_scalars:
            self._write_scalars(step, "evaluation", metrics)

    def close(self) -> None:
        self._progress_bar.close()

    def _log_window_means(self, step: int, diverged_members: Set[int]) -> None:
        """Logs the means over all active members as "train", and each member's as its own group."""
        window, self._window = self._window, []
        history = {name: np.stack([row[name] for row in window], -1) for name in window[0]}
        indices_by_group: dict[str, Any] = {"train": ...}
        if history["loss"].ndim == 2:
            active = sorted(set(range(len(history["loss"]))) - set(diverged_members))
            indices_by_group = {"train": active} | {f"member_{index}": index for index in active}
        for group, indices in indices_by_group.items():
            means = {name: float(values[indices].mean()) for name, values in history.items()}
            if group == "train":
                postfix = {name: mean for name, mean in means.items() if not name.endswith("_norm")}
                self._progress_bar.set_postfix(postfix, refresh=False)
            if self._write_scalars:
                self._write_scalars(step, group, means)


class TensorBoardWriter:
    """Writes scalars to an event file in a local directory or a bucket.

    A bucket's files cannot be appended to, so its events are written locally and copied by
    `upload_events`. `SummaryWriter` is not used: a full disk ends its thread, and its callers then
    block indefinitely.
    """

    def __init__(self, directory: Path, first_step: int) -> None:
        self._directory = directory
        self._staging = tempfile.TemporaryDirectory() if is_remote(directory) else None
        local_directory = Path(self._staging.name) if self._staging else directory
        local_directory.mkdir(exist_ok=True)
        # The default name has a resolution of one second, so a quick restart would overwrite it.
        self._writer = EventsWriter(str(local_directory / "events"), f".{time.time_ns()}")
        # This makes TensorBoard discard what an earlier attempt logged from `first_step` on.
        self._write_event(first_step, session_log=SessionLog(status=SessionLog.START))

    def write_scalars(self, step: int, group: str, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._write_event(step, summary=scalar(f"{group}/{name}", value))
        self._writer.flush()

    def upload_events(self) -> None:
        if self._staging:
            self._writer.flush()
            for path in Path(self._staging.name).iterdir():
                write_bytes(self._directory / path.name, path.read_bytes())

    def close(self) -> None:
        self.upload_events()
        self._writer.close()
        if self._staging:
            self._staging.cleanup()

    def _write_event(self, step: int, **content: Any) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
