"""A backbone and its head as a plain `nn.Module`, which both training and prediction run."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from finetune.config.model import HeadSettings
from finetune.config.options import raise_problems
from finetune.config.serialize import find_values, to_plain
from finetune.data.decoding import PixelRange, Size
from finetune.data.preprocessing import Normalize
from finetune.errors import InputError
from finetune.model.backbones.loading import BackboneInfo
from finetune.model.head import Head
from finetune.model.lora import Adapters
from finetune.model.memory_format import use_channels_last
from finetune.model.ood import OODDetector
from finetune.model.pooling import OUTPUT, Tap
from finetune.model.structure import Structure
from finetune.model.tracing import first_tensor
from finetune.tasks import MULTICLASS, TASKS, Task

FORMAT_VERSION = 2  # only a model with target offsets needs it, and any other is stored as format 1
_SAFE_TO_IMPORT = ("torch.nn.", "torch.optim.", "timm.loss.", "timm.optim.", "torchmetrics.")
# The parts of a state dict that every model has. Anything else was added by a subclass.
_STANDARD_PARTS = ("feature_extractor.", "fc.", "adapters.", "objective.")


@dataclass
class Architecture:
    """Everything about a model but its weights. `model.json` and every checkpoint store it."""

    backbone: BackboneInfo
    head: HeadSettings
    taps: list[Tap]  # the places in the backbone whose pooled outputs are the head's input
    classes: list[str]  # for regression, the names of the targets
    standardized: bool  # whether the head standardises its input
    image_size: Size | None = None
    task: str = MULTICLASS.name
    pixel_range: PixelRange | None = None
    thresholds: list[float] | None = None  # of a multi-label model, if they were tuned
    temperature: float = 1.0  # logits are divided by it to give calibrated probabilities
    may_mirror: bool = True  # whether test-time augmentation may flip images
    subclass: dict[str, Any] | None = None  # the class_path and init_args of a subclass that predictions depend on
    target_offsets: list[float] | None = None  # a regression's outputs are relative to them; see `tasks.base`
    allows_fast_engines: bool = False  # whether predicting many images on a CPU may use bf16 or int8

    def to_plain(self) -> dict[str, Any]:
        plain = {"format_version": FORMAT_VERSION, **to_plain(self)}
        if self.subclass is None:
            del plain["subclass"]
        if not self.allows_fast_engines:
            del plain["allows_fast_engines"]
        if self.target_offsets is None:
            del plain["target_offsets"]
            plain["format_version"] = 1
        return plain

    @classmethod
    def from_plain(cls, stored: Any, where: object) -> "Architecture":
        """Read what `to_plain` wrote. `where` names the file in error messages."""
        try:
            if stored["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{where} has format {stored['format_version']}, and this version of finetune reads up to "
                    f"{FORMAT_VERSION}. Upgrade finetune."
                )
            return cls(
                backbone=BackboneInfo(**stored["backbone"]),
                head=HeadSettings(**stored["head"]),
                taps=[Tap(**tap) for tap in stored["taps"]],
                classes=list(stored["classes"]),
                standardized=stored["standardized"],
                image_size=_to_pair(stored["image_size"]),
                task=TASKS[stored["task"]].name,
                pixel_range=_to_pair(stored.get("pixel_range")),
                thresholds=stored.get("thresholds"),
                temperature=stored.get("temperature", 1.0),
                may_mirror=stored.get("may_mirror", True),
                subclass=stored.get("subclass"),
                target_offsets=stored.get("target_offsets"),
                allows_fast_engines=stored.get("allows_fast_engines", False),
            )
        except (KeyError, TypeError, IndexError) as error:
            raise InputError(f"{where} is damaged, or was not written by finetune ({error!r}).") from error

    @property
    def untrusted_class_paths(self) -> list[str]:
        """What building this model would import, besides the libraries."""
        specs = [to_plain(self.backbone.arguments), to_plain(self.head)]
        if self.backbone.library == "class_path":
            specs.insert(0, {"class_path": self.backbone.name})
        paths = untrusted_class_paths(specs)
        if self.subclass:
            # Whatever it is called, it must not pass for a library's class, as its arguments can name any code.
            paths += [self.subclass["class_path"], *untrusted_class_paths(self.subclass["init_args"])]
        return list(dict.fromkeys(paths))


def require_trust(class_paths: Sequence[str], where: object) -> None:
    """Refuse to import code that only a stored file names."""
    if class_paths:
        raise InputError(
            f"Loading {where} would import and run {', '.join(class_paths)}.\n"
            "If you trust it, add --trust_code (in Python, trust_code=True)."
        )


def untrusted_class_paths(settings: Any) -> list[str]:
    """List the class paths in plain settings that are not a library's layer, loss, optimizer or metric."""
    paths = [str(path) for path in find_values(settings, "class_path")]
    return [path for path in paths if not _is_library_class(path)]


def _is_library_class(path: str) -> bool:
    *modules, name = path.split(".")
    # Those packages import others, so a path through them could end anywhere. A class's name is capitalised.
    leaves_the_library = bool({"os", "sys", "torch", "subprocess"} & set(modules[1:]))
    return path.startswith(_SAFE_TO_IMPORT) and name[:1].isupper() and not leaves_the_library


def _to_pair(values: Any) -> Any:
    return (values[0], values[1]) if values else None


class CachedBatch(NamedTuple):
    """A batch that has already been through the frozen blocks. It takes the place of a batch of images.

    If the whole backbone is frozen, `pooled` is the head's input, and the other fields are None.
    Otherwise `activation` is the output of the module named `cut` for images of `size`, and `pooled` holds the
    features of the taps up to there. The rest of the backbone is still to run.
    """

    pooled: Tensor
    activation: Tensor | None = None
    cut: str | None = None
    size: Size | None = None


class _ReachedCutError(Exception):
    """Ends a forward pass early."""


class Network(nn.Module):
    """Normalises images, runs the backbone `feature_extractor`, pools its outputs, and runs the head `fc`."""

    def __init__(self, backbone: nn.Module, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.normalize = Normalize(architecture.backbone.mean, architecture.backbone.std)
        self.feature_extractor = backbone
        if architecture.classes:
            self.build_head()
        self.adapters: Adapters | None = None
        self.ood_detector: OODDetector | None = None
        use_channels_last(backbone)

    def build_head(self) -> None:
        """Make a new head for the architecture's classes. A model without classes waits for the data to name them."""
        architecture = self.architecture
        in_features = sum(tap.width for tap in architecture.taps)
        raise_problems(architecture.head.find_size_problems(in_features, len(self.classes)))
        self.fc = Head(architecture.head, architecture.taps, len(self.classes), architecture.standardized, self.task)

    def find_structure(self) -> Structure:
        """Return the backbone's blocks and taps. That takes a pass with one image."""
        return Structure(self.feature_extractor, self.architecture.backbone)

    @property
    def classes(self) -> list[str]:
        return self.architecture.classes

    @property
    def task(self) -> Task:
        return TASKS[self.architecture.task]

    @property
    def has_custom_forward(self) -> bool:
        """Whether a subclass computes its outputs in its own way, so that `fc(features)` is no substitute for them."""
        return type(self).forward is not Network.forward or type(self).features is not Network.features

    def forward(self, images: Tensor | CachedBatch) -> Tensor:
        """Return logits, or a regression's values. uint8 images are normalised here, and float ones are not."""
        features = self.features(images)
        logits: Tensor = self.fc(features)
        return logits

    def probabilities(self, outputs: Tensor) -> Tensor:
        """Turn the outputs of `forward` into calibrated probabilities, or a regression's values in its own units."""
        activated = self.task.activate(outputs / self.architecture.temperature)
        return self.add_target_offsets(activated)

    answers = probabilities  # the name under which it was released

    def add_target_offsets(self, values: Tensor) -> Tensor:
        """Add the offsets, if there are any, to outputs or labels. The sum is on the CPU, as MPS has no float64."""
        offsets = self.architecture.target_offsets
        if offsets is None:
            return values
        return values.cpu().double() + torch.tensor(offsets, dtype=torch.float64)

    def features(self, images: Tensor | CachedBatch) -> Tensor:
        """Return the pooled features that `fc` takes."""
        if not self.classes:
            raise InputError("This model has no head yet. Give it `classes`, or fit it on a DataModule that has them.")
        if not isinstance(images, CachedBatch):
            return self.run_backbone(images, self.fc.taps).pooled
        if images.cut is None:
            return images.pooled.to(self.normalize.mean.dtype)
        return self.continue_backbone(images).pooled

    def continue_backbone(self, cached: CachedBatch) -> CachedBatch:
        """Run the blocks after the batch's cut, and pool the head's taps."""
        # Any forward() can be entered midway like this: one blank image runs up to the cut, where the cached batch
        # takes its place.
        assert cached.size is not None
        blank = cached.pooled.new_zeros((1, 3, *cached.size), dtype=self.normalize.mean.dtype)
        return self.run_backbone(blank, self.fc.taps, cached=cached)

    def run_backbone(
        self, images: Tensor, taps: Sequence[Tap], stop: str | None = None, cached: CachedBatch | None = None
    ) -> CachedBatch:
        """Run the backbone, and pool the output of each tap through a forward hook.

        With `stop`, the pass ends after the module of that name.
        With `cached`, its activation replaces the output of the module at which it was cut.
        """
        backbone = self.feature_extractor
        thread = threading.get_ident()
        tap_by_module = {tap.module: tap for tap in taps}
        cut = cached.cut if cached else stop
        pooled: list[Tensor] = []
        activation: Tensor | None = None

        def on_output(name: str, _module: nn.Module | None, _args: Any, output: Any) -> Any:
            nonlocal activation
            if threading.get_ident() != thread:  # another thread's pass through the same modules
                return None
            tensor = first_tensor(output)
            assert tensor is not None
            if name in tap_by_module:
                pooled.append(tap_by_module[name].pool(tensor))
            if name != cut:
                return None
            if cached is None:
                activation = tensor
                raise _ReachedCutError
            # What was pooled so far is the blank image's. The cached batch brings its own.
            pooled[:] = [cached.pooled.to(tensor.dtype)]
            assert cached.activation is not None
            replacement = cached.activation.to(tensor.dtype)  # the engine that cached it may have another precision
            if isinstance(output, tuple):
                return (replacement, *output[1:])
            return replacement

        inputs = self.normalize(images)
        hooked_modules = {*tap_by_module, cut or OUTPUT} - {OUTPUT}
        with ExitStack() as hooks, suppress(_ReachedCutError):
            for name in hooked_modules:
                module = backbone.get_submodule(name)
                hooks.enter_context(module.register_forward_hook(partial(on_output, name)))
            if self.adapters is None:
                output = backbone(inputs)
            else:
                output = torch.func.functional_call(backbone, self.adapters.merged(backbone), inputs)
            on_output(OUTPUT, None, None, output)

        features = torch.cat(pooled, dim=1) if pooled else inputs.new_zeros(len(images), 0)
        if activation is None:
            return CachedBatch(features)
        return CachedBatch(features, activation, stop, size=(images.shape[2], images.shape[3]))

    def enter_train_mode(self) -> None:
        """Call `train()`, but leave in eval mode whatever a subclass has added and put there, such as a teacher."""
        left_in_eval = []
        if self.training:
            for name, module in self.named_modules():
                if not module.training and not f"{name}.".startswith(_STANDARD_PARTS):
                    left_in_eval.append(module)
        self.train()
        for module in left_in_eval:
            module.training = False

    def backbone_state(self) -> dict[str, Tensor]:
        """Return the backbone's state dict, with any LoRA updates merged in."""
        state = self.feature_extractor.state_dict()
        if self.adapters:
            with torch.no_grad():
                state.update(self.adapters.merged(self.feature_extractor))
        return state


def added_state(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Pick from a model's state dict the parameters and buffers that a subclass has added."""
    return {name: tensor for name, tensor in state.items() if not name.startswith(_STANDARD_PARTS)}
