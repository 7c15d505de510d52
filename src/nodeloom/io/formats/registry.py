"""The input formats: detection by content and extension, the options that each accepts, and dispatch to its reader."""

import re
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.io.files import InputStream, get_extension
from nodeloom.io.formats.ogb import is_ogb_path
from nodeloom.io.formats.tu import find_tu_edge_files
from nodeloom.tables.graph_tables import GraphTables
from nodeloom.tables.ids import BIPARTITE_PREFIXES


class Format(NamedTuple):
    extensions: tuple[str, ...]
    options: tuple[str, ...] = ()  # those of `FORMAT_OPTIONS` that it accepts
    reader: str = ""  # of a graph format: "module:function" in this package


COLUMN_OPTIONS = ("encoding", "source", "target", "weight", "relation")
ATTRIBUTE_OPTIONS = ("encoding", "weight", "relation")
FORMAT_OPTIONS = {*COLUMN_OPTIONS, "header", "separator", "sheet"}
TABLE_FORMATS = {
    "text": Format((), (*COLUMN_OPTIONS, "header", "separator")),
    "parquet": Format((".parquet", ".pq"), COLUMN_OPTIONS),
    "jsonl": Format((".jsonl", ".ndjson", ".json"), COLUMN_OPTIONS),
    "xlsx": Format((".xlsx", ".xlsm", ".xlsb", ".ods"), (*COLUMN_OPTIONS, "header", "sheet")),
}
GRAPH_FORMATS = {
    "adjlist": Format((".adjlist", ".adj"), ("encoding", "separator"), "adjacency_list:read_adjacency_list"),
    "mtx": Format((".mtx", ".mm"), ("encoding",), "adjacency_matrix:read_matrix_market"),
    "mat": Format((".mat",), (), "adjacency_matrix:read_matlab"),
    "npz": Format((".npz",), (), "adjacency_matrix:read_npz"),
    "graphml": Format((".graphml",), ATTRIBUTE_OPTIONS, "xml_graphs:GraphMLReader.read"),
    "gml": Format((".gml",), ATTRIBUTE_OPTIONS, "gml:read_gml"),
    "gexf": Format((".gexf",), ATTRIBUTE_OPTIONS, "xml_graphs:GEXFReader.read"),
    "pajek": Format((".net", ".paj", ".pajek"), ATTRIBUTE_OPTIONS, "pajek:read_pajek"),
    "sif": Format((".sif",), ("encoding", "separator", "header", "weight"), "adjacency_list:read_sif"),
    "smi": Format((".smi", ".smiles", ".cxsmiles"), ("encoding", "separator", "header"), "smi:read_smi"),
    "nodelink": Format((), ATTRIBUTE_OPTIONS, "nodelink:read_node_link"),
    "tu": Format((), ("weight", "relation"), "tu:read_tu"),
    "ogb": Format((), ("weight", "relation"), "ogb:read_ogb"),
}
FORMATS = TABLE_FORMATS | GRAPH_FORMATS
GRAPH_SIGNATURES = {
    "mtx": r"%%?MatrixMarket",
    "pajek": r"(%.*\s+)*\*(vertices|network)\s",
    "graphml": r"(<[?!][^>]*>\s*)*<graphml",
    "gexf": r"(<[?!][^>]*>\s*)*<gexf",
    "gml": r"((creator|version|#).*\s+)*graph\s*\[",
    "nodelink": r"\{(?!.*\}\s*\n\s*\{)"  # not JSON Lines
    r'(\s*"directed"[^{\[]*"multigraph"|(?s:.*?)"(nodes|links|edges)"\s*:\s*\[\s*\{)',
}
TABLE_SIGNATURES = {
    "parquet": rb"PAR1[\0-\x1f]",
    "jsonl": rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"]*"\s*:',
    "xlsx": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
}
# Rejected by extension, since some of these would parse as edge lists and give the wrong graph.
UNSUPPORTED_EXTENSIONS = (
    *(".numbers", ".npy", ".pkl", ".pickle", ".gpickle", ".tar"),
    *(".metis", ".graph", ".dot", ".gv", ".tgf", ".lgl", ".gdf", ".dl", ".gr", ".col", ".dimacs", ".ttl"),
)


def find_graph_format(path: Path) -> str | None:
    """Return the graph format that the extension of `path` names, or `tu` or `ogb` for a dataset of several files."""
    if find_tu_edge_files(path):
        return "tu"
    if is_ogb_path(path):
        return "ogb"
    return next((name for name, format in GRAPH_FORMATS.items() if get_extension(path) in format.extensions), None)


def detect_format(path: Path, stream: InputStream) -> str:
    """Return a table or graph format, by content where that is unambiguous, and otherwise by extension."""
    extension = get_extension(path)
    if extension in UNSUPPORTED_EXTENSIONS:
        raise InputError(
            f"{path}: {extension} files are not supported. Save the table as CSV, Parquet or .xlsx, unpack an archive, "
            'or pass `format="text"` if it is an edge list.'
        )
    prefix = stream.head[:2000].decode("utf-8-sig", "replace").lstrip()
    return (
        next((name for name, pattern in GRAPH_SIGNATURES.items() if re.match(pattern, prefix, re.IGNORECASE)), None)
        or next((name for name, pattern in TABLE_SIGNATURES.items() if re.match(pattern, stream.head)), None)
        or next((name for name, format in TABLE_FORMATS.items() if extension in format.extensions), None)
        or find_graph_format(path)
        or "text"
    )


def check_format_options(origin: str, name: str, options: ReadOptions) -> None:
    if unused := options.format_explicit_options(FORMAT_OPTIONS.difference(FORMATS[name].options)):
        raise InputError(f"{origin}: {unused[0]} has no effect on the format {name}. Omit it.")


def read_graph_file(name: str, path: Path, options: ReadOptions) -> GraphTables:
    check_format_options(str(path), name, options)
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"{path}: the file is empty, so there are no edges. Copy or save it again.")
    tables: GraphTables = resolve_name(f"nodeloom.io.formats.{GRAPH_FORMATS[name].reader}")(path, options)
    if not (tables.edges.num_rows or tables.molecules or (tables.nodes and tables.nodes.num_rows)):
        raise tables.edges.make_error(f"read as {name}, it has no edges. Check the file, or pass another `format`.")
    if options.bipartite and tables.nodes and not str(tables.nodes.columns[0][0]).startswith(BIPARTITE_PREFIXES):
        raise tables.edges.make_error(f"the format {name} lists all nodes in one id space. Omit `bipartite=True`.")
    # Ids from a file are text. Integer endpoints stay integers, which is faster, and are joined to them by their text.
    return tables._replace(nodes=tables.nodes and replace(tables.nodes, text_ids=True))
