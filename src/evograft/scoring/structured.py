"""The `json` scorer."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from evograft.core.errors import InputError
from evograft.core.parsing import json_values
from evograft.core.task import Score, Task
from evograft.scoring.base import CORRECT, Scorer, no_gold, shown, wrong

LISTED_FIELDS = 8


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
        values = json_values(answer)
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
