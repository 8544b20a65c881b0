"""Collective operations between the ranks of one run. All of them also work in a single process.

Python values travel on the CPU, in a gloo group of their own, so that exchanging them neither waits for a GPU nor
runs into the GPU group's timeout.
"""

import atexit
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from finetune.errors import InputError, TrainingError

Value = TypeVar("Value")

_cpu_group: Any = None  # None while this process works alone


def use_process_group(together: bool) -> None:
    """Start or stop working with the other ranks of torch's default process group. Every rank must call this.

    It is not automatic, because one process of a group may well use this package on its own.
    """
    global _cpu_group
    _cpu_group = _create_cpu_group(dist.group.WORLD) if together else None


@cache
def _create_cpu_group(_default_group: Any) -> Any:
    """Create the gloo group. The argument is only the cache key, so that each default group gets one."""
    group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    # The group is passed in a list so that the exit hook can drop the last reference to it.
    atexit.register(_destroy_cpu_group, [group])
    return group


def _destroy_cpu_group(holder: list[Any]) -> None:
    """End gloo's threads. One that releases a tensor while Python is shutting down aborts the process."""
    use_process_group(False)
    _create_cpu_group.cache_clear()
    with suppress(ValueError, AssertionError):  # it was destroyed along with the default group
        dist.destroy_process_group(holder.pop())


def world_size() -> int:
    """Return the number of ranks that are working together."""
    if _cpu_group and dist.is_initialized():
        return dist.get_world_size()
    return 1


def rank() -> int:
    """Return this process's global rank, which is 0 when it works alone."""
    if world_size() > 1:
        return dist.get_rank()
    return 0


def all_gather(value: Value) -> list[Value]:
    """Return every rank's value, in rank order."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=_cpu_group)
    return values


def all_ranks_agree(value: object) -> bool:
    """Return whether every rank has this value."""
    return all(other == value for other in all_gather(value))


def any_rank(*flags: object) -> list[bool]:
    """Return, for every flag, whether it is true on any rank."""
    is_set = torch.tensor([bool(flag) for flag in flags], dtype=torch.uint8)
    if world_size() > 1:
        dist.all_reduce(is_set, dist.ReduceOp.MAX, group=_cpu_group)
    return [bool(flag) for flag in is_set.tolist()]


def barrier() -> None:
    """Wait until every rank has reached this call."""
    any_rank(False)


def on_rank_zero(work: Callable[[], Value]) -> Value:
    """Call `work` on rank zero only, as if it were alone.

    Every rank returns its result, or raises its `InputError` or `TrainingError`.
    """
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome = [_call_alone(work), None]
        except (InputError, TrainingError) as error:
            outcome = [None, error]
    dist.broadcast_object_list(outcome, src=0, group=_cpu_group)
    result, failure = outcome
    if failure:
        raise failure
    return result


def _call_alone(work: Callable[[], Value]) -> Value:
    """Call `work` with the group hidden, so that collectives inside it do not wait for the other ranks."""
    global _cpu_group
    group = _cpu_group
    try:
        _cpu_group = None
        return work()
    finally:
        _cpu_group = group


class _AllReduceSum(torch.autograd.Function):
    """A differentiable sum over the ranks. Its gradient is the sum of the ranks' gradients."""

    @staticmethod
    def forward(_context: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _AllReduceSum.forward(context, gradients[0])


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Sum a tensor over the ranks, on its own device. Gradients flow back to every rank."""
    if world_size() == 1:
        return tensor
    total: Tensor = _AllReduceSum.apply(tensor)
    return total
