"""Where a run reaches past Lightning's public hooks, to stop and resume exactly."""

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl


def leave_signals_to_us(trainer: pl.Trainer) -> None:
    """Lightning's handler saves nothing and can hang the ranks, and its check makes a GPU wait at every step."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def leave_logging_settings_to_us(model: pl.LightningModule) -> None:
    """Lightning would give loggers the module's arguments alone, and before `auto` is resolved."""
    model._log_hyperparams = False


def call_between_steps(trainer: pl.Trainer, within_epoch: Callable[[], None], after_epoch: Callable[[], None]) -> None:
    """Its hooks come before counters, plateau schedulers and logs have moved on, so no checkpoint there is whole."""
    epochs, steps = trainer.fit_loop, trainer.fit_loop.epoch_loop
    end_step, end_epoch = steps.on_advance_end, epochs.on_advance_end

    def ended_step(data_fetcher: Any) -> None:
        end_step(data_fetcher)
        if not (steps._is_training_done or trainer.should_stop or steps._should_accumulate()):
            within_epoch()

    def ended_epoch() -> None:
        epochs._restarting = False  # or an epoch that was resumed would not step a plateau scheduler
        end_epoch()
        after_epoch()

    steps.on_advance_end, epochs.on_advance_end = ended_step, ended_epoch  # type: ignore[method-assign]


def end_workers(trainer: pl.Trainer) -> None:
    """After an exception in validation, Lightning leaves the training loader's workers running."""
    trainer.fit_loop.teardown()


def is_between_updates(trainer: pl.Trainer) -> bool:
    """Gradients that are being accumulated are in no checkpoint."""
    return not trainer.fit_loop.epoch_loop._should_accumulate()


def tidy_position(checkpoint: dict[str, Any], validating: bool) -> None:
    """Make a checkpoint's counters say plainly what comes next: an epoch, a batch, or a validation from its start."""
    loops = checkpoint["loops"]["fit_loop"]
    epochs, batches = loops["epoch_progress"], loops["epoch_loop.batch_progress"]
    none = dict.fromkeys(batches["current"], 0)
    epochs["current"] = dict(epochs["total"])
    if epochs["total"]["started"] == epochs["total"]["completed"]:
        checkpoint["epoch"] = max(0, checkpoint["epoch"] - 1)  # the one that has ended, as Lightning's own say
        batches |= {"current": none, "is_last_batch": False}
    begun = none | {"ready": 1, "started": 1} if validating else none
    loops["epoch_loop.val_loop.batch_progress"] = {"total": begun, "current": dict(none), "is_last_batch": False}


def rewind_epoch(checkpoint: dict[str, Any]) -> None:
    """Go back to the first batch of the epoch that was under way. The weights and the count of steps stay."""
    totals = checkpoint["loops"]["fit_loop"]["epoch_progress"]["total"]
    totals |= dict.fromkeys(totals, totals["completed"])
    tidy_position(checkpoint, validating=False)


def batches_done(checkpoint: dict[str, Any]) -> int:
    """Within the epoch that was under way, if one was."""
    loops = checkpoint["loops"]["fit_loop"]
    under_way = loops["epoch_progress"]["total"]["started"] > loops["epoch_progress"]["total"]["processed"]
    return int(loops["epoch_loop.batch_progress"]["current"]["processed"]) if under_way else 0


def set_up(trainer: pl.Trainer, max_epochs: int | None, folder: str | None, callbacks: list[pl.Callback]) -> None:
    """What is known only after the Trainer has joined the ranks."""
    trainer.fit_loop.max_epochs = max_epochs
    trainer._default_root_dir = folder or trainer.default_root_dir  # type: ignore[attr-defined]
    trainer.callbacks[:0] = callbacks  # type: ignore[attr-defined]
