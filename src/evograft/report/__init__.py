"""The HTML report. It only reads a run folder."""

from __future__ import annotations

import os
from pathlib import Path

from evograft.core.errors import InputError
from evograft.core.paths import user_path
from evograft.report.page import render_page

__all__ = ["write_report"]


def write_report(
    run_dir: str | os.PathLike[str], output: str | os.PathLike[str] | None = None
) -> Path:
    """Write the report of a finished, stopped or running run, and return its path."""
    folder = user_path(run_dir)
    path = folder / "report.html" if output is None else user_path(output)
    if output is None and folder.is_dir() and not os.access(folder, os.W_OK):
        path = Path(f"{folder.resolve().name}-report.html")
    if os.path.isfile(path) and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} exists, and only an .html file is replaced. Name another file.")
    text = render_page(folder)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"The report cannot be written to {path}: {error.strerror}. "
            "Name another file with --output."
        ) from error
    return path
