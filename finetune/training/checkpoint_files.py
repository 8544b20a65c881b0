"""Reading our checkpoints without running code from them."""

from pathlib import Path
from typing import IO, Any

import torch
from lightning_fabric.utilities.cloud_io import _load

from finetune.config.serialize import OBJECT_KEY
from finetune.errors import InputError
from finetune.model.network import Architecture, untrusted_class_paths

KEY = "finetune"  # where a checkpoint holds its Architecture, and with that its format version


def read_checkpoint(source: str | Path | IO[bytes]) -> tuple[dict[str, Any], Architecture]:
    """The checkpoint, on the CPU, and the architecture of its model."""
    try:
        checkpoint = _load(source, torch.device("cpu"), weights_only=True)
    except FileNotFoundError as error:
        raise InputError(f"The checkpoint {source} does not exist.") from error
    except Exception as error:
        raise InputError(f"{source} is damaged, or is not a checkpoint ({type(error).__name__}).") from error
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise InputError(f"{source} was not written by finetune. For a backbone's weights, use model.pretrained.")
    return checkpoint, Architecture.from_plain(checkpoint[KEY], source)


def without_untrusted_code(arguments: dict[str, Any]) -> dict[str, Any]:
    """Stored arguments in which each training plug-in from outside the libraries is marked as not restored."""

    def defused(value: Any) -> Any:
        named = untrusted_class_paths({"class_path": value} if isinstance(value, str) and "." in value else value)
        return {OBJECT_KEY: named[0]} if named else value

    plugins = {name: defused(arguments.get(name)) for name in ("loss", "optimizer", "scheduler")}
    terms = [term | {"loss": defused(term["loss"])} for term in arguments.get("extra_losses", [])]
    return arguments | plugins | {"extra_losses": terms}
