"""What a user is told, and can do, when fine-tuning does not beat the linear probe."""

import json
from pathlib import Path

import pytest

from finetune.runs.model_selection import ModelSelection

FINE_TUNE = ("--model.freeze.last_blocks=1", "--trainer.max_epochs=1", "--trainer.limit_val_batches=0")


@pytest.fixture(autouse=True)
def _epochs_score_badly(monkeypatch):
    score = ModelSelection._score

    def spoil(selection, epoch, hyperparameters=None):
        candidate = score(selection, epoch, hyperparameters)
        candidate.scores["accuracy"] = 0.9 if epoch is None else 0.5
        return candidate

    monkeypatch.setattr(ModelSelection, "_score", spoil)


def kept():
    return json.loads(Path("run/summary.json").read_text())["kept"]


def test_the_user_is_given_both_scores_and_can_change_their_mind_without_training(fit, cli):
    assert "did not beat the linear probe (accuracy 50.0% against 90.0%, on 6 validation images)" in fit(*FINE_TUNE).err
    assert kept() == "the linear probe"
    resumed = cli("fit", "--resume=run", "--keep=last")
    assert resumed.status == 0, resumed.err
    assert "images/s" not in resumed.err
    assert kept().startswith("epoch 0")
    assert cli("fit", "--resume=run", "--keep=auto").status == 0
    assert kept() == "the linear probe"


def test_keep_last_saves_the_last_epoch(fit):
    assert "did not beat" not in fit(*FINE_TUNE, "--keep=last").err
    assert kept().startswith("epoch 0")
