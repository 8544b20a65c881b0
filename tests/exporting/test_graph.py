"""`finetune export`."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from kit import COLOURS, make_table, tiny_transformers_folder
from PIL import Image

import finetune
from finetune.exporting import graph as export
from finetune.inference.classifier import Classifier

onnxruntime = pytest.importorskip("onnxruntime")

WAYS = {
    "resnet": [],
    "convnext": ["--model.backbone=test_convnext", "--model.head.hidden=[8]", "--model.head.dropout=0.5"],
    "vit with lora": ["--model.backbone=test_vit", "--model.lora.targets=[blocks.1]", "--data.image_size=[32,48]"],
    "dinov2": ["--data.image_size=[32,48]", "--model.pretrained=true"],
    "multilabel": ["--data.table.label=[red,blue]"],
    "regression": ["--data.table.label=[price,share]", "--data.task=regression"],
}
# The time to export grows with the number of layers, and a repeated block brings no new operator.
FEWER_BLOCKS = {
    "convnext": {"depths": [1, 1, 1, 1]},
    "vit with lora": {"depth": 2},
}
SLOW_WAYS = ("convnext", "vit with lora")


@pytest.mark.parametrize("way", [pytest.param(way, marks=pytest.mark.slow if way in SLOW_WAYS else ()) for way in WAYS])
def test_the_file_predicts_as_predict_does_at_any_size_and_batch(way, fit, cli, photos, tmp_path, monkeypatch):
    if way in FEWER_BLOCKS:
        monkeypatch.setattr(timm, "create_model", partial(timm.create_model, **FEWER_BLOCKS[way]))
    flags = [*WAYS[way], "--trainer.max_epochs=1", "--report=false"]
    flags += ["--model.backbone", tiny_transformers_folder(Path("hub"), layers=2)] if way == "dinov2" else []
    flags += ["--data.train", make_table(tmp_path / "set", 40)] if "table" in str(flags) else []
    assert fit(*flags).status == 0
    classifier = finetune.load("run")
    pictures = np.stack([Image.open(photos / name / "0-1.png").resize((333, 97)) for name in COLOURS])
    expected = [list((each.values or each.probabilities).values()) for each in classifier.predict(pictures)]
    for kind in ("onnx", "pt2"):
        done = cli("export", "run", "--format", kind, f"--output=out/model.{kind}")
        assert (done.status, "6 of 6 validation images (100.0%)" in done.out) == (0, True), done.err + done.out
    assert sorted(path.name for path in Path("out").iterdir()) == ["model.onnx", "model.pt2"]

    session = onnxruntime.InferenceSession("out/model.onnx")
    (given,) = session.get_inputs()
    assert (given.name, given.type, given.shape) == ("image", "tensor(uint8)", ["batch", "height", "width", 3])
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == classifier.classes
    assert finetune.__file__.rpartition("/")[0].encode() not in Path("out/model.onnx").read_bytes()
    program = torch.export.load("out/model.pt2").module()
    for answers in (session.run(None, {"image": pictures})[0], program(torch.from_numpy(pictures)).detach()):
        np.testing.assert_allclose(answers, expected, atol=0.02, rtol=0.02)


class NeedsUint8(Classifier):
    """A model with a `forward` of its own, which is only right for the uint8 images that it was trained on."""

    has_custom_forward = True

    def forward(self, images):
        assert images.dtype == torch.uint8
        return super().forward(images.flip(1))


def test_a_custom_forward_is_given_uint8_images(run):
    classifier = finetune.load(run.path)
    classifier.__class__ = NeedsUint8
    images = torch.randint(256, (3, 3, *classifier.image_size), dtype=torch.uint8)
    with torch.no_grad():
        expected = classifier.probabilities(classifier(images))

    run_export = export._write_export(classifier, Path("model.pt2"), is_onnx=False)
    actual = run_export(images.permute(0, 2, 3, 1).numpy())
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_file_that_disagrees_is_not_kept(run, cli, monkeypatch):
    Path("old.pt2").write_text("mine")
    forward = export._EndToEndModel.forward
    monkeypatch.setattr(export._EndToEndModel, "forward", lambda model, image: forward(model, image.flip(-1)))
    done = cli("export", run.path, "--output=old.pt2")
    assert (done.status, "on only 2 of 6" in done.err, Path("old.pt2").read_text()) == (1, True, "mine")


def test_what_is_missing_is_named(run, cli, monkeypatch):
    assert "must be a file that ends in .pt2" in cli("export", run.path, "--format=pt2", "--output=x.onnx").err
    assert "--images" in cli("export", run.path, "--output=x.pt2", "--images=nowhere.png").err
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "pip install onnx" in cli("export", run.path, "--output=x.onnx").err


def test_an_export_that_a_resumed_run_leaves_behind_is_named(fit, cli):
    assert "export" not in fit("--trainer.max_epochs=1").err
    Path("run/model.onnx").write_text("earlier")
    assert "model.onnx is the model from before" in cli("fit", "--resume=run", "--trainer.max_epochs=2").err
    assert Path("run/model.onnx").read_text() == "earlier"
