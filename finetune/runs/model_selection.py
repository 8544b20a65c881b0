"""Choosing, on the validation images, which model the run saves."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pytorch_lightning as pl
from torch import Tensor

from finetune import metrics
from finetune.model import linear_probe
from finetune.model.linear_probe import ProbeHyperparameters
from finetune.run_folder import INITIAL_PROBE
from finetune.runs.loggers import MetricsCSV
from finetune.training import evaluation, lightning_compat
from finetune.training.callbacks.linear_probe import LinearProbe, fit_on_rank_zero
from finetune.training.callbacks.recenter import RecenterFeatures
from finetune.training.datamodule import ImageDataModule, find_datamodule
from finetune.training.module import TransferLearningModel
from finetune.utils.console import note, warn
from finetune.utils.units import format_metric, name_metric


@dataclass
class Candidate:
    """A model that the run could save. Checkpoints store these fields by name."""

    epoch: int | None  # None is the model before the first epoch
    scores: dict[str, float] | None  # on the validation images, if there are any
    tuning: dict[str, Any] | None = None  # the hyperparameters of its head, if that is a linear probe

    @property
    def is_linear_probe(self) -> bool:
        return bool(self.tuning)

    @property
    def probe_hyperparameters(self) -> ProbeHyperparameters | None:
        return ProbeHyperparameters(**self.tuning) if self.tuning else None

    @property
    def description(self) -> str:
        if self.epoch is None:
            return INITIAL_PROBE if self.is_linear_probe else "the initial model"
        if self.is_linear_probe:
            return f"epoch {self.epoch} with a refitted linear probe"
        return f"epoch {self.epoch}"


class ModelSelection(pl.Callback):
    """Keeps a copy of the best weights so far.

    The candidates are the initial model, each validated epoch, and the last epoch with a linear probe refitted on it.
    The best validation metric wins, and nothing below the initial model ever does. In a tie, or without validation
    images, the later candidate wins, except over a probe on a frozen backbone, which can be cross-validated.

    If validation is a held-out fraction of the training data, a probe gets a bonus of one standard error. That is
    because a probe can afterwards be refitted on that fraction too, and a head from gradient descent cannot.

    With `keeps_last`, only the two candidates from the last epoch compete in the end.
    """

    def __init__(self, model: TransferLearningModel, metrics_csv: MetricsCSV, keeps_last: bool = False) -> None:
        self.keeps_last = keeps_last
        self.model = model
        self.metrics_csv = metrics_csv
        self.initial: Candidate | None = None
        self.best: Candidate | None = None
        self._best_weights: dict[str, Tensor] = {}
        self._best_step: int | None = None
        self._best_trained_score: float | None = None  # of any candidate but the initial model
        self._validated_step: int | None = None
        self._last_epoch: int | None = None
        self._head_is_inherited = False

    @property
    def metric(self) -> str:
        return evaluation.selection_metric(self.model.trainer, self.model)

    @property
    def _data(self) -> ImageDataModule | None:
        return find_datamodule(self.model.trainer)

    @property
    def _recentering(self) -> RecenterFeatures | None:
        return lightning_compat.find_callback(self.model.trainer, RecenterFeatures)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._recentering:
            self._recentering.runs_after_training = False
        self._head_is_inherited = self.model.history.head_origin == "inherited"

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._consider_initial_model()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._last_epoch = trainer.current_epoch

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        scores = self.model.scores.get("val")
        if scores is None:
            name = type(self.model).__name__
            warn(
                f"{name}.validation_step does not call its base class's, so only the last epoch can be saved.",
                once=True,
            )
        elif self._covers_all_images(trainer, scores):
            self._validated_step = trainer.global_step
            self._consider(Candidate(trainer.current_epoch, scores))

    def finish(self) -> Candidate:
        """Consider the last candidates, load the best one's weights into the model, and return it."""
        trainer = self.model.trainer
        data = self._data
        trains_backbone = self.model.freeze_plan.trains_backbone
        self._consider_initial_model()  # for a run without epochs
        if self._last_epoch is not None:
            refits_probe = self.model.uses_probe and trains_backbone
            features = None
            if data and refits_probe:
                features = data.fit_data.feature_cache.extract_features()  # one pass serves both candidates
            if self._recentering and self._validated_step != trainer.global_step:
                self._recentering.recenter(trainer, self._last_epoch, features)
            if self.keeps_last:
                self.best = None
            if self.keeps_last or self._validated_step != trainer.global_step:
                self._consider(self._score(self._last_epoch))
            if data and refits_probe:
                dataset = data.fit_data.dataset
                hyperparameters = refit_head_as_probe(self.model, data, dataset.train, tuning_indices=dataset.val)
                self._consider(self._score(self._last_epoch, hyperparameters))
        if self.best is None:
            self._consider(self._score(None))

        best = self.restore_best()
        assert best is not None
        if data and trains_backbone and self._best_step != trainer.global_step:
            data.invalidate_features()
        self._explain(best)
        return best

    def restore_best(self) -> Candidate | None:
        self.model.load_state_dict(self._best_weights, strict=False)
        return self.best

    def _covers_all_images(self, trainer: pl.Trainer, scores: dict[str, float]) -> bool:
        """A metric from only some of the images, as with `limit_val_batches`, does not compare with the others."""
        if self._data:
            return scores["images"] == len(self._data.fit_data.dataset.val)
        return isinstance(trainer.limit_val_batches, float) and trainer.limit_val_batches == 1

    def _consider_initial_model(self) -> None:
        """A random head is no candidate. Nor is an inherited one that was trained on our validation images."""
        if self.best is not None:
            return
        probe = lightning_compat.find_callback(self.model.trainer, LinearProbe)
        hyperparameters = probe.hyperparameters if probe else None
        if hyperparameters or (self._head_is_inherited and not self._has_inherited_validation_images()):
            self.initial = self._score(None, hyperparameters)
            self._consider(self.initial)

    def _has_inherited_validation_images(self) -> bool:
        if self._data is None:
            return False
        return self._data.fit_data.count_among("val", self.model.list_inherited_images()) > 0

    def _score(self, epoch: int | None, hyperparameters: ProbeHyperparameters | None = None) -> Candidate:
        """Make a candidate of the model as it is now."""
        candidate = Candidate(epoch, None, asdict(hyperparameters) if hyperparameters else None)
        predictions = evaluation.predict_validation(self.model.trainer, self.model)
        if predictions is None:
            return candidate
        scores = candidate.scores = evaluation.score(self.model, predictions, self.model.metrics)
        note(f"{candidate.description.capitalize()}: val {self.model.task.format_metrics(scores)}")
        if epoch is None or hyperparameters is None:  # an epoch's row stays that of its own head
            row = {f"val_{name}": value for name, value in scores.items() if name != "images"}
            row["epoch"] = -1 if epoch is None else epoch
            self.metrics_csv.log_metrics(row)
            self.metrics_csv.save()
        return candidate

    def _consider(self, candidate: Candidate) -> None:
        if candidate.scores and candidate.epoch is not None:
            score = candidate.scores[self.metric]
            if self._best_trained_score is None or score > self._best_trained_score:
                self._best_trained_score = score
        if self.best and self.best.scores and candidate.scores:
            floor = -math.inf
            if self.initial and self.initial.scores and not self.keeps_last:
                floor = self.initial.scores[self.metric]
            # Written so that a NaN loses.
            reaches_floor = candidate.scores[self.metric] >= floor
            reaches_best = self._score_with_probe_bonus(candidate) >= self._score_with_probe_bonus(self.best)
            is_tie = candidate.scores[self.metric] == self.best.scores[self.metric]
            if not (reaches_floor and reaches_best) or (is_tie and self._holds_cross_validated_probe):
                return
        elif self._holds_cross_validated_probe:
            return
        self.best = candidate
        self._best_step = self.model.trainer.global_step
        self._best_weights = self._copy_weights()

    @property
    def _holds_cross_validated_probe(self) -> bool:
        if self.keeps_last or self._data is None or self.model.freeze_plan.trains_backbone:
            return False
        return self.best is not None and self.best.is_linear_probe

    def _score_with_probe_bonus(self, candidate: Candidate) -> float:
        assert candidate.scores is not None
        score = candidate.scores[self.metric]
        if candidate.is_linear_probe and has_held_out_fraction(self._data):
            return score + metrics.standard_error(score, int(candidate.scores["images"]))
        return score

    def _copy_weights(self) -> dict[str, Tensor]:
        state = self.model.freeze_plan.trainable_state(self.model)
        return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}

    def _explain(self, best: Candidate) -> None:
        is_unbeaten = best.epoch is None and self.model.trainer.global_step
        if not is_unbeaten:
            note(f"Keeping {best.description}.")
        elif not best.scores:
            note(f"Keeping {best.description}, as no validation shows an epoch to be better. `--keep last` saves one.")
        elif self.model.freeze_plan.trains_backbone and self._best_trained_score is not None:
            warn(self._describe_lost_finetuning(best, self._best_trained_score))
        else:
            note(f"Keeping {best.description}, as no epoch was clearly better on validation.")

    def _describe_lost_finetuning(self, initial: Candidate, trained_score: float) -> str:
        assert initial.scores is not None
        initial_score = initial.scores[self.metric]
        verdict = "was not clearly better than" if trained_score > initial_score else "did not beat"
        return (
            f"Fine-tuning {verdict} {initial.description} ({name_metric(self.metric)} "
            f"{format_metric(self.metric, trained_score)} against {format_metric(self.metric, initial_score)}, on "
            f"{int(initial.scores['images']):,} validation images), so {initial.description} is saved.\n"
            "`--keep last` saves the fine-tuned model. If the run has a checkpoint, add that to `--resume`."
        )

    @property
    def state_key(self) -> str:
        """Stored checkpoints hold this callback's state under this name, and under the keys of `state_dict`."""
        return "Selection"

    def state_dict(self) -> dict[str, Any]:
        return {
            "start": asdict(self.initial) if self.initial else None,
            "leader": asdict(self.best) if self.best else None,
            "weights": self._best_weights,
            "last_epoch": self._last_epoch,
            "validated_step": self._validated_step,
            "best_trained_score": self._best_trained_score,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._last_epoch = state_dict["last_epoch"]
        self._validated_step = state_dict.get("validated_step")
        self._best_trained_score = state_dict.get("best_trained_score")
        if state_dict["start"]:
            self.initial = Candidate(**state_dict["start"])
        if state_dict["leader"]:
            self.best = Candidate(**state_dict["leader"])
            # A stage that was added since then has not changed its tensors yet.
            self._best_weights = self._copy_weights() | state_dict["weights"]


def has_held_out_fraction(data: ImageDataModule | None) -> bool:
    """Tell whether the validation images were held out from `data.train`, so that they may be trained on in the end."""
    return data is not None and data.val_fraction > 0 and len(data.fit_data.dataset.val) > 0


def refit_head_as_probe(
    model: TransferLearningModel,
    data: ImageDataModule,
    indices: np.ndarray,
    hyperparameters: ProbeHyperparameters | None = None,
    tuning_indices: np.ndarray | None = None,
) -> ProbeHyperparameters:
    """Make the model's head a linear probe of these images.

    Unless `hyperparameters` are given, they are tuned on `tuning_indices`, which the backbone was not trained on.
    """
    probe_data = data.fit_data.probe_data(indices, balanced=data.settings.balance != "none")

    def fit() -> ProbeHyperparameters:
        return linear_probe.fit_probe(model.fc, probe_data, data.split_seed, hyperparameters, tuning_indices)

    return fit_on_rank_zero(model.fc, fit)
