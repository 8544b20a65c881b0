"""Reads image-level labels from a COCO file: an image has the categories of its annotations."""

import re
from pathlib import Path
from typing import Any

from finetune.data.listing import Listing
from finetune.data.readers.base import ALL_ROWS, LabelFileReader, NoImagesError, ReadRequest
from finetune.data.readers.tables.paths import NAMED_FILE_SETTINGS
from finetune.data.readers.tagged_images import TaggedImage, choose_task, list_tagged_images
from finetune.data.readers.text import read_head, read_json
from finetune.errors import InputError

_SECTION = re.compile(r'"(info|licenses|images|annotations|categories)"\s*:')
_GEOMETRY_KEYS = ("segmentation", "bbox", "keypoints")


class CocoReader(LabelFileReader):
    """Reads COCO's detection, panoptic and classification files. Boxes and masks are ignored."""

    name = "coco"
    description = "a COCO file"
    suffixes = (".json",)
    uses = NAMED_FILE_SETTINGS

    def recognizes(self, path: Path) -> bool:
        head = read_head(path)
        return head.startswith("{") and bool(_SECTION.search(head))

    def load(self, source: Path, request: ReadRequest) -> dict[str, Listing]:
        content = read_json(source, request.settings.table.encoding, _drop_geometry)
        images = _parse_images(content)
        task = choose_task(images, request)
        return {ALL_ROWS: list_tagged_images(images, task, source, request)}


def _parse_images(content: Any) -> list[TaggedImage]:
    """Return every image of a COCO file, tagged with the categories of its annotations."""
    category_names = {}
    for category in _get_section(content, "categories"):
        category_names[_get_field(category, "id")] = _get_field(category, "name").strip()
    images = {}
    for image in _get_section(content, "images"):
        image_id = _get_field(image, "id")
        if image_id in images:
            raise InputError(f"two images have the id {image_id}, so its annotations could be for either.")
        images[image_id] = TaggedImage(_get_file_name(image), set())

    for annotation in _get_section(content, "annotations"):
        image_id = _get_field(annotation, "image_id")
        if image_id not in images:
            raise InputError(f"an annotation is for the image {image_id}, which `images` does not list.")
        for category_id in _list_category_ids(annotation):
            if category_id not in category_names:
                raise InputError(f"an annotation has the category {category_id}, which `categories` does not list.")
            images[image_id].tags.add(category_names[category_id])
    return list(images.values())


def _drop_geometry(record: dict[str, Any]) -> dict[str, Any]:
    """Drop a record's coordinates as soon as they are parsed, since they would take most of the memory."""
    for key in _GEOMETRY_KEYS:
        record.pop(key, None)
    return record


def _get_section(content: Any, name: str) -> list[Any]:
    section = content.get(name) if isinstance(content, dict) else None
    if not isinstance(section, list) or not section:
        raise NoImagesError(f"it has no `{name}`, which a COCO file with labels must have.")
    return section


def _get_field(record: Any, name: str) -> str:
    """Return a record's number or text, as text."""
    value = record.get(name) if isinstance(record, dict) else None
    if not isinstance(value, str) or not value:
        raise InputError(f"a record has no `{name}`: {str(record)[:100]}")
    return value


def _get_file_name(image: Any) -> str:
    """Return an image's file name, or its URL if it has only that, as in LVIS."""
    has_only_url = isinstance(image, dict) and "coco_url" in image and "file_name" not in image
    return _get_field(image, "coco_url" if has_only_url else "file_name")


def _list_category_ids(annotation: dict[str, Any]) -> list[str]:
    """List an annotation's categories. A panoptic annotation has one for each of its segments."""
    segments = annotation.get("segments_info")
    records = segments if isinstance(segments, list) else [annotation]
    return [_get_field(record, "category_id") for record in records]
