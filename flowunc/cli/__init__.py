"""The command-line interface.

Each `run_NAME` function is the subcommand NAME: its docstring is the `--help` text and its
parameters are the flags. JAX and other slow imports are deferred until a command runs.
"""
