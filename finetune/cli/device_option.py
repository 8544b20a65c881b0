"""`--device`, for the commands that have no Trainer."""

from typing import TYPE_CHECKING

from finetune.cli.plain_parser import PlainParser
from finetune.errors import InputError, first_line

if TYPE_CHECKING:
    import torch


def add_device_option(parser: PlainParser) -> None:
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1 or mps. auto takes a GPU if there is one.")


def chosen_device(name: str) -> "torch.device":
    import torch

    from finetune.utils import launcher, nvidia

    if name == "auto" and nvidia.falls_back_to_cpu():
        name = "cpu"
    elif name == "auto":
        name = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    elif name.startswith("cuda") and (problem := nvidia.why_cuda_is_unusable()):
        raise InputError(f"--device: cannot use {name!r}.\n{problem}")
    if name == "cuda" and (place := launcher.launch()):
        name = f"cuda:{place.local_rank}"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"--device: cannot use {name!r} ({first_line(error)}). Try auto or cpu.") from error
