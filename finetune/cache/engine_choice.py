"""Deciding `model.engine`, by checking this CPU's fast engines against fp32 on a few of the user's images."""

import numpy as np
import torch
from torch import Tensor

from finetune.cache.frozen_pass import FrozenPart
from finetune.cache.images import ImageCache
from finetune.cache.keys import as_ids
from finetune.cache.store import Store
from finetune.errors import TrainingError
from finetune.model.engine import FP32, MAX_DEVIATION, Engine, is_large_job, list_fast_engines, measure_deviation
from finetune.model.network import Network
from finetune.model.pooling import Tap
from finetune.utils import distributed
from finetune.utils.console import note, warn

_CHECKED_IMAGES = 8
_REPLACEABLE = ("32-true", "bf16-mixed")  # any other precision was asked for on purpose


def choose_engine(
    setting: str,
    usual: Engine,
    network: Network,
    taps: list[Tap],
    images: ImageCache,
    store: Store,
    is_checked: bool = False,
) -> Engine | None:
    """Return the engine for the pooled features, or None if there is nothing to choose. All ranks call this together.

    Args:
        setting: The value of `model.engine`.
        usual: The engine of the Trainer's precision.
        network: The network to run.
        taps: Where its features are pooled.
        images: All the images that it will run on.
        store: The check's features are cached there, so that a second fit does not repeat it.
        is_checked: The setting is an earlier choice for these images, as in a resumed run.
    """
    if setting == "fp32":
        return FP32 if network.normalize.mean.dtype == torch.float32 else None
    candidates = _list_common_engines(network) if usual.name in _REPLACEABLE else []
    if setting != "auto":
        candidates = [engine for engine in candidates if engine.setting == setting]
        if not candidates:
            warn(f"model.engine: {setting} is not available for this backbone on this device, so it is not used.")
            return None
        if is_checked:
            return candidates[0]
    elif not candidates or not is_large_job(network, len(images.keys), images.size):
        return None

    indices = _pick_images(images)

    def extract(engine: Engine) -> Tensor:
        part = FrozenPart(network, taps, images.size, engine)
        outputs = part.load_or_compute(images, store, "Checking the engine", _CHECKED_IMAGES, indices, ("check", None))
        return outputs.of_every_depth().pooled(indices[outputs.rows.present[indices]])

    exact = extract(FP32)
    for engine in candidates:
        try:
            deviation = measure_deviation(extract(engine), exact, taps)
        except (RuntimeError, TrainingError):  # a layer that the kernels do not take, or an overflow
            deviation = float("inf")
        if deviation <= MAX_DEVIATION:
            note(f"model.engine: {engine.name}. Set it to fp32 for exact features.")
            return engine
        say = note if setting == "auto" else warn
        say(f"model.engine: {engine.setting} is not used, as its features differ too much from fp32's on these images.")
    return FP32


def _list_common_engines(network: Network) -> list[Engine]:
    """Return the fast engines that every rank has. Ranks on different CPUs fill one cache together."""
    engines = list_fast_engines(network)
    names_by_rank = distributed.all_gather([engine.name for engine in engines])
    return engines if all(names == names_by_rank[0] for names in names_by_rank) else []


def _pick_images(images: ImageCache) -> np.ndarray:
    """Pick different images by their content hashes, which is as good as at random. Missing files have the hash 0."""
    _, first_indices = np.unique(as_ids(images.keys), return_index=True)
    return np.sort(first_indices[-_CHECKED_IMAGES:])
