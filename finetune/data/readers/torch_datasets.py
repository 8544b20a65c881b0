"""Listing a torch Dataset."""

from typing import Any

import numpy as np

from finetune.data.listing import Listing
from finetune.data.refs import DatasetItem
from finetune.errors import InputError
from finetune.tasks import MULTICLASS, MULTILABEL, REGRESSION, Task
from finetune.utils.console import Progress


def read_dataset(dataset: Any, key: str, task: Task | None) -> Listing:
    """A label is a class name or number, a list of names, a row of 0s and 1s, or the numbers to predict."""
    if not len(dataset):
        raise InputError(f"{key}: the Dataset is empty.")
    labels = []
    with Progress(f"Listing {key}", len(dataset)) as progress:
        for index in range(len(dataset)):
            item = dataset[index]
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise InputError(f"{key}: a Dataset must give (image, label) pairs, but item {index} is not one.")
            labels.append(item[1].tolist() if hasattr(item[1], "tolist") else item[1])
            progress.advance()
    names = [str(name) for name in getattr(dataset, "classes", [])]
    return from_values(
        [DatasetItem(dataset, index, key.removeprefix("data.")) for index in range(len(labels))],
        labels,
        names,
        key,
        task,
    )


def from_values(images: list[Any], labels: list[Any], names: list[str], key: str, task: Task | None) -> Listing:
    """A listing from labels that are Python values. `names` stand for class numbers or columns."""
    rows = [list(label) if isinstance(label, list | tuple | set) else [label] for label in labels]
    task = task or (MULTICLASS if all(len(row) == 1 for row in rows) else MULTILABEL)

    def named(value: Any) -> str:
        if names and isinstance(value, int) and not 0 <= value < len(names):
            raise InputError(f"{key}: there is a label {value}, but `classes` has {len(names)} names.")
        return names[value] if names and isinstance(value, int) else str(value)

    if task is MULTICLASS:
        if several := next((str(image) for image, row in zip(images, rows, strict=True) if len(row) != 1), None):
            raise InputError(f"{key}: {several} does not have one label. Set data.task: multilabel or regression.")
        return Listing(images, [named(row[0]) for row in rows])
    table = _as_table(rows)
    if task is MULTILABEL and (table is None or not np.isin(table, (0, 1)).all()):
        if any(isinstance(value, float) for row in rows for value in row):
            raise InputError(f"{key}: the labels are rows of numbers, not 0s and 1s. Set data.task: regression.")
        return Listing(images, [tuple(sorted(set(map(named, row)))) for row in rows], task)
    if table is None or not np.isfinite(table).all():
        raise InputError(f"{key}: for regression, each label must be a finite number, or a row of equally many.")
    columns = names if len(names) == table.shape[1] else [str(at) for at in range(table.shape[1])]
    if task is REGRESSION and columns == ["0"]:
        columns = ["value"]
    return Listing(images, [task.decode(row, columns) for row in table], task, columns)


def _as_table(rows: list[list[Any]]) -> np.ndarray | None:
    try:
        return np.array(rows, dtype=np.float32).reshape(len(rows), -1)
    except (ValueError, TypeError):
        return None
