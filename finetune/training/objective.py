"""The loss: a weighted sum of named terms."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from finetune.config import instantiate
from finetune.config.model import DistillSettings
from finetune.data.augment import Mixed
from finetune.data.preprocessing import resize
from finetune.errors import InputError, first_line, join_names
from finetune.inference.classifier import Classifier, load
from finetune.model.head import Head
from finetune.model.network import Network
from finetune.tasks import MULTICLASS
from finetune.training.model_settings import ModelSettings


class Objective(nn.Module):
    """A module, so that a loss with parameters of its own is moved, trained and saved with the rest."""

    def __init__(self, settings: ModelSettings, head: Head) -> None:
        super().__init__()
        given = {"labels": settings.loss, **{term.name: term.loss for term in settings.extra_losses}}
        if settings.lost:  # the model can still be scored; training on is refused
            given = {"labels": None}
        default = head.task.default_loss(settings.label_smoothing)
        self.terms = {name: default if loss is None else _loss(loss, name, head) for name, loss in given.items()}
        weights = {"labels": settings.loss_weight, **{term.name: term.weight for term in settings.extra_losses}}
        self.weights, self._standard = {name: weights[name] for name in self.terms}, head.in_standard_units
        self.modules_of_terms = nn.ModuleList(each for each in self.terms.values() if isinstance(each, nn.Module))
        self.teacher: Teacher | None = None

    def forward(self, logits: Tensor, labels: Tensor, mixed: Mixed | None = None) -> dict[str, Tensor]:
        """Each term on the labels, before its weight."""
        logits, labels = self._standard(logits), self._standard(labels)
        losses = {name: term(logits, labels) for name, term in self.terms.items()}
        if mixed is None:
            return losses
        others = self._standard(mixed.labels)
        return {name: loss.lerp(self.terms[name](logits, others), mixed.share) for name, loss in losses.items()}

    def total(self, losses: dict[str, Tensor]) -> Tensor:
        return torch.stack([self.weights[name] * loss for name, loss in losses.items()]).sum()

    def weigh_classes(self, counts: Tensor, images: int) -> None:
        """Make each class count as much as any other; for multi-label, each label's yeses as much as its noes."""
        loss, counts = copy.deepcopy(self.terms["labels"]), counts.float().clamp(min=1)
        name, weights = "weight", images / (len(counts) * counts)
        if isinstance(loss, nn.BCEWithLogitsLoss):
            name, weights = "pos_weight", (images - counts).clamp(min=1) / counts
        loss.register_buffer(name, weights, persistent=False)  # they belong to the data, and not in a checkpoint
        self.terms["labels"] = self.modules_of_terms[0] = loss

    @property
    def can_weigh_classes(self) -> bool:
        loss = self.terms["labels"]
        return isinstance(loss, nn.CrossEntropyLoss | nn.BCEWithLogitsLoss) and not loss.state_dict()

    def learn_from(self, settings: DistillSettings, student: Network) -> None:
        self.teacher = Teacher(settings, student)
        self.weights["distill"] = settings.weight


class Teacher:
    """Not a module, so that it stays out of checkpoints, optimizers and `train()`."""

    def __init__(self, settings: DistillSettings, student: Network) -> None:
        assert settings.teacher
        classes = student.classes
        try:
            self.model: Classifier = load(settings.teacher, trust_code=settings.trust_code).requires_grad_(False)
        except InputError as error:
            raise InputError(
                f"model.distill.teacher: {error}".replace("--trust_code", "--model.distill.trust_code true")
            ) from error
        if self.model.task is not student.task:
            raise InputError(f"model.distill.teacher is for {self.model.task.name}. Fit it on this data.")
        if unknown := [name for name in classes if name not in self.model.classes]:
            raise InputError(
                f"model.distill.teacher does not know the classes {join_names(unknown)}. Fit it on this data."
            )
        self.columns = [self.model.classes.index(name) for name in classes]
        self.temperature = settings.temperature

    def loss(self, logits: Tensor, images: Tensor, student: Network) -> Tensor:
        """How far the student's softened answers are from the teacher's, on the same view."""
        with torch.no_grad():
            if images.dtype != torch.uint8:  # normalised for the student; the teacher has its own values
                images = (images * student.normalize.std + student.normalize.mean).round().clamp(0, 255).to(torch.uint8)
            if self.model.normalize.mean.device != images.device:
                self.model.to(images.device)
            taught = self.model(resize(images, self.model.image_size))[:, self.columns]
        standard = student.fc.in_standard_units
        return student.task.divergence(standard(logits), standard(taught), self.temperature)


def _loss(given: Any, name: str, head: Head) -> Any:
    key = "model.loss" if name == "labels" else f"model.extra_losses ({name})"
    loss = (
        instantiate.instantiate(instantiate.to_spec(given, key, "torch.nn.CrossEntropyLoss"), key)
        if instantiate.is_spec(given)
        else given
    )
    if isinstance(loss, nn.CrossEntropyLoss) and head.task is not MULTICLASS:
        raise InputError(f"{key}: cross-entropy is for multiclass, and this is {head.task.name}. Leave it out.")
    device = next(loss.buffers(), torch.zeros(())).device if isinstance(loss, nn.Module) else None
    outputs = torch.zeros(2, head.out_features, device=device)
    labels = torch.tensor([0, 1], device=device) if head.task is MULTICLASS else outputs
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
