"""Which labels the features of an edge row may use. Training rows see what the rows to predict will see."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np

from nodeloom.backends.array_types import AnyArray
from nodeloom.features.edge_rows import EdgeRows
from nodeloom.features.parent_groups import MIN_PARENT_COUNT
from nodeloom.features.weisfeiler_lehman import hash_splitmix64

MIN_SNAPSHOT_FRACTION = 0.1
TEMPORAL_FOLD_COUNTS = ((2_000_000, 3), (np.inf, 2))  # each fold repeats every snapshot
LAG_QUANTILE_COUNT = 64
MIN_COLD_FRACTION = 0.1
MIN_TEMPORAL_RATE_GAP = 0.1  # a smaller mismatch is not worth the folds, which a table with times otherwise avoids
MAX_REPEAT_RATIO = 0.2  # how often a row to predict repeats a labeled pair, relative to a labeled row
MIN_RECIPROCAL_COUNT = 20  # of agreeing pairs, to overrule a declared direction
MAX_DISAGREEMENT = 0.002
Snapshots = Iterator[tuple[AnyArray, AnyArray]]  # the visible rows, and the rows whose features they give


def hash_columns(*columns: AnyArray) -> AnyArray:
    """Return a hash of each row of the non-negative integer `columns`, which is the same in every process."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes = hash_splitmix64(hashes + column.astype(np.uint64))
    return hashes


def hash_copies(rows: EdgeRows, contents: AnyArray, is_symmetric: bool) -> AnyArray:
    """Return a hash that is equal for listings of one edge: duplicate rows, and reversed ones if `is_symmetric`."""
    if not is_symmetric:
        return hash_columns(rows.sources, rows.targets, contents)
    if rows.times is None:  # the columns of a reversed row may be swapped or renumbered
        is_reversed = np.bincount(rows.pair_indices, minlength=2 * len(rows))[rows.pair_indices ^ 1] > 0
        contents = np.where(is_reversed, 0, contents)
    return hash_columns(np.minimum(rows.sources, rows.targets), np.maximum(rows.sources, rows.targets), contents)


def infer_symmetry(rows: EdgeRows, labeled: AnyArray, values: AnyArray, directed: bool | None) -> bool:
    """Return whether a reversed row lists the same edge. Reversed rows with different labels are different edges."""
    if directed is False or rows.is_bipartite:
        return directed is False
    pairs = rows.pair_indices[labeled]
    means = np.full(2 * len(rows), np.nan)
    means[pairs] = values[labeled]
    differences = means[::2] - means[1::2]
    differences = differences[~np.isnan(differences)]
    if np.count_nonzero(differences) > MAX_DISAGREEMENT * len(differences):
        return False
    return not directed or len(differences) >= MIN_RECIPROCAL_COUNT


def match_keys(keys: AnyArray, mask: AnyArray) -> AnyArray:
    """Return whether each of `keys` also occurs where `mask` is true."""
    groups = np.unique(keys, return_inverse=True)[1]
    return np.asarray(np.bincount(groups, mask)[groups] > 0)


def select_by_size(table: tuple[tuple[float, float], ...], count: int) -> float:
    """`table` holds pairs of a maximum `count` and a value."""
    return next(value for max_count, value in table if count <= max_count)


def estimate_cold_fractions(
    is_warm: Sequence[AnyArray], reference: AnyArray, queried: AnyArray, min_gap: float = 0.0
) -> tuple[float, ...]:
    """Return the fractions of pairs, targets and sources to hide so that the `reference` rows resemble the `queried`.

    Args:
        is_warm: For the pair, the target and the source, whether each row sees a label with the same one.
        min_gap: The smallest difference of the two rates that is corrected.
    """
    has_warm_endpoints = is_warm[1] & is_warm[2]  # a cold endpoint implies a cold pair
    fractions = []
    for index, mask in enumerate(is_warm):
        expected, actual = (mask[rows if index else rows[has_warm_endpoints[rows]]] for rows in (queried, reference))
        fraction = 0.0
        if len(expected) and actual.any():
            margin = 0.5 / len(expected) ** 0.5  # keeps a few rows to predict from deciding by chance
            if actual.mean() - expected.mean() - margin >= max(MIN_COLD_FRACTION * actual.mean(), min_gap):
                fraction = max(1 - (expected.sum() + 1) / (len(expected) + 2) / actual.mean(), 0)
        fractions.append(float(fraction))
    return tuple(fractions)


class RowFolds(NamedTuple):
    """Each array has one entry per row."""

    folds: AnyArray  # the fold whose labels the row does not see
    memberships: AnyArray  # a bit for that fold, and for the folds of the row's other cold keys
    is_cold: AnyArray  # its pair, source or target is cold
    target_folds: AnyArray  # of a cold target, or else -1
    is_blind: AnyArray  # both endpoints are cold. One fold cannot hide both, so the row sees no label.

    def exclude_folds(self, is_visible: AnyArray, *folds: int) -> AnyArray:
        return np.asarray(is_visible & (self.memberships & sum(1 << fold for fold in folds) == 0))


@dataclass(frozen=True)
class CrossFitting:
    """Without times: a labeled row sees the labels of the other folds, and any other row sees all.

    If the rows to predict often have a pair, source or target without labels, that fraction of the pairs, sources or
    targets is *cold*: it lies wholly in one fold. If they almost never repeat a labeled row's source and target, all
    repeats do.
    """

    fold_count: int
    cold_fractions: tuple[float, ...]  # of the keys of `list_keys`
    salt: int
    groups_repeats: bool = False  # rows with equal source and target are in one fold

    @staticmethod
    def list_keys(rows: EdgeRows) -> tuple[AnyArray, ...]:
        pairs = np.minimum(rows.sources, rows.targets) + (np.maximum(rows.sources, rows.targets).astype(np.int64) << 32)
        return pairs, rows.targets, rows.sources

    @classmethod
    def fit(
        cls, rows: EdgeRows, copies: AnyArray, labeled: AnyArray, queried: AnyArray, fold_count: int, salt: int
    ) -> Self:
        distinct = labeled[np.unique(copies[labeled], return_index=True)[1]]
        is_labeled = np.bincount(labeled, minlength=len(rows)) > 0
        queried = queried[~match_keys(copies, is_labeled)[queried]]
        if not len(queried):
            return cls(fold_count, (0.0, 0.0, 0.0), salt)
        is_repeat, *is_warm = (
            np.bincount(keys[distinct], minlength=int(keys.max()) + 1)[keys] > is_labeled
            for keys in (rows.pair_indices, rows.pair_indices // 2, rows.targets, rows.sources)
        )
        # A fraction is too lenient here: coincidental repeats would leave validation rows with a repeat.
        queried_rate = is_repeat[queried].mean()
        max_rate = min(MAX_REPEAT_RATIO * (rate := is_repeat[distinct].mean()), (rate - len(queried) ** -0.5) / 2)
        return cls(fold_count, estimate_cold_fractions(is_warm, distinct, queried), salt, bool(queried_rate < max_rate))

    def iter_cold_keys(self, rows: EdgeRows) -> Iterator[tuple[int, AnyArray, AnyArray]]:
        """Yield the index of each kind of key that can be cold, its hash in each row, and whether it is cold there."""
        for index, (keys, fraction) in enumerate(zip(self.list_keys(rows), self.cold_fractions, strict=True)):
            if fraction:
                hashes = hash_columns(keys, np.full(len(rows), index))
                yield index, hashes, hashes / 2.0**64 < fraction

    def assign_groups(self, rows: EdgeRows, copies: AnyArray) -> AnyArray:
        """Return a hash that is equal for the rows that must not see each other's labels."""
        groups = hash_columns(rows.sources, rows.targets) if self.groups_repeats else copies
        for _, hashes, is_cold in self.iter_cold_keys(rows):
            groups = np.where(is_cold, hashes, groups)
        if groups is not copies:
            _, first_rows, inverse = np.unique(copies, return_index=True, return_inverse=True)
            groups = groups[first_rows[inverse]]
        return hash_splitmix64(groups + np.uint64(self.salt))

    def assign_folds(self, rows: EdgeRows, groups: AnyArray) -> RowFolds:
        fold_count = np.uint64(self.fold_count)
        folds = (groups % fold_count).astype(np.int8)
        memberships = np.int16(1) << folds
        key_folds = np.full((len(self.cold_fractions), len(rows)), -1, np.int8)
        for index, hashes, is_cold in self.iter_cold_keys(rows):
            key_folds[index, is_cold] = hash_splitmix64(hashes[is_cold] + np.uint64(self.salt)) % fold_count
            memberships[is_cold] |= np.int16(1) << key_folds[index, is_cold]
        masks = key_folds >= 0
        return RowFolds(folds, memberships, masks[0] | masks[1] | masks[2], key_folds[1].copy(), masks[1] & masks[2])

    def select_evaluable_rows(self, folds: RowFolds, groups: AnyArray, rows: AnyArray, fold: int | None) -> AnyArray:
        """A predictor may recognize the target of a blind row by its features, so that target must be held out too.

        Return the blind `rows` whose target is in `fold`, by default their own, and the same fraction of the others.
        """
        if not folds.is_blind[rows].any():
            return rows
        is_held_out = folds.target_folds[rows] == (folds.folds[rows] if fold is None else fold)
        is_sampled = hash_splitmix64(groups[rows]) % np.uint64(self.fold_count) == 0
        return np.asarray(rows[np.where(folds.is_blind[rows], is_held_out, is_sampled)])

    def describe(self) -> list[str]:
        repeats = " that keep the repeated rows of a pair together" if self.groups_repeats else ""
        return [f"labels of other edges, in {self.fold_count} folds{repeats}", *self.describe_cold_keys()]

    def describe_cold_keys(self) -> list[str]:
        fractions = zip(("pairs", "targets", "sources"), self.cold_fractions, strict=True)
        return [
            f"{fraction:.0%} of the {name} see none of their labels, as among the edges to predict"
            for name, fraction in fractions
            if fraction
        ]

    def iter_snapshots(self, folds: RowFolds, is_held_out: AnyArray, is_visible: AnyArray) -> Snapshots:
        """A row of the mask `is_held_out` does not see its fold. The first snapshot serves all other rows."""
        yield np.flatnonzero(is_visible), np.flatnonzero(~is_held_out)
        yield np.zeros(0, np.intp), np.flatnonzero(is_held_out & folds.is_blind)
        for fold in range(self.fold_count):
            is_queried = is_held_out & ~folds.is_blind & (folds.folds == fold)
            yield np.flatnonzero(folds.exclude_folds(is_visible, fold)), np.flatnonzero(is_queried)

    def iter_nested_snapshots(
        self, folds: RowFolds, rows: AnyArray, members: AnyArray, is_visible: AnyArray
    ) -> Snapshots:
        """Yield the snapshots for training: `rows[i]` sees neither its own fold nor the fold `members[i]`.

        The queries index `rows`, which may repeat with another member. Both orders of two folds share one snapshot.
        """
        is_blind = folds.is_blind[rows]
        for member in range(self.fold_count):
            yield np.zeros(0, np.intp), np.flatnonzero(is_blind & (members == member))
        hidden = np.where(is_blind, 0, np.int16(1) << folds.folds[rows] | np.int16(1) << members)
        for first, second in combinations(range(self.fold_count), 2):
            visible = np.flatnonzero(folds.exclude_folds(is_visible, first, second))
            yield visible, np.flatnonzero(hidden == 1 << first | 1 << second)


@dataclass(frozen=True, eq=False)
class LabelDelay:
    """With times: a row sees the labels of strictly earlier rows, and a labeled row sees them with a lag.

    Rows to predict often follow a period without labels. The lags are distributed as the length of that period.
    If they have more new pairs, sources or targets than the validation rows, `cross_fitting` makes some keys cold.
    """

    lags: AnyArray  # quantiles
    label_count: int  # in training. Models of the labels are refitted at this count times each power of `ratio`.
    ratio: float
    salt: int
    cross_fitting: CrossFitting | None = None

    @classmethod
    def fit(
        cls, times: AnyArray, labeled: AnyArray, queried: AnyArray, label_count: int, ratio: float, salt: int
    ) -> Self:
        label_times = np.sort(times[labeled])
        label_times = label_times[np.isfinite(label_times)]
        query_times = np.sort(times[queried])
        query_times = query_times[np.isfinite(query_times)]
        lags = np.zeros(LAG_QUANTILE_COUNT)
        if len(query_times) and len(label_times):
            last_label_times = np.r_[-np.inf, label_times][label_times.searchsorted(query_times)]
            all_times = np.sort(times)
            gaps = query_times - all_times[all_times.searchsorted(last_label_times, "right")]
            levels = (np.arange(LAG_QUANTILE_COUNT) + 0.5) / LAG_QUANTILE_COUNT
            # A longer lag would leave most training rows without any label to see.
            lags = np.quantile(gaps, levels, method="lower").clip(max=np.median(label_times[-1] - label_times))
        return cls(lags, label_count, ratio, salt)

    def fit_cold_keys(
        self, rows: EdgeRows, copies: AnyArray, labeled: AnyArray, validation: AnyArray, queried: AnyArray
    ) -> Self:
        """Add `cross_fitting` if the `queried` rows have colder pairs or endpoints than the `validation` rows."""
        times = rows.get_times()
        is_labeled = np.bincount(labeled, minlength=len(rows)) > 0
        cutoffs = self.compute_cutoffs(times, self.assign_groups(rows, copies), is_labeled)
        is_warm = []
        key_counts = []
        for keys in rows.pair_indices // 2, rows.targets, rows.sources:
            first_times = np.full(int(keys.max()) + 1, np.inf)
            np.minimum.at(first_times, keys[labeled], times[labeled])
            is_warm.append(first_times[keys] < cutoffs)
            key_counts.append(np.count_nonzero(np.isfinite(first_times)))
        fractions = estimate_cold_fractions(is_warm, validation, queried, MIN_TEMPORAL_RATE_GAP)
        fractions = tuple(np.where(np.array(key_counts) >= MIN_PARENT_COUNT, fractions, 0).tolist())
        if not any(fractions):
            return self
        fold_count = int(select_by_size(TEMPORAL_FOLD_COUNTS, len(labeled)))
        return replace(self, cross_fitting=CrossFitting(fold_count, fractions, self.salt))

    def assign_groups(self, rows: EdgeRows, copies: AnyArray) -> AnyArray:
        if self.cross_fitting is not None:
            return self.cross_fitting.assign_groups(rows, copies)
        return hash_splitmix64(copies + np.uint64(self.salt))

    def describe(self) -> list[str]:
        lag = ", with labels as old as those that the edges to predict have" if self.lags.any() else ""
        return [f"each edge sees only strictly earlier edges{lag}"] + (
            [] if self.cross_fitting is None else self.cross_fitting.describe_cold_keys()
        )

    def compute_cutoffs(self, times: AnyArray, groups: AnyArray, is_visible: AnyArray) -> AnyArray:
        return np.asarray(times - self.lags[groups % np.uint64(len(self.lags))] * is_visible)

    def iter_snapshots(self, times: AnyArray, cutoffs: AnyArray, is_visible: AnyArray) -> Snapshots:
        """The snapshot sizes do not depend on the table, so that later rows change nothing for earlier ones."""
        visible = np.flatnonzero(is_visible)
        visible = visible[np.argsort(times[visible], kind="stable")]
        fractions = np.array([MIN_SNAPSHOT_FRACTION, max(len(visible) / self.label_count, 1)])
        lowest, highest = np.ceil(np.log(fractions) / np.log(self.ratio))
        sizes = np.unique(np.r_[0, self.label_count * self.ratio ** np.arange(lowest, highest + 1)].astype(np.int64))
        sizes = sizes[sizes <= len(visible)]
        levels = times[visible[sizes[1:] - 1]].searchsorted(cutoffs)
        for level, size in enumerate(sizes):
            yield visible[:size], np.flatnonzero(levels == level)
