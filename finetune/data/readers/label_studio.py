"""Reads Label Studio's JSON, JSON-MIN and CSV exports.

In Label Studio's terms, a task is one image, a control is one input of the labelling form, such as `choice`, and a
region is a box or another shape. JSON-MIN and CSV are tables with a row for every annotation, and a column for every
control. The full JSON is brought into that form first, so the settings of `data.table` apply to all three.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from finetune.data.listing import Listing
from finetune.data.readers.base import NoImagesError, ReadRequest
from finetune.data.readers.tables.formats import RawTable, parse_records
from finetune.data.readers.tables.parsed_labels import Labels
from finetune.data.readers.tables.paths import PathResolver
from finetune.data.readers.tables.reader import TableReader
from finetune.data.readers.tables.table import Table
from finetune.data.readers.text import parse_json, read_head, read_json
from finetune.data.refs import ImageRef
from finetune.errors import InputError
from finetune.tasks import MULTILABEL

_BOOKKEEPING_COLUMNS = ("id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement")
_JSON_MARK = re.compile(r'"(annotations|completions|annotation_id)"\s*:|data\\?/(upload|local-files)')
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_LINES_BEFORE_HEADER = 10
_LABEL_KEYS = ("choices", "taxonomy", "number", "rating")  # where each kind of control keeps its value
_CONTROL_MARK = "from_name"  # an extra key of a record, whose value lists the record's controls


class LabelStudioReader(TableReader):
    """Reads the choices, taxonomies, numbers and ratings that were given to whole images."""

    name = "label_studio"
    description = "a Label Studio export"
    suffixes = (".json", ".csv", ".tsv")

    def recognizes(self, path: Path) -> bool:
        head = read_head(path)
        if path.suffix.lower() == ".json":
            return head.startswith("[") and bool(_JSON_MARK.search(head))
        first_lines = head.lower().splitlines()[:_LINES_BEFORE_HEADER]
        return any("annotation_id" in line and "annotator" in line for line in first_lines)

    def make_resolver(self, path: Path | None, image_folder: str | None) -> PathResolver:
        return _UrlResolver(path, image_folder)

    def parse(self, source: Any, request: ReadRequest) -> list[RawTable]:
        if source.suffix.lower() != ".json":
            return super().parse(source, request)
        tasks = read_json(source, request.settings.table.encoding)
        if not isinstance(tasks, list) or not all(isinstance(task, dict) for task in tasks):
            raise NoImagesError("it is not a list of Label Studio's tasks.")
        records: list[dict[str, Any]] = []
        for task in tasks:
            if isinstance(task.get("data"), dict):
                records += _flatten_task(task)
            else:
                records.append({name: _to_cell(value) for name, value in task.items()})
        return [parse_records(records)]

    def find_labels(self, table: Table, request: ReadRequest, reserved: Collection[int | None]) -> Labels:
        """Convert Label Studio's JSON cells to plain labels, and then find the label column as in any table."""
        _convert_json_cells(table)
        table.has_explicit_lists = True
        labels = super().find_labels(table, request, [*reserved, *_find_other_columns(table)])

        # An empty cell means "none of the classes" only if somebody has looked at the image.
        if labels.task is MULTILABEL and "annotation_id" in table.names:
            annotation_ids = table.columns[table.names.index("annotation_id")]
            pairs = zip(labels.values, annotation_ids, strict=True)
            labels.values = [label if annotation_id else None for label, annotation_id in pairs]
        labels.has_label_name = True
        return labels

    def resolve_repeats(self, listing: Listing, table_name: str) -> Listing:
        """Keep one row for each image, and skip an image whose annotations disagree."""
        rows_by_image: dict[ImageRef, list[int]] = defaultdict(list)
        for row, image in enumerate(listing.images):
            rows_by_image[image].append(row)
        kept = []
        for image, rows in rows_by_image.items():
            if len({listing.labels[row] for row in rows}) == 1:
                kept.append(rows[0])
            else:
                listing.skip("no_label", str(image), f"its {len(rows)} annotations in {table_name} disagree")
        return listing.only(kept)


class _UrlResolver(PathResolver):
    """Finds the files behind the URLs at which Label Studio serves them."""

    def to_path(self, cell: str) -> str:
        if "/data/local-files" in cell:
            # The path starts at a folder of the server's, which is not known here.
            paths = parse_qs(cell.partition("?")[2].replace("+", "%2B")).get("d", [""])
            return "/" + paths[0].lstrip("/")
        if re.search(r"(^|/)upload/", cell):
            return unquote(cell.rpartition("/")[2])
        if re.match(r"https?://[^\[\]]*$", cell):
            return unquote(urlsplit(cell).path)
        return super().to_path(cell)

    def find_in_folders(self, name: str, folders: tuple[str, ...]) -> list[str]:
        """Look for the name as it is, and then without the random prefix that an upload gets."""
        return super().find_in_folders(name, folders) or super().find_in_folders(_UPLOAD_PREFIX.sub("", name), folders)

    def normalize_name(self, name: str) -> str:
        """Normalize a name as Label Studio does on upload: spaces become underscores, and punctuation is dropped."""
        name = super().normalize_name(name).replace(" ", "_")
        return re.sub(r"[^-\w.]", "", name)


def _flatten_task(task: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a record for each annotation of a task, or one with no labels. A model's predictions are not labels."""
    data = {name: _to_cell(value) for name, value in task["data"].items()}
    annotations = []
    for annotation in _list_objects(task.get("annotations", task.get("completions"))):
        if not annotation.get("was_cancelled") and not annotation.get("skipped"):
            annotations.append(annotation)
    if not annotations:
        yield data | {"annotation_id": None}
    ground_truth = [annotation for annotation in annotations if annotation.get("ground_truth")]
    for number, annotation in enumerate(ground_truth or annotations, start=1):
        labels = _collect_image_labels(annotation)
        yield data | labels | {"annotation_id": number, _CONTROL_MARK: list(labels)}


def _collect_image_labels(annotation: dict[str, Any]) -> dict[str, str]:
    """Return the label that each control gives to the whole image in an annotation."""
    results = _list_objects(annotation.get("result"))
    # A choice that shares its id with a box or another region is about that region.
    region_ids = [result.get("id") for result in results if "original_width" in result and not _get_label(result)]
    labels = {}
    for result in results:
        label = _get_label(result)
        is_about_region = result.get("id") and result["id"] in region_ids
        if label and not is_about_region:
            labels[str(result.get("from_name"))] = label
    return labels


def _list_objects(value: Any) -> list[dict[str, Any]]:
    """Return the objects in a JSON list, or [] if the value is not a list."""
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def _get_label(result: dict[str, Any]) -> str:
    """Return the label in one of an annotation's results, or "" if it has none."""
    value = result.get("value")
    return _format_label(value) if isinstance(value, dict) else ""


def _format_label(value: dict[str, Any]) -> str:
    """Write a control's value as a cell: one name or number, a JSON list of names, or nothing if it is a region."""
    label = next((value[key] for key in _LABEL_KEYS if key in value), None)
    if not isinstance(label, list):
        return label if isinstance(label, str) else ""
    # A taxonomy's labels, and nested choices, are paths through a tree.
    names = ["/".join(map(str, item)) if isinstance(item, list) else str(item) for item in label]
    if len(names) > 1:
        return json.dumps(names, ensure_ascii=False)
    return names[0] if names else ""


def _to_cell(value: Any) -> Any:
    """Convert a control's value as JSON-MIN holds it. Anything else is returned as it is."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        value = value[0]
    if isinstance(value, dict):
        return _format_label(value)
    if _list_objects(value):
        return ""  # These are regions.
    return value


def _convert_json_cells(table: Table) -> None:
    """Replace the table's cells that hold JSON objects with plain labels."""
    for column, cells in enumerate(table.columns):
        converted = {cell: _convert_cell(cell) for cell in set(cells) if cell.startswith(("{", "[{"))}
        if converted:
            table.columns[column] = [converted.get(cell, cell) for cell in cells]


def _convert_cell(cell: str) -> str:
    """Convert a control's value as a CSV file holds it, which is as JSON unless it is a single choice."""
    try:
        return str(_to_cell(parse_json(cell)))
    except json.JSONDecodeError:
        return cell


def _find_other_columns(table: Table) -> list[int]:
    """Return the columns that hold no labels: Label Studio's own, and the tasks' data if the file tells them apart."""
    if _CONTROL_MARK not in table.names:
        return [column for column, name in enumerate(table.names) if name.lower() in _BOOKKEEPING_COLUMNS]
    controls = set()
    for cell in set(table.columns[table.names.index(_CONTROL_MARK)]):
        controls.update(re.findall(r'"([^"]*)"', cell))
    if not controls:
        raise InputError("no image has a choice, and regions are not read. For boxes, export it as COCO.")
    return [column for column, name in enumerate(table.names) if name not in controls]
