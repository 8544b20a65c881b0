"""Presets, the user's transforms, mixing, and growing image sizes."""

import numpy as np
import pytest
import torch
from kit import OwnBackbone, Watch, tiny_data, tiny_model, trainer
from torch import nn

import finetune
from finetune.data.augment import PRESETS, Augmenter, Mixed, mix

RAMP = torch.linspace(20, 200, 48).to(torch.uint8).expand(64, 3, 32, 48)
JITTER = {"class_path": "torchvision.transforms.v2.ColorJitter", "init_args": {"brightness": 0.5}}


def views(augment, flip=True, view=0, images=RAMP):
    augmenter = Augmenter(augment, flip, seed=0)
    return augmenter(images, augmenter.draws(np.arange(len(images)), view), (16, 24))


@pytest.mark.parametrize("preset", PRESETS)
def test_flips_can_be_turned_off(preset):
    def mirrored(images):
        return int((images[..., :12].float().mean((1, 2, 3)) > images[..., 12:].float().mean((1, 2, 3))).sum())

    assert 16 < mirrored(views(preset)) < 48
    assert mirrored(views(preset, flip=False)) == 0


@pytest.mark.parametrize("augment", ["strong", [JITTER]])
def test_a_view_depends_on_its_number_and_not_on_the_batch_or_the_global_generator(augment):
    state, first = torch.get_rng_state(), views(augment)
    assert torch.equal(torch.get_rng_state(), state)
    assert (first.dtype, first.shape) == (torch.uint8, (64, 3, 16, 24))
    assert torch.equal(views(augment, images=RAMP[:3]), first[:3])
    assert not torch.equal(views(augment, view=1), first)
    assert not torch.equal(first[0], first[1])


def test_transforms_come_from_yaml_with_enums_and_nesting(fit):
    turn = {
        "class_path": "torchvision.transforms.v2.RandomRotation",
        "init_args": {"degrees": [5, 9], "interpolation": "BILINEAR"},
    }
    sometimes = {"class_path": "torchvision.transforms.v2.RandomApply", "init_args": {"transforms": [turn]}}
    done = fit(
        "--data.augment", [sometimes, JITTER, {"class_path": "torchvision.transforms.ToTensor"}], "--data.num_workers=1"
    )
    assert done.status == 0, done.err
    assert "Not cached: random augmentation" in done.err


def test_normalising_twice_is_refused(fit):
    normalize = {"class_path": "torchvision.transforms.Normalize", "init_args": {"mean": [0.5], "std": [0.2]}}
    done = fit("--data.augment", [{"class_path": "torchvision.transforms.ToTensor"}, normalize])
    assert (done.status, "Leave Normalize out" in done.err) == (2, True)


@pytest.mark.parametrize(("mixup", "cutmix"), [(1.0, 0.0), (0.0, 1.0)])
def test_a_labels_share_is_its_share_of_the_picture(mixup, cutmix):
    images = torch.tensor([0, 200], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 3, 20, 30)
    for seed in range(5):
        blended, mixed = mix(images, torch.tensor([0, 1]), mixup, cutmix, [seed])
        assert mixed.labels.tolist() == [1, 0]
        assert blended[0].float().mean() / 200 == pytest.approx(mixed.share, abs=0.004)


def test_the_loss_of_a_mixed_batch_is_that_of_its_soft_labels():
    logits, labels, others = torch.randn(4, 3), torch.tensor([0, 1, 2, 0]), torch.tensor([1, 1, 0, 2])
    soft = 0.7 * nn.functional.one_hot(labels) + 0.3 * nn.functional.one_hot(others)
    loss = tiny_model().objective(logits, labels, Mixed(others, 0.3))["labels"]
    torch.testing.assert_close(loss, nn.functional.cross_entropy(logits, soft))


def test_mixing_reaches_training_and_says_why_it_is_not_cached(photos, capsys):
    watch = Watch(lambda _trainer, _model, batch: batch[2].share)
    trainer(callbacks=[watch]).fit(tiny_model(), tiny_data(photos, mixup=0.5, cutmix=1.0))
    assert len(set(watch.seen)) == 6
    assert "Not cached: mixup" in capsys.readouterr().err


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_each_step_of_size_has_its_own_batch_size_and_validation_stays_whole(backbone, photos):
    steps = [{"epoch": 0, "scale": 0.5, "batch_size": 18}, finetune.SizeStep(0.5, 0.75), {"epoch": 3}]
    watch = Watch(lambda trainer, _model, batch: (trainer.current_epoch, len(batch[0]), batch[0].shape[-1]))
    model = tiny_model(backbone, freeze={"trainable": "all"})
    trainer(max_epochs=4, callbacks=[watch]).fit(model, tiny_data(photos, image_size=64, progressive=steps))
    assert watch.seen == [(0, 18, 32)] * 2 + [(1, 18, 32)] * 2 + [(2, 12, 48)] * 3 + [(3, 12, 64)] * 3
    assert model.architecture.image_size == (64, 64)


class OneSizeOnly(OwnBackbone):
    def forward(self, x):
        return super().forward(x).flatten(1)


def test_a_backbone_of_one_size_keeps_it_and_says_so(photos, capsys):
    data = tiny_data(photos, image_size="auto", progressive=[{"epoch": 0, "scale": 0.5}])
    watch = Watch(lambda _trainer, _model, batch: batch[0].shape[-2:])
    trainer(callbacks=[watch]).fit(tiny_model(OneSizeOnly(), freeze={"trainable": "all"}), data)
    assert set(watch.seen) == {(32, 32)}
    assert "that step trains at [32, 32]" in capsys.readouterr().err
