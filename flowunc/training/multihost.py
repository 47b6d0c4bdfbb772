"""Coordination between the hosts of a distributed run. Everything here also works on one host."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from flowunc.errors import InputError
from flowunc.models.variables import is_prng_key

_MAX_MESSAGE_BYTES = 2048
# Stop flags, besides the numbers of SIGINT and SIGTERM. The highest of all hosts applies.
_CONTINUE, _TIMEOUT = 0, 1


def initialize_distributed(
    coordinator: str | None = None, host_count: int | None = None, host_index: int | None = None
) -> None:
    """Connects to the other hosts. Call it on each, before any other JAX function.

    With no arguments, the TPU slice, Slurm or Open MPI defines the hosts. The processes on a node
    then share all its GPUs, whereas `jax.distributed.initialize()` gives each process one.

    Args:
        coordinator: the ADDRESS:PORT of host 0.
        host_count: the number of hosts.
        host_index: the index of this host, from 0.

    Raises:
        InputError: only some arguments are given, or none is and no cluster is detected.
    """
    if coordinator is None and host_count is None and host_index is None:
        device_ids = _select_local_device_ids()
        try:
            jax.distributed.initialize(local_device_ids=device_ids)
        except ValueError as error:
            raise InputError(
                f"found no TPU slice, Slurm job step or Open MPI job ({error}); start the command "
                "with srun or mpirun, or pass --coordinator, --hosts and --host"
            ) from None
    elif coordinator is None or host_count is None or host_index not in range(host_count):
        raise InputError(
            "--coordinator ADDRESS:PORT, --hosts N and --host (0 to N - 1) are required together, "
            f"got coordinator={coordinator}, hosts={host_count}, host={host_index}"
        )
    else:
        jax.distributed.initialize(
            coordinator,
            host_count,
            host_index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,  # By default it would listen on every interface.
        )


def _select_local_device_ids() -> list[int] | None:
    """Returns this process's GPUs. JAX reads [] as all visible ones, and None as its default."""
    variables = os.environ
    has_unequal_nodes = "," in variables.get("SLURM_STEP_TASKS_PER_NODE", "")
    if variables.get("JAX_LOCAL_DEVICE_IDS") or has_unequal_nodes:
        return None
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in variables:
        task_count = int(variables["OMPI_COMM_WORLD_LOCAL_SIZE"])
        task_index = int(variables["OMPI_COMM_WORLD_LOCAL_RANK"])
    elif {"SLURM_NTASKS", "SLURM_LOCALID"} <= variables.keys():
        node_count = variables.get("SLURM_STEP_NUM_NODES") or variables.get("SLURM_NNODES", "1")
        task_count = math.ceil(int(variables["SLURM_NTASKS"]) / int(node_count))
        task_index = int(variables["SLURM_LOCALID"])
    else:
        return None
    node_gpu_count = int(variables.get("SLURM_GPUS_ON_NODE", 0))
    visible = variables.get("CUDA_VISIBLE_DEVICES") or variables.get("ROCR_VISIBLE_DEVICES")
    gpu_count = len(visible.split(",")) if visible else node_gpu_count
    # With --gpus-per-task or --gpu-bind, a task sees only its own GPUs, numbered from 0.
    is_bound = gpu_count == int(variables.get("SLURM_GPUS_PER_TASK", "-1").rpartition(":")[2])
    if task_count == 1 or is_bound or 0 < gpu_count < max(node_gpu_count, task_count):
        return list(range(gpu_count))
    # JAX's collectives between hosts require equal device counts, so a remainder is not used.
    count = gpu_count // task_count
    return list(range(task_index * count, (task_index + 1) * count)) or None


def is_primary_host() -> bool:
    return jax.process_index() == 0


def gather_to_host(tree: Any) -> Any:
    """Returns the complete arrays on every host, in NumPy or as PRNG keys. All must call it."""

    def restore_key(leaf: Any, array: Any) -> Any:
        if is_prng_key(leaf):
            return jax.random.wrap_key_data(array.copy(), impl=jax.random.key_impl(leaf))
        return array

    arrays = jax.tree.map(lambda x: jax.random.key_data(x) if is_prng_key(x) else x, tree)
    if all(leaf.is_fully_addressable for leaf in jax.tree.leaves(arrays)):
        return jax.tree.map(restore_key, tree, jax.device_get(arrays))
    return jax.tree.map(restore_key, tree, multihost_utils.process_allgather(arrays, tiled=True))


@contextlib.contextmanager
def broadcast_errors() -> Iterator[None]:
    """A barrier that raises any host's `InputError` or `OSError` on all hosts, so none hangs."""
    if jax.process_count() == 1:
        yield
        return
    message = b""
    try:
        yield
    except (InputError, OSError) as error:
        message = f"host {jax.process_index()}: {error}".encode()[:_MAX_MESSAGE_BYTES]
    local_message = np.frombuffer(message.ljust(_MAX_MESSAGE_BYTES), np.uint8)
    for host_message in multihost_utils.process_allgather(local_message):
        if text := host_message.tobytes().decode(errors="replace").strip():
            raise InputError(text)


class StopCondition:
    """Stops all hosts at the same step after `deadline` (`time.monotonic` seconds) or a signal."""

    def __init__(self, deadline: float) -> None:
        self._deadline, self._local_signal, self._stop_flag = deadline, _CONTINUE, _CONTINUE
        self._pending_stop_flag: Any = _CONTINUE
        mesh = Mesh(np.array(jax.devices()), ("all",))
        self._flag_sharding = NamedSharding(mesh, PartitionSpec("all"))
        self._reduce_flags = jax.jit(
            jax.numpy.max, out_shardings=NamedSharding(mesh, PartitionSpec())
        )

    @property
    def stopped_early(self) -> bool:
        return self._stop_flag != _CONTINUE

    @property
    def received_signal(self) -> signal.Signals | None:
        """The signal for which all hosts stopped."""
        return signal.Signals(self._stop_flag) if self._stop_flag > _TIMEOUT else None

    def should_stop(self) -> bool:
        """Every host must call this once per step."""
        local_flag = _TIMEOUT if time.monotonic() > self._deadline else _CONTINUE
        local_flag = max(local_flag, self._local_signal)
        if jax.process_count() == 1:
            self._stop_flag = local_flag
        else:
            local_flags = np.full(jax.local_device_count(), local_flag, np.int32)
            flags = jax.make_array_from_process_local_data(self._flag_sharding, local_flags)
            # Reading the previous step's reduction, and not this one's, keeps the devices busy.
            self._stop_flag = int(self._pending_stop_flag)
            self._pending_stop_flag = self._reduce_flags(flags)
        return self.stopped_early

    @contextlib.contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Raises `SystemExit` for SIGTERM, or `KeyboardInterrupt`, at the end of the block.

        A second SIGINT is not deferred.
        """
        numbers = [signal.SIGTERM]
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            numbers.append(signal.SIGINT)
        with contextlib.ExitStack() as stack:
            # Python delivers signals only to the main thread.
            for number in numbers if threading.current_thread() is threading.main_thread() else ():
                previous_handler = signal.signal(number, self._handle_signal)
                stack.callback(signal.signal, number, previous_handler or signal.SIG_DFL)
            yield
        stop_flag = max(self._local_signal, self._stop_flag)
        if stop_flag == signal.SIGTERM:
            raise SystemExit(128 + signal.SIGTERM)
        if stop_flag == signal.SIGINT:
            raise KeyboardInterrupt

    def _handle_signal(self, number: int, _frame: Any) -> None:
        if number == signal.SIGINT and self._local_signal:
            raise KeyboardInterrupt
        self._local_signal = number
