"""The names that evaluators import from `openevolve`. Only sandboxed evaluators see them."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NoReturn


@dataclass
class EvaluationResult:
    metrics: dict[str, Any]
    artifacts: dict[str, str | bytes] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, metrics: dict[str, Any]) -> EvaluationResult:
        return cls(metrics)

    def to_dict(self) -> dict[str, Any]:
        return self.metrics


class _Driver:
    """Some evaluators import these for a `__main__` block, which never runs here."""

    def __new__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("An evaluator cannot start OpenEvolve. Use `evograft program`.")


def install() -> None:
    package, results = ModuleType("openevolve"), ModuleType("openevolve.evaluation_result")
    vars(results).update(EvaluationResult=EvaluationResult)
    vars(package).update(
        __path__=[],
        evaluation_result=results,
        EvaluationResult=EvaluationResult,
        Config=_Driver,
        OpenEvolve=_Driver,
    )
    sys.modules.update({module.__name__: module for module in (package, results)})
