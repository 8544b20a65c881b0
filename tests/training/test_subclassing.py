"""What a Lightning user tries first with a subclass, under a Trainer of their own."""

import pytest
import torch
from kit import COLOURS, TINY, changed, own_loader, snapshot, tiny_data, trainer
from own_classes import FixedBackbone, Inverted, OwnStep, Scaled
from torch import nn

import finetune
from finetune import InputError, TransferLearningModel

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
