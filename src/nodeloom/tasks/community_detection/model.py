"""The saved model of `communities`, and the evaluation of a partition."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray
from nodeloom.embeddings.embedder import Embedder
from nodeloom.evaluation.metrics import compute_clustering_metrics
from nodeloom.evaluation.results import EvaluationResult, MetricTable, MetricValue
from nodeloom.graph import Graph
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, describe_new_nodes, lookup_indices, lookup_training_indices
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import create_notes
from nodeloom.runtime.formatting import format_count, format_nonzero_count
from nodeloom.tasks.community_detection.assigners import CentroidAssigner, ModularityAssigner
from nodeloom.tasks.community_detection.modularity import VolumeGraph, build_volume_graph, compute_modularity
from nodeloom.tasks.community_detection.null_model import NullModelComparison
from nodeloom.tasks.model import Model
from nodeloom.tasks.result import Result

if TYPE_CHECKING:
    from nodeloom.tasks.serving.node_table import Locality

NO_STRUCTURE_REMARK = "No community structure found: the modularity is not significantly above a random graph's."


@dataclass(frozen=True, eq=False, repr=False)
class CommunitiesModel(Model):
    task = "communities"
    ids: pl.Series
    partition: AnyArray
    is_isolated: AnyArray  # the community of such a node carries no information
    assigner: ModularityAssigner | CentroidAssigner

    @property
    def known_ids(self) -> pl.Series | None:
        return self.assigner.embedder.known_ids if isinstance(self.assigner, CentroidAssigner) else self.ids

    def list_embedders(self) -> list[Embedder]:
        return [self.assigner.embedder] if isinstance(self.assigner, CentroidAssigner) else []

    def predict_graph(self, graph: Graph, context: RunContext, **_: Any) -> Result:
        edges = build_volume_graph(graph)
        partition = self.assign_nodes(graph, edges, context)
        table = graph.build_id_frame().with_columns(community=partition)
        diagnostics = self.describe() + create_notes("input", *describe_new_nodes(self.select_shared_ids(graph), graph))
        return Result(table, evaluate_partition(graph, edges, partition), diagnostics, self)

    def predict_table(self, graph: Graph, context: RunContext, **_: Any) -> pl.DataFrame:
        partition = self.assign_nodes(graph, build_volume_graph(graph), context)
        return graph.build_id_frame().with_columns(community=partition)

    def find_locality(self, graph: Graph, context: RunContext) -> "Locality":
        from nodeloom.tasks.serving.node_table import Locality

        indices = self.lookup_nodes(graph)
        return Locality(None, (indices == UNKNOWN_INDEX) | self.is_isolated[indices])

    def assign_nodes(self, graph: Graph, edges: VolumeGraph, context: RunContext) -> AnyArray:
        """Known nodes keep their community numbers, unless they get their first neighbor."""
        indices = self.lookup_nodes(graph)
        indices = np.where(self.is_isolated[indices] & (edges.degrees > 0), UNKNOWN_INDEX, indices)
        return self.assigner.assign(graph, edges, indices, self.partition, context)

    def select_shared_ids(self, graph: Graph) -> pl.Series:
        """Return `ids`, or none of them if an inductive model gets a graph that only reuses them."""
        is_unrelated = self.known_ids is None and self.metadata.is_unrelated_graph(graph, self.ids)
        return self.ids.clear() if is_unrelated else self.ids

    def lookup_nodes(self, graph: Graph) -> AnyArray:
        if self.known_ids is None:
            return lookup_indices(self.select_shared_ids(graph), graph.ids)
        return lookup_training_indices(self.ids, graph)


def evaluate_partition(
    graph: Graph, edges: VolumeGraph, partition: AnyArray, null_model: NullModelComparison | None = None
) -> EvaluationResult:
    sizes = np.bincount(partition)
    metrics: dict[str, Any] = {
        "groups": int(np.count_nonzero(sizes)),
        "largest": int(sizes.max()),
        "alone": int(np.sum(sizes == 1)),
        "modularity": compute_modularity(edges, partition),
    }
    details = [format_count(metrics["largest"], "node"), *format_nonzero_count(metrics["alone"], "singleton")]
    overview = f"{format_community_count(metrics['groups'])} (the largest has {'; '.join(details)})"
    tables = []
    if null_model is None:
        findings = [f"{overview}, with modularity {metrics['modularity']:z.3f}."]
    else:
        highest, mean, std, graph_count, sample_size = null_model
        sample = (
            "the same degrees" if sample_size is None else f"{sample_size:,} nodes and a similar degree distribution"
        )
        baseline = {"modularity": mean, "deviation": std, "graphs": graph_count}
        metrics |= {"highest_modularity": highest, "baseline": baseline, "signal": null_model.is_significant}
        findings = [
            f"{overview}.",
            f"Maximizing modularity gives {highest:z.3f}, against {mean:z.3f} ± {std:.3f} on {graph_count} random "
            f"graphs with {sample}.",
        ]
        modularity = MetricValue("modularity", metrics["modularity"], mean)
        tables.append(MetricTable("For these communities", "random graphs", (modularity,)))
    agreement = compare_with_labels(graph.node_data.unambiguous_label, partition)
    if agreement:
        ami = MetricValue("adjusted mutual information", agreement["ami"], 0)
        ari = MetricValue("adjusted Rand index", agreement["ari"], 0)
        caption = f"Agreement on {format_count(agreement['nodes'], 'node')} with one label"
        tables.append(MetricTable(caption, "random partitions", (ami, ari)))
    remarks = (NO_STRUCTURE_REMARK,) if null_model and not null_model.is_significant else ()
    return EvaluationResult(metrics | {"agreement": agreement}, tuple(tables), remarks, tuple(findings))


def compare_with_labels(labels: pl.Series | None, partition: AnyArray) -> dict[str, Any] | None:
    """Return the clustering metrics on the nodes with exactly one label, or None without two distinct labels."""
    if labels is None:
        return None
    has_one_label = (~labels.str.contains("|", literal=True)).fill_null(False)
    labels = labels.filter(has_one_label)
    if labels.n_unique() < 2:
        return None
    scores = compute_clustering_metrics(labels.rank("dense").to_numpy(), partition[has_one_label.to_numpy()])
    return {"nodes": len(labels), **scores}


def format_community_count(count: int) -> str:
    return "1 community" if count == 1 else f"{count:,} communities"
