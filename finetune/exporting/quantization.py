"""Converts the graph from `trace_backbone` to int8 or fp16, with ONNX Runtime's tools.

Preprocessing and the head stay in fp32. They are a small part of the file, and a linear probe's weights cancel each
other to more digits than either type has.

int8 is static: each tensor's range is measured once, on training images. Dynamic quantisation would take the range from
the whole batch, so an image's result would depend on the others. It was also no more accurate, and no faster.
"""

import copy
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from finetune.exporting.graph import PIXELS
from finetune.exporting.int8_weights import equalize_convolutions, round_convolutions, smooth_linear_layers
from finetune.inference.onnx_model import import_onnxruntime

CALIBRATION_IMAGES = 64
# The operators between two convolutions are quantised with them, so that the tensors can stay in int8 all the way.
_CONVOLUTIONAL_OPERATORS = ("Conv", "Gemm", "Add", "Relu", "Clip", "MaxPool")
_FEW_WEIGHTS = 0.1  # convolutions with a smaller share of the weights, such as a transformer's stem, stay in fp32
# A dead channel's weights are nearly 0. On their own scale, its bias would fill the 32-bit sum, which could overflow.
_SMALLEST_RANGE = 1e-4


def convert_to_fp16(original: ModelProto) -> ModelProto:
    """Return a copy with fp16 weights and activations."""
    import_onnxruntime()
    from onnxruntime.quantization.onnx_model import ONNXModel
    from onnxruntime.transformers.float16 import convert_float_to_float16

    converted = ONNXModel(convert_float_to_float16(copy.deepcopy(original), keep_io_types=True))
    converted.topological_sort()  # the casts were added at the end
    model: ModelProto = converted.model
    return model


def convert_to_int8(original: ModelProto, images: Sequence[np.ndarray]) -> ModelProto:
    """Return a quantised copy. `images` are the backbone's inputs, in batches of one, to calibrate on."""
    import_onnxruntime()
    from onnxruntime import quantization

    model = copy.deepcopy(original)
    nodes = _choose_nodes(model)
    # Given an empty list, the quantiser would choose for itself.
    if not any(node.op_type in ("Conv", "Gemm", "MatMul") for node in nodes):
        raise ValueError("it has no convolution or linear layer with stored weights")
    if any(node.op_type == "Conv" for node in nodes):
        equalize_convolutions(model, images)
    smooth_linear_layers(model, [node for node in nodes if node.op_type == "MatMul"], images)
    round_convolutions(model, [node for node in nodes if node.op_type == "Conv"], images)
    _drop_unused_weights(model)

    class Reader(quantization.CalibrationDataReader):
        feeds = ({PIXELS: image} for image in images)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantization.quantize_static(
            model,
            path,
            Reader(),
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            # Weights of 8 bits overflow on an x86 CPU without VNNI. The file must be right wherever it is run.
            reduce_range=True,
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"], "MinimumRealRange": _SMALLEST_RANGE},
        )
        model = onnx.load(path)
    _quantize_only_after_max_pooling(model)
    return model


def _quantize_only_after_max_pooling(model: ModelProto) -> None:
    """Remove the rounding before a max pool where the same rounding follows it, which changes no result.

    With both, and a free batch size, OpenVINO 2026.5 gives a ResNet's stem wrong outputs. ONNX Runtime is as fast
    either way.
    """
    nodes = model.graph.node
    producers = {name: node for node in nodes for name in node.output}
    reader_counts = Counter(name for node in nodes for name in node.input)
    for after in [node for node in nodes if node.op_type == "QuantizeLinear"]:
        pool = producers.get(after.input[0])
        if pool is None or pool.op_type != "MaxPool" or reader_counts[pool.output[0]] > 1:
            continue
        expand = producers.get(pool.input[0])
        if expand and expand.op_type == "DequantizeLinear" and expand.input[1:] == after.input[1:]:
            before = producers[expand.input[0]]
            if reader_counts[before.output[0]] == reader_counts[expand.output[0]] == 1:
                pool.input[0] = before.input[0]
                nodes.remove(expand)
                nodes.remove(before)


def convert_weights_to_int8(original: ModelProto) -> ModelProto:
    """Return a copy that stores its weights in int8 and computes in fp32. A runtime expands them once, as it loads."""
    model = copy.deepcopy(original)
    graph = model.graph
    weights = {weight.name: weight for weight in graph.initializer if weight.data_type == TensorProto.FLOAT}
    layers = {node.input[1]: node.op_type for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")}
    for name in sorted(layers.keys() & weights.keys()):
        values = numpy_helper.to_array(weights[name])
        summed_axes = (0,) if layers[name] == "MatMul" else tuple(range(1, values.ndim))
        scales = np.abs(values).max(axis=summed_axes, keepdims=True) / 127 + np.finfo(np.float32).tiny
        levels = np.round(values / scales).astype(np.int8)
        weights[name].CopyFrom(numpy_helper.from_array(levels, f"{name}_levels"))
        graph.initializer.append(numpy_helper.from_array(scales, f"{name}_scales"))
        # ONNX Runtime would compute a DequantizeLinear again for every batch.
        graph.node.insert(0, helper.make_node("Cast", [f"{name}_levels"], [f"{name}_cast"], to=TensorProto.FLOAT))
        graph.node.insert(1, helper.make_node("Mul", [f"{name}_cast", f"{name}_scales"], [name]))
    return model


def _drop_unused_weights(model: ModelProto) -> None:
    used = {name for node in model.graph.node for name in node.input}
    for index in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[index].name not in used:
            del model.graph.initializer[index]


def _choose_nodes(model: ModelProto) -> list[NodeProto]:
    """List the linear layers and, if they have many weights, the convolutions. Attention itself stays in fp32."""
    sizes = {weight.name: int(np.prod(weight.dims)) for weight in model.graph.initializer}
    matrices = {weight.name for weight in model.graph.initializer if len(weight.dims) == 2}
    # A convolution whose weights are computed, as by weight standardisation, is left out.
    backbone = [node for node in model.graph.node if node.op_type != "Conv" or node.input[1] in sizes]
    linear = [node for node in backbone if node.op_type == "MatMul" and node.input[1] in matrices]
    convolutions = [node for node in backbone if node.op_type in ("Conv", "Gemm")]

    def count_weights(nodes: list[NodeProto]) -> int:
        return sum(sizes.get(node.input[1], 0) for node in nodes)

    if count_weights(convolutions) < _FEW_WEIGHTS * count_weights(linear + convolutions):
        return linear
    return linear + [node for node in backbone if node.op_type in _CONVOLUTIONAL_OPERATORS]
