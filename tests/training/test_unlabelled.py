"""Distillation on unlabelled images."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from kit import (
    COLOURS,
    TINY,
    Watch,
    assert_same_ending,
    ending,
    make_photos,
    make_scenes,
    make_table,
    own_loader,
    rows,
    summary,
    tiny_data,
    tiny_model,
    trainer,
)
from PIL import Image

import finetune
from finetune import run_folder
from finetune.training import unlabelled
from finetune.training.losses import Teacher, TeacherOutputs

FINE_TUNING = {"freeze": {"last_blocks": 1}}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Eighteen unlabelled images. Their folders say what they show, but a fit does not read that."""
    return make_photos(tmp_path_factory.mktemp("pool") / "pool", each=6, seed=2)


def distill(train, teacher, images, *, model=None, data=None, epochs=0, **options):
    model = {**TINY, "distill": {"teacher": teacher, "unlabelled": images}, **(model or {})}
    options = {"out": "run", "report": False, "trainer": {"max_epochs": epochs}, **options}
    return finetune.fit(train, model=model, data={"image_size": 32, **(data or {})}, **options)


def fit_teacher(train, **data):
    data = {"image_size": 32, "val": 0, **data}
    return finetune.fit(train, model=TINY, data=data, trainer={"max_epochs": 0}, report=False, out="teacher").path


def listed(split, folder="run"):
    return {row["path"]: row["label"] for row in rows(f"{folder}/images.csv") if row["split"] == split}


def predict(model, images):
    return {prediction.path: prediction for prediction in finetune.load(model).predict(images)}


def fit_module(model, data, **options):
    """Fit under a stock Trainer, and return the training batches."""
    watch = Watch(lambda _trainer, _model, batch: batch)
    trainer(**{"max_epochs": 1, "callbacks": [watch], **options}).fit(model, datamodule=data)
    return watch.seen


def student(run, pool, **options):
    return tiny_model(distill={"teacher": run.path, "unlabelled": pool}, **options)


def test_a_run_records_the_teachers_labels_and_scores_none_of_them(run, other_photos, pool, capsys):
    distill(other_photos, run.path, pool, data={"val": 0.2}, report=True)

    assert listed("unlabelled") == {path: each.label for path, each in predict(run.path, pool).items()}
    assert summary()["unlabelled"] == {"images": 18, "found": 18}
    assert summary()["train"]["images"] == 12
    assert summary()["val"]["images"] == 3
    assert summary()["cv"]["images"] == 15
    assert "seen" not in summary()["val"]
    assert summary()["temperature"] != 1
    for name in ("scored.csv", "out_of_fold.csv", "suspect_labels.csv"):
        assert {Path(row["path"]).parents[1] for row in rows(f"run/{name}")} == {other_photos}
    assert "18 that a teacher labelled" in Path("run/report.html").read_text(encoding="utf-8")
    assert "had no effect" not in capsys.readouterr().err
    assert len(run_folder.learnt_from(Path("run")) - run_folder.learnt_from(run.path)) == 15 + 18


def test_the_probe_learns_a_class_from_the_teacher_alone(run, pool):
    labelled = make_photos(Path("two"), {name: COLOURS[name] for name in ("blue", "green")}, each=6, seed=3)
    distill(labelled, run.path, pool, model={"classes": list(COLOURS)})

    reds = make_photos(Path("new"), {"red": COLOURS["red"]}, each=4, seed=4)
    assert [each.label for each in predict("run", reds).values()] == ["red"] * 4


def test_images_of_a_class_that_the_student_lacks_are_left_out(run, pool):
    labelled = make_photos(Path("two"), {name: COLOURS[name] for name in ("green", "red")}, each=6, seed=3)
    distill(labelled, run.path, pool)

    assert listed("unlabelled") == {str(path): path.parent.name for path in pool.glob("[gr]*/*")}
    assert summary()["skipped"] == {"teacher_class": 6}


def test_excluded_and_dropped_images_do_not_come_back_and_none_counts_twice(run, other_photos, pool):
    Path("fix.csv").write_text("path,label,action\nred/1-0.png,,drop")
    data = {"exclude": ["blue"], "corrections": "fix.csv"}
    distill(other_photos, run.path, [other_photos, pool / "red", pool / "red"], data=data)
    assert summary()["skipped"]["removed"] == 6
    assert summary()["unlabelled"]["images"] == 6


def test_a_teacher_that_lists_no_images_may_have_seen_the_validation_ones(run, photos, pool):
    Path("bare").mkdir()
    for name in ("model.json", "model.safetensors"):
        shutil.copy(run.path / name, "bare")
    distill(photos, "bare", pool, report=True)
    assert "does not say which images" in summary()["val"]["inherited_leak"]
    assert summary()["temperature"] == 1
    assert "The teacher may know the validation images" in Path("run/report.html").read_text()


def test_duplicates_of_labelled_images_are_left_out_and_the_split_stays(cli, capsys):
    train = make_scenes(Path("train").absolute(), 20)
    test = make_scenes(Path("test").absolute(), 4, seed=1)
    images = make_scenes(Path("pool").absolute(), 6, seed=2)
    teacher = fit_teacher(train, val=0.2)
    held_out = next(iter(listed("val", "teacher")))
    Image.open(held_out).resize((96, 72)).save(images / "like-val.jpg", quality=90)
    Image.open(test / "a/0.png").save(images / "like-test.jpg", quality=90)
    shutil.copy(test / "b/1.png", images / "test.png")
    shutil.copy(next(iter(listed("train", "teacher"))), images / "train.png")
    (images / "broken.png").write_bytes(b"no image")
    distill(train, teacher, images, data={"test": test, "val": 0.2})

    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "too good" in line]
    assert f"The teacher was trained on {len(listed('val'))} of the" in warning
    assert summary()["unlabelled"] == {"images": 6, "found": 11}
    assert summary()["skipped"] == {"unreadable": 1, "held_out": 3, "already_labelled": 1}
    assert {"path": str(images / "like-val.jpg"), "reason": "held_out", "detail": held_out} in rows("run/skipped.csv")
    assert listed("val") == listed("val", "teacher")
    assert summary()["cv"] is None
    assert summary()["val"]["seen"] == len(listed("val"))
    assert summary()["temperature"] == 1
    assert "leaked" not in summary()["test"]

    # A later test on what was unlabelled is a leak, also after the images have been saved again.
    for path in images.glob("[ab]/*.png"):
        Path("later", path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(Path("later", path.parent.name, f"{path.stem}.jpg"), quality=90)
    assert cli("test", "run", "--data.test=later", "--output=scored").status == 0
    assert summary("scored")["test"]["leaks"] == {"near-duplicate": 6}


@pytest.mark.parametrize("cache", [True, False])
def test_epochs_train_on_every_image_with_the_teachers_stored_outputs(run, photos, pool, cache, monkeypatch):
    teacher = finetune.load(run.path)
    monkeypatch.setattr(Teacher, "loss", lambda *_: pytest.fail("The teacher ran in a training step."))
    model = student(run, pool, cache=cache, **FINE_TUNING)
    data = tiny_data(photos, augment="light", views=1)
    batches = fit_module(model, data)

    dataset = data.fit_data.dataset
    assert sum(len(labels) for _, labels, _ in batches) == len(dataset.train) + 18
    assert isinstance(batches[0][0], torch.Tensor) != cache  # with a cache, the frozen blocks run only once
    expected = teacher(data.fit_data.images.pixels(dataset.all_training)).detach()
    stored = torch.from_numpy(data.fit_data.teacher_outputs[dataset.all_training])
    torch.testing.assert_close(stored, expected, atol=1e-2, rtol=1e-2)
    for _, labels, teacher_outputs in batches:
        assert teacher_outputs.outputs.argmax(dim=1).tolist() == labels.tolist()
    assert model.objective.last_terms["distill"] > 0


def test_without_a_cache_nothing_is_stored_for_the_teacher(run, other_photos, pool):
    fit_module(student(run, pool, cache=False), tiny_data(other_photos), max_epochs=0)
    assert not list(Path(os.environ["FINETUNE_CACHE"]).rglob("*.rows"))


class OwnStep(finetune.TransferLearningModel):
    def compute_losses(self, batch):
        images, labels = batch
        return super().compute_losses((images.flip(-1), labels))


@pytest.mark.parametrize(("cls", "mixup"), [(finetune.TransferLearningModel, 0.4), (OwnStep, 0.0)])
def test_the_teacher_sees_the_batch_if_its_images_may_have_been_changed(run, other_photos, pool, cls, mixup):
    model = cls(**TINY, distill={"teacher": run.path, "unlabelled": pool})
    batches = fit_module(model, tiny_data(other_photos, val=0, mixup=mixup))

    assert sum(len(batch[1]) for batch in batches) == 15 + 18
    assert not any(isinstance(part, TeacherOutputs) for batch in batches for part in batch)
    assert model.objective.last_terms["distill"] > 0


def test_balancing_counts_the_teachers_labels(run, other_photos, pool):
    model = student(run, pool / "red")
    fit_module(model, tiny_data(other_photos, val=0, balance="weights"), max_epochs=0)
    assert model.objective.terms["labels"].weight.tolist() == pytest.approx([7 / 5, 7 / 5, 7 / 11])

    data = tiny_data(other_photos, val=0, balance="sampling")
    fit_module(student(run, pool / "red"), data, max_epochs=0)
    assert Counter(data.make_train_sampler(0).weights) == {1 / 5: 10, 1 / 11: 11}


def test_multilabel_images_get_the_labels_that_the_teacher_predicts():
    table = make_table(Path("set"), 24)
    images = make_table(Path("pool").absolute(), 12, seed=1).parent
    data = {"table": {"label": ["red", "blue"]}, "task": "multilabel"}
    teacher = fit_teacher(table, **data)
    distill(table, teacher, images, data=data, epochs=1)

    expected = {path: list(each.labels) for path, each in predict(teacher, images).items()}
    assert {path: json.loads(label) for path, label in listed("unlabelled").items()} == expected
    assert len(set(listed("unlabelled").values())) > 2


def test_regression_images_get_the_teachers_values_whatever_the_order_and_the_offsets():
    table = make_table(Path("set"), 24)
    lines = [f"{row['id']},{1.7e9 + float(row['price']) / 1000},{row['share']}" for row in rows(table)]
    table.write_text("\n".join(["id,time,share", *lines]))
    fewer = table.with_name("fewer.csv")
    latest = sorted(lines, key=lambda line: line.split(",")[1])[4:]  # so that the offset differs
    fewer.write_text("\n".join(["id,time,share", *latest]))
    images = make_table(Path("pool").absolute(), 12, seed=1).parent
    teacher = fit_teacher(table, table={"label": ["time", "share"]}, task="regression")
    distill(fewer, teacher, images, data={"table": {"label": ["share", "time"]}, "task": "regression"}, epochs=1)

    expected = predict(teacher, images)
    assert len(listed("unlabelled")) == 12
    for path, label in listed("unlabelled").items():
        values = expected[path].values
        np.testing.assert_allclose(json.loads(label), [values["share"], values["time"]], rtol=0, atol=0.01)
    errors = [each.values["time"] - expected[path].values["time"] for path, each in predict("run", images).items()]
    assert np.abs(errors).mean() < 20  # the times span 170


@pytest.mark.slow
def test_a_stopped_run_ends_as_an_unbroken_one_and_refuses_other_images(cli, run, other_photos, pool, monkeypatch):
    shutil.copytree(pool, "pool")
    config = {
        "data": {"train": str(other_photos), "image_size": 32, "batch_size": 8, "val": 0.2},
        "model": {
            **TINY,
            **FINE_TUNING,
            "distill": {"teacher": str(run.path), "unlabelled": ["pool/red", "pool/blue"]},
        },
        "trainer": {"max_epochs": 2, "callbacks": [{"class_path": "kit.Interrupt"}]},
        "report": False,
        "seed_everything": 1,  # so that the random backbone is not the teacher's, whose features it would share
    }
    assert cli("fit", "--config", config, "--out=unbroken").status == 0
    with monkeypatch.context() as patch:
        patch.setenv("INTERRUPT", f"step 5 {signal.SIGTERM:d} 0")
        assert cli("fit", "--config", config, "--out=run").status == 128 + signal.SIGTERM
    stored = yaml.safe_load(Path("run/config.yaml").read_text())["model"]["distill"]["unlabelled"]
    assert stored == [str(Path("pool", name).absolute()) for name in ("red", "blue")]

    for other in ("pool/red", "null"):
        refused = cli("fit", "--resume=run", f"--model.distill.unlabelled={other}")
        assert refused.status == 2
        assert "other unlabelled images" in refused.err

    Path("pool").rename("moved")
    shutil.rmtree(os.environ["FINETUNE_CACHE"])
    done = cli("fit", "--resume=run", "--model.distill.unlabelled", ["moved/red", "moved/blue"])
    assert done.status == 0, done.err
    assert_same_ending("run", "unbroken")


def test_a_bare_checkpoint_can_be_the_teacher(run, other_photos, pool):
    shutil.copy(run.path / run_folder.BEST, "teacher.ckpt")
    distill(other_photos, "teacher.ckpt", pool)
    assert listed("unlabelled") == {str(path): path.parent.name for path in pool.glob("*/*")}


@pytest.mark.gpu
@pytest.mark.parametrize("cache", [True, False])
def test_it_works_on_a_gpu(cuda, run, other_photos, pool, cache):
    distill(other_photos, run.path, pool, model={"cache": cache}, trainer={"max_epochs": 1, "accelerator": "cuda"})
    assert listed("unlabelled") == {str(path): path.parent.name for path in pool.glob("*/*")}
    assert "train_loss_distill" in rows("run/metrics.csv")[-1]


def test_sources_are_those_that_predict_takes(pool):
    with zipfile.ZipFile("more.zip", "w") as archive:
        archive.write(pool / "blue/2-0.png", "inner/a.png")
    sources = [str(pool / "red"), str(pool / "green/2-0.png"), "more.zip"]
    images = unlabelled.list_unlabelled(finetune.DistillSettings("teacher", unlabelled=sources))

    assert len(images) == 8
    assert images[-1] == str(Path("more.zip/inner/a.png").absolute())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("nowhere", "nowhere does not exist"),
        ("empty", "empty holds no images"),
        ([], "is empty"),
        ("broken", "1 of 1 images cannot be read"),
        ("labelled", "every image was left out"),
    ],
)
def test_unusable_images_are_refused_by_the_settings_name(run, other_photos, given, message):
    Path("empty").mkdir()
    Path("broken").mkdir()
    Path("broken/a.png").write_bytes(b"no image")
    shutil.copytree(other_photos, "labelled")
    with pytest.raises(finetune.InputError, match=f"model.distill.unlabelled.*{message}"):
        fit_module(student(run, given), tiny_data(other_photos))


def test_it_needs_a_teacher_and_our_own_loader(run, pool):
    with pytest.raises(finetune.InputError, match="needs a teacher"):
        tiny_model(distill={"unlabelled": pool})
    with pytest.raises(finetune.InputError, match="needs the training loader of an ImageDataModule"):
        trainer().fit(student(run, pool), own_loader())


def test_a_temperature_that_left_no_trace_is_named(run, other_photos, pool, capsys):
    settings = {"teacher": run.path, "unlabelled": pool, "temperature": 4}
    distill(other_photos, run.path, pool, model={"distill": settings})
    assert "model.distill.temperature shaped only the epochs" in capsys.readouterr().err


@pytest.mark.slow
def test_a_time_budget_plans_for_batches_with_the_teachers_outputs(run, other_photos, pool):
    distill(other_photos, run.path, pool, model=FINE_TUNING, epochs=1, time_budget="4s")
    assert summary()["batches_per_epoch"][0] >= 1


@pytest.mark.slow
def test_folds_leave_out_the_unlabelled_copies_of_their_own_test_images(run, other_photos, pool):
    distill(other_photos, run.path, [pool, other_photos], model=FINE_TUNING, epochs=1, folds=2)
    assert summary()["cv"]["images"] == 15
    assert summary()["unlabelled"] == {"images": 18, "found": 33}


@pytest.mark.slow
def test_two_ranks_train_as_one_process_does(cli, run, photos, other_photos, pool):
    config = {
        "data": {"train": str(photos), "test": str(other_photos), "image_size": 32},
        "model": {
            **TINY,
            "freeze": {"last_blocks": 1, "bn_stats": True},
            "distill": {"teacher": str(run.path), "unlabelled": [str(pool), str(other_photos / "red")]},
            "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.002}},
        },
        "trainer": {"max_epochs": 1, "accelerator": "cpu"},
    }
    args = ["fit", f"--config={json.dumps(config)}"]
    command = [sys.executable, "-m", "finetune", *args, "--trainer.devices=2", "--data.batch_size=8", "--out=run"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, check=False)
    assert done.returncode == 0, done.stderr
    assert cli(*args, "--data.batch_size=16", "--out=alone").status == 0

    assert rows("run/images.csv") == rows("alone/images.csv")
    assert summary()["skipped"] == {"held_out": 5}
    together, alone = ending("run"), ending("alone")
    for name in (name for name in together if name.startswith("last")):
        torch.testing.assert_close(together[name], alone[name], atol=2e-4, rtol=2e-3)
