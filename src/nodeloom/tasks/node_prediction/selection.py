"""Fits the predictor of a method: an MLP on embeddings, a GNN, or the ensemble of `auto`."""

from dataclasses import replace

from nodeloom.config import GNN, Auto, Method
from nodeloom.config.errors import InputError
from nodeloom.estimators.embedding import fit_embeddings
from nodeloom.estimators.node_dataset import NodeDataset
from nodeloom.estimators.registry import get_estimator_class
from nodeloom.evaluation.splitters import Split
from nodeloom.evaluation.targets import LabelTarget
from nodeloom.graph.structure import format_weight_hint
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import create_notes
from nodeloom.runtime.resources import require_memory
from nodeloom.tasks.node_prediction.candidates import evaluate_candidates
from nodeloom.tasks.node_prediction.ensembling import NodeSelection, NodeSelector, build_selection
from nodeloom.tasks.node_prediction.feature_fitting import fit_feature_state, fit_own_preparation
from nodeloom.tasks.node_prediction.sparse_selection import select_sparse_predictor

MAX_DENSE_ENTRIES = 30_000_000  # nodes × labels, beyond which `auto` keeps its estimates sparse


def select_predictor(data: NodeDataset, method: Method, split: Split, context: RunContext) -> NodeSelection:
    graph = data.graph
    target = data.target
    selector = NodeSelector(data, split, context)
    split = selector.split
    if not isinstance(method, Auto):
        require_memory(32 * graph.num_nodes * target.output_count, 'For so many labels, use `method="auto"`.')
    if not isinstance(method, Auto | GNN):
        from nodeloom.estimators.torch_mlp import TorchMLPEstimator  # imports torch

        embedding = data.shared.get_or_compute(
            "embedding", lambda: fit_embeddings(data.embedded_graph, method, context)
        )
        data.state = replace(data.state, preparation=fit_own_preparation(data, split), embedder=embedding.predictor)
        selector.evaluate("MLP", TorchMLPEstimator())
        notes = ["an MLP on these embeddings"]
        notes += [] if data.cutoffs is None else ["of the edges before the earliest label time"]
        return build_selection(selector, embedding.diagnostics + create_notes("method", " ".join(notes)))
    has_edges = len(graph.indices) and (graph.weights is None or graph.weights.any())
    if not has_edges and not fit_own_preparation(data, split).has_node_features:
        raise InputError(f"The graph has neither features nor edges of positive weight.{format_weight_hint(graph)}")
    if isinstance(method, GNN):
        if not data.is_plain:  # for the confidence of unreached nodes. The GNN describes its own features.
            data.state = replace(data.state, preparation=replace(fit_own_preparation(data, split), diagnostics=()))
        result = selector.evaluate(method.name, get_estimator_class("node", "gnn")(method))
        return build_selection(selector, create_notes("method", method.describe(["dimensions"])) + result.diagnostics)
    if isinstance(target, LabelTarget) and data.example_count * target.output_count > MAX_DENSE_ENTRIES:
        return select_sparse_predictor(selector)
    fit_feature_state(data, split)
    evaluate_candidates(selector, method.effort)
    return build_selection(selector, None)
