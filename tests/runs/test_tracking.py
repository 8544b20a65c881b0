import json
from pathlib import Path

import pytest
import yaml
from kit import rows, summary
from PIL import Image
from pytorch_lightning.loggers import CSVLogger

import finetune
from finetune.runs import recorder

LEARNING = ["--model.freeze.last_blocks=1", "--trainer.max_epochs=2", "--model.head.solve=false"]
MLFLOW = {"class_path": "MLFlowLogger", "init_args": {"tracking_uri": "sqlite:///mlflow.db", "experiment_name": "pets"}}


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # which the logger sets, for this whole process


def from_yaml(logger):
    Path("tracked.yaml").write_text(yaml.safe_dump({"trainer": {"logger": logger}}))
    return "--config=tracked.yaml"


def logged_config():
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    del stored["trainer"]["logger"]
    return stored


def test_tensorboard_gets_the_curves_the_resolved_config_and_a_batch(fit, other_photos):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger = {"class_path": "TensorBoardLogger", "init_args": {"save_dir": "boards"}}
    done = fit(from_yaml(logger), *LEARNING, f"--data.test={other_photos}")
    assert done.status == 0, done.err
    assert "warning" not in done.err.lower()
    (folder,) = Path("boards/lightning_logs").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    losses = [float(row["train_loss"]) for row in rows("run/metrics.csv")]
    assert [each.value for each in events.Scalars("train_loss")] == pytest.approx(losses, rel=1e-4)
    for split in ("val", "test"):
        assert events.Scalars(f"kept_{split}_accuracy")[0].value == pytest.approx(summary()[split]["accuracy"])
    assert yaml.safe_load(events.Tensors("config/text_summary")[0].tensor_proto.string_val[0]) == logged_config()
    (picture,) = events.Images("training batch")
    assert (picture.width, picture.height) == Image.open("run/training_batch.jpg").size
    assert yaml.safe_load((folder / "hparams.yaml").read_text())["data.image_size"] == [32, 32]


def test_mlflow_gets_them_on_a_local_store_and_the_report_too(fit, other_photos):
    from mlflow import MlflowClient

    done = fit(from_yaml(MLFLOW), *LEARNING, f"--data.test={other_photos}")
    assert done.status == 0, done.err
    assert "warning" not in done.err.lower()
    client = MlflowClient("sqlite:///mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("pets").experiment_id])
    assert (run.info.status, run.data.params["data.image_size"]) == ("FINISHED", "[32, 32]")
    assert run.data.metrics["kept_test_accuracy"] == summary()["test"]["accuracy"]
    assert len(client.get_metric_history(run.info.run_id, "train_loss")) == 2
    assert not any("mlflow.db" in value for value in run.data.params.values())
    artifacts = Path(client.download_artifacts(run.info.run_id, "", str(Path.cwd() / "cache")))
    assert yaml.safe_load((artifacts / "config.yaml").read_text()) == logged_config()
    assert json.loads((artifacts / "summary.json").read_text()) == summary()
    assert Image.open(artifacts / "training-batch.png").size == Image.open("run/training_batch.jpg").size
    report = (artifacts / "report.html").read_text()
    assert ("mlflow.db" in report, "  callbacks:" in report, "  precision:" in report) == (False, True, True)


def test_a_run_that_fails_after_its_epochs_is_not_shown_as_finished(fit, monkeypatch):
    def full_disk(*_):
        raise finetune.TrainingError("No space left on device")

    statuses = []
    monkeypatch.setattr(recorder, "save_model", full_disk)
    monkeypatch.setattr(CSVLogger, "finalize", lambda _logger, status: statuses.append(status))
    assert fit(from_yaml({"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}})).status == 1
    assert statuses[-1] == "failed"


def test_a_store_that_cannot_be_opened_is_refused_before_any_work(fit):
    done = fit(from_yaml({"class_path": "MLFlowLogger", "init_args": {"tracking_uri": "sqlit:///mlflow.db"}}))
    assert (done.status, done.err.startswith("error: trainer"), Path("run").exists()) == (2, True, False)


def test_a_logger_that_refuses_the_config_does_not_end_the_run(fit, monkeypatch):
    def refuse(*_):
        raise OSError("too many parameters")

    monkeypatch.setattr(CSVLogger, "log_hyperparams", refuse)
    done = fit(from_yaml({"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}))
    assert (done.status, summary()["status"], "too many parameters" in done.err) == (0, "finished", True)
