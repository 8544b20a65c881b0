"""The steps of `finetune export --quantize`, in order."""

import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from onnx import ModelProto
from torch import Tensor

from finetune.errors import InputError
from finetune.exporting import graph, quantization
from finetune.exporting.accuracy import AccuracyChange, require_small_drop
from finetune.exporting.correction import OutputCorrection
from finetune.exporting.quantized_check import Evidence, gather_evidence, score_file
from finetune.exporting.run_images import list_images
from finetune.exporting.running import make_runner, read_input
from finetune.inference.classifier import Classifier
from finetune.inference.onnx_model import open_session
from finetune.inference.predictor import decode_batches
from finetune.utils import files
from finetune.utils.console import format_table, note
from finetune.utils.units import format_bytes, format_difference, format_metric, name_metric

DEFAULT_MAX_DROP = 0.02
# Without labels, every changed prediction counts as a loss, though about half of them change for the better.
DEFAULT_MAX_DROP_UNLABELLED = 0.1
_MAX_ERROR = 0.15  # of the outputs, as a fraction of how much they differ between images
_TIMED_TURNS = 5
_PASSES_PER_TURN = 5
_CAVEATS = {
    "fitted": "The model was fitted on these images, so it may lose more on new ones.",
    "unlabelled": "These images have no labels, so the original's predictions count as right.",
}


def export_quantized(
    model: graph.EndToEndModel, run: Path, output: Path, given: list[Any] | None, kind: str, max_drop: float | None
) -> list[str]:
    """Write an ONNX file whose backbone is in int8 or fp16, unless it loses too much. Return the lines to print.

    Args:
        model: The model of `run`.
        run: A run folder, or a bare checkpoint.
        output: The file to write.
        given: Unlabelled images to check on, in place of the run's.
        kind: int8 or fp16.
        max_drop: The most that each metric may fall. With None, it is the default.
    """
    calibration, uses_given = _read_calibration_inputs(model, run, given) if kind == "int8" else ([], False)
    evidence = gather_evidence(model.classifier, run, given)
    note(f"Converting the backbone to {kind}.")
    backbone = graph.trace_backbone(model)
    with graph.reporting_failures(model.classifier, f"converted to {kind}"):
        if kind == "int8":
            converted, method = _convert_to_int8(model, backbone, calibration)
        else:
            converted = quantization.convert_to_fp16(backbone)
            method = "fp16 is for a GPU. Most CPUs compute it in fp32, so check the file where it will run."
    if uses_given:
        method += " It was calibrated on images that it was then checked on, so it may lose more on new ones."
    original, quantized = graph.build_around(model, [backbone, converted])
    original_content = graph.serialize_onnx(original, model.describe())

    with files.atomic_write(output) as temporary:
        sizes = [len(original_content), temporary.write_bytes(graph.serialize_onnx(quantized, model.describe(kind)))]
        changes, agreement = score_file(temporary, model, run, evidence)
        _enforce_max_drop(changes, evidence, kind, max_drop)
        seconds = _measure_latencies([original_content, temporary], read_input(model, evidence.images.refs[0]))
    table = _format_comparison(kind, sizes, seconds, agreement, changes)
    return [table, *_describe_check(kind, sizes, changes, evidence), method]


@torch.no_grad()
def _read_calibration_inputs(
    model: graph.EndToEndModel, run: Path, given: list[Any] | None
) -> tuple[list[np.ndarray], bool]:
    """Return the backbone's input for some training images, or else for given ones, and whether it is the latter."""
    classifier = model.classifier
    try:
        training = list_images(run, classifier, "train", most=quantization.CALIBRATION_IMAGES)
    except InputError:  # shards are opened to find their images
        training = None
    training_images = training.refs if training else []
    given_images = (given or [])[-quantization.CALIBRATION_IMAGES :]
    for images in (training_images, given_images):
        decoded = [pixels for batch in decode_batches(classifier, iter(images), 16) for _, pixels in batch]
        readable = [pixels.permute(1, 2, 0)[None] for pixels in decoded if isinstance(pixels, Tensor)]
        # The error is measured against how much images differ, which takes at least two.
        if len(readable) >= 2 and 2 * len(readable) > len(images):
            inputs = [model.preprocessing(image).contiguous().numpy() for image in readable]
            return inputs, images is given_images
    problem = f"those of {run} cannot be read" if training else f"{run} lists none"
    raise InputError(
        f"--quantize int8 is calibrated on training images, but {problem}. Give several with --images FOLDER."
    )


def _convert_to_int8(
    model: graph.EndToEndModel, backbone: ModelProto, inputs: list[np.ndarray]
) -> tuple[ModelProto, str]:
    """Quantise as much as the backbone can bear, and correct the model's head to suit. Also say what was done."""
    exact = _compute_outputs(model, backbone, inputs)
    converted = quantization.convert_to_int8(backbone, inputs)
    outputs = _compute_outputs(model, converted, inputs)
    method = f"Weights and activations are in int8, calibrated on {len(inputs)} images. The head is in fp32."
    if not _measure_error(model.classifier, exact, outputs) <= _MAX_ERROR:  # written so that a NaN is too much
        converted = quantization.convert_weights_to_int8(backbone)
        outputs = _compute_outputs(model, converted, inputs)
        method = "This backbone's activations do not survive int8, so only its weights are. That makes it no faster."
    model.head.correction = OutputCorrection(exact, outputs)
    return converted, method


def _measure_error(model: Classifier, exact: Tensor, outputs: Tensor) -> float:
    """Return the spread of the outputs' error between images, as a fraction of the spread of the exact outputs."""
    both = model.fc.in_standard_units(torch.stack([exact, outputs]))
    if model.task.is_single_label:  # what all of an image's logits share has no effect
        both = both - both.mean(dim=2, keepdim=True)
    exact, outputs = both - both.mean(dim=1, keepdim=True)
    return float((outputs - exact).norm() / exact.norm())


@torch.no_grad()
def _compute_outputs(model: graph.EndToEndModel, backbone: ModelProto, inputs: list[np.ndarray]) -> Tensor:
    """Return the head's logits or values, with this form of the backbone."""
    session = open_session(backbone.SerializeToString())
    features = np.concatenate([session.run(None, {graph.PIXELS: pixels})[0] for pixels in inputs])
    outputs: Tensor = model.head.layers(torch.from_numpy(features))
    return outputs


def _enforce_max_drop(changes: list[AccuracyChange], evidence: Evidence, kind: str, max_drop: float | None) -> None:
    """Apply `--max_drop`, or else the default that suits the evidence."""
    is_unlabelled = evidence.method == "unlabelled"
    if is_unlabelled and changes[0].original <= 0:
        raise InputError(
            f"The {kind} file cannot be checked on {changes[0].images}, as the model's predictions for them are all "
            "alike. Give more varied ones with --images FOLDER."
        )
    advice = "Try --quantize fp16." if kind == "int8" else "Export it without --quantize."
    if evidence.method in _CAVEATS:
        advice = f"{_CAVEATS[evidence.method]}\n{advice}"
    if max_drop is None:
        default = DEFAULT_MAX_DROP_UNLABELLED if is_unlabelled else DEFAULT_MAX_DROP
        require_small_drop(changes, default, advice, allows_one_image=True)  # one image among very few says nothing
    else:
        require_small_drop(changes, max_drop, advice)


def _measure_latencies(models: list[bytes | Path], batch: np.ndarray) -> list[float]:
    """Return each model's median seconds for the batch. They take turns, so that other work slows all alike."""
    runners = [make_runner(open_session(model)) for model in models]
    seconds: list[list[float]] = [[] for _ in runners]
    for _ in range(_TIMED_TURNS):
        for run, times in zip(runners, seconds, strict=True):
            run(batch)  # the other model has pushed this one's weights out of the CPU's caches
            for _ in range(_PASSES_PER_TURN):
                started = time.perf_counter()
                run(batch)
                times.append(time.perf_counter() - started)
    return [median(times) for times in seconds]


def _format_comparison(
    kind: str, sizes: list[int], seconds: list[float], agreement: float, changes: list[AccuracyChange]
) -> str:
    rows = [
        ["size", *map(format_bytes, sizes), f"{sizes[1] / sizes[0]:.2f} of the size"],
        ["latency", *(f"{1000 * value:.1f} ms" for value in seconds), f"{seconds[0] / seconds[1]:.2f} times the speed"],
        ["agreement", "", f"{agreement:.1%}", ""],
    ]
    for change in changes:
        metric = change.metric
        values = [format_metric(metric, value) for value in (change.original, change.exported)]
        rows.append([name_metric(metric), *values, format_difference(metric, -change.drop)])
    return format_table(["", "fp32", kind, ""], rows, right=[1, 2])


def _describe_check(kind: str, sizes: list[int], changes: list[AccuracyChange], evidence: Evidence) -> list[str]:
    lines = [change.describe() for change in changes]
    if evidence.method in _CAVEATS:
        lines.append(_CAVEATS[evidence.method])
    lines.append(f"The latency is for one image in ONNX Runtime, on {torch.get_num_threads()} of this CPU's threads.")
    if evidence.images.kind == "sample":
        lines.append("This model has no images of its own. To check it on yours, add --images FOLDER.")
    if sizes[1] >= sizes[0]:
        lines.append(
            f"The {kind} file is no smaller than the fp32 one, as this backbone has too few weights to make up for "
            "what the conversion adds. For the smaller file, leave out --quantize."
        )
    return lines
