"""Regression targets that float32 cannot tell apart, such as timestamps and coordinates, keep their precision."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torchmetrics
from kit import COLOURS, TINY, Watch, make_photos, rows, summary, tiny_data, tiny_model, trainer
from PIL import Image
from safetensors.torch import load_file

import finetune
from finetune.exporting.exact_file import export_exact
from finetune.exporting.graph import EndToEndModel
from finetune.tasks import REGRESSION

EPOCH = 1_700_000_000
STEPS = {"blue": 0, "green": 10, "red": 20}
LATITUDE = 48.1371079


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("colours"), each=12, size=(32, 32))


def write_table(folder, start, name):
    """Each colour has a time from `start` on, a latitude, and an ordinary target."""
    lines = ["path,taken,latitude,size"]
    for path in sorted(folder.glob("*/*.png")):
        step = STEPS[path.parent.name]
        lines.append(f"{path},{start + step},{LATITUDE + step * 1e-7:.7f},{step / 100}")
    Path(name).write_text("\n".join(lines))
    return Path(name).absolute()


def data_options(label="taken"):
    return {"task": "regression", "table": {"label": label}, "image_size": 32}


def fit_run(table, out, label="taken", model=None, data=None, **options):
    options = {"trainer": {"max_epochs": 1}, "report": False, **options}
    data = data_options(label) | (data or {})
    return finetune.fit(table, model=TINY | (model or {}), data=data, out=out, **options).path


def examples(folder):
    return [folder / colour / "0-0.png" for colour in COLOURS]


def example_batch(folder):
    pictures = np.stack([Image.open(path) for path in examples(folder)])
    return torch.from_numpy(pictures).permute(0, 3, 1, 2)


def predict(run, folder, name="taken"):
    return [prediction.values[name] for prediction in finetune.load(run).predict(examples(folder))]


def near(start, tolerance=2):
    return pytest.approx([start + step for step in STEPS.values()], abs=tolerance, rel=0)


@pytest.fixture(scope="module")
def table(folder):
    return write_table(folder, EPOCH + 1, folder / "table.csv")


@pytest.fixture(scope="module")
def precise_run(tmp_path_factory, table):
    """A finished run on all three targets. Shared, so never change it."""
    out = tmp_path_factory.mktemp("precise")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FINETUNE_CACHE", str(out / "cache"))
        return fit_run(table, out / "run", ["taken", "latitude", "size"], data={"test": table}, report=True)


@pytest.mark.parametrize(
    ("values", "offsets"),
    [
        ([EPOCH + 20, EPOCH + 10, EPOCH + 30], [EPOCH + 10]),
        ([-48.1371079, -48.1371179], [-48.1371179]),
        ([0, 10, 20], None),
        ([2019, 2020, 2021], None),
        ([EPOCH, EPOCH + 30_000_000], None),
        ([0.1] * 1000, None),
        ([0.3, 0.1 + 0.2], None),
    ],
)
def test_only_a_target_that_float32_would_blur_gets_an_offset(values, offsets):
    labels = REGRESSION.encode([(value,) for value in values], ["value"])
    assert REGRESSION.choose_offsets(labels) == offsets


def test_timestamps_train_exactly_as_small_targets_do(folder):
    model = {"freeze": {"last_blocks": 1}, "ema": 0.9}
    for name, start in (("small", 0), ("large", EPOCH)):
        fit_run(write_table(folder, start, f"{name}.csv"), name, model=model, data={"mixup": 0.2})
    assert summary("large")["val"] == summary("small")["val"]
    assert summary("large")["val"]["r2"] > 0.9
    weights = load_file("large/model.safetensors")
    torch.testing.assert_close(weights, load_file("small/model.safetensors"), atol=0, rtol=0)

    small = json.loads(Path("small/model.json").read_text())
    assert small["format_version"] == 1
    assert "target_offsets" not in small
    large = json.loads(Path("large/model.json").read_text())
    assert large["format_version"] == 2  # a release that would ignore the offsets refuses the model
    assert large["target_offsets"] == [EPOCH]


def test_ordinary_targets_stay_float32_in_their_own_units(folder):
    watch = Watch(lambda _trainer, _model, batch: batch[1])
    model = tiny_model(classes=1, task="regression")
    data = tiny_data(write_table(folder, 2000, "years.csv"), **data_options())
    trainer(max_epochs=1, callbacks=[watch]).fit(model, data)
    labels = torch.cat(watch.seen)
    assert labels.dtype == torch.float32
    assert labels.unique().tolist() == [2000, 2010, 2020]
    outputs = model.eval()(example_batch(folder))
    assert model.probabilities(outputs).dtype == torch.float32
    assert outputs.flatten().tolist() == near(2000)


def test_the_saved_model_and_its_checkpoint_predict_precisely(precise_run, folder):
    assert predict(precise_run, folder) == near(EPOCH + 1)
    assert predict(precise_run / "checkpoints/best.ckpt", folder) == near(EPOCH + 1)
    assert predict(precise_run, folder, "latitude") == pytest.approx([48.1371079, 48.1371089, 48.1371099], abs=2e-7)
    assert predict(precise_run, folder, "size") == pytest.approx([0, 0.1, 0.2], abs=0.02)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_the_offsets(dtype, precise_run, folder):
    classifier = finetune.load(precise_run).to(dtype)
    outputs = classifier.fc.scale(torch.zeros(1, 3))  # the mean of the training labels
    assert classifier.probabilities(outputs)[0, 0].item() == pytest.approx(EPOCH + 11, abs=1)


def test_the_runs_files_hold_every_digit(precise_run):
    labels = {row["label"] for row in rows(precise_run / "images.csv")}
    assert sorted(json.loads(label) for label in labels) == [
        [EPOCH + 1, 48.1371079, 0],
        [EPOCH + 11, 48.1371089, 0.1],
        [EPOCH + 21, 48.1371099, 0.2],
    ]
    scored = [row for row in rows(precise_run / "scored.csv") if row["split"] == "test"]
    errors = np.array([np.subtract(json.loads(row["predicted"]), json.loads(row["label"])) for row in scored])
    assert np.abs(errors).mean() == pytest.approx(summary(precise_run)["test"]["mae"], rel=1e-4)
    page = (precise_run / "report.html").read_text(encoding="utf-8")
    assert "relative to 1700000001" in page
    assert "48.13710" in page.replace("relative to 48.1371079", "")
    assert "1.7e+09" not in page


def test_the_commands_keep_every_digit(precise_run, table, folder, cli):
    checked = cli("check", table, "--data.task=regression", "--data.table.label=[taken,latitude]").out
    assert "taken 1700000001 1700000011 1700000021" in " ".join(checked.split())
    assert "latitude 48.1371079 48.1371089 48.1371099" in " ".join(checked.split())
    assert f"R² {summary(precise_run)['test']['r2']:.3f}" in cli("test", precise_run).out

    assert cli("predict", precise_run, *examples(folder), "--output=out.csv").status == 0
    assert [float(row["taken"]) for row in rows("out.csv")] == predict(precise_run, folder)
    last_line = cli("predict", precise_run, *examples(folder)).out.splitlines()[-1]
    assert float(last_line.split()[-2]) == pytest.approx(48.1371099, abs=2e-7)


def test_backbones_are_ranked_on_the_precise_targets(table, cli):
    flags = ["--backbones=test_resnet", "--model.pretrained=false", "--data.image_size=32", "--output=rank.json"]
    assert cli("rank", table, "--data.task=regression", "--data.table.label=taken", *flags).status == 0
    assert json.loads(Path("rank.json").read_text())["backbones"][0]["score"] > 0.9


class OneLayer(torch.nn.Module):
    """A backbone that is much quicker to export than any of timm's."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 8, 3, stride=2)

    def forward(self, images):
        return self.conv(images)


def test_exported_files_give_float64_values(table, folder):
    model = finetune.TransferLearningModel(OneLayer())
    fitted = trainer(max_epochs=1)
    fitted.fit(model, tiny_data(table, **data_options()))
    fitted.save_checkpoint("model.ckpt")
    classifier = finetune.load("model.ckpt", backbone=OneLayer())
    for name in ("model.onnx", "model.pt2"):
        export_exact(EndToEndModel(classifier, fixed_size=False), Path("model.ckpt"), Path(name), examples(folder))

    pictures = example_batch(folder).permute(0, 2, 3, 1).contiguous()
    (values,) = onnxruntime.InferenceSession("model.onnx").run(None, {"image": pictures.numpy()})
    assert values.flatten().tolist() == near(EPOCH + 1)
    values = torch.export.load("model.pt2").module()(pictures)
    assert values.flatten().tolist() == near(EPOCH + 1)


def test_a_head_and_a_teacher_with_other_offsets_still_predict_the_same(precise_run, folder):
    """The new table lacks the earliest time, so its offset is 10 later."""
    lines = write_table(folder, EPOCH + 1, "later.csv").read_text().splitlines()
    Path("later.csv").write_text("\n".join(line for line in lines if "/blue/" not in Path(line).as_posix()))
    options = {"head": {"solve": False}, "distill": {"teacher": str(precise_run)}, "optimizer": {"lr": 1e-9}}
    model = finetune.TransferLearningModel(init_from=str(precise_run), **options)
    fitted = trainer(max_epochs=1)
    fitted.fit(model, tiny_data("later.csv", **data_options(["size", "taken"])))
    assert model.architecture.target_offsets == [0, EPOCH + 11]
    assert model.objective.last_terms["distill"] < 1e-3
    values = model.probabilities(model.eval()(example_batch(folder)))
    assert values[:, 1].tolist() == pytest.approx(predict(precise_run, folder), abs=0.01, rel=0)


@pytest.mark.parametrize("start", [0, EPOCH + 10**9])
def test_a_run_starts_from_one_whose_targets_are_far_away(start, precise_run, folder):
    fit_run(write_table(folder, start, "far.csv"), "far", model={"init_from": str(precise_run)})
    assert predict("far", folder) == near(start)


def test_a_resumed_run_keeps_its_offsets_and_its_split(precise_run, folder, cli):
    shutil.copytree(precise_run, "run")
    done = cli("fit", "--resume=run", "--trainer.max_epochs=2")
    assert done.status == 0, done.err
    assert predict("run", folder) == near(EPOCH + 1)


def test_a_run_that_started_without_offsets_resumes_without_them(table, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(type(REGRESSION), "choose_offsets", lambda _task, _labels: None)
        fit_run(table, "run")
    done = cli("fit", "--resume=run", "--trainer.max_epochs=2")
    assert done.status == 0, done.err
    assert "float32 rounds them in this fit" in done.err
    assert finetune.load("run").architecture.target_offsets is None


def own_loader(folder):
    labels = torch.tensor([EPOCH + 1 + step for step in STEPS.values()], dtype=torch.float64)
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(example_batch(folder), labels), batch_size=3)


def test_a_users_loader_and_metrics_work_in_the_targets_own_units(table, folder):
    model = tiny_model(classes=1, task="regression", metrics={"relative": torchmetrics.MeanAbsolutePercentageError()})
    trainer(max_epochs=1).fit(model, tiny_data(table, **data_options()))
    (scores,) = trainer().test(model, own_loader(folder), verbose=False)
    assert scores["test_mae"] < 2
    assert scores["test_relative"] == pytest.approx(scores["test_mae"] / EPOCH, rel=1e-3, abs=0)


def test_a_fit_on_a_users_loader_warns_that_it_rounds_the_targets(folder, capsys):
    trainer(max_epochs=1).fit(tiny_model(classes=["taken"], task="regression"), own_loader(folder))
    assert "The values of taken are too close together" in capsys.readouterr().err
