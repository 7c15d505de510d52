"""The saved model of `anomalies`, and the evaluation of its scores."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray
from nodeloom.config.errors import InputError
from nodeloom.embeddings.embedder import Embedder
from nodeloom.evaluation.evaluators import evaluate_predictions
from nodeloom.evaluation.metrics import compute_auc
from nodeloom.evaluation.results import EvaluationResult
from nodeloom.features import Preparation
from nodeloom.features.event_times import get_type_store
from nodeloom.features.hops import Direction, GraphRows, Hop
from nodeloom.features.unsupervised import split_features
from nodeloom.graph import Graph
from nodeloom.graph.adjacency import build_adjacency
from nodeloom.graph.stores import UNTYPED_EDGE_STORE_NAME
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.runtime.formatting import format_count
from nodeloom.tasks.anomaly_detection.edge_rows import drop_invalid_times, iter_row_indicators
from nodeloom.tasks.anomaly_detection.features import Neighborhoods, iter_dense_indicators, iter_sparse_indicators
from nodeloom.tasks.anomaly_detection.indicators import (
    WORK_SIZES,
    AnomalyIndicator,
    RobustBaseline,
    compute_diffusion_embeddings,
    iter_structure_indicators,
    score_nodes,
)
from nodeloom.tasks.model import Model, check_trained_type
from nodeloom.tasks.result import Result

BINARY_LABELS = {"0": 0, "false": 0, "no": 0, "1": 1, "true": 1, "yes": 1}
THRESHOLD_MARGIN = 2.5  # for tails that are heavier than a normal distribution's
MAX_LISTED_REASONS = 5

TypeIndicators = dict[str | None, list[AnomalyIndicator]]  # by node type, which is None in a graph without types


@dataclass(frozen=True, eq=False, repr=False)
class AnomaliesModel(Model):
    task = "anomalies"
    predict_options = ("node_type",)
    preparation: Preparation
    embedder: Embedder | None
    seed: int
    baselines: dict[str, RobustBaseline]  # by indicator name, which starts with any node type
    amount_columns: tuple[str, ...] = ()  # of the edge table, in a model without `hops`
    hops: tuple[Hop, ...] = ()  # each direction of each edge type whose rows are summarized
    amounts_by_edge_type: dict[str, tuple[str, ...]] | None = None
    node_type: str | None = None  # the only one that was scored
    effort: str = "high"  # a key of `WORK_SIZES`

    @property
    def known_ids(self) -> pl.Series | None:
        return self.embedder.known_ids if self.embedder else None

    def list_embedders(self) -> list[Embedder]:
        return [self.embedder] if self.embedder else []

    def predict_graph(self, graph: Graph, context: RunContext, node_type: str | None = None, **_: Any) -> Result:
        graph, indicators, warnings = self.compute_trained_indicators(graph, node_type, context)
        return self.build_result(graph, indicators, self.describe() + warnings, context)

    def predict_table(self, graph: Graph, context: RunContext, node_type: str | None = None, **_: Any) -> pl.DataFrame:
        graph, indicators, _warnings = self.compute_trained_indicators(graph, node_type, context)
        return self.build_table(graph, indicators)[1]

    def compute_trained_indicators(
        self, graph: Graph, node_type: str | None, context: RunContext
    ) -> tuple[Graph, TypeIndicators, Diagnostics]:
        """Return the graph as it is scored, those of its indicators that have a baseline, and warnings."""
        if self.node_type is not None:
            check_trained_type("node_type", node_type, self.node_type)
        graph, warnings = drop_invalid_times(graph)
        graph = graph.select_node_type(node_type) if node_type else graph
        indicators = self.compute_indicators(GraphRows(graph), node_type or self.node_type, context)
        for name, own in indicators.items():
            indicators[name] = [item for item in own if item.name in self.baselines]
            prefix = format_type_prefix(name)
            missing = {key for key in self.baselines if key.startswith(prefix)} - {item.name for item in own}
            if any(key.startswith(f"{prefix}burst") for key in missing):
                raise InputError("The model was trained on edges with times, and these have none. Add that column.")
        return graph, indicators, warnings

    def compute_indicators(self, rows: GraphRows, node_type: str | None, context: RunContext) -> TypeIndicators:
        """Return the indicators of `node_type`, or by default of every type."""
        graph = rows.graph
        adjacency = build_adjacency(graph.undirected())
        diffusion_rng, dense_rng, sparse_rng = np.random.default_rng(self.seed).spawn(3)  # so that none shifts another
        sizes = WORK_SIZES[self.effort]
        if self.embedder:
            vectors = self.embedder.predict(graph, context)
        else:
            vectors = compute_diffusion_embeddings(adjacency, diffusion_rng, sizes.diffusion_dimensions)
        structure = list(iter_structure_indicators(graph, adjacency, vectors))
        del vectors
        hops, amount_columns = self.get_row_sources(graph)
        by_type: TypeIndicators = {}
        for name in [node_type] if node_type or not graph.node_stores else [store.name for store in graph.node_stores]:
            nodes = get_type_store(graph, name)
            if not len(nodes.ids):
                continue
            neighborhoods = Neighborhoods(adjacency, slice(nodes.start, nodes.stop))
            indicators = [indicator.select_rows(neighborhoods.rows) for indicator in structure]
            dense, columns, sparse = split_features(graph, self.preparation, name)
            # Copies of the streams, so that a type's scores do not depend on which others are scored.
            if dense.shape[1]:
                indicators += iter_dense_indicators(dense, columns, neighborhoods, sizes, deepcopy(dense_rng))
            if sparse.shape[1]:
                indicators += iter_sparse_indicators(sparse, neighborhoods, sizes, deepcopy(sparse_rng))
            indicators += iter_row_indicators(rows, [hop for hop in hops if hop.owner_type == name], amount_columns)
            by_type[name] = [replace(item, name=format_type_prefix(name) + item.name) for item in indicators]
        return by_type

    def get_row_sources(self, graph: Graph) -> tuple[tuple[Hop, ...], dict[str, tuple[str, ...]]]:
        """Return the hops and the amount columns. A model that stores no hops follows the graph's direction."""
        if self.hops or graph.node_stores or "repeats" not in self.baselines:
            return self.hops, self.amounts_by_edge_type or {}
        directions: tuple[Direction, ...] = ("outgoing", "incoming") if graph.directed else ("incident",)
        hops = tuple(Hop(UNTYPED_EDGE_STORE_NAME, direction, None, None) for direction in directions)
        return hops, {UNTYPED_EDGE_STORE_NAME: self.amount_columns}

    def build_table(self, graph: Graph, indicators: TypeIndicators) -> tuple[AnyArray, pl.DataFrame]:
        """Standardize the indicators by the training graph's baselines. Return the scored nodes, and their rows."""
        parts = []
        for name, own in indicators.items():
            if not own:
                raise InputError(f"The model was trained without any node of the type {name!r}. Retrain it.")
            store = get_type_store(graph, name)
            parts.append((np.arange(store.start, store.stop), *score_nodes(own, self.baselines)))
        node_parts, score_parts, reason_parts = zip(*parts, strict=True)
        nodes = np.concatenate(node_parts)
        scores = np.concatenate(score_parts).round(5)
        return nodes, graph.build_id_frame(nodes).with_columns(score=scores, reason=pl.concat(reason_parts))

    def build_result(
        self, graph: Graph, indicators: TypeIndicators, diagnostics: Diagnostics, context: RunContext
    ) -> Result:
        nodes, table = self.build_table(graph, indicators)
        scores = table["score"].to_numpy()
        table = table.sort("score", descending=True, maintain_order=True)
        metrics, findings = summarize_outliers(table)
        labels = graph.node_data.unambiguous_label
        labels = None if labels is None else labels.gather(nodes)
        labeled = compare_with_labels(labels, scores, np.random.default_rng(self.seed), context)
        if graph.node_data.label is not None and not labeled.metrics:
            diagnostics += create_notes("target", "no AUC, which needs labels of both 0 and 1 and no others")
        metrics["labels"] = labeled.metrics or None
        return Result(table, EvaluationResult(metrics, labeled.tables, labeled.remarks, findings), diagnostics, self)


def format_type_prefix(node_type: str | None) -> str:
    return "" if node_type is None else f"{node_type}: "


def summarize_outliers(table: pl.DataFrame) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return metrics and summary lines. The threshold follows the expected maximum of that many normal scores."""
    threshold = float(np.sqrt(2 * np.log(len(table))) + THRESHOLD_MARGIN)
    outliers = table.filter(pl.col("score") > threshold)
    counts = outliers["reason"].value_counts().sort("count", "reason", descending=[True, False])
    reasons = dict(counts.head(MAX_LISTED_REASONS).iter_rows())
    metrics = {"nodes": len(table), "threshold": threshold, "standing_out": len(outliers), "reasons": reasons}
    if outliers.is_empty():
        return metrics, (f"No outliers: no score is above {threshold:.1f}, so the top ranks may be random variation.",)
    heading = f"{format_count(len(outliers), 'node')} of {len(table):,} scored above the threshold of {threshold:.1f}:"
    return metrics, (heading, *(f"  {count:,}: {reason}" for reason, count in reasons.items()))


def compare_with_labels(
    labels: pl.Series | None, scores: AnyArray, rng: np.random.Generator, context: RunContext
) -> EvaluationResult:
    """Evaluate the AUC. The result is empty unless every label is 0 or 1 and both occur."""
    if labels is None:
        return EvaluationResult({})
    texts = labels.drop_nulls().str.to_lowercase().str.replace(r"\.0+$", "")  # pandas writes 1.0 if any is missing
    values = texts.replace_strict(BINARY_LABELS, default=None, return_dtype=pl.Int8)
    if values.has_nulls() or values.n_unique() < 2:
        return EvaluationResult({})
    y_true = values.to_numpy() == 1
    ranks = np.unique_inverse(scores[labels.is_not_null().to_numpy()]).inverse_indices
    names: dict[str, Any] = {"subset": "test", "noun": "node", "baseline_name": "random scores"}
    result = evaluate_predictions(compute_auc, y_true, ranks, np.zeros_like(ranks), rng, context, **names)
    caption = f"On {format_count(len(y_true), 'labeled node')}, {y_true.sum():,} of them anomalous"
    tables = (result.tables[0]._replace(caption=caption),)
    return EvaluationResult(result.metrics | {"anomalies": int(y_true.sum())}, tables, result.remarks)
