"""Warns of training settings that had no effect, because the saved model is the closed-form linear probe."""

from finetune.config.model import DEFAULT_OPTIMIZER, DistillSettings
from finetune.config.run import RunConfig, flatten
from finetune.errors import join_names
from finetune.runs.build import EPOCHS_AFTER_A_PROBE
from finetune.runs.model_selection import Candidate
from finetune.training.datamodule import find_datamodule
from finetune.training.module import TransferLearningModel
from finetune.utils.console import warn

# Settings that only gradient descent reads, with the values that a run's own config.yaml has if they were left alone.
_UNSET_VALUES = {
    "model.optimizer.class_path": (DEFAULT_OPTIMIZER,),
    "model.optimizer.init_args.lr": (0.001,),
    "model.optimizer.init_args.weight_decay": (0.01,),
    "model.scheduler": ("cosine",),
    "model.rates.warmup": (),
    "model.ema": (),
    "model.head.dropout": (),
    "trainer.max_epochs": (EPOCHS_AFTER_A_PROBE,),
    "trainer.max_steps": (-1,),
    "trainer.min_epochs": (),
    "trainer.gradient_clip_val": (),
    "trainer.accumulate_grad_batches": (1,),
}


def warn_of_idle_settings(config: RunConfig, model: TransferLearningModel, saved: Candidate) -> None:
    """Name what the user set for the epochs, if the probe from before them is saved."""
    is_initial_probe = saved.is_linear_probe and saved.epoch is None
    has_lost_finetuning = model.freeze_plan.trains_backbone and model.trainer.global_step  # that has its own warning
    if not is_initial_probe or has_lost_finetuning:
        return
    idle = _list_changed_losses(model) + _list_changed_optimization(config)
    if idle:
        warn(
            f"{join_names(idle, 10)} shaped only the epochs, and had no effect on the saved model, which is the "
            "closed-form linear probe.\nTo train the head by gradient descent alone, set model.head.solve: false."
        )


def _list_changed_losses(model: TransferLearningModel) -> list[str]:
    """List the loss and augmentation settings that are in use."""
    settings = model.settings
    distill = settings.distill
    data = find_datamodule(model.trainer)
    given = {
        "model.loss": settings.loss,
        "model.label_smoothing": settings.label_smoothing,
        "model.extra_losses": settings.extra_losses,
        "model.distill": distill.teacher and not distill.unlabelled,  # the probe is fitted on the teacher's labels
        "model.distill.weight": distill.unlabelled and distill.weight not in (0, DistillSettings().weight),
        "model.distill.temperature": distill.unlabelled and distill.temperature != DistillSettings().temperature,
        "data.augment": data and (data.fit_plan.augmenter.is_random or data.settings.mixes_images),
    }
    return [key for key, value in given.items() if value]


def _list_changed_optimization(config: RunConfig) -> list[str]:
    """List the optimizer, scheduler and Trainer settings that the user has set."""
    values = flatten(config.to_stored())
    named = {key.replace(".init_args", "") for key in config.named_keys}
    changed = []
    for key, unset_values in _UNSET_VALUES.items():
        short_key = key.replace(".init_args", "")
        value = values.get(key)
        # No epochs is how one asks for the probe alone.
        if value and (value not in unset_values or short_key in named):
            changed.append(short_key.removesuffix(".class_path"))
    return changed
