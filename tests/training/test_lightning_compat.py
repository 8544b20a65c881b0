"""The contract with Lightning's private names. If a new version fails here, `lightning_compat.py` must follow it."""

import ast
import inspect
import re
import signal
import warnings

import lightning
import pytest
import pytorch_lightning as pl
import torch
from kit import ROOT
from pytorch_lightning.demos.boring_classes import BoringDataModule, BoringModel
from pytorch_lightning.strategies import DDPStrategy

from finetune.training import lightning_compat as compat

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def make_trainer(**arguments):
    defaults = {"accelerator": "cpu", "max_epochs": 2, "limit_train_batches": 3, "limit_val_batches": 1}
    return pl.Trainer(**QUIET | defaults | arguments)


def test_no_other_file_uses_a_private_name_of_lightning():
    """Any private attribute of a Trainer, a strategy or a loop counts, and so do the loops themselves."""
    found = []
    for path in (ROOT / "finetune").rglob("*.py"):
        if path.name == "lightning_compat.py":
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if not isinstance(node, ast.Attribute):
                continue
            owner = ast.unparse(node.value)
            is_private = node.attr.startswith("_") and not node.attr.startswith("__")
            if node.attr == "fit_loop" or (
                is_private and any(name in owner for name in ("trainer", "pl_module", "pl."))
            ):
                found.append(f"{path.name}: {ast.unparse(node)}")
    assert found == []


def test_every_attribute_that_we_replace_or_set_exists():
    """Assigning to a name that Lightning has dropped would raise nothing, and do nothing."""
    trainer = make_trainer()
    strategy = DDPStrategy()
    names = [
        (trainer.fit_loop, "_warn_if_modules_in_eval_mode _combined_loader _restarting on_advance_end max_epochs"),
        (trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor on_advance_end"),
        (trainer._signal_connector, "register_signal_handlers"),
        (trainer, "_default_root_dir reload_dataloaders_every_n_epochs callbacks"),
        (pl.LightningModule(), "_trainer _log_hyperparams _set_hparams _on_before_batch_transfer"),
        (strategy, "_ddp_kwargs configure_ddp"),
        (torch.nn.parallel.DistributedDataParallel, "_remove_autograd_hooks"),
    ]
    assert [name for owner, listed in names for name in listed.split() if not hasattr(owner, name)] == []
    assert "self._layer_sync" in inspect.getsource(DDPStrategy.setup)
    assert "_check_cuda_matmul_precision(device)" in inspect.getsource(pl.accelerators.CUDAAccelerator.setup_device)


@pytest.mark.parametrize("package", [pl, lightning.pytorch], ids=["pytorch_lightning", "lightning"])
def test_each_package_takes_our_base_classes_and_sees_only_real_overrides(package):
    class Module(compat.LightningModule):
        def test_step(self, batch):
            pass

    module = Module()
    data = compat.LightningDataModule()
    module.trainer = data.trainer = package.Trainer(**QUIET)
    is_overridden = package.utilities.model_helpers.is_overridden
    assert isinstance(module, package.LightningModule)
    assert isinstance(data, package.LightningDataModule)
    for instance, base in ((module, package.LightningModule), (data, package.LightningDataModule)):
        hooks = [name for name in dir(base) if re.search(r"^(on|configure)_|(_step|_dataloader|_zero_grad)$", name)]
        hooks = [name for name in hooks if inspect.isfunction(getattr(base, name))]
        overridden = [name for name in hooks if is_overridden(name, instance, base)]
        assert overridden == (["test_step"] if instance is module else [])
    assert not compat.defines_hook(package.LightningDataModule(), "val_dataloader")
    assert compat.defines_hook(BoringDataModule(), "val_dataloader")


def test_hyperparameters_are_set_as_save_hyperparameters_would():
    model = BoringModel()
    compat.set_hyperparameters(model, {"a": 1})
    model.hparams["a"] = 2
    assert model.hparams_initial == {"a": 1}


def test_a_late_callback_comes_after_the_modules_own():
    class Model(BoringModel):
        def configure_callbacks(self):
            return [pl.callbacks.LambdaCallback()]

    trainer = make_trainer(max_epochs=0)
    compat.list_callbacks(trainer).insert(0, compat.LateCallback())
    trainer.fit(Model())
    assert isinstance(trainer.callbacks[-1], compat.LateCallback)


def test_frozen_modules_cause_no_warning_and_signals_stay_ours():
    handlers = []
    watch = pl.callbacks.LambdaCallback(on_train_start=lambda *_: handlers.append(signal.getsignal(signal.SIGTERM)))
    trainer = make_trainer(callbacks=[watch])
    compat.allow_eval_mode(trainer)
    compat.disable_signal_handling(trainer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(BoringModel().eval())
    assert not [warning for warning in caught if "eval mode" in str(warning.message)]
    assert handlers == [signal.getsignal(signal.SIGTERM)]


def test_the_calls_between_steps_come_after_the_counters_have_moved():
    calls = []
    trainer = make_trainer()
    compat.call_between_steps(
        trainer,
        lambda: calls.append(("step", compat.batch_number(trainer))),
        lambda: calls.append(("epoch", trainer.current_epoch)),
    )
    trainer.fit(BoringModel())
    assert calls == [("step", 1), ("step", 2), ("epoch", 1), ("step", 1), ("step", 2), ("epoch", 2)]


@pytest.mark.parametrize(("rewinds", "skipped"), [(False, 2), (True, 0)])
def test_a_checkpoint_from_within_an_epoch_says_where_it_was_written(rewinds, skipped):
    trainer = make_trainer()
    compat.call_between_steps(trainer, lambda: trainer.save_checkpoint(f"{trainer.global_step}.ckpt"), lambda: None)
    trainer.fit(BoringModel())
    checkpoint = torch.load("5.ckpt")
    compat.tidy_progress(checkpoint, validating=False)
    assert compat.epochs_finished(checkpoint) == 1
    assert compat.epochs_stepped(checkpoint) == 1
    assert compat.epochs_begun(checkpoint) == 2
    if rewinds:
        compat.rewind_epoch(checkpoint)
    assert compat.batches_done(checkpoint) == skipped
    torch.save(checkpoint, "5.ckpt")

    seen = {}

    class Model(BoringModel):
        def on_fit_start(self):
            seen["first epoch"] = compat.first_epoch(self.trainer)

        def train_dataloader(self):
            seen["next epoch"] = compat.epoch_of_next_batch(self.trainer)
            seen["skipped"] = compat.batches_to_skip(self.trainer)
            return super().train_dataloader()

    make_trainer().fit(Model(), ckpt_path="5.ckpt")
    assert seen == {"first epoch": 1, "next epoch": 1, "skipped": skipped}


def test_batches_can_be_read_outside_the_loop_through_the_transfer_hooks():
    seen = {}

    class Model(BoringModel):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            seen.setdefault("was training", self.trainer.training)
            return batch * 0

        def on_fit_start(self):
            loader = compat.request_train_dataloader(self.trainer)
            seen["sum"] = sum(batch.sum() for batch in compat.transfer_batches(self.trainer, loader, validating=False))
            seen["steps"] = compat.count_training_steps(self.trainer)

    make_trainer().fit(Model())
    assert seen == {"was training": True, "sum": 0, "steps": 6}


def test_the_epochs_and_the_folder_can_be_set_late(tmp_path):
    trainer = make_trainer()
    compat.set_max_epochs(trainer, 7)
    compat.set_default_root_dir(trainer, str(tmp_path / "late"))
    assert trainer.max_epochs == 7
    assert trainer.default_root_dir == str(tmp_path / "late")
