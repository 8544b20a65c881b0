"""What this machine has, and how much of it this process may use. It imports nothing heavy."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

_CACHE_FORMAT_VERSION = 1
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def cache_folder() -> Path:
    """The cache has a folder for each of its formats. This is the present one's."""
    root = Path(os.environ.get("FINETUNE_CACHE") or user_cache_path("finetune")).expanduser()
    return root / f"v{_CACHE_FORMAT_VERSION}"


def usable_cores() -> int:
    """The cores that this process may run on, or as many as its CPU quota pays for."""
    return min(_allowed_cores(), cpu_quota() or sys.maxsize)


def cores_per_rank(local_ranks: int, is_slurm_task: bool) -> int:
    """This process's share of the cores, where that many ranks run on this machine."""
    cores = _allowed_cores()
    if not is_slurm_task:
        cores //= local_ranks
    elif "SLURM_CPUS_PER_TASK" in os.environ:
        cores = min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
    elif cores >= int(os.environ.get("SLURM_CPUS_ON_NODE", sys.maxsize)):
        cores //= local_ranks  # srun usually binds each task to its own share, but has not here
    return max(1, min(cores, (cpu_quota() or sys.maxsize) // local_ranks))


def cpu_quota() -> int | None:
    """The cores' worth of time that this process's control groups allow, as with `docker run --cpus`."""
    try:
        memberships = [line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()]
    except OSError:
        return None
    quotas = []
    for _, controllers, path in memberships:
        if not controllers:
            root, names = _CGROUP_ROOT, ["cpu.max"]
        elif "cpu" in controllers.split(","):  # version 1 of control groups
            root, names = _CGROUP_ROOT / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # a group with no limit has no such file, or says "max"
                quota, period = map(int, " ".join((root / folder / name).read_text() for name in names).split())
                quotas += [math.ceil(quota / period)] if quota > 0 else []
    return min(quotas, default=None)


@contextmanager
def threads_within_quota() -> Iterator[None]:
    """Keep torch to the CPU quota. It would start a thread for each core of the host, and all would be throttled."""
    quota = cpu_quota()
    if quota is None or "OMP_NUM_THREADS" in os.environ:
        yield
        return
    import torch

    threads = torch.get_num_threads()
    share = max(1, quota // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    torch.set_num_threads(min(threads, share))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def allow_many_open_files() -> None:
    """The usual limit of 1,024 is only a default, which a process may raise."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
