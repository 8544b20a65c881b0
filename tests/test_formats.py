"""What an earlier release stored still opens, and what a later one stores is refused."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from kit import rows, summary
from PIL import Image
from safetensors.torch import load_file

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


def assert_predicts(run, expected):
    """The saved model gives the expected probabilities."""
    for prediction in finetune.load(run).predict(list(expected)):
        assert prediction.probabilities == pytest.approx(expected[prediction.path], abs=1e-3)


def assert_last_checkpoint_gives(run, expected, side):
    """The last checkpoint gives the expected logits, for images that are enlarged to `side` without smoothing."""
    module = finetune.TransferLearningModel.load_from_checkpoint(f"{run}/checkpoints/last.ckpt").eval()
    pictures = np.stack([Image.open(path).resize((side, side), Image.Resampling.NEAREST) for path in expected])
    logits = module(torch.from_numpy(pictures).permute(0, 3, 1, 2))
    torch.testing.assert_close(logits, torch.tensor(list(expected.values())), atol=1e-3, rtol=0)


def test_the_lora_run_predicts_as_it_did(stored):
    expected = json.loads(Path("lora-expected.json").read_text())
    assert_predicts("lora", expected["probabilities"])
    assert_last_checkpoint_gives("lora", expected["last_logits"], side=16)


def test_the_lora_run_trains_on(stored, cli):
    done = cli("fit", "--resume=lora", "--trainer.max_epochs=4")
    assert done.status == 0, done.err
    assert summary("lora")["kept"].startswith("epoch 3")


def test_the_stopped_run_predicts_as_it_did(stored):
    expected = json.loads(Path("stopped-expected.json").read_text())
    assert_last_checkpoint_gives("stopped", expected["last_logits"], side=32)


def test_the_stopped_run_resumes_to_the_model_of_an_unbroken_run(stored, cli):
    unbroken = json.loads(Path("stopped-expected.json").read_text())["unbroken"]
    done = cli("fit", "--resume=stopped")
    assert done.status == 0, done.err

    # The best epoch came before the stop, so only the checkpoint's callback state holds its weights.
    assert summary("stopped")["kept"] == unbroken["kept"]
    weights = load_file("stopped/model.safetensors")
    for name, tensor in load_file("stopped-unbroken.safetensors").items():
        torch.testing.assert_close(weights[name], tensor, atol=1e-3, rtol=0, msg=name)
    assert_predicts("stopped", unbroken["probabilities"])

    # The optimizer, the EMA and the stages went on from where they were, and so did the stopped epoch's mean loss.
    assert_last_checkpoint_gives("stopped", unbroken["last_logits"], side=32)
    losses = [float(row["train_loss"]) for row in rows("stopped/metrics.csv")]
    assert losses == pytest.approx(unbroken["train_loss"], abs=1e-3)


def test_a_stored_reports_pictures_outlast_its_images(stored, cli):
    before = Path("lora/report.html").read_text(encoding="utf-8").count("data:image/")
    assert before > 1
    shutil.rmtree("stripes")
    assert cli("report", "lora").status == 0
    assert Path("lora/report.html").read_text(encoding="utf-8").count("data:image/") == before


def test_digests_that_were_stored_without_their_last_zero_byte_still_match(stored, cli):
    assert sum(len(row["digest"]) < 32 for row in rows("lora/images.csv")) >= 6
    assert "36 were also trained on" in cli("test", "lora", "--data.test=stripes").out


def test_new_runs_store_whole_digests(stored, fit):
    assert fit("--data.train=stripes", "--out=new").status == 0
    for row in rows("new/images.csv"):
        assert row["digest"] == hashlib.sha256(Path(row["path"]).read_bytes()).hexdigest()[:32]


def test_new_checkpoints_keep_callback_state_under_the_released_keys(run):
    checkpoint = torch.load(run.path / "checkpoints/last.ckpt", weights_only=True)
    assert {"Selection", "Vitals"} <= checkpoint["callbacks"].keys()


def test_a_newer_checkpoint_or_config_is_refused(stored, cli):
    checkpoint = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    checkpoint["finetune"]["format_version"] = 99
    torch.save(checkpoint, "run/checkpoints/last.ckpt")
    assert "format 99" in cli("fit", "--resume=run", "--trainer.max_epochs=3").err
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    Path("run/config.yaml").write_text(yaml.safe_dump(config | {"format_version": 98, "new_key": 1}))
    assert "format 98" in cli("fit", "--resume=run").err
