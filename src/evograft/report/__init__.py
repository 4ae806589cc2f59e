"""The HTML report. It only reads a run folder."""

from __future__ import annotations

import os
from pathlib import Path

from evograft.core.errors import InputError
from evograft.report.page import page

__all__ = ["write_report"]


def write_report(
    run_dir: str | os.PathLike[str], output: str | os.PathLike[str] | None = None
) -> Path:
    """Write the report of a finished, stopped or running run, and return its path."""
    path = Path(run_dir, "report.html") if output is None else Path(output)
    if output is None and os.path.isdir(run_dir) and not os.access(run_dir, os.W_OK):
        path = Path(f"{Path(run_dir).resolve().name}-report.html")
    if os.path.isfile(path) and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} exists, and only an .html file is replaced. Name another file.")
    text = page(Path(run_dir))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"The report cannot be written to {path}: {error.strerror}. "
            "Name another file with --output."
        ) from error
    return path
