"""`finetune test --output`, and leaks from the training data into a test set."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from kit import make_scenes, make_table, rows, summary
from PIL import Image

from finetune.utils import files


def read_folder(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def leaky(fit):
    """A run, and a table of 12 new images: a copy, a resized JPEG, one of a known patient, and nine that are unseen."""
    train = sorted(make_scenes(Path("train"), 20).glob("*/*"))
    files.write_csv(Path("train.csv"), ["path", "label", "patient"], [(p, p.parent.name, p.stem) for p in train])
    new = sorted(make_scenes(Path("new"), 10, seed=1).glob("*/*"))
    shutil.copy("train/a/0.png", "new/a/copy.png")
    Image.open("train/b/1.png").resize((128, 96)).save("new/b/larger.jpg", quality=90)
    table = [(path, path.parent.name, f"new {path.stem}") for path in new[1:]]
    table += [(new[0], "a", "4"), ("new/a/copy.png", "a", "x"), ("new/b/larger.jpg", "b", "y")]
    files.write_csv(Path("new.csv"), ["path", "label", "patient"], table)
    flags = ["--data.table.group=patient", "--data.table.label=label", "--trainer.max_epochs=0"]
    assert fit("--data.train=train.csv", "--data.test=new.csv", *flags).status == 0


def list_leaks(folder):
    return {
        Path(row["path"]).name: (row["kind"], Path(row["training_path"]).name) for row in rows(folder / "leaks.csv")
    }


LEAKS = {"copy.png": ("copy", "0.png"), "larger.jpg": ("near-duplicate", "1.png"), "0.png": ("group", "4.png")}


def test_the_output_has_metrics_predictions_and_a_report_and_the_run_stays(run, cli, other_photos):
    (shutil.copytree(other_photos, Path("new")) / "red/1-0.png").rename("new/blue/wrong.png")
    before = read_folder(run.path)
    done = cli("test", run.path, "--data.test=new", "--output=results")
    assert done.status == 0, done.err
    assert read_folder(run.path) == before
    assert summary("results")["test"]["accuracy"] == pytest.approx(14 / 15)
    assert len(rows("results/scored.csv")) == 15
    assert [Path(row["path"]).name for row in rows("results/mistakes.csv")] == ["wrong.png"]
    per_class = {row["name"]: row for row in rows("results/per_class.csv")}
    assert float(per_class["blue"]["recall"]) == pytest.approx(5 / 6)
    assert float(per_class["red"]["precision"]) == pytest.approx(4 / 5)
    page = Path("results/report.html").read_text()
    assert "93.3%" in page
    assert "wrong.png" in page
    assert "Leaks" not in page + done.out


@pytest.mark.usefixtures("leaky")
def test_leaks_are_counted_shown_and_left_out_of_a_second_figure(cli):
    done = cli("test", "run", "--data.test=new.csv", "--output=results")
    assert "1 in a training image's group, 1 identical, 1 nearly identical" in done.out
    for folder in (Path("run"), Path("results")):
        assert list_leaks(folder) == LEAKS
        test = summary(folder)["test"]
        assert (test["images"], test["leaked"], test["seen"]) == (12, 3, 1)
        leaked = {row["path"] for row in rows(folder / "leaks.csv")}
        rest = [row for row in rows(folder / "scored.csv") if row["split"] == "test" and row["path"] not in leaked]
        assert test["without_leaks"]["images"] == 9
        assert test["without_leaks"]["accuracy"] == np.mean([row["label"] == row["predicted"] for row in rest])
        assert (folder / "report.html").read_text().count('<figure class="leak">') == 3

    (step,) = [step for step in summary()["next_steps"] if step["title"] == "Remove the leaks"]
    checked = cli(*step["command"].split()[1:])
    assert "larger.jpg" in checked.out


@pytest.mark.usefixtures("leaky")
def test_without_the_training_images_copies_and_groups_are_still_found(cli):
    shutil.rmtree("train")
    done = cli("test", "run", "--output=results")
    assert "near-duplicates are not" in done.err
    assert list_leaks(Path("results")).keys() == {"copy.png", "0.png"}


@pytest.mark.usefixtures("leaky")
def test_a_run_that_stored_no_groups_finds_them_in_its_table(cli):
    columns = ["path", "label", "split", "digest"]
    files.write_csv(
        Path("run/images.csv"), columns, [[row[name] for name in columns] for row in rows("run/images.csv")]
    )
    assert cli("test", "run", "--output=results").status == 0
    assert list_leaks(Path("results")) == LEAKS


def test_a_test_set_of_training_images_has_no_second_figure(run, cli, photos, other_photos):
    assert cli("test", run.path, "--data.test", photos, "--output=results").status == 0
    assert summary("results")["test"]["without_leaks"] is None
    assert cli("test", run.path, "--data.test", other_photos, "--output=results").status == 0
    assert not Path("results/leaks.csv").exists()


@pytest.mark.parametrize(
    ("task", "labels", "column"), [("multilabel", ["red", "blue"], "f1"), ("regression", ["price", "share"], "r2")]
)
def test_the_other_tasks_have_a_row_for_each_output(task, labels, column, fit, cli):
    assert (
        fit("--data.train", make_table(Path("set"), 50), "--data.task", task, "--data.table.label", labels).status == 0
    )
    new = make_table(Path("new"), 12, seed=1)
    assert cli("test", "run/checkpoints/best.ckpt", "--data.test", new, "--output=results").status == 0
    scores = {row["name"]: float(row[column]) for row in rows("results/per_class.csv")}
    assert scores.keys() == set(labels)
    assert min(scores.values()) > 0.6


def test_the_output_replaces_nothing_but_an_earlier_result(run, cli):
    shutil.copytree(run.path, "run")
    Path("labels").mkdir()
    Path("labels/images.csv").write_text("path,label\n")
    before = read_folder(".")
    for output in ("run", "labels", "labels/images.csv", "labels/images.csv/inside"):
        done = cli("test", "run", "--output", output)
        assert done.status == 2
        assert done.err.startswith("error: --output")
    assert read_folder(".") == before
