"""Fits what the feature groups of a `NodeDataset` need: encoders, aggregates and metapaths."""

from dataclasses import replace

from nodeloom.config.errors import InputError
from nodeloom.embeddings.embedder import EmbeddingTable
from nodeloom.estimators.node_dataset import NodeDataset
from nodeloom.estimators.node_dataset_types import TemporalDataset, TypedDataset
from nodeloom.estimators.node_features import NodeFeatureState
from nodeloom.evaluation.splitters import Split
from nodeloom.features import Preparation
from nodeloom.features.hops import format_path
from nodeloom.features.metapaths import list_metapaths
from nodeloom.features.past_labels import list_label_paths
from nodeloom.features.preparation import NO_FEATURE_DIAGNOSTICS
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.runtime.formatting import format_name_list

MAX_PLAIN_HOPS = 2  # of the aggregated paths in a graph without types
MAX_TYPED_HOPS = 3
MAX_PAST_LABEL_COLUMNS = 128
MAX_EMBEDDED_ENTRIES = 1_500_000  # in the matrices of all metapaths


def fit_own_preparation(data: NodeDataset, split: Split) -> Preparation:
    return Preparation.fit(data.examples, data.get_preprocessing_rows(split.train), edges=False)


def fit_feature_state(data: NodeDataset, split: Split) -> None:
    """Fit the encoders of the examples, and the aggregates unless the adjacency holds all that the rows say."""
    graph = data.graph
    rows = data.get_preprocessing_rows(split.train)
    key = "state", data.examples.node_data.roles.features, None if rows is None else rows.tobytes()
    state = data.shared.get_or_compute(
        key, lambda: NodeFeatureState.fit(data.examples, data.context, rows, isinstance(data, TypedDataset))
    )
    data.state = replace(state, label_time_column=data.state.label_time_column)
    if not data.is_plain or graph.edge_stores or graph.repeated_rows is not None:
        data.fit_aggregates(split.train, MAX_TYPED_HOPS if graph.node_stores else MAX_PLAIN_HOPS)


def require_features(data: NodeDataset) -> None:
    if not data.is_plain and not (data.has_path_features or data.state.metapaths):
        when = "" if data.cutoffs is None else " before their `label_time`"
        raise InputError(f"The labeled nodes have no features, and their edges{when} do not differ. Add either.")


def prepare_metapaths(data: NodeDataset) -> None:
    """Choose the paths along which labels propagate, and embed the examples along them if that is cheap."""
    node_type = data.graph.labeled_type
    column_count = data.target.output_count + 1
    if isinstance(data, TemporalDataset) and data.state.aggregates:
        paths = list_label_paths(data.state.aggregates.aggregator.paths, node_type)
        data.state = replace(data.state, metapaths=tuple(paths[: MAX_PAST_LABEL_COLUMNS // column_count]))
    if isinstance(data, TypedDataset) and node_type is not None:
        data.state = replace(data.state, metapaths=list_metapaths(data.graph_rows, node_type, column_count))
        if data.state.metapaths and data.transitions.entry_count <= MAX_EMBEDDED_ENTRIES:
            rng = data.context.create_rng()
            table = data.shared.get_or_compute(data.state.metapaths, lambda: data.transitions.embed_nodes(rng))
            data.state = replace(data.state, path_embedder=EmbeddingTable(data.examples.ids, table))


def describe_features(state: NodeFeatureState) -> Diagnostics:
    diagnostics = state.preparation.diagnostics
    if state.aggregates and (notes := state.aggregates.aggregator.describe()):
        diagnostics = notes if diagnostics == NO_FEATURE_DIAGNOSTICS else diagnostics + notes
    if state.metapaths and state.seed_labels:
        paths = format_name_list(list(map(format_path, state.metapaths)), 4)
        diagnostics += create_notes("features", f"training labels along {paths}")
    return diagnostics
