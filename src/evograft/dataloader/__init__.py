"""Reads rows from files and from Hugging Face, and turns them into tasks."""

from evograft.dataloader.columns import infer_columns, tasks_from
from evograft.dataloader.files import read_rows, read_text
from evograft.dataloader.hub import hf_rows

__all__ = ["hf_rows", "infer_columns", "read_rows", "read_text", "tasks_from"]
