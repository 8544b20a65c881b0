"""`data.exclude`, `data.rename` and `data.corrections`."""

import csv
import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from kit import TINY, make_photos, make_table, rows, scene, summary

import finetune
from finetune import InputError


def write(path, *lines, **options):
    with Path(path).open("w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
        csv.writer(file, **options).writerows(lines)
    return str(path)


def labels(train, split="train", **options):
    listing = finetune.ImageDataModule(train, **options).sources.listing(split)
    return {
        "/".join(Path(str(image)).parts[-2:]): label
        for image, label in zip(listing.images, listing.labels, strict=True)
    }


def test_classes_are_merged_and_excluded_in_every_split(photos, other_photos):
    options = {"test": other_photos, "rename": {"red": "warm", "green": "cool", "blue": "cool"}}
    assert finetune.ImageDataModule(photos, **options).classes == ["cool", "warm"]
    assert labels(photos, "test", **options)["blue/1-0.png"] == "cool"
    assert set(labels(photos, "test", test=other_photos, exclude=["red"]).values()) == {"blue", "green"}


def test_two_names_can_be_swapped_and_a_correction_uses_the_new_ones(photos):
    table = write("fix.csv", ["path", "label"], ["green/0-0.png", "red"])
    found = labels(photos, rename={"red": "blue", "blue": "red"}, corrections=table)
    assert found["red/0-0.png"] == "blue"
    assert found["green/0-0.png"] == "red"


def test_a_correction_follows_a_rename_and_escapes_an_exclusion(photos):
    table = write("fix.csv", ["path", "label"], ["green/0-0.png", "red"])
    found = labels(photos, rename={"red": "warm"}, exclude=["green"], corrections=table)
    assert found["green/0-0.png"] == "warm"
    assert "green/0-1.png" not in found


def test_corrections_relabel_drop_and_add(photos, other_photos):
    table = write(
        "fix.csv",
        ["path", "label", "action", "new_class"],
        [photos / "red/0-0.png", "pink", "", ""],
        [photos / "red/0-1.png", "", "drop", ""],
        [other_photos / "red/1-0.png", "pink", "", "yes"],
        [other_photos / "red/1-1.png", "", "", ""],
    )
    found = labels(photos, corrections=table)
    assert found["red/0-0.png"] == "pink"
    assert found["red/1-0.png"] == "pink"
    assert "red/0-1.png" not in found
    assert len(found) == 42


def test_the_last_table_wins(photos, other_photos):
    added = other_photos / "red/1-0.png"
    first = write("a.csv", ["path", "label"], ["red/0-0.png", "blue"], ["red/0-1.png", "blue"], [added, "blue"])
    second = pd.DataFrame({"path": ["red/0-0.png", str(added)], "label": "green", "action": "relabel"})
    found = labels(photos, corrections=[first, second])
    assert found["red/0-0.png"] == "green"
    assert found["red/0-1.png"] == "blue"
    assert found["red/1-0.png"] == "green"


def test_a_path_through_a_link_is_the_listed_image(photos):
    Path("link").symlink_to(photos)
    found = labels(photos, corrections=write("fix.csv", ["path", "label"], ["link/red/0-0.png", "blue"]))
    assert found["red/0-0.png"] == "blue"
    assert len(found) == 42


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"exclude": ["gren"]}, "data.exclude: 'gren' is not one of the classes. Did you mean 'green'"),
        ({"rename": {"rde": "x"}}, "data.rename: 'rde'.*Did you mean 'red'"),
        ({"rename": {"red": False}}, "Put quotes around"),
        ({"exclude": "red"}, "expected a list"),
        ({"exclude": ["red"], "rename": {"red": "warm"}}, "also in data.rename"),
        ({"exclude": ["red", "green", "blue"]}, "leave nothing"),
        ({"corrections": "gone.csv"}, "does not exist"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(photos, options, words):
    with pytest.raises(InputError, match=words):
        labels(photos, **options)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("path,label\nred/0-0.pgn,blue", "line 2: 'red/0-0.pgn' matches no image. Did you mean '0-0.png'"),
        ("path,label\n0-0.png,blue", "may mean .*blue/0-0.png"),
        ("path,label\nred/0-0.png,bleu", "'bleu' is not a class. Did you mean 'blue'"),
        ("path,label\nred/0-0.png,blue\nred/0-0.png,green", "line 3: another line"),
        ("path,label\n,blue", "matches no image"),
        ("path,label,action\nred/0-0.png,,delete", "the action 'delete' is not known"),
        ("path,label,action\nred/0-0.png,,relabel", "needs a label"),
        ("path,label\nred/0-0.png,blue,green", "more cells"),
        ("red/0-0.png,blue", "header must name"),
        ("", "header must name"),
        ("path,given_label,suggested_label,score\nred/0-0.png,red,blue,1", "changes no label"),
    ],
)
def test_a_table_that_cannot_apply_is_refused(photos, text, words):
    Path("fix.csv").write_text(text)
    with pytest.raises(InputError, match=words):
        labels(photos, corrections="fix.csv")


def test_a_correction_of_a_test_image_never_adds_it_to_train(photos, other_photos):
    table = write("fix.csv", ["path", "label", "action"], [other_photos / "red/1-0.png", "blue", "relabel"])
    assert labels(photos, "test", test=other_photos, corrections=table)["red/1-0.png"] == "blue"
    assert len(labels(photos, test=other_photos, corrections=table)) == 42
    with pytest.raises(InputError, match="is in none of"):
        labels(photos, corrections=table)


@pytest.mark.parametrize("form", ["semicolons", "utf-16", "xlsx"])
def test_label_issues_come_back_from_a_spreadsheet(tmp_path, form):
    photos = make_photos(tmp_path / "set", {"007": (0, 0, 0), "true": (9, 9, 9), "=é": (99, 0, 0)}, each=2)
    lines = [
        ["path", "given_label", "suggested_label", "score"],
        [str(photos / "007/0-0.png"), "TRUE", "TRUE", "0,9"],
        [str(photos / "007/0-1.png"), 7, "TRUE", "0,5"],
        [str(photos / "true/0-0.png"), "'=é", 7, "-1E-3"],
        ["", "", "", ""],
    ]
    table = "edited.xlsx" if form == "xlsx" else "edited.csv"
    if form == "xlsx":
        book = openpyxl.Workbook()
        for line in lines:
            book.active.append(line)
        book.save(table)
    elif form == "utf-16":
        write(table, *lines, delimiter="\t", encoding="utf-16")
    else:
        write(table, *lines, delimiter=";", encoding="cp1252")
    found = labels(photos, corrections=table)
    assert found["007/0-0.png"] == "true"
    assert found["007/0-1.png"] == "007"
    assert found["true/0-0.png"] == "=é"


def test_a_path_into_a_backup_is_not_taken_for_a_new_image(photos):
    backup = shutil.copytree(photos, Path("backup").absolute())
    for path in ("red/0-0.png", backup / "red/0-0.png"):
        with pytest.raises(InputError, match="may be meant for"):
            labels(photos, corrections=write(backup / "fix.csv", ["path", "label"], [path, "blue"]))


def test_a_group_needs_data_with_groups(photos, other_photos):
    table = write("fix.csv", ["path", "label", "group"], [other_photos / "red/1-0.png", "red", "p1"])
    with pytest.raises(InputError, match="the data has none"):
        labels(photos, corrections=table)
    source = write(
        "set.csv", ["path", "label", "patient"], *([path, path.parent.name, "p0"] for path in photos.glob("*/*"))
    )
    data = finetune.ImageDataModule(source, table={"group": "patient"}, corrections=table)
    assert data.sources.listing("train").groups == ["p0"] * 42 + ["p1"]


def test_a_test_row_that_gets_its_label_stays_in_test(photos, other_photos):
    first, *others = sorted(other_photos.glob("*/*"))
    test = write("test.csv", ["path", "label"], [first, ""], *([path, path.parent.name] for path in others))
    options = {"test": test, "corrections": write("fix.csv", ["path", "label"], [first, "blue"])}
    assert len(labels(photos, **options)) == 42
    assert len(labels(photos, "test", **options)) == 15


def test_label_issues_can_undo_a_correction_and_tell_alike_names_apart(tmp_path):
    photos = make_photos(tmp_path / "set", {"a b": (0, 0, 0), "ab": (9, 9, 9), "01": (1, 1, 1), "1": (2, 2, 2)}, each=2)
    first = write("first.csv", ["path", "label"], ["ab/0-0.png", "1"])
    issues = write("issues.csv", ["path", "given_label"], ["ab/0-0.png", "ab"], ["a b/0-0.png", "ab"])
    found = labels(photos, corrections=[first, issues])
    assert found["ab/0-0.png"] == "ab"
    assert found["a b/0-0.png"] == "ab"
    with pytest.raises(InputError, match="may have turned the class 01"):
        labels(photos, corrections=write("issues.csv", ["path", "given_label"], ["01/0-0.png", "1"]))


def test_a_title_may_stand_above_the_header(photos):
    table = write("fix.csv", ["To fix, March"], [], ["Path", "Label"], ["red/0-0.png", "blue"])
    assert labels(photos, corrections=table)["red/0-0.png"] == "blue"


def test_suggestions_without_labels_are_not_trained_on_their_scores(photos):
    table = write("first.csv", ["path", "label", "score"], *([path, "", 0.5] for path in photos.glob("*/*")))
    with pytest.raises(InputError, match="label column is empty"):
        labels(table)


def test_corrections_move_no_other_image_between_the_splits(tmp_path):
    rng = np.random.default_rng(0)
    paths = [tmp_path / "set" / f"class{number % 12}" / f"{number}.png" for number in range(120)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        scene(rng).save(path)
    source = write("set.csv", ["path", "label", "shot"], *([path, path.parent.name, path.stem] for path in paths[1:]))

    def list_held_out(**options):
        data = finetune.ImageDataModule(source, table={"group": "shot"}, image_size=16, **options)
        dataset = data.prepare("fit").dataset
        return {dataset.images[index] for index in dataset.val} - {str(paths[0]), str(paths[1])}

    lines = [[paths[0], "class0", "add"], [paths[1], "", "drop"], *([path, "class11", ""] for path in paths[2:8])]
    assert list_held_out(corrections=write("fix.csv", ["path", "label", "action"], *lines)) == list_held_out()


def test_multilabel_edits(tmp_path):
    source = make_table(tmp_path / "set", 6)
    options = {"table": {"label": ["red", "blue"]}}
    table = write("fix.csv", ["path", "label"], ["000.png", "[]"], ["001.png", "blue; red"], ["002.png", '["red"]'])
    assert list(labels(source, corrections=table, **options).values())[:3] == [(), ("blue", "red"), ("red",)]
    assert labels(source, exclude=["red"], **options)["set/003.png"] == ("blue",)
    assert labels(source, rename={"red": "blue"}, **options)["set/003.png"] == ("blue",)
    assert finetune.ImageDataModule(source, rename={"red": "blue"}, **options).classes == ["blue"]


def test_regression_edits(tmp_path):
    source = make_table(tmp_path / "set", 6)
    options = {"table": {"label": ["price", "share"]}, "task": "regression"}
    table = write("fix.csv", ["path", "label"], ["000.png", "[7, 0.5]"])
    assert labels(source, corrections=table, **options)["set/000.png"] == (7.0, 0.5)
    assert labels(source, corrections=table, exclude=["price"], **options)["set/000.png"] == (0.5,)
    with pytest.raises(InputError, match="cannot be merged"):
        labels(source, rename={"price": "share"}, **options)
    with pytest.raises(InputError, match="one number for each target"):
        labels(source, corrections=write("short.csv", ["path", "label"], ["000.png", "1"]), **options)


def test_images_inside_a_zip_and_a_shard_are_corrected(photos):
    with zipfile.ZipFile("set.zip", "w") as archive, tarfile.open("set.tar", "w") as shard:
        for path in sorted(photos.glob("*/0-[01].png")):
            archive.write(path, path.relative_to(photos))
            Path("label").write_text(path.parent.name)
            shard.add(path, f"{path.parent.name}/{path.name}")
            shard.add("label", f"{path.parent.name}/{path.stem}.cls")
    for source in ("set.zip", "set.tar"):
        listing = finetune.ImageDataModule(source).sources.listing("train")
        table = write("fix.csv", ["path", "label"], [listing.images[0], "red"])
        edited = finetune.ImageDataModule(source, corrections=table).sources.listing("train")
        assert edited.images == listing.images
        assert edited.labels == ["red", *listing.labels[1:]]
        assert listing.labels[0] == "blue"


def test_check_and_rank_take_the_edits(cli, photos):
    table = write("fix.csv", ["path", "label", "action"], ["red/0-0.png", "", "drop"])
    flags = ["--data.corrections", table, "--data.exclude", "[blue]", "--data.rename", "{red: v1.0}"]
    assert json.loads(cli("check", photos, "--json", *flags).out)["classes"] == {
        "green": {"train": 14},
        "v1.0": {"train": 13},
    }
    ranked = cli(
        "rank", photos, "--backbones", "test_resnet", "--model.pretrained=false", "--data.image_size=32", *flags
    )
    assert "green (14), v1.0 (13)" in ranked.err
    assert "--data.corrections fix.csv" in ranked.out


def test_a_run_records_its_edits_reuses_its_features_and_is_tested_with_them(fit, cli, photos, other_photos):
    assert fit("--data.test", other_photos, "--out", "first").status == 0
    held_out = next(row for row in rows("first/images.csv") if row["split"] == "val" and row["label"] == "red")
    table = write("fix.csv", ["path", "label"], [held_out["path"], "blue"], [other_photos / "red/1-0.png", "blue"])
    result = fit("--data.test", other_photos, "--data.corrections", table, "--data.rename", "{green: lime}")
    assert "Features: 42 from the cache, 0 computed" in result.err

    edits = summary()["label_edits"]
    assert edits["renamed"] == {"green": {"to": "lime", "images": 19}}
    assert edits["corrections"]["relabelled"] == 2
    assert edits["held_out"]["test"]["relabelled"] == 1
    assert edits["held_out"]["cv"]["relabelled"] == 1
    assert "Test images: 1 relabelled." in Path("run/report.html").read_text()
    assert [row["old_label"] for row in rows("run/applied_corrections.csv")] == ["red", "red"]

    Path(table).unlink()
    assert cli("test", "run", "--output", "scored").status == 0
    assert summary("scored")["test"]["accuracy"] == summary()["test"]["accuracy"]
    assert summary("scored")["test"]["images"] == 15
    assert "Test images: 1 relabelled." in Path("scored/report.html").read_text()
    assert "Did you mean 'lime'" in cli("test", "run", "--data.exclude", "[lim]").err
    assert cli("fit", "--resume", "run", "--trainer.max_epochs=4").status == 0
    assert summary()["label_edits"] == edits


def test_names_survive_the_config(tmp_path, cli):
    photos = make_photos(
        tmp_path / "set", {"no": (0, 0, 0), "1.10": (99, 0, 0), "010": (0, 99, 0), "3": (0, 0, 99)}, each=4
    )
    data = {"image_size": 32, "rename": {"1.10": "yes", "010": "1e3"}, "exclude": [3]}
    finetune.fit(photos, model=TINY, data=data, out="first", report=False)
    assert cli("fit", "--config", "first/config.yaml", "--out", "second").status == 0
    assert finetune.load("second").classes == ["1e3", "no", "yes"]
    assert cli("fit", "--resume", "second").status == 0


def test_label_issues_that_were_edited_in_place_are_left_alone(run, cli):
    copy = shutil.copytree(run.path, Path("run"))
    table = copy / "suspect_labels.csv"
    edited = table.read_text().replace(",", ";").replace(";red;", ";blue;", 1)
    table.write_text(edited)
    assert cli("report", copy).status == 0
    assert cli("fit", "--resume", copy, "--trainer.max_epochs=4").status == 0
    assert table.read_text() == edited
