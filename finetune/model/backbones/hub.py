"""Fetches files from the Hugging Face Hub. A source is `owner/name`, `owner/name@revision`, or a local folder."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_LICENCE_LINE = re.compile(r"^license: *(\S+)", re.MULTILINE)


def fetch(loader: Callable[..., Any], source: str, **options: Any) -> Any:
    """Call a loader such as `from_pretrained`. The local cache is tried first, which saves a round of requests."""
    if "@" in source and not Path(source).is_dir():
        source, _, revision = source.rpartition("@")
        options["revision"] = revision
    with suppress(OSError):
        return loader(source, local_files_only=True, **options)
    return loader(source, **options)


def read_licence(source: str) -> str | None:
    """Return the licence that the model card names, or None if it names none or cannot be fetched."""
    from huggingface_hub import hf_hub_download

    try:
        if Path(source).is_dir():
            card_path = Path(source, "README.md")
        else:
            card_path = Path(fetch(hf_hub_download, source, filename="README.md"))
        card = card_path.read_text(encoding="utf-8")
    except OSError:
        return None
    match = _LICENCE_LINE.search(card)
    return match[1] if match else None
