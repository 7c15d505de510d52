"""From a table of SMILES strings to a graph collection: an atom is a node, a bond an edge, and a row a graph."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib import import_module
from itertools import dropwhile
from typing import Any

import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.config.options import OptionalName
from nodeloom.graph.edge_list import EdgeList
from nodeloom.runtime.diagnostics import Diagnostic, Diagnostics
from nodeloom.runtime.formatting import format_count, format_name_list
from nodeloom.tables.column_names import NON_FEATURE_PATTERNS, find_all_matches
from nodeloom.tables.graph_tables import GraphTables
from nodeloom.tables.smiles import EDGE_OPTIONS, assign_molecule_ids, find_smiles_column, list_identifier_columns
from nodeloom.tables.table import Table, cast_to_text

MAX_ATOM_COUNT = 1000  # in one molecule, since its distance matrix takes cubic time
MAX_LISTED_ROWS = 20
MAX_QUOTED_LENGTH = 40
# Saved models find their features by these names.
ATOM_SCHEMA = {
    "element": pl.String,
    "atom_degree": pl.Int8,
    "atom_charge": pl.Int8,
    "atom_hydrogens": pl.Int8,
    "atom_hybridization": pl.String,
    "atom_is_aromatic": pl.Int8,
    "atom_in_ring": pl.Int8,
    "atom_chirality": pl.Int8,
}
BOND_SCHEMA = {
    "source": pl.Int64,
    "target": pl.Int64,
    "bond": pl.String,
    "bond_is_conjugated": pl.Int8,
    "bond_in_ring": pl.Int8,
    "bond_stereo": pl.Int8,
}
STEREO_SIGNS = {"R": 1, "r": 1, "S": -1, "s": -1, "STEREOE": 1, "STEREOZ": -1}  # by CIP label. Others are 0.
CHUNK_ROW_COUNT = 2**16


def import_rdkit(module: str) -> Any:
    """Import a module of RDKit, such as "Chem", which is an optional dependency."""
    try:
        return import_module(f"rdkit.{module}")
    except ImportError as error:
        raise InputError(f"SMILES strings need RDKit ({error}). Run: pip install rdkit") from error


def iter_molecules(smiles: Iterable[str | None]) -> Iterator[Any]:
    """Yield an RDKit molecule for each string, or None if it is blank, invalid or too large.

    RDKit's log is off until the iterator is exhausted or closed, which also covers the caller's loop body.
    """
    chem = import_rdkit("Chem")
    parameters = chem.SmilesParserParams()
    parameters.parseName = False  # or else `CC O` would be ethane, with the name O
    with import_rdkit("rdBase").BlockLogs():
        for text in smiles:
            is_candidate = text and text.isascii() and text.isprintable() and len(text) <= 20 * MAX_ATOM_COUNT
            molecule = chem.MolFromSmiles(text, parameters) if is_candidate else None
            yield molecule if molecule is not None and 0 < molecule.GetNumAtoms() <= MAX_ATOM_COUNT else None


def build_molecule_edge_list(table: Table, options: ReadOptions) -> EdgeList:
    """Return the collection of the molecules in `table`. A row without a valid SMILES string is an empty graph."""
    if unused := [name for name in EDGE_OPTIONS if getattr(options, name)]:
        raise table.make_error(f"`{unused[0]}` describes an edge table, but this is a table of molecules. Omit it.")
    if not table.num_rows:
        raise table.make_error("there are no molecules. List one SMILES string per row.")
    table = table.slice_rows(0)
    index = find_smiles_column(table, options)
    if index is None:
        raise table.make_error(f"none of {table.format_columns()} holds SMILES strings. Name the column with `smiles`.")
    name = table.names[index]
    options = replace(options, smiles=name if name and table.names.count(name) == 1 else str(index + 1))
    table = assign_molecule_ids(table, options)
    assert table.id_column_index is not None
    smiles = cast_to_text(table.columns[index])
    atoms, bonds, atom_counts = build_atom_and_bond_frames(smiles)
    invalid_rows = (atom_counts == 0).arg_true().to_list()
    if len(invalid_rows) == table.num_rows:
        problem = f"no cell of {table.format_column(index)} is a valid SMILES string. The first is {smiles[0]!r}."
        raise table.make_error(f"{problem} Correct the cells, or name another column with `smiles`.", 0)
    rows = pl.int_range(table.num_rows, eager=True).repeat_by(atom_counts).explode(empty_as_null=False)
    membership = table.columns[table.id_column_index].gather(rows).alias("graph")
    atom_ids = pl.int_range(len(atoms), eager=True).alias("id")
    tables = GraphTables(
        Table(table.origin, bonds.get_columns(), directed=False, text_ids=False),
        Table(table.origin, [atom_ids, membership, *atoms], text_ids=False),
        table,
    )
    edges = EdgeList.from_tables(tables, ignore_identifier_columns(table, options))
    assert isinstance(edges, EdgeList)  # the atoms are of one type
    # The first notes list the columns of the atoms and bonds, which are not the user's.
    notes = dropwhile(lambda note: not note.message.startswith(f"{table.origin} "), edges.diagnostics)
    return replace(edges, diagnostics=(*notes, *describe_invalid_rows(table, smiles, invalid_rows)))


def ignore_identifier_columns(table: Table, options: ReadOptions) -> ReadOptions:
    """A registry number or a name is no property of a molecule, and may reveal the order of the labels."""
    excluded = {table.id_column_index, *find_all_matches(table.names, NON_FEATURE_PATTERNS)}
    names = [OptionalName(table.names[i]) for i in list_identifier_columns(table, options) if i not in excluded]
    return replace(options, ignore=tuple(dict.fromkeys([*(options.ignore or ()), *names])) or None)


def build_atom_and_bond_frames(smiles: pl.Series) -> tuple[pl.DataFrame, pl.DataFrame, pl.Series]:
    """Return the atoms, the bonds between their row indices, and the atom count of each string."""
    atom_frames = []
    bond_frames = []
    atom_rows: list[tuple[Any, ...]] = []
    bond_rows: list[tuple[Any, ...]] = []
    atom_counts = []
    offset = 0
    for molecule in iter_molecules(smiles):
        atom_counts.append(0 if molecule is None else molecule.GetNumAtoms())
        if molecule is not None:  # access by index is twice as fast as RDKit's sequences
            atom_rows += map(read_atom_row, map(molecule.GetAtomWithIdx, range(atom_counts[-1])))
            bond_rows += (read_bond_row(molecule.GetBondWithIdx(i), offset) for i in range(molecule.GetNumBonds()))
        offset += atom_counts[-1]
        if len(atom_rows) >= CHUNK_ROW_COUNT or len(atom_counts) == len(smiles):
            atom_frames.append(pl.DataFrame(atom_rows, ATOM_SCHEMA, orient="row", strict=False))
            bond_frames.append(pl.DataFrame(bond_rows, BOND_SCHEMA, orient="row", strict=False))
            atom_rows = []
            bond_rows = []
    return pl.concat(atom_frames, rechunk=True), pl.concat(bond_frames, rechunk=True), pl.Series(atom_counts)


def read_atom_row(atom: Any) -> tuple[Any, ...]:
    counts = atom.GetDegree(), atom.GetFormalCharge(), atom.GetTotalNumHs()
    chirality = STEREO_SIGNS.get(atom.GetProp("_CIPCode"), 0) if atom.HasProp("_CIPCode") else 0
    flags = int(atom.GetIsAromatic()), int(atom.IsInRing())
    return atom.GetSymbol(), *counts, atom.GetHybridization().name, *flags, chirality


def read_bond_row(bond: Any, offset: int) -> tuple[Any, ...]:
    endpoints = offset + bond.GetBeginAtomIdx(), offset + bond.GetEndAtomIdx()
    bond_type = bond.GetBondType().name
    stereo = STEREO_SIGNS.get(bond.GetStereo().name, 0) if bond_type == "DOUBLE" else 0
    return *endpoints, bond_type, int(bond.GetIsConjugated()), int(bond.IsInRing()), stereo


def describe_invalid_rows(table: Table, smiles: pl.Series, rows: list[int]) -> Diagnostics:
    if not rows:
        return ()
    locations = [f"{table.format_location(row)} ({quote_smiles(smiles[row])})" for row in rows[:MAX_LISTED_ROWS]]
    locations += [""] * (len(rows) - len(locations))
    message = (
        f"{table.origin}: no prediction for {format_count(len(rows), 'row')} whose SMILES string is blank or invalid, "
        f"or has over {MAX_ATOM_COUNT:,} atoms: {format_name_list(locations, MAX_LISTED_ROWS)}"
    )
    return (Diagnostic("input", message, is_warning=True),)


def quote_smiles(text: str | None) -> str:
    if text is None:
        return "blank"
    return repr(text if len(text) <= MAX_QUOTED_LENGTH else text[:MAX_QUOTED_LENGTH] + "...")
