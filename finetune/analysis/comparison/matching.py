"""Finds the images that all the runs of a comparison held out. They are matched by content, and not by path."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from finetune.analysis.comparison.runs import ComparedRun
from finetune.analysis.intervals import MIN_GROUPS
from finetune.analysis.predictions import Predictions
from finetune.data.duplicates import joined
from finetune.errors import InputError, join_names

SPLIT_NAMES = {"test": "test images", "val": "validation images", "cv": "out-of-fold predictions"}  # the best first

_MIN_IMAGES = 20
_NO_PREDICTION = "(not one of its classes)"
_TOLERATED_LEAKS = 0.05  # the fraction of the shared images that only some runs may have been trained on
_HOW_TO_SCORE = "  finetune test RUN --data.test DATA --output DIR    for each run, and then compare those folders"
_ADVICE = f"Fit them with the same data and --data.seed, or score them on images that none has seen:\n{_HOW_TO_SCORE}"

_Row = dict[str, str]


class _Key(NamedTuple):
    """What identifies an image across runs. `occurrence` tells identical files with the same label apart."""

    digest: str
    label: tuple[Any, ...]
    occurrence: int


@dataclass
class SharedImages:
    """The images that all the runs held out, and each run's predictions for them, in the same order.

    Attributes:
        groups: Images that any of the runs takes to be related have the same number.
        notes: Sentences about what was left out or passed over.
    """

    split: str
    predictions: list[Predictions]
    groups: np.ndarray
    notes: list[str] = field(default_factory=list)


class _UnusableSplitError(Exception):
    """The runs cannot be compared on one split. The message says why."""


def find_shared_images(runs: Sequence[ComparedRun], split: str) -> SharedImages:
    """Match the runs' predictions for a split. With `auto`, that is the best one which they share."""
    classes = _unite_classes(runs)
    reasons = {}
    for candidate in SPLIT_NAMES if split == "auto" else [split]:
        try:
            shared = _match(runs, candidate, classes)
        except _UnusableSplitError as error:
            reasons[candidate] = str(error)
            continue
        for passed_over, reason in reasons.items():
            if any(run.summary.get(passed_over) for run in runs):
                shared.notes.append(f"The {SPLIT_NAMES[passed_over]} are not used: {reason}.")
        return shared
    lines = [f"  {SPLIT_NAMES[name].capitalize()}: {reason}." for name, reason in reasons.items()]
    raise InputError("\n".join(["The runs share too few held-out images to be compared.", *lines, _ADVICE]))


def _unite_classes(runs: Sequence[ComparedRun]) -> list[str]:
    """Return the classes of all the runs together. Only multi-class runs may differ in their classes."""
    first = runs[0]
    for run in runs[1:]:
        if run.task is not first.task:
            raise InputError(f"{first.name} is for {first.task.name}, but {run.name} is for {run.task.name}.")
        differing = sorted(set(run.classes) ^ set(first.classes))
        if differing and not first.task.is_single_label:
            raise InputError(
                f"{first.name} and {run.name} have different {first.task.output_noun}: only one has "
                f"{join_names(differing)}. Fit both with the same data.table.label."
            )
    return list(dict.fromkeys(name for run in runs for name in run.classes))


def _match(runs: Sequence[ComparedRun], split: str, classes: list[str]) -> SharedImages:
    """Match the runs' predictions for one split, or raise `_UnusableSplitError`."""
    tables = [_read_table(run, split, classes) for run in runs]
    notes = _add_unknown_classes(runs, tables, split)
    keys = sorted(set(tables[0]).intersection(*tables[1:]))
    digests_by_run = [{key.digest for key in table} for table in tables]
    relabelled_count = len(set.intersection(*digests_by_run) - {key.digest for key in keys})
    if relabelled_count:
        notes.append(f"Images that the runs give different labels are left out ({relabelled_count:,}).")

    seen_by_run = [run.list_seen_images(split) for run in runs]
    if split == "val":
        _check_validation_sets(runs, tables, seen_by_run)
    unseen = [key for key in keys if not any(key.digest in seen for seen in seen_by_run)]
    _refuse_one_sided_leaks(runs, split, keys, seen_by_run)
    if len(unseen) < len(keys):
        notes.append(f"Images that are also in the training data are left out ({len(keys) - len(unseen):,}).")
    if len(unseen) < _MIN_IMAGES:
        shortage = f"the runs share {len(unseen):,}, and {_MIN_IMAGES} are needed"
        raise _UnusableSplitError(". ".join([shortage, *(note.rstrip(".") for note in notes)]))

    matched = [[table[key] for key in unseen] for table in tables]
    groups_by_run = [np.array([row["group"] for row in rows]) for rows in matched]
    groups = joined(np.arange(len(unseen)), *groups_by_run)
    if len(np.unique(groups)) < MIN_GROUPS:
        raise _UnusableSplitError(f"they form fewer than {MIN_GROUPS} groups of related images")
    if not any(run.summary[split].get("groups") for run in runs):
        notes.append("These runs recorded no groups, so the interval is too narrow if many images show one scene.")
    if any(row["predicted"] == _NO_PREDICTION for rows in matched for row in rows):
        classes = [*classes, _NO_PREDICTION]
    predictions = [Predictions(rows, split, runs[0].task, classes) for rows in matched]
    return SharedImages(split, predictions, groups, notes)


def _read_table(run: ComparedRun, split: str, classes: list[str]) -> dict[_Key, _Row]:
    """Read a run's predictions, with every list in them in the order of `classes`."""
    if not run.summary.get(split):
        raise _UnusableSplitError(f"{run.name} has none")
    rows = run.read_predictions(split)
    if not rows:
        raise _UnusableSplitError(f"{run.name} did not save its predictions, as with `report: false`")

    task = run.task
    if not task.is_single_label and run.classes != classes:
        order = [run.classes.index(name) for name in classes]
        list_columns = ["probabilities"] if task.is_classification else ["label", "predicted"]
        for row in rows:
            for column in list_columns:
                values = json.loads(row[column])
                row[column] = json.dumps([values[index] for index in order])

    table = {}
    counts: Counter[tuple[str, tuple[Any, ...]]] = Counter()
    for row in rows:
        label = task.parse_label(row["label"])
        # The first release stored a regression's targets as float32.
        comparable = sorted(task.names_in(label)) if task.is_classification else np.array(label, np.float32).tolist()
        image = (row["digest"], tuple(comparable))
        counts[image] += 1
        table[_Key(*image, counts[image])] = row
    return table


def _add_unknown_classes(runs: Sequence[ComparedRun], tables: Sequence[dict[_Key, _Row]], split: str) -> list[str]:
    """Add the test images that a run skipped, for lack of their class, to its table as mistakes. Return notes."""
    notes = []
    every_row = {key: row for table in tables for key, row in table.items()}
    for run, table in zip(runs, tables, strict=True):
        lacking = {name for other in runs for name in other.classes}.difference(run.classes)
        if not lacking:
            continue
        consequence = "so those images are left out, which favours it"
        if split == "test":
            consequence = "so those images count as its mistakes"
            scored = {key.digest for key in table}
            for key, row in every_row.items():
                if row["label"] in lacking and key.digest not in scored:
                    table[key] = row | {"predicted": _NO_PREDICTION, "confidence": ""}
        notes.append(f"{run.name} has no class {join_names(sorted(lacking))}, {consequence}.")
    return notes


def _check_validation_sets(
    runs: Sequence[ComparedRun], tables: Sequence[dict[_Key, _Row]], seen_by_run: Sequence[set[str]]
) -> None:
    """Reject the validation split if one run was trained on most of another's validation images.

    That happens if the held-out fractions were drawn with different seeds.
    """
    for run, table, own_seen in zip(runs, tables, seen_by_run, strict=True):
        for other, seen in zip(runs, seen_by_run, strict=True):
            count = sum(key.digest in seen and key.digest not in own_seen for key in table)
            if 2 * count > len(table):
                raise _UnusableSplitError(f"{other.name} was trained on {count:,} of the {len(table):,} of {run.name}")


def _refuse_one_sided_leaks(
    runs: Sequence[ComparedRun], split: str, keys: Sequence[_Key], seen_by_run: Sequence[set[str]]
) -> None:
    """Raise an `InputError` if many shared images leaked into the training data of only some runs.

    A leak into every run's is a fault of the data set, and favours none of them.
    """
    related_by_run = [run.map_related_images() if split != "cv" else {} for run in runs]
    seen_by_all = set.intersection(*seen_by_run)
    leaked_to_all = set.intersection(*map(set.union, seen_by_run, related_by_run))
    for run, seen, related in zip(runs, seen_by_run, related_by_run, strict=True):
        # A run of the first release did not look for related images, but is known to have had their originals.
        leaked = seen | {digest for digest, original in related.items() if original not in seen_by_all}
        count = sum(key.digest in leaked and key.digest not in leaked_to_all for key in keys)
        if count > _TOLERATED_LEAKS * len(keys):
            raise InputError(
                f"{run.name} was trained on {count:,} of the {len(keys):,} {SPLIT_NAMES[split]} that the runs share, "
                "or on their near-duplicates or groups.\n"
                f"Fit it again without them, or score the runs on other images:\n{_HOW_TO_SCORE}"
            )
