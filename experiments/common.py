"""Markdown tables and cached JSON results, shared by the studies and the benchmark."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from flowunc.filesystem import write_bytes

type Json = dict[str, Any]


def format_markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]] = ()) -> str:
    """Returns the table without a trailing newline."""
    return "\n".join(map(format_markdown_row, [header, ["---"] * len(header), *rows]))


def load_or_compute_json(path: Path, compute: Callable[[], Json]) -> Json:
    """Returns the content of `path`. If it is missing, first writes the result of `compute`."""
    if not path.exists():
        write_bytes(path, json.dumps(compute()).encode())
    return json.loads(path.read_text())
