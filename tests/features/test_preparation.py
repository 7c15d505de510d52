import contextlib
import json
from collections import defaultdict
from datetime import date, datetime

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.preprocessing import normalize, scale

from nodeloom.config.errors import InputError
from nodeloom.estimators.registry import MODEL_SCHEMA
from nodeloom.features import Preparation, structural
from nodeloom.features.column_types import parse_dates
from nodeloom.graph import Graph
from nodeloom.io.codec import DataclassCodec
from nodeloom.tables.numbers import parse_numbers
from nodeloom.tables.table import Table

NAN = np.nan


def build_graph(features=None, **columns):
    count = len(next(iter(columns.values()))) if columns else features.shape[0]
    return Graph.from_edges([(0, 1)], nodes=pl.DataFrame({"id": range(count), **columns}), features=features)


def encode_nodes(graph):
    return Preparation.fit(graph).nodes(graph)


def parse_cells(parse, cells):
    return parse(Table("t", []), pl.Series("c", cells)).get_values()


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,5", "NA", "-2", "#N/A", "-", "?", None], [1.5, NAN, -2, NAN, NAN, NAN, NAN]),
        (["1.234,5", "1 000", "null"], [1234.5, 1000, NAN]),
        (["$1,200.50", "(3)", "−4", "5 €"], [1200.5, -3, -4, 5]),
        (["12.5%", "0.5", "inf", "nan"], [0.125, 0.5, NAN, NAN]),
        (["TRUE", "no", "n/a"], [1, 0, NAN]),
        ([True, None], [1, NAN]),
    ],
)
def test_parse_numbers_common_formats_give_values(cells, numbers):
    np.testing.assert_array_equal(parse_cells(parse_numbers, cells), numbers)


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%d %B %Y", "%b %d, %Y"),
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f+00:00", "%m/%d/%Y %I:%M %p"),
    ],
)
def test_parse_dates_common_formats_give_epoch_seconds(date_format):
    cells = [time.strftime(date_format) for time in (datetime(2024, 1, 31, 0, 5), datetime(1999, 2, 3, 12, 30))]
    seconds = [(datetime.strptime(cell, date_format).replace(tzinfo=None) - datetime(1970, 1, 1)) for cell in cells]
    np.testing.assert_array_equal(
        parse_cells(parse_dates, [*cells, "NaT"]), [*(s.total_seconds() for s in seconds), NAN]
    )


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2", "3", "4", "five"], "row 5: 'c' is 'five'"),
        (["1,234", "2"], "row 1.*1234 or 1.234"),
        (["01/01/2024", "01/02/2024"], "row 2.*day or the month first"),
        (["2024-01-01"] * 4 + ["2024-02-30"], "row 5.*dates"),
    ],
)
def test_fit_invalid_or_ambiguous_cell_names_row(cells, message):
    with pytest.raises(InputError, match=message):
        Preparation.fit(build_graph(c=cells))


def test_nodes_mixed_column_types_are_encoded():
    graph = build_graph(
        size=["1", "2", None, "4", "5", "3"],
        member=["yes", "no", "no", "no", "yes", "no"],
        color=["red", "blue|red", "blue", None, "pink", "grey"],
    )
    size = np.array([-2, -1, 0, 1, 2, 0]) / 2**0.5
    missing_indicator = [0, 0, 1, 0, 0, 0]
    member = [1, 0, 0, 0, 1, 0]
    colors = [0, 1, 1, 0, 0, 0], [1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 0, 0]
    actual = encode_nodes(graph)
    assert (actual.dtype, actual.flags.c_contiguous) == (np.float32, True)
    np.testing.assert_allclose(actual.T, [size, missing_indicator, member, *colors], atol=1e-6)


def test_fit_unusable_columns_are_dropped_and_reported():
    graph = build_graph(
        name=[f"n{row}" for row in range(12)],
        user_id=np.arange(12) * 7,
        bio=[f"was born in year {row}" for row in range(12)],
        n=range(1, 13),
        one=[1] * 12,
        kind=["x"] * 12,
        blank=[None] * 12,
        vector=[[1.0, 2.0]] * 11 + [[3.0]],
    )
    preparation = Preparation.fit(graph)
    assert preparation.nodes(graph) is preparation.edges(graph) is None
    assert preparation.account == (
        "left out: 'name', 'user_id' (unique names), 'kind', 'one' (constant), "
        "'vector' (neither numbers nor text), 'n' (row counter), 'blank' (empty), 'bio' (no distinctive words)"
    )


def test_nodes_typed_frame_equals_text_table():
    columns = {"day": [date(2020, 1, 1), None, date(2021, 5, 1)], "flag": [True, False, None], "kind": list("xxy")}
    text = build_graph(**{name: [None if v is None else str(v) for v in values] for name, values in columns.items()})
    frame = pd.DataFrame({"id": range(3), **columns})
    typed = frame.assign(day=pd.to_datetime(frame["day"]), kind=frame["kind"].astype("category"))
    for nodes in (pl.DataFrame({"id": range(3), **columns}), frame, typed):
        assert np.array_equal(encode_nodes(Graph.from_edges([(0, 1)], nodes=nodes)), encode_nodes(text))


@settings(max_examples=50)
@given(st.lists(st.floats(width=32), min_size=2, max_size=30), st.floats(-1e30, 1e30))
def test_nodes_arbitrary_floats_stay_bounded_and_ordered(values, unseen_value):
    preparation = Preparation.fit(build_graph(c=values))
    values = np.sort([*filter(np.isfinite, values), unseen_value, 0])
    if (actual := preparation.nodes(build_graph(c=values))) is not None:
        assert np.abs(actual).max() <= 32
        assert (np.diff(actual[:, 0]) >= 0).all()


def test_nodes_with_outlier_preserves_variance():
    values = 1.3e9 + np.random.default_rng(0).normal(size=500)
    actual = encode_nodes(build_graph(c=[*values, 1e15]))[:-1, 0]
    assert actual.std() > 0.9
    assert np.corrcoef(actual, values)[0, 1] > 0.999


def test_nodes_dense_matrix_is_standardized_with_missing_indicator():
    matrix = np.random.default_rng(0).random((100, 20)) * np.logspace(-5, 5, 20)
    np.testing.assert_allclose(encode_nodes(build_graph(matrix)), scale(matrix), atol=1e-5)
    unlisted = encode_nodes(Graph.from_edges([(0, 100)], nodes=range(100), features=matrix))
    assert unlisted[:, 1].tolist() == [0] * 100 + [1]
    assert (unlisted.shape, unlisted[100].sum()) == ((101, 21), 1)


def test_nodes_bag_of_words_in_any_format_is_l2_normalized():
    words = (np.random.default_rng(0).random((40, 200)) < 0.05).astype(np.int8)
    words[0] = 0
    words[:, 1] = 0
    words[1:, 2] = 1
    table = {f"w{index}": column.astype(str) for index, column in enumerate(words.T)}
    for graph in (build_graph(sparse.csc_matrix(words)), build_graph(words), build_graph(**table)):
        actual = encode_nodes(graph)
        assert (type(actual), actual.dtype) == (sparse.csr_array, np.float32)
        np.testing.assert_allclose(actual.toarray(), normalize(words), atol=1e-6)
    age = np.arange(40) * 2
    for graph in (build_graph(sparse.csr_array(words), age=age), build_graph(age=age, **table)):
        np.testing.assert_allclose(encode_nodes(graph).toarray(), np.c_[normalize(words), scale(age)], atol=1e-6)


def test_nodes_many_categories_are_sparse_and_bounded():
    actual = encode_nodes(build_graph(city_id=np.arange(3000) % 1000))
    assert (type(actual), actual.shape, actual.nnz) == (sparse.csr_array, (3000, 257), 3000)


def test_nodes_with_label_columns_excludes_them():
    features = {"age": [3, 1, 2, 9], "kind": list("xxyy")}
    targets = {"label": list("pqpq"), "class": list("ppqq"), "target": [1, 2, 4, 3], "split": ["test", "?"] * 2}
    assert np.array_equal(encode_nodes(build_graph(**targets, **features)), encode_nodes(build_graph(**features)))


def test_nodes_after_serialization_matches_columns_by_name():
    matrix = np.array([[1.0], [5], [2], [8]])
    graph = build_graph(matrix, age=[3, 1, 2, 9], kind=list("xxyy"))
    fitted = Preparation.fit(graph)
    codec = DataclassCodec(MODEL_SCHEMA)
    loaded = codec.decode(json.loads(json.dumps(codec.encode(fitted), allow_nan=False)))
    assert loaded == fitted
    actual = loaded.nodes(build_graph(matrix[[3, 0]], Kind=["y", "new"], extra=[1, 2], age=["9", "NA"]))
    assert actual.tolist() == [fitted.nodes(graph)[3].tolist(), [fitted.nodes(graph)[0, 0], 0, 0, 0]]
    for other, message in [
        (build_graph(matrix, age=range(4)), "not here: 'kind'"),
        (build_graph(matrix, age=["1", "x", "2", "3"], kind=range(4)), "row 2: 'age' is 'x'"),
        (build_graph(np.c_[matrix, matrix]), "1 column.*one of 2"),
        (build_graph(age=[1, 2]), "`features`"),
    ]:
        with pytest.raises(InputError, match=message):
            loaded.nodes(other)


node_ids = st.integers(0, 3)


@settings(max_examples=50)
@given(
    st.lists(st.tuples(node_ids, node_ids, st.sampled_from("rs"), st.integers(0, 1), st.sampled_from("xy"))),
    st.booleans(),
)
def test_edges_merged_rows_are_averaged(rows, directed):
    rows = [*rows, *[(0, 1, "r", 0, "x"), (2, 1, "s", 1, "y")] * 2]
    edges = pl.DataFrame(rows, ["source", "target", "relation", "flag", "kind"], orient="row")
    original = Graph.from_edges(edges, directed=directed)
    preparation = Preparation.fit(original)
    for graph in (original, original.undirected()):
        merged = defaultdict(list)
        for source, target, relation, flag, kind in rows:
            for pair in {(source, target)} if graph.directed else {(source, target), (target, source)}:
                merged[*pair, relation].append([flag, kind == "x", kind == "y"])
        arcs = zip(graph.ids[graph.sources()], graph.ids[graph.indices], graph.relations, strict=True)
        expected = [
            np.mean(merged[source, target, graph.relation_names[index]], axis=0) for source, target, index in arcs
        ]
        np.testing.assert_allclose(preparation.edges(graph), expected, atol=1e-6)
    with pytest.raises(InputError, match="not here: 'flag', 'kind'"):
        preparation.edges(original.simple())


def test_fit_without_edges_ignores_invalid_edge_features():
    graph = Graph.from_edges(pl.DataFrame({"source": [0], "target": [1], "cost": ["1,234"]}))
    assert Preparation.fit(graph, edges=False).account == "edge features: unused"


@pytest.mark.parametrize("directed", [False, True])
def test_structural_random_graph_matches_networkx(directed):
    reference = nx.gnm_random_graph(30, 40, seed=1, directed=directed)
    edges = [(*edge, 1 + sum(edge) % 3) for edge in reference.edges]
    reference.add_weighted_edges_from(edges)
    actual = structural(Graph.from_edges(edges, nodes=range(30), directed=directed))
    assert (actual.dtype, actual.shape) == (np.float32, (30, 24))
    arcs = reference.to_directed()
    undirected = reference.to_undirected()
    ranks = nx.pagerank(reference, tol=1e-12, max_iter=500)
    mean_weight = np.mean([edge[2] for edge in edges])
    for node, row in enumerate(actual):
        sizes = [arcs.out_degree(node), arcs.in_degree(node)]
        sizes += [arcs.out_degree(node, "weight") / mean_weight, arcs.in_degree(node, "weight") / mean_weight]
        neighbor_degrees = np.log1p([undirected.degree(other) for other in undirected[node]] or [0]) / 2
        expected = [1, *np.log1p(sizes) / 2, 0, np.log(30 * ranks[node])]
        assert row[:11] == pytest.approx(
            [
                *expected,
                neighbor_degrees.mean(),
                neighbor_degrees.std(),
                neighbor_degrees.min(),
                neighbor_degrees.max(),
            ],
            abs=0.01,
        )
        assert row[12:].sum() == pytest.approx(1)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(node_ids, node_ids, st.sampled_from([0, 1, 5]), st.sampled_from("rst")), min_size=1),
    st.booleans(),
)
def test_structural_permuted_and_rescaled_graph_is_invariant(rows, directed):
    edges = pl.DataFrame(rows, ["source", "target", "weight", "relation"], orient="row")
    graph = Graph.from_edges(edges, nodes=range(5), directed=directed)
    other = Graph.from_edges(
        edges.reverse().with_columns(pl.col("weight") * 1000), nodes=range(4, -1, -1), directed=directed
    )
    np.testing.assert_allclose(structural(graph), structural(other, graph.relation_names)[::-1], atol=1e-5)


def test_structural_relation_names_count_by_name_and_direction():
    graph = Graph.from_edges(pl.DataFrame({"source": [0, 0, 0], "target": [1, 2, 1], "relation": list("rrs")}))
    counts = np.expm1(structural(graph, ["new", "r"])[:, 24:])
    np.testing.assert_allclose(counts, [[0, 0, 2, 0], [0, 0, 0, 1], [0, 0, 0, 1]], atol=1e-6)


@pytest.mark.parametrize("name", ["c", "c_id", "label", "target", "split", "set", "train_mask", "graph"])
def test_nodes_any_column_type_is_encoded_or_raises_input_error(name):
    numbers = pl.Series([1, 2, None, 1])
    words = pl.Series(["x", "y", None, "x"])
    types = [
        pl.UInt64,
        pl.Float32,
        pl.Decimal(5, 2),
        pl.Boolean,
        pl.Date,
        pl.Time,
        pl.Duration,
        pl.Datetime("us", "UTC"),
    ]
    columns = [*map(numbers.cast, types), *map(words.cast, [pl.Categorical, pl.Binary]), words.str.split("|")]
    columns += [pl.Series([None] * 4), words.to_frame("x").to_struct(), pl.Series(np.eye(4))]
    for column in [*columns, pl.Series([1, "x", None, 1], dtype=pl.Object)]:
        graph = Graph.from_edges([(0, 9)], nodes=pl.DataFrame({"id": range(4), name: column}))
        with contextlib.suppress(InputError):
            data = graph.node_data
            actual = [encode_nodes(graph), data.label, data.target, data.split, data.graph]
            assert all(member is None or len(member) == 5 for member in actual)


def test_structural_many_relations_keeps_most_frequent():
    relations = [f"r{number}" for number in [*range(200), *range(100, 164)]]
    graph = Graph.from_edges(pl.DataFrame({"source": range(264), "target": range(1, 265), "relation": relations}))
    assert np.array_equal(structural(graph), structural(graph, relations[200:]))


def test_fit_column_name_with_semicolon_stays_one_diagnostic():
    preparation = Preparation.fit(build_graph(**{"a; b": [3, 1, 2], "one": [1, 1, 1]}))
    assert [(diagnostic.topic, diagnostic.message) for diagnostic in preparation.diagnostics] == [
        ("features", "node features: 1 number column ('a; b')"),
        ("features", "left out: 'one' (constant)"),
    ]
