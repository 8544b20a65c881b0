"""Every layout gives the same images and labels, from its root and from a zip of that."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from kit import TINY, summary
from kit import rows as csv_rows
from layouts import (
    LABELS,
    NAMES,
    annotation,
    coco,
    cvat,
    images,
    png,
    read,
    rows,
    sizes,
    write,
    write_parquet,
    zipped,
)
from safetensors.torch import load_file

import finetune
from finetune.data import archives
from finetune.data.refs import content

SPLITS = {"train": (24, 0), "valid": (6, 30), "test": (3, 60)}
ALL_THREE = {"train": 24, "val": 6, "test": 3}
LAYOUTS = {}


def layout(expected=None, **settings):
    def register(function):
        LAYOUTS[function.__name__] = (function, expected or {"train": 24}, settings)
        return function

    return register


@layout(ALL_THREE)
def class_folders():
    for split, numbers in SPLITS.items():
        images(f"set/{split}/{{label}}/{{i}}.png", *numbers)
    write("set/README.txt", "Photos of insects, in three splits")


@layout()
def kaggle():
    images("set/train_images/{i}.png")
    images("set/test_images/{i}.png", 3)
    write("set/train_tfrecords/0.tfrec", "x")
    write("set/train.csv", rows("image_id,label", "{i},{label}"))
    write("set/test.csv", rows("image_id,width", "{i},16", 3))
    write("set/sample_submission.csv", rows("image_id,label", "{i},ant", 3))
    write("set/label_num_to_disease_map.json", {"0": "ant"})


@layout()
def kaggle_with_flat_splits():
    images("set/train/{i}.png")
    images("set/test/x{i}.png", 3)
    write("set/labels.csv", rows("id,breed", "{i},{label}"))
    write("set/sampleSubmission.csv", rows("id,breed", "x{i},ant", 3))


@layout()
def table_with_images_in_parts():
    images("set/images_part_1/{i}.png", 12)
    images("set/images_part_2/{i}.png", 12, 12)
    write("set/scans.csv", rows("id,dx", "{i},{label}"))


@layout()
def table_beside_its_images():
    images("set/{i}.png")
    write("set/labels.csv", rows("file,label", "{i}.png,{label}"))


@layout({"train": 24, "test": 3})
def food_lists():
    for split, numbers in (("train", (24, 0)), ("test", (3, 60))):
        images("set/images/{label}/{i}.png", *numbers)
        write(f"set/meta/{split}.txt", rows("", "{label}/{i}", *numbers))
        write(f"set/meta/{split}.json", {"ant": ["ant/0"]})
    write("set/meta/classes.txt", NAMES)
    write("set/meta/labels.txt", [name.title() for name in NAMES])


@layout({"train": 24, "test": 3})
def pets_lists():
    for name, numbers in (("trainval", (24, 0)), ("test", (3, 60))):
        images("set/images/pet_{i}.jpg", *numbers)
        write(f"set/annotations/{name}.txt", rows("", "pet_{i} {label} 1 {number}", *numbers))
        for i in range(numbers[1], sum(numbers)):
            write(f"set/annotations/trimaps/pet_{i}.png", png(1000))
    write("set/annotations/list.txt", ["#Image CLASS-ID SPECIES BREED ID", *rows("", "pet_{i} {label} 1 {number}")])


@layout(ALL_THREE)
def imagefolder():
    for split, numbers in SPLITS.items():
        images(f"set/{split}/{{i}}.png", *numbers)
        write(f"set/{split}/metadata.csv", rows("file_name,label", "{i}.png,{label}", *numbers))


@layout()
def imagefolder_at_any_depth():
    for folder, first in (("monday/camera", 0), ("tuesday", 12)):
        images(f"set/{folder}/{{i}}.png", 12, first)
        write(f"set/{folder}/metadata.jsonl", rows("", '{{"file_name": "{i}.png", "label": "{label}"}}', 12, first))


@layout(ALL_THREE)
def imagefolder_with_one_file_for_all_splits():
    lines = ["file_name,label"]
    for split, numbers in SPLITS.items():
        images(f"set/{split}/{{i}}.png", *numbers)
        lines += rows("", f"{split}/{{i}}.png,{{label}}", *numbers)
    write("set/metadata.csv", lines)


@layout(ALL_THREE)
def parquet():
    write_parquet("set/data/train-00000-of-00002.parquet", 12)
    write_parquet("set/data/train-00001-of-00002.parquet", 12, 12)
    write_parquet("set/data/validation-00000-of-00001.parquet", 6, 30)
    write_parquet("set/data/test-00000-of-00001.parquet", 3, 60)


@layout(ALL_THREE)
def roboflow():
    for split, (count, first) in SPLITS.items():
        names = images(f"set/{split}/{{i}}_jpg.rf.0a1b.jpg", count, first)
        marks = ["1, 0, 0", "0, 1, 0", "0, 0, 1"]
        lines = [f"{Path(name).name}, {marks[i % 3]}" for i, name in enumerate(names)]
        write(f"set/{split}/_classes.csv", ["filename, ant, bee, fly", *lines])
    write("set/README.roboflow.txt", "An export")


@layout(ALL_THREE)
def coco_in_each_split():
    for split, numbers in SPLITS.items():
        names = [Path(path).name for path in images(f"set/{split}/{{i}}.png", *numbers)]
        write(f"set/{split}/_annotations.coco.json", coco(names, [[label, label] for label in LABELS[: len(names)]]))


@layout({"train": 24, "val": 6})
def coco_download():
    for split, numbers in (("train2017", (24, 0)), ("val2017", (6, 30))):
        names = [Path(path).name for path in images(f"set/{split}/{{i}}.png", *numbers)]
        content = coco(names, [[label] for label in LABELS[: len(names)]])
        write(f"set/annotations/instances_{split}.json", content)
        write(f"set/annotations/captions_{split}.json", {"images": content["images"], "annotations": [{}]})


@layout()
def cvat_task():
    images("set/images/{i}.png")
    write("set/annotations.xml", cvat((f"{i}.png", "", [label]) for i, label in enumerate(LABELS)))


@layout(ALL_THREE)
def cvat_project():
    entries = []
    for subset, (count, first) in zip(("Train", "Validation", "Test"), SPLITS.values(), strict=True):
        for i in range(count):
            write(f"set/images/{subset}/frame_{i}.png", png(first + i))
            entries.append((f"frame_{i}.png", subset, [NAMES[i % 3]]))
    write("set/annotations.xml", cvat(entries))


@layout()
def label_studio_json():
    images("set/photos/my {i}.png")
    tasks = []
    for i, label in enumerate(LABELS):
        data = {"image": f"/data/local-files/?d=work/photos/my%20{i}.png", "site": "ab"[i % 2]}
        tasks.append({"id": i, "data": data, "annotations": [annotation(label)], "predictions": [annotation("fly")]})
    write("set/project-1-at-2024.json", tasks)


@layout()
def label_studio_json_min():
    images("set/images/photo ({i}).png")
    records = []
    for i, label in enumerate(LABELS):
        address = f"/data/upload/3/{0xABC00000 + i:x}-photo_{i}.png"
        records.append({"image": address, "id": i, "choice": label, "annotator": 1, "annotation_id": i, "lead_time": 2})
    write("set/export.json", records)


@layout()
def label_studio_csv():
    images("set/upload/abcdef01-{i}.png")
    header = "annotation_id,annotator,choice,id,image,lead_time"
    write("set/export.csv", rows(header, "{i},{number},{label},{i},/data/upload/3/abcdef01-{i}.png,1.5"))


@layout(label_pattern=r"^(\D+)\.\d")
def file_names():
    images("set/train/{label}.{i}.png")
    images("set/test1/{i}.png", 3)
    write("set/sampleSubmission.csv", rows("id,label", "{i},0", 3))


@layout(label_pattern=r"/([^/]+)_\d+\.\w+$")
def file_names_beside_masks():
    images("set/images/{label}_{i}.jpg")
    for i, label in enumerate(LABELS):
        write(f"set/annotations/trimaps/{label}_{i}.png", png(1000))


def bytes_of(image):
    data = content(image)
    return data if isinstance(data, bytes) else archives.read_bytes(data)


@pytest.mark.parametrize("form", ["folder", "zip", "zip with a top folder"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_image_gets_its_own_label(name, form):
    make, expected_sizes, settings = LAYOUTS[name]
    make()
    source = "set"
    if form != "folder":
        source = zipped("set", "download/" if "top" in form else "")
        shutil.rmtree("set")
    sources = read(source, **settings)

    assert sizes(sources) == expected_sizes
    assert sources.task.name == "multiclass"
    for split, (count, first) in zip(ALL_THREE, SPLITS.values(), strict=True):
        if sources.has(split):
            listing = sources.listing(split)
            found = dict(zip(map(bytes_of, listing.images), listing.labels, strict=True))
            assert found == {png(i): NAMES[i % 3] for i in range(first, first + count)}
            assert not any(listing.skipped.values())

    # A run stores what the sources resolved to, and reads that when it is resumed.
    again = read(**sources.given, **settings)
    assert again.given == sources.given
    assert again.listing("train").images == sources.listing("train").images


@pytest.mark.parametrize("name", ["parquet", "roboflow"])
def test_a_zip_gives_the_model_of_its_class_folders_and_serves_every_command(name, cli):
    options = {"model": TINY, "trainer": {"max_epochs": 0}}
    class_folders()
    finetune.fit("set", out="plain", data={"image_size": 32}, report=False, **options)
    shutil.rmtree("set")
    LAYOUTS[name][0]()
    source = zipped("set")
    shutil.rmtree("set")
    finetune.fit(source, out="run", data={"image_size": 32}, **options)

    images_to_predict = "set.zip/test" if name == "roboflow" else "set.zip/data/test-00000-of-00001.parquet"
    assert cli("predict", "run", images_to_predict, "--output=out.csv").status == 0
    assert [row["label"] for row in csv_rows("out.csv")] == NAMES
    assert summary()["test"]["log_loss"] == pytest.approx(summary("plain")["test"]["log_loss"], abs=1e-3)
    means = [load_file(f"{run}/model.safetensors")["fc.standardize.mean"] for run in ("run", "plain")]
    torch.testing.assert_close(*means)
    assert "on 3 images" in cli("test", "run").out
    assert "cannot" not in cli("report", "run").err
    assert json.loads(cli("check", source, "--json").out)["images"] == ALL_THREE


def test_loader_workers_read_a_zip_as_the_main_process_does():
    parquet()
    images("set/more/{label}/{i}.png", 12, 90)
    source = zipped("set")

    def load(workers):
        data = finetune.ImageDataModule([source, f"{source}/more"], image_size=16, batch_size=4, num_workers=workers)
        return torch.cat([batch for batch, _ in data.train_dataloader()])

    alone = load(0)
    assert len(alone) == 36
    assert torch.equal(alone, load(2))


def test_fit_and_check_say_what_was_read(fit, cli):
    kaggle()
    for done in (cli("check", "set"), fit("--data.train=set", "--trainer.max_epochs=0", "--report=false")):
        assert f"data.train: 24 images from {Path('set/train.csv').absolute()}, read as a table." in done.err
        assert f"Files from 'image_id', found from {Path('set/train_images').absolute()}." in done.err
        assert "Task: multiclass. Classes: ant (8), bee (8), fly (8)." in done.err
    assert "data.val: 15% of data.train, held out." in done.err
