"""Anomaly indicators, their combination into a score and a reason, and the indicators that need only the edges."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array
from scipy.special import logsumexp, ndtri

from nodeloom.backends.array_types import AnyArray
from nodeloom.backends.numba.communities import count_triangles
from nodeloom.graph import Graph
from nodeloom.graph.adjacency import build_adjacency, multiply_sparse_dense, normalize_rows
from nodeloom.graph.unit_norm import normalize_l2

SCALE_QUANTILE = 0.9  # high enough to reflect a long tail, and low enough to exclude the anomalies
MIN_REASON_Z_SCORE = 2.0
DIFFUSION_STEPS = 12


class WorkSizes(NamedTuple):
    """The sizes of the random projections and samples, which an effort trades against time."""

    diffusion_dimensions: int
    reference_count: int  # of nodes, among which nearest neighbors are searched
    hashing_budget: int  # nodes and arcs times sparse columns, beyond which the columns are hashed
    min_hashed_width: int


WORK_SIZES = {
    "low": WorkSizes(16, 200, 2**22, 128),
    "medium": WorkSizes(48, 700, 2**26, 384),
    "high": WorkSizes(128, 2000, 2**29, 512),
}


@dataclass(frozen=True)
class AnomalyIndicator:
    """A value for every node, or NaN where it does not apply. No reason starts with user data, such as a formula."""

    name: str
    values: AnyArray
    min_scale: float  # or any difference would be an outlier among nearly identical nodes
    high_reason: str | pl.Series
    low_reason: str | None = None  # None if a low value is not anomalous
    covariates: tuple[AnyArray, ...] = ()  # regressed out of the values

    def select_rows(self, rows: slice) -> Self:
        """For an indicator of the whole graph, whose reason is the same for every node."""
        return replace(self, values=self.values[rows], covariates=tuple(values[rows] for values in self.covariates))

    def stack_covariates(self) -> AnyArray:
        return np.array(self.covariates, float).reshape(len(self.covariates), len(self.values)).T


@dataclass(frozen=True)
class RobustBaseline:
    """An indicator's regression on its covariates, with the median and a robust scale of the residuals."""

    coefficients: tuple[float, ...]
    median: float
    scale: float

    @classmethod
    def fit(cls, indicator: AnomalyIndicator) -> Self:
        is_defined = ~np.isnan(indicator.values)
        if not is_defined.any():
            return cls((0.0,) * len(indicator.covariates), 0.0, indicator.min_scale)
        values = indicator.values[is_defined]
        covariates = indicator.stack_covariates()[is_defined]
        centered = covariates - covariates.mean(axis=0)
        ridge = np.eye(len(indicator.covariates))  # keeps a few nodes from determining their own baseline
        coefficients = np.linalg.solve(centered.T @ centered + ridge, centered.T @ values)
        residuals = values - covariates @ coefficients
        low, median, high = np.quantile(residuals, [1 - SCALE_QUANTILE, 0.5, SCALE_QUANTILE]).tolist()
        scale = max(high - median, median - low if indicator.low_reason else 0) / float(ndtri(SCALE_QUANTILE))
        return cls(tuple(coefficients.tolist()), median, max(scale, indicator.min_scale))

    def compute_z_scores(self, indicator: AnomalyIndicator) -> AnyArray:
        """Return 0 where the indicator does not apply."""
        expected = self.median + indicator.stack_covariates() @ np.array(self.coefficients)
        return np.asarray(np.nan_to_num((indicator.values - expected) / self.scale))


def score_nodes(indicators: list[AnomalyIndicator], baselines: dict[str, RobustBaseline]) -> tuple[AnyArray, pl.Series]:
    """Return scores and reasons. Under log-sum-exp, one high z-score suffices, and a second adds a little."""
    rows = []
    reasons = []
    for indicator in indicators:
        rows.append(baselines[indicator.name].compute_z_scores(indicator))
        reasons.append(indicator.high_reason)
        if indicator.low_reason:
            rows.append(-rows[-1])
            reasons.append(indicator.low_reason)
    z_scores = np.array(rows)
    top_rows = pl.DataFrame({"row": np.where(z_scores.max(axis=0) >= MIN_REASON_Z_SCORE, z_scores.argmax(axis=0), -1)})
    cases = [pl.when(pl.col("row") == row).then(pl.lit(reason)) for row, reason in enumerate(reasons)]
    return logsumexp(z_scores, axis=0), top_rows.select(pl.coalesce(*cases, pl.lit("nothing unusual"))).to_series()


def iter_structure_indicators(graph: Graph, adjacency: csr_array, vectors: AnyArray) -> Iterator[AnomalyIndicator]:
    """`adjacency` is undirected, and `vectors` are node embeddings."""
    degrees = np.diff(adjacency.indptr)
    nan_if_isolated = np.where(degrees > 0, 1, np.nan)
    yield AnomalyIndicator("degree", np.log1p(degrees), 0.25, "unusually many neighbours", "unusually few neighbours")

    mean_common_neighbors = 2 * count_node_triangles(adjacency) / np.maximum(degrees, 1)
    density = np.log1p(mean_common_neighbors) * nan_if_isolated
    yield AnomalyIndicator("clique", density, 0.25, "its neighbours form an unusually dense group")

    vectors = normalize_l2(np.array(vectors))
    similarity = np.einsum("ij,ij->i", vectors, multiply_sparse_dense(normalize_rows(adjacency), vectors))
    distance = (1 - similarity) * nan_if_isolated
    yield AnomalyIndicator("bridging", distance, 0.03, "its neighbours lie in unrelated parts of the graph")

    if graph.weights is not None:
        log_mean_weight = np.log((adjacency.sum(axis=1) / np.maximum(degrees, 1)).clip(1e-300)) * nan_if_isolated
        yield AnomalyIndicator("weight", log_mean_weight, 0.1, "unusually heavy edges", "unusually light edges")
    if graph.directed:
        arcs = build_adjacency(graph) > 0
        log_ratio = (np.log1p(arcs.sum(axis=1)) - np.log1p(arcs.sum(axis=0))) * nan_if_isolated
        reasons = "unusually many of its edges leave", "unusually many of its edges enter"
        yield AnomalyIndicator("direction", log_ratio, 0.25, *reasons)


def count_node_triangles(adjacency: csr_array) -> AnyArray:
    """Each edge is oriented toward its endpoint of higher degree, so a hub costs no more than its edges."""
    node_count = adjacency.shape[0]
    arcs = adjacency.tocoo()
    ranks = np.argsort(np.argsort(np.diff(adjacency.indptr)))
    is_ascending = ranks[arcs.row] < ranks[arcs.col]
    indptr = np.r_[0, np.bincount(arcs.row[is_ascending], minlength=node_count).cumsum()]
    counts = np.zeros(node_count, np.int64)
    count_triangles(indptr, arcs.col[is_ascending].astype(np.int32), np.full(node_count, -1, np.int32), counts)
    return counts


def compute_diffusion_embeddings(adjacency: csr_array, rng: np.random.Generator, dimensions: int = 128) -> AnyArray:
    """Average random vectors over neighbors until nearby nodes have similar ones. Nothing is trained."""
    transition = normalize_rows(adjacency)
    vectors = rng.standard_normal((adjacency.shape[0], dimensions), np.float32)
    for _ in range(DIFFUSION_STEPS):
        # A node keeps its own vector too, or the two sides of a bipartite graph would never mix.
        vectors += multiply_sparse_dense(transition, vectors)
        vectors -= vectors.mean(axis=0)
        normalize_l2(vectors)
    return vectors
