"""Reads a weights file, and refuses weights that do not fit the backbone."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from finetune.errors import InputError, first_line, join_names

StateDict = dict[str, Tensor]
Pretrained = bool | StateDict  # True for the published weights, and False for random ones

# The keys under which training scripts nest a state dict in a checkpoint.
_CHECKPOINT_KEYS = ("state_dict", "model", "model_state_dict")
# The prefixes that DDP, torch.compile and LightningModules put before parameter names.
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.", "feature_extractor.")
_CLASSIFIER_KEY = re.compile(r"(fc|heads?|head_dist|classifier|classif|last_linear|aux\w*)\.", re.IGNORECASE)


def read_state_dict(path: Path) -> StateDict:
    """Read a state dict in safetensors or torch format, without running any code that the file holds."""
    if not path.is_file():
        raise InputError(f"model.pretrained: {path} is not a file. Give true, false or a weights file.")
    content: Any
    try:
        if path.suffix == ".safetensors":
            content = load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(
            f"model.pretrained: cannot read {path} as plain weights ({type(error).__name__}).\n"
            "Save them with torch.save(model.state_dict(), ...) or as .safetensors."
        ) from error

    for key in _CHECKPOINT_KEYS:
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    if not _is_state_dict(content):
        raise InputError(f"model.pretrained: {path} does not hold a state dict.")
    return content


def _is_state_dict(content: Any) -> bool:
    if not isinstance(content, dict) or not content:
        return False
    return all(isinstance(value, Tensor) for value in content.values())


def load_state_dict(module: nn.Module, state: StateDict, backbone_name: str) -> None:
    """Load every one of the module's tensors from `state`. Only a classifier's tensors may be left over."""
    expected = module.state_dict()
    for prefix in _WRAPPER_PREFIXES:
        if expected.keys().isdisjoint(state):
            state = {key.removeprefix(prefix): tensor for key, tensor in state.items()}

    mismatches = _describe_mismatches(expected, state)
    if mismatches:
        headline = f"model.pretrained: these weights are not for {backbone_name}. Check model.backbone."
        raise InputError("\n  ".join([headline, *mismatches]))
    module.load_state_dict(state, strict=False)


def _describe_mismatches(expected: StateDict, given: StateDict) -> list[str]:
    """Return one line for each way in which the given tensors differ from the expected ones."""
    missing = []
    misshapen = []
    for key, tensor in expected.items():
        if key in given:
            if given[key].shape != tensor.shape:
                misshapen.append(key)
        elif not key.endswith("num_batches_tracked"):
            missing.append(key)
    unexpected = [key for key in given if key not in expected and not _CLASSIFIER_KEY.match(key)]

    lines = []
    if missing:
        lines.append(f"missing: {join_names(missing, 3)}")
    if misshapen:
        lines.append(f"of another shape: {join_names(misshapen, 3)}")
    if unexpected:
        lines.append(f"left over: {join_names(unexpected, 3)}")
    return lines


def explain_download_error(backbone_name: str, error: Exception) -> InputError:
    """Turn a library's failure to fetch weights into an error that says what to do."""
    for cause in (error, error.__cause__):
        if isinstance(cause, PermissionError):
            return InputError(
                f"model.backbone: the weights of {backbone_name} cannot be stored in {cause.filename}: "
                f"{cause.strerror}.\n"
                "Set XDG_CACHE_HOME or HF_HOME to a folder of your own. In Docker, give each user a cache volume."
            )
    return InputError(
        f"model.backbone: could not get the weights of {backbone_name} ({first_line(error)}).\n"
        "Check the name and the connection, or fetch them elsewhere and set model.pretrained to the file."
    )
