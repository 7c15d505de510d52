"""Anomaly indicators from node features: global outliers, and outliers relative to a node's neighborhood."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.random import Generator
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray
from nodeloom.features.encoders import Feature
from nodeloom.features.scaling import normalize_rows_l2
from nodeloom.graph.adjacency import invert_or_zero, multiply_sparse_dense, normalize_rows
from nodeloom.runtime.context import split_range
from nodeloom.tasks.anomaly_detection.indicators import AnomalyIndicator, WorkSizes

NEAREST_FRACTION = 0.01  # of the reference sample
MIN_DISTANCE_SCALE = 0.25  # in standard deviations
CHUNK_ENTRY_COUNT = 2**20
NEGLIGIBLE_COSINE = 0.05
MAX_HASHED_WIDTH = 4096
MAX_WHITENED_WIDTH = 256
WHITENING_RIDGE = 0.05  # in variances of a standardized column, so that a nearly constant direction is not amplified


class Neighborhoods(NamedTuple):
    """The neighborhoods of the nodes of one type, which are the `rows` of the undirected `adjacency`."""

    adjacency: csr_array
    rows: slice

    @property
    def degrees(self) -> AnyArray:
        return np.asarray(np.diff(self.adjacency.indptr)[self.rows])

    def build_aggregator(self) -> Callable[[AnyArray], AnyArray]:
        """Return a function that sums the one-hop and two-hop means, without the walks that return to the node.

        The nodes of other types count as zeros.
        """
        transition = normalize_rows(self.adjacency)
        return_rates = (transition * transition.T).sum(axis=1)[self.rows, None]
        padding = (self.rows.start, transition.shape[0] - self.rows.stop), (0, 0)

        def aggregate(values: AnyArray) -> AnyArray:
            padded = np.pad(values, padding) if any(padding[0]) else values
            sums = multiply_sparse_dense(transition, padded + multiply_sparse_dense(transition, padded))
            return np.asarray(sums[self.rows] - return_rates * values)

        return aggregate


def format_column_name(feature: Feature) -> str:
    """Return the input column of an encoded column."""
    return feature.column if feature.column.startswith("matrix column ") else repr(feature.column)


def iter_dense_indicators(
    features: AnyArray, columns: list[Feature], neighborhoods: Neighborhoods, sizes: WorkSizes, rng: Generator
) -> Iterator[AnomalyIndicator]:
    names = pl.Series(map(format_column_name, columns), dtype=pl.String)

    def create_indicator(name: str, residuals: AnyArray, reason: str, *covariates: AnyArray) -> AnomalyIndicator:
        reasons = (f"{reason}, above all " + names).gather(np.abs(residuals).argmax(axis=1))
        return AnomalyIndicator(name, np.linalg.norm(residuals, axis=1), MIN_DISTANCE_SCALE, reasons, None, covariates)

    yield create_indicator("features", compute_knn_distances(features, sizes.reference_count, rng), "unusual features")

    degrees = neighborhoods.degrees
    centered = features - features.mean(axis=0)
    aggregated = neighborhoods.build_aggregator()(centered)
    # A column that neighbors do not share gets a coefficient of 0, and an anticorrelated one a negative coefficient.
    inverse_squares = invert_or_zero((aggregated**2).sum(axis=0))
    residuals = centered - aggregated * (centered * aggregated).sum(axis=0) * inverse_squares
    residuals[degrees == 0] = np.nan
    # The norm is a covariate, since the indicator above covers global outliers.
    covariates = invert_or_zero(degrees**0.5), np.linalg.norm(centered, axis=1)
    yield create_indicator("context", residuals, "features do not fit its neighbours", *covariates)

    if not 1 < features.shape[1] <= MAX_WHITENED_WIDTH:
        return
    # Whitening counts redundant columns once, and amplifies those that the neighbors and the other columns predict.
    has_neighbors = degrees > 0
    whitened = residuals @ compute_whitening(residuals[has_neighbors])
    yield create_indicator("combination", whitened, "unusual combination of features", *covariates)

    # A group that deviates together hides its members from both other comparisons: each has neighbors like itself.
    whitening = compute_whitening(centered)
    products = (centered @ whitening) * (aggregated @ whitening)
    local_moran = np.where(has_neighbors, products.sum(axis=1), np.nan)
    reasons = ("it shares unusual features with its neighbours, above all " + names).gather(products.argmax(axis=1))
    yield AnomalyIndicator("group", local_moran.clip(0) ** 0.5, MIN_DISTANCE_SCALE, reasons, None, covariates)


def compute_whitening(values: AnyArray) -> AnyArray:
    """Return the inverse square root of the regularized covariance, which keeps each column close to itself (ZCA)."""
    variances, axes = np.linalg.eigh(values.T @ values / max(len(values), 1))
    return np.asarray(axes / (variances.clip(0) + WHITENING_RIDGE) ** 0.5 @ axes.T)


def compute_knn_distances(features: AnyArray, reference_count: int, rng: Generator) -> AnyArray:
    """Return each node's RMS difference, per column, from its nearest neighbors in a random reference sample."""
    sample = rng.permutation(len(features))[:reference_count]
    references = features[sample]
    k = max(1, round(NEAREST_FRACTION * len(sample)))
    sample_indices = np.full(len(features), -1)
    sample_indices[sample] = np.arange(len(sample))
    offsets = (references**2).sum(axis=1) / 2
    squared_sums = np.zeros_like(features)
    for rows in split_range(len(features), 1 + len(features) * len(references) // CHUNK_ENTRY_COUNT):
        distances = offsets - features[rows] @ references.T
        self_indices = sample_indices[rows]
        distances[self_indices >= 0, self_indices[self_indices >= 0]] = np.inf  # a node is not its own neighbor
        for nearest in np.argpartition(distances, k - 1, axis=1)[:, :k].T:
            squared_sums[rows] += (features[rows] - references[nearest]) ** 2
    return np.sqrt(squared_sums / k)


def iter_sparse_indicators(
    features: csr_array, neighborhoods: Neighborhoods, sizes: WorkSizes, rng: Generator
) -> Iterator[AnomalyIndicator]:
    counts = np.diff(features.indptr)
    degrees = neighborhoods.degrees
    adjacency = neighborhoods.adjacency
    reasons = "unusually many non-zero features", "unusually few non-zero features"
    yield AnomalyIndicator("entries", np.log1p(counts), 0.15, *reasons)

    width = sizes.hashing_budget // (adjacency.shape[0] + adjacency.nnz)
    width = min(max(width, sizes.min_hashed_width), MAX_HASHED_WIDTH)
    features = normalize_rows_l2(hash_columns(features, width, rng))
    cosines = compute_neighborhood_cosines(features, neighborhoods)
    distances = np.where((degrees > 0) & (counts > 0), -np.log(cosines.clip(0) + NEGLIGIBLE_COSINE), np.nan)
    covariates = (invert_or_zero(degrees**0.5),)
    yield AnomalyIndicator("topic", distances, 0.1, "sparse features do not fit its neighbours", None, covariates)


def hash_columns(features: csr_array, width: int, rng: Generator) -> csr_array:
    """Feature hashing into at most `width` columns. Random signs preserve the cosines in expectation."""
    count = features.shape[1]
    if count <= width:
        return features
    coordinates = np.arange(count), rng.integers(width, size=count)
    return features @ csr_array((rng.choice([-1.0, 1.0], count), coordinates), shape=(count, width))


def compute_neighborhood_cosines(features: csr_array, neighborhoods: Neighborhoods) -> AnyArray:
    """Return the cosine of each unit row with its neighborhood's features, which are dense and so made in chunks."""
    node_count, width = features.shape
    columns = features.tocsc()
    aggregate = neighborhoods.build_aggregator()
    products, squared_norms = np.zeros((2, node_count))
    for chunk in split_range(width, min(width, 1 + neighborhoods.adjacency.shape[0] * width // CHUNK_ENTRY_COUNT)):
        block = columns[:, chunk].toarray(order="C")
        aggregated = aggregate(block)
        products += np.einsum("ij,ij->i", block, aggregated)
        squared_norms += np.einsum("ij,ij->i", aggregated, aggregated)
    return np.asarray(products / np.sqrt(squared_norms + 1e-8))
