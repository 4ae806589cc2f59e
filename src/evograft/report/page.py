"""Gathers the report's sections, and fills in the templates."""

from __future__ import annotations

import base64
import hashlib
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from evograft.core.text import counted, one_line, trimmed
from evograft.engine import wording
from evograft.engine.stored import Stored, read_run
from evograft.ledger.folder import reading
from evograft.ledger.journal import Journal
from evograft.report import backtest, charts, diffs, trace
from evograft.report.archive import archive_of
from evograft.report.comparisons import Comparer
from evograft.report.headline import headline
from evograft.report.proposals import Proposals

TEXT_CHARS = 600  # of any text for which a template names no other limit
COMPARED_EDITS = 24


def page(run_dir: Path) -> str:
    run = read_run(run_dir)
    with reading(run_dir) as journal, journal.parsing("a record that the report shows"):
        journal.run("BEGIN")  # one view of a journal that may be growing
        is_program = "held-out share" not in journal.fact("identity")
        spend = trace.Spending(journal, in_dollars=bool(run.usage.cost))
        sections = (_program if is_program else _tasks)(run, journal, spend)
        slots = charts.slots(trace.spans(journal, run), run.limits.max_concurrency, is_program)
        identity, models = journal.fact("identity"), journal.fact("models") or {}
        created = datetime.fromtimestamp(journal.fact("created"), UTC)
    style = (files(__package__) / "templates/style.css").read_text(encoding="utf-8")
    template = _environment().get_template("page.html")
    return template.render(
        sections,
        run=run,
        name=run_dir.resolve().name,
        is_program=is_program,
        has_keys=run.is_folder or len({*run.start, *run.best}) > 1,
        headline=headline(run),
        backtest=backtest.of(run.result),
        changes=diffs.between(run.start, run.best),
        slots=slots,
        identity=identity,
        models=sorted({model for used in models.values() for model in used}),
        created=created,
        now=datetime.now(UTC),
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    )


def _tasks(run: Stored, journal: Journal, spend: trace.Spending) -> dict[str, Any]:
    proposals, attempts = Proposals(run), trace.attempts(journal)
    comparer, edits = Comparer(journal, attempts), proposals.accepted()
    numbers = [edit.number for edit in edits]
    pooled = journal.fact("identity")["method"] == "default"  # the others try whole versions
    return {
        "proposals": proposals,
        "edits": edits,
        "size": [*wording.size_rows(run.result)] if run.result else [],
        "progress": charts.rewards(run, attempts, spend),
        "sealed": run.result and comparer.sealed(run.start, run.result.artifact),
        "pooled": pooled,
        "compared": (
            comparer.edits(numbers, COMPARED_EDITS)
            if pooled
            else comparer.versions(run, numbers[:COMPARED_EDITS])
        ),
        "bases": {number: origin.version for number, origin in comparer.origins.items()},
    }


def _program(run: Stored, journal: Journal, spend: trace.Spending) -> dict[str, Any]:
    proposals, first = Proposals(run), trace.first_score(journal)
    final = run.result and run.result.final
    # An evaluator with a sealed part may measure another thing there than the search maximised.
    objective = (first if run.result and run.result.sealed_part else None) or final or first
    measured = bool(final and objective and final.objective == objective.objective)
    sign = objective.sign if objective else 1
    return {
        "proposals": proposals,
        "edits": (lineage := proposals.lineage()),
        "sign": sign,
        "objective": objective.objective if objective else "score",
        "progress": charts.scores(run, proposals, spend, measured),
        "tree": charts.tree(proposals, lineage),
        "archive": archive_of(journal, proposals, sign),
    }


def _shown(value: Any, limit: int = TEXT_CHARS) -> Any:
    """Every text on the page passes here, so none can be markup or of any length."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return escape(trimmed(wording.harmless(value), limit))
    return value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        cut=_shown,
        counted=counted,
        one_line=one_line,
        lines=diffs.lines,
        without_key=diffs.without_key,
        dollars=wording.dollars,
        duration=wording.duration,
        why_stopped=wording.why_stopped,
        figure="{:.6g}".format,
        commas="{:,}".format,
    )
    return environment
