"""The processes of one run, and how they share work and agree. Alone, each function does the obvious.

Values travel on the CPU, in a group of their own, so that agreeing neither waits for a GPU nor meets its time limit.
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

_group: Any = None


def use_process_group(together: bool) -> None:
    """Every process must call this. It is asked for, since one process of a group may well use us on its own."""
    global _group
    _group = _beside(dist.group.WORLD) if together else None


@cache
def _beside(_world: Any) -> Any:
    group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    atexit.register(_disband, [group])
    return group


def _disband(held: list[Any]) -> None:
    """A gloo thread that lets go of a tensor while Python shuts down aborts the process, so they end before that."""
    use_process_group(False)
    _beside.cache_clear()
    with suppress(ValueError, AssertionError):  # it has gone with the group that it stood beside
        dist.destroy_process_group(held.pop())


def world_size() -> int:
    return dist.get_world_size() if _group and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def all_gather(value: Value) -> list[Value]:
    """Every rank's value, in the order of the ranks."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=_group)
    return values


def any_rank(*flags: object) -> list[bool]:
    """For each flag, whether it is set on any rank."""
    raised = torch.tensor([bool(flag) for flag in flags], dtype=torch.uint8)
    if world_size() > 1:
        dist.all_reduce(raised, dist.ReduceOp.MAX, group=_group)
    return [bool(flag) for flag in raised.tolist()]


def on_rank_zero(work: Callable[[], Value]) -> Value:
    """Only the first rank does the work, as if it were alone. All get its result, or its complaint."""
    if world_size() == 1:
        return work()
    global _group
    outcome: list[Any] = [None, None]
    is_first, group = rank() == 0, _group
    try:
        _group = None
        outcome[0] = work() if is_first else None
    except (InputError, TrainingError) as error:
        outcome[1] = error
    finally:
        _group = group
    dist.broadcast_object_list(outcome, src=0, group=_group)
    if outcome[1]:
        raise outcome[1]
    return outcome[0]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, tensor: Tensor) -> Tensor:
        dist.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _Sum.forward(context, gradients[0])


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Over the ranks, on the tensor's device. Gradients flow back to each."""
    total: Tensor = _Sum.apply(tensor) if world_size() > 1 else tensor
    return total
