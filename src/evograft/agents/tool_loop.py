"""The loop that asks a model, makes its tool calls and passes its other replies to the user."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from evograft.agents.context import (
    TEMPLATES,
    ContextWindow,
    InitialPrompt,
    LinearHistory,
    TokenCounter,
    ToolTurn,
)
from evograft.agents.tool_calls import (
    ParsedToolCall,
    parse_answer,
    parse_json_call,
    parse_text_call,
)
from evograft.core.chat import Message, Reply, Tool, format_tool_result
from evograft.core.errors import Crashed, CutOff, EvograftError, ProviderError
from evograft.core.retries import refuses_tools
from evograft.core.task import RESPOND, Action
from evograft.core.text import format_count, one_line, truncate
from evograft.models import Model

MAX_TOOL_CALLS = 1_000  # for one task
RESULT_CHARS = 30_000  # of a tool's result, as the model sees it

_BLAMES_ONE_TOOL = re.compile(r"schema|tools[\[.]\d|function_declarations|pattern", re.I)


class EpisodeLimitReached(Crashed):
    """An episode has made all the model calls or tool calls that it may.

    The class's name is part of the error that is recorded, and shown to the reflector.
    """


class ToolLoopLimitReached(EpisodeLimitReached):
    """An episode reached a limit inside the tool loop. What it has done so far is still scored."""


@dataclass
class ToolCallingModel:
    """A model, and whether it is sent tools through its API (`native`) or in text.

    If the server refuses native tools, `native` is switched off, unless `native_only` is set.
    """

    model: Model
    native: bool
    native_only: bool = False


@dataclass
class ToolLoop:
    """Asks the model, makes its tool calls and shows it the results, within an episode's limits.

    `steps` counts the model's replies, and `rounds` those of them that called tools. `user` answers
    the other replies, until it returns None. `dialogue` holds those turns. The model may call the
    `unlisted` tools, but is not told of them.
    """

    caller: ToolCallingModel
    max_steps: int
    is_done: Callable[[], bool] = lambda: False
    window: ContextWindow = field(default_factory=ContextWindow)
    actions: list[Action] = field(default_factory=list)
    steps: int = 0
    rounds: int = 0
    user: Callable[[str], str | None] | None = None
    dialogue: list[ToolTurn] = field(default_factory=list)
    last_message: str = ""
    unlisted: Mapping[str, Tool] = field(default_factory=dict)

    @property
    def counter(self) -> TokenCounter:
        return TokenCounter(self.caller.model, self.window.tokens)

    def run(
        self,
        prompt: InitialPrompt,
        lessons: Sequence[str] = (),
        list_tools: Callable[[], Mapping[str, Tool]] | None = None,
    ) -> str:
        """Return the model's last reply. `list_tools` gives the tools after each user turn."""
        list_tools = list_tools or (lambda: prompt.tools)
        rounds_before = self.rounds
        try:
            with closing(self.new_history(prompt)) as history:
                for turn in self.dialogue:
                    history.add_user_turn(turn, list_tools())
                return self._run_until_answer(history, lessons, list_tools)
        except EpisodeLimitReached as spent:
            raise ToolLoopLimitReached(str(spent)) from None
        except ProviderError as error:
            if not (prompt.native and refuses_tools(error)) or self.rounds > rounds_before:
                raise
            # One tool that a model wrote must not change how every other candidate is measured.
            if not _BLAMES_ONE_TOOL.search(str(error)):
                if self.caller.native_only:
                    fix = 'Use another model, or tool_calls="text" (--tool-calls text).'
                    raise ProviderError(f"{str(error).rstrip('. ')}. {fix}", "fatal") from None
                self.caller.native = False
            elif self.caller.native_only:
                raise
        return self.run(replace(prompt, native=False), lessons, list_tools)

    def new_history(self, prompt: InitialPrompt) -> LinearHistory:
        return TEMPLATES[self.window.template](prompt, self.window, self.caller.model)

    def chat(self, messages: Sequence[Message], **options: Any) -> Reply:
        """Make one model call, which counts as a step."""
        self._check_steps()
        self.steps += 1
        reply = self.caller.model.chat(messages, **options)
        if reply.finish_reason == "length" and not (reply.text.strip() or reply.tool_calls):
            raise CutOff("The model ran out of tokens. Raise its max_tokens (--reply-tokens).")
        return reply

    def use(self, tools: Mapping[str, Tool], call: ParsedToolCall) -> Action:
        """Make one tool call. A tool's own error becomes its result, for the model to read."""
        self.call(tools, call)
        return self.actions[-1]

    def call(self, tools: Mapping[str, Tool], call: ParsedToolCall) -> tuple[bool, str]:
        """Make and record one call. Return whether it failed, and its result with nothing cut."""
        if len(self.actions) >= MAX_TOOL_CALLS:
            raise EpisodeLimitReached(
                f"It passed the limit of {MAX_TOOL_CALLS:,} tool calls for one task."
            )
        if not (tool := tools.get(call.name) or self.unlisted.get(call.name)):
            names = one_line(", ".join(tools), 2_000) or "none"
            return self._record(call, f"There is no such tool. The tools are: {names}.", True)
        if call.fault or self.is_done():
            return self._record(call, call.fault or "The episode has ended.", True)
        try:
            result = format_tool_result(tool.use(call.arguments))
        except Exception as error:
            is_ours = isinstance(error, EvograftError) and type(error) is not Crashed
            if is_ours or isinstance(error, ConnectionError):
                raise
            is_readable = type(error) in (ValueError, Crashed)
            return self._record(call, str(error) if is_readable else repr(error), True)
        return self._record(call, result, False)

    def respond(self, message: str, reply: str = "") -> str | None:
        """Give the user a message, read from `reply`, and return the answer if one comes."""
        if not self.user or self.is_done():
            return None
        self.last_message = message
        if sum(each.tool == RESPOND for each in self.actions) >= self.max_steps:
            return None  # code can reply without taking a step
        if not (text := self.user(message) or "").strip():
            self.user = None
            return None
        self.actions.append(action := Action(RESPOND, {"message": message}, text))
        said = reply or message or "..."  # providers refuse an empty message
        self.dialogue.append(ToolTurn(self.rounds, said, (), (action,), (text,), is_user=True))
        return text

    def _run_until_answer(
        self,
        history: LinearHistory,
        lessons: Sequence[str],
        list_tools: Callable[[], Mapping[str, Tool]],
    ) -> str:
        while not self.is_done():
            tools, specs = history.prompt.tools, history.prompt.specs
            self._check_steps()  # first, since building a request can cost a call
            if not (messages := history.build_request(lessons)):
                raise EpisodeLimitReached(f"It filled its window of {self.window.tokens:,} tokens.")
            reply = self.chat(messages, tools=specs)
            text = history.read_reply(reply.text)
            if reply.tool_calls:
                calls = [parse_json_call(each.name, each.arguments) for each in reply.tool_calls]
            elif tools and (call := parse_text_call(text, {**self.unlisted, **tools}, bool(specs))):
                text, calls = text[: call.end], [call]
            elif text.strip() or text == reply.text:
                message = parse_answer(text) if tools and not specs else text.strip()
                if self.respond(message, text.strip()) is None:
                    return message
                history.add_user_turn(self.dialogue[-1], list_tools())
                continue
            else:
                continue  # the reply held only notes or reasoning, which are no answer
            actions = tuple(self.use(tools, call) for call in calls)
            self.rounds += 1
            results = tuple(each.result for each in actions)
            native, state = reply.tool_calls, reply.provider_state
            history.add(ToolTurn(self.rounds, text, native, actions, results, state))
        return self.last_message

    def _check_steps(self) -> None:
        if self.steps == self.max_steps:
            steps = format_count(self.steps, "model call")
            raise EpisodeLimitReached(f"It passed the limit of {steps} for one task.")

    def _record(self, call: ParsedToolCall, result: str, failed: bool) -> tuple[bool, str]:
        text = f"Error: {result}" if failed else result
        self.actions.append(Action(call.name, call.arguments, truncate(text, RESULT_CHARS), failed))
        return failed, text
