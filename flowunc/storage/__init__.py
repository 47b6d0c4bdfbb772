"""The model file format, the shipped weights, and conversion of third-party checkpoints."""
