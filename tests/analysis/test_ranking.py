"""`finetune rank`, and `backbone: auto`."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import yaml
from kit import ROOT, OwnBackbone, make_photos, summary
from PIL import Image

import finetune
from finetune.analysis import backbone_ranking
from finetune.cache.frozen_pass import FrozenPart
from finetune.training import warm_start


class Sighted(OwnBackbone):
    def __init__(self):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            super().__init__()


class Blind(Sighted):
    def forward(self, x):
        return super().forward(0 * x)


class Twin(Sighted): ...


SIGHTED, BLIND, TWIN = (f"test_ranking.{name}" for name in ("Sighted", "Blind", "Twin"))


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("many"), each=100, size=(8, 8))


def ranked(cli, *args):
    done = cli("rank", *args, "--output=rank.json")
    assert done.status == 0, done.err
    return done, {each["backbone"]: each for each in json.loads(Path("rank.json").read_text())["backbones"]}


def test_the_weak_are_dropped_early_and_what_cannot_be_had_is_noted(cli, many):
    done, entries = ranked(cli, many, "--backbones", BLIND, "resnet81", SIGHTED, TWIN, "--data.nested=path")
    assert list(entries)[2:] == [BLIND, "resnet81"]
    assert [entries[name]["images"] for name in (SIGHTED, TWIN, BLIND, "resnet81")] == [300, 300, 120, 0]
    assert (entries[BLIND]["note"], entries["resnet81"]["note"][:7]) == ("dropped: clearly behind", "skipped")
    best = entries[SIGHTED]
    assert best["interval"][0] < best["score"] == 1.0
    assert (best["images_per_second"] > 0, best["parameters"]) == (True, 2560)
    assert f"--model.backbone {SIGHTED} --data.nested path\n" in done.out


@pytest.mark.parametrize(("budget", "images"), [(90, 160), (150, 224), (900, 300)])
def test_the_sample_grows_as_far_as_the_time_allows(budget, images, cli, many, monkeypatch):
    """On a clock that moves a quarter of a second for each image that is scored."""
    clock = [0.0]
    evaluate = backbone_ranking._Candidate.evaluate

    def evaluate_slowly(candidate, sample, seed):
        clock[0] += (len(sample) - candidate.entry.images) / 4
        evaluate(candidate, sample, seed)

    monkeypatch.setattr(backbone_ranking._Candidate, "evaluate", evaluate_slowly)
    monkeypatch.setattr(FrozenPart, "images_per_second", lambda _part: 4.0)
    monkeypatch.setattr(backbone_ranking, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    _, entries = ranked(cli, many, "--backbones", SIGHTED, TWIN, BLIND, f"--time_budget={budget}s")
    assert clock[0] <= budget
    assert entries[SIGHTED]["images"] == pytest.approx(images, abs=24)


def test_auto_uses_the_winner_and_its_features_and_never_sees_the_test_images(fit, other_photos, monkeypatch):
    monkeypatch.setattr(backbone_ranking, "CANDIDATES", [BLIND, SIGHTED])
    done = fit("--model.backbone=auto", "--data.test", other_photos)
    assert done.status == 0, done.err
    assert (summary()["backbone"], "Features: 42 from the cache, 0 computed" in done.err) == (SIGHTED, True)
    assert (f"backbone: {SIGHTED}" in Path("run/config.yaml").read_text(), "15 from the cache" in done.err) == (
        True,
        False,
    )


def test_the_model_section_of_best_builds_a_model_outside_a_run_too(monkeypatch, capsys):
    monkeypatch.setattr(warm_start, "DEFAULT_BACKBONE", "test_resnet")
    section = yaml.safe_load((ROOT / "configs/best.yaml").read_text())["model"]
    model = finetune.TransferLearningModel(classes=3, pretrained=False, **section)
    assert model.hparams["backbone"].startswith("test_resnet")
    assert "auto compares backbones only in `finetune fit`" in capsys.readouterr().err


def test_best_reuses_what_the_ranking_computed_in_the_frozen_blocks(fit, monkeypatch):
    monkeypatch.setattr(backbone_ranking, "CANDIDATES", [SIGHTED])
    before = OwnBackbone.images_seen
    done = fit("--config=best", "--model.freeze.last_blocks=1", "--data.batch_size=42", "--report=false")
    assert "Features: 42 from the cache, 0 computed" in done.err
    assert OwnBackbone.images_seen - before < 64 + 42  # two padded batches, and single images that stand in for one


def test_auto_on_a_cpu_compares_the_first_two_that_load(fit, monkeypatch):
    monkeypatch.setattr(backbone_ranking, "CANDIDATES", ["resnet81", BLIND, SIGHTED, TWIN])
    done = fit("--model.backbone=auto")
    assert (summary()["backbone"], BLIND in done.err, TWIN in done.err) == (SIGHTED, True, False)


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--model.init_from={run}", "model.init_from is set"),
        ("--model.pretrained=weights.pt", "model.pretrained names the weights of one"),
        ("--model.freeze.frozen=[layer4.0.bn1]", "the settings name the layers of one"),
        ("--trainer.precision=64", "trainer.precision is 64-true"),
    ],
)
def test_best_keeps_working_with_settings_that_leave_no_choice_of_backbone(flag, reason, cli, photos, run, monkeypatch):
    monkeypatch.setattr(warm_start, "DEFAULT_BACKBONE", "test_resnet")
    torch.save(timm.create_model("test_resnet").state_dict(), "weights.pt")
    flags = ["--model.pretrained=false", "--data.image_size=32", "--report=false", flag.format(run=run.path)]
    done = cli("fit", photos, "--config=best", "--out=run", *flags)
    assert done.status == 0, done.err
    assert f"auto compares no backbones, because {reason}" in done.err
    assert summary()["backbone"].startswith("test_resnet")


def test_a_small_sample_of_many_classes_has_four_images_of_some(cli, monkeypatch):
    colours = {f"class{number}": (6 * number, 0, 0) for number in range(40)}
    for name, colour in colours.items():
        Path("photos", name).mkdir(parents=True)
        for number in range(5):
            noise = np.random.default_rng([number, *colour]).integers(0, 20, (8, 8, 3))
            Image.fromarray((noise + colour).astype(np.uint8)).save(f"photos/{name}/{number}.png")
    class_sizes = []
    cross_validate = backbone_ranking._Candidate.cross_validate

    def record(candidate, sample, seed):
        class_sizes.append(sorted(Counter(candidate.dataset.labels[sample]).values()))
        return cross_validate(candidate, sample, seed)

    monkeypatch.setattr(backbone_ranking._Candidate, "cross_validate", record)
    ranked(cli, "photos", "--backbones", SIGHTED, TWIN)
    assert class_sizes[0] == [4] * 30
    assert class_sizes[-1] == [5] * 40


@pytest.mark.parametrize(("lead", "images", "wins"), [(0.02, 120, False), (0.04, 240, False), (0.06, 240, True)])
def test_a_larger_size_must_lead_on_a_small_sample_and_then_clearly(lead, images, wins, cli, monkeypatch):
    """At 80%, a standard error is 3.7 points on 120 images and 2.6 on 240."""

    def score(candidate, _sample, _seed):
        is_larger = candidate.entry.image_scale > 1
        return 0.8 + is_larger * lead, None

    monkeypatch.setattr(backbone_ranking._Candidate, "cross_validate", score)
    cli("rank", make_photos(Path("photos"), each=80, size=(48, 48)), "--backbones", SIGHTED, "--output=rank.json")
    entries = json.loads(Path("rank.json").read_text())["backbones"]
    assert entries[0 if wins else 1]["image_scale"] == 1.4
    assert entries[0 if wins else 1]["images"] == images


def test_a_larger_size_that_loses_its_first_lead_is_not_run_on_all_images(cli, monkeypatch):
    def score(candidate, sample, _seed):
        is_lucky = candidate.entry.image_scale > 1 and len(sample) == 120
        return 0.8 + 0.05 * is_lucky, None

    monkeypatch.setattr(backbone_ranking._Candidate, "cross_validate", score)
    photos = make_photos(Path("photos"), each=100, size=(48, 48))
    cli("rank", photos, "--backbones", SIGHTED, TWIN, "--output=rank.json")
    entries = json.loads(Path("rank.json").read_text())["backbones"]
    assert [(entry["image_scale"], entry["images"]) for entry in entries] == [(1, 300), (1, 300), (1.4, 240)]


@pytest.mark.parametrize(("lead", "side"), [(0.048, 32), (0.06, 48)])
def test_auto_on_a_cpu_judges_the_larger_size_on_240_images(lead, side, cli, monkeypatch):
    """At 80%, two standard errors are 5.2 points on 240 images, and 4.6 on the 300 that the backbones race on."""
    larger_samples = []

    def score(candidate, sample, _seed):
        if candidate.entry.image_scale == 1:
            return 0.8, None
        larger_samples.append(len(sample))
        return 0.8 + lead, None

    monkeypatch.setattr(backbone_ranking, "CANDIDATES", [SIGHTED, TWIN])
    monkeypatch.setattr(backbone_ranking._Candidate, "cross_validate", score)
    photos = make_photos(Path("photos"), each=100, size=(48, 48))
    flags = ["--model.backbone=auto", "--trainer.accelerator=cpu", "--trainer.max_epochs=0", "--report=false"]
    done = cli("fit", photos, "--out=run", *flags)
    assert done.status == 0, done.err
    assert larger_samples == [120, 240]
    assert json.loads(Path("run/model.json").read_text())["image_size"] == [side, side]


def test_a_larger_size_that_wins_goes_first_and_leaves_the_other_results_alone(cli, monkeypatch):
    def score(candidate, _sample, _seed):
        is_larger = candidate.entry.image_scale > 1
        is_heavy = "Heavy" in candidate.entry.backbone
        return 0.8 + 0.1 * is_larger + 0.01 * is_heavy, None

    monkeypatch.setattr(backbone_ranking._Candidate, "cross_validate", score)
    photos = make_photos(Path("photos"), each=100, size=(48, 48))
    cli("rank", photos, "--backbones", "test_ranking.Heavy", SIGHTED, "--output=rank.json")
    entries = json.loads(Path("rank.json").read_text())["backbones"]
    assert [(entry["backbone"], entry["image_scale"], entry["note"]) for entry in entries] == [
        (SIGHTED, 1.4, "clearly ahead of the smaller size's 80.0%"),
        (SIGHTED, 1, ""),
        ("test_ranking.Heavy", 1, "dropped: not clearly ahead of a smaller backbone"),
    ]


def test_a_larger_size_stops_at_once_if_it_cannot_reach_the_last_sample_in_time(cli, monkeypatch):
    def score(candidate, _sample, _seed):
        return 0.7 + 0.2 * (candidate.entry.image_scale > 1), None

    def estimate(candidate, sample_size):
        return 1e6 if candidate.entry.image_scale > 1 and sample_size > 240 else 0

    monkeypatch.setattr(backbone_ranking._Candidate, "cross_validate", score)
    monkeypatch.setattr(backbone_ranking._Candidate, "estimate_seconds", estimate)
    photos = make_photos(Path("photos"), each=100, size=(48, 48))
    cli("rank", photos, "--backbones", SIGHTED, TWIN, "--output=rank.json")
    larger = json.loads(Path("rank.json").read_text())["backbones"][-1]
    assert (larger["image_scale"], larger["images"], larger["note"]) == (1.4, 120, "too slow for the time budget")


class Heavy(Sighted):
    def __init__(self):
        super().__init__()
        self.ballast = torch.nn.Parameter(torch.zeros(100))


@pytest.mark.parametrize(
    ("lead", "winner", "images"), [(0.0, SIGHTED, 240), (0.02, SIGHTED, 240), (0.04, "test_ranking.Heavy", 300)]
)
def test_a_larger_backbone_must_lead_by_a_standard_error(lead, winner, images, cli, many, monkeypatch):
    """At 80%, a standard error is 2.3 points on 300 images."""

    def score(candidate, _sample, _seed):
        return 0.8 + lead * ("Heavy" in candidate.entry.backbone), None

    monkeypatch.setattr(backbone_ranking._Candidate, "cross_validate", score)
    _, entries = ranked(cli, many, "--backbones", "test_ranking.Heavy", SIGHTED)
    assert (next(iter(entries)), entries["test_ranking.Heavy"]["images"]) == (winner, images)


def test_a_larger_backbone_that_falls_far_behind_is_not_called_a_tie(cli, many, monkeypatch):
    def score(candidate, sample, _seed):
        has_fallen_behind = candidate.entry.backbone != SIGHTED and len(sample) > 120
        return 0.8 - 0.15 * has_fallen_behind, None

    monkeypatch.setattr(backbone_ranking._Candidate, "cross_validate", score)
    _, entries = ranked(cli, many, "--backbones", "test_ranking.Heavy", SIGHTED)
    assert entries["test_ranking.Heavy"]["note"] == "dropped: clearly behind"


def test_auto_takes_the_default_backbone_if_none_can_be_scored(fit, monkeypatch):
    monkeypatch.setattr(backbone_ranking, "CANDIDATES", [SIGHTED, TWIN, BLIND])
    monkeypatch.setattr(backbone_ranking.linear_probe, "predict_out_of_fold", lambda *_: [])
    monkeypatch.setattr(warm_start, "DEFAULT_BACKBONE", "test_resnet")
    done = fit("--model.backbone=auto", "--report=false", "--data.val=0")
    assert "because none could be scored" in done.err
    assert BLIND not in done.err
    assert summary()["backbone"].startswith("test_resnet")


def test_a_wrong_setting_is_refused_before_the_ranking(fit, monkeypatch):
    monkeypatch.setattr(backbone_ranking, "CANDIDATES", [SIGHTED])
    done = fit("--config=best", "--model.loss=torch.nn.CrossEntropyLoss")
    assert done.status == 2
    assert "label_smoothing" in done.err
    assert SIGHTED not in done.err


class FarSighted(Sighted):
    """It sees nothing in an image of under 40 pixels."""

    def forward(self, x):
        return super().forward(x * (x.shape[-1] >= 40))


@pytest.mark.parametrize(
    ("backbone", "photo_side", "sides"),
    [
        ("test_ranking.FarSighted", 64, [48, 32]),
        (BLIND, 64, [32, 48]),  # the larger size is no better
        (SIGHTED, 64, [32]),  # it could not be
        ("test_ranking.FarSighted", 40, [32]),  # the photos have no more detail to give
    ],
)
def test_the_winner_takes_a_larger_size_only_if_that_is_clearly_better(backbone, photo_side, sides, cli, monkeypatch):
    monkeypatch.setattr(backbone_ranking, "CANDIDATES", [backbone])
    photos = make_photos(Path("photos"), each=20, size=(photo_side, photo_side))
    done = cli("rank", photos, "--output=rank.json")
    entries = json.loads(Path("rank.json").read_text())["backbones"]
    assert [entry["image_size"][0] for entry in entries] == sides
    assert ("--data.image_scale 1.4" in done.out) == (sides[0] == 48)

    assert cli("fit", photos, "--model.backbone=auto", "--out=run").status == 0
    assert json.loads(Path("run/model.json").read_text())["image_size"] == entries[0]["image_size"]


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda")
def test_best_chooses_its_backbone_and_size_on_a_gpu(cli, monkeypatch):
    monkeypatch.setattr(backbone_ranking, "CANDIDATES", ["test_ranking.FarSighted"])
    photos = make_photos(Path("photos"), each=20, size=(64, 64))
    flags = ["--model.freeze.last_blocks=1", "--trainer.limit_val_batches=1.0", "--keep=last", "--report=false"]
    done = cli("fit", photos, "--config=best", "--out=run", *flags)
    assert done.status == 0, done.err
    assert summary()["hardware"]["device"] == torch.cuda.get_device_name(0)
    assert summary()["kept"].startswith("epoch 1")
    assert json.loads(Path("run/model.json").read_text())["image_size"] == [48, 48]
