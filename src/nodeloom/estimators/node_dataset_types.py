"""The `NodeDataset` of a graph with node types, and that of examples with label times."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray
from nodeloom.config.errors import InputError
from nodeloom.estimators.node_dataset import NodeDataset
from nodeloom.estimators.node_features import FeatureGroup, NodeFeatureState
from nodeloom.evaluation.splitters import Indices
from nodeloom.evaluation.targets import Target
from nodeloom.features.column_types import PARSERS
from nodeloom.features.edge_aggregates import PathQueries
from nodeloom.features.encoders import find_columns
from nodeloom.features.label_features import SeedLabels, propagate_along_path
from nodeloom.features.metapaths import MetapathTransitions, build_metapath_matrices
from nodeloom.features.past_labels import compute_past_label_features
from nodeloom.features.snapshots import select_past_edges
from nodeloom.graph import Graph
from nodeloom.graph.adjacency import normalize_rows
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, lookup_indices
from nodeloom.graph.unit_norm import normalize_l2
from nodeloom.model_selection.shared import SharedFeatures
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import Diagnostic, Diagnostics, create_notes

IMPUTATION_STEP_COUNT = 3
MAX_SMOOTHING_PATHS = 3
MAX_TIME_RATIO = 100  # of the label times to the event times. Milliseconds beside seconds would hide nothing.
SECONDS_PER_DAY = 86_400


def create_dataset(
    graph: Graph, target: Target, state: NodeFeatureState, context: RunContext, shared: SharedFeatures | None = None
) -> NodeDataset:
    cls = TemporalDataset if state.label_time_column is not None else TypedDataset if graph.node_stores else NodeDataset
    return cls(graph, target, state, context, shared or SharedFeatures())


@dataclass(eq=False)
class TypedDataset(NodeDataset):
    """The examples are the nodes of the labeled type, and their neighborhood is that along `state.metapaths`."""

    @cached_property
    def transitions(self) -> MetapathTransitions:
        return MetapathTransitions(self.graph_rows, self.state.metapaths)

    @property
    def label_paths(self) -> list[list[csr_array]]:
        return self.transitions.paths

    @property
    def graph_groups(self) -> tuple[FeatureGroup, ...]:
        return "aggregates", "path_components"

    @cached_property
    def neighborhood(self) -> list[AnyArray]:
        """The mean attributes after one and two repetitions of each metapath, as in SeHGNN (Yang and others, 2023)."""
        blocks = []
        for metapath in self.state.metapaths[:MAX_SMOOTHING_PATHS] if self.attributes else ():
            path = list(map(normalize_rows, reversed(build_metapath_matrices(self.graph_rows, metapath))))
            blocks.append(propagate_along_path(path, self.principal_components))
            blocks.append(propagate_along_path(path, blocks[-1]))
        return blocks

    @cached_property
    def path_embeddings(self) -> list[AnyArray]:
        """A new node gets the direction of the known nodes that its metapaths reach."""
        embedder = self.state.path_embedder
        assert embedder
        indices = lookup_indices(embedder.ids, self.examples.ids)
        is_new = indices == UNKNOWN_INDEX
        vectors = embedder.table[indices]
        vectors[is_new] = 0
        for _ in range(IMPUTATION_STEP_COUNT if is_new.any() else 0):
            vectors[is_new] = normalize_l2(self.transitions.propagate(vectors)[is_new])
        return [vectors]


@dataclass(eq=False)
class TemporalDataset(NodeDataset):
    """Each feature of an example comes from rows and labels strictly before its label time."""

    @cached_property
    def cutoffs(self) -> AnyArray:
        times = self.examples.node_data.label_time
        return np.full(self.example_count, np.nan) if times is None else times

    def get_horizon(self, train: Indices) -> float:
        return float(np.nan_to_num(self.cutoffs[train], nan=np.inf).max())

    def describe_times(self) -> Diagnostics:
        """Name the edge types that label times do not restrict, and warn where their times may be in another unit."""
        if np.isnan(self.cutoffs).all():
            return create_notes("features", "no node has a label time, so each sees every event")
        diagnostics = create_notes("features", "each node sees only what is strictly before its label time")
        first = np.nanmin(self.cutoffs)
        last = np.nanmax(self.cutoffs)
        for name, store in self.graph_rows.stores.items():
            times = self.graph_rows.compute_row_times(store)
            if times is None:
                diagnostics += create_notes("features", f"the rows of {name!r} have no times, so all are visible")
            elif len(times := times[np.isfinite(times)]) and (
                times.min() >= last or first > MAX_TIME_RATIO * np.abs(times).max()
            ):
                message = (
                    f"the times of {name!r} run from {times.min():.15g} to {times.max():.15g}, and the label times "
                    f"from {first:.15g} to {last:.15g}. Check that both have the same unit; dates are epoch seconds"
                )
                diagnostics += (Diagnostic("features", message, is_warning=True),)
        return diagnostics

    def get_preprocessing_rows(self, train: Indices) -> Indices:
        return train

    @property
    def calibration_feature(self) -> AnyArray:
        return np.zeros(self.example_count)  # the degree includes later edges

    def get_seed_labels(self, train: Indices) -> SeedLabels:
        key = train.tobytes()
        if key not in self.seed_label_cache:
            self.seed_label_cache[key] = replace(super().get_seed_labels(train), times=self.cutoffs[train])
        return self.seed_label_cache[key]

    def compute_label_features(self, seed_labels: SeedLabels) -> AnyArray:
        assert seed_labels.times is not None
        queries = PathQueries(self.graph_rows, np.arange(self.example_count), self.cutoffs)
        seed_indices = lookup_indices(seed_labels.ids, self.examples.ids)
        labels: Any = seed_labels.y_true
        return compute_past_label_features(queries, self.state.metapaths, seed_indices, labels, seed_labels.times)

    @cached_property
    def neighborhood(self) -> list[AnyArray]:
        """The log age in days, at the label time, of each of the example's own dates. The aggregates cover its rows."""
        table = self.examples.node_data.features
        names = [name for name, parser in self.state.preparation.node_encoder.numeric_columns if parser == "date"]
        if not names:
            return []
        now = np.where(np.isnan(self.cutoffs), self.graph_rows.find_latest_time(), self.cutoffs)
        dates = (PARSERS["date"](table, column).get_values() for column in find_columns(table, names).values())
        ages = np.stack([np.arcsinh((now - values) / SECONDS_PER_DAY) for values in dates], axis=1)
        return [np.nan_to_num(ages, posinf=0, neginf=0).astype(np.float32)]

    @cached_property
    def embedded_graph(self) -> Graph:
        """One embedding serves all examples, so it has only the edges before the earliest label time."""
        earliest = float(np.fmin.reduce(self.cutoffs, initial=np.inf))
        snapshot = select_past_edges(self.graph_rows, earliest)
        if not len(snapshot.indices):
            raise InputError(
                f"One embedding serves all nodes, so it may use only the edges before the earliest `label_time`, "
                f'{earliest:.15g}, and there are none. Use `method="auto"` or a GNN, which follow each node\'s time.'
            )
        return snapshot
