"""R quotes every name that it writes, so among quoted labels a bare `NA` is missing, and `"NA"` is a class."""

import re
from collections.abc import Iterator
from itertools import chain

from nodeloom.config import ReadOptions
from nodeloom.io.text_layout import HeaderTest, detect_layout, split_line
from nodeloom.tables.column_names import LABEL_PATTERNS, TARGET_PATTERNS, find_all_matches


def blank_unquoted_na(blocks: Iterator[str], options: ReadOptions, is_header: HeaderTest) -> Iterator[str]:
    """Yield the text `blocks` of a node or graph table, with each bare `NA` among quoted labels as an empty cell."""
    first = next(blocks, "\n")
    if '"' not in first or "" in (options.missing_label or ()):
        yield from chain([first], blocks)
        return
    layout = detect_layout(first, options.separator, is_header)
    header = split_line(layout.body.partition("\n")[0], layout.separator)
    indices = find_all_matches(header, [*LABEL_PATTERNS, *TARGET_PATTERNS, "y"])
    if requested := set(map(str.casefold, options.label_names)):
        indices = [index for index, name in enumerate(header) if requested & {name.casefold(), str(index + 1)}]
    separator = re.escape(layout.separator)
    prefixes = {index: rf'(?m)^((?>(?:"[^"]*")*[^{separator}\n]*{separator}){{{index}}} *)' for index in indices}
    quoted_indices = set()
    for text in chain([first], blocks):
        for index, prefix in prefixes.items() if "NA" in text else ():
            cells = {cell for _, cell in re.findall(rf'{prefix}("|[^{separator}\n]*)', text)}
            if cells <= {'"', "NA", "", header[index]} and ('"' in cells or index in quoted_indices):
                quoted_indices.add(index)
                text = re.sub(rf"{prefix}NA(?= *[{separator}\n])", r'\1""', text)
        yield text
