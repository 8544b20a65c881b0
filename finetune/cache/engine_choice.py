"""Deciding `model.engine`, by checking this CPU's fast engines against fp32 on a few of the user's images."""

import math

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
_CHECK_VIEW = ("engine check", None)  # keeps these few rows apart, so that they are not reported as cache hits
_REPLACEABLE = ("32-true", "bf16-mixed")  # any other precision was asked for on purpose


def choose_engine(
    setting: str, usual: Engine, network: Network, taps: list[Tap], images: ImageCache, store: Store
) -> Engine:
    """Return the engine for the pooled features. All ranks call this together.

    Args:
        setting: The value of `model.engine`.
        usual: The engine of the Trainer's precision. It is returned if there is nothing to choose.
        network: The network to run.
        taps: Where its features are pooled.
        images: All the images that it will run on.
        store: The check's features are cached there, so that a second fit does not repeat it.
    """
    if setting == "auto":
        is_large = is_large_job(network, len(images.keys), images.size)
        candidates = _list_available(usual, network) if is_large else []
    else:
        asked = find_engine(setting, usual, network)
        if asked.converter is None:
            return asked
        candidates = [asked]
    if not candidates:
        return usual

    def check() -> int | None:
        for number, engine in enumerate(candidates):
            if _measure_on_sample(engine, network, taps, images, store) <= MAX_DEVIATION:
                note(f"model.engine: {engine.name}. Set it to fp32 for exact features.")
                return number
            say = note if setting == "auto" else warn
            say(f"model.engine: {engine.setting} is not used, as it did not reproduce fp32's features on these images.")
        return None

    chosen = distributed.on_rank_zero(check)
    return FP32 if chosen is None else candidates[chosen]


def find_engine(wanted: str, usual: Engine, network: Network) -> Engine:
    """Return an engine without checking it. All ranks call this together.

    `wanted` is a setting other than auto, or the name of the engine that a run chose earlier. A name tells the kinds of
    int8 apart, so a resumed run never takes one that was not checked.
    """
    if wanted in (FP32.setting, FP32.name):
        return FP32 if network.normalize.mean.dtype == torch.float32 else usual
    for engine in _list_available(usual, network):
        if wanted in (engine.setting, engine.name):
            return engine
    warn(f"model.engine: '{wanted}' is not available for this backbone on this device, so {usual.name} is used.")
    return usual


def _list_available(usual: Engine, network: Network) -> list[Engine]:
    """Return the fast engines, if every rank has the same. Ranks on different CPUs fill one cache together."""
    engines = list_fast_engines(network) if usual.name in _REPLACEABLE else []
    names = [engine.name for engine in engines]
    return engines if distributed.all_ranks_agree(names) else []


def _measure_on_sample(engine: Engine, network: Network, taps: list[Tap], images: ImageCache, store: Store) -> float:
    """Return the engine's deviation from fp32 on a few different images, which are picked by their content hashes."""
    _, first_indices = np.unique(as_ids(images.keys), return_index=True)
    indices = np.sort(first_indices[-_CHECKED_IMAGES:])  # from the end, as a missing file has the hash 0

    def extract(running: Engine) -> Tensor:
        part = FrozenPart(network, taps, images.size, running)
        outputs = part.load_or_compute(images, store, "Checking the engine", _CHECKED_IMAGES, indices, _CHECK_VIEW)
        return outputs.of_every_depth().pooled(indices[outputs.rows.present[indices]])

    exact = extract(FP32)
    try:
        return measure_deviation(extract(engine), exact, taps)
    except (RuntimeError, TrainingError):  # a layer that the kernels do not take, or an overflow
        return math.inf
