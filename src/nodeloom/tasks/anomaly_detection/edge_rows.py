"""Anomaly indicators from a node's incoming and outgoing rows: their counts, repeats, amounts and times."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nodeloom.backends.array_types import AnyArray
from nodeloom.config.errors import InputError
from nodeloom.features.event_times import get_type_store
from nodeloom.features.hops import GraphRows, Hop
from nodeloom.features.row_statistics import RowStatistics, divide_or_nan
from nodeloom.graph import Graph
from nodeloom.graph.pairs import PairSet
from nodeloom.graph.stores import EdgeStore
from nodeloom.runtime.diagnostics import Diagnostic, Diagnostics
from nodeloom.tasks.anomaly_detection.amounts import read_magnitudes
from nodeloom.tasks.anomaly_detection.indicators import AnomalyIndicator

MIN_BURST_ROW_COUNT = 5  # fewer rows are often close in time by chance
RECENT_FRACTION = 1 / 16  # of all rows of the edge type, by time


def drop_invalid_times(graph: Graph) -> tuple[Graph, Diagnostics]:
    """Return `graph` without the time columns that cannot be parsed, since the other indicators need none."""
    stores = []
    warnings = []
    for store in graph.edge_stores:
        try:
            _ = store.times
        except InputError as error:
            indices = {role: index for role, index in store.data.roles.indices.items() if role != "time"}
            store = replace(store, data=replace(store.data, roles=replace(store.data.roles, indices=indices)))
            warnings.append(Diagnostic("features", f"times are unused: {str(error).rstrip('.')}", is_warning=True))
        stores.append(store)
    return replace(graph, edge_stores=tuple(stores)), tuple(warnings)


def iter_row_indicators(
    rows: GraphRows, hops: Sequence[Hop], amount_columns: Mapping[str, Sequence[str]]
) -> Iterator[AnomalyIndicator]:
    """`hops` start at one node type, whose nodes get the values. `amount_columns` is by edge type."""
    hops = [hop for hop in hops if hop.edge_type in rows.stores]
    for name, hop in {hop.edge_type: hop for hop in hops}.items():
        store = rows.stores[name]
        if not store.foreign_key:
            yield from iter_repeat_indicators(rows.graph, store, hop.owner_type)
    for hop in hops:
        if hop.direction != "outgoing" or not rows.stores[hop.edge_type].foreign_key:  # that is the node's own row
            yield from iter_hop_indicators(rows, hop, amount_columns.get(hop.edge_type, ()))


def iter_repeat_indicators(graph: Graph, store: EdgeStore, node_type: str | None) -> Iterator[AnomalyIndicator]:
    pairs = np.column_stack([store.sources, store.targets])
    pair_set = PairSet(pairs, store.directed if graph.node_stores else graph.directed)
    endpoints = pair_set.pairs.ravel()
    row_counts = np.bincount(endpoints, np.bincount(pair_set.find_indices(pairs)).repeat(2), graph.num_nodes)
    means = divide_or_nan(row_counts, np.bincount(endpoints, minlength=graph.num_nodes))
    nodes = get_type_store(graph, node_type)
    label = f" {store.name!r}" if graph.node_stores else ""
    reason = f"unusually many repeated{label} edges"
    yield AnomalyIndicator(f"repeats{label}", np.log(means[nodes.start : nodes.stop]), 0.25, reason)


def iter_hop_indicators(rows: GraphRows, hop: Hop, amount_columns: Sequence[str]) -> Iterator[AnomalyIndicator]:
    graph = rows.graph
    hop_rows = rows.get_rows(hop)
    store = hop_rows.store
    statistics = RowStatistics(hop_rows, np.arange(len(get_type_store(graph, hop.owner_type).ids)), None, False)
    has_role = hop.direction != "incident" and hop.owner_type == hop.partner_type
    label = (f" {hop.direction}" if has_role else "") + (f" {store.name!r}" if graph.node_stores else "")
    if not hop.is_to_one and label:  # otherwise the degree and the repeats say the same
        yield AnomalyIndicator(f"count{label}", take_log(statistics.counts), 0.35, f"unusually many{label} rows")
    amounts = {repr(name): read_magnitudes(graph, store, name) for name in amount_columns}
    if store.weights is not None and graph.weights is not None:
        amounts["weight"] = store.weights
    for name, magnitudes in amounts.items():
        values = hop_rows.align_values(magnitudes)
        if name != "weight" or graph.node_stores:  # otherwise the indicator `weight` has the mean
            # The mean of the logarithms, so that an outlier moves its neighbors only a little.
            _, log_means = statistics.compute_sums(take_log(values))
            high_reason, low_reason = (f"unusually {level} {name} on its{label} edges" for level in ("high", "low"))
            yield AnomalyIndicator(f"amount {name}{label}", log_means, 0.1, high_reason, low_reason)
        if not hop.is_to_one:
            totals, _ = statistics.compute_sums(values)
            maxima = statistics.reduce_values(np.fmax, subtract_partner_means(take_log(values), hop_rows.partners))
            reason = f"unusually high total {name} on its{label} edges"
            yield AnomalyIndicator(f"total {name}{label}", take_log(totals), 0.5, reason)
            reason = f"unusually high {name} on one of its{label} edges"
            yield AnomalyIndicator(f"maximum {name}{label}", maxima, 0.5, reason)
    if store.has_times and hop_rows.times is not None and not hop.is_to_one:
        yield from iter_time_indicators(statistics, hop_rows.times, label)


def subtract_partner_means(values: AnyArray, partners: AnyArray) -> AnyArray:
    """Subtract the mean of the partner's other rows, so that an outlier does not make all its partners outliers."""
    is_valid = ~np.isnan(values)
    filled = np.where(is_valid, values, 0)
    other_sums = np.bincount(partners, filled)[partners] - filled
    means = divide_or_nan(other_sums, np.bincount(partners, is_valid)[partners] - 1)
    return np.asarray(values - np.where(np.isnan(means), filled.sum() / max(is_valid.sum(), 1), means))


def iter_time_indicators(statistics: RowStatistics, times: AnyArray, label: str) -> Iterator[AnomalyIndicator]:
    """Time is measured as the fraction of all rows that came earlier, so that a busy period is no anomaly."""
    sorted_times = np.sort(times[~np.isnan(times)])
    if not len(sorted_times):
        sorted_times = np.zeros(1)
    counts = statistics.reduce_values(np.add, ~np.isnan(times), 0)
    starts = sorted_times.searchsorted(statistics.reduce_values(np.fmin, times))
    stops = sorted_times.searchsorted(statistics.reduce_values(np.fmax, times), "right")
    spans = np.where(counts >= MIN_BURST_ROW_COUNT, (stops - starts) / len(sorted_times), np.nan)
    yield AnomalyIndicator(f"burst{label}", -take_log(spans), 0.6, f"its{label} rows fall in an unusually short period")
    is_recent = times >= sorted_times[int((1 - RECENT_FRACTION) * len(sorted_times))]
    expected = counts * is_recent.sum() / len(sorted_times)
    ratios = (1 + statistics.reduce_values(np.add, is_recent, 0)) / (1 + expected)
    values = np.where(counts > 0, np.log(ratios), np.nan)
    yield AnomalyIndicator(f"recency{label}", values, 0.35, f"unusually many of its{label} rows are recent")


def take_log(values: AnyArray) -> AnyArray:
    """Return NaN where a value is not positive."""
    return np.asarray(np.log(np.where(values > 0, values, np.nan)))
