"""A trained model that knows its classes and its preprocessing."""

import io
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from finetune.data import archives
from finetune.data.decoding import Size, UnreadableError, decode
from finetune.data.preprocessing import resize
from finetune.data.readers.filesystem import files_under, is_path, looks_like_image
from finetune.data.readers.huggingface import ParquetReader, list_embedded_images
from finetune.data.readers.shards import names_shards, samples, shard_urls
from finetune.data.refs import ParquetItem, ShardItem, content, safe_threads
from finetune.errors import InputError
from finetune.inference.fast_pass import FastPass
from finetune.inference.saved_model import SavedModel
from finetune.model.engine import FP32, MAX_DEVIATION, Engine, list_fast_engines, measure_deviation
from finetune.model.freezing import eval_mode
from finetune.model.network import CachedBatch, Network, require_trust
from finetune.model.pooling import Tap

_IMAGES_TO_CHECK_ENGINE = 16


@dataclass(frozen=True)
class Prediction:
    """The prediction for one image.

    `status` is `ok`, `unsure`, `unknown` or `unreadable`, and the label is empty unless it is `ok`. An unreadable
    image has an `error`. `path` is None for an image that was not a file.

    Multi-label joins its `labels` with `;`, and its confidence is that of its least sure yes or no. Regression has no
    label and no confidence, but `values` by target.
    """

    path: str | None
    label: str
    confidence: float | None
    status: str
    error: str | None = None
    probabilities: dict[str, float] = field(default_factory=dict, repr=False)
    labels: tuple[str, ...] = field(default=(), repr=False)
    values: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Embedding:
    """The embedding of one image, as a float32 `vector`.

    An unreadable image has an `error` instead. `path` is None for an image that was not a file.
    """

    path: str | None
    vector: np.ndarray | None = field(repr=False)
    error: str | None = None


class Classifier(Network):
    """What `finetune.load` returns. Called on a batch of images at `image_size`, it gives logits."""

    @property
    def image_size(self) -> Size:
        height, width = self.architecture.image_size or self.architecture.backbone.size
        return height, width

    def predict(
        self,
        images: Any,
        batch_size: int = 16,
        *,
        tta: bool = False,
        min_confidence: float = 0.0,
        unknown: bool = False,
        engine: Literal["auto", "fp32"] = "auto",
    ) -> list[Prediction]:
        """Return one prediction for each image, in order.

        It takes paths, folders, shards, a file's bytes, binary file objects, PIL images, arrays or tensors.
        The options are those of `stream`.
        """
        return list(
            self.stream(images, batch_size, tta=tta, min_confidence=min_confidence, unknown=unknown, engine=engine)
        )

    def stream(
        self,
        images: Any,
        batch_size: int = 16,
        *,
        tta: bool = False,
        min_confidence: float = 0.0,
        unknown: bool = False,
        engine: Literal["auto", "fp32"] = "auto",
    ) -> Iterator[Prediction]:
        """Yield what `predict` returns, while holding only a batch or two in memory.

        Args:
            images: As for `predict`.
            batch_size: Images in each forward pass.
            tta: Average over the picture and a closer crop of it, each also flipped if training allowed that.
            min_confidence: Below this, the status is `unsure`.
            unknown: Give the status `unknown` to out-of-distribution images.
            engine: auto lets a CPU run many images in bf16 or int8, and runs close decisions again in fp32.
        """
        _check_pass_options(batch_size, engine)
        if not 0 <= min_confidence <= 1 or (min_confidence and not self.task.is_classification):
            raise InputError("min_confidence is a probability from 0 to 1, such as 0.8, and regression has none.")
        if unknown and self.ood_detector is None:
            raise InputError(
                "This model has no out-of-distribution detector: it is a checkpoint, or its run had `report: false`."
            )
        # These options decide by more than the label, which is all that a fast engine keeps.
        needs_fp32 = engine == "fp32" or tta or min_confidence or unknown
        fast_pass = FastPass(self) if self._suits_fast_pass and not needs_fp32 else None
        return self._predict_all(each_image(images), batch_size, tta, min_confidence, unknown, fast_pass)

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
            engine: auto lets a CPU run in bf16 or int8, if that comes close to fp32 on the first images.
        """
        _check_pass_options(batch_size, engine)
        if features not in ("last", "all"):
            raise InputError(f"features must be last or all, not {features!r}.")
        taps = self.fc.taps if features == "all" else self.fc.taps[-1:]
        may_convert = engine == "auto" and self.architecture.allows_fast_engines and not self.architecture.subclass
        return self._embed_all(each_image(images), batch_size, taps, may_convert)

    def _embed_all(
        self, sources: Iterator[Any], batch_size: int, taps: list[Tap], may_convert: bool
    ) -> Iterator[Embedding]:
        engine = FP32
        if may_convert:
            # Vectors are compared with one another, so the engine is chosen first and then computes all of them.
            first_sources = list(islice(sources, _IMAGES_TO_CHECK_ENGINE))
            sources = chain(first_sources, sources)
            engine = self._choose_embedding_engine(first_sources, taps)

        for batch in self._decode_batches(sources, batch_size):
            readable = [decoded for _, decoded in batch if isinstance(decoded, Tensor)]
            vectors = iter(self._pool(engine, readable, taps).numpy() if readable else ())
            for source, decoded in batch:
                if isinstance(decoded, str):
                    yield Embedding(_path_of(source), None, error=decoded)
                else:
                    yield Embedding(_path_of(source), next(vectors))

    def _choose_embedding_engine(self, sources: list[Any], taps: list[Tap]) -> Engine:
        """Return the fastest engine that reproduces the fp32 features of these images."""
        candidates = list_fast_engines(self)
        images = [decoded for decoded in map(self._decode, sources) if isinstance(decoded, Tensor)]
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

    def _predict_all(
        self,
        sources: Iterator[Any],
        batch_size: int,
        tta: bool,
        min_confidence: float,
        unknown: bool,
        fast_pass: FastPass | None,
    ) -> Iterator[Prediction]:
        for batch in self._decode_batches(sources, batch_size):
            readable = [decoded for _, decoded in batch if isinstance(decoded, Tensor)]
            results = iter(self._predict_batch(readable, tta, unknown, fast_pass))
            for source, decoded in batch:
                path = _path_of(source)
                if isinstance(decoded, str):
                    yield Prediction(path, "", None, "unreadable", error=decoded)
                    continue
                outputs, is_unknown = next(results)
                yield self._to_prediction(path, outputs, is_unknown, min_confidence)

    def _decode_batches(self, sources: Iterator[Any], batch_size: int) -> Iterator[list[tuple[Any, Tensor | str]]]:
        """Yield batches of each source with its pixels, or with the reason why it cannot be read."""
        # A GPU leaves the cores free, so the next batch is decoded while it works.
        decodes_ahead = self.normalize.mean.device.type != "cpu"
        with ThreadPoolExecutor(safe_threads()) as pool:

            def submit_batch() -> list[tuple[Any, Future[Tensor | str]]]:
                return [(source, pool.submit(self._decode, source)) for source in islice(sources, batch_size)]

            pending = submit_batch()
            while pending:
                batch = [(source, future.result()) for source, future in pending]
                if decodes_ahead:
                    pending = submit_batch()
                yield batch
                if not decodes_ahead:
                    pending = submit_batch()

    def _decode(self, source: Any) -> Tensor | str:
        try:
            return decode(content(source), self.image_size, self.architecture.pixel_range)
        except UnreadableError as error:
            return str(error)

    def _predict_batch(
        self, images: list[Tensor], tta: bool, unknown: bool, fast_pass: FastPass | None
    ) -> list[tuple[list[float], bool]]:
        """Return each image's probabilities, and whether it is out of distribution."""
        if not images:
            return []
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

    def _to_prediction(
        self, path: str | None, outputs: list[float], is_unknown: bool, min_confidence: float
    ) -> Prediction:
        by_name = dict(zip(self.classes, outputs, strict=True))
        if not self.task.is_classification:
            if is_unknown:
                return Prediction(path, "", None, "unknown")
            return Prediction(path, "", None, "ok", values=by_name)

        label, confidence = self.task.predict_label(outputs, self.classes, self.architecture.thresholds)
        if is_unknown:
            return Prediction(path, "", confidence, "unknown", probabilities=by_name)
        if confidence < min_confidence:
            return Prediction(path, "", confidence, "unsure", probabilities=by_name)
        labels = tuple(self.task.names_in(label))
        return Prediction(path, ";".join(labels), confidence, "ok", probabilities=by_name, labels=labels)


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


def _check_pass_options(batch_size: int, engine: str) -> None:
    if engine not in ("auto", "fp32"):
        raise InputError(f"engine must be auto or fp32, not {engine!r}.")
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")


def _path_of(source: Any) -> str | None:
    return str(source) if isinstance(source, str | os.PathLike | ShardItem | ParquetItem) else None


def each_image(images: Any) -> Iterator[Any]:
    """Yield one image or many, with each folder, zip, shard or Parquet file replaced by the images in it."""
    for source in [images] if _is_one_image(images) else images:
        is_shards = names_shards(source)
        if is_path(source) and archives.is_dir(source):
            yield from filter(looks_like_image, files_under(os.fspath(source)))
        elif ParquetReader().matches(source):
            yield from list_embedded_images(Path(source))
        elif _is_encoded(source):
            yield _read_bytes(source)
        elif not is_shards:
            yield source
        if is_shards:
            for url in shard_urls(source):
                yield from (image for _, image, _ in samples(url) if image)


def _is_one_image(images: Any) -> bool:
    if isinstance(images, np.ndarray | Tensor) and images.ndim in (2, 3):
        return True
    if isinstance(images, str | os.PathLike | Image.Image) or _is_encoded(images):
        return True
    return not isinstance(images, Iterable)


def _is_encoded(source: Any) -> bool:
    """Tell whether this is an image file's content, or a binary file object."""
    is_binary_file = hasattr(source, "read") and not isinstance(source, io.TextIOBase)
    return is_binary_file or isinstance(source, bytes | bytearray | memoryview)


def _read_bytes(source: Any) -> bytes:
    """A file object is read from its start, as Pillow reads one, so a buffer that was just written works too."""
    if not hasattr(source, "read"):
        return bytes(source)
    with suppress(AttributeError, OSError):  # a stream has no start to go back to
        source.seek(0)
    return bytes(source.read())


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
