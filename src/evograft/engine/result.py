"""The result of a run: its fields, how it is read from a run folder, and its summary."""

from __future__ import annotations

import html
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from evograft.core.artifact import (
    ADAPTER_KEY,
    INSTRUCTIONS_FILE,
    METHOD_KEY,
    ORIGINAL,
    Artifact,
    align,
)
from evograft.core.calibration import JudgeAudit
from evograft.core.errors import EvograftError, InputError
from evograft.core.evaluation import Evaluation
from evograft.core.merge import format_diff
from evograft.core.paths import user_path
from evograft.core.prompts import PromptLayout
from evograft.core.secrets import redact
from evograft.core.serialization import from_json_data
from evograft.core.stats import Verdict
from evograft.core.steps import SUSPECT_LABEL, Decision, RunLimits, latest_artifact
from evograft.core.task import Task
from evograft.core.text import format_count, one_line, truncate
from evograft.engine.balance import LabelScore, SliceScore
from evograft.engine.inheritance import OldEdit, describe_origin, old_edit_rows
from evograft.engine.result_parts import (
    EVAL,
    UNCHECKED,
    ChangedRow,
    Correction,
    EvalScore,
    MustPassReport,
    Saving,
    audit_rows,
    change_rows,
    check_rows,
    comparison_rows,
    describe_correction,
    label_rows,
    score_rows,
    slice_rows,
)
from evograft.engine.resume import START_IS_FOLDER
from evograft.storage.calls import CallLog, Usage, find_lost_records, read_fault, read_spend
from evograft.storage.folder import AdapterStore, copy_adapter, is_running, open_journal
from evograft.storage.journal import HistoryEntry, Journal

NOTEBOOK_CHARS = 10_000  # of any one text
AGENT_FILE = "agent.json"  # beside an adapter, holds a result that is not a text or a folder
ARCHIVED = "archived"  # is shown for the outcome `kept`, which reads as "in the result"
SHOWN_FRONT, SHOWN_LABELS, SHOWN_DISAGREEMENTS = 10, 3, 5
_VERDICTS = {
    "improved": "improved",
    "no_worse": "no worse than the start, within the margin",
    "unclear": "unclear: the interval includes no gain",
    "no_baseline": "no baseline: the run began with no program, so nothing was compared",
    "worse": "worse than the start",
    "unchanged": "unchanged: no edit proved itself, so the start is the result",
}
_STOP_REASONS = {
    "solved": "every task that was tried has full reward, so there is no failure to learn from",
    "exhausted": "the failures that remain got no edit that helps",
    "stalled": "the proposals were unusable or repeated themselves",
    "patience": "nothing improved for as long as `patience` allows",
    "target_reward": "the target was reached",
    "cannot_edit": "asked to write a file, the agent wrote none, so it cannot edit itself",
    "finished": "the method has run its course",
    "measured": "every row was asked",
    "minimal": "nothing more could be cut",
    "rounds": "the rounds are done",
    "iterations": "the iterations are done",
    "target_score": "the target was reached",
}
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class SuspectLabel:
    """A task whose gold answer the reflector believes to be wrong. Rows count from 1."""

    row: int
    prompt: str
    gold: str
    reason: str


@dataclass(frozen=True)
class Candidate:
    """A program on the Pareto front. `number` is that of its proposal in the history."""

    number: int
    rendered: Any
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class Result:
    """What a run found, how it scored on data that the search never saw, and what it spent.

    Attributes:
        rendered: The best artifact, as `run` receives it.
        baseline_reward, final_reward: The mean rewards of the start and the result on the same
            `sealed_tasks`, or None if none was measured. With skewed labels, they are means over
            the `label_scores`. For a program, they are its first objective, in its own units.
        gain_interval: The 95% interval of their difference.
        weighted: Whether the tasks had weights, which the scores and intervals then use.
        slices: The scores on the sealed tasks of each slice.
        scores, changed_rows, passed: An eval's score for each start with each model, the rows on
            which they differ, and whether they reach `fail_under`.
        no_verdict: Why the measured tasks could not have shown any gain, if that is so.
        notes: What a reader of these figures should know.
        measure: "agreement" if there is no gold. The rewards are then how often two samples agree.
        earlier_runs: How many other runs of the project were scored on any of the sealed tasks.
        audit: How the judge compares with the user's labels, if any were given.
        correction: The judge's own figures, if labels corrected the rewards, interval and verdict.
        forgetting: For each run that a learner continued from, its best score less its score now.
        request_tokens: The mean input tokens of a request on the sealed tasks, with the start and
            with the result, or None if the calls are unmetered.
        bare_format: The share of the sealed replies that were an answer and nothing else, right or
            wrong, with the start and with the result. None if the scorer reads no one answer.
        quoted_rows: How many rows' whole input the result quotes and the start did not.
        baseline, final: A program's means over its `fresh_evaluations` or, if the evaluator has a
            `sealed_part`, its scores on that.
        from_run, old_edits: The run that this one started from, and what became of its edits.
        must_pass, saving: How the result did on the must-pass cases, and what `minimize` saved.
        files: The names of further files in `run_dir`.

    Example:
        result = evolve(tasks, ...)
        if result.verdict == "improved":
            result.write_to("prompt.txt")
    """

    rendered: Any
    baseline_reward: float | None
    final_reward: float | None
    gain_interval: tuple[float, float] | None
    verdict: Verdict
    sealed_tasks: int
    usage: Usage
    stop_reason: str
    notes: tuple[str, ...]
    run_dir: Path
    start: Artifact = field(repr=False)
    artifact: Artifact = field(repr=False)
    history: tuple[Decision, ...] = field(repr=False)
    baseline: Evaluation | None = field(default=None, repr=False)
    final: Evaluation | None = field(default=None, repr=False)
    fresh_evaluations: int = field(default=0, repr=False)
    pareto_front: tuple[Candidate, ...] = field(default=(), repr=False)
    iterations: int | None = field(default=None, repr=False)
    sandbox: str | None = field(default=None, repr=False)
    sealed_part: str | None = field(default=None, repr=False)
    highlights: Mapping[str, str] = field(default_factory=dict, repr=False)
    files: tuple[str, ...] = field(default=(), repr=False)
    measure: Literal["reward", "agreement"] = field(default="reward", repr=False)
    forgetting: Mapping[str, float] = field(default_factory=dict, repr=False)
    request_tokens: tuple[int, int] | None = field(default=None, repr=False)
    quoted_rows: int = field(default=0, repr=False)
    suspect_labels: tuple[SuspectLabel, ...] = field(default=(), repr=False)
    layout: PromptLayout | None = field(default=None, repr=False)
    label_scores: tuple[LabelScore, ...] = field(default=(), repr=False)
    audit: JudgeAudit | None = field(default=None, repr=False)
    correction: Correction | None = field(default=None, repr=False)
    earlier_runs: int = field(default=0, repr=False)
    no_verdict: str | None = field(default=None, repr=False)
    bare_format: tuple[float, float] | None = field(default=None, repr=False)
    weighted: bool = field(default=False, repr=False)
    slices: tuple[SliceScore, ...] = field(default=(), repr=False)
    from_run: str | None = field(default=None, repr=False)
    old_edits: tuple[OldEdit, ...] = field(default=(), repr=False)
    scores: tuple[EvalScore, ...] = field(default=(), repr=False)
    changed_rows: tuple[ChangedRow, ...] = field(default=(), repr=False)
    fail_under: float | None = field(default=None, repr=False)
    passed: bool | None = field(default=None, repr=False)
    must_pass: MustPassReport | None = field(default=None, repr=False)
    saving: Saving | None = field(default=None, repr=False)

    @property
    def adapter(self) -> Path | None:
        """The PEFT folder of the weights that were learned, if any were."""
        return AdapterStore(self.run_dir).of(self.artifact)

    @property
    def metrics(self) -> dict[str, float]:
        """All the result's metrics, private ones included."""
        return dict(self.final.metrics) if self.final else {}

    @property
    def artifacts(self) -> dict[str, str | bytes]:
        """What the evaluator attached to its last evaluation of the result."""
        return self.final.artifacts if self.final else {}

    def outcomes(self) -> dict[str, int]:
        """Count the proposals by their outcome, such as `committed` or `no_gain`."""
        return count_outcomes(self.history)

    def write_to(self, path: str | os.PathLike[str]) -> Path:
        """Write `rendered` to a file: a text as it is, a folder as one, and the rest as JSON.

        With an adapter, both go into one folder. A result that was measured as a chat of several
        turns is written as that chat, in JSON.
        """
        target = user_path(path)
        if self.adapter:
            write_with_adapter(self.rendered, self.adapter, target)
            return target
        content = self.layout.messages if self.layout and self.layout.has_turns else self.rendered
        if hasattr(content, "write_to"):
            content.write_to(target)
            return target
        target.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else as_json(content)
        target.write_text(text, encoding="utf-8", newline="")
        return target

    def _repr_html_(self) -> str:
        """Return the summary and the diff, for a notebook."""

        def shown(text: str) -> str:
            return html.escape(truncate(escape_controls(text), NOTEBOOK_CHARS))

        # The classes keep a notebook from typesetting what lies between two dollar signs.
        opening, left = '<div class="tex2jax_ignore mathjax_ignore">', 'style="text-align:left"'
        rows = "".join(
            f"<tr><th {left}>{name}</th><td {left}>{shown(value)}</td></tr>"
            for name, value in [*summary_rows(self), ("Run", str(self.run_dir))]
        )
        patch = shown(format_diff(self.start, self.artifact))
        diff = f'<pre style="white-space:pre-wrap">{patch}</pre>' if patch else ""
        return f"{opening}<table>{rows}</table>{diff}</div>"


def count_outcomes(history: Iterable[Decision]) -> dict[str, int]:
    """Count the proposals by the reason of their latest decision, most common first."""
    latest = {decision.edit: decision.reason for decision in history if decision.edit is not None}
    return dict(Counter(latest.values()).most_common())


def as_json(rendered: Any) -> str:
    return json.dumps(rendered, indent=2, ensure_ascii=False) + "\n"


def write_with_adapter(rendered: Any, adapter: Path, target: Path) -> None:
    """Write a PEFT folder that also holds the instructions that the adapter was trained with."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} is not an empty folder. Name a new one for the adapter.")
    try:
        target.mkdir(parents=True, exist_ok=True)
        if hasattr(rendered, "write_to"):
            rendered.write_to(target)
        elif isinstance(rendered, str):
            (target / INSTRUCTIONS_FILE).write_text(rendered, encoding="utf-8", newline="")
        else:
            (target / AGENT_FILE).write_text(as_json(rendered), encoding="utf-8")
        copy_adapter(adapter, target)
    except OSError as error:
        where = error.filename or target
        raise EvograftError(f"The adapter was not written. {where}: {error.strerror}.") from error


@dataclass(frozen=True)
class SavedRun:
    """A finished, stopped or running run, as read from its folder.

    `dev` is the artifact with all accepted edits, and `fault` is why the run stopped early.
    """

    run_dir: Path
    state: Literal["running", "finished", "stopped"]
    start: Artifact
    dev: Artifact
    history: list[HistoryEntry]
    usage: Usage
    limits: RunLimits
    result: Result | None  # the latest one, which stays valid during an unfinished extension
    fault: str | None
    command: dict[str, Any] | None
    is_folder: bool  # the artifact's keys are the names of files
    suspect_labels: tuple[SuspectLabel, ...]
    is_eval: bool = False

    @property
    def best(self) -> Artifact:
        """The result or, until there is one, the unconfirmed `dev`."""
        return self.result.artifact if self.result else self.dev

    def _aligned(self) -> SavedRun:
        """Return a repository's run as that of a folder of the files that its commits change."""
        if ORIGINAL not in self.start:
            return self
        found = (entry.decision.artifact for entry in self.history)
        versions = [self.start, *(each for each in found if each is not None)]
        whole = dict(zip(versions, map(Artifact, align(*versions)), strict=True))

        def convert(decision: Decision) -> Decision:
            return replace(decision, artifact=decision.artifact and whole[decision.artifact])

        history = [replace(entry, decision=convert(entry.decision)) for entry in self.history]
        start, result = whole[self.start], self.result
        if result:
            decisions = tuple(map(convert, result.history))
            result = replace(
                result, start=start, artifact=whole[result.artifact], history=decisions
            )
        return replace(self, start=start, dev=whole[self.dev], history=history, result=result)


def read_run(run_dir: Path) -> SavedRun:
    running = is_running(run_dir)  # first, so that a run that ends meanwhile is not called stopped
    spend = read_spend(run_dir)
    with open_journal(run_dir) as journal, journal.parsing("the run's summary"):
        journal.execute("BEGIN")  # read one snapshot, since the run may be writing
        result = None if journal.fact("result") is None else read_result(journal)
        start, history = _read_start(journal), _read_history(journal)
        decisions, finished = [entry.decision for entry in history], journal.fact("finished")
        seconds = (journal.fact("pace") or {}).get("seconds", 0.0)
        calls, fault = CallLog(journal), journal.fact("fault") or read_fault(spend)
        if not running and (lost := find_lost_records(journal, calls, spend)):
            calls.count_lost_records(lost)
            fault = lost.message
        return SavedRun(
            run_dir,
            "finished" if finished else "running" if running else "stopped",
            start,
            latest_artifact(decisions, ("committed", "reverted"), start),
            history,
            result.usage if result and finished else calls.usage(seconds),
            from_json_data(RunLimits, journal.fact("limits") or {}),
            result,
            fault,
            journal.fact("command"),
            bool(journal.fact("identity").get(START_IS_FOLDER)),
            _find_suspect_labels(journal, decisions),
            is_eval=journal.fact("identity").get("method") == EVAL,
        )._aligned()


def read_result(journal: Journal, corrected: bool = True) -> Result:
    saved, start = journal.fact("result"), _read_start(journal)
    saved |= (corrected and journal.fact("corrected")) or {}
    history = tuple(entry.decision for entry in _read_history(journal)[: saved.pop("decisions")])
    against = Artifact(journal.fact("identity").get("against") or start)  # an eval's other version
    artifact = latest_artifact(history, ("promoted",), against)
    saved |= {"start": start, "artifact": artifact, "run_dir": journal.path.parent, "history": ()}
    saved |= describe_origin(journal, history, artifact)
    suspects = _find_suspect_labels(journal, history)
    return replace(from_json_data(Result, saved), history=history, suspect_labels=suspects)


def _read_history(journal: Journal) -> list[HistoryEntry]:
    rows = (journal.fact("split") or {}).get("unsealed", ())
    return [
        replace(entry, decision=tag_with_row(entry.decision, rows)) for entry in journal.history()
    ]


def _read_start(journal: Journal) -> Artifact:
    return Artifact(journal.fact("identity")["start"])


def tag_with_row(decision: Decision, rows: Sequence[int]) -> Decision:
    """Add the tag `row` to a suspect label. `rows` are the rows of the unsealed tasks."""
    task = decision.tags.get("task", "")
    if decision.reason != SUSPECT_LABEL or not task.isdecimal() or int(task) >= len(rows):
        return decision
    return replace(decision, tags={**decision.tags, "row": str(rows[int(task)])})


def _find_suspect_labels(journal: Journal, history: Iterable[Decision]) -> tuple[SuspectLabel, ...]:
    """Return one for each row, in the order of the rows, with the latest reason."""
    reasons = {
        int(each.tags["row"]): each.evidence or each.summary
        for each in history
        if each.reason == SUSPECT_LABEL and "row" in each.tags
    }
    tasks = {row: Task(**journal.task(row)) for row in sorted(reasons)}
    return tuple(SuspectLabel(row, t.prompt, t.gold_text, reasons[row]) for row, t in tasks.items())


def escape_controls(text: str) -> str:
    """Redact a text, and escape the characters that control a terminal or reorder text."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], redact(text).replace("\r\n", "\n"))


def format_usage(usage: Usage) -> str:
    tokens = "tokens unknown" if usage.tokens is None else format_count(usage.tokens, "token")
    cost = "cost unknown" if usage.cost is None else format_dollars(usage.cost)
    evaluations = f"{format_count(usage.evaluations, 'evaluation')}, " if usage.evaluations else ""
    time = format_duration(usage.seconds)
    return f"{format_count(usage.calls, 'call')}, {tokens}, {cost}, {evaluations}{time}"


def format_caching(usage: Usage) -> str:
    """Describe what providers' prompt caches did, or return nothing if they were not used."""
    if not (usage.cached_tokens or usage.saved):
        return ""
    read = f"{format_count(usage.cached_tokens, 'token')} read from the cache"
    if not usage.saved:
        return read
    if usage.saved < 0:
        return f"{read}; writing to it added {format_dollars(-usage.saved)}"
    uncached = (usage.cost or 0) + usage.saved
    return f"{read}, which saved {format_dollars(usage.saved)} of {format_dollars(uncached)}"


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.1f} s"


def format_dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 0.1 or not cost else f"${cost:.4f}"


def format_outcomes(outcomes: dict[str, int]) -> str:
    shown = {ARCHIVED if name == "kept" else name: n for name, n in outcomes.items()}
    return ", ".join(f"{n} {name.replace('_', ' ')}" for name, n in shown.items()) or "none"


def format_stop_reason(reason: str) -> str:
    return _STOP_REASONS.get(reason, f"{reason} is spent")


def format_scores(before: float | None, after: float) -> tuple[str, str]:
    """Format two scores, with as many digits as it takes to show that they differ."""
    if before is None:
        return "none", f"{after:.6g}"
    digits = next((n for n in range(6, 18) if f"{before:.{n}g}" != f"{after:.{n}g}"), 6)
    return f"{before:.{digits}g}", f"{after:.{digits}g}"


def is_audit(result: Result) -> bool:
    """Return whether a run only compared a judge with labels, so that it has no verdict."""
    return result.audit is not None and not result.start and result.baseline_reward is None


def refuse_audit(run: SavedRun) -> None:
    if run.result and is_audit(run.result):
        raise InputError(
            f"{run.run_dir} is an audit of a judge, which holds no prompt. Name a run of `evolve`."
        )


def summary_rows(result: Result) -> list[tuple[str, str]]:
    """Return the summary that a terminal or a notebook shows, as titles with their texts."""
    notes = [("Note", note) for note in result.notes]
    files = [("File", str(result.run_dir / name)) for name in result.files]
    spend = "Spend", format_usage(result.usage)
    if is_audit(result):
        return [*audit_rows(result.audit, SHOWN_DISAGREEMENTS), spend, *notes]
    if result.scores:
        checks = check_rows(result.scores, result.fail_under)
        return [*_eval_rows(result), *files, spend, *notes, *checks]
    verdict = _VERDICTS[result.verdict]
    is_doubted = result.no_verdict or (result.final and result.final.doubts)
    includes_zero = result.gain_interval and result.gain_interval[0] <= 0 <= result.gain_interval[1]
    has_other_cause = is_doubted or result.saving or not includes_zero
    is_unchecked = result.must_pass and result.must_pass.unchecked
    if is_unchecked or (result.verdict == "unclear" and has_other_cause):
        verdict = result.verdict  # the caveats or the notes give the cause
    if result.measure == "agreement":
        verdict += ", in agreement. Accuracy is unknown"
    return [
        ("Verdict", ". ".join([verdict, *verdict_caveats(result)])),
        *(_program_rows(result) if result.sandbox else _task_rows(result)),
        *old_edit_rows(result.from_run, result.old_edits),
        *([("Adapter", str(result.adapter))] if result.adapter else []),
        *files,
        spend,
        *([("Cache", caching)] if (caching := format_caching(result.usage)) else []),
        ("Proposals", format_outcomes(result.outcomes())),
        ("Stopped", format_stop_reason(result.stop_reason)),
        *notes,
    ]


def _eval_rows(result: Result) -> Iterator[tuple[str, str]]:
    yield from score_rows(result.scores)
    if result.weighted or result.label_scores:
        yield "", "Rows count by their weights." if result.weighted else "Labels count equally."
    yield from comparison_rows(result.scores)
    yield from eval_correction_rows(result)
    yield from change_rows(result.changed_rows)


def eval_correction_rows(result: Result) -> Iterator[tuple[str, str]]:
    if result.correction:
        rest = "The rows that changed, the slices and any check are the judge's own"
        yield "Labels", ". ".join([*describe_correction(result.correction, result.run_dir), rest])
        yield from audit_rows(result.audit)


def _task_rows(result: Result) -> Iterator[tuple[str, str]]:
    before, after, interval = result.baseline_reward, result.final_reward, result.gain_interval
    if before is not None and after is not None and interval is not None:
        title = "Agreement" if result.measure == "agreement" else "Score"
        sealed = format_count(result.sealed_tasks, "sealed task")
        if result.label_scores:
            sealed += ", with equal weight for each label"
        sealed += ", weighted" * result.weighted
        yield title, f"{before:.3f} -> {after:.3f} on {sealed}"
        if result.verdict != "unchanged":
            span = f"95% interval {interval[0]:+.3f} to {interval[1]:+.3f}"
            yield "Gain", f"{after - before:+.3f} ({span})"
        yield from label_rows(result.label_scores)
        yield from slice_rows(result.slices)
    yield from audit_rows(result.audit)
    yield from goal_rows(result)
    yield from format_rows(result)
    yield from size_rows(result)
    yield from _suspect_label_rows(result)


def verdict_caveats(result: Result) -> Iterator[str]:
    """Yield sentences, with no full stop, that must accompany the verdict wherever it is shown."""
    if result.no_verdict:
        yield f"There is no verdict: {result.no_verdict}"
    elif result.saving and result.verdict == "unclear" and result.gain_interval:
        yield result.saving.explain_doubt(result.gain_interval[0])
    yield from (each.removesuffix(".") for each in (result.final.doubts if result.final else ()))
    if result.correction:
        yield from describe_correction(result.correction, result.run_dir)
        if result.slices or result.label_scores:
            yield "The scores of each slice and each gold label are the judge's own"
    if result.must_pass and result.must_pass.unchecked:
        yield UNCHECKED
    if result.earlier_runs and (result.gain_interval or result.sealed_part):
        runs = format_count(result.earlier_runs, "earlier run")
        yield f"The seal is reused: {runs} had a score on it, and the best of several is optimistic"


def goal_rows(result: Result) -> Iterator[tuple[str, str]]:
    if result.saving and result.verdict != "unchanged":
        yield "Saving", result.saving.describe()
        yield "Margin", f"a loss under {result.saving.margin:g} counts as no worse"
    if result.must_pass:
        yield "Must pass", ". ".join(result.must_pass.describe())


def format_rows(result: Result) -> Iterator[tuple[str, str]]:
    if result.bare_format:
        before, after = result.bare_format
        yield "Format", f"{before:.0%} -> {after:.0%} of the replies were the bare answer"


def size_rows(result: Result) -> Iterator[tuple[str, str]]:
    """Yield what a result on tasks adds to each request, and how many of the rows it quotes."""
    if result.request_tokens:
        before, after = result.request_tokens
        yield "Size", f"{before:,} -> {after:,} input tokens per request"
    else:
        before, after = (
            sum(len(text) for key, text in side.items() if key not in (METHOD_KEY, ADAPTER_KEY))
            for side in (result.start, result.artifact)
        )
        yield "Size", f"{before:,} -> {after:,} characters"
    if result.quoted_rows:
        yield "Quotes", f"{format_count(result.quoted_rows, 'row')} of your data, word for word"


def _suspect_label_rows(result: Result) -> Iterator[tuple[str, str]]:
    if not (suspects := result.suspect_labels):
        return
    doubted = f"The reflector doubts the gold of {format_count(len(suspects), 'row')}."
    yield "Labels", f"{doubted} The sealed score still uses the labels as given."
    for each in suspects[:SHOWN_LABELS]:
        row = f"{one_line(each.prompt, 60)!r} has the gold {one_line(each.gold, 40)!r}"
        yield f"Row {each.row}", f"{row}: {one_line(each.reason, 160)}"
    if len(suspects) > SHOWN_LABELS:
        yield "Labels", f"and {len(suspects) - SHOWN_LABELS:,} more, in the report and in --json"


def _program_rows(result: Result) -> Iterator[tuple[str, str]]:
    if final := result.final:
        before, after = format_scores(result.baseline_reward, final.score)
        way = "higher" if final.sign > 0 else "lower"
        times = "" if result.fresh_evaluations == 1 else f", mean of {result.fresh_evaluations}"
        scores = f"{final.objective} {before} -> {after}"
        basis = f"on {result.sealed_part}" if result.sealed_part else f"evaluated afresh{times}"
        yield "Score", f"{scores} ({way} is better; {basis})"
        low, high = result.gain_interval or (0, 0)
        has_own_interval = final.objective == "speedup" and "Speed" in result.highlights
        if low < high and not has_own_interval:
            yield "Change", f"95% interval {low:+.4g} to {high:+.4g}"
        yield from result.highlights.items()
        others = {k: v for k, v in final.metrics.items() if k != final.objective}
        if others and not result.highlights:
            yield "Metrics", one_line(_format_metrics(others), 300)
        for candidate in result.pareto_front[:SHOWN_FRONT]:
            objectives = {k: v for k, v in candidate.metrics.items() if k in final.objectives}
            yield "Front", f"#{candidate.number}: {_format_metrics(objectives)}"
        if len(result.pareto_front) > SHOWN_FRONT:
            yield "Front", f"and {len(result.pareto_front) - SHOWN_FRONT} more, in --json"
    yield "Sandbox", str(result.sandbox)


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.6g}" for name, value in metrics.items())
