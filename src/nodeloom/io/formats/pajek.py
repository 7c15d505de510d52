"""Pajek networks and projects. NetworkX's reader drops arc lists, two-mode matrices and relations."""

import html
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.io.files import get_extension, read_file_prefix
from nodeloom.io.formats.lines import TEXT, TOKENS, Lines, cast_to_integer
from nodeloom.runtime.formatting import format_nonzero_count
from nodeloom.tables.graph_tables import GraphTables, describe_unused, require_node_memory
from nodeloom.tables.limits import check_graph_size
from nodeloom.tables.records import Record, apply_edge_directions, build_attribute_columns, fill_edge_defaults
from nodeloom.tables.table import Table

EDGE_SECTIONS = ("arcs", "edges", "arcslist", "edgeslist", "matrix")
COLUMN_SECTIONS = ("partition", "vector")  # one value per node, after their own `*Vertices` line
MISSING_VALUES = ["9999998", "999999998"]  # of older and newer versions of Pajek
PROJECT_SECTIONS = (*COLUMN_SECTIONS, "network", "permutation", "cluster", "hierarchy")
SHAPES = {"ellipse", "box", "diamond", "triangle", "cross", "empty", "house", "man", "woman"}
DRAWING_KEY = re.compile(r"[xy]_fact|s_size|size|phi|lphi|l?r|q|[ibl]?c|b?w|l[ap]?|fos|font|sh|p|s|ap?|[hka][12]|url")
TOKEN = re.compile(r'"([^"]*)"|(\[[^\]]*\]|\S+)')
NUMBER = re.compile(r"[+-]?[\d.]+([eE][+-]?\d+)?")


class Section(NamedTuple):
    keyword: str
    title: str
    header: Lines
    body: Lines


def read_pajek(path: Path, options: ReadOptions) -> GraphTables:
    lines = Lines.from_file(path, options.encoding, "%")
    (vertices, *edge_sections), others = _split_first_network(lines)
    counts = re.match(r"([0-9]+)(?:\s+([0-9]+))?", vertices.title)
    vertices.header.reject_where(pl.lit(counts is None), "Give the number of nodes after *Vertices.")
    assert counts
    node_count, first_mode_count = map(int, counts.groups("0"))
    require_node_memory(str(path), node_count)
    check_graph_size(str(path), node_count=node_count)
    columns, notes = _parse_vertices(vertices.body, node_count)
    unused = []
    is_ambiguous = False  # a later network has as many nodes, and they are not the same
    for section, following in zip(others, [*others[1:], None], strict=False):
        body = following.body if following and following.keyword == "vertices" else None
        if following and body and section.keyword == "network" and following.title.split()[:1] == [str(node_count)]:
            is_ambiguous |= not _parse_vertices(body, node_count)[0][0].equals(columns[0])
        if section.keyword in COLUMN_SECTIONS and body and len(body.rows) == node_count and not is_ambiguous:
            values = _parse_column(body, is_partition=section.keyword == "partition")
            columns.append(values.alias(section.title.strip('"') or section.keyword))
        elif section.keyword in PROJECT_SECTIONS:
            unused.append(section.header.rows["text"][0])
    frames = [_parse_edges(section, node_count, first_mode_count) for section in edge_sections]
    rows = pl.concat(frames or [_parse_edges(Section("edges", "", lines[:0], lines[:0]), 0, 0)], how="diagonal")
    endpoints = [columns[0].gather(rows[role] - 1).alias(role) for role in ("source", "target")]
    attributes = [column for column in rows.drop("line", "directed", "source", "target") if column.count()]
    edges = fill_edge_defaults(Table(str(path), endpoints + attributes, rows["line"]), options)
    tables = GraphTables(apply_edge_directions(edges, rows["directed"], options), Table(str(path), columns))
    notes += format_nonzero_count(lines.rows["text"].str.starts_with("*").arg_true()[0], "title line", "skipped")
    return tables.add_diagnostics(*notes, *lines.notes, *describe_unused("parts", unused))


def is_pajek_column(path: Path) -> bool:
    """fastText also names its files `.vec`."""
    extension = get_extension(path)
    return extension == ".clu" or (extension == ".vec" and read_file_prefix(path, 1) in (b"*", b"%"))


def read_pajek_column(path: Path, options: ReadOptions, network_nodes: Table | None) -> Table:
    """Return a node table with a `.clu` partition as its label, or a `.vec` vector as its feature.

    The values are in the order of `network_nodes`, or without those belong to the ids from 1.
    """
    lines = Lines.from_file(path, options.encoding, "%")
    is_partition = get_extension(path) == ".clu"
    values = _parse_column(lines[int(lines.rows["text"].str.starts_with("*").sum()) :], is_partition)
    ids = network_nodes.columns[0] if network_nodes else pl.Series("id", range(1, len(values) + 1)).cast(pl.String)
    if len(values) != len(ids):
        problem = f"it has {len(values):,} values, but the network has {len(ids):,} nodes."
        raise InputError(f"{path}: {problem} Give the file that belongs to this network.")
    return Table(str(path), [ids, values.alias("label" if is_partition else "vector")])


def _parse_column(lines: Lines, is_partition: bool) -> pl.Series:
    """The numbers of a partition are classes, not quantities."""
    values = lines.rows["text"].replace(MISSING_VALUES, None)
    return values.cast(pl.Enum(values.drop_nulls().unique(maintain_order=True))) if is_partition else values


def _split_first_network(lines: Lines) -> tuple[list[Section], list[Section]]:
    """Return the vertex and edge sections of the first network, and the other sections of the project."""
    sections = list(_iter_sections(lines))
    transitions = list(pairwise(["network", *(section.keyword for section in sections)]))
    if ("network", "vertices") not in transitions:
        raise InputError(
            f'{lines.origin}: it has no *Vertices line. Add one, or pass `format="text"` for an edge list.'
        )
    start = transitions.index(("network", "vertices"))
    end = start + 1
    while end < len(sections) and sections[end].keyword in EDGE_SECTIONS:
        end += 1
    if end < len(sections) and sections[end].keyword == "vertices":
        sections[end].header.reject_where(pl.lit(True), "Put *Network before a second network.")
    return sections[start:end], sections[: max(0, start - 1)] + sections[end:]


def _iter_sections(lines: Lines) -> Iterator[Section]:
    for start, end in pairwise([*lines.rows["text"].str.starts_with("*").arg_true(), len(lines.rows)]):
        header = lines[start : start + 1]
        keyword, title = re.findall(r"\*([A-Za-z]*)\s*(.*)", header.rows["text"][0])[0]
        if keyword.lower() not in ("vertices", *EDGE_SECTIONS, *PROJECT_SECTIONS):
            hint = "That section is not supported. Use *Vertices, *Arcs, *Edges, their lists or *Matrix."
            header.reject_where(pl.lit(True), hint)
        yield Section(keyword.lower(), title, header, lines[start + 1 : end])


def _parse_vertices(lines: Lines, node_count: int) -> tuple[list[pl.Series], list[str]]:
    """Return the id and attribute columns, and notes. Labels are the ids if they are distinct."""
    groups = TEXT.str.extract_groups(r'^(\S+)\s*(?:"([^"]*)"|([^"\s]\S*))?\s*(.*)$').struct
    label = pl.coalesce(groups["2"], groups["3"])
    lines = lines.with_columns(number=cast_to_integer(groups["1"]), label=label, rest=groups["4"])
    is_valid = pl.col("number").is_between(1, node_count) & pl.col("number").is_first_distinct()
    lines.reject_where(~is_valid, f"List each of 1 to {node_count:,} once.")
    lines.reject_where(pl.col("rest").str.starts_with('"'), "Close the quote around the label.")
    numbers = pl.DataFrame({"number": pl.int_range(1, node_count + 1, eager=True)})
    rows = numbers.join(lines.rows, on="number", how="left", maintain_order="left")
    ids = rows["number"].cast(pl.String).alias("id")
    labels = rows["label"].replace("", None)
    if labels.str.contains("&#", literal=True).any():  # Pajek escapes quotes and letters outside its code page
        labels = pl.Series([label and html.unescape(label) for label in labels], dtype=pl.String)
    columns = _parse_attributes(rows["rest"], ["id"])
    notes = ["coordinates and drawing unused"] if (lines.rows["rest"] != "").any() else []
    names = labels.fill_null(ids)
    if names.n_unique() == node_count:
        return [names.alias("id"), *columns], notes
    return [ids, *columns, labels.alias("Label")], [*notes, "ids from vertex numbers, as labels repeat"]


def _parse_edges(section: Section, node_count: int, first_mode_count: int) -> pl.DataFrame:
    """Return `line`, `directed`, the vertex numbers `source` and `target`, `weight`, `relation` and any attributes."""
    keyword, title, _, lines = section
    match = re.match(r':\s*(\d+)\s*(?:"(.+)")?', title)
    lines = lines.with_columns(relation=pl.lit(match and (match[2] or match[1]), pl.String))
    if keyword in ("arcs", "edges") and lines.rows["text"].str.contains(r"^\d+:").any():  # a relation on each line
        relation = pl.coalesce(TEXT.str.extract(r"^(\d+):"), "relation")
        lines = lines.with_columns(relation=relation, text=TEXT.str.replace(r"^\d+:\s*", ""))
    lines = lines.tokenize()
    attributes = []
    if keyword == "matrix":
        lines = _parse_matrix(lines, node_count, first_mode_count)
    elif keyword.endswith("list"):
        rows = lines.rows.with_columns(source=cast_to_integer(TOKENS.list.first()).abs(), target=TOKENS.list.slice(1))
        lines = replace(lines, rows=rows.filter(TOKENS.list.len() > 1).explode("target"))
        lines = lines.with_columns(target=cast_to_integer(pl.col("target")).abs(), weight=pl.lit(None, pl.String))
    else:
        source, target, third = (TOKENS.list.get(index, null_on_oob=True) for index in range(3))
        weight = pl.when(third.str.contains(r"^([^\p{L}\[]|(?i:nan|inf)$)")).then(third)
        lines = lines.with_columns(source=cast_to_integer(source), target=cast_to_integer(target), weight=weight)
        if (lines.rows["tokens"].list.len() > 3).any():
            attributes = _parse_attributes(lines.rows["text"], ["source", "target"])
    in_bounds = pl.col("source").is_between(1, node_count) & pl.col("target").is_between(1, node_count)
    lines.reject_where(~in_bounds, f"Endpoints are numbers from 1 to {node_count:,}. Correct them, or *Vertices.")
    directed = keyword.startswith("arcs") or (keyword == "matrix" and not first_mode_count)
    rows = lines.rows.select("line", "source", "target", "weight", "relation").with_columns(directed=directed)
    return rows.with_columns(
        pl.coalesce(column, column.name) if column.name in ("weight", "relation") else column for column in attributes
    )


def _parse_matrix(lines: Lines, node_count: int, first_mode_count: int) -> Lines:
    """A two-mode matrix has a row for each node of the first mode, and a column for each of the others."""
    height = first_mode_count or node_count
    width = node_count - first_mode_count
    rows = lines.rows.explode("tokens").rename({"tokens": "weight"})
    if len(rows) != height * width:
        raise InputError(f"{lines.origin}: *Matrix needs {height:,} rows of {width:,} values, but has {len(rows):,}.")
    index = pl.int_range(pl.len())
    rows = rows.with_columns(source=index // width + 1, target=index % width + first_mode_count + 1)
    return replace(lines, rows=rows.filter(pl.col("weight").cast(pl.Float64, strict=False).ne_missing(0)))


def _parse_attributes(texts: pl.Series, reserved_names: list[str]) -> list[pl.Series]:
    """Parse the name-value pairs that follow the numbers and the shape, except drawing parameters."""
    if not texts.str.contains(r"\p{L}\S*\s").any():
        return []
    records: list[Record] = []
    for text in texts.fill_null(""):
        tokens = (quoted or bare for quoted, bare in TOKEN.findall(text))
        record = {}
        for name in tokens:
            if not (NUMBER.fullmatch(name) or name.lower() in SHAPES or name.startswith("[")):
                record[name] = next(tokens, None)
        records.append(record)
    columns, _ = build_attribute_columns(records, reserved_names)
    return [column for column in columns if not DRAWING_KEY.fullmatch(column.name)]
