"""Turns chats into an open model's tokens, and its tokens into replies, by its own template."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from evograft.core.artifact import digest
from evograft.core.attachments import join_as_text, message_text
from evograft.core.chat import Message, Reply, ReplyUsage, Request, ToolCall
from evograft.core.errors import ProviderError
from evograft.core.parsing import THINK_OPEN
from evograft.core.text import replace_surrogates
from evograft.models.base import clean_reply

_THINKING_SWITCH = re.compile(r"thinking|reasoning_effort")
_CALL_OPEN, _CALL_CLOSE = "<tool_call>", "</tool_call>"  # the format of Hermes, which many follow
_PROBE_CHAT = ({"role": "user", "content": "?"},)
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "listed_tool",
        "description": "Does nothing.",
        "parameters": {"type": "object", "properties": {}},
    },
}


class ChatTemplate:
    """A model's tokenizer, with its config, its stop tokens and its context window in tokens."""

    def __init__(self, tokenizer: Any, config: Any, generation_config: Any) -> None:
        self.tokenizer, self.config = tokenizer, config
        declared = generation_config.eos_token_id
        stops = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
        self.stop_tokens = frozenset(token for token in stops if token is not None)
        self.window: int = getattr(config.get_text_config(), "max_position_embeddings", sys.maxsize)

    @property
    def switches_thinking(self) -> bool:
        return bool(_THINKING_SWITCH.search(str(self.tokenizer.chat_template)))

    @property
    def calls_tools(self) -> bool:
        """Whether the template shows the model its tools, and asks for calls in a known format."""
        try:
            prompt = self._render(Request(_PROBE_CHAT, (_PROBE_TOOL,)), None)
        except ProviderError:
            return False
        if "listed_tool" not in prompt:
            return False
        return _CALL_OPEN in prompt or "tool_calls" in (self._response_template or {}).get(
            "fields", ()
        )

    @cached_property
    def end_of_turn(self) -> tuple[int, ...]:
        """The stop token that ends a reply in the template. The model may have others."""
        tokenizer, used = self.tokenizer, []
        if tokenizer.chat_template:
            chat = [*_PROBE_CHAT, {"role": "assistant", "content": "."}]
            used = tokenizer.apply_chat_template(chat, return_dict=False)
        return (*(t for t in (tokenizer.eos_token_id, *used) if t in self.stop_tokens),)[-1:]

    def tokenize(self, text: str) -> list[int]:
        """Return the tokens of a text that is not the start of a prompt."""
        encode = self.tokenizer.encode
        return [*encode(replace_surrogates(text), add_special_tokens=False, verbose=False)]

    def encode(self, request: Request, effort: str | None) -> tuple[str, list[int]]:
        """Return the prompt for a request at this reasoning effort, as text and as tokens."""
        prompt, is_plain = self._render(request, effort), not self.tokenizer.chat_template
        text = replace_surrogates(prompt)
        return prompt, self.tokenizer.encode(text, add_special_tokens=is_plain, verbose=False)

    def decode(self, request: Request, prompt: str, given: list[int], written: list[int]) -> Reply:
        """Return the reply that the `written` tokens make, after the prompt's `given` ones."""
        has_ended = bool(written) and written[-1] in self.stop_tokens
        text = self.tokenizer.decode(
            written[:-1] if has_ended else written,
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        usage = ReplyUsage(len(given), len(written), 0.0)
        reply = Reply(text, "stop" if has_ended else "length", usage, tokens=tuple(written))
        calls: Sequence[Any] = ()
        if schema := self._response_template if request.tools else self.tokenizer.response_template:
            tools = [*request.tools] or None
            try:
                message = self.tokenizer.parse_response(written, schema, prefix=given, tools=tools)
            except (KeyError, ValueError):  # it was cut off in its reasoning, or a call is broken
                has_call = has_ended and (request.tools or _CALL_OPEN in text)
                return clean_reply(reply if has_call else replace(reply, text="", reasoning=text))
            thought = message.get("reasoning_content") or message.get("thinking") or ""
            calls = [each.get("function") for each in message.get("tool_calls") or ()]
            reply = replace(reply, text=message.get("content") or "", reasoning=thought)
            if calls and not request.tools:  # an agent that describes its tools reads the text
                reply, calls = replace(reply, text=text, reasoning=""), ()
        elif prompt.rstrip().endswith(THINK_OPEN):  # some templates open the reasoning
            reply = replace(reply, text=THINK_OPEN + text)
        reply = clean_reply(reply)
        if request.tools and not schema:
            rest, calls = _split_calls(reply.text)
            reply = replace(reply, text=rest)
        return _with_calls(reply, calls, text, digest([given, written])) if calls else reply

    def _render(self, request: Request, effort: str | None) -> str:
        from jinja2 import TemplateError

        if not self.tokenizer.chat_template:
            return join_as_text(request.messages)
        options: dict[str, Any] = {"tools": [*request.tools] or None}
        if effort:  # model families name the switch differently
            on = effort != "none"
            options |= {"enable_thinking": on, "thinking": on, "reasoning_effort": effort}
        writes_calls = "tool_calls" in str(self.tokenizer.chat_template)
        chat = [_to_template_message(each, writes_calls) for each in request.messages]
        try:
            render = self.tokenizer.apply_chat_template
            return str(render(chat, add_generation_prompt=True, tokenize=False, **options))
        except TemplateError as error:
            name = self.tokenizer.name_or_path
            raise ProviderError(f"{name} refused the chat: {error}", "request") from error

    @property
    def _response_template(self) -> Mapping[str, Any] | None:
        """The tokenizer's own grammar of replies, or the one that `transformers` has for it."""
        from transformers.cli.serving.utils import get_response_template

        return get_response_template(self.tokenizer, self.config)


def write_calls(text: str, calls: Sequence[Mapping[str, Any]]) -> str:
    """Return a reply's text, followed by its tool calls, which are in OpenAI's shape."""
    written = (json.dumps(_parse_arguments(each["function"]), ensure_ascii=False) for each in calls)
    return "\n".join(filter(None, [text, *(f"{_CALL_OPEN}\n{c}\n{_CALL_CLOSE}" for c in written)]))


def _to_template_message(message: Message, writes_calls: bool) -> dict[str, Any]:
    """Templates take a call's arguments as an object. Some expect the whole call in the text."""
    text, calls = message_text(message), message.get("tool_calls") or ()
    if not calls:
        return {**message, "content": text}
    if not writes_calls:
        return {"role": message["role"], "content": write_calls(text, calls)}
    parsed = [{**each, "function": _parse_arguments(each["function"])} for each in calls]
    return {**message, "content": text, "tool_calls": parsed}


def _parse_arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments: Any = function.get("arguments") or {}
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)
    return {"name": function.get("name"), "arguments": arguments}


def _split_calls(text: str) -> tuple[str, list[Any]]:
    """Return the text before the calls, and the calls. If any is not JSON, all stay in the text."""
    before, *blocks = text.split(_CALL_OPEN)
    with suppress(ValueError, RecursionError):
        if calls := [json.loads(each.partition(_CALL_CLOSE)[0]) for each in blocks]:
            return before.strip(), calls
    return text, []


def _with_calls(reply: Reply, calls: Sequence[Any], written: str, key: str) -> Reply:
    """Add the calls to a reply. If one has no name, the reply is the `written` text instead."""
    if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in calls):
        return clean_reply(replace(reply, text=written, reasoning=""))
    made = (  # Mistral's template insists on an id of nine letters and digits
        ToolCall(digest([key, n])[:9], each["name"], json.dumps(each["arguments"]))
        for n, each in enumerate(map(_parse_arguments, calls))
    )
    return replace(reply, finish_reason="tool_calls", tool_calls=tuple(made))
