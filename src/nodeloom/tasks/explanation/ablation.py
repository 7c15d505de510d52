"""Measures how a `classify` model's prediction for one node changes when an input is removed.

It only calls the model, so it serves any ensemble. Many inputs are first screened in groups on a small neighborhood.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import issparse

from nodeloom.backends.array_types import AnyArray
from nodeloom.config.errors import InputError
from nodeloom.evaluation.targets import LabelTarget, MulticlassTarget
from nodeloom.graph import Graph
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, lookup_indices
from nodeloom.graph.subgraph import induce_subgraph, rank_nearby_nodes
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.runtime.formatting import format_count
from nodeloom.runtime.progress import Progress
from nodeloom.tasks.explanation import inputs
from nodeloom.tasks.explanation.inputs import NodeInput
from nodeloom.tasks.node_prediction.model import ClassifyModel, get_preparation

MAX_MEASURED_NODES = 4000  # in a larger graph, effects are measured on so many nearby nodes
MIN_SCREENED_NODES = 200
RANKED_HOP_COUNT = 4
MAX_REASONS_PER_GROUP = 8  # of features, of words and of neighbors
MAX_SINGLE_TRIALS = 48  # more inputs are removed in batches
BATCH_COUNT = 32
KEPT_BATCH_COUNT = 10
SCREENED_REFERENCE_COUNT = 2
MIN_EFFECT = 1e-6  # relative to the output; a smaller one is rounding


class Ablation(NamedTuple):
    label: str | None  # the predicted class or the most probable label; None for regression
    output: float  # its probability, or the predicted value
    effects: dict[NodeInput, float]
    diagnostics: Diagnostics


@dataclass(eq=False)
class Neighborhood:
    graph: Graph
    node: int
    compute_output: Callable[[Graph, int], float]

    @cached_property
    def output(self) -> float:
        return self.compute_output(self.graph, self.node)

    def measure_effect(self, removed: Sequence[NodeInput], reference_count: int) -> float:
        """Return the output minus its mean without `removed`, or 0 if the model rejects that input."""
        output = self.output
        indices = range(reference_count if any(item.references is not None for item in removed) else 1)
        graphs = (inputs.remove_inputs(self.graph, self.node, removed, index) for index in indices)
        try:
            return output - float(np.mean([self.compute_output(graph, self.node) for graph in graphs]))
        except InputError:  # the removed cells were the last values of a column
            return 0.0

    def screen_inputs(self, candidates: list[NodeInput]) -> list[NodeInput]:
        """Return the candidates with the largest effects, as far as removing them in batches reveals."""
        while len(candidates) > MAX_REASONS_PER_GROUP:
            is_last_round = len(candidates) <= MAX_SINGLE_TRIALS
            ranges = np.array_split(np.arange(len(candidates)), len(candidates) if is_last_round else BATCH_COUNT)
            batches = [[candidates[index] for index in indices] for indices in ranges]
            batches.sort(key=lambda batch: -abs(self.measure_effect(batch, SCREENED_REFERENCE_COUNT)))
            kept_batches = batches[: MAX_REASONS_PER_GROUP if is_last_round else KEPT_BATCH_COUNT]
            candidates = [item for batch in kept_batches for item in batch]
        return candidates


def measure_reasons(model: ClassifyModel, graph: Graph, node: int, context: RunContext) -> Ablation:
    """Return the prediction for the index `node` of the prepared `graph`, and the effects of its main inputs."""
    member_ids = [ids for ids in model.list_member_ids() if ids is not None]
    is_unrelated = model.metadata.is_unrelated_graph(graph, max(member_ids, key=len, default=model.training_ids))
    label, column, output, notes = predict_node(model, graph, node, is_unrelated, context)
    ranking = rank_nearby_nodes(graph, node, RANKED_HOP_COUNT)

    def compute_output(subgraph: Graph, index: int) -> float:
        data, estimates = model.estimate(subgraph, replace(context, quiet=True), is_unrelated)
        row = inputs.locate_node(subgraph, index)[1]
        y_pred, _, probabilities = model.predictor.decode_with_probabilities(estimates[[row]], data.target, True)
        return float(y_pred[0] if probabilities is None else probabilities[0, column])

    def create_neighborhood(node_count: int) -> Neighborhood:
        nodes: AnyArray = np.sort(ranking[:node_count])
        return Neighborhood(induce_subgraph(graph, nodes), int(nodes.searchsorted(node)), compute_output)

    measured = create_neighborhood(MAX_MEASURED_NODES)
    encoder = get_preparation(model.predictor, model.feature_state).get_node_encoder(graph.labeled_type)
    text_columns = {each.name.casefold() for each in encoder.table.encoder.text_encoders}
    neighbors = inputs.list_neighbors(measured.graph, measured.node, model.training_ids)
    groups = [
        inputs.list_features(graph, node, text_columns),
        inputs.list_text_words(graph, node, text_columns),
        neighbors,
    ]
    screened = create_neighborhood(min(MIN_SCREENED_NODES + len(neighbors), MAX_MEASURED_NODES))
    effects = {}
    with Progress("explaining", sum(map(len, groups)), "inputs", context.quiet) as progress:
        for group in groups:
            for item in screened.screen_inputs(group):
                effects[item] = measured.measure_effect([item], len(inputs.REFERENCE_QUANTILES))
            progress.advance(len(group))

    if (input_count := sum(map(len, groups))) > len(effects):
        notes.append(f"screening kept {len(effects)} of {format_count(input_count, 'input')}")
    if measured.graph is not graph:
        notes.append(f"the effects are approximate, as they are measured on the {MAX_MEASURED_NODES:,} nearest nodes")
    min_effect = MIN_EFFECT * (output if label is not None else model.predictor.target_spec.standard_deviation)
    effects = {item: effect for item, effect in effects.items() if abs(effect) > min_effect}
    return Ablation(label, output, effects, create_notes("method", *notes))


def predict_node(
    model: ClassifyModel, graph: Graph, node: int, is_unrelated: bool, context: RunContext
) -> tuple[str | None, int, float, list[str]]:
    """Return the node's predicted label, the index of its output, that output on the whole graph, and notes."""
    data, estimates = model.estimate(graph, context, is_unrelated)
    row = inputs.locate_node(graph, node)[1]
    indices = lookup_indices(model.training_ids, data.examples.ids)
    indices[:] = UNKNOWN_INDEX if is_unrelated else indices
    notes = []
    if indices[row] != UNKNOWN_INDEX:
        notes.append("the model has seen this node's own label, which no effect includes")
    y_pred, _, probabilities = model.predictor.decode_with_probabilities(estimates[[row]], data.target, True)
    if probabilities is None or not isinstance(data.target, LabelTarget):
        return None, 0, float(y_pred[0]), notes
    column = int(y_pred[0] if isinstance(data.target, MulticlassTarget) else probabilities.argmax())
    is_unreached = model.find_unreached(data, indices)
    if is_unreached[row] and not issparse(estimates):
        predictions, _ = model.recalibrate(data, is_unreached, model.predictor.build_predictions(estimates, data))
        assert predictions.probabilities is not None
        probabilities = predictions.probabilities[[row]]
        notes.append("no training label is near, so the probability is shrunk after the effects are measured")
    return data.target.names[column], column, float(probabilities[0, column]), notes
