"""Compares packed and INT8 layers with the plain ones."""

import pytest
import torch
from torch.nn.functional import gelu, linear

from speechrt.layers.convolution import pack_convolutions
from speechrt.layers.linear import float_linear, has_x86_kernels
from speechrt.layers.linear_int8 import Int8Linear, Int8WeightOnlyLinear
from tests.support import assert_close, relative_error

pytestmark = pytest.mark.skipif(not has_x86_kernels(), reason="needs an x86 processor with AVX2")
SHAPES = [(1, 7, 5), (3, 700, 500), (13, 1030, 72), (800, 1030, 72), (100, 513, 513)]


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("factory", "least", "most"),
    [(float_linear, 0, 1e-6), (Int8Linear, 1e-3, 2.5e-2), (Int8WeightOnlyLinear, 1e-3, 1e-2)],
)
def test_any_shape(factory, least, most, has_bias, rows, outputs, inputs):
    x, weight, bias = drawn((rows, 2 * inputs), (outputs, inputs), outputs)
    x, bias = x[:, inputs:], bias * inputs**0.5 if has_bias else None
    layer = factory(weight, bias)
    expected = linear(x, weight, bias)
    assert least <= relative_error(layer(x), expected) < most
    assert torch.equal(layer.unwidened(x), layer(x))


@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("factory", [float_linear, Int8Linear])
def test_either_gelu_in_the_same_call(factory, approximate, rows, outputs, inputs):
    x, weight, bias = drawn((rows, inputs), (outputs, inputs), outputs)
    layer = factory(weight * inputs**-0.5, bias)
    assert relative_error(layer.with_gelu(x, approximate), gelu(layer(x), approximate=approximate)) < 1e-6


@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("overflow", [torch.inf, torch.nan])
def test_an_overflow_shows_through_gelu_only_in_its_row(overflow, approximate, rows, outputs, inputs):
    x, weight = drawn((rows, inputs), (outputs, inputs))
    x[0, 0] = overflow
    is_finite = float_linear(weight, None).with_gelu(x, approximate).isfinite().all(1)
    assert is_finite.tolist() == [False] + [True] * (rows - 1)


@pytest.mark.parametrize("factory", [Int8Linear, Int8WeightOnlyLinear])
def test_the_largest_values_do_not_saturate_and_zeros_stay_zero(factory):
    signs = torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, 256)
    assert_close(factory(signs.contiguous(), None)(signs) / 256, signs @ signs.T / 256, 1e-2)


@pytest.mark.parametrize("factory", [Int8Linear, Int8WeightOnlyLinear])
@pytest.mark.parametrize("other", [1e6, torch.inf, torch.nan])
def test_a_row_is_untouched_by_the_next_and_an_overflow_shows(factory, other):
    x, weight = drawn((2, 64), (32, 64))
    x[1, 5] = other
    layer = factory(weight, None)
    assert torch.equal(layer(x)[:1], layer(x[:1]))
    assert layer(x)[1].isfinite().all() == (other == 1e6)


@pytest.mark.parametrize("options", [{}, {"dilation": 3}, {"stride": 5}, {"groups": 4}, {"padding": 2, "bias": False}])
@torch.inference_mode()
def test_a_packed_convolution_on_either_layout(options):
    layer = torch.nn.Conv1d(64, 96, 7, **options)
    inputs = [*drawn((1, 64, 19), (3, 64, 40)), drawn((2, 33, 64))[0].mT]
    expected = [layer(x) for x in inputs]
    pack_convolutions(layer)
    for x, wanted in zip(inputs, expected, strict=True):
        assert_close(layer(x), wanted, 1e-5)
        assert layer(x).stride(1) == 1
