"""Statistics of the rows of one hop, for queries `(owner, cutoff)`."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nodeloom.backends.array_types import AnyArray
from nodeloom.features.event_index import EventRanges
from nodeloom.features.hops import HopRows
from nodeloom.features.row_encoder import RowColumn

WINDOW_DIVISORS = (4, 16, 64)  # of the time span of the training rows
DECAY_DIVISORS = (8, 32, 128)  # of the same span, which give the time constants of exponential decay
MIN_DECAYED_COUNT = 0.03  # added before the logarithm
LATEST_ROW_COUNT = 5


class Statistic(NamedTuple):
    name: str
    values: AnyArray  # for each query. NaN where it is undefined.
    reducers: tuple[str, ...] = ()  # how it is combined over several owners. With none, it serves single owners only.
    is_component: bool = False


class RowStatistics:
    """With `is_detailed` false, only the statistics that have reducers are computed."""

    def __init__(self, rows: HopRows, owners: AnyArray, cutoffs: AnyArray | None, is_detailed: bool) -> None:
        self.rows = rows
        self.index = rows.index
        self.owners = owners
        self.cutoffs = cutoffs
        self.is_detailed = is_detailed
        self.ranges = self.index.find_ranges(owners, cutoffs)
        self.counts = self.ranges.counts
        self.ends = self.index.locate_ends(self.ranges)
        self.last_rows = self.index.get_last_rows(self.ranges)
        self.now: AnyArray | None = None  # the time from which ages are measured
        if rows.times is not None:
            latest = np.full(len(owners), np.fmax.reduce(rows.times, initial=-np.inf))
            self.now = latest if cutoffs is None else np.where(np.isnan(cutoffs), latest, cutoffs)

    def reduce_values(self, ufunc: np.ufunc, values: AnyArray, empty: float = np.nan) -> AnyArray:
        if not len(self.owners):  # only the names are needed
            return np.zeros(0)
        scan = self.index.scan_values(ufunc, values)
        scan[-1] = empty
        return np.asarray(scan[self.ends])

    def iter_statistics(self, columns: Iterable[RowColumn], time_span: float) -> Iterator[Statistic]:
        """`columns` have a value for each row of the hop."""
        if self.rows.hop.is_to_one:
            yield from self.iter_last_values(columns)
            return
        yield Statistic("count", self.counts, ("mean", "sum", "min", "max"))
        if self.is_detailed and not self.rows.hop.is_exclusive:
            distinct_counts = self.reduce_values(np.add, self.rows.is_new_partner, 0)
            yield Statistic("distinct partners", distinct_counts)
            yield Statistic("rows per partner", divide_or_nan(self.counts, distinct_counts))
        hop = self.rows.hop
        if self.is_detailed and hop.owner_type == hop.partner_type and hop.direction != "incident":
            reciprocated = self.rows.reciprocated_index.find_ranges(self.owners, self.cutoffs).counts
            yield Statistic("share of reciprocated rows", reciprocated / (self.counts + 1))
            yield Statistic("log count of unreciprocated rows", np.log1p(self.counts - reciprocated))
        yield from self.iter_decayed_counts("rows", True, time_span)
        windows = self.find_windows(time_span)
        yield from self.iter_time_statistics(windows)
        for column in columns:
            yield from self.iter_column_statistics(column, windows)
            if column.kind == "signed":
                yield from self.iter_decayed_counts(f"negative {column.name}", column.values < 0, time_span)

    def iter_decayed_counts(self, name: str, is_counted: AnyArray | bool, time_span: float) -> Iterator[Statistic]:
        """Each row counts exp(-age / time constant). The sums are in log space, where no time overflows."""
        times = self.rows.times
        if times is None or self.now is None or not self.is_detailed or not time_span:
            return
        times = np.where(is_counted & np.isfinite(times), times, -np.inf)
        now = np.where(np.isfinite(self.now), self.now, 0)  # infinite only without any row
        for divisor in DECAY_DIVISORS:
            rate = divisor / time_span
            sums = self.reduce_values(np.logaddexp, rate * times, -np.inf) - rate * now
            values = np.logaddexp(sums, np.log(MIN_DECAYED_COUNT))
            yield Statistic(f"log count of {name}, decayed over 1/{divisor} of the history", values)

    def iter_last_values(self, columns: Iterable[RowColumn]) -> Iterator[Statistic]:
        yield Statistic("count", self.counts, ("mean",))
        if self.now is not None and self.rows.times is not None:
            yield Statistic("age", self.now - take_or_nan(self.rows.times, self.last_rows), ("mean", "min"))
        for name, kind, values in columns:
            reducers = ("mean", "sum", "min", "max") if kind in ("number", "signed") else ("mean",)
            yield Statistic(name, take_or_nan(values, self.last_rows), reducers, kind == "component")

    def find_windows(self, time_span: float) -> dict[str, EventRanges]:
        if self.now is None or not self.is_detailed or not time_span:
            return {}
        windows = {}
        for divisor in WINDOW_DIVISORS:
            starts = self.index.find_ranges(self.owners, self.now - time_span / divisor).stops
            windows[f"in the last 1/{divisor} of the history"] = EventRanges(starts, self.ranges.stops)
        return windows

    def iter_time_statistics(self, windows: dict[str, EventRanges]) -> Iterator[Statistic]:
        times = self.rows.times
        if times is None or self.now is None:
            return
        last = self.reduce_values(np.fmax, times)
        first = self.reduce_values(np.fmin, times)
        yield Statistic("time since the last row", self.now - last, ("mean", "min"))
        yield Statistic("time since the first row", self.now - first, ("mean", "min"))
        if self.is_detailed:
            yield Statistic("time span", last - first)
            yield Statistic("mean age", self.now - self.compute_sums(times)[1])
            yield Statistic("mean interval", divide_or_nan(last - first, self.counts - 1))
            yield Statistic("last interval", last - take_or_nan(times, self.index.get_last_rows(self.ranges, 1)))
        for window, ranges in windows.items():
            yield Statistic(f"count {window}", ranges.counts)

    def iter_column_statistics(self, column: RowColumn, windows: dict[str, EventRanges]) -> Iterator[Statistic]:
        name, kind, values = column
        sums, means = self.compute_sums(values)
        if kind == "component":
            yield Statistic(f"mean {name}", means, ("mean",), True)
            return
        if kind == "share":
            yield Statistic(f"share of {name}", means, ("mean",))
            yield Statistic(f"count of {name}", sums)
            return
        yield Statistic(f"mean {name}", means, ("mean", "min", "max"))
        yield Statistic(f"sum of {name}", sums, ("sum",))
        yield Statistic(f"min {name}", self.reduce_values(np.fmin, values), ("min",))
        yield Statistic(f"max {name}", self.reduce_values(np.fmax, values), ("max",))
        if kind == "signed":
            negative_counts, shares = self.compute_sums(values < 0)
            yield Statistic(f"share of negative {name}", shares, ("mean", "max"))
            yield Statistic(f"count of negative {name}", negative_counts)
        if not self.is_detailed:
            return
        with np.errstate(over="ignore", invalid="ignore"):  # a result that is not finite becomes a missing value
            variances = self.compute_sums(np.square(values))[1] - np.square(means)
        yield Statistic(f"standard deviation of {name}", np.sqrt(np.maximum(variances, 0)))
        if self.now is not None:
            filled = np.nan_to_num(values)
            latest = self.ranges.keep_latest(LATEST_ROW_COUNT)
            latest_means = divide_or_nan(self.index.sum_values(filled, latest), latest.counts)
            yield Statistic(f"last {name}", take_or_nan(values, self.last_rows))
            yield Statistic(f"mean {name} of the last {LATEST_ROW_COUNT} rows", latest_means)
            for window, ranges in list(windows.items())[:2]:
                yield Statistic(f"sum of {name} {window}", self.index.sum_values(filled, ranges))

    def compute_sums(self, values: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return the sum and the mean of the finite `values`."""
        counts = self.counts
        if not (is_valid := np.isfinite(values)).all():
            counts = self.reduce_values(np.add, is_valid, 0)
            values = np.where(is_valid, values, 0)
        sums = self.reduce_values(np.add, values, 0)
        return sums, divide_or_nan(sums, counts)


def divide_or_nan(numerators: AnyArray, denominators: AnyArray) -> AnyArray:
    return np.asarray(numerators / np.where(denominators > 0, denominators, np.nan))


def take_or_nan(values: AnyArray, rows: AnyArray) -> AnyArray:
    """Return `values[rows]` as floats, with NaN for the row -1."""
    return np.where(rows >= 0, values[rows], np.nan) if len(values) else np.full(len(rows), np.nan)
