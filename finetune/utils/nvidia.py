"""Telling the user why torch cannot use the NVIDIA card that their machine has."""

import os
import subprocess
import warnings

import torch

from finetune.errors import first_line
from finetune.utils.console import warn

_OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}  # for each major version of CUDA


def start_cuda() -> str | None:
    """Start CUDA if the driver counts a card, and return torch's error if that fails."""
    with warnings.catch_warnings(action="ignore"):  # torch's own account of the failure
        if not torch.cuda.device_count():
            return None
        try:
            torch.cuda.init()
        except RuntimeError as error:
            # Lightning tells torch to take the driver's count for proof that CUDA works. A run on the CPU would then
            # fail too, as soon as anything asked for the card's random state.
            os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
            torch.cuda.is_available()
            return first_line(error)
    return None


def why_cuda_is_unusable() -> str | None:
    """The cause and the fix, if there is an NVIDIA card that torch cannot use. None if it can, or there is none."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return None
    failure = start_cuda()
    if failure is None and torch.cuda.device_count():
        return _why_too_old()
    listed = _listed_card()
    if failure is None and listed is None:
        return None
    card, driver = listed or ("an NVIDIA card", "")
    if torch.version.cuda is None:
        return (
            f"This machine has {card}, but torch {torch.__version__} was built without CUDA. "
            "Install a CUDA build of torch and torchvision."
        )
    needed = _OLDEST_DRIVERS.get(int(torch.version.cuda.partition(".")[0]), 0)
    major = driver.partition(".")[0]
    if major.isdigit() and int(major) < needed:
        return (
            f"This machine has {card} with driver {driver}, but torch was built for CUDA {torch.version.cuda}, which "
            f"needs driver {needed} or later. Update the driver, or install a build of torch for an older CUDA."
        )
    return (
        f"This machine has {card}, but CUDA {torch.version.cuda} does not start ({failure or 'no device is found'}). "
        f"Check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` works and shows a driver that is new enough."
    )


def falls_back_to_cpu() -> bool:
    """Whether `auto` must take the CPU although there is an NVIDIA card. If so, this warns."""
    problem = why_cuda_is_unusable()
    if problem:
        warn(f"The GPU cannot be used, so this runs on the CPU. {problem}", once=True)
    return problem is not None


def _why_too_old() -> str | None:
    """CUDA starts on a card that torch has no kernels for, and then fails at the first operation."""
    built_for = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    major, minor = max(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    if not built_for or 10 * major + minor >= min(built_for):
        return None
    return (
        f"This machine's GPU has compute capability {major}.{minor}, but this build of torch needs "
        f"{min(built_for) / 10} or later. Install a build of torch for an older CUDA."
    )


def _listed_card() -> tuple[str, str] | None:
    """The name and the driver version of the first card that `nvidia-smi` lists."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    name, comma, driver = listing.partition("\n")[0].rpartition(",")
    return (f"a GPU ({name.strip()})", driver.strip()) if comma else None
