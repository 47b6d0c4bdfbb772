"""Stages, splits and training data that the configs share."""
