"""The loop of an agent: ask the model, make its calls, and show it their results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from evograft.agents.tools.calls import Call, answer_in, call_in, from_json, opening_text
from evograft.core.chat import Message, Reply
from evograft.core.errors import Crashed, CutOff, EvograftError, ProviderError
from evograft.core.text import counted, one_line, trimmed
from evograft.core.tools import Tool, result_text
from evograft.core.trajectory import Action
from evograft.models import Model

RESULT_CHARS = 30_000
MOST_ACTIONS = 1_000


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
    actions: list[Action] = field(default_factory=list)
    steps: int = 0
    rounds: int = 0

    def chat(self, messages: Sequence[Message], **options: Any) -> Reply:
        if self.steps == self.max_steps:
            raise Spent(f"It passed the limit of {counted(self.steps, 'model call')} for one task.")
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

    def work(self, instructions: str, prompt: str, tools: Mapping[str, Tool]) -> str:
        """The model's answer, once it calls no more tools."""
        speaker = self.speaker
        if speaker.native:
            opening = [{"role": "system", "content": instructions}] if instructions else []
            began = self.rounds
            try:
                return self._go_on([*opening, _said(prompt)], tools, native=True)
            except ProviderError as error:
                refused = error.kind == "request" and "tool" in str(error).lower()
                if speaker.insists or not refused or self.rounds > began:
                    raise
                speaker.native = False
        return self._go_on([_said(opening_text(instructions, prompt, tools))], tools, native=False)

    def _go_on(self, messages: list[Message], tools: Mapping[str, Tool], native: bool) -> str:
        specs = [{"type": "function", "function": each.spec} for each in tools.values()]
        try:
            return self._converse(messages, tools, specs if native else [])
        except Spent as spent:
            raise Unfinished(str(spent)) from None

    def _converse(
        self, messages: list[Message], tools: Mapping[str, Tool], specs: list[Any]
    ) -> str:
        while not self.is_over():
            reply = self.chat(messages, tools=specs)
            if reply.tool_calls:
                messages.append(_with_calls(reply))
                for each in reply.tool_calls:
                    result = self.use(tools, from_json(each.name, each.arguments)).result
                    messages.append({"role": "tool", "tool_call_id": each.id, "content": result})
            elif call := call_in(reply.text, tools, strict=bool(specs)):
                messages.append({"role": "assistant", "content": reply.text[: call.end]})
                messages.append(_said(f"Result: {self.use(tools, call).result}"))
            else:
                return reply.text.strip() if specs else answer_in(reply.text)
            self.rounds += 1
        return ""

    def _note(self, call: Call, result: str, failed: bool) -> Action:
        text = trimmed(f"Error: {result}" if failed else result, RESULT_CHARS)
        self.actions.append(action := Action(call.name, call.arguments, text, failed))
        return action


def _said(text: str) -> Message:
    return {"role": "user", "content": text}


def _with_calls(reply: Reply) -> Message:
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in reply.tool_calls
    ]
    return {"role": "assistant", "content": reply.text or None, "tool_calls": calls}
