"""Where the LightningModule's network comes from: a library, an earlier run, or a checkpoint being loaded."""

import numbers
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from finetune.config.model import HeadSettings
from finetune.errors import InputError, join_names
from finetune.inference.saved_model import SavedModel
from finetune.model.backbones import from_timm, from_transformers
from finetune.model.backbones.loading import DEFAULT_BACKBONE, BackboneInfo, load_backbone, rebuild_backbone
from finetune.model.head import Head
from finetune.model.network import Architecture
from finetune.tasks import MULTICLASS, TASKS
from finetune.training.model_settings import ModelSettings
from finetune.utils.console import note

_restoring: ContextVar[Architecture | None] = ContextVar("restoring", default=None)


@contextmanager
def restoring(architecture: Architecture) -> Iterator[None]:
    """Modules made inside the block take this architecture and fetch no weights; the caller loads those.

    It is not a constructor argument, so that it also reaches subclasses, and never lands in `hparams`, from which a
    new model would then silently start with random weights.
    """
    token = _restoring.set(architecture)
    try:
        yield
    finally:
        _restoring.reset(token)


def being_restored() -> Architecture | None:
    return _restoring.get()


def refuse_changes(stored: Architecture, head: HeadSettings, classes: list[str], task: str) -> None:
    if (head, classes, task) != (stored.head, stored.classes, stored.task):
        raise InputError(
            f"The stored weights are for another {'head' if head != stored.head else 'task or set of classes'}.\n"
            "To change that, start a new run with model.init_from."
        )


def task_name(task: str, classes: Any) -> str:
    if task == "auto":
        stored = being_restored()
        return getattr(classes, "task", stored.task if stored else MULTICLASS.name)
    if task not in TASKS:
        raise InputError(f"task: {task!r} is not known. Use auto, {', '.join(TASKS)}.")
    return task


def class_names(classes: Any, task: str) -> list[str]:
    if classes is None or isinstance(classes, str):
        raise InputError("classes: give the class names, such as `data.classes`, or how many there are.")
    names = [str(each) for each in (range(int(classes)) if isinstance(classes, numbers.Integral) else classes)]
    if len(names) < (2 if task == MULTICLASS.name else 1) or len(set(names)) < len(names):
        raise InputError(f"classes: a classifier needs two or more different classes, but got [{join_names(names)}].")
    return names


def obtain_backbone(settings: ModelSettings, earlier: SavedModel | None) -> tuple[nn.Module, BackboneInfo]:
    if stored := being_restored():
        if isinstance(settings.backbone, str) and not names_same_backbone(settings.backbone, stored.backbone.name):
            raise InputError(f"model.backbone: the stored weights are for {stored.backbone.name}. Leave it out.")
        return rebuild_backbone(stored.backbone, settings.backbone), stored.backbone
    if earlier is None:
        return load_backbone(DEFAULT_BACKBONE if settings.backbone is None else settings.backbone, settings.pretrained)
    info = earlier.architecture.backbone
    own_code = info.is_own_code
    if settings.backbone is None and own_code:
        raise InputError(
            f"model.init_from: that run's backbone is custom code ({info.name}). Name it in model.backbone."
        )
    same = settings.backbone is None or (not own_code and names_same_backbone(settings.backbone, info.name))
    if same and isinstance(settings.pretrained, bool):
        note(f"init_from: loaded the whole backbone from {earlier.folder}.")
        return earlier.backbone(), info
    net, new_info = load_backbone(info.name if settings.backbone is None else settings.backbone, settings.pretrained)
    state = earlier.backbone().state_dict() if info.library == "transformers" else earlier.backbone_state
    if not _load_what_fits(net, state, "backbone"):
        raise InputError(
            f"model.init_from: nothing in that run's {info.name} fits {new_info.name}.\n"
            "Leave model.backbone out to use the same one."
        )
    return net, new_info


def names_same_backbone(given: Any, resolved: str) -> bool:
    """`resnet18` names `resnet18.a1_in1k`. A repository's name, with its revision, names only itself."""
    if not isinstance(given, str):
        return False
    if given.startswith((from_transformers.PREFIX, from_timm.HUB_PREFIX)):
        return from_transformers.absolute(given) == resolved or given == resolved
    return f"{resolved}.".startswith(f"{given}.")


def inherit_head(head: Head, classes: list[str], earlier: SavedModel) -> bool:
    """Load what fits of an earlier head, matching the last layer's rows by class name. Returns whether they fitted."""
    old_classes, state, last = earlier.architecture.classes, earlier.head_state, head.last_linear
    old_taps, taps = (
        [(tap.module, tap.pooling, tap.width) for tap in each.taps] for each in (earlier.architecture, head)
    )
    if old_taps != taps or earlier.architecture.task != head.task.name:
        why = "takes other features from the backbone" if old_taps != taps else f"is for {earlier.architecture.task}"
        note(f"init_from: the head was not loaded, as it {why}.")
        return False
    path = next((name for name, module in head.named_modules() if module is last), None)
    rows_fit = last is not None and f"{path}.weight" in state and state[f"{path}.weight"].shape[1] == last.in_features
    if last and rows_fit:
        for key in state.keys() & {f"{path}.weight", f"{path}.bias", "scale.mean", "scale.deviation"}:
            rows = dict(zip(old_classes, state[key], strict=True))
            state[key] = torch.stack([rows.get(name, state[key].mean(dim=0)) for name in classes])
        new, gone = [name for name in classes if name not in old_classes], [c for c in old_classes if c not in classes]
        changes = [f" {title}: {join_names(names)}." for title, names in (("New", new), ("Dropped", gone)) if names]
        note(f"init_from: kept the head's rows for {len(classes) - len(new)} classes.{''.join(changes)}")
    _load_what_fits(head, state, "head")
    return rows_fit


def _load_what_fits(module: nn.Module, state: Mapping[str, torch.Tensor], part: str) -> int:
    own = module.state_dict()
    fitting = {name: tensor for name, tensor in state.items() if name in own and own[name].shape == tensor.shape}
    module.load_state_dict(fitting, strict=False)
    if missing := [name for name in own if name not in fitting]:
        note(f"init_from: {len(missing)} of the {part}'s {len(own)} tensors were not loaded: {join_names(missing)}.")
    if unused := [name for name in state if name not in own]:
        note(f"init_from: the earlier {part}'s {join_names(unused)} have no place here.")
    return sum(tensor.ndim > 0 for tensor in fitting.values())
