"""A run's settings and figures as flat names and values, for the exports. It holds no task."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePath
from statistics import fmean
from typing import Any, NamedTuple

from evograft.core.artifact import digest
from evograft.engine.result import Result, SavedRun, is_audit, verdict_caveats
from evograft.report.history import read_rollouts
from evograft.storage.calls import BILLED
from evograft.storage.journal import Journal

ROLLOUTS_PER_POINT, CALLS_PER_POINT = 20, 10
# Commands, addresses and providers' settings are left out, since a key may be typed into them.
_SETTINGS = "method", "scorer", "seed", "held-out share"


class MetricPoint(NamedTuple):
    """A metric's value once `calls` were made, at `time` in seconds since the epoch."""

    name: str
    value: float
    calls: int
    time: float


def identify_run(journal: Journal) -> str:
    """Return an id that stays the same when the run is resumed, migrated or moved."""
    return digest([journal.fact("created"), journal.fact("identity")["start"]])


def list_settings(run: SavedRun, journal: Journal) -> dict[str, Any]:
    identity, models = journal.fact("identity"), journal.fact("models") or {}
    found = {name: identity.get(name) for name in _SETTINGS} | vars(run.limits)
    found |= {f"method.{k}": v for k, v in (identity.get("method's settings") or {}).items()}
    found |= {f"model.{purpose}": ", ".join(labels) for purpose, labels in models.items()}
    found["data"] = PurePath((run.command or {}).get("data") or "").name or None
    return {name: value for name, value in found.items() if value is not None}


def list_scores(result: Result) -> dict[str, float]:
    """Return the figures of the final evaluation, without those that were not measured."""
    before, after = result.baseline_reward, result.final_reward
    low, high = result.gain_interval or (None, None)
    found = {"baseline_reward": before, "final_reward": after, "gain_low": low, "gain_high": high}
    found["gain"] = None if before is None or after is None else after - before
    if not _compares_versions(result):
        found = {"final_reward": after} if len(result.scores) == 1 else {}
    found["sealed_tasks"] = result.sealed_tasks or None
    for each in result.scores:
        found |= {f"{name}.{each.name}": getattr(each, name) for name in ("score", "gain", "cost")}
    for name in ("agreement", "kappa", "length_bias") if result.audit else ():
        found[f"judge.{name}"] = getattr(result.audit, name)
    found |= {f"metrics.{name}": value for name, value in result.metrics.items()}
    return {name: value for name, value in found.items() if value is not None}


def describe_verdict(result: Result) -> str:
    if _compares_versions(result):
        return ". ".join([result.verdict, *verdict_caveats(result)])
    compared = (f"{each.name}: {each.verdict}" for each in result.scores if each.verdict)
    return ", ".join(compared) or "measured"


def _compares_versions(result: Result) -> bool:
    """An audit does not, and nor does an eval of one start."""
    return not is_audit(result) and len({each.start for each in result.scores}) != 1


def list_points(run: SavedRun, journal: Journal) -> Iterator[MetricPoint]:
    """Yield the spend and the search's own scores over time, then the totals and the result."""
    created, usage = journal.fact("created"), run.usage
    spent = {name: 0.0 for name in ("tokens", "cost") if getattr(usage, name) is not None}
    calls, time, step_ends = 0, created, {}
    for step, count, seconds, is_billed, tokens, cost in journal.query(
        f"""SELECT step, calls, ifnull(ended, started), status IN {BILLED}, tokens, cost
        FROM calls ORDER BY id"""
    ):
        calls, time = calls + count, max(time, created + seconds)
        step_ends[step] = calls, time
        for name in spent:
            spent[name] += is_billed * ((tokens if name == "tokens" else cost) or 0)
            if count and calls % CALLS_PER_POINT == 0:
                yield MetricPoint(name, spent[name], calls, time)

    trials = [e for e in read_rollouts(journal) if not e.sealed and e.step in step_ends]
    for end in range(ROLLOUTS_PER_POINT, len(trials) + 1, ROLLOUTS_PER_POINT):
        group = trials[end - ROLLOUTS_PER_POINT : end]
        mean = fmean(each.reward for each in group)
        yield MetricPoint("search.reward", mean, *max(step_ends[each.step] for each in group))
    accepted = 0
    for entry in run.history:
        if (move := entry.decision).kind in ("committed", "reverted"):
            accepted += 1 if move.kind == "committed" else -1
            yield MetricPoint("search.accepted_edits", accepted, entry.calls, entry.time)
            if move.score is not None:
                yield MetricPoint("search.best_score", move.score, entry.calls, entry.time)

    for name in ("calls", "seconds", *spent):
        yield MetricPoint(name, getattr(usage, name), usage.calls, time)
    if run.result:
        for name, value in list_scores(run.result).items():
            yield MetricPoint(name, value, run.result.usage.calls, time)
