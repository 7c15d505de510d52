"""`TargetSpec`: infers the kind of target from a table, and builds the target of any table."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from nodeloom.config.errors import InputError
from nodeloom.evaluation import metrics
from nodeloom.evaluation.splitters import Split
from nodeloom.evaluation.targets.base import Target
from nodeloom.evaluation.targets.classification import MulticlassTarget, MultilabelTarget
from nodeloom.evaluation.targets.columns import (
    check_label_column,
    get_regression_values,
    match_unseen_markers,
    parse_label_lists,
    split_labeled_rows,
)
from nodeloom.evaluation.targets.output_spec import MAX_BALANCED_FREQUENCY, OutputSpec
from nodeloom.evaluation.targets.regression import RegressionTarget
from nodeloom.graph.attributes import NodeData
from nodeloom.tables.column_names import LABEL_PATTERNS, find_best_matches
from nodeloom.tables.labels import check_inferred_regression

POSITIVE_NAMES = ("1", "1.0", "true", "yes")


@dataclass(frozen=True, eq=False)
class TargetSpec(OutputSpec):
    """An `OutputSpec` that is fitted to the columns of a table."""

    @classmethod
    def fit(
        cls, data: NodeData, noun: str = "node", metric: str | None = None, probabilities: bool = False
    ) -> tuple[Self, Split]:
        """Return the target that the table's columns declare, and its given split. The options must suit it."""
        spec, split = cls.fit_columns(data, noun)
        spec.check_probabilities(probabilities, data.count)
        return replace(spec, metric=spec.resolve_metric(metric)), split

    @classmethod
    def fit_columns(cls, data: NodeData, noun: str) -> tuple[Self, Split]:
        check_label_column(data)
        label_lists = parse_label_lists(data)
        if (label_counts := label_lists.list.len().fill_null(0).to_numpy()).any():
            split = split_labeled_rows(data, np.flatnonzero(label_counts))
            counts = label_lists.gather(split.train).explode(empty_as_null=False).alias("label").value_counts()
            names, frequencies = counts.sort("label").with_columns(pl.col("count") / len(split.train))
            if len(names) < 2:
                raise InputError(f"Every training label is {names[0]!r}. Label some {noun}s of another class.")
            if (is_marker := match_unseen_markers(data, names).to_numpy()).any():
                split = split_labeled_rows(data, np.flatnonzero(label_counts * ~is_marker))
            if label_counts[np.r_[split.train, split.validation]].max() > 1:
                return cls(names, is_multilabel=True), split
            is_imbalanced = max(frequencies) > MAX_BALANCED_FREQUENCY
            # The positive class is the rarer one, unless neither is rare and the names follow a convention.
            is_conventional = not is_imbalanced and names[1].casefold() in POSITIVE_NAMES
            is_first_positive = len(names) == 2 and frequencies[0] < frequencies[1] and not is_conventional
            return cls(names, is_imbalanced=is_imbalanced, is_first_class_positive=is_first_positive), split
        if data.target is not None and data.target.count():
            if not data.roles.is_regression_explicit:
                column = data.table.columns[data.roles.indices["target"]]
                check_inferred_regression(data.table, column, data.roles.missing_labels)
            split = split_labeled_rows(data, np.flatnonzero(data.target.is_not_null().to_numpy()))
            values = data.target.to_numpy()[split.train]
            if not np.ptp(values):
                raise InputError(f"Every training target is {values[0]:g}. Give some {noun}s another value.")
            scale = metrics.compute_binary_scale(values)
            return cls(mean=values.mean(), standard_deviation=(values / scale).std() * scale), split
        if data.label is None and data.target is None:
            for index in find_best_matches(data.table.names, LABEL_PATTERNS)[:1]:
                if index not in data.roles.indices.values() and data.table.columns[index].n_unique() > 2:
                    column_name = data.table.format_column(index)
                    problem = f"There is nothing to predict: {column_name} is ignored, or differs in nearly every row."
                    raise InputError(f"{problem} To predict it anyway, name it as `label`.")
            raise InputError(f"There is nothing to predict. Pass `{noun}s` with a label or target column, or `label`.")
        raise InputError(f"Every label is blank. Label some {noun}s to learn from.")

    def build_target(self, data: NodeData) -> Target:
        """Return the target with the labels of `data`, which may have none."""
        if self.labels is not None:
            label_lists = parse_label_lists(data, self.labels)
            return (MultilabelTarget if self.is_multilabel else MulticlassTarget)(label_lists, self.labels, self)
        return RegressionTarget(get_regression_values(data), self.mean, self.standard_deviation, self)
