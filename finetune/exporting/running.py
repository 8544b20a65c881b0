"""Runs a model and its exported file on the same images, the file as a consumer would."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from finetune.data.decoding import UnreadableError, decode
from finetune.data.refs import content
from finetune.errors import InputError, TrainingError
from finetune.exporting.accuracy import find_agreements
from finetune.exporting.graph import EndToEndModel, reporting_failures
from finetune.inference.classifier import Classifier
from finetune.inference.onnx_model import INPUT_NAME
from finetune.utils.console import Progress

_MIN_AGREEMENT = 0.99

# Returns a file's outputs for a uint8 batch of shape (batch, height, width, 3).
Runner = Callable[[np.ndarray], Sequence[np.ndarray]]


def make_runner(session: Any) -> Runner:
    """Return the function that runs a session of ONNX Runtime."""
    return lambda batch: session.run(None, {INPUT_NAME: batch})


def predict_readable(classifier: Classifier, images: Sequence[Any]) -> tuple[list[int], np.ndarray]:
    """Return the indices of the images that can be read, and their probabilities or values from `predict` in fp32."""
    indices = []
    rows = []
    with Progress("Running the original", len(images)) as progress:
        for index, prediction in enumerate(classifier.stream(images, engine="fp32")):
            if prediction.status == "ok":
                indices.append(index)
                rows.append(list((prediction.values or prediction.probabilities).values()))
            progress.advance()
    if not rows:
        raise InputError("None of the images to check the export on can be read. Give some with --images FOLDER.")
    return indices, np.array(rows)


def read_input(model: EndToEndModel, image: Any) -> np.ndarray:
    """Return a batch of one for the file. The image keeps its own size, unless the file's is fixed."""
    classifier = model.classifier
    size = classifier.image_size if model.fixed_size else None
    try:
        pixels = decode(content(image), size, classifier.architecture.pixel_range)
    except UnreadableError as error:
        raise InputError(f"{image} changed during the export: {error}.") from error
    return np.ascontiguousarray(pixels.permute(1, 2, 0)[None].numpy())


def run_file(run: Runner, model: EndToEndModel, images: Sequence[Any]) -> list[np.ndarray]:
    """Return each of the file's outputs, with a row for each image. They must be finite."""
    rows = []
    with Progress("Checking the export", len(images)) as progress:
        for index, image in enumerate(images):
            # The first image is repeated, to check that the batch size is dynamic.
            batch = read_input(model, image).repeat(3 if index == 0 else 1, axis=0)
            with reporting_failures(model.classifier):
                outputs = run(batch)
            # A row of NaNs would pass for the first class, or for an image without labels.
            if not all(np.isfinite(output).all() for output in outputs):
                raise TrainingError("The exported model gives NaN or infinity for some images, so it was not kept.")
            rows.append([output[-1] for output in outputs])
            progress.advance()
    return [np.array(output) for output in zip(*rows, strict=True)]


def require_agreement(classifier: Classifier, expected: np.ndarray, actual: np.ndarray) -> int:
    """Return for how many images two sets of outputs give the same prediction, which must be nearly all."""
    agreed_count = int(find_agreements(classifier, expected, actual).sum())
    if agreed_count < _MIN_AGREEMENT * len(expected):
        raise TrainingError(
            f"The exported model agrees with `predict` on only {agreed_count} of {len(expected)} images, "
            "so it was not kept."
        )
    return agreed_count
