"""Predicting on several ranks, with the results in the order that a single process would give."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torch import distributed as dist

from finetune.errors import InputError, first_line
from finetune.inference.image_inputs import each_image
from finetune.inference.predictor import Prediction, Predictor
from finetune.utils import distributed, launcher

_BATCHES_PER_GATHER = 16  # how many batches a rank predicts before the ranks exchange their results


@contextmanager
def joining_any_ranks() -> Iterator[None]:
    """Join the other processes inside the block if a launcher such as torchrun started several. Else do nothing."""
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


def shared_stream(classifier: Predictor, images: Any, batch_size: int, **options: Any) -> Iterator[Prediction]:
    """Yield the predictions for all images on every rank, while the ranks divide the work between them."""
    world_size = distributed.world_size()
    if world_size == 1:
        yield from classifier.stream(images, batch_size, **options)
        return
    rank = distributed.rank()
    remaining = each_image(images)
    chunk_size = max(1, batch_size) * _BATCHES_PER_GATHER * world_size
    while chunk := list(islice(remaining, chunk_size)):
        own_predictions = classifier.predict(chunk[rank::world_size], batch_size, **options)
        predictions_by_rank = distributed.all_gather(own_predictions)
        for index in range(len(chunk)):
            local_index, owner = divmod(index, world_size)
            yield predictions_by_rank[owner][local_index]
