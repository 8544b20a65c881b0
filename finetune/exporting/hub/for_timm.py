"""Gives a timm backbone its own classifier back, for `timm.create_model("local-dir:...", pretrained=True)`."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from finetune.errors import first_line
from finetune.exporting.hub.stock import StockModel, refuse
from finetune.inference.classifier import Classifier
from finetune.model.backbones import from_timm
from finetune.tasks import Task
from finetune.utils import files

_FACTORY_ARGUMENTS = ("architecture", "pretrained_cfg_overlay")  # stored with the model's own, but not among them


class TimmModel(StockModel):
    """A timm model with its classifier."""

    library = "timm"

    @classmethod
    def build(cls, model: Classifier) -> "TimmModel":
        """Build the model as the run did, but with an output for each class."""
        info = model.architecture.backbone
        state = model.backbone_state()
        net = from_timm.rebuild(info.name, info.arguments, class_count=len(model.classes))
        try:
            new_keys = net.load_state_dict(state, strict=False).missing_keys
        except RuntimeError as error:
            raise refuse(f"timm builds {info.name} differently with a classifier ({first_line(error)})") from error
        return cls(model, net, new_keys, model.image_size)

    def save(self, folder: Path, thresholds: list[float] | None) -> None:
        # safetensors refuses tensors that share memory, as tied weights do, so each is cloned.
        state = {name: tensor.contiguous().clone() for name, tensor in self.net.state_dict().items()}
        save_file(state, folder / "model.safetensors", metadata={"format": "pt"})
        config = self._build_config()
        if thresholds:
            config["thresholds"] = thresholds
        files.write_json(folder / "config.json", config)

    def load(self, folder: Path) -> "_LocalModel":
        return _LocalModel(folder, self.model.task)

    def find_base_model(self) -> str | None:
        name = self.model.architecture.backbone.name
        if name.startswith(from_timm.HUB_PREFIX):
            return name.removeprefix(from_timm.HUB_PREFIX).partition("@")[0]
        repository: str | None = self.net.pretrained_cfg.get("hf_hub_id")
        return repository

    def _build_config(self) -> dict[str, Any]:
        """Describe the model for timm.

        timm's own writer ties the preprocessing to the size that the model is built for. A run's model is built for
        its native size and given images of another, so both sizes are stated here.
        """
        info = self.model.architecture.backbone
        published = self.net.pretrained_cfg
        arguments = {key: value for key, value in info.arguments.items() if key not in _FACTORY_ARGUMENTS}
        if published.get("fixed_input_size") or arguments.keys() & from_timm.DYNAMIC_SIZE_ARGUMENTS.keys():
            arguments.setdefault("img_size", info.size)
        return {
            "architecture": published["architecture"],
            "num_classes": len(self.model.classes),
            "num_features": self.net.num_features,
            "label_names": self.model.classes,
            "model_args": arguments,
            "pretrained_cfg": {
                "input_size": [3, *self.size],
                "fixed_input_size": False,
                "interpolation": "bilinear",
                "crop_pct": 1.0,
                "crop_mode": "squash",
                "mean": info.mean,
                "std": info.std,
                "num_classes": len(self.model.classes),
                "first_conv": published.get("first_conv"),
                "classifier": published.get("classifier"),
            },
        }


class _LocalModel:
    """An exported folder as timm loads it, with the transform that timm derives from it."""

    def __init__(self, folder: Path, task: Task) -> None:
        import timm

        self._net = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        self._transform = timm.data.create_transform(**timm.data.resolve_data_config(model=self._net))
        self._task = task

    def preprocess(self, image: Image.Image) -> Tensor:
        pixels: Tensor = self._transform(image)
        return pixels

    @torch.no_grad()
    def compute_outputs(self, images: list[Image.Image]) -> Tensor:
        outputs: Tensor = self._net(torch.stack([self.preprocess(image) for image in images]))
        return outputs

    def predict(self, images: list[Image.Image]) -> Tensor:
        return self._task.activate(self.compute_outputs(images))
