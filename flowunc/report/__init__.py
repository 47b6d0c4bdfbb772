"""Evaluation reports as text, JSON and HTML, and visualisations of predictions."""
