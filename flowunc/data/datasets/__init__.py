"""Labelled datasets, read from their original files or from prepared shards."""

from flowunc.data.datasets.base import Dataset, Example, Item
from flowunc.data.datasets.discovery import open_dataset
from flowunc.data.datasets.prepared import write_prepared

__all__ = ["Dataset", "Example", "Item", "open_dataset", "write_prepared"]
