"""What a person tells a run while it goes: a text file in its folder, which every prompt shows."""

from __future__ import annotations

import fcntl
import os
from pathlib import Path

from evograft.core.errors import InputError
from evograft.core.paths import user_path
from evograft.core.text import trimmed
from evograft.ledger.folder import ADVICE, put_file, reading

MAX_CHARS = 20_000


def read_advice(run_dir: Path) -> str:
    try:
        text = (run_dir / ADVICE).read_text(encoding="utf-8-sig", errors="replace")
    except FileNotFoundError:
        return ""
    return trimmed(text.strip(), MAX_CHARS)


def advise(run_dir: str | os.PathLike[str], text: str, *, replace: bool = False) -> str:
    """Add advice to the run of a program, for all its later prompts. Returns all that stands."""
    folder = user_path(run_dir)
    with reading(folder) as journal:
        if journal.rows("SELECT 1 FROM tasks LIMIT 1"):
            raise InputError(f"{folder} is a run on tasks. Only a program's run takes advice.")
    turn = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(turn, fcntl.LOCK_EX)  # two people may advise at once
        whole = f"{'' if replace else read_advice(folder)}\n\n{text}".strip()
        if len(whole) > MAX_CHARS:
            raise InputError(
                f"The advice would have {len(whole):,} characters, past the limit of "
                f"{MAX_CHARS:,}. Shorten it, or put it in place of the old with --replace."
            )
        put_file(folder / ADVICE, f"{whole}\n")
    finally:
        os.close(turn)
    return whole
