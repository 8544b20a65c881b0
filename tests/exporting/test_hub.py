"""Exports whole runs in the Hub's layout, and uses the folders as someone without this package would."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub import ModelCard
from kit import COLOURS, ROOT, TINY, make_photos, make_table, rows, tiny_transformers_folder
from PIL import Image
from safetensors.torch import load_file

import finetune
from finetune.data.decoding import decode
from finetune.errors import InputError, TrainingError
from finetune.exporting.hub import fit_images, refit
from finetune.exporting.hub.card import render_card
from finetune.exporting.hub.folder import export_hub
from finetune.exporting.hub.for_timm import TimmModel
from finetune.exporting.hub.licences import Licence
from finetune.exporting.hub.plain_decoding import PlainDecoder
from finetune.exporting.hub.scoring import Scores
from finetune.exporting.hub.stock import StockModel
from finetune.inference import cached_features

HUB = Path("hub")
# These overlap, so that a model makes mistakes. YAML or Markdown would change the names.
CLOSE_COLOURS = {"no": (120, 120, 132), "010": (120, 132, 120), "a_b_": (132, 120, 120)}


def export(run, model=None, images=None, max_drop=None):
    return "\n".join(export_hub(model or finetune.load(run), Path(run), HUB, images=images, max_drop=max_drop))


def quick_fit(train, out="run", model=TINY, epochs=0, keep="auto", **data):
    arguments = {"data": {"image_size": 32, **data}, "trainer": {"max_epochs": epochs}, "report": False}
    return finetune.fit(train, model=model, out=out, keep=keep, **arguments).path


def run_example(image):
    """Run the Python example in the model card, and return its variables."""
    example = re.search(r"```python\n(.*?)```", (HUB / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    variables = {}
    exec(example.replace("MODEL", str(HUB)).replace('"photo.jpg"', repr(str(image))), variables)
    return variables


def predict_with_timm(paths):
    model = timm.create_model(f"local-dir:{HUB}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    with torch.no_grad():
        return model(torch.stack([transform(Image.open(path).convert("RGB")) for path in paths]))


@pytest.fixture(autouse=True)
def _shared_cache(_own_folders, tmp_path_factory, monkeypatch):
    """Compute the features of the shared runs once, and not in every test."""
    monkeypatch.setenv("FINETUNE_CACHE", str(tmp_path_factory.getbasetemp() / "hub-cache"))


@pytest.fixture(scope="module")
def dinov2_run(tmp_path_factory):
    """A run with an export in `hub` beside it, and what that printed in `printed.txt`."""
    folder = tmp_path_factory.mktemp("dinov2")
    train = make_photos(folder / "train", CLOSE_COLOURS)
    test = make_photos(folder / "test", CLOSE_COLOURS, each=10, seed=1)
    backbone = tiny_transformers_folder(folder / "backbone", layers=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FINETUNE_CACHE", str(tmp_path_factory.getbasetemp() / "hub-cache"))
        patch.chdir(folder)
        run = quick_fit(train, folder / "run", {"backbone": backbone}, test=test, image_size=[24, 40])
        Path("printed.txt").write_text(export(run), encoding="utf-8")
    return run


def test_the_pipeline_scores_what_was_printed_and_what_the_card_says(dinov2_run, monkeypatch):
    monkeypatch.chdir(dinov2_run.parent)
    printed = Path("printed.txt").read_text(encoding="utf-8")

    paths = sorted(dinov2_run.parent.glob("test/*/*.png"))
    rankings = transformers.pipeline("image-classification", str(HUB))([str(path) for path in paths])
    accuracy = np.mean([ranking[0]["label"] == path.parent.name for ranking, path in zip(rankings, paths, strict=True)])
    original = json.loads((dinov2_run / "summary.json").read_text())["test"]["accuracy"]
    assert 1 / 3 < accuracy < 1
    assert f"On 30 test images, accuracy goes from {original:.1%} to {accuracy:.1%}" in printed
    assert f"| accuracy | {accuracy:.1%} |" in (HUB / "README.md").read_text(encoding="utf-8")
    assert run_example(paths[0])["scores"][rankings[0][0]["label"]] == pytest.approx(rankings[0][0]["score"])


def test_the_folder_keeps_class_names_and_names_no_local_path(dinov2_run, monkeypatch):
    monkeypatch.chdir(dinov2_run.parent)

    card = ModelCard.load(HUB / "README.md")
    assert card.data.library_name == "transformers"
    assert card.data.pipeline_tag == "image-classification"
    assert card.data.base_model is None
    assert "| a\\_b\\_ | 12 | 2 | 10 |" in card.text
    config = json.loads((HUB / "config.json").read_text())
    assert config["id2label"] == {"0": "010", "1": "a_b_", "2": "no"}
    assert "auto_map" not in config
    for path in HUB.iterdir():
        assert dinov2_run.parent.name.encode() not in path.read_bytes()


def test_test_images_do_not_change_the_weights(dinov2_run):
    with_test = load_file(dinov2_run.parent / HUB / "model.safetensors")["classifier.weight"]
    shutil.copytree(dinov2_run, "moved")
    listing = Path("moved/images.csv")
    listing.write_text(re.sub(r"([/\\])test([/\\])", r"\1gone\2", listing.read_text()))

    assert "training images, out of fold" in export("moved")
    assert torch.equal(load_file(HUB / "model.safetensors")["classifier.weight"], with_test)
    assert "These are estimates" in (HUB / "README.md").read_text(encoding="utf-8")


def test_timm_gives_the_right_classes_and_the_card_works(run, other_photos, monkeypatch):
    monkeypatch.delattr(refit, "_compute_features")  # they must come from the cache
    paths = sorted(other_photos.glob("*/*.png"))
    printed = export(run.path, images=[*paths, __file__])

    assert "a linear probe was fitted on its features of 42 images" in printed
    assert "licence is not known" in printed  # the run did not start from the published weights
    assert "agrees with `predict` on 15 of 15 given images" in printed
    assert [list(COLOURS)[index] for index in predict_with_timm(paths).argmax(1)] == [p.parent.name for p in paths]
    scores = run_example(paths[0])["scores"]
    assert max(scores, key=scores.get) == "blue"
    assert sum(scores.values()) == pytest.approx(1)
    Image.new("RGBA", (8, 8)).save("clear.png")
    assert np.asarray(run_example("clear.png")["image"]).min() == 255


@pytest.mark.slow
def test_computed_features_give_the_same_probe_as_cached_ones(run, other_photos, monkeypatch):
    paths = sorted(other_photos.glob("*/*.png"))
    export(run.path)
    from_cache = predict_with_timm(paths).softmax(1)
    monkeypatch.setattr(StockModel, "find_columns", lambda _: None)
    export(run.path)
    torch.testing.assert_close(predict_with_timm(paths).softmax(1), from_cache, atol=0.01, rtol=0)


def test_exact_features_are_in_fp32_whatever_engine_the_fit_used(run, photos, monkeypatch):
    monkeypatch.delattr(cached_features, "find_engine")
    Path(shutil.copytree(run.path, "run"), "summary.json").write_text(json.dumps(run.summary | {"engine": "int8"}))
    model = finetune.load("run")
    paths = [str(path) for path in sorted(photos.glob("*/*.png"))[:4]]
    features = cached_features.load_features(Path("run"), model, paths, exact=True).pooled(np.arange(4))
    pixels = torch.stack([decode(path, model.image_size) for path in paths])
    torch.testing.assert_close(features, model.features(pixels), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "change", "caveat"),
    [
        ("test", {"test": {"leaked": 2}}, "same group for 2 of the test images"),
        ("test", {"label_edits": {"held_out": {"test": {"dropped": 1}}}}, "test images were relabelled or dropped"),
        ("validation", {}, "also serve to choose and calibrate"),
    ],
)
def test_the_card_says_why_its_metrics_are_too_good(run, kind, change, caveat):
    def render(folder, kind):
        return render_card(folder, stock, "", None, Scores([SimpleNamespace(images="")], {}, kind, is_estimate=False))

    stock = TimmModel.build(finetune.load(run.path))
    changed = {key: (run.summary.get(key) or {}) | value for key, value in change.items()}
    Path(shutil.copytree(run.path, "run"), "summary.json").write_text(json.dumps(run.summary | changed))
    assert caveat in render(Path("run"), kind)
    assert caveat not in render(run.path, "test")


@pytest.mark.parametrize(
    ("settings", "earlier_settings", "licence"),
    [
        ({}, {}, "apache-2.0"),
        ({"pretrained": "mine.safetensors"}, {}, "unknown"),
        ({"pretrained": False}, {}, "unknown"),
        ({"init_from": "earlier"}, {}, "apache-2.0"),
        ({"init_from": "earlier"}, {"pretrained": "mine.safetensors"}, "unknown"),
        ({"init_from": "earlier"}, {"backbone": "another"}, "unknown"),
        ({"init_from": "gone"}, {}, "unknown"),
        ({"init_from": "run"}, {}, "unknown"),
    ],
)
def test_the_card_names_a_licence_only_for_the_published_weights(run, settings, earlier_settings, licence):
    for name, changes in (("run", settings), ("earlier", earlier_settings)):
        Path(name).mkdir()
        config = {"model": {"backbone": "test_resnet", "pretrained": True} | changes}
        Path(name, "config.yaml").write_text(json.dumps(config))
    card = ModelCard(render_card(Path("run"), TimmModel.build(finetune.load(run.path)), "", None, None))
    assert card.data.license == licence
    assert ("licence is not known" in card.text) == (licence == "unknown")
    assert (card.data.base_model is None) == (licence == "unknown")


def test_classes_of_one_image_are_not_cross_validated():
    printed = export(quick_fit(make_photos(Path("few"), each=1), val=0))
    assert "What that costs is not known" in printed
    assert "not calibrated" in printed


def test_a_loss_beyond_max_drop_keeps_nothing(run, monkeypatch):
    def fit_on_wrong_labels(head, data, *args):
        return fit_probe(head, replace(data, labels=(data.labels + 1) % 3), *args)

    fit_probe = refit.fit_probe
    monkeypatch.setattr(refit, "fit_probe", fit_on_wrong_labels)
    with pytest.raises(TrainingError, match=r"(?s)1.0 points that --max_drop allows.*100.0% to 0.0%"):
        export(run.path, max_drop=0.01)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"crop_pct": 0.875}, "prepares images differently"),
        pytest.param({"input_size": [3, 40, 40]}, "another size", marks=pytest.mark.slow),
    ],
)
def test_wrong_preprocessing_keeps_nothing(run, monkeypatch, setting, message):
    def build_wrong_config(self):
        config = build_config(self)
        config["pretrained_cfg"] |= setting
        return config

    build_config = TimmModel._build_config
    monkeypatch.setattr(TimmModel, "_build_config", build_wrong_config)
    with pytest.raises(TrainingError, match=message):
        export(run.path)
    assert not HUB.exists()


def test_wrong_weights_keep_nothing(run, monkeypatch):
    monkeypatch.setattr(StockModel, "set_output_layer", lambda *_: None)
    with pytest.raises(TrainingError, match="differ from the intended"):
        export(run.path)
    assert not HUB.exists()


@pytest.mark.slow
@pytest.mark.parametrize("balance", ["none", "weights"])
def test_the_refit_honours_balance(run, monkeypatch, balance):
    def record(head, data, *args):
        seen.append(data.balanced)
        return fit_probe(head, data, *args)

    seen = []
    fit_probe = refit.fit_probe
    monkeypatch.setattr(refit, "fit_probe", record)
    config = Path(shutil.copytree(run.path, "run"), "config.yaml")
    config.write_text(config.read_text().replace("balance: none", f"balance: {balance}"))
    export("run")
    assert seen == [balance == "weights"]


@pytest.mark.slow
def test_a_large_run_is_fitted_on_a_sample_and_calibrated_on_part_of_it(run, monkeypatch):
    monkeypatch.setattr(fit_images, "_FEWEST_PER_CLASS", 1)
    monkeypatch.setattr(refit, "_MOST_CACHED", 30)
    monkeypatch.setattr(refit, "_NESTED_UP_TO", 10)
    monkeypatch.setattr(refit, "_ENOUGH_HELD_OUT", 10)
    printed = export(run.path)
    assert "a sample of 30 images" in printed
    assert "to 100.0%" in printed


def test_a_sample_of_a_large_run_has_every_class(run, monkeypatch):
    monkeypatch.setattr(fit_images, "_FEWEST_PER_CLASS", 2)
    sample = fit_images.find_fit_images(run.path, finetune.load(run.path), most=1)
    assert np.bincount(sample.images.labels).tolist() == [2, 2, 2]
    assert sample.is_sample


@pytest.mark.slow
def test_a_student_is_fitted_on_what_its_teacher_labelled_too(run):
    train = make_photos(Path("few"), each=4, seed=3)
    pool = make_photos(Path("pool"), each=6, seed=2)
    student = quick_fit(train, model={**TINY, "distill": {"teacher": run.path, "unlabelled": pool}}, val=0)
    printed = export(student)
    assert "its features of 30 images" in printed
    assert "On 12 training images, out of fold" in printed
    assert "| Labelled by a teacher | 18 |" in (HUB / "README.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_fine_tuned_timm_backbone_carries_over(photos, other_photos):
    run = quick_fit(photos, model={**TINY, "freeze": {"trainable": "all"}}, epochs=2, keep="last", val=other_photos)
    assert "On 15 validation images" in export(run)
    exported = load_file(HUB / "model.safetensors")
    trained = finetune.load(run).backbone_state()
    torch.testing.assert_close({name: exported[name] for name in trained}, dict(trained), atol=0, rtol=0)


@pytest.mark.slow
def test_a_multilabel_card_applies_the_thresholds(capsys):
    table = make_table(Path("data"), 36)
    run = quick_fit(table, task="multilabel", table={"label": ["red", "blue"]})
    printed = export(run)
    assert "mean average precision goes from" in printed
    assert "macro F1 goes from" in printed

    capsys.readouterr()
    example = run_example("data/003.png")
    assert sorted(eval(capsys.readouterr().out)) == ["blue", "red"]
    assert example["thresholds"] == json.loads((HUB / "config.json").read_text())["thresholds"]
    assert example["thresholds"] != [0.5, 0.5]


@pytest.mark.slow
def test_the_pipeline_gives_a_regression_in_its_own_units():
    table = make_table(Path("data"), 36)
    backbone = tiny_transformers_folder(Path("backbone"), layers=2)
    run = quick_fit(table, model={"backbone": backbone}, task="regression", table={"label": ["price"]})
    assert "R² goes from" in export(run)
    assert run_example("data/000.png")["scores"]["price"] == pytest.approx(float(rows(table)[0]["price"]), abs=15_000)


@pytest.mark.slow
def test_transparent_images_are_pointed_out(run, other_photos):
    image = Image.open(next(other_photos.glob("red/*.png")))
    image.putalpha(100)
    image.save("clear.png")
    assert "Put them on white" in export(run.path, images=["clear.png"])


def test_images_that_pillow_would_clip_are_refused():
    Image.fromarray(np.full((32, 32), 30_000, np.uint16)).save("deep.png")
    with pytest.raises(InputError, match=r"8-bit RGB, which does not work for deep\.png"):
        PlainDecoder().open("deep.png")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pixel_range": (0, 4095)}, "data.pixel_range"),
        ({"target_offsets": [1e9]}, "float32"),
        ({"subclass": {"class_path": "mine.Model"}}, "your class mine.Model"),
        ({"library": "torchvision"}, "torchvision cannot load"),
        ({"library": "class_path"}, "your own code"),
    ],
)
def test_what_no_stock_class_expresses_is_refused(run, change, message):
    model = finetune.load(run.path)
    vars(model.architecture.backbone if "library" in change else model.architecture).update(change)
    with pytest.raises(InputError, match=f"(?s){message}.*--format onnx"):
        export(run.path, model)


def test_a_checkpoint_that_needs_a_refit_is_refused(run):
    shutil.copy(run.path / "checkpoints/last.ckpt", "bare.ckpt")
    with pytest.raises(InputError, match=r"(?s)a checkpoint lists none.*--format onnx"):
        export("bare.ckpt")


@pytest.fixture
def stored():
    shutil.copytree(ROOT / "tests/stored/format-1", ".", dirs_exist_ok=True)


def test_a_stored_fine_tune_is_calibrated_and_compared_on_validation_images_only(stored, monkeypatch):
    def record(_task, logits, _labels):
        counts.append(len(logits))
        return 1.0

    counts = []
    monkeypatch.setattr(refit, "best_temperature", record)
    assert "On 3 validation images, accuracy" in export("run")
    assert set(counts) == {3}
    assert ModelCard.load(HUB / "README.md").data.license == "unknown"


@pytest.mark.slow
def test_a_stored_lora_run_keeps_its_merged_weights(stored):
    printed = export("lora")

    assert "What that costs is not known" in printed
    assert "not calibrated" in printed
    exported = transformers.AutoModelForImageClassification.from_pretrained(HUB)
    torch.testing.assert_close(exported.dinov2.state_dict(), finetune.load("lora").backbone_state(), atol=0, rtol=0)
    with pytest.raises(InputError, match="--max_drop: the loss cannot be measured"):
        export("lora", max_drop=0.01)


def test_moved_training_images_are_refused(stored):
    Path("stripes").rename("elsewhere")
    with pytest.raises(
        InputError, match=r"(?s)36 of 36 have changed or cannot be read, such as stripes.*--format onnx"
    ):
        export("lora")


@pytest.mark.parametrize(
    ("text", "metadata", "caution"),
    [
        ("Apache-2.0", {"license": "apache-2.0"}, None),
        ('"cc-by-nc-4.0"', {"license": "cc-by-nc-4.0"}, "non-commercial"),
        ("dinov3-license", {"license": "other", "license_name": "dinov3-license"}, "terms of its own"),
        (None, {"license": "unknown"}, "not known"),
    ],
)
def test_licences_become_hub_identifiers(text, metadata, caution):
    licence = Licence.parse(text)
    assert licence.metadata == metadata
    assert caution in licence.caution if caution else licence.caution is None
