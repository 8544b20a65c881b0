"""LoRA, averaging, distillation, starting from a run, choosing what to keep, and the time budget."""

import shutil
import time

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from kit import (
    COLOURS,
    TINY,
    Watch,
    changed,
    make_photos,
    own_loader,
    rows,
    snapshot,
    summary,
    tiny_data,
    tiny_model,
    trainer,
)
from safetensors.torch import load_file

import finetune
from finetune.data.decoding import decode
from finetune.inference.saved_model import save_model
from finetune.model.tracing import noise_images
from finetune.runs.model_selection import ModelSelection
from finetune.training.samplers import TrainBatchSampler


@pytest.mark.parametrize(("backbone", "prefix"), [("test_vit", "blocks.5.attn"), ("test_resnet", "layer4")])
def test_lora_leaves_the_backbone_alone_and_is_merged_when_saved(backbone, prefix, tmp_path):
    model = tiny_model(backbone, lora={"targets": [prefix], "rank": 2}, head={"solve": False}, optimizer={"lr": 0.01})
    before, images = snapshot(model.feature_extractor), noise_images(2, (32, 32))
    trainer().fit(model, own_loader())
    assert not changed(model.feature_extractor, before)

    save_model(model, tmp_path)
    saved = finetune.load(tmp_path)
    torch.testing.assert_close(saved(images), model.eval()(images))
    assert all(name.startswith(("feature_extractor.", "fc.")) for name in load_file(tmp_path / "model.safetensors"))
    merged = changed(saved.feature_extractor, before)
    assert merged == set(model.adapters.targets) != set()
    for name in merged:
        assert name.startswith(prefix)
        assert (
            torch.linalg.matrix_rank((saved.feature_extractor.state_dict()[name] - before[name]).flatten(1), rtol=1e-3)
            == 2
        )


def test_the_average_is_what_is_validated_checkpointed_and_left_in_the_model(tmp_path):
    class Follow(pl.Callback):
        def on_train_start(self, _trainer, model):
            self.average, self.agreed = model.fc.last_linear.weight.detach().clone(), []

        def on_train_batch_end(self, trainer, model, *_):
            self.live = model.fc.last_linear.weight.detach().clone()
            self.average.lerp_(self.live, 1 - min(0.3, (1 + trainer.global_step) / (10 + trainer.global_step)))

        def on_validation_batch_end(self, _trainer, model, *_):
            self.agreed.append(torch.allclose(model.fc.last_linear.weight, self.average))

        def on_train_epoch_end(self, trainer, model):
            self.agreed.append(torch.equal(model.fc.last_linear.weight, self.live))
            trainer.save_checkpoint(tmp_path / "x.ckpt", weights_only=True)

    model, follow = tiny_model(ema=0.3, head={"solve": False}, scheduler="constant"), Follow()
    trainer(callbacks=[follow]).fit(model, own_loader(), own_loader(8))
    assert follow.agreed == [True] * 4
    assert not torch.allclose(follow.average, follow.live)
    for each in (model, finetune.TransferLearningModel.load_from_checkpoint(tmp_path / "x.ckpt")):
        torch.testing.assert_close(each.fc.last_linear.weight, follow.average)


def test_a_student_learns_from_a_teacher_alone_by_class_name(run, photos):
    classes = ["red", "blue", "green"]  # not the teacher's order
    model = tiny_model(
        classes=classes, loss_weight=0, distill={"teacher": run.path}, head={"solve": False}, optimizer={"lr": 0.01}
    )
    fitted = trainer(max_epochs=4)
    fitted.fit(model, tiny_data(photos, image_size=48))
    metrics = fitted.callback_metrics
    assert metrics["val_accuracy"] == 1.0
    assert metrics["train_loss"] == pytest.approx(metrics["train_loss_distill"])
    assert "train_loss_labels" in metrics
    assert not any("teacher" in name for name in model.state_dict())
    assert not changed(model.objective.teacher.model, finetune.load(run.path).state_dict())


def test_head_rows_follow_class_names(run, capsys):
    earlier, images = finetune.load(run.path), noise_images(2, (32, 32))
    model = finetune.TransferLearningModel(classes=["red", "amber", "blue"], init_from=run.path, head={"dropout": 0.1})
    torch.testing.assert_close(model.eval()(images)[:, [2, 0]], earlier(images)[:, [0, 2]])
    assert "New: amber. Dropped: green." in capsys.readouterr().err


def test_init_from_lists_what_does_not_fit(run, capsys):
    model = finetune.TransferLearningModel("test_resnet", 3, init_from=run.path, head={"hidden": [5]})
    assert not changed(model.feature_extractor, finetune.load(run.path).feature_extractor.state_dict())
    assert "tensors were not loaded: layers.hidden0.weight" in capsys.readouterr().err
    with pytest.raises(finetune.InputError, match="nothing in that run"):
        tiny_model("test_vit", init_from=run.path)


@pytest.mark.parametrize("solve", ["auto", False])
def test_adding_a_class_keeps_the_others(solve, run, photos, tmp_path):
    more = make_photos(shutil.copytree(photos, tmp_path / "more"), {"amber": (220, 200, 30)})
    done = finetune.fit(more, model={"init_from": run.path, "head": {"solve": solve}}, trainer={"max_epochs": 2})
    classifier = finetune.load(done.path)
    for name in [*COLOURS, *(["amber"] if solve else [])]:
        assert {each.label for each in classifier.predict(more / name)} == {name}
    # The earlier head had learnt from its validation images, so a figure from that head has to say so.
    assert ("seen" in done.summary["val"]) == (not solve)


def test_the_start_is_kept_when_training_makes_things_worse(fit):
    ruin = [
        "--model.freeze.trainable=all",
        "--model.optimizer=SGD",
        "--model.optimizer.lr=1",
        "--model.optimizer.weight_decay=1",
    ]
    done = fit(
        *ruin,
        "--model.scheduler=constant",
        "--model.freeze.bn_stats=true",
        "--trainer.max_epochs=2",
        "--model.loss_weight=1e-30",
    )
    assert done.status == 0, done.err
    assert "the linear probe is saved" in done.err
    assert (
        float(rows("run/metrics.csv")[-1]["val_accuracy"])
        < summary()["val"]["accuracy"]
        == summary()["start"]["accuracy"]
    )
    assert fit("--out=frozen").status == 0
    torch.testing.assert_close(
        finetune.load("run").state_dict(), finetune.load("frozen").state_dict(), atol=1e-3, rtol=1e-3
    )


def test_after_fine_tuning_the_head_is_solved_on_the_new_features(fit, photos):
    assert fit("--model.freeze.last_blocks=2", "--trainer.max_epochs=2", "--model.ema=0.9").status == 0
    assert summary()["kept"] == "epoch 1 with a refitted linear probe"
    classifier = finetune.load("run")
    features = classifier.features(torch.stack([decode(path, (32, 32)) for path in photos.glob("*/*")]))
    torch.testing.assert_close(
        classifier.fc.standardize.mean, classifier.fc.standardize.root(features).mean(0), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize(("ema", "augment"), [(0, "medium"), (0.9, "medium"), (0, "none")])
def test_validation_during_fine_tuning_centres_features_as_they_are_now(photos, ema, augment):
    errors = []

    class CompareMeans(pl.Callback):
        def on_validation_epoch_end(self, trainer, model):
            if not trainer.sanity_checking:
                data = trainer.datamodule.fit_data
                standardized = model.fc.standardize(model.features(data.images.pixels(data.dataset.train)))
                errors.append(float(standardized.mean(0).abs().max()))

    model = tiny_model("test_vit", freeze={"last_blocks": 2}, ema=ema)
    trainer(max_epochs=2, callbacks=[CompareMeans()]).fit(model, tiny_data(photos, batch_size=8, augment=augment))
    assert errors == pytest.approx([0, 0], abs=1e-3)


@pytest.mark.parametrize("ema", [0, 0.9])
def test_fine_tuning_without_validation_ends_with_centred_features(photos, ema):
    model = tiny_model("test_vit", freeze={"trainable": "all"}, ema=ema)
    data = tiny_data(photos, batch_size=8, augment="medium")
    trainer(max_epochs=2, limit_val_batches=0).fit(model, data)
    features = model.eval().features(data.fit_data.images.pixels(data.fit_data.dataset.train))
    assert model.fc.standardize(features).mean(0).abs().max() < 1e-3


@pytest.mark.parametrize("solve", ["true", "false"])
def test_a_run_centres_an_unvalidated_last_epoch_before_it_scores_it(solve, fit, cli, monkeypatch):
    errors = []
    score = ModelSelection._score

    def measure(selection, epoch, hyperparameters=None):
        if epoch is not None and hyperparameters is None:
            model, data = selection.model.eval(), selection.model.trainer.datamodule.fit_data
            standardized = model.fc.standardize(model.features(data.images.pixels(data.dataset.train)))
            errors.append(standardized.mean(0).abs().max().item())
        return score(selection, epoch, hyperparameters)

    monkeypatch.setattr(ModelSelection, "_score", measure)
    flags = ["--model.freeze.trainable=all", "--trainer.limit_val_batches=0", "--trainer.max_epochs=1"]
    assert fit(*flags, f"--model.head.solve={solve}", "--model.head.features=all", "--model.ema=0.9").status == 0
    assert cli("fit", "--resume=run", "--keep=last").status == 0  # which has no step left to train
    assert errors == pytest.approx([0, 0], abs=1e-3)


def test_the_sample_for_centring_has_the_strata_in_their_proportions():
    strata = np.repeat([0, 1, 2], [500, 300, 200])
    sample = TrainBatchSampler(np.arange(1000), batch_size=8, seed=0, epoch=0).draw_sample(50, strata)
    assert np.bincount(strata[sample]).tolist() == [25, 15, 10]


def test_the_best_epoch_is_saved_and_last_is_still_the_last(photos):
    def spoil(trainer, model, _batch):
        if trainer.current_epoch == 3:
            model.fc.last_linear.weight.data.zero_()

    model = TINY | {"head": {"solve": False}, "optimizer": {"lr": 0.01}}
    done = finetune.fit(
        photos, model=model, data={"image_size": 32}, trainer={"max_epochs": 4, "callbacks": [Watch(spoil)]}
    )
    best, last = (
        torch.load(done.path / "checkpoints" / name, weights_only=True) for name in ("best.ckpt", "last.ckpt")
    )
    assert (done.summary["kept"], done.summary["val"]["accuracy"], last["epoch"]) == ("epoch 2", 1.0, 3)
    assert not last["state_dict"]["fc.layers.output.weight"].any()
    assert torch.equal(best["state_dict"]["fc.layers.output.weight"], finetune.load(done.path).fc.last_linear.weight)


@pytest.mark.parametrize(("seconds", "batch_size"), [(60, 4), pytest.param(300, 4, marks=pytest.mark.slow), (120, 8)])
def test_a_time_budget_stretches_the_whole_schedule(seconds, batch_size, photos, monkeypatch):
    """On a clock that moves only by the pixels that go through the network."""
    clock, run_backbone = [0.0], finetune.TransferLearningModel.run_backbone

    def timed(self, images, *args, **kwargs):
        clock[0] += images[:, 0].numel() * (1e-4 if torch.is_grad_enabled() else 2e-5)
        return run_backbone(self, images, *args, **kwargs)

    monkeypatch.setattr(finetune.TransferLearningModel, "run_backbone", timed)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    watch = Watch(lambda trainer, _model, _batch: (trainer.current_epoch, trainer.optimizers[0].param_groups[0]["lr"]))
    done = finetune.fit(
        photos,
        model=TINY | {"freeze": {"last_blocks": 1, "stages": [{"epoch": 2, "trainable": "all"}]}},
        data={"image_size": 64, "batch_size": batch_size, "progressive": [{"epoch": 0, "scale": 0.5}, {"epoch": 0.5}]},
        trainer={"max_epochs": 4, "callbacks": [watch]},
        time_budget=f"{seconds // 60}m",
    )
    assert done.summary["seconds"] == pytest.approx(seconds, rel=0.1)
    assert {epoch for epoch, _ in watch.seen} == {0, 1, 2, 3}
    assert watch.seen[-1][1] < 1e-5, "the cosine reached its end"


@pytest.mark.parametrize("stages", [[], [{"epoch": 1, "trainable": "all"}]])
def test_a_time_budget_does_not_take_kernel_search_for_the_cost_of_a_step(stages, photos, monkeypatch):
    """As on a GPU, the first pass in each mode and shape takes seconds, and the later ones very little."""
    clock, seen, run_backbone = [0.0], set(), finetune.TransferLearningModel.run_backbone

    def timed(self, images, *args, **kwargs):
        trainable = sum(parameter.requires_grad for parameter in self.parameters()) * self.training
        kind = (images.shape[2:], trainable, torch.is_grad_enabled(), len(images) == 8)
        clock[0] += 0.5 * torch.is_grad_enabled() if kind in seen else 10
        seen.add(kind)
        return run_backbone(self, images, *args, **kwargs)

    monkeypatch.setattr(finetune.TransferLearningModel, "run_backbone", timed)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    done = finetune.fit(
        photos,
        model=TINY | {"freeze": {"last_blocks": 1, "stages": stages}},
        data={"image_size": 32, "batch_size": 4, "views": None},
        trainer={"max_epochs": 6},
        time_budget="200s",
    )
    batches = done.summary["batches_per_epoch"]
    assert min(batches) > 0.7 * max(batches)
    assert done.summary["seconds"] == pytest.approx(200, rel=0.05)


def test_a_budget_that_cannot_be_met_says_so(fit):
    done = fit("--time_budget=0.01s", "--model.freeze.last_blocks=1", "--trainer.max_epochs=2")
    assert (done.status, "even with one batch in each epoch" in done.err) == (0, True)


def test_everything_combines(fit, run):
    model = {
        "init_from": str(run.path),
        "freeze": {"last_blocks": 1, "stages": [{"epoch": 1, "last_blocks": 2}]},
        "lora": {"targets": ["layer2"], "rank": 2},
        "rates": {"layer_decay": 0.8, "multipliers": {"layer4": 2}, "warmup": 0.2},
        "distill": {"teacher": str(run.path)},
        "ema": 0.9,
    }
    data = {
        "mixup": 0.2,
        "cutmix": 1.0,
        "augment": "strong",
        "flip": False,
        "image_size": 64,
        "progressive": [{"epoch": 0, "scale": 0.5}, {"epoch": 1}],
    }
    done = fit(
        "--config", {"model": model, "data": data}, "--trainer.max_epochs=2", "--trainer.accumulate_grad_batches=2"
    )
    assert done.status == 0, done.err
    moved = changed(finetune.load("run").feature_extractor, finetune.load(run.path).feature_extractor.state_dict())
    assert {name.split(".")[0] for name in moved} == {"layer2", "layer3", "layer4"}


def test_the_average_follows_a_head_that_a_stage_loosens(photos):
    model = tiny_model(ema=0.99, freeze={"stages": [{"epoch": 1, "last_blocks": 1}]})
    watch = Watch(lambda _trainer, model, _batch: model.fc.standardize.gain.item())
    trainer(callbacks=[watch]).fit(model, tiny_data(photos))
    assert watch.seen[0] != watch.seen[-1] == model.fc.standardize.gain.item()


def test_hidden_layers_are_inherited_when_dropout_is_added(fit):
    assert fit("--model.head.hidden=[6]", "--trainer.max_epochs=1").status == 0
    model = finetune.TransferLearningModel(classes=list(COLOURS), init_from="run", head={"hidden": [6], "dropout": 0.5})
    assert not changed(model.fc, finetune.load("run").fc.state_dict())
