"""`EventIndex` against brute force."""

import numpy as np
import pytest

from nodeloom.features.event_index import EventIndex


@pytest.mark.parametrize("key_scale", [1, 2**58])
@pytest.mark.parametrize("has_times", [False, True])
@pytest.mark.parametrize("row_count", [0, 1, 300])
def test_event_index_matches_brute_force(row_count, has_times, key_scale):
    rng = np.random.default_rng(row_count)
    keys = rng.geometric(0.3, row_count).clip(max=12) * key_scale
    times = np.where(rng.random(row_count) < 0.1, np.nan, rng.integers(20, size=row_count))
    values = rng.normal(size=row_count)
    partners = rng.integers(6, size=row_count)
    queries = rng.integers(15, size=100) * key_scale
    cutoffs = np.where(rng.random(100) < 0.1, np.nan, rng.integers(22, size=100))
    index = EventIndex(keys, times if has_times else None)
    ranges = index.find_ranges(queries, cutoffs)
    actual = np.c_[
        ranges.counts,
        index.sum_values(values, ranges),
        index.sum_values(values, ranges.keep_latest(3)),
        index.reduce_values(np.fmax, values, ranges, -np.inf),
        index.sum_values(index.mark_first_occurrences(partners), ranges),
        index.get_last_rows(ranges, 1),
    ]
    member_queries, member_rows = index.expand_ranges(ranges)
    for query, (key, cutoff) in enumerate(zip(queries, cutoffs, strict=True)):
        rows = np.flatnonzero((keys == key) & ((times < cutoff) | np.isnan(cutoff) | (not has_times)))
        rows = rows[np.argsort(times[rows], kind="stable")] if has_times else rows
        sums = [values[rows].sum(), values[rows[-3:]].sum(), values[rows].max(initial=-np.inf)]
        expected = [len(rows), *sums, len(set(partners[rows])), rows[-2] if len(rows) > 1 else -1]
        np.testing.assert_allclose(actual[query], expected, atol=1e-12)
        np.testing.assert_array_equal(member_rows[member_queries == query], rows)
