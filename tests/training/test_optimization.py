"""Optimizers, schedules, rates and losses, set as a config sets them."""

import math
from itertools import pairwise

import pytest
import pytorch_lightning as pl
import torch
from kit import Watch, own_loader, rows, tiny_model, trainer

import finetune


def spec(class_path, **init_args):
    return {"class_path": class_path, "init_args": init_args}


class Rates(pl.Callback):
    def on_fit_start(self, trainer, _model):
        self.seen, self.optimizer = [], trainer.optimizers[0]

    def on_before_optimizer_step(self, _trainer, _model, optimizer):
        self.seen.append(optimizer.param_groups[0]["lr"])


def fitted(photos, model, epochs=4, **options):
    """The head's rate at each step of a run, and its optimizer."""
    watch = Rates()
    model = {"backbone": "test_resnet", "pretrained": False, "head": {"solve": False}, **model}
    options |= {"max_epochs": epochs, "callbacks": [watch]}
    done = finetune.fit(photos, model=model, data={"image_size": 32, "batch_size": 12}, trainer=options)
    return watch.seen, watch.optimizer, done


@pytest.mark.parametrize(
    "class_path", ["torch.optim.SGD", "torch.optim.Adam", "torch.optim.AdamW", "torch.optim.RMSprop", "timm.optim.Lion"]
)
def test_each_optimizer_lowers_the_loss(class_path, photos):
    _, optimizer, done = fitted(photos, {"optimizer": spec(class_path, lr=0.1 if "SGD" in class_path else 0.01)})
    losses = [float(row["train_loss"]) for row in rows(done.path / "metrics.csv")]
    assert type(optimizer).__name__ == class_path.rpartition(".")[2]
    assert losses[-1] < losses[0] / 2


def test_a_rate_alone_is_enough_and_the_default_schedule_is_a_cosine(photos):
    rates, optimizer, _ = fitted(photos, {"optimizer": {"lr": 0.02}})
    assert type(optimizer) is torch.optim.AdamW
    assert rates == pytest.approx([0.01 * (1 + math.cos(math.pi * (step + 0.5) / 12)) for step in range(12)])


@pytest.mark.parametrize(
    ("scheduler", "by_epoch"),
    [
        ("constant", [1, 1, 1, 1]),
        (spec("torch.optim.lr_scheduler.StepLR", step_size=2, gamma=0.1), [1, 1, 0.1, 0.1]),
        (spec("torch.optim.lr_scheduler.CosineAnnealingLR", T_max=3), [1, 0.75, 0.25, 0]),
        (
            spec("torch.optim.lr_scheduler.ReduceLROnPlateau", patience=0, factor=0.5, threshold=0.999),
            [1, 1, 0.5, 0.25],
        ),
    ],
    ids=["constant", "step", "cosine", "plateau"],
)
@pytest.mark.parametrize("warmup", [0, 0.25])
def test_schedules_with_and_without_warmup(scheduler, by_epoch, warmup, photos):
    rates, _, _ = fitted(photos, {"scheduler": scheduler, "rates": {"warmup": warmup}})
    expected = [1e-3 * each for each in by_epoch for _ in range(3)]
    expected[:3] = [1e-3 / 6, 1e-3 / 2, 5e-3 / 6] if warmup else expected[:3]
    assert rates == pytest.approx(expected)


def test_one_cycle_counts_its_own_steps_keeps_layer_decay_and_survives_a_stage(photos):
    model = {"freeze": {"stages": [{"epoch": 2, "last_blocks": 2}]}, "rates": {"layer_decay": 0.5}}
    rates, optimizer, _ = fitted(
        photos, model | {"scheduler": spec("torch.optim.lr_scheduler.OneCycleLR", max_lr=0.01)}
    )
    assert rates[0] < max(rates) > rates[-1] * 100
    assert {group["block"]: group["max_lr"] for group in optimizer.param_groups} == {
        "head": 0.01,
        "layer4.0": 0.01,
        "layer3.0": 0.005,
    }


def groups_by_name(model):
    run = trainer(max_epochs=1)
    run.fit(model, own_loader())
    group_of = {id(each): group for group in run.optimizers[0].param_groups for each in group["params"]}
    return {name.removeprefix("feature_extractor."): group_of.get(id(each)) for name, each in model.named_parameters()}


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit", "test_convnext"])
def test_norms_biases_and_embeddings_get_no_decay(backbone):
    model = tiny_model(
        backbone, freeze={"trainable": "all"}, optimizer={"weight_decay": 0.3}, head={"hidden": [4], "norm": "batch"}
    )
    matrices = {
        f"{path}.weight" for path, each in model.named_modules() if isinstance(each, torch.nn.Conv2d | torch.nn.Linear)
    }
    decayed = {name for name, group in groups_by_name(model).items() if group["weight_decay"] == 0.3}
    assert decayed == {name.removeprefix("feature_extractor.") for name in matrices}


def test_layer_decay_and_multipliers_are_written_into_the_groups():
    rates = {"backbone": 0.5, "layer_decay": 0.1, "multipliers": {"layer3": 2.0, "layer3.0.conv2": 4.0}}
    groups = groups_by_name(
        tiny_model(freeze={"last_blocks": 3}, rates=rates, scheduler="constant", optimizer={"lr": 0.01})
    )
    names = [
        "fc.layers.output.weight",
        "layer4.0.conv1.weight",
        "layer3.0.conv1.weight",
        "layer3.0.conv2.weight",
        "layer2.0.bn1.bias",
    ]
    assert [groups[name]["lr"] for name in names] == pytest.approx([0.01, 0.005, 0.001, 0.002, 0.00005])
    assert groups["layer1.0.conv1.weight"] is None


def test_a_stage_warms_up_from_its_own_start():
    model = tiny_model(
        freeze={"stages": [{"epoch": 2, "last_blocks": 1}]}, rates={"warmup": 0.25}, scheduler="constant"
    )
    watch = Watch(lambda trainer, _model, _batch: trainer.optimizers[0].param_groups[-1]["lr"])
    trainer(max_epochs=4, callbacks=[watch]).fit(model, own_loader())
    assert all(a < b for a, b in pairwise(watch.seen[5:10]))
    assert watch.seen[-1] == 1e-3


def test_an_automatic_backbone_rate_is_lower_for_a_transformer():
    cnn, transformer = (
        tiny_model(name, rates={"backbone": "auto"}).settings.rates.backbone for name in ("test_resnet", "test_vit")
    )
    assert 0 < transformer < cnn / 5


def test_the_loss_is_the_weighted_sum_of_its_logged_terms(photos):
    loss = spec("torch.nn.CrossEntropyLoss", weight=[1, 2, 3], label_smoothing=0.1)
    extra = [{"name": "margin", "loss": spec("torch.nn.MultiMarginLoss", margin=5.0), "weight": 0.25}]
    _, _, done = fitted(photos, {"loss": loss, "loss_weight": 2, "extra_losses": extra}, epochs=2)
    for row in rows(done.path / "metrics.csv"):
        total = 2 * float(row["train_loss_labels"]) + 0.25 * float(row["train_loss_margin"])
        assert float(row["train_loss"]) == pytest.approx(total, rel=1e-4)
        assert all(float(row[name]) > 0 for name in ("grad_norm", "lr_head", "images_per_second", "peak_memory_mb"))
