"""Exports a model as one ONNX or torch.export file that maps decoded images to calibrated predictions.

The file is checked against `predict` on real images, and is kept only if the two agree.
"""

import io
import json
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.data.decoding import UnreadableError, decode
from finetune.data.refs import content
from finetune.errors import InputError, TrainingError, first_line
from finetune.inference.classifier import Classifier
from finetune.model.network import Architecture
from finetune.utils import extras, files
from finetune.utils.console import Progress, log_levels

_MIN_AGREEMENT = 0.99
# The exporters' warnings are advice for the authors of models, which a user cannot act on.
_EXPORTER_LOG_LEVELS = dict.fromkeys(("torch.onnx", "torch.export", "onnxscript", "onnx_ir"), logging.ERROR)

# Runs an exported file on a uint8 batch of shape (batch, height, width, 3).
Runner = Callable[[np.ndarray], np.ndarray]


class _EndToEndModel(nn.Module):
    """The graph that is exported: resizing, normalisation, the network, and the calibrated activation."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, image: Tensor) -> Tensor:
        model = self.classifier
        pixels = image.permute(0, 3, 1, 2).float()
        pixels = functional.interpolate(pixels, model.image_size, mode="bilinear", antialias=True)
        pixels = pixels.round()
        if model.has_custom_forward:
            inputs = pixels.to(torch.uint8)  # a user's own `forward` gets what it got in training
        else:
            inputs = (pixels - model.normalize.mean) / model.normalize.std
        return model.probabilities(model(inputs))


def export_checked(classifier: Classifier, output: Path, images: Sequence[Any]) -> tuple[int, int, float]:
    """Export the model to `output`, whose suffix gives the format, unless it disagrees with `predict` on `images`.

    Returns:
        The number of images on which the two agree, the number checked, and the largest difference in any output.
    """
    is_onnx = output.suffix.lower() == ".onnx"
    if is_onnx:
        extras.require("onnx", "ONNX")
    readable_images, expected = _predict_readable(classifier, images)
    image_count = len(readable_images)

    with files.atomic_write(output) as temporary:
        run_export = _write_export(classifier, temporary, is_onnx)
        actual = _predict_with_export(run_export, readable_images, classifier.architecture)
        agreed_count = _count_agreements(classifier, expected, actual)
        if agreed_count < _MIN_AGREEMENT * image_count:
            raise TrainingError(
                f"The exported model agrees with `predict` on only {agreed_count} of {image_count} images, "
                "so it was not kept."
            )
    largest_difference = float(np.abs(expected - actual).max())
    return agreed_count, image_count, largest_difference


def _predict_readable(classifier: Classifier, images: Sequence[Any]) -> tuple[list[Any], np.ndarray]:
    """Return the images that can be read, and the probabilities or values that `predict` gives for them."""
    readable_images = []
    rows = []
    for image, prediction in zip(images, classifier.predict(images, engine="fp32"), strict=True):
        if prediction.status == "ok":
            outputs = prediction.values or prediction.probabilities
            readable_images.append(image)
            rows.append(list(outputs.values()))
    if not rows:
        raise InputError("None of the images to check the export on can be read. Give some with --images FOLDER.")
    return readable_images, np.array(rows)


def _write_export(classifier: Classifier, path: Path, is_onnx: bool) -> Runner:
    """Write the file, and return a function that runs it as it was written."""
    model = _EndToEndModel(classifier).eval()
    metadata = _build_metadata(classifier.architecture)
    write = _write_onnx if is_onnx else _write_pt2
    with warnings.catch_warnings(action="ignore"), log_levels(_EXPORTER_LOG_LEVELS):
        try:
            return write(model, path, metadata)
        except OSError:
            raise
        except Exception as error:  # the exporters have many errors of their own
            backbone = classifier.architecture.backbone.name
            cause = first_line(error.__cause__ or error)
            raise TrainingError(f"{backbone} cannot be exported this way: {cause}.") from error


def _build_metadata(architecture: Architecture) -> dict[str, str]:
    """Return what a consumer needs to prepare images and read the outputs, with each value as JSON."""
    metadata = {
        "classes": architecture.classes,
        "task": architecture.task,
        "thresholds": architecture.thresholds,
        "pixel_range": architecture.pixel_range,
    }
    return {key: json.dumps(value) for key, value in metadata.items() if value is not None}


def _make_example_inputs() -> tuple[Tensor]:
    """Return a batch whose dimensions are neither equal nor small, so that the tracer assumes nothing about them."""
    return (torch.zeros(2, 301, 403, 3, dtype=torch.uint8),)


def _write_onnx(model: _EndToEndModel, path: Path, metadata: dict[str, str]) -> Runner:
    import onnxruntime

    program = torch.onnx.export(
        model,
        _make_example_inputs(),
        input_names=["image"],
        output_names=[model.classifier.task.export_output_name],
        dynamic_shapes={"image": {0: "batch", 1: "height", 2: "width"}},
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    program.model.metadata_props.update(metadata)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces, with paths on the exporting computer
    path.write_bytes(program.model_proto.SerializeToString())
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(batch: np.ndarray) -> np.ndarray:
        outputs = session.run(None, {"image": batch})
        return np.asarray(outputs[0])

    return run


def _write_pt2(model: _EndToEndModel, path: Path, metadata: dict[str, str]) -> Runner:
    dynamic = torch.export.Dim.DYNAMIC
    dynamic_shapes = {"image": {0: dynamic, 1: dynamic, 2: dynamic}}
    program = torch.export.export(model, _make_example_inputs(), dynamic_shapes=dynamic_shapes)
    buffer = io.BytesIO()  # torch's own file writer aborts the process if the disk is full
    torch.export.save(program, buffer, extra_files=metadata)
    path.write_bytes(buffer.getbuffer())
    with path.open("rb") as file:
        loaded = torch.export.load(file).module()

    def run(batch: np.ndarray) -> np.ndarray:
        outputs: Tensor = loaded(torch.from_numpy(batch))
        return outputs.detach().numpy()

    return run


def _predict_with_export(run_export: Runner, images: Sequence[Any], architecture: Architecture) -> np.ndarray:
    """Run the exported file as a consumer would, on each image at its original size."""
    rows = []
    with Progress("Checking the export", len(images)) as progress:
        for index, image in enumerate(images):
            try:
                pixels = decode(content(image), None, architecture.pixel_range)
            except UnreadableError as error:
                raise InputError(f"{image} changed during the export: {error}.") from error
            # The first image is repeated, to check that the batch size is dynamic too.
            batch_size = 3 if index == 0 else 1
            channels_last = pixels.permute(1, 2, 0).numpy()
            outputs = run_export(np.stack([channels_last] * batch_size))
            rows.append(outputs[-1])
            progress.advance()
    return np.array(rows)


def _count_agreements(classifier: Classifier, expected: np.ndarray, actual: np.ndarray) -> int:
    """Count the images for which both sets of outputs amount to the same prediction."""
    target_std = None
    if classifier.fc.scale is not None:
        target_std = classifier.fc.scale.deviation.numpy()
    thresholds = classifier.architecture.thresholds
    agrees = classifier.task.predictions_agree(expected, actual, thresholds, target_std)
    return int(agrees.sum())
