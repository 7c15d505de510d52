"""`Graph`: the input of every task, with its constructors and converters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike, fspath
from typing import Any, Self

import numpy as np
import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.graph.assembly import assemble_graph_fields
from nodeloom.graph.attributes import NodeData
from nodeloom.graph.converters import (
    build_edge_frame,
    build_node_frame,
    build_typed_node_frame,
    read_networkx,
    to_networkx,
)
from nodeloom.graph.edge_list import EdgeList, TwoTypeTables
from nodeloom.graph.molecules import build_molecule_edge_list
from nodeloom.graph.pyg import read_pyg, to_pyg
from nodeloom.graph.pyg_hetero import is_hetero_data, read_hetero_data, to_hetero_data
from nodeloom.graph.structure import CSRGraph
from nodeloom.runtime.diagnostics import create_notes, format_warnings, group_notes
from nodeloom.runtime.formatting import format_nonzero_count, render_html_summary
from nodeloom.tables.arrays import read_adjacency_matrix
from nodeloom.tables.graph_tables import GraphTables, join_graph_table, join_node_table
from nodeloom.tables.matrix import FeatureMatrix
from nodeloom.tables.node_roles import apply_id_option
from nodeloom.tables.objects import build_edge_table, build_molecule_table, build_node_table
from nodeloom.tables.roles import ColumnInfo
from nodeloom.tables.smiles import is_smiles_header
from nodeloom.tables.typed_objects import build_edge_inputs, build_node_inputs, parse_table_options
from nodeloom.tables.typed_tables import EdgeInput, NodeInput

ID_OPTIONS = ("bipartite", "source", "target", "id", "smiles")
MAX_LISTED_ROW_COUNT = 100_000  # a list of pairs that an edge model may be asked about, in at most 1.6 MB


@dataclass(frozen=True, eq=False, repr=False)
class Graph(CSRGraph):
    """An immutable graph: node ids, and arcs in compressed sparse row (CSR) format.

    The arcs that leave node `i` are `indptr[i]:indptr[i + 1]`, sorted by target and then by relation.
    An undirected edge is an arc in the rows of both its endpoints; a self-loop is one arc.
    """

    @classmethod
    def from_edges(
        cls, edges: Any, *, nodes: Any = None, features: Any = None, graphs: Any = None, **options: Any
    ) -> Self:
        """Build a graph from an edge list.

        Args:
            edges: A data frame, a dict of columns, an array of shape `(num_edges, 2)` or `(num_edges, 3)`, or
                `(source, target[, weight])` tuples.
            nodes: A sequence of ids, or a node table as a frame. It fixes the node order and may add isolated nodes.
            features: A dense or SciPy sparse matrix with a row for each of `nodes`, or else for each integer id from 0.
            graphs: A table with one row per graph of a collection.
            **options: Those of `read` that do not describe a file, such as `directed`, `weight`, `time` and `label`.

        Raises:
            InputError: If a column's role is ambiguous, an id or weight is invalid, or the tables do not match.
        """
        read_options = parse_table_options("from_edges", options, excluded=("smiles",))
        if nodes is None and read_options.id is not None:
            raise InputError("`id` names a column of the node table. Pass that table as `nodes`.")
        node_table = None if nodes is None else apply_id_option(build_node_table(nodes), read_options)
        tables = join_node_table(GraphTables(build_edge_table(edges)), node_table, _to_feature_matrix(features))
        tables = tables if graphs is None else join_graph_table(tables, build_node_table(graphs, "graphs"))
        return cls._from_tables(tables, read_options)

    @classmethod
    def from_tables(cls, nodes: Any = None, edges: Any = None, **options: Any) -> Self:
        """Build a graph with several node and edge types from a table for each.

        Args:
            nodes: A dict from each node type to its table: a data frame, a dict of columns or a sequence of ids. In
                place of a table, a dict may hold it as `table`, beside `features` (a matrix with a row for each
                node), `foreign_keys` (a dict from column to node type) and options such as `id` and `label`.
            edges: A dict from `(source type, name, target type)` to a table in any form that `from_edges` takes. In
                place of a table, a dict may hold it as `table`, beside options such as `source` and `weight`. With
                `source_type` and `target_type` among those, the key is only the name. A type needs no table.
            **options: Column options as in `read`. Each applies to the tables that have the column it names.

        Raises:
            InputError: If an edge or a foreign key has an id that the table of its type lacks, a type is unknown,
                or a table is invalid.
        """
        read_options = parse_table_options("from_tables", options)
        return cls.assemble("tables", build_node_inputs(nodes), build_edge_inputs(edges), read_options)

    @classmethod
    def assemble(
        cls, origin: str, nodes: Sequence[NodeInput], edges: Sequence[EdgeInput], options: ReadOptions
    ) -> Self:
        """Build a typed graph. `options` are those of the whole graph, and `origin` names it in messages."""
        fields = assemble_graph_fields(origin, nodes, edges, options)
        stores = fields["edge_stores"]
        no_arcs = np.zeros(0, np.int32)
        graph = cls(
            indptr=np.zeros(len(fields["ids"]) + 1, np.int64),
            indices=no_arcs,
            weights=np.zeros(0),
            relations=no_arcs if stores else None,
            node_data=NodeData(len(fields["ids"])),
            **fields,
        ).replace_edge_stores(stores)
        graph = graph if graph.labeled_type is None else graph.select_node_type(graph.labeled_type)
        notes = [f"{origin}: {graph.format_summary()}", *format_nonzero_count(graph.num_isolated, "isolated node")]
        return replace(graph, diagnostics=create_notes("input", *notes) + graph.diagnostics)

    @classmethod
    def from_smiles(cls, molecules: Any, **options: Any) -> Self:
        """Build a collection with a graph for each molecule, whose nodes are its atoms. It needs RDKit.

        Args:
            molecules: A data frame or a dict of columns, with a `smiles` column and any id, labels, split and
                features; or a sequence of SMILES strings.
            **options: Column options as in `read`, such as `smiles`, `id`, `label` and `ignore`.

        Raises:
            InputError: If RDKit is not installed, or no string is valid. One that is invalid gives an empty graph.
        """
        read_options = parse_table_options("from_smiles", options)
        return cls.from_edge_list(build_molecule_edge_list(build_molecule_table(molecules), read_options))

    @classmethod
    def from_networkx(cls, graph: Any, **options: Any) -> Self:
        """Convert a NetworkX graph. Its attributes are read like the columns of a table.

        Args:
            graph: Any NetworkX graph. Unless its node keys are all text or all integers, each id is `str(key)`.
            **options: As in `from_edges`, with attribute names for column names, except those that concern ids.

        Raises:
            InputError: If two keys have the same text, or a weight is invalid.
        """
        read_options = parse_table_options("from_networkx", options, excluded=ID_OPTIONS)
        return cls._from_tables(read_networkx(graph, read_options), read_options)

    @classmethod
    def from_scipy(cls, matrix: Any, *, nodes: Any = None, features: Any = None, **options: Any) -> Self:
        """Convert an adjacency matrix.

        Args:
            matrix: Sparse or dense, of shape `(num_nodes, num_nodes)`, or rectangular for a bipartite graph.
            nodes, features: As in `from_edges`, in the order of the rows of `matrix`.
            **options: `directed`, `unweighted`, and the options of `read` for the columns of `nodes`, such as `label`.
                By default, a symmetric matrix is undirected.

        Raises:
            InputError: If an entry is negative or not finite, or the shapes do not match.
        """
        read_options = parse_table_options("from_scipy", options, excluded=(*ID_OPTIONS, "weight", "relation"))
        node_table = None if nodes is None else build_node_table(nodes)
        tables = read_adjacency_matrix("matrix", matrix, read_options, nodes=node_table)
        return cls._from_tables(tables._replace(matrix=_to_feature_matrix(features)), read_options)

    @classmethod
    def from_pyg(
        cls,
        data: Any,
        *,
        directed: bool | None = None,
        unweighted: bool = False,
        regression: bool = False,
        classification: bool = False,
    ) -> Self:
        """Convert from PyTorch Geometric.

        Args:
            data: A `Data`, a `HeteroData`, or for a collection a `Batch`, a list or a dataset.
            directed, unweighted: As in `read`. By default, a symmetric `edge_index` is undirected.
            regression, classification: As in `read`, for `y`.

        Raises:
            InputError: If an attribute has the wrong shape.
        """
        options = ReadOptions(
            directed=directed, unweighted=unweighted, regression=regression, classification=classification
        )
        if is_hetero_data(data):
            return cls.assemble("PyG data", *read_hetero_data(data, options), options)
        return cls._from_tables(read_pyg(data, regression), options)

    @classmethod
    def _from_tables(cls, tables: GraphTables, options: ReadOptions) -> Self:
        return cls.from_edge_list(EdgeList.from_tables(tables, options))

    @classmethod
    def from_edge_list(cls, edges: EdgeList | TwoTypeTables) -> Self:
        if isinstance(edges, TwoTypeTables):
            return cls.assemble(*edges)
        row_count = len(edges.arcs)
        # Rebinding `edges` frees the arrays of the previous step, which set the peak memory.
        keeps_rows = bool(edges.graph_fields["edge_stores"])
        listed_rows = None if keeps_rows or row_count > MAX_LISTED_ROW_COUNT else edges.arcs
        arcs, repeats = edges.arcs.split_duplicates(overwrite=not keeps_rows and listed_rows is None)
        edges = replace(edges, arcs=arcs)
        del arcs
        suffix = "merged" if edges.arcs.weights is None else "merged, weights added"
        notes = format_nonzero_count(row_count - len(edges.arcs), "repeated row", suffix)
        directed_arcs = edges.arcs if edges.has_optional_direction else None
        if not edges.graph_fields["directed"]:
            arcs, equal_count, unequal_count = edges.arcs.symmetrize()
            edges = replace(edges, arcs=arcs)
            suffix = ", weights added as some are unequal" if unequal_count else " counted once"
            notes += format_nonzero_count(equal_count + unequal_count, "edge", f"listed both ways{suffix}")
        graph = cls(
            indptr=edges.arcs.compute_indptr(len(edges.graph_fields["ids"])),
            indices=edges.arcs.targets,
            weights=edges.arcs.weights,
            relations=edges.arcs.relations if edges.graph_fields["relation_names"] else None,
            directed_arcs=directed_arcs,
            listed_rows=listed_rows,
            repeated_rows=None if keeps_rows or not len(repeats) else repeats,
            **edges.graph_fields,
        )
        notes += format_nonzero_count(graph.num_self_loops, "self-loop")
        notes += format_nonzero_count(graph.num_isolated, "isolated node")
        summary = f"{edges.origin}: {graph.format_summary()}"
        return replace(graph, diagnostics=create_notes("input", summary, *notes) + edges.diagnostics)

    def to_edges(self, features: bool = False, edge_type: str | None = None) -> pl.DataFrame:
        """Return one row per edge: `source`, `target`, and any `weight`, `relation` and `split`.

        Args:
            features: Whether to add the label, the time and the features.
            edge_type: In a typed graph, return only the rows of this table. By default, the rows of all tables have
                `source_type`, `relation` and `target_type` too.
        """
        return build_edge_frame(self, features, edge_type)

    def to_nodes(self, node_type: str | None = None) -> pl.DataFrame:
        """Return one row per node: `id`, any `graph`, `label`, `target` and `split`, and the feature columns.

        Args:
            node_type: In a typed graph, return only this type. By default, all nodes follow a column `type`.
        """
        if self.node_stores or node_type is not None:
            return build_typed_node_frame(self, node_type)
        return build_node_frame(self.node_data, self.ids)

    def to_graphs(self) -> pl.DataFrame | None:
        """Return one row per graph of a collection, like `to_nodes`, or None if there is no graph table."""
        return None if self.graph_data is None else build_node_frame(self.graph_data, None)

    def to_scipy(self) -> Any:
        """Return the adjacency matrix, summed over relations: a `(num_nodes, num_nodes)` `csr_array` in `ids` order."""
        from scipy.sparse import csr_array

        weights = np.ones(len(self.indices)) if self.weights is None else self.weights
        matrix = csr_array((weights, self.indices, self.indptr), (self.num_nodes, self.num_nodes), copy=True)
        matrix.sum_duplicates()
        return matrix

    def to_networkx(self) -> Any:
        """Return a NetworkX graph with all attributes, which is a multigraph if there are relations."""
        return to_networkx(self)

    def to_pyg(self) -> Any:
        """Return PyTorch Geometric's `Data`, a `Batch` for a collection, or `HeteroData` for a typed graph."""
        return to_hetero_data(self) if self.node_stores else to_pyg(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the whole graph to `path`, a `.nodeloom` file that `read` memory-maps, or raise `InputError`."""
        from nodeloom.io.native import write_native

        write_native(self, path)

    def __repr__(self) -> str:
        return f"Graph({self.format_summary()})"

    def _repr_html_(self) -> str:
        degrees = self.degrees()
        lines = [*format_warnings(self.diagnostics), *group_notes(self.diagnostics).get("input", [])]
        lines.append(f"Degrees from {degrees.min():,} to {degrees.max():,}, with median {np.median(degrees):,.10g}.")
        return render_html_summary(f"Graph of {self.format_summary()}", lines, ColumnInfo._fields, self.columns[:20])


def _to_feature_matrix(features: Any) -> FeatureMatrix | None:
    return None if features is None else FeatureMatrix.from_array("features", features)


def check_graph(graph: object) -> None:
    if not isinstance(graph, Graph):
        package = type(graph).__module__.partition(".")[0]
        type_name = f"{package}.{type(graph).__name__}".removeprefix("builtins.")
        raise InputError(f"Expected a Graph of nodeloom, not {type_name}. Make one with {_suggest_constructor(graph)}.")


def _suggest_constructor(value: Any) -> str:
    """Return the call that converts `value`. Other libraries' types are detected by attributes, without an import."""
    if isinstance(value, str | PathLike):
        return f"nl.read({fspath(value)!r})"
    is_eager_frame = isinstance(value, pl.DataFrame) or (hasattr(value, "iloc") and hasattr(value, "columns"))
    if is_eager_frame and is_smiles_header(list(map(str, value.columns)), ReadOptions()):
        return "nl.Graph.from_smiles(frame)"
    if hasattr(value, "is_multigraph"):
        return "nl.Graph.from_networkx(graph)"
    first = value[0] if isinstance(value, list | tuple) and value else value
    if any(base.__module__.startswith("torch_geometric.") for base in type(first).__mro__):
        return "nl.Graph.from_pyg(data)"
    shape: tuple[int, ...] = value.shape if isinstance(value, np.ndarray) else ()
    if hasattr(value, "tocsr") or (len(shape) == 2 and shape[0] == shape[1] > 3):
        return "nl.Graph.from_scipy(matrix)"
    if len(shape) == 2 and shape[0] == 2 and shape[1] > 3:
        return "nl.Graph.from_edges(edges.T)"
    if shape or isinstance(value, list | tuple | set | dict | pl.DataFrame | pl.LazyFrame) or hasattr(value, "iloc"):
        return "nl.Graph.from_edges(edges)"
    return "nl.read(path), or with nl.Graph.from_edges, from_networkx, from_scipy or from_pyg"
