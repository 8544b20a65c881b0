"""`finetune check`."""

import json
import os
import shutil
from pathlib import Path

from kit import make_scenes
from PIL import Image


def test_clean_data_passes_and_nothing_is_written(cli, tmp_path):
    make_scenes(tmp_path / "set", 12)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    done = cli("check", "set")
    assert (done.status, done.out.splitlines()[-1]) == (0, "Problems: 0. Warnings: 0.")
    assert ["a", "6"] in [line.split() for line in done.out.splitlines()]
    assert "all 64 x 48" in done.out
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_each_kind_of_trouble_is_found(cli, tmp_path):
    train, test = make_scenes(tmp_path / "set/train", 12), make_scenes(tmp_path / "set/test", 4, seed=1)
    shutil.copy(train / "a/0.png", train / "a/copy.png")
    shutil.copy(train / "a/2.png", train / "b/wrong.png")
    Image.open(train / "b/1.png").resize((100, 75)).save(test / "b/leak.jpg", quality=70)
    os.truncate(train / "b/3.png", 300)
    (test / "a").rename(test / "A")
    (train / "rare").mkdir()
    (train / "a/4.png").rename(train / "rare/4.png")

    done = cli("check", "set", "--output=report.json")
    report = json.loads(Path("report.json").read_text())
    assert (done.status, report) == (1, json.loads(cli("check", "set", "--json").out))
    assert report["problems"] == dict.fromkeys(
        ["unreadable", "conflicts", "leaks", "label_variants", "unknown_class"], 1
    )
    assert report["warnings"] == {"duplicates": 3, "rare_classes": 1, "absent_classes": 2}

    def names(finding):
        return finding["kind"], [Path(each["path"]).name for each in finding["images"]]

    assert names(report["conflicts"][0]) == ("exact", ["2.png", "wrong.png"])
    assert names(report["leaks"][0]) == ("near", ["1.png", "leak.jpg"])
    assert report["classes"]["b"] == {"train": 6, "test": 3}
    assert report["sizes"]["largest"] == {"height": 75, "width": 100}
    assert all(name in done.out for name in ("3.png", "wrong.png", "leak.jpg", "'A' and 'a'"))


def test_duplicates_alone_fail_only_when_strict(cli, tmp_path):
    folder = make_scenes(tmp_path / "set", 12)
    shutil.copy(folder / "a/0.png", folder / "a/copy.png")
    assert [cli("check", folder, *flags).status for flags in ([], ["--strict"])] == [0, 1]
    assert cli("check", "nowhere").status == 2


def test_a_group_in_two_splits_is_a_leak_and_a_missing_file_a_problem(cli, tmp_path):
    make_scenes(tmp_path / "set", 8)
    lines = [f"{'ab'[at % 2]}/{at}.png,{at / 2},p{at // 2},{'train' if at < 5 else 'test'}" for at in range(9)]
    Path("set/t.csv").write_text("\n".join(["file,size,patient,split", *lines]))
    flags = ["set/t.csv", "--data.table.group=patient", "--data.task=regression"]
    report = json.loads(cli("check", *flags, "--json").out)
    assert (report["problems"], report["leaks"][0]["group"]) == ({"missing": 1, "leaks": 1}, "p2")
    assert ["size", "0", "1.75", "3.5"] in [line.split() for line in cli("check", *flags).out.splitlines()]
