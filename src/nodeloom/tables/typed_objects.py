"""Converting the arguments of `Graph.from_tables` to the tables of a typed graph."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.tables.matrix import FeatureMatrix
from nodeloom.tables.objects import build_edge_table, build_node_table, is_column_dict, is_frame, read_column_dict
from nodeloom.tables.table import Table
from nodeloom.tables.typed_tables import EdgeInput, NodeInput

TABLE_KEYS = ("table", "frame", "data", "file")
FILE_OPTIONS = ("header", "node_header", "sheet", "separator", "encoding", "format")
OPTION_NAMES = [spec.name for spec in fields(ReadOptions) if spec.name not in FILE_OPTIONS]


def parse_table_options(
    origin: str, keywords: Mapping[str, Any], other_keys: tuple[str, ...] = (), excluded: tuple[str, ...] = ()
) -> ReadOptions:
    allowed = [*other_keys, *(name for name in OPTION_NAMES if name not in excluded)]
    if unknown := [name for name in keywords if name not in allowed]:
        raise InputError(f"{origin} has no option {unknown[0]!r}. Its options are {', '.join(allowed)}.")
    return ReadOptions(**{name: value for name, value in keywords.items() if name not in other_keys})


def build_node_inputs(nodes: Any) -> list[NodeInput]:
    inputs = []
    for name, entry in _require_mapping("nodes", nodes, '{"user": users}').items():
        origin = f"nodes[{name!r}]"
        frame, keywords = _split_entry(entry)
        options = parse_table_options(origin, keywords, ("features", "foreign_keys"))
        features = keywords.get("features")
        matrix = None if features is None else FeatureMatrix.from_array(f"the features of {origin}", features)
        if frame is None and matrix is not None:
            frame = range(matrix.values.shape[0])
        if options.id is not None and hasattr(frame, "iloc") and options.id in frame.index.names:
            frame = frame.reset_index(drop=options.id in frame.columns)
        table = read_column_dict(frame, origin) if is_column_dict(frame) else build_node_table(frame, origin)
        foreign_keys = _require_mapping("foreign_keys", keywords.get("foreign_keys"), '{"author_id": "user"}')
        inputs.append(NodeInput(name, table, options, matrix, foreign_keys))
    return inputs


def build_edge_inputs(edges: Any) -> list[EdgeInput]:
    entries = _require_mapping("edges", edges, '{("user", "rated", "movie"): ratings}')
    relation_counts = Counter(key[1] for key in entries if isinstance(key, tuple) and len(key) == 3)
    inputs = []
    for key, entry in entries.items():
        origin = f"edges[{key!r}]"
        parts = key if isinstance(key, tuple) else (key,)
        if not 1 <= len(parts) <= 3 or not all(isinstance(part, str) for part in parts):
            raise InputError(f"{origin}: the key must be a name or a tuple (source type, name, target type).")
        frame, keywords = _split_entry(entry)
        types = {"source_type": parts[0], "target_type": parts[-1]} if len(parts) > 1 else {}
        for name, node_type in types.items():
            if keywords.setdefault(name, node_type) != node_type:
                raise InputError(f"{origin}: `{name}` is {keywords[name]!r}, but the key says {node_type!r}.")
        name = parts[1] if len(parts) == 3 and relation_counts[parts[1]] == 1 else "_".join(parts)
        source_type = keywords.pop("source_type", None)
        target_type = keywords.pop("target_type", None)
        options = parse_table_options(origin, keywords)
        inputs.append(EdgeInput(name, _build_edge_table(frame, origin), source_type, target_type, options))
    return inputs


def _build_edge_table(frame: Any, origin: str) -> Table:
    return read_column_dict(frame, origin) if is_column_dict(frame) else build_edge_table(frame, origin)


def _require_mapping(parameter: str, value: Any, example: str) -> Mapping[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise InputError(f"`{parameter}` must be a dict such as {example}, not {type(value).__name__}.")
    return value or {}


def _split_entry(entry: Any) -> tuple[Any, dict[str, Any]]:
    """Return the table of `entry` and its options. A dict is either a table under a key with options, or columns."""
    if not isinstance(entry, Mapping):
        return entry, {}
    frame_keys = [key for key, value in entry.items() if is_frame(value) and key != "features"]
    key = next((key for key in (*TABLE_KEYS, *frame_keys) if key in entry), None)
    if key is None:
        is_matrix_only = list(entry) == ["features"]
        return (None, dict(entry)) if is_matrix_only or not is_column_dict(entry) else (entry, {})
    has_only_options = all(name in (key, "features", "foreign_keys", *OPTION_NAMES) for name in entry)
    is_columns = is_column_dict(entry) and not frame_keys and not isinstance(entry[key], Mapping)
    if is_columns and not (key == "table" and has_only_options):
        return entry, {}
    return entry[key], {name: value for name, value in entry.items() if name != key}
