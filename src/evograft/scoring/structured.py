"""The `json` scorer."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from evograft.core.errors import InputError
from evograft.core.task import Score, Task
from evograft.scoring.base import CORRECT, Scorer, no_gold, shown, wrong

FALSE_STARTS = 100  # each one can cost a pass over the text
LISTED_FIELDS = 8
_OPENING = re.compile(r'\{\s*+["}]|\[\s*+(?:[-\d"{\[\]]|true|false|null)')


@dataclass(frozen=True)
class Json(Scorer):
    def _expected(self, task: Task) -> Any:
        if task.gold is None:
            raise no_gold()
        try:
            return json.loads(task.gold_text)
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"Its gold answer, {shown(str(task.gold))}, is not JSON ({error}). "
                "Correct it, or choose another scorer."
            ) from None

    def _compare(self, expected: Any, answer: str) -> Score:
        values = _values(answer)
        if not values:
            return wrong([_written(expected)], answer, "The reply holds no valid JSON.")
        found = next((v for v in reversed(values) if type(v) is type(expected)), values[-1])
        if _same(expected, found):
            return CORRECT
        if not (isinstance(expected, dict) and isinstance(found, dict)):
            return wrong([_written(expected)], _written(found))
        keys = list(expected | found)
        faults = [fault for key in keys if (fault := _fault(key, expected, found))]
        right = len(keys) - len(faults)
        summary = f"{right} of {len(keys)} fields are right."
        return Score(right / len(keys), " ".join([summary, *faults[:LISTED_FIELDS]]))


def _values(answer: str) -> list[Any]:
    """The whole reply if it is JSON, or else its fenced blocks, or else what its prose holds."""
    blocks = (re.sub(r"\A[A-Za-z]\w*\n", "", block) for block in answer.split("```")[1::2])
    return (
        list(_parsed(answer))
        or [value for block in blocks for value in _parsed(block)]
        or list(_embedded(answer))
    )


def _parsed(text: str) -> Iterator[Any]:
    try:
        yield json.loads(text)
    except (ValueError, RecursionError):
        return


def _embedded(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder()
    position = failures = 0
    while failures < FALSE_STARTS and (opening := _OPENING.search(text, position)):
        try:
            value, position = decoder.raw_decode(text, opening.start())
        except json.JSONDecodeError as error:
            position, failures = max(error.pos, opening.start() + 1), failures + 1
        except (ValueError, RecursionError):
            return
        else:
            yield value


def _same(expected: Any, found: Any) -> bool:
    """Equality, except that true is not 1."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return expected.keys() == found.keys() and all(_same(expected[k], found[k]) for k in found)
    if isinstance(expected, list) and isinstance(found, list):
        return len(expected) == len(found) and all(map(_same, expected, found))
    return isinstance(expected, bool) == isinstance(found, bool) and bool(expected == found)


def _fault(key: str, expected: dict[str, Any], found: dict[str, Any]) -> str:
    if key not in expected:
        return f"{shown(key)} should not be there."
    if key in found and _same(expected[key], found[key]):
        return ""
    seen = f"found {shown(_written(found[key]))}" if key in found else "but it is missing"
    return f"{shown(key)}: expected {shown(_written(expected[key]))}, {seen}."


def _written(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        return "(deeply nested JSON)"
