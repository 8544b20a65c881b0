"""Freezes parts of any nn.Module: they get no gradient and update no running statistics. No module is replaced."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from finetune.errors import InputError
from finetune.model.names import check_prefixes, match_prefix, named_tensors
from finetune.utils.console import warn

Net = TypeVar("Net", bound=nn.Module)


def freeze(
    net: Net,
    train_bn: bool = False,
    trainable: Sequence[str] | str = (),
    frozen: Sequence[str] | str = (),
    bn_stats: bool = False,
) -> Net:
    """Freeze `net` in place. Frozen modules stay in eval mode through later calls of `net.train()`.

    Args:
        net: Any module.
        train_bn: Keep training the weights and running statistics of BatchNorm in frozen layers.
        trainable: The name prefixes that stay trainable, or "all".
        frozen: Exceptions to `trainable`. The longest matching prefix wins.
        bn_stats: Freeze the running statistics of BatchNorm in trainable layers too.
    """
    is_trainable_by_default = trainable == "all"
    if is_trainable_by_default:
        trainable = []
    if isinstance(trainable, str):
        trainable = [trainable]
    if isinstance(frozen, str):
        frozen = [frozen]
    check_prefixes(trainable, net, "trainable")
    check_prefixes(frozen, net, "frozen")
    if train_bn and not has_batch_norm(net):
        warn(f"train_bn has no effect: {type(net).__name__} has no BatchNorm.")
    rules = prefix_rules(trainable, frozen)

    def is_trainable(name: str) -> bool:
        return match_prefix(name, rules, is_trainable_by_default)

    set_trainable(net, list_trainable_tensors(net, is_trainable, train_bn, bn_stats))
    return net


def unfreeze(net: Net) -> Net:
    """Make every parameter trainable, and give each module the mode that it would have had without `freeze`."""
    set_trainable(net, named_tensors(net).keys())
    return net


@contextmanager
def frozen(net: Net, train_bn: bool = False) -> Iterator[Net]:
    """Freeze `net` inside the block, then restore every flag, mode and gradient. Gradients still flow through it."""
    parameter_states = [(parameter, parameter.requires_grad, parameter.grad) for parameter in net.parameters()]
    module_states = []
    for module in net.modules():
        train_override = vars(module).get("train")
        module_states.append((module, module.training, train_override))
    try:
        yield freeze(net, train_bn)
    finally:
        for parameter, requires_grad, grad in parameter_states:
            parameter.requires_grad_(requires_grad)
            # With train_bn, BatchNorm was trainable inside the block, and keeps the gradient that it got there.
            keeps_gradient = train_bn and requires_grad and parameter.grad is not None
            if not keeps_gradient:
                parameter.grad = grad
        for module, training, train_override in module_states:
            module.training = training
            vars(module).pop("train", None)
            if train_override:
                vars(module)["train"] = train_override


@contextmanager
def eval_mode(net: nn.Module) -> Iterator[None]:
    """Put `net` in eval mode inside the block, then give each module its own mode back."""
    modes = [(module, module.training) for module in net.modules()]
    for module, _ in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def has_batch_norm(net: nn.Module) -> bool:
    """Return whether `net` contains any BatchNorm layer."""
    return any(isinstance(module, _BatchNorm) for module in net.modules())


def prefix_rules(trainable: Sequence[str], frozen: Sequence[str]) -> dict[str, bool]:
    """Merge the two lists of prefixes into rules for `match_prefix`, in which True means trainable."""
    in_both = set(trainable) & set(frozen)
    if in_both:
        raise InputError(f"{min(in_both)!r} is both trainable and frozen. Take it out of one list.")
    return dict.fromkeys(trainable, True) | dict.fromkeys(frozen, False)


def list_trainable_tensors(
    net: nn.Module,
    is_trainable: Callable[[str], bool],
    train_bn: bool,
    bn_stats: bool,
) -> set[str]:
    """Return the names of the parameters and buffers that may change, after applying the two BatchNorm options."""
    names = {name for name in named_tensors(net) if is_trainable(name)}
    for path, module in net.named_modules(remove_duplicate=False):
        if not isinstance(module, _BatchNorm):
            continue
        statistics = dict(module.named_buffers(path, recurse=False))
        weights = dict(module.named_parameters(path, recurse=False))
        if train_bn:
            names.update(statistics, weights)
        if bn_stats:
            names.difference_update(statistics)
    return names


def set_trainable(net: nn.Module, trainable_names: Collection[str], eval_modules: Collection[str] = ()) -> None:
    """Let exactly the named parameters and buffers change, and lock the modules that cannot change in eval mode.

    A module without tensors, such as dropout, follows its parent. It is also locked if `eval_modules` names it.
    """
    trainable_ids = {id(tensor) for name, tensor in named_tensors(net).items() if name in trainable_names}
    for parameter in net.parameters():
        is_differentiable = parameter.is_floating_point() or parameter.is_complex()
        parameter.requires_grad_(is_differentiable and id(parameter) in trainable_ids)
        if not parameter.requires_grad:
            parameter.grad = None  # an optimizer would keep applying a stale gradient

    def update_mode(path: str, module: nn.Module, is_parent_frozen: bool) -> None:
        tensor_ids = _find_mode_deciding_tensors(module)
        is_frozen = is_parent_frozen or path in eval_modules
        if tensor_ids:
            is_frozen = trainable_ids.isdisjoint(tensor_ids)
        _unlock_mode(module)
        # cuDNN cannot backpropagate through an RNN in eval mode.
        if is_frozen and not isinstance(module, nn.RNNBase):
            _lock_in_eval_mode(module)
        for name, child in module.named_children():
            update_mode(f"{path}.{name}".lstrip("."), child, is_frozen)

    update_mode("", net, is_parent_frozen=False)


def _find_mode_deciding_tensors(module: nn.Module) -> list[int]:
    """Return the ids of the tensors that must all be frozen for a module to stay in eval mode.

    For a norm layer these are its running statistics alone, since its weights train in either mode.
    """
    if isinstance(module, _NormBase):
        statistics = [id(buffer) for buffer in module.buffers(recurse=False)]
        if statistics:
            return statistics
    return [id(tensor) for tensor in (*module.parameters(), *module.buffers())]


class _StayInEval:
    """Replaces one module's `train` method, to keep it in eval mode and remember the mode that was last requested.

    It is a class, and not a closure, so that it survives copying and pickling. Users' pickles hold its name and the
    names of its attributes.
    """

    def __init__(self, module: nn.Module, asked: bool) -> None:
        self.module = module
        self.asked = asked

    def __call__(self, mode: bool = True) -> nn.Module:
        type(self.module).train(self.module, mode)
        self.module.training = False
        self.asked = mode
        return self.module


def _lock_in_eval_mode(module: nn.Module) -> None:
    vars(module)["train"] = _StayInEval(module, module.training)
    module.training = False


def _unlock_mode(module: nn.Module) -> None:
    """Undo `_lock_in_eval_mode`, if it was applied, and give the module the mode that was last requested."""
    override = vars(module).get("train")
    if isinstance(override, _StayInEval):
        del vars(module)["train"]
        module.training = override.asked
