"""Builds a listing from labels that are Python values, as a torch Dataset or a shard's JSON gives them."""

from typing import Any

import numpy as np

from finetune.data.listing import Listing
from finetune.data.refs import ImageRef
from finetune.errors import InputError
from finetune.tasks import MULTICLASS, MULTILABEL, Task


def build_listing(
    images: list[ImageRef],
    labels: list[Any],
    *,
    key: str,
    task: Task | None,
    names: list[str] | None = None,
) -> Listing:
    """Convert raw labels to the form that the task uses, and return them with their images.

    Args:
        images: The images.
        labels: For every image, a class name or number, a list of those, a row of 0s and 1s, or regression targets.
        key: The setting that error messages name.
        task: The task, or None to infer it from the labels.
        names: The names of the class numbers, or of a row's columns, if the source has any.
    """
    names = names or []
    rows = [_to_list(label) for label in labels]
    if task is None:
        task = _infer_task(rows)
    if task.is_single_label:
        class_names = _parse_single_labels(images, rows, names, key)
        return Listing(images, class_names, task)

    matrix = _to_matrix(rows)
    if task.is_classification and not _is_multi_hot(matrix):
        label_sets = _parse_label_sets(rows, names, key)
        return Listing(images, label_sets, task)
    if matrix is None or not (np.abs(matrix) < np.finfo(np.float32).max).all():
        raise InputError(f"{key}: for regression, each label must be a finite number, or a row of equally many.")

    columns = _name_columns(matrix.shape[1], names, task)
    decoded = [task.decode(row, columns) for row in matrix]
    return Listing(images, decoded, task, columns)


def _infer_task(rows: list[list[Any]]) -> Task:
    """Return multi-class if every image has exactly one label, and multi-label otherwise."""
    if all(len(row) == 1 for row in rows):
        return MULTICLASS
    return MULTILABEL


def _name_columns(column_count: int, names: list[str], task: Task) -> list[str]:
    """Return `names` if there is one for each column, or else number the columns. A lone target is called value."""
    if len(names) != column_count:
        names = [str(index) for index in range(column_count)]
    if not task.is_classification and names == ["0"]:
        return ["value"]
    return names


def _is_multi_hot(matrix: np.ndarray | None) -> bool:
    """Return whether the labels are rows of 0s and 1s."""
    if matrix is None:
        return False
    is_binary = np.isin(matrix, (0, 1))
    return bool(is_binary.all())


def _to_list(label: Any) -> list[Any]:
    if isinstance(label, list | tuple | set):
        return list(label)
    return [label]


def _to_matrix(rows: list[list[Any]]) -> np.ndarray | None:
    """Return the rows as a float matrix, or None if they are not numbers or differ in length."""
    try:
        matrix = np.array(rows, dtype=np.float64)
        return matrix.reshape(len(rows), -1)
    except (ValueError, TypeError):
        return None


def _get_class_name(value: Any, names: list[str], key: str) -> str:
    """Return the name of a class number if there are names, and otherwise the value as text."""
    if not names or not isinstance(value, int):
        return str(value)
    if not 0 <= value < len(names):
        raise InputError(
            f"{key}: there is a label {value}, but `classes` has {len(names)} names. "
            f"Number the classes from 0 to {len(names) - 1}, or add the missing names."
        )
    return names[value]


def _parse_single_labels(
    images: list[ImageRef],
    rows: list[list[Any]],
    names: list[str],
    key: str,
) -> list[str]:
    """Return one class name for every image."""
    for image, row in zip(images, rows, strict=True):
        if len(row) != 1:
            raise InputError(f"{key}: {image} does not have one label. Set data.task: multilabel or regression.")
    return [_get_class_name(row[0], names, key) for row in rows]


def _parse_label_sets(rows: list[list[Any]], names: list[str], key: str) -> list[tuple[str, ...]]:
    """Return the sorted class names of every image."""
    for row in rows:
        if any(isinstance(value, float) for value in row):
            raise InputError(f"{key}: the labels are rows of numbers, not 0s and 1s. Set data.task: regression.")
    labels = []
    for row in rows:
        class_names = {_get_class_name(value, names, key) for value in row}
        labels.append(tuple(sorted(class_names)))
    return labels
