"""Calibration, and the options of `predict`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from kit import COLOURS, TINY, make_photos, make_scenes, rows, summary
from PIL import Image, ImageOps

import finetune
from finetune.analysis.calibration import best_temperature, calibration_error
from finetune.tasks import MULTICLASS, MULTILABEL


def test_the_temperature_undoes_overconfidence():
    logits = 2 * torch.randn(3000, 4)
    classes, flags = torch.multinomial(logits.softmax(1), 1)[:, 0], torch.bernoulli(logits.sigmoid())
    assert best_temperature(MULTICLASS, 3 * logits, classes) == pytest.approx(3, rel=0.12)
    assert best_temperature(MULTILABEL, logits / 2, flags) == pytest.approx(0.5, rel=0.12)
    assert calibration_error(np.array([0.9] * 10 + [0.5] * 10), np.arange(20) % 2 == 0) == pytest.approx(0.2)


@pytest.mark.parametrize("task", [MULTICLASS, MULTILABEL])
def test_a_few_images_without_a_mistake_do_not_ask_for_certainty(task):
    margins = torch.cat([torch.linspace(2, 4, 30), torch.tensor([0.2])])
    logits = torch.stack([margins, -margins], dim=1)
    labels = torch.zeros(31, dtype=torch.long) if task is MULTICLASS else (logits > 0).float()
    temperature = best_temperature(task, logits, labels)
    confidence = task.activate(logits / temperature)[:, 0]
    assert temperature > 0.3
    assert 0.95 < confidence.mean() < 0.99


def test_logits_that_are_too_large_for_any_temperature_get_the_highest():
    assert best_temperature(MULTICLASS, 1000 * torch.eye(4), torch.arange(4)) == 10


@pytest.mark.parametrize("flags", [[], ["--model.head.solve=false", "--model.head.features=all", "--data.val=0.4"]])
def test_a_saved_model_is_as_sure_as_it_is_right(flags, fit, tmp_path):
    near = {"a": (120, 120, 120), "b": (135, 120, 120), "c": (120, 135, 120)}
    train, test = (make_photos(tmp_path / str(seed), near, each=150, size=(8, 8), seed=seed) for seed in range(2))
    assert fit("--data.train", train, "--data.test", test, *flags).status == 0
    predictions = finetune.load("run").predict(test)
    right = np.array([each.label == Path(each.path).parent.name for each in predictions])
    confidence = np.array([each.confidence for each in predictions])
    assert (0.4 < right.mean() < 0.8, abs(confidence.mean() - right.mean()) < 0.07) == (True, True)
    stored = [float(row["confidence"]) for row in rows("run/scored.csv") if row["split"] == "test"]
    assert stored == pytest.approx(confidence.tolist(), abs=1e-3)
    assert finetune.load("run").architecture.temperature == summary()["temperature"]


def test_top_k_and_min_confidence(run, cli, other_photos):
    sure = finetune.load(run.path).predict(other_photos)
    least = float(np.median([each.confidence for each in sure])) + 1e-7
    assert (
        cli("predict", run.path, other_photos, "--top_k=9", f"--min_confidence={least}", "--output=o.csv").status == 0
    )
    for row, each in zip(rows("o.csv"), sure, strict=True):
        assert (row["status"], row["label"]) == (("ok", each.label) if each.confidence >= least else ("unsure", ""))
        assert ({row[f"label_{at}"] for at in (1, 2, 3)}, row["label_1"]) == (set(COLOURS), each.label)
        assert float(row["confidence"]) > float(row["confidence_2"]) >= float(row["confidence_3"])
    assert {row["status"] for row in rows("o.csv")} == {"ok", "unsure"}
    assert cli("predict", run.path, other_photos, "--min_confidence=80").status == 2


def test_unknown_images_are_marked_and_known_ones_are_not(run, other_photos, tmp_path):
    classifier = finetune.load(run.path)
    strange = [Image.new("RGB", (40, 40), colour) for colour in ("white", "yellow", "black", "cyan")]
    assert {(each.status, each.label) for each in classifier.predict(strange, unknown=True)} == {("unknown", "")}
    assert {each.status for each in classifier.predict(strange)} == {"ok"}
    assert sum(each.status == "ok" for each in classifier.predict(other_photos, unknown=True)) >= 12


@pytest.mark.parametrize("flip", [True, False])
def test_tta_mirrors_only_what_training_could(flip, tmp_path):
    data = {"image_size": 32, "flip": flip, "val": 0}
    run = finetune.fit(make_scenes(tmp_path / "set", 12), model=TINY | {"head": {"solve": False}}, data=data)
    picture = Image.open("set/a/0.png").resize((32, 32))
    one, mirrored = finetune.load(run.path).predict([picture, ImageOps.mirror(picture)], tta=True)
    assert (one.probabilities == pytest.approx(mirrored.probabilities, abs=1e-6)) == flip


def test_stream_reads_no_further_than_it_must(run, other_photos):
    taken = []

    def endless():
        while True:
            taken.append(None)
            yield other_photos / "red/1-0.png"

    assert next(finetune.load(run.path).stream(endless(), batch_size=4)).label == "red"
    assert len(taken) <= 8
