"""The run folder: claiming it, and the lists of images that it keeps."""

import json
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from finetune import run_folder
from finetune.cache.keys import hex_digest
from finetune.data.listing import Listing
from finetune.data.readers.shards import images_named
from finetune.errors import InputError
from finetune.model.network import Architecture
from finetune.run_folder import (
    CHECKPOINTS,
    CONFIG,
    DESCRIPTION,
    IMAGES,
    LAST,
    METRICS,
    OWN_NAMES,
    SKIPPED,
    SUMMARY,
    SUSPECTS,
    WEIGHTS,
    label_text,
    listed_images,
    read_summary,
)
from finetune.runs.config import check_version
from finetune.tasks import MULTICLASS, TASKS
from finetune.training.devices import is_out_of_memory
from finetune.training.feed import Feed
from finetune.utils import files

_SECONDS_FOR_WORKERS_TO_END = 7  # a killed run's loader workers may hold its lock for five


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, and what `summary.json` holds."""

    path: Path
    summary: dict[str, Any]


def new_name(data: object) -> Path:
    """A new, empty folder under runs/."""
    label = re.sub(r"[^\w-]+", "-", _data_name(data))[:40].strip("-")
    name = "-".join(filter(None, [time.strftime("%Y%m%d-%H%M%S"), label]))
    for folder in (Path("runs", f"{name}-{n}" if n > 1 else name) for n in count(1)):
        with _writable(folder), suppress(FileExistsError):
            folder.parent.mkdir(exist_ok=True)
            folder.mkdir()
            return folder
    raise AssertionError


@contextmanager
def claimed(folder: Path, settings: str) -> Iterator[Path]:
    """Make a folder a run's. If it is refused having trained nothing, the same `out` can be tried again."""
    with _writable(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        with _locked(folder):
            if taken := next((name for name in OWN_NAMES if (folder / name).exists()), None):
                raise InputError(
                    f"out: {folder} already holds a run, or a file that one writes ({taken}).\n"
                    "Choose another folder, or go on with --resume."
                )
            try:
                files.write_text(folder / CONFIG, settings)
                yield folder
            except Exception as error:
                # Other settings are needed after these. After a lost rank or a full disk, the same run can go on.
                is_final = isinstance(error, InputError) or is_out_of_memory(error) or not (folder / CONFIG).exists()
                if is_final and not any((folder / name).exists() for name in (LAST, WEIGHTS)):
                    for name in (CONFIG, METRICS, IMAGES, SKIPPED, SUSPECTS):
                        (folder / name).unlink(missing_ok=True)
                    with suppress(OSError):
                        (folder / CHECKPOINTS).rmdir()
                raise
    finally:
        with suppress(OSError):
            folder.rmdir()


@contextmanager
def reopened(folder: Path) -> Iterator[Path]:
    with _locked(folder):
        for each in (folder, folder / CHECKPOINTS):
            files.remove_temporaries(each)
        yield folder


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system holds the lock, so it ends with the process, however that ends."""
    lock = FileLock(folder / ".lock")
    try:
        with _writable(folder):
            lock.acquire(timeout=_SECONDS_FOR_WORKERS_TO_END if (folder / ".lock").exists() else 0)
    except InputError as error:
        if isinstance(error.__cause__, Timeout):
            raise InputError(f"Another process is writing the run in {folder}. Stop it, or choose another.") from error
        raise
    try:
        yield
    finally:
        try:
            (folder / ".lock").unlink(missing_ok=True)  # while we hold it, or it might be another run's by then
        except OSError:  # Windows deletes no file that is open, and so none that another run has locked
            lock.release()
            with suppress(OSError):
                (folder / ".lock").unlink()
        lock.release()


@contextmanager
def _writable(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"out: cannot write in {folder}: {error.strerror}. Mend that, or use another.") from error


def _data_name(data: object) -> str:
    if not isinstance(data, str):
        return ""
    path = Path(data).absolute()
    name = path.stem if path.is_file() else path.name
    return path.parent.name if name.lower() in ("train", "training", "images", "labels") else name


def set_aside(folder: Path) -> Path:
    """Copy a finished run's model and figures into a folder inside it, which loads like a run."""
    aside = next(each for each in (folder / f"earlier-{n}" for n in count(1)) if not (each / DESCRIPTION).exists())
    for name in (SUMMARY, IMAGES, WEIGHTS, DESCRIPTION):
        files.copy(folder / name, aside / name)
    return aside


def image_rows(feed: Feed) -> Iterator[tuple[str, str, str, str]]:
    images = feed.images
    for split in ("train", "val", "test"):
        for at in getattr(images, split):
            text = label_text(images.task.decode(images.labels[at], images.classes))
            yield str(images.images[at]), text, split, hex_digest(feed.pixels.keys[at])


def write_lists(folder: Path, feeds: Sequence[Feed]) -> dict[str, int]:
    """Record which image went where, and what was skipped. Returns a count for each reason to skip."""
    files.write_csv(folder / IMAGES, ["path", "label", "split", "digest"], chain(*map(image_rows, feeds)))
    skipped = [
        (name, why, detail) for feed in feeds for why, each in feed.images.skipped.items() for name, detail in each
    ]
    if skipped:
        files.write_csv(folder / SKIPPED, ["path", "reason", "detail"], skipped)
    return {why: sum(row[1] == why for row in skipped) for why in dict.fromkeys(row[1] for row in skipped)}


def held_out_images(folder: Path, architecture: Architecture) -> Listing:
    """The very images that the run validated on, whatever has been added to the data since."""
    task = TASKS[architecture.task]
    listing = Listing(task=task, columns=architecture.classes)
    rows = list(listed_images(folder, "val"))
    for image, row in zip(images_named(row["path"] for row in rows), rows, strict=True):
        listing.add(image, row["label"] if task is MULTICLASS else tuple(json.loads(row["label"])))
    return listing


def read_config(folder: Path) -> dict[str, Any]:
    """Read the run's config, and refuse one of a newer format. Empty if there is none."""
    stored = run_folder.read_config(folder)
    check_version(stored.get("format_version"))
    return stored


def joined_validation(folder: Path) -> bool:
    return bool((read_summary(folder).get("val") or {}).get("joined"))


def learnt_from(folder: Path, joined: bool) -> set[str]:
    """The digests of the images that a run's model learnt from. `joined` says whether its val images count."""
    return {row["digest"] for row in listed_images(folder, "train", *(["val"] if joined else []))}
