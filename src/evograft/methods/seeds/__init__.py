"""Files that methods hand out. They are read as text, and run only in the sandbox."""

from pathlib import Path


def seed(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")
