"""Writes a run's report, as one HTML file that needs no network. It only reads the run folder."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from evograft.core.calibration import MAX_DISAGREEMENTS
from evograft.core.errors import InputError
from evograft.core.merge import format_diff
from evograft.core.paths import user_path
from evograft.core.serialization import from_json_data
from evograft.core.text import format_count, one_line, truncate
from evograft.engine.inheritance import old_edit_rows
from evograft.engine.result import (
    Result,
    SavedRun,
    escape_controls,
    eval_correction_rows,
    format_caching,
    format_dollars,
    format_duration,
    format_rows,
    format_scores,
    format_stop_reason,
    goal_rows,
    is_audit,
    read_run,
    size_rows,
    verdict_caveats,
)
from evograft.engine.result_parts import (
    audit_rows,
    check_rows,
    comparison_rows,
    label_rows,
    slice_rows,
    tabulate_scores,
)
from evograft.methods.programs.openevolve import IslandArchiveState
from evograft.report import charts, history
from evograft.report.charts import Axis
from evograft.report.history import Excerpt, ProposalHistory, ProposalSummary, TaskComparer
from evograft.search.archive import Population
from evograft.storage.folder import open_journal
from evograft.storage.journal import Journal

__all__ = ["write_report"]

TEXT_CHARS = 600  # of any text for which a template names no other limit
COMPARED_EDITS = 24

_UNMEASURED = "There is no measured score yet. The best version so far is unconfirmed."
_VERDICTS = {
    "improved": ("Improved", "The result beat the start {}."),
    "no_worse": ("No worse", "The result was within the margin of the start {}."),
    "no_baseline": ("No baseline", "The run began with no program, so nothing was compared."),
    "worse": ("Worse", "The result did worse than the start {}."),
    "unclear": ("Unclear", "The result was not shown to be better than the start {}."),
    "unchanged": ("Unchanged", "No edit proved itself, so the start is the result."),
}

MAX_FILES, MAX_LINES, MAX_CHARS = 40, 3_000, 120_000  # the last two are shared among files
_KINDS = {"+": "added", "-": "removed", "@": "place"}
_HEADING = re.compile(r"\A(@ .*|--- a/.*\n\+\+\+ b/.*)\n")
_FILE_HEADER = re.compile(r"^--- a/(.*)\n\+\+\+ b/\1(?=\n@@)", re.MULTILINE)

MAX_ISLANDS, MAX_CELLS = 12, 400
SHADES = 5


def write_report(
    run_dir: str | os.PathLike[str], output: str | os.PathLike[str] | None = None
) -> Path:
    """Write the report of a finished, stopped or running run, and return its path.

    Args:
        run_dir: The run's folder.
        output: The file to write. The default is `report.html` in that folder.

    Example:
        path = write_report(result.run_dir)
    """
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


def render_page(run_dir: Path, live_version: str = "") -> str:
    """Return the report. With a `live_version`, it has a script that asks for later versions."""
    run = read_run(run_dir)
    with open_journal(run_dir) as journal, journal.parsing("a record that the report shows"):
        journal.execute("BEGIN")  # read one snapshot, since the run may be writing
        is_program = "held-out share" not in journal.fact("identity")
        spend = history.SpendCurve(journal, in_dollars=bool(run.usage.cost))
        of_search = _program_sections if is_program else _task_sections
        sections = _eval_sections(run) if run.is_eval else of_search(run, journal, spend)
        spans = history.read_spans(journal, run)
        identity, models = journal.fact("identity"), journal.fact("models") or {}
        created = datetime.fromtimestamp(journal.fact("created"), UTC)
    template = _environment().get_template("page.html")
    return template.render(
        sections,
        run=run,
        name=run_dir.resolve().name,
        is_program=is_program,
        has_keys=run.is_folder or len({*run.start, *run.best}) > 1,
        headline=replace(build_headline(run), **_eval_headline(run) if run.is_eval else {}),
        backtest=charts.plot_backtest(run.result),
        changes=diff_files(run.start, run.best),
        slots=charts.plot_slots(spans, run.limits.max_concurrency, is_program),
        identity=identity,
        models=sorted({model for used in models.values() for model in used}),
        created=created,
        now=datetime.now(UTC),
        style=_read_inline("style.css"),
        script=_read_inline("live.js"),
        live_version=live_version,
    )


def _read_inline(name: str) -> dict[str, str]:
    """Return a style's or a script's text, and the hash by which the page's policy allows it."""
    text = (files(__package__) / "templates" / name).read_text(encoding="utf-8")
    checksum = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    return {"text": Markup(text), "hash": checksum}


def _task_sections(run: SavedRun, journal: Journal, spend: history.SpendCurve) -> dict[str, Any]:
    proposals, rollouts = ProposalHistory(run), history.read_rollouts(journal)
    comparer, edits = TaskComparer(journal, rollouts), proposals.accepted()
    numbers = [edit.number for edit in edits]
    pooled = journal.fact("identity")["method"] == "default"  # the others try whole versions
    return {
        "proposals": proposals,
        "edits": edits,
        "size": [*_highlights(run.result)] if run.result else [],
        "progress": charts.plot_rewards(run, rollouts, spend),
        "sealed": run.result and comparer.compare_sealed(run.start, run.result.artifact),
        "pooled": pooled,
        "compared": (
            comparer.compare_edits(numbers, COMPARED_EDITS)
            if pooled
            else comparer.compare_versions(run, numbers[:COMPARED_EDITS])
        ),
        "bases": {number: origin.version for number, origin in comparer.origins.items()},
    }


def _highlights(result: Result) -> Iterator[tuple[str, str]]:
    yield from audit_rows(result.audit, MAX_DISAGREEMENTS)
    if not is_audit(result):
        yield from (*slice_rows(result.slices), *format_rows(result), *size_rows(result))
        yield from old_edit_rows(result.from_run, result.old_edits)


def _program_sections(run: SavedRun, journal: Journal, spend: history.SpendCurve) -> dict[str, Any]:
    proposals, first = ProposalHistory(run), history.read_first_evaluation(journal)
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
        "progress": charts.plot_scores(run, proposals, spend, measured),
        "tree": charts.plot_ancestry(proposals, lineage),
        "archive": summarize_archive(journal, proposals, sign),
    }


def _eval_sections(run: SavedRun) -> dict[str, Any]:
    if not (result := run.result):
        return {"table": [], "size": []}
    size = [*check_rows(result.scores, result.fail_under), *comparison_rows(result.scores)]
    size += eval_correction_rows(result)
    return {"table": tabulate_scores(result.scores), "size": size}


def _escape(value: Any, limit: int = TEXT_CHARS) -> Any:
    """Escape and truncate a text. Every text on the page passes through here."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return escape(truncate(escape_controls(value), limit))
    return value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=_escape,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        cut=_escape,
        counted=format_count,
        one_line=one_line,
        lines=split_diff,
        without_key=without_key,
        caching=format_caching,
        dollars=format_dollars,
        duration=format_duration,
        why_stopped=format_stop_reason,
        figure="{:.6g}".format,
        commas="{:,}".format,
    )
    return environment


@dataclass(frozen=True)
class Headline:
    """The verdict and scores that open the report. They come from the final evaluation alone.

    `interval` holds the positions of zero, the low end, the gain and the high end, in percent.
    """

    verdict: str
    title: str
    sentence: str
    scores: tuple[str, str] | None = None
    basis: str = ""
    gain: str = ""
    certainty: str = ""
    interval: tuple[float, ...] = ()


def build_headline(run: SavedRun) -> Headline:
    if (result := run.result) is None:
        title = "Still running" if run.state == "running" else "Stopped early"
        return Headline("unconfirmed", title, _UNMEASURED)
    if is_audit(result):
        return Headline("unchanged", "Audit", "The judge graded answers that had been labelled.")
    title, sentence = _VERDICTS[result.verdict]
    where = "on tasks that the search never saw"
    if result.sealed_part:
        where = "on data that the search never saw"
    elif result.sandbox:
        where = "when both were evaluated afresh"
    if result.measure == "agreement":
        title, where = f"{title}, in agreement", f"{where}. That is agreement, not accuracy"
    said = [sentence.format(where)] * (not result.no_verdict)
    said += [f"{each}." for each in verdict_caveats(result)]
    said += [f"{name} {scores}." for name, scores in label_rows(result.label_scores)]
    said += [f"{name}: {text}." for name, text in goal_rows(result)]
    found = Headline(result.verdict, title, " ".join(said))
    return _add_scores(found, result)


def _add_scores(found: Headline, result: Result) -> Headline:
    before, after = result.baseline_reward, result.final_reward
    if after is None:
        return found
    if final := result.final:
        way, form = "higher" if final.sign > 0 else "lower", "+.4g"
        times = format_count(result.fresh_evaluations, "fresh evaluation")
        basis = f"{final.objective}, {way} is better; {result.sealed_part or times}"
        found = replace(found, scores=format_scores(before, after), basis=basis)
    else:
        form = "+.3f"
        basis = f"mean {result.measure} on {format_count(result.sealed_tasks, 'sealed task')}"
        basis = "weighted " * result.weighted + basis
        found = replace(found, scores=(f"{before:.3f}", f"{after:.3f}"), basis=basis)
    if result.verdict == "unchanged":
        return replace(found, gain="None", certainty="the result is the start")
    if before is None or result.gain_interval is None:
        return found
    gain, (low, high) = after - before, result.gain_interval
    if low == high:
        return replace(found, gain=f"{gain:{form}}", certainty="no evaluation showed any noise")
    axis = Axis(min(0, low), max(0, high))
    return replace(
        found,
        gain=f"{gain:{form}}",
        certainty=f"95% interval {low:{form}} to {high:{form}}",
        interval=tuple(map(axis.at, (0, low, gain, high))),
    )


def _eval_headline(run: SavedRun) -> dict[str, Any]:
    """Return the fields of the `Headline` that differ from those of a search."""
    if not (result := run.result):
        return {"sentence": "There is no measured score yet."}
    rows = format_count(result.sealed_tasks, "row")
    found: dict[str, Any] = {"basis": f"{'weighted ' * result.weighted}mean reward on {rows}"}
    verdicts = (text for title, text in comparison_rows(result.scores) if title == "Verdict")
    if result.gain_interval:
        return found | {"sentence": next(verdicts).partition(": ")[2] + "."}
    first = result.scores[0]
    if first.interval:
        found["basis"] += "; 95% interval {:.3f} to {:.3f}".format(*first.interval)
    found["scores"] = None if result.final_reward is None else ("", f"{result.final_reward:.3f}")
    sentence = f"The score is that of {first.name}." if found["scores"] else "There is no score."
    return found | {"title": "Measured", "sentence": sentence, "gain": "", "certainty": ""}


class DiffLine(NamedTuple):
    kind: str
    text: str


class FileDiff(NamedTuple):
    key: str
    status: str
    added: int
    removed: int
    lines: list[DiffLine]


def diff_files(before: Mapping[str, str], after: Mapping[str, str]) -> Excerpt[FileDiff]:
    keys = [key for key in sorted({*before, *after}) if before.get(key) != after.get(key)]
    shown, share = [], min(len(keys), MAX_FILES)
    for key in keys[:share]:
        body = format_diff({"": before.get(key, "")}, {"": after.get(key, "")}).split("\n")[2:]
        status = "new" if key not in before else "deleted" if key not in after else ""
        added, removed = (sum(line.startswith(sign) for line in body) for sign in "+-")
        found = split_diff("\n".join(body), MAX_LINES // share, MAX_CHARS // share)
        shown.append(FileDiff(key, status, added, removed, found))
    return Excerpt(len(keys), shown)


def without_key(patch: str) -> str:
    """Remove the heading of a diff, for an artifact that has only one key."""
    return _HEADING.sub("", patch)


def split_diff(patch: str, most_lines: int, most_chars: int) -> list[DiffLine]:
    """Split a diff into lines to colour, cut to a size that a page can hold."""
    patch = _FILE_HEADER.sub(r"@ \1", patch)
    every, found = escape_controls(patch).split("\n") if patch else [], list[DiffLine]()
    for text in every[:most_lines]:
        if most_chars <= 0:
            break
        kind = _KINDS.get(text[:1], "same")
        spaced = f"{text[:1]} {text[1:]}" if text[:1] in ("+", "-", " ") else text
        found.append(DiffLine(kind, truncate(spaced, max(most_chars, 200))))
        most_chars -= len(text)
    if left := len(every) - len(found):
        found.append(DiffLine("place", f"[... {format_count(left, 'more line')} cut ...]"))
    return found


class GridCell(NamedTuple):
    x: int
    y: int
    shade: int
    number: int
    score: float


class IslandGrid(NamedTuple):
    programs: int
    filled: int
    cells: list[GridCell]


class IslandMap(NamedTuple):
    """Each island's grid over the first two features, with the best program of each cell."""

    features: list[str]
    width: int
    height: int
    islands: int
    grids: list[IslandGrid]


class ArchiveSummary(NamedTuple):
    """The programs that the search holds or, unless it is `current`, all that it ever admitted."""

    current: bool
    members: list[ProposalSummary]
    map: IslandMap | None = None


def summarize_archive(journal: Journal, proposals: ProposalHistory, sign: int) -> ArchiveSummary:
    saved = journal.fact("state")
    is_out_of_date = journal.query("SELECT 1 FROM turns LIMIT 1")
    if saved is None or is_out_of_date:
        kept = [each for each in proposals.all() if each.kind in ("kept", "committed")]
        return ArchiveSummary(False, sorted(kept, key=lambda each: -sign * (each.score or 0)))
    search = json.loads(json.loads(saved)["search"])
    population = from_json_data(Population, search["population"])
    state = json.loads(search["archive"])
    state = state.get("ring", state)
    ring = from_json_data(IslandArchiveState, state) if "scales" in state else None
    ranked = population.ranked(n for n in search["held"] if not population[n].evaluation.failure)
    members = [member for number in ranked if (member := proposals.get(number))]
    return ArchiveSummary(True, members, _map_islands(ring, population, ranked) if ring else None)


def _map_islands(ring: IslandArchiveState, population: Population, ranked: list[int]) -> IslandMap:
    places = {number: place for place, number in enumerate(ranked)}
    grids = []
    for island in ring.islands[:MAX_ISLANDS]:
        cells: dict[tuple[int, int], GridCell] = {}
        for number in population.ranked(island.grid.values()):
            x, y = [*(island.members[number] or []), 0, 0][:2]
            shade = SHADES - SHADES * places[number] // len(ranked)
            cells.setdefault(
                (x, y), GridCell(x, y, shade, number, population[number].evaluation.score)
            )
        grids.append(IslandGrid(len(island.members), len(cells), [*cells.values()][:MAX_CELLS]))
    every = [cell for grid in grids for cell in grid.cells]
    width = 1 + max((cell.x for cell in every), default=0)
    height = 1 + max((cell.y for cell in every), default=0)
    return IslandMap([*ring.scales.extremes], width, height, len(ring.islands), grids)
