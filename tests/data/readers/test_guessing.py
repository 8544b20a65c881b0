"""Where a wrong reading is plausible, it is refused or named."""

import zipfile
from pathlib import Path

import pytest
from layouts import (
    EIGHT_EACH,
    LABELS,
    NAMES,
    counts,
    images,
    labelled,
    labels_by_name,
    read,
    rows,
    sizes,
    skipped,
    write,
    write_parquet,
)

from finetune import InputError


def refusal(*args, **settings):
    with pytest.raises(InputError) as error:
        counts(read(*args, **settings))
    return str(error.value)


# ---- Folders


@pytest.mark.parametrize(
    "names",
    [
        ["train_images", "test_images", "extra"],
        ["images", "annotations"],
        ["JPEGImages", "SegmentationClass"],
        ["images", "masks"],
        ["train", "test", "unsorted"],
        ["part1", "part2"],
        ["cars_train", "cars_test"],
        ["train-jpg", "test-jpg", "test-jpg-additional"],
        ["image", "mask"],
        ["jpg", "segmim"],
        ["DATA", "TEST"],
        ["train", "predict"],
    ],
)
def test_parts_of_a_download_are_not_classes_unless_the_format_says_so(names):
    for name in names:
        images(f"set/{name}/{{i}}.png", 2)
    assert "are not classes" in refusal()
    assert read(format="folders").classes == sorted(names)


@pytest.mark.parametrize(
    "names",
    [
        ["mask", "no_mask"],
        ["photos", "drawings"],
        ["valid", "invalid"],
        ["test", "control"],
        ["label", "no_label"],
        ["bullet_train", "test_tube"],
        ["part_1001", "part_1002"],
        ["raw", "cooked"],
    ],
)
def test_classes_that_only_sound_like_parts_stay_classes(names):
    for name in names:
        images(f"set/{name}/{{i}}.png", 2)
    write("set/annotations/notes.md", "none yet")
    assert read().classes == sorted(names)


def test_folders_that_differ_only_in_a_split_are_splits():
    images("set/signs_train/signs_train/{label}/{label}_{i}.png")
    images("set/signs_test/{label}/{label}_{i}.png", 6, 24)
    assert sizes(read()) == {"train": 24, "test": 6}
    assert sizes(read(label_pattern="(.+)_")) == {"train": 24, "test": 6}
    images("cars/cars_train/cars_train/{i}.png")
    images("cars/cars_test/cars_test/{i}.png")
    assert "not classes" in refusal("cars")


@pytest.mark.parametrize("mask", ["{label}/masks/{i}.png", "{label}/images/{i}_mask.png"])
def test_masks_inside_class_folders_are_left_out(mask, capsys):
    images("set/{label}/images/{i}.png")
    images(f"set/{mask}")
    assert counts(read()) == EIGHT_EACH
    assert "look like masks" in capsys.readouterr().err
    assert sizes(read(format="folders")) == {"train": 48}


@pytest.mark.parametrize("folder", ["set", "set/Images"])
def test_lists_beside_class_folders_keep_the_test_images_out(folder):
    images(folder + "/{label}/{i}.png", 30)
    write("set/TrainImages.txt", rows("", "{label}/{i}.png"))
    write("set/TestImages.txt", rows("", "{label}/{i}.png", 6, 24))
    assert sizes(read()) == {"train": 24, "test": 6}


def test_a_split_column_beside_class_folders_is_used():
    images("set/{label}/{i}.png", 30)
    held_out = rows("", "{label}/{i}.png,{label},test", 6, 24)
    write("set/labels.csv", rows("path,label,split", "{label}/{i}.png,{label},train") + held_out)
    assert sizes(read()) == {"train": 24, "test": 6}


@pytest.mark.parametrize(("label", "expected"), [("{label}", {"train": 24, "val": 6}), ("ant", {"train": 24})])
def test_a_table_may_label_the_loose_images_of_a_held_out_split(label, expected):
    images("set/train/{label}/{i}.png")
    images("set/val/v{i}.png", 6)
    write("set/val.csv", rows("id,label", "v{i}," + label, 6))
    assert sizes(read()) == expected


def test_a_held_out_table_without_a_header_is_read_by_the_known_classes():
    images("set/train/{label}/images/{i}.png")
    images("set/val/images/v{i}.png", 6)
    write("set/val/val_annotations.txt", rows("", "v{i}.png\t{label}\t{i}\t{number}", 6))
    assert counts(read(), "val") == dict.fromkeys(NAMES, 2)


@pytest.mark.parametrize("name", ["sample_sub.csv", "sample.csv", "test_labels.csv"])
def test_a_table_of_the_test_images_is_not_the_training_data(name):
    images("set/train/{label}.{i}.png")
    images("set/test/t{i}.png")
    write(f"set/{name}", rows("id,label", "t{i},{label}"))
    assert "not classes" in refusal()


def test_a_list_takes_no_classes_from_the_parts_of_a_download(capsys):
    images("set/images_001/{i}.png", 12)
    images("set/images_002/{i}.png", 12, 12)
    names = write("set/train_list.txt", rows("", "{i}.png", 18))
    write("set/test_list.txt", rows("", "{i}.png", 6, 18))
    assert "data.format: lists" in refusal(names)
    write("set/entries.csv", rows("file,finding", "{i}.png,{label}"))
    assert counts(read()) == EIGHT_EACH
    assert "test_list.txt lists held-out images" in capsys.readouterr().err


def test_a_list_of_one_class_is_read_as_that_class():
    images("set/images/{label}/shoot{i}/scan.png")
    write("set/meta/train.txt", rows("", "{label}/shoot{i}/scan.png", 18))
    write("set/meta/test.txt", ["ant/shoot18/scan.png", "ant/shoot21/scan.png"])
    assert read().listing("test").labels == ["ant", "ant"]


def test_a_file_of_partitions_is_not_the_labels():
    images("set/faces/{i}.png")
    write("set/list_eval_partition.txt", rows("", "{i}.png {number}"))
    write("set/list_attr.txt", ["24", "Hat Young", *(f"{i}.png 1 {1 if i % 2 else -1}" for i in range(24))])
    assert counts(read()) == {"Hat": 24, "Young": 12}


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("metadata.csv", ["path,blurry,dark", *(f"{LABELS[i]}/{i}.png,{i % 2},{1 - i % 2}" for i in range(24))]),
        ("train.csv", ["path,width", *(f"{LABELS[i]}/{i}.png,10{i % 2}" for i in range(24))]),
        ("train.csv", [*rows("path,label", "{label}/{i}.png,{label}", 5), "fly/5.png,bee"]),
        ("labels.csv", ["path,label", *(f"{LABELS[i]}/{i}.png,{LABELS[i - 1]}" for i in range(24))]),
    ],
)
def test_a_doubtful_table_does_not_replace_class_folders(name, lines):
    images("set/{label}/{i}.png")
    write(f"set/{name}", lines)
    assert "could be the folders ant, bee, fly" in refusal()


def test_parquet_shards_are_joined_whatever_their_hashes_but_not_across_names():
    for number, ending in enumerate("1e2c"):
        write_parquet(f"set/data/train-0000{number}-of-00004-{'a' * 15}{ending}.parquet", 6, 6 * number)
    assert counts(read()) == EIGHT_EACH
    for name in ("fit", "holdout"):
        write_parquet(f"other/data/{name}-00000-of-00001.parquet")
    assert "could be the train data" in refusal("other")


def test_a_damaged_list_in_a_zip_is_refused():
    images("set/{label}/{i}.png")
    write("set/all.txt", rows("", "{label}/{i}.png"))
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.write("set/all.txt", "all.txt")
    write("set.zip", Path("set.zip").read_bytes().replace(b"ant/3", b"ant/6"))
    assert "cannot read it" in refusal("set.zip/all.txt", format="lists")


def write_days():
    images("set/monday/{i}.png", 12)
    images("set/tuesday/{i}.png", 12, 12)


def test_a_label_file_that_contradicts_the_folders_stops_the_run():
    write_days()
    write("set/labels.csv", rows("file,label", "{i}.png,{label}"))
    message = refusal()
    assert "monday, tuesday" in message
    assert "labels.csv" in message
    assert "data.format" in message
    assert counts(read(format="table")) == EIGHT_EACH
    assert read(format="folders").classes == ["monday", "tuesday"]


def test_a_train_table_overrules_the_folders_and_says_so(capsys):
    images("set/train/patient{i}/scan.png")
    images("set/valid/patient{i}/scan.png", 3, 30)
    write("set/train.csv", rows("path,label", "train/patient{i}/scan.png,{label}"))
    write("set/valid.csv", rows("path,label", "valid/patient{i}/scan.png,{label}", 3, 30))
    sources = read()
    assert counts(sources) == EIGHT_EACH
    assert sizes(sources) == {"train": 24, "val": 3}
    assert "differ from the folders" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("labels.csv", "path,class_id,class_name", "{label}/{i}.png,{number},{label}"),
        ("train.csv", "path,label", "{label}/{i}.png,{number}"),
        ("metadata.csv", "file_name,text", "{label}/{i}.png,a caption {i}"),
        ("predictions.csv", "path,label,confidence,status,error", "{label}/{i}.png,ant,0.5,ok,"),
        ("sizes.csv", "path,width,height", "{label}/{i}.png,{i},1{i}"),
        ("budget.csv", "item,cost", "lens,{i}"),
        ("training_history.csv", "epoch,loss,steps", "{i},0.{number},1{number}"),
        ("annotations.csv", "file,x,y", "{label}/{i}.png,{number},1{number}"),
    ],
)
def test_class_folders_stay_so_beside_a_table_that_says_nothing_else(name, header, row):
    images("set/{label}/{i}.png")
    write(f"set/{name}", rows(header, row))
    assert counts(read()) == EIGHT_EACH


def test_a_table_of_the_classes_is_not_taken_for_one_of_the_images():
    for split in ("train", "test"):
        images(f"set/{split}/{{label}}/{{i}}.png")
    write("set/labels.csv", rows("ClassId,Name", "{i},sign {i}", 3))
    assert counts(read()) == EIGHT_EACH


def test_two_label_files_are_not_chosen_between():
    images("set/images/{i}.png")
    for name in ("labels_old", "labels_new"):
        write(f"set/{name}.csv", rows("file,label", "{i}.png,{label}"))
    assert "labels_new.csv, labels_old.csv" in refusal()


def test_a_sample_submission_is_no_table_of_labels():
    images("set/images/{i}.png")
    table = write("set/sample_submission.csv", rows("file,label", "{i}.png,{label}"))
    assert "not classes" in refusal()
    assert "sample submission" in refusal(table)


def test_a_no_label_folder_is_left_out_and_named(capsys):
    images("set/{label}/{i}.png")
    images("set/no_label/{i}.png", 6)
    sources = read()
    assert counts(sources) == EIGHT_EACH
    assert skipped(sources) == {"no_label": 6}
    assert "no_label are left out" in capsys.readouterr().err
    assert "no_label" in read(format="folders").classes


@pytest.mark.parametrize("name", ["{i}.dcm", "IM{i}"])
def test_dicom_is_named(name):
    for i, label in enumerate(LABELS):
        write(f"set/{label}/{name.format(i=i)}", bytes(128) + b"DICM")
    assert "is a DICOM file" in refusal()
    assert "is a DICOM file" in refusal(write("set/table.csv", rows("id,label", "scan{i},{label}")))


def test_labels_in_file_names_are_refused_with_the_setting_that_reads_them():
    images("set/{label}.{i}.png")
    assert "data.label_pattern" in refusal()


def test_a_pattern_never_matches_the_folders_above_the_data():
    images("ant-vs-bee/{i}.png")
    assert "matches no image" in refusal("ant-vs-bee", label_pattern="(ant|bee)")


def test_a_pattern_gives_regression_targets_and_names_what_it_misses():
    images("set/{i}.5_face.png", 3)
    images("set/unknown{i}.png", 1)
    sources = read(label_pattern=r"^(?P<label>[\d.]+)_(face)", task="regression")
    assert sources.listing("train").labels == [(0.5,), (1.5,), (2.5,)]
    assert skipped(sources) == {"no_label": 1}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"format": "coco"}, "no such data was found"),
        ({"format": "cocoa"}, "Did you mean 'coco'"),
        ({"format": "file_names"}, "needs data.label_pattern"),
        ({"label_pattern": "(a"}, "not a regular expression"),
        ({"label_pattern": "a"}, "needs one group"),
        ({"label_pattern": "(a)", "format": "folders"}, "data.label_pattern is set"),
        ({"table": {"encoding": "klingon"}}, "is not known"),
        ({"table": {"empty": "skip"}}, "data.table.empty is set"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(settings, words):
    images("set/{label}/{i}.png", 6)
    assert words in refusal(**settings)


# ---- Paths


@pytest.mark.parametrize(
    ("written", "real"),
    [("day2", "day1"), ("/mnt/day2", "day1"), ("test", "train"), ("north", "south"), ("site2/cam", "site1/cam")],
)
def test_a_row_is_not_matched_to_another_folders_file(written, real):
    images(f"set/{real}/{{i}}.png")
    table = write("set/labels.csv", rows("path,label", f"{written}/{{i}}.png,{{label}}"))
    assert f"it names {written}/0.png" in refusal(table)
    assert counts(read(table, table={"images": f"set/{real}"})) == EIGHT_EACH


def test_a_renamed_image_folder_is_used_with_a_warning(capsys):
    images("set/images/{i}.png")
    assert counts(read(write("set/labels.csv", rows("path,label", "D:\\shoot\\{i}.png,{label}")))) == EIGHT_EACH
    assert "warning: There is no D:" in capsys.readouterr().err


@pytest.mark.parametrize("masks", ["set/lists/masks", "set/lists/SegmentationClass", "set/trimaps"])
def test_ids_mean_the_photos_and_not_their_masks(masks):
    images("set/shots/{i}.jpg")
    images(masks + "/{i}.png")
    table = write("set/lists/all.txt", rows("", "{i} {label}"))
    assert set(labels_by_name(read(table))) == {f"{i}.jpg" for i in range(24)}


@pytest.mark.parametrize(
    ("folders", "words"),
    [(["masks/{i}.png"], "may be masks"), (["out/{i}.png", "out/far/{i}.jpg"], "and also"), (["test/{i}.png"], "test")],
)
def test_ids_that_may_have_matched_other_images_are_warned_of(folders, words, capsys):
    for folder in folders:
        images(f"set/{folder}")
    read(write("set/train.csv", rows("id,label", "{i},{label}")))
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert any(words in line for line in warnings)


@pytest.mark.parametrize(("table", "own", "other"), [("labels", "train/train", "test"), ("val", "val/more", "train")])
def test_names_mean_the_files_of_their_own_split(table, own, other):
    expected = images(f"set/{own}/{{i}}.png")
    images(f"set/{other}/{{i}}.png", 20)
    listing = read(write(f"set/{table}.csv", rows("file,label", "{i}.png,{label}"))).listing("train")
    assert listing.images == [str(Path(path).absolute()) for path in expected]


def test_long_comments_are_not_a_header():
    images("set/images/{i}.jpg")
    comments = ["#Image CLASS-ID SPECIES BREED ID", "#BREED ID: 1-2:Cat 1:1:Dog", "#all the other names belong to dogs"]
    sources = read(write("set/annotations/list.txt", comments + rows("", "{i} {label} 1 {number}")))
    assert counts(sources) == EIGHT_EACH
    assert "column 1" in sources.listing("train").details[1]
    assert not skipped(sources)


def test_a_list_may_have_spaces_in_its_names():
    images("set/images/big {label}/{i}.png")
    assert read(write("set/train.txt", rows("", "big {label}/{i}.png"))).classes == [f"big {name}" for name in NAMES]


# ---- Columns


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("is_valid", ("False", "True"), {"train": 18, "val": 6}),
        ("is_test", "01", {"train": 18, "test": 6}),
        ("is_training_image", "10", {"train": 18, "test": 6}),
        ("phase", ("train", "val"), {"train": 18, "val": 6}),
    ],
)
def test_a_column_that_gives_the_splits_is_used(column, cells, expected):
    table = labelled([f"{label},{cells[i >= 18]}" for i, label in enumerate(LABELS)], f"path,label,{column}")
    assert sizes(read(table)) == expected
    assert sizes(read(table, table={"split": False})) == {"train": 24}


def test_is_valid_in_most_rows_may_mean_usable():
    table = labelled([f"{label},{i > 2}" for i, label in enumerate(LABELS)], "path,label,is_valid")
    assert "data.table.split" in refusal(table)
    assert sizes(read(table, table={"split": "is_valid"})) == {"train": 3, "val": 21}


@pytest.mark.parametrize("column", ["confidence", "exclude", "fold", "partition"])
def test_a_column_that_qualifies_the_rows_is_named(column, capsys):
    read(labelled([f"{label},{i % 5}" for i, label in enumerate(LABELS)], f"path,label,{column}"))
    assert f"warning: The column '{column}'" in capsys.readouterr().err


def test_a_confidence_of_zero_means_that_the_label_is_absent():
    images("set/images/{i}.png", 3)
    lines = ["ImageID,LabelName,Confidence", "0,ant,1", "0,bee,0", "1,ant,1", "1,bee,1", "2,bee,0"]
    assert read(write("set/labels.csv", lines)).listing("train").labels == [("ant",), ("ant", "bee"), ()]


def test_minus_one_means_no_in_a_table_without_zeros():
    table = labelled([f"-1,{1 if i % 2 else -1},{1 if i % 3 else -1}" for i in range(24)], "path,Hat,Smiling,Young")
    assert counts(read(table)) == {"Hat": 0, "Smiling": 12, "Young": 16}


@pytest.mark.parametrize(
    ("uncertain", "empty", "expected"),
    [
        ("negative", "negative", [("a", "b"), ("b",), ("a",), ()]),
        ("positive", "negative", [("a", "b"), ("a", "b"), ("a",), ()]),
        ("skip", "negative", [("a", "b"), ("a",), ()]),
        ("positive", "skip", [("a", "b"), ("a", "b"), ()]),
    ],
)
def test_uncertain_and_empty_cells_need_a_setting(uncertain, empty, expected):
    table = labelled(["1.0,1.0", "-1.0,1.0", "1.0,", "0.0,0.0"], "path,a,b")
    message = refusal(table)
    assert "data.table.uncertain" in message
    assert "regression" not in message
    assert "data.table.empty" in refusal(table, table={"uncertain": uncertain})
    assert read(table, table={"uncertain": uncertain, "empty": empty}).listing("train").labels == expected


# ---- Cells


@pytest.mark.parametrize("cell", ["ant; check again", "bee | maybe", "['ant']", "#N/A", "#REF!", "#WERT!", "#DIV/0!"])
def test_one_odd_cell_is_named_and_does_not_change_the_task(cell, capsys):
    sources = read(labelled([cell, *LABELS]))
    assert sources.task.name == "multiclass"
    assert counts(sources) == EIGHT_EACH
    assert skipped(sources) == {"no_label": 1}
    assert cell in capsys.readouterr().err


@pytest.mark.parametrize("cell", ["#N/A", "#DIV/0!", "#WERT!"])
def test_a_spreadsheet_error_is_a_missing_regression_target(cell, capsys):
    listing = read(labelled(["1", cell, "2.5"]), task="regression").listing("train")
    assert listing.labels == [(1.0,), (2.5,)]
    assert f"spreadsheet error {cell}" in capsys.readouterr().err


def test_a_spreadsheet_error_does_not_turn_a_0_1_column_into_class_names():
    listing = read(labelled(["1", "#N/A", "0"], "path,rust"), task="multilabel").listing("train")
    assert listing.labels == [("rust",), ()]


@pytest.mark.parametrize("task", ["auto", "multilabel"])
def test_different_spreadsheet_errors_do_not_hide_a_0_1_column(task):
    table = labelled(["1,0,#N/A", "0,1,#REF!", "0,1,1", "1,1,0"], "path,a,b,c")
    assert read(table, task=task).listing("train").labels == [("b", "c"), ("a", "b")]


@pytest.mark.parametrize(("column", "train", "test"), [("part", "train", "test"), ("is_test", "0", "1")])
def test_a_spreadsheet_error_in_a_split_column_skips_only_its_row(column, train, test):
    rows = [f"a,{train}", f"b,{train}", "c,#N/A", f"a,{test}"]
    sources = read(labelled(rows, f"path,label,{column}"))
    assert sources.listing("train").labels == ["a", "b"]
    assert sources.listing("test").labels == ["a"]


def test_spreadsheet_errors_do_not_decide_the_regression_target():
    table = labelled(["1.5,3", "#DIV/0!,4", "#DIV/0!,5", "2.5,6"], "path,kg,height")
    assert "data.table.label" in refusal(table, task="regression")


def test_a_column_of_failed_lookups_is_not_a_label():
    table = labelled(["1,0,#N/A", "0,1,#N/A", "0,1,1", "1,1,#N/A"], "path,a,b,lookup")
    assert read(table, task="multilabel").listing("train").labels == [("a",), ("b",), ("b",), ("a", "b")]


def test_a_spreadsheet_error_does_not_hide_an_invalid_cell():
    table = labelled(["1,0,#N/A", "0,1,?", "0,1,1", "1,1,0"], "path,a,b,c")
    assert "line 3 has '?' in 'c'" in refusal(table, task="multilabel")


def test_numbers_that_may_be_lists_are_warned_of_by_their_commas(capsys):
    read(labelled([f'"{first},{second}"' for first in "123" for second in "123"]))
    assert "Labels with commas are read as one class each" in capsys.readouterr().err


def test_a_single_row_with_two_classes_stops_the_run():
    table = labelled(["ant;bee", *LABELS])
    assert "line 2 has 'ant;bee'" in refusal(table)
    assert counts(read(table, task="multilabel")) == {"ant": 9, "bee": 9, "fly": 8}


@pytest.mark.parametrize("row", ["0,0", "#N/A,0"])
def test_one_odd_row_among_one_hot_rows_is_skipped(row, capsys):
    sources = read(labelled([row, *["1,0", "0,1"] * 12], "path,ant,bee"))
    assert sources.task.name == "multiclass"
    assert skipped(sources) == {"no_label": 1}
    assert "warning" in capsys.readouterr().err


def test_a_single_row_with_two_marks_stops_the_run():
    assert "data.task" in refusal(labelled(["1,1", *["1,0", "0,1"] * 12], "path,ant,bee"))


@pytest.mark.parametrize(
    ("header", "cells", "setting"),
    [("path,Edema", ["1.0", "0.0", "-1.0"], "data.table.uncertain"), ("path,a,valid", ["1,0", "1,1"], "table.split")],
)
def test_a_class_that_may_mean_something_else_is_named(header, cells, setting, capsys):
    read(labelled(cells * 4, header))
    assert setting in capsys.readouterr().err


def test_a_choice_in_label_studio_is_one_class_whatever_its_punctuation():
    names = ["No, clear", "No; dark", "Yes, clear"]
    tasks = [{"image": path, "choice": names[i % 3], "annotation_id": i} for i, path in enumerate(images("{i}.png"))]
    assert read(write("export.json", tasks)).classes == names


def test_a_number_with_a_decimal_zero_is_the_same_class_in_every_split(capsys):
    table = labelled(["0", "1", "0.0", "1.0", "1.10", "1.1"])
    sources = read(table, val=write("set/val.csv", ["path,label", "images/0.png,1.00"]))
    assert counts(sources) == {"0": 2, "1": 2, "1.1": 1, "1.10": 1}
    assert sources.listing("val").labels == ["1"]
    assert "'0.0' as '0'" in capsys.readouterr().err


def test_intervals_are_classes_and_pairs_of_class_numbers_are_not():
    bins = ["[0, 10]", "[10, 20]", "[20.5, inf]"]
    assert read(labelled([f'"{cell}"' for cell in bins * 8])).classes == bins
    assert read(labelled(['"[1, 5]"', '"[2, 5]"'] * 8)).classes == ["1", "2", "5"]
    assert "data.task" in refusal(labelled(['"[1, 2]"', '"[2, 3]"'] * 8))


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        (["кот", "собака"], "cp1251"),
        (["кот", "пёс"], "koi8_r"),
        (["猫", "犬"], "shift_jis"),
        (["猫", "狗"], "gbk"),
        (["고양이", "개"], "euc_kr"),
        (["żółw", "kot"], "cp1250"),
        (["kůň", "pes"], "cp1250"),
        (["café", "tea"], "mac_roman"),
        (["Äpfel", "Birne"], "mac_roman"),
        (["ant", "bee"], "utf-32"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(names, encoding):
    table = labelled(names * 4, encoding=encoding)
    assert "data.table.encoding" in refusal(table)
    assert read(table, table={"encoding": encoding}).classes == sorted(names)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16-le", "utf-16-be"])
def test_western_text_is_not_taken_for_garbled(encoding):
    names = ["crème brûlée", "ação", "ääni", "œuf", "é", "5°", "±2 µm", "10 m³", "5€", "l\u2019été", "¿Qué?", "„Größe“"]
    assert read(labelled(names, encoding=encoding)).classes == sorted(names)


# ---- Several sources


def test_sources_are_joined_by_class_name(cli):
    table = labelled(["fly", "bee"] * 3)
    images("more/{label}/{i}.png", 6, 30)
    assert counts(read([table, "more", table])) == {"ant": 2, "bee": 5, "fly": 5}
    assert "Images: 12 in train" in cli("check", str(table), "more").out


def test_a_multilabel_source_makes_the_others_multilabel():
    table = labelled(["ant;bee", "bee;fly", "fly"])
    images("more/{label}/{i}.png", 3, 30)
    assert counts(read(["more", table])) == {"ant": 2, "bee": 3, "fly": 3}


def test_regression_targets_are_joined_by_their_names():
    first = labelled(["1,10"], "path,width,height")
    second = write("set/other.csv", ["path,height,width", "images/0.png,20,2"])
    sources = read([first, second], task="regression", table={"label": ["width", "height"]})
    assert sources.listing("train").labels == [(1, 10), (2, 20)]


def test_a_run_on_several_sources_can_be_resumed_from_elsewhere(cli, monkeypatch):
    labelled(LABELS)
    images("more/{label}/{i}.png", 6, 30)
    tiny = ["--model.backbone=test_resnet", "--model.pretrained=false", "--data.image_size=32", "--report=false"]
    assert (
        cli("fit", "set/labels.csv", "more", "--data.val=0", "--trainer.max_epochs=1", "--out=run", *tiny).status == 0
    )
    run = Path("run").absolute()
    monkeypatch.chdir("more")
    done = cli("fit", "--resume", str(run), "--trainer.max_epochs=2")
    assert done.status == 0, done.err
    assert "30 training" in done.err


def test_a_list_of_pairs_is_still_one_dataset():
    paths = images("set/{i}.png", 3)
    assert read(list(zip(paths, NAMES, strict=True))).classes == NAMES


def test_a_label_studio_table_is_known_after_a_spreadsheet_has_changed_its_header():
    images("set/{i}.png")
    lines = rows("Annotation_ID,Annotator,Choice,Image", "{i},{number},{label},/data/upload/1/abcdef01-{i}.png")
    assert counts(read(write("set/export.csv", ["sep=,", *lines]))) == EIGHT_EACH
