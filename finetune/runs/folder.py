"""Claiming a run folder, so that no other run writes into it and no earlier run is overwritten."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from finetune import run_folder
from finetune.config.data import list_sources
from finetune.errors import InputError
from finetune.training.devices import is_out_of_memory
from finetune.utils import files

_LOCK = ".lock"
_SECONDS_FOR_WORKERS_TO_END = 7  # a killed run's loader workers may hold its lock for five
_WRITTEN_BEFORE_TRAINING = (
    run_folder.CONFIG,
    run_folder.METRICS,
    run_folder.IMAGES,
    run_folder.SKIPPED,
    run_folder.LABEL_ISSUES,
)


def make_new(train_source: object) -> Path:
    """Make an empty folder under runs/, named after the time and the data."""
    label = re.sub(r"[^\w-]+", "-", _name_data(train_source))[:40].strip("-")
    name = time.strftime("%Y%m%d-%H%M%S")
    if label:
        name += f"-{label}"
    for number in count(1):
        folder = Path("runs", name if number == 1 else f"{name}-{number}")
        with _explaining_os_errors(folder), suppress(FileExistsError):
            folder.parent.mkdir(exist_ok=True)
            folder.mkdir()
            break
    return folder


@contextmanager
def claim(folder: Path, config_text: str) -> Iterator[Path]:
    """Make a folder a new run's. If the run is refused having trained nothing, the same `out` can be tried again."""
    with _explaining_os_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        with _lock(folder):
            for name in run_folder.OWN_NAMES:
                if (folder / name).exists():
                    raise InputError(
                        f"out: {folder} already holds a run, or a file that one writes ({name}).\n"
                        "Choose another folder, or continue that run with --resume."
                    )
            try:
                files.write_text(folder / run_folder.CONFIG, config_text)
                yield folder
            except Exception as error:
                _clear_if_refused(folder, error)
                raise
    finally:
        with suppress(OSError):
            folder.rmdir()  # if it is empty


@contextmanager
def reopen(folder: Path) -> Iterator[Path]:
    """Claim the folder of a run that is being resumed."""
    with _lock(folder):
        files.remove_temporaries(folder)
        files.remove_temporaries(folder / run_folder.CHECKPOINTS)
        yield folder


def set_model_aside(folder: Path) -> Path:
    """Copy a finished run's model and summary into a folder inside it, which loads like a run."""
    for number in count(1):
        aside = folder / f"earlier-{number}"
        if not (aside / run_folder.DESCRIPTION).exists():
            break
    for name in (run_folder.SUMMARY, run_folder.IMAGES, run_folder.WEIGHTS, run_folder.DESCRIPTION):
        if (folder / name).exists():
            files.copy(folder / name, aside / name)
    return aside


def _clear_if_refused(folder: Path, error: Exception) -> None:
    """Bad input and a lack of memory call for other settings. After a lost rank or a full disk, the run can resume."""
    has_config = (folder / run_folder.CONFIG).exists()
    needs_other_settings = isinstance(error, InputError) or is_out_of_memory(error)
    has_trained = (folder / run_folder.LAST).exists() or (folder / run_folder.WEIGHTS).exists()
    if has_trained or (has_config and not needs_other_settings):
        return
    for name in _WRITTEN_BEFORE_TRAINING:
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        (folder / run_folder.CHECKPOINTS).rmdir()


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    """The system holds the lock, so it ends with the process, however that ends."""
    path = folder / _LOCK
    lock = FileLock(path)
    with _explaining_os_errors(folder):
        try:
            lock.acquire(timeout=_SECONDS_FOR_WORKERS_TO_END if path.exists() else 0)
        except Timeout as error:
            raise InputError(f"Another process is writing the run in {folder}. Stop it, or choose another.") from error
    try:
        yield
    finally:
        try:
            path.unlink(missing_ok=True)  # while we hold it, or it might be another run's by then
        except OSError:  # Windows deletes no file that is open, and so none that another run has locked
            lock.release()
            with suppress(OSError):
                path.unlink()
        lock.release()


@contextmanager
def _explaining_os_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"out: cannot write in {folder}: {error.strerror}. Fix that, or use another.") from error


def _name_data(sources: object) -> str:
    source = list_sources(sources)[0]
    if not isinstance(source, str):
        return ""
    path = Path(source).absolute()
    name = path.stem if path.is_file() else path.name
    return path.parent.name if name.lower() in ("train", "training", "images", "labels") else name
