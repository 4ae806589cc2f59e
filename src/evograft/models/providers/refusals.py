"""Works out what to change in a request that a server has refused."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from evograft.core.chat import Request
from evograft.core.errors import ProviderError
from evograft.core.retries import BLAMES_INPUT, BLAMES_TOOLS, LimitedRetryError
from evograft.models.hosted import ErrorResponse
from evograft.models.providers.wire_format import Fields

# What a server may refuse, besides a setting: an API for tools or altogether, the usual name of the
# token limit, a turn without `reasoning_content`, the state of earlier turns, and those turns.
API_FOR_TOOLS, API, LIMIT_FIELD, NO_REASONING = ":tools", ":api", ":limit", ":no-reasoning"
STATE, TOOL_TURNS = ":state", ":tool-turns"
OF_ONE_REQUEST = {STATE, TOOL_TURNS}

# These say where data may go or what guards it, so a request is never sent without them.
_NEVER_DROPPED = {
    "guardrails",
    "inference_geo",
    "moderation",
    "provider",
    "safety_settings",
    "store",
}
_OTHER_NAMES = {
    "stream": r"stream\w*|include_usage",
    "cache": r"cache_control|prompt_cache_\w+|prompt caching",
    "reasoning_effort": r"effort|reasoning|support thinking",
    "response_format": r"json[_ ](schema|object|mode)|(text|output_config)\.format"
    r"|structured outputs?|mime type",
}
_NEEDS_RESPONSES = re.compile(r"v1/responses|Responses API", re.I)
_LINK = re.compile(r"https?://(?!\S*v1/responses)\S+")
_FLAGGED = re.compile(r"flagged|usage polic|content (management )?(policy|filter)", re.I)
_UNSUPPORTED = re.compile(
    r"unsupported|not supported|unrecogni[sz]ed|unknown|not (permitted|allowed)|cannot use", re.I
)
_DEMANDED = re.compile(r"missing|required|must be (passed|sent|provided|included)", re.I)
_UNKNOWN_FIELD = re.compile(
    r"(unknown|unrecogni[sz]ed|unsupported|unexpected) (request |keyword )?"
    r"(param|argument|field|name|key|propert|value)|extra (inputs|fields)"
    r"|(system|developer) (role|instructions?|messages?|prompts?) (is |are )?not",
    re.I,
)
_BAD_SHAPE = re.compile(r"invalid argument|(be|expected) a (valid )?string|deseriali[sz]e", re.I)
_BAD_HISTORY = re.compile(
    r"signature|reasoning_(content|details)|thinking.{0,40}block|redacted_thinking|encrypted"
    r"|tool_call_id|tool_(use|result)|'reasoning' item|type 'reasoning'|no tool (call|output)",
    re.I,
)


def propose_changes(
    error: ErrorResponse, request: Request, required: Fields, settings: Mapping[str, Fields]
) -> Iterator[str]:
    """Yield what the server may have refused, the likeliest first."""
    # A link may name any feature. Moderation varies, so a second try says nothing of a setting.
    wording = _LINK.sub("", error.wording)
    if _FLAGGED.search(wording):
        return
    if error.status in (400, 404, 422) and _NEEDS_RESPONSES.search(wording):
        yield API_FOR_TOOLS if request.tools and BLAMES_TOOLS.search(wording) else API
        return
    is_unsupported = _UNSUPPORTED.search(str(error.detail))
    if error.status not in (400, 422) and not (error.status in (500, 501) and is_unsupported):
        return
    names_limit = any(key.startswith("max_") and key in wording for key in required)
    if names_limit and is_unsupported:  # the other field would not fix a limit that is too large
        yield LIMIT_FIELD
    if "reasoning_content" in wording and _DEMANDED.search(wording):
        yield NO_REASONING
    if not (_has_tool_turns(request) and _BAD_HISTORY.search(wording)):
        yield from _find_named(wording, settings)
        if not names_limit and (_UNKNOWN_FIELD.search(wording) or _BAD_SHAPE.search(wording)):
            yield from (name for name in settings if name not in _NEVER_DROPPED)
    if _blames_history(wording, request):
        if any(message.get("provider_state") for message in request.messages):
            yield STATE
        yield TOOL_TURNS


def _find_named(wording: str, settings: Mapping[str, Fields]) -> list[str]:
    """Return the settings that an error names, in its order."""
    places = {}
    for name in settings.keys() - _NEVER_DROPPED:
        spellings = [re.escape(key).replace("_", "[_ ]?") for key in (name, *settings[name])]
        spellings += filter(None, [_OTHER_NAMES.get(name), "penalty" * name.endswith("_penalty")])
        if found := re.search(rf"\b({'|'.join(spellings)})\b", wording, re.I):
            # Effort and format share Anthropic's `output_config`, so what follows it decides.
            places[name] = found.start(), not re.search(spellings[-1], wording, re.I), name
    return sorted(places, key=places.__getitem__)


def _has_tool_turns(request: Request) -> bool:
    return any(message.get("tool_calls") for message in request.messages)


def _blames_history(wording: str, request: Request) -> bool:
    """Once a tool loop has begun, only its length, its content or our translation can be wrong."""
    is_ours = _BAD_HISTORY.search(wording) or not BLAMES_INPUT.search(wording)
    return _has_tool_turns(request) and bool(is_ours)


def explain_refusal(
    failure: ProviderError, error: ErrorResponse, request: Request
) -> ProviderError:
    """Return the error for a refusal that no change has fixed.

    The kind "request" counts against the candidate, so it is taken from a fault in our own shape.
    """
    wording, message = error.wording, str(failure).rstrip(". ")
    if failure.kind != "request" or error.status not in (400, 422):
        return failure
    if _blames_history(wording, request):
        fix = 'It refuses the tool calls so far. Use tool_calls="text" (--tool-calls text).'
        if _BAD_HISTORY.search(wording):
            return ProviderError(f"{message}. {fix}", "fatal")
        return LimitedRetryError(f"{message}. {fix}", retry_after=0)
    if request.tools and BLAMES_TOOLS.search(wording) and not _NEEDS_RESPONSES.search(wording):
        return failure
    is_setting = str(error.detail.get("param")) in _NEVER_DROPPED
    if is_setting or _UNKNOWN_FIELD.search(wording) or _NEEDS_RESPONSES.search(wording):
        return ProviderError(f"{message}. Check the model's settings and its base URL.", "fatal")
    return failure


def describe_changes(model: str, refused: Iterable[str]) -> Iterator[str]:
    """Yield a notice for each change that affects what is measured, or what it costs."""
    for name in sorted(refused):
        if name in OF_ONE_REQUEST:
            yield (
                f"{model} refused some earlier turns of a tool loop as they were, so they were "
                f"sent {'without their reasoning' if name == STATE else 'as text'}."
            )
        elif not name.startswith(":"):
            what, effect = {
                "stream": ("streaming", ", and `timeout` limits each whole reply"),
                "cache": ("cache marks", ", and prompts may cost their full price"),
                "response_format": (name, ", and the prompt asks for the format"),
            }.get(name, (name, ""))
            yield f"{model} refused {what}. Requests are now sent without{effect}."
