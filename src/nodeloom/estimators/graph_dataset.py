"""The input of the "graph" estimators, which fit one model per fold and return out-of-fold outputs."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from nodeloom.backends.array_types import AnyArray
from nodeloom.config.methods import Effort
from nodeloom.evaluation.splitters import Indices, Split
from nodeloom.evaluation.targets import MulticlassTarget, Target
from nodeloom.features.graph_features import GraphFeatures
from nodeloom.features.graph_inputs import GraphInputs
from nodeloom.features.molecule_features import MoleculeFeatures
from nodeloom.model_selection.shared import SharedFeatures


@dataclass(frozen=True, eq=False)
class GraphDataset:
    noun: ClassVar[str] = "graph"
    inputs: GraphInputs
    target: Target
    features: GraphFeatures | None = None  # a GNN needs none
    groups: AnyArray | None = None  # equal for copies of one graph
    shared: SharedFeatures = field(default_factory=SharedFeatures)
    effort: Effort = "medium"

    @property
    def is_binary(self) -> bool:
        return isinstance(self.target, MulticlassTarget) and self.target.output_count == 2

    @property
    def is_molecular(self) -> bool:
        return isinstance(self.features, MoleculeFeatures)

    @property
    def calibration_feature(self) -> AnyArray:
        """The log node count, since models tend to be less accurate on small graphs."""
        return np.asarray(np.log1p(self.inputs.sizes[:, 0]) / 2)

    def list_folds(self, split: Split) -> tuple[Split, ...]:
        """Return the folds of `split`, or else one fold that both stops early on its validation rows and tests them."""
        return split.folds or (Split(split.train, self.target.filter_learnable(split.validation), split.validation),)

    def list_fold_rows(self, split: Split) -> list[Indices]:
        """Return the training rows of each fold, for an estimator without early stopping."""
        return [fold.merge_validation().train for fold in split.folds] or [split.train]

    def get_final_rows(self, split: Split) -> Indices:
        """Return the rows of the final fit. Molecules of other scaffolds are scarce, so validation ones are added."""
        return (
            np.union1d(split.train, self.target.filter_learnable(split.validation))
            if self.is_molecular
            else split.train
        )

    def scatter_fold_outputs(self, split: Split, fold_outputs: list[AnyArray]) -> AnyArray:
        """Return `[graphs, outputs]` with each fold's outputs in its test rows, and zeros elsewhere."""
        outputs = np.zeros((len(self.inputs), self.target.output_count), np.float32)
        outputs[get_held_out_rows(split)] = np.concatenate(fold_outputs)
        return outputs


def get_held_out_rows(split: Split) -> Indices:
    return np.concatenate([fold.test for fold in split.folds]) if split.folds else split.validation
