"""What a Lightning user tries first with a subclass, under a Trainer of their own."""

from pathlib import Path

import pytest
import torch
from kit import COLOURS, TINY, Watch, changed, own_loader, snapshot, tiny_data, trainer
from own_classes import FixedBackbone, Inverted, OwnStep, Scaled
from torch import nn

import finetune
from finetune import ImageDataModule, InputError, TransferLearningModel

CLASSES = list(COLOURS)


def test_an_added_parameter_and_an_added_layer_are_trained(photos):
    class Mine(Scaled):
        def __init__(self, **options):
            super().__init__(**options)
            self.mixer = nn.Linear(3, 3)
            self.constant = nn.Parameter(torch.ones(()), requires_grad=False)

        def forward(self, images):
            return self.mixer(super().forward(images)) * self.constant

    model = Mine(classes=CLASSES, **TINY)
    before = snapshot(model)
    trainer().fit(model, tiny_data(photos))
    outside_the_head = {name for name in changed(model, before) if not name.startswith("fc.")}
    assert outside_the_head == {"gain", "mixer.weight", "mixer.bias"}


@pytest.mark.parametrize("calls_save_hyperparameters", [False, True])
def test_an_added_argument_is_saved_and_restored(calls_save_hyperparameters, photos):
    class Mine(Scaled):
        def __init__(self, colour="grey", **options):
            super().__init__(**options)
            self.colour = colour
            if calls_save_hyperparameters:
                self.save_hyperparameters()

    model = Mine("pink", shift=3.0, **TINY)
    fitted = trainer(max_epochs=1)
    fitted.fit(model, tiny_data(photos))
    fitted.save_checkpoint("a.ckpt")

    loaded = Mine.load_from_checkpoint("a.ckpt")
    assert loaded.colour == "pink"
    assert loaded.shift == 3.0
    assert loaded.hparams["shift"] == 3.0
    assert not changed(loaded, model.state_dict())
    assert Mine.load_from_checkpoint("a.ckpt", shift=1.0).shift == 1.0


def test_an_argument_that_no_file_can_hold_must_be_given_again(photos):
    class Mine(TransferLearningModel):
        def __init__(self, hook=None, **options):
            super().__init__(**options)
            self.hook = hook

    fitted = trainer(max_epochs=1)
    fitted.fit(Mine(hook=print, **TINY), tiny_data(photos))
    fitted.save_checkpoint("a.ckpt")
    with pytest.raises(InputError, match="Python object as hook"):
        Mine.load_from_checkpoint("a.ckpt")
    assert Mine.load_from_checkpoint("a.ckpt", hook=len).hook is len


@pytest.mark.parametrize("freeze", [{}, {"last_blocks": 1}], ids=["frozen", "last block"])
def test_an_overridden_forward_takes_effect_everywhere(freeze, photos, capsys):
    model = Scaled(shift=1e4, freeze=freeze, **TINY)
    data = tiny_data(photos, test=photos, views=1)
    fitted = trainer(max_epochs=1)
    fitted.fit(model, data)
    said = capsys.readouterr().err
    assert "Not cached: Scaled.forward is overridden" in said
    assert "No linear probe is fitted, as it would bypass Scaled.forward" in said

    # The shift makes the first class win for every image.
    assert fitted.callback_metrics["val_accuracy"] == pytest.approx(1 / 3)
    assert fitted.test(model, data, verbose=False)[0]["test_accuracy"] == pytest.approx(1 / 3)
    assert torch.cat(fitted.predict(model, data)).argmax(1).unique().tolist() == [0]
    fitted.save_checkpoint("a.ckpt")
    with pytest.raises(InputError, match=r"own_classes\.Scaled"):
        finetune.load("a.ckpt")
    assert {prediction.label for prediction in finetune.load("a.ckpt", trust_code=True).predict(photos)} == {"blue"}


def test_an_overridden_training_step_gets_images_and_decides_the_weights(photos, capsys):
    OwnStep.batches.clear()
    model = OwnStep(classes=CLASSES, optimizer={"lr": 0.0}, **TINY)
    weight = model.fc.last_linear.weight.clone()
    fitted = trainer(max_epochs=1)
    fitted.fit(model, tiny_data(photos))
    assert [tuple(images.shape) for images in OwnStep.batches] == [(12, 3, 32, 32)] * 3
    assert torch.equal(model.fc.last_linear.weight, weight)  # no probe has replaced it
    assert "it would bypass OwnStep.training_step" in capsys.readouterr().err
    fitted.save_checkpoint("a.ckpt")
    assert len(finetune.load("a.ckpt").predict(photos)) == 42


def test_a_subclass_that_changes_no_step_keeps_the_cache_and_the_probe(photos, capsys):
    class Mine(TransferLearningModel):
        def configure_optimizers(self):
            return torch.optim.SGD(self.fc.parameters(), lr=1e-3)

    fitted = trainer(max_epochs=1)
    fitted.fit(Mine(**TINY), tiny_data(photos))
    assert "Not cached" not in capsys.readouterr().err
    assert fitted.callback_metrics["val_accuracy"] == 1


def test_a_datamodules_batch_hook_gets_images(photos, capsys):
    fitted = trainer(max_epochs=3)
    fitted.fit(TransferLearningModel(optimizer={"lr": 0.01}, **TINY), Inverted(train=photos, image_size=32))
    said = capsys.readouterr().err
    assert "Not cached: Inverted.on_after_batch_transfer is overridden" in said
    assert "it would bypass Inverted.on_after_batch_transfer" in said
    assert fitted.callback_metrics["val_accuracy"] == 1


def test_a_forward_that_goes_round_lora_is_refused(photos):
    model = FixedBackbone(nn.Tanh(), lora={"targets": "all"})
    with pytest.raises(InputError, match=r"Call self\.features"):
        trainer().fit(model, tiny_data(photos))


def test_a_subclass_stores_its_backbones_full_name(photos):
    assert Scaled(**TINY).architecture.subclass["init_args"]["backbone"] == "test_resnet.r160_in1k"


def test_a_subclass_trains_on_a_loader_of_floats():
    model = Scaled(classes=3, optimizer={"lr": 0.05}, **TINY)
    fitted = trainer(max_epochs=4)
    fitted.fit(model, own_loader(dtype=torch.float32), own_loader(dtype=torch.float32))
    assert model.gain != 1
    assert fitted.callback_metrics["val_accuracy"] > 0.6


def fit_and_save(model, photos, **arguments):
    fitted = trainer(**{"max_epochs": 1, **arguments})
    fitted.fit(model, tiny_data(photos))
    fitted.save_checkpoint("a.ckpt")
    return fitted


def test_annotated_arguments_come_back_with_their_types(photos):
    class Mine(TransferLearningModel):
        def __init__(self, boost: dict[int, float], where: Path, layer: type[nn.Module], size: tuple[int, int], **rest):
            super().__init__(**rest)
            self.given = (boost, where, layer, size)

    given = ({0: 5.0}, Path("somewhere"), nn.GELU, (3, 4))
    fit_and_save(Mine(*given, **TINY), photos)
    assert Mine.load_from_checkpoint("a.ckpt").given == given


@pytest.mark.parametrize("value", [{0: 5.0}, Path("somewhere"), nn.GELU, torch.arange(3)], ids=type)
def test_an_argument_that_would_come_back_as_another_type_must_be_given_again(value, photos, capsys):
    class Mine(TransferLearningModel):
        def __init__(self, own=None, **options):
            super().__init__(**options)

    fit_and_save(Mine(value, **TINY), photos)
    assert "Annotate its type" in capsys.readouterr().err
    with pytest.raises(InputError, match="Python object as own"):
        Mine.load_from_checkpoint("a.ckpt")


def test_a_later_change_to_hparams_is_saved(photos):
    model = Scaled(shift=1.0, **TINY)
    model.hparams.shift = 5.0
    fit_and_save(model, photos)
    assert Scaled.load_from_checkpoint("a.ckpt").shift == 5.0


def test_the_base_class_says_that_it_lacks_the_checkpoints_subclass(photos, capsys):
    fit_and_save(Scaled(**TINY), photos)
    TransferLearningModel.load_from_checkpoint("a.ckpt", strict=False)
    assert "is of a own_classes.Scaled" in capsys.readouterr().err


HOOKS = ["setup", "on_validation_start", "on_validation_epoch_end", "on_save_checkpoint", "on_load_checkpoint"]


@pytest.mark.parametrize("calls_super", [False, True])
def test_a_hook_need_not_call_super_and_the_base_classs_runs_once(calls_super, photos, monkeypatch):
    calls = []

    def override(name):
        def hook(self, *args, **kwargs):
            calls.append(name)
            if calls_super:
                getattr(TransferLearningModel, name)(self, *args, **kwargs)

        return hook

    parent = type("Parent", (TransferLearningModel,), {name: override(name) for name in HOOKS})
    child = type("Child", (parent,), {})
    log_scores = TransferLearningModel._log_scores
    monkeypatch.setattr(child, "_log_scores", lambda *args: calls.append("scores") or log_scores(*args))

    assert fit_and_save(child(**TINY), photos).callback_metrics["val_accuracy"] == 1
    assert child.load_from_checkpoint("a.ckpt").classes == CLASSES
    assert sorted(calls) == sorted([*HOOKS, "scores"])


def test_an_own_optimizer_and_scheduler_run_as_they_were_built(photos, capsys):
    class Mine(TransferLearningModel):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD([self.fc.last_linear.weight], lr=0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    watch = Watch(lambda fitted, *_: fitted.optimizers[0].param_groups[0]["lr"])
    trainer(callbacks=[watch]).fit(Mine(**TINY), tiny_data(photos))
    assert (watch.seen[0], watch.seen[1], watch.seen[4]) == (0.1, 0.1, 0.05)
    said = capsys.readouterr().err
    assert "model.optimizer, model.scheduler and the multiples in model.rates do not apply" in said
    assert "No optimizer has the trainable parameters fc.layers.output.bias" in said


def test_loss_settings_that_an_own_step_leaves_out_are_named(photos, capsys):
    fit_and_save(OwnStep(label_smoothing=0.1, **TINY), photos, num_sanity_val_steps=1)
    assert "leaves out model.label_smoothing" in capsys.readouterr().err


def test_compute_losses_can_add_a_term(photos, capsys):
    class Mine(TransferLearningModel):
        def compute_losses(self, batch):
            return super().compute_losses(batch) | {"constant": torch.tensor(100.0)}

    logged = fit_and_save(Mine(label_smoothing=0.1, **TINY), photos).callback_metrics
    assert logged["train_loss"] == pytest.approx(logged["train_loss_labels"] + 100)
    assert "leaves out" not in capsys.readouterr().err


def test_an_added_module_in_eval_mode_stays_there(photos):
    class Mine(TransferLearningModel):
        def __init__(self, **options):
            super().__init__(**options)
            self.fixed = nn.BatchNorm1d(3).eval().requires_grad_(False)
            self.training_too = nn.BatchNorm1d(3)

        def forward(self, images):
            return self.training_too(self.fixed(super().forward(images)))

    model = Mine(**TINY)
    trainer().fit(model, tiny_data(photos))
    assert model.fixed.num_batches_tracked == 0
    assert model.training_too.num_batches_tracked == 6


def test_unfreezing_by_hand_in_a_hook_is_warned_of(photos, capsys):
    class Mine(TransferLearningModel):
        def on_train_epoch_start(self):
            self.feature_extractor.requires_grad_(True)

    fit_and_save(Mine(**TINY), photos)
    assert "Use model.freeze.stages" in capsys.readouterr().err


def test_replaced_head_layers_are_trained_without_a_probe(photos, capsys):
    model = TransferLearningModel(classes=CLASSES, optimizer={"lr": 0.01}, **TINY)
    model.fc.layers = nn.Sequential(nn.Linear(model.fc.in_features, 16), nn.ReLU(), nn.Linear(16, 3))
    assert fit_and_save(model, photos, max_epochs=3).callback_metrics["val_accuracy"] > 0.6
    assert "it would bypass the replaced fc.layers" in capsys.readouterr().err


def test_an_own_training_loader_on_our_datamodule_is_not_bypassed(photos, capsys):
    class Shifted(ImageDataModule):
        def train_dataloader(self):
            batches = [(images, (labels + 1) % 3) for images, labels in self.val_dataloader()]
            return torch.utils.data.DataLoader(batches * 10, batch_size=None)

    fitted = trainer()
    fitted.fit(TransferLearningModel(optimizer={"lr": 0.01}, **TINY), Shifted(photos, image_size=32))
    assert "it would bypass Shifted.train_dataloader" in capsys.readouterr().err
    assert fitted.callback_metrics["val_accuracy"] == 0


def test_a_datamodule_that_reorders_the_classes_numbers_its_labels_in_that_order(photos):
    class Reversed(ImageDataModule):
        @property
        def classes(self):
            return super().classes[::-1]

    usual_labels, own_labels = (
        torch.cat([labels for _, labels in kind(photos, image_size=32).val_dataloader()])
        for kind in (ImageDataModule, Reversed)
    )
    assert own_labels.tolist() == (2 - usual_labels).tolist()


def test_an_attribute_of_the_base_class_cannot_be_reused(photos):
    model = Scaled(**TINY)
    model.history = []
    with pytest.raises(InputError, match=r"replaces self\.history"):
        trainer().fit(model, tiny_data(photos))


def replace_a_layer(model):
    model.feature_extractor.act1 = nn.Tanh()


def change_the_normalisation(model):
    model.normalize.mean.zero_()


def add_a_hook(model):
    model.feature_extractor.conv1.register_forward_hook(lambda _module, _args, output: -output)


@pytest.mark.parametrize("edit", [replace_a_layer, change_the_normalisation, add_a_hook])
def test_an_edited_backbone_gets_no_other_models_cached_features(edit, photos):
    class Mine(TransferLearningModel):
        def __init__(self, **options):
            super().__init__(**options)

    for is_edited in (False, True):
        torch.manual_seed(0)
        model = (Mine if edit is add_a_hook else TransferLearningModel)(**TINY)
        if is_edited:
            edit(model)
        data = tiny_data(photos)
        trainer(max_epochs=0).fit(model, data)
        indices = data.fit_data.dataset.train[:2]
        images = data.fit_data.images.pixels(indices)
        cached = data.fit_data.feature_cache.extract_features().pooled(indices)
        torch.testing.assert_close(cached, model.eval().features(images), atol=1e-4, rtol=1e-3)
