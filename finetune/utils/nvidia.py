"""Explaining why torch cannot use the NVIDIA GPU that a machine has."""

import os
import subprocess
import warnings

import torch

from finetune.errors import first_line
from finetune.utils.console import warn

_MIN_DRIVER_BY_CUDA_MAJOR = {11: 450, 12: 525, 13: 580}


def start_cuda() -> str | None:
    """Initialise CUDA if the driver reports a GPU. Returns torch's error message if that fails."""
    with warnings.catch_warnings(action="ignore"):  # torch would warn about the same failure
        if not torch.cuda.device_count():
            return None
        try:
            torch.cuda.init()
        except RuntimeError as error:
            # Lightning tells torch to take the driver's device count as proof that CUDA works. A run on the CPU would
            # then fail too, as soon as anything asked for the GPU's random state.
            os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
            torch.cuda.is_available()
            return first_line(error)
    return None


def why_cuda_is_unusable() -> str | None:
    """Return the cause and the fix if there is an NVIDIA GPU that torch cannot use, and otherwise None."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return None
    failure = start_cuda()
    if failure is None and torch.cuda.device_count():
        return _check_compute_capability()
    listed = _query_nvidia_smi()
    if failure is None and listed is None:
        return None
    gpu, driver = listed or ("an NVIDIA card", "")
    return _explain_failure(gpu, driver, failure or "no device is found")


def falls_back_to_cpu() -> bool:
    """Return whether `auto` must choose the CPU although there is an NVIDIA GPU, and warn if so."""
    problem = why_cuda_is_unusable()
    if problem:
        warn(f"The GPU cannot be used, so this runs on the CPU. {problem}", once=True)
    return problem is not None


def _explain_failure(gpu: str, driver: str, failure: str) -> str:
    """Say why CUDA does not start: torch is a CPU build, the driver is too old, or else `failure`."""
    cuda_version = torch.version.cuda
    if cuda_version is None:
        return (
            f"This machine has {gpu}, but torch {torch.__version__} was built without CUDA. "
            "Install a CUDA build of torch and torchvision."
        )
    cuda_major = int(cuda_version.partition(".")[0])
    min_driver = _MIN_DRIVER_BY_CUDA_MAJOR.get(cuda_major, 0)
    driver_major = driver.partition(".")[0]
    if driver_major.isdigit() and int(driver_major) < min_driver:
        return (
            f"This machine has {gpu} with driver {driver}, but torch was built for CUDA {cuda_version}, which "
            f"needs driver {min_driver} or later. Update the driver, or install a build of torch for an older CUDA."
        )
    return (
        f"This machine has {gpu}, but CUDA {cuda_version} does not start ({failure}). "
        "Check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` works and shows a driver that is new enough."
    )


def _check_compute_capability() -> str | None:
    """Return the cause and the fix if every GPU is too old for this build of torch.

    CUDA starts on a GPU that torch has no kernels for, and then fails at the first operation.
    """
    supported = []
    for architecture in torch.cuda.get_arch_list():
        if architecture.startswith("sm_"):
            digits = architecture.removeprefix("sm_").rstrip("af")  # "sm_90a" is capability 9.0
            supported.append(int(digits))
    devices = range(torch.cuda.device_count())
    major, minor = max(map(torch.cuda.get_device_capability, devices))
    oldest_supported = min(supported, default=0)
    if 10 * major + minor >= oldest_supported:
        return None
    return (
        f"This machine's GPU has compute capability {major}.{minor}, but this build of torch needs "
        f"{oldest_supported / 10} or later. Install a build of torch for an older CUDA."
    )


def _query_nvidia_smi() -> tuple[str, str] | None:
    """Return a description and the driver version of the first GPU that `nvidia-smi` lists."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    first_gpu = result.stdout.partition("\n")[0]
    name, comma, driver = first_gpu.rpartition(",")
    if not comma:
        return None
    return f"a GPU ({name.strip()})", driver.strip()
