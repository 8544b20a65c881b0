"""report.html, and the lists beside it."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from kit import COLOURS, TINY, make_photos, make_table, rows, summary, tiny_model, tiny_transformers_folder

import finetune
from finetune.analysis.report.cautions import list_cautions
from finetune.analysis.saliency import saliency_maps

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = ["<script>document.title='run'<\\script>", "<img src=x onerror=document.title='run'>", '"><b id=run>&amp;']


@pytest.fixture(scope="module")
def marked_up(tmp_path_factory):
    """A run whose names are markup, with two labels wrong in train and two in test."""
    base = tmp_path_factory.mktemp("markup")
    for seed, split in enumerate(("train", "test")):
        make_photos(base / "set" / split, dict(zip(MARKUP, COLOURS.values(), strict=True)), seed=seed)
        for at in range(2):
            (base / "set" / split / MARKUP[at] / f"{seed}-0.png").rename(
                base / "set" / split / MARKUP[2] / f"{MARKUP[at]}.png"
            )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FINETUNE_CACHE", str(base / "cache"))
        model = TINY | {"freeze": {"stages": [{"epoch": 1, "last_blocks": 1}]}}
        return finetune.fit(
            base / "set", model=model, data={"image_size": 64}, trainer={"max_epochs": 3}, out=base / "<i>run"
        ).path


def page(run="run"):
    return Path(run, "report.html").read_text()


def test_the_lists_name_the_wrong_labels(marked_up):
    wrong = {f"{name}.png": name for name in MARKUP[:2]}
    mistakes = [row for row in rows(marked_up / "mistakes.csv") if row["split"] == "test"]
    assert {Path(row["path"]).name: row["predicted"] for row in mistakes} == wrong
    assert len(mistakes) == round(42 * (1 - summary(marked_up)["test"]["accuracy"]))
    suspects = rows(marked_up / "suspect_labels.csv")
    assert {Path(row["path"]).name: row["suggested_label"] for row in suspects[:2]} == wrong
    assert (len(suspects), suspects[0]["given_label"], float(suspects[2]["score"]) < 0) == (42, MARKUP[2], True)


def test_the_page_starts_with_the_verdict_and_needs_nothing_else(marked_up):
    text = page(marked_up)
    low, high = summary(marked_up)["test"]["interval"]
    assert re.search(r"Test accuracy</h3>\s*<div class=\"big\">95.2%", text)
    assert f"95% interval {low:.1%} to {high:.1%}" in text
    assert all(
        words in text for words in ("Few test images", ">unfreeze<", "Where the model looked", "layer4.0", "Epochs")
    )
    assert not re.search(r"(src|href)=\"(?!data:)|<script|url\(", text)


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_in_a_browser_names_stay_text(marked_up, tmp_path):
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path}/profile", "--dump-dom"]
    url = (marked_up / "report.html").as_uri()
    dom = subprocess.run([CHROMIUM, *flags, url], capture_output=True, text=True, timeout=90, check=True).stdout
    assert "<title>&lt;i&gt;run · finetune</title>" in dom
    assert '<td class="text">"&gt;&lt;b id=run&gt;&amp;amp;</td>' in dom
    without_attributes = re.sub(r'(title|alt)="[^"]*"', "", dom)
    assert not re.search(r"<script|<b id|<img src=\"?x", without_attributes)


def test_report_writes_the_same_page_again_and_does_without_the_images(run, cli, marked_up):
    copy = shutil.copytree(marked_up, "<i>run")
    Path(copy, "report.html").unlink()
    assert cli("report", copy).status == 0
    assert (
        page(copy).partition('id="verdict"')[2].partition('id="run"')[0]
        == page(marked_up).partition('id="verdict"')[2].partition('id="run"')[0]
    )
    for name in ("scored.csv", "suspect_labels.csv"):
        Path(copy, name).write_text(Path(copy, name).read_text().replace(".png", ".gone"))
    assert (cli("report", copy).status, "not found" in page(copy)) == (0, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--data.table.label=[red,blue]"], ["Validation mean average precision", "Accuracy against coverage"]),
        (["--data.table.label=[price,share]", "--data.task=regression"], ["Validation R²", "price: predicted against"]),
        (["--data.table.label=red", "--data.val=0"], ["Cross-validated accuracy"]),
        (["--data.table.label=red", "--data.val=0", "--model.head.hidden=[4]"], ["Not evaluated"]),
    ],
)
def test_each_task_has_its_page(flags, words, fit, tmp_path):
    done = fit("--data.train", make_table(tmp_path / "set", 60), *flags)
    assert done.status == 0, done.err
    assert all(each in page() for each in words)


def test_three_hundred_classes_make_a_small_page(fit, tmp_path):
    rng = np.random.default_rng(0)
    make_photos(tmp_path / "many", {f"class {at}": rng.integers(256, size=3) for at in range(300)}, each=3, size=(8, 8))
    assert fit("--data.train=many", "--data.val=0.34", "--trainer.max_epochs=0").status == 0
    assert (len(page()) < 1_000_000, 'alt="The confusion matrix"' in page()) == (True, True)


def test_a_wrong_label_among_several_is_suspected(fit, tmp_path):
    table = make_table(tmp_path / "set", 60)
    table.write_text(table.read_text().replace("\n003,1,1", "\n003,1,0"))
    assert fit("--data.train", table, "--data.table.label=[red,blue]").status == 0
    first = rows("run/suspect_labels.csv")[0]
    assert (Path(first["path"]).name, json.loads(first["suggested_label"])) == ("003.png", ["red", "blue"])


def test_without_a_report_nothing_of_it_is_written(fit, cli, photos):
    assert fit("--report=false").status == 0
    assert not {"report.html", "suspect_labels.csv"} & {path.name for path in Path("run").iterdir()}
    assert "report: false" in cli("predict", "run", photos, "--unknown").err


@pytest.mark.parametrize(
    "flags",
    [
        ["--trainer.limit_test_batches=0"],
        ["--trainer.limit_test_batches=1", "--data.batch_size=4"],
        ["--model.freeze.last_blocks=1", "--trainer.max_epochs=0"],
        ["--trainer.precision=bf16-true", "--model.freeze.last_blocks=1", "--trainer.max_epochs=1"],
        ["--trainer.precision=64-true", "--data.val=0.02"],
    ],
)
def test_an_unusual_run_still_ends_with_its_report(flags, fit, other_photos):
    (shutil.copytree(other_photos, Path("test")) / "red/1-0.png").rename("test/blue/wrong.png")
    done = fit("--data.test=test", *flags)
    assert done.status == 0, done.err
    assert "no saliency maps" not in done.err
    assert len(rows("run/suspect_labels.csv")) == 42
    assert "Frozen and trainable blocks" in page()


def test_a_resumed_run_keeps_no_report_of_its_earlier_model(fit, cli):
    assert fit().status == cli("fit", "--resume=run", "--trainer.max_epochs=4", "--report=false").status == 0
    assert not Path("run/report.html").exists()


@pytest.mark.parametrize(
    ("stored", "shown", "is_probe"),
    [
        ("the linear probe", "the linear probe", True),
        ("the initial model", "the initial model", False),
        ("epoch 3", "epoch 3", False),
        ("epoch 3 with a refitted linear probe", "epoch 3 with a refitted linear probe", True),
        ("the solved head", "the linear probe", True),
        ("the starting model", "the initial model", False),
        ("epoch 3 with its head solved again", "epoch 3 with a refitted linear probe", True),
    ],
)
def test_the_saved_model_is_described_alike_for_old_and_new_summaries(stored, shown, is_probe, run, cli):
    copy = shutil.copytree(run.path, Path("run"))
    (copy / "summary.json").write_text(json.dumps(summary(copy) | {"kept": stored}))
    assert cli("report", copy).status == 0
    assert f"The saved model is {shown}." in page()
    assert ("fitted in closed form" in page()) == is_probe


def test_the_cautions():
    figures = {"images": 500, "accuracy": 0.9}
    sound = {"val": figures, "test": figures, "skipped": {}, "kept": "epoch 1"}
    curves = [{"epoch": at, "train_loss": 1 / (at + 1), "val_loss": loss} for at, loss in enumerate([0.6, 0.5, 0.8])]
    assert not list_cautions(sound, curves[:2], {"a": 50, "b": 90}, "accuracy")
    troubled = sound | {"val": figures | {"leaked": 3}, "test": {"images": 40, "accuracy": 0.7}}
    titles = [caution.title for caution in list_cautions(troubled, curves, {"a": 2, "b": 90}, "accuracy")]
    assert titles == [
        "Few test images",
        "Data leakage",
        "Validation is optimistic",
        "Overfitting",
        "Class imbalance",
        "Rare classes",
    ]


@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext", "test_vit", "dinov2"])
def test_a_saliency_map_highlights_the_region_that_decides(backbone):
    model = tiny_model(tiny_transformers_folder(Path("hub")) if backbone == "dinov2" else backbone, classes=2)
    images = torch.full((2, 3, 128, 192), 128, dtype=torch.uint8)
    images[0, 0, :48, 144:] = 255
    with torch.no_grad():
        features = model.eval().fc.standardize(model.features(images))
        model.fc.last_linear.weight.copy_(torch.stack([features[0] - features[1]] * 2))
    flags = [each.requires_grad for each in model.parameters()]
    (heat,) = saliency_maps(model, images[:1], torch.tensor([[1.0, 0.0]]))
    row, column = divmod(int(heat.argmax()), 192)
    assert (row < 64, column > 128, float(heat.max())) == (True, True, 1.0)
    assert [each.requires_grad for each in model.parameters()] == flags
