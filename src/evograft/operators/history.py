"""Writes what a run has tried as files for an agent, with nothing that is sealed or private."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from evograft.core.artifact import Artifact
from evograft.core.merge import format_diff
from evograft.core.steps import EVALUATE, MEASURE, Decision, Step, StepOutcome
from evograft.core.task import Task
from evograft.core.text import one_line, truncate
from evograft.operators.reflect import format_case
from evograft.storage.folder import open_journal
from evograft.storage.journal import Journal

MAX_ATTEMPTS, MAX_ROLLOUTS = 200, 500  # the latest ones
FILE_CHARS = 100_000

Files = dict[str, str]


def read_program_history(run_dir: Path) -> Files:
    """Return an index, and for each attempt its diff, its result and its author's transcript."""
    with open_journal(run_dir) as journal:
        files, latest = _read_attempts(journal)
        rows, results = [], {}
        for _, step, outcome in _read_steps(journal, EVALUATE, 4 * MAX_ATTEMPTS):
            if found := outcome.evaluation:
                texts = {k: v for k, v in found.texts.items() if k not in found.private}
                parts = [found.format_public_metrics(), found.error, found.feedback]
                parts += (f"# {name}\n{text}" for name, text in texts.items())
                files[f"attempts/{step.note['n']}/result.txt"] = "\n\n".join(filter(None, parts))
                results[step.note["n"]] = found.failure or found.format_public_metrics()
    for number, each in latest.items():
        result, summary = results.get(number, ""), one_line(each.summary, 200)
        rows.append(f"{number} | {each.parent} | {each.reason} | {result} | {summary}")
    index = [
        "attempt | parent | outcome | result | change",
        f"0 | | | {results.get(0)} | the start",
    ]
    return _bounded(files | {"index.md": "\n".join([*index, *rows])})


def read_task_history(run_dir: Path, tasks: Sequence[Task], current: Artifact) -> Files:
    """Return an index, each edit with its evidence, and the latest rollouts with their versions."""
    with open_journal(run_dir) as journal:
        files, latest = _read_attempts(journal)
        for number, step, outcome in _read_steps(journal, MEASURE, MAX_ROLLOUTS):
            if (version := f"versions/{step.artifact.id}.diff") not in files:
                files[version] = format_diff(current, step.artifact) or "It is the current version."
            for each in (each for each in outcome.rollouts if each.status != "lost"):
                name = f"rollouts/task-{each.task}-step-{number}-reward-{each.reward:.2g}.txt"
                case = format_case(tasks[each.task], each, limit=FILE_CHARS)
                files[name] = f"Version: {version}\n{case}"
    rows = ["attempt | outcome | change"]
    for number, decision in latest.items():
        files[f"attempts/{number}/result.txt"] = decision.evidence
        rows.append(f"{number} | {decision.reason} | {one_line(decision.summary, 200)}")
    return _bounded(files | {"index.md": "\n".join(rows)})


def _read_attempts(journal: Journal) -> tuple[Files, dict[int, Decision]]:
    """Return the diff and the transcript of each recent attempt, and its latest decision."""
    history = [entry.decision for entry in journal.history() if entry.decision.edit is not None]
    latest = dict(sorted({each.edit or 0: each for each in history}.items())[-MAX_ATTEMPTS:])
    files = {
        f"attempts/{e.edit}/change.diff": e.patch for e in history if e.edit in latest and e.patch
    }
    for edit, trace in journal.query(
        """SELECT json_extract(decision, '$.edit'), json_extract(outcome, '$.trace')
        FROM decisions JOIN steps ON steps.id = decisions.step
        WHERE json_extract(outcome, '$.trace') IS NOT NULL"""
    ):
        if edit in latest:
            files.setdefault(f"attempts/{edit}/transcript.txt", trace)
    return files, latest


def _read_steps(
    journal: Journal, operator: str, most: int
) -> Iterator[tuple[int, Step, StepOutcome]]:
    sql = """SELECT id FROM steps WHERE json_extract(step, '$.operator') = ? AND outcome IS NOT NULL
        ORDER BY id DESC LIMIT ?"""
    for (number,) in reversed(journal.query(sql, operator, most)):
        step, outcome = journal.step(number)
        if outcome:
            yield number, step, outcome


def _bounded(files: Files) -> Files:
    return {name: truncate(text, FILE_CHARS) for name, text in files.items() if text}
