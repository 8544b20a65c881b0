"""`finetune compare`."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from kit import ROOT, TINY, make_photos, make_scenes, make_table, rows, summary
from PIL import Image

import finetune
from finetune.utils import files

CLASSES = {"<b>grey": (120, 120, 120), "pink": (175, 120, 120), "teal": (120, 170, 170)}
PROBE = {"max_epochs": 0}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Runs on one data set. `untrained` has a head that took a single tiny step, and the others are probes."""
    folder = tmp_path_factory.mktemp("compared")
    train = make_photos(folder / "train", CLASSES, each=30, size=(8, 8))
    test = make_photos(folder / "test", CLASSES, each=15, size=(8, 8), seed=1)
    untrained = {"model": TINY | {"head": {"solve": False}, "optimizer": {"lr": 1e-9}}, "trainer": {"max_steps": 1}}
    variants = {
        "good": {"data": {"test": test}},
        "reseeded": {"data": {"test": shutil.copytree(test, folder / "moved"), "seed": 1}},
        "untested": {"data": {}},
        "untested-reseeded": {"data": {"seed": 1}},
        "untrained": {"data": {"test": test}} | untrained,
        "cheat": {"data": {"test": test, "train": [train, test]}},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FINETUNE_CACHE", str(folder / "cache"))
        for name, settings in variants.items():
            data = {"train": train, "image_size": 32, "val": 0.3} | settings["data"]
            finetune.fit(**{"model": TINY, "trainer": PROBE, **settings, "data": data}, out=folder / name)
    return folder


def edit_table(path, edit):
    table = [edit(row) for row in rows(path)]
    files.write_csv(Path(path), list(table[0]), [row.values() for row in table])


def test_each_run_gets_a_difference_an_interval_and_a_verdict(base, cli):
    done = cli("compare", base / "good", base / "reseeded", base / "untrained", "--json")
    result = json.loads(done.out)
    tie, worse = result["comparisons"]
    assert (result["metric"], result["split"], result["images"]) == ("accuracy", "test", 45)
    assert (tie["run"], tie["verdict"]) == (str(base / "reseeded"), "tie")
    assert worse["verdict"] == "worse"
    accuracies = [summary(base / name)["test"]["accuracy"] for name in ("good", "untrained")]
    assert worse["difference"] == pytest.approx(accuracies[1] - accuracies[0])
    assert worse["interval"][0] < worse["difference"] < worse["interval"][1] < 0
    assert worse["settings"]["model.head.solve"] == [True, False]
    assert worse["model_bytes"] == (base / "untrained/model.safetensors").stat().st_size
    assert worse["lost"][0]["difference"] < -0.3
    assert result == finetune.compare(base / "good", base / "reseeded", base / "untrained")


def test_swapping_the_runs_swaps_the_verdict(base):
    (worse,) = finetune.compare(base / "good", base / "untrained")["comparisons"]
    (better,) = finetune.compare([base / "untrained", base / "good"])["comparisons"]
    assert better["verdict"] == "better"
    assert better["interval"] == pytest.approx([-bound for bound in reversed(worse["interval"])])


def test_the_text_says_which_images_and_what_differs(base, cli):
    out = cli("compare", base / "good", base / "untrained").out
    assert out.startswith("Compared on 45 shared test images")
    assert re.search(r"untrained +\d+\.\d% +-\d+\.\d points +-\d+\.\d to -\d+\.\d +worse +\d+ s +[\d.]+ .B", out)
    assert "model.head.solve: true -> false" in out
    assert "Lost most F1: " in out


@pytest.mark.parametrize(("other", "split"), [("untested", "val"), ("untested-reseeded", "cv")])
def test_without_a_shared_test_set_the_next_best_images_are_used(other, split, base):
    result = finetune.compare(base / "good", base / other)
    assert result["split"] == split
    assert result["images"] == summary(base / other)[split]["images"]
    assert f"The test images are not used: {base / other} has none." in result["notes"]


def test_a_run_that_trained_on_the_others_images_is_refused(base, cli):
    on_test = cli("compare", base / "good", base / "cheat")
    assert on_test.status == 2
    assert "cheat was trained on 45 of the 45 test images" in on_test.err
    on_val = cli("compare", base / "untrained", base / "untested-reseeded")
    assert on_val.status == 2
    assert "untested-reseeded was trained on" in on_val.err
    assert "--data.seed" in on_val.err


def test_a_run_that_trained_on_near_duplicates_of_the_test_images_is_refused(fit, cli):
    make_scenes(Path("train"), 12)
    for path in make_scenes(Path("test"), 20, seed=1).glob("*/*"):
        (Path("again") / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(Path("again") / path.parent.name / f"{path.stem}.jpg", quality=90)
    assert fit("--data.train=train", "--data.test=test", "--trainer.max_epochs=0").status == 0
    assert fit("--data.train=[train,again]", "--data.test=test", "--trainer.max_epochs=0", "--out=leaky").status == 0
    assert "leaky was trained on 20 of the 20 test images" in cli("compare", "run", "leaky").err
    assert "They favour a model that memorises" in cli("compare", "leaky", "leaky").out


def test_the_images_of_a_class_that_a_run_lacks_are_its_mistakes(base, fit):
    shutil.copytree(base / "train", "fewer", ignore=shutil.ignore_patterns("teal"))
    assert fit("--data.train=fewer", "--data.test", base / "test", "--trainer.max_epochs=0").status == 0
    result = finetune.compare(base / "good", "run", output="page.html")
    assert result["images"] == 45
    assert result["comparisons"][0]["score"] == pytest.approx(summary()["test"]["accuracy"] * 30 / 45)
    assert result["comparisons"][0]["lost"][0]["class"] == "teal"


def test_results_are_not_credited_to_another_model_at_the_same_path(base, cli):
    shutil.copytree(base / "good", "run")
    assert cli("test", "run", "--output=results").status == 0
    shutil.copytree(base / "untrained", "run", dirs_exist_ok=True)
    assert "is another model now" in cli("compare", "results", base / "good").err


def test_too_few_shared_images_are_refused(run, cli):
    done = cli("compare", run.path, run.path, "--split=test")
    assert done.status == 2
    assert "the runs share 15, and 20 are needed" in done.err
    assert "finetune test RUN --data.test DATA --output DIR" in done.err


def test_runs_can_be_compared_on_new_test_data(base, cli):
    for name in ("untested-reseeded", "untrained"):
        assert cli("test", base / name, "--data.test", base / "test", "--output", name).status == 0
    result = finetune.compare("untested-reseeded", "untrained", base / "good")
    assert [comparison["verdict"] for comparison in result["comparisons"]] == ["worse", "tie"]
    assert result["baseline"]["seconds"] == summary(base / "untested-reseeded")["seconds"]


def test_an_image_whose_label_changed_is_left_out(base):
    shutil.copytree(base / "good", "relabelled")
    edit_table("relabelled/scored.csv", lambda row: row | {"label": "teal"} if "pink/1-0." in row["path"] else row)
    result = finetune.compare(base / "good", "relabelled")
    assert result["images"] == 44
    assert result["comparisons"][0]["difference"] == 0
    assert "different labels" in result["notes"][0]


def test_the_page_shows_the_images_on_which_the_runs_disagree(base, cli):
    done = cli("compare", base / "good", base / "untrained", "--output=page.html")
    assert done.status == 0
    assert done.out.endswith("Wrote page.html\n")
    page = Path("page.html").read_text()
    good, untrained = (
        {row["path"]: row for row in rows(base / name / "scored.csv") if row["split"] == "test"}
        for name in ("good", "untrained")
    )
    differing = {path for path in good if good[path]["predicted"] != untrained[path]["predicted"]}
    shown = {path.replace("&lt;", "<").replace("&gt;", ">") for path in re.findall('<div title="(.*?)">', page)}
    assert len(shown) >= 15
    assert shown <= differing
    assert page.count("data:image/jpeg") == len(shown)
    assert "<b>grey" not in page
    assert cli("compare", base / "good", base / "good", "--output=page.html").status == 0
    assert "agree on every image" in Path("page.html").read_text()


def test_the_page_replaces_no_other(base, cli):
    Path("mine.html").write_text("<!doctype html>mine")
    for output in ("mine.html", base / "good/report.html"):
        assert cli("compare", base / "good", base / "good", "--output", output).status == 2
    assert Path("mine.html").read_text() == "<!doctype html>mine"


@pytest.mark.parametrize(
    ("task", "labels", "metric"),
    [("multilabel", ["red", "blue"], "mean_average_precision"), ("regression", ["price", "share"], "r2")],
)
def test_the_other_tasks_compare_whatever_the_order_of_their_columns(task, labels, metric, fit, base):
    data = ["--data.train", make_table(Path("set"), 50), "--data.test", make_table(Path("new"), 40, seed=1)]
    data += ["--data.task", task, "--data.table.label"]
    assert fit(*data, labels, "--trainer.max_epochs=0").status == 0
    untrained = ["--model.head.solve=false", "--trainer.max_steps=1", "--model.optimizer.lr=1e-9", "--out=untrained"]
    assert fit(*data, labels[::-1], *untrained).status == 0
    result = finetune.compare("run", "untrained", output="page.html")
    (comparison,) = result["comparisons"]
    assert (result["metric"], result["images"], comparison["verdict"]) == (metric, 40, "worse")
    assert comparison["score"] == pytest.approx(summary("untrained")["test"][metric], abs=1e-3)
    assert "run is closer" in Path("page.html").read_text()
    with pytest.raises(finetune.InputError, match=f"is for {task}"):
        finetune.compare("run", base / "good")


def test_runs_of_the_first_release_compare(monkeypatch):
    monkeypatch.setattr("finetune.analysis.comparison.matching._MIN_IMAGES", 3)
    stored = ROOT / "tests/stored/format-1/run"
    shutil.copytree(stored, "wrong")
    edit_table("wrong/scored.csv", lambda row: row | {"predicted": "red"})
    result = finetune.compare(stored, "wrong", output="page.html")
    assert result["split"] == "val"
    assert result["comparisons"][0]["difference"] == pytest.approx(-2 / 3)
    assert result["comparisons"][0]["settings"] == {}
    assert np.isfinite(result["comparisons"][0]["interval"]).all()


@pytest.mark.parametrize(
    ("others", "words"),
    [([], "two or more"), (["nowhere"], "does not exist"), (["."], "holds no finished run"), (["cut"], "cut short")],
)
def test_bad_input_gets_a_short_message(others, words, base, cli):
    scored = shutil.copytree(base / "good", Path("cut")) / "scored.csv"
    scored.write_text("".join(scored.read_text().splitlines(keepends=True)[:-3]))
    done = cli("compare", base / "good", *others)
    assert done.status == 2
    assert words in done.err
