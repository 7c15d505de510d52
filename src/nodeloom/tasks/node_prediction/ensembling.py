"""Weights the evaluated candidates, refits the selected ones, and combines their estimates."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from nodeloom.estimators.node_dataset import NodeDataset
from nodeloom.estimators.node_dataset_types import TypedDataset
from nodeloom.estimators.node_features import NodeFeatureState
from nodeloom.estimators.node_stacking import fit_stacked_ensemble, suits_stacking
from nodeloom.estimators.unreached import find_unreached_nodes, fit_reach, replace_rows
from nodeloom.evaluation.splitters import Split
from nodeloom.model_selection.ensemble import Ensemble, describe_selection, fit_ensemble, fit_scale
from nodeloom.model_selection.selector import ModelSelector
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.tasks.node_prediction.feature_fitting import describe_features


class NodeSelector(ModelSelector[NodeDataset, Any]):
    """Validation nodes of a class without training examples are held out and scored, but select nothing."""

    def __init__(self, data: NodeDataset, split: Split, context: RunContext) -> None:
        super().__init__(data, replace(split, validation=data.target.filter_learnable(split.validation)), context)
        self.held_out_rows = split.validation


class WeightedCandidates(NamedTuple):
    ensemble: Ensemble[str]
    held_out_estimates: Any  # of the validation nodes


@dataclass(frozen=True, eq=False)
class NodeSelection:
    predictor: Any
    feature_state: NodeFeatureState  # what `predictor` needs of `data.state`
    held_out_estimates: Any  # of the validation nodes, from the training nodes alone
    estimates: Any  # after any refit
    diagnostics: Diagnostics
    fallback: Ensemble[Any] | None = None  # of inductive members, which predict the nodes that no label reaches


def build_selection(selector: NodeSelector, diagnostics: Diagnostics | None) -> NodeSelection:
    """Weight the evaluated candidates and refit the selected ones. Without `diagnostics`, describe the comparison."""
    data = selector.data
    target = data.target
    rows = selector.split.validation
    outputs = selector.get_outputs()
    is_stacked = diagnostics is None and isinstance(data, TypedDataset) and suits_stacking(target, selector.split)
    is_stacked &= len(rows) == len(selector.held_out_rows)
    selected = weight_candidates(selector, outputs, is_stacked)
    if diagnostics is None:
        estimates = {
            name: target.outputs_to_estimates(fit_scale(values[rows], target, rows) * values[rows])
            for name, values in outputs.items()
        }
        weights = Ensemble(selected.ensemble.members, selected.ensemble.scales, selected.ensemble.weights)
        diagnostics = describe_selection(weights, estimates, target, rows, selector.context)
        diagnostics += create_notes("method", "stacked on the validation nodes") if is_stacked else ()
    seed_labels = data.get_seed_labels(selector.split.merge_validation().train)
    state = replace(data.state, seed_labels=seed_labels)
    inductive = {
        name: outputs[name] for name in outputs if selector.results[name].predictor.get_known_ids(state) is None
    }
    fallback = None
    # Without features, embeddings still say more about a known node than its degrees do, even where no label is near.
    if (
        inductive
        and (not data.is_plain or data.state.preparation.has_node_features)
        and not inductive.keys() >= set(selected.ensemble.members)
    ):
        fallback = weight_candidates(selector, inductive, is_stacked)
    refit = cache(selector.refit)
    held_out_estimates, final_estimates = combine_estimates(selector, selected, fallback, refit)

    def build_ensemble(named: Ensemble[str]) -> Ensemble[Any]:
        # The members share one copy of the seed labels, in the feature state.
        return replace(named, members=tuple(replace(refit(name).predictor, seed_labels=None) for name in named.members))

    names = selected.ensemble.members + (fallback.ensemble.members if fallback else ())
    groups = {group for name in names for group in refit(name).predictor.feature_groups}
    state = data.state.restrict_to_groups(groups, seed_labels)
    diagnostics += describe_features(state)
    predictor = build_ensemble(selected.ensemble)
    fitted_fallback = build_ensemble(fallback.ensemble) if fallback else None
    return NodeSelection(predictor, state, held_out_estimates, final_estimates, diagnostics, fitted_fallback)


def weight_candidates(selector: NodeSelector, outputs: dict[str, Any], is_stacked: bool) -> WeightedCandidates:
    target = selector.data.target
    rows = selector.split.validation
    if is_stacked:
        return WeightedCandidates(*fit_stacked_ensemble(outputs, target, rows, selector.context.create_rng()))
    return average_candidates(selector, fit_ensemble(outputs, target, rows, selector.context).prune_members())


def average_candidates(selector: NodeSelector, ensemble: Ensemble[str]) -> WeightedCandidates:
    rows = selector.held_out_rows
    estimates = ensemble.combine_outputs(lambda name: selector.results[name].outputs[rows], selector.data.target)
    return WeightedCandidates(ensemble, estimates)


def combine_estimates(
    selector: NodeSelector,
    selected: WeightedCandidates,
    fallback: WeightedCandidates | None,
    refit: Callable[[str], Any],
) -> tuple[Any, Any]:
    """Return the estimates of the validation nodes, and the final ones. `fallback` predicts the unreached nodes."""
    data = selector.data
    split = selector.split
    estimates = selected.ensemble.combine_outputs(lambda name: refit(name).outputs, data.target)
    if fallback is None or (reach := fit_reach(data, split)) is None:
        return selected.held_out_estimates, estimates
    is_unreached = find_unreached_nodes(data, split.train, reach)[selector.held_out_rows]
    held_out_estimates = replace_rows(selected.held_out_estimates, fallback.held_out_estimates, is_unreached)
    seeds = replace(split, validation=selector.held_out_rows).merge_validation().train
    is_unreached = find_unreached_nodes(data, seeds, reach)
    inductive_estimates = fallback.ensemble.combine_outputs(lambda name: refit(name).outputs, data.target)
    return held_out_estimates, replace_rows(estimates, inductive_estimates, is_unreached)
