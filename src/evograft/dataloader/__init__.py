"""Reads rows from files and from Hugging Face, and turns them into tasks."""

from typing import TYPE_CHECKING

from evograft.core import lazy_exports

if TYPE_CHECKING:
    from evograft.dataloader.columns import infer_columns, tasks_from
    from evograft.dataloader.files import read_rows, read_text
    from evograft.dataloader.hub import hf_rows
else:
    __getattr__ = lazy_exports(
        __name__,
        hf_rows="hub",
        infer_columns="columns",
        read_rows="files",
        read_text="files",
        tasks_from="columns",
    )

__all__ = ["hf_rows", "infer_columns", "read_rows", "read_text", "tasks_from"]
