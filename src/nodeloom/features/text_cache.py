"""`TextCache`: encodes each distinct text once, since a task encodes the same column several times."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import issparse, vstack

from nodeloom.graph.id_lookup import UNKNOWN_INDEX, lookup_indices

MAX_RETAINED_TEXTS = 100_000  # beyond this, a call with new texts evicts those that it does not use


class TextCache:
    def __init__(self) -> None:
        self.entries: tuple[pl.Series, Any] = pl.Series(dtype=pl.String), None  # one attribute, for thread safety

    def __reduce__(self) -> tuple[Any, ...]:
        return TextCache, ()  # a copy for another process starts empty

    def encode_rows(self, texts: pl.Series, encode_distinct: Callable[[pl.Series], Any]) -> Any:
        """Return a new dense or sparse matrix with a row for each of `texts`, which has no nulls."""
        known, vectors = self.entries
        texts = texts.alias(known.name)
        indices = lookup_indices(known, texts) if len(known) else np.full(len(texts), UNKNOWN_INDEX)
        is_new = indices == UNKNOWN_INDEX
        if vectors is None:
            known = texts.unique(maintain_order=True)
            vectors = encode_distinct(known)
        elif is_new.any():
            if len(known) > MAX_RETAINED_TEXTS:
                used = np.unique(indices[~is_new])
                known = known.gather(used)
                vectors = vectors[used]
            new_texts = texts.filter(is_new).unique(maintain_order=True)
            parts = [vectors, encode_distinct(new_texts)]
            known = pl.concat([known, new_texts], rechunk=True)
            vectors = vstack(parts, format="csr") if issparse(vectors) else np.vstack(parts)
        else:
            return vectors[indices]
        self.entries = known, vectors
        return vectors[lookup_indices(known, texts)]
