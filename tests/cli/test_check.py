"""`finetune check`."""

import json
import os
import shutil
from pathlib import Path

from kit import make_scenes
from PIL import Image


def read_modification_times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def split_into_words(text):
    return [line.split() for line in text.splitlines()]


def list_file_names(finding):
    return [Path(image["path"]).name for image in finding["images"]]


def test_clean_data_passes_and_nothing_is_written(cli, tmp_path):
    make_scenes(tmp_path / "set", 12)
    before = read_modification_times(tmp_path)
    result = cli("check", "set")
    assert result.status == 0
    assert result.out.splitlines()[-1] == "Problems: 0. Warnings: 0."
    assert ["a", "6"] in split_into_words(result.out)
    assert "all 64 x 48" in result.out
    assert read_modification_times(tmp_path) == before


def test_every_kind_of_problem_is_found(cli, tmp_path):
    train = make_scenes(tmp_path / "set/train", 12)
    test = make_scenes(tmp_path / "set/test", 4, seed=1)
    shutil.copy(train / "a/0.png", train / "a/copy.png")
    shutil.copy(train / "a/2.png", train / "b/wrong.png")
    Image.open(train / "b/1.png").resize((100, 75)).save(test / "b/leak.jpg", quality=70)
    os.truncate(train / "b/3.png", 300)
    (test / "a").rename(test / "A")
    (train / "rare").mkdir()
    (train / "a/4.png").rename(train / "rare/4.png")

    result = cli("check", "set", "--output=report.json")
    assert result.status == 1
    for text in ("3.png", "wrong.png", "leak.jpg", "'A' and 'a'"):
        assert text in result.out

    report = json.loads(Path("report.json").read_text())
    assert report == json.loads(cli("check", "set", "--json").out)
    assert report["problems"] == {"unreadable": 1, "conflicts": 1, "leaks": 1, "label_variants": 1, "unknown_class": 1}
    assert report["warnings"] == {"duplicates": 3, "rare_classes": 1, "absent_classes": 2}
    assert report["conflicts"][0]["kind"] == "exact"
    assert list_file_names(report["conflicts"][0]) == ["2.png", "wrong.png"]
    assert report["leaks"][0]["kind"] == "near"
    assert list_file_names(report["leaks"][0]) == ["1.png", "leak.jpg"]
    assert report["classes"]["b"] == {"train": 6, "test": 3}
    assert report["sizes"]["largest"] == {"height": 75, "width": 100}


def test_duplicates_alone_fail_only_when_strict(cli, tmp_path):
    folder = make_scenes(tmp_path / "set", 12)
    shutil.copy(folder / "a/0.png", folder / "a/copy.png")
    assert cli("check", folder).status == 0
    assert cli("check", folder, "--strict").status == 1


def test_a_missing_data_set_is_an_input_error(cli):
    assert cli("check", "nowhere").status == 2


def test_a_long_class_table_shows_only_its_ends(cli, tmp_path):
    for index in range(31):
        folder = tmp_path / f"set/class{index:02}"
        folder.mkdir(parents=True)
        Image.new("L", (8, 8), 8 * index).save(folder / "0.png")
    lines = split_into_words(cli("check", "set").out)
    placeholder = lines.index(["(11", "more)"])
    assert lines[placeholder - 1] == ["class09", "1"]
    assert lines[placeholder + 1] == ["class21", "1"]


def test_a_group_in_two_splits_is_a_leak_and_a_missing_file_a_problem(cli, tmp_path):
    make_scenes(tmp_path / "set", 8)
    lines = ["file,size,patient,split"]
    for index in range(9):
        folder = "ab"[index % 2]
        split = "train" if index < 5 else "test"
        lines.append(f"{folder}/{index}.png,{index / 2},p{index // 2},{split}")
    Path("set/t.csv").write_text("\n".join(lines))

    flags = ["set/t.csv", "--data.table.group=patient", "--data.task=regression"]
    report = json.loads(cli("check", *flags, "--json").out)
    assert report["problems"] == {"missing": 1, "leaks": 1}
    assert report["leaks"][0]["group"] == "p2"
    assert ["size", "0", "1.75", "3.5"] in split_into_words(cli("check", *flags).out)
