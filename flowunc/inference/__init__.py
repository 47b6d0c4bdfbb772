"""Inference: `Model`, input validation, compiled prediction, calibration and adaptation."""
