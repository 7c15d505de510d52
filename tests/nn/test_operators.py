"""The fused operators: values, gradients, precision, threads, dropout and memory."""

import copy
import tracemalloc

import numpy as np
import pytest
import torch
from contracts import OPERATORS, assert_accurate, compute_output_and_gradients, create_operator_case
from equations import (
    ACTIVATIONS,
    FUSED,
    NODE_COUNT,
    RELATION_COUNT,
    UPDATES,
    assert_close,
    build_module,
    create_example_edges,
    create_gnn_settings,
    create_random_edges,
    randn,
)
from scipy.stats import binomtest, chisquare
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nodeloom import nn
from nodeloom.backends import buffer_pool, threads


@pytest.fixture
def run_with_threads():
    def call(count, function, *arguments):
        torch.set_num_threads(count)
        return function(*arguments)

    before = torch.get_num_threads()
    yield call
    torch.set_num_threads(before)


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("name", OPERATORS)
def test_operator_passes_gradcheck(name, heads):
    operator, _, arguments = create_operator_case(name, 3, heads)
    assert torch.autograd.gradcheck(operator, arguments, fast_mode=True)


@pytest.mark.parametrize("rate", [0, 0.4])
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activation_with_dropout_passes_gradcheck(kind, rate):
    activation = nn.Activation(3, kind, rate)

    def activate_with_fixed_mask(x, bias):
        torch.manual_seed(0)
        return functional_call(activation, {"bias": bias}, x)

    torch.manual_seed(1)
    assert torch.autograd.gradcheck(activate_with_fixed_mask, [randn(8, 3).requires_grad_(), randn(3).requires_grad_()])


@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize("width", [1, 7, 64, 100, 257])
@pytest.mark.parametrize("name", OPERATORS)
def test_operator_at_any_width_and_precision_matches_definition(name, width, heads):
    operator, definition, arguments = create_operator_case(name, width, heads)
    exact = compute_output_and_gradients(definition, arguments, torch.float64)
    assert_accurate(compute_output_and_gradients(operator, arguments, torch.float64), exact, 1e-12)
    assert_accurate(compute_output_and_gradients(operator, arguments, torch.float32), exact)


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_any_thread_count_gives_identical_bytes(name, run_with_threads, monkeypatch):
    monkeypatch.setattr(threads, "MIN_WORK_PER_THREAD", 1000)
    monkeypatch.setattr(buffer_pool, "MIN_POOLED_BYTES", 1000)
    operator, definition, arguments = create_operator_case(name, 21, 3, height=300, sources=400, count=5000)
    one, *several = (
        run_with_threads(count, compute_output_and_gradients, operator, arguments, torch.float32) for count in [1, 2, 3]
    )
    assert_accurate(one, compute_output_and_gradients(definition, arguments, torch.float64))
    for other in several:
        assert all(map(torch.equal, one, other))


def test_weighted_sum_large_input_on_two_threads_gives_identical_bytes(run_with_threads):
    operator, definition, arguments = create_operator_case(
        "weighted_sum", 64, 2, height=9000, sources=9000, count=20_000
    )
    one, two = (
        run_with_threads(count, compute_output_and_gradients, operator, arguments, torch.float32) for count in [1, 2]
    )
    assert_accurate(two, compute_output_and_gradients(definition, arguments, torch.float64))
    assert all(map(torch.equal, one, two))


@pytest.mark.parametrize("aggregator", ["symmetric", "mean-pool", "additive", "bilinear", "bases"])
def test_buffer_reuse_leaves_live_tensors_intact(aggregator):
    """Results, views of them and saved tensors stay intact during later passes."""
    size = buffer_pool.MIN_POOLED_BYTES // (4 * 128) + 50
    edges = create_random_edges(size, 3 * size)
    x = torch.randn(size, 128, requires_grad=True)
    encoder = nn.Encoder(
        128, 8, create_gnn_settings(aggregator, hidden=128, activation="elu"), num_relations=RELATION_COUNT
    )
    out = edges.run(encoder, x)
    view = edges.run(encoder.layers[0], x).detach()[1:]
    for _ in range(2):
        torch.autograd.grad(edges.run(encoder, -x).sum(), x)
    exact = copy.deepcopy(encoder).double()
    precise = x.double()
    expected = edges.run(exact, precise)
    assert_accurate([out, view], [expected, edges.run(exact.layers[0], precise)[1:]])
    actual = torch.autograd.grad(out.square().sum(), [x, *encoder.parameters()])
    assert_accurate(actual, torch.autograd.grad(expected.square().sum(), [precise, *exact.parameters()]), 1e-4)


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_accepts_strided_arguments_without_modifying_them(name):
    operator, definition, arguments = create_operator_case(name, 3, 2)
    strided = [torch.stack([argument, argument], -1)[..., 0] for argument in arguments]
    out = operator(*strided)
    actual, exact = (torch.autograd.grad(result.sum(), arguments) for result in [out, definition(*arguments)])
    assert_close(actual, exact)
    out.detach().zero_()
    assert all(map(torch.equal, strided, arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_edge_softmax_extreme_scores_are_stable(dtype):
    pattern = nn.as_block(torch.tensor([[0] * 8, [0, 0, 1, 1, 2, 2, 3, 3]]), 4).pattern
    scores = torch.tensor([1000, 1000, -1000, -1000, 1000, -1000, -torch.inf, -torch.inf], dtype=dtype)
    assert nn.edge_softmax(pattern, scores[:, None]).flatten().tolist() == [0.5, 0.5, 0.5, 0.5, 1, 0, 0, 0]


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_propagates_nan(name):
    operator, definition, arguments = create_operator_case(name, 3, 2)
    arguments[0].detach()[2, 1] = torch.nan
    for dtype in torch.float32, torch.float64:
        inputs = [argument.to(dtype) for argument in arguments]
        assert torch.equal(operator(*inputs).isnan(), definition(*inputs).isnan())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gather_half_precision_sums_in_float32(dtype):
    block = nn.as_block(torch.stack([torch.arange(5000), torch.zeros(5000).long()]), 5000)
    x = torch.ones(5000, 2)
    for weighting, expected in ("sum", 5000), ("mean", 1):
        expected = torch.full([2], expected, dtype=dtype)
        torch.testing.assert_close(block.gather(weighting, x.to(dtype))[0], expected, rtol=0, atol=0)
        torch.testing.assert_close(nn.Readout(2, weighting)(x.to(dtype))[0], expected, rtol=0, atol=0)


@pytest.mark.parametrize(("aggregator", "update"), [*((a, "basic") for a in FUSED), *(("mean", u) for u in UPDATES)])
def test_layer_under_autocast_matches_float32(aggregator, update):
    edges = create_example_edges("weights and features").float()
    layer = build_module(nn.Layer, 6, create_gnn_settings(aggregator, update=update), edges).float()
    x = torch.randn(NODE_COUNT, 6) / 2
    with torch.autocast("cpu", torch.bfloat16):
        out = edges.run(layer, x)
    assert_close(out.float(), edges.run(layer, x), 0.1)
    out.sum().backward()


@pytest.mark.parametrize("rate", [0.01, 0.5, 0.9])
def test_dropout_has_expected_rate_and_scale(rate):
    torch.manual_seed(0)
    x = torch.rand(500, 257) + 1
    for out in nn.dropout(x, rate), nn.Activation(257, "relu", rate)(x):
        assert binomtest(int((out == 0).sum()), x.numel(), rate).pvalue > 1e-6
        assert_close(out, (out != 0) * x / (1 - rate))
    assert torch.equal(nn.dropout(x, rate, training=False), x)
    assert torch.equal(nn.Activation(257, "relu", rate).eval()(x), x)


def test_dropout_is_independent_across_positions_and_calls():
    torch.manual_seed(0)
    masks = torch.stack([nn.dropout(torch.ones(256, 256), 0.5) > 0 for _ in range(8)]).long()
    for axis in range(3):  # eight neighboring calls, rows or columns make a byte, and all bytes are equally likely
        patterns = masks.movedim(axis, -1).reshape(-1, 8) @ 2 ** torch.arange(8)
        assert chisquare(patterns.bincount(minlength=256)).pvalue > 1e-6


def test_dropout_with_torch_seed_is_independent_of_thread_count(run_with_threads):
    def draw_mask(seed):
        torch.manual_seed(seed)
        return nn.dropout(torch.ones(4099, 257), 0.5)

    assert torch.equal(run_with_threads(1, draw_mask, 0), run_with_threads(2, draw_mask, 0))
    assert not torch.equal(draw_mask(0), draw_mask(1))


def test_dropout_on_sparse_matrix_drops_stored_entries():
    torch.manual_seed(0)
    dropped = nn.dropout(nn.Sparse.identity(200), 0.5).to_dense()
    assert torch.equal(dropped, dropped.diag().diag())
    assert dropped.diag().unique().tolist() == [0, 2]


def test_attention_dropout_is_unbiased():
    edges = create_example_edges("features")
    attention = build_module(nn.Layer, 4, create_gnn_settings("additive", dropout=0.3), edges).aggregate
    x = randn(NODE_COUNT, 4)
    expected = attention(edges.block(), x)
    block = edges.block()
    draws = torch.stack([attention.train()(block, x).detach() for _ in range(400)])
    assert draws.std(0).max() > 0.1
    assert ((draws.mean(0) - expected).abs() <= 5 * draws.std(0) / 400**0.5).all()


class TensorSizeRecorder(TorchDispatchMode):
    """Records the size of the largest tensor that any torch operation takes or returns."""

    largest = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        out = function(*arguments, **options or {})
        sizes = [leaf.numel() for leaf in tree_leaves([arguments, out]) if isinstance(leaf, torch.Tensor)]
        self.largest = max([self.largest, *sizes])
        return out


@pytest.mark.parametrize("aggregator", FUSED)
def test_layer_allocates_no_edges_by_features_tensor(aggregator):
    count = 20_000
    width = 128
    edges = create_random_edges(200, count, "weights" if "pool" in aggregator else "weights and features").float()
    method = create_gnn_settings(aggregator, dropout=0.5)
    layer = nn.Layer(width, width, method, num_relations=RELATION_COUNT, edge_width=0 if edges.attr is None else 2)
    x = torch.randn(200, width, requires_grad=True)
    with TensorSizeRecorder() as sizes:
        edges.run(layer, x).sum().backward()
    assert 200 * width <= sizes.largest < count * width / 10
    tracemalloc.start()  # for NumPy's arrays, now that kernels are compiled and the edges are sorted
    try:
        edges.run(layer, x).sum().backward()
        assert tracemalloc.get_traced_memory()[1] < np.float32().nbytes * count * width / 10
    finally:
        tracemalloc.stop()
