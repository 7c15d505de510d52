"""The node and edge types of a SQLite database, which follow from its declared keys."""

from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.graph.stores import TYPE_SEPARATOR
from nodeloom.io.sqlite import (
    Database,
    ForeignKey,
    TableDefinition,
    encode_binary_key,
    find_identifier,
    format_key,
    open_database,
    quote_identifier,
)
from nodeloom.runtime.formatting import format_count, format_name_list, format_nonzero_count
from nodeloom.tables.column_names import LABEL_PATTERNS, TARGET_PATTERNS, find_all_matches
from nodeloom.tables.graph_tables import describe_unused
from nodeloom.tables.table import Table, cast_to_text, find_first_true, pad_column
from nodeloom.tables.typed_tables import EdgeInput, NodeInput

ENTITY_NAME_PATTERNS = ["(first|last|full|user)?name|title|email"]
MAX_STRAY_NULL_FRACTION = 0.2  # of the rows of a join table. With more, the key is optional by design.
NULL_ID = "(no key)"  # of the node that a NULL key leads to, in the table to predict
ROW_ID_NAMES = ("rowid", "_rowid_", "oid")  # a column may shadow any of them


def read_database(
    path: Path, options: ReadOptions, labeled_nodes: bool
) -> tuple[list[NodeInput], list[EdgeInput], list[str]]:
    """Return the tables that a foreign key connects, and notes. `labeled_nodes` is as in `read`."""
    with open_database(path) as database:
        definitions = database.read_definitions()
        parents = {key.parent for table in definitions.values() for key in table.foreign_keys}
        tables = {name: table for name, table in definitions.items() if table.foreign_keys or name in parents}
        if not tables:
            listed = format_name_list(list(map(repr, definitions)))
            raise InputError(
                f"{path}: {f'none of the tables {listed} declares a foreign key' if listed else 'it has no table'}, so "
                "there are no edges. Declare the keys with REFERENCES, or list the tables in a TOML schema: "
                f'[nodes.order] with file = "{path.name}", table = "orders" and foreign_keys = {{ user_id = "user" }}.'
            )
        reader = KeyedTableReader(database, tables)
        joins = [name for name, table in tables.items() if name not in parents and reader.is_join_table(table)]
        labeled = [name for name, table in tables.items() if _has_labels(table, options)]
        notes = describe_unused(
            "views and tables without keys", [n for n in database.list_objects() if n not in tables]
        )
        if labeled and set(labeled) <= set(joins):
            if labeled_nodes:
                joins = [name for name in joins if name not in labeled]
            elif _has_own_key(tables[labeled[0]]):
                notes.append(f"the labeled rows of {labeled[0]!r} are edges; `classify` needs `labeled_nodes=True`")
        nodes = {name: reader.read_nodes(table) for name, table in tables.items() if name not in joins}
        edges = [reader.read_edges(tables[name], name in labeled and set(labeled) <= set(joins)) for name in joins]
        for name, item in zip(joins, edges, strict=True):
            for key, ids in zip(tables[name].foreign_keys, item.table.columns, strict=False):
                nodes[key.parent] = _add_null_node(nodes[key.parent], ids)
        return list(nodes.values()), edges, notes


def _has_labels(table: TableDefinition, options: ReadOptions) -> bool:
    columns = [name for name in table.columns if name not in _list_key_columns(table)]
    if not options.label_names:
        return bool(find_all_matches(columns, [*LABEL_PATTERNS, *TARGET_PATTERNS]))
    return bool(find_identifier(options.label_names[0].removeprefix(f"{table.name}."), tuple(columns)))


def _list_key_columns(table: TableDefinition) -> set[str]:
    return {name for key in table.foreign_keys for name in key.columns}


def _has_own_key(table: TableDefinition) -> bool:
    return bool(table.primary_key) and _list_key_columns(table).isdisjoint(table.primary_key)


def _get_type_name(table_name: str) -> str:
    return table_name.replace(TYPE_SEPARATOR, "_")


@dataclass(frozen=True)
class KeyedTableReader:
    """SQLite resolves each foreign key to the id of its parent row, since it knows the affinities and collations."""

    database: Database
    tables: dict[str, TableDefinition]

    def is_join_table(self, table: TableDefinition) -> bool:
        """Two foreign keys make a row an edge, unless it is an entity: with a name, or an often NULL key."""
        if len(table.foreign_keys) != 2 or any(
            set(key.columns) == set(table.primary_key) for key in table.foreign_keys
        ):
            return False
        if not _has_own_key(table):
            return True
        key_columns = _list_key_columns(table)
        if find_all_matches([name for name in table.columns if name not in key_columns], ENTITY_NAME_PATTERNS):
            return False
        condition = " OR ".join(f"{quote_identifier(name)} IS NULL" for name in sorted(key_columns))
        query = f"SELECT count(*) FROM {quote_identifier(table.name)} WHERE {condition}"
        (null_count,) = self.database.connection.execute(query).fetchone()
        return bool(null_count <= max(MAX_STRAY_NULL_FRACTION * self.database.count_rows(table.name), 1))

    def get_id_columns(self, table: TableDefinition) -> tuple[str, ...]:
        """Return the primary key, or else a key that another table refers to, or nothing for the row id."""
        keys = [key for other in self.tables.values() for key in other.foreign_keys if key.parent == table.name]
        return table.primary_key or (keys[0].parent_columns if keys else ())

    def build_id_expression(self, table: TableDefinition, alias: str) -> str:
        """The id of a composite key is its values joined by `|`."""
        columns = [f"{alias}.{quote_identifier(name)}" for name in self.get_id_columns(table)]
        if not columns:
            return f"{alias}.{next((n for n in ROW_ID_NAMES if not find_identifier(n, table.columns)), 'rowid')}"
        if len(columns) == 1:
            return columns[0]
        texts = (f"CASE typeof({column}) WHEN 'blob' THEN lower(hex({column})) ELSE {column} END" for column in columns)
        return " || '|' || ".join(rf"replace(replace({text}, '\', '\\'), '|', '\|')" for text in texts)

    def fetch_rows(self, table: TableDefinition, with_ids: bool) -> tuple[Table, list[pl.Series]]:
        """Return the columns of `table`; and the parent ids of each foreign key, then its own ids if `with_ids`."""
        selected = [f"child.{quote_identifier(name)}" for name in table.columns]
        joins = []
        for number, key in enumerate(table.foreign_keys):
            alias = f"parent{number}"
            pairs = zip(map(quote_identifier, key.parent_columns), map(quote_identifier, key.columns), strict=True)
            condition = " AND ".join(f"{alias}.{parent} = child.{child}" for parent, child in pairs)
            joins.append(f"LEFT JOIN {quote_identifier(key.parent)} AS {alias} ON {condition}")
            selected.append(self.build_id_expression(self.tables[key.parent], alias))
        if with_ids:
            selected.append(self.build_id_expression(table, "child"))
        source = f"{quote_identifier(table.name)} AS child NOT INDEXED {' '.join(joins)}"  # in stored order
        row_count = self.database.count_rows(table.name)
        query = f"SELECT {', '.join(selected)} FROM {source} LIMIT {row_count + 1}"
        fetched = self.database.fetch_columns(table.name, query)
        columns = [column.alias(name) for column, name in zip(fetched, table.columns, strict=False)]
        rows = Table(self.database.format_origin(table.name), columns, text_ids=False)
        if rows.num_rows > row_count:
            raise rows.make_error("a foreign key matches several rows of its table. Make it refer to a unique key.")
        ids = [encode_binary_key(column) for column in fetched[len(columns) :]]
        for key, parent_ids in zip(table.foreign_keys, ids, strict=False):
            _check_dangling_keys(rows, key, parent_ids)
        return rows, ids

    def read_nodes(self, table: TableDefinition) -> NodeInput:
        id_columns = self.get_id_columns(table)
        rows, (*parent_ids, ids) = self.fetch_rows(table, with_ids=True)
        id_name = id_columns[0] if len(id_columns) == 1 else _choose_name(table.columns, "id", "key")
        rows = _drop_columns(rows, {id_name, *_list_key_columns(table)})
        rows = _prepend_keys(rows, [ids.alias(id_name)], table.foreign_keys, parent_ids)
        parents = (_get_type_name(key.parent) for key in table.foreign_keys)
        foreign_keys = dict(zip(rows.names[1:], parents, strict=False))
        return NodeInput(_get_type_name(table.name), replace(rows, id_column_index=0), foreign_keys=foreign_keys)

    def read_edges(self, table: TableDefinition, is_predicted: bool) -> EdgeInput:
        """A NULL key gives no edge, unless the table `is_predicted`: there every row needs its prediction."""
        rows, parent_ids = self.fetch_rows(table, with_ids=False)
        surrogate = table.primary_key if len(table.primary_key) == 1 else ()
        rows = _drop_columns(rows, {*surrogate, *_list_key_columns(table)})
        rows = _prepend_keys(rows, [], table.foreign_keys, parent_ids)
        is_complete = parent_ids[0].is_not_null() & parent_ids[1].is_not_null()
        action = f"joined to the node {NULL_ID!r}" if is_predicted else "skipped"
        notes = format_nonzero_count(int((~is_complete).sum()), "row", f"of {table.name!r} with a NULL key {action}")
        rows = replace(rows, notes=(*rows.notes, *notes))
        if notes and is_predicted:
            keys = [cast_to_text(ids).fill_null(NULL_ID) if ids.has_nulls() else ids for ids in rows.columns[:2]]
            rows = replace(rows, columns=[*keys, *rows.columns[2:]])
        elif notes:
            rows = rows.number_rows().filter_rows(is_complete)
        source_type, target_type = (_get_type_name(key.parent) for key in table.foreign_keys)
        options = ReadOptions(source=rows.names[0], target=rows.names[1])
        return EdgeInput(table.name, rows, source_type, target_type, options)


def _add_null_node(nodes: NodeInput, referenced_ids: pl.Series) -> NodeInput:
    """Return `nodes` with a blank row for `NULL_ID`, if that is among `referenced_ids`."""
    ids, *columns = nodes.table.columns
    if referenced_ids.dtype != pl.String or NULL_ID not in referenced_ids or NULL_ID in cast_to_text(ids):
        return nodes
    ids = cast_to_text(ids).extend_constant(NULL_ID, 1)
    return replace(nodes, table=replace(nodes.table, columns=[ids, *(pad_column(each, len(ids)) for each in columns)]))


def _check_dangling_keys(rows: Table, key: ForeignKey, parent_ids: pl.Series) -> None:
    """SQLite enforces foreign keys only on request. An empty string is absent, as an import from CSV leaves it."""
    columns = [encode_binary_key(rows.columns[rows.names.index(name)]) for name in key.columns]
    is_dangling = parent_ids.is_null()
    for column in columns:
        is_dangling &= column.fill_null("") != "" if column.dtype == pl.String else column.is_not_null()
    if (row := find_first_true(is_dangling)) is not None:
        value = ", ".join(repr(column[row]) for column in columns)
        problem = f"the foreign key {format_key(key.columns)} is {value}, which the table {key.parent!r} lacks"
        extent = f"{format_count(int(is_dangling.sum()), 'row')} of {rows.num_rows:,}"
        raise rows.make_error(f"{problem} ({extent}). Add it there, set the key to NULL, or delete the row.", row)


def _drop_columns(rows: Table, names: set[str]) -> Table:
    """Drop `names`, and with a note the binary columns, which are no features."""
    columns = [column for column in rows.columns if column.name not in names]
    notes = describe_unused(
        f"{rows.origin}: binary columns", [item.name for item in columns if item.dtype == pl.Binary]
    )
    return replace(rows, columns=[column for column in columns if column.dtype != pl.Binary], notes=tuple(notes))


def _prepend_keys(
    rows: Table, leading: list[pl.Series], keys: tuple[ForeignKey, ...], parent_ids: list[pl.Series]
) -> Table:
    """Name each column of parent ids after the columns of its key, or if that name is taken after the parent."""
    columns = list(leading)
    for key, ids in zip(keys, parent_ids, strict=True):
        taken = (*rows.names, *(column.name for column in columns))
        columns.append(ids.alias(_choose_name(taken, "+".join(key.columns), key.parent)))
    return replace(rows, columns=[*columns, *rows.columns])


def _choose_name(taken: tuple[str, ...], *candidates: str) -> str:
    numbered = (f"{candidates[-1]} {number}" for number in range(2, len(taken) + 3))
    return next(name for name in (*candidates, *numbered) if not find_identifier(name, taken))
