"""Features of an edge row from the labels of other rows: statistics, signed triads and a matrix factorization."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.features.edge_channels import NUMERIC_CHANNEL
from nodeloom.features.edge_neighbors import average_over_neighbors
from nodeloom.features.edge_rows import PAIR, REVERSE_PAIR, SOURCE_OUTGOING, TARGET_INCOMING, Columns, EdgeRows, Scope
from nodeloom.features.edge_triads import Triads
from nodeloom.features.factorization import Posterior, fit_factorization

PRIOR_STRENGTH = 2.0  # shrinks a mean label toward the overall mean; in rows
RECENT_ROW_COUNT = 3
MAX_FACTORIZED_CHANNELS = 3
CHUNK_ROW_COUNT = 1 << 16


@dataclass(frozen=True, eq=False)
class LabelModel:
    """Derives features from one set of visible labels at a time.

    A *channel* is a standardized number per label: its value, or the indicator of one class.
    """

    rows: EdgeRows
    channels: dict[str, AnyArray]  # by the name of their mean, such as "rate of class 'fraud'"
    triads: Triads | None
    sides: tuple[Float32Array, Float32Array]  # what the factorization knows of each node besides its labels
    rank: int
    iteration_count: int
    anchor_count: int
    is_symmetric: bool

    def iter_columns(self, visible: AnyArray, queries: AnyArray) -> Columns:
        """Yield the features of the rows `queries` from the labels of the rows `visible` alone."""
        channels = {name: values[visible] for name, values in self.channels.items()}
        main_name, main_values = next(iter(channels.items()))
        if self.rows.times is None:  # with times, `iter_running_columns` has more recent ones
            for scope in self.rows.scopes:
                members, keys = self.rows.get_keys(scope)
                sum_values = partial(sum_by_key, members[visible], keys[queries])
                yield from iter_scope_columns(scope, channels, sum_values)
        factorized_count = 1 if main_name == NUMERIC_CHANNEL else MAX_FACTORIZED_CHANNELS
        for name, values in list(channels.items())[:factorized_count]:
            yield from self.iter_factorization_columns(name, values, visible, queries)
        if self.triads is not None:
            yield from self.iter_neighbor_columns(self.triads, main_name, main_values, visible, queries)

    def iter_factorization_columns(self, name: str, values: AnyArray, visible: AnyArray, queries: AnyArray) -> Columns:
        sources = self.rows.sources[visible]
        targets = self.rows.targets[visible]
        if self.is_symmetric and not self.rows.is_bipartite:
            sources, targets = np.hstack([[sources, targets], [targets, sources]])
            values = np.tile(values, 2)
        posteriors = (Posterior(*np.zeros((2, self.rows.node_count, 1), np.float32)),) * 2
        if len(values):
            posteriors = fit_factorization(sources, targets, values, self.sides, self.rank, self.iteration_count)
        query_sources = self.rows.sources[queries]
        query_targets = self.rows.targets[queries]
        source_biases, target_biases = (posterior.means[:, 0] for posterior in posteriors)
        interactions, variances = compute_interactions(*posteriors, query_sources, query_targets)
        biases = source_biases[query_sources], target_biases[query_targets]
        yield f"{name} by matrix factorization", interactions + biases[0] + biases[1]
        yield f"{name} by the endpoints' latent factors", interactions
        yield f"{name} by the source's bias", biases[0]
        yield f"{name} by the target's bias", biases[1]
        if name != next(iter(self.channels)):
            return
        yield "uncertainty of the matrix factorization", np.log1p(variances)
        residuals = values - source_biases[sources] - target_biases[targets]
        residuals -= compute_interactions(*posteriors, sources, targets)[0]
        errors = np.square(residuals)
        for role, members, keys in ("source", sources, query_sources), ("target", targets, query_targets):
            counts = sum_by_key(members, keys, None) + PRIOR_STRENGTH
            yield f"unpredictability of the {role}'s labels", np.log1p((sum_by_key(members, keys, errors) + 1) / counts)
        if not self.anchor_count:
            return
        pairs = np.array([query_sources, query_targets])
        for role, owners, partners, keys in (
            ("sources", sources, targets, pairs),
            ("targets", targets, sources, pairs[::-1]),
        ):
            means, corrections, supports = average_over_neighbors(
                owners, partners, values, residuals, keys, self.anchor_count
            )
            yield f"{name} of similar {role}", means
            yield f"error of the matrix factorization for similar {role}", corrections
            yield f"weight of similar {role}", supports

    def iter_neighbor_columns(
        self, triads: Triads, name: str, values: AnyArray, visible: AnyArray, queries: AnyArray
    ) -> Columns:
        """Signed triads (Leskovec, Huttenlocher and Kleinberg, 2010), and the labels of the endpoints' neighbors."""
        rows = self.rows
        sources = rows.sources[visible]
        targets = rows.targets[visible]
        positions = np.full(len(rows), -1, np.int32)
        positions[queries] = np.arange(len(queries))
        is_queried = positions[triads.rows] >= 0
        owners = positions[triads.rows[is_queried]]

        def sum_triads(terms: AnyArray | None) -> AnyArray:
            return np.bincount(owners, terms, len(queries))

        pairs = rows.pair_indices[visible] // 2
        source_labels, target_labels = (
            average_by_key(pairs, side[is_queried], values, 0.01) for side in (triads.source_pairs, triads.target_pairs)
        )
        counts = sum_triads(None) + 1
        yield f"{name} between the source and common neighbors", sum_triads(source_labels) / counts
        yield f"{name} between the target and common neighbors", sum_triads(target_labels) / counts
        yield "agreement of the labels in triads", np.arcsinh(sum_triads(source_labels * target_labels))
        for description, is_counted in {
            "only at the source": (source_labels > 0) & (target_labels <= 0),
            "only at the target": (source_labels <= 0) & (target_labels > 0),
            "at both endpoints": (source_labels > 0) & (target_labels > 0),
        }.items():
            yield f"triads with a high {name} {description}", np.log1p(sum_triads(is_counted))
        # Without times, the rows that have no visible label still connect neighbors.
        arcs = slice(None) if rows.times is None else visible
        tails = np.r_[rows.sources[arcs], rows.targets[arcs]]
        heads = np.roll(tails, len(tails) // 2)
        degrees = np.maximum(np.bincount(tails, minlength=rows.node_count), 1)
        for direction, members in ("outgoing", sources), ("incoming", targets):
            means = average_by_key(members, np.arange(rows.node_count), values, PRIOR_STRENGTH)
            yield (
                f"{name} of common neighbors' {direction} edges",
                sum_triads(means[triads.neighbors[is_queried]]) / counts,
            )
            smoothed = np.bincount(tails, means[heads], rows.node_count) / degrees
            for role, nodes in ("source", rows.sources), ("target", rows.targets):
                yield f"{name} of the {direction} edges of the {role}'s neighbors", smoothed[nodes[queries]]


def sum_by_key(members: AnyArray, keys: AnyArray, values: AnyArray | None) -> AnyArray:
    """Return for each of `keys` the sum of `values`, or else the count, over the equal entries of `members`."""
    return np.asarray(np.bincount(members, values, int(keys.max(initial=0)) + 1)[keys])


def average_by_key(members: AnyArray, keys: AnyArray, values: AnyArray, prior_strength: float) -> AnyArray:
    return np.asarray(sum_by_key(members, keys, values) / (sum_by_key(members, keys, None) + prior_strength))


def compute_interactions(source: Posterior, target: Posterior, sources: AnyArray, targets: AnyArray) -> AnyArray:
    """Return `[2, pairs]`: the product of each pair's factors, and the approximate variance of its prediction."""
    results = np.empty((2, len(sources)), np.float32)
    for start in range(0, len(sources), CHUNK_ROW_COUNT):
        chunk = slice(start, start + CHUNK_ROW_COUNT)
        left, left_variances = (array.take(sources[chunk], axis=0) for array in source)
        right, right_variances = (array.take(targets[chunk], axis=0) for array in target)
        results[0, chunk] = np.einsum("ij,ij->i", left[:, 1:], right[:, 1:])
        left[:, 0] = 1
        right[:, 0] = 1
        results[1, chunk] = np.einsum("ij->i", left_variances * right**2 + right_variances * left**2)
    return results


def iter_scope_columns(
    scope: Scope, channels: dict[str, AnyArray], sum_values: Callable[[AnyArray], AnyArray]
) -> Columns:
    """`sum_values` adds up a value per visible row over each query's `scope`."""
    main_name, main_values = next(iter(channels.items()))
    counts = sum_values(np.ones(len(main_values), np.float32))
    is_pair = scope in (PAIR, REVERSE_PAIR)
    for name, values in channels.items():
        yield f"{name} among {scope}", sum_values(values) / (counts + (0.5 if is_pair else PRIOR_STRENGTH))
    yield f"number of labels among {scope}", np.log1p(counts)
    if not is_pair:
        yield f"number of {scope} with a high {main_name}", np.log1p(sum_values(main_values > 0))


def iter_running_columns(
    rows: EdgeRows, channels: dict[str, AnyArray], visible: AnyArray, cutoffs: AnyArray
) -> Columns:
    """Yield statistics of the labels of the rows `visible` that are strictly earlier than each row's cutoff."""
    channels = {name: values[visible] for name, values in channels.items()}
    name, values = next(iter(channels.items()))
    times = rows.get_times()[visible]
    for scope, index, ranges in rows.iter_scope_ranges(cutoffs, visible):
        yield from iter_scope_columns(scope, channels, partial(index.sum_values, ranges=ranges))
        if scope in (SOURCE_OUTGOING, TARGET_INCOMING):
            recent = ranges.keep_latest(RECENT_ROW_COUNT)
            yield (
                f"{name} among the last {RECENT_ROW_COUNT} of {scope}",
                index.sum_values(values, recent) / (recent.counts + 0.5),
            )
            high_times = index.reduce_values(np.fmax, np.where(values > 0, times, np.nan), ranges)
            yield f"time since a high {name} among {scope}", np.log1p(rows.get_times() - high_times)
