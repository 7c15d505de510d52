"""`Embedding`: node vectors with lookup by id and nearest-neighbor search."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, DTypeLike, NDArray

from nodeloom.backends.array_types import Int32Array
from nodeloom.config.errors import InputError, UnknownNodeError
from nodeloom.embeddings.top_k import CosineIndex
from nodeloom.graph import Graph
from nodeloom.graph.summary import GraphSummary
from nodeloom.io.blocks import Vectors, build_vector_frame, to_id_series, to_key_series
from nodeloom.io.output import AnyPath
from nodeloom.io.vectors import check_vectors, read_vectors, write_vectors
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.runtime.events import RunLog
from nodeloom.runtime.formatting import PREVIEW_ROW_COUNT, get_table_preview, render_html_summary
from nodeloom.tasks.model import Model
from nodeloom.tasks.output import TaskOutput

NodeId = str | int


class Embedding(TaskOutput):
    """A vector for each node. A row of zeros means that nothing was learned about the node.

    Args:
        ids: Unique node ids. They are matched by their text: `7` and `"7"` name the same node, and `"007"` another.
            For a typed graph, a frame with the columns `type` and `id`, whose nodes then have the keys `type:id`.
        vectors: Finite values of shape (len(ids), dimensions), kept as float32. Row `i` belongs to `ids[i]`.
        account: A description of how the vectors were made.
        model: The model that embeds further nodes.
        diagnostics: Typed notes and warnings, which follow `account`.

    Raises:
        InputError: If an id is missing or repeated, a value is not finite, or the shapes do not match.
    """

    def __init__(
        self,
        ids: pl.Series | pl.DataFrame | Iterable[NodeId],
        vectors: ArrayLike,
        account: str = "",
        model: Model | None = None,
        *,
        diagnostics: Diagnostics = (),
    ) -> None:
        if isinstance(ids, pl.DataFrame):
            if ids.columns not in (["id"], ["type", "id"]):
                raise InputError(f"`ids` must have the column id, or the columns type and id, not {ids.columns}.")
            ids = ids.to_struct("id") if ids.width > 1 else ids["id"]
        self._table_ids = ids if isinstance(ids, pl.Series) and ids.dtype == pl.Struct else to_id_series(ids)
        self._ids = to_key_series(self._table_ids)
        self.vectors: Vectors = np.asarray(vectors, np.float32)
        self.diagnostics = create_notes("method", account) + diagnostics if account else diagnostics
        self.model = model
        self.metrics = {}
        check_vectors(self._ids, self.vectors)

    @classmethod
    def load(cls, path: AnyPath) -> Self:
        """Read the vector file `path`, in the format that its extension names."""
        return cls(*read_vectors(path))

    def save(self, path: AnyPath | None) -> None:
        """Write to `path`, in the format that its extension names. `None` prints CSV."""
        write_vectors(self._table_ids, self.vectors, path)

    def to_frame(self) -> pl.DataFrame:
        """Return a table with the column `id`, or `type` and `id`, then one column per dimension."""
        return build_vector_frame(self._table_ids, self.vectors)

    def select_nodes(self, graph: Graph, nodes: Int32Array) -> Self:
        """Return only the rows of `nodes`, given that there is one for each node of `graph`."""
        return type(self)(
            graph.build_id_frame()[nodes], self.vectors[nodes], "", self.model, diagnostics=self.diagnostics
        )

    def attach_log(self, log: RunLog) -> None:
        log.graph_summary = GraphSummary.from_graph(log.graph, "embed")
        log.graph = None
        self.log = log

    @cached_property
    def ids(self) -> list[NodeId]:
        """The ids, or for a typed graph the keys `type:id`, in row order."""
        return self._ids.to_list()

    @property
    def types(self) -> pl.Series | None:
        """The node type of each row, or None if the graph has no types."""
        return self._table_ids.struct["type"] if self._table_ids.dtype == pl.Struct else None

    @property
    def dimensions(self) -> int:
        """The length of each vector."""
        return int(self.vectors.shape[1])

    def similar(self, id: NodeId | ArrayLike, top: int = 10) -> list[tuple[NodeId, float]]:
        """Return `nearest` of one node or one query vector, as a list of (id, cosine similarity) pairs."""
        query: Any = id if is_single_id(id) else self._read_query_vector(id)
        return [row[1:] for row in self.nearest(query, top).rows()]  # `drop` would hang after a fork

    def nearest(self, ids: "NodeId | Iterable[NodeId] | Vectors | Embedding", top: int = 10) -> pl.DataFrame:
        """Find the exact nearest neighbors by cosine similarity.

        Args:
            ids: One query node or several; or query vectors, as an array of floats or as another `Embedding`. The
                `id` of an array's row is its index. A query whose vector is all zeros gets no rows.
            top: The number of other nodes to return for each query.

        Returns:
            A table with the columns `id`, `neighbour` and `similarity`, most similar first for each query.

        Raises:
            InputError: If an id is unknown, a query vector is not finite or has another length, or `top` is below 1.
        """
        if isinstance(top, bool) or not isinstance(top, int | np.integer) or top < 1:
            raise InputError(f"`top` must be an integer of at least 1, not {top!r}.")
        if is_vector_query(ids):
            vectors = self._check_query_vectors(np.atleast_2d(np.asarray(ids)))
            counts, neighbors, cosines = self._cosine_index.search_vectors(vectors, int(top))
            query_ids = pl.Series(np.arange(len(vectors)).repeat(counts))
            query_ids = ids._ids[query_ids] if isinstance(ids, Embedding) else query_ids
        else:
            queries = self._get_row_indices(ids)
            counts, neighbors, cosines = self._cosine_index.search_rows(queries, int(top))
            query_ids = self._ids[queries.repeat(counts)]
        return pl.DataFrame({"id": query_ids, "neighbour": self._ids[neighbors], "similarity": cosines})

    def __getitem__(self, ids: NodeId | Iterable[NodeId]) -> Vectors:
        """Return one node's vector, or a matrix with a row for each of several."""
        return self.vectors[self._get_row_index(ids) if is_single_id(ids) else self._get_row_indices(ids)]

    def __contains__(self, id: object) -> bool:
        return isinstance(id, str | int | np.integer) and str(id) in self._row_by_id

    def __iter__(self) -> Iterator[NodeId]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self._ids)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[np.generic]:
        return np.array(self.vectors, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<Embedding of {len(self):,} nodes in {self.dimensions} dimensions>"

    def _repr_html_(self) -> str:
        lines = [*self.warnings, self.account and f"By {self.account}."]
        head = build_vector_frame(self._table_ids[:PREVIEW_ROW_COUNT], self.vectors[:PREVIEW_ROW_COUNT])
        return render_html_summary(repr(self).strip("<>"), lines, *get_table_preview(head))

    @cached_property
    def _row_by_id(self) -> dict[str, int]:
        return dict(zip(self._ids.cast(pl.String).to_list(), range(len(self)), strict=True))

    @cached_property
    def _cosine_index(self) -> CosineIndex:
        return CosineIndex(self.vectors)

    def _read_query_vector(self, query: Any) -> NDArray[np.float64]:
        hint = f"`similar` takes one id, or one vector of {self.dimensions} numbers. For several, use `nearest`."
        try:
            vectors = np.atleast_2d(query.detach().cpu() if hasattr(query, "detach") else query)
        except (TypeError, ValueError):
            raise InputError(hint) from None
        if vectors.dtype.kind not in "iuf" or len(vectors) != 1:
            raise InputError(hint)
        return vectors.astype(np.float64)

    def _check_query_vectors(self, vectors: Any) -> Any:
        if vectors.shape[1:] != (self.dimensions,):
            problem = (
                f"The query vectors have the shape {vectors.shape}, and this embedding {self.dimensions} dimensions."
            )
            raise InputError(f"{problem} Use vectors of the same model.")
        if not np.isfinite(vectors).all():
            raise InputError("A query vector has a value that is NaN or infinite.")
        return vectors

    def _get_row_index(self, id: object) -> int:
        if id not in self:
            hint = f" Give it with its type, as in {self._ids[0]!r}." if self.types is not None else ""
            raise UnknownNodeError(f"No node has the id {id!r}.{hint}")
        return self._row_by_id[str(id)]

    def _get_row_indices(self, ids: Any) -> NDArray[np.intp]:
        return np.array([self._get_row_index(id) for id in ([ids] if is_single_id(ids) else ids)], np.intp)


def is_vector_query(ids: object) -> bool:
    return isinstance(ids, Embedding) or (isinstance(ids, np.ndarray) and ids.dtype.kind == "f")


def is_single_id(ids: object) -> bool:
    return isinstance(ids, str) or not isinstance(ids, Iterable)


def similar(
    vectors: Embedding | AnyPath, ids: NodeId | Iterable[NodeId] | Vectors | Embedding, top: int = 10
) -> pl.DataFrame:
    """Return the table of `Embedding.nearest`: the nearest neighbors of each query by cosine similarity.

    Args:
        vectors: An embedding, or the path of a vector file.
        ids, top: As in `Embedding.nearest`.

    Raises:
        InputError: If an id is unknown, or the vector of every query is all zeros.
    """
    embedding = vectors if isinstance(vectors, Embedding) else Embedding.load(vectors)
    if is_vector_query(ids):
        return embedding.nearest(ids, top)
    queries: list[Any] = [ids] if isinstance(ids, str) or not isinstance(ids, Iterable) else list(ids)
    table = embedding.nearest(queries, top)
    if table.is_empty() and queries and not embedding[queries[0]].any():
        raise InputError(
            f"No node is similar to {queries[0]!r}: its vector is all zeros, as for a node without edges. "
            "Query another node."
        )
    return table
