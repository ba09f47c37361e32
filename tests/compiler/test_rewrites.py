"""The rewrites of single operations, against the operations themselves."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import cross_entropy, linear

import obo_framework as obo
from compile_tools import assert_compiled_is_eager
from obo_framework.compiler import activations, layouts, lowering, panels

aten = torch.ops.aten


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    shape=st.tuples(st.integers(16, 99), st.integers(1, 9), st.integers(1, 15)),
    streams=st.integers(1, 2),
    on_left=st.booleans(),
    bias_axes=st.sampled_from([None, (), (1,), (0, 1)]),
)
def test_a_product_by_panels_is_the_product(shape, streams, on_left, bias_axes):
    torch.manual_seed(0)
    rows, inner, width = shape
    left, right = torch.randn(rows, inner).double(), torch.randn(inner, width).double()
    if not on_left:
        left, right = right.t(), left.t()
    large, narrow = (left, right) if on_left else (right, left)
    expected, bias = left @ right, None
    if bias_axes is not None:
        bias = torch.randn([expected.shape[axis] for axis in bias_axes]).double()
        expected = expected + bias
    packed = panels.pack(large, not on_left)
    product = panels.multiply(packed, narrow, bias, rows, streams, on_left)
    torch.testing.assert_close(product, expected)


@pytest.mark.parametrize("shape", [(5, 4500), (100, 256), (16, 16), (70, 3000)])
@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_product_with_a_vector_is_fused_and_right(shape, by_columns, dtype):
    torch.manual_seed(0)
    matrix, vector = torch.randn(shape, dtype=dtype), torch.randn(shape[1], dtype=dtype)
    operands = matrix.t().contiguous().t() if by_columns else matrix, vector
    function = make_fx(lambda matrix, vector: (matrix @ vector,))(*operands)
    lowered = lowering.decompose(function, operands, select_decomp_table(), relayout=True)
    assert "aten.mv" not in lowered.code
    torch.testing.assert_close(lowered(*operands), function(*operands))


def test_tanh_is_right_to_rounding_everywhere():
    sizes = torch.cat([torch.linspace(1e-3, 12, 500_000), torch.logspace(-37, 38, 50_000)])
    x = torch.cat([sizes, -sizes, torch.tensor([0.0, math.inf, -math.inf, math.nan])])
    torch.testing.assert_close(
        activations.tanh(x).double(), x.double().tanh(), rtol=1.5e-7, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    ("pick", "value"), [(aten.gather.default, ()), (aten.scatter.value, (-1,))]
)
def test_a_label_s_entry_is_picked_whatever_the_others_hold(pick, value):
    torch.manual_seed(0)
    logits, labels = torch.randn(70, 5), torch.randint(5, (70, 1))
    logits[:, 0], logits[::2, 1] = -math.inf, math.nan
    arguments = logits, 1, labels, *value
    picked = layouts.in_best_layout(pick, arguments, {}, None)
    torch.testing.assert_close(picked, pick(*arguments), rtol=0, atol=0, equal_nan=True)


def test_a_copy_that_asks_for_the_standard_layout_gets_it():
    narrow, wanted = torch.zeros(70, 5), {"memory_format": torch.contiguous_format}
    assert layouts.in_best_layout(aten.clone.default, (narrow,), wanted, narrow).is_contiguous()


def test_a_head_on_learned_features_in_generated_code():
    def upper(x, y, batch):
        return cross_entropy(linear(linear(batch[0], x).tanh(), *y), batch[1])

    def lower(x, y, batch):
        return upper(x, y, batch) + sum(p.square().sum() for p in y)

    def make():
        torch.manual_seed(0)
        return torch.randn(101, 30) / 4, (torch.randn(7, 101) / 9, torch.zeros(7))

    def batch():
        labels = torch.randint(7, (163,))
        return torch.randn(163, 30), labels.masked_fill(torch.rand(163) < 0.1, -100)

    torch.manual_seed(1)
    stream = [(batch(), batch()) for _ in range(3)]
    algorithm = obo.algorithm("aid", inner_steps=3, linear_steps=3)
    problem = obo.Problem(upper=upper, lower=lower)
    assert_compiled_is_eager(problem, algorithm, make, stream, tolerance=2e-5)
