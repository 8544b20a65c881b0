"""Reads the tags in CVAT's own export, "CVAT for images". Its ImageNet export is plain class folders."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from finetune import limits
from finetune.data import archives
from finetune.data.listing import Listing
from finetune.data.readers.base import ALL_ROWS, LabelFileReader, ReadRequest
from finetune.data.readers.names import parse_split_name
from finetune.data.readers.tagged_images import TaggedImage, choose_task, list_tagged_images
from finetune.data.readers.text import read_head
from finetune.errors import InputError, first_line


class CvatReader(LabelFileReader):
    """Reads an annotations.xml. A project's subsets become the splits if they are named like them."""

    name = "cvat"
    description = "a CVAT export"
    suffixes = (".xml",)
    uses = ("table.images",)

    def recognizes(self, path: Path) -> bool:
        return "<annotations>" in read_head(path)

    def load(self, source: Path, request: ReadRequest) -> dict[str, Listing]:
        by_subset: dict[str, list[TaggedImage]] = defaultdict(list)
        for subset, image in _parse_images(source):
            by_subset[subset].append(image)
        all_images = [image for images in by_subset.values() for image in images]
        if not any(image.tags for image in all_images):
            raise InputError(
                'no image has a tag, and shapes are not read. Export tags as "CVAT for images", or shapes as COCO.'
            )

        task = choose_task(all_images, request)
        listings = {}
        for split, images in _group_by_split(by_subset, source.parent / "images").items():
            if any(image.tags for image in images) or split == "train":
                listings[split] = list_tagged_images(images, task, source, request)
        return listings


def _group_by_split(by_subset: dict[str, list[TaggedImage]], image_folder: Path) -> dict[str, list[TaggedImage]]:
    """Assign CVAT's subsets to splits. If any is named like a split, those that are not are training data."""
    has_train = any(parse_split_name(subset) == "train" for subset in by_subset)
    default_split = "train" if has_train else ALL_ROWS
    by_split: dict[str, list[TaggedImage]] = defaultdict(list)
    for subset, images in by_subset.items():
        # A project keeps each subset's images in a folder of their own, and their names may repeat.
        if subset and archives.is_dir(image_folder / subset):
            images = [TaggedImage(f"{subset}/{image.name}", image.tags) for image in images]
        by_split[parse_split_name(subset) or default_split] += images
    if len(by_split) > 1 and ALL_ROWS in by_split:
        by_split["train"] = by_split.pop(ALL_ROWS)
    return by_split


def _parse_images(path: Path) -> Iterator[tuple[str, TaggedImage]]:
    """Yield every image's subset, name and tags, holding only one image's elements at a time."""
    depth = 0
    try:
        with archives.open_stream(path) as stream:
            for event, element in ElementTree.iterparse(stream, events=("start", "end")):
                depth += 1 if event == "start" else -1
                if depth > limits.NESTING:
                    raise InputError(f"its XML is nested more than {limits.NESTING} deep, which is the limit.")
                if event == "end" and element.tag == "image":
                    tags = {tag.get("label", "") for tag in element.findall("tag")} - {""}
                    yield element.get("subset", ""), TaggedImage(element.get("name", ""), tags)
                    element.clear()
    except InputError:
        raise
    except Exception as error:  # The parser, a codec and an archive each raise their own exceptions.
        raise InputError(f"cannot read it: {first_line(error)}. Export it again.") from error
