"""`ClassifyModel`: what `classify` has learned, and its predictions on a new or grown graph."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray, Int32Array
from nodeloom.config.errors import InputError
from nodeloom.embeddings.embedder import Embedder
from nodeloom.estimators.node_dataset import NodeDataset
from nodeloom.estimators.node_dataset_types import create_dataset
from nodeloom.estimators.node_features import NO_FEATURES, NodeFeatureState
from nodeloom.estimators.unreached import UnreachedCalibrator, find_unreached_nodes, replace_rows
from nodeloom.evaluation.targets import Target
from nodeloom.features import Preparation
from nodeloom.features.node_examples import get_example_data, replace_example_data
from nodeloom.features.outcome_tables import clear_edge_types
from nodeloom.graph import Graph, NodeData
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, lookup_indices, lookup_training_indices
from nodeloom.model_selection.calibrated import CalibratedPredictor
from nodeloom.model_selection.ensemble import Ensemble
from nodeloom.model_selection.predictions import Predictions
from nodeloom.model_selection.shared import SharedFeatures
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.runtime.formatting import format_count
from nodeloom.tasks.model import Model
from nodeloom.tasks.result import Result

if TYPE_CHECKING:
    from nodeloom.estimators.gnn.model import TrainedGNN
    from nodeloom.tasks.serving.node_table import Locality, RowFunction

PROBED_ID_COUNT = 100


@dataclass(frozen=True, eq=False)
class ExampleSubset:
    """What `CalibratedPredictor.build_predictions` needs of a dataset, for some of its examples."""

    noun: ClassVar[str] = "node"
    target: Target
    calibration_feature: AnyArray
    groups: None = None


@dataclass(frozen=True, eq=False, repr=False)
class ClassifyModel(Model):
    task = "classify"
    predict_options = ("probabilities",)
    predictor: CalibratedPredictor  # of an `Ensemble`, or of sparse label propagation
    training_ids: pl.Series  # the nodes whose labels it has seen
    feature_state: NodeFeatureState = NO_FEATURES
    # None where the validation nodes stand for all nodes, however far from a label
    unreached_calibrator: UnreachedCalibrator | None = field(default_factory=UnreachedCalibrator)
    fallback: Ensemble[Any] | None = None  # of inductive members, which predict the nodes that no label reaches
    node_type: str | None = None
    ignored_edge_types: tuple[str, ...] = ()

    def conform_graph(self, graph: Graph) -> Graph:
        return super().conform_graph(clear_edge_types(graph, self.ignored_edge_types))

    def predict_graph(
        self,
        graph: Graph,
        context: RunContext,
        probabilities: bool = False,
        shared: SharedFeatures | None = None,
        **_: Any,
    ) -> Result:
        """The labels in `graph` are used for evaluation only."""
        data = self.build_dataset(graph, context, shared)
        predictions, is_unseen, diagnostics = self.predict_examples(graph, data, probabilities)
        subsets = data.examples.node_data.split
        evaluation = self.predictor.evaluate_unseen(data, is_unseen, subsets, predictions, context)
        return Result(build_table(data, predictions), evaluation, diagnostics, self)

    def predict_table(self, graph: Graph, context: RunContext, probabilities: bool = False, **_: Any) -> pl.DataFrame:
        data = self.build_dataset(graph, context, reads_labels=False)
        return build_table(data, self.predict_examples(graph, data, probabilities)[0])

    def bind_rows(
        self, graph: Graph, context: RunContext, probabilities: bool = False, **_: Any
    ) -> "RowFunction | None":
        """GNNs and sparse label propagation read only a few hops. An unreached node is calibrated with all others."""
        base = self.predictor.base
        members = base.members if isinstance(base, Ensemble) else (base,)
        if not all(hasattr(member, "bind_rows") for member in members):
            return None
        data = self.build_dataset(graph, context, reads_labels=False)
        selected, indices = self.select_predictor(graph, data)
        if selected is not base:
            return None
        is_unreached = self.find_unreached(data, indices)
        row_functions = {member: member.bind_rows(data, context) for member in members}
        calibration_feature = data.calibration_feature
        id_frame = data.graph.build_id_frame()

        def predict_rows(nodes: Int32Array) -> pl.DataFrame | None:
            rows = nodes - data.rows.start
            if rows.min() < 0 or rows.max() >= data.example_count or is_unreached[rows].any():
                return None
            outputs = {member: predict(rows) for member, predict in row_functions.items()}
            if any(values is None for values in outputs.values()):
                return None
            if isinstance(base, Ensemble):
                estimates = widen_weights(base).combine_outputs(outputs.__getitem__, data.target)
            else:
                estimates = outputs[base]
            subset = ExampleSubset(data.target, calibration_feature[rows])
            predictions = self.predictor.build_predictions(estimates, subset, probabilities)
            return pl.DataFrame({**id_frame[nodes].to_dict(), **predictions.build_columns()})

        return predict_rows

    def find_locality(self, graph: Graph, context: RunContext) -> "Locality | None":
        """Only a GNN is local. A path of any length to a training node changes the confidence of an unreached node."""
        from nodeloom.tasks.serving.node_table import Locality

        base = self.predictor.base
        gnns = self.list_gnns()
        hop_counts = [gnn.get_receptive_hop_count(graph) for gnn, _ in gnns]
        if not gnns or len(gnns) < len(base.members) or None in hop_counts:
            return None
        data = self.build_dataset(graph, context, reads_labels=False)
        if self.metadata.is_unrelated_graph(graph, self.training_ids):
            return None
        is_volatile = np.zeros(graph.num_nodes, np.bool_)
        is_volatile[data.rows] = self.find_unreached(data, lookup_indices(self.training_ids, data.examples.ids))
        return Locality(max(filter(None, hop_counts)), is_volatile)

    def predict_examples(
        self, graph: Graph, data: NodeDataset, probabilities: bool
    ) -> tuple[Predictions, AnyArray, Diagnostics]:
        """Also return a mask of the examples whose labels the model has not seen."""
        base, indices = self.select_predictor(graph, data)
        diagnostics = self.describe() + data.describe_times()
        if base is not self.predictor.base:
            diagnostics += create_notes("method", "this is another graph, so only the inductive members predict")
        is_unreached = self.find_unreached(data, indices)
        estimates = self.compute_estimates(base, data, is_unreached)
        predictions = self.predictor.build_predictions(estimates, data, probabilities)
        predictions, notes = self.recalibrate(data, is_unreached, predictions)
        return predictions, indices == UNKNOWN_INDEX, diagnostics + notes

    def select_predictor(self, graph: Graph, data: NodeDataset) -> tuple[Any, AnyArray]:
        """Return the predictor that suits `graph`, and each example's index in `training_ids`."""
        member_ids = self.list_member_ids()
        known_ids = max((ids for ids in member_ids if ids is not None), key=len, default=None)
        is_unrelated = self.metadata.is_unrelated_graph(graph, self.training_ids if known_ids is None else known_ids)
        base = self.predictor.base
        # A few known nodes usually show that the graph shares some, without hashing all ids.
        if known_ids is not None and (is_unrelated or not contains_any_id(graph, known_ids.head(PROBED_ID_COUNT))):
            inductive = self.select_inductive_members()
            if inductive and (is_unrelated or not contains_any_id(graph, known_ids)):
                base = inductive
            else:
                lookup_training_indices(known_ids, graph)  # raises if no node is known
        indices = lookup_indices(self.training_ids, data.examples.ids)
        indices[:] = UNKNOWN_INDEX if is_unrelated else indices
        return base, indices

    def estimate(self, graph: Graph, context: RunContext, is_unrelated: bool = False) -> tuple[NodeDataset, Any]:
        """Return the dataset of a prepared `graph`, and the estimates of its examples. Nothing is checked or scored."""
        data = self.build_dataset(graph, context)
        indices = lookup_indices(self.training_ids, data.examples.ids)
        indices[:] = UNKNOWN_INDEX if is_unrelated else indices
        base = (self.select_inductive_members() if is_unrelated else None) or self.predictor.base
        return data, self.compute_estimates(base, data, self.find_unreached(data, indices))

    def build_dataset(
        self, graph: Graph, context: RunContext, shared: SharedFeatures | None = None, reads_labels: bool = True
    ) -> NodeDataset:
        """Without `reads_labels`, no example has a label. Only an evaluation needs them."""
        if (self.node_type is None) == bool(graph.node_stores):
            problem = "without node types, and this one has some" if graph.node_stores else "with node types"
            raise InputError(f"The model was trained on a graph {problem}. Pass tables like those of its training.")
        graph = self.conform_label_time(graph.select_node_type(self.node_type))
        examples = get_example_data(graph)
        target = self.predictor.target_spec.build_target(examples if reads_labels else NodeData(examples.count))
        return create_dataset(graph, target, self.feature_state, context, shared)

    def conform_label_time(self, graph: Graph) -> Graph:
        """Return `graph` with the model's column of label times, if it has that column and no other such."""
        data = get_example_data(graph)
        name = self.feature_state.label_time_column
        if "label_time" in data.roles.indices:
            if name is None:
                raise InputError(
                    "The model was trained without `label_time`, so it would use events after these label times. "
                    "Train it with `label_time`, or remove that column."
                )
            return graph
        for index, column_name in enumerate(data.table.names):
            if name and column_name.casefold() == name.casefold():
                features = tuple(each for each in data.roles.features if each != index)
                roles = replace(data.roles, indices=data.roles.indices | {"label_time": index}, features=features)
                return replace_example_data(graph, replace(data, roles=roles))
        return graph

    def find_unreached(self, data: NodeDataset, training_indices: AnyArray) -> AnyArray:
        """`training_indices` gives each example's index in `training_ids`."""
        calibrator = self.unreached_calibrator
        if calibrator is None:
            return np.zeros(data.example_count, bool)
        is_seed = training_indices != UNKNOWN_INDEX
        if calibrator.seed_indices is not None:
            is_seed &= np.isin(training_indices, calibrator.seed_indices)
        return find_unreached_nodes(data, np.flatnonzero(is_seed), calibrator.reach)

    def compute_estimates(self, base: Any, data: NodeDataset, is_unreached: AnyArray) -> Any:
        def predict_estimates(predictor: Any) -> Any:
            predictor = widen_weights(predictor) if isinstance(predictor, Ensemble) else predictor
            return predictor.predict(data, data.context)

        if not self.fallback or not is_unreached.any():
            return predict_estimates(base)
        estimates = predict_estimates(self.fallback)
        return estimates if is_unreached.all() else replace_rows(predict_estimates(base), estimates, is_unreached)

    def recalibrate(
        self, data: NodeDataset, is_unreached: AnyArray, predictions: Predictions
    ) -> tuple[Predictions, Diagnostics]:
        """Return `predictions` with a new confidence for the nodes far from all training nodes, and a note."""
        calibrator = self.unreached_calibrator
        if calibrator is None or not len(rows := np.flatnonzero(is_unreached)):
            return predictions, ()
        preparation = get_preparation(self.predictor, self.feature_state)
        y_pred = predictions.y_pred[rows]
        arguments = data, preparation, self.predictor.prior, rows, y_pred, predictions.confidence[rows]
        note = (
            f"for {format_count(len(rows), 'node')} with no training label within {calibrator.reach} hops, the "
            "confidence rests on features alone"
        )
        confidence = calibrator.predict_confidence(*arguments)
        return self.predictor.replace_confidence(predictions, rows, confidence), create_notes("output", note)

    def list_member_ids(self) -> list[pl.Series | None]:
        """Return the nodes that each member requires by id, or None for an inductive one."""
        base = self.predictor.base
        if isinstance(base, Ensemble):
            return [member.get_known_ids(self.feature_state) for member in base.members]
        return [base.seed_labels.ids]

    def select_inductive_members(self) -> Ensemble[Any] | None:
        base = self.predictor.base
        is_inductive = np.array([ids is None for ids in self.list_member_ids()])
        if self.fallback or not is_inductive.any():
            return self.fallback
        weights = np.array(base.weights) * is_inductive
        return replace(base, weights=tuple(weights / weights.sum()))  # type: ignore[no-any-return]

    @property
    def known_ids(self) -> pl.Series | None:
        required_ids = [ids for ids in self.list_member_ids() if ids is not None]
        return None if self.select_inductive_members() else max(required_ids, key=len)

    def list_gnns(self) -> "list[tuple[TrainedGNN, float]]":
        """Return the GNNs among the members that run on the graph itself, each with its ensemble weight."""
        base = self.predictor.base
        members = zip(base.members, base.weights, strict=True) if isinstance(base, Ensemble) else ()
        return [(member.gnn, weight) for member, weight in members if hasattr(member, "gnn")]

    def list_embedders(self) -> list[Embedder]:
        state = self.feature_state
        gnns = [gnn for gnn, _ in self.list_gnns() if gnn.width > 2]  # fewer outputs would lie on a line
        return [*filter(None, [state.embedder, state.raw_embedder, state.path_embedder]), *gnns]


def contains_any_id(graph: Graph, ids: pl.Series) -> bool:
    return graph.ids.cast(pl.String).is_in(ids.cast(pl.String).implode()).any()


def widen_weights(ensemble: Ensemble[Any]) -> Ensemble[Any]:
    """Return `ensemble` with float64 weights. Loaded ones are Python floats, which would add in float32."""
    return replace(ensemble, weights=tuple(np.array(ensemble.weights)))


def get_preparation(predictor: CalibratedPredictor, state: NodeFeatureState) -> Preparation:
    """Return the encoders of the examples' own features, which a named GNN holds itself in a graph without types."""
    members = predictor.base.members if isinstance(predictor.base, Ensemble) else ()
    preparations = (member.gnn.transform.preparation for member in members if hasattr(member, "gnn"))
    return next((each for each in preparations if not each.node_types), state.preparation)


def build_table(data: NodeDataset, predictions: Predictions) -> pl.DataFrame:
    ids = data.graph.build_id_frame()[data.rows]
    return pl.DataFrame({**ids.to_dict(), **predictions.build_columns()})
