"""Every recipe and command on CUDA: on the real card where there is one, and else on the simulated device."""

import json
import signal
import socket
from pathlib import Path

import pytest
import torch
import torchvision
import yaml
from kit import (
    ROOT,
    Watch,
    make_table,
    rows,
    summary,
    tiny_data,
    tiny_model,
    tiny_transformers_folder,
    trainer,
)
from torchvision.models.resnet import BasicBlock, ResNet

import finetune
from finetune.model.network import CachedBatch

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda", "_offline")]

RECIPES = sorted(path.stem for path in (ROOT / "configs").glob("*.yaml"))
# For each library, the prefixes of a miniature model's last three parts, from the last one back.
LAST_PARTS = {
    "timm": ["layer4", "layer3", "layer2"],
    "torchvision": ["layer4", "layer3", "layer2"],
    "transformers": ["encoder.layer.3", "encoder.layer.2", "encoder.layer.1"],
}


@pytest.fixture
def _offline(monkeypatch):
    """Fail on any attempt to reach the network, or to load one of the Hub's kernels."""
    attempts = []

    def refuse(*args, **_):
        attempts.append(args)
        raise OSError("the tests are offline")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", refuse)
    yield
    assert attempts == []


@pytest.fixture(params=LAST_PARTS)
def library(request):
    return request.param


@pytest.fixture
def backbone(library, monkeypatch):
    """The flags for a miniature model of the library. That of transformers is loaded as a published one is."""
    if library == "transformers":
        return ["--model.backbone", tiny_transformers_folder(Path("hub")), "--model.pretrained=true"]
    if library == "torchvision":
        monkeypatch.setattr(torchvision.models, "get_model", lambda _name, **_: NarrowResNet())
    name = "torchvision/resnet18" if library == "torchvision" else "test_resnet"
    return ["--model.backbone", name, "--model.pretrained=false"]


class NarrowResNet(ResNet):
    """torchvision publishes no miniature, so this is its ResNet with a sixteenth of the channels."""

    def __init__(self):
        super().__init__(BasicBlock, [1, 1, 1, 1])

    def _make_layer(self, block, planes, *args, **options):
        return super()._make_layer(block, planes // 16, *args, **options)


def succeed(cli, *args):
    done = cli(*args)
    assert done.status == 0, done.err
    return done


def assert_ran_on_the_gpu(folder="run"):
    assert summary(folder)["hardware"]["device"] == torch.cuda.get_device_name(0)
    assert yaml.safe_load(Path(folder, "config.yaml").read_text())["trainer"]["precision"].endswith("16-mixed")


def assert_predicts_its_folders(cli, photos):
    succeed(cli, "predict", "run", photos, "--output=out.csv")
    predictions = rows("out.csv")
    assert [row["label"] for row in predictions] == [Path(row["path"]).parent.name for row in predictions]


def pair_recipes_with_libraries():
    """List every pair. The quick tests take one library for each recipe, in turns."""
    for recipe_number, recipe in enumerate([None, *RECIPES]):
        for library_number, library in enumerate(LAST_PARTS):
            is_its_turn = recipe_number % len(LAST_PARTS) == library_number
            yield pytest.param(recipe, library, marks=() if is_its_turn else pytest.mark.slow)


@pytest.mark.parametrize(("recipe", "library"), list(pair_recipes_with_libraries()))
def test_a_recipe_trains_scores_reports_and_predicts(recipe, library, backbone, cli, run, photos, other_photos):
    last, before_last, earlier = LAST_PARTS[library]
    stages = [{"epoch": 1, "trainable": [before_last]}, {"epoch": 2, "trainable": [earlier]}]
    # Images are large enough that no strided convolution gets one pixel, where a CPU's bf16 gradient can be wrong.
    adapted = {
        "distill": ["--model.distill.teacher", run.path],
        "student": ["--model.distill.teacher", run.path],
        "lora": ["--model.lora.targets", [last]],
        "stages": ["--model.freeze.trainable", [last], "--model.freeze.stages", stages],
    }
    flags = [*(["--config", recipe] if recipe else []), *adapted.get(recipe, []), *backbone, "--trainer.max_epochs=3"]
    succeed(
        cli, "fit", *flags, "--data.train", photos, "--data.test", other_photos, "--data.image_size=64", "--out=run"
    )

    assert_ran_on_the_gpu()
    assert summary()["test"]["images"] == 15
    assert Path("run/report.html").is_file()
    succeed(cli, "predict", "run", other_photos, "--output=out.csv")
    assert [row["status"] for row in rows("out.csv")] == ["ok"] * 15
    if recipe != "classic":  # its head is not solved, and three epochs on random features teach it little
        assert summary()["test"]["accuracy"] >= 0.9


@pytest.mark.parametrize(
    "library",
    [pytest.param(name, marks=() if name == "transformers" else pytest.mark.slow) for name in LAST_PARTS],
)
def test_every_command_works(backbone, fit, cli, photos, other_photos, monkeypatch):
    flags = ["--model.freeze.last_blocks=1", "--data.views=2", "--model.ema=0.9", "--trainer.max_epochs=2"]
    monkeypatch.setenv("INTERRUPT", f"step 3 {signal.SIGTERM:d} 0")
    assert fit(*backbone, *flags, "--trainer.callbacks=[kit.Interrupt]").status == 143
    monkeypatch.delenv("INTERRUPT")
    succeed(cli, "fit", "--resume=run")
    assert_ran_on_the_gpu()

    assert "accuracy 100.0%" in succeed(cli, "test", "run", "--data.test", other_photos).out
    assert "accuracy 100.0%" in succeed(cli, "validate", "run", "--data.val", other_photos).out
    assert "15 images" in succeed(cli, "test", "--ckpt_path=run/checkpoints/last.ckpt", "--data.test", other_photos).out
    assert_predicts_its_folders(cli, other_photos)
    succeed(cli, "predict", "run", other_photos, "--tta", "--unknown", "--top_k=2", "--device=cuda")
    succeed(cli, "report", "run")
    succeed(cli, "check", photos)
    succeed(cli, "layers", backbone[1])
    succeed(cli, "rank", photos, "--backbones", *backbone[1:], "--data.image_size=32", "--output=rank.json")
    assert json.loads(Path("rank.json").read_text())["backbones"][0]["score"] > 0.9
    assert fit(*backbone, "--model.init_from=run", "--out=again").status == 0
    assert "agrees with `predict` on 6 of 6" in succeed(cli, "export", "run", "--format=pt2").out
    assert "agrees with `predict` on 6 of 6" in succeed(cli, "export", "run", "--format=onnx").out


@pytest.mark.parametrize(
    "library", [pytest.param(name, marks=() if name == "timm" else pytest.mark.slow) for name in LAST_PARTS]
)
def test_the_demo_works(backbone, cli):
    succeed(cli, "demo", *backbone, "--data.image_size=32", "--trainer.max_epochs=1", "--out=run")
    assert_ran_on_the_gpu()
    assert summary()["test"]["accuracy"] > 0.3  # of ten classes, with random weights


@pytest.mark.parametrize(
    "flags",
    [
        ["--data.task=regression", "--data.table.label=[price,share]", "--data.mixup=0.2"],
        ["--data.table.label=[red,blue]", "--data.balance=weights", "--data.cutmix=1.0"],
        ["--data.table.label=red", "--data.augment=[torchvision.transforms.RandomVerticalFlip]", "--data.views=2"],
        ["--data.table.label=red", "--time_budget=3s", "--data.num_workers=1"],
    ],
    ids=["regression", "multilabel", "transforms", "time budget"],
)
def test_other_tasks_and_settings_work(flags, fit, cli):
    table = make_table(Path("set"), 40)
    done = fit("--data.train", table, "--model.freeze.last_blocks=1", "--trainer.max_epochs=2", *flags)
    assert done.status == 0, done.err
    assert_ran_on_the_gpu()
    succeed(cli, "predict", "run", "set", "--output=out.csv")
    assert len(rows("out.csv")) == 40


def test_a_config_that_names_a_kernel_on_the_hub_does_not_get_it(fit):
    name = tiny_transformers_folder(Path("hub"))
    config = json.loads(Path("hub/config.json").read_text())
    Path("hub/config.json").write_text(json.dumps(config | {"attn_implementation": "kernels-community/flash-attn2"}))
    assert fit("--model.backbone", name, "--model.pretrained=true").status == 0

    saved = json.loads(Path("run/model.json").read_text())
    saved["backbone"]["arguments"]["config"]["attn_implementation"] = "kernels-community/flash-attn2"
    Path("run/model.json").write_text(json.dumps(saved))
    assert finetune.load("run", device="cuda").feature_extractor.config._attn_implementation == "sdpa"


def test_the_head_gives_the_same_logits_under_autocast(run):
    classifier = finetune.load(run.path, device="cuda")
    features = classifier.features(torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8).to("cuda"))
    with torch.autocast("cuda", torch.bfloat16):
        under_autocast = classifier(CachedBatch(features))
    torch.testing.assert_close(under_autocast.cpu(), classifier.fc(features).cpu(), atol=0, rtol=0)


def test_the_first_epochs_validation_is_the_probes_own(fit):
    """With no learning rate the head stays as it was solved, so Lightning's loop must score it as the solver did."""
    assert fit("--model.optimizer.lr=0", "--trainer.max_epochs=1").status == 0
    start, first_epoch = rows("run/metrics.csv")
    assert float(first_epoch["val_log_loss"]) == pytest.approx(float(start["val_log_loss"]), rel=1e-4)


@pytest.fixture
def matmul():
    """torch's matmul settings, which are put back afterwards, with Lightning's tip about them not yet given."""
    from lightning_fabric.accelerators.cuda import _check_cuda_matmul_precision

    _check_cuda_matmul_precision.cache_clear()
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.fp32_precision = "none"


@pytest.mark.parametrize(
    ("setting", "value", "expected"),
    [
        ("fp32_precision", "none", "tf32"),
        ("fp32_precision", "tf32", "tf32"),
        ("fp32_precision", "ieee", "ieee"),
        ("allow_tf32", True, "tf32"),
        ("allow_tf32", False, "ieee"),
    ],
)
def test_tf32_is_on_unless_the_program_has_chosen_in_either_way(setting, value, expected, matmul, photos):
    setattr(matmul, setting, value)
    watch = Watch(lambda *_: matmul.fp32_precision)
    trainer(accelerator="cuda", devices=1, max_epochs=1, callbacks=[watch]).fit(tiny_model(), tiny_data(photos))
    assert set(watch.seen) == {expected}
    assert getattr(matmul, setting) == value


@pytest.mark.parametrize("chosen", ["none", "tf32"])
def test_the_head_runs_without_tf32(chosen, matmul, photos):
    matmul.fp32_precision = chosen
    model = tiny_model(train_bn=True)
    seen = set()
    model.fc.layers.register_forward_hook(lambda *_: seen.add(("head", matmul.fp32_precision)))
    model.feature_extractor.register_forward_hook(lambda *_: seen.add(("backbone", matmul.fp32_precision)))
    data = tiny_data(photos)
    watch = Watch(lambda *_: set(seen))
    watch.on_train_batch_start = lambda *_: seen.clear()
    trainer(accelerator="cuda", devices=1, max_epochs=1, callbacks=[watch]).fit(model, data)
    assert watch.seen[-1] == {("head", "ieee"), ("backbone", "tf32")}
