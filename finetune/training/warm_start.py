"""Where a new module's weights come from: a library, an earlier run (`init_from`), or a checkpoint being loaded."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from finetune.config.model import HeadSettings, ModelConfig
from finetune.errors import InputError, join_names
from finetune.inference.saved_model import SavedModel
from finetune.model.backbones import from_timm, from_transformers
from finetune.model.backbones.loading import DEFAULT_BACKBONE, BackboneInfo, load_backbone, rebuild_backbone
from finetune.model.head import Head
from finetune.model.network import Architecture, added_state
from finetune.model.structure import Structure
from finetune.tasks import MULTICLASS, TASKS
from finetune.utils.console import note


def resolve_task(task: str, classes: Any, restored: Architecture | None) -> str:
    """Decide `task: auto`. `ImageDataModule.classes` is a list that also knows its task."""
    if task == "auto":
        fallback = restored.task if restored else MULTICLASS.name
        return getattr(classes, "task", fallback)
    if task not in TASKS:
        raise InputError(f"task: {task!r} is not known. Use auto, {', '.join(TASKS)}.")
    return task


def resolve_classes(classes: Any, task: str, restored: Architecture | None) -> list[str]:
    """Turn names or a count into a list of names. It is empty if the data is to name them."""
    if isinstance(classes, str):
        raise InputError("classes: give the class names, such as `data.classes`, or how many there are.")
    if classes is None:
        return restored.classes if restored else []
    if isinstance(classes, numbers.Integral):
        if restored and len(restored.classes) == classes:
            return restored.classes
        classes = range(int(classes))
    names = [str(name) for name in classes]
    fewest = 2 if TASKS[task].is_single_label else 1
    if len(names) < fewest or len(set(names)) < len(names):
        raise InputError(f"classes: a classifier needs two or more different classes, but got [{join_names(names)}].")
    return names


def resolve_head(
    head: HeadSettings, trains_backbone: bool, earlier: HeadSettings | None, allows_probe: bool, custom_forward: bool
) -> HeadSettings:
    """Decide the head's `auto` settings. `earlier` is the head of the run that the model starts from."""
    solve = head.solve
    if solve == "auto":
        solve = allows_probe and not head.hidden and not head.class_path
    features = head.features
    if features != "auto":
        return replace(head, solve=solve)
    if earlier:
        features = earlier.features
    elif custom_forward:
        features = "last"  # so that it can be written as `self.fc(self.feature_extractor(images))`
    elif solve or not (trains_backbone or head.class_path):
        features = "all"
    else:
        features = "last"
    return replace(head, solve=solve, features=features)


def new_architecture(
    structure: Structure, head: HeadSettings, classes: list[str], task: str, earlier: Architecture | None
) -> Architecture:
    """Describe a model that is not being restored. From an `earlier` run, it inherits the preprocessing."""
    taps = structure.taps if head.features == "all" else structure.taps[-1:]
    standardized = bool(head.solve) or len(taps) > 1
    architecture = Architecture(structure.info, head, taps, classes, standardized, task=task)
    if earlier:
        architecture.standardized = standardized or earlier.standardized
        architecture.pixel_range = earlier.pixel_range
        if earlier.backbone.name == structure.info.name:
            architecture.image_size = earlier.image_size
    return architecture


def check_restored(restored: Architecture, head: HeadSettings, classes: list[str], task: str) -> None:
    """Refuse arguments that the stored weights cannot honour."""
    if head.solve == "auto":
        head = replace(head, solve=restored.head.solve)
    if head.features == "auto":
        head = replace(head, features=restored.head.features)
    advice = "To change that, start a new run with model.init_from."
    if head != restored.head:
        raise InputError(f"The stored weights are for another head.\n{advice}")
    if classes != restored.classes or task != restored.task:
        raise InputError(f"The stored weights are for another task or set of classes.\n{advice}")


def obtain_backbone(
    settings: ModelConfig, earlier: SavedModel | None, restored: Architecture | None
) -> tuple[nn.Module, BackboneInfo]:
    """Build the backbone. One that is being restored gets no weights here, as its checkpoint has them."""
    given = settings.backbone
    if restored:
        if isinstance(given, str) and not names_same_backbone(given, restored.backbone.name):
            raise InputError(f"model.backbone: the stored weights are for {restored.backbone.name}. Leave it out.")
        return rebuild_backbone(restored.backbone, given), restored.backbone
    if earlier:
        return _inherit_backbone(settings, earlier)
    return load_backbone(DEFAULT_BACKBONE if given is None else given, settings.pretrained)


def _inherit_backbone(settings: ModelConfig, earlier: SavedModel) -> tuple[nn.Module, BackboneInfo]:
    given = settings.backbone
    old_info = earlier.architecture.backbone
    if given is None:
        if old_info.is_own_code:
            raise InputError(
                f"model.init_from: that run's backbone is custom code ({old_info.name}). Name it in model.backbone."
            )
        given = old_info.name
    is_same = not old_info.is_own_code and names_same_backbone(given, old_info.name)
    if is_same and isinstance(settings.pretrained, bool):
        note(f"init_from: loaded the whole backbone from {earlier.path}.")
        return earlier.build_backbone(), old_info

    backbone, info = load_backbone(given, settings.pretrained)
    if not _load_what_fits(backbone, earlier.backbone_state(), "backbone"):
        raise InputError(
            f"model.init_from: nothing in that run's {old_info.name} fits {info.name}.\n"
            "Leave model.backbone out to use the same one."
        )
    return backbone, info


def names_same_backbone(given: Any, resolved: str) -> bool:
    """`resnet18` names `resnet18.a1_in1k`. A repository's name, with its revision, names only itself."""
    if not isinstance(given, str):
        return False
    if given.startswith((from_transformers.PREFIX, from_timm.HUB_PREFIX)):
        return resolved in (given, from_transformers.absolute(given))
    return f"{resolved}.".startswith(f"{given}.")


def inherit_head(head: Head, classes: list[str], earlier: SavedModel) -> bool:
    """Load what fits of an earlier head. Tell whether its last layer did, whose rows are matched by class name."""
    old = earlier.architecture
    old_taps = [(tap.module, tap.pooling, tap.width) for tap in old.taps]
    new_taps = [(tap.module, tap.pooling, tap.width) for tap in head.taps]
    if old_taps != new_taps:
        note("init_from: the head was not loaded, as it takes other features from the backbone.")
        return False
    if old.task != head.task.name:
        note(f"init_from: the head was not loaded, as it is for {old.task}.")
        return False

    state = earlier.head_state
    last_layer = head.last_linear
    layer_name = next((name for name, module in head.named_modules() if module is last_layer), None)
    old_weight = state.get(f"{layer_name}.weight")
    rows_fit = last_layer is not None and old_weight is not None and old_weight.shape[1] == last_layer.in_features
    if rows_fit:
        for key in state.keys() & {f"{layer_name}.weight", f"{layer_name}.bias", "scale.mean", "scale.deviation"}:
            state[key] = _reorder_rows(state[key], old.classes, classes)
        _report_class_changes(old.classes, classes)
    _load_what_fits(head, state, "head")
    return rows_fit


def inherit_target_offsets(classes: list[str], earlier: Architecture) -> list[float] | None:
    """Return the offsets that go with an inherited head, matched by name as its rows are."""
    if earlier.target_offsets is None:
        return None
    old_offsets = torch.tensor(earlier.target_offsets, dtype=torch.float64)
    offsets: list[float] = _reorder_rows(old_offsets, earlier.classes, classes).tolist()
    return offsets if any(offsets) else None


def _reorder_rows(rows: Tensor, old_classes: list[str], classes: list[str]) -> Tensor:
    """A new class starts from the mean of the old classes' rows."""
    by_name = dict(zip(old_classes, rows, strict=True))
    return torch.stack([by_name.get(name, rows.mean(dim=0)) for name in classes])


def _report_class_changes(old_classes: list[str], classes: list[str]) -> None:
    new = [name for name in classes if name not in old_classes]
    dropped = [name for name in old_classes if name not in classes]
    message = f"init_from: kept the head's rows for {len(classes) - len(new)} classes."
    if new:
        message += f" New: {join_names(new)}."
    if dropped:
        message += f" Dropped: {join_names(dropped)}."
    note(message)


def inherit_added_layers(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load what fits of the layers that an earlier run's subclass added."""
    if _load_what_fits(module, state, "subclass", own=added_state(module.state_dict())):
        note("init_from: loaded the layers that the subclass adds.")


def _load_what_fits(
    module: nn.Module, state: Mapping[str, Tensor], part: str, own: Mapping[str, Tensor] | None = None
) -> bool:
    """Load the tensors whose name and shape match, and say which did not. Returns whether any weight did.

    `own` is the part of the module's state dict to load into. By default it is all of it.
    """
    if own is None:
        own = module.state_dict()
    fitting = {}
    for name, tensor in state.items():
        if name in own and own[name].shape == tensor.shape:
            fitting[name] = tensor
    module.load_state_dict(fitting, strict=False)
    missing = [name for name in own if name not in fitting]
    unused = [name for name in state if name not in own]
    if missing:
        note(f"init_from: {len(missing)} of the {part}'s {len(own)} tensors were not loaded: {join_names(missing)}.")
    if unused:
        note(f"init_from: the earlier {part}'s {join_names(unused)} have no place here.")
    return any(tensor.ndim > 0 for tensor in fitting.values())
