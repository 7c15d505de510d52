"""Metapaths: typed paths that return to their node type, such as paper > author > paper, as sparse matrices."""

import numpy as np
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.features.event_times import get_type_store
from nodeloom.features.hops import GraphRows, Hop, Path, can_extend
from nodeloom.features.label_features import propagate_along_path
from nodeloom.graph.adjacency import invert_or_zero, normalize_rows
from nodeloom.graph.structure import scale_to_unit_mean
from nodeloom.graph.unit_norm import normalize_l2

MAX_LENGTH = 4
MAX_METAPATH_COUNT = 8
MAX_PREFIX_COUNT = 200
MAX_WORK = 200_000_000  # the rows along all metapaths, times the columns that are propagated
MAX_INTERMEDIATE_ENTRIES = 100_000_000  # nodes of a type on the path × columns
EMBEDDING_WIDTH = 128
EMBEDDING_STEP_COUNT = 20


def list_metapaths(rows: GraphRows, node_type: str, column_count: int) -> tuple[Path, ...]:
    """Return the shortest metapaths of `node_type` along which `column_count` columns fit in the work budget."""
    hops = rows.list_hops()
    metapaths: list[Path] = []
    prefixes: list[Path] = [()]
    remaining_work = MAX_WORK
    for _ in range(MAX_LENGTH):
        paths = [(*prefix, hop) for prefix in prefixes for hop in hops if can_extend(prefix, hop, node_type)]
        prefixes = [path for path in paths if path[-1].partner_type != node_type][:MAX_PREFIX_COUNT]
        for path in (path for path in paths if path[-1].partner_type == node_type):
            work = column_count * sum(rows.get_store(hop.edge_type).num_rows for hop in path)
            entry_count = column_count * max(len(get_type_store(rows.graph, hop.partner_type).ids) for hop in path)
            if work <= remaining_work and entry_count <= MAX_INTERMEDIATE_ENTRIES:
                metapaths.append(path)
                remaining_work -= work
    return tuple(metapaths[:MAX_METAPATH_COUNT])


def build_hop_matrix(rows: GraphRows, hop: Hop) -> csr_array:
    """Return `[owners, partners]`: the summed weights of the rows of `hop`."""
    hop_rows = rows.get_rows(hop)
    store = hop_rows.store
    weights = np.ones(store.num_rows) if store.weights is None else scale_to_unit_mean(store.weights)
    owner_count, partner_count = (
        len(get_type_store(rows.graph, name).ids) for name in (hop.owner_type, hop.partner_type)
    )
    entries = hop_rows.align_values(weights.astype(np.float32)), (hop_rows.owners, hop_rows.partners)
    return csr_array(entries, (owner_count, partner_count))


def build_metapath_matrices(rows: GraphRows, path: Path) -> list[csr_array]:
    """Return the matrices whose product counts the routes of `path`. Those with a small product are multiplied."""
    matrices = [build_hop_matrix(rows, path[0])]
    is_exclusive = path[0].is_exclusive
    for hop in path[1:]:
        if is_exclusive or hop.is_to_one:
            matrices[-1] = csr_array(matrices[-1] @ build_hop_matrix(rows, hop))
            is_exclusive &= hop.is_exclusive
        else:
            matrices.append(build_hop_matrix(rows, hop))
            is_exclusive = hop.is_exclusive
    return matrices


class MetapathTransitions:
    """Averages the values of a node type over each metapath, or over all in proportion to a node's edges."""

    def __init__(self, rows: GraphRows, metapaths: tuple[Path, ...]) -> None:
        self.paths: list[list[csr_array]] = []  # as `propagate_along_path` takes them
        degrees = []
        for metapath in metapaths:
            matrices = build_metapath_matrices(rows, metapath)
            if len(matrices) == 2 and metapath[-1].reverses(metapath[0]):  # a middle node with one edge only leads back
                matrices[0].data[np.diff(matrices[1].indptr)[matrices[0].indices] < 2] = 0
                matrices[0].eliminate_zeros()
            degrees.append(matrices[0].sum(axis=1))
            self.paths.append([normalize_rows(matrix) for matrix in reversed(matrices)])
        self.degrees: AnyArray = np.sum(degrees, axis=0)
        self.weights = [(each * invert_or_zero(self.degrees))[:, None] for each in degrees]

    @property
    def entry_count(self) -> int:
        return sum(matrix.nnz + matrix.shape[0] for path in self.paths for matrix in path)

    def propagate(self, values: AnyArray) -> Float32Array:
        terms = (
            weight * propagate_along_path(path, values) for weight, path in zip(self.weights, self.paths, strict=True)
        )
        return np.asarray(sum(terms), np.float32)

    def embed_nodes(self, rng: np.random.Generator) -> Float32Array:
        """Diffuse random vectors, normalized at each step, so that the nodes of a dense region share a direction."""
        vectors = rng.standard_normal((len(self.degrees), EMBEDDING_WIDTH), np.float32)
        is_connected = self.degrees > 0
        for _ in range(EMBEDDING_STEP_COUNT):
            vectors = self.propagate(vectors)
            vectors -= is_connected[:, None] * (vectors.sum(axis=0) / np.float32(max(is_connected.sum(), 1)))
            normalize_l2(vectors)
        return vectors
