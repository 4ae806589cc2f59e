"""OpenEvolve's output folder: `best/`, and our run folders beside it."""

from __future__ import annotations

import json
import shutil
import time
from pathlib import Path

from evograft.core.errors import EvograftError
from evograft.core.evaluation import MEAN
from evograft.engine.result import Result
from evograft.engine.stored import Stored, read_run
from evograft.integrations.openevolve.config import Config
from evograft.ledger.folder import JOURNAL, new_run_dir
from evograft.operators.write import language_of
from evograft.search.population.members import GRAFT, START

DEFAULT = "openevolve_output"


def beside(start: Path) -> Path:
    return start.parent / DEFAULT


def new_run_in(output: Path) -> Path:
    return output / f"run-{new_run_dir().name}"


def run_in(checkpoint: Path) -> Path:
    """An output folder stands for its latest run."""
    journals = checkpoint.glob(f"run-*/{JOURNAL}")
    latest = max(journals, key=lambda journal: journal.stat().st_mtime_ns, default=None)
    return latest.parent if latest else checkpoint


def iterations_of(run: Stored) -> int:
    decisions = (entry.decision for entry in run.history)
    return len({d.edit for d in decisions if d.edit is not None and d.author != GRAFT})


def write_best(output: Path, config: Config | None, result: Result) -> None:
    history = read_run(result.run_dir).history
    born = {e.decision.edit: e for e in history if e.decision.kind == "proposed"}
    wins = [decision for decision in result.history if decision.kind == "committed"]
    line = [wins[-1].edit or START if wins else START]
    while line[-1] != START:
        line.append(born[line[-1]].decision.parent or START)
    name = next(iter(result.start))
    said = {**result.final.remarks, **result.metrics} if result.final else {}
    info = {
        "id": str(line[0]),
        "generation": len(line) - 1,
        "iteration": line[0],
        "timestamp": born.get(line[0], history[0]).time if history else time.time(),
        "parent_id": str(line[1]) if line[1:] else None,
        "metrics": {name: value for name, value in said.items() if name != MEAN},
        "language": (config and config.get("language", kind=str)) or language_of(name),
        "saved_at": time.time(),
    }
    best = output / "best"
    try:
        if isinstance(result.rendered, str):
            result.write_to(best / f"best_program{Path(name).suffix}")
        else:
            shutil.rmtree(best / "best_program", ignore_errors=True)
            result.write_to(best / "best_program")
        (best / "best_program_info.json").write_text(json.dumps(info, indent=2) + "\n")
    except OSError as error:
        raise EvograftError(
            f"{best} could not be written: {error.strerror}. The result is in {result.run_dir}."
        ) from error
