"""The command line of `finetune fit`: its help, its positional argument, and Lightning's flags under it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from kit import TINY, rows, summary

from finetune.config.options import walk_options
from finetune.config.run import SECTIONS, RunConfig


def named_in(text):
    return set(re.findall(r"^  --([\w.]+)", text, re.MULTILINE))


@pytest.mark.parametrize("command", ["fit", "validate", "test"])
def test_help_is_short_and_says_how_to_see_the_rest(command, cli):
    shown = cli(command, "--help")
    assert shown.status == 0
    assert len(shown.out.splitlines()) <= 150
    assert f"finetune {command} --help all" in shown.out


def test_the_common_options_exist_and_the_full_help_has_every_option(cli):
    common = named_in(cli("fit", "--help").out)
    everything = cli("fit", "--help", "all").out
    assert {declared.key for declared in walk_options(RunConfig)} - set(SECTIONS) <= named_in(everything)
    assert "trainer.overfit_batches" in named_in(everything)
    listed = named_in(everything.removeprefix(cli("fit", "--help").out.partition("\nMore options")[0]))
    assert common - listed == {"config", "print_config", "model.optimizer.lr"}
    assert cli("fit", "--model.optimizer.lr=0.1", "--print_config").status == 0


def test_a_help_topic_shows_its_own_section_only(cli):
    assert {key.partition(".")[0] for key in named_in(cli("fit", "--help", "data").out)} == {"data"}
    assert "data.augment" not in named_in(cli("test", "--help=data").out)
    assert "data, model, trainer, all" in cli("fit", "--help", "modle").err


def test_help_does_not_wait_for_torch():
    code = "import sys; from finetune.cli.main import main; main(['fit', '-h', 'model']); print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("\nFalse\n")


@pytest.mark.parametrize("position", [0, 2, 4])
def test_the_data_can_be_given_without_a_flag(position, cli, photos):
    args = ["--trainer.max_epochs", "-1", "--config", "finetune", "--print_config"]
    args.insert(position, str(photos))
    printed = yaml.safe_load(cli("fit", *args).out)
    assert printed["data"]["train"] == str(photos)
    assert printed["trainer"]["max_epochs"] == -1


def test_fit_on_a_folder_alone_trains_on_it(cli, photos):
    assert cli("fit", photos, "--model", TINY, "--data.image_size=32", "--out=run").status == 0
    assert summary()["train"]["images"] == 36


def test_data_that_is_given_twice_is_refused(cli, photos):
    assert "given twice" in cli("fit", photos, "--data.train", photos).err


@pytest.mark.parametrize("flag", ["overfit_batches=1", "fast_dev_run=true", "profiler=simple", "detect_anomaly=true"])
def test_a_debugging_flag_ends_in_a_whole_run(flag, fit):
    done = fit(f"--trainer.{flag}", "--model.freeze.last_blocks=1", "--trainer.max_epochs=2")
    assert done.status == 0, done.err
    assert summary()["status"] == "finished"


@pytest.mark.parametrize(
    "flag",
    ["barebones=true", "callbacks=[LearningRateFinder]", "callbacks=[BatchSizeFinder]", "callbacks=[WeightAveraging]"],
)
def test_what_a_run_cannot_honour_is_refused_by_name(flag, fit):
    refused = fit(f"--trainer.{flag}")
    assert refused.status == 2
    assert re.search(r"barebones|\w+Finder|WeightAveraging", flag)[0] in refused.err
    assert not Path("run").exists()


def test_own_metrics_reach_the_runs_files_and_a_monitor(fit, cli, other_photos):
    metrics = {"auroc": {"class_path": "torchmetrics.AUROC", "init_args": {"task": "multiclass", "num_classes": 3}}}
    stopping = {"class_path": "EarlyStopping", "init_args": {"monitor": "val_auroc", "mode": "max", "patience": 1}}
    flags = ["--model.metrics", metrics, "--trainer.callbacks", [stopping], "--trainer.max_epochs=9"]
    done = fit(*flags, "--data.test", other_photos)
    assert done.status == 0, done.err
    assert [row["val_auroc"] for row in rows("run/metrics.csv")] == ["1.0"] * 3
    assert summary()["test"]["auroc"] == 1
    assert "auroc 1" in done.out
    assert "auroc 1" in cli("test", "run").out


def test_a_section_with_nothing_under_it_keeps_the_earlier_settings(fit):
    Path("empty.yaml").write_text("data:\nmodel:\ntrainer:\n  # max_epochs: 5\n")
    done = fit("--config", "empty.yaml", "--print_config")
    printed = yaml.safe_load(done.out)
    assert printed["trainer"]["devices"] == 1
    assert printed["model"]["backbone"] == "test_resnet"
    assert printed["data"]["image_size"] == 32
