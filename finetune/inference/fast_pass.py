"""Predicting many images with a fast engine, and leaving the close decisions to fp32.

The first images are run in fp32, so a small job converts nothing. They then show how far an engine's results are off.
Any later image whose decision is closer than that is run again in fp32.
"""

from collections import deque

import torch
from torch import Tensor

from finetune.model.engine import (
    FP32,
    MAX_DEVIATION,
    Engine,
    count_cpu_batch,
    is_large_job,
    list_fast_engines,
    measure_deviation,
)
from finetune.model.network import Network

_CHECKED_IMAGES = 16
_MIN_DISTINCT_IMAGES = 8  # among those, since a server's clients may send the same image again and again
_EXPECTED_GROWTH = 4  # a stream of unknown length is taken to be this many times as long as it has been so far
_SAFE_MARGIN = 3  # in units of the engine's typical error
_MAX_REPEATED_FRACTION = 0.3  # with more close decisions than this, the engine would save no time


class FastPass:
    """Computes the logits for one stream of images. The network's weights must not change meanwhile."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.engine: Engine | None = None  # it is None until the choice has been made
        self._safe_margin = 0.0
        self._image_count = 0
        self._recent: deque[tuple[Tensor, Tensor]] = deque(maxlen=_CHECKED_IMAGES)  # images and their fp32 features

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the logits of the next batch."""
        if self.engine is None and self._is_worth_choosing(images):
            self.engine = self._choose_engine()
        features = self._extract(self.engine or FP32, images)
        if self.engine is None:
            self._image_count += len(images)
            self._recent.extend(zip(images, features, strict=True))
        logits: Tensor = self.network.fc(features)
        is_close = ~(self._measure_margins(logits) >= self._safe_margin)  # written so that a NaN counts as close
        if self.engine not in (None, FP32) and is_close.any():
            logits[is_close] = self.network.fc(self._extract(FP32, images[is_close]))
        return logits

    def _is_worth_choosing(self, images: Tensor) -> bool:
        expected_count = _EXPECTED_GROWTH * self._image_count
        size = (images.shape[2], images.shape[3])
        if len(self._recent) < _CHECKED_IMAGES or not is_large_job(self.network, expected_count, size):
            return False
        distinct_images = {image.numpy().tobytes() for image, _ in self._recent}
        return len(distinct_images) >= _MIN_DISTINCT_IMAGES

    def _choose_engine(self) -> Engine:
        network = self.network
        images, exact = (torch.stack(parts) for parts in zip(*self._recent, strict=True))
        exact_margins = self._measure_margins(network.fc(exact))
        # bf16 comes first. It is a little slower than int8, but leaves far fewer images to be run again.
        for candidate in sorted(list_fast_engines(network), key=lambda engine: engine.setting != "bf16"):
            try:
                engine = candidate.convert(network, (images.shape[2], images.shape[3]))
                features = self._extract(engine, images)
            except RuntimeError:  # a layer that the kernels do not take
                continue
            errors = self._measure_margins(network.fc(features)) - exact_margins
            safe_margin = _SAFE_MARGIN * float(errors.square().mean().sqrt())
            repeated_fraction = (exact_margins < safe_margin).float().mean()
            is_accurate = measure_deviation(features, exact, network.fc.taps) <= MAX_DEVIATION
            if is_accurate and repeated_fraction <= _MAX_REPEATED_FRACTION:
                self._safe_margin = safe_margin
                return engine
        return FP32

    def _extract(self, engine: Engine, images: Tensor) -> Tensor:
        batches = images.split(count_cpu_batch((images.shape[2], images.shape[3])))
        return torch.cat([engine.run(self.network, batch, self.network.fc.taps).pooled.float() for batch in batches])

    def _measure_margins(self, logits: Tensor) -> Tensor:
        architecture = self.network.architecture
        return self.network.task.measure_margins(logits / architecture.temperature, architecture.thresholds)
