"""The decisions of a review, kept in a table that `data.corrections` reads."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from finetune.data.edits.corrections_table import ADD, DROP, KEEP, RELABEL, CorrectionsTable, read_corrections
from finetune.data.edits.image_index import ImageIndex, find_unlisted_images
from finetune.data.edits.label_cells import LabelParser
from finetune.errors import InputError, TrainingError
from finetune.run_folder import label_text
from finetune.tasks import Task
from finetune.utils import files

COLUMNS = ["path", "label", "action", "new_class", "group"]


class Decision(NamedTuple):
    """What was decided about one image. The label is None if it is dropped."""

    label: Any


class DecisionTable:
    """The decisions by image name. What is in memory changes only once the file has.

    Attributes:
        given_labels: The label that the run has for each of its images.
        classes: The run's classes.
    """

    def __init__(self, path: Path, task: Task, classes: list[str], given_labels: Mapping[str, Any]) -> None:
        self.path = path
        self.task = task
        self.classes = classes
        self.given_labels = given_labels
        self._groups: dict[str, str] = {}  # those that a user has written into the table
        self._version = self._read_version()
        self.decisions = self._parse(read_corrections(path)) if path.exists() else {}

    def update(self, changes: Mapping[str, Decision | None]) -> None:
        """Save all of these decisions, or none. None takes a decision back."""
        if self._read_version() != self._version:
            raise TrainingError(f"Another program has changed {self.path}. Start `finetune review` again to read it.")
        decisions = {name: decision for name, decision in self.decisions.items() if name not in changes}
        decisions |= {name: decision for name, decision in changes.items() if decision is not None}
        files.write_csv(self.path, COLUMNS, self._list_rows(decisions))
        self._version = self._read_version()
        self.decisions = decisions

    def name_action(self, name: str, decision: Decision) -> str:
        """Return what a decision does to the run's data."""
        if decision.label is None:
            return DROP
        if name not in self.given_labels:
            return ADD
        return KEEP if set(self.task.names_in(self.given_labels[name])) == self._names(decision) else RELABEL

    def list_new_classes(self) -> list[str]:
        """List the classes that decisions name and the run lacks."""
        names = {name for decision in set(self.decisions.values()) for name in self._names(decision)}
        return sorted(names.difference(self.classes))

    def _names(self, decision: Decision) -> set[str]:
        return set() if decision.label is None else set(self.task.names_in(decision.label))

    def _list_rows(self, decisions: Mapping[str, Decision]) -> Iterator[list[str]]:
        known = set(self.classes)
        for name, decision in decisions.items():
            label = "" if decision.label is None else label_text(decision.label)
            new_class = "" if self._names(decision) <= known else "yes"
            yield [name, label, self.name_action(name, decision), new_class, self._groups.get(name, "")]

    def _parse(self, table: CorrectionsTable) -> dict[str, Decision]:
        """Read the decisions of an earlier review, in the order of their lines."""
        if not set(table.columns) <= set(COLUMNS):
            raise InputError(f"{self.path} has columns of your own, which a review would lose. Move it elsewhere.")
        parser = LabelParser(self.task, self.classes)
        index = ImageIndex(self.given_labels)
        by_line = {}
        for row in sorted(table.rows, key=lambda row: not row.is_new_class):
            with table.blaming(row):
                if not row.label and row.action != DROP:
                    raise InputError("it has no label. Give it one, or delete the line.")
                image = index.find(row.path, table.folder) or find_unlisted_images([row.path], table.folder)[0]
                if image is None:
                    raise InputError(f"{row.path!r} matches no image. {index.suggest(row.path)}".strip())
                label = None if row.action == DROP else parser.parse(row.label, row.is_new_class)
            by_line[row.line] = (str(image), Decision(label))
            self._groups[str(image)] = row.group
        return dict(by_line[line] for line in sorted(by_line))

    def _read_version(self) -> tuple[int, int] | None:
        """Return the file's modification time and size, by which another program's edit is noticed."""
        if not self.path.exists():
            return None
        stat = self.path.stat()
        return stat.st_mtime_ns, stat.st_size


@contextmanager
def claiming(path: Path) -> Iterator[None]:
    """Keep a second review from writing the same table. The system holds the lock, so it ends with the process."""
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"{path.parent} is being reviewed already. Open that page, or stop that process.") from error
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Review a copy of the run folder.") from error
    try:
        yield
    finally:
        lock.release()
