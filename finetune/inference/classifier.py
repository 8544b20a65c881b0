"""A trained model that knows its classes and its preprocessing."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from finetune.data.decoding import Size, UnreadableError, decode
from finetune.data.folders import files_under, looks_like_image
from finetune.data.refs import ShardItem, safe_threads
from finetune.data.shards import names_shards, samples, shard_urls
from finetune.errors import InputError
from finetune.inference.saved import SavedModel
from finetune.model.freezing import evaluating
from finetune.model.network import Network
from finetune.tasks import MULTICLASS, MULTILABEL


@dataclass(frozen=True)
class Prediction:
    """The answer for one image.

    `status` is `ok` or `unreadable`. Unless it is `ok`, the label is empty, the confidence is None, and `error` says
    why. `path` is None for an image that was not a file.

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

    def predict(self, images: Any, batch_size: int = 16) -> list[Prediction]:
        """One prediction for each image, in order. Takes paths, folders, shards, PIL images, arrays or tensors."""
        return list(self.stream(images, batch_size))

    def stream(self, images: Any, batch_size: int = 16) -> Iterator[Prediction]:
        """Like `predict`, but holds only one batch in memory."""
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}.")
        sources = each_image(images)
        with ThreadPoolExecutor(safe_threads()) as pool:

            def next_batch() -> list[tuple[Any, Future[Tensor | str]]]:
                return [(source, pool.submit(self._decoded, source)) for source in islice(sources, batch_size)]

            ahead = next_batch()
            while batch := [(source, future.result()) for source, future in ahead]:
                is_busy = self.normalize.mean.device.type == "cpu"  # a GPU leaves the cores free to decode meanwhile
                ahead = [] if is_busy else next_batch()
                scores = iter(self._answers([each for _, each in batch if isinstance(each, Tensor)]))
                for source, outcome in batch:
                    path = str(source) if isinstance(source, str | os.PathLike | ShardItem) else None
                    if isinstance(outcome, str):
                        yield Prediction(path, "", None, "unreadable", error=outcome)
                    else:
                        yield self._prediction(path, dict(zip(self.classes, next(scores), strict=True)))
                ahead = ahead or next_batch()

    def _prediction(self, path: str | None, answers: dict[str, float]) -> Prediction:
        if self.task is MULTICLASS:
            label = max(answers, key=answers.__getitem__)
            return Prediction(path, label, answers[label], "ok", probabilities=answers, labels=(label,))
        if self.task is not MULTILABEL:
            return Prediction(path, "", None, "ok", values=answers)
        thresholds = self.architecture.thresholds or [0.5] * len(answers)
        labels = tuple(name for name, least in zip(answers, thresholds, strict=True) if answers[name] >= least)
        confidence = min(chance if name in labels else 1 - chance for name, chance in answers.items())
        return Prediction(path, ";".join(labels), confidence, "ok", probabilities=answers, labels=labels)

    def _decoded(self, source: Any) -> Tensor | str:
        try:
            source = source.content() if isinstance(source, ShardItem) else source
            return decode(source, self.image_size, self.architecture.pixel_range)
        except UnreadableError as error:
            return str(error)

    def _answers(self, images: list[Tensor]) -> list[list[float]]:
        if not images:
            return []
        with evaluating(self), torch.no_grad():
            return self.task.answers(self(torch.stack(images).to(self.normalize.mean.device))).tolist()


def each_image(images: Any) -> Iterator[Any]:
    """One image or many as a stream of images, with each folder or shard replaced by the images in it."""
    is_array = isinstance(images, np.ndarray | Tensor)
    is_one = isinstance(images, str | os.PathLike | Image.Image) or (is_array and images.ndim in (2, 3))
    for source in [images] if is_one or not isinstance(images, Iterable) else images:
        is_shards = names_shards(source)
        if isinstance(source, str | os.PathLike) and Path(source).is_dir():
            yield from filter(looks_like_image, files_under(os.fspath(source)))
        elif not is_shards:
            yield source
        if is_shards:
            yield from (image for url in shard_urls(source) for _, image, _ in samples(url) if image)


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
    return classifier.to(device).eval()
