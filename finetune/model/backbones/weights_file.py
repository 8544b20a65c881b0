"""Reads the state dicts in a weights file or a training checkpoint, without running any code that it holds."""

import re
from collections import OrderedDict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from finetune.errors import InputError

StateDict = dict[str, Tensor]
Entry = tuple[str, ...]  # the keys that lead to a state dict inside a checkpoint

# The keys under which training scripts nest the weights that they train, from the outside in.
_MAIN_KEYS = ("state_dict", "model", "model_state_dict")
_MAX_ENTRY_DEPTH = 8

# The types in which checkpoints hold settings and metrics, by module. Each is replaced by a stand-in while the file is
# read, so none is imported or run, and it does not matter which system or version of NumPy wrote it.
_PATH_TYPES = ["Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath"]
_VALUE_TYPES = {
    "argparse": ["Namespace"],
    "builtins": ["bool", "bytes", "dict", "float", "frozenset", "int", "list", "range", "slice", "str", "tuple"],
    "datetime": ["date", "datetime", "time", "timedelta", "timezone"],
    "jsonargparse._namespace": ["Namespace"],
    "numpy": ["dtype", "ndarray"],
    "numpy._core.multiarray": ["_reconstruct", "scalar"],
    "numpy.core.multiarray": ["_reconstruct", "scalar"],
    "omegaconf.base": ["ContainerMetadata", "Metadata"],
    "omegaconf.dictconfig": ["DictConfig"],
    "omegaconf.listconfig": ["ListConfig"],
    "omegaconf.nodes": ["AnyNode", "BooleanNode", "FloatNode", "IntegerNode", "PathNode", "StringNode"],
    "pathlib": _PATH_TYPES,
    "pathlib._local": _PATH_TYPES,
    "torch.nn.modules.loss": torch.nn.modules.loss.__all__,
    "torch.torch_version": ["TorchVersion"],
    "types": ["SimpleNamespace"],
    "typing": ["Any"],
}
_DICT_TYPES = {
    "collections": ["defaultdict"],
    "easydict": ["EasyDict"],
    "lightning.fabric.utilities.data": ["AttributeDict"],
    "lightning.pytorch.utilities.parsing": ["AttributeDict"],
    "lightning_fabric.utilities.data": ["AttributeDict"],
    "pytorch_lightning.utilities.parsing": ["AttributeDict"],
    "yacs.config": ["CfgNode"],
}
_LIST_TYPES = {"collections": ["deque"]}


@dataclass(frozen=True)
class WeightsFile:
    """The tensors of a file that `model.pretrained` names."""

    path: Path
    entries: dict[Entry, StateDict]
    main_entry: Entry  # where the trained weights usually are, as opposed to an EMA or a teacher
    selector: str  # what follows `#` in the setting, which picks one of several sets of weights


class _IgnoredValue:
    """Stands in for a setting or a metric, and keeps nothing of it."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _state: Any) -> None:
        pass


class _PlainDict:
    """Stands in for a subclass of dict, as torch's loader fills only the standard ones."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


class _PlainList:
    """Stands in for another sequence that is filled item by item."""

    def __new__(cls, *_: Any) -> Any:
        return []


def read_weights_file(path: Path) -> WeightsFile:
    """Read a file in safetensors or torch format. Its name may be followed by a selector, as in `last.pt#teacher`."""
    selector = ""
    name, _, suffix = path.name.rpartition("#")
    if name and not path.is_file():
        path = path.parent / name
        selector = suffix
    if not path.is_file():
        raise InputError(f"model.pretrained: {path} is not a file. Give true, false or a weights file.")

    content = _load(path)
    entries = _find_state_dicts(content)
    if not entries:
        raise InputError(f"model.pretrained: {path} does not hold a state dict.")
    return WeightsFile(path, entries, _find_main_entry(content), selector)


def _load(path: Path) -> Any:
    """Load the file's content, and name the type that it is refused for, if that is the reason."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(_list_stand_ins()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        refused = re.search(r"GLOBAL ([\w.]+)", str(error))
        reason = type(error).__name__
        if refused:
            reason = f"it holds {refused[1]}, which could run code"
        elif "not in the zipfile format" in str(error):
            reason = "this version of torch cannot safely read the format from before torch 1.6"
        raise InputError(
            f"model.pretrained: cannot read {path} as plain weights ({reason}).\n"
            "Save them with torch.save(model.state_dict(), ...) or as .safetensors."
        ) from error


def _list_stand_ins() -> list[Any]:
    """Pair each harmless type's name with its stand-in, except those that the calling program has allowed itself."""
    allowed_names = set()
    for allowed in torch.serialization.get_safe_globals():
        if isinstance(allowed, tuple):
            allowed_names.add(allowed[1])
        else:
            allowed_names.add(f"{allowed.__module__}.{allowed.__qualname__}")

    stand_ins: list[tuple[type, str]] = []
    for stand_in, types in ((_IgnoredValue, _VALUE_TYPES), (_PlainDict, _DICT_TYPES), (_PlainList, _LIST_TYPES)):
        for module, names in types.items():
            stand_ins += [(stand_in, f"{module}.{name}") for name in names]
    return [(stand_in, name) for stand_in, name in stand_ins if name not in allowed_names]


def _find_state_dicts(content: Any) -> dict[Entry, StateDict]:
    """Collect the named tensors of every dict in a checkpoint, from the outermost to the innermost."""
    entries = {}
    visited = set()  # a pickle can refer to one dict many times, or from inside itself
    pending: deque[tuple[Entry, Any]] = deque([((), content)])
    while pending:
        entry, value = pending.popleft()
        if not isinstance(value, dict) or id(value) in visited or len(entry) > _MAX_ENTRY_DEPTH:
            continue
        visited.add(id(value))
        named = {key: item for key, item in value.items() if isinstance(key, str)}
        state = {key: item for key, item in named.items() if isinstance(item, Tensor)}
        if state:
            entries[entry] = state
        pending.extend(((*entry, key), item) for key, item in named.items())
    return entries


def _find_main_entry(content: Any) -> Entry:
    """Follow the usual keys into a checkpoint, and return those that it has."""
    entry: Entry = ()
    for key in _MAIN_KEYS:
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
            entry = (*entry, key)
    return entry
