"""A trained model that knows its classes and its preprocessing."""

import io
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from finetune.data.decoding import Size, UnreadableError, decode
from finetune.data.preprocessing import resize
from finetune.data.readers.folders import files_under, looks_like_image
from finetune.data.readers.shards import names_shards, samples, shard_urls
from finetune.data.refs import ShardItem, content, safe_threads
from finetune.errors import InputError
from finetune.inference.saved_model import SavedModel
from finetune.model.freezing import eval_mode
from finetune.model.network import Network
from finetune.tasks import REGRESSION


@dataclass(frozen=True)
class Prediction:
    """The answer for one image.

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
    ) -> list[Prediction]:
        """One prediction for each image, in order.

        It takes paths, folders, shards, a file's bytes, binary file objects, PIL images, arrays or tensors.
        The options are those of `stream`.
        """
        return list(self.stream(images, batch_size, tta=tta, min_confidence=min_confidence, unknown=unknown))

    def stream(
        self,
        images: Any,
        batch_size: int = 16,
        *,
        tta: bool = False,
        min_confidence: float = 0.0,
        unknown: bool = False,
    ) -> Iterator[Prediction]:
        """Like `predict`, but holds only a batch or two in memory.

        Args:
            images: As for `predict`.
            batch_size: Images in each pass.
            tta: Average over the picture and a closer view of it, each also mirrored if training allowed that.
            min_confidence: Below this, the status is `unsure`.
            unknown: Give the status `unknown` to images unlike the training set.
        """
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}.")
        if not 0 <= min_confidence <= 1 or (min_confidence and self.task is REGRESSION):
            raise InputError("min_confidence is a probability from 0 to 1, such as 0.8, and regression has none.")
        if unknown and self.novelty is None:
            raise InputError("This model cannot tell unknown images, as its run failed or had `report: false`.")
        return self._predictions(each_image(images), batch_size, tta, min_confidence, unknown)

    def _predictions(
        self, sources: Iterator[Any], batch_size: int, tta: bool, min_confidence: float, unknown: bool
    ) -> Iterator[Prediction]:
        with ThreadPoolExecutor(safe_threads()) as pool:

            def next_batch() -> list[tuple[Any, Future[Tensor | str]]]:
                return [(source, pool.submit(self._decoded, source)) for source in islice(sources, batch_size)]

            ahead = next_batch()
            while batch := [(source, future.result()) for source, future in ahead]:
                is_busy = self.normalize.mean.device.type == "cpu"  # a GPU leaves the cores free to decode meanwhile
                ahead = [] if is_busy else next_batch()
                answered = iter(self._answered([each for _, each in batch if isinstance(each, Tensor)], tta, unknown))
                for source, outcome in batch:
                    path = str(source) if isinstance(source, str | os.PathLike | ShardItem) else None
                    if isinstance(outcome, str):
                        yield Prediction(path, "", None, "unreadable", error=outcome)
                    else:
                        yield self._prediction(path, *next(answered), min_confidence)
                ahead = ahead or next_batch()

    def _prediction(self, path: str | None, answers: list[float], is_unknown: bool, least: float) -> Prediction:
        by_name = dict(zip(self.classes, answers, strict=True))
        if self.task is REGRESSION:
            return Prediction(path, "", None, "unknown" if is_unknown else "ok", values={} if is_unknown else by_name)
        label, confidence = self.task.predict_label(answers, self.classes, self.architecture.thresholds)
        status = "unknown" if is_unknown else "unsure" if confidence < least else "ok"
        labels = tuple(self.task.names_in(label)) if status == "ok" else ()
        return Prediction(path, ";".join(labels), confidence, status, probabilities=by_name, labels=labels)

    def _decoded(self, source: Any) -> Tensor | str:
        try:
            return decode(content(source), self.image_size, self.architecture.pixel_range)
        except UnreadableError as error:
            return str(error)

    def _answered(self, images: list[Tensor], tta: bool, unknown: bool) -> list[tuple[list[float], bool]]:
        """Each image's answers, and whether it is unlike the training set."""
        if not images:
            return []
        views = [torch.stack(images).to(self.normalize.mean.device)]
        if tta:
            top, left = (side // 16 for side in self.image_size)
            views.append(resize(views[0][..., top : -top or None, left : -left or None], self.image_size))
            views += [view.flip(-1) for view in views if self.architecture.may_mirror]
        with eval_mode(self), torch.no_grad():
            features = [self.features(view) for view in views]
            answers = torch.stack([self.answers(self.fc(each)) for each in features]).mean(dim=0)
        strange = self.novelty.is_unknown(features[0]).tolist() if unknown and self.novelty else [False] * len(images)
        return list(zip(answers.tolist(), strange, strict=True))


def each_image(images: Any) -> Iterator[Any]:
    """One image or many as a stream of images, with each folder or shard replaced by the images in it."""
    is_array = isinstance(images, np.ndarray | Tensor)
    is_one = isinstance(images, str | os.PathLike | Image.Image) or _is_encoded(images)
    is_one = is_one or (is_array and images.ndim in (2, 3))
    for source in [images] if is_one or not isinstance(images, Iterable) else images:
        is_shards = names_shards(source)
        if isinstance(source, str | os.PathLike) and Path(source).is_dir():
            yield from filter(looks_like_image, files_under(os.fspath(source)))
        elif not is_shards:
            yield _encoded_bytes(source) if _is_encoded(source) else source
        if is_shards:
            yield from (image for url in shard_urls(source) for _, image, _ in samples(url) if image)


def _is_encoded(source: Any) -> bool:
    """Whether this is an image file's content, or a binary file object."""
    is_binary_file = hasattr(source, "read") and not isinstance(source, io.TextIOBase)
    return is_binary_file or isinstance(source, bytes | bytearray | memoryview)


def _encoded_bytes(source: Any) -> bytes:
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
    """Load a run's model, in eval mode. It needs no network, no pickle and no training data.

    Args:
        path: The run folder.
        device: Where to put the model.
        trust_code: Allow importing a custom backbone or head that the model names by class_path.
        backbone: A fresh instance, for a model whose backbone was handed over as a Python object.
    """
    saved = SavedModel(path)
    if not trust_code:
        saved.architecture.require_trust(saved.folder)
    with torch.random.fork_rng(devices=[]):  # building draws random weights, which must not shift the caller's draws
        classifier = Classifier(saved.backbone(backbone), saved.architecture)
    saved.loaded(classifier.fc, saved.head_state)
    classifier.novelty = saved.novelty
    return classifier.to(device).eval()
