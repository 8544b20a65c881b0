"""Reads a map-style torch Dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from finetune.data.listing import Listing
from finetune.data.readers.base import Reader, ReadRequest
from finetune.data.readers.filesystem import is_path
from finetune.data.readers.label_values import build_listing
from finetune.data.refs import DatasetItem, ImageRef
from finetune.errors import InputError
from finetune.utils.console import Progress


class DatasetReader(Reader):
    """Reads a Dataset of (image, label) pairs. If it has a `classes` attribute, that names the class numbers."""

    name = "dataset"
    description = "a torch Dataset"

    def matches(self, source: Any) -> bool:
        """Match any object that has a length and can be indexed, except a path or a class_path's dict."""
        if is_path(source) or isinstance(source, Mapping):
            return False
        return hasattr(source, "__getitem__") and hasattr(source, "__len__")

    def read(self, source: Any, request: ReadRequest) -> Listing:
        """List the Dataset. Every item is fetched once, for its label."""
        labels = _collect_labels(source, request.key)
        images: list[ImageRef] = []
        for index in range(len(labels)):
            images.append(DatasetItem(source, index, request.split))
        classes = getattr(source, "classes", None)
        class_names = [] if classes is None else [str(name) for name in classes]
        return build_listing(images, labels, key=request.key, task=request.task, names=class_names)


def _collect_labels(dataset: Any, key: str) -> list[Any]:
    """Return every item's label, with tensors and arrays converted to Python values."""
    if not len(dataset):
        raise InputError(f"{key}: the Dataset is empty.")
    labels = []
    with Progress(f"Listing {key}", len(dataset)) as progress:
        for index in range(len(dataset)):
            item = dataset[index]
            is_pair = isinstance(item, tuple | list) and len(item) == 2
            if not is_pair:
                raise InputError(f"{key}: a Dataset must give (image, label) pairs, but item {index} is not one.")
            labels.append(_to_python(item[1]))
            progress.advance()
    return labels


def _to_python(label: Any) -> Any:
    """Convert the tensors and arrays in a label to Python numbers and lists."""
    if isinstance(label, list | tuple | set):
        return [_to_python(item) for item in label]
    if not hasattr(label, "tolist"):
        return label
    if str(getattr(label, "dtype", "")).endswith("float32"):
        # Converting through text keeps a float32 0.1 from becoming 0.10000000149.
        return np.array(label.tolist(), np.float32).astype(str).astype(float).tolist()
    return label.tolist()
