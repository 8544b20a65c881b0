"""Freezing on any nn.Module: no gradient, no moving statistics, and no module replaced."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from finetune.errors import InputError
from finetune.model.names import check_prefixes, match_prefix, tensor_names
from finetune.utils.console import warn

Net = TypeVar("Net", bound=nn.Module)


def freeze(
    net: Net,
    train_bn: bool = False,
    trainable: Sequence[str] | str = (),
    frozen: Sequence[str] | str = (),
    bn_stats: bool = False,
) -> Net:
    """Freeze `net` in place. What is frozen stays in eval mode through later calls of `net.train()`.

    Args:
        net: Any module.
        train_bn: BatchNorm in frozen layers learns its weights and statistics.
        trainable: Name prefixes that learn, or "all".
        frozen: Exceptions to `trainable`. The longest matching prefix wins.
        bn_stats: BatchNorm keeps its statistics in layers that learn, too.
    """
    everything = trainable == "all"
    trainable, frozen = (
        [each] if isinstance(each, str) else each for each in (() if everything else trainable, frozen)
    )
    check_prefixes(trainable, net, "trainable")
    check_prefixes(frozen, net, "frozen")
    if train_bn and not has_batch_norm(net):
        warn(f"train_bn has no effect: {type(net).__name__} has no BatchNorm.")
    rules = prefix_rules(trainable, frozen)
    set_trainable(net, learning_tensors(net, lambda name: match_prefix(name, rules, everything), train_bn, bn_stats))
    return net


def unfreeze(net: Net) -> Net:
    """Let every parameter learn, and give each module the mode that it would have had without `freeze`."""
    set_trainable(net, set(tensor_names(net)))
    return net


@contextmanager
def frozen(net: Net, train_bn: bool = False) -> Iterator[Net]:
    """Freeze `net` inside the block, then put every flag, mode and gradient back. Gradients still flow through it."""
    parameters = [(each, each.requires_grad, each.grad) for each in net.parameters()]
    modules = [(each, each.training, vars(each).get("train")) for each in net.modules()]
    try:
        yield freeze(net, train_bn)
    finally:
        for parameter, requires_grad, grad in parameters:
            parameter.requires_grad_(requires_grad)
            if not (requires_grad and train_bn and parameter.grad is not None):
                parameter.grad = grad
        for module, training, train in modules:
            module.training = training
            vars(module).pop("train", None)
            if train:
                vars(module)["train"] = train


def has_batch_norm(net: nn.Module) -> bool:
    return any(isinstance(module, _BatchNorm) for module in net.modules())


def prefix_rules(trainable: Sequence[str], frozen: Sequence[str]) -> dict[str, bool]:
    if both := sorted(set(trainable) & set(frozen)):
        raise InputError(f"{both[0]!r} is both trainable and frozen. Take it out of one list.")
    return dict.fromkeys(trainable, True) | dict.fromkeys(frozen, False)


def learning_tensors(net: nn.Module, learns: Callable[[str], bool], train_bn: bool, bn_stats: bool) -> set[str]:
    """The parameters and buffers that may change, given which names learn and the two BatchNorm flags."""
    learning = set(filter(learns, tensor_names(net)))
    for path, module in net.named_modules(remove_duplicate=False):
        if isinstance(module, _BatchNorm):
            statistics = {name for name, _ in module.named_buffers(path, recurse=False)}
            if train_bn:
                learning |= statistics | {name for name, _ in module.named_parameters(path, recurse=False)}
            if bn_stats:
                learning -= statistics
    return learning


def set_trainable(net: nn.Module, learning: Collection[str], still: Collection[str] = ()) -> None:
    """Let exactly the tensors named in `learning` change. The modules named in `still` are kept in eval mode too."""
    tensors = (*net.named_parameters(remove_duplicate=False), *net.named_buffers(remove_duplicate=False))
    changing = {id(tensor) for name, tensor in tensors if name in learning}
    for parameter in net.parameters():
        parameter.requires_grad_(
            id(parameter) in changing and (parameter.is_floating_point() or parameter.is_complex())
        )
        if not parameter.requires_grad:
            parameter.grad = None  # an optimizer would go on applying a stale one

    def visit(path: str, module: nn.Module, parent_held: bool) -> None:
        own = list(module.buffers(recurse=False)) if isinstance(module, _NormBase) else []
        state = own or [*module.parameters(), *module.buffers()]
        held = not any(id(tensor) in changing for tensor in state) if state else parent_held or path in still
        # cuDNN cannot send gradients back through an RNN in eval mode.
        _set_held(module, held and not isinstance(module, nn.RNNBase))
        for name, child in module.named_children():
            visit(f"{path}.{name}".lstrip("."), child, held)

    visit("", net, parent_held=False)


class _StayInEval:
    """Stands in for one module's `train`. It remembers the mode that was asked for, and survives copies and pickles."""

    def __init__(self, module: nn.Module, asked: bool) -> None:
        self.module, self.asked = module, asked

    def __call__(self, mode: bool = True) -> nn.Module:
        type(self.module).train(self.module, mode)
        self.module.training, self.asked = False, mode
        return self.module


def _set_held(module: nn.Module, held: bool) -> None:
    if isinstance(vars(module).get("train"), _StayInEval):
        module.training = vars(module).pop("train").asked
    if held:
        vars(module)["train"] = _StayInEval(module, module.training)
        module.training = False


@contextmanager
def eval_mode(net: nn.Module) -> Iterator[None]:
    """Eval mode inside the block, and each module's own mode after it."""
    modes = [(module, module.training) for module in net.modules()]
    for module, _ in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
