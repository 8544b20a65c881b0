"""Bad input ends with status 2 and a short message, before any long work, and loses nothing."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from kit import make_photos

import finetune


def assert_refused(done, *words):
    message = done.err[done.err.index("error: ") :]
    assert (done.status, done.out) == (2, "")
    assert len(message.splitlines()) <= 8
    assert all(word in message for word in words), message
    assert "training and" not in done.err, "it came before the images were read"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--data.train=nowhere"], ["data.train", "nowhere does not exist"]),
        (["--data.train=null"], ["data.train is not set"]),
        (["--data.test=nowhere"], ["data.test", "does not exist"]),
        (["--data.val=1.5"], ["data.val", "fraction"]),
        (["--data.batch_sise=3"], ["'data.batch_size'"]),
        (["--max_epochs=3"], ["'trainer.max_epochs'"]),
        (["--config={model: {freeze: {trainabel: [a]}}}"], ["'model.freeze.trainable'"]),
        (["--config={modle: {train_bn: true}}"], ["modle"]),
        (["--config={optimizer: {lr: 0.1}}"], ["'model.optimizer'"]),
        (["--config={format_version: 2}"], ["newer"]),
        (["--config=nowhere.yaml"], ["no file", "classic"]),
        (["--data.batch_size=many"], ["data.batch_size"]),
        (["--data.batch_size=0", "--data.mixup=-1"], ["data.batch_size", "data.mixup"]),
        (["--data.augment=ligth"], ["'light'"]),
        (["--model.backbone=resnet81"], ["not a timm model", "'resnet18'"]),
        (["--model.backbone=resnet18.a9_in1k"], ["'resnet18.a"]),
        (["--model.backbone=torchvision/resnet_50"], ["'torchvision/resnet50'"]),
        (["--model.backbone={class_path: nowhere.Net}"], ["cannot import 'nowhere.Net'"]),
        (["--model.backbone=torchvision.models.resnet18", "--model.pretrained=true"], ["random weights"]),
        (["--seed_everything=-1"], ["not in bounds"]),
        (["--model.pretrained=nowhere.pt"], ["model.pretrained", "not a file"]),
        (["--model.freeze.trainable=[layer5]"], ["model.freeze.trainable", "'layer4'", "finetune layers"]),
        (["--model.freeze.last_blocks=99"], ["5 blocks"]),
        (["--model.freeze.stages=[{epoch: 5, last_blocks: 1}]", "--trainer.max_epochs=5"], ["never comes"]),
        (["--model.head.hidden=[4]", "--model.head.solve=true"], ["model.head.solve"]),
        (["--model.head.hidden=[4]", "--model.head.activation=rleu"], ["'relu'"]),
        (["--model.optimizer.rl=0.1"], ["rl"]),
        (["--model.optimizer.lr=-1"], ["model.optimizer", "learning rate"]),
        (["--model.loss=torch.nn.MSELoss"], ["model.loss"]),
        (["--model.scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau", "--data.val=0"], ["needs validation images"]),
        (["--model.rates.multipliers={layr4: 2}"], ["model.rates.multipliers", "'layer4'"]),
        (["--model.lora.targets=[layer4]", "--model.freeze.last_blocks=1"], ["also trains in full"]),
        (["--model.lora.targets=[bn1]"], ["no linear or convolution weight"]),
        (["--model.lora.rank=4"], ["needs targets"]),
        (["--model.distill.teacher=nowhere"], ["model.distill.teacher", "does not exist"]),
        (["--model.init_from=nowhere"], ["model.init_from", "does not exist"]),
        (["--model.cache_limit=lots"], ["model.cache_limit", "20GB"]),
        (["--time_budget=soon"], ["time_budget", "10m"]),
        (["--time_budget=1m", "--trainer.max_steps=5"], ["max_steps"]),
        (["--trainer.strategy=ddp_spawn"], ["trainer.strategy"]),
        (["--resume=nowhere"], ["holds no run"]),
        (["--ckpt_path=nowhere.ckpt"], ["does not exist"]),
        pytest.param(
            ["--trainer.accelerator=gpu"],
            ["trainer.accelerator", "auto or cpu"],
            marks=pytest.mark.skipif(torch.accelerator.is_available(), reason="there is a GPU"),
        ),
    ],
    ids=lambda value: " ".join(value)[:40],
)
def test_fit_refuses(flags, words, fit):
    assert_refused(fit(*flags), *words)
    assert not Path("run").exists()


def test_one_class_or_none(fit, tmp_path):
    one = make_photos(tmp_path / "one", {"cat": (1, 2, 3)}, each=3)
    assert_refused(fit("--data.train", one), "only one class")
    assert_refused(fit("--data.train", one / "cat"), "no class folder")
    assert_refused(fit("--data.test", one), "data.test has the classes cat")


def test_a_run_is_never_overwritten(fit, run):
    before = {path: path.read_bytes() for path in Path(shutil.copytree(run.path, "run")).rglob("*.*")}
    assert_refused(fit(), "already holds a run")
    assert {path: path.read_bytes() for path in Path("run").rglob("*.*")} == before


@pytest.mark.parametrize(
    ("name", "damage", "word"),
    [
        ("model.safetensors", lambda old: old[: len(old) // 2], "damaged"),
        ("model.safetensors", lambda old: old[:-1] + bytes([old[-1] ^ 1]), "checksum"),
        ("model.json", lambda old: old[:50], "damaged"),
        ("model.json", lambda old: b"[]", "damaged"),
        ("model.json", lambda old: json.dumps(json.loads(old) | {"classes": ["a", "b"]}).encode(), "do not fit"),
        ("model.json", lambda old: json.dumps(json.loads(old) | {"format_version": 99}).encode(), "Upgrade"),
    ],
)
@pytest.mark.parametrize("command", ["predict", "test"])
def test_a_damaged_model(command, name, damage, word, cli, run, photos):
    path = Path(shutil.copytree(run.path, "run")) / name
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(cli(command, "run", *([photos] if command == "predict" else [])), word)


def test_other_commands_refuse(cli, run, photos):
    Path("empty").mkdir()
    Path("junk.ckpt").write_text("junk")
    assert_refused(cli("fitt"), "'fit'")
    assert_refused(cli("test", "--data.test", photos), "which model")
    assert_refused(cli("test", "--ckpt_path=junk.ckpt"), "not a checkpoint")
    assert_refused(cli("test", run.path, "--data.augment=light"), "data.augment", "only `finetune fit`")
    assert_refused(cli("validate", run.path, "--data.val=0.3"), "data.val", "own held-out images")
    assert_refused(cli("predict", run.path), "paths")
    assert_refused(cli("predict", "empty", photos), "has no model.json")
    assert_refused(cli("predict", run.path, "nowhere.jpg"), "does not exist")
    assert_refused(cli("predict", run.path, "empty"), "no images")
    assert_refused(cli("predict", run.path, photos, "--output=out.xls"), ".csv or .jsonl")
    assert_refused(cli("predict", run.path, photos, "--device=abacus"), "--device")
    assert_refused(cli("layers", "resnet81"), "'resnet18'")


def test_python_gets_the_same_errors(photos):
    with pytest.raises(finetune.InputError, match=r"model\.head\.hiden.*'hidden'"):
        finetune.TransferLearningModel("test_resnet", 3, head={"hiden": [3]})
    with pytest.raises(finetune.InputError, match=r"model\.freeze\.last_blocks"):
        finetune.TransferLearningModel("test_resnet", 3, freeze={"last_blocks": "two"})
    with pytest.raises(finetune.InputError, match="'epochs' is not a setting"):
        finetune.fit(photos, epochs=3)


@pytest.mark.parametrize(
    ("content", "word"), [(b"", "no settings"), (b"data:\n\tval: 0.1", "line 2"), ("out: x".encode("utf-16"), "UTF-8")]
)
def test_a_config_that_is_not_yaml_is_named(content, word, fit):
    Path("mine.yaml").write_bytes(content)
    assert_refused(fit("--config=mine.yaml"), "mine.yaml", word)
