"""The processes of a run on several devices: who started them, starting them ourselves, and ending them together."""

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
from finetune.utils.signals import handling_stops
from finetune.utils.system import cores_per_rank

_PARENT = "FINETUNE_PARENT"  # the id of the process that started the ranks, where that is one of ours
_SECONDS_OF_SILENCE = 60  # after which a rank counts as dead
_SECONDS_TO_END = 20  # that the other ranks get once one has ended
_LOST_A_RANK = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


@dataclass(frozen=True)
class Launch:
    """This process's place among those that torchrun, SLURM or `supervise` started."""

    rank: int
    local_rank: int
    nodes: int
    devices: int


def launch() -> Launch | None:
    env = os.environ
    if "RANK" in env and "LOCAL_WORLD_SIZE" in env:
        devices = int(env["LOCAL_WORLD_SIZE"])
        nodes = int(env.get("WORLD_SIZE", devices)) // devices  # Lightning removes that variable when a fit ends
        found = Launch(int(env["RANK"]), int(env["LOCAL_RANK"]), nodes, devices)
    elif "SLURM_STEP_NUM_TASKS" in env and env.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        nodes = int(env.get("SLURM_NNODES", 1))
        devices = int(env["SLURM_NTASKS"]) // nodes
        found = Launch(int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), nodes, devices)
    else:
        return None
    return found if found.nodes * found.devices > 1 else None


def cores_for_this_process(devices: int = 1) -> int:
    """This process's share of the machine's cores. `devices` counts the ranks that a Trainer starts by itself."""
    place = launch()
    is_slurm_task = place is not None and "LOCAL_WORLD_SIZE" not in os.environ  # torchrun may itself run under srun
    return cores_per_rank(place.devices if place else devices, is_slurm_task)


def is_supervised() -> bool:
    return _PARENT in os.environ


def is_main_process() -> bool:
    """Whether this process should print a command's results."""
    return not is_supervised() and ((found := launch()) is None or found.rank == 0)


def supervise(args: Sequence[str], devices: int, nodes: int) -> None:
    """Run `finetune` once for each device here, and pass signals on.

    Lightning's own launcher would run the caller's whole script again, and kills its first rank when another has
    stopped in good order.
    """
    node = int(os.environ.get("NODE_RANK", 0))
    if nodes > 1 and not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
        raise InputError("trainer.num_nodes needs torchrun or srun, or MASTER_ADDR, MASTER_PORT and NODE_RANK.")
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port()), **os.environ, "NODE_RANK": str(node)}
    shared |= {"WORLD_SIZE": str(devices * nodes), "LOCAL_WORLD_SIZE": str(devices), _PARENT: str(os.getpid())}
    shared |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    processes: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def forward(number: int, _frame: object) -> None:
        received.append(number)
        for process in processes:
            process.send_signal(number)

    with handling_stops(forward):
        try:
            for local in range(devices):
                env = shared | {"LOCAL_RANK": str(local), "RANK": str(node * devices + local)}
                processes.append(subprocess.Popen([sys.executable, "-P", "-m", "finetune", *args], env=env))
            status = _first_failure(processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()
    if status and (received or status in (128 + signal.SIGINT, 128 + signal.SIGTERM)):
        raise SystemExit(128 + received[0] if received else status)
    if status == 2:
        raise InputError("The run was refused, for the reason above.")
    if status:
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else "failed, for the reason above"
        raise TrainingError(f"One of the run's processes {how}. `finetune fit --resume` goes on from its last save.")


def _first_failure(processes: Sequence["subprocess.Popen[bytes]"]) -> int:
    """Wait for all. Once one has failed, the others get a little time to end by themselves."""
    failures: list[int] = []
    deadline = float("inf")
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in processes]
        if not failures and any(statuses):
            deadline = time.monotonic() + _SECONDS_TO_END
        failures += [status for status in statuses if status and status not in failures]
        if None not in statuses:
            break
        time.sleep(0.05)
    return min(failures, key=lambda status: status == 1, default=0)  # 1 may only follow from another's end


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def together() -> Iterator[None]:
    """Work as one rank of the process group that has been set up. If another rank dies, this one ends too."""
    distributed.use_process_group(True)
    done = threading.Event()
    store = dist.distributed_c10d._get_default_store().clone()
    watcher = threading.Thread(
        target=_watch, args=(store, distributed.rank(), distributed.world_size(), done), daemon=True
    )
    watcher.start()
    try:
        yield
        done.set()
        watcher.join()
        distributed.any_rank(
            False
        )  # the first rank holds what the others talk through, so it must not leave before them
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or any(words in str(error) for words in _LOST_A_RANK):
            raise TrainingError(f"Another of the run's processes has ended ({first_line(error)[-80:]}).") from error
        raise
    finally:
        done.set()
        watcher.join(timeout=2)
        distributed.use_process_group(False)


def _watch(store: dist.Store, rank: int, count: int, done: threading.Event) -> None:
    """A GPU that waits for a dead rank would wait for half an hour, so each rank listens for the next one's pulse."""
    parent, last, heard = os.environ.get(_PARENT), -1, time.monotonic()
    while not done.wait(1):
        try:
            store.add(f"finetune/pulse/{rank}", 1)
            if (pulse := store.add(f"finetune/pulse/{(rank + 1) % count}", 0)) != last:
                last, heard = pulse, time.monotonic()
        except RuntimeError:
            if done.wait(5):
                return
            heard = -float("inf")
        if time.monotonic() - heard > _SECONDS_OF_SILENCE or (parent and int(parent) != os.getppid()):
            print("error: Another of the run's processes has ended.", file=sys.stderr, flush=True)
            os._exit(1)
