"""Snapshot ensembles (SGDR): one network's weights at the end of each learning-rate cycle."""

import collections
from os import PathLike
from typing import Any

import flax.linen as nn

from flowunc.ensembles import Ensemble
from flowunc.errors import InputError
from flowunc.inference.model import Model, load
from flowunc.training.run_directory import RunDirectory, list_snapshot_files


def snapshots(run: str | PathLike, *, module: nn.Module | None = None) -> list[Model]:
    """Loads an SGDR run's network at the end of every cycle, oldest first.

    `flowunc.ensemble(snapshots(run)[4:12])` is the ensemble of eight after four initial cycles.

    Args:
        run: the run directory of an `Ensemble(..., cycle=N)`.
        module: the member's module, if it is not a built-in one.

    Returns:
        One model for each completed cycle.

    Raises:
        InputError: `run` holds no snapshot, or one cannot be loaded.
    """
    if not (paths := list_snapshot_files(run)):
        raise InputError(
            f"{run}: has no snapshots; only training Ensemble(..., cycle=N) saves them"
        )
    return [load(path, module=module) for path in paths.values()]


class SnapshotBuffer:
    """The latest snapshots of a run, which are the members of an `Ensemble(..., cycle=N)`.

    Attributes:
        cycle: the steps between snapshots, or None for any other module, which takes none.
        models: at most `module.size` snapshots, oldest first.
    """

    def __init__(self, module: nn.Module, run_directory: RunDirectory | None) -> None:
        self._module, self._run_directory = module, run_directory
        self.cycle = module.cycle if isinstance(module, Ensemble) else None
        self.models: collections.deque[Model] = collections.deque(
            maxlen=module.size if self.cycle else 0
        )
        if self.cycle and run_directory:
            # Snapshots after the checkpoint are stale, and the primary host may be deleting them.
            paths = [
                path
                for step, path in list_snapshot_files(run_directory.path).items()
                if step <= run_directory.checkpoint_step
            ]
            self.models.extend(load(path, module=module.member) for path in paths[-module.size :])

    def is_cycle_end(self, step: int) -> bool:
        return self.cycle is not None and step % self.cycle == 0

    def add_snapshot(self, step: int, variables: dict[str, Any]) -> None:
        self.models.append(snapshot := Model(self._module.member, variables))
        if self._run_directory:
            self._run_directory.save_snapshot(step, snapshot)
