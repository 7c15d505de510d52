"""Layout detection for text tables: the separator, comments, titles and first row, inferred from the first lines."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from nodeloom.config.errors import InputError

SPACE = " "  # as a separator: any run of spaces and tabs
DELIMITERS = "\t;,|"  # a tie goes to the one that is less likely inside a cell
COMMENT_MARKERS = ("#", "%")
SAMPLE_LINE_COUNT = 100
# No pattern here or elsewhere repeats a group possessively, which Python before 3.11.5 matches incorrectly.
LEADING_COMMENTS = re.compile(r"(?:[ \t]*+(?:[#%]++(?: .*)?)?\n)*")  # unambiguous ones, and blank lines
SAMPLE = re.compile(rf"(?:.*\n){{0,{SAMPLE_LINE_COUNT}}}")
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")
SPACED_TRIPLE = re.compile(r" *([^\s,;|]+ +){2}(\d+,\d+|[^\s,;|]+) *")  # its comma is a decimal mark

Row = list[str]
HeaderTest = Callable[[Row], bool]


@dataclass(frozen=True)
class TextLayout:
    separator: str
    has_numeric_ids: bool
    body: str = ""  # the text from the header or the first row on
    first_line: int = 1  # the line number at which `body` starts
    comments: tuple[str, ...] = ()  # above the body
    titles: tuple[tuple[int, str], ...] = ()  # line number and text, above the body
    has_commented_header: bool = False
    is_continuation: bool = False  # the body is a later block of the file
    counts: Counter[str] = field(default_factory=Counter)  # of irregular lines and cells, shared by all blocks

    def is_comment(self, row: Row, width: int, is_above_table: bool = False) -> bool:
        """Return whether a row that starts with a comment marker is a comment, rather than data."""
        is_prose = re.match(r"[#%]+( |$)", row[0]) is not None
        if is_above_table or self.separator == SPACE:
            return is_prose or self.has_numeric_ids or len(row) != width
        if self.has_numeric_ids and (is_prose or NUMBER.fullmatch(row[0].lstrip("#%"))):  # or a commented-out row
            return True
        return (is_prose and len(row) != width) or (width > 1 and not any(row[1:]))


def detect_layout(text: str, separator: str | None, is_header: HeaderTest, requires_header: bool = False) -> TextLayout:
    preamble = _match_prefix(LEADING_COMMENTS, text, 0)
    lines = _match_prefix(SAMPLE, text, len(preamble)).split("\n")[:-1]
    unmarked = [line for line in lines if line.strip() and not line.lstrip().startswith(COMMENT_MARKERS)]
    separator = _detect_separator(unmarked or lines, is_header) if separator is None else parse_separator(separator)
    separator = separator[0]  # for the `csv` module. `read_delimited` substitutes a longer separator beforehand.
    rows = [split_line(line, separator) for line in lines]
    data_rows = [row for row in rows if any(row) and not row[0].startswith(COMMENT_MARKERS)]
    widths = Counter(len(row) for row in data_rows or rows if any(row))
    width = max(widths, key=lambda count: (widths[count], count), default=0)
    layout = TextLayout(separator, bool(data_rows) and all(NUMBER.fullmatch(row[0]) for row in data_rows))

    content_indices = [
        index
        for index, row in enumerate(rows)
        if any(row) and not (row[0].startswith(COMMENT_MARKERS) and layout.is_comment(row, width, is_above_table=True))
    ]
    start = _find_first_row(rows, content_indices, width, separator, is_header) if content_indices else len(rows)
    leading = preamble.split("\n")[:-1] + lines[:start]
    layout = replace(
        layout,
        body=text[sum(len(line) + 1 for line in leading) :],
        first_line=len(leading) + 1,
        comments=tuple(line.strip() for line in leading if line.lstrip().startswith(COMMENT_MARKERS)),
        titles=tuple((len(leading) - start + index + 1, lines[index]) for index in content_indices if index < start),
    )
    if _has_row_names([lines[index] for index in content_indices if index >= start], separator):
        return replace(layout, body=f'""{separator}{layout.body}')
    if content_indices and layout.comments and not is_header(rows[start]):
        cells = {cell for row in rows[start + 1 :] for cell in row}
        is_data = any(NUMBER.fullmatch(cell) or cell in cells for cell in rows[start] if cell)
        accepts_any_names = requires_header and is_data  # since the first row cannot be that header
        return _promote_commented_header(layout, len(rows[start]), lambda names: accepts_any_names or is_header(names))
    return layout


def split_line(line: str, separator: str) -> Row:
    """Split leniently. This is for detection only."""
    line = line.replace("\t", " ").strip() if separator == SPACE else line
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def parse_separator(separator: str) -> str:
    separator = {"tab": "\t", "\\t": "\t", "space": SPACE}.get(separator, separator)
    if not separator or not separator.isascii() or any(char.isalnum() or char in '"\r\n\0' for char in separator):
        raise InputError(f"`separator` must be punctuation such as ';' or '::', 'tab' or 'space', not {separator!r}.")
    return separator


def has_double_colon_separator(text: str) -> bool:
    """Return whether `::` splits the first lines into equally many cells, and no usual separator does."""
    sample = _match_prefix(SAMPLE, text, len(_match_prefix(LEADING_COMMENTS, text, 0)))
    lines = [line for line in sample.split("\n") if line.strip()]
    if not lines or not all("::" in line for line in lines):
        return False
    if all(re.match(r"\d+::.*::", line) for line in lines):  # after a numeric id, as in MovieLens
        return len({line.count("::") for line in lines}) == 1
    widths = [{len(split_line(line, separator)) for line in lines} for separator in DELIMITERS + SPACE]
    has_usual_separator = any(len(counts) == 1 and counts != {1} for counts in widths)
    return not has_usual_separator and len({line.count("::") for line in lines}) == 1


def _match_prefix(pattern: re.Pattern[str], text: str, start: int) -> str:
    match = pattern.match(text, start)
    return match[0] if match else ""


def _detect_separator(lines: list[str], is_header: HeaderTest) -> str:
    """Prefer a separator that yields a known header, then the one that splits most lines, then whitespace."""
    if all(len(words) > 1 and all(map(NUMBER.fullmatch, words)) for words in map(str.split, lines)):
        return "\t" if _has_empty_tab_cells(lines) else SPACE
    if all(map(SPACED_TRIPLE.fullmatch, lines)):
        return SPACE
    for line in lines[:10]:
        for separator in ",\t;|":
            if is_header(split_line(line, separator)):
                return separator
    counts = {char: sum(len(split_line(line, char)) > 1 for line in lines if char in line) for char in DELIMITERS}
    best = max(counts, key=counts.__getitem__)
    if 2 * counts[best] <= len(lines) < 2 * sum(len(split_line(line, SPACE)) > 1 for line in lines):
        return SPACE
    return best if counts[best] else ","


def _has_empty_tab_cells(lines: list[str]) -> bool:
    """Detect tab-only lines of equal width with an empty cell. A double tab on every line is only padding."""
    if any(" " in line for line in lines) or len({line.count("\t") for line in lines}) != 1:
        return False
    return any("" in line.split("\t") for line in lines) and not all("\t\t" in line for line in lines)


def _find_first_row(rows: list[Row], indices: list[int], width: int, separator: str, is_header: HeaderTest) -> int:
    """Return the index of a known header with only titles above it, or else of the first row with several cells."""
    cell_counts = [sum(map(bool, row)) for row in rows]
    for index in indices:
        if is_header(rows[index]) and (separator != SPACE or len(rows[index]) == width):
            titles = [rows[above][0] for above in indices if above < index and cell_counts[above] == cell_counts[index]]
            are_prose = all(" " in title or title.endswith(":") for title in titles)
            if len(titles) <= 3 and (are_prose or not any(rows[index - 1])):
                return index
            break
    return next((index for index in indices if cell_counts[index] >= min(width, 2)), indices[0])


def _has_row_names(lines: list[str], separator: str) -> bool:
    """R's `write.table` starts each row with a quoted name, for which its header has no cell."""
    if len(lines) < 2 or not all(line.startswith('"') for line in lines):
        return False
    header, *rows = (split_line(line, separator) for line in lines)
    return all(len(row) == len(header) + 1 and row[-1] for row in rows) and len({row[0] for row in rows}) == len(rows)


def _promote_commented_header(layout: TextLayout, width: int, is_header: HeaderTest) -> TextLayout:
    """SNAP, STRING and BioGRID name their columns in the last comment."""
    comment = layout.comments[-1].lstrip("#% ")
    for separator in (layout.separator, "\t", SPACE):  # a table of numbers and tabs has the separator `SPACE`
        names = split_line(comment, separator)
        if len(names) == width and is_header(names):
            quoted_names = ('"' + name.replace('"', '""') + '"' if " " in name else name for name in names)
            body = f"{comment if separator == layout.separator else layout.separator.join(quoted_names)}\n{layout.body}"
            return replace(layout, body=body, first_line=layout.first_line - 1, has_commented_header=True)
    return layout
