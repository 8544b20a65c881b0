"""Applies the three kinds of edit to the listings of all splits, checks that each matches something, and records it.

Classes are renamed first, then images are corrected, and then classes are excluded. So a correction can move an image
out of an excluded class.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from finetune.config.data import DataConfig, list_sources
from finetune.data.edits.classes import exclude_classes, list_classes, rename_classes, rename_label
from finetune.data.edits.corrections_table import (
    ADD,
    DROP,
    KEEP,
    RELABEL,
    Correction,
    CorrectionsTable,
    read_corrections,
)
from finetune.data.edits.image_index import ImageIndex, find_unlisted_images
from finetune.data.edits.label_cells import LabelParser, normalize
from finetune.data.listing import Listing
from finetune.data.refs import ImageRef
from finetune.errors import InputError, did_you_mean, join_names
from finetune.utils.console import note, warn

_FEW_IMAGES = 20
_PAST_TENSE = {RELABEL: "relabelled", ADD: "added", DROP: "dropped", KEEP: "confirmed"}


class AppliedCorrection(NamedTuple):
    """What happened to one image. `source` is the split that listed it, and a label is None where there is none."""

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
    renamed: Counter[str] = field(default_factory=Counter)
    corrections: list[AppliedCorrection] = field(default_factory=list)
    new_classes: set[str] = field(default_factory=set)

    def count_corrections(self) -> dict[str, int]:
        counts = Counter(correction.action for correction in self.corrections)
        return {word: counts[action] for action, word in _PAST_TENSE.items()}


class _Change(NamedTuple):
    """A row of a table, with its image found and its label parsed. The label is None for an image to drop."""

    image: ImageRef
    label: Any
    group: str


def edit_labels(
    listings: Mapping[str, Listing], settings: DataConfig, model_classes: Sequence[str] = ()
) -> tuple[dict[str, Listing], EditRecord]:
    """Return the edited listing of every split, and what was done.

    Without a train split, a trained model is being scored. The edits may then be about images that are not here.
    """
    editor = _Editor(listings, settings, model_classes)
    editor.rename()
    editor.correct()
    editor.exclude()
    for split, listing in editor.listings.items():
        if not listing.images:
            raise InputError(f"data.exclude and data.corrections leave nothing of data.{split}.")
    return editor.listings, editor.record


class _Editor:
    """Holds the listings while the edits replace them, one step after another."""

    def __init__(self, listings: Mapping[str, Listing], settings: DataConfig, model_classes: Sequence[str]) -> None:
        self.listings = dict(listings)
        self.settings = settings
        self.model_classes = model_classes
        self.record = EditRecord()
        self.task = next(iter(listings.values())).task
        self.has_train = "train" in listings
        self._labels: dict[str, Any] = {}  # every listed image's label before the corrections
        self._classes_before_corrections: list[str] = []
        self.renames = settings.renames
        # A correction may use either name of a class. After a swap, its name is taken as the new one.
        self.old_names = {old: new for old, new in self.renames.items() if old not in self.renames.values()}

    def rename(self) -> None:
        if not self.renames:
            return
        self.record.renamed = self._count_images("data.rename", list(self.renames))
        self.listings = {split: rename_classes(listing, self.renames) for split, listing in self.listings.items()}
        pairs = (f"{old} to {self.renames[old]} ({count:,})" for old, count in self.record.renamed.items())
        note(f"data.rename: {join_names(pairs, 10)}.")

    def exclude(self) -> None:
        names = self.settings.excluded_classes
        if not names:
            return
        self.record.excluded = self._count_images("data.exclude", names)
        self.listings = {split: exclude_classes(listing, set(names)) for split, listing in self.listings.items()}
        note(
            f"data.exclude: {join_names((f'{name} ({count:,})' for name, count in self.record.excluded.items()), 10)}."
        )

    def correct(self) -> None:
        if self.settings.corrections is None:
            return
        known_classes = self._classes_before_corrections = self._list_all_classes()
        names = known_classes
        if self.task.is_classification:
            names = [*known_classes, *self.model_classes, *self.old_names]
        parser = LabelParser(self.task, names)
        self._labels = {
            str(image): label
            for listing in self.listings.values()
            for image, label in zip(listing.images, listing.labels, strict=True)
        }
        index = ImageIndex(self._labels)

        changes: dict[str, _Change] = {}  # a later table overrides an earlier one
        for source in list_sources(self.settings.corrections):
            table = read_corrections(source, self.settings.table.encoding)
            changes |= self._resolve_table(table, index, parser, changes)
        for split in self.listings:
            self._apply(split, changes)
        self._describe_corrections(known_classes)

    # ---- Classes

    def _list_all_classes(self) -> list[str]:
        return list(dict.fromkeys(name for listing in self.listings.values() for name in list_classes(listing)))

    def _count_images(self, key: str, names: list[str]) -> Counter[str]:
        """Count the images of these classes, and refuse a name that is not one."""
        known = {*self._list_all_classes(), *self._classes_before_corrections}
        unknown = [name for name in names if name not in known]
        if unknown and self.has_train:
            suggestion = did_you_mean(unknown[0], known) or f"There are {join_names(sorted(known), 10)}."
            raise InputError(f"{key}: {unknown[0]!r} is not one of the {self.task.output_noun}. {suggestion}".strip())
        counts: Counter[str] = Counter(dict.fromkeys(names, 0))
        for listing in self.listings.values():
            sizes = listing.class_counts
            if not self.task.is_classification:
                sizes = Counter(dict.fromkeys(list_classes(listing), len(listing.images)))
            counts.update({name: sizes[name] for name in names})
        return counts

    # ---- Corrections

    def _resolve_table(
        self, table: CorrectionsTable, index: ImageIndex, parser: LabelParser, earlier: Mapping[str, _Change]
    ) -> dict[str, _Change]:
        """Find the image and the label of each row that says something."""
        rows = [row for row in table.rows if row.label or row.action == DROP]
        if len(rows) < len(table.rows):
            note(
                f"data.corrections: {len(table.rows) - len(rows):,} rows of {table.name} have no label, and do nothing."
            )
        found = list(self._find_images(table, rows, index, earlier))
        found.sort(key=lambda pair: not pair[0].is_new_class)  # one row is enough to declare a class

        changes: dict[str, _Change] = {}
        for row, image in found:
            name = str(image)
            try:
                label = self._parse_label(row, parser)
            except InputError as error:
                raise table.make_error(row, str(error)) from error
            if table.lists_label_issues and self._is_unedited(label, self._labels.get(name)):
                continue
            if name in changes and changes[name].label != label:
                raise table.make_error(row, f"another line says something else about {name}. Keep one.")
            changes[name] = _Change(image, label, row.group or (earlier[name].group if name in earlier else ""))
        if table.lists_label_issues and not changes and self.has_train:
            raise InputError(
                f"data.corrections: {table.name} changes no label. Write the right labels in its given_label column.\n"
                "To accept suggestions instead, keep only their rows, and rename the column suggested_label to label."
            )
        return changes

    def _find_images(
        self, table: CorrectionsTable, rows: list[Correction], index: ImageIndex, earlier: Mapping[str, _Change]
    ) -> Iterator[tuple[Correction, ImageRef]]:
        unlisted = []
        for row in rows:
            try:
                name = index.find(row.path, table.folder)
            except InputError as error:
                raise table.make_error(row, str(error)) from error
            if name:
                yield row, name
            else:
                unlisted.append(row)
        if not self.has_train:
            return

        for row, image in zip(
            unlisted, find_unlisted_images([row.path for row in unlisted], table.folder), strict=True
        ):
            if image is None:
                raise table.make_error(row, f"{row.path!r} matches no image. {index.suggest(row.path)}".strip())
            if row.action in (KEEP, RELABEL) and str(image) not in earlier:
                problem = f"{image} is in none of data.train, data.val and data.test."
                raise table.make_error(row, f"{problem}\nGive its source, or write add in a column called action.")
            yield row, image

    def _parse_label(self, row: Correction, parser: LabelParser) -> Any:
        if row.action == DROP:
            return None
        return rename_label(self.task, parser.parse(row.label, row.is_new_class), self.old_names)

    def _is_unedited(self, label: Any, old_label: Any) -> bool:
        """A spreadsheet may have turned the class 01 into the class 1, in a row that nobody touched."""
        if label is None or old_label is None:
            return False
        return {*map(normalize, self.task.names_in(label))} == {*map(normalize, self.task.names_in(old_label))}

    def _apply(self, split: str, changes: Mapping[str, _Change]) -> None:
        listing = self.listings[split]
        labels = list(listing.labels)
        for position, image in enumerate(listing.images):
            change = changes.get(str(image))
            if change is None:
                continue
            old_label = labels[position]
            action = DROP
            if change.label is not None:
                action = KEEP if change.label == rename_label(self.task, old_label, {}) else RELABEL
            labels[position] = change.label
            self.record.corrections.append(AppliedCorrection(str(image), action, change.label, old_label, split))
        kept = [position for position, label in enumerate(labels) if label is not None]
        listing = replace(listing, labels=labels).only(kept)
        if split == "train":
            listing = self._add_images(
                listing, [change for name, change in changes.items() if name not in self._labels]
            )
        if listing.columns and self.task.is_classification:
            listing.columns = [*listing.columns, *sorted(listing.class_counts.keys() - set(listing.columns))]
        self.listings[split] = listing

    def _add_images(self, listing: Listing, changes: list[_Change]) -> Listing:
        for change in changes:
            action = DROP if change.label is None else ADD
            self.record.corrections.append(
                AppliedCorrection(str(change.image), action, change.label, None, "", change.group)
            )
        added = sorted((change for change in changes if change.label is not None), key=lambda change: str(change.image))
        groups = [change.group for change in added]
        if listing.groups is not None and not all(groups):
            warn("data.corrections: added images have no group. To keep them with theirs, add a column called group.")
        if listing.groups is not None or any(groups):
            listing.groups = (listing.groups or [""] * len(listing.images)) + groups
        for change in added:
            listing.add(change.image, change.label)

        # A source may have listed these without a label.
        names = {str(change.image) for change in changes}
        skipped = listing.skipped.copy()
        remaining = [entry for entry in skipped.pop("no_label", []) if entry[0] not in names]
        if remaining:
            skipped["no_label"] = remaining
        return replace(listing, skipped=skipped)

    def _describe_corrections(self, known_classes: list[str]) -> None:
        record = self.record
        counts = record.count_corrections()
        parts = [f"{count:,} {word}" for word, count in counts.items() if count]
        note(f"data.corrections: {', '.join(parts) or 'no image here is corrected'}.")
        record.new_classes = set(self._list_all_classes()) - set(known_classes)
        if record.new_classes and self.has_train:
            note(f"data.corrections: new classes: {join_names(sorted(record.new_classes))}.")
        if counts["relabelled"] > max(_FEW_IMAGES, len(self._labels) / 2):
            warn("data.corrections changes most of the labels. Check that its label column is the one that you mean.")
