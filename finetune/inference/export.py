"""One file that takes decoded pictures and gives calibrated answers, checked against `predict` before it is kept."""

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

from finetune.data.decoding import UnreadableError, decode
from finetune.data.refs import content
from finetune.errors import InputError, TrainingError, first_line
from finetune.inference.classifier import Classifier
from finetune.tasks import MULTICLASS, MULTILABEL, REGRESSION
from finetune.utils import extras, files
from finetune.utils.console import Progress, log_levels

_LEAST_AGREEMENT = 0.99
_SAME_VALUE = 0.05  # for a regression, in each target's standard deviations
# Their advice is for those who write models.
_EXPORTERS = dict.fromkeys(("torch.onnx", "torch.export", "onnxscript", "onnx_ir"), logging.ERROR)

Runner = Callable[[np.ndarray], np.ndarray]


class _Whole(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, image: Tensor) -> Tensor:
        model, pixels = self.classifier, image.permute(0, 3, 1, 2).float()
        pixels = nn.functional.interpolate(pixels, model.image_size, mode="bilinear", antialias=True).round()
        return model.answers(model((pixels - model.normalize.mean) / model.normalize.std))


def export_checked(classifier: Classifier, output: Path, images: Sequence[Any]) -> tuple[int, int, float]:
    """Write `output` only if it agrees. Returns on how many images it does, of how many, and the largest difference."""
    is_onnx = output.suffix.lower() == ".onnx"
    if is_onnx:
        extras.require("onnx", "ONNX")
    expected = [each for each in zip(images, classifier.predict(images), strict=True) if each[1].status == "ok"]
    if not expected:
        raise InputError("None of the images to check the export on can be read. Give some with --images FOLDER.")
    architecture = classifier.architecture
    metadata = {"classes": architecture.classes, "task": architecture.task, "thresholds": architecture.thresholds}
    metadata |= {"pixel_range": architecture.pixel_range}  # type: ignore[dict-item]
    texts = {key: json.dumps(value) for key, value in metadata.items() if value is not None}

    with files.atomic_write(output) as temporary:
        with warnings.catch_warnings(action="ignore"), log_levels(_EXPORTERS):
            try:
                run = (_write_onnx if is_onnx else _write_pt2)(_Whole(classifier).eval(), temporary, texts)
            except OSError:
                raise
            except Exception as error:  # the exporters have many errors of their own
                cause = first_line(error.__cause__ or error)
                raise TrainingError(f"{architecture.backbone.name} cannot be exported this way: {cause}.") from error
        own = np.array([list((each.values or each.probabilities).values()) for _, each in expected])
        exported = _answers(run, [image for image, _ in expected], classifier)
        agreed = int(_agree(classifier, own, exported).sum())
        if agreed < _LEAST_AGREEMENT * len(own):
            raise TrainingError(
                f"The exported model agrees with `predict` on only {agreed} of {len(own)} images, so it was not kept."
            )
    return agreed, len(own), float(np.abs(own - exported).max())


def _example() -> tuple[Tensor]:
    """Sides that are neither equal nor small, so that the tracer assumes nothing of them."""
    return (torch.zeros(2, 301, 403, 3, dtype=torch.uint8),)


def _write_onnx(model: _Whole, path: Path, metadata: dict[str, str]) -> Runner:
    import onnxruntime

    name = "values" if model.classifier.task is REGRESSION else "probabilities"
    shapes = {"image": {0: "batch", 1: "height", 2: "width"}}
    program = torch.onnx.export(
        model, _example(), input_names=["image"], output_names=[name], dynamic_shapes=shapes, dynamo=True, verbose=False
    )
    assert program is not None
    program.model.metadata_props.update(metadata)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the exporter's own paths
    path.write_bytes(program.model_proto.SerializeToString())
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda batch: np.asarray(session.run(None, {"image": batch})[0])


def _write_pt2(model: _Whole, path: Path, metadata: dict[str, str]) -> Runner:
    shapes = {"image": dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)}
    content = io.BytesIO()  # torch's writer aborts the process if the disk is full
    torch.export.save(torch.export.export(model, _example(), dynamic_shapes=shapes), content, extra_files=metadata)
    path.write_bytes(content.getbuffer())
    with path.open("rb") as file:
        loaded = torch.export.load(file).module()
    return lambda batch: loaded(torch.from_numpy(batch)).detach().numpy()


def _answers(run: Runner, images: Sequence[Any], classifier: Classifier) -> np.ndarray:
    """As a consumer would get them: from each picture at its own size. The first also shows that a batch can grow."""
    answers: list[np.ndarray] = []
    with Progress("Checking the export", len(images)) as progress:
        for image in images:
            try:
                picture = decode(content(image), None, classifier.architecture.pixel_range).permute(1, 2, 0).numpy()
            except UnreadableError as error:
                raise InputError(f"{image} changed during the export: {error}.") from error
            answers.append(run(np.stack([picture] * (1 if answers else 3)))[-1])
            progress.advance()
    return np.array(answers)


def _agree(classifier: Classifier, own: np.ndarray, exported: np.ndarray) -> np.ndarray:
    if classifier.task is MULTICLASS:
        return np.asarray(own.argmax(axis=1) == exported.argmax(axis=1))
    if classifier.task is MULTILABEL:
        thresholds = np.array(classifier.architecture.thresholds or 0.5)
        return np.asarray(((own >= thresholds) == (exported >= thresholds)).all(axis=1))
    assert classifier.fc.scale
    return np.asarray((np.abs(own - exported) <= _SAME_VALUE * classifier.fc.scale.deviation.numpy()).all(axis=1))
