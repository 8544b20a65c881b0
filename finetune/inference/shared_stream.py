"""Predicting on several ranks, with the results in the order that one would give."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torch import distributed as dist

from finetune.errors import InputError, first_line
from finetune.inference.classifier import Classifier, Prediction, each_image
from finetune.utils import distributed, launcher

_BATCHES_PER_ROUND = 16


@contextmanager
def joining_any_ranks() -> Iterator[None]:
    """Under torchrun, work with the other processes inside the block."""
    if launcher.launch() is None:
        yield
        return
    try:
        dist.init_process_group("gloo")
    except ValueError as error:
        raise InputError(f"To predict on several processes, start them with torchrun ({first_line(error)}).") from error
    with launcher.together():
        yield
    dist.destroy_process_group()


def shared_stream(classifier: Classifier, images: Any, batch_size: int, **options: Any) -> Iterator[Prediction]:
    """Each rank predicts its share of each round, and every rank yields them all."""
    if distributed.world_size() == 1:
        yield from classifier.stream(images, batch_size, **options)
        return
    sources, count = each_image(images), distributed.world_size()
    while round_ := list(islice(sources, max(1, batch_size) * _BATCHES_PER_ROUND * count)):
        shares = distributed.all_gather(classifier.predict(round_[distributed.rank() :: count], batch_size, **options))
        yield from (shares[at % count][at // count] for at in range(len(round_)))
