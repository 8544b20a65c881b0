"""Quantising small graphs whose weights are known."""

import copy

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from onnx import numpy_helper, parser  # noqa: E402

from finetune.exporting import int8_weights, quantization  # noqa: E402
from finetune.exporting.graph import PIXELS  # noqa: E402
from finetune.inference.onnx_model import open_session  # noqa: E402

# A residual stream that is also pooled, with a grouped convolution and one that has no bias.
CONVOLUTIONS = """
    first = Conv <pads = [1, 1, 1, 1]> (normalized_pixels, stem, stem_bias)
    wide = Relu (first)
    stream = MaxPool <kernel_shape = [2, 2]> (wide)
    grouped = Conv <pads = [1, 1, 1, 1], group = 2> (stream, halves, halves_bias)
    inner = Relu (grouped)
    branch = Conv <pads = [1, 1, 1, 1]> (inner, square)
    sum = Add (stream, branch)
    last = Relu (sum)
    features = GlobalAveragePool (last)
"""
# Two layers read one tensor, and two share a weight.
LINEAR = """
    query = MatMul (normalized_pixels, left)
    key = MatMul (normalized_pixels, right)
    both = Mul (query, key)
    features = MatMul (both, left)
"""
# One channel is added to all eight.
BROADCAST = """
    wide = Conv (normalized_pixels, stem)
    stream = Relu (wide)
    narrow = Conv (normalized_pixels, single)
    sum = Add (stream, narrow)
    features = GlobalAveragePool (sum)
"""
NO_WEIGHTS = "features = Relu (normalized_pixels)"
SHAPES = {
    CONVOLUTIONS: {
        "stem": (8, 3, 3, 3),
        "stem_bias": (8,),
        "halves": (8, 4, 3, 3),
        "halves_bias": (8,),
        "square": (8, 8, 3, 3),
    },
    LINEAR: {"left": (12, 12), "right": (12, 12)},
    BROADCAST: {"stem": (8, 3, 3, 3), "single": (1, 3, 3, 3)},
    NO_WEIGHTS: {},
}
GRAPHS = pytest.mark.parametrize("body", [CONVOLUTIONS, LINEAR], ids=["convolutions", "linear"])


def build(body):
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 20]> main (float[1, 3, 12, 12] {PIXELS}) => (float[a, b, c, d] features)'
        f"{{{body}}}"
    )
    rng = np.random.default_rng(0)
    for name, shape in SHAPES[body].items():
        model.graph.initializer.append(numpy_helper.from_array(rng.normal(size=shape).astype(np.float32), name))
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
    return model


def make_inputs():
    """One of the last dimension's channels is far larger than the others, as in a transformer."""
    inputs = np.random.default_rng(1).normal(1, 1, size=(8, 1, 3, 12, 12)).astype(np.float32)
    inputs[..., 0] *= 30
    return list(inputs)


def measure_error(model, original):
    exact, actual = (
        np.array([open_session(graph.SerializeToString()).run(None, {PIXELS: x})[0] for x in make_inputs()])
        for graph in (original, model)
    )
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)


def select(model, op_type):
    return [node for node in model.graph.node if node.op_type == op_type]


@GRAPHS
def test_smoothing_and_equalising_change_the_weights_and_not_the_result(body):
    original = build(body)
    model = copy.deepcopy(original)
    int8_weights.equalize_convolutions(model, make_inputs())
    int8_weights.smooth_linear_layers(model, select(model, "MatMul"), make_inputs())
    layers = select(model, "Conv") + select(model, "MatMul")
    assert not {layer.input[1] for layer in layers} & SHAPES[body].keys()
    assert measure_error(model, original) < 1e-5


@GRAPHS
@pytest.mark.parametrize(
    ("convert", "limit"),
    [
        (lambda model: quantization.convert_to_int8(model, make_inputs()), 0.06),
        (quantization.convert_weights_to_int8, 0.02),
        (quantization.convert_to_fp16, 0.003),
    ],
    ids=["int8", "int8 weights", "fp16"],
)
def test_a_converted_graph_is_valid_close_and_keeps_no_fp32_weights(body, convert, limit):
    original = build(body)
    model = convert(original)
    onnx.checker.check_model(model)
    assert 0 < measure_error(model, original) < limit
    floats = [weight for weight in model.graph.initializer if weight.data_type == onnx.TensorProto.FLOAT]
    assert all(np.prod(weight.dims) <= 12 for weight in floats)
    assert original == build(body)


def test_a_max_pool_reads_the_convolution_itself():
    """OpenVINO gives wrong results for a ResNet's stem if it is quantised on both sides of the pool."""
    model = quantization.convert_to_int8(build(CONVOLUTIONS), make_inputs())
    assert select(model, "MaxPool")[0].input == select(model, "Conv")[0].output


def test_a_dead_channels_bias_leaves_room_in_its_32_bit_sum():
    model = build(CONVOLUTIONS)
    stem = model.graph.initializer[0]
    weight = numpy_helper.to_array(stem).copy()
    weight[0] *= 1e-12
    stem.CopyFrom(numpy_helper.from_array(weight, stem.name))
    stored = map(numpy_helper.to_array, quantization.convert_to_int8(model, make_inputs()).graph.initializer)
    assert max(np.abs(values).max() for values in stored if values.dtype == np.int32) < 2**30


def test_the_errors_within_a_kernel_cancel():
    weight = np.random.default_rng(0).normal(size=(16, 16, 3, 3))
    steps = np.abs(weight).max(axis=(1, 2, 3), keepdims=True) / int8_weights.TOP_LEVEL
    errors = (int8_weights.round_kernels(weight) - weight) / steps
    assert np.abs(errors.sum(axis=(2, 3))).max() <= 0.5 + 1e-6
    assert np.abs(errors).max() < 1


def test_the_quantiser_keeps_our_rounding_and_stays_within_seven_bits(monkeypatch):
    """Two products of larger weights would overflow their 16-bit sum on a CPU without VNNI."""
    rounded = []
    round_kernels = int8_weights.round_kernels
    monkeypatch.setattr(int8_weights, "round_kernels", lambda w: rounded.append(round_kernels(w)) or rounded[-1])
    model = quantization.convert_to_int8(build(CONVOLUTIONS), make_inputs())
    stored = {weight.name: numpy_helper.to_array(weight) for weight in model.graph.initializer}
    sources = {node.output[0]: node.input for node in model.graph.node}
    for layer, expected in zip(select(model, "Conv"), rounded, strict=True):
        levels, scales = (stored[name] for name in sources[layer.input[1]][:2])
        assert np.abs(levels).max() == 64
        np.testing.assert_allclose(levels * scales.reshape(-1, 1, 1, 1), expected, rtol=1e-4, atol=1e-6)


def test_equalising_stops_at_a_sum_that_broadcasts_a_channel():
    model = build(BROADCAST)
    int8_weights.equalize_convolutions(model, make_inputs())
    assert measure_error(model, build(BROADCAST)) < 1e-5


def test_a_graph_without_weights_is_refused():
    with pytest.raises(ValueError, match="no convolution or linear layer"):
        quantization.convert_to_int8(build(NO_WEIGHTS), make_inputs())
