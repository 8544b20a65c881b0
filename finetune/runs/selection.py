"""Choosing on validation which model the run keeps."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from finetune import metrics
from finetune.analysis.calibration import best_temperature
from finetune.model import linear_probe
from finetune.runs.recording import Curves
from finetune.tasks import MULTILABEL, REGRESSION
from finetune.training.ddp import on_first_rank
from finetune.training.feed import Feed
from finetune.training.module import TransferLearningModel
from finetune.training.tally import tune_thresholds
from finetune.utils import distributed
from finetune.utils.console import note

_SMALL_CLASS, _ENOUGH_TO_CALIBRATE = 20, 50


@dataclass
class Candidate:
    """`epoch` is None for the start. `tuning` is set where the head is a solved one."""

    epoch: int | None
    scores: dict[str, float] | None
    tuning: dict[str, Any] | None = None

    @property
    def description(self) -> str:
        if self.epoch is None:
            return "the solved head" if self.tuning else "the starting model"
        return f"epoch {self.epoch}" + (" with its head solved again" if self.tuning else "")


class Selection(pl.Callback):
    """Keeps the leader among the start, each validated epoch, and the last epoch with its head solved again.

    A solved head goes on to learn from a held-out fraction, and a trained one cannot. So a trained head leads only if
    it is ahead by more than the figure's standard error. Nothing that scores below the start is ever kept.
    """

    def __init__(self, model: TransferLearningModel, curves: Curves) -> None:
        self.model, self.curves = model, curves
        self.start: Candidate | None = None
        self.leader: Candidate | None = None
        self.val_outputs: Tensor | None = None  # the kept model's, from before it saw those images
        self._weights: dict[str, Tensor] = {}
        self._validated_step: int | None = None
        self._last_epoch: int | None = None
        self._leader_step: int | None = None

    @property
    def feed(self) -> Feed:
        assert self.model.feed
        return self.model.feed

    def on_train_start(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self._score_start()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._last_epoch = trainer.current_epoch

    def on_validation_end(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        # A figure from only some of the images, as with limit_val_batches, does not compare with the others.
        whole = self.model.scores.get("val", {}).get("images") == len(self.feed.images.val)
        if trainer.state.fn == "fit" and not trainer.sanity_checking and whole:
            self._validated_step = trainer.global_step
            self._consider(Candidate(trainer.current_epoch, self.model.scores["val"]))

    def finish(self) -> Candidate:
        """Put the chosen weights into the model, and return what they are."""
        model, feed = self.model, self.feed
        self._score_start()
        solves_again = model.settings.head.solve and model.plan.trains_backbone
        if self._last_epoch is not None:
            if self._validated_step != model.trainer.global_step:
                if solves_again:
                    feed.features()  # in one pass, as all of them are needed next
                self._consider(self._scored(self._last_epoch))
            if solves_again:
                tuning = self._solve(feed.images.train, None, feed.images.val)
                self._consider(self._scored(self._last_epoch, tuning))
        if self.leader is None:
            self._consider(self._scored(None))
        assert self.leader
        self.restore_leader()
        if model.plan.trains_backbone and self._leader_step != model.trainer.global_step:
            feed.forget_features()
        self.val_outputs = feed.outputs("val") if len(feed.images.val) else None
        if model.task is not REGRESSION:
            self._calibrate(self.leader)
        if model.task is MULTILABEL and self.val_outputs is not None:
            labels = torch.from_numpy(feed.images.labels[feed.images.val])
            self.leader.scores = tune_thresholds(model, self.val_outputs / model.architecture.temperature, labels)
        if self.leader.tuning and self._may_join:
            everything = np.union1d(feed.images.train, feed.images.val)
            self._solve(everything, linear_probe.ProbeHyperparameters(**self.leader.tuning), None)
            model.saw_validation = True
        return self.leader

    def _calibrate(self, kept: Candidate) -> None:
        """A head that was solved on an untouched backbone can be judged out of fold, on far more images than val.

        Not where classes are so small that a fold takes much of one away, which makes its heads too unsure.
        """
        model, feed = self.model, self.feed
        is_untouched = kept.tuning and kept.epoch is None and not feed.count_among("train", feed.learnt_earlier)
        val_will_do = len(feed.images.val) >= _ENOUGH_TO_CALIBRATE
        has_small_classes = np.median(feed.images.counts(feed.images.train)) < _SMALL_CLASS
        examples = (
            feed.examples(feed.images.train) if is_untouched and not (has_small_classes and val_will_do) else None
        )

        def temperature() -> float:
            held = [] if self.val_outputs is None else [(feed.images.val, self.val_outputs)]
            if examples and kept.tuning:
                held += linear_probe.predict_out_of_fold(
                    model.fc, examples, feed.seed, linear_probe.ProbeHyperparameters(**kept.tuning), everything=False
                )
            if not held:
                return 1.0
            labels = torch.from_numpy(feed.images.labels[np.concatenate([positions for positions, _ in held])])
            return best_temperature(model.task, torch.cat([logits for _, logits in held]), labels)

        model.architecture.temperature = distributed.on_rank_zero(temperature)

    def restore_leader(self) -> Candidate | None:
        self.model.load_state_dict(self._weights, strict=False)
        return self.leader

    def _solve(
        self, positions: np.ndarray, tuning: linear_probe.ProbeHyperparameters | None, unseen: np.ndarray | None
    ) -> linear_probe.ProbeHyperparameters:
        head, examples = self.model.fc, self.feed.examples(positions)
        return on_first_rank(head, lambda: linear_probe.fit_probe(head, examples, self.feed.seed, tuning, unseen))

    @property
    def _may_join(self) -> bool:
        return bool(self.feed.data.val_fraction and len(self.feed.images.val))

    def _score_start(self) -> None:
        origin = self.model.head_origin
        # An inherited head that has seen the validation images would win for that reason alone.
        if self.leader is None and (origin == "solved" or (origin == "inherited" and not self.feed.seen_earlier)):
            self.start = self._scored(None, self.model.tuning if origin == "solved" else None)
            self._consider(self.start)

    def _scored(self, epoch: int | None, tuning: linear_probe.ProbeHyperparameters | None = None) -> Candidate:
        scores = self.feed.score_head() if len(self.feed.images.val) else None
        candidate = Candidate(epoch, scores, asdict(tuning) if tuning else None)
        if scores:
            note(f"{candidate.description.capitalize()}: val {self.model.task.format_metrics(scores)}")
            if epoch is None or not tuning:
                row = {f"val_{name}": value for name, value in scores.items() if name != "images"}
                self.curves.log_metrics(row | {"epoch": -1 if epoch is None else epoch})
                self.curves.save()
        return candidate

    def _consider(self, candidate: Candidate) -> None:
        if self.leader and self.leader.scores and candidate.scores:
            floor = self.start.scores[self.feed.main_metric] if self.start and self.start.scores else -np.inf
            if not (
                candidate.scores[self.feed.main_metric] >= floor and self._merit(candidate) >= self._merit(self.leader)
            ):
                return
        self.leader, self._leader_step = candidate, self.model.trainer.global_step
        self._weights = self._copy_of_weights()

    def _merit(self, candidate: Candidate) -> float:
        assert candidate.scores
        score = candidate.scores[self.feed.main_metric]
        joins = candidate.tuning and self._may_join
        return score + metrics.standard_error(score, int(candidate.scores["images"])) if joins else score

    @property
    def state_key(self) -> str:
        """Stored checkpoints hold this callback's state under this name, so it must outlast a renaming."""
        return "Selection"

    def state_dict(self) -> dict[str, Any]:
        start, leader = (asdict(each) if each else None for each in (self.start, self.leader))
        progress = {"last_epoch": self._last_epoch, "validated_step": self._validated_step}
        return {"start": start, "leader": leader, "weights": self._weights, **progress}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.start, self.leader = (state_dict[name] and Candidate(**state_dict[name]) for name in ("start", "leader"))
        self._last_epoch, self._validated_step = state_dict["last_epoch"], state_dict.get("validated_step")
        if self.leader:  # a stage that was added since has not changed its tensors yet
            self._weights = self._copy_of_weights() | state_dict["weights"]

    def _copy_of_weights(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.model.changing_state().items()}
