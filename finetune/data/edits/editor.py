"""Applies the three kinds of edit to the listings of all splits, checks that each matches something, and records it.

Classes are renamed first, then images are corrected, and then classes are excluded. So a correction can move an image
out of an excluded class.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from finetune.config.data import DataConfig, list_sources
from finetune.data.edits.changes import ChangeSet
from finetune.data.edits.classes import exclude_classes, rename_classes
from finetune.data.edits.corrections_table import ADD, DROP, KEEP, RELABEL, read_corrections
from finetune.data.edits.label_cells import LabelParser
from finetune.data.listing import Listing, list_classes
from finetune.errors import InputError, did_you_mean, join_names
from finetune.utils.console import note, warn

_FEW_IMAGES = 20
_PAST_TENSE = {RELABEL: "relabelled", ADD: "added", DROP: "dropped", KEEP: "confirmed"}


class AppliedCorrection(NamedTuple):
    """What happened to one image. A label is None where there is none.

    `source` is the split that lists it, or that it is added to. It is empty for a dropped image that none listed.
    """

    path: str
    action: str
    label: Any
    old_label: Any
    source: str
    group: str = ""


@dataclass
class EditRecord:
    """What the edits did. `excluded` and `renamed` count the images of each class, over all splits."""

    excluded: Counter[str] = field(default_factory=Counter)
    excluded_images: dict[str, str] = field(default_factory=dict)  # each one's class, by name
    renamed: Counter[str] = field(default_factory=Counter)
    corrections: list[AppliedCorrection] = field(default_factory=list)
    new_classes: set[str] = field(default_factory=set)

    def list_removed(self) -> list[str]:
        """Name the images that were excluded or dropped."""
        return [*self.excluded_images, *(entry.path for entry in self.corrections if entry.action == DROP)]

    def count_corrections(self) -> dict[str, int]:
        """Count the images that were relabelled, added, dropped and confirmed."""
        counts = Counter(correction.action for correction in self.corrections if correction.source)
        return {word: counts[action] for action, word in _PAST_TENSE.items()}


def edit_labels(
    listings: Mapping[str, Listing], settings: DataConfig, model_classes: Sequence[str], inherited: Collection[str]
) -> tuple[dict[str, Listing], EditRecord]:
    """Return the edited listing of every split, and what was done.

    `inherited` names the settings that are those of a trained model's run. They may be about images that are not here.
    """
    editor = _Editor(listings, settings, model_classes, inherited)
    editor.rename()
    editor.correct()
    editor.exclude()
    for split, listing in editor.listings.items():
        if not listing.images:
            raise InputError(f"data.exclude and data.corrections leave nothing of data.{split}.")
    return editor.listings, editor.record


class _Editor:
    """Holds the listings while the edits replace them, one step after another."""

    def __init__(
        self,
        listings: Mapping[str, Listing],
        settings: DataConfig,
        model_classes: Sequence[str],
        inherited: Collection[str],
    ) -> None:
        self.listings = dict(listings)
        self.settings = settings
        self.model_classes = model_classes
        self.inherited = inherited
        self.record = EditRecord()
        first = next(iter(listings.values()))
        self.task = first.task
        if not self.task.is_classification:  # the splits may spell or order their targets differently
            targets = list_classes(first)
            for split, listing in listings.items():
                ordered = listing.with_columns(targets)
                self.listings[split] = replace(ordered, columns=targets) if ordered else listing
        self._classes_before_corrections: list[str] = []

    def rename(self) -> None:
        """Apply `data.rename`."""
        renames = self.settings.renames
        if not renames:
            return
        self.record.renamed = self._count_images("rename", list(renames))
        self.listings = {split: rename_classes(listing, renames) for split, listing in self.listings.items()}
        pairs = (f"{old} to {renames[old]} ({count:,})" for old, count in self.record.renamed.items())
        note(f"data.rename: {join_names(pairs, 10)}.")

    def exclude(self) -> None:
        """Apply `data.exclude`."""
        names = self.settings.excluded_classes
        if not names:
            return
        self.record.excluded = self._count_images("exclude", names)
        for listing in self.listings.values():
            examples = zip(listing.images, listing.labels, strict=True)
            self.record.excluded_images |= {str(image): label for image, label in examples if label in names}
        self.listings = {split: exclude_classes(listing, set(names)) for split, listing in self.listings.items()}
        counts = (f"{name} ({count:,})" for name, count in self.record.excluded.items())
        note(f"data.exclude: {join_names(counts, 10)}.")

    def correct(self) -> None:
        """Apply the tables of `data.corrections`, in their order."""
        if self.settings.corrections is None:
            return
        self._classes_before_corrections = self._list_all_classes()
        # A correction may use either name of a class. After a swap, its name is taken as the new one.
        renames = self.settings.renames
        old_names = {old: new for old, new in renames.items() if old not in renames.values()}
        names = list_classes(next(iter(self.listings.values())))
        if self.task.is_classification:
            names = [*self._classes_before_corrections, *self.model_classes, *old_names]

        parser = LabelParser(self.task, names)
        is_strict = "corrections" not in self.inherited
        change_set = ChangeSet(self.listings, parser, old_names, self.settings.excluded_classes, is_strict)
        for source in list_sources(self.settings.corrections):
            change_set.add_table(read_corrections(source, self.settings.table.encoding))
        for split in self.listings:
            listing = self._add_images(split, self._change_listed_images(split, change_set), change_set)
            if listing.columns and self.task.is_classification:
                listing.columns = [*listing.columns, *sorted(listing.class_counts.keys() - set(listing.columns))]
            self.listings[split] = listing
        self._describe_corrections(len(change_set.labels))

    def _list_all_classes(self) -> list[str]:
        return list(dict.fromkeys(name for listing in self.listings.values() for name in list_classes(listing)))

    def _count_images(self, setting: str, names: list[str]) -> Counter[str]:
        """Count the images of these classes, and refuse a name that is not one."""
        known = {*self._list_all_classes(), *self._classes_before_corrections}
        unknown = [name for name in names if name not in known]
        if unknown and setting not in self.inherited:
            problem = f"data.{setting}: {unknown[0]!r} is not one of the {self.task.output_noun}."
            suggestion = did_you_mean(unknown[0], known) or f"There are {join_names(sorted(known), 10)}."
            raise InputError(f"{problem} {suggestion.strip()}")
        counts: Counter[str] = Counter(dict.fromkeys(names, 0))
        for listing in self.listings.values():
            sizes = listing.class_counts
            if not self.task.is_classification:
                sizes = Counter(dict.fromkeys(list_classes(listing), len(listing.images)))
            counts.update({name: sizes[name] for name in names})
        return counts

    def _change_listed_images(self, split: str, change_set: ChangeSet) -> Listing:
        """Return a split's listing with its own images relabelled or dropped."""
        listing = self.listings[split]
        labels = list(listing.labels)
        for position, image in enumerate(listing.images):
            change = change_set.changes.get(str(image))
            if change is None:
                continue
            old_label = labels[position]
            action = DROP
            if change.label is not None:
                action = KEEP if change_set.is_same_label(change.label, old_label) else RELABEL
            labels[position] = change.label
            self.record.corrections.append(AppliedCorrection(str(image), action, change.label, old_label, split))
        kept = [position for position, label in enumerate(labels) if label is not None]
        return replace(listing, labels=labels).only(kept)

    def _add_images(self, split: str, listing: Listing, change_set: ChangeSet) -> Listing:
        """Return the listing with the images that corrections add to this split.

        An image that a source names without a label joins that source's split, and any other joins train.
        """
        lacks_group = False
        for name in sorted(change_set.changes.keys() - change_set.labels.keys()):
            if change_set.unlabelled_splits.get(name, "train") != split:
                continue
            image, label, group = change_set.changes[name]
            if label is None:
                self.record.corrections.append(AppliedCorrection(name, DROP, None, None, ""))
                continue
            self.record.corrections.append(AppliedCorrection(name, ADD, label, None, split, group))
            listing.add(image, label)
            if listing.groups:
                listing.groups.append(group)
                lacks_group |= not group
        if lacks_group:
            warn("data.corrections: added images have no group. To keep them with theirs, add a column called group.")

        skipped = listing.skipped.copy()
        remaining = [entry for entry in skipped.pop("no_label", []) if entry[0] not in change_set.changes]
        if remaining:
            skipped["no_label"] = remaining
        return replace(listing, skipped=skipped)

    def _describe_corrections(self, image_count: int) -> None:
        """Record the new classes, and tell the user what the corrections did."""
        record = self.record
        counts = record.count_corrections()
        parts = [f"{count:,} {word}" for word, count in counts.items() if count]
        unlisted_count = len(record.corrections) - sum(counts.values())
        if unlisted_count:
            parts.append(f"{unlisted_count:,} to drop that the data does not have")
        note(f"data.corrections: {', '.join(parts) or 'no image here is corrected'}.")
        record.new_classes = set(self._list_all_classes()) - set(self._classes_before_corrections)
        if record.new_classes and "train" in self.listings:
            note(f"data.corrections: new classes: {join_names(sorted(record.new_classes))}.")
        if counts["relabelled"] > max(_FEW_IMAGES, image_count / 2):
            warn("data.corrections changes most of the labels. Check that its label column is the one that you mean.")
