"""Ensemble weights and scales, and their nested cross-validation."""

import numpy as np
import polars as pl
import pytest
from scipy.special import softmax

from nodeloom.estimators.graph_dataset import get_held_out_rows
from nodeloom.evaluation.splitters import KFoldSplitter
from nodeloom.evaluation.targets import MulticlassTarget
from nodeloom.model_selection.ensemble import fit_ensemble
from nodeloom.runtime.context import RunContext
from nodeloom.tasks.graph_prediction.selection import predict_with_nested_selection

CONTEXT = RunContext(seed=0, workers=1)


def build_target(classes):
    return MulticlassTarget(pl.Series(classes).cast(pl.String).str.split("|"), pl.Series(["0", "1"]))


def test_fit_ensemble_rescales_overconfident_candidate_and_drops_useless_one():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(4000, 2))
    probabilities = softmax(logits, axis=1)
    target = build_target((rng.random(4000) < probabilities[:, 1]).astype(int))
    outputs = {"noise": rng.normal(size=logits.shape), "overconfident": 4 * logits}
    ensemble = fit_ensemble(outputs, target, np.arange(4000), CONTEXT).prune_members()
    assert (ensemble.members, ensemble.weights) == (("overconfident",), (1,))
    assert ensemble.combine_outputs(outputs.__getitem__, target) == pytest.approx(probabilities, abs=0.03)


def test_predict_with_nested_selection_credits_candidate_that_converged_in_one_fold():
    y_true = np.repeat([0, 1], [200, 50])
    target = build_target(y_true)
    rows = np.arange(250)
    split = KFoldSplitter(target.get_strata(rows), 2).split(rows, CONTEXT.create_rng())
    converged_rows = split.folds[0].test
    outputs = {"prior": np.log(np.tile([0.8, 0.2], (250, 1))), "GNN": np.zeros((250, 2))}
    outputs["GNN"][converged_rows] = np.log(np.eye(2)[y_true[converged_rows]] + 0.01)
    y_pred = predict_with_nested_selection(outputs, target, split, CONTEXT).argmax(axis=1)
    assert (y_pred == y_true[get_held_out_rows(split)]).mean() == 0.9
