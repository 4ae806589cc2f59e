"""Shows a run as it goes: a live panel on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from evograft.cli.output import decision_line, say
from evograft.core.steps import SUSPECT_LABEL
from evograft.engine.result import escape_controls, format_usage
from evograft.engine.run import Event

if TYPE_CHECKING:
    from rich.console import RenderableType

LINE_EVERY = 10.0  # seconds between plain progress lines
PANEL_AFTER = 0.5  # seconds: a run that is over sooner has no use for a panel
SHOWN_DECISIONS = 6
_UNSAID = ("proposed", "noted")


def _state(event: Event) -> str:
    if event.score is None:
        score = "no score yet"
    elif event.usage.evaluations:
        score = f"best score {event.score:.6g}"
    else:
        score = f"recent score {event.score:.2f}"
    final = "evaluating afresh" if event.usage.evaluations else "measuring on sealed tasks"
    doing = final if event.sealing else score
    return f"{doing} | {format_usage(event.usage)} | {event.in_flight} in flight"


def _opens(event: Event) -> bool:
    """Whether it is a program's first evaluation, which shows if the evaluator is sound."""
    decision = event.decision
    return bool(decision and decision.edit is None and decision.kind in ("kept", "rejected"))


class _PlainProgress:
    def __init__(self) -> None:
        self._due: float | None = None

    def __call__(self, event: Event) -> None:
        decision = event.decision
        is_news = decision and (decision.kind not in _UNSAID or decision.reason == SUSPECT_LABEL)
        if decision and is_news and not _opens(event):
            say(decision_line(decision))
        elif self._due is None or event.usage.seconds >= self._due:
            if self._due is not None:
                say(_state(event))
            self._due = event.usage.seconds + LINE_EVERY


class _LiveProgress:
    def __init__(self, stack: ExitStack, max_calls: int | None) -> None:
        self._stack, self._max_calls = stack, max_calls
        self._decisions: deque[str] = deque(maxlen=SHOWN_DECISIONS)
        self._event: Event | None = None
        self._due: float | None = None
        self._shown = False

    def __call__(self, event: Event) -> None:
        self._event = event
        if event.decision:
            self._decisions.append(escape_controls(decision_line(event.decision)))
        self._due = self._due or event.usage.seconds + PANEL_AFTER
        if not self._shown and event.usage.seconds >= self._due:
            from rich.console import Console
            from rich.live import Live

            self._shown = True
            self._stack.enter_context(Live(self, console=Console(stderr=True), transient=True))

    def __rich__(self) -> RenderableType:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        if self._event is None:
            return ""
        bar = ProgressBar(self._max_calls, self._event.usage.calls, width=60)
        lines = [
            Text(line, "dim", no_wrap=True, overflow="ellipsis") for line in [*self._decisions]
        ]
        return Group(bar, Text(), Text(_state(self._event), "bold"), *lines)


@contextmanager
def showing(max_calls: int | None, plan: bool) -> Iterator[Callable[[Event], None]]:
    with ExitStack() as stack:
        display = _LiveProgress(stack, max_calls) if sys.stderr.isatty() else _PlainProgress()

        began = False

        def on_event(event: Event) -> None:
            nonlocal began
            began = True
            if event.kind == "started" and plan:
                say(f"{event.message}\nRun folder: {event.run_dir}")
            if event.decision and _opens(event):
                say(f"The start: {event.decision.evidence}")
            display(event)

        yield on_event
    if not began:
        say("This run had finished, and none of its limits was raised. Its result stands.")
