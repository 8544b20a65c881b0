"""Prepares a backbone's weights, still in fp32, so that quantising them loses less. `inputs` are batches of one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from finetune.exporting.graph import PIXELS
from finetune.inference.onnx_model import open_session

TOP_LEVEL = 64  # of ONNX Runtime's 7-bit weights, whose levels are symmetric about zero
_SMOOTHING_FLOOR = 0.2  # as a fraction of the mean, so that a channel which is idle in calibration is not blown up
_TINY = 1e-12


def smooth_linear_layers(model: ModelProto, layers: list[NodeProto], inputs: Sequence[np.ndarray]) -> None:
    """Move half of each input channel's size into the weights, as in SmoothQuant (Xiao et al., 2023).

    A few channels of a transformer are far larger than the others, and would use up the 256 levels. In exact arithmetic
    the graph's result stays the same.
    """
    readers = defaultdict(list)  # attention's query, key and value read one tensor
    for layer in layers:
        readers[layer.input[0]].append(layer)
    largest: dict[str, np.ndarray] = {}
    for name, tensor in _observe(model, list(readers), inputs):
        sizes = np.abs(tensor).reshape(-1, tensor.shape[-1]).max(axis=0)
        largest[name] = np.maximum(largest.get(name, 0), sizes)

    graph = model.graph
    weights = _read_weights(model)
    for name, input_sizes in largest.items():
        matrices = [weights[layer.input[1]] for layer in readers[name]]
        joined = np.concatenate(matrices, axis=1)
        joined = joined / (np.abs(joined).max(axis=0) + _TINY)  # each output channel gets a scale of its own
        weight_sizes = np.sqrt(np.square(joined).mean(axis=1))
        factors = np.sqrt(_apply_floor(input_sizes) / _apply_floor(weight_sizes)).astype(np.float32)

        smoothed = f"{name}_smoothed"
        graph.initializer.append(numpy_helper.from_array(1 / factors, f"{smoothed}_by"))
        position = next(index for index, node in enumerate(graph.node) if node.name == readers[name][0].name)
        graph.node.insert(position, helper.make_node("Mul", [name, f"{smoothed}_by"], [smoothed], smoothed))
        for layer, matrix in zip(readers[name], matrices, strict=True):
            layer.input[0] = smoothed
            _replace_weight(model, layer, 1, matrix * factors[:, None])


def round_convolutions(model: ModelProto, layers: list[NodeProto], inputs: Sequence[np.ndarray]) -> None:
    """Put the weights on the quantiser's levels, and add the mean error that this causes back to the biases.

    The second step is the bias correction of Nagel et al. (2019).
    """
    means: dict[str, np.ndarray] = {}
    for name, tensor in _observe(model, list({layer.input[0] for layer in layers}), inputs):
        channel_means = tensor.reshape(tensor.shape[1], -1).mean(axis=1)
        means[name] = means.get(name, 0) + channel_means / len(inputs)

    weights = _read_weights(model)
    for layer in layers:
        weight = weights[layer.input[1]]
        rounded = round_kernels(weight)
        _replace_weight(model, layer, 1, rounded)
        bias = weights.get(layer.input[2]) if len(layer.input) > 2 else None
        if bias is not None:
            errors = (weight - rounded).reshape(*weight.shape[:2], -1).sum(axis=2)
            means_by_group = means[layer.input[0]].reshape(-1, weight.shape[1])
            means_by_output = means_by_group.repeat(len(weight) // len(means_by_group), axis=0)
            _replace_weight(model, layer, 2, bias + (errors * means_by_output).sum(axis=1))


def round_kernels(weight: np.ndarray) -> np.ndarray:
    """Round a convolution's weights so that the errors within each kernel cancel, as in SQuant (Guo et al., 2022).

    Neighbouring pixels are much alike, so the sum of a kernel matters more than any one of its weights.
    """
    kernels = weight.reshape(*weight.shape[:2], -1)
    steps = np.abs(kernels).max(axis=(1, 2), keepdims=True) / TOP_LEVEL + _TINY
    levels = np.round(kernels / steps)
    errors = kernels / steps - levels
    missing = np.round(errors.sum(axis=2, keepdims=True))
    direction = np.sign(missing)
    # The weights that were nearest to being rounded the other way make up for what is missing.
    places = np.argsort(np.argsort(-errors * direction, axis=2), axis=2)
    levels += direction * (places < np.abs(missing))
    return np.asarray(levels * steps).reshape(weight.shape)


def _observe(model: ModelProto, names: list[str], inputs: Sequence[np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each of these tensors for each input, with its name."""
    if not names:
        return
    probed = ModelProto()
    probed.CopyFrom(model)
    del probed.graph.output[:]
    probed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    session = open_session(probed.SerializeToString())
    for pixels in inputs:
        yield from zip(names, session.run(names, {PIXELS: pixels}), strict=True)


def _read_weights(model: ModelProto) -> dict[str, np.ndarray]:
    return {weight.name: numpy_helper.to_array(weight) for weight in model.graph.initializer}


def _replace_weight(model: ModelProto, layer: NodeProto, position: int, values: np.ndarray) -> None:
    """Give a layer a tensor of its own, as the exporter stores equal ones once."""
    layer.input[position] = f"{layer.name}_input_{position}"
    model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), layer.input[position]))


def _apply_floor(sizes: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(sizes, _SMOOTHING_FLOOR * sizes.mean() + _TINY))
