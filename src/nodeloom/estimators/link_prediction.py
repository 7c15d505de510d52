"""Link prediction without times: node embeddings, pair features from them, and a `LinkRanker` on those."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit

from nodeloom.backends.array_types import AnyArray, Float32Array, Float64Array
from nodeloom.config import Auto, Effort, Method, Node2Vec
from nodeloom.embeddings.auto import LEARNING_RATE, fit_centered_embeddings
from nodeloom.embeddings.bound import BoundEmbedding
from nodeloom.embeddings.embedder import Embedder, EmbeddingTable
from nodeloom.embeddings.spectral import fit_spectral_embeddings
from nodeloom.estimators.embedding import fit_embeddings
from nodeloom.estimators.gbdt import Forest, TabularDataset, fit_gbdt
from nodeloom.evaluation.splitters import Split
from nodeloom.features.node_projection import EncodedNodes, NodeFeatureProjection
from nodeloom.features.pair_features import GraphVersion, PairFeatureTable, map_chunks
from nodeloom.graph import Graph
from nodeloom.graph.growth import GraphUpdate
from nodeloom.graph.interactions import Interactions
from nodeloom.graph.pairs import Pairs, PairSet, build_edge_set
from nodeloom.model_selection.protocols import FitResult
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import create_notes
from nodeloom.runtime.progress import Progress
from nodeloom.runtime.thread_limits import limit_threads_by_workload
from nodeloom.sampling.negatives import CandidateGenerator, add_negative_pairs, flatten_candidates
from nodeloom.sampling.pair_space import CandidatePairSpace

EDGE_FOLD_COUNT = 10  # one in this many edges is hidden at a time
MAX_FOLD_NODE_COUNT = 100_000  # in all folds together, since each fold has its own embedding
WALKS_PER_FOLD = 200_000
MIN_WALKS_PER_NODE = 2
MAX_WALKS_PER_NODE = 4
MIN_POSITIVE_COUNT = 30
HARD_CANDIDATE_COUNT = 20  # per node, from which hard negatives are sampled
VALIDATION_FRACTION = 0.1


class LinkBudget(NamedTuple):
    max_fold_count: int
    max_positive_count: int
    max_rounds: int
    learning_rate: float
    max_dimensions: int | None  # of a spectral embedding, or None for skip-gram
    refits_trees: bool  # on all edges, after the evaluation. Otherwise only the embedding is trained again.


BUDGETS: dict[Effort, LinkBudget] = {
    "low": LinkBudget(2, 4000, 40, 0.3, 16, False),
    "medium": LinkBudget(7, 24_000, 140, 0.15, 64, False),
    "high": LinkBudget(EDGE_FOLD_COUNT, 40_000, 160, 0.15, None, True),
}
NAMED_METHOD_BUDGET = BUDGETS["high"]._replace(max_fold_count=1)


@dataclass(eq=False)
class LinkDataset:
    """A graph whose examples are its `edges`, with the state that successive fits on it share."""

    graph: Graph
    space: CandidatePairSpace
    rng: np.random.Generator | None = None  # a stream that fits continue. By default, each starts from the seed.
    rated_rows: Interactions | None = None  # the rows of `edges`, if they differ in strength
    node_features: tuple[NodeFeatureProjection, EncodedNodes | None] | None = None  # cached; it depends on no edge
    subgraph_table: PairFeatureTable | None = None  # an earlier fit's `outputs`, which the next fit consumes

    @cached_property
    def edges(self) -> Pairs:
        return build_edge_set(self.space.select_edge_type(self.graph)).pairs

    def compute_strengths(self, edges: Pairs) -> Float32Array:
        """Return the greatest strength among the rows of each of `edges`."""
        if self.rated_rows is None:
            return np.ones(len(edges), np.float32)
        pair_set = PairSet(self.rated_rows.pairs, self.graph.directed)
        strengths = np.zeros(len(pair_set), np.float32)
        np.maximum.at(strengths, pair_set.find_indices(self.rated_rows.pairs), self.rated_rows.strengths)
        return strengths[pair_set.find_indices(edges)]


@dataclass(frozen=True)
class LinkRanker:
    """A pair's logit is `base_logit` + its first feature + the trees. The feature breaks ties, and serves alone."""

    base_logit: float
    trees: str = ""  # LightGBM's model string

    @cached_property
    def forest(self) -> Forest:
        return Forest.from_model_string(self.trees)

    def score_pairs(self, table: PairFeatureTable, pairs: Pairs, context: RunContext | None = None) -> Float64Array:
        """With a `context`, many pairs use its threads."""
        forest = self.forest

        def compute_logits(rows: slice) -> AnyArray:
            features = table.compute_rows(pairs[rows])
            return np.asarray(features[:, 0] + forest.predict(features)[:, 0])

        return np.asarray(expit(self.base_logit + map_chunks(compute_logits, len(pairs), context)))


@dataclass(frozen=True, eq=False)
class LinkPredictor:
    ranker: LinkRanker
    embedder: Embedder
    projection: NodeFeatureProjection | None  # only `auto` has one

    def encode_nodes(self, graph: Graph) -> EncodedNodes | None:
        return None if self.projection is None else self.projection.encode_nodes(graph)

    def bind_graph(
        self, graph: Graph, space: CandidatePairSpace, context: RunContext, table: PairFeatureTable | None = None
    ) -> "StaticScorer":
        """`table` is the `outputs` of a fit on `graph`, if there was one."""
        embedding = BoundEmbedding.from_embedder(self.embedder, graph, context)
        if table is None:
            vectors = embedding.get_vectors(np.arange(graph.num_nodes, dtype=np.int32))
            uses_topology = self.projection is not None
            table = PairFeatureTable.from_graph(graph, space.sides, vectors, self.encode_nodes(graph), uses_topology)
        return StaticScorer(self, embedding, table)

    def predict(self, data: LinkDataset, context: RunContext) -> AnyArray:
        return self.bind_graph(data.graph, data.space, context).score_pairs(data.edges, context=context)


@dataclass(frozen=True, eq=False)
class StaticScorer:
    """A `LinkPredictor` bound to a graph."""

    predictor: LinkPredictor
    embedding: BoundEmbedding
    table: PairFeatureTable

    def score_pairs(
        self, pairs: Pairs, times: Float64Array | None = None, context: RunContext | None = None
    ) -> Float64Array:
        """The scores are those of pairs that are no edges, whatever their `times`."""
        return self.predictor.ranker.score_pairs(self.table, pairs, context)

    def add_edges(self, update: GraphUpdate, space: CandidatePairSpace) -> Self:
        embedding = self.embedding.add_edges(update)
        encode_nodes = partial(self.predictor.encode_nodes, update.graph)
        version = GraphVersion(
            update.graph, space.sides, embedding.get_vectors, lambda: embedding.computed.get().nodes, encode_nodes
        )
        return replace(self, embedding=embedding, table=self.table.add_edges(update, version))

    def precompute(self) -> None:
        self.score_pairs(np.zeros((1, 2), np.int32))  # which also parses the trees and loads the kernels


@dataclass(frozen=True)
class EmbeddingLinkEstimator:
    """Ranks pairs by the norms and cosine similarities of the embeddings that `method` learns."""

    method: Method

    @property
    def budget(self) -> LinkBudget:
        return NAMED_METHOD_BUDGET

    def fit(
        self, data: LinkDataset, split: Split, context: RunContext, ranker: LinkRanker | None = None
    ) -> FitResult[LinkPredictor]:
        """The result's `outputs` is the `PairFeatureTable` of the training graph. A given `ranker` is kept."""
        hidden_edges = np.delete(data.edges, split.train, axis=0)
        graph = data.space.hide_edges(data.graph, hidden_edges) if len(hidden_edges) else data.graph
        projection, nodes = self.prepare_features(data, context)

        def create_table(subgraph: Graph, vectors: Float32Array) -> PairFeatureTable:
            return PairFeatureTable.from_graph(subgraph, data.space.sides, vectors, nodes, projection is not None)

        def extract_features(subgraph: Graph) -> PairFeatureTable:
            return create_table(subgraph, self.embed_nodes(subgraph, context).outputs)

        ranker = ranker or fit_link_ranker(graph, data, extract_features, self.budget, context)
        data.subgraph_table = None  # frees its embeddings before the next are trained
        embedding = self.embed_nodes(graph, context)
        table = create_table(graph, embedding.outputs)
        trees = f"ranked by {len(ranker.forest.leaf_values)} trees" if ranker.trees else "too few edges to train trees"
        diagnostics = embedding.diagnostics + (projection.preparation.diagnostics if projection else ())
        diagnostics += create_notes("training", trees)
        return FitResult(LinkPredictor(ranker, embedding.predictor, projection), table, diagnostics=diagnostics)

    def prepare_features(
        self, data: LinkDataset, context: RunContext
    ) -> tuple[NodeFeatureProjection | None, EncodedNodes | None]:
        return None, None

    def embed_nodes(self, graph: Graph, context: RunContext) -> FitResult[Embedder]:
        result = fit_embeddings(graph, self.method, context)
        return replace(result, diagnostics=result.diagnostics + create_notes("features", "embedding similarities"))


@dataclass(frozen=True)
class AutoLinkEstimator(EmbeddingLinkEstimator):
    """Ranks pairs by short paths, degrees, direction, node features and a cheap embedding."""

    method: Auto

    @property
    def budget(self) -> LinkBudget:
        return BUDGETS[self.method.effort]

    def prepare_features(
        self, data: LinkDataset, context: RunContext
    ) -> tuple[NodeFeatureProjection, EncodedNodes | None]:
        if data.node_features is None:
            projection = NodeFeatureProjection.fit(data.graph, context)
            data.node_features = projection, projection.encode_nodes(data.graph)
        return data.node_features

    def embed_nodes(self, graph: Graph, context: RunContext) -> FitResult[Embedder]:
        quiet_context = replace(context, quiet=True)  # since every fold has such a short run
        if (max_dimensions := self.budget.max_dimensions) is None:
            method = Node2Vec(
                dimensions=self.method.dimensions,
                num_walks=min(max(WALKS_PER_FOLD // graph.num_nodes, MIN_WALKS_PER_NODE), MAX_WALKS_PER_NODE),
                walk_length=30,
                window_size=5,
                learning_rate=LEARNING_RATE,
            )
            embeddings = fit_centered_embeddings(graph.undirected().simple(), method, quiet_context)
        else:
            is_given = "dimensions" in self.method.get_explicit_options()
            dimensions = self.method.dimensions if is_given else max_dimensions
            embeddings = fit_spectral_embeddings(graph, dimensions, quiet_context, "low")
        kind = "walk" if max_dimensions is None else "spectral"
        diagnostics = create_notes("method", f"{self.method.name}: short paths, degrees and {kind} embeddings")
        return FitResult(EmbeddingTable(graph.ids, embeddings), embeddings, diagnostics=diagnostics)


def fit_link_ranker(
    graph: Graph,
    data: LinkDataset,
    extract_features: Callable[[Graph], PairFeatureTable],
    budget: LinkBudget,
    context: RunContext,
) -> LinkRanker:
    """Train on folds of the edges of `graph`, hidden while their features are extracted, and on sampled negatives.

    `data.subgraph_table` is of `graph` less a tenth of its adjacent pairs. If undirected, it can be the only fold.
    """
    space = data.space
    rng = data.rng or context.create_rng()
    edges = space.get_edges(graph)
    base_logit = math.log(len(edges) / EDGE_FOLD_COUNT / (space.size - len(edges)))
    needed_fold_count = math.ceil(budget.max_positive_count * EDGE_FOLD_COUNT / len(edges))
    fold_count = min(budget.max_fold_count, max(MAX_FOLD_NODE_COUNT // graph.num_nodes, 1), needed_fold_count)
    folds = np.array_split(rng.permutation(edges.pairs), EDGE_FOLD_COUNT)[:fold_count]
    if sum(map(len, folds)) < MIN_POSITIVE_COUNT:
        return LinkRanker(base_logit)

    def build_examples(hidden_edges: Pairs, table: PairFeatureTable) -> TabularDataset:
        """The initial score includes the sampling bias, so that the trees learn the odds among all pairs."""
        nodes = np.arange(graph.num_nodes, dtype=np.int32)
        generator = CandidateGenerator(table.graph, space.select_edge_type(table.graph), space)
        nearest = generator.find_candidates(nodes, HARD_CANDIDATE_COUNT, context)
        hard_pairs = PairSet(flatten_candidates(nodes, nearest), graph.directed)
        positives = hidden_edges[: budget.max_positive_count]
        pairs, sampling_rates = add_negative_pairs(positives, edges, hard_pairs, space, rng)
        features = map_chunks(lambda rows: table.compute_rows(pairs[rows]), len(pairs), context)
        init_score = base_logit + features[:, 0] + np.log(len(positives) / len(hidden_edges) / sampling_rates)
        weights = np.append(data.compute_strengths(positives), np.ones(len(pairs) - len(positives), np.float32))
        return TabularDataset(features, np.arange(len(pairs)) < len(positives), init_score, weights)

    datasets = []
    if data.subgraph_table and len(folds) == 1 and not graph.directed:
        if context.checkpoints:
            context.checkpoints.mark_embedding_reused()
        hidden_edges = edges.pairs[~space.get_edges(data.subgraph_table.graph).contains(edges.pairs)]
        datasets.append(build_examples(rng.permutation(hidden_edges), data.subgraph_table))
    else:
        with Progress("building examples", len(folds), "folds", context.quiet) as progress:
            for hidden_edges in folds:
                datasets.append(build_examples(hidden_edges, extract_features(space.hide_edges(graph, hidden_edges))))
                progress.advance(1)
    examples = TabularDataset(*map(np.concatenate, zip(*datasets, strict=True)))
    del datasets
    return LinkRanker(base_logit, fit_trees(examples, budget, rng, context))


def fit_trees(examples: TabularDataset, budget: LinkBudget, rng: np.random.Generator, context: RunContext) -> str:
    parameters = {
        "objective": "binary",
        "learning_rate": budget.learning_rate,
        "num_leaves": min(max(math.isqrt(int(examples.y_true.sum())) // 5, 4), 31),
        "lambda_l2": 10,
        "max_delta_step": 3,  # nearby edges start far from their logits, where a Newton step overshoots
        "feature_fraction": 0.5,
        "bin_construct_sample_cnt": budget.max_positive_count,
        "num_threads": limit_threads_by_workload(context, examples.features.size).thread_count,
    }
    is_validation = rng.permutation(len(examples.y_true)) < VALIDATION_FRACTION * len(examples.y_true)
    train = TabularDataset(*(np.asarray(array)[~is_validation] for array in examples))
    validation = TabularDataset(*(np.asarray(array)[is_validation] for array in examples))
    return fit_gbdt(parameters, train, validation, budget.max_rounds, rng, context)[0]
