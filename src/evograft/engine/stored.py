"""Reads a run from its folder, whether it has finished, has stopped or is still going."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from evograft.core.artifact import Artifact
from evograft.core.records import rebuild
from evograft.core.steps import Limits, latest_artifact
from evograft.engine.identity import FOLDER
from evograft.engine.labels import SuspectLabel, suspect_labels, with_row
from evograft.engine.result import Result
from evograft.ledger.calls import Calls, Usage
from evograft.ledger.folder import is_running, reading
from evograft.ledger.journal import Entry, Journal
from evograft.ledger.recovery import fault_in, find_loss, read_spend


@dataclass(frozen=True)
class Stored:
    run_dir: Path
    state: Literal["running", "finished", "stopped"]
    start: Artifact
    dev: Artifact
    history: list[Entry]
    usage: Usage
    limits: Limits
    result: Result | None  # the last one, which an unfinished extension leaves standing
    fault: str | None
    command: dict[str, Any] | None
    is_folder: bool  # the artifact's keys are the names of files
    suspect_labels: tuple[SuspectLabel, ...]

    @property
    def best(self) -> Artifact:
        """The result or, until there is one, `dev`, which nothing has confirmed."""
        return self.result.artifact if self.result else self.dev


def read_run(run_dir: Path) -> Stored:
    running = is_running(run_dir)  # first, so that a run that ends meanwhile is not called stopped
    spend = read_spend(run_dir)
    with reading(run_dir) as journal, journal.parsing("the run's summary"):
        journal.run("BEGIN")  # one view of a journal that may be growing
        result = None if journal.fact("result") is None else read_result(journal)
        start, history, finished = _start(journal), _history(journal), journal.fact("finished")
        seconds = (journal.fact("pace") or {}).get("seconds", 0.0)
        totals, fault = Calls(journal).totals(), journal.fact("fault") or fault_in(spend)
        if not running and (loss := find_loss(journal, spend)):
            totals, fault = loss.added_to(totals), loss.message
        return Stored(
            run_dir,
            "finished" if finished else "running" if running else "stopped",
            start,
            latest_artifact([each.decision for each in history], ("committed", "reverted"), start),
            history,
            result.usage if result and finished else totals.usage(seconds),
            rebuild(Limits, journal.fact("limits") or {}),
            result,
            fault,
            journal.fact("command"),
            bool(journal.fact("identity").get(FOLDER)),
            suspect_labels(journal, (entry.decision for entry in history)),
        )


def read_result(journal: Journal) -> Result:
    saved, start = journal.fact("result"), _start(journal)
    history = _history(journal)[: saved.pop("decisions")]
    found = {
        "start": start,
        "artifact": latest_artifact([each.decision for each in history], ("promoted",), start),
        "run_dir": journal.path.parent,
        "history": (),
    }
    decisions = tuple(entry.decision for entry in history)
    suspects = suspect_labels(journal, decisions)
    return replace(rebuild(Result, saved | found), history=decisions, suspect_labels=suspects)


def _history(journal: Journal) -> list[Entry]:
    rows = (journal.fact("split") or {}).get("unsealed", ())
    return [replace(entry, decision=with_row(entry.decision, rows)) for entry in journal.history()]


def _start(journal: Journal) -> Artifact:
    return Artifact(journal.fact("identity")["start"])
