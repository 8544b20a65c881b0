"""What is particular to each format: Label Studio, COCO, CVAT, Roboflow, Hugging Face and zip."""

import json
import zipfile
from pathlib import Path

import pyarrow.parquet
import pytest
from layouts import (
    EIGHT_EACH,
    LABELS,
    NAMES,
    annotation,
    coco,
    counts,
    cvat,
    images,
    labels_by_name,
    png,
    read,
    rows,
    sizes,
    skipped,
    write,
    write_parquet,
    zipped,
)

from finetune import InputError
from finetune.data.decoding import UnreadableError, decode
from finetune.data.readers.stored_names import images_named
from finetune.data.refs import content

# ---- Label Studio


def write_tasks(*annotations):
    images("set/{i}.png", len(annotations))
    tasks = [
        {"data": {"image": f"/data/upload/1/0a1b2c3d-{i}.png"}, "annotations": given}
        for i, given in enumerate(annotations)
    ]
    return write("set/export.json", tasks)


def test_label_studio_tasks_that_are_open_cancelled_or_disputed_are_skipped():
    export = write_tasks(
        [annotation("ant"), annotation("ant")],
        [annotation("ant", was_cancelled=True), annotation("bee")],
        [annotation("ant"), annotation("fly", ground_truth=True)],
        [annotation("ant"), annotation("bee")],
        [annotation("ant", was_cancelled=True)],
        [],
    )
    sources = read(export)
    assert labels_by_name(sources) == {"0.png": "ant", "1.png": "bee", "2.png": "fly"}
    assert skipped(sources) == {"no_label": 3}


def test_label_studio_multilabel_keeps_an_empty_answer_and_skips_no_answer():
    sources = read(write_tasks([annotation("bee", "ant")], [annotation("ant")], [annotation()], []))
    assert labels_by_name(sources) == {"0.png": ("ant", "bee"), "1.png": ("ant",), "2.png": ()}


def test_label_studio_csv_holds_several_choices_as_json():
    images("set/{i}.png", 3)
    cells = ["ant", '"{""choices"": [""bee"", ""ant""]}"', '"{""choices"": [""ant"", ""bee""]}"']
    lines = [f"{i + 1},1,{cell},/data/upload/1/0a1b2c3d-{i}.png" for i, cell in enumerate(cells)]
    sources = read(write("set/export.csv", ["annotation_id,annotator,choice,image", *lines]))
    assert sources.listing("train").labels == [("ant",), ("ant", "bee"), ("ant", "bee")]


def test_label_studio_with_two_controls_needs_the_label_setting():
    def two_answers(name, stars):
        taxonomy = {"from_name": "kind", "value": {"taxonomy": [["insect", name]]}}
        return [{"result": [taxonomy, {"from_name": "stars", "value": {"rating": stars}}]}]

    export = write_tasks(two_answers("ant", 1), two_answers("bee", 5), two_answers("bee", 1))
    with pytest.raises(InputError, match=r"data\.table\.label"):
        read(export)
    assert read(export, table={"label": "kind"}).classes == ["insect/ant", "insect/bee"]
    assert read(export, task="regression").listing("train").labels == [(1,), (5,), (1,)]


def test_label_studio_choices_about_a_box_are_not_about_the_image():
    box = {"id": "r", "from_name": "box", "original_width": 16, "value": {"x": 1, "rectanglelabels": ["leg"]}}
    about_box = {"result": [box, *annotation("broken")["result"]]}
    with pytest.raises(InputError, match="regions are not read"):
        read(write_tasks([about_box], [about_box]))


def test_two_uploads_of_one_name_do_not_label_one_file():
    images("set/{i}.png", 3)
    uploads = [("00000000-0", "ant"), ("11111111-0", "bee"), ("22222222-1", "bee"), ("33333333-2", "fly")]
    records = [{"image": f"/data/upload/1/{name}.png", "choice": label, "annotation_id": 1} for name, label in uploads]
    assert labels_by_name(read(write("set/export.json", records))) == {"1.png": "bee", "2.png": "fly"}


# ---- COCO, CVAT and Roboflow


def test_coco_is_multilabel_if_images_have_several_categories():
    images("set/{i}.png", 3)
    path = write("set/a.json", coco(["0.png", "1.png", "2.png", "gone.png"], [["bee", "ant", "bee"], ["fly"], [], []]))
    sources = read(path)
    assert sources.listing("train").labels == [("ant", "bee"), ("fly",), ()]
    assert sources.classes == NAMES
    assert skipped(sources) == {"missing": 1}


@pytest.mark.parametrize(
    ("section", "record", "words"),
    [
        ("annotations", {"image_id": 9, "category_id": 1}, "image 9"),
        ("annotations", {"image_id": 0, "category_id": 9}, "category 9"),
        ("images", {"id": 0, "file_name": "1.png"}, "two images"),
    ],
)
def test_coco_ids_that_do_not_fit_are_refused(section, record, words):
    images("set/{i}.png", 2)
    content = coco(["0.png", "1.png"], [["ant"], ["bee"]])
    content[section].append(record)
    with pytest.raises(InputError, match=words):
        read(write("set/a.json", content))


def test_cvat_skips_untagged_frames_and_refuses_an_export_of_only_shapes():
    images("set/images/{i}.png", 3)
    write("set/annotations.xml", cvat([("0.png", "", ["ant"]), ("1.png", "", ["bee"]), ("2.png", "", [])]))
    assert skipped(read()) == {"no_label": 1}
    write("set/annotations.xml", cvat([("0.png", "", [])]))
    with pytest.raises(InputError, match="no image has a tag"):
        read()


def test_roboflow_skips_unlabelled_images_and_keeps_augmented_copies_together():
    names = ["a_jpg.rf.01.jpg", "a_jpg.rf.02.jpg", "b_jpg.rf.03.jpg", "c_jpg.rf.04.jpg"]
    for name in names:
        write(f"set/train/{name}", png())
    marks = ["0, 1, 0", "0, 1, 0", "0, 0, 1", "1, 0, 0"]
    write(
        "set/train/_classes.csv", ["filename, Unlabeled, label, logo", *map(", ".join, zip(names, marks, strict=True))]
    )
    listing = read().listing("train")
    assert listing.labels == ["label", "label", "logo"]
    assert listing.groups == ["a_jpg", "a_jpg", "b_jpg"]


# ---- Hugging Face


def test_parquet_class_names_are_never_split_and_minus_one_is_no_label():
    names = ["ant; worker", "bee; worker"]
    path = write_parquet(
        "a.parquet", 3, labels=[0, 1, -1], feature={"names": names, "_type": "ClassLabel"}, id=[1, 1, 2]
    )
    sources = read(path)
    assert sources.listing("train").labels == names
    assert skipped(sources) == {"no_label": 1}


@pytest.mark.parametrize("form", ["Sequence", "List", "plain"])
def test_a_parquet_list_of_class_numbers_is_multilabel(form):
    label = {"names": NAMES, "_type": "ClassLabel"}
    feature = [label] if form == "plain" else {"feature": label, "_type": form}
    path = write_parquet("a.parquet", 3, labels=[[0, 1], [2], []], feature=feature)
    assert read(path).listing("train").labels == [("ant", "bee"), ("fly",), ()]


def test_a_parquet_column_of_nested_lists_does_not_hide_the_class_names():
    features = {
        "label": {"names": NAMES, "_type": "ClassLabel"},
        "boxes": [[{"dtype": "float64", "_type": "Value"}]],
    }
    table = pyarrow.parquet.read_table(write_parquet("a.parquet", 3, boxes=[[[0.0, 1.0]]] * 3))
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, "b.parquet")
    assert read("b.parquet").listing("train").labels == NAMES


def test_a_parquet_test_split_without_labels_is_left_out(capsys):
    write_parquet("set/data/train-00000-of-00001.parquet")
    write_parquet("set/data/test-00000-of-00001.parquet", 3, labels=[-1] * 3)
    assert sizes(read()) == {"train": 24}
    assert "The test split inside data.train is not used" in capsys.readouterr().err


def test_two_versions_of_a_hub_dataset_are_not_joined():
    for version in ("small", "large"):
        write_parquet(f"set/{version}/train-00000-of-00001.parquet")
    with pytest.raises(InputError, match="could be the train data"):
        read()


def test_a_second_column_of_images_needs_the_path_setting():
    path = write_parquet("a.parquet", 3, mask=[{"bytes": png(9), "path": None}] * 3)
    with pytest.raises(InputError, match=r"data\.table\.path"):
        read(path)
    listed = read(path, table={"path": "image"}).listing("train").images
    assert [content(image) for image in images_named(map(str, listed))] == [png(0), png(1), png(2)]


def test_the_objects_and_the_files_of_the_datasets_library_are_read():
    datasets = pytest.importorskip("datasets")
    paths = images("set/{i}.png")
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=NAMES)})
    cells = [
        {"bytes": png(i), "path": None} if i % 2 else {"bytes": None, "path": path} for i, path in enumerate(paths)
    ]
    dataset = datasets.Dataset.from_dict({"image": cells, "label": [i % 3 for i in range(24)]}, features=features)
    dataset.to_parquet("a.parquet")
    for source in (dataset, "a.parquet"):
        listing = read(source).listing("train")
        assert listing.labels == LABELS
        assert all(decode(content(image), None).equal(decode(png(i), None)) for i, image in enumerate(listing.images))

    shuffled = dataset.shuffle(seed=0)
    sources = read(datasets.DatasetDict(train=shuffled, validation=dataset.select(range(6))))
    assert sources.listing("train").labels == [NAMES[number] for number in shuffled["label"]]
    assert sizes(sources) == {"train": 24, "val": 6}


# ---- Zip


def test_a_zip_from_any_system_gives_the_same_classes():
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.writestr("__MACOSX/ant/._0.png", b"clutter")
        archive.writestr("../outside.png", png())
        archive.mkdir("ant")
        for i, label in enumerate(LABELS):
            archive.writestr([f"{label}/{i}.png", f"{label}\\{i}.png", f"./{label}/{i}.png"][i // 8], png(i))
    assert counts(read("set.zip")) == EIGHT_EACH


def test_a_damaged_member_is_one_unreadable_image_and_a_cut_zip_is_refused():
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.writestr("ant/0.png", png())
    data = Path("set.zip").read_bytes()
    write("set.zip", data[:100] + b"?" + data[101:])
    with pytest.raises(UnreadableError, match="damaged inside its archive"):
        decode("set.zip/ant/0.png", None)
    write("set.zip", data[:-30])
    with pytest.raises(InputError, match="cut short"):
        read("set.zip")


def test_a_table_may_find_its_images_in_a_zip_and_a_zip_in_a_zip_is_named():
    images("photos/{i}.png")
    table = write(
        "tables/labels.json", json.dumps([{"file": f"{i}.png", "label": name} for i, name in enumerate(LABELS)])
    )
    assert counts(read(table, table={"images": zipped("photos")})) == EIGHT_EACH
    write("outer/train.zip", Path("photos.zip").read_bytes())
    write("outer/sample_submission.csv", rows("id,label", "{i},0"))
    with pytest.raises(InputError, match=r"train\.zip is an archive.*Unpack it"):
        counts(read(zipped("outer")))
