"""Prepares a backbone's weights, still in fp32, so that quantising them loses less.

An activation is quantised with one scale for all its channels, so a few large channels leave few levels for the rest.
Smoothing (for linear layers) and equalising (for convolutions) divide each channel by a factor, and multiply the
weights that read it by the same factor. In exact arithmetic the graph's result stays the same. Rounding then puts the
convolutions' weights on the quantiser's levels, with less error than rounding each to the nearest.

A graph is changed in place. `inputs` are the calibration images, each as a batch of one. A convolution's weight has the
shape (output channels, input channels per group, height, width), and a linear layer's (inputs, outputs).
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from finetune.exporting.graph import PIXELS
from finetune.inference.onnx_model import open_session

TOP_LEVEL = 64  # of ONNX Runtime's 7-bit weights, whose levels are symmetric about zero
_SMOOTHING_FLOOR = 0.2  # as a fraction of the mean, so that a channel which is idle in calibration is not blown up
_SCALE_PRESERVING = ("Relu", "MaxPool", "Add")  # scaling a channel of their inputs scales that of their output alike
_TINY = 1e-12
# The indices of a layer's inputs.
_ACTIVATION = 0
_WEIGHT = 1
_BIAS = 2

# The names of tensors that are joined by scale-preserving operators, and so must have the same factors.
_Stream = set[str]


# Smoothing linear layers


def smooth_linear_layers(model: ModelProto, layers: list[NodeProto], inputs: Sequence[np.ndarray]) -> None:
    """Move part of each input channel's magnitude into the weights, as in SmoothQuant (Xiao et al., 2023).

    A few channels of a transformer are far larger than the others, and would use up the 256 levels.
    """
    readers_of = defaultdict(list)  # attention's query, key and value read one tensor
    for layer in layers:
        readers_of[layer.input[_ACTIVATION]].append(layer)
    maxima_of = _measure_channel_maxima(model, list(readers_of), inputs, channel_axis=-1)

    for name, readers in readers_of.items():
        weights = [_read_parameter(model, layer, _WEIGHT) for layer in readers]
        factors = _choose_smoothing_factors(maxima_of[name], weights)
        _insert_multiplication(model, readers, name, 1 / factors)
        for layer, weight in zip(readers, weights, strict=True):
            _replace_parameter(model, layer, _WEIGHT, weight * factors[:, None])


def _choose_smoothing_factors(input_maxima: np.ndarray, weights: list[np.ndarray]) -> np.ndarray:
    """Return the factor for each input channel that makes it as large as the weights that read it."""
    joined = np.concatenate(weights, axis=1)
    # The quantiser gives each output channel a scale of its own, so a weight counts relative to its column.
    column_maxima = np.abs(joined).max(axis=0)
    relative = joined / (column_maxima + _TINY)
    weight_rms = np.sqrt(np.square(relative).mean(axis=1))
    ratios = _apply_floor(input_maxima) / _apply_floor(weight_rms)
    return np.asarray(np.sqrt(ratios), dtype=np.float32)


def _apply_floor(magnitudes: np.ndarray) -> np.ndarray:
    """Raise the magnitudes that are far below the mean."""
    floor = _SMOOTHING_FLOOR * magnitudes.mean() + _TINY
    return np.asarray(np.maximum(magnitudes, floor))


# Equalising convolutions


def equalize_convolutions(model: ModelProto, inputs: Sequence[np.ndarray]) -> None:
    """Even out the channels between convolutions: those that write a channel divide, and those that read it multiply.

    This is cross-layer equalisation (Nagel et al., 2019), over whole residual streams.
    """
    streams = _find_streams(model)
    names = [name for stream in streams for name in stream]
    maxima_of = _measure_channel_maxima(model, names, inputs, channel_axis=1)
    for stream in streams:
        factors = _choose_equalizing_factors([maxima_of[name] for name in stream])
        for node in list(model.graph.node):
            if node.op_type == "Conv":
                _scale_convolution(model, node, stream, factors)
            elif node.output[0] not in stream:
                # Any other reader has no weights to take the factors, so it gets its input multiplied back.
                for name in sorted(stream.intersection(node.input)):
                    _insert_multiplication(model, [node], name, factors.reshape(-1, 1, 1))


def _find_streams(model: ModelProto) -> list[_Stream]:
    """List the streams that only convolutions write to, and whose channels can be scaled."""
    shapes = {parameter.name: parameter.dims for parameter in model.graph.initializer}
    stream_of: dict[str, _Stream] = {}
    channel_counts: dict[str, int] = {}
    unscalable = {output.name for output in model.graph.output}
    for node in model.graph.node:
        if node.op_type == "Conv":
            is_2d = len(shapes.get(node.input[_WEIGHT], ())) == 4
            has_stored_parameters = all(name in shapes for name in node.input[_WEIGHT:] if name)
            if is_2d and has_stored_parameters:
                output = node.output[0]
                stream_of[output] = {output}
                channel_counts[output] = shapes[node.input[_WEIGHT]][0]
            else:
                unscalable.update(node.input)
        elif node.op_type in _SCALE_PRESERVING and all(name in stream_of for name in node.input):
            input_channel_counts = {channel_counts[name] for name in node.input}
            if len(input_channel_counts) > 1:
                continue  # a single channel that is added to all the others cannot have each one's factor
            output = node.output[0]
            channel_counts[output] = input_channel_counts.pop()
            merged = {output}
            for name in node.input:
                merged |= stream_of[name]
            for name in merged:
                stream_of[name] = merged

    distinct = {frozenset(stream): stream for stream in stream_of.values()}
    return [stream for stream in distinct.values() if len(stream) > 1 and stream.isdisjoint(unscalable)]


def _choose_equalizing_factors(maxima_by_tensor: list[np.ndarray]) -> np.ndarray:
    """Return the factor for each channel of a stream, from the channels' maxima in each of its tensors."""
    # Each tensor is quantised over its own range, so it is a channel's share of that range which counts.
    shares = [maxima / (maxima.max() + _TINY) for maxima in maxima_by_tensor]
    largest_shares = np.max(shares, axis=0)
    return np.asarray(np.sqrt(_apply_floor(largest_shares)))


def _scale_convolution(model: ModelProto, layer: NodeProto, stream: _Stream, factors: np.ndarray) -> None:
    """Make a convolution read and write the stream's tensors as they are once divided by `factors`."""
    if layer.input[_ACTIVATION] in stream:
        weight = _read_parameter(model, layer, _WEIGHT)
        kernel_factors = _spread_over_kernels(factors, weight)
        _replace_parameter(model, layer, _WEIGHT, weight * kernel_factors[:, :, None, None])
    if layer.output[0] in stream:
        weight = _read_parameter(model, layer, _WEIGHT)
        _replace_parameter(model, layer, _WEIGHT, weight / factors[:, None, None, None])
        if _has_stored_bias(model, layer):
            bias = _read_parameter(model, layer, _BIAS)
            _replace_parameter(model, layer, _BIAS, bias / factors)


def _spread_over_kernels(channel_values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Give each kernel of a convolution, which may be grouped, the value of the input channel that it reads."""
    output_count, inputs_per_group = weight.shape[:2]
    values_by_group = channel_values.reshape(-1, inputs_per_group)
    outputs_per_group = output_count // len(values_by_group)
    return values_by_group.repeat(outputs_per_group, axis=0)


# Rounding convolutions


def round_convolutions(model: ModelProto, layers: list[NodeProto], inputs: Sequence[np.ndarray]) -> None:
    """Put the weights on the quantiser's levels, and add the mean error that this causes back to the biases.

    The second step is the bias correction of Nagel et al. (2019).
    """
    names = {layer.input[_ACTIVATION] for layer in layers}
    means_of = _measure_channel_means(model, list(names), inputs)
    for layer in layers:
        weight = _read_parameter(model, layer, _WEIGHT)
        rounded = round_kernels(weight)
        _replace_parameter(model, layer, _WEIGHT, rounded)
        if _has_stored_bias(model, layer):
            kernel_errors = _flatten_kernels(weight - rounded).sum(axis=2)
            input_means = _spread_over_kernels(means_of[layer.input[_ACTIVATION]], weight)
            output_errors = (kernel_errors * input_means).sum(axis=1)
            bias = _read_parameter(model, layer, _BIAS)
            _replace_parameter(model, layer, _BIAS, bias + output_errors)


def round_kernels(weight: np.ndarray) -> np.ndarray:
    """Round a convolution's weights so that the errors within each kernel cancel, as in SQuant (Guo et al., 2022).

    Neighbouring pixels are much alike, so the sum of a kernel matters more than any one of its weights.
    """
    kernels = _flatten_kernels(weight)
    output_maxima = np.abs(kernels).max(axis=(1, 2), keepdims=True)
    steps = output_maxima / TOP_LEVEL + _TINY
    exact_levels = kernels / steps
    levels = np.round(exact_levels)
    errors = exact_levels - levels

    # A kernel's sum is now short by this many levels, or over if that is negative.
    shortfall = np.round(errors.sum(axis=2, keepdims=True))
    direction = np.sign(shortfall)
    # As many weights move by one level: those that were nearest to being rounded that way.
    nearest_first = np.argsort(-errors * direction, axis=2)
    turn = np.argsort(nearest_first, axis=2)
    is_moved = turn < np.abs(shortfall)
    levels += direction * is_moved
    return np.asarray(levels * steps).reshape(weight.shape)


def _flatten_kernels(weight: np.ndarray) -> np.ndarray:
    """Reshape a convolution's weight to (output channels, input channels per group, weights per kernel)."""
    return weight.reshape(*weight.shape[:2], -1)


# Measuring activations


def _measure_channel_maxima(
    model: ModelProto, names: list[str], inputs: Sequence[np.ndarray], channel_axis: int
) -> dict[str, np.ndarray]:
    """Return the largest magnitude in each channel of these tensors, by name."""
    maxima_of: dict[str, np.ndarray] = {}
    for name, tensor in _compute_tensors(model, names, inputs):
        channels_first = np.moveaxis(tensor, channel_axis, 0)
        channels = channels_first.reshape(len(channels_first), -1)
        maxima = np.abs(channels).max(axis=1)
        maxima_of[name] = np.maximum(maxima_of.get(name, 0), maxima)
    return maxima_of


def _measure_channel_means(model: ModelProto, names: list[str], inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Return the mean of each channel of these feature maps, by name."""
    means_of: dict[str, np.ndarray] = {}
    for name, tensor in _compute_tensors(model, names, inputs):
        channels = tensor.reshape(tensor.shape[1], -1)
        means_of[name] = means_of.get(name, 0) + channels.mean(axis=1) / len(inputs)
    return means_of


def _compute_tensors(
    model: ModelProto, names: list[str], inputs: Sequence[np.ndarray]
) -> Iterator[tuple[str, np.ndarray]]:
    """Run the graph on each input, and yield each of these tensors with its name."""
    if not names:
        return
    exposed = copy.deepcopy(model)
    del exposed.graph.output[:]
    for name in names:
        exposed.graph.output.append(helper.make_empty_tensor_value_info(name))
    session = open_session(exposed.SerializeToString())
    for pixels in inputs:
        tensors = session.run(names, {PIXELS: pixels})
        yield from zip(names, tensors, strict=True)


# Editing the graph


def _insert_multiplication(model: ModelProto, readers: list[NodeProto], name: str, factors: np.ndarray) -> None:
    """Make these nodes read the tensor `name` multiplied by `factors`."""
    first_reader = readers[0].name
    product_name = f"{name}_for_{first_reader}"
    factors_name = f"{product_name}_factors"
    _store(model, factors_name, factors)
    multiplication = helper.make_node("Mul", [name, factors_name], [product_name], name=product_name)
    node_names = [node.name for node in model.graph.node]
    model.graph.node.insert(node_names.index(first_reader), multiplication)
    for node in readers:
        node.input[:] = [product_name if input_name == name else input_name for input_name in node.input]


def _has_stored_bias(model: ModelProto, layer: NodeProto) -> bool:
    stored = {parameter.name for parameter in model.graph.initializer}
    return len(layer.input) > _BIAS and layer.input[_BIAS] in stored


def _read_parameter(model: ModelProto, layer: NodeProto, index: int) -> np.ndarray:
    """Return a layer's weight or bias."""
    stored = {parameter.name: parameter for parameter in model.graph.initializer}
    return numpy_helper.to_array(stored[layer.input[index]])


def _replace_parameter(model: ModelProto, layer: NodeProto, index: int, values: np.ndarray) -> None:
    """Give a layer a new weight or bias. The old one stays, as the exporter lets layers share equal tensors."""
    name = f"{layer.name}_weight_{len(model.graph.initializer)}"
    _store(model, name, values)
    layer.input[index] = name


def _store(model: ModelProto, name: str, values: np.ndarray) -> None:
    tensor = numpy_helper.from_array(values.astype(np.float32), name)
    model.graph.initializer.append(tensor)
