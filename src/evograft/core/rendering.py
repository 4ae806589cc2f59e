"""Looks up a template's variables in a row, and renders its tags with Jinja or mustache."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from evograft.core.errors import InputError
from evograft.core.text import one_line

if TYPE_CHECKING:
    from jinja2 import Environment, nodes

ROW_NAMES = ("item", "inputs", "input", "vars", "row", "doc", "data")  # other tools' names for it

VariablePath = tuple[str, ...]


class UnfilledSlot(InputError):
    """A template names a value that a task lacks, or uses one in a way that it does not allow."""


# A row's values


def split_path(name: str) -> VariablePath:
    """Split `User.Tier` or `user[tier]` into parts that ignore case, spaces and underscores."""
    return tuple(re.sub(r"[\s_-]", "", part).casefold() for part in re.findall(r"[^.\[\]]+", name))


def match_column(
    path: VariablePath, columns: Mapping[VariablePath, Any]
) -> tuple[VariablePath, VariablePath] | None:
    """Split a variable into a column's name and the way into its cell."""
    paths = [path[1:], path] if path[0] in ROW_NAMES and path[1:] else [path]
    if path[0] != "input" and path[:1] in columns:  # `input` is also the task's text
        paths.reverse()
    for each in paths:
        for length in range(len(each), 0, -1):
            if each[:length] in columns:
                return each[:length], each[length:]
    return None


def read_cell(value: Any) -> Any:
    """Read a table's cell as the list, object or truth value that it spells, if it does."""
    if isinstance(value, str):
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        if value.startswith(("[", "{")):
            with suppress(ValueError, RecursionError):
                return json.loads(value)
    return value


class RowValues:
    """Looks up variables in a row. A name that matches exactly wins over one in another case."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    @cached_property
    def _columns(self) -> dict[VariablePath, Any]:
        return {split_path(str(name)): value for name, value in self.values.items()}

    def find(self, path: VariablePath) -> Any:
        """Return a variable's value, or raise `LookupError`."""
        if not path or not (match := match_column(path, self._columns)):
            raise LookupError(path)
        value = self._columns[match[0]]
        for part in match[1]:
            value = read_cell(value)
            if isinstance(value, Mapping):
                value = {split_path(str(key)): each for key, each in value.items()}[(part,)]
            elif isinstance(value, list | tuple) and part.isdecimal():
                value = value[int(part)]
            else:
                raise LookupError(path)
        return value

    def get(self, name: str) -> Any:
        """Return what a name stands for: a cell, dotted columns as an object, or the whole row."""
        if name in self.values:
            return self.values[name]
        if (path := split_path(name)) in self._columns:
            return self._columns[path]
        parts = {
            str(column).partition(".")[2]: value
            for column, value in self.values.items()
            if len(full := split_path(str(column))) > 1 and full[:1] == path
        }
        if parts or name in ROW_NAMES:
            return RowValues(parts or self.values)
        raise KeyError(name)


def _interleave(pieces: Sequence[str], tags: Sequence[str], refer: Callable[[int], str]) -> str:
    """Join the tags with references to the texts between them.

    The space around each text stays in the source, where the engine's rules for trimming see it.
    """
    source = []
    for number, (piece, tag) in enumerate(zip(pieces, [*tags, ""], strict=True)):
        before, text, after = piece.partition(piece.strip()) if piece.strip() else (piece, "", "")
        source += [before, refer(number) if text else "", after, tag]
    return "".join(source)


# Jinja


@cache
def _jinja() -> Environment:
    from jinja2 import StrictUndefined
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Missing(StrictUndefined):
        """False in a condition, and an error in the text."""

        def __bool__(self) -> bool:  # type: ignore[override]
            return False

        def __eq__(self, other: object) -> bool:  # type: ignore[override]
            return isinstance(other, Missing)

        def __ne__(self, other: object) -> bool:  # type: ignore[override]
            return not self == other

    class RowEnvironment(ImmutableSandboxedEnvironment):
        def getitem(self, obj: Any, argument: Any) -> Any:
            if not isinstance(obj, RowValues):
                return super().getitem(obj, argument)
            try:
                return read_cell(obj.get(str(argument)))
            except KeyError:
                return self.undefined(name=argument)

        def getattr(self, obj: Any, attribute: str) -> Any:
            """Prefer a key to a method, so that `order.items` is the data."""
            if isinstance(obj, RowValues) or (isinstance(obj, Mapping) and attribute in obj):
                return self.getitem(obj, attribute)
            return super().getattr(obj, attribute)

    def as_text(value: Any) -> Any:
        return "" if value is None else value.values if isinstance(value, RowValues) else value

    return RowEnvironment(
        undefined=Missing,
        keep_trailing_newline=True,
        finalize=as_text,
        extensions=["jinja2.ext.loopcontrols"],
    )


def parse_jinja(source: str) -> nodes.Template:
    from jinja2 import TemplateSyntaxError

    try:
        return _jinja().parse(source)
    except (TemplateSyntaxError, RecursionError) as error:
        raise _invalid("Jinja", error) from None


@lru_cache(maxsize=64)
def compile_jinja(source: str) -> tuple[Any, frozenset[str], dict[str, set[str]]]:
    """Return the template, the names that it takes, and those of them that are used as data."""
    from jinja2 import TemplateSyntaxError, meta, nodes

    tree = parse_jinja(source)
    if next(tree.find_all((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends)), None):
        raise InputError(
            "The start includes another template, which cannot be filled here. Paste that in, or "
            "have --run-cmd fill it."
        )
    uses: dict[str, set[str]] = {"data": set(), "number": set(), "loop": set()}
    for node in [tree, *tree.find_all(nodes.Node)]:
        children = [getattr(c, "expr", c) for c in node.iter_child_nodes()]  # also an operand's
        names = {child.name for child in children if isinstance(child, nodes.Name)}
        is_number = (type(c.value) in (int, float) for c in children if isinstance(c, nodes.Const))
        if isinstance(node, nodes.Compare | nodes.BinExpr) and any(is_number):
            uses["number"] |= names
        elif isinstance(node, nodes.For) and isinstance(node.iter, nodes.Name):
            uses["loop"].add(node.iter.name)
        is_text_filter = isinstance(node, nodes.Filter) and node.name in _TEXT_FILTERS
        is_equality = isinstance(node, nodes.Operand | nodes.Concat) or (
            isinstance(node, nodes.Compare)
            and any(isinstance(c, nodes.Const) and isinstance(c.value, str) for c in children)
        )
        if not (isinstance(node, nodes.Output) or is_text_filter or is_equality):
            uses["data"] |= names
    try:
        return _jinja().from_string(source), frozenset(meta.find_undeclared_variables(tree)), uses
    except TemplateSyntaxError as error:  # an unknown filter
        raise _invalid("Jinja", error) from None


_TEXT_FILTERS = (
    "capitalize", "d", "default", "e", "escape", "indent", "lower", "replace", "safe", "title",
    "trim", "truncate", "upper", "wordwrap",
)  # fmt: skip


def find_jinja_variables(tree: nodes.Template) -> dict[VariablePath, bool]:
    from jinja2 import TemplateSyntaxError, meta, nodes

    try:
        free = meta.find_undeclared_variables(tree)
    except TemplateSyntaxError as error:
        raise _invalid("Jinja", error) from None
    found: dict[VariablePath, bool] = {}

    def visit(node: Any, is_needed: bool) -> None:
        if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):  # a method
            for child in (node.node.node, *node.args):
                visit(child, is_needed)
            return
        keys, root = [], node
        while isinstance(root, nodes.Getattr) or (
            isinstance(root, nodes.Getitem) and isinstance(root.arg, nodes.Const)
        ):
            keys.append(root.attr if isinstance(root, nodes.Getattr) else str(root.arg.as_const()))
            root = root.node
        if isinstance(root, nodes.Name) and root.name in free:
            path = split_path(".".join([root.name, *reversed(keys)]))
            found[path] = found.get(path, True) and is_needed
            return
        has_default = isinstance(node, nodes.Filter | nodes.Test) and node.name in (
            "d", "default", "defined", "undefined",
        )  # fmt: skip
        for child in node.iter_child_nodes():
            visit(child, is_needed and not has_default)

    visit(tree, True)
    return {path: is_needed for path, is_needed in found.items() if path}


def render_jinja(pieces: Sequence[str], tags: Sequence[str], row: RowValues) -> str:
    tags = [
        # A raw block's text is data already, so only the marks that trim space remain.
        re.sub(r"^\{%([-+]?)\s*(?:end)?raw\s*([-+]?)%\}$", r"{#\1 \2#}", tag)
        for tag in tags
    ]
    template, names, uses = compile_jinja(_interleave(pieces, tags, "{{{{ _texts[{}] }}}}".format))
    context: dict[str, Any] = {"_texts": [piece.strip() for piece in pieces]}
    for name in names - {"_texts"}:
        with suppress(KeyError):
            value = row.get(name)
            if name == "input" and f"{name}." in "".join(tags) and isinstance(value, str):
                value = row
            context[name] = read_cell(value) if name in uses["data"] else value
        if isinstance(cell := context.get(name), str | None) and name in context:
            if name in uses["loop"] and cell:
                raise UnfilledSlot(f"{name!r} is a text, and a loop needs a list, as JSON")
            if name in uses["loop"]:
                context[name] = []
            elif name in uses["number"]:
                with suppress(TypeError, ValueError):
                    context[name] = json.loads(cell or "")
    try:
        return str(template.render(context))
    except Exception as error:  # a filter can raise anything
        raise UnfilledSlot(one_line(str(error), 200)) from None


# Mustache


def find_mustache_variables(tags: Iterable[str]) -> dict[VariablePath, bool]:
    """Inside a section, a name may be a key of its item, so it need not be a column."""
    found: dict[VariablePath, bool] = {}
    depth = 0
    for tag in tags:
        depth -= tag.startswith("{{/")
        if tag[2] not in "!/>" and (path := split_path(tag.strip("{}#^& "))):
            found[path] = found.get(path, False) or not depth
        depth += tag.startswith(("{{#", "{{^"))
    return found


@lru_cache(maxsize=64)
def parse_mustache(source: str) -> Any:
    from pystache import parse
    from pystache.parser import ParsingError

    sections: list[str] = []
    for mark, name in re.findall(r"\{\{([#^/])\s*([^{}]*?)\s*\}\}", source):
        if mark != "/":
            sections.append(name)
        elif sections[-1:] == [name]:
            sections.pop()
        else:
            raise _invalid("mustache", f"{{{{/{name}}}}} closes no open section")
    if sections:  # pystache would drop the text before it
        raise _invalid("mustache", f"the section {sections[-1]!r} is not closed")
    try:
        return parse(source)
    except ParsingError as error:
        raise _invalid("mustache", error) from None


def render_mustache(pieces: Sequence[str], tags: Sequence[str], row: RowValues) -> str:
    from pystache import Renderer
    from pystache.context import KeyNotFoundError

    context: dict[str, Any] = {f"_text{n}": piece.strip() for n, piece in enumerate(pieces)}
    for tag in tags:
        name, dot, _ = tag.strip("{}#^&/ ").partition(".")
        is_section = tag[2] in "#^"
        try:
            value = row.get(name)
        except KeyError:
            context |= {name: False} if is_section else {}
            continue
        value = (
            dict(value.values) if isinstance(value, RowValues) else "" if value is None else value
        )
        context[name] = read_cell(value) if is_section or dot else context.get(name, value)
    renderer = Renderer(escape=lambda text: text, partials={}, missing_tags="strict")
    source = _interleave(pieces, tags, "{{{{_text{}}}}}".format)
    try:
        return str(renderer.render(parse_mustache(source), context))
    except KeyNotFoundError as error:
        raise UnfilledSlot(f"{error.key!r} is undefined") from None


def _invalid(syntax: str, cause: object) -> InputError:
    return InputError(
        f"The start is not valid {syntax}: {one_line(str(cause), 200).rstrip('.')}. Correct it or, "
        "if its braces are plain text, add --template plain."
    )
