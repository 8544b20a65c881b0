"""Whatever a label file holds, reading it gives a result or an `InputError`."""

import io
import json
import os
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import NAMES, annotation, coco, cvat, images, png, read, write, write_parquet

from finetune import InputError
from finetune.data.dataset import ImageDataset
from finetune.data.decoding import UnreadableError, decode
from finetune.data.refs import content

FILES = ["0.png", "1.png", "2.png", "images/0.png", "1", "2", "ant/3.png", "ant/3", "bee/4"]
WORDS = [
    *NAMES,
    *["", " ", "0", "1", "-1", "1.0", "-1.0", "1,5", "1e400", "x", "True", "#N/A", "# a", "#", '"', "'", "\0", "\r"],
    *["a;b", "a|b", "a b", "[]", "[0, 1]", "[1, 5]", "['a' 'b']", '["a", ["b"]]', "[{1}]", '{"choices": [1]}', "[{}]"],
    *["path", "label", "split", "train", "test", "val", "is_valid", "confidence", "annotation_id", "annotator"],
    *[
        "file_name",
        "from_name",
        "Unlabeled",
        "../0.png",
        "/0.png",
        "~x/0.png",
        "~/",
        "//",
        "C:\\a\\0.png",
        "a.zip/0.png",
    ],
    *["http://[/0.png", "/data/local-files/?d=", "/data/upload/1/0a1b2c3d-0.png", "a" * 300 + "/0.png"],
]
KEYS = [
    *["id", "data", "image", "annotations", "result", "value", "choices", "taxonomy", "from_name", "annotation_id"],
    *["images", "categories", "name", "file_name", "image_id", "category_id", "segments_info", "label"],
]
cells = st.one_of(st.sampled_from(FILES), st.sampled_from(WORDS), st.sampled_from(WORDS), st.text(max_size=4))
json_values = st.recursive(
    st.one_of(cells, st.none(), st.booleans(), st.integers(-1, 3), st.floats()),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.sampled_from(KEYS), children, max_size=3),
    max_leaves=6,
)
tables = st.integers(1, 4).flatmap(
    lambda width: st.tuples(
        st.lists(st.lists(cells, min_size=width, max_size=width + 1), max_size=2),
        st.lists(st.tuples(st.sampled_from(FILES), *[cells] * (width - 1)), max_size=6),
    ).map(lambda parts: [*parts[0], *parts[1]])
)
settings = st.fixed_dictionaries(
    {"task": st.sampled_from(["auto", "auto", "multiclass", "multilabel", "regression"])},
    optional={
        "table": st.sampled_from(
            [{"label": 1}, {"label": [1, 2]}, {"path": 0}, {"split": 2}, {"group": 1}, {"uncertain": "skip"}]
        )
    },
)
damage = st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("any") / "set"
    images(f"{folder}/images/{{i}}.png", 3)
    images(f"{folder}/images/{{label}}/{{i}}.png", 3, 3)
    return folder


def assert_read_or_refused(source, **options):
    """What is read must be whole: one label for each image, which the task can encode."""
    with suppress(InputError):
        sources = read(source, **options)
        listings = {split: sources.listing(split) for split in ("train", "val", "test") if sources.has(split)}
        dataset = ImageDataset.from_listings(listings, sources.classes, sources.task)
        assert len(dataset.images) == len(dataset.labels) == len(dataset.named_groups) > 0
        for image in dataset.images[:3]:
            with suppress(UnreadableError):
                decode(content(image), None)


def with_one_value_replaced(value, draw):
    if not isinstance(value, list | dict) or not value or draw(st.integers(0, 6)) == 0:
        return draw(json_values)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = with_one_value_replaced(value[key], draw)
    return value


def damaged(data, changes):
    data = bytearray(data)
    for position, byte in changes:
        data[int(position * len(data))] = byte
    return bytes(data)


@given(
    table=tables,
    name=st.sampled_from(["a.csv", "a.txt", "_classes.csv", "metadata.csv"]),
    separator=st.sampled_from([",", ";", "\t", " ", "  "]),
    options=settings,
)
def test_delimited_text_and_lists(folder, table, name, separator, options):
    text = "\n".join(separator.join(row) for row in table)
    assert_read_or_refused(write(folder / name, text.encode(errors="replace")), **options)


@given(data=st.binary(max_size=40), name=st.sampled_from(["b.csv", "b.txt", "b.json", "b.jsonl", "b.xml", "b.zip"]))
def test_any_bytes(folder, data, name):
    assert_read_or_refused(write(folder / name, data))


@given(records=st.lists(st.tuples(st.sampled_from(FILES), json_values), max_size=4), options=settings)
def test_json_lines(folder, records, options):
    lines = [json.dumps({"file": name, "label": label}) for name, label in records]
    assert_read_or_refused(write(folder / "c.jsonl", lines), **options)


@given(data=st.data(), form=st.sampled_from(["coco", "json", "json-min"]), options=settings)
def test_json_exports(folder, data, form, options):
    names = FILES[:3]
    documents = {
        "coco": coco(names, [[name] for name in NAMES]),
        "json": [{"data": {"image": name}, "annotations": [annotation(name)]} for name in names],
        "json-min": [{"image": name, "choice": {"choices": [name]}, "annotation_id": 1} for name in names],
    }
    document = with_one_value_replaced(json.loads(json.dumps(documents[form])), data.draw)
    assert_read_or_refused(write(folder / "d.json", json.dumps(document)), **options)


@given(entries=st.lists(st.tuples(st.sampled_from(FILES) | cells, cells, st.lists(cells, max_size=2)), max_size=4))
def test_cvat(folder, entries):
    assert_read_or_refused(write(folder / "e.xml", "\n".join(cvat(entries)).encode(errors="replace")))


@pytest.fixture(scope="module")
def binary_files(folder):
    workbook = openpyxl.Workbook()
    for row in zip(FILES, NAMES, strict=False):
        workbook.active.append(row)
    workbook.save(folder / "whole.xlsx")
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("train.csv", "file,label\n0.png,ant\n1.png,bee\n" + "\n" * 2000)
        file.writestr("images/0.png", png()[:40])
        file.writestr("images/1.png", png()[:40])
    parquet = write_parquet(folder / "whole.parquet", 3)
    return {
        "f.xlsx": (folder / "whole.xlsx").read_bytes(),
        "f.zip": archive.getvalue(),
        "f.parquet": parquet.read_bytes(),
    }


@given(name=st.sampled_from(["f.xlsx", "f.zip", "f.parquet"]), changes=damage)
def test_damaged_binary_files(folder, binary_files, name, changes):
    assert_read_or_refused(write(folder / name, damaged(binary_files[name], changes)))


FOLDER_NAMES = ["ant", "bee", "train", "test", "valid", "images", "annotations", "meta", "no_label"]
FILE_NAMES = ["0.png", "1.png", "a_2.png", "train.csv", "test.txt", "metadata.csv", "_classes.csv", "labels.json"]


@given(
    paths=st.lists(
        st.tuples(st.lists(st.sampled_from(FOLDER_NAMES), max_size=3), st.sampled_from(FILE_NAMES)), max_size=8
    ),
    options=st.sampled_from([{}, {}, {"format": "folders"}, {"format": "table"}, {"label_pattern": r"(\w)_"}]),
)
def test_any_tree_of_folders(folder, paths, options):
    root = folder.parent / "trees" / "tree"
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)
    for folders, name in paths:
        write(Path(root, *folders, name), png() if name.endswith(".png") else "file_name,label\n0.png,ant\n1.png,bee\n")
    assert_read_or_refused(os.fspath(root), **options)
