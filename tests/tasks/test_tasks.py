"""Multi-label, regression and imbalance, on the fast path and in fine-tuning."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from kit import COLOURS, TINY, Watch, make_photos, make_table, rows, summary, tiny_data, tiny_model, trainer
from torchmetrics import functional as reference

import finetune
from finetune import metrics
from finetune.model import linear_probe
from finetune.model.head import Head
from finetune.model.pooling import Tap
from finetune.runs.finalize import tune_thresholds
from finetune.tasks import MULTILABEL, REGRESSION, TASKS
from finetune.training.evaluation import Predictions

WAYS = {
    "solved": [],
    "hidden layer": ["--model.head.hidden=[32]", "--model.optimizer.lr=0.01"],
    "fine-tuned": ["--config=finetune", "--data.image_size=64", "--data.augment=flip", "--trainer.max_epochs=2"],
    "trained only": [
        *("--model.freeze.last_blocks=1", "--model.head.solve=false", "--model.head.features=all"),
        *("--model.optimizer.lr=0.01", "--data.batch_size=16", "--data.augment=flip", "--data.mixup=0.1"),
    ],
}
FLAGS, TARGETS = ["red", "blue"], ["price", "share"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return make_table(tmp_path_factory.mktemp("table") / "train", 120)


@pytest.fixture(scope="module")
def other_table(tmp_path_factory):
    return make_table(tmp_path_factory.mktemp("table") / "test", 30, seed=1)


@pytest.mark.parametrize("way", WAYS)
def test_multilabel(way, fit, cli, table, other_table):
    done = fit("--data.train", table, "--data.test", other_table, "--data.table.label", FLAGS, *WAYS[way])
    assert done.status == 0, done.err
    assert (summary()["task"], summary()["test"]["images"]) == ("multilabel", 30)
    assert min(summary()["test"][name] for name in ("mean_average_precision", "macro_f1")) > 0.85
    assert cli("test", "run").out == "".join(done.out.splitlines(keepends=True)[:2])

    cli("predict", "run", other_table.parent, "--output=out.csv")
    predicted, truth = pd.read_csv("out.csv", keep_default_na=False), pd.read_csv(other_table)
    thresholds = json.loads(Path("run/model.json").read_text())["thresholds"]
    assert list(predicted) == ["path", "label", "confidence", "status", *FLAGS, "error"]
    chosen = predicted[FLAGS] >= thresholds
    assert predicted["label"].tolist() == [";".join(row.index[row]) for _, row in chosen.iterrows()]
    assert {"", "red;blue"} <= set(predicted["label"])
    assert (chosen == truth[FLAGS]).all(axis=1).mean() == pytest.approx(summary()["test"]["accuracy"])


@pytest.mark.parametrize("way", WAYS)
def test_regression(way, fit, cli, table, other_table):
    flags = ["--data.task=regression", "--data.table.label", TARGETS, *WAYS[way]]
    done = fit("--data.train", table, "--data.test", other_table, *flags)
    assert done.status == 0, done.err
    assert summary()["test"]["r2"] > 0.7
    Path("bad.png").touch()
    cli("predict", "run", other_table.parent, "bad.png", "--output=out.csv")
    predicted, truth = pd.read_csv("out.csv"), pd.read_csv(other_table)
    assert predicted.iloc[-1][TARGETS].isna().all()
    assert (predicted[TARGETS][:-1] - truth[TARGETS]).abs().mean().mean() == pytest.approx(
        summary()["test"]["mae"], 1e-3
    )


@pytest.mark.parametrize(("task", "label"), [("multilabel", FLAGS), ("regression", TARGETS), ("regression", "price")])
def test_a_run_repeats_validates_teaches_and_starts_another(task, label, fit, cli, table):
    flags = ["--data.train", table, "--data.task", task, "--data.table.label", label, "--trainer.max_epochs=2"]
    first = fit(*flags, "--model.head.solve=false")
    assert first.status == 0, first.err
    assert cli("validate", "run").out.split("(")[0] == first.out.split("(")[0]
    assert cli("fit", "--config=run/config.yaml", "--out=again").status == 0
    assert summary("again")["val"] == summary()["val"]
    done = fit(*flags, "--model.distill.teacher=run", "--model.init_from=run", "--model.train_bn=true", "--out=next")
    assert done.status == 0, done.err
    assert float(rows("next/metrics.csv")[-1]["train_loss_distill"]) > 0


def test_a_stock_trainer_takes_the_task_from_the_classes_and_a_count_must_name_it(table):
    data = tiny_data(table, table={"label": FLAGS})
    fitted = trainer()
    fitted.fit(tiny_model(classes=data.classes), data)
    assert fitted.callback_metrics["val_mean_average_precision"] > 0.9
    with pytest.raises(finetune.InputError, match="is for multilabel, but the model is for multiclass"):
        trainer().fit(tiny_model(classes=2), data)


@pytest.mark.parametrize(("task", "names"), [("multilabel", FLAGS), ("regression", TARGETS)])
def test_a_run_takes_the_task_from_the_data_although_the_classes_are_named(task, names, fit, table):
    done = fit("--data.train", table, "--data.table.label", names, "--data.task", task, "--model.classes", names)
    assert done.status == 0, done.err
    assert summary()["task"] == task


def test_an_added_task_is_checked_and_trained_from_a_table(fit, cli, table, monkeypatch):
    class Robust(type(REGRESSION)):
        name = "robust"

        def default_loss(self, smoothing):
            return torch.nn.L1Loss()

    monkeypatch.setitem(TASKS, "robust", Robust())
    flags = ["--data.table.label", TARGETS, "--data.task=robust"]
    assert "Task: robust" in cli("check", table, *flags).out
    done = fit("--data.train", table, *flags)
    assert done.status == 0, done.err
    assert summary()["task"] == "robust"
    assert "Use auto, multiclass" in cli("check", table, "--data.task=robsut").err


def test_regression_from_the_users_own_loader():
    levels = torch.randint(200, (48,))
    images = (levels.view(-1, 1, 1, 1) + torch.randint(20, (48, 3, 32, 32))).to(torch.uint8)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, 1000.0 * levels), batch_size=16)
    model, fitted = tiny_model(classes=1, task="regression"), trainer(max_epochs=1)
    fitted.fit(model, loader)
    assert fitted.test(model, loader, verbose=False)[0]["test_r2"] > 0.95


@pytest.mark.parametrize(
    ("label", "task", "classes"),
    [
        (lambda at: torch.tensor([at % 2, at % 3 == 0]).float(), "auto", ["0", "1"]),
        (lambda at: ["a", "b"][: at % 3], "auto", ["a", "b"]),
        (lambda at: at / 4, "regression", ["value"]),
    ],
)
def test_a_dataset_serves_each_task(label, task, classes):
    pairs = [(torch.randint(256, (3, 20, 20), dtype=torch.uint8), label(at)) for at in range(20)]
    dataset = torch.utils.data.Subset(pairs, range(20))
    run = finetune.fit(dataset, model=TINY, data={"task": task, "image_size": 32}, trainer={"max_epochs": 1})
    assert finetune.load(run.path).classes == classes


def test_fit_takes_a_dataframe(table):
    data = {"image_size": 32, "table": {"images": table.parent, "label": FLAGS}}
    assert finetune.fit(pd.read_csv(table), model=TINY, data=data).summary["val"]["mean_average_precision"] > 0.9


def test_metrics_agree_with_torchmetrics():
    logits, truth = torch.randn(200, 4).round(decimals=1), torch.rand(200, 4) < 0.3
    ours = MULTILABEL.metrics(MULTILABEL.per_image_rows(logits, truth), [0.61] * 4)
    assert ours["mean_average_precision"] == pytest.approx(
        float(reference.average_precision(logits, truth.long(), "multilabel", num_labels=4))
    )
    for average in ("macro", "micro"):
        theirs = reference.f1_score(logits, truth.long(), "multilabel", 0.61, num_labels=4, average=average)
        assert ours[f"{average}_f1"] == pytest.approx(float(theirs))
    values = logits + torch.randn(200, 4)
    assert REGRESSION.metrics(REGRESSION.per_image_rows(logits, values))["r2"] == pytest.approx(
        float(reference.r2_score(logits, values)), abs=1e-5
    )


def test_thresholds_fall_in_the_gap_and_stay_at_a_half_without_evidence():
    chances = torch.tensor([[0.05, 0.9], [0.1, 0.8], [0.2, 0.1], [0.3, 0.2]])
    truth = torch.tensor([[False, False], [False, False], [True, False], [True, False]])
    assert metrics.best_thresholds(chances, truth) == pytest.approx([0.15, 0.5])


def test_the_reported_f1_does_not_come_from_thresholds_tuned_on_the_same_images():
    model, logits, labels = tiny_model(classes=40, task="multilabel"), torch.randn(40, 40), torch.rand(40, 40) < 0.1
    thresholds, scores = tune_thresholds(model, Predictions(logits, labels.float()))
    flattering = MULTILABEL.metrics(MULTILABEL.per_image_rows(logits, labels), thresholds)
    assert scores["macro_f1"] < flattering["macro_f1"] - 0.1


@pytest.mark.parametrize(("count", "width"), [(30, 60), (600, 10)])
def test_the_regression_head_is_the_textbook_ridge(count, width):
    features, targets, positions = torch.randn(count, width), 50 + 9 * torch.randn(count, 2), np.arange(count)
    head = Head(finetune.HeadSettings(), [Tap("", "vector", "auto", width)], 2, True, REGRESSION)
    head.scale.fit(targets)
    linear_probe.fit_probe(
        head,
        linear_probe.ProbeData(features.__getitem__, targets.numpy(), positions, positions),
        0,
        linear_probe.ProbeHyperparameters(0.3),
    )
    variance = features.var(0, correction=0)
    z = (features - features.mean(0)) / (variance + 1e-3 * variance.mean()).sqrt()
    weight = torch.linalg.solve(z.T @ z / count + 0.3 * torch.eye(width), z.T @ (targets - targets.mean(0)) / count)
    torch.testing.assert_close(head(features), z @ weight + targets.mean(0), atol=1e-2, rtol=1e-4)


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    folder = make_photos(tmp_path_factory.mktemp("lopsided"), {"blue": COLOURS["blue"]}, each=72)
    return make_photos(folder, {"red": COLOURS["red"]}, each=8)


def test_balanced_sampling_draws_each_class_equally(lopsided):
    watch = Watch(lambda _trainer, _model, batch: batch[1])
    trainer(max_epochs=5, callbacks=[watch]).fit(tiny_model(classes=2), tiny_data(lopsided, balance="sampling", val=0))
    assert torch.cat(watch.seen).float().mean() == pytest.approx(0.5, abs=0.08)


def test_class_weights_reach_the_loss_and_stay_out_of_the_checkpoint(lopsided, tmp_path):
    model, fitted = tiny_model(classes=2), trainer(max_epochs=1)
    fitted.fit(model, tiny_data(lopsided, balance="weights", val=0))
    assert model.objective.terms["labels"].weight.tolist() == pytest.approx([80 / 144, 5])
    fitted.save_checkpoint(tmp_path / "x.ckpt")
    assert finetune.TransferLearningModel.load_from_checkpoint(tmp_path / "x.ckpt").classes == ["blue", "red"]


def test_balance_reaches_a_solved_head():
    labels, positions = (torch.arange(2000) % 20 == 0).long(), np.arange(2000)
    features, recalls = torch.randn(2000, 4) + 0.7 * labels[:, None], []
    for balanced in (False, True):
        head = Head(finetune.HeadSettings(), [Tap("", "vector", "auto", 4)], 2, True)
        linear_probe.fit_probe(
            head, linear_probe.ProbeData(features.__getitem__, labels.numpy(), positions, positions, balanced), 0
        )
        recalls.append(head(features[labels == 1]).argmax(1).float().mean())
    assert recalls[0] < 0.3 < 0.65 < recalls[1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--data.task=regression", "--data.table.label=price", "--data.balance=sampling"], "regression has none"),
        (["--data.table.label", FLAGS, "--model.loss=torch.nn.CrossEntropyLoss"], "cross-entropy is for multiclass"),
        (["--data.table.label", FLAGS, "--model.loss=torch.nn.MSELoss", "--data.balance=weights"], "Use sampling"),
        (["--data.table.label", TARGETS], "data.task: regression"),
    ],
)
def test_what_does_not_suit_the_task_is_refused(flags, words, fit, table):
    done = fit("--data.train", table, *flags)
    assert (done.status, words in done.err) == (2, True), done.err
