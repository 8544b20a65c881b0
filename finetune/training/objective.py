"""The loss: a weighted sum of named terms."""

from typing import Any

import torch
from torch import Tensor, nn

from finetune import plugins, tasks
from finetune.data.augment import Mixed
from finetune.data.preprocessing import Normalize, resize
from finetune.errors import InputError, first_line, some
from finetune.inference.classifier import Classifier, load
from finetune.settings import DistillSettings
from finetune.training.model_settings import ModelSettings


class Objective(nn.Module):
    """A module, so that a loss with parameters of its own is moved, trained and saved with the rest."""

    def __init__(self, settings: ModelSettings, classes: list[str]) -> None:
        super().__init__()
        given = {"labels": settings.loss, **{term.name: term.loss for term in settings.extra_losses}}
        self.weights = {"labels": settings.loss_weight, **{term.name: term.weight for term in settings.extra_losses}}
        if settings.lost:  # the model can still be scored; training on is refused
            given = {"labels": None}
        self.terms = {name: _loss(loss, name, len(classes)) for name, loss in given.items()}
        self.modules_of_terms = nn.ModuleList(each for each in self.terms.values() if isinstance(each, nn.Module))
        self.teacher: Teacher | None = None

    def forward(self, logits: Tensor, labels: Tensor, mixed: Mixed | None = None) -> dict[str, Tensor]:
        """Each term on the labels, before its weight."""
        losses = {name: term(logits, labels) for name, term in self.terms.items()}
        if mixed is None:
            return losses
        return {name: loss.lerp(self.terms[name](logits, mixed.labels), mixed.share) for name, loss in losses.items()}

    def total(self, losses: dict[str, Tensor]) -> Tensor:
        return torch.stack([self.weights[name] * loss for name, loss in losses.items()]).sum()

    def learn_from(self, settings: DistillSettings, classes: list[str]) -> None:
        self.teacher = Teacher(settings, classes)
        self.weights["distill"] = settings.weight


class Teacher:
    """Not a module, so that it stays out of checkpoints, optimizers and `train()`."""

    def __init__(self, settings: DistillSettings, classes: list[str]) -> None:
        assert settings.teacher
        try:
            self.model: Classifier = load(settings.teacher, trust_code=settings.trust_code).requires_grad_(False)
        except InputError as error:
            raise InputError(
                f"model.distill.teacher: {error}".replace("--trust_code", "--model.distill.trust_code true")
            ) from error
        if unknown := [name for name in classes if name not in self.model.classes]:
            raise InputError(f"model.distill.teacher does not know the classes {some(unknown)}. Fit it on this data.")
        self.columns = [self.model.classes.index(name) for name in classes]
        self.temperature = settings.temperature

    def loss(self, logits: Tensor, images: Tensor, student: Normalize) -> Tensor:
        """How far the student's softened probabilities are from the teacher's, on the same view."""
        with torch.no_grad():
            if images.dtype != torch.uint8:  # normalised for the student; the teacher has its own values
                images = (images * student.std + student.mean).round().clamp(0, 255).to(torch.uint8)
            if self.model.normalize.mean.device != images.device:
                self.model.to(images.device)
            taught = self.model(resize(images, self.model.image_size))[:, self.columns]
        own, taught = ((each.float() / self.temperature).log_softmax(dim=1) for each in (logits, taught))
        # The square keeps the gradient's size the same at any temperature.
        return nn.functional.kl_div(own, taught, reduction="batchmean", log_target=True) * self.temperature**2


def _loss(given: Any, name: str, classes: int) -> Any:
    key = "model.loss" if name == "labels" else f"model.extra_losses ({name})"
    if given is None:
        return tasks.default_loss()
    loss = (
        plugins.build(plugins.as_spec(given, key, "torch.nn.CrossEntropyLoss"), key)
        if plugins.is_spec(given)
        else given
    )
    device = next(loss.buffers(), torch.zeros(())).device if isinstance(loss, nn.Module) else None
    try:
        with torch.no_grad():
            shape = loss(torch.zeros(2, classes, device=device), torch.tensor([0, 1], device=device)).shape
    except Exception as error:
        raise InputError(
            f"{key} fails on logits for {classes} classes and their class numbers: {first_line(error)}."
        ) from error
    if shape:
        raise InputError(f"{key} must give one number for a batch. Use reduction: mean.")
    return loss
