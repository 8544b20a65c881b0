"""Fits the head as a linear probe, in closed form.

This module standardises the features, cross-validates, and writes the result into the head. The task supplies what
differs by task: the kind of linear model, the choice of its hyperparameters, and how its scores become logits.

Features from every depth help with textures and subtle defects. With few images or noisy labels, the backbone's own
embedding does better alone. So models on both are cross-validated, and the task chooses among them or weighs them.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import starmap

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune.data import splits
from finetune.model.freezing import eval_mode
from finetune.model.head import TRAINING_GAIN, Head
from finetune.tasks.closed_forms import ClosedForm, FeatureReader, HeldOutScores, ProbeHyperparameters
from finetune.utils.batching import batched, subsample

MOST_LONE = 0.2  # for cross-validation, the fraction of the images whose class may be a single group
_FOLD_COUNT = 5
_ENOUGH_HELD_OUT = 1500  # images; more would not change the choice of hyperparameters
_MIN_VALIDATION_IMAGES = 50
_LARGE_DATASET = 50_000  # images
_VARIANCE_FLOOR = 1e-3  # as a fraction of the mean variance of the features from the same tap

# A closed form, and the indices of images that it was not fitted on.
_Fold = tuple[ClosedForm, np.ndarray]


@dataclass(frozen=True)
class ProbeData:
    """The data that a linear probe is fitted on.

    Attributes:
        features: Returns the pooled features of the images with the given indices.
        labels: The encoded label of every image.
        groups: The group of every image. Cross-validation keeps a group within one fold.
        indices: The images to fit on.
        balanced: Treat all classes as equally probable, whatever their sizes.
        teacher_labelled: More images, which every probe is fitted on and none is scored on.
    """

    features: FeatureReader
    labels: np.ndarray
    groups: np.ndarray
    indices: np.ndarray
    balanced: bool = False
    teacher_labelled: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int64))


@torch.no_grad()
def fit_standardization(head: Head, data: ProbeData) -> None:
    """Set the head's standardisation, so that all features have a mean of 0 and the same standard deviation."""
    layer = head.standardize
    assert layer is not None
    total = torch.zeros(head.in_features, dtype=torch.float64)
    total_squares = torch.zeros_like(total)
    indices = np.concatenate([data.indices, data.teacher_labelled])
    for batch in batched(indices):
        features = data.features(batch).to(layer.mean.device)
        features = layer.root(features).cpu().double()
        total += features.sum(0)
        total_squares += features.square().sum(0)

    image_count = len(indices)
    mean = total / image_count
    variance = (total_squares / image_count - mean.square()).clamp(min=0)
    tap_variances = variance.split([tap.width for tap in head.taps])
    tap_means = torch.cat([part.mean().expand(len(part)) for part in tap_variances])

    layer.gain.fill_(TRAINING_GAIN)
    layer.mean.copy_(mean)
    layer.variance.copy_(variance)
    layer.floor.copy_((_VARIANCE_FLOOR * tap_means).clamp(min=1e-20))


@torch.no_grad()
def fit_probe(
    head: Head,
    data: ProbeData,
    seed: int,
    hyperparameters: ProbeHyperparameters | None = None,
    validation_indices: np.ndarray | None = None,
) -> ProbeHyperparameters:
    """Set the head's standardisation and its one linear layer, and return the hyperparameters that were used.

    Unless they are given, the hyperparameters are tuned on `validation_indices` if there are enough of those, and by
    cross-validation otherwise. After fine-tuning only the former is fair, because the backbone has been trained on
    every image that cross-validation could hold out.
    """
    fitter = _ProbeFitter(head, data)
    if validation_indices is not None and len(validation_indices) < _MIN_VALIDATION_IMAGES:
        validation_indices = None
    # Cross-validation comes before the final fit, so that only one covariance matrix is in memory at a time.
    if hyperparameters is None and validation_indices is None:
        hyperparameters = fitter.tune_by_cross_validation(seed)
    form = fitter.fit(data.indices)
    if hyperparameters is None:
        assert validation_indices is not None
        held_out = subsample(validation_indices, _ENOUGH_HELD_OUT)
        hyperparameters = fitter.tune([(form, held_out)])

    weight, bias = head.task.solve_probe(form, hyperparameters)
    _write_linear_layer(head, weight, bias)
    return hyperparameters


@torch.no_grad()
def predict_out_of_fold(
    head: Head,
    data: ProbeData,
    seed: int,
    hyperparameters: ProbeHyperparameters | None = None,
    extra_indices: np.ndarray | None = None,
    fold_count: int | None = None,
    fitted_quarters: int = 4,
    enough: float = math.inf,
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yield batches of indices, each with the outputs of a linear probe that was not fitted on those images.

    Args:
        head: The head whose shape the probes have. It is not changed.
        data: The images to cross-validate on.
        seed: The seed of the folds.
        hyperparameters: By default they are tuned by cross-validation first.
        extra_indices: The indices of more images to predict, which no probe is fitted on.
        fold_count: The number of folds. By default there are as few as will do.
        fitted_quarters: Each probe is fitted on only this many quarters of the other folds, for a learning curve.
        enough: No further fold is begun once this many images are predicted.
    """
    fitter = _ProbeFitter.on_copy(head, data)
    if fold_count is None:
        fold_count = 2 if len(data.indices) >= _LARGE_DATASET else _FOLD_COUNT  # half of so many is plenty to fit on
    fitted_folds: Iterable[_Fold] = fitter.cross_validate(seed, fold_count, enough, fitted_quarters)
    if hyperparameters is None and len(data.indices) <= _ENOUGH_HELD_OUT:
        fitted_folds = list(fitted_folds)  # tuning takes the very same folds, and these are small enough to keep
        hyperparameters = fitter.tune(fitted_folds)
    elif hyperparameters is None:
        hyperparameters = fitter.tune_by_cross_validation(seed)

    for form, held_out in fitted_folds:
        if extra_indices is not None:  # the first fold's probe predicts them
            held_out = np.concatenate([held_out, extra_indices])
            extra_indices = None
        yield from fitter.predict(form, hyperparameters, held_out)


@torch.no_grad()
def tune_and_predict_out_of_fold(
    head: Head, data: ProbeData, seed: int, fold_count: int
) -> tuple[ProbeHyperparameters, list[tuple[np.ndarray, Tensor]]]:
    """Return the hyperparameters that suit all the folds, and out-of-fold outputs that this choice does not flatter.

    Each fold is predicted with hyperparameters that were chosen on the other folds' scores. That is as honest as a
    cross-validation inside each fold, and needs no more fits. All the folds' closed forms are in memory at once.
    """
    fitter = _ProbeFitter.on_copy(head, data)
    fitted_folds = list(fitter.cross_validate(seed, fold_count, math.inf))
    scores = [fitter.score_members(*fold) for fold in fitted_folds]
    batches: list[tuple[np.ndarray, Tensor]] = []
    for number, (form, held_out) in enumerate(fitted_folds):
        hyperparameters = fitter.choose(scores[:number] + scores[number + 1 :])
        batches += fitter.predict(form, hyperparameters, held_out)
    return fitter.choose(scores), batches


@torch.no_grad()
def rescale_logits(head: Head) -> None:
    """Prepare a linear probe for fine-tuning the backbone under it. Any other head is left as it is.

    A freshly fitted probe is confident about the training images, and so would send the backbone almost no gradient.
    Its logits are scaled down, which changes no ranking, and its weights get back the size that suits gradient descent.
    """
    layer = head.standardize
    linear = head.last_linear
    if layer is None or linear is None:
        return
    if layer.gain == layer.gain.new_tensor(TRAINING_GAIN):  # it is not a probe, or is already rescaled
        return
    factor = head.task.logit_rescale
    linear.weight.mul_(factor * layer.gain / TRAINING_GAIN)
    linear.bias.mul_(factor)
    layer.gain.fill_(TRAINING_GAIN)


def _write_linear_layer(head: Head, weight: Tensor, bias: Tensor) -> None:
    """Store the probe's weights at a root mean square of 1, and scale the features to make up for it.

    The function is the same. But an optimizer step of the usual size now adjusts the solution instead of erasing it.
    """
    layer = head.standardize
    linear = head.last_linear
    assert layer is not None
    assert linear is not None
    weight_rms = float(weight.square().mean().sqrt().clamp(min=1e-6))
    layer.gain.fill_(weight_rms)
    linear.weight.copy_(weight / weight_rms)
    linear.bias.copy_(bias)


class _ProbeFitter:
    """Fits and cross-validates closed forms on standardised features. Creating one sets the head's standardisation."""

    def __init__(self, head: Head, data: ProbeData) -> None:
        assert head.standardize is not None
        fit_standardization(head, data)
        head.standardize.gain.fill_(1)
        self.standardize = head.standardize
        self.head = head
        self.data = data
        self.targets = head.in_standard_units(torch.from_numpy(data.labels))

    @classmethod
    def on_copy(cls, head: Head, data: ProbeData) -> "_ProbeFitter":
        """Return a fitter that leaves the head as it is."""
        head = copy.deepcopy(head).float().cpu()
        if head.scale:
            head.scale.fit(torch.from_numpy(data.labels[data.indices]))
        return cls(head, data)

    def read_features(self, indices: np.ndarray) -> Tensor:
        """Return the standardised features of these images, on the CPU."""
        device = self.standardize.mean.device
        standardized = torch.empty(len(indices), self.head.in_features)
        start = 0
        with eval_mode(self.standardize):
            for batch in batched(indices):
                end = start + len(batch)
                features = self.data.features(batch).to(device)
                standardized[start:end] = self.standardize(features)
                start = end
        return standardized

    def fit(self, indices: np.ndarray) -> ClosedForm:
        """Fit the task's closed form on these images, and on those that a teacher labelled."""
        return self.head.task.fit_closed_form(
            self.read_features,
            self.targets,
            np.concatenate([indices, self.data.teacher_labelled]),
            class_count=self.head.out_features,
            balanced=self.data.balanced,
        )

    def predict(
        self, form: ClosedForm, hyperparameters: ProbeHyperparameters, indices: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield batches of these indices, each with the probe's outputs."""
        weight, bias = self.head.task.solve_probe(form, hyperparameters)
        for batch in batched(indices):
            outputs = functional.linear(self.read_features(batch), weight, bias)
            yield batch, self.head.scale(outputs) if self.head.scale else outputs

    def cross_validate(self, seed: int, fold_count: int, enough: float, fitted_quarters: int = 4) -> Iterator[_Fold]:
        """Yield folds until `enough` images have been held out, or all have."""
        indices = self.data.indices
        strata = self.head.task.strata(self.data.labels[indices])
        groups = self.data.groups[indices]
        fold_of_image = splits.folds(groups, strata, fold_count, seed)

        held_out_count = 0
        for fold in np.unique(fold_of_image):
            if held_out_count >= enough:
                return
            is_held_out = fold_of_image == fold
            held_out_count += is_held_out.sum()
            if is_held_out.all():
                continue
            fitted = np.flatnonzero(~is_held_out)
            if fitted_quarters < 4:
                fitted = fitted[splits.folds(groups[fitted], strata[fitted], 4, seed + int(fold) + 1) < fitted_quarters]
            yield self.fit(indices[fitted]), indices[is_held_out]

    def tune_by_cross_validation(self, seed: int) -> ProbeHyperparameters:
        """Tune on as few folds as will do, since each fit reads all of its training features."""
        fold_count = max(_FOLD_COUNT, len(self.data.indices) // _ENOUGH_HELD_OUT)
        return self.tune(self.cross_validate(seed, fold_count, _ENOUGH_HELD_OUT))

    def tune(self, fitted_folds: Iterable[_Fold]) -> ProbeHyperparameters:
        # No name refers to a fold here, so its covariance matrix is freed before the next one is built.
        return self.choose(list(starmap(self.score_members, fitted_folds)))

    def score_members(self, form: ClosedForm, indices: np.ndarray) -> HeldOutScores:
        """Score held-out images with every candidate member."""
        head = self.head
        image_count = len(self.data.indices) + len(self.data.teacher_labelled)
        members = head.task.list_probe_members(list_feature_ranges(head), image_count, head.out_features)
        indices = indices[form.can_predict(self.targets[indices])]
        features = self.read_features(indices)
        by_member = {}
        for member in members:
            weight, bias = form.solve(member)
            by_member[member] = functional.linear(features[:, member.start : member.stop], weight, bias)
        return HeldOutScores(by_member, form.offsets.expand(len(indices), -1), self.targets[indices])

    def choose(self, folds: Sequence[HeldOutScores]) -> ProbeHyperparameters:
        """Let the task choose the hyperparameters from the scores of some folds."""
        if not any(len(fold.targets) for fold in folds):
            return ProbeHyperparameters()
        held_out = HeldOutScores(
            by_member={member: torch.cat([fold.by_member[member] for fold in folds]) for member in folds[0].by_member},
            offsets=torch.cat([fold.offsets for fold in folds]),
            targets=torch.cat([fold.targets for fold in folds]),
        )
        return self.head.task.tune_probe(held_out, self.data.balanced)


def list_feature_ranges(head: Head) -> list[tuple[int, int]]:
    """Return the range of all the features and, if that is another, the range of the backbone's own embedding."""
    last = head.taps[-1]
    start = head.in_features - last.width
    width = last.width
    if last.special_tokens and last.pooling == "auto":
        width //= 2  # the class token comes before the mean of the patches
    return list(dict.fromkeys([(0, head.in_features), (start, start + width)]))
