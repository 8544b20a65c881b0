"""The loss: a weighted sum of named terms, one of which may come from a teacher."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from finetune.config import instantiate
from finetune.config.model import DistillSettings, ModelConfig
from finetune.data.augment import Mixed
from finetune.data.preprocessing import resize
from finetune.errors import InputError, first_line, join_names
from finetune.inference.classifier import Classifier, load
from finetune.model.head import Head
from finetune.model.network import Network
from finetune.training import target_offsets

MAIN_TERM = "labels"  # the name of `model.loss` among the terms


class TeacherOutputs(NamedTuple):
    """The teacher's stored outputs for a batch's images. They follow the labels in the batch."""

    outputs: Tensor


class WeightedLoss(nn.Module):
    """The loss terms and their weights. It is a module, so that a loss's own parameters are trained and saved."""

    def __init__(self, settings: ModelConfig, head: Head) -> None:
        super().__init__()
        self._to_standard_units = head.in_standard_units
        self.terms: dict[str, Any] = {MAIN_TERM: head.task.default_loss(settings.label_smoothing)}
        self.weights = {MAIN_TERM: settings.loss_weight}
        if not settings.unrestored:  # otherwise the model can still be scored, and training is refused
            if settings.loss is not None:
                self.terms[MAIN_TERM] = _build_loss(settings.loss, "model.loss", head)
            for term in settings.extra_losses:
                self.terms[term.name] = head.task.default_loss(settings.label_smoothing)
                if term.loss is not None:
                    self.terms[term.name] = _build_loss(term.loss, f"model.extra_losses ({term.name})", head)
                self.weights[term.name] = term.weight
        self.modules_of_terms = nn.ModuleList(term for term in self.terms.values() if isinstance(term, nn.Module))
        self.teacher: Teacher | None = None
        self.has_been_used_in_training = False  # a subclass's own training_step may never call it
        self.last_terms: dict[str, Tensor] = {}  # what the latest total was made of, for the logs

    def forward(self, logits: Tensor, labels: Tensor, mixed: Mixed | None = None) -> dict[str, Tensor]:
        """Compute each term that is based on the labels, without its weight."""
        self.has_been_used_in_training |= logits.requires_grad
        logits = self._to_standard_units(logits)
        labels = self._to_standard_units(labels)
        losses = {name: term(logits, labels) for name, term in self.terms.items()}
        if mixed is not None:
            other_labels = self._to_standard_units(mixed.labels)
            for name, term in self.terms.items():
                losses[name] = losses[name].lerp(term(logits, other_labels), mixed.share)
        return losses

    def total(self, losses: dict[str, Tensor]) -> Tensor:
        """Add up the terms with their weights. One that a subclass has added has a weight of 1."""
        self.last_terms = {name: loss.detach() for name, loss in losses.items()}
        weighted = [self.weights.get(name, 1.0) * loss for name, loss in losses.items()]
        return torch.stack(weighted).sum()

    @property
    def can_weigh_classes(self) -> bool:
        loss = self.terms[MAIN_TERM]
        return isinstance(loss, nn.CrossEntropyLoss | nn.BCEWithLogitsLoss) and not loss.state_dict()

    def weigh_classes(self, class_counts: Tensor, image_count: int) -> None:
        """Make each class count as much as any other. For multi-label, positives count as much as negatives."""
        loss = copy.deepcopy(self.terms[MAIN_TERM])
        counts = class_counts.float().clamp(min=1)
        # The weights belong to the data, so they stay out of checkpoints.
        if isinstance(loss, nn.BCEWithLogitsLoss):
            loss.register_buffer("pos_weight", (image_count - counts).clamp(min=1) / counts, persistent=False)
        else:
            loss.register_buffer("weight", image_count / (len(counts) * counts), persistent=False)
        self.terms[MAIN_TERM] = loss
        self.modules_of_terms[0] = loss

    def add_teacher(self, settings: DistillSettings, student: Network) -> None:
        self.teacher = Teacher(settings, student)
        self.weights["distill"] = settings.weight


class Teacher:
    """The earlier run of a distillation. It is no module, so that it stays out of checkpoints and `train()`."""

    def __init__(self, settings: DistillSettings, student: Network) -> None:
        assert settings.teacher
        try:
            self.model: Classifier = load(settings.teacher, trust_code=settings.trust_code).requires_grad_(False)
        except InputError as error:
            message = str(error).replace("--trust_code", "--model.distill.trust_code true")
            raise InputError(f"model.distill.teacher: {message}") from error
        if self.model.task is not student.task:
            raise InputError(f"model.distill.teacher is for {self.model.task.name}. Fit it on this data.")
        unknown = [name for name in student.classes if name not in self.model.classes]
        if unknown:
            raise InputError(
                f"model.distill.teacher does not know the classes {join_names(unknown)}. Fit it on this data."
            )
        self.columns = [self.model.classes.index(name) for name in student.classes]
        self.temperature = settings.temperature

    def loss(self, logits: Tensor, images: Tensor, student: Network) -> Tensor:
        """Measure how far the student's softened predictions are from the teacher's, on the same view."""
        with torch.no_grad():
            if images.dtype != torch.uint8:  # they are normalised for the student, and the teacher has its own values
                pixels = images * student.normalize.std + student.normalize.mean
                images = pixels.round().clamp(0, 255).to(torch.uint8)
            if self.model.normalize.mean.device != images.device:
                self.model.to(images.device)
            outputs = self.model(resize(images, self.model.image_size))
        return self.divergence(logits, self.for_student(outputs, student), student)

    def divergence(self, logits: Tensor, teacher_logits: Tensor, student: Network) -> Tensor:
        """Compare the student's outputs with the teacher's, which have been through `for_student`."""
        to_standard_units = student.fc.in_standard_units
        return student.task.divergence(to_standard_units(logits), to_standard_units(teacher_logits), self.temperature)

    def for_student(self, outputs: Tensor, student: Network) -> Tensor:
        """Take the student's columns of the teacher's outputs. A regression's become relative to its offsets."""
        outputs = outputs[:, self.columns]
        offsets = self.model.architecture.target_offsets
        if offsets:
            offsets = [offsets[column] for column in self.columns]
        if offsets == student.architecture.target_offsets:
            return outputs
        shift = target_offsets.subtract(offsets, student.architecture.target_offsets)
        return outputs + shift.float().to(outputs.device)


def _build_loss(given: Any, key: str, head: Head) -> Any:
    """Build a loss that is given as a class_path, and try any loss on a made-up batch."""
    loss = given
    if instantiate.is_spec(given):
        loss = instantiate.instantiate(instantiate.to_spec(given, key, "torch.nn.CrossEntropyLoss"), key)
    if isinstance(loss, nn.CrossEntropyLoss) and not head.task.is_single_label:
        raise InputError(f"{key}: cross-entropy is for multiclass, and this is {head.task.name}. Leave it out.")

    device = None
    if isinstance(loss, nn.Module):
        device = next(loss.buffers(), torch.zeros(())).device
    outputs = torch.zeros(2, head.out_features, device=device)
    labels = torch.tensor([0, 1], device=device) if head.task.is_single_label else outputs
    try:
        with torch.no_grad():
            shape = loss(outputs, labels).shape
    except Exception as error:
        raise InputError(
            f"{key} fails on {head.out_features} outputs and their {head.task.name} labels: {first_line(error)}."
        ) from error
    if shape:
        raise InputError(f"{key} must give one number for a batch. Use reduction: mean.")
    return loss
