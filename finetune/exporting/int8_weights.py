"""Prepares a backbone's weights, still in fp32, so that quantising them loses less. `inputs` are batches of one."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from finetune.exporting.graph import PIXELS
from finetune.inference.onnx_model import open_session

TOP_LEVEL = 64  # of ONNX Runtime's 7-bit weights, whose levels are symmetric about zero
_SMOOTHING_FLOOR = 0.2  # as a fraction of the mean, so that a channel which is idle in calibration is not blown up
_SCALE_PRESERVING = ("Relu", "MaxPool", "Add")
_TINY = 1e-12


def smooth_linear_layers(model: ModelProto, layers: list[NodeProto], inputs: Sequence[np.ndarray]) -> None:
    """Move half of each input channel's size into the weights, as in SmoothQuant (Xiao et al., 2023).

    A few channels of a transformer are far larger than the others, and would use up the 256 levels. In exact arithmetic
    the graph's result stays the same.
    """
    readers = defaultdict(list)  # attention's query, key and value read one tensor
    for layer in layers:
        readers[layer.input[0]].append(layer)
    largest = _measure_channels(model, list(readers), inputs, axis=-1)

    for name, input_sizes in largest.items():
        matrices = [_read_weight(model, layer.input[1]) for layer in readers[name]]
        joined = np.concatenate(matrices, axis=1)
        joined = joined / (np.abs(joined).max(axis=0) + _TINY)  # each output channel gets a scale of its own
        weight_sizes = np.sqrt(np.square(joined).mean(axis=1))
        factors = np.sqrt(_apply_floor(input_sizes) / _apply_floor(weight_sizes)).astype(np.float32)

        _scale_input(model, readers[name], name, 1 / factors)
        for layer, matrix in zip(readers[name], matrices, strict=True):
            _replace_weight(model, layer, 1, matrix * factors[:, None])


def equalize_convolutions(model: ModelProto, inputs: Sequence[np.ndarray]) -> None:
    """Do the same between convolutions, where the ones before a tensor can divide and the ones after it multiply.

    This is cross-layer equalisation (Nagel et al., 2019), over whole residual streams.
    """
    streams = _find_streams(model)
    largest = _measure_channels(model, [name for stream in streams for name in stream], inputs, axis=1)
    for stream in streams:
        # Each tensor has its own range, so it is a channel's share of that range which counts.
        sizes = np.max([largest[name] / (largest[name].max() + _TINY) for name in stream], axis=0)
        factors = np.sqrt(_apply_floor(sizes))
        for node in list(model.graph.node):
            if node.op_type == "Conv":
                _scale_convolution(model, node, stream, factors)
            elif node.output[0] not in stream:
                for name in sorted(stream.intersection(node.input)):
                    _scale_input(model, [node], name, factors.reshape(-1, 1, 1))


def _find_streams(model: ModelProto) -> list[set[str]]:
    """List the sets of tensors that come from convolutions alone, through operators that a scale passes through."""
    shapes = {weight.name: weight.dims for weight in model.graph.initializer}
    stream_of: dict[str, set[str]] = {}
    channels: dict[str, int] = {}
    unscalable = {output.name for output in model.graph.output}
    for node in model.graph.node:
        if node.op_type == "Conv" and len(shapes.get(node.input[1], ())) == 4 and set(node.input[1:]) <= {*shapes, ""}:
            stream_of[node.output[0]] = {node.output[0]}
            channels[node.output[0]] = shapes[node.input[1]][0]
        elif node.op_type == "Conv":
            unscalable.update(node.input)
        elif node.op_type in _SCALE_PRESERVING and set(node.input) <= stream_of.keys():
            if len({channels[name] for name in node.input}) > 1:
                continue  # a single channel that is added to all the others cannot have each one's factor
            channels[node.output[0]] = channels[node.input[0]]
            stream = {node.output[0]}.union(*(stream_of[name] for name in node.input))
            stream_of |= dict.fromkeys(stream, stream)
    streams = {min(stream): stream for stream in stream_of.values()}
    return [stream for stream in streams.values() if len(stream) > 1 and not stream & unscalable]


def _scale_convolution(model: ModelProto, layer: NodeProto, stream: set[str], factors: np.ndarray) -> None:
    """Make a convolution read and write the stream's tensors as they are once divided by `factors`."""
    if layer.input[0] in stream:
        weight = _read_weight(model, layer.input[1])
        _replace_weight(model, layer, 1, weight * _spread_over_weights(factors, weight)[:, :, None, None])
    if layer.output[0] in stream:
        weight = _read_weight(model, layer.input[1])
        _replace_weight(model, layer, 1, weight / factors[:, None, None, None])
        has_bias = len(layer.input) > 2 and layer.input[2]
        if has_bias:
            _replace_weight(model, layer, 2, _read_weight(model, layer.input[2]) / factors)


def round_convolutions(model: ModelProto, layers: list[NodeProto], inputs: Sequence[np.ndarray]) -> None:
    """Put the weights on the quantiser's levels, and add the mean error that this causes back to the biases.

    The second step is the bias correction of Nagel et al. (2019).
    """
    means: dict[str, np.ndarray] = {}
    for name, tensor in _observe(model, list({layer.input[0] for layer in layers}), inputs):
        channel_means = tensor.reshape(tensor.shape[1], -1).mean(axis=1)
        means[name] = means.get(name, 0) + channel_means / len(inputs)

    stored = {weight.name for weight in model.graph.initializer}
    for layer in layers:
        weight = _read_weight(model, layer.input[1])
        rounded = round_kernels(weight)
        _replace_weight(model, layer, 1, rounded)
        if stored.intersection(layer.input[2:]):
            errors = (weight - rounded).reshape(*weight.shape[:2], -1).sum(axis=2)
            mean_errors = (errors * _spread_over_weights(means[layer.input[0]], weight)).sum(axis=1)
            _replace_weight(model, layer, 2, _read_weight(model, layer.input[2]) + mean_errors)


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


def _spread_over_weights(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Give each kernel of a convolution, which may be grouped, the value of the input channel that it reads."""
    by_group = values.reshape(-1, weight.shape[1])
    return by_group.repeat(len(weight) // len(by_group), axis=0)


def _measure_channels(
    model: ModelProto, names: list[str], inputs: Sequence[np.ndarray], axis: int
) -> dict[str, np.ndarray]:
    """Return the largest magnitude in each channel of these tensors."""
    largest: dict[str, np.ndarray] = {}
    for name, tensor in _observe(model, names, inputs):
        sizes = np.abs(np.moveaxis(tensor, axis, 0)).reshape(tensor.shape[axis], -1).max(axis=1)
        largest[name] = np.maximum(largest.get(name, 0), sizes)
    return largest


def _observe(model: ModelProto, names: list[str], inputs: Sequence[np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each of these tensors for each input, with its name."""
    if not names:
        return
    probed = copy.deepcopy(model)
    del probed.graph.output[:]
    probed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    session = open_session(probed.SerializeToString())
    for pixels in inputs:
        yield from zip(names, session.run(names, {PIXELS: pixels}), strict=True)


def _scale_input(model: ModelProto, nodes: list[NodeProto], name: str, factors: np.ndarray) -> None:
    """Make these nodes read the tensor `name` multiplied by `factors`."""
    graph = model.graph
    scaled = f"{name}_for_{nodes[0].name}"
    graph.initializer.append(numpy_helper.from_array(factors.astype(np.float32), f"{scaled}_factors"))
    position = next(index for index, node in enumerate(graph.node) if node.name == nodes[0].name)
    graph.node.insert(position, helper.make_node("Mul", [name, f"{scaled}_factors"], [scaled], scaled))
    for node in nodes:
        node.input[:] = [scaled if given == name else given for given in node.input]


def _read_weight(model: ModelProto, name: str) -> np.ndarray:
    return next(numpy_helper.to_array(weight) for weight in model.graph.initializer if weight.name == name)


def _replace_weight(model: ModelProto, layer: NodeProto, position: int, values: np.ndarray) -> None:
    """Give a layer a tensor of its own, as the exporter stores equal ones once."""
    layer.input[position] = f"{layer.name}_weight_{len(model.graph.initializer)}"
    model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), layer.input[position]))


def _apply_floor(sizes: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(sizes, _SMOOTHING_FLOOR * sizes.mean() + _TINY))
