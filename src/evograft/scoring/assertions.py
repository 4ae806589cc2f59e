"""The `assert` scorer, which applies promptfoo's assertions or refuses them by name."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from evograft.core.errors import InputError
from evograft.core.parsing import find_json_values
from evograft.core.task import Score, Task, column_value
from evograft.core.text import as_text, one_line
from evograft.scoring.base import CORRECT, Scorer, missing_gold, quote_text
from evograft.scoring.text import SEARCHED_CHARACTERS, compile_pattern, json_equals


def _equals(reply: str, value: Any) -> bool:
    if isinstance(value, dict | list):
        return _is_json(reply) and json_equals(value, json.loads(reply))
    return reply == as_text(value).strip()


def _is_json(reply: str, value: None = None) -> bool:
    try:
        json.loads(reply)
    except (ValueError, RecursionError):
        return False
    return True


def _has_word_count(reply: str, value: Any) -> bool:
    limits = value if isinstance(value, Mapping) else {"min": value, "max": value}
    count = len(reply.split())
    return int(limits.get("min", 0)) <= count <= int(limits.get("max", count))


_CHECKS: dict[str, Callable[[str, Any], bool]] = {
    "equals": _equals,
    "contains": lambda reply, value: as_text(value) in reply,
    "icontains": lambda reply, value: as_text(value).lower() in reply.lower(),
    "contains-any": lambda reply, items: any(each in reply for each in items),
    "contains-all": lambda reply, items: all(each in reply for each in items),
    "icontains-any": lambda reply, items: any(each.lower() in reply.lower() for each in items),
    "icontains-all": lambda reply, items: all(each.lower() in reply.lower() for each in items),
    "starts-with": lambda reply, value: reply.startswith(as_text(value)),
    "regex": lambda reply, pattern: bool(pattern.search(reply[:SEARCHED_CHARACTERS])),
    "is-json": _is_json,
    "contains-json": lambda reply, _: any(
        isinstance(v, dict | list) for v in find_json_values(reply)
    ),
    "word-count": _has_word_count,
}
_OTHER_TYPES = (
    "javascript|fn|eval|python|ruby|file|webhook|grade|llm-rubric|g-eval|factuality|similar"
    "|model-graded-[a-z-]+|answer-relevance|context-(?:faithfulness|recall|relevance)|classifier"
    "|moderation|select-best|levenshtein|rouge-[nls]|bleu|gleu|meteor|perplexity(?:-score)?|cost"
    "|latency|finish-reason|guardrails|(?:is|contains)-(?:xml|sql|html|refusal|valid-[a-z-]+)"
)
_WRITTEN = re.compile(
    rf"(?P<type>(?:not-)?(?:{'|'.join(_CHECKS)}|{_OTHER_TYPES}))(?:\([\d.]+\))?(?::(?P<value>.*))?",
    re.DOTALL,
)


class Assertion(NamedTuple):
    text: str
    check: Callable[[str], bool]
    weight: float


@dataclass(frozen=True)
class AssertScorer(Scorer):
    """Gives the weighted share of a task's assertions that hold, or 1 if it meets `threshold`."""

    def describe(self, task: Task) -> str:
        texts = "; ".join(each.text for each in self._expected(task)[0])
        return f"The reply must pass its assertions: {one_line(texts, 200)}."

    def _expected(self, task: Task) -> tuple[list[Assertion], float]:
        gold = task.gold if isinstance(task.gold, Mapping) else {"assert": task.gold}
        items = gold.get("assert")
        listed = items if isinstance(items, list | tuple) else [items]
        assertions = [_parse(each, task) for each in listed if each not in (None, "")]
        if not sum(each.weight for each in assertions):
            raise missing_gold()
        return assertions, _read_number("threshold", gold.get("threshold") or 1)

    def _compare(self, expected: tuple[list[Assertion], float], answer: str) -> Score:
        assertions, threshold = expected
        failed = [each for each in assertions if each.weight and not each.check(answer)]
        share = 1 - sum(each.weight for each in failed) / sum(each.weight for each in assertions)
        if not failed or share >= threshold - 1e-9:
            return CORRECT
        return Score(share, f"The reply fails: {one_line('; '.join(e.text for e in failed), 600)}.")


def has_assertions(task: Task) -> bool:
    """Return whether a gold holds assertions, as a list or as a text like `icontains:Haus`."""
    if isinstance(task.gold, Mapping):
        return "assert" in task.gold and task.gold.keys() <= {"assert", "threshold"}
    written = _WRITTEN.fullmatch(task.gold_text.strip())
    name = written["type"].removeprefix("not-") if written else ""
    is_plain_word = "-" not in name and name not in _CHECKS  # as in the label "cost: high"
    return bool(written and not is_plain_word and (written["value"] or "-" in name))


def _parse(item: Any, task: Task) -> Assertion:
    if not isinstance(item, Mapping):
        written = _WRITTEN.fullmatch(text := as_text(item).strip())
        is_typed = written and (written["value"] is not None or "-" in written["type"])
        item = written.groupdict() if written and is_typed else {"type": "equals", "value": text}
    kind, value = (
        str(item.get("type", "$ref" if "$ref" in item else "")),
        _fill(item.get("value"), task),
    )
    name, value = kind.removeprefix("not-"), value.strip() if isinstance(value, str) else value
    if name not in _CHECKS:
        raise _refuse(f"{kind!r} is not supported")
    if item.get("transform") or (isinstance(value, str) and value.startswith("file://")):
        raise _refuse(f"{kind!r} has a transform or a value in a file, which is not supported")
    if name.endswith("json") and value:
        raise _refuse(f"{kind!r} has a schema, which is not supported")
    if not name.endswith("json") and value in (None, "", []):
        raise _refuse(f"{kind!r} has no value")
    text = kind if value is None else f"{kind} {quote_text(as_text(value))}"
    if name.endswith(("-any", "-all")):
        items = value if isinstance(value, list | tuple) else as_text(value).split(",")
        value = [each for each in (as_text(each).strip() for each in items) if each]
    elif name == "regex":  # JavaScript names a group without the P
        value = compile_pattern(re.sub(r"\(\?<(?=\w)", "(?P<", as_text(value)))
    elif name == "word-count":
        for limit in value.values() if isinstance(value, Mapping) else [value]:
            if not as_text(limit).isdecimal():
                raise _refuse(f"{kind!r} needs a whole number, or min and max")
    weight = _read_number("weight", item.get("weight", 1))
    return Assertion(text, lambda reply: _CHECKS[name](reply, value) == (name == kind), weight)


def _fill(value: Any, task: Task) -> Any:
    """Replace each `{{name}}` in a value with the task's column of that name."""

    def look_up(slot: re.Match[str]) -> str:
        if (found := column_value(task, slot[1])) is None:
            raise _refuse(f"has {quote_text(slot[0])}, which names no column")
        return as_text(found)

    if isinstance(value, list | tuple):
        return [_fill(each, task) for each in value]
    return re.sub(r"\{\{([^{}]*)\}\}", look_up, value) if isinstance(value, str) else value


def _read_number(name: str, value: Any) -> float:
    if not re.fullmatch(r"\d{1,9}(?:\.\d+)?|\.\d+", as_text(value).strip()):
        raise InputError(f"Its {name} must be a number, 0 or more, not {value!r:.40}.")
    return float(value)


def _refuse(cause: str) -> InputError:
    return InputError(
        f"Its assertion {cause}. Remove it, or score with --score-cmd or --score judge. "
        f"These are applied, also with not-: {', '.join(_CHECKS)}."
    )
