"""The next steps at the end of a fit, and the warning for settings that had no effect."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from kit import COLOURS, make_photos, summary

from finetune.analysis.advice import list_next_steps
from finetune.tasks import MULTICLASS


def list_titles(folder="run"):
    return [step["title"] for step in summary(folder)["next_steps"]]


def follow(cli, title):
    """Run a step's command, and return the new run's summary."""
    (step,) = [step for step in summary()["next_steps"] if step["title"] == title]
    done = cli(*shlex.split(step["command"])[1:], "--out=next")
    assert done.status == 0, done.err
    return summary("next")


def test_a_run_with_nothing_to_improve_gets_no_advice(fit):
    done = fit()
    assert list_titles() == []
    assert "Next steps" not in done.out + Path("run/report.html").read_text()
    assert "warning" not in done.err


def test_many_wrong_labels_end_the_fit_and_open_the_report(fit):
    photos = make_photos(Path("my photos"), each=60, size=(8, 8))
    for number in range(7):
        (photos / f"red/0-{number}.png").rename(photos / f"blue/red-{number}.png")
        (photos / f"green/0-{number}.png").rename(photos / f"red/green-{number}.png")
    done = fit("--data.train", photos, "--out=run")
    assert list_titles() == ["Check the labels"]
    assert done.out.endswith("finetune review run\n")
    page = Path("run/report.html").read_text()
    assert page.index("Check the labels") < page.index("Per-class metrics")


def test_two_classes_that_are_the_same_are_named(fit, cli):
    photos = make_photos(Path("photos"), COLOURS | {"crimson": COLOURS["red"]}, each=25, size=(8, 8))
    assert fit("--data.train", photos).status == 0
    assert list_titles()[0] == "Look at crimson and red"
    assert follow(cli, "Look at crimson and red")["status"] == "finished"
    assert "image_size:\n  - 48\n  - 48" in Path("next/config.yaml").read_text()


def test_a_test_sets_mistakes_lead_to_no_advice(fit):
    swapped = {"blue": COLOURS["red"], "red": COLOURS["blue"], "green": COLOURS["green"]}
    assert fit("--data.test", make_photos(Path("test"), swapped, each=20, seed=1)).status == 0
    assert summary()["test"]["accuracy"] < 0.4
    assert list_titles() == []


def test_fine_tuning_that_lost_to_the_probe_leads_to_the_frozen_fit(fit, cli):
    photos = make_photos(Path("photos"), {"a": (120, 120, 120), "b": (160, 120, 120)}, each=21, size=(8, 8))
    flags = ["--model.freeze.trainable=all", "--trainer.max_epochs=1", "--model.optimizer.lr=0.3"]
    assert fit("--data.train", photos, *flags).status == 0
    assert list_titles() == ["Leave the backbone frozen"]
    frozen = follow(cli, "Leave the backbone frozen")
    assert frozen["start"] == summary()["start"]
    assert frozen["cv"]["images"] == 42


def test_rare_classes_that_are_taken_for_common_ones_lead_to_balancing(fit, cli):
    make_photos(Path("photos"), {"common": (120, 120, 120)}, each=120, size=(8, 8))
    make_photos(Path("photos"), {"rare": (136, 120, 120)}, each=20, size=(8, 8), seed=1)
    assert fit("--data.train=photos").status == 0
    balanced = follow(cli, "Weigh the rare classes")
    assert balanced["cv"]["balanced_accuracy"] > summary()["cv"]["balanced_accuracy"]


@pytest.mark.parametrize(
    ("half", "gain", "titles"),
    [
        (0.7, [0.05, 0.15], ["Label more images"]),
        (0.77, [-0.02, 0.08], []),
        (0.8, [-0.01, 0.01], ["Try other features"]),
    ],
)
def test_the_learning_curve_speaks_only_when_it_is_clear(half, gain, titles, run):
    curve = [{"fraction": 0.5, "accuracy": half, "gain": gain}, {"fraction": 1.0, "accuracy": 0.8}]
    steps = list_next_steps(run.path, run.summary | {"learning_curve": curve}, MULTICLASS, list(COLOURS))
    assert [step.title for step in steps] == titles


def test_the_learning_curve_rises_where_images_are_scarce(fit):
    rng = np.random.default_rng(0)
    colours = {f"class {number}": rng.integers(70, 190, 3) for number in range(12)}
    assert fit("--data.train", make_photos(Path("photos"), colours, each=8, size=(8, 8))).status == 0
    quarter, half, whole = (point["accuracy"] for point in summary()["learning_curve"])
    assert max(quarter, half) < whole == summary()["cv"]["accuracy"]
    assert "accuracy with fewer labels" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--model.optimizer.lr=0.01"], "model.optimizer.lr"),
        (["--trainer.max_epochs=3"], "trainer.max_epochs"),
        (["--config", {"trainer": {"max_epochs": 2}}], "trainer.max_epochs"),
        (["--trainer.max_epochs=0", "--model.scheduler=constant"], "model.scheduler"),
    ],
)
def test_a_setting_that_the_saved_probe_never_saw_is_named(flags, named, fit):
    assert f"warning: {named} shaped only the epochs, and had no effect" in fit(*flags).err


def test_settings_that_had_an_effect_or_were_left_alone_are_not_named(fit, cli, run):
    assert "no effect" not in fit("--model.head.solve=false", "--trainer.max_epochs=1").err
    assert "no effect" not in cli("fit", "--config", run.path / "config.yaml").err
