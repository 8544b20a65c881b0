"""The processes of a run on several devices: detecting a launcher, starting the ranks, and ending them together."""

import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import distributed as dist

from finetune.errors import InputError, TrainingError, first_line
from finetune.utils import distributed
from finetune.utils.signals import STOPS, handling_stops
from finetune.utils.system import cores_per_rank

_SUPERVISOR_PID_VARIABLE = "FINETUNE_PARENT"  # set in the ranks that `supervise` starts
_MULTI_NODE_VARIABLES = {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"}
_HEARTBEAT_TIMEOUT_SECONDS = 60  # a rank that is silent for this long counts as dead
_GRACE_SECONDS = 20  # how long the other ranks get to end by themselves once one has failed
_LOST_RANK_MESSAGES = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


@dataclass(frozen=True)
class Launch:
    """This process's place among those that torchrun, SLURM or `supervise` started. `devices` is per node."""

    rank: int
    local_rank: int
    nodes: int
    devices: int


def launch() -> Launch | None:
    """Read this process's place from the environment. Returns None unless it is one of several ranks."""
    detected = _detect_torchrun() or _detect_slurm()
    if detected and detected.nodes * detected.devices > 1:
        return detected
    return None


def _detect_torchrun() -> Launch | None:
    """Read torchrun's variables, which `supervise` sets too."""
    env = os.environ
    if "RANK" not in env or "LOCAL_WORLD_SIZE" not in env:
        return None
    devices = int(env["LOCAL_WORLD_SIZE"])
    world_size = int(env.get("WORLD_SIZE", devices))  # Lightning removes this variable when a fit ends
    return Launch(
        rank=int(env["RANK"]),
        local_rank=int(env["LOCAL_RANK"]),
        nodes=world_size // devices,
        devices=devices,
    )


def _detect_slurm() -> Launch | None:
    """Read srun's variables. An interactive shell has them too, but is not a rank."""
    env = os.environ
    is_interactive = env.get("SLURM_JOB_NAME") in ("bash", "interactive")
    if "SLURM_STEP_NUM_TASKS" not in env or is_interactive:
        return None
    nodes = int(env.get("SLURM_NNODES", 1))
    return Launch(
        rank=int(env["SLURM_PROCID"]),
        local_rank=int(env["SLURM_LOCALID"]),
        nodes=nodes,
        devices=int(env["SLURM_NTASKS"]) // nodes,
    )


def cores_for_this_process(devices: int = 1) -> int:
    """Return this process's share of the machine's cores. `devices` counts the ranks that a Trainer starts itself."""
    detected = launch()
    if detected is None:
        return cores_per_rank(devices, is_slurm_task=False)
    is_slurm_task = "LOCAL_WORLD_SIZE" not in os.environ  # torchrun may itself run under srun
    return cores_per_rank(detected.devices, is_slurm_task)


def is_supervised() -> bool:
    """Return whether this process is a rank that `supervise` started."""
    return _SUPERVISOR_PID_VARIABLE in os.environ


def is_main_process() -> bool:
    """Return whether this process should print a command's results."""
    if is_supervised():
        return False
    detected = launch()
    return detected is None or detected.rank == 0


def supervise(args: Sequence[str], devices: int, nodes: int) -> None:
    """Run `finetune` with `args` once per device on this node, forward signals, and raise if a rank fails.

    Lightning's own launcher would run the caller's whole script again, and it kills rank zero when another rank has
    stopped cleanly.
    """
    environments = _make_rank_environments(devices, nodes)
    command = [sys.executable, "-P", "-m", "finetune", *args]
    processes: list[subprocess.Popen[bytes]] = []
    received_signals: list[int] = []

    def forward_signal(number: int, _frame: object) -> None:
        received_signals.append(number)
        for process in processes:
            process.send_signal(number)

    with handling_stops(forward_signal):
        try:
            for environment in environments:
                processes.append(subprocess.Popen(command, env=environment))
            status = _wait_for_ranks(processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()
    _raise_for_status(status, received_signals)


def _make_rank_environments(devices: int, nodes: int) -> list[dict[str, str]]:
    """Return the environment of every rank on this node, with the variables that torchrun would set."""
    node_rank = int(os.environ.get("NODE_RANK", 0))
    if nodes > 1 and not _MULTI_NODE_VARIABLES.issubset(os.environ):
        raise InputError("trainer.num_nodes needs torchrun or srun, or MASTER_ADDR, MASTER_PORT and NODE_RANK.")
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(_find_free_port()),
        **os.environ,
        "NODE_RANK": str(node_rank),
        "WORLD_SIZE": str(devices * nodes),
        "LOCAL_WORLD_SIZE": str(devices),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        _SUPERVISOR_PID_VARIABLE: str(os.getpid()),
    }
    environments = []
    for local_rank in range(devices):
        rank = node_rank * devices + local_rank
        environments.append(shared | {"LOCAL_RANK": str(local_rank), "RANK": str(rank)})
    return environments


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _wait_for_ranks(processes: Sequence["subprocess.Popen[bytes]"]) -> int:
    """Wait for all ranks, or for a grace period after one fails. Returns the most telling exit status, or 0."""
    failures: list[int] = []
    deadline = math.inf
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in processes]
        if not failures and any(statuses):
            deadline = time.monotonic() + _GRACE_SECONDS
        for status in statuses:
            if status and status not in failures:
                failures.append(status)
        if None not in statuses:
            break
        time.sleep(0.05)
    # A rank also exits with 1 when it loses another, so any other status is more likely to be the cause.
    return min(failures, key=lambda status: status == 1, default=0)


def _raise_for_status(status: int, received_signals: Sequence[int]) -> None:
    """Turn the ranks' exit status into the exception that ends this process in the same way."""
    if status == 0:
        return
    if received_signals:
        raise SystemExit(128 + received_signals[0])
    if status - 128 in STOPS:
        raise SystemExit(status)
    if status == 2:
        raise InputError("The run was refused, for the reason above.")
    cause = "failed, for the reason above"
    if status < 0:
        cause = f"was killed by {signal.Signals(-status).name}"
    raise TrainingError(f"One of the run's processes {cause}. `finetune fit --resume` continues from its last save.")


@contextmanager
def together() -> Iterator[None]:
    """Work as one rank of the initialised process group inside the block. If another rank dies, this one ends too."""
    distributed.use_process_group(True)
    done = threading.Event()
    watcher = threading.Thread(
        target=_watch_heartbeats,
        args=(_connect_to_default_store(), distributed.rank(), distributed.world_size(), done),
        daemon=True,
    )
    watcher.start()
    try:
        yield
        done.set()
        watcher.join()
        # Rank zero hosts the store that the others talk through, so it must not leave before them.
        distributed.barrier()
    except RuntimeError as error:
        if _is_lost_rank_error(error):
            detail = first_line(error)[-80:]
            raise TrainingError(f"Another of the run's processes has ended ({detail}).") from error
        raise
    finally:
        done.set()
        watcher.join(timeout=2)
        distributed.use_process_group(False)


def _connect_to_default_store() -> dist.Store:
    """Open a new connection to the default process group's key-value store.

    torch has no public way to reach that store, so this is the one place that uses its private function.
    """
    return dist.distributed_c10d._get_default_store().clone()


def _is_lost_rank_error(error: RuntimeError) -> bool:
    if isinstance(error, dist.DistError):
        return True
    return any(message in str(error) for message in _LOST_RANK_MESSAGES)


def _watch_heartbeats(store: dist.Store, rank: int, world_size: int, done: threading.Event) -> None:
    """Send a heartbeat every second, and end this process if the next rank's stops or the supervisor dies.

    Without this, a GPU would wait half an hour for a dead rank.
    """
    own_key = f"finetune/pulse/{rank}"
    next_key = f"finetune/pulse/{(rank + 1) % world_size}"
    supervisor_pid = os.environ.get(_SUPERVISOR_PID_VARIABLE)
    last_count = -1
    last_heard = time.monotonic()
    while not done.wait(1):
        try:
            store.add(own_key, 1)
            count = store.add(next_key, 0)
            if count != last_count:
                last_count = count
                last_heard = time.monotonic()
        except RuntimeError:
            # The store has gone. The main thread gets a moment to notice that and end in good order.
            if done.wait(5):
                return
            last_heard = -math.inf
        is_next_rank_dead = time.monotonic() - last_heard > _HEARTBEAT_TIMEOUT_SECONDS
        is_orphaned = supervisor_pid and int(supervisor_pid) != os.getppid()
        if is_next_rank_dead or is_orphaned:
            print("error: Another of the run's processes has ended.", file=sys.stderr, flush=True)
            os._exit(1)
