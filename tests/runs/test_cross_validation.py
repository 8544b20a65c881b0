"""`cv` in the summary: out-of-fold predictions of the linear probe, and `folds` for any other model."""

import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from kit import TINY, make_photos, make_scenes, make_table, rows, summary
from PIL import Image

import finetune
from finetune.config.model import HeadSettings
from finetune.model import linear_probe
from finetune.model.head import Head
from finetune.model.pooling import Tap
from finetune.runs import cross_validation
from finetune.tasks import MULTICLASS

FINE_TUNED = ["--model.freeze.last_blocks=1", "--trainer.max_epochs=1", "--keep=last"]
NEAR = {"a": (120, 120, 120), "b": (140, 120, 120)}


def make_patients(count=30, shots=4):
    """Each patient's shots look alike, and the label is random. Only a leak can beat chance."""
    rng = np.random.default_rng(0)
    Path("set").mkdir()
    lines = ["path,label,patient"]
    for patient in range(count):
        look = rng.uniform(40, 210, (2, 2, 3)).repeat(16, axis=0).repeat(16, axis=1)
        for shot in range(shots):
            pixels = rng.normal(np.roll(look, 3 * shot, axis=0), 10).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(f"set/{patient}-{shot}.png")
            lines.append(f"{patient}-{shot}.png,{'ab'[patient % 2]},p{patient}")
    Path("set/table.csv").write_text("\n".join(lines))
    return "set/table.csv"


def test_every_image_is_scored_and_that_is_the_headline(fit):
    done = fit("--data.train", make_photos(Path("near"), NEAR, each=30, size=(8, 8)))
    result = summary()
    predictions = rows("run/out_of_fold.csv")
    assert sorted(row["path"] for row in predictions) == sorted(row["path"] for row in rows("run/images.csv"))
    assert result["cv"].keys() >= result["val"].keys()
    assert result["cv"]["accuracy"] == pytest.approx(np.mean([row["label"] == row["predicted"] for row in predictions]))
    assert result["cv"]["interval"][0] < result["cv"]["accuracy"] < result["cv"]["interval"][1] < 1
    assert result["headline"] == "cv"
    assert done.out.startswith(f"Cross-validated accuracy {result['cv']['accuracy']:.1%}")
    page = Path("run/report.html").read_text()
    assert page.index("Cross-validated accuracy") < page.index("Validation accuracy")


def test_separate_images_are_the_headline_and_join_no_fold(fit, run, other_photos):
    assert run.summary["headline"] == "test"
    assert fit("--data.val", other_photos).status == 0
    assert summary()["headline"] == "val"
    assert summary()["cv"]["images"] == 42


def test_without_validation_the_probe_is_saved_and_cross_validated(fit):
    assert fit("--data.val=0").status == 0
    assert summary()["kept"] == "the linear probe"
    assert summary()["cv"]["images"] == 42


def test_a_group_stays_in_one_fold_and_counts_once(fit):
    assert fit("--data.train", make_patients(), "--data.table.group=patient", "--data.table.label=label").status == 0
    cv = summary()["cv"]
    assert cv["groups"] == 30
    assert cv["accuracy"] < 0.7
    assert cv["interval"][1] - cv["interval"][0] > 0.25  # for 120 independent images it is 0.18 at most


def test_a_folds_own_labels_do_not_choose_its_hyperparameters(monkeypatch):
    """The fold's images are scored by members like any others, and those scores must not reach its own tuning."""
    features = torch.randn(60, 16)
    data = linear_probe.ProbeData(features.__getitem__, np.arange(60) % 2, np.arange(60), np.arange(60))
    head = Head(HeadSettings(), [Tap("", "vector", "auto", 16)], 2, True, MULTICLASS)
    tuned_on = []
    tune = MULTICLASS.tune_probe

    def record(_task, held_out, balanced):
        tuned_on.append(len(held_out.targets))
        return tune(held_out, balanced)

    monkeypatch.setattr(type(MULTICLASS), "tune_probe", record)
    _, batches = linear_probe.tune_and_predict_out_of_fold(head, data, 0, 5)
    assert tuned_on == [48] * 5 + [60]
    assert sorted(np.concatenate([indices for indices, _ in batches])) == list(range(60))


@pytest.mark.parametrize(
    ("task", "labels", "metric"),
    [("multilabel", "[red,blue]", "mean_average_precision"), ("regression", "[price,share]", "r2")],
)
def test_the_other_tasks_are_cross_validated(task, labels, metric, fit):
    table = make_table(Path("set"), 60)
    assert fit("--data.train", table, "--data.task", task, "--data.table.label", labels).status == 0
    cv = summary()["cv"]
    assert cv.keys() >= summary()["val"].keys()
    assert cv["images"] == 60
    assert cv[metric] > 0.8
    assert cv["interval"][0] <= cv[metric] <= cv["interval"][1]


def test_a_large_data_set_is_scored_in_part(fit, monkeypatch):
    monkeypatch.setattr(cross_validation, "_NESTED_UP_TO", 10)
    monkeypatch.setattr(cross_validation, "_ENOUGH_IMAGES", 20)
    assert fit().status == 0
    assert 20 <= summary()["cv"]["images"] == len(rows("run/out_of_fold.csv")) < 42


@pytest.mark.parametrize("flags", [FINE_TUNED[:2], ["--model.train_bn=true"], ["--keep=last"]])
def test_a_model_that_the_probe_does_not_describe_gets_no_cv(flags, fit):
    done = fit("--trainer.max_epochs=1", *flags)
    assert summary()["cv"] is None
    assert not Path("run/out_of_fold.csv").exists()
    assert f"on {summary()['val']['images']} images" in done.out


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """A fine-tuned run, another that started from it, the first's images saved again as JPEG, and a bare checkpoint."""
    folder = tmp_path_factory.mktemp("earlier")
    for path in make_scenes(folder / "png", 24).glob("*/*"):
        (folder / "jpeg" / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(folder / "jpeg" / path.parent.name / f"{path.stem}.jpg", quality=90)
    quick = {"data": {"image_size": 32}, "trainer": {"max_epochs": 1}, "report": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FINETUNE_CACHE", str(folder / "cache"))
        finetune.fit(folder / "png", model=TINY | {"freeze": {"last_blocks": 1}}, out=folder / "first", **quick)
        others = make_scenes(folder / "others", 12, seed=1)
        finetune.fit(others, model={"init_from": folder / "first"}, out=folder / "second", **quick)
    shutil.copy(folder / "first/checkpoints/best.ckpt", folder / "bare.ckpt")
    return folder


@pytest.mark.parametrize(
    ("images", "key", "source", "reason"),
    [
        ("png", "init_from", "second", "first was trained on some of the same images"),
        ("jpeg", "init_from", "first", "first was trained on some of the same images"),
        ("png", "pretrained", "first/model.safetensors", "first was trained on some of the same images"),
        ("png", "init_from", "bare.ckpt", "bare.ckpt does not say which images"),
    ],
)
def test_weights_that_may_have_seen_the_images_get_no_cv_and_no_folds(images, key, source, reason, earlier, fit):
    flags = ["--data.train", earlier / images, f"--model.{key}", earlier / source, "--data.val=0", "--report=false"]
    assert reason in fit(*flags, "--trainer.max_epochs=0").err
    assert summary()["cv"] is None
    refused = fit(*flags, "--folds=2", "--out=refused")
    assert refused.status == 2
    assert reason in refused.err
    assert not Path("refused/model.json").exists()


def test_weights_from_other_images_are_cross_validated(earlier, fit):
    assert fit("--model.init_from", earlier / "first", "--trainer.max_epochs=0").status == 0
    assert summary()["cv"]["images"] == 42


def test_classes_that_are_one_group_each_get_no_cv_and_no_advice(fit):
    table = Path(make_patients(8))
    table.write_text(re.sub(r",[ab],(p\d+)", r",\1,\1", table.read_text()))
    done = fit("--data.train", table, "--data.table.group=patient", "--data.table.label=label")
    assert "many classes have only one image, or one group" in done.err
    assert summary()["cv"] is None
    assert summary()["next_steps"] == []


def test_folds_score_every_image_with_a_model_that_never_saw_its_group(fit, cli):
    data = ["--data.train", make_patients(24), "--data.table.group=patient", "--data.table.label=label"]
    assert fit(*data, *FINE_TUNED).status == 0
    weights = Path("run/model.safetensors").read_bytes()
    assert summary()["next_steps"][0]["command"] == "finetune fit --resume run --folds 5"
    assert f"from {summary()['val']['groups']} groups" in cli("validate", "run").out

    Path("set/table.csv").write_text(Path("set/table.csv").read_text().replace(",a,p0", ",new,p0"))
    done = cli("fit", "--resume=run", "--folds=2")
    assert done.status == 0, done.err
    assert {row["label"] for row in rows("run/out_of_fold.csv")} == {"a", "b"}
    cv = summary()["cv"]
    assert (cv["images"], cv["groups"], cv["folds"]) == (96, 24, 2)
    assert cv.keys() >= summary()["val"].keys()
    assert cv["accuracy"] < 0.75
    assert len({row["path"] for row in rows("run/out_of_fold.csv")}) == 96
    assert done.out.startswith("Cross-validated")
    assert "--folds" not in done.out
    assert "Cross-validated accuracy" in Path("run/report.html").read_text()
    assert Path("run/model.safetensors").read_bytes() == weights
    assert not list(Path("run").glob(".folds*"))
    assert "Fold 1" not in cli("fit", "--resume=run", "--folds=2").err


@pytest.mark.slow
def test_stopped_folds_go_on_where_they_were(fit, cli, monkeypatch):
    flags = [*FINE_TUNED, "--folds=2", "--trainer.callbacks", [{"class_path": "kit.Interrupt"}]]
    assert fit(*flags, "--out=unbroken").status == 0
    assert fit(*flags, "--folds=null").status == 0
    monkeypatch.setenv("INTERRUPT", f"step 1 {signal.SIGTERM} 0")
    stopped = cli("fit", "--resume=run", "--folds=2")
    assert stopped.status == 128 + signal.SIGTERM
    assert [line for line in stopped.err.splitlines() if "--resume" in line] == [
        "Stopped. To resume: finetune fit --resume run --folds 2"
    ]
    monkeypatch.delenv("INTERRUPT")
    assert cli("fit", "--resume=run", "--folds=2").status == 0
    assert rows("run/out_of_fold.csv") == rows("unbroken/out_of_fold.csv")


@pytest.mark.parametrize(("task", "labels"), [("multilabel", ["red", "blue"]), ("regression", ["price"])])
def test_folds_work_from_python_for_the_other_tasks(task, labels):
    data = {"task": task, "table": {"label": labels}, "image_size": 32}
    model = TINY | {"head": {"hidden": [4]}}
    run = finetune.fit(make_table(Path("set"), 30), data=data, model=model, trainer={"max_epochs": 1}, folds=2)
    assert run.summary["cv"]["images"] == 30
    assert run.summary == summary(run.path)


def test_a_class_that_a_fold_lacks_counts_as_a_mistake(fit, photos):
    make_photos(shutil.copytree(photos, Path("photos")), {"lone": (200, 200, 0)}, each=1)
    assert fit("--data.train=photos", *FINE_TUNED, "--folds=2").status == 0
    assert summary()["cv"]["images"] == 43
    assert [row["predicted"] != "lone" for row in rows("run/out_of_fold.csv") if row["label"] == "lone"] == [True]


def test_folds_that_cannot_help_are_not_silently_ignored(fit, photos):
    assert "folds must be at least 2" in fit("--folds=1").err
    assert "folds has no effect" in fit("--folds=2").err
    with pytest.raises(finetune.InputError, match="cannot hold Python objects"):
        finetune.fit(photos, model=TINY | {"loss": torch.nn.MultiMarginLoss()}, folds=2)
