"""Reasons for a prediction: the inputs whose removal changes it most."""
