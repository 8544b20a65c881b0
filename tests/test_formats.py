"""What an earlier release stored still opens, and what a later one stores is refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from kit import summary

import finetune

STORED = sorted((Path(__file__).parent / "stored").glob("format-*"))


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    """A copy of a kept run beside its images. Its paths start from there."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def test_there_is_a_kept_run():
    assert STORED[0].name == "format-1"


def test_the_model_and_its_checkpoint_give_the_answers_that_they_gave(stored):
    classifier = finetune.load("run")
    for prediction in classifier.predict(list(stored)):
        assert prediction.probabilities == pytest.approx(stored[prediction.path], abs=1e-3)
    module = finetune.TransferLearningModel.load_from_checkpoint("run/checkpoints/best.ckpt").eval()
    images = torch.randn(2, 3, *classifier.image_size)
    torch.testing.assert_close(module(images), classifier(images))


def test_the_run_is_scored_resumed_repeated_and_started_from(stored, cli):
    assert "accuracy 100.0%" in cli("test", "run", "--data.test=photos").out
    for flags in (
        ["--config=run/config.yaml", "--model.init_from=run", "--out=again"],
        ["--resume=run", "--trainer.max_epochs=3"],
    ):
        done = cli("fit", *flags)
        assert done.status == 0, done.err
    assert "Going on from epoch 2" in done.err
    assert summary()["status"] == "finished"


def test_its_report_is_written_again_and_it_knows_the_unknown(stored, cli):
    assert cli("report", "run").status == 0
    assert finetune.load("run").predict(torch.zeros(3, 16, 16), unknown=True)[0].status == "unknown"


def test_a_newer_checkpoint_or_config_is_refused(stored, cli):
    checkpoint = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    checkpoint["finetune"]["format_version"] = 99
    torch.save(checkpoint, "run/checkpoints/last.ckpt")
    assert "format 99" in cli("fit", "--resume=run", "--trainer.max_epochs=3").err
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    Path("run/config.yaml").write_text(yaml.safe_dump(config | {"format_version": 98, "new_key": 1}))
    assert "format 98" in cli("fit", "--resume=run").err
