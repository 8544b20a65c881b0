"""A backbone and its head, as both training and prediction run them."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from finetune.config.model import HeadSettings
from finetune.config.serialize import find_values, to_plain
from finetune.data.decoding import PixelRange, Size
from finetune.data.preprocessing import Normalize
from finetune.errors import InputError
from finetune.model.backbones.loading import BackboneInfo
from finetune.model.head import Head
from finetune.model.lora import Adapters
from finetune.model.ood import OODDetector
from finetune.model.pooling import OUTPUT, Tap
from finetune.model.tracing import first_tensor
from finetune.tasks import MULTICLASS, TASKS, Task

FORMAT_VERSION = 1
_SAFE_TO_IMPORT = ("torch.nn.", "torch.optim.", "timm.loss.", "timm.optim.")


@dataclass
class Architecture:
    """Everything about a model but its weights: what `model.json` holds, and a checkpoint too.

    For regression, `classes` are the targets. `thresholds` are a multi-label model's, if they were tuned.
    Logits are divided by `temperature` to give calibrated probabilities.
    """

    backbone: BackboneInfo
    head: HeadSettings
    taps: list[Tap]
    classes: list[str]
    standardized: bool
    image_size: Size | None = None
    task: str = MULTICLASS.name
    pixel_range: PixelRange | None = None
    thresholds: list[float] | None = None
    temperature: float = 1.0
    may_mirror: bool = True

    def to_plain(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **to_plain(self)}

    @classmethod
    def from_plain(cls, stored: Any, where: object) -> "Architecture":
        try:
            if stored["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{where} has format {stored['format_version']}, and this version of finetune reads up to "
                    f"{FORMAT_VERSION}. Upgrade finetune."
                )
            size, span = stored["image_size"], stored.get("pixel_range")
            return cls(
                BackboneInfo(**stored["backbone"]),
                HeadSettings(**stored["head"]),
                [Tap(**tap) for tap in stored["taps"]],
                list(stored["classes"]),
                stored["standardized"],
                (size[0], size[1]) if size else None,
                TASKS[stored["task"]].name,
                (span[0], span[1]) if span else None,
                stored.get("thresholds"),
                stored.get("temperature", 1.0),
                stored.get("may_mirror", True),
            )
        except (KeyError, TypeError, IndexError) as error:
            raise InputError(f"{where} is damaged, or was not written by finetune ({error!r}).") from error

    @property
    def untrusted_class_paths(self) -> list[str]:
        """What building this model would import, besides the libraries."""
        backbone = self.backbone.name if self.backbone.library == "class_path" else None
        return untrusted_class_paths([{"class_path": backbone}, to_plain(self.backbone.arguments), to_plain(self.head)])

    def require_trust(self, where: object) -> None:
        if named := self.untrusted_class_paths:
            raise InputError(
                f"Loading {where} would import and run {', '.join(named)}.\n"
                "If you trust it, add --trust_code (in Python, trust_code=True)."
            )


def untrusted_class_paths(settings: Any) -> list[str]:
    """The class paths in plain settings that lead outside torch's and timm's layers, losses and optimizers."""
    return [path for path in map(str, find_values(settings, "class_path")) if not _is_library_class(path)]


def _is_library_class(path: str) -> bool:
    *modules, name = path.split(".")
    # Those packages import others, so a path through them could end anywhere; a class's name is capitalised.
    return path.startswith(_SAFE_TO_IMPORT) and name[:1].isupper() and not {"os", "sys", "torch"} & set(modules[1:])


class CachedFeatures(NamedTuple):
    """A batch that has been through the frozen part already.

    `pooled` holds the features of the taps so far. With a `cut`, `activation` is that module's output for images of
    `size`, and the rest of the backbone is still to run.
    """

    pooled: Tensor
    activation: Tensor | None = None
    cut: str | None = None
    size: Size | None = None


class _ReachedCutError(Exception):
    """Ends a forward pass early."""


class Network(nn.Module):
    def __init__(self, backbone: nn.Module, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.normalize = Normalize(architecture.backbone.mean, architecture.backbone.std)
        self.feature_extractor = backbone
        self.fc = Head(
            architecture.head, architecture.taps, len(architecture.classes), architecture.standardized, self.task
        )
        self.adapters: Adapters | None = None
        self.novelty: OODDetector | None = None
        for module in backbone.modules():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)

    @property
    def classes(self) -> list[str]:
        return self.architecture.classes

    @property
    def task(self) -> Task:
        return TASKS[self.architecture.task]

    def forward(self, images: Tensor | CachedFeatures) -> Tensor:
        """Logits, or a regression's values. uint8 images are normalised here, and float ones taken as normalised."""
        logits: Tensor = self.fc(self.features(images))
        return logits

    def answers(self, outputs: Tensor) -> Tensor:
        """The outputs as calibrated probabilities, or a regression's values."""
        return self.task.activate(outputs / self.architecture.temperature)

    def features(self, images: Tensor | CachedFeatures) -> Tensor:
        """The pooled features that `fc` takes."""
        if not isinstance(images, CachedFeatures):
            return self.run_backbone(images, self.fc.taps).pooled
        if images.cut is None:
            return images.pooled.to(self.normalize.mean.dtype)
        assert images.size is not None
        # Any forward() can be joined midway like this: one blank image runs up to the cut, where the stored batch
        # takes its place.
        blank = images.pooled.new_zeros((1, 3, *images.size), dtype=self.normalize.mean.dtype)
        return self.run_backbone(blank, self.fc.taps, resume=images).pooled

    def run_backbone(
        self, images: Tensor, taps: Sequence[Tap], stop: str | None = None, resume: CachedFeatures | None = None
    ) -> CachedFeatures:
        """Run the backbone and pool `taps` on the way: all of it, only up to `stop`, or on from `resume`."""
        net, thread = self.feature_extractor, threading.get_ident()
        tap_on = {tap.module: tap for tap in taps}
        cut = resume.cut if resume else stop
        pooled: list[Tensor] = []
        reached: list[Tensor | None] = []

        def watch(name: str, _module: nn.Module | None, _args: Any, output: Any) -> Any:
            if threading.get_ident() != thread:  # another thread's pass through the same modules
                return None
            tensor = first_tensor(output)
            assert tensor is not None
            if name in tap_on:
                pooled.append(tap_on[name].pool(tensor))
            if name == cut and resume:
                pooled[:] = [resume.pooled.to(tensor.dtype)]
                return (resume.activation, *output[1:]) if isinstance(output, tuple) else resume.activation
            if name == cut:
                reached.append(tensor)
                raise _ReachedCutError
            return None

        with ExitStack() as hooks, suppress(_ReachedCutError):
            for name in {*tap_on, cut or OUTPUT} - {OUTPUT}:
                hooks.enter_context(net.get_submodule(name).register_forward_hook(partial(watch, name)))
            inputs = self.normalize(images)
            if self.adapters is None:
                output = net(inputs)
            else:
                output = torch.func.functional_call(net, self.adapters.merged(net), inputs)
            watch(OUTPUT, None, None, output)
        features = torch.cat(pooled, dim=1) if pooled else inputs.new_zeros(len(images), 0)
        return (
            CachedFeatures(features, reached[0], stop, (images.shape[2], images.shape[3]))
            if reached
            else CachedFeatures(features)
        )

    def backbone_state(self) -> dict[str, Tensor]:
        """The backbone's tensors, with any LoRA updates merged in."""
        with torch.no_grad():
            merged = self.adapters.merged(self.feature_extractor) if self.adapters else {}
        return self.feature_extractor.state_dict() | merged
