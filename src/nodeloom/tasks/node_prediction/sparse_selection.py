"""`auto` for more labels than a dense `[nodes, labels]` matrix can hold."""

from dataclasses import replace
from functools import cache

from nodeloom.estimators.node_features import FeatureGroup
from nodeloom.estimators.registry import get_estimator_class
from nodeloom.model_selection.ensemble import Ensemble, SparseEnsemble, describe_selection, fit_sparse_ensemble
from nodeloom.runtime.diagnostics import create_notes
from nodeloom.tasks.node_prediction.ensembling import NodeSelection, NodeSelector, average_candidates, combine_estimates
from nodeloom.tasks.node_prediction.feature_fitting import (
    describe_features,
    fit_feature_state,
    fit_own_preparation,
    require_features,
)

MAX_NEIGHBORHOOD_NODES = 500_000  # beyond which the sparse MLP reads only each node's own features


def select_sparse_predictor(selector: NodeSelector) -> NodeSelection:
    """Average label propagation and an MLP on the node features, neither of which holds a `[nodes, labels]` matrix."""
    data = selector.data
    graph = data.examples
    context = selector.context
    split = selector.split
    preparation = fit_own_preparation(data, split)
    if data.cutoffs is None:  # propagation would cross later edges
        result = selector.evaluate("label propagation", get_estimator_class("node", "label_propagation")(sparse=True))
        if data.is_plain and not preparation.has_node_features:
            final = selector.refit("label propagation")
            notes = create_notes("method", "auto: label propagation, as the labels are too many for a dense model")
            notes += preparation.diagnostics
            return NodeSelection(
                final.predictor, data.state, result.outputs[selector.held_out_rows], final.outputs, notes
            )
    from nodeloom.estimators.sparse_mlp import SparseMLPEstimator  # imports torch

    matrix = graph.node_data.feature_matrix
    groups: tuple[FeatureGroup, ...] = ("attributes",)
    data.state = replace(data.state, preparation=preparation)
    if not data.is_plain or (graph.num_nodes <= MAX_NEIGHBORHOOD_NODES and not (matrix and matrix.is_large)):
        fit_feature_state(data, split)
        require_features(data)
        groups += data.graph_groups
    selector.evaluate("MLP", SparseMLPEstimator(groups))
    target = data.target
    rows = selector.split.validation
    outputs = selector.get_outputs()
    candidate_estimates = {name: values[rows] for name, values in outputs.items()}
    inductive: Ensemble[str] = SparseEnsemble(("MLP",), (1.0,), (1.0,))
    selected = fit_sparse_ensemble(candidate_estimates, target, rows).prune_members() if len(outputs) > 1 else inductive
    notes = describe_selection(selected, candidate_estimates, target, rows, context)
    notes += create_notes("method", "the labels are too many for the other candidates")
    fallback = inductive if "label propagation" in selected.members else None
    refit = cache(selector.refit)
    held_out_estimates, estimates = combine_estimates(
        selector,
        average_candidates(selector, selected),
        average_candidates(selector, fallback) if fallback else None,
        refit,
    )
    predictor = replace(selected, members=tuple(refit(name).predictor for name in selected.members))
    fitted_fallback = fallback and replace(fallback, members=(refit("MLP").predictor,))
    notes += describe_features(data.state)
    return NodeSelection(predictor, data.state, held_out_estimates, estimates, notes, fitted_fallback)
