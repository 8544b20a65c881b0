"""Reading a weights file, and refusing weights that do not fit."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from finetune.errors import InputError, first_line, join_names

_WRAPPERS = ("module.", "_orig_mod.", "model.", "feature_extractor.")
_CLASSIFIER = re.compile(r"(fc|heads?|head_dist|classifier|classif|last_linear|aux\w*)\.", re.IGNORECASE)


def read(path: Path) -> dict[str, Tensor]:
    """A state dict from safetensors or from torch's format, without running any code that the file holds."""
    if not path.is_file():
        raise InputError(f"model.pretrained: {path} is not a file. Give true, false or a weights file.")
    try:
        found: Any = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        raise InputError(
            f"model.pretrained: cannot read {path} as plain weights ({type(error).__name__}).\n"
            "Save them with torch.save(model.state_dict(), ...) or as .safetensors."
        ) from error
    for inner in ("state_dict", "model", "model_state_dict"):
        if isinstance(found, dict) and isinstance(found.get(inner), dict):
            found = found[inner]
    if not isinstance(found, dict) or not found or not all(isinstance(each, Tensor) for each in found.values()):
        raise InputError(f"model.pretrained: {path} does not hold a state dict.")
    return found


def load_into(module: nn.Module, state: dict[str, Tensor], name: str) -> None:
    """Load every one of the module's tensors. Only a classifier's may be left over."""
    own = module.state_dict()
    for wrapper in _WRAPPERS:
        if not own.keys() & state.keys():
            state = {key.removeprefix(wrapper): tensor for key, tensor in state.items()}
    problems = {
        "missing": [key for key in own if key not in state and not key.endswith("num_batches_tracked")],
        "of another shape": [key for key in own if key in state and state[key].shape != own[key].shape],
        "left over": [key for key in state if key not in own and not _CLASSIFIER.match(key)],
    }
    if any(problems.values()):
        lines = [f"  {kind}: {join_names(keys, 3)}" for kind, keys in problems.items() if keys]
        raise InputError(
            "\n".join([f"model.pretrained: these weights are not for {name}. Check model.backbone.", *lines])
        )
    module.load_state_dict(state, strict=False)


def download_failed(name: str, error: Exception) -> InputError:
    for cause in (error, error.__cause__):
        if isinstance(cause, PermissionError):
            return InputError(
                f"model.backbone: the weights of {name} cannot be stored in {cause.filename}: {cause.strerror}.\n"
                "Set XDG_CACHE_HOME or HF_HOME to a folder of your own. In Docker, give each user a cache volume."
            )
    return InputError(
        f"model.backbone: could not get the weights of {name} ({first_line(error)}).\n"
        "Check the name and the connection, or fetch them elsewhere and set model.pretrained to the file."
    )
