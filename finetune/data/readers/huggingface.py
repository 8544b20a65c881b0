"""Reads the forms of a Hugging Face data set: a metadata file beside images, Parquet files, and a `Dataset` object."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from finetune.data import archives, parquet_images
from finetune.data.listing import Listing
from finetune.data.readers.base import ALL_ROWS, ReadRequest
from finetune.data.readers.names import parse_split_name
from finetune.data.readers.tables.detection import build_table
from finetune.data.readers.tables.formats import PARQUET_SUFFIXES, iterate_parquet_rows, reading_errors
from finetune.data.readers.tables.reader import COLUMN_SETTINGS, TableReader
from finetune.data.readers.tables.table import Table
from finetune.data.readers.text import check_table_size, read_head
from finetune.data.refs import DatasetItem, ImageRef, ParquetItem
from finetune.errors import InputError, join_names
from finetune.tasks import MULTICLASS
from finetune.utils.console import note, warn

_IMAGE_COLUMN_NAME = re.compile(r"(image|img|jpe?g|png|picture|photo)s?([_.]?(bytes|data|content))?|bytes|content")
_LARGE_ROW_GROUP_BYTES = parquet_images.MEMORY_BYTES // 2


class MetadataReader(TableReader):
    """Reads the metadata file of an image folder, whose `file_name` column is relative to the file's folder."""

    name = "imagefolder"
    description = "a Hugging Face metadata file"

    def recognizes(self, path: Path) -> bool:
        if path.stem != "metadata":
            return False
        return path.suffix in PARQUET_SUFFIXES or "file_name" in read_head(path).partition("\n")[0]

    def load(self, source: Any, request: ReadRequest) -> dict[str, Listing]:
        """Read a metadata file. If it covers the folders of several splits, divide its rows among those."""
        listings = super().load(source, request)
        if ALL_ROWS not in listings or request.settings.table.split is False:
            return listings
        return _split_by_top_folder(listings[ALL_ROWS], source.parent) or listings


class _EmbeddedImagesReader(TableReader):
    """The base of the readers of a table that holds its images. The other columns are read as in any table."""

    uses = COLUMN_SETTINGS

    def list_rows(
        self,
        table_name: str,
        image_column: str,
        images: Sequence[ImageRef],
        names: list[str],
        rows: Iterable[Sequence[Any]],
        features: Mapping[str, Any],
        request: ReadRequest,
    ) -> dict[str, Listing]:
        """List the images with their labels. `names` and `rows` hold the table's other columns.

        `features` describes the columns as `datasets.Features.to_dict` does.
        """
        if not names or not images:
            raise InputError("it has no rows, or no column besides the images.")
        is_regression = request.task is not None and not request.task.is_classification
        class_names = {} if is_regression else _find_class_names(features)
        named_rows = _name_classes(rows, [class_names.get(name) for name in names])
        # A table must have a column of paths, so the image column's name fills its cells.
        table_rows = ((image_column, *row) for row in named_rows)
        table = build_table([image_column, *names], table_rows)
        request = _prefer_class_column(table, class_names, features, request)
        candidates = ([image] for image in images)
        return self.list_table(table, table_name, candidates, where="", request=request)


class ParquetReader(_EmbeddedImagesReader):
    """Reads a Parquet file with the images inside, and the class names in its metadata."""

    name = "parquet"
    description = "Parquet with embedded images"
    suffixes = PARQUET_SUFFIXES

    def recognizes(self, path: Path) -> bool:
        import pyarrow.parquet

        try:
            with archives.open_stream(path) as stream:
                return bool(_list_image_columns(pyarrow.parquet.read_schema(stream)))
        except Exception:  # The table reader will say what is wrong with it.
            return False

    def load(self, source: Any, request: ReadRequest) -> dict[str, Listing]:
        import pyarrow.parquet

        with reading_errors(), archives.open_stream(source) as stream:
            file = pyarrow.parquet.ParquetFile(stream)
            schema = file.schema_arrow
            check_table_size(file.metadata.num_rows, len(schema.names))
            image_columns = _list_image_columns(schema)
            image_column = _choose_image_column(image_columns, request)
            images = _list_parquet_items(source, image_column, file.metadata)
            features = _parse_features(schema)
            names = [name for name in schema.names if name not in image_columns]
            rows = iterate_parquet_rows(file, names)
            return self.list_rows(source.name, image_column, images, names, rows, features, request)


class HubDatasetReader(_EmbeddedImagesReader):
    """Reads a `datasets.Dataset`, or the splits of a `DatasetDict`."""

    name = "datasets"
    description = "a Hugging Face Dataset"

    def accepts(self, source: Any) -> bool:
        datasets = sys.modules.get("datasets")  # Whoever has such an object has imported the library.
        # A user's own module may be named datasets too, and lack these classes.
        dataset_class = getattr(datasets, "Dataset", None)
        dict_class = getattr(datasets, "DatasetDict", None)
        if dataset_class is None or dict_class is None:
            return False
        return isinstance(source, (dataset_class, dict_class))

    def find_splits(self, source: Any, request: ReadRequest) -> dict[str, Any]:
        if not isinstance(source, Mapping):
            return super().find_splits(source, request)
        splits: dict[str, Any] = {}
        for name, dataset in source.items():
            split = parse_split_name(name)
            if split is None or split in splits:
                note(f"The DatasetDict's {name!r} split is not used.")
            else:
                splits[split] = dataset
        if request.split not in splits:
            raise InputError(f"{request.key}: the DatasetDict has only {join_names(source)}. Give one of those.")
        return splits

    def load(self, source: Any, request: ReadRequest) -> dict[str, Listing]:
        import datasets

        if source.format["type"] == "custom":
            warn(f"{request.key}: the Dataset's transform is not applied. To augment images, use data.augment.")
        dataset = source.with_format(None)
        features = dataset.features.to_dict()
        image_columns = [name for name, feature in dataset.features.items() if isinstance(feature, datasets.Image)]
        image_column = _choose_image_column(image_columns, request)
        encoded = dataset.select_columns([image_column]).cast_column(image_column, datasets.Image(decode=False))
        files = HubDataset(encoded, image_column)
        images: list[ImageRef] = [DatasetItem(files, index, request.split) for index in range(len(dataset))]

        names = [name for name in dataset.column_names if name not in image_columns]
        batches = dataset.select_columns(names).with_format("arrow").iter(batch_size=10_000)
        rows = chain.from_iterable(zip(*batch.to_pydict().values(), strict=True) for batch in batches)
        return self.list_rows("the Dataset", image_column, images, names, rows, features, request)


class HubDataset:
    """Wraps a Dataset to give its images undecoded, so that they go through the same decoder as files do."""

    def __init__(self, dataset: Any, column: str) -> None:
        self.dataset = dataset
        self.column = column

    def __getitem__(self, index: int) -> tuple[bytes | str]:
        cell = self.dataset[index][self.column]
        return (parquet_images.unpack_image(cell, Path()),)  # `DatasetItem` takes the image from a tuple.


def list_embedded_images(path: Path) -> list[ImageRef]:
    """List the images of a Parquet file without their labels, for prediction."""
    import pyarrow.parquet

    with reading_errors(), archives.open_stream(path) as stream:
        file = pyarrow.parquet.ParquetFile(stream)
        images = []
        for column in _list_image_columns(file.schema_arrow):
            images += _list_parquet_items(path, column, file.metadata)
        return images


def _split_by_top_folder(listing: Listing, root: Path) -> dict[str, Listing]:
    """Divide a listing by the folders in `root`. Return {} unless each is a different split, and one is train."""
    prefix = os.fspath(root) + os.sep
    rows_by_folder: dict[str, list[int]] = {}
    for row, image in enumerate(listing.images):
        top_folder = str(image).removeprefix(prefix).partition(os.sep)[0]
        rows_by_folder.setdefault(top_folder, []).append(row)
    rows_by_split = {}
    for folder, rows in rows_by_folder.items():
        split = parse_split_name(folder)
        if split is None or split in rows_by_split:
            return {}
        rows_by_split[split] = rows
    if "train" not in rows_by_split:
        return {}
    return {split: listing.only(rows, keep_skipped=split == "train") for split, rows in rows_by_split.items()}


def _list_image_columns(schema: Any) -> list[str]:
    """Return the columns of a Parquet file that hold images: Hugging Face's structs, or plain bytes."""
    import pyarrow

    names = []
    for field in schema:
        if pyarrow.types.is_struct(field.type):
            holds_images = {"bytes", "path"} == {child.name for child in field.type}
        else:
            is_binary = pyarrow.types.is_binary(field.type) or pyarrow.types.is_large_binary(field.type)
            holds_images = is_binary and bool(_IMAGE_COLUMN_NAME.fullmatch(field.name.lower()))
        if holds_images:
            names.append(field.name)
    return names


def _choose_image_column(names: list[str], request: ReadRequest) -> str:
    """Return the image column that `data.table.path` names, or else the only one."""
    wanted = request.settings.table.path
    if not names:
        raise InputError("it has no column of images. In a Dataset, cast the column of paths to datasets.Image().")
    if wanted is None and len(names) == 1:
        return names[0]
    if wanted in names:
        return str(wanted)
    raise InputError(
        f"its embedded images are in {join_names(map(repr, names))}. Set data.table.path to the column to train on.\n"
        "To read image files that a column names instead, set data.format: table."
    )


def _list_parquet_items(path: Path, column: str, metadata: Any) -> list[ImageRef]:
    """List the cells of an image column from the file's metadata alone, and warn of large row groups."""
    items: list[ImageRef] = []
    text_path = os.fspath(path)
    largest_bytes = 0
    for group in range(metadata.num_row_groups):
        group_metadata = metadata.row_group(group)
        largest_bytes = max(largest_bytes, group_metadata.total_byte_size)
        items += [ParquetItem(text_path, column, group, row) for row in range(group_metadata.num_rows)]
    if largest_bytes > _LARGE_ROW_GROUP_BYTES:
        warn(
            f"{path.name} has very large row groups, and a whole group is loaded to read one image. "
            "If that is slow or fills the memory, write the file again with row_group_size=100.",
        )
    return items


def _parse_features(schema: Any) -> dict[str, Any]:
    """Return the descriptions of the columns that Hugging Face stores in a Parquet file, or {} if there are none."""
    metadata = schema.metadata or {}
    description = json.loads(metadata.get(b"huggingface", "{}"))
    return description.get("info", {}).get("features", {})


def _find_class_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the names of the classes for every column that is a ClassLabel, or a list of those."""
    class_names = {}
    for column, feature in features.items():
        # The library has written a list of labels as [label], as a Sequence, and as a List.
        if isinstance(feature, list) and feature:
            feature = feature[0]
        if isinstance(feature, dict):
            feature = feature.get("feature", feature)
        if _is_class_label(feature):
            class_names[column] = feature["names"]
    return class_names


def _is_class_label(feature: Any) -> bool:
    """Return whether a column's description is that of a `datasets.ClassLabel`."""
    return isinstance(feature, dict) and feature.get("_type") == "ClassLabel"


def _name_classes(rows: Iterable[Sequence[Any]], names_by_column: list[list[str] | None]) -> Iterator[list[Any]]:
    """Replace class numbers with their names. The number -1 means that an image has no label."""

    def get_name(value: Any, names: list[str]) -> Any:
        if isinstance(value, list):
            return [get_name(item, names) for item in value]
        if value is None or value == -1:
            return None
        if not isinstance(value, int) or not 0 <= value < len(names):
            raise InputError(f"it has a label {value!r}, but only {len(names)} class names.")
        return names[value]

    for row in rows:
        pairs = zip(row, names_by_column, strict=True)
        yield [value if names is None else get_name(value, names) for value, names in pairs]


def _prefer_class_column(
    table: Table, class_names: dict[str, list[str]], features: Mapping[str, Any], request: ReadRequest
) -> ReadRequest:
    """Return a request that takes the labels from the only ClassLabel column, unless `data.table.label` is set.

    A ClassLabel column makes the task multi-class, so that a name such as "ant; worker" is not split into two labels.
    """
    label = request.settings.table.label
    if label is None and len(class_names) > 1:
        raise InputError(f"the columns {join_names(class_names)} all hold classes. Set data.table.label to one.")
    if label is None and class_names:
        label = next(iter(class_names))
    if label is None or isinstance(label, list):
        return request
    name = table.names[table.find_column(label, "label")]
    if request.task is None and _is_class_label(features.get(name)):
        request = replace(request, task=MULTICLASS)
    return request.with_label_columns(label)
