"""Optical flow and surface normals with calibrated per-pixel uncertainty, in JAX."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so `flowunc --help` does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
