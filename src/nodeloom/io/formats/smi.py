"""SMILES files (`.smi`): a molecule per line, with an optional name after it, and usually no header."""

from pathlib import Path

import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.io.delimited import read_delimited
from nodeloom.io.files import read_file_text
from nodeloom.io.formats.lines import TEXT, Lines
from nodeloom.io.header_detection import TableSpec
from nodeloom.tables.graph_tables import GraphTables
from nodeloom.tables.smiles import has_smiles_syntax, is_smiles_header
from nodeloom.tables.table import Table

# The extension of CXSMILES, between bars, belongs to the string. A name may hold spaces, but no tab.
LINE_PATTERN = r"^(?<smiles>\S+(?: \|[^|]*\|)?)\s*(?<name>[^\t]+)?\t?(?<others>.+)?$"


def read_smi(path: Path, options: ReadOptions) -> GraphTables:
    return GraphTables.from_molecule_table(read_smi_table(path, options))


def read_smi_table(path: Path, options: ReadOptions) -> Table:
    """With a header, the file is read as any text table. Without one, its columns are `smiles`, `name`, 3, 4..."""
    text = read_file_text(path, options.encoding)
    lines = Lines.from_text(str(path), text, "#")
    first_row = lines.rows["text"].head(1).str.extract_all(r'[^\s,;"]+').explode(empty_as_null=False).to_list()
    has_header = options.header
    if has_header is None:
        has_header = is_smiles_header(first_row, options) and not has_smiles_syntax(pl.Series(first_row[:1]))
    if has_header:
        spec = TableSpec("molecules", lambda row: is_smiles_header(row, options), lambda _: True)
        return read_delimited(lines.origin, iter([text.rstrip("\n") + "\n"]), options.separator, spec, lambda _: None)
    smiles, names, others = lines.rows.select(TEXT.str.extract_groups(LINE_PATTERN).struct.unnest())
    cells = others.str.split("\t")
    width = max(cells.list.len().drop_nulls(), default=0)
    columns = [cells.list.get(index, null_on_oob=True).alias("") for index in range(width)]
    return Table(lines.origin, [smiles, *([names] if names.count() else []), *columns], lines.rows["line"], lines.notes)
