"""The module and the DataModule under Lightning's own tools: both packages, the Tuner, flags and callbacks."""

import sys

import lightning
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from kit import TINY, Watch, changed, snapshot, tiny_data, tiny_model, trainer
from pytorch_lightning import callbacks
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.tuner import Tuner

import finetune
from finetune import InputError

TUNED = {"freeze": {"last_blocks": 1}}
WAYS = pytest.mark.parametrize("options", [{}, TUNED], ids=["frozen", "last block"])


@WAYS
def test_both_of_lightnings_packages_train_the_same_model(options, photos):
    models = []
    for package in (pl, lightning):
        models.append(tiny_model(**options))
        data = tiny_data(photos, test=photos)
        fitted = package.Trainer(max_epochs=2, accelerator="cpu", default_root_dir=package.__name__)
        fitted.fit(models[-1], data)
        assert fitted.test(models[-1], data, verbose=False)[0]["test_accuracy"] > 0.9
        assert len(torch.cat(fitted.predict(models[-1], data))) == 42
        assert finetune.load(fitted.checkpoint_callback.best_model_path).classes == data.classes
    assert not changed(models[0], models[1].state_dict())


@pytest.mark.parametrize("options", [{}, {"lora": {"targets": "all"}, "ema": 0.9}], ids=["frozen", "lora"])
def test_a_bare_checkpoint_loads_predicts_tests_and_exports(options, photos, cli):
    model = tiny_model(**options)
    fitted = trainer()
    fitted.fit(model, tiny_data(photos))
    fitted.save_checkpoint("a.ckpt")

    images = torch.randint(255, (2, 3, 32, 32), dtype=torch.uint8)
    torch.testing.assert_close(finetune.load("a.ckpt")(images), model.eval()(images), atol=1e-3, rtol=1e-3)
    assert cli("predict", "a.ckpt", photos / "red").out.count("red") >= 14
    assert "on 42 images" in cli("test", "a.ckpt", "--data.test", photos).out
    if not options:
        exported = cli("export", "a.ckpt", "--format=pt2")
        assert "Wrote a.pt2" in exported.out, exported.err


def test_a_bare_checkpoint_starts_a_run_but_has_no_report(photos, cli, fit):
    fitted = trainer()
    fitted.fit(tiny_model(), tiny_data(photos))
    fitted.save_checkpoint("a.ckpt")
    assert "A report needs the run folder" in cli("report", "a.ckpt").err
    started = fit("--model.init_from=a.ckpt")
    assert started.status == 0, started.err
    assert "does not list its training images" in started.err

    # A run's own checkpoint is known to have seen these images.
    again = fit("--model.init_from=run/checkpoints/last.ckpt", "--data.test", photos, "--out=again")
    assert "does not list" not in again.err
    assert "also trained on" in again.err


def plain_cli(photos, monkeypatch, *flags):
    args = ["fit", f"--data.train={photos}", "--data.image_size=32", "--trainer.max_epochs=1"]
    args += ["--model.backbone=test_resnet", "--model.pretrained=false", *flags]
    monkeypatch.setattr(sys, "argv", ["cli.py", *args])
    return LightningCLI(finetune.TransferLearningModel, finetune.ImageDataModule)


def test_a_plain_lightningclis_config_is_not_taken_for_a_runs(photos, cli, monkeypatch):
    checkpoint = plain_cli(photos, monkeypatch).trainer.checkpoint_callback.best_model_path
    assert "on 42 images" in cli("test", checkpoint, "--data.test", photos).out


def test_lightningclis_own_optimizer_trains_the_head_or_is_refused(photos, monkeypatch):
    flags = ["--optimizer=SGD", "--optimizer.lr=0.1"]
    with pytest.raises(InputError, match=r"give --model\.classes"):
        plain_cli(photos, monkeypatch, *flags)
    optimizer = plain_cli(photos, monkeypatch, *flags, "--model.classes=3").trainer.optimizers[0]
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_stochastic_weight_averaging_reaches_its_own_learning_rate(photos):
    averaging = callbacks.StochasticWeightAveraging(1e-2, swa_epoch_start=2, annealing_epochs=1)
    watch = Watch(lambda fitted, *_: fitted.optimizers[0].param_groups[0]["lr"])
    trainer(max_epochs=4, callbacks=[averaging, watch]).fit(tiny_model(**TUNED), tiny_data(photos))
    assert watch.seen[3] < watch.seen[0] < 1e-3  # the cosine, until SWA starts
    assert watch.seen[6:12] == pytest.approx([1e-2] * 6)


@WAYS
@pytest.mark.parametrize("package", [pl, lightning.pytorch], ids=["pytorch_lightning", "lightning"])
def test_lr_find_leaves_the_fit_as_it_would_have_been(package, options, photos):
    models = []
    for searches in (False, True):
        model = tiny_model(**options)
        data = tiny_data(photos)
        fitted = package.Trainer(max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False)
        if searches:
            finder = package.tuner.Tuner(fitted).lr_find(model, datamodule=data, num_training=15, update_attr=False)
            assert len(finder.results["loss"]) > 3
        fitted.fit(model, data)
        models.append(model)
    assert not changed(models[0], models[1].state_dict())


def test_the_suggested_learning_rate_is_applied_with_each_groups_multiple(photos):
    options = {"head": {"hidden": [8]}, "scheduler": "constant", "rates": {"backbone": 0.1}, **TUNED}
    model = tiny_model(**options)
    data = tiny_data(photos, batch_size=2)
    watch = Watch(lambda fitted, *_: sorted({group["lr"] for group in fitted.optimizers[0].param_groups}))
    fitted = trainer(callbacks=[watch])
    suggestion = Tuner(fitted).lr_find(model, datamodule=data, num_training=30, early_stop_threshold=None).suggestion()
    fitted.fit(model, data)
    assert suggestion != 1e-3
    assert watch.seen[-1] == pytest.approx([0.1 * suggestion, suggestion])

    direct = tiny_model(optimizer={"lr": suggestion}, **options)
    trainer().fit(direct, tiny_data(photos, batch_size=2))
    assert not changed(model, direct.state_dict())


@WAYS
def test_scale_batch_size_sets_the_batch_size_and_nothing_else(options, photos):
    model = tiny_model(**options)
    data = tiny_data(photos)
    fitted = trainer()
    found = Tuner(fitted).scale_batch_size(model, datamodule=data, init_val=2, max_trials=2, steps_per_trial=1)
    fitted.fit(model, data)
    assert data.batch_size == found != 12

    direct = tiny_model(**options)
    trainer().fit(direct, tiny_data(photos, batch_size=found))
    assert not changed(model, direct.state_dict())


@WAYS
def test_overfit_batches_repeats_one_batch(options, photos):
    watch = Watch(lambda _trainer, _model, batch: batch[1].tolist())
    trainer(max_epochs=3, overfit_batches=1, callbacks=[watch]).fit(tiny_model(**options), tiny_data(photos))
    assert watch.seen == [watch.seen[0]] * 3


FLAGS = {
    "fast_dev_run": ({"fast_dev_run": 2}, 2),
    "overfit_batches": ({"overfit_batches": 2}, 4),
    "limits": ({"limit_train_batches": 1, "limit_val_batches": 1}, 2),
    "no validation": ({"limit_val_batches": 0}, 6),
    "sanity check": ({"num_sanity_val_steps": 2}, 6),
    "validating within an epoch": ({"val_check_interval": 1}, 6),
    "max_steps": ({"max_epochs": -1, "max_steps": 4}, 4),
    "max_time": ({"max_time": {"days": 1}}, 6),
    "anomalies": ({"detect_anomaly": True}, 6),
    "barebones": ({"barebones": True, "num_sanity_val_steps": None}, 6),
    "no inference mode": ({"inference_mode": False}, 6),
    "accumulating and clipping": ({"accumulate_grad_batches": 3, "gradient_clip_val": 1.0}, 2),
    "simple profiler": ({"profiler": "simple"}, 6),
    "advanced profiler": ({"profiler": "advanced"}, 6),
    "pytorch profiler": ({"profiler": "pytorch"}, 6),
}


@pytest.mark.parametrize("flag", FLAGS)
def test_the_trainers_debugging_flags_work(flag, photos):
    arguments, steps = FLAGS[flag]
    model = tiny_model(**TUNED)
    before = snapshot(model.feature_extractor)
    fitted = trainer(**arguments)
    fitted.fit(model, tiny_data(photos))
    assert fitted.global_step == steps
    assert changed(model.feature_extractor, before)


CALLBACKS = {
    "ModelCheckpoint": lambda: callbacks.ModelCheckpoint(monitor="val_accuracy", mode="max"),
    "EarlyStopping": lambda: callbacks.EarlyStopping("val_loss", patience=5),
    "LearningRateMonitor": callbacks.LearningRateMonitor,
    "DeviceStatsMonitor": lambda: callbacks.DeviceStatsMonitor(cpu_stats=False),
    "GradientAccumulationScheduler": lambda: callbacks.GradientAccumulationScheduler({1: 2}),
    "ModelSummary": lambda: callbacks.ModelSummary(2),
    "RichModelSummary": callbacks.RichModelSummary,
    "RichProgressBar": callbacks.RichProgressBar,
    "TQDMProgressBar": callbacks.TQDMProgressBar,
    "Timer": callbacks.Timer,
    "OnExceptionCheckpoint": lambda: callbacks.OnExceptionCheckpoint("."),
    "ThroughputMonitor": lambda: callbacks.ThroughputMonitor(lambda batch: len(batch[1])),
    "LambdaCallback": callbacks.LambdaCallback,
    "LearningRateFinder": lambda: callbacks.LearningRateFinder(num_training_steps=15, early_stop_threshold=None),
    "BatchSizeFinder": lambda: callbacks.BatchSizeFinder(max_trials=2, steps_per_trial=1),
    "StochasticWeightAveraging": lambda: callbacks.StochasticWeightAveraging(1e-4, swa_epoch_start=1),
    "WeightAveraging": callbacks.WeightAveraging,
    "EMAWeightAveraging": callbacks.EMAWeightAveraging,
    "BackboneFinetuning": callbacks.BackboneFinetuning,
    "ModelPruning": lambda: callbacks.ModelPruning("l1_unstructured", amount=0.1),
}
REFUSED = {"WeightAveraging", "EMAWeightAveraging", "BackboneFinetuning", "ModelPruning"}


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_stock_callback_works_or_is_refused_by_name(name, photos):
    switches = {"enable_checkpointing": True, "enable_progress_bar": True, "enable_model_summary": True}
    fitted = trainer(callbacks=[CALLBACKS[name]()], logger=CSVLogger("logs"), log_every_n_steps=1, **switches)
    model = tiny_model(**TUNED)
    if name in REFUSED:
        with pytest.raises(InputError, match=f"^{name} "):
            fitted.fit(model, tiny_data(photos))
        return
    fitted.fit(model, tiny_data(photos))
    assert fitted.current_epoch >= 2  # StochasticWeightAveraging adds an epoch.
    assert fitted.callback_metrics["val_accuracy"] > 0.6


def test_lightnings_weight_averaging_works_where_nothing_is_frozen(photos):
    fitted = trainer(callbacks=[callbacks.EMAWeightAveraging(decay=0.5)])
    # A random backbone's BatchNorm statistics are far from the data's, and two steps would leave them halfway.
    fitted.fit(tiny_model(freeze={"trainable": "all", "bn_stats": True}), tiny_data(photos))
    assert fitted.callback_metrics["val_accuracy"] > 0.6


def test_own_metrics_are_logged_and_can_be_monitored(photos):
    metrics = {
        "top2": torchmetrics.Accuracy("multiclass", num_classes=3, top_k=2),
        "recall": {
            "class_path": "torchmetrics.classification.MulticlassRecall",
            "init_args": {"num_classes": 3, "average": "none"},
        },
    }
    model = tiny_model(metrics=metrics, head={"solve": False}, optimizer={"lr": 0.0})
    data = tiny_data(photos, test=photos)
    checkpoint = callbacks.ModelCheckpoint(monitor="val_top2", mode="max")
    fitted = trainer(callbacks=[checkpoint], enable_checkpointing=True)
    fitted.fit(model, data)
    assert checkpoint.best_model_score == fitted.callback_metrics["val_top2"]

    model.fc.last_linear.bias.data += 1e-3  # or it would be refused as never trained
    scores = fitted.test(model, data, verbose=False)[0]
    probabilities = torch.cat(fitted.predict(model, data))
    labels = torch.arange(3).repeat_interleave(14)
    assert scores["test_top2"] == pytest.approx(float((probabilities.argmin(1) != labels).float().mean()))
    assert scores["test_recall_red"] == pytest.approx(float((probabilities[28:].argmax(1) == 2).float().mean()))


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"accuracy": torchmetrics.Accuracy("multiclass", num_classes=3)}, "taken by a built-in"),
        ({"f1": torchmetrics.F1Score("multiclass", num_classes=7)}, "model.metrics.f1 fails on 3 outputs"),
        ({"loss2": torch.nn.MSELoss()}, "not a torchmetrics.Metric"),
        ({"class_path": "torchmetrics.MeanMetric"}, "give each metric a name"),
    ],
)
def test_a_metric_that_cannot_work_is_refused_before_training(metrics, message, photos):
    with pytest.raises(InputError, match=message):
        trainer().fit(finetune.TransferLearningModel(metrics=metrics, **TINY), tiny_data(photos))
