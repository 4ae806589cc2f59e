"""An error as plain data, since many cannot be pickled, and those that can lose their causes."""

from __future__ import annotations

import traceback
from contextlib import suppress
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

from evograft.core.errors import EvograftError
from evograft.core.secrets import redact

DEEPEST = 8  # causes, of which a chain may be a circle
_STATUS = "status_code", "status", "code"  # by which an HTTP client's errors are judged
_PLAIN = str, int, float, bool, type(None)


class Fault(NamedTuple):
    """`lineage` has the module and the name of each class that it is, its own first."""

    lineage: list[tuple[str, str]]
    text: str
    attributes: dict[str, Any]
    response: dict[str, Any]
    members: list[Fault]
    cause: Fault | None
    trace: str

    @classmethod
    def of(cls, error: BaseException, depth: int = DEEPEST) -> Fault:
        members = error.exceptions if isinstance(error, BaseExceptionGroup) and depth else ()
        cause = error.__cause__ if depth else None
        return cls(
            [(kind.__module__, kind.__name__) for kind in type(error).__mro__],
            redact(str(error)),
            _plain(error, *vars(error), *_STATUS),
            _plain(getattr(error, "response", None), *_STATUS),
            [cls.of(each, depth - 1) for each in members],
            None if cause is None else cls.of(cause, depth - 1),
            redact("".join(traceback.format_tb(error.__traceback__))),
        )

    def as_error(self) -> BaseException:
        """It is of its nearest class that is Python's or ours, and has the names of the others."""
        kind = base = next(filter(None, (self._known(*each) for each in self.lineage)))
        inherited = {(each.__module__, each.__name__) for each in base.__mro__}
        named = [each for each in self.lineage if each not in inherited]
        if not (is_ours := issubclass(base, EvograftError)):
            named = named or self.lineage[:1]  # for its text: a KeyError would quote it again
        for module, name in reversed(named):
            kind = type(name, (kind,), {"__module__": module, "__str__": lambda _: self.text})
        members = [[each.as_error() for each in self.members]] if self.members else []
        error = kind.__new__(kind, self.text, *members)
        error.args, error.__cause__ = (self.text,), self.cause and self.cause.as_error()
        vars(error).update(self.attributes, response=SimpleNamespace(**self.response))
        if self.trace and not is_ours:
            error.add_note(f"On the worker:\n{self.trace.rstrip()}")
        return error

    def _known(self, module: str, name: str) -> type[BaseException] | None:
        if module.partition(".")[0] not in ("builtins", "evograft"):
            return None
        kind = getattr(import_module(module), name, None)
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            return None
        return kind if self.members or not issubclass(kind, BaseExceptionGroup) else None


def _plain(owner: object, *names: str) -> dict[str, Any]:
    found = {}
    for name in names:
        with suppress(Exception):  # it may be missing, or a property that fails
            if type(value := getattr(owner, name)) in _PLAIN:
                found[name] = redact(value) if isinstance(value, str) else value
    return found
