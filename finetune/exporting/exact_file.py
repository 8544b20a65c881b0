"""Exports a model in fp32, as one ONNX or torch.export file. The file is kept only if it agrees with `predict`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune.exporting import graph
from finetune.exporting.run_images import list_images, list_sample_images
from finetune.exporting.running import Runner, make_runner, predict_readable, require_agreement, run_file
from finetune.inference.onnx_model import open_session
from finetune.utils import files

MOST_CHECKED = 200


def export_exact(model: graph.EndToEndModel, run: Path, output: Path, given: list[Any] | None) -> list[str]:
    """Write `output`, whose suffix gives the format, and return the lines to print.

    `run` is the model's run folder or checkpoint, and `given` are images to check on in place of the run's.
    """
    classifier = model.classifier
    images, kind = (given[:MOST_CHECKED], "given") if given is not None else _find_images(model, run)
    readable, expected = predict_readable(classifier, images)

    write = _write_onnx if output.suffix.lower() == ".onnx" else _write_pt2
    with files.atomic_write(output) as temporary:
        (actual,) = run_file(write(model, temporary), model, [images[index] for index in readable])
        agreed_count = require_agreement(classifier, expected, actual)

    count = len(readable)
    lines = [
        f"It agrees with `predict` on {agreed_count} of {count} {kind} images ({agreed_count / count:.1%}). "
        f"The largest difference in an output is {np.abs(expected - actual).max():.2g}."
    ]
    if kind == "sample":
        lines.append("This model lists no images of its own. To check it on yours, add --images FOLDER.")
    return lines


def _find_images(model: graph.EndToEndModel, run: Path) -> tuple[list[Any], str]:
    """Return the run's own images and what they are. A model that lists none is checked on the demo's."""
    for split in ("val", "train"):
        listed = list_images(run, model.classifier, split, most=MOST_CHECKED)
        if listed:
            return list(listed.refs), listed.kind
    return list_sample_images(model.classifier.image_size), "sample"


def _write_onnx(model: graph.EndToEndModel, path: Path) -> Runner:
    path.write_bytes(graph.serialize_onnx(graph.trace_onnx(model), model.describe()))
    with graph.reporting_failures(model.classifier):
        return make_runner(open_session(path))


def _write_pt2(model: graph.EndToEndModel, path: Path) -> Runner:
    path.write_bytes(graph.serialize_pt2(model))
    with graph.reporting_failures(model.classifier), path.open("rb") as file:
        loaded = torch.export.load(file).module()
    return lambda batch: [loaded(torch.from_numpy(batch)).detach().numpy()]
