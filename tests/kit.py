"""What several test files share: generated photos, miniature models, and plug-ins to reach by class_path."""

import csv
import json
import os
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import finetune

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
TINY = {"backbone": "test_resnet", "pretrained": False}
COLOURS = {"blue": (60, 60, 190), "green": (60, 190, 60), "red": (190, 60, 60)}


def make_photos(folder, colours=COLOURS, each=14, size=(48, 36), seed=0):
    rng = np.random.default_rng(seed)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(each):
            pixels = rng.normal(np.array(colour) + rng.normal(0, 12, 3), 30, (size[1], size[0], 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name / f"{seed}-{number}.png")
    return folder


def scene(rng, size=(64, 48)):
    """A picture with large shapes, as a photo has."""
    return Image.fromarray(rng.integers(30, 220, (4, 5, 3), dtype=np.uint8)).resize(size, Image.Resampling.BICUBIC)


def make_scenes(folder, count, seed=0):
    rng = np.random.default_rng(seed)
    for number in range(count):
        (folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        scene(rng).save(folder / "ab"[number % 2] / f"{number}.png")
    return folder


def make_table(folder, count, seed=0):
    """Images whose red and blue are two labels, and whose green and red give two numbers of very different sizes."""
    folder.mkdir(parents=True)
    rng, lines = np.random.default_rng(seed), ["id,red,blue,price,share"]
    for number in range(count):
        red, blue, green = number % 2, number % 3 == 0, rng.uniform(40, 210)
        pixels = rng.normal((60 + 130 * red, green, 60 + 130 * blue), 15, (32, 32, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number:03}.png")
        lines.append(f"{number:03},{red},{blue:d},{1000 * green:.0f},{red / 100}")
    (folder / "table.csv").write_text("\n".join(lines))
    return folder / "table.csv"


def tiny_model(backbone="test_resnet", classes=tuple(COLOURS), **arguments):
    """With every norm's weight at one: timm starts some at zero, which would stop gradients inside blocks."""
    torch.manual_seed(0)
    model = finetune.TransferLearningModel(backbone, classes, **{"pretrained": False, **arguments})
    for module in model.feature_extractor.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.ones_(module.weight)
    return model


def tiny_data(photos, **arguments):
    return finetune.ImageDataModule(photos, **{"image_size": 32, "batch_size": 12, **arguments})


def trainer(**arguments):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(**{"max_epochs": 2, "accelerator": "cpu", "num_sanity_val_steps": 0, **quiet, **arguments})


def own_loader(count=24, size=32, dtype=torch.uint8, **arguments):
    labels = torch.arange(count) % 3
    images = torch.randint(80, (count, 3, size, size), dtype=torch.uint8)
    images[torch.arange(count), labels] += 150
    images = images if dtype == torch.uint8 else images.to(dtype) / 128 - 1
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, labels), batch_size=8, **arguments)


def snapshot(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def changed(module, before):
    return {name for name, tensor in module.state_dict().items() if not torch.equal(tensor, before[name])}


def summary(folder="run"):
    return json.loads(Path(folder, "summary.json").read_text())


def flat_scores(split, folder="run"):
    """A split's entry with its interval as two numbers, since `pytest.approx` takes nothing nested."""
    scores = summary(folder)[split]
    low, high = scores.pop("interval")
    return scores | {"low": low, "high": high}


def rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class Watch(pl.Callback):
    """Collects what `look(trainer, model, batch)` sees after each training step."""

    def __init__(self, look):
        self.look, self.seen = look, []

    def on_train_batch_end(self, trainer, model, _outputs, batch, _index):
        self.seen.append(self.look(trainer, model, batch))


class Interrupt(pl.Callback):
    """Signals its own process at the moment that $INTERRUPT names: a hook, its call's number, a signal and a rank.

    It also leaves each rank's last weights in $WEIGHTS.
    """

    def __init__(self):
        self.calls = Counter()

    def reached(self, hook):
        self.calls[hook] += 1
        moment, call, number, rank = os.environ.get("INTERRUPT", "never 0 0 0").split()
        if (hook, self.calls[hook], rank) == (moment, int(call), os.environ.get("RANK", "0")):
            signal.raise_signal(int(number))

    def on_fit_start(self, trainer, model):
        self.reached("fit_start")

    def on_train_epoch_start(self, trainer, model):
        self.reached("epoch_start")

    def on_before_backward(self, trainer, model, loss):
        self.reached("step")

    def on_validation_batch_end(self, *_, **__):
        self.reached("validation")

    def on_save_checkpoint(self, trainer, model, checkpoint):
        self.reached("checkpoint")

    def on_fit_end(self, trainer, model):
        if "WEIGHTS" in os.environ:
            torch.save(model.state_dict(), f"{os.environ['WEIGHTS']}{trainer.global_rank}.pt")
        self.reached("fit_end")

    def on_test_start(self, trainer, model):
        self.reached("test")


def ending(folder):
    """All that a run ends with: its last weights, their average, the optimizer's state, and the kept model."""
    last = torch.load(Path(folder, "checkpoints/last.ckpt"), weights_only=True)
    moments = {
        f"{at}.{name}": each
        for at, state in last["optimizer_states"][0]["state"].items()
        for name, each in state.items()
    }
    parts = {"last": last["state_dict"], "live": last.get("live_weights", {}), "optimizer": moments}
    parts["kept"] = load_file(Path(folder, "model.safetensors"))
    return {f"{part} {name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}


def assert_same_ending(one, other):
    torch.testing.assert_close(ending(one), ending(other), atol=0, rtol=0)
    assert [summary(one)[key] for key in ("val", "test", "kept")] == [
        summary(other)[key] for key in ("val", "test", "kept")
    ]


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.drop = nn.Conv2d(width, width, 3, padding=1), nn.Dropout(0.0)

    def forward(self, x):
        return x + self.drop(self.conv(x).relu())


class OwnBackbone(nn.Module):
    """Returns a feature map, and counts the different images that its first layer sees."""

    pretrained_cfg = {"input_size": (3, 32, 32), "mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}  # noqa: RUF012
    images_seen = 0

    def __init__(self, width: int = 8, gain: float = 1.0):
        super().__init__()
        self.gain = gain
        self.stem = nn.Conv2d(3, width, 3, stride=2)
        self.blocks = nn.Sequential(*(Residual(width) for _ in range(4)))

    def forward(self, x):
        OwnBackbone.images_seen += len(x.detach().unique(dim=0))
        return self.blocks(self.stem(x * self.gain))


class OwnHead(nn.Module):
    def __init__(self, in_features: int, out_features: int, scale: float = 1.0):
        super().__init__()
        self.scale, self.out = scale, nn.Linear(in_features, out_features)

    def forward(self, x):
        return self.scale * self.out(x)


class NanLoss(nn.Module):
    def forward(self, logits, labels):
        return logits.sum() * float("nan")


def tiny_transformers_folder(folder, kind="dinov2", layers=4):
    import transformers

    small = {
        "hidden_size": 16,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
    }
    torch.manual_seed(0)
    if kind == "dinov2":
        model = transformers.Dinov2Model(transformers.Dinov2Config(**small))
    else:
        model = transformers.ViTForImageClassification(transformers.ViTConfig(intermediate_size=32, **small))
    model.save_pretrained(folder)
    processor = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.2, 0.2], "size": 32}
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(processor))
    return f"hf/{folder}"
