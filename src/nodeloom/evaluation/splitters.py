"""Splitters divide example indices into training, validation and test sets. An example is a node, graph or edge."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nodeloom.config.errors import InputError

Indices = NDArray[np.intp]
NO_INDICES: Indices = np.empty(0, np.intp)
VALIDATION_STRIDE = 5
EARLY_STOPPING_STRIDE = 8
MIN_EARLY_STOPPING_COUNT = 20
MAX_EARLY_STOPPING_COUNT = 2000
MIN_RARE_VALIDATION_COUNT = 20  # examples outside the largest stratum, for which a temporal cutoff moves earlier
MIN_TEMPORAL_FRACTIONS = 0.1, 0.01  # of the examples before and after a usable cutoff


@dataclass(frozen=True, eq=False)
class Split:
    """Disjoint example indices. Validation examples stop training, select and calibrate. Test examples only measure."""

    train: Indices = field(default_factory=NO_INDICES.copy)
    validation: Indices = field(default_factory=NO_INDICES.copy)
    test: Indices = field(default_factory=NO_INDICES.copy)
    unused_count: int = 0  # labeled examples in none of the three
    refit: bool = False  # `validation` was drawn from the training examples, so the final model may train on it
    is_temporal: bool = False  # `validation` was drawn as the latest of the training examples
    is_given: bool = False  # `validation` holds the rows marked `val`, although `refit` is set
    folds: tuple["Split", ...] = ()  # of `train`, under cross-validation. Each example is in the `test` of one.

    def merge_validation(self) -> "Split":
        """Return the split of the final fit: all examples that it may train on, and no validation."""
        return Split(np.sort(np.r_[self.train, self.validation]) if self.refit else self.train)


class Splitter(Protocol):
    def split(self, indices: Indices, rng: np.random.Generator) -> Split:
        """Divide `indices`. A splitter's per-example arrays are aligned with them."""


def renumber_groups(groups: NDArray[Any]) -> Indices:
    """Number the distinct values of `groups` from 0, in order of first occurrence."""
    _, first_indices, codes = np.unique(groups, return_index=True, return_inverse=True)
    return np.asarray(first_indices.argsort().argsort()[codes])


def select_representatives(indices: Indices, groups: NDArray[Any] | None) -> Indices:
    """Return the first of `indices` in each group. `groups` covers every example, and None means no grouping."""
    return indices if groups is None else indices[np.sort(np.unique(groups[indices], return_index=True)[1])]


def expand_to_groups(split: Split, indices: Indices, groups: NDArray[Any] | None) -> Split:
    """Given a `split` of the representatives, put each of `indices` in the subsets of its representative."""
    if groups is None:
        return split
    train, validation, test = (
        indices[np.isin(groups[indices], groups[rows])] for rows in (split.train, split.validation, split.test)
    )
    folds = tuple(expand_to_groups(fold, indices, groups) for fold in split.folds)
    return replace(split, train=train, validation=validation, test=test, folds=folds)


def sample_strata(strata: NDArray[Any], max_count: int) -> tuple[Indices, NDArray[np.float64]]:
    """Return about `max_count` indices, evenly spaced within each stratum, and how many examples each represents.

    Only the largest strata are thinned, so a rare one stays whole. `strata` are non-negative integers.
    """
    if len(strata) <= max_count:
        return np.arange(len(strata)), np.ones(len(strata))
    sizes = np.bincount(strata)
    sizes = sizes[sizes > 0]
    ascending = np.sort(sizes)
    limits = (max_count - ascending.cumsum() + ascending) // np.arange(len(sizes), 0, -1)
    counts = np.minimum(sizes, max(limits.max(), 1))
    strides = np.repeat(sizes / counts, counts)
    offsets = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    positions = np.repeat(sizes.cumsum() - sizes, counts) + ((offsets + 0.5) * strides).astype(np.intp)
    return np.argsort(strata, kind="stable")[positions], strides


@dataclass(frozen=True, eq=False)
class GivenSplitter:
    """Follows the user's `split` column. Blank cells train only where no labeled row says `train`."""

    subset_names: pl.Series | None

    def split(self, indices: Indices, rng: np.random.Generator | None = None) -> Split:
        if self.subset_names is None:
            return Split(indices)
        names = self.subset_names.fill_null("")
        train, validation, test, blank = (indices[(names == name).to_numpy()] for name in ("train", "val", "test", ""))
        if not len(train) and not len(blank):
            raise InputError("Every label is in a val or test row. Set split to train in some labeled rows.")
        return Split(train, validation, test, len(blank)) if len(train) else Split(blank, validation, test)


@dataclass(frozen=True, eq=False)
class StratifiedSplitter:
    """Holds out one in `VALIDATION_STRIDE` of each stratum for validation, but never a stratum's only example."""

    strata: NDArray[Any]

    def split(self, indices: Indices, rng: np.random.Generator) -> Split:
        order = np.lexsort((rng.random(len(indices)), self.strata))
        held_out = order[rng.integers(VALIDATION_STRIDE) :: VALIDATION_STRIDE]
        validation = np.sort(indices[held_out[np.bincount(self.strata)[self.strata[held_out]] > 1]])
        return Split(np.setdiff1d(indices, validation), validation, refit=bool(len(validation)))


@dataclass(frozen=True, eq=False)
class TemporalSplitter:
    """Holds out about the latest fifth for validation. Equal times stay on one side, and a NaN time trains.

    The cutoff moves so that each side has examples outside the largest stratum. Where nearly all times are equal, no
    cutoff is usable, and the split is that of `StratifiedSplitter`.
    """

    times: NDArray[Any]
    strata: NDArray[Any]

    def split(self, indices: Indices, rng: np.random.Generator) -> Split:
        count = len(indices)
        times = np.where(np.isnan(self.times), -np.inf, self.times)
        order = np.argsort(times, kind="stable")
        times = times[order]
        cutoffs = np.flatnonzero(times[1:] > times[:-1]) + 1  # each is the number of earlier examples
        min_before, min_after = (fraction * count for fraction in MIN_TEMPORAL_FRACTIONS)
        cutoffs = cutoffs[(cutoffs >= min_before) & (count - cutoffs >= min_after)]
        if not len(cutoffs) or count < VALIDATION_STRIDE:
            return StratifiedSplitter(self.strata).split(indices, rng)
        rare_positions = np.flatnonzero(self.strata[order] != np.bincount(self.strata).argmax())
        if rare_count := len(rare_positions):
            rare_before = rare_positions.searchsorted(cutoffs)
            min_rare_after = np.clip(rare_count // VALIDATION_STRIDE // 2, 1, MIN_RARE_VALIDATION_COUNT)
            is_late = 2 * cutoffs >= count
            preferences = rare_before > 0, is_late, 2 * rare_before >= rare_count
            is_preferred = np.ones(len(cutoffs), bool)
            for mask in (*preferences, rare_count - rare_before >= min_rare_after):  # in order of precedence
                is_preferred = is_preferred & mask if (is_preferred & mask).any() else is_preferred
            cutoffs = cutoffs[is_preferred]
        cutoff = cutoffs[np.abs(cutoffs - (count - count // VALIDATION_STRIDE)).argmin()]
        return Split(np.sort(indices[order[:cutoff]]), np.sort(indices[order[cutoff:]]), refit=True, is_temporal=True)


@dataclass(frozen=True, eq=False)
class LatestGroupSplitter:
    """Holds out the whole groups that start latest, or random groups if nearly all start at the same time."""

    times: NDArray[Any]
    strata: NDArray[Any]
    groups: NDArray[Any]

    def split(self, indices: Indices, rng: np.random.Generator) -> Split:
        codes = renumber_groups(self.groups)
        start_times = np.full(codes.max() + 1, np.nan)
        np.fmin.at(start_times, codes, self.times)
        positions = np.arange(len(indices))
        drawn = TemporalSplitter(start_times[codes], self.strata).split(positions, rng)
        if not drawn.is_temporal:
            distinct = select_representatives(positions, codes)
            drawn = expand_to_groups(StratifiedSplitter(self.strata[distinct]).split(distinct, rng), positions, codes)
        return replace(drawn, train=indices[drawn.train], validation=indices[drawn.validation])


@dataclass(frozen=True, eq=False)
class KFoldSplitter:
    """Shuffled, stratified folds. A fold with enough training examples sets some aside for early stopping."""

    strata: NDArray[Any]
    fold_count: int

    def split(self, indices: Indices, rng: np.random.Generator) -> Split:
        shuffled = indices[np.lexsort((rng.random(len(indices)), self.strata))]
        folds = []
        for fold_index in range(self.fold_count):
            train = np.delete(shuffled, np.s_[fold_index :: self.fold_count])
            validation = NO_INDICES
            if len(train) >= EARLY_STOPPING_STRIDE * MIN_EARLY_STOPPING_COUNT:
                stride = max(EARLY_STOPPING_STRIDE, len(train) // MAX_EARLY_STOPPING_COUNT)
                validation = np.sort(train[rng.integers(stride) :: stride])
            test = np.sort(shuffled[fold_index :: self.fold_count])
            folds.append(Split(np.setdiff1d(train, validation), validation, test, refit=True))
        return Split(indices, folds=tuple(folds))


@dataclass(frozen=True, eq=False)
class GroupedSplitter:
    """Holds out one in `stride` groups for testing, so that equivalent examples stay together. `test` is shuffled."""

    groups: NDArray[Any]  # numbered from 0 without gaps
    stride: int

    def split(self, indices: Indices, rng: np.random.Generator) -> Split:
        is_test = np.zeros(self.groups.max(initial=-1) + 1, bool)
        is_test[rng.permutation(len(is_test))[: len(is_test) // self.stride]] = True
        return Split(indices[~is_test[self.groups]], test=rng.permutation(indices[is_test[self.groups]]))


@dataclass(frozen=True, eq=False)
class RandomSplitter:
    """Holds out up to `count` examples for validation, and as many for testing, both in random order."""

    count: int
    required_ids: tuple[NDArray[Any], ...] = ()  # [examples, k] each. Every id in them stays in some training example.

    def split(self, indices: Indices, rng: np.random.Generator) -> Split:
        order = rng.permutation(len(indices))
        is_held_out = np.arange(len(indices)) < 2 * self.count
        for ids in self.required_ids:
            ids = ids[order]
            is_held_out &= (np.bincount(ids[~is_held_out].ravel(), minlength=ids.max() + 1)[ids] > 0).all(axis=1)
        held_out = indices[order[is_held_out]]
        return Split(indices[np.sort(order[~is_held_out])], held_out[::2], held_out[1::2], refit=True)
