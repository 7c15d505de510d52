"""`EdgeFeaturizer`: the fitted state that turns an edge table into an `EdgeDataset`, in training and afterwards."""

import math
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.config import Effort
from nodeloom.estimators.edge_dataset import UNTRAINED, EdgeDataset, FeatureGroup, TrainingSample, sample_class_rows
from nodeloom.evaluation.splitters import Indices
from nodeloom.evaluation.targets import Target
from nodeloom.features.edge_channels import LabelChannels
from nodeloom.features.edge_columns import EdgeColumnEncoder, EncodedColumns
from nodeloom.features.edge_history import EdgeHistory
from nodeloom.features.edge_labels import LabelModel, iter_running_columns
from nodeloom.features.edge_neighbors import choose_anchor_count
from nodeloom.features.edge_rows import Columns, EdgeRows, compress_columns, compress_values
from nodeloom.features.edge_structure import (
    SPECTRAL_DIMENSIONS,
    compute_spectral_vectors,
    iter_activity_columns,
    iter_calendar_columns,
    iter_category_columns,
    iter_neighbor_degree_columns,
)
from nodeloom.features.edge_triads import Triads
from nodeloom.features.edge_visibility import CrossFitting, LabelDelay, Snapshots, hash_copies, match_keys
from nodeloom.graph import Graph
from nodeloom.graph.stores import EdgeStore
from nodeloom.model_selection.shared import SharedFeatures
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.progress import Progress
from nodeloom.tasks.edge_prediction.effort import EffortPlan
from nodeloom.tasks.edge_prediction.node_inputs import ROLES, NodeInputs, NodeMatrices, compute_cosines

MAX_TRIAD_NEIGHBORS = 128
MAX_RANK = 16
MIN_ITERATION_COUNT = 3
SPECTRAL_FEATURE_COUNT = 8
MAX_PARALLEL_ROWS = 10_000_000  # rows × concurrent snapshots


@dataclass(frozen=True)
class FeatureBudget:
    """The sizes of the costly features. They are fixed in training, so that features keep their meaning."""

    triad_neighbors: int
    rank: int
    iteration_count: int
    anchor_count: int

    @classmethod
    def from_rows(cls, rows: EdgeRows, labeled: AnyArray, plan: EffortPlan) -> Self:
        node_count = sum(np.count_nonzero(np.bincount(nodes[labeled])) for nodes in (rows.sources, rows.targets))
        count = len(labeled)
        max_rank = math.sqrt(plan.max_factorization_work / count / MIN_ITERATION_COUNT)
        rank = np.clip(min(2 * math.sqrt(count / node_count), max_rank), 2, MAX_RANK)
        return cls(
            int(np.clip(plan.max_wedge_count // count, 2, MAX_TRIAD_NEIGHBORS)),
            int(rank),
            int(np.clip(plan.max_refinement_work / count / rank**2, MIN_ITERATION_COUNT, plan.max_iteration_count)),
            int(choose_anchor_count(count, int(node_count), plan.max_neighbor_work)),
        )


@dataclass(frozen=True, eq=False)
class EdgeFeaturizer:
    ids: pl.Series  # of the training graph
    history: EdgeHistory  # the training table
    column_encoder: EdgeColumnEncoder
    node_inputs: NodeInputs
    channels: LabelChannels
    visibility: CrossFitting | LabelDelay
    budget: FeatureBudget
    spectral_basis: Float32Array | None  # it reads every row, so a table with times has none
    is_bipartite: bool
    is_symmetric: bool
    seconds_per_unit: float | None  # of the times, if they are dates


class EdgeFeatureBuilder:
    """Computes the label-free features of a table once, and the others for any set of visible labels.

    Args:
        history: The rows of `store`, followed by any others that the features may read.
        codes: The index in `history` of each node of `graph`.
    """

    def __init__(
        self,
        featurizer: EdgeFeaturizer,
        graph: Graph,
        store: EdgeStore,
        encoded: EncodedColumns,
        history: EdgeHistory,
        codes: AnyArray,
        context: RunContext,
        shared: SharedFeatures,
    ) -> None:
        self.featurizer = featurizer
        self.context = context
        self.history = history
        self.row_count = count = store.num_rows
        self.target_count = shared.target_count
        node_count = max(len(featurizer.ids), int(codes.max()) + 1)
        self.rows = rows = EdgeRows(
            history.sources, history.targets, history.times, node_count, featurizer.is_bipartite
        )
        self.copies = hash_copies(rows, history.contents, featurizer.is_symmetric)
        self.groups = featurizer.visibility.assign_groups(rows, self.copies)
        times = None if history.times is None else history.times[:count]
        matrices = featurizer.node_inputs.encode_nodes(graph)
        offsets = np.cumsum([0, *(block.shape[1] for block in encoded.blocks)])
        self.feature_groups = (
            *(
                FeatureGroup(encoded.names[start : start + block.shape[1]], block)
                for start, block in zip(offsets, encoded.blocks, strict=False)
            ),
            *featurizer.node_inputs.list_feature_groups(matrices, store, times),
        )
        self.words = FeatureGroup(encoded.word_names, encoded.words)
        budget = featurizer.budget
        self.triads = None
        if not rows.is_bipartite:
            self.triads = shared.get_or_compute(
                ("triads", budget.triad_neighbors), lambda: Triads.from_rows(rows, budget.triad_neighbors)
            )
        self.spectral = None
        if featurizer.spectral_basis is not None:
            self.spectral = compute_spectral_vectors(rows, featurizer.spectral_basis)
            for role, vectors, nodes in zip(ROLES, self.spectral, (rows.sources, rows.targets), strict=True):
                names = [f"{role}'s spectral coordinate {index + 1}" for index in range(SPECTRAL_FEATURE_COUNT)]
                self.feature_groups += (FeatureGroup(names, vectors[:, :SPECTRAL_FEATURE_COUNT].copy(), nodes),)
        self.sides = self.build_side_information(matrices, codes)
        columns = chain(
            self.iter_structure_columns(), featurizer.node_inputs.iter_columns(graph, matrices, store, times)
        )
        with Progress("edge features", 1, "tables", context.quiet) as progress:
            self.columns = compress_columns(columns, count)
            progress.advance(1)

    def build_side_information(self, matrices: NodeMatrices, codes: AnyArray) -> tuple[Float32Array, Float32Array]:
        """Return what the factorization knows of each node, as a source and as a target, without any label."""
        rows = self.rows
        sides = []
        for attributes in matrices.attributes:
            parts = [attributes] if rows.times is not None else [attributes, 4 * matrices.embeddings]
            side = np.zeros((rows.node_count, sum(part.shape[1] for part in parts)), np.float32)
            side[codes] = np.hstack(parts)
            sides.append(side)
        if (spectral := self.spectral) is not None:
            for index, nodes in enumerate((rows.sources, rows.targets)):
                degrees = np.log1p(np.bincount(nodes, minlength=rows.node_count), dtype=np.float32)
                sides[index] = np.c_[
                    sides[index],
                    math.sqrt(SPECTRAL_DIMENSIONS) * spectral[index],
                    degrees - degrees[degrees > 0].mean(),
                ]
        return sides[0], sides[1]

    def iter_structure_columns(self) -> Columns:
        encoder = self.featurizer.column_encoder
        amounts = dict(zip(encoder.amount_names, self.history.amounts.T, strict=True))
        neighbor_counts = None if self.triads is None else self.triads.estimate_counts()
        yield from iter_activity_columns(self.rows, amounts, neighbor_counts)
        yield from iter_category_columns(
            self.rows, dict(zip(encoder.category_names, self.history.categories.T, strict=True))
        )
        if self.triads is not None:
            yield from self.triads.iter_columns(self.rows)
        if self.spectral is not None:
            yield (
                "spectral similarity of the endpoints",
                compute_cosines(*self.spectral, self.rows.sources, self.rows.targets),
            )
            yield from iter_neighbor_degree_columns(self.rows)
        if self.featurizer.seconds_per_unit is not None:
            yield from iter_calendar_columns(self.rows.get_times() * self.featurizer.seconds_per_unit)

    @property
    def channels(self) -> dict[str, AnyArray]:
        return dict(zip(self.featurizer.channels.names, self.history.labels.T, strict=True))

    def build_dataset(
        self, target: Target, is_visible: AnyArray, is_trained: AnyArray, effort: Effort = "medium"
    ) -> EdgeDataset:
        """`is_visible` masks the rows of `history` whose labels features may use, and `is_trained` the model's."""
        visibility = self.featurizer.visibility
        count = self.row_count
        columns = dict(self.columns)
        if isinstance(visibility, LabelDelay):
            running_columns, snapshots = self.compute_running_columns(visibility, is_visible)
            columns |= running_columns
            bags = (self.groups >> np.uint64(57)).astype(np.int8)
        else:
            folds = visibility.assign_folds(self.rows, self.groups)
            snapshots = visibility.iter_snapshots(folds, match_keys(self.copies, is_visible), is_visible)
            bags = folds.folds
        columns |= self.compute_snapshot_columns(snapshots, np.arange(count, dtype=np.int32))
        bags = np.where(match_keys(self.copies, is_trained), bags, UNTRAINED)
        noise = sum(columns[f"unpredictability of the {role}'s labels"].astype(np.float32) for role in ROLES)
        return self.assemble_dataset(target, columns, bags, np.asarray(noise), effort)

    def build_fold_datasets(
        self, target: Target, train: Indices, max_row_count: int, effort: Effort
    ) -> list[EdgeDataset]:
        """Without times: return for each fold a sample of the other rows of `train`, which no label of it reaches."""
        visibility = self.featurizer.visibility
        assert isinstance(visibility, CrossFitting)
        folds = visibility.assign_folds(self.rows, self.groups)
        is_visible = np.bincount(train, minlength=len(self.rows)) > 0
        fold_rows = (np.flatnonzero(folds.exclude_folds(is_visible, fold)) for fold in range(visibility.fold_count))
        samples = [sample_class_rows(target, rows, max_row_count) for rows in fold_rows]
        sizes = [len(rows) for rows, _ in samples]
        sampled_rows = np.concatenate([rows for rows, _ in samples])
        members = np.repeat(np.arange(len(samples), dtype=np.int8), sizes)
        snapshots = visibility.iter_nested_snapshots(folds, sampled_rows, members, is_visible)
        columns = self.compute_snapshot_columns(snapshots, sampled_rows)
        data = self.assemble_dataset(target, self.columns, folds.folds, np.zeros(0), effort)
        datasets = []
        for (rows, offsets), stop in zip(samples, np.cumsum(sizes), strict=True):
            fold_columns = {name: values[stop - len(rows) : stop] for name, values in columns.items()}
            datasets.append(replace(data, sample=TrainingSample(rows, offsets, fold_columns)))
        return datasets

    def assemble_dataset(
        self, target: Target, columns: dict[str, AnyArray], bags: AnyArray, noise: AnyArray, effort: Effort
    ) -> EdgeDataset:
        groups = self.groups[: self.row_count]
        bags = bags[: self.row_count]
        return EdgeDataset(
            target, columns, self.feature_groups, self.words, groups, bags, noise, self.target_count, effort
        )

    def compute_running_columns(
        self, visibility: LabelDelay, is_visible: AnyArray
    ) -> tuple[dict[str, AnyArray], Snapshots]:
        """Return the statistics of earlier labels, and the snapshots from which the other label features come."""
        count = self.row_count
        times = self.rows.get_times()
        is_labeled = self.history.is_labeled
        cutoffs = visibility.compute_cutoffs(times, self.groups, is_labeled)
        columns = compress_columns(iter_running_columns(self.rows, self.channels, is_visible, cutoffs), count)
        if (cross_fitting := visibility.cross_fitting) is None:
            return columns, visibility.iter_snapshots(times, cutoffs, is_visible)
        snapshots = []
        folds = cross_fitting.assign_folds(self.rows, self.groups)
        for index, masks in enumerate(cross_fitting.iter_snapshots(folds, folds.is_cold & is_labeled, is_visible)):
            is_fold_visible, is_queried = (np.bincount(rows, minlength=len(times)) > 0 for rows in masks)
            if index and is_queried.any():  # the first snapshot has all labels, as `columns` does
                for name, values in iter_running_columns(self.rows, self.channels, is_fold_visible, cutoffs):
                    np.copyto(columns[name], compress_values(values[:count]), where=is_queried[:count])
            for earlier, later in visibility.iter_snapshots(times, cutoffs, is_fold_visible):
                snapshots.append((earlier, later[is_queried[later]]))
        return columns, iter(snapshots)

    def compute_snapshot_columns(self, snapshots: Snapshots, rows: AnyArray) -> dict[str, AnyArray]:
        """Return the label features of `rows`. The queries of `snapshots` index `rows`, and any beyond are skipped."""
        budget = self.featurizer.budget
        model = LabelModel(
            self.rows,
            self.channels,
            self.triads,
            self.sides,
            budget.rank,
            budget.iteration_count,
            budget.anchor_count,
            self.featurizer.is_symmetric,
        )
        count = len(rows)
        columns: dict[str, AnyArray] = {}
        pending = [
            (visible.astype(np.int32), queries[queries < count].astype(np.int32)) for visible, queries in snapshots
        ]
        pending = [snapshot for snapshot in pending if len(snapshot[1])]

        def compute_snapshot(snapshot: tuple[AnyArray, AnyArray]) -> None:
            visible, queries = snapshot
            for name, values in model.iter_columns(visible, rows[queries]):
                # Every snapshot yields the same names in the same order, so the threads cannot reorder them.
                columns.setdefault(name, np.empty(count, np.float16))[queries] = compress_values(values)

        thread_count = min(self.context.thread_count, max(MAX_PARALLEL_ROWS // len(self.rows), 1))
        pool = replace(self.context, workers=thread_count).pool
        with (
            Progress("label features", len(pending), "fits", self.context.quiet) as progress,
            threadpool_limits(1, "blas"),
        ):
            for _ in pool.map(compute_snapshot, pending):
                progress.advance(1)
        return columns
