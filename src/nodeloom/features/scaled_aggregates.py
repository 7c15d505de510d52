"""`ScaledAggregates`: the columns of an `EdgeAggregator` that vary, standardized for node estimators."""

from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.features.edge_aggregates import EdgeAggregator
from nodeloom.features.hops import GraphRows
from nodeloom.features.scaling import ColumnScaler


class AggregateBlocks(NamedTuple):
    statistics: list[Float32Array]  # one block, or none
    components: list[Float32Array]  # a block for each path that ends at wide features


@dataclass(frozen=True, eq=False)
class ScaledAggregates:
    aggregator: EdgeAggregator
    scalers: tuple[ColumnScaler, ...]

    @classmethod
    def fit_transform(
        cls, aggregator: EdgeAggregator, rows: GraphRows, nodes: AnyArray, cutoffs: AnyArray | None, fitted: AnyArray
    ) -> tuple[Self, AggregateBlocks]:
        """Only the queries `fitted` set the scalers, and decide which columns are constant or repeat another."""
        matrix = np.empty((len(aggregator.names), len(nodes)), np.float32)
        scalers: list[ColumnScaler] = []
        kept: list[int] = []
        digests = set()
        for index, values in enumerate(aggregator.iter_columns(rows, nodes, cutoffs)):
            sample = values[fitted]
            digest = blake2b(sample.astype(np.float32).tobytes()).digest()
            if digest in digests or np.fmin.reduce(sample, initial=np.inf) >= np.fmax.reduce(sample, initial=-np.inf):
                continue
            digests.add(digest)
            # Principal components keep their variances, which say how much each matters.
            scalers.append(ColumnScaler.fit(sample, False) if aggregator.component_paths[index] < 0 else ColumnScaler())
            matrix[len(kept)] = scalers[-1].transform(values)[0]
            kept.append(index)
        names = tuple(aggregator.names[index] for index in kept)
        component_paths = tuple(aggregator.component_paths[index] for index in kept)
        scaled = cls(replace(aggregator, names=names, component_paths=component_paths), tuple(scalers))
        return scaled, scaled.split_blocks(matrix)

    def transform(self, rows: GraphRows, nodes: AnyArray, cutoffs: AnyArray | None) -> AggregateBlocks:
        matrix = np.empty((len(self.scalers), len(nodes)), np.float32)
        for index, values in enumerate(self.aggregator.iter_columns(rows, nodes, cutoffs)):
            matrix[index] = self.scalers[index].transform(values)[0]
        return self.split_blocks(matrix)

    def split_blocks(self, matrix: Float32Array) -> AggregateBlocks:
        """`matrix` is `[columns, queries]`. Side by side, the blocks have the columns `aggregator.names`."""
        blocks = AggregateBlocks([], [])
        start = 0
        for path, members in groupby(self.aggregator.component_paths):
            stop = start + len(list(members))
            (blocks.statistics if path < 0 else blocks.components).append(matrix[start:stop].T)
            start = stop
        return blocks
