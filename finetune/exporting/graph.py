"""Traces a model, with its preprocessing and its activation, into an ONNX graph or a torch.export program."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.errors import TrainingError, first_line
from finetune.exporting.attention import PlainAttention, has_plain_attention
from finetune.inference.classifier import Classifier
from finetune.inference.onnx_model import INPUT_NAME, FileMetadata
from finetune.utils.console import log_levels

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET = 20
# The names of the tensors between the stages.
PIXELS = "normalized_pixels"
FEATURES = "features"

# These warnings are advice for the authors of models, which a user cannot act on. The quantiser logs to the root.
_LOG_LEVELS = dict.fromkeys(("", "torch.onnx", "torch.export", "onnxscript", "onnx_ir"), logging.ERROR)


class _Preprocessing(nn.Module):
    """Turns a uint8 batch with its channels last into the backbone's input."""

    def __init__(self, classifier: Classifier, fixed_size: bool) -> None:
        super().__init__()
        self.normalize = classifier.normalize
        self.size = None if fixed_size else classifier.image_size
        self.keeps_uint8 = classifier.has_custom_forward  # a user's own `forward` gets what it got in training

    def forward(self, image: Tensor) -> Tensor:
        pixels = image.permute(0, 3, 1, 2).float()
        if self.size:
            pixels = functional.interpolate(pixels, self.size, mode="bilinear", antialias=True)
            pixels = pixels.round()
        if self.keeps_uint8:
            return pixels.to(torch.uint8)
        return (pixels - self.normalize.mean) / self.normalize.std


class _Backbone(nn.Module):
    """Computes the pooled features. A user's own `forward` cannot be divided, so all of it counts as the backbone."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier
        self.has_plain_attention = has_plain_attention(classifier)

    def forward(self, pixels: Tensor) -> Tensor:
        model = self.classifier
        with PlainAttention() if self.has_plain_attention else nullcontext():
            return model(pixels) if model.has_custom_forward else model.features(pixels)


class _Head(nn.Module):
    """Turns the backbone's output into calibrated probabilities, or a regression's values."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.layers = nn.Identity() if classifier.has_custom_forward else classifier.fc
        self.activate = classifier.probabilities
        self.correction: nn.Module = nn.Identity()  # of the logits, for a quantised backbone's error

    def forward(self, features: Tensor) -> Tensor:
        return self.activate(self.correction(self.layers(features)))


class EndToEndModel(nn.Module):
    """What is exported. Its three stages can be traced one by one, so that the backbone alone can be quantised."""

    def __init__(self, classifier: Classifier, fixed_size: bool) -> None:
        super().__init__()
        self.classifier = classifier
        self.fixed_size = fixed_size
        self.preprocessing = _Preprocessing(classifier, fixed_size)
        self.backbone = _Backbone(classifier)
        self.head = _Head(classifier)
        self.eval()

    def forward(self, image: Tensor) -> Tensor:
        pixels = self.preprocessing(image)
        outputs: Tensor = self.head(self.backbone(pixels))
        return outputs

    def make_example(self) -> Tensor:
        """Return a batch whose free dimensions are neither equal nor small, so that the tracer assumes nothing."""
        size = self.classifier.image_size if self.fixed_size else (301, 403)
        return torch.zeros(2, *size, 3, dtype=torch.uint8)

    @property
    def free_dimensions(self) -> tuple[str, ...]:
        """The names of the input's leading dimensions, which may have any size."""
        return ("batch",) if self.fixed_size else ("batch", "height", "width")

    def describe(self, quantization: str | None = None) -> FileMetadata:
        """Return the metadata of a file."""
        architecture = self.classifier.architecture
        height, width = self.classifier.image_size
        preprocessing = {
            "input": {"dtype": "uint8", "layout": "NHWC", "channels": "RGB"},
            "resize": {"height": height, "width": width, "interpolation": "bilinear", "antialias": True, "crop": False},
            "resized_in_graph": not self.fixed_size,
            "normalized_in_graph": True,
        }
        return FileMetadata(
            classes=architecture.classes,
            task=architecture.task,
            thresholds=architecture.thresholds,
            pixel_range=architecture.pixel_range,
            target_offsets=architecture.target_offsets,
            image_size=(height, width),
            preprocessing=preprocessing,
            quantization=quantization,
        )


@contextmanager
def reporting_failures(classifier: Classifier, action: str = "exported this way") -> Iterator[None]:
    """Keep the exporters quiet inside the block, and turn any of their many errors into a short one."""
    with warnings.catch_warnings(action="ignore"), log_levels(_LOG_LEVELS):
        try:
            yield
        except OSError:
            raise
        except Exception as error:
            cause = first_line(error.__cause__ or error)
            raise TrainingError(f"{classifier.architecture.backbone.name} cannot be {action}: {cause}.") from error


def trace_onnx(model: EndToEndModel) -> "ModelProto":
    """Return the graph of the whole model."""
    output_name = model.classifier.task.export_output_name
    with reporting_failures(model.classifier):
        return _trace(model, model.make_example(), INPUT_NAME, output_name, model.free_dimensions)


def trace_backbone(model: EndToEndModel) -> "ModelProto":
    """Return the graph from `PIXELS` to `FEATURES`."""
    with reporting_failures(model.classifier):
        return _trace(model.backbone, model.preprocessing(model.make_example()), PIXELS, FEATURES)


def build_around(model: EndToEndModel, backbones: list["ModelProto"]) -> list["ModelProto"]:
    """Return the graph of the whole model around each of these forms of what `trace_backbone` returned."""
    from onnx import compose

    image = model.make_example()
    with torch.no_grad():
        features = model.backbone(model.preprocessing(image))
    output_name = model.classifier.task.export_output_name
    with reporting_failures(model.classifier):
        front = _trace(model.preprocessing, image, INPUT_NAME, PIXELS, model.free_dimensions)
        back = _trace(model.head, features, FEATURES, output_name)
        # Each trace numbers its tensors from the start, so the names must be set apart.
        front = compose.add_prefix(front, "preprocessing/", rename_inputs=False)
        back = compose.add_prefix(back, "head/", rename_outputs=False)
        graphs = []
        for backbone in backbones:
            # The fp16 converter and the quantiser may declare operator sets that they do not use.
            _copy_operator_sets(front, backbone)
            joined = compose.merge_models(front, backbone, [(f"preprocessing/{PIXELS}", PIXELS)], name="main")
            whole = compose.merge_models(joined, back, [(FEATURES, f"head/{FEATURES}")], name="main")
            _copy_operator_sets(front, whole)  # older versions of onnx list them once for each part
            graphs.append(whole)
    return graphs


def _copy_operator_sets(source: "ModelProto", target: "ModelProto") -> None:
    del target.opset_import[:]
    target.opset_import.extend(source.opset_import)


def _trace(
    module: nn.Module, example: Tensor, input_name: str, output_name: str, free_dimensions: tuple[str, ...] = ("batch",)
) -> "ModelProto":
    program = torch.onnx.export(
        module,
        (example,),
        input_names=[input_name],
        output_names=[output_name],
        dynamic_shapes=(dict(enumerate(free_dimensions)),),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces, with paths on the exporting computer
    graph: ModelProto = program.model_proto
    return graph


def serialize_onnx(graph: "ModelProto", metadata: FileMetadata) -> bytes:
    """Return the content of an ONNX file."""
    from onnx import helper

    helper.set_model_props(graph, metadata.to_strings())
    return bytes(graph.SerializeToString())


def serialize_pt2(model: EndToEndModel) -> bytes:
    """Return the content of a torch.export file."""
    buffer = io.BytesIO()  # torch's own file writer aborts the process if the disk is full
    dynamic_shapes = {INPUT_NAME: dict.fromkeys(range(len(model.free_dimensions)), torch.export.Dim.DYNAMIC)}
    with reporting_failures(model.classifier):
        program = torch.export.export(model, (model.make_example(),), dynamic_shapes=dynamic_shapes)
        torch.export.save(program, buffer, extra_files=model.describe().to_strings())
    return buffer.getvalue()
