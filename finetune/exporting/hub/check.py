"""Loads a written folder with the other library, checks it against what was intended, and runs it on images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from finetune.data.decoding import decode
from finetune.errors import TrainingError, first_line
from finetune.exporting.hub.linear_head import LinearHead
from finetune.exporting.hub.plain_decoding import PlainDecoder
from finetune.exporting.hub.stock import LoadedFolder, StockModel
from finetune.utils.batching import batched
from finetune.utils.console import Progress

_PIXEL_TOLERANCE = 2.01  # in grey levels; libraries round differently after each of a resize's two passes
_OUTPUT_TOLERANCE = 0.01  # in probability, or in standard deviations of a regression's target
_BATCH_SIZE = 8  # the images are held at their own size


@torch.no_grad()
def load_checked(
    folder: Path, stock: StockModel, columns: slice | None, head: LinearHead, images: list[Image.Image]
) -> tuple[LoadedFolder, float]:
    """Return the loaded folder, and the largest difference between its predictions and the intended ones.

    The preprocessing and the model are compared separately. Each then has a tight tolerance, and an image that is
    close to a tie cannot fail the check.

    Args:
        folder: What `stock` has written.
        stock: The model that was saved.
        columns: The stock features among the run's own. If they are there, the run's own backbone is the reference.
        head: The head before it was folded.
        images: RGB images at their own sizes.
    """
    model = stock.model
    pixels = torch.stack([decode(image, stock.size) for image in images])
    resized = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in pixels]
    try:
        loaded = stock.load(folder)
        inputs = [loaded.preprocess(image) for image in images]
        actual = loaded.predict(resized)
    except Exception as error:  # each library has errors of its own
        raise _failure(stock, f"cannot run the folder ({first_line(error)})") from error

    for actual_input, expected_input in zip(inputs, model.normalize(pixels), strict=True):
        if actual_input.shape != expected_input.shape:
            raise _failure(stock, "resizes images to another size than the model was fitted at")
        if ((actual_input - expected_input) * model.normalize.std[0]).abs().max() > _PIXEL_TOLERANCE:
            raise _failure(stock, "prepares images differently from how the model was fitted")

    features = model.features(pixels)[:, columns] if columns else stock.features(pixels)
    differences = (actual - model.task.activate(head.compute_outputs(features))).abs()
    unit = head.head.scale.deviation if head.head.scale else 1.0
    if not (differences <= _OUTPUT_TOLERANCE * unit).all():
        raise _failure(stock, f"gives predictions that differ from the intended ones by {differences.max():.2g}")
    return loaded, float(differences.max())


def run_on_images(loaded: LoadedFolder, decoder: PlainDecoder, sources: Sequence[Any]) -> tuple[np.ndarray, Tensor]:
    """Return the indices of the readable images, and the outputs that a user of the other library gets for them."""
    readable: list[int] = []
    outputs = [torch.empty(0)]
    with Progress("Scoring the export", len(sources)) as progress:
        for indices in batched(np.arange(len(sources)), _BATCH_SIZE):
            opened = {index: decoder.open(sources[index]) for index in indices.tolist()}
            images = {index: image for index, image in opened.items() if image is not None}
            if images:
                readable += images.keys()
                outputs.append(loaded.compute_outputs(list(images.values())))
            progress.advance(len(indices))
    return np.array(readable, dtype=np.int64), torch.cat(outputs)


def _failure(stock: StockModel, what: str) -> TrainingError:
    return TrainingError(f"{stock.library} {what}, so nothing was written.\nUse --format onnx for this model.")
