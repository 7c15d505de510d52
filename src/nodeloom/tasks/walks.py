"""The `walks` task: the random walks of DeepWalk or node2vec, without training."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nodeloom.backends import require_device
from nodeloom.backends.array_types import Int32Array
from nodeloom.backends.numba.walks import WALK_END
from nodeloom.config import Node2Vec, RunOptions, SkipGram, create_method
from nodeloom.config.errors import InputError
from nodeloom.graph import Graph, check_graph
from nodeloom.io.output import AnyPath
from nodeloom.io.walks import write_walks
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.progress import Progress
from nodeloom.runtime.resources import require_memory
from nodeloom.sampling.metapaths import select_walk_graph
from nodeloom.sampling.walks import WALK_BACKENDS, WalkCorpus


class Walks:
    """The random walks of a graph. None is stored: every pass generates the same ones again.

    Iterating yields each walk as a list of ids, which gensim accepts as a sentence. `np.asarray` returns indices into
    `graph.ids`, of shape (len(walks), walk_length), padded with -1 after a dead end.
    """

    def __init__(self, graph: Graph, method: SkipGram, context: RunContext) -> None:
        self._ids = graph.ids
        self._corpus = WalkCorpus(select_walk_graph(graph, method), method)
        self._context = context

    def save(self, path: AnyPath | None) -> None:
        """Write one walk per line to `path`, in the format that its extension names. `None` prints them."""
        write_walks(self._ids, self._iterate_chunks(), path)

    def __len__(self) -> int:
        return len(self._corpus)

    def __iter__(self) -> Iterator[list[str] | list[int]]:
        ids = self._ids.to_numpy()
        for chunk in self._iterate_chunks():
            for walk, length in zip(ids[chunk].tolist(), (chunk != WALK_END).sum(1).tolist(), strict=True):
                yield walk[:length]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[np.generic]:
        require_memory(4 * len(self) * self._corpus.walk_length, "Iterate over the walks, or save them.")
        table = np.empty((len(self), self._corpus.walk_length), np.int32)
        for _ in self._iterate_chunks(table):
            pass
        return np.asarray(table, dtype)

    def __repr__(self) -> str:
        return f"<{len(self):,} walks of up to {self._corpus.walk_length} nodes>"

    def _iterate_chunks(self, out: Int32Array | None = None) -> Iterator[Int32Array]:
        backend = WALK_BACKENDS.get_backend(self._context.device)
        with self._context.own_threads() as context, Progress("walking", len(self), "walks", context.quiet) as progress:
            for chunk in backend.iterate_walks(self._corpus, context, len(self), out):
                yield chunk
                progress.advance(len(chunk))


def walks(
    graph: Graph,
    method: SkipGram | str | None = None,
    *,
    seed: int | None = None,
    workers: int | None = None,
    device: str | None = None,
    quiet: bool = False,
) -> Walks:
    """Return the random walks that `embed` trains on with the same method and seed.

    Args:
        graph: The graph to walk on.
        method: "deepwalk" or "node2vec", or their settings. The default is `Node2Vec()`.
        seed, workers, device, quiet: As in `embed`.

    Raises:
        InputError: If `method` does not use random walks.
    """
    check_graph(graph)
    settings = Node2Vec() if method is None else create_method(method)
    if not isinstance(settings, SkipGram):
        raise InputError(f'{settings.name} has no random walks. Use `method="node2vec"` or deepwalk.')
    context = RunContext(**vars(RunOptions(seed=seed, workers=workers, device=device, quiet=quiet)))
    require_device(context.device)
    return Walks(graph, settings, context)
