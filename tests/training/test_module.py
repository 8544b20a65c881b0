"""`TransferLearningModel` under a stock Trainer."""

import warnings

import numpy as np
import pytest
import pytorch_lightning as pl
import timm
import torch
from kit import COLOURS, NanLoss, Watch, changed, own_loader, snapshot, tiny_data, tiny_model, trainer
from torch import nn

import finetune
from finetune.tasks import MULTICLASS
from finetune.training.callbacks.freeze import FreezeSchedule
from finetune.training.lightning_compat import find_callback


def owners(names):
    return {name.split(".")[0] for name in names}


@pytest.mark.parametrize(
    ("settings", "moving"),
    [
        ({}, set()),
        ({"freeze": {"trainable": ["layer3", "layer4"], "frozen": ["layer4.0"]}}, {"layer3"}),
        ({"freeze": {"last_blocks": 2}}, {"layer3", "layer4"}),
        ({"freeze": {"last_blocks": 0.25}, "ema": 0.9}, {"layer4"}),
        (
            {"freeze": finetune.FreezeSettings(trainable="all", frozen=["conv1", "bn1"])},
            {"layer1", "layer2", "layer3", "layer4"},
        ),
    ],
)
@pytest.mark.parametrize("source", ["datamodule", "loader"])
def test_only_what_is_unfrozen_moves(source, settings, moving, photos):
    model = tiny_model(**settings)
    before = snapshot(model.feature_extractor)
    loaders = [tiny_data(photos)] if source == "datamodule" else [own_loader(), own_loader()]
    trainer(num_sanity_val_steps=1).fit(model, *loaders)
    assert owners(changed(model.feature_extractor, before)) == moving
    assert find_callback(model.trainer, FreezeSchedule).verified_count == sum(
        name.split(".")[0] not in moving for name in before
    )


@pytest.mark.parametrize("bn_stats", [False, True])
def test_train_bn_moves_batch_norm_and_nothing_else(bn_stats):
    model = tiny_model(train_bn=True, freeze={"bn_stats": bn_stats})
    net, before = model.feature_extractor, snapshot(model.feature_extractor)
    trainer().fit(model, own_loader(size=64))
    norms = {path: module for path, module in net.named_modules() if isinstance(module, nn.BatchNorm2d)}
    expected = {
        f"{path}.{name}"
        for path, norm in norms.items()
        for name in (["weight", "bias"] if bn_stats else norm.state_dict())
    }
    assert changed(net, before) == expected


def test_frozen_layers_are_in_eval_mode_with_and_without_lightning_and_it_does_not_warn():
    model = tiny_model(freeze={"last_blocks": 1})
    watch = Watch(
        lambda _trainer, model, _batch: (
            model.feature_extractor.bn1.training,
            model.feature_extractor.layer4[0].bn1.training,
        )
    )
    assert watch.look(None, model.train(), None) == (False, True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*eval mode")
        trainer(callbacks=[watch]).fit(model.eval(), own_loader(), own_loader())
    assert set(watch.seen) == {(False, True)}


def test_lightnings_own_freeze_is_not_shadowed():
    model = tiny_model(freeze={"last_blocks": 1})
    model.freeze()
    assert not any(each.requires_grad for each in model.parameters())


def test_the_verification_catches_a_frozen_weight_that_moved():
    meddler = Watch(lambda _trainer, model, _batch: model.feature_extractor.bn1.running_mean.add_(1e-6))
    with pytest.raises(finetune.TrainingError, match=r"bn1\.running_mean"):
        trainer(callbacks=[meddler]).fit(tiny_model(), own_loader())


def test_flags_changed_by_hand_are_refused_and_not_undone_in_silence():
    model = tiny_model()
    finetune.unfreeze(model.feature_extractor)
    with pytest.raises(finetune.InputError, match="freeze="):
        trainer().fit(model, own_loader())


def test_settings_without_effect_say_so(capsys):
    tiny_model("test_vit", train_bn=True, freeze={"frozen": ["blocks.0"]})
    said = capsys.readouterr().err
    assert "train_bn has no effect" in said
    assert "'blocks.0' has no effect" in said


def test_each_stage_starts_in_its_epoch_also_after_a_resume(tmp_path):
    def model():
        stages = [{"epoch": 1, "trainable": ["layer4"]}, finetune.Stage(3, last_blocks=2)]
        decaying = {
            "class_path": "torch.optim.lr_scheduler.LambdaLR",
            "init_args": {"lr_lambda": lambda epoch: 0.9**epoch},
        }
        return tiny_model(freeze={"stages": stages}, scheduler=decaying)

    watch = Watch(
        lambda _trainer, model, _batch: owners(
            n for n, p in model.feature_extractor.named_parameters() if p.grad is not None
        )
    )
    first = trainer(max_epochs=4, max_steps=6, callbacks=[watch])
    first.fit(model(), own_loader())
    first.save_checkpoint(tmp_path / "x.ckpt")
    trainer(max_epochs=4, callbacks=[watch]).fit(model(), own_loader(), ckpt_path=tmp_path / "x.ckpt")
    assert watch.seen[::3] == [set(), {"layer4"}, {"layer4"}, {"layer3", "layer4"}]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_the_head_is_solved_from_the_users_own_loader(dtype):
    model, fitted = tiny_model(classes=3), trainer(max_epochs=1)
    fitted.fit(model, own_loader(dtype=dtype))
    (scores,) = fitted.test(model, own_loader(dtype=dtype), verbose=False)
    assert scores["test_accuracy"] == 1.0
    assert model.architecture.image_size == (32, 32)


def test_a_count_of_classes_takes_the_datas_names_and_given_names_keep_their_order(photos):
    for classes, expected in [(3, list(COLOURS)), (["red", "blue", "green"],) * 2]:
        model, fitted = tiny_model(classes=classes), trainer(max_epochs=1)
        fitted.fit(model, tiny_data(photos))
        red = torch.tensor(COLOURS["red"], dtype=torch.uint8).view(1, 3, 1, 1).expand(1, 3, 32, 32)
        assert (model.classes, model.classes[model.eval()(red).argmax()]) == (expected, "red")


def test_a_checkpoint_of_a_module_built_in_python_is_plain_and_loads_offline(photos, tmp_path, monkeypatch):
    weights = tmp_path / "weights.pt"
    torch.save(timm.create_model("test_resnet").state_dict(), weights)
    model = finetune.TransferLearningModel(
        "test_resnet",
        np.array(list(COLOURS)),
        pretrained=weights,
        head=finetune.HeadSettings(hidden=[np.int64(8)], dropout=np.float32(0.25)),
        loss=nn.CrossEntropyLoss(weight=torch.ones(3)),
        optimizer=lambda groups: torch.optim.SGD(groups, lr=0.1),
        scheduler={"class_path": torch.optim.lr_scheduler.StepLR, "init_args": {"step_size": np.int64(1)}},
    )
    fitted = trainer()
    fitted.fit(model, tiny_data(photos))
    fitted.save_checkpoint(tmp_path / "x.ckpt")
    weights.unlink()
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)

    assert torch.load(tmp_path / "x.ckpt", weights_only=True)["finetune"]["format_version"] == 1
    loaded, images = finetune.TransferLearningModel.load_from_checkpoint(tmp_path / "x.ckpt"), torch.randn(2, 3, 32, 32)
    assert torch.equal(loaded.eval()(images), model.eval()(images))
    assert (loaded.classes, loaded.architecture.image_size) == (list(COLOURS), (32, 32))
    with pytest.raises(finetune.InputError, match="could not restore loss, optimizer"):
        trainer().fit(loaded, tiny_data(photos))


def test_a_nan_loss_is_an_error():
    with pytest.raises(finetune.TrainingError, match="NaN"):
        trainer().fit(tiny_model(loss=NanLoss()), own_loader())


@pytest.mark.filterwarnings("ignore:Total length of")
@pytest.mark.parametrize(
    ("options", "loader"), [({"limit_train_batches": 0}, {}), ({}, {"count": 4, "drop_last": True})]
)
def test_an_epoch_without_a_step_is_an_error(options, loader):
    with pytest.raises(finetune.InputError, match="nothing was trained"):
        trainer(**options).fit(tiny_model(), own_loader(**loader))


def test_metrics_say_which_average_they_are():
    few = MULTICLASS.metrics(MULTICLASS.per_image_rows(torch.eye(3)[[0, 0, 0, 0]], torch.tensor([0, 0, 0, 1])))
    many = MULTICLASS.metrics(MULTICLASS.per_image_rows(torch.arange(7.0).expand(2, 7), torch.tensor([1, 2])))
    assert (few["accuracy"], few["balanced_accuracy"]) == (0.75, 0.5)
    assert "top5_accuracy" not in few
    assert many["top5_accuracy"] == 0.5


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
@pytest.mark.parametrize("last_blocks", [0, 1])
def test_other_precisions_train(precision, last_blocks, photos):
    fitted = trainer(precision=precision, gradient_clip_val=1.0)
    fitted.fit(
        tiny_model(freeze={"last_blocks": last_blocks, "bn_stats": True}), tiny_data(photos, views=1, augment="flip")
    )
    assert fitted.callback_metrics["val_accuracy"] == 1.0


def test_the_datamodule_serves_any_lightning_module(photos):
    class Other(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = nn.Linear(3, 3), set()

        def training_step(self, batch, _index):
            self.seen.add((batch[0].dtype, batch[0].shape[1:]))
            return nn.functional.cross_entropy(self.layer(batch[0].float().mean((2, 3))), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    model = Other()
    trainer(limit_val_batches=0).fit(model, tiny_data(photos))
    assert model.seen == {(torch.uint8, (3, 32, 32))}


def test_a_checkpoint_given_to_test_brings_its_size_and_classes(run, other_photos):
    model = tiny_model(classes=3)
    data = finetune.ImageDataModule(test=other_photos)
    (scores,) = trainer().test(model, data, ckpt_path=run.path / "checkpoints/best.ckpt", verbose=False)
    assert (data.prepare("test").images.size, model.classes, scores["test_accuracy"]) == ((32, 32), list(COLOURS), 1.0)


def test_a_loaded_model_refuses_what_its_weights_cannot_honour(run, photos):
    path = run.path / "checkpoints/best.ckpt"
    for change in ({"classes": 5}, {"head": {"hidden": [4]}}, {"backbone": "test_vit"}):
        with pytest.raises(finetune.InputError, match="stored weights"):
            finetune.TransferLearningModel.load_from_checkpoint(path, **change)
    with pytest.raises(finetune.InputError, match="fitted on the held-out fraction"):
        trainer().validate(finetune.TransferLearningModel.load_from_checkpoint(path), tiny_data(photos))


def test_an_untrained_model_is_not_tested():
    with pytest.raises(finetune.InputError, match="never been trained"):
        trainer().test(tiny_model(), own_loader())


def test_validating_on_another_split_than_the_one_held_out_is_refused(photos):
    model = tiny_model()
    trainer(max_epochs=1).fit(model, tiny_data(photos, seed=1))
    assert trainer().validate(model, tiny_data(photos, seed=1), verbose=False)[0]["val_accuracy"] == 1.0
    with pytest.raises(finetune.InputError, match="not the split"):
        trainer().validate(model, tiny_data(photos, seed=2))
