"""One module for each library of backbones.

Each has `load(name, weights)`, where `weights` is true, false or a state dict, which returns the module and the
fields of its `BackboneInfo`; and `rebuild(name, arguments)`, which needs no network.
"""

import importlib.util
from types import ModuleType

from finetune import plugins
from finetune.model.libraries import from_timm, from_torchvision, from_transformers

LIBRARIES: dict[str, ModuleType] = {
    "timm": from_timm,
    "torchvision": from_torchvision,
    "transformers": from_transformers,
}


def library_of(name: str) -> str | None:
    """The library that a backbone's name points to, or None for a class_path."""
    if name.startswith(from_torchvision.PREFIX):
        return "torchvision"
    if name.startswith(from_transformers.PREFIX):
        return "transformers"
    module, dot, _ = name.partition(".")
    if dot and module.isidentifier() and not from_timm.knows(name):
        plugins.prepare_parsing()
        if module == "__main__" or importlib.util.find_spec(module):
            return None
    return "timm"
