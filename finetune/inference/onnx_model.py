"""Runs an ONNX file that `finetune export` wrote, in ONNX Runtime on the CPU."""

import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.data.decoding import PixelRange, Size
from finetune.errors import InputError, first_line
from finetune.inference.predictor import Forward, Predictor
from finetune.tasks import TASKS, Task
from finetune.utils import extras

INPUT_NAME = "image"
_ERRORS_ONLY = 3  # ONNX Runtime's severity level


@dataclass
class FileMetadata:
    """What a consumer needs to prepare images and read the outputs. A file stores each value that it has as JSON.

    Attributes:
        image_size: The height and width at which the network works. Files of the first release do not say.
        preprocessing: How an image gets from a file to the graph's input, for a consumer to follow.
        quantization: int8 or fp16, unless the file is in fp32.
    """

    classes: list[str]
    task: str
    thresholds: list[float] | None = None
    pixel_range: PixelRange | None = None
    target_offsets: list[float] | None = None
    image_size: Size | None = None
    preprocessing: dict[str, Any] | None = None
    quantization: str | None = None

    def to_strings(self) -> dict[str, str]:
        """Return the entries to store."""
        return {key: json.dumps(value) for key, value in asdict(self).items() if value is not None}

    @classmethod
    def from_strings(cls, stored: dict[str, str]) -> "FileMetadata":
        """Read what `to_strings` returned. Entries that other tools have added are left alone."""
        return cls(**{field.name: json.loads(stored[field.name]) for field in fields(cls) if field.name in stored})


def import_onnxruntime() -> Any:
    """Import ONNX Runtime, which unless told otherwise reports every session to its makers."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def open_session(model: Path | bytes) -> Any:
    """Open a file, or a serialised graph, with as many threads as torch uses."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _ERRORS_ONLY
    # Threads that spin while they wait for the next batch would take the cores from those that decode it.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def refuse_fp32_if_quantized(model: Predictor, engine: str) -> None:
    """Refuse the engine fp32 for an int8 or fp16 file, which cannot give exact probabilities."""
    if engine != "fp32" or not isinstance(model.architecture, FileMetadata):
        return
    if quantization := model.architecture.quantization:
        raise InputError(f"The engine cannot be fp32, as the model is in {quantization}. Leave it out, or use the run.")


class OnnxModel(Predictor):
    """An exported file, which predicts as a `Classifier` does."""

    architecture: FileMetadata

    def __init__(self, path: Path) -> None:
        extras.require("onnx", "Running an ONNX file")
        if not path.is_file():
            raise InputError(f"{path} does not exist. Give the file that `finetune export` wrote.")
        try:
            self._session = open_session(path)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            raise InputError(f"{path} is damaged, or is not an ONNX file: {first_line(error)}.") from error
        try:
            self.architecture = FileMetadata.from_strings(self._session.get_modelmeta().custom_metadata_map)
            self._task = TASKS[self.architecture.task]
        except (TypeError, ValueError, KeyError) as error:
            raise InputError(
                f"{path} does not name its classes and its task. Give a file that `finetune export` wrote."
            ) from error

    @property
    def classes(self) -> list[str]:
        return self.architecture.classes

    @property
    def task(self) -> Task:
        return self._task

    @property
    def image_size(self) -> Size | None:
        return self.architecture.image_size

    def _make_forward(self, tta: bool, unknown: bool, may_speed_up: bool) -> Forward:
        if tta or unknown:
            option = "tta" if tta else "unknown"
            raise InputError(f"An ONNX file cannot do `{option}`. Give the run that it was exported from.")
        return self._predict_batch

    def _predict_batch(self, images: list[Tensor]) -> list[tuple[list[float], bool]]:
        # One image at a time is as fast on a CPU, and lets the images of a first-release file differ in size.
        results = []
        for pixels in images:
            batch = np.ascontiguousarray(pixels.permute(1, 2, 0)[None].numpy())
            outputs = self._session.run(None, {INPUT_NAME: batch})[0]
            results.append((outputs[0].tolist(), False))
        return results
