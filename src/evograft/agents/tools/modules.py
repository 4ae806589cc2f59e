"""Reads and extends Python modules as text. Model-written code is never imported out here."""

from __future__ import annotations

import ast
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from evograft.core.errors import Rejected
from evograft.core.syntax import module_in

_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_KEPT = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign


class Function(NamedTuple):
    """`parameters` holds each one's JSON schema."""

    name: str
    about: str
    parameters: dict[str, dict[str, Any]]
    required: list[str]
    source: str

    def schema(self, skip: int = 0) -> dict[str, Any]:
        properties = dict([*self.parameters.items()][skip:])
        required = [name for name in self.required if name in properties]
        return {"type": "object", "properties": properties, "required": required}


def parsed(source: str) -> list[ast.stmt]:
    try:
        return module_in(source.encode(errors="replace")).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Rejected("syntax", f"{type(error).__name__}: {error}") from None


def functions_in(source: str) -> dict[str, Function]:
    """The public ones, in order."""
    lines, found = _lines(source), {}
    for node in parsed(source):
        if isinstance(node, ast.FunctionDef) and node.name.isascii() and node.name[0] != "_":
            given = node.args
            every = [*given.posonlyargs, *given.args]
            needed = every[: len(every) - len(given.defaults)]
            needed += [a for a, d in zip(given.kwonlyargs, given.kw_defaults, strict=True) if not d]
            found[node.name] = Function(
                node.name,
                ast.get_docstring(node) or "",
                {each.arg: _schema(each.annotation) for each in (*every, *given.kwonlyargs)},
                [each.arg for each in needed],
                "".join(lines[_span(node)]).rstrip(),
            )
    return found


def offered(source: str) -> dict[str, Function]:
    """Those that `__all__` lists, if it is there."""
    found = functions_in(source)
    for node in parsed(source):
        if isinstance(node, ast.Assign) and _name(node) == "__all__":
            with suppress(ValueError, TypeError):
                return {name: found[name] for name in ast.literal_eval(node.value) if name in found}
    return found


def offering(source: str, names: list[str]) -> str:
    return extended(source, f"__all__ = {json.dumps(names)}")


def extended(source: str, code: str) -> str:
    """Each definition in `code` replaces the one of its name, or is added. Calls are left out."""
    for node in parsed(code):
        if not isinstance(node, _KEPT):
            continue
        text, lines = "".join(_lines(code)[_span(node)]).rstrip() + "\n", _lines(source)
        held = parsed(source)
        if same := [each for each in held if _name(each) == _name(node)]:
            lines[_span(same[-1])] = [text]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            first = next((each for each in held if not _opens(each)), None)
            opening = held[: held.index(first)] if first else held
            future = getattr(node, "module", "") == "__future__"
            opening = [each for each in opening if isinstance(each, ast.Expr) or not future]
            lines.insert(_span(opening[-1]).stop if opening else 0, text)
        else:
            lines = [source.rstrip(), "\n\n\n" if source.strip() else "", text]
        source = "".join(lines)
    parsed(source)
    return source


def without_uses(source: str, name: str) -> str:
    """Less the statements at the top level that use this function."""
    lines = _lines(source)
    for node in reversed(parsed(source)):
        mentions = any(getattr(each, "id", None) == name for each in ast.walk(node))
        if mentions and not isinstance(node, ast.FunctionDef | ast.ClassDef):
            del lines[_span(node)]
    return "".join(lines).rstrip() + "\n"


def _lines(source: str) -> list[str]:
    return [f"{line}\n" for line in re.split(r"\r\n?|\n", source.rstrip())] if source else []


def _span(node: ast.stmt) -> slice:
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    return slice(first - 1, node.end_lineno)


def _opens(node: ast.stmt) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or isinstance(node, ast.Import | ast.ImportFrom)


def _name(node: ast.stmt) -> str:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
    if isinstance(node, ast.Import | ast.ImportFrom):
        return ast.unparse(node)
    return str(getattr(node, "name", ""))


def _schema(hint: ast.expr | None) -> dict[str, Any]:
    inner = hint.slice if isinstance(hint, ast.Subscript) else None
    outer = hint.value if isinstance(hint, ast.Subscript) else hint
    kind = _TYPES.get(getattr(outer, "id", "").lower())
    if kind == "array":
        return {"type": kind, "items": _schema(inner)}
    return {"type": kind} if kind else {}
