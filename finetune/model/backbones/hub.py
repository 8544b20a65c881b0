"""Files from the Hugging Face Hub. A source is `owner/name`, `owner/name@revision`, or a folder."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any


def fetch(loader: Callable[..., Any], source: str, **options: Any) -> Any:
    """Call a loader such as `from_pretrained`. The local cache is tried first, which spares a round of requests."""
    if "@" in source and not Path(source).is_dir():
        source, _, options["revision"] = source.rpartition("@")
    with suppress(OSError):
        return loader(source, local_files_only=True, **options)
    return loader(source, **options)


def read_licence(source: str) -> str | None:
    """The licence that the model card names, if there is a card within reach."""
    from huggingface_hub import hf_hub_download

    with suppress(OSError):
        card = (
            Path(source, "README.md") if Path(source).is_dir() else fetch(hf_hub_download, source, filename="README.md")
        )
        if found := re.search(r"^license: *(\S+)", Path(card).read_text(encoding="utf-8"), re.MULTILINE):
            return found[1]
    return None
