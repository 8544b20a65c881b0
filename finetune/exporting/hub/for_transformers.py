"""Puts a transformers backbone into its `...ForImageClassification` class, for `pipeline("image-classification")`."""

import copy
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from finetune.data.decoding import Size
from finetune.data.preprocessing import shaped
from finetune.exporting.hub.stock import StockModel, are_close, make_trial_images, refuse
from finetune.inference.classifier import Classifier
from finetune.model.backbones.from_transformers import PREFIX, restore_config, silence_transformers

_PROBLEM_TYPES = {
    "multiclass": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}
_INTERPOLATE = "interpolate_pos_encoding"


class TransformersModel(StockModel):
    """The stock class of a transformers backbone."""

    library = "transformers"

    @classmethod
    def build(cls, model: Classifier) -> "TransformersModel":
        """Build the class so that it computes what the run's backbone does, at the run's image size if it can."""
        info = model.architecture.backbone
        with silence_transformers():
            config = restore_config(info.name, info.arguments)
            stock_class = _find_stock_class(config)
            for size, backbone_config, state in _list_attempts(model, config):
                # Each family has errors of its own for an image size that it cannot take.
                with suppress(RuntimeError, ValueError, TypeError, IndexError):
                    net, new_keys = _assemble(model, stock_class, backbone_config, state)
                    if _reproduces_backbone(model, net, size):
                        break
            else:
                raise refuse(f"{stock_class.__name__} does not compute the same features as this model's backbone")
        return cls(model, net, new_keys, size)

    def save(self, folder: Path, thresholds: list[float] | None) -> None:
        from transformers import ViTImageProcessor

        info = self.model.architecture.backbone
        height, width = self.size
        if thresholds:
            self.net.config.thresholds = thresholds
        with silence_transformers():
            self.net.save_pretrained(folder)
            # Most families' own processors keep the aspect ratio and crop. ViT's resizes the whole picture.
            processor = ViTImageProcessor(
                size={"height": height, "width": width},
                resample=Image.Resampling.BILINEAR,
                image_mean=info.mean,
                image_std=info.std,
                do_convert_rgb=True,
            )
            processor.save_pretrained(folder)

    def load(self, folder: Path) -> "_Pipeline":
        return _Pipeline(folder, self.model.classes)

    def find_base_model(self) -> str | None:
        source = self.model.architecture.backbone.name.removeprefix(PREFIX)
        is_local_folder = source.count("/") > 1 or source.startswith("/") or "\\" in source
        return None if is_local_folder else source.partition("@")[0]


class _SizeRefusedError(Exception):
    """A config does not accept an image size."""


class _Pipeline:
    """An exported folder behind `transformers.pipeline`."""

    def __init__(self, folder: Path, classes: list[str]) -> None:
        with silence_transformers():
            from transformers import pipeline

            self._pipeline = pipeline("image-classification", str(folder), device="cpu", trust_remote_code=False)
        self._classes = classes

    def preprocess(self, image: Image.Image) -> Tensor:
        pixels: Tensor = self._pipeline.preprocess(image)["pixel_values"][0]
        return pixels

    def compute_outputs(self, images: list[Image.Image]) -> Tensor:
        return self._score(images, function_to_apply="none")

    def predict(self, images: list[Image.Image]) -> Tensor:
        return self._score(images)

    def _score(self, images: list[Image.Image], **options: str) -> Tensor:
        rows = []
        for ranking in self._pipeline(images, top_k=len(self._classes), batch_size=len(images), **options):
            scores = {entry["label"]: entry["score"] for entry in ranking}
            rows.append([scores[name] for name in self._classes])
        return torch.tensor(rows)


def _find_stock_class(config: Any) -> Any:
    """Return the classifier class for a backbone's config. That of an image tower belongs to the whole model."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING

    family = config.model_type.removesuffix("_vision_model")
    classes = None
    if family in CONFIG_MAPPING:
        classes = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(CONFIG_MAPPING[family], None)
    if classes is None:
        raise refuse(f"transformers has no image classification class for {config.model_type} models")
    return classes[0] if isinstance(classes, tuple) else classes


def _list_attempts(model: Classifier, config: Any) -> Iterator[tuple[Size, Any, dict[str, Tensor]]]:
    """Yield an image size, a config and weights to try, the most faithful first.

    A run has position embeddings interpolated on every pass, which the pipeline cannot ask for. So they are stored
    already interpolated. CLIP and SigLIP can only store a square grid.
    """
    state = model.backbone_state()
    patch = getattr(config, "patch_size", None)
    square = shaped(math.prod(model.image_size), 1.0, patch if isinstance(patch, int) else 32)
    for size in dict.fromkeys([model.image_size, square]):
        yield size, config, state
        embeddings = _interpolate_position_embeddings(model, size)
        if embeddings:
            with suppress(_SizeRefusedError):
                yield size, _resize_config(config, size), state | embeddings
    height, width = model.architecture.backbone.size
    yield (height, width), config, state


def _resize_config(config: Any, size: Size) -> Any:
    height, width = size
    resized = copy.deepcopy(config)
    try:
        resized.image_size = height if height == width else [height, width]
    except Exception as error:  # a config checks the types of its fields, with an error class of the Hub's client
        raise _SizeRefusedError from error
    return resized


@torch.no_grad()
def _interpolate_position_embeddings(model: Classifier, size: Size) -> dict[str, Tensor]:
    """Return the position embeddings that the backbone uses at this size, by the name of their parameter."""
    for path, module in model.feature_extractor.named_modules():
        names = [name for name, _ in module.named_parameters(path) if "position_embedding" in name]
        if len(names) == 1 and callable(getattr(module, _INTERPOLATE, None)):
            break
    else:
        return {}
    interpolate = getattr(module, _INTERPOLATE)
    embeddings = {}

    def record(*args: Any, **kwargs: Any) -> Tensor:
        interpolated: Tensor = interpolate(*args, **kwargs)
        is_table = model.feature_extractor.get_parameter(names[0]).ndim == 2
        embeddings[names[0]] = interpolated[0] if is_table else interpolated
        return interpolated

    setattr(module, _INTERPOLATE, record)
    try:
        with suppress(RuntimeError, ValueError):  # the backbone may not take a size other than the run's
            model.features(make_trial_images(size))
    finally:
        delattr(module, _INTERPOLATE)
    return embeddings


def _assemble(model: Classifier, stock_class: Any, config: Any, state: dict[str, Tensor]) -> tuple[Any, list[str]]:
    """Build the class around the backbone's weights. Return it, and the names of the weights that it has besides."""
    config = copy.deepcopy(config)
    if not isinstance(config, stock_class.config_class):
        config = stock_class.config_class(vision_config=config.to_dict())
    config.id2label = dict(enumerate(model.classes))
    config.label2id = {name: index for index, name in enumerate(model.classes)}
    config.problem_type = _PROBLEM_TYPES[model.task.name]
    net = stock_class(config).eval()

    name, backbone = _find_backbone(model, net)
    backbone.load_state_dict(state, strict=False)
    if model.architecture.backbone.arguments.get("bgr"):
        # The image processor gives RGB, so the first convolution takes over the reordering of the channels.
        first = next(module for module in backbone.modules() if isinstance(module, nn.Conv2d))
        first.weight.data = first.weight.data.flip(1)
    return net, [key for key in net.state_dict() if key.removeprefix(f"{name}.") not in state]


def _find_backbone(model: Classifier, net: nn.Module) -> tuple[str, nn.Module]:
    for name, child in net.named_children():
        if type(child) is type(model.feature_extractor):
            return name, child
    raise ValueError("The class does not contain the backbone.")


@torch.no_grad()
def _reproduces_backbone(model: Classifier, net: nn.Module, size: Size) -> bool:
    """Tell whether the backbone inside the class gives what the run's gives, when called as the pipeline calls it."""
    images = model.normalize(make_trial_images(size))
    outputs = []
    _, backbone = _find_backbone(model, net)
    with backbone.register_forward_hook(lambda _module, _args, output: outputs.append(output)):
        net(images.contiguous())
    is_pooled = model.architecture.backbone.arguments.get("pooled")
    actual = outputs[0].pooler_output if is_pooled else outputs[0][0]
    return are_close(actual, model.feature_extractor(images))
