"""The loop of an agent: ask the model, make its calls, and show it their results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from evograft.agents.tools.calls import Call, answer_in, call_in, from_json
from evograft.agents.tools.context.clipping import Clipping
from evograft.agents.tools.context.history import History, Thinking
from evograft.agents.tools.context.notebook import Notebook
from evograft.agents.tools.context.ruler import Ruler
from evograft.agents.tools.context.turns import Opening, Turn
from evograft.agents.tools.context.window import ContextWindow
from evograft.core.chat import Message, Reply
from evograft.core.errors import Crashed, CutOff, EvograftError, ProviderError
from evograft.core.text import counted, one_line, trimmed
from evograft.core.tools import Tool, result_text
from evograft.core.trajectory import Action
from evograft.models import Model

RESULT_CHARS = 30_000
MOST_ACTIONS = 1_000
HISTORIES = {"linear": History, "thinking": Thinking, "clipping": Clipping, "memory": Notebook}


class Spent(Crashed):
    """An episode has made all the calls that it may."""


class Unfinished(Spent):
    """The same, in the middle of work with tools. What has been done so far still counts."""


@dataclass
class Speaker:
    """A model, and whether it takes tools natively. A server that refuses them gets text."""

    model: Model
    native: bool
    insists: bool = False


@dataclass
class Conversation:
    """One episode's use of a model and of tools, within its limits."""

    speaker: Speaker
    max_steps: int
    is_over: Callable[[], bool] = bool
    window: ContextWindow = field(default_factory=ContextWindow)
    actions: list[Action] = field(default_factory=list)
    steps: int = 0
    rounds: int = 0

    @property
    def ruler(self) -> Ruler:
        return Ruler(self.speaker.model, self.window.tokens)

    def chat(self, messages: Sequence[Message], **options: Any) -> Reply:
        self._check_steps()
        self.steps += 1
        reply = self.speaker.model.chat(messages, **options)
        if reply.finish_reason == "length" and not (reply.text.strip() or reply.tool_calls):
            raise CutOff("The model ran out of tokens. Raise its max_tokens (--reply-tokens).")
        return reply

    def use(self, tools: Mapping[str, Tool], call: Call) -> Action:
        if len(self.actions) >= MOST_ACTIONS:
            raise Spent(f"It passed the limit of {MOST_ACTIONS:,} tool calls for one task.")
        if call.name not in tools:
            names = one_line(", ".join(tools), 2_000) or "none"
            return self._note(call, f"There is no such tool. The tools are: {names}.", True)
        if call.fault or self.is_over():
            return self._note(call, call.fault or "The episode has ended.", True)
        try:
            return self._note(call, result_text(tools[call.name].use(call.arguments)), False)
        except Exception as error:
            ours = isinstance(error, EvograftError) and type(error) is not Crashed
            if ours or isinstance(error, ConnectionError):
                raise
            plain = type(error) in (ValueError, Crashed)
            return self._note(call, str(error) if plain else repr(error), True)

    def work(
        self, instructions: str, prompt: str, tools: Mapping[str, Tool], lessons: Sequence[str] = ()
    ) -> str:
        """The model's answer, once it calls no more tools."""
        speaker = self.speaker
        if speaker.native:
            began = self.rounds
            try:
                return self._go_on(Opening(instructions, prompt, tools, native=True), lessons)
            except ProviderError as error:
                refused = error.kind == "request" and "tool" in str(error).lower()
                if speaker.insists or not refused or self.rounds > began:
                    raise
                speaker.native = False
        return self._go_on(Opening(instructions, prompt, tools, native=False), lessons)

    def history(self, opening: Opening) -> History:
        return HISTORIES[self.window.template](opening, self.window, self.speaker.model)

    def _go_on(self, opening: Opening, lessons: Sequence[str]) -> str:
        try:
            with closing(self.history(opening)) as history:
                return self._converse(history, lessons)
        except Spent as spent:
            raise Unfinished(str(spent)) from None

    def _converse(self, history: History, lessons: Sequence[str]) -> str:
        tools, specs = history.opening.tools, history.opening.specs
        while not self.is_over():
            self._check_steps()  # first, since building a request can cost a call
            if not (messages := history.request(lessons)):
                raise Spent(f"It filled its window of {self.window.tokens:,} tokens.")
            reply = self.chat(messages, tools=specs)
            said = history.heed(reply.text)
            if reply.tool_calls:
                calls = [from_json(each.name, each.arguments) for each in reply.tool_calls]
            elif call := call_in(said, tools, strict=bool(specs)):
                said, calls = said[: call.end], [call]
            elif said.strip() or said == reply.text:
                return said.strip() if specs else answer_in(said)
            else:
                continue  # notes alone are no answer
            actions = tuple(self.use(tools, call) for call in calls)
            self.rounds += 1
            results = tuple(each.result for each in actions)
            history.add(Turn(self.rounds, said, reply.tool_calls, actions, results))
        return ""

    def _check_steps(self) -> None:
        if self.steps == self.max_steps:
            raise Spent(f"It passed the limit of {counted(self.steps, 'model call')} for one task.")

    def _note(self, call: Call, result: str, failed: bool) -> Action:
        text = trimmed(f"Error: {result}" if failed else result, RESULT_CHARS)
        self.actions.append(action := Action(call.name, call.arguments, text, failed))
        return action
