"""Reading a Lightning checkpoint of ours, without Lightning and without running any code from the file."""

import io
from pathlib import Path
from typing import IO, Any

import fsspec
import torch

from finetune.config.serialize import OBJECT_KEY
from finetune.errors import InputError
from finetune.model.network import Architecture, untrusted_class_paths

ARCHITECTURE_KEY = "finetune"  # where a checkpoint holds its Architecture, and with that its format version


def read_checkpoint(source: str | Path | IO[bytes], map_location: Any = "cpu") -> tuple[dict[str, Any], Architecture]:
    """Return the checkpoint at a path or a URL, or in an open file, and the architecture of its model."""
    try:
        checkpoint = torch.load(_open_url(source), map_location, weights_only=True)
    except FileNotFoundError as error:
        raise InputError(f"The checkpoint {source} does not exist.") from error
    except Exception as error:
        raise InputError(f"{source} is damaged, or is not a checkpoint ({type(error).__name__}).") from error
    if not isinstance(checkpoint, dict) or ARCHITECTURE_KEY not in checkpoint:
        raise InputError(f"{source} was not written by finetune. For a backbone's weights, use model.pretrained.")
    return checkpoint, Architecture.from_plain(checkpoint[ARCHITECTURE_KEY], source)


def _open_url(source: str | Path | IO[bytes]) -> Path | IO[bytes]:
    if not isinstance(source, str | Path):
        return source
    if "://" not in str(source):
        return Path(source).expanduser()
    filesystem, path = fsspec.url_to_fs(source)
    return io.BytesIO(filesystem.cat_file(path))


def without_untrusted_code(arguments: dict[str, Any]) -> dict[str, Any]:
    """Mark each stored loss, optimizer, scheduler or metric from outside the libraries as not restored.

    The model then loads and predicts without importing them, and only refuses to train on.
    """
    cleaned = dict(arguments)
    for name in ("loss", "optimizer", "scheduler"):
        if name in cleaned:
            cleaned[name] = _mark_if_untrusted(cleaned[name])
    if cleaned.get("extra_losses"):
        terms = cleaned["extra_losses"]
        cleaned["extra_losses"] = [term | {"loss": _mark_if_untrusted(term["loss"])} for term in terms]
    if isinstance(cleaned.get("metrics"), dict) and OBJECT_KEY not in cleaned["metrics"]:
        cleaned["metrics"] = {name: _mark_if_untrusted(spec) for name, spec in cleaned["metrics"].items()}
    return cleaned


def _mark_if_untrusted(value: Any) -> Any:
    is_class_path = isinstance(value, str) and "." in value
    paths = untrusted_class_paths({"class_path": value} if is_class_path else value)
    return {OBJECT_KEY: paths[0]} if paths else value
