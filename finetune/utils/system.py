"""The machine's resources, and how much of them this process may use. This module imports nothing heavy."""

import ctypes
import gc
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

_CACHE_FORMAT_VERSION = 1
_CPU_INFO = Path("/proc/cpuinfo")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_WANTED_OPEN_FILES = 65536
_M_TRIM_THRESHOLD = -1  # the numbers of these two settings in glibc's malloc.h
_M_MMAP_THRESHOLD = -3


def cache_folder() -> Path:
    """Return the cache's folder. Every version of the cache's format has its own."""
    root = os.environ.get("FINETUNE_CACHE") or user_cache_path("finetune")
    return Path(root).expanduser() / f"v{_CACHE_FORMAT_VERSION}"


def cpu_family() -> int | None:
    """Return the family number of an x86 CPU, on Linux."""
    with suppress(OSError):
        if found := re.search(r"^cpu family\s*: (\d+)", _CPU_INFO.read_text(), re.MULTILINE):
            return int(found[1])
    return None


def usable_cores() -> int:
    """Return the number of cores that this process may run on, capped by its CPU quota."""
    quota = cpu_quota() or sys.maxsize
    return min(_count_allowed_cores(), quota)


def cores_per_rank(local_ranks: int, is_slurm_task: bool) -> int:
    """Return this process's share of the cores when `local_ranks` ranks run on this machine."""
    cores = _count_allowed_cores()
    if not is_slurm_task:
        cores //= local_ranks
    elif "SLURM_CPUS_PER_TASK" in os.environ:
        cores = min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
    elif cores >= int(os.environ.get("SLURM_CPUS_ON_NODE", sys.maxsize)):
        cores //= local_ranks  # srun usually binds a task to its own share, but has not done so here
    quota = cpu_quota()
    if quota:
        cores = min(cores, quota // local_ranks)
    return max(1, cores)


def _count_allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_quota() -> int | None:
    """Return how many cores' worth of time this process's cgroups allow, as set by `docker run --cpus`."""
    try:
        memberships = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return None
    quotas: list[int] = []
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:  # cgroups v2
            quotas += _read_quotas(_CGROUP_ROOT, group, ["cpu.max"])
        elif "cpu" in controllers.split(","):  # cgroups v1
            quotas += _read_quotas(_CGROUP_ROOT / "cpu", group, ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min(quotas, default=None)


def _read_quotas(root: Path, group: str, file_names: list[str]) -> Iterator[int]:
    """Yield the quotas, in cores, of a cgroup and its ancestors. The named files hold a quota and then its period."""
    group_path = Path(group.lstrip("/"))
    for folder in (group_path, *group_path.parents):
        try:
            contents = [(root / folder / name).read_text() for name in file_names]
            quota, period = map(int, " ".join(contents).split())
        except (OSError, ValueError):  # a group with no limit has no such file, or says "max"
            continue
        if quota > 0:
            yield math.ceil(quota / period)


@contextmanager
def threads_within_quota() -> Iterator[None]:
    """Limit torch's threads to the CPU quota. It would start one per core of the host, and all would be throttled."""
    quota = cpu_quota()
    if quota is None or "OMP_NUM_THREADS" in os.environ:
        yield
        return
    import torch

    previous_threads = torch.get_num_threads()
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    share = max(1, quota // local_ranks)
    torch.set_num_threads(min(previous_threads, share))
    try:
        yield
    finally:
        torch.set_num_threads(previous_threads)


@contextmanager
def pausing_garbage_collection() -> Iterator[None]:
    """Collect no garbage inside a block that imports large libraries, whose objects all stay alive anyway.

    The collector would scan them over and over, which takes about a quarter of the time of importing.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # Together, these move everything to the oldest generation without scanning it.
            if not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def reuse_freed_memory() -> None:
    """Have glibc keep freed blocks of a few megabytes, for the rest of the process.

    It would hand each activation back to the system, and fault in fresh pages for the next one. In a virtual machine
    that can take as long as the arithmetic.
    """
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it allows
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


def allow_many_open_files() -> None:
    """Raise the soft limit on open files where the system allows it. The usual 1,024 is only a default."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = min(hard_limit, _WANTED_OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, wanted), hard_limit))
