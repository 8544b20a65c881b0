"""Runs whose config names a model or a DataModule of the user's."""

import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from kit import TINY, assert_same_ending, rows, summary, tiny_data, trainer
from own_classes import Scaled

import finetune

SCALED = {"class_path": "own_classes.Scaled", "init_args": {"shift": 1e4}}


def stored_config(folder="run"):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


@pytest.mark.parametrize(
    "flags",
    [
        ["--config", {"model": SCALED}],
        ["--model", SCALED],
        ["--model=own_classes.Scaled", "--model.shift=1e4"],
        ["--model.class_path=own_classes.Scaled", "--model.init_args.shift=1e4"],
    ],
    ids=["config", "section", "short flags", "long flags"],
)
def test_each_of_lightningclis_forms_names_the_same_model(flags, fit):
    printed = yaml.safe_load(fit(*flags, "--print_config").out)["model"]
    assert printed["class_path"] == "own_classes.Scaled"
    assert printed["shift"] == 1e4
    assert printed["backbone"] == TINY["backbone"]


def test_a_subclass_predicts_tests_and_exports_once_it_is_trusted(fit, cli, photos):
    done = fit("--model", SCALED, "--trainer.max_epochs=1")
    assert done.status == 0, done.err
    assert stored_config()["model"]["init_args"]["shift"] == 1e4

    commands = [
        ["predict", "run", photos, "--output=out.csv"],
        ["test", "run", "--data.test", photos],
        ["export", "run", "--output=model.onnx"],
    ]
    for command in commands:
        refused = cli(*command)
        assert refused.status == 2
        assert "own_classes.Scaled" in refused.err
        assert "--trust_code" in refused.err
        trusted = cli(*command, "--trust_code")
        assert trusted.status == 0, trusted.err

    # The shift makes the first class win for every image.
    assert {row["label"] for row in rows("out.csv")} == {"blue"}
    session = onnxruntime.InferenceSession("model.onnx")
    images = np.full((1, 32, 32, 3), (190, 60, 60), np.uint8)
    assert session.run(None, {session.get_inputs()[0].name: images})[0].argmax() == 0


def test_a_subclass_resumes_to_the_same_weights(fit, cli, monkeypatch):
    flags = ["--model=own_classes.Scaled", "--model.shift=0.5", "--trainer.max_epochs=3", "--report=false"]
    flags += ["--trainer.callbacks", [{"class_path": "kit.Interrupt"}]]
    assert fit(*flags, "--out=whole").status == 0

    monkeypatch.setenv("INTERRUPT", f"epoch_start 2 {signal.SIGTERM:d} 0")
    assert "--resume run --trust_code" in fit(*flags).err
    monkeypatch.delenv("INTERRUPT")
    assert "--trust_code" in cli("fit", "--resume=run").err
    resumed = cli("fit", "--resume=run", "--trust_code")
    assert resumed.status == 0, resumed.err
    assert_same_ending("run", "whole")


def test_the_stored_config_repeats_the_run(fit, cli):
    assert fit("--model=own_classes.Scaled", "--model.shift=0.5", "--trainer.max_epochs=1").status == 0
    assert cli("fit", "--config=run/config.yaml", "--out=again").status == 0
    assert_same_ending("run", "again")


def test_a_subclass_keeps_its_own_defaults_and_takes_a_module(cli, photos):
    model = {"class_path": "own_classes.FixedBackbone", "init_args": {"activation": {"class_path": "torch.nn.Tanh"}}}
    flags = ["fit", photos, "--model", model, "--data.image_size=32", "--trainer.max_epochs=1"]
    done = cli(*flags, "--out=run")
    assert done.status == 0, done.err
    assert stored_config()["model"]["ema"] == 0.5
    loaded = finetune.load("run", trust_code=True)
    assert any(isinstance(module, torch.nn.Tanh) for module in loaded.modules())

    refused = cli(*flags, "--model.backbone=resnet18", "--out=other")
    assert "model.backbone is set, but FixedBackbone does not take that argument" in refused.err


def test_python_takes_the_class_itself(photos):
    model = {"class_path": Scaled, "init_args": {"shift": 1e4, **TINY}}
    run = finetune.fit(photos, model=model, data={"image_size": 32}, trainer={"max_epochs": 1}, out="run")
    assert run.summary["val"]["accuracy"] == pytest.approx(1 / 3)
    assert stored_config()["model"]["class_path"] == "own_classes.Scaled"


def test_unannotated_defaults_reach_the_class_as_they_are(fit, photos):
    done = fit("--model=own_classes.Boosted", "--trainer.max_epochs=1")
    assert done.status == 0, done.err
    assert {prediction.label for prediction in finetune.load("run", trust_code=True).predict(photos)} == {"blue"}


@pytest.mark.parametrize("way", ["flag", "python"])
def test_an_argument_that_a_file_would_change_is_passed_as_it_is_and_not_stored(way, fit, photos, capsys):
    if way == "flag":
        said = fit("--model=own_classes.Boosted", "--model.boost={2: 1.0e+4}", "--trainer.max_epochs=1").err
    else:
        model = {"class_path": "own_classes.Boosted", "boost": {2: 1e4}, **TINY}
        finetune.fit(photos, model=model, data={"image_size": 32}, trainer={"max_epochs": 1}, out="run")
        said = capsys.readouterr().err
    assert "Annotate its type" in said
    assert {row["predicted"] for row in rows("run/scored.csv")} == {"red"}
    with pytest.raises(finetune.InputError, match="Python object as boost"):
        finetune.load("run", trust_code=True)


def test_finetune_test_uses_a_subclasss_own_step_or_says_that_it_does_not(fit, cli, other_photos):
    assert "Test accuracy 33.3%" in fit("--model=own_classes.TestsOnBlack", "--data.test", other_photos).out
    assert "Test accuracy 33.3%" in cli("test", "run", "--trust_code").out
    untrusted = cli("test", "run")
    assert "Test accuracy 100.0%" in untrusted.out
    assert "add --trust_code" in untrusted.err


def test_init_from_loads_the_layers_that_a_subclass_added(fit, photos):
    assert fit("--model=own_classes.Scaled", "--trainer.max_epochs=2").status == 0
    gain = finetune.load("run", trust_code=True).module.gain
    assert gain != 1
    model = Scaled(init_from="run")
    trainer(max_epochs=0).fit(model, tiny_data(photos))
    assert model.gain == gain


def test_a_subclass_of_our_datamodule_keeps_the_report(fit):
    done = fit("--data.class_path=own_classes.Inverted", "--data.white=200", "--trainer.max_epochs=1")
    assert done.status == 0, done.err
    assert stored_config()["data"]["init_args"]["white"] == 200
    assert Path("run/report.html").exists()


def test_any_datamodule_trains_resumes_and_predicts(cli, photos):
    data = {"class_path": "own_classes.Tensors", "init_args": {"count": 24}}
    done = cli("fit", "--data", data, "--model", TINY, "--trainer.max_epochs=1", "--out=run")
    assert done.status == 0, done.err
    assert "There is no report" in done.err
    assert summary()["val"]["images"] == 9
    assert Path("torn down").exists()
    assert "does not say which images it serves" in cli("report", "run").err

    resumed = cli("fit", "--resume=run", "--trust_code", "--trainer.max_epochs=2")
    assert resumed.status == 0, resumed.err
    assert rows("run/metrics.csv")[-1]["epoch"] == "1"
    assert finetune.load("run").classes == ["red", "green", "blue"]
    assert cli("predict", "run", photos).status == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.class_path=torch.nn.Linear"], "is not a subclass of finetune.TransferLearningModel"),
        (["--data.class_path=torch.nn.Linear"], "is not a subclass of LightningDataModule"),
        (["--model.class_path=own_classes.Scald"], "own_classes.Scald"),
        (["--model=own_classes.Scaled", "--model.shiftt=1"], "Did you mean 'model.shift'"),
        (["--model=own_classes.Scaled", "--model.shift=far"], "model.shift"),
        (["--data=own_classes.OwnValidation"], "OwnValidation.val_dataloader is overridden"),
        (["--model.help=own_classes.Scaled"], "--model own_classes.Scaled --print_config"),
        (["--model", {**SCALED, "shift": 1}], "model.shift is given twice"),
    ],
)
def test_a_wrong_class_or_argument_is_refused_before_any_folder_is_made(flags, message, fit):
    refused = fit(*flags)
    assert refused.status == 2
    assert message in refused.err
    assert not Path("run").exists()
