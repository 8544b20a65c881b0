"""The names of a run folder's files, and reading its lists. Nothing here needs Lightning."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from finetune import files
from finetune.data.refs import ImageRef
from finetune.data.shards import samples
from finetune.errors import InputError

CONFIG, SUMMARY, METRICS, CHECKPOINTS = "config.yaml", "summary.json", "metrics.csv", "checkpoints"
LAST, BEST = f"{CHECKPOINTS}/last.ckpt", f"{CHECKPOINTS}/best.ckpt"
IMAGES, SKIPPED, SCORED = "images.csv", "skipped.csv", "scored.csv"
MISTAKES, SUSPECTS, BATCH, REPORT = "mistakes.csv", "suspect_labels.csv", "training_batch.jpg", "report.html"


def label_text(label: Any) -> str:
    """A class name as it is; several names, or numbers, as a JSON list."""
    return label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)


def rows(folder: Path, name: str) -> Iterator[dict[str, str]]:
    return files.read_csv(folder / name) if (folder / name).is_file() else iter(())


def listed_images(folder: Path, *splits: str) -> Iterator[dict[str, str]]:
    return (row for row in rows(folder, IMAGES) if row["split"] in splits)


def images_named(names: Iterable[str]) -> list[ImageRef]:
    """The images behind the paths in a list, some of which may be inside shards."""
    names = list(names)
    urls = {name.rpartition(".tar#")[0] + ".tar" for name in names if ".tar#" in name}
    in_shards = {str(image): image for url in sorted(urls) for _, image, _ in samples(url) if image}
    return [in_shards.get(name, name) for name in names]


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty for a run that did not finish."""
    try:
        summary: dict[str, Any] = json.loads((folder / SUMMARY).read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise InputError(f"{folder / SUMMARY} is damaged. Copy it again from the original.") from error
    return summary
