"""`Model`: what a task has learned. It predicts on a new or grown graph, and is saved as a directory."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, cast

import polars as pl

from nodeloom.backends import require_device
from nodeloom.config import RunOptions
from nodeloom.config.errors import InputError
from nodeloom.graph import Graph, check_graph
from nodeloom.io.output import AnyPath
from nodeloom.runtime.concurrency import hold_compute_lock, require_polars
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import Diagnostic, Diagnostics
from nodeloom.runtime.global_state import has_default_torch_precision
from nodeloom.tasks.model_metadata import ModelMetadata
from nodeloom.tasks.output import record_run

if TYPE_CHECKING:  # it imports SciPy, which `similar` does not need
    from nodeloom.embeddings.embedder import Embedder
    from nodeloom.tasks.serving.node_table import Locality, RowFunction
    from nodeloom.tasks.serving.predictor import BoundPredictor
    from nodeloom.tasks.serving.protocols import LinkState, NodeState


BOUND_TASKS = ("classify", "embed", "communities", "anomalies", "links")  # those that are queried by node


def check_trained_type(option: str, name: str | None, trained_name: str | None) -> None:
    """`predict` accepts the type that training was given, and no other."""
    if name not in (None, trained_name):
        trained = "" if trained_name is None else f", but for {trained_name!r}"
        raise InputError(f"The model was not trained for `{option}` {name!r}{trained}. Omit it, or train another.")


@dataclass(frozen=True, eq=False, repr=False)
class Model(ABC):
    """What a task has learned. `load` opens a saved one, and each result has one as `model`."""

    # Fields hold learned state only: numbers, text, arrays, tuples, dicts, and dataclasses with a stored tag.
    task: ClassVar[str]
    predict_options: ClassVar[tuple[str, ...]] = ()  # the task's own options that `predict` takes

    metadata: ModelMetadata

    def predict(
        self,
        graph: Graph,
        *,
        ids: Any = None,
        seed: int | None = None,
        workers: int | None = None,
        device: str | None = None,
        quiet: bool = False,
        **options: Any,
    ) -> Any:
        """Return what the model's task returns, for `graph` and without training again.

        Args:
            graph: The training graph, a grown version of it, or for an inductive model any graph.
            ids: Return rows for these nodes only, or for `links` these sources: a sequence, a frame or a path.
            seed, workers, device, quiet: As in `embed`. The default seed is 0.
            **options: The task's own: `pairs` and `top` for `links`; `triples`, `top` and `test` for `relations`;
                `probabilities` for a classifier; `node_type` for `anomalies`.

        Raises:
            InputError: If `graph` lacks the nodes, types, columns, direction or weights that the model needs.
        """

        def run(context: RunContext) -> Any:
            context = replace(context, seed=context.seed or 0)
            with hold_compute_lock():
                if ids is None:
                    return self.predict_graph(self.prepare_graph(graph), context, **options)
                return self.predict_selection(self.prepare_graph(graph), context, ids, **options)

        check_graph(graph)
        if "node_type" not in self.predict_options and self.metadata.types:
            check_trained_type("node_type", options.pop("node_type", None), self.metadata.types.labeled_type)
        self.check_options(options)
        run_options = RunOptions(seed=seed, workers=workers, device=device, quiet=quiet)
        require_device(run_options.device)
        require_polars()
        return record_run("predict", run, graph, run_options, options | {"ids": ids})

    def predict_selection(self, graph: Graph, context: RunContext, ids: Any, **options: Any) -> Any:
        """Return the output of `predict_graph` with only the rows of `ids`."""
        from nodeloom.tasks.serving.selection import read_selected_nodes

        if self.task not in BOUND_TASKS:
            raise InputError(f"A model saved by {self.task} takes no `ids`, as it has no row for each node.")
        if options.get("pairs") is not None:
            raise InputError("`pairs` scores the pairs that you give, and `ids` lists sources. Pass one of them.")
        node_type = options.get("node_type") or self.get_predicted_type(graph)
        nodes = read_selected_nodes(ids, graph, node_type, 0 if self.task == "links" else None)
        if self.task == "links":
            return self.predict_graph(graph, context, sources=nodes, **options)
        return self.predict_graph(graph, context, **options).select_nodes(graph, nodes)

    def bind(
        self,
        graph: Graph,
        *,
        probabilities: bool = False,
        seed: int | None = None,
        workers: int | None = None,
        device: str | None = None,
    ) -> "BoundPredictor":
        """Do the work on all of `graph` once, and return a predictor for small queries and new edges.

        Args:
            graph, probabilities, seed, workers, device: As in `predict`.

        Raises:
            InputError: If the model is of `classify_edges`, `graphs` or `relations`, or as in `predict`.
        """
        from nodeloom.tasks.serving.predictor import BoundPredictor

        check_graph(graph)
        if self.task not in BOUND_TASKS:
            listed = ", ".join(BOUND_TASKS)
            raise InputError(f"A model saved by {self.task} cannot be bound, unlike those of {listed}. Use `predict`.")
        options = {"probabilities": True} if probabilities else {}
        self.check_options(options)
        run_options = RunOptions(seed=seed, workers=workers, device=device, quiet=True)
        require_device(run_options.device)
        require_polars()
        # The threads of its pools exit when the last predictor that shares the context is collected.
        context = replace(RunContext(**asdict(run_options)), seed=run_options.seed or 0)
        # The precision of torch's products is process-wide, and on a GPU training changes it.
        context = replace(context, is_concurrent=not context.uses_gpu and has_default_torch_precision())
        with hold_compute_lock(), context.activate():
            graph = self.prepare_graph(graph)
            state = self.bind_graph(graph, context, **options)
        return BoundPredictor.from_model(self, graph, state).precompute()

    def check_options(self, options: dict[str, Any]) -> None:
        for name in options.keys() - set(self.predict_options):
            raise InputError(f"A model saved by {self.task} takes no `{name}`.")

    def bind_graph(self, graph: Graph, context: RunContext, **options: Any) -> "LinkState | NodeState":
        """Return the state that answers queries on a prepared `graph`. By default, it caches `predict_table`."""
        from nodeloom.tasks.serving.node_table import TableSource, TableState

        return TableState.from_graph(TableSource(self, context, options), graph)

    def predict_table(self, graph: Graph, context: RunContext, **options: Any) -> pl.DataFrame:
        """Return the table of `predict_graph`, with its rows in any order. An override skips the evaluation."""
        return cast(pl.DataFrame, self.predict_graph(graph, context, **options).table)

    def bind_rows(self, graph: Graph, context: RunContext, **options: Any) -> "RowFunction | None":
        """Return a function that computes a few rows of `predict_table` faster than all, if there is one."""
        return None

    def find_locality(self, graph: Graph, context: RunContext) -> "Locality | None":
        """Return which rows of `predict_table` new edges can change, or None if all."""
        return None

    def get_predicted_type(self, graph: Graph) -> str | None:
        """Return the only node type that gets rows or suggestions, or None if all do."""
        if (edge_type := getattr(self, "edge_type", None)) is not None:
            return graph.get_edge_store(edge_type).source_type
        return getattr(self, "node_type", None)

    def save(self, path: AnyPath) -> None:
        """Write a directory of JSON and safetensors.

        Args:
            path: A new or empty directory, or one with an earlier model, which is replaced.

        Raises:
            InputError: If `path` holds other files or cannot be written, or the model uses a custom layer class.
        """
        from nodeloom.estimators.registry import MODEL_SCHEMA
        from nodeloom.serialization.model_directory import write_model

        write_model(path, self.task, self, MODEL_SCHEMA)

    @abstractmethod
    def predict_graph(self, graph: Graph, context: RunContext, **options: Any) -> Any: ...

    @property
    def known_ids(self) -> pl.Series | None:
        """The nodes that the model requires by id, or None if it is inductive."""
        return None

    def list_embedders(self) -> list["Embedder"]:
        """Return the parts that give each node a vector, most representative first, for `explain` and reports."""
        return []

    def conform_graph(self, graph: Graph) -> Graph:
        """Return `graph` in the form that the model was trained on. A second call changes nothing."""
        return self.metadata.conform_graph(graph)

    def prepare_graph(self, graph: Graph) -> Graph:
        graph = self.conform_graph(graph)
        if (known_ids := self.known_ids) is not None and self.metadata.is_unrelated_graph(graph, known_ids):
            raise InputError(
                "This graph has ids that the model knows, but hardly any of the edges between them that it was trained "
                "on. If it is that graph, include the old edges. For other graphs, train a GNN on node features or "
                'with `featureless="structural"`.'
            )
        return graph

    def describe(self) -> Diagnostics:
        """Return the diagnostics that open every prediction: the model's origin, and the warnings of its training."""
        origin = Diagnostic("method", f"a saved model of {self.task} --method {self.metadata.method.name}")
        return origin, *(diagnostic for diagnostic in self.metadata.diagnostics if diagnostic.is_warning)

    def __repr__(self) -> str:
        return f"<Model of {self.task} by {self.metadata.method.name}>"
