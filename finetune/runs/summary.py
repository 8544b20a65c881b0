"""What `summary.json` says about a run."""

import platform
from importlib.metadata import version
from typing import Any

import torch

from finetune.console import warn
from finetune.machine import usable_cores

FORMAT_VERSION = 1
_PACKAGES = ("finetune-vision", "torch", "torchvision", "pytorch-lightning", "timm", "transformers", "pillow")

HELD_OUT = "a held-out fraction of train"
JOINED = f"{HELD_OUT}, scored before it joined the last solve of the head"
SEPARATE = "separate images, never trained on"


def figures(split: str, scores: dict[str, float], method: str, seen: int) -> dict[str, Any]:
    """One split's entry. `seen` counts its images whose very content the model, or one behind it, learnt from."""
    entry = {"images": scores["images"], "method": method, **scores}
    if seen:
        warn(f"{seen:,} of the {split} images were also learnt from, so the {split} figures are too good.")
        entry |= {"method": f"{method.removesuffix(', never trained on')}, of which {seen:,} were also learnt from"}
        entry |= {"seen": seen}
    return entry


def environment(device: torch.device) -> dict[str, Any]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {
        "versions": {"python": platform.python_version(), **{package: version(package) for package in _PACKAGES}},
        "hardware": {
            "device": name,
            "machine": platform.machine(),
            "system": platform.system(),
            "cores": usable_cores(),
        },
    }
