"""`convert`: parse a graph once, and save it as a `.nodeloom` file."""

from typing import Any

from nodeloom.config.errors import InputError
from nodeloom.graph import Graph
from nodeloom.io.mmap_safetensors import NATIVE_EXTENSION
from nodeloom.io.output import AnyPath, check_writable, get_output_format
from nodeloom.io.reader import read


def convert(
    edges: AnyPath,
    output: AnyPath,
    *,
    nodes: AnyPath | None = None,
    features: AnyPath | None = None,
    graphs: AnyPath | None = None,
    **options: Any,
) -> Graph:
    """Read a graph and save all of it as a `.nodeloom` file, which `read` opens in constant time.

    Args:
        edges, nodes, features, graphs, **options: As in `read`.
        output: The path to write, ending in `.nodeloom`.

    Returns:
        The graph.

    Raises:
        InputError: An input is invalid, or `output` cannot be written or is one of the inputs.
    """
    if options.get("text_encoder") is not None:
        raise InputError("A .nodeloom file does not keep `text_encoder`. Pass it to the task that reads the file.")
    get_output_format(output, [NATIVE_EXTENSION])
    check_writable(output, [edges, nodes, features, graphs])
    graph = read(edges, nodes, features, graphs, **options)
    graph.save(output)
    return graph
