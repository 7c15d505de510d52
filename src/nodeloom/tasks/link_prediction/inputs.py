"""The rows that `links` trains on and measures on, with their times and strengths."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from nodeloom.graph import Graph
from nodeloom.graph.edge_ratings import RatingScale
from nodeloom.graph.edge_subsets import split_edge_rows
from nodeloom.graph.interactions import Interactions, get_link_store
from nodeloom.graph.pairs import Pairs, PairSet
from nodeloom.graph.triples import ENTITY_COLUMNS
from nodeloom.runtime.diagnostics import Diagnostic, Diagnostics, create_notes
from nodeloom.runtime.formatting import format_count, format_name_list, format_nonzero_count
from nodeloom.tasks.link_prediction.held_out import HeldOutRows, find_overlap, read_test_rows

MIN_COPY_FRACTION = 0.99  # of an edge type's rows that join linked pairs, from which it is a copy of the links


@dataclass(frozen=True, eq=False)
class LinkInputs:
    graph: Graph  # has every node, and only the training rows
    edge_type: str | None
    scale: RatingScale | None
    non_edges: Pairs  # known by their label
    held_out: HeldOutRows | None
    diagnostics: Diagnostics
    held_out_diagnostics: Diagnostics = ()  # which a saved model does not keep

    @cached_property
    def rows(self) -> Interactions:
        return Interactions.from_store(self.graph, get_link_store(self.graph, self.edge_type), self.scale)

    @property
    def is_temporal(self) -> bool:
        return bool(self.graph.edge_stores) and self.rows.is_temporal

    @cached_property
    def has_repeats(self) -> bool:
        return self.is_temporal and self.rows.has_repeats(self.graph.directed)

    def find_copied_edge_types(self, uses_times: bool) -> tuple[str, ...]:
        """Return the other edge types that reveal held-out links, as a table of reversed links does.

        If `uses_times`, one with times reveals nothing, since it is cut at the same time as the links.
        """
        stores = [store for store in self.graph.edge_stores if self.edge_type not in (None, store.name)]
        stores = [store for store in stores if store.num_rows and not (uses_times and store.has_times)]
        if not stores:
            return ()
        parts = [self.rows.pairs, self.non_edges, *([self.held_out.all_rows.pairs] if self.held_out else [])]
        links = PairSet(np.concatenate(parts), directed=False)
        return tuple(
            store.name
            for store in stores
            if links.contains(np.column_stack([store.sources, store.targets])).mean() >= MIN_COPY_FRACTION
        )

    def remove_edge_types(self, names: tuple[str, ...]) -> Self:
        masks = {store.name: np.zeros(store.num_rows, bool) for store in self.graph.edge_stores if store.name in names}
        if not masks:
            return self
        note = f"not used, as a copy of the predicted edges: {format_name_list(list(map(repr, masks)))}"
        diagnostics = self.diagnostics + create_notes("input", note)
        return replace(self, graph=self.graph.select_edge_rows(masks), diagnostics=diagnostics)

    def remove_negative_rows(self) -> Self:
        """Turn the rows with a low rating or a negative sign into known non-edges."""
        if self.scale is None or (rows := self.rows).is_positive.all():
            return self
        graph = self.graph.select_edge_rows({get_link_store(self.graph, self.edge_type).name: rows.is_positive})
        graph = graph if self.graph.edge_stores else replace(graph, edge_stores=())
        note = f"{format_count(int(np.sum(~rows.is_positive)), 'row')} with a low rating or sign taken as non-edges"
        non_edges = np.concatenate([self.non_edges, rows.pairs[~rows.is_positive]])
        diagnostics = self.diagnostics + create_notes("target", note)
        return replace(self, graph=graph, non_edges=non_edges, diagnostics=diagnostics)


def read_link_inputs(
    graph: Graph,
    edge_type: str | None,
    non_edge_label: str | None,
    test: Any = None,
    *,
    require_label: bool = True,
    scale: RatingScale | None = None,
    fits_scale: bool = False,
    uses_times: bool = True,
) -> LinkInputs:
    """Divide the rows of `edge_type`. If `uses_times`, a held-out row may repeat a training pair at another time."""
    subsets = split_edge_rows(graph, non_edge_label, require_label, edge_type)
    train_graph = subsets.train_graph
    if fits_scale and non_edge_label != "" and (graph.edge_stores or graph.weights is not None or graph.relation_names):
        scale = RatingScale.fit(train_graph, get_link_store(train_graph, edge_type))
    diagnostics = subsets.diagnostics + (scale.describe() if scale else ())
    inputs = LinkInputs(train_graph, edge_type, scale, subsets.non_edges[:, ENTITY_COLUMNS], None, diagnostics)
    held_out = None
    if (roles := subsets.roles) is not None and (len(subsets.test) or len(subsets.validation)):
        rows = Interactions.from_store(graph, get_link_store(graph, edge_type), scale)
        held_out = HeldOutRows(
            "test" if len(subsets.test) else "validation",
            rows.select_rows(roles.is_edge & (roles.is_test if len(subsets.test) else roles.is_validation)),
            rows.select_rows(roles.is_edge & roles.is_held_out),
            subsets.test_non_edges[:, ENTITY_COLUMNS],
        )
    if test is not None:
        given = read_test_rows(test, graph, edge_type, non_edge_label, scale)
        held_out = (
            replace(given, all_rows=Interactions.concatenate([held_out.all_rows, given.rows])) if held_out else given
        )
    return inputs if held_out is None else attach_held_out_rows(inputs, held_out, uses_times)


def attach_held_out_rows(inputs: LinkInputs, held_out: HeldOutRows, uses_times: bool) -> LinkInputs:
    """Drop the rows that overlap training or are no positives, and say so."""
    train = inputs.rows if uses_times and inputs.has_repeats else replace(inputs.rows, times=None)
    directed = inputs.graph.directed
    rows = held_out.rows
    is_overlap = find_overlap(rows, train, directed)
    overlap_count = len(PairSet(rows.pairs[is_overlap], directed))
    noun = f"{held_out.name} edge"
    warnings = format_nonzero_count(overlap_count, noun, "left out of the metrics for overlap with a training edge")
    notes = format_nonzero_count(held_out.unknown_count, noun, "with an id that the graph lacks")
    notes += format_nonzero_count(int(np.sum(~rows.is_positive)), f"{held_out.name} row", "too low to be a positive")
    held_out = replace(
        held_out,
        rows=rows.select_rows(rows.is_positive & ~is_overlap),
        all_rows=held_out.all_rows.select_rows(~find_overlap(held_out.all_rows, train, directed)),
        overlap_count=overlap_count,
    )
    diagnostics = create_notes("split", *notes) + tuple(Diagnostic("split", text, is_warning=True) for text in warnings)
    return replace(inputs, held_out=held_out, held_out_diagnostics=diagnostics)
