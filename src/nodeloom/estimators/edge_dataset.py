"""`EdgeDataset`: the features of an edge table's rows, as the "edge" estimators take them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_array
from threadpoolctl import threadpool_limits

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.config import Effort
from nodeloom.evaluation.splitters import Indices, sample_strata
from nodeloom.evaluation.targets import MulticlassTarget, Target
from nodeloom.features.encoders import FeatureBlock, concat_dense
from nodeloom.runtime.context import RunContext

CHUNK_ROW_COUNT = 1 << 15
MAX_RANKED_ROWS = 10_000
UNTRAINED = -1  # in `bags`
MIN_CLASS_SAMPLE_COUNT = 1000  # the limit on the training rows is never lower


def is_binary_target(target: Target) -> bool:
    """Two classes are trained as one logit."""
    return isinstance(target, MulticlassTarget) and target.output_count == 2


def expand_binary_logits(scores: AnyArray, output_count: int) -> AnyArray:
    """Return `scores` with `output_count` columns, by splitting the logit of a binary target between its classes."""
    return scores if scores.shape[1] == output_count else scores * [-0.5, 0.5]


class FeatureGroup(NamedTuple):
    """Columns of `matrix`. Row i of the table has row `nodes[i]` of it, or without `nodes` row i."""

    names: list[str]
    matrix: FeatureBlock
    nodes: AnyArray | None = None

    def gather_rows(self, rows: Indices) -> FeatureBlock:
        return self.matrix[rows if self.nodes is None else self.nodes[rows]]


def sample_class_rows(target: Target, rows: Indices, max_count: int) -> tuple[Indices, AnyArray]:
    """Return at most about `max_count` of `rows`, with rare classes whole, and the offset of each logit.

    Adding the offsets to the logits while training undoes the change in the class frequencies.
    """
    offsets = np.zeros(target.output_count)
    is_multiclass = isinstance(target, MulticlassTarget)
    strata = target.y_true[rows] if is_multiclass else np.zeros(len(rows), np.intp)
    sample, weights = sample_strata(strata, max(max_count, MIN_CLASS_SAMPLE_COUNT))
    if is_multiclass:
        offsets[strata[sample]] = -np.log(weights)
    return np.sort(rows[sample]), np.diff(offsets) if is_binary_target(target) else offsets


class RowPredictor(Protocol):
    """A binary target has one score, and any other has one per output."""

    def compute_scores(self, features: Float32Array, words: csr_array) -> AnyArray:
        """Return `[rows, scores]`."""

    def compute_contributions(self, features: Float32Array, words: csr_array) -> AnyArray:
        """Return `[features + words, scores]` for a single row."""


class TrainingSample(NamedTuple):
    """The rows that one fold's predictor trains on, with label features that do not depend on that fold."""

    rows: Indices  # ascending
    offsets: AnyArray  # from `sample_class_rows`
    columns: dict[str, AnyArray]  # one value for each of `rows`


@dataclass(frozen=True, eq=False)
class EdgeDataset:
    """No feature of a row depends on that row's label, or on the label of a copy of it."""

    noun: ClassVar[str] = "edge"
    target: Target
    columns: dict[str, AnyArray]  # derived features, in half precision and with NaN where undefined
    feature_groups: tuple[FeatureGroup, ...]
    words: FeatureGroup  # wide and sparse, as text is
    groups: AnyArray | None
    bags: AnyArray  # for a row that may be trained on, its fold, or with times a hash; otherwise `UNTRAINED`
    calibration_feature: AnyArray
    target_count: int = 1  # among which the work budget is divided
    effort: Effort = "medium"
    sample: TrainingSample | None = None  # its columns follow `columns`, and only its rows have features

    @property
    def names(self) -> list[str]:
        sampled = () if self.sample is None else self.sample.columns
        return [*self.columns, *sampled, *(name for group in self.feature_groups for name in group.names)]

    def gather_features(self, rows: Indices) -> Float32Array:
        columns = [values[rows] for values in self.columns.values()]
        if self.sample is not None:
            indices = self.sample.rows.searchsorted(rows)
            columns += [values[indices] for values in self.sample.columns.values()]
        derived = np.array(columns, np.float32).T
        return concat_dense([derived, *(group.gather_rows(rows) for group in self.feature_groups)], len(rows))

    def gather_words(self, rows: Indices) -> csr_array:
        return csr_array(self.words.gather_rows(rows))

    def compute_percentiles(self, row: int) -> AnyArray:
        """Return the rank of `row` among a sample of the rows, for each feature and word. NaN stays NaN."""
        rows = np.r_[row, 0 : len(self.bags) : len(self.bags) // MAX_RANKED_ROWS + 1]
        features = self.gather_features(rows)
        words = self.gather_words(rows)
        own = features[0]
        ranks = (
            ((features < own).sum(axis=0) + (features <= own).sum(axis=0))
            / 2
            / (~np.isnan(features)).sum(axis=0).clip(1)
        )
        frequencies = (words != 0).mean(axis=0)
        word_ranks = np.where(words[[0]].toarray()[0], 1 - frequencies / 2, (1 - frequencies) / 2)
        return np.asarray(100 * np.r_[np.where(np.isnan(own), np.nan, ranks), word_ranks]).round()

    def sample_rows(self, rows: Indices, max_count: int) -> tuple[Indices, AnyArray]:
        """Apply `sample_class_rows`. The offsets include those of `sample`."""
        rows, offsets = sample_class_rows(self.target, rows, max_count)
        return rows, offsets if self.sample is None else offsets + self.sample.offsets

    def predict_rows(
        self, members: Sequence[RowPredictor | None], context: RunContext, rows: Indices | None = None
    ) -> Float32Array:
        """Return the outputs of every row, or with `rows` zeros for the others. A member of None has zero outputs."""
        output_count = self.target.output_count
        outputs = np.zeros((len(self.bags), output_count), np.float32)

        def predict_chunk(chunk: Indices) -> None:
            features = self.gather_features(chunk)
            words = self.gather_words(chunk)
            for member, weights in zip(members, self.compute_member_weights(chunk, len(members)).T, strict=True):
                if member is not None and len(used := np.flatnonzero(weights)):
                    scores = member.compute_scores(features[used], words[used])
                    outputs[chunk[used]] += weights[used, None] * expand_binary_logits(scores, output_count)

        selected = np.arange(len(outputs)) if rows is None else rows
        with threadpool_limits(1, "blas"):
            context.map(predict_chunk, np.split(selected, range(CHUNK_ROW_COUNT, len(selected), CHUNK_ROW_COUNT)))
        return outputs

    def compute_member_weights(self, rows: Indices, member_count: int) -> AnyArray:
        """Return `[rows, members]`: the member that left a training row out predicts it, and all average the others."""
        bags = self.bags[rows, None]
        return np.where(bags == UNTRAINED, 1 / member_count, bags % member_count == np.arange(member_count))


@dataclass(frozen=True, eq=False)
class BaggedPredictor:
    """Member i was trained without the rows whose bag is i, modulo the number of members."""

    members: tuple[RowPredictor | None, ...]  # None where no training row was left

    def predict(self, data: EdgeDataset, context: RunContext, rows: Indices | None = None) -> AnyArray:
        return data.predict_rows(self.members, context, rows)

    def compute_contributions(self, data: EdgeDataset, row: int) -> AnyArray:
        """Return `[features + words, outputs]`."""
        rows = np.array([row])
        features = data.gather_features(rows)
        words = data.gather_words(rows)
        output_count = data.target.output_count
        total = np.zeros((features.shape[1] + words.shape[1], output_count))
        for member, weight in zip(self.members, data.compute_member_weights(rows, len(self.members))[0], strict=True):
            if member is not None and weight:
                total += weight * expand_binary_logits(member.compute_contributions(features, words), output_count)
        return total
