"""Saving a trained model, and reading one back from a run folder or from a Lightning checkpoint.

In a run folder, `model.json` says what the model is and `model.safetensors` holds its weights.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from finetune.config import instantiate
from finetune.config.model import MODEL_OPTIONS, LoraSettings
from finetune.config.serialize import holds_object
from finetune.errors import InputError, first_line, join_names
from finetune.inference.checkpoint import read_checkpoint
from finetune.model.backbones import from_transformers
from finetune.model.backbones.loading import rebuild_backbone
from finetune.model.lora import Adapters, lora_targets
from finetune.model.network import Architecture, Network, added_state
from finetune.model.ood import OODDetector
from finetune.run_folder import DESCRIPTION, WEIGHTS, run_folder_of
from finetune.utils import files

# The prefixes of the stored tensors' names.
_BACKBONE = "feature_extractor."
_HEAD = "fc."
_ADAPTERS = "adapters."
_OOD_DETECTOR = "novelty."
_ADDED = "added."

_restoring: ContextVar[Architecture | None] = ContextVar("restoring", default=None)


@contextmanager
def restoring(architecture: Architecture) -> Iterator[None]:
    """Make a `TransferLearningModel` that is built inside the block take this architecture and fetch no weights.

    The caller loads the weights. This is not a constructor argument for two reasons: it must reach the base class
    through any subclass, and it must not land in `hparams`, from which a new model would start with random weights.
    """
    token = _restoring.set(architecture)
    try:
        yield
    finally:
        _restoring.reset(token)


def architecture_being_restored() -> Architecture | None:
    return _restoring.get()


def rebuild_module(cls: Any, architecture: Architecture, stored: dict[str, Any], given: dict[str, Any]) -> Any:
    """Build `TransferLearningModel` or a subclass from its `stored` arguments, of which `given` replaces some."""
    own = {name: value for name, value in stored.items() if name not in MODEL_OPTIONS and name not in given}
    objects = [name for name, value in own.items() if holds_object(value)]
    if objects:
        raise InputError(
            f"{cls.__name__} was given a Python object as {join_names(objects)}, which a file cannot hold.\n"
            f"Pass it again, as in {cls.__name__}.load_from_checkpoint(path, {objects[0]}=...)."
        )
    arguments = stored | instantiate.convert_arguments(cls, own, "model") | given
    with restoring(architecture):
        return cls(**arguments)


def save_model(network: Network, folder: Path) -> None:
    """Write `model.safetensors` and `model.json`. LoRA updates are merged into the backbone."""
    backbone_state = network.backbone_state()
    if network.architecture.backbone.library == "transformers":
        backbone_state = from_transformers.published_state(network.feature_extractor, backbone_state)
    parts = {
        _BACKBONE: backbone_state,
        _HEAD: network.fc.state_dict(),
        _ADDED: added_state(network.state_dict()) if network.architecture.subclass else {},
        _OOD_DETECTOR: vars(network.ood_detector) if network.ood_detector else {},
    }
    tensors = {}
    for prefix, state in parts.items():
        for name, tensor in state.items():
            # safetensors refuses tensors that share memory, as tied weights do, so each is cloned.
            tensors[prefix + name] = tensor.detach().cpu().contiguous().clone()
    content = save(tensors)
    with files.atomic_write(folder / WEIGHTS) as temporary:
        temporary.write_bytes(content)
    description = network.architecture.to_plain()
    description["weights_sha256"] = hashlib.sha256(content).hexdigest()
    files.write_json(folder / DESCRIPTION, description)


class SavedModel:
    """A stored model, read and checked. Nothing that it names is imported until a `build_` method is called.

    `path` is a run folder or a checkpoint file. `key` is the option that gave the path, for error messages.
    """

    def __init__(self, path: str | os.PathLike[str], key: str = "") -> None:
        self.path = run_folder_of(path)
        self._is_checkpoint = self.path.is_file()
        try:
            if self.path.suffix.lower() in (".onnx", ".pt2") and self._is_checkpoint:
                raise InputError(
                    f"{self.path} is an exported file. Give the run that it came from.\n"
                    "Only `finetune predict` and `finetune serve` take an ONNX file."
                )
            if self._is_checkpoint:
                self._read_checkpoint()
            else:
                self._read_run_folder()
        except InputError as error:
            if not key:
                raise
            raise InputError(f"{key}: {error}") from error

    @property
    def head_state(self) -> dict[str, Tensor]:
        return self._state_under(_HEAD)

    @property
    def added_state(self) -> dict[str, Tensor]:
        """The tensors that a subclass added."""
        return added_state(self._state) if self._is_checkpoint else self._state_under(_ADDED)

    @property
    def ood_detector(self) -> OODDetector | None:
        state = self._state_under(_OOD_DETECTOR)
        return OODDetector(**state) if state else None

    def backbone_state(self) -> dict[str, Tensor]:
        """Return the backbone's tensors under the names that its module has, with any LoRA updates merged in."""
        if self._state_under(_ADAPTERS) or self._has_published_names:
            return self.build_backbone().state_dict()
        return self._state_under(_BACKBONE)

    def build_backbone(self, given: nn.Module | None = None) -> nn.Module:
        """Build the backbone with its saved weights. `given` is a fresh one, where only Python can supply that."""
        info = self.architecture.backbone
        state = self._state_under(_BACKBONE)
        if self._has_published_names:
            return from_transformers.from_published_state(info.name, info.arguments, state)
        backbone = rebuild_backbone(info, given)
        self.load_into(backbone, state)
        self._merge_adapters(backbone)
        return backbone

    def build_subclass(self, backbone: nn.Module | None = None) -> Any:
        """Import and build the user's subclass of `TransferLearningModel`, with its saved weights."""
        subclass = self.architecture.subclass
        assert subclass is not None
        cls = instantiate.import_class(subclass["class_path"], str(self.path))
        if not (isinstance(cls, type) and issubclass(cls, Network)):
            raise InputError(f"{self.path}: {subclass['class_path']} is not a subclass of TransferLearningModel.")
        given = {} if backbone is None else {"backbone": backbone}
        module = rebuild_module(cls, self.architecture, subclass["init_args"], given)

        if self._has_published_names:
            self.load_into(module.feature_extractor, self.backbone_state())
        else:
            self.load_into(module.feature_extractor, self._state_under(_BACKBONE))
            self._merge_adapters(module.feature_extractor)
        module.adapters = None
        self.load_into(module.fc, self.head_state)
        added = self.added_state
        differing = added.keys() ^ added_state(module.state_dict()).keys()
        if differing:
            raise InputError(
                f"The weights in {self.path} do not fit {cls.__name__}: {join_names(sorted(differing))}.\n"
                "Its __init__ must create the same layers as when it was trained."
            )
        self.load_into(module, added, strict=False)
        return module

    def load_into(self, module: nn.Module, state: dict[str, Tensor], strict: bool = True) -> None:
        try:
            module.load_state_dict(state, strict=strict)
        except RuntimeError as error:
            detail = str(error).splitlines()[-1].strip()[:160]
            raise InputError(f"The weights in {self.path} do not fit the model it describes: {detail}") from error

    @property
    def _has_published_names(self) -> bool:
        """A run folder stores a transformers model under the names of its published files, which outlast versions."""
        return self.architecture.backbone.library == "transformers" and not self._is_checkpoint

    def _read_checkpoint(self) -> None:
        checkpoint, self.architecture = read_checkpoint(self.path)
        self._state: dict[str, Tensor] = checkpoint["state_dict"]
        self._lora = LoraSettings(**checkpoint["hyper_parameters"]["lora"])

    def _read_run_folder(self) -> None:
        folder = self.path
        if not folder.is_dir():
            raise InputError(
                f"{folder} does not exist. Give the run folder that `finetune fit` wrote, or a checkpoint."
            )
        for name in (DESCRIPTION, WEIGHTS):
            if not (folder / name).is_file():
                raise InputError(f"{folder} has no {name}. Give a run that finished, or `--resume` it.")
        try:
            description = json.loads((folder / DESCRIPTION).read_bytes())
        except (OSError, ValueError) as error:
            raise self._damaged(DESCRIPTION, first_line(error)) from error
        self.architecture = Architecture.from_plain(description, folder / DESCRIPTION)
        try:
            content = (folder / WEIGHTS).read_bytes()
            if hashlib.sha256(content).hexdigest() != description.get("weights_sha256"):
                raise self._damaged(WEIGHTS, f"it does not match the checksum in {DESCRIPTION}")
            self._state = load(content)
        except (OSError, SafetensorError) as error:
            raise self._damaged(WEIGHTS, first_line(error)) from error

    def _merge_adapters(self, backbone: nn.Module) -> None:
        """A checkpoint keeps LoRA's updates apart from the backbone, so that training can go on."""
        state = self._state_under(_ADAPTERS)
        if not state:
            return
        targets = lora_targets(backbone, self._lora, self.architecture.backbone.name)
        adapters = Adapters(backbone, targets, self._lora)
        self.load_into(adapters, state)
        self.load_into(backbone, adapters.merged(backbone), strict=False)

    def _state_under(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in self._state.items() if name.startswith(prefix)}

    def _damaged(self, name: str, why: str) -> InputError:
        return InputError(f"{self.path / name} is damaged: {why}.\nCopy it again from the original, or fit again.")
