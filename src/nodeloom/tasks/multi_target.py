"""Several targets: a task runs once for each, on shared features, and its results and models are merged."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, cast

import polars as pl

from nodeloom.config import Method
from nodeloom.config.errors import InputError
from nodeloom.evaluation.multi_target import merge_evaluations
from nodeloom.evaluation.targets import TargetSpec, parse_metric_name
from nodeloom.graph import Graph
from nodeloom.graph.attributes import NodeData
from nodeloom.model_selection.shared import SharedFeatures
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import Diagnostics
from nodeloom.runtime.events import LayerSmoothness
from nodeloom.tables.node_roles import list_target_columns, select_label_role
from nodeloom.tasks.model import Model
from nodeloom.tasks.result import Result

if TYPE_CHECKING:
    from nodeloom.embeddings.embedder import Embedder

Noun = Literal["node", "edge", "graph"]
TaskFunction = Callable[..., Result]  # of a graph, a method, a context, the task's own arguments, and `shared`


def for_each_target(function: TaskFunction, noun: Noun = "node") -> TaskFunction:
    """Extend a task that predicts one column of the table of each `noun` to as many as `label` names."""

    def predict_targets(graph: Graph, method: Method, context: RunContext, **arguments: Any) -> Result:
        data = find_multi_target_data(graph, noun, arguments.get(f"{noun}_type"))
        if data is None:
            return function(graph, method, context, **arguments)
        names = name_targets(data)
        specs = []
        for name in names:  # so that an invalid target is reported before any training
            with name_target_in_errors(name):
                specs.append(TargetSpec.fit(select_target_data(data, name), noun)[0])
        shared = SharedFeatures(len(names))
        results = []
        for name, own in zip(names, distribute_arguments(specs, arguments), strict=True):
            with run_target(name, context) as target_context:
                selected = select_target(graph, noun, name)
                results.append(function(selected, method, target_context, shared=shared, **own))
        models = tuple(result.model for result in results if result.model is not None)
        metadata = replace(
            models[0].metadata,
            read_options=replace(models[0].metadata.read_options, label=names),
            diagnostics=merge_diagnostics(names, [model.metadata.diagnostics for model in models]),
        )
        return merge_results(results, MultiTargetModel(metadata, names, models, noun))

    return predict_targets


def find_multi_target_data(graph: Graph, noun: Noun, type_name: str | None) -> NodeData | None:
    """Return the table that has several targets, if the task predicts it. The task itself rejects an unknown type."""
    if noun == "graph":
        tables = [graph.graph_data] if graph.graph_data else []
    elif noun == "edge":
        tables = [store.data for store in graph.edge_stores if type_name in (None, store.name)]
    elif graph.node_stores:
        tables = [store.data for store in graph.node_stores if (type_name or graph.labeled_type) in (None, store.name)]
    else:
        tables = [graph.node_data]
    return next((data for data in tables if len(list_target_columns(data.roles)) > 1), None)


def name_targets(data: NodeData) -> tuple[str, ...]:
    """Return the name of each target's column, or its position from 1 if that name is blank or repeated."""
    names = data.table.names
    indices = list_target_columns(data.roles)
    return tuple(names[i] if names[i] and names.count(names[i]) == 1 else str(i + 1) for i in indices)


def select_target_data(data: NodeData, name: str) -> NodeData:
    """Return `data` with only the target `name`, or with none if that is not one of its targets."""
    names = [*name_targets(data), name]
    position = names.index(name)
    return replace(data, roles=select_label_role(data.roles, position)) if len(names) > 1 else data


def select_target(graph: Graph, noun: Noun, name: str) -> Graph:
    """Return `graph` with one target, the column `name`. The others are neither labels nor features."""
    graph = replace(graph, read_options=replace(graph.read_options, label=name))
    if noun == "graph":
        return replace(graph, graph_data=graph.graph_data and select_target_data(graph.graph_data, name))
    if noun == "edge":
        edge_stores = (replace(store, data=select_target_data(store.data, name)) for store in graph.edge_stores)
        return replace(graph, edge_stores=tuple(edge_stores))
    node_stores = (replace(store, data=select_target_data(store.data, name)) for store in graph.node_stores)
    return replace(graph, node_data=select_target_data(graph.node_data, name), node_stores=tuple(node_stores))


def distribute_arguments(specs: Sequence[TargetSpec], arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """Give `metric` and `probabilities` to the targets that they suit. If none does, the first one rejects them."""
    all_arguments = [dict(arguments) for _ in specs]
    metric = arguments.get("metric")
    options = {
        "metric": (None, [metric is None or parse_metric_name(metric) in spec.list_metrics() for spec in specs]),
        "probabilities": (False, [spec.labels is not None for spec in specs]),
    }
    for name, (default, is_suited) in options.items():
        for own, suits_target in zip(all_arguments, is_suited, strict=True):
            if name in own and any(is_suited) and not suits_target:
                own[name] = default
    return all_arguments


@contextmanager
def name_target_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"For the target {name!r}: {error}") from error


@contextmanager
def run_target(name: str, context: RunContext) -> Iterator[RunContext]:
    """Yield the context of one target, and then log its events under sections that start with `name`."""
    log = context.log and replace(context.log, events=[])
    with name_target_in_errors(name):
        yield replace(context, log=log)
    for section, event in log.events if log else ():
        if not isinstance(event, LayerSmoothness) or (log and event is log.get_smoothness()):
            context.with_section(f"{name}: {section}" if section else name).log_event(event)


def merge_diagnostics(names: Sequence[str], all_diagnostics: Sequence[Diagnostics]) -> Diagnostics:
    """Keep once what holds for all targets. The candidates' scores are left to the report."""
    common = set(all_diagnostics[0]).intersection(*all_diagnostics)
    merged = (
        item if item in common else replace(item, message=f"{name}: {item.message}")
        for name, diagnostics in zip(names, all_diagnostics, strict=True)
        for item in diagnostics
        if item.topic != "selection" or item.is_warning
    )
    return tuple(dict.fromkeys(merged))


def merge_results(results: Sequence[Result], model: "MultiTargetModel") -> Result:
    """The tables have the same rows. Their columns from `prediction` on get the suffix `_NAME`."""
    key_count = results[0].table.get_column_index("prediction")
    columns = {column.name: column for column in results[0].table.get_columns()[:key_count]}
    for name, result in zip(model.names, results, strict=True):
        for column in result.table.get_columns()[key_count:]:
            if (column_name := f"{column.name}_{name}") in columns:
                raise InputError(f"Two targets would both write the column {column_name!r}. Rename {name!r}.")
            columns[column_name] = column
    evaluation = merge_evaluations(model.names, [result.evaluation for result in results])
    diagnostics = merge_diagnostics(model.names, [result.diagnostics for result in results])
    return Result(pl.DataFrame(columns), evaluation, diagnostics, model, results[0].vectors)


@dataclass(frozen=True, eq=False, repr=False)
class MultiTargetModel(Model):
    """A model of one task for each target. An array that they share is saved once."""

    names: tuple[str, ...]
    models: tuple[Any, ...]  # each a `Model` with a `predictor` that is a `CalibratedPredictor`
    noun: Noun = "node"

    @property
    def task(self) -> str:  # type: ignore[override]
        return str(self.models[0].task)

    @property
    def predict_options(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(self.models[0].predict_options)

    def conform_graph(self, graph: Graph) -> Graph:
        return graph

    def get_predicted_type(self, graph: Graph) -> str | None:
        return cast(Model, self.models[0]).get_predicted_type(graph)

    def prepare_target_graph(self, graph: Graph, name: str) -> Graph:
        """Return `graph` as the model of the target `name` takes it, which finds its label column by name."""
        graph = select_target(graph, self.noun, name)
        graph = replace(graph, read_options=replace(graph.read_options, label=None))
        return cast(Graph, self.models[self.names.index(name)].prepare_graph(graph))

    def predict_graph(self, graph: Graph, context: RunContext, **options: Any) -> Result:
        shared = SharedFeatures(len(self.models))
        all_options = distribute_arguments([model.predictor.target_spec for model in self.models], options)
        results = []
        for name, model, own in zip(self.names, self.models, all_options, strict=True):
            with run_target(name, context) as target_context:
                prepared = self.prepare_target_graph(graph, name)
                results.append(model.predict_graph(prepared, target_context, shared=shared, **own))
        return merge_results(results, self)

    def list_embedders(self) -> "list[Embedder]":
        return list(self.models[0].list_embedders())
