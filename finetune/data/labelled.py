"""Labelled images on their way into a run: one numbering of the classes, what was skipped, and the split."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from finetune.console import note, warn
from finetune.data.duplicates import joined
from finetune.data.listing import SKIPPED_BECAUSE, Listing, Skipped, folded, shown_apart, spelt_alike
from finetune.data.refs import ImageRef
from finetune.data.signatures import Signatures
from finetune.data.splits import held_out
from finetune.errors import InputError, some
from finetune.tasks import MULTICLASS, MULTILABEL, REGRESSION, Task

RARE = 2  # a class with no more images than this
_NOTHING = np.empty(0, dtype=np.int64)


class LabelledImages:
    """One list of images from one or more sources. `train`, `val` and `test` are positions in it, after `settle`.

    `groups` has one number for the images that a split keeps together, and `strata` one for those that it shares out.
    `leaked` counts the images of a separate `val` that have a copy, or a row of their group, in train.
    """

    def __init__(self, listings: Mapping[str, Listing], classes: list[str], task: Task) -> None:
        self.classes, self.task = classes, task
        self.images: list[ImageRef] = []
        self.skipped: Skipped = defaultdict(list)
        self.sources: dict[str, range] = {}
        self.named_groups: list[str] = []
        labels = []
        for split, listing in listings.items():
            for reason, entries in listing.skipped.items():
                self.skipped[reason] += entries
            listing = self._known(listing, split)
            self.sources[split] = range(len(self.images), len(self.images) + len(listing.images))
            self.images += listing.images
            self.named_groups += listing.groups or [""] * len(listing.images)
            labels.append(task.encode(listing.labels, classes))
        self.labels = np.concatenate(labels)
        self.strata = task.strata(self.labels)
        self.train = self.val = self.test = self.groups = _NOTHING
        self.leaked = 0

    def counts(self, positions: np.ndarray) -> np.ndarray:
        return self.task.counts(self.labels[positions], len(self.classes))

    def settle(self, problems: Mapping[int, str], signatures: Signatures, fraction: float, seed: int) -> None:
        """Leave out the images with `problems`, say so, and hold out a `fraction` of train as val."""
        self.leave_out(problems)
        for reason, entries in self.skipped.items():
            named = [f"\n  {name}{f' ({why})' if why else ''}" for name, why in entries[:10]]
            more = f"\n  and {len(entries) - 10:,} more" if len(entries) > 10 else ""
            warn(f"Skipped {len(entries):,}, {SKIPPED_BECAUSE[reason]}:{''.join(named)}{more}")
        for split, source in self.sources.items():
            failed = len(source) - len(getattr(self, split))
            if failed == len(source) or (failed > 10 and failed > 0.05 * len(source)):
                raise InputError(
                    f"data.{split}: {failed:,} of {len(source):,} images cannot be read, which is too many to go on.\n"
                    "Mend or remove the files named above."
                )
        if "train" in self.sources:
            self._group(signatures)
            self._split(fraction, seed)
        for split in ("val", "test"):
            positions = getattr(self, split)
            if len(positions) and (absent := self._classes_where(self.counts(positions) == 0)):
                note(f"No {split} images of {some(absent)}, so the {split} figures say nothing of that.")

    def leave_out(self, problems: Mapping[int, str]) -> None:
        for at, why in sorted(problems.items()):
            self.skipped["unreadable"].append((str(self.images[at]), why))
        for split, source in self.sources.items():
            setattr(self, split, np.setdiff1d(np.arange(source.start, source.stop), list(problems)).astype(np.int64))

    def group_numbers(self, positions: np.ndarray) -> np.ndarray:
        """One number for the rows of each group that a table names. Every other image has one of its own."""
        first: dict[str, int] = {}
        names = ((at, folded(self.named_groups[at])) for at in positions.tolist())
        return np.array([first.setdefault(name, at) if name else at for at, name in names], dtype=np.int64)

    def _known(self, listing: Listing, split: str) -> Listing:
        """Without what the model has no output for, and with a table's targets in the model's order."""
        if listing.task is not self.task:
            raise InputError(f"data.{split} is for {listing.task.name}, but the model is for {self.task.name}.")
        if self.task is REGRESSION:
            return self._in_order(listing, split)
        known = set(self.classes)
        unknown = sorted(listing.class_counts.keys() - known)
        kept = [at for at, label in enumerate(listing.labels) if known.issuperset(self.task.names_in(label))]
        if not kept or (unknown and split == "train"):
            raise InputError(
                f"data.{split} has the classes {some(unknown)}, but the model has {some(self.classes)}.\n"
                "Classes must have the same names everywhere."
            )
        if not unknown:
            return listing
        for spellings in spelt_alike([*self.classes, *unknown]):
            if not known.issuperset(spellings):
                warn(f"data.{split}: {shown_apart(spellings)} differ only in case, spaces or Unicode form.")
        for at in sorted(set(range(len(listing.labels))) - set(kept)):
            names = [name for name in self.task.names_in(listing.labels[at]) if name not in known]
            self.skipped["unknown_class"].append((str(listing.images[at]), f"class {some(names)}"))
        return listing.only(kept)

    def _in_order(self, listing: Listing, split: str) -> Listing:
        columns = [folded(name) for name in listing.columns or []]
        if len(columns) == len(self.classes) == 1:
            return listing
        if sorted(columns) != sorted(map(folded, self.classes)):
            raise InputError(f"data.{split} has the targets {some(columns)}, but the model has {some(self.classes)}.")
        order = [columns.index(folded(name)) for name in self.classes]
        return replace(listing, labels=[tuple(label[at] for at in order) for label in listing.labels])

    def _group(self, signatures: Signatures) -> None:
        both, train = np.concatenate([self.train, self.val]), self.train
        copies, named = signatures.duplicates(both), self.group_numbers(both)
        self.leaked = int(
            np.any([np.isin(each[len(train) :], each[: len(train)]) for each in (copies, named)], 0).sum()
        )
        if self.leaked:
            warn(f"{self.leaked:,} val images have a copy, or their group, in train. `finetune check` lists them.")
        # Those who name their groups know better than a guess from colours.
        together = named[: len(train)] if any(self.named_groups) else signatures.scenes(train, self.strata[train])
        self.groups = signatures.ids.copy()
        self.groups[train] = joined(signatures.ids[train], copies[: len(train)], together)

    def _split(self, fraction: float, seed: int) -> None:
        sizes = self.counts(self.train)
        if self.task is MULTICLASS and np.count_nonzero(sizes) < 2:
            raise InputError("data.train: fewer than two classes have a readable image. Mend the files named above.")
        if empty := self._classes_where(sizes == 0):
            warn(f"No training images of {some(empty)}, so the model cannot learn that.")
        if rare := self._classes_where((sizes > 0) & (sizes <= RARE)):
            warn(f"Only one or two images of {some(rare)}: too few to learn well, or to measure.")
        if fraction:
            held = held_out(self.groups[self.train], self.strata[self.train], fraction, seed)
            self.train, self.val = self.train[~held], self.train[held]
            if not len(self.val):
                warn("There are too few different images, or groups, to hold any out, so nothing is validated.")
        kind = {MULTICLASS: "classes", MULTILABEL: "labels", REGRESSION: "targets"}[self.task]
        validating = f" and {len(self.val):,} validation" if len(self.val) else ""
        note(f"{len(self.classes):,} {kind}: {len(self.train):,} training{validating} images.")

    def _classes_where(self, chosen: np.ndarray) -> list[str]:
        return [self.classes[at] for at in np.flatnonzero(chosen)]
