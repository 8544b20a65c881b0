"""Resolves the rows of corrections tables to changes: which image each means, and which label it gets."""

from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from finetune.data.edits.classes import rename_label
from finetune.data.edits.corrections_table import ADD, DROP, KEEP, RELABEL, Correction, CorrectionsTable
from finetune.data.edits.image_index import ImageIndex, find_unlisted_images
from finetune.data.edits.label_cells import LabelParser, normalize
from finetune.data.listing import Listing
from finetune.data.refs import ImageRef
from finetune.errors import InputError
from finetune.utils.console import note


class Change(NamedTuple):
    """What to do with one image. The label is None for an image to drop."""

    image: ImageRef
    label: Any
    group: str


class ChangeSet:
    """Collects the changes of several tables, of which a later one overrides an earlier one.

    Attributes:
        changes: The changes so far, by image name.
        labels: The label of every listed image, before any change.
        unlabelled_splits: The split of every image that a source names without a label.
    """

    def __init__(
        self,
        listings: Mapping[str, Listing],
        parser: LabelParser,
        renames: Mapping[str, str],
        excluded: Collection[str],
        is_strict: bool,
    ) -> None:
        """Without `is_strict`, rows about images that are not listed are passed over."""
        self.changes: dict[str, Change] = {}
        self.labels: dict[str, Any] = {}
        self.unlabelled_splits: dict[str, str] = {}
        self._groups: dict[str, str] = {}
        for split, listing in listings.items():
            names = list(map(str, listing.images))
            self.labels.update(zip(names, listing.labels, strict=True))
            self._groups.update(zip(names, listing.groups or [], strict=False))
            self.unlabelled_splits.update((name, split) for name, _ in listing.skipped.get("no_label", []))
        self._index = ImageIndex([*self.labels, *self.unlabelled_splits])
        self._parser = parser
        self._renames = renames
        self._excluded = set(excluded)
        self._is_strict = is_strict
        self._may_add = "train" in listings

    def add_table(self, table: CorrectionsTable) -> None:
        """Add a table's changes, which override those of earlier tables."""
        rows = [row for row in table.rows if row.label or row.action == DROP]
        empty_count = len(table.rows) - len(rows)
        if empty_count:
            note(f"data.corrections: {empty_count:,} rows of {table.name} have no label, and do nothing.")
        found = list(self._find_images(table, rows))
        found.sort(key=lambda pair: not pair[0].is_new_class)  # one row is enough to declare a class
        cells = {row.label for row in rows}

        changes: dict[str, Change] = {}
        for row, image in found:
            with table.blaming(row):
                change = self._make_change(row, image)
                name = str(image)
                if table.lists_label_issues and not self._is_edited(name, change.label, cells):
                    continue
                if changes.setdefault(name, change).label != change.label:
                    raise InputError(f"another line says something else about {name}. Keep one.")
        if table.lists_label_issues and not changes and self._is_strict:
            raise InputError(
                f"data.corrections: {table.name} changes no label. Write the right labels in its given_label column.\n"
                "To accept suggestions instead, keep only their rows, and rename the column suggested_label to label."
            )
        self.changes |= changes

    def is_same_label(self, label: Any, other: Any) -> bool:
        """Compare raw labels as a run would see them, which for multi-label is without the excluded ones."""
        task = self._parser.task
        if label is None or other is None or task.is_single_label or not task.is_classification:
            return bool(label == other)
        return set(label) - self._excluded == set(other) - self._excluded

    def _find_images(self, table: CorrectionsTable, rows: list[Correction]) -> Iterator[tuple[Correction, ImageRef]]:
        """Pair each row with the image that it means, which may be one that no split lists."""
        others = []
        for row in rows:
            with table.blaming(row):
                name = self._index.find(row.path, table.folder)
            if name in self.labels:
                yield row, name
            elif name or self._is_strict:
                others.append((row, name))

        images = find_unlisted_images([name or row.path for row, name in others], table.folder)
        for (row, name), image in zip(others, images, strict=True):
            with table.blaming(row):
                if image is None:
                    raise InputError(f"{row.path!r} matches no image. {self._index.suggest(row.path)}".strip())
                if not name and str(image) not in self.changes:
                    self._check_may_be_new(row, str(image))
            yield row, image

    def _check_may_be_new(self, row: Correction, name: str) -> None:
        """Refuse a row about an unlisted image, unless it can be meant to add that image."""
        if not self._may_add:
            raise InputError(f"{name} is not among the images to score.")
        if row.action in (KEEP, RELABEL):
            raise InputError(
                f"{name} is in none of data.train, data.val and data.test.\n"
                "Give its source, or list the table that added it, such as a run's applied_corrections.csv, before "
                "this one. To add it, write add in a column called action."
            )
        twin = None if row.action == ADD else self._index.find_twin(row.path, name)
        if twin:
            raise InputError(
                f"{name} is not in the data, but may be meant for {twin}.\n"
                "Write that path. If it is another image, write add in a column called action."
            )

    def _make_change(self, row: Correction, image: ImageRef) -> Change:
        name = str(image)
        if row.group and not self._groups:
            raise InputError("it has a group, but the data has none. Leave it out, or set data.table.group.")
        if row.group and self._groups.get(name, row.group) != row.group:
            raise InputError(f"a correction cannot move {name} to another group. Change that in its source.")
        label = None
        if row.action != DROP:
            label = rename_label(self._parser.task, self._parser.parse(row.label, row.is_new_class), self._renames)
        earlier_group = self.changes[name].group if name in self.changes else ""
        return Change(image, label, row.group or earlier_group)

    def _is_edited(self, name: str, label: Any, cells: set[str]) -> bool:
        """Tell whether a row of `suspect_labels.csv` says something new. `cells` are all of its labels."""
        old_label = self.changes[name].label if name in self.changes else self.labels.get(name)
        if self.is_same_label(label, old_label):
            return False
        if isinstance(label, str) and old_label and old_label not in cells:
            value = normalize(label)
            if value == normalize(old_label) and (isinstance(value, Decimal) or value in ("true", "false")):
                raise InputError(
                    f"a spreadsheet may have turned the class {old_label} into the class {label}.\n"
                    "Import the column as text. If you mean it, rename the column given_label to label."
                )
        return True
