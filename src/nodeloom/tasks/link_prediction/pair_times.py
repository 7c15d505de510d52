"""The time column of `pairs` and `test`."""

import numpy as np

from nodeloom.backends.array_types import Float64Array
from nodeloom.config import ReadOptions
from nodeloom.graph.stores import EdgeStore
from nodeloom.io.queries import PairTable
from nodeloom.runtime.diagnostics import Diagnostic, Diagnostics
from nodeloom.tables.dates import holds_times, parse_times
from nodeloom.tables.edge_roles import holds_timestamps, infer_time_roles
from nodeloom.tables.numbers import parse_numbers
from nodeloom.tables.roles import find_named_columns
from nodeloom.tasks.serving.edge_input import check_time_kind

LABEL_VALUES = [-1, 0, 1]  # an unnamed third column of only these is no time
MAX_SPAN_COUNT = 100  # durations of the graph's history after its last event, beyond which a time has another unit


def read_pair_times(query: PairTable, store: EdgeStore) -> Float64Array | None:
    """The time column is named as in `store` or conventionally. Without names, it is placed so, or is the third."""
    if not store.has_times:
        return None
    table = query.table
    store_index = store.data.roles.indices["time"]
    name = store.data.table.names[store_index]
    others = [index for index in range(len(table.columns)) if index not in query.endpoint_indices]
    matches = [index for index in find_named_columns(table, name) if index in others] if name else []
    if not any(table.names) and others:
        index = store_index if store_index in others else others[0]
        values = parse_numbers(table, table.columns[index]).values
        # A file's third column may instead hold labels, or ratings that lie before every time.
        is_other = np.isin(values, LABEL_VALUES).all() or (values < find_time_range(store)[0]).all()
        matches = [index] if holds_times(table.columns[index]) and not (table.lines is not None and is_other) else []
    roles = infer_time_roles(table, next(iter(matches), None), others, ReadOptions())
    if not roles:
        return None
    column = table.columns[roles["time"]]
    check_time_kind(table, column, store.data)
    return parse_times(table, column, table.columns[roles["time of day"]] if "time of day" in roles else None)


def find_time_range(store: EdgeStore) -> tuple[float, float]:
    assert store.times is not None
    return np.fmin.reduce(store.times, initial=np.inf), np.fmax.reduce(store.times, initial=-np.inf)


def describe_pair_times(query: PairTable, times: Float64Array | None, store: EdgeStore) -> Diagnostics:
    """Warn if `times` seem to have another unit than those of `store`, or are None beside a column of timestamps."""
    if times is not None:
        first, last = find_time_range(store)
        if first < last and ((times < first) | (times > last + MAX_SPAN_COUNT * (last - first))).all():
            problem = "the times of `pairs` lie before every event, or very long after the last. Check their unit"
            return (Diagnostic("input", problem, is_warning=True),)
        return ()
    for index, column in enumerate(query.table.columns):
        if index not in query.endpoint_indices and holds_timestamps(column):
            problem = f"the column {column.name!r} of `pairs` is ignored, so each score sees every event"
            return (Diagnostic("input", f"{problem}. If it is the pair's time, name it 'time'", is_warning=True),)
    return ()
