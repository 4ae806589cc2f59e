"""What makes a run the run that it is. If any of it changed, the old evidence would be false."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from evograft.core.artifact import digest
from evograft.core.chat import Endpoint
from evograft.core.errors import EvograftError, InputError
from evograft.core.records import dumps
from evograft.core.secrets import redact
from evograft.core.task import Task
from evograft.core.text import one_line
from evograft.ledger.folder import reading
from evograft.ledger.journal import Journal

FOLDER = "a folder as the start"
_FIX = "Put it back to resume, or start a new run folder."


def establish(journal: Journal, tasks: Sequence[Task], identity: Mapping[str, Any]) -> None:
    """Record a new run's identity, or refuse by name what differs from an old one's."""
    digests = [digest(_as_text(vars(task))) for task in tasks]
    if not journal.format:
        rows = map(_row, tasks)
        journal.create(zip(digests, rows, strict=True), identity=identity, created=time.time())
        return
    where = f"The run in {journal.path.parent}"
    recorded = journal.fact("identity")
    for name, value in json.loads(redact(dumps(identity))).items():
        if (old := recorded.get(name)) != value:
            applied = " After `evograft apply`, use `evograft resume`." * (name == "start")
            raise InputError(
                f"{where} had {name} {_shown(old)}, but now has {_shown(value)}. {_FIX}{applied}"
            )
    old_digests = journal.task_digests()
    if len(old_digests) != len(digests):
        raise InputError(f"{where} had {len(old_digests):,} tasks, not {len(digests):,}. {_FIX}")
    for number, (task, old, new) in enumerate(zip(tasks, old_digests, digests, strict=True), 1):
        if old != new:
            was, now = json.loads(journal.task(number)), json.loads(redact(_row(task)))
            changes = [
                f"its {name} was {_shown(was[name])}, and is now {_shown(now[name])}"
                for name in was
                if was[name] != now[name]
            ]
            change = [*changes, "its group or another column has changed"][0]
            raise InputError(f"{where} had another task {number}: {change}. {_FIX}")


def recorded_identity(run_dir: Path) -> Mapping[str, Any]:
    """Empty for a new run, and for a folder that the run itself will find fault with."""
    with suppress(EvograftError), reading(run_dir) as journal:
        return journal.fact("identity") or {}
    return {}


def note_changes(journal: Journal, circumstances: Mapping[str, str]) -> list[str]:
    """What may bear on scores, but is too often harmless to refuse a resume for."""
    old = journal.fact("circumstances") or {}
    changed = [name for name, value in old.items() if circumstances.get(name) != value]
    ever = sorted({*changed, *(journal.fact("changed") or ())})
    journal.note(circumstances=circumstances, changed=ever)
    return changed


def model_label(endpoint: Endpoint) -> str:
    warmth = "" if endpoint.temperature is None else f" at temperature {endpoint.temperature:g}"
    return endpoint.name + warmth


def refuse_another_model(used: Mapping[str, list[str]], purpose: str, endpoint: Endpoint) -> None:
    """Scores from one model say nothing about another, so a resume may not swap it."""
    if (known := used.get(purpose)) and (model := model_label(endpoint)) not in known:
        raise InputError(
            f"This run's `{purpose}` used the model {known[0]}, and now uses {model}. "
            "Go back to that model, or start a new run folder."
        )


def _row(task: Task) -> str:
    return _as_text({"prompt": task.prompt, "gold": task.gold})


def _as_text(fields: Mapping[str, Any]) -> str:
    def other(value: Any) -> Any:
        """An object with no text of its own prints its address, which differs every time."""
        if isinstance(value, Mapping):
            return dict(value)
        return type(value).__name__ if " at 0x" in str(value) else str(value)

    return json.dumps(fields, default=other)


def _shown(value: Any) -> str:
    return one_line(repr(value), 100)
