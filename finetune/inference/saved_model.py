"""The saved model: `model.json` says what it is, and `model.safetensors` holds its weights."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from finetune.errors import InputError, first_line
from finetune.model.backbones import from_transformers
from finetune.model.backbones.loading import rebuild_backbone
from finetune.model.network import Architecture, Network
from finetune.model.ood import OODDetector
from finetune.run_folder import DESCRIPTION, WEIGHTS, run_folder_of
from finetune.utils import files

_BACKBONE, _HEAD, _NOVELTY = "feature_extractor.", "fc.", "novelty."


def save_model(network: Network, folder: Path) -> None:
    state = network.backbone_state()
    if network.architecture.backbone.library == "transformers":
        state = from_transformers.published_state(network.feature_extractor, state)
    named = {_BACKBONE + name: tensor for name, tensor in state.items()} | network.fc.state_dict(prefix=_HEAD)
    named |= {_NOVELTY + name: tensor for name, tensor in vars(network.novelty).items()} if network.novelty else {}
    # Cloned, because safetensors refuses tensors that share memory, as tied weights do.
    content = save({name: tensor.detach().cpu().contiguous().clone() for name, tensor in named.items()})
    with files.atomic_write(folder / WEIGHTS) as temporary:
        temporary.write_bytes(content)
    checksum = {"weights_sha256": hashlib.sha256(content).hexdigest()}
    files.write_json(folder / DESCRIPTION, network.architecture.to_plain() | checksum)


class SavedModel:
    """A saved model's files, read and checked. Nothing that they name is imported until `backbone` is called."""

    def __init__(self, path: str | os.PathLike[str], key: str = "") -> None:
        self.folder = run_folder_of(path)
        start = f"{key}: " if key else ""
        if not self.folder.is_dir():
            problem = "is not a folder" if self.folder.exists() else "does not exist"
            raise InputError(f"{start}{path} {problem}. Give the run folder that `finetune fit` wrote.")
        for name in (DESCRIPTION, WEIGHTS):
            if not (self.folder / name).is_file():
                raise InputError(f"{start}{self.folder} has no {name}. Give a run that finished, or `--resume` it.")
        try:
            stored = json.loads((self.folder / DESCRIPTION).read_bytes())
        except (OSError, ValueError) as error:
            raise self._damaged(DESCRIPTION, first_line(error)) from error
        self.architecture = Architecture.from_plain(stored, self.folder / DESCRIPTION)
        try:
            content = (self.folder / WEIGHTS).read_bytes()
            if hashlib.sha256(content).hexdigest() != stored.get("weights_sha256"):
                raise self._damaged(WEIGHTS, f"it does not match the checksum in {DESCRIPTION}")
            self._state = load(content)
        except (OSError, SafetensorError) as error:
            raise self._damaged(WEIGHTS, first_line(error)) from error

    def backbone(self, given: Any = None) -> nn.Module:
        """The backbone with its saved weights."""
        info = self.architecture.backbone
        if info.library == "transformers":
            return from_transformers.from_published_state(info.name, info.arguments, self.backbone_state)
        return self.loaded(rebuild_backbone(info, given), self.backbone_state)

    @property
    def backbone_state(self) -> dict[str, Tensor]:
        return self._under(_BACKBONE)

    @property
    def head_state(self) -> dict[str, Tensor]:
        return self._under(_HEAD)

    @property
    def novelty(self) -> OODDetector | None:
        return OODDetector(**state) if (state := self._under(_NOVELTY)) else None

    def loaded(self, module: nn.Module, state: dict[str, Tensor]) -> nn.Module:
        try:
            module.load_state_dict(state)
        except RuntimeError as error:
            detail = str(error).splitlines()[-1].strip()[:160]
            raise InputError(f"The weights in {self.folder} do not fit the model it describes: {detail}") from error
        return module

    def _under(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in self._state.items() if name.startswith(prefix)}

    def _damaged(self, name: str, why: str) -> InputError:
        return InputError(f"{self.folder / name} is damaged: {why}.\nCopy it again from the original, or fit again.")
