from dataclasses import replace

import numpy as np
import pytest

from nodeloom.evaluation.calibration import ConfidenceCalibrator
from nodeloom.model_selection.calibrated import CalibratedPredictor


@pytest.fixture
def use_released_calibration(monkeypatch):
    """Releases up to 0.2.0, which gave the expected confidences, calibrated every target on correctness."""

    def fit(base, target_spec, data, train, rows, estimates, fit_predictor=CalibratedPredictor.fit):
        predictor, held_out = fit_predictor(base, target_spec, data, train, rows, estimates)
        y_pred, features = data.target.decode_predictions(estimates, predictor.threshold)
        design = np.c_[features, data.calibration_feature[rows]]
        calibrator = ConfidenceCalibrator.fit(design, data.target.compute_correctness(y_pred, rows))
        return replace(predictor, calibrator=calibrator, probability_calibrator=None), held_out

    monkeypatch.setattr(CalibratedPredictor, "fit", fit)
