"""Runs that are killed in the middle, and the moment at which each is."""

import json
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from evograft.core.artifact import digest
from evograft.demos import shop_agent, tiny_sums
from evograft.demos.simulated import find_task, first_failure, last_block
from tests import toy
from tests.programs import toy as programs
from tests.servers import STALL

COLOURS = [f"colour{n}" for n in range(12)]
ASIDE = "I will put the text in <new> tags, as you ask."
_NOT_WRITING = "measure", "sealed", "evaluate", "decide", "example"


class Snapshot:
    """What the journal in `run` holds. It is read as plain SQL, which every format answers."""

    def __init__(self):
        with closing(sqlite3.connect("file:run/journal.sqlite?mode=ro", uri=True)) as journal:
            rows = journal.execute
            rows("BEGIN")
            (self.format,) = rows("PRAGMA user_version").fetchone()
            (self.turns,) = rows("SELECT count(*) FROM turns").fetchone()
            self.facts = {name: json.loads(value) for name, value in rows("SELECT * FROM facts")}
            self.calls = rows("SELECT id, step, status, calls FROM calls ORDER BY id").fetchall()
            self.history = [json.loads(d) for (d,) in rows("SELECT decision FROM decisions")]
            sql = (
                "SELECT s.id, step, texts, outcome FROM steps s JOIN artifacts a ON a.id = artifact"
            )
            self.steps = {
                n: json.loads(step) | {"artifact": json.loads(texts), "outcome": outcome}
                for n, step, texts, outcome in rows(sql)
            }
        self.open = {n: step for n, step in self.steps.items() if step["outcome"] is None}
        self.writing = {n for n, step in self.open.items() if step["operator"] not in _NOT_WRITING}
        self.paid = self.writing & {call[1] for call in self.calls if call[2] == "answered"}
        self.committed = [each for each in self.history if each["kind"] == "committed"]
        latest = {each["edit"]: each for each in self.history if each["edit"]}
        self.undecided = [each for each in latest.values() if each["kind"] == "proposed"]

    def told(self, operator):
        return sum(s["operator"] == operator and bool(s["outcome"]) for s in self.steps.values())


def rewriting(prompt):
    """The toy world, for a method that has the whole text rewritten."""
    if "<case>" not in prompt:
        return toy.answer(prompt)
    lesson = f"Handle {(first_failure(prompt) or 'all').split()[0]}."
    return f"<new>{last_block('instructions', prompt)}\n{lesson}</new>"


def rewriting_with_an_aside(prompt):
    """Format 1's release read the aside as the start of the new text."""
    is_second = (last_block("instructions", prompt) or "").count("Handle") == 1
    return f"{ASIDE}\n" * is_second + rewriting(prompt)


def clerking(prompt):
    """It refuses refunds until a second skill is written, so that there are two to learn."""
    if "You have these tools" in prompt:
        refuses = "Refund" in find_task(prompt) and "second-look" not in prompt
        return "Answer: I cannot." if refuses else shop_agent.reply(prompt)
    if "<name>like-this" in prompt and shop_agent.NAME in last_block("skills", prompt):
        return f"<name>second-look-{digest(prompt)[:4]}</name><proposal>Look twice.</proposal>"
    return shop_agent.reply(prompt)


def teaching_serial_numbers(prompt):
    if "<move>" in prompt:
        return f"<move>{'grpo' if tiny_sums.RULE in prompt else 'harness'}</move>"
    return "<new>Be quick.</new>" if "first instructions" in prompt else tiny_sums.RULE


def _amid_proposals(now, prompt):
    return now.committed and now.undecided and now.writing and "<case>" not in prompt


def _past_the_aside(now):
    return any(str(each["artifact"]).count("Handle") > 1 for each in now.committed)


def _in_the_duel(now, _):
    confirming = [step for step in now.steps.values() if step["note"].get("role") == "confirm"]
    return sum(bool(step["outcome"]) for step in confirming) >= 2


class Killed(NamedTuple):
    """The first request for which `due(snapshot, prompt)` holds gets no answer."""

    line: str
    answer: Callable
    due: Callable
    has_paid_reply: bool = True  # of a step that is still open


_PROMPT = "evolve colours.csv --workers 4 --max-calls 600"
_SHORT = "evolve colours.csv --workers 4 --max-calls 120"  # so that the gain needs a duel
_GEPA = "evolve colours.csv --method gepa --setting minibatch=2 --workers 3 --max-calls 400"
KILLED = {
    "killed-prompt": Killed(f"{_PROMPT} --no-examples", toy.answer, _amid_proposals),
    "killed-examples": Killed(
        _PROMPT,
        toy.answer,
        lambda now, prompt: now.told("example") and _amid_proposals(now, prompt),
    ),
    "killed-promoting": Killed(f"{_SHORT} --no-examples", toy.answer, _in_the_duel, False),
    "killed-sealed": Killed(
        f"{_PROMPT} --no-examples", toy.answer, lambda now, _: now.told("sealed") >= 8, False
    ),
    "killed-routine": Killed(_GEPA, rewriting, _amid_proposals),
    "killed-misread": Killed(
        _GEPA,
        rewriting_with_an_aside,
        lambda now, prompt: _past_the_aside(now) and _amid_proposals(now, prompt),
    ),
    "killed-agent": Killed(
        "evolve --env shop --method evoskill --setting validation=12 --tool-calls text "
        "--workers 2 --max-calls 1500",
        clerking,
        lambda now, _: now.committed and now.undecided,
        False,
    ),
    "killed-sia": Killed(
        "evolve serials.csv --score exact --model local:model --reply-tokens 12 --method sia "
        "--reflector openai:toy --no-examples --setting round=60 --setting patience=2 "
        "--setting validation=10 --setting 'learner_settings={batch=2,rank=1,updates=1}' "
        "--workers 4 --max-calls 600",
        teaching_serial_numbers,
        lambda now, _: now.committed,
        False,
    ),
    "killed-program": Killed(
        "program project/start.py project/evaluator.py --method openevolve --workers 5 "
        "--evaluators 3 -i 16",
        lambda prompt: programs.fenced(f"x = {time.monotonic_ns() // 1000 % 10**10}"),
        lambda now, _: now.committed and now.undecided and len(now.writing) > 1,
    ),
}


class Trap:
    """Stands in for the model's `answer`. In lockstep, one request held up keeps its batch open."""

    def __init__(self, kind):
        self._kind, self._lock, self._sprung = kind, threading.Lock(), threading.Event()

    def __call__(self, prompt):
        with self._lock:
            if not self._sprung.is_set() and self._kind.due(Snapshot(), prompt):
                self._sprung.set()
                return STALL
        return self._kind.answer(prompt)

    def kill(self, process):
        while not self._sprung.wait(0.1):
            assert process.poll() is None, "the run ended before its moment came"
        time.sleep(3)  # the rest of the batch is answered
        process.kill()
        process.wait()
        assert Snapshot().paid or not self._kind.has_paid_reply
