"""A trained model that knows its classes and its preprocessing."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from finetune.data.decoding import Size
from finetune.data.preprocessing import resize
from finetune.errors import InputError
from finetune.inference.fast_pass import FastPass
from finetune.inference.image_inputs import each_image, path_of
from finetune.inference.predictor import (
    Forward,
    Predictor,
    check_batch_size,
    check_engine,
    decode_batches,
    decode_image,
)
from finetune.inference.saved_model import SavedModel
from finetune.model.engine import FP32, MAX_DEVIATION, Engine, list_fast_engines, measure_deviation
from finetune.model.freezing import eval_mode
from finetune.model.network import Architecture, CachedBatch, Network, require_trust
from finetune.model.pooling import Tap
from finetune.utils import distributed
from finetune.utils.console import note

_IMAGES_TO_CHECK_ENGINE = 16


@dataclass(frozen=True, eq=False)
class Embedding:
    """The embedding of one image, as a float32 `vector`.

    An unreadable image has an `error` instead. `path` is None for an image that was not a file.
    """

    path: str | None
    vector: np.ndarray | None = field(repr=False)
    error: str | None = None


class Classifier(Network, Predictor):
    """What `finetune.load` returns. Called on a batch of images at `image_size`, it gives logits."""

    architecture: Architecture

    @property
    def image_size(self) -> Size:
        height, width = self.architecture.image_size or self.architecture.backbone.size
        return height, width

    def embed(
        self,
        images: Any,
        batch_size: int = 16,
        *,
        features: Literal["last", "all"] = "last",
        engine: Literal["auto", "fp32"] = "fp32",
    ) -> Iterator[Embedding]:
        """Yield one embedding for each image, in order, while holding only a batch or two in memory.

        Args:
            images: As for `predict`.
            batch_size: Images in each forward pass.
            features: last is the backbone's pooled output. all is everything that the head takes, which ends with that.
            engine: auto lets a CPU run in bf16 or int8, if that comes close to fp32 on the first images. The
                engine that was chosen is logged.
        """
        return self._embed(images, batch_size, features, engine, on_all_ranks=False)

    def _embed(
        self, images: Any, batch_size: int, features: str, engine: str, on_all_ranks: bool
    ) -> Iterator[Embedding]:
        """Check the options and start embedding. With `on_all_ranks`, every rank must call this with its share."""
        check_engine(engine)
        check_batch_size(batch_size)
        if features not in ("last", "all"):
            raise InputError(f"features must be last or all, not {features!r}.")
        taps = self.fc.taps if features == "all" else self.fc.taps[-1:]
        may_speed_up = engine == "auto"
        return self._embed_all(each_image(images), batch_size, taps, may_speed_up, on_all_ranks)

    def _embed_all(
        self, sources: Iterator[Any], batch_size: int, taps: list[Tap], may_speed_up: bool, on_all_ranks: bool
    ) -> Iterator[Embedding]:
        engine = FP32
        if may_speed_up and self.architecture.allows_fast_engines and not self.architecture.subclass:
            # Vectors are compared with one another, so the engine is chosen first and then computes all of them.
            first_sources = list(islice(sources, _IMAGES_TO_CHECK_ENGINE))
            sources = chain(first_sources, sources)
            engine = self._choose_embedding_engine(first_sources, taps)
            if on_all_ranks and not distributed.all_ranks_agree(engine.name):
                engine = FP32  # the ranks check other images, and may have other CPUs
        if may_speed_up and engine is FP32:
            note("engine: fp32, as no faster one suits this model, device and images.")
        elif may_speed_up:
            note(f"engine: {engine.name}. Set it to fp32 for exact embeddings.")

        for batch in decode_batches(self, sources, batch_size):
            readable = [decoded for _, decoded in batch if isinstance(decoded, Tensor)]
            vectors = iter(self._pool(engine, readable, taps).numpy() if readable else ())
            for source, decoded in batch:
                if isinstance(decoded, str):
                    yield Embedding(path_of(source), None, error=decoded)
                else:
                    yield Embedding(path_of(source), next(vectors))

    def _choose_embedding_engine(self, sources: list[Any], taps: list[Tap]) -> Engine:
        """Return the fastest engine that reproduces the fp32 features of these images."""
        candidates = list_fast_engines(self)
        decoded = [decode_image(self, source) for source in sources]
        images = [pixels for pixels in decoded if isinstance(pixels, Tensor)]
        if not candidates or not images or len(sources) < _IMAGES_TO_CHECK_ENGINE:
            return FP32
        exact = self._pool(FP32, images, taps)
        for candidate in candidates:
            with suppress(RuntimeError):  # a layer that the kernels do not take
                engine = candidate.convert(self, self.image_size)
                if measure_deviation(self._pool(engine, images, taps), exact, taps) <= MAX_DEVIATION:
                    return engine
        return FP32

    def _pool(self, engine: Engine, images: list[Tensor], taps: list[Tap]) -> Tensor:
        batch = torch.stack(images).to(self.normalize.mean.device)
        return engine.run(self, batch, taps).pooled.float().cpu()

    @property
    def _suits_fast_pass(self) -> bool:
        is_plain_classifier = self.task.is_classification and not self.architecture.subclass
        return self.architecture.allows_fast_engines and is_plain_classifier and self.normalize.mean.is_cpu

    @property
    def _leaves_cores_free(self) -> bool:
        return not self.normalize.mean.is_cpu

    def _make_forward(self, tta: bool, unknown: bool, may_speed_up: bool) -> Forward:
        if unknown and self.ood_detector is None:
            raise InputError(
                "This model has no out-of-distribution detector: it is a checkpoint, or its run had `report: false`."
            )
        fast_pass = FastPass(self) if self._suits_fast_pass and may_speed_up else None
        return partial(self._predict_batch, tta=tta, unknown=unknown, fast_pass=fast_pass)

    def _predict_batch(
        self, images: list[Tensor], tta: bool, unknown: bool, fast_pass: FastPass | None
    ) -> list[tuple[list[float], bool]]:
        """Return each image's probabilities, and whether it is out of distribution."""
        batch = torch.stack(images).to(self.normalize.mean.device)
        with eval_mode(self), torch.no_grad():
            features = None
            if fast_pass:
                logits = [fast_pass.compute_logits(batch)]
            elif self.has_custom_forward:
                logits = [self(batch)]
                features = self.features(batch) if unknown else None
            else:
                features = self.features(batch)
                logits = [self.fc(features)]
            if tta:
                logits += [self(view) for view in self._augmented_views(batch)]
            probabilities = torch.stack([self.probabilities(view_logits) for view_logits in logits]).mean(dim=0)

        is_unknown = [False] * len(images)
        if unknown:
            assert self.ood_detector is not None and features is not None
            is_unknown = self.ood_detector.is_unknown(features).tolist()
        return list(zip(probabilities.tolist(), is_unknown, strict=True))

    def _augmented_views(self, batch: Tensor) -> list[Tensor]:
        """Return the views that test-time augmentation adds: a centre crop, and both pictures flipped."""
        height, width = self.image_size
        top = height // 16
        left = width // 16
        crop = resize(batch[..., top : height - top, left : width - left], self.image_size)
        if not self.architecture.may_mirror:
            return [crop]
        return [crop, batch.flip(-1), crop.flip(-1)]


class _SubclassClassifier(Classifier):
    """A Classifier whose logits come from the `forward` of a user's subclass of `TransferLearningModel`."""

    def __init__(self, module: Network) -> None:
        super().__init__(module.feature_extractor, module.architecture)
        self.fc = module.fc
        self.normalize = module.normalize
        self.module = module

    @property
    def has_custom_forward(self) -> bool:
        return self.module.has_custom_forward

    def forward(self, images: Tensor | CachedBatch) -> Tensor:
        logits: Tensor = self.module(images)
        return logits

    def probabilities(self, outputs: Tensor) -> Tensor:
        return self.module.probabilities(outputs)


def load(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    trust_code: bool = False,
    backbone: nn.Module | None = None,
) -> Classifier:
    """Load a trained model, in eval mode. It needs no network, no pickle and no training data.

    Args:
        path: A run folder, or a Lightning checkpoint of a `TransferLearningModel`.
        device: Where to put the model.
        trust_code: Allow importing the custom backbone, head or subclass that the model names by class_path.
        backbone: A fresh instance, for a model whose backbone was handed over as a Python object.
    """
    saved = SavedModel(path)
    if not trust_code:
        require_trust(saved.architecture.untrusted_class_paths, saved.path)
    classifier: Classifier
    with torch.random.fork_rng(devices=[]):  # building draws random weights, which must not shift the caller's draws
        if saved.architecture.subclass:
            classifier = _SubclassClassifier(saved.build_subclass(backbone))
        else:
            classifier = Classifier(saved.build_backbone(backbone), saved.architecture)
            saved.load_into(classifier.fc, saved.head_state)
    classifier.ood_detector = saved.ood_detector
    return classifier.to(device).eval()
