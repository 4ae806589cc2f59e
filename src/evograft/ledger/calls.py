"""The journal's table of calls: what was charged, and the replies that a resume replays.

A row is written as `open`, at its worst-case tokens and cost, before the call is made. It ends as:

- `answered`: a model's reply, with its real tokens and cost;
- `returned` or `failed`: what a user's function returned or raised;
- `unmetered`: as `returned`, from a function that used none of our models;
- `evaluated`: an evaluation of a program, which is free;
- `looked_up`: a search of the run's memory or a reading of its advice, which are free too;
- `refused`: a request that the provider turned down, at no cost;
- `lost`: no answer came, so the worst case stays charged against the caps;
- `waived`: lost, with no charge of its own: an evaluation, or a function whose request has it.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from evograft.core.chat import Reply
from evograft.core.records import loads
from evograft.ledger.journal import Journal

Status = Literal[
    "open", "answered", "returned", "unmetered", "evaluated", "looked_up", "failed", "refused",
    "lost", "waived",
]  # fmt: skip
NO_STEP = 0  # in place of a step, for spend that belongs to none
QUICK_SECONDS = 5.0  # an attempt that fails so soon was not cut off for the length of its reply
_REPLAYABLE = "status IN ('answered', 'returned', 'unmetered', 'evaluated', 'looked_up', 'failed')"


class Spend(NamedTuple):
    calls: float = 0
    tokens: float = 0
    cost: float = 0.0

    def plus(self, other: Spend, times: float = 1) -> Spend:
        calls, tokens, cost = other
        return Spend(
            self.calls + times * calls, self.tokens + times * tokens, self.cost + times * cost
        )


class Recorded(NamedTuple):
    status: Status
    reply: str
    spend: Spend


class Inherited(NamedTuple):
    """A call that an earlier release finished. `function` is empty for a model's request."""

    request: str
    function: str


@dataclass(frozen=True)
class Usage:
    """What a run has spent, over all its resumes. None means unknown, never zero.

    `tokens` and `cost` (US dollars) cover the requests that evograft's models answered.
    `unmetered` counts the calls that used none of them, `failed` those that raised, and `lost` the
    attempts that got no answer. `evaluations` are those of programs, and are not calls.
    """

    calls: int = 0
    tokens: int | None = None
    cost: float | None = None
    seconds: float = 0.0
    unmetered: int = 0
    failed: int = 0
    lost: int = 0
    evaluations: int = 0


@dataclass
class Totals:
    calls: int = 0
    rows: dict[str, int] = field(default_factory=dict)
    tokens: int | None = 0
    cost: float | None = 0.0

    def add(self, status: Status, rows: int, tokens: int | None, cost: float | None) -> None:
        self.rows[status] = self.rows.get(status, 0) + rows
        if status == "answered":
            self.tokens = None if self.tokens is None or tokens is None else self.tokens + tokens
            self.cost = None if self.cost is None or cost is None else self.cost + cost

    def usage(self, seconds: float) -> Usage:
        def count(*statuses: Status) -> int:
            return sum(self.rows.get(status, 0) for status in statuses)

        known = count("answered") or not count("unmetered", "lost")
        tokens, cost = (self.tokens, self.cost) if known else (None, None)
        return Usage(
            self.calls, tokens, cost, round(seconds, 3),
            count("unmetered"), count("failed"), count("lost", "refused"), count("evaluated"),
        )  # fmt: skip


class Calls:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def begin(self, step: int, request: str, name: str, worst: Spend, time: float) -> int:
        sql = "INSERT INTO calls VALUES (NULL, ?, ?, ?, 'open', ?, ?, ?, ?, NULL, NULL)"
        return self._journal.run(sql, step, request, name, *worst, time)

    def waive(self, call: int) -> None:
        """The first request inside a function's call takes over its charge."""
        self._journal.run("UPDATE calls SET calls = 0 WHERE id = ?", call)

    def move_charge(self, source: int, target: int) -> None:
        sql = "UPDATE calls SET calls = (id = ?) WHERE id IN (?, ?)"
        self._journal.run(sql, target, source, target)

    def end(
        self, call: int, status: Status, tokens: int | None, cost: float | None, reply: str,
        time: float,
    ) -> None:  # fmt: skip
        sql = "UPDATE calls SET status = ?, tokens = ?, cost = ?, reply = ?, ended = ? WHERE id = ?"
        self._journal.run(sql, status, tokens, cost, reply, time, call)

    def abandon_open(self) -> None:
        self._journal.run(
            "UPDATE calls SET status = iif(calls OR tokens, 'lost', 'waived') WHERE status = 'open'"
        )

    def finished(self, step: int) -> dict[str, list[Recorded]]:
        """A step's finished calls by request, in the order of their occurrence."""
        found: dict[str, list[Recorded]] = {}
        for request, status, reply, *spend in self._journal.rows(
            f"""SELECT request, status, reply, calls, ifnull(tokens, 0), ifnull(cost, 0) FROM calls
            WHERE step = ? AND {_REPLAYABLE} ORDER BY id""",
            step,
        ):
            with self._journal.parsing(f"a reply in step {step}"):
                loads(Reply, reply) if status == "answered" else json.loads(reply)
            found.setdefault(request, []).append(Recorded(status, reply, Spend(*spend)))
        return found

    def inherited(self, step: int) -> list[Inherited]:
        """A step's paid calls from before an upgrade, for as long as each followed the last.

        Past a request that got no reply, or two at once, their order no longer says which is which.
        """
        rows = self._journal.rows(
            """SELECT request, name, status, started, ended FROM calls WHERE step = ? AND id <= ?
            AND status NOT IN ('evaluated', 'looked_up', 'waived') ORDER BY id""",
            step,
            self._journal.fact("inherited_calls") or 0,
        )
        functions = [row for row in rows if row[2] in ("returned", "unmetered", "failed")]
        finished = functions or [row for row in rows if row[2] == "answered"]
        replied = {row[0] for row in finished}
        found: list[Inherited] = []
        free_at = 0.0
        for row in functions or rows:
            request, name, status, started, ended = row
            if started < free_at:
                return found[:-1]
            if request not in replied:
                break
            if status not in ("lost", "refused"):
                found.append(Inherited(request, name if functions else ""))
                free_at = ended
        return found

    def latest(self) -> int:
        return int(self._journal.rows("SELECT ifnull(max(id), 0) FROM calls")[0][0])

    def last_failure(self) -> str:
        sql = "SELECT reply FROM calls WHERE status = 'failed' ORDER BY id DESC LIMIT 1"
        with self._journal.parsing("the last failed call"):
            return str(json.loads(self._journal.rows(sql)[0][0])[1])

    def input_tokens(self, operator: str, artifact: str) -> dict[int, list[int | None]]:
        """By task, the input tokens of each request that `run` made in this operator's steps.

        A judge's requests are in the same steps, but begin after `run` has returned.
        """
        found: dict[int, list[int | None]] = {}
        for task, tokens in self._journal.rows(
            """SELECT json_extract(steps.step, '$.tasks[0]'),
                json_extract(request.reply, '$.usage.input_tokens')
            FROM steps JOIN calls request ON request.step = steps.id
            WHERE artifact = ? AND json_extract(steps.step, '$.operator') = ?
                AND request.status = 'answered' AND EXISTS (
                    SELECT 1 FROM calls run WHERE run.step = steps.id AND run.name = 'run'
                        AND run.id < request.id AND request.ended <= run.ended)""",
            artifact,
            operator,
        ):
            found.setdefault(task, []).append(tokens)
        return found

    def charged(self, only_open_steps: bool = False) -> Spend:
        """All that counts against the caps, or only what a resume gets back by replaying it."""
        sql = "SELECT total(calls), total(tokens), total(cost) FROM calls"
        if only_open_steps:
            sql += f" WHERE step IN (SELECT id FROM steps WHERE outcome IS NULL) AND {_REPLAYABLE}"
        return Spend(*self._journal.rows(sql)[0])

    def overheld(self, margin: float) -> Spend:
        """By how much lost attempts are charged above `margin` times the bill of their like.

        That is the bill of the same request or else the model's largest. An attempt that lasted
        longer than any answer may have been a runaway reply, and is left at its worst case.
        """
        ((tokens, cost),) = self._journal.rows(
            """WITH bills AS (
                SELECT name, request, max(tokens) AS tokens, max(cost) AS cost,
                    max(ended - started) AS seconds
                FROM calls WHERE status = 'answered' GROUP BY request
            ), models AS (
                SELECT name, max(tokens) AS tokens, max(cost) AS cost, max(seconds) AS seconds
                FROM bills GROUP BY name
            )
            SELECT total(max(0, lost.tokens - ? * ifnull(bills.tokens, models.tokens))),
                total(max(0, lost.cost - ? * ifnull(bills.cost, models.cost)))
            FROM calls lost JOIN models USING (name) LEFT JOIN bills USING (request)
            WHERE status = 'lost' AND ended - started <= max(?, models.seconds)""",
            margin,
            margin,
            QUICK_SECONDS,
        )
        return Spend(0, tokens, cost)

    def totals(self) -> Totals:
        totals = Totals()
        for status, rows, calls, tokens, cost in self._journal.rows(
            """SELECT status, count(*), sum(calls),
                iif(count(tokens) = count(*), sum(tokens), NULL),
                iif(count(cost) = count(*), sum(cost), NULL)
            FROM calls GROUP BY status"""
        ):
            totals.calls += calls
            totals.add(status, rows, tokens, cost)
        return totals
