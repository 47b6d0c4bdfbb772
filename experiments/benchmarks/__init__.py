"""The cases of experiments/benchmark.py. PyTorch is imported only when a baseline is built."""
