"""The names of a run folder's files, and reading them. Nothing here needs torch or Lightning."""

import csv
import hashlib
import json
import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from finetune.config.data import list_sources
from finetune.config.serialize import describe_error, from_yaml
from finetune.errors import InputError
from finetune.utils import files

CONFIG = "config.yaml"
SUMMARY = "summary.json"
METRICS = "metrics.csv"
DESCRIPTION = "model.json"
WEIGHTS = "model.safetensors"
CHECKPOINTS = "checkpoints"
LAST = f"{CHECKPOINTS}/last.ckpt"
BEST = f"{CHECKPOINTS}/best.ckpt"
IMAGES = "images.csv"
SKIPPED = "skipped.csv"
SCORED = "scored.csv"
OUT_OF_FOLD = "out_of_fold.csv"
LEAKS = "leaks.csv"
PER_CLASS = "per_class.csv"
MISTAKES = "mistakes.csv"
LABEL_ISSUES = "suspect_labels.csv"
APPLIED_CORRECTIONS = "applied_corrections.csv"
EXCLUDED = "excluded.csv"
CORRECTIONS = "corrections.csv"  # the decisions of a review; a fit neither reads nor writes it
BATCH = "training_batch.jpg"
REPORT = "report.html"
FOLDS = ".folds"  # the start of the name of a folder that holds the runs of an unfinished cross-validation
OWN_NAMES = (
    *(CONFIG, SUMMARY, METRICS, CHECKPOINTS, IMAGES, SKIPPED, DESCRIPTION, WEIGHTS),
    *(SCORED, OUT_OF_FOLD, LEAKS, MISTAKES, LABEL_ISSUES, APPLIED_CORRECTIONS, EXCLUDED, BATCH, REPORT),
)
INITIAL_PROBE = "the linear probe"  # the summary's `kept`, if the probe from before the first epoch was saved
LABEL_ISSUE_COLUMNS = ["path", "given_label", "suggested_label", "score"]
_DIGEST_LENGTH = 32
_SHORTEST_STORED_DIGEST = 24  # a shorter one was cut off, as no digest is likely to end in five zero bytes


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, and what `summary.json` holds."""

    path: Path
    summary: dict[str, Any]


def run_folder_of(path: str | os.PathLike[str]) -> Path:
    """Return the run folder, also when one of the model's two files is given."""
    given = Path(path).expanduser()
    return given.parent if given.name in (DESCRIPTION, WEIGHTS) else given


def run_behind(path: str | os.PathLike[str]) -> Path:
    """Return the folder of the run that a model or a checkpoint belongs to. A bare checkpoint is returned as it is."""
    given = run_folder_of(path)
    folder = given.absolute().parent.parent
    # LightningCLI also writes `checkpoints/` and a `config.yaml`.
    if given.is_file() and given.absolute().parent.name == CHECKPOINTS and "format_version" in read_config(folder):
        return folder
    return given


def is_run_file(path: Path) -> bool:
    """Tell whether a path is that of a file that a run has written, or may write when it is resumed."""
    marks = [(DESCRIPTION, WEIGHTS), (CONFIG, IMAGES), (LAST,)]
    is_in_run = any(all((path.parent / name).is_file() for name in names) for names in marks)
    return is_in_run and path.name.lower() in (*OWN_NAMES, CORRECTIONS)


def predictions_file(split: str) -> str:
    return OUT_OF_FOLD if split == "cv" else SCORED


def label_text(label: Any) -> str:
    """Write a label for a CSV cell: a class name as it is, and several names or numbers as a JSON list."""
    return label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)


def rows(folder: Path, name: str) -> Iterator[dict[str, str]]:
    """Read one of the run's tables. There are no rows if the run has no such table."""
    if not (folder / name).is_file():
        return
    try:
        yield from files.read_csv(folder / name)
    except csv.Error as error:
        raise damaged(folder / name, str(error)) from error
    except OSError as error:
        raise InputError(f"Cannot read {folder / name}: {error.strerror}.") from error


def listed_images(folder: Path, *splits: str) -> Iterator[dict[str, str]]:
    """Read the rows of `images.csv` that belong to these splits."""
    counts: Counter[str] = Counter()
    for row in rows(folder, IMAGES):
        counts[row["split"]] += 1
        if len(row["digest"]) % 2 or len(row["digest"]) < _SHORTEST_STORED_DIGEST:
            raise damaged(folder / IMAGES, f"the digest of {row['path']} is not whole")
        if row["split"] in splits:
            # The first release left the zero bytes off the end of a digest.
            yield row | {"digest": row["digest"].ljust(_DIGEST_LENGTH, "0")}
    if not (folder / IMAGES).is_file():
        return
    # A file that was cut between two rows looks whole. Test images are listed only when a run ends.
    summary = read_summary(folder)
    trained_splits = list_trained_splits(with_validation=True)
    for split in [*trained_splits, "test"] if summary.get("status") == "finished" else trained_splits:
        expected = (summary.get(split) or {}).get("images", 0)
        if counts[split] < expected:
            raise damaged(folder / IMAGES, f"it lists {counts[split]:,} of the {expected:,} {split} images")


def has_edited_label_issues(folder: Path) -> bool:
    """Tell whether a user has edited `suspect_labels.csv` where it is. It is theirs from then on."""
    if not (folder / LABEL_ISSUES).is_file():
        return False
    versions = (_get_file_version(folder / LABEL_ISSUES), _get_file_version(folder / IMAGES))
    return _find_edit_in_label_issues(folder, versions)


def _get_file_version(path: Path) -> tuple[int, ...] | None:
    """Return numbers that change when a file is written or replaced, or None if there is no such file."""
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=8)
def _find_edit_in_label_issues(folder: Path, _versions: Hashable) -> bool:
    """Check `suspect_labels.csv` against `images.csv`. That is slow, so it is done once for each version of the two."""
    labels = {row["path"]: row["label"] for row in rows(folder, IMAGES)}
    try:
        for row in files.read_csv(folder / LABEL_ISSUES):
            if list(row) != LABEL_ISSUE_COLUMNS or labels.get(row["path"], row["given_label"]) != row["given_label"]:
                return True
            float(row["score"])
    except (csv.Error, ValueError):
        return True
    return False


def list_edited_images(folder: Path) -> set[str]:
    """Name the images that the run's corrections or exclusions were about."""
    return {row["path"] for name in (APPLIED_CORRECTIONS, EXCLUDED) for row in rows(folder, name)}


def label_issues(folder: Path) -> Iterator[dict[str, str]]:
    """Read `suspect_labels.csv`. There are no rows once it has been edited."""
    if not has_edited_label_issues(folder):
        yield from rows(folder, LABEL_ISSUES)


def read_summary(folder: Path) -> dict[str, Any]:
    """Read `summary.json`. It is empty for a run that did not finish."""
    try:
        summary: dict[str, Any] = json.loads((folder / SUMMARY).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        raise damaged(folder / SUMMARY, "it is not whole JSON") from error
    return summary


def read_config(folder: Path) -> dict[str, Any]:
    """Read `config.yaml`. It is empty if there is none."""
    try:
        stored = from_yaml((folder / CONFIG).read_text(encoding="utf-8"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise damaged(folder / CONFIG, describe_error(error)) from error
    return stored if isinstance(stored, dict) else {}


def read_option(folder: Path, section: str, name: str, default: Any) -> Any:
    """Return a setting from the run's config. A bare checkpoint has none, and gives the default."""
    stored = read_config(folder).get(section) or {}
    return stored.get("init_args", stored).get(name, default)


def was_refitted_on_validation(folder: Path) -> bool:
    """Tell whether the final fit of the run's linear probe included its held-out images."""
    validation = read_summary(folder).get("val") or {}
    return bool(validation.get("joined"))


def has_trained_backbone(folder: Path) -> bool:
    """Tell whether the saved backbone may have been trained in this run. It may if the summary does not say."""
    summary = read_summary(folder)
    if summary.get("kept") == INITIAL_PROBE:
        return False
    # The last row is the head, or else layers that a subclass adds, which count as training. Names cannot tell, as a
    # backbone may have a block that is called "head" too.
    blocks = summary.get("blocks", [])[:-1]
    return not blocks or any(block["trains"] != "no" for block in blocks)


def list_trained_splits(with_validation: bool) -> list[str]:
    """Name the splits of `images.csv` that a model was trained on. A teacher gave `unlabelled` its labels."""
    return ["train", "unlabelled", "val"] if with_validation else ["train", "unlabelled"]


def trained_on(folder: Path, with_validation: bool) -> set[str]:
    """Return the content digests of a run's training images, and if asked those of its validation images."""
    return {row["digest"] for row in listed_images(folder, *list_trained_splits(with_validation))}


def learnt_from(folder: Path) -> set[str]:
    """Return the content digests of all that a run's model was trained on, itself or through an earlier run."""
    return trained_on(folder, was_refitted_on_validation(folder)) | inherited_by(folder)


def inherited_by(folder: Path) -> set[str]:
    """Return the digests of what the runs behind this one were trained on."""
    earlier_runs = list_earlier_runs(folder)
    return set().union(*(trained_on(earlier, was_refitted_on_validation(earlier)) for earlier in earlier_runs))


def list_earlier_runs(folder: Path) -> list[Path]:
    """List the runs that this one took weights from or was taught by, and theirs. A bare checkpoint counts as one."""
    runs = [folder.resolve()]
    for run in runs:  # the list grows on the way
        model = read_config(run).get("model") or {}
        sources = [model.get("init_from"), (model.get("distill") or {}).get("teacher")]
        weights = model.get("pretrained")
        if isinstance(weights, str) and (run_behind(weights) / IMAGES).is_file():  # other files are published weights
            sources.append(weights)
        found = [run_behind(source).resolve() for source in sources if isinstance(source, str)]
        runs += [earlier for earlier in dict.fromkeys(found) if earlier not in runs]
    return runs[1:]


def read_weights_checksum(folder: Path) -> str | None:
    """Return the checksum by which a run's saved model is known, or None if there is no such model."""
    try:
        return str(json.loads((folder / DESCRIPTION).read_bytes())["weights_sha256"])
    except (OSError, ValueError, KeyError):
        return None


def find_scored_model(summary: Any) -> Path | None:
    """Return the run or checkpoint behind a summary that `finetune test --output` wrote, and None for any other."""
    is_scoring = isinstance(summary, dict) and {"format_version", "run", "class_names"} <= summary.keys()
    return Path(summary["run"]) if is_scoring else None


def list_scored_splits(summary: Mapping[str, Any]) -> list[str]:
    """List which of test, cv and val a run has metrics for, with its headline first."""
    splits = [split for split in ("test", "cv", "val") if summary.get(split)]
    return sorted(splits, key=lambda split: split != summary.get("headline"))


def table_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]


def find_run_that_read(table: Path, run: Path) -> Path | None:
    """Look for a run that took its labels from this table, among `run` and the runs beside it.

    A table is known by its path, or after a move by its content.
    """
    digest = table_digest(table)
    beside = sorted(path.parent for path in run.absolute().parent.glob(f"*/{IMAGES}"))
    for folder in (run, *beside):
        with suppress(InputError):  # a damaged run must not keep another from predicting
            if digest in read_summary(folder).get("table_digests", {}).values():
                return folder
            data = read_config(folder).get("data") or {}
            parts = [part for split in ("train", "val", "test") for part in list_sources(data.get(split))]
            sources = [part for part in parts if isinstance(part, str)]
            if any(os.path.isfile(source) and table.samefile(source) for source in sources):  # noqa: PTH113 (a URL may be too long for Path's own)
                return folder
    return None


def damaged(path: Path, why: str) -> InputError:
    return InputError(f"{path} is damaged or cut short: {why}.\nCopy it again from the original.")
