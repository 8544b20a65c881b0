"""A saved model's features for a list of images, from the cache that fits share.

A frozen run finds the rows that its fit wrote. What is computed here is in turn found by the next fit.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from finetune import run_folder
from finetune.cache.engine_choice import choose_engine, find_engine
from finetune.cache.frozen_pass import FrozenPart, StoredOutputs
from finetune.cache.images import ImageCache
from finetune.cache.store import Store
from finetune.config.model import HeadSettings, ModelConfig
from finetune.data.decoding import Size
from finetune.data.descriptors import Descriptors
from finetune.data.pixel_range import automatic_range
from finetune.data.preprocessing import median_aspect
from finetune.data.refs import ImageRef
from finetune.inference.classifier import Classifier
from finetune.model.backbones.loading import load_backbone
from finetune.model.engine import FP32, default_engine
from finetune.model.network import Architecture
from finetune.model.structure import Structure
from finetune.utils.units import parse_bytes

_BATCH_SIZE = 32


@dataclass(frozen=True)
class ImageFeatures:
    """The same indices address an image in all the parts. An image in `images.problems` has no features."""

    images: ImageCache
    descriptors: Descriptors
    outputs: StoredOutputs

    @property
    def readable(self) -> np.ndarray:
        """The indices of the images that have features."""
        return self.images.readable

    def pooled(self, indices: np.ndarray) -> Tensor:
        """Return what the model's head takes for these images."""
        return self.outputs.pooled(indices)


def load_features(
    run: Path, model: Classifier, images: list[ImageRef], *, may_speed_up: bool = False, exact: bool = False
) -> ImageFeatures:
    """Return the features of at least one image, and compute those that the cache lacks. `model` is that of `run`.

    They come from the engine of the run's fit. A fit on few images stays in fp32. With `may_speed_up`, many images then
    get the engine that a fit on all of them would choose. With `exact`, they are in fp32, whatever the fit used.
    """
    architecture = model.architecture
    every_depth = Structure(model.feature_extractor, architecture.backbone, architecture.head.pooling).taps
    taps = every_depth if every_depth[-len(model.fc.taps) :] == model.fc.taps else model.fc.taps
    store = _open_store(run)
    image_cache = ImageCache(images, model.image_size, architecture.pixel_range, store)

    engine = default_engine(model.normalize.mean.device)
    fitted_engine = run_folder.read_summary(run).get("engine")
    if exact:
        engine = FP32
    elif fitted_engine and fitted_engine != engine.name and model.normalize.mean.is_cpu:
        engine = find_engine(fitted_engine, engine, model)
    elif may_speed_up and architecture.allows_fast_engines and not architecture.subclass:
        engine = choose_engine("auto", engine, model, taps, image_cache, store or Store.scratch())
    return _extract(FrozenPart(model, taps, model.image_size, engine), image_cache, store)


def open_images(run: Path, model: Classifier, images: list[ImageRef]) -> ImageCache:
    """Hash at least one image, and return a cache that finds the descriptors which the fit of `run` stored."""
    return ImageCache(images, model.image_size, model.architecture.pixel_range, _open_store(run))


def load_backbone_features(
    backbone: str, pretrained: bool | str, size: Size | None, device: torch.device, images: list[ImageRef]
) -> tuple[Classifier, ImageFeatures]:
    """Return a model with an untrained head, and its features as a default fit on these images would compute them."""
    net, info = load_backbone(backbone, pretrained)
    structure = Structure(net, info)
    if size:
        size = structure.fitted_size(net, size, "data.image_size")
    else:
        size = structure.automatic_size(net, median_aspect(images), 1.0)
    architecture = Architecture(
        backbone=info,
        head=HeadSettings(),
        taps=structure.taps,
        classes=[""],  # a model without classes has no head, and so no features
        standardized=True,
        image_size=size,
        pixel_range=automatic_range(images),
    )
    model = Classifier(net, architecture).to(device).eval()

    store = Store.shared(parse_bytes(ModelConfig().cache_limit, "model.cache_limit"))
    image_cache = ImageCache(images, size, architecture.pixel_range, store)
    engine = choose_engine("auto", default_engine(device), model, structure.taps, image_cache, store)
    return model, _extract(FrozenPart(model, structure.taps, size, engine), image_cache, store)


def _open_store(run: Path) -> Store | None:
    """Open the shared cache with the run's limit. Return None if the run was told to cache nothing."""
    if not run_folder.read_option(run, "model", "cache", True):
        return None
    limit = run_folder.read_option(run, "model", "cache_limit", ModelConfig().cache_limit)
    return Store.shared(parse_bytes(limit, "model.cache_limit"))


def _extract(part: FrozenPart, image_cache: ImageCache, store: Store | None) -> ImageFeatures:
    if store is None or not store.reserve(len(image_cache.keys), part.layout.bytes):
        store = Store.scratch()
    outputs = part.load_or_compute(image_cache, store, "Extracting features", _BATCH_SIZE)
    return ImageFeatures(image_cache, image_cache.descriptors(), outputs)
