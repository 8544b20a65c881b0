"""Judging a run's saved model: cross-validation, the intervals of its metrics, leaks into the test set, the report."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from finetune.analysis.advice import list_next_steps
from finetune.analysis.leaks import find_leaks
from finetune.analysis.report.page import write_report
from finetune.run_folder import inherited_by
from finetune.runs import artifacts
from finetune.runs.cross_validation import CrossValidation
from finetune.runs.finalize import CrossValidated
from finetune.runs.held_out import HeldOut, describe_leaks, describe_uncertainty, list_for_leaks, predict_held_out
from finetune.runs.model_selection import Candidate, ModelSelection
from finetune.runs.stored_images import Decoding, describe_inherited_leak
from finetune.runs.summary import Summary
from finetune.training import evaluation
from finetune.training.datamodule import find_datamodule
from finetune.training.evaluation import Predictions
from finetune.training.module import TransferLearningModel
from finetune.training.unlabelled import warn_of_teacher_leak
from finetune.utils import distributed

_NOTHING_TO_GAIN = 0.99  # from this score on, no learning curve is measured


class Assessment:
    """Collects a run's predictions for held-out images, and adds what they show to its summary and its folder.

    Every rank calls the public methods, in the order in which they stand. With a DataModule of the user's own they do
    nothing, as that does not say which images it serves.
    """

    def __init__(self, model: TransferLearningModel, summary: Summary, validation: Predictions | None) -> None:
        self.model = model
        self.summary = summary
        self.folder = summary.folder
        self.data = find_datamodule(model.trainer)
        self.metric = evaluation.selection_metric(model.trainer, model)
        self.held_out: dict[str, HeldOut] = {}  # for val and test
        if self.data and validation:
            self.held_out["val"] = HeldOut(self.data.fit_data, self.data.fit_data.dataset.val, validation.outputs)
        self._cv: tuple[CrossValidation, HeldOut] | None = None  # if it is to be reported
        self._teacher_leak: str | None = None

    def cross_validate(self, selection: ModelSelection) -> CrossValidated | None:
        """Cross-validate the initial linear probe. Return the result if that probe is the model to save.

        The summary gets a `cv` if the backbone is frozen, and the saved model is the probe or validated better than it.
        """
        hyperparameters = selection.initial.probe_hyperparameters if selection.initial else None
        is_saved = selection.best is not None and selection.best.epoch is None
        is_reported = not self.model.freeze_plan.trains_backbone and (is_saved or not selection.keeps_last)
        if not (self.data and hyperparameters and (is_saved or is_reported)):
            return None
        cross_validation = CrossValidation(self.model, self.data, hyperparameters, self.folder)
        out_of_fold = cross_validation.predict()
        if out_of_fold and is_reported:
            self._cv = (cross_validation, out_of_fold)
        if out_of_fold and is_saved:
            return CrossValidated(out_of_fold.predictions, cross_validation.hyperparameters)
        return None

    def find_teacher_leak(self) -> str | None:
        """Say why a teacher's labels may have made the validation images easy. Calibrating on them would mislead."""
        if not (self.data and self.data.unlabelled and "val" in self.held_out):
            return None
        decoding = Decoding.of_model(self.model.architecture, self.model.settings)
        self._teacher_leak = distributed.on_rank_zero(lambda: describe_inherited_leak(self.folder, ["val"], decoding))
        was_announced = self.data.unlabelled.seen_validation_count > 0
        if self._teacher_leak and not was_announced:
            warn_of_teacher_leak(self._teacher_leak)
        return self._teacher_leak

    def record_validation(self, saved: Candidate) -> None:
        """Record the validation interval and the out-of-fold metrics, once the model is calibrated and saved."""
        if "val" in self.held_out:
            self.summary.details["val"] = describe_uncertainty(self.model, self.metric, self.held_out["val"])
            if self._teacher_leak:
                self.summary.details["val"]["inherited_leak"] = self._teacher_leak
        if self._cv:
            cross_validation, out_of_fold = self._cv
            self.summary.details["cv"] = cross_validation.describe(out_of_fold, self.metric, saved)
            distributed.on_rank_zero(lambda: artifacts.write_out_of_fold(self.folder, self.model, out_of_fold))

    def record_test(self) -> None:
        """Record the test interval, and the test images that are related to those that the model was trained on."""
        model = self.model
        test = predict_held_out(model, self.data.prepared("test"), "test") if self.data else None
        if not self.data or not test:
            return
        self.held_out["test"] = test
        fit_data = self.data.fit_data
        trained_on = fit_data.dataset.train
        if model.history.saw_validation:
            trained_on = np.union1d(trained_on, fit_data.dataset.val)

        def record() -> None:
            training = list_for_leaks(fit_data, trained_on)
            leaks = find_leaks(list_for_leaks(test.stage_data, test.indices), training, inherited_by(self.folder))
            artifacts.write_leaks(self.folder, test, leaks)
            details = describe_uncertainty(model, self.metric, test) | describe_leaks(model, self.metric, test, leaks)
            self.summary.details["test"] = details

        distributed.on_rank_zero(record)

    def write_report(self, resumed_folder: Path | None) -> None:
        """Write `report.html` and the files behind it. `resumed_folder` holds the checkpoint that the run began at."""
        model = self.model
        data = self.data
        assert data is not None
        backbone_has_changed = model.freeze_plan.trains_backbone and model.trainer.global_step > 0
        if not backbone_has_changed:  # otherwise `RunRecorder` has looked for them before the first epoch
            artifacts.write_label_issues(self.folder, data, self._list_probe_predictions())
        if self._cv and self.summary.content["cv"][self.metric] < _NOTHING_TO_GAIN:
            cross_validation, out_of_fold = self._cv
            self.summary.add(learning_curve=cross_validation.measure_learning_curve(out_of_fold, self.metric))

        def write() -> None:
            if resumed_folder:
                artifacts.copy_label_issues(self.folder, resumed_folder)
            artifacts.write_predictions(self.folder, model, self.held_out)
            artifacts.write_training_batch(self.folder, data)
            images = [stage.dataset.images for stage in (data.fit_data, data.prepared("test")) if stage]
            write_report(self.folder, model, artifacts.make_image_finder(*images))

        distributed.on_rank_zero(write)

    def _list_probe_predictions(self) -> list[HeldOut]:
        """Return the saved probe's calibrated logits for the training and validation images, if it has them."""
        if not self._cv or not self.data or self.summary.content["cv"]["kind"] != "saved_probe":
            return []
        parts = [self._cv[1], self.held_out["val"]] if self.data.sources.has("val") else [self._cv[1]]
        return [replace(part, outputs=part.outputs / self.model.architecture.temperature) for part in parts]

    def record_next_steps(self) -> None:
        """Record the advice, once all the evidence is in the folder."""

        def advise() -> list[dict[str, Any]]:
            steps = list_next_steps(self.folder, self.summary.content, self.model.task, self.model.classes)
            return [step._asdict() for step in steps]

        self.summary.add(next_steps=distributed.on_rank_zero(advise) if self.data else [])
