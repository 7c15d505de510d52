"""Random walks and alias tables on the CPU."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import walk_reference as reference
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import njit

from nodeloom.backends.numba.sampling import build_alias_table, draw_slot, read_slot

bias_parameters = st.sampled_from([1e-10, 0.25, 0.9, 1, 4, 1e10])


@settings(max_examples=60)
@given(
    st.integers(0, 10**6),
    st.integers(2, 9),
    st.floats(0.1, 0.9),
    st.booleans(),
    st.booleans(),
    bias_parameters,
    bias_parameters,
)
def test_walks_on_random_graphs_follow_exact_probabilities(seed, node_count, density, weighted, directed, p, q):
    reference.assert_exact_transitions(
        reference.create_random_adjacency(seed, node_count, density, weighted, directed), directed, p, q, 4000
    )


@pytest.mark.parametrize(("p", "q"), [(0.25, 4), (4, 0.25)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("directed", [False, True])
def test_walks_through_hubs_follow_exact_probabilities(p, q, weighted, directed):
    adjacency = reference.create_random_adjacency(1, 130, 0.02, weighted, directed)
    adjacency[:3, 10:] = adjacency[10:, :3] = adjacency[0, 1] = adjacency[1, 0] = 1
    reference.assert_exact_transitions(adjacency, directed, p, q, 8000)


@pytest.mark.parametrize("extreme", [1e10, 1e-10])
def test_walks_with_extreme_p_and_q_follow_exact_probabilities(extreme):
    square = np.roll(np.eye(4), 1, axis=1)
    reference.assert_exact_transitions(square + square.T, False, extreme, extreme, 20_000)


def test_walks_at_dead_end_stop():
    reference.assert_walks_stop_at_dead_ends()


@pytest.mark.parametrize("p", [1, 2])
def test_walks_with_zero_weight_edge_never_traverse_it(p):
    reference.assert_walks_skip_zero_weights(p)


def test_walks_each_pass_starts_at_every_node_in_new_order(planted):
    starts = np.asarray(reference.generate_walks(planted[0], 3))[:, 0]
    assert Counter(starts.tolist()) == dict.fromkeys(range(800), 3)
    assert not np.array_equal(starts[:800], starts[800:1600])


@pytest.mark.parametrize("q", [1, 2])
def test_walks_with_same_seed_are_independent_of_workers(planted, q):
    one_thread, three_threads, other_seed = (
        reference.generate_walks(planted[0], 20, 80, seed, workers, q=q) for seed, workers in ((1, 1), (1, 3), (2, 1))
    )
    assert np.array_equal(one_thread, three_threads)
    assert not np.array_equal(one_thread, other_seed)


def test_walks_without_seed_repeat_on_every_pass(planted):
    walks = reference.generate_walks(planted[0], 2, seed=None)
    assert list(walks) == list(walks) == np.asarray(walks).tolist()


@given(st.lists(st.lists(st.floats(1e-12, 1e12), max_size=30), min_size=1, max_size=4))
def test_build_alias_table_with_any_weights_preserves_them(rows):
    weights = np.array([weight for row in rows for weight in row])
    indptr = np.cumsum([0, *map(len, rows)])
    table = build_alias_table(indptr, np.arange(len(weights), dtype=np.int32), weights)
    thresholds = table.thresholds / 2**32
    mass = thresholds + np.bincount(table.alias, 1 - thresholds, len(weights))
    expected = [weight / sum(row) * len(row) for row in rows for weight in row]
    np.testing.assert_allclose(mass, expected, atol=1e-7)


def test_draw_slot_with_largest_random_bits_stays_in_row():
    weights = np.random.default_rng(0).random(1001, np.float32).astype(float)
    table = build_alias_table(np.array([0, 1000, 1001]), np.arange(1001, dtype=np.int32), weights)
    draw_with = njit(lambda table, bits: read_slot(table, draw_slot(table, 0, 1000, bits), bits))
    assert draw_with(table, np.uint64(2**64 - 1)) < 1000


def test_walks_on_cpu_import_no_training_libraries():
    script = "import sys, nodeloom as nl; list(nl.walks(nl.Graph.from_edges([(0, 1)]))); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"scipy.sparse", "safetensors", "torch"} & set(modules)
