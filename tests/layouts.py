"""Helpers that write small data sets in the layouts of publishers and labelling tools, and read them back."""

import io
import json
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from finetune.config.data import DataConfig
from finetune.data.sources import Sources

NAMES = ["ant", "bee", "fly"]
LABELS = NAMES * 8
EIGHT_EACH = dict.fromkeys(NAMES, 8)


@cache
def png(number=0):
    """A picture whose colour gives away `number % 3`."""
    pixels = np.random.default_rng(number).integers(0, 100, (16, 16, 3), dtype=np.uint8)
    pixels[..., number % 3] += 150
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def write(path, content, encoding="utf-8"):
    """Write bytes, a text, lines of text, or anything else as JSON."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".json" and not isinstance(content, str | bytes):
        content = json.dumps(content)
    if not isinstance(content, str | bytes):
        content = "\n".join(content) + "\n"
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return path


def images(pattern, count=24, first=0):
    """Write images at `pattern`, in which {i} is a number and {label} its class. Return the paths."""
    paths = [pattern.format(i=i, label=NAMES[i % 3]) for i in range(first, first + count)]
    for i, path in enumerate(paths, start=first):
        write(path, png(i))
    return paths


def rows(header, pattern, count=24, first=0):
    lines = [pattern.format(i=i, label=NAMES[i % 3], number=i % 3) for i in range(first, first + count)]
    return [header, *lines] if header else lines


def labelled(labels, header="path,label", encoding="utf-8"):
    """Write set/labels.csv with these cells, and an image for each row."""
    images("set/images/{i}.png", len(labels))
    return write("set/labels.csv", [header, *(f"images/{i}.png,{label}" for i, label in enumerate(labels))], encoding)


def zipped(folder, prefix=""):
    with zipfile.ZipFile(f"{folder}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(Path(folder).rglob("*.*")):
            archive.write(path, prefix + path.relative_to(folder).as_posix())
    return f"{folder}.zip"


def read(train="set", **settings):
    config = DataConfig(train, **settings)
    config.validate()
    return Sources(config)


def counts(sources, split="train"):
    found = sources.listing(split).class_counts
    return {name: found[name] for name in sources.classes}


def sizes(sources):
    return {split: len(sources.listing(split).images) for split in ("train", "val", "test") if sources.has(split)}


def labels_by_name(sources, split="train"):
    listing = sources.listing(split)
    return {Path(str(image)).name: label for image, label in zip(listing.images, listing.labels, strict=True)}


def skipped(sources, split="train"):
    return {reason: len(entries) for reason, entries in sources.listing(split).skipped.items() if entries}


def write_parquet(path, count=24, first=0, labels=None, feature=None, **columns):
    """Write the Hub's form of Parquet, in row groups of five."""
    import pyarrow
    import pyarrow.parquet

    numbers = range(first, first + count)
    cells = [{"bytes": png(i), "path": f"{i}.png"} for i in numbers]
    table = pyarrow.table({"image": cells, "label": labels or [i % 3 for i in numbers], **columns})
    features = {"image": {"_type": "Image"}, "label": feature or {"names": NAMES, "_type": "ClassLabel"}}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, write(path, b""), row_group_size=5)
    return path


def coco(names, labels):
    """`labels` has each image's class names, with one for every object."""
    categories = [{"id": 0, "name": "insects"}, *({"id": i + 1, "name": name} for i, name in enumerate(NAMES))]
    annotations = []
    for i, objects in enumerate(labels):
        annotations += [{"image_id": i, "category_id": NAMES.index(name) + 1, "bbox": [0, 0, 1, 1]} for name in objects]
    listed = [{"id": i, "file_name": name} for i, name in enumerate(names)]
    return {"info": {}, "images": listed, "annotations": annotations, "categories": categories}


def cvat(entries):
    """`entries` has each image's name, subset and tags."""
    lines = ['<?xml version="1.0" encoding="utf-8"?>', "<annotations><version>1.1</version><meta/>"]
    for name, subset, tags in entries:
        tag_elements = "".join(f'<tag label="{tag}" source="manual"></tag>' for tag in tags)
        lines.append(f'<image name="{name}" subset="{subset}"><box label="leg"/>{tag_elements}</image>')
    return [*lines, "</annotations>"]


def annotation(*choices, **more):
    result = {"id": "r", "from_name": "choice", "to_name": "image", "type": "choices", "value": {"choices": choices}}
    return {"result": [result] if choices else [], **more}
