"""The TOML schema of a typed graph: which file holds each node and edge type, and how to read it."""

import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError

SCHEMA_FORMAT = "toml"
OPTION_NAMES = [spec.name for spec in fields(ReadOptions) if spec.name != "bipartite"]
OPPOSITE_KEYS = {
    spec.metadata["opposite"].replace("-", "_"): spec.name for spec in fields(ReadOptions) if spec.metadata["opposite"]
}
NODE_ONLY_OPTIONS = ("id", "label_time", "node_header")
EDGE_ONLY_OPTIONS = ("source", "target", "weight", "relation", "unweighted")
SECTION_KEYS = {
    "nodes": ["file", "table", "features", "foreign_keys", *(n for n in OPTION_NAMES if n not in EDGE_ONLY_OPTIONS)],
    "edges": ["file", "table", "source_type", "target_type", *(n for n in OPTION_NAMES if n not in NODE_ONLY_OPTIONS)],
}


@dataclass(frozen=True)
class TableEntry:
    """One `[nodes.NAME]` or `[edges.NAME]` section."""

    name: str
    options: ReadOptions
    file: Path | None = None
    table: str | None = None  # a table or view, if `file` is a SQLite database
    features: Path | None = None
    foreign_keys: Mapping[str, str] = field(default_factory=dict)
    source_type: str | None = None
    target_type: str | None = None


@dataclass(frozen=True)
class Schema:
    nodes: list[TableEntry]
    edges: list[TableEntry]
    options: ReadOptions  # the top-level keys, which apply to every table

    def list_files(self) -> list[Path]:
        return [path for entry in (*self.nodes, *self.edges) for path in (entry.file, entry.features) if path]


def is_schema_file(path: Path) -> bool:
    return path.suffix.lower() == f".{SCHEMA_FORMAT}"


def parse_schema(path: Path) -> Schema:
    """Validate the schema at `path` without opening its tables. Its paths are relative to its directory."""
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, RecursionError) as error:
        hint = " Write a Windows path with / or in single quotes." if "scape" in str(error) else ""
        raise InputError(f"{path}: this is not valid TOML: {error}.{hint}") from error
    values = _normalize_keys(str(path), document, [*SECTION_KEYS, *OPTION_NAMES])
    nodes, edges = (_parse_sections(path, kind, values.pop(kind, {})) for kind in SECTION_KEYS)
    if not nodes and not edges:
        raise InputError(f'{path}: it lists no table. Add a section such as [edges.rated] with file = "ratings.csv".')
    return Schema(nodes, edges, _build_options(str(path), values))


def _parse_sections(path: Path, kind: str, sections: Any) -> list[TableEntry]:
    if not isinstance(sections, dict) or not all(isinstance(section, dict) for section in sections.values()):
        raise InputError(f"{path}: each table of {kind} needs a section of its own, [{kind}.NAME], with a file.")
    return [_parse_entry(path, kind, name, section) for name, section in sections.items()]


def _parse_entry(path: Path, kind: str, name: str, section: dict[str, Any]) -> TableEntry:
    origin = f"{path}, [{kind}.{name}]"
    values = _normalize_keys(origin, section, SECTION_KEYS[kind])
    foreign_keys = values.pop("foreign_keys", {})
    if not isinstance(foreign_keys, dict) or not all(isinstance(value, str) for value in foreign_keys.values()):
        raise InputError(f'{origin}: foreign_keys must map columns to node types, as in {{ author_id = "user" }}.')
    declared = {key: values.pop(key) for key in list(values) if key not in OPTION_NAMES}
    for key, value in declared.items():
        if not isinstance(value, str) or not value or "\0" in value:
            raise InputError(f"{origin}: {key} must be a name in quotes, not {value!r}.")
    if "file" not in declared and (kind == "edges" or values or foreign_keys or "table" in declared):
        raise InputError(f'{origin}: the key file is missing. Add it, as in file = "{name}.csv".')
    declared |= {key: path.parent / declared[key] for key in ("file", "features") if key in declared}
    return TableEntry(name, _build_options(origin, values), foreign_keys=foreign_keys, **declared)


def _normalize_keys(origin: str, section: dict[str, Any], allowed: Collection[str]) -> dict[str, Any]:
    """Return `section` by parameter name. Keys are spelled as in a `--config` file, so `no-header` is one."""
    values: dict[str, Any] = {}
    for key, value in section.items():
        name = key.replace("-", "_")
        if name in OPPOSITE_KEYS:
            name = OPPOSITE_KEYS[name]
            value = not value if isinstance(value, bool) else value
        if name not in allowed:
            matches = get_close_matches(name, allowed, 1)
            hint = f"Did you mean {matches[0]}?" if matches else f"The keys are {', '.join(allowed)}."
            raise InputError(f"{origin}: {key!r} is an unknown key. {hint}")
        if values.setdefault(name, value) != value:
            raise InputError(f"{origin}: {key} contradicts an earlier key for {name}. Keep one.")
    return values


def _build_options(origin: str, values: dict[str, Any]) -> ReadOptions:
    try:
        return ReadOptions(**values)
    except InputError as error:  # without backticks, or the command line would name a flag
        raise InputError(f"{origin}: {str(error).replace('`', '')}") from None
