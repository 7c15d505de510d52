"""`EdgeHistory`: the rows that a model keeps, so that it can predict a table that holds only new rows."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray
from nodeloom.features.edge_visibility import hash_columns


@dataclass(frozen=True, eq=False)
class EdgeHistory:
    """Each array has one entry per row. The nodes are indices into the model's ids."""

    sources: AnyArray
    targets: AnyArray
    times: AnyArray | None
    contents: AnyArray  # a hash of the time and the other cells, without the label
    amounts: AnyArray
    categories: AnyArray
    labels: AnyArray  # [rows, channels], with NaN for a label that is unknown or held out for testing

    @property
    def is_labeled(self) -> AnyArray:
        return np.asarray(~np.isnan(self.labels[:, 0]))

    def hash_identities(self) -> AnyArray:
        """Return a hash that tells rows apart by their cells, and equal rows by their order."""
        hashes = hash_columns(self.sources, self.targets, self.contents)
        order = np.argsort(hashes, kind="stable")
        occurrences = np.empty(len(hashes), np.int64)
        occurrences[order] = np.arange(len(hashes)) - hashes[order].searchsorted(hashes[order])
        return hash_columns(hashes, occurrences)

    def merge_stored(self, stored: Self) -> tuple[Self, AnyArray]:
        """Fill in the labels that only `stored` has, and append the rows that only it has.

        Also return the index in `stored` of each merged row, or -1.
        """
        matches = match_hashes(self.hash_identities(), stored.hash_identities())
        is_absent = np.ones(len(stored.sources), bool)
        is_absent[matches[matches >= 0]] = False
        is_stored = (matches >= 0) & stored.is_labeled[matches]
        labels = np.where((is_stored & ~self.is_labeled)[:, None], stored.labels[matches], self.labels)
        filled = replace(self, labels=labels)
        arrays = {
            spec.name: np.concatenate([getattr(filled, spec.name), getattr(stored, spec.name)[is_absent]])
            for spec in fields(self)
            if getattr(self, spec.name) is not None
        }
        return replace(self, **arrays), np.r_[matches, np.flatnonzero(is_absent)]


def match_hashes(hashes: AnyArray, known_hashes: AnyArray) -> AnyArray:
    """Return the index of each of `hashes` in `known_hashes`, or -1."""
    return pl.Series(hashes).replace_strict(known_hashes, np.arange(len(known_hashes)), default=-1).to_numpy()
