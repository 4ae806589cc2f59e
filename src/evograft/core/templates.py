"""Reads a prompt as a Jinja, mustache or `str.format` template, fills it, and checks edits of it.

Only the tags of the start are syntax. All other text, such as an edit or a solver's draft, reaches
the template engine as data, so nothing that a model wrote is ever compiled.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from string import Formatter
from typing import TYPE_CHECKING, Any

from evograft.core.errors import InputError, Rejected
from evograft.core.text import one_line

if TYPE_CHECKING:
    from jinja2 import Environment, nodes

SYNTAXES = ("jinja", "mustache", "format", "plain")
PLACEHOLDER = re.compile(r"\{\{\s*([^\W\d]\w*)\s*\}\}|\{([^\W\d]\w*)\}")
"""`{name}` or `{{ name }}`, which are filled in every syntax if a column has exactly that name."""

ESCAPES = ("{{", "}}")
ROW_NAMES = ("item", "inputs", "input", "vars", "row", "doc", "data")
"""What other tools' templates call the whole row, as in `{{ item.question }}`."""
VariablePath = tuple[str, ...]

_NAME = r"[^\W\d]\w{0,80}+"
_WORDS = rf"{_NAME}(?:[ -](?!(?:if|else|or|and|not|in|is)\b){_NAME}){{1,6}}"  # a column's header
_SLOT = (
    rf"\{{(?P<field>{_WORDS}|{_NAME}(?:\.\w++|\[\w++\]){{0,8}})"
    r"(?P<conversion>![rs])?(?::(?P<spec>[<>^+]?\d{0,3},?(?:\.\d{1,2})?[dfe%]?)(?<!:))?\}"
)
_QUOTED = r"\"[^\"\n]{0,500}+\"|'[^'\n]{0,500}+'"
_TAGS = {
    "jinja": re.compile(
        rf"\{{\{{\s*(?P<header>{_WORDS})\s*\}}\}}"
        rf"|\{{\{{(?!\{{)(?:{_QUOTED}|(?!\}}\}}|\{{\{{).){{1,1000}}+\}}\}}"
        rf"|\{{%(?:{_QUOTED}|(?!%\}}|\{{%).){{1,2000}}+%\}}"
        rf"|\{{#(?:(?!#\}}|\{{#).){{0,5000}}+#\}}|{_SLOT}",
        re.DOTALL,
    ),
    "mustache": re.compile(
        r"\{\{\{[^{}\n]{1,200}+\}\}\}|\{\{![^{}]{0,5000}+\}\}"
        rf"|\{{\{{[#^/&>]?[\w\s.@-]{{1,200}}+\}}\}}|{_SLOT}"
    ),
    "format": re.compile(rf"\{{\{{|\}}\}}|{_SLOT}"),
}
_SINGLE_SLOT = re.compile(rf"(?<!\{{){_SLOT}")
_MUSTACHE_MARK = re.compile(r"\{\{[#^/]\s*[^\W\d][\w .]*\}\}|\{\{\{\s*[\w.]+\s*\}\}\}|\{\{[!&>]")
_JINJA_BLOCK = re.compile(r"\{%[-+]?\s*(\w+)")
_OPENER = re.compile(r"\{[{%#]")
_BRANCHES = ("else", "elif")
# What stands before braces that are notation and not a slot, as in \boxed{x} or ${HOME}.
_NOTATION = re.compile(r"(\\[A-Za-z]+(\{[^{}]*\})*|[\^$]|\W_|\b\w_)\Z")
_LATEX_COMMAND = re.compile(r"\\(?!n)[a-z]{3,}(\{[^{}]*\})*\Z")  # \n may be a typed line break


class UnfilledSlot(InputError):
    """A template names a value that a task lacks, or uses one in a way that it does not allow."""


@dataclass(frozen=True)
class Template:
    """The syntax of a start, and its text. With `plain`, only a `PLACEHOLDER` is filled."""

    syntax: str = "plain"
    start: str = ""

    @staticmethod
    @lru_cache(maxsize=256)
    def read(start: str, syntax: str | None = None) -> Template:
        """Return the template of a start, in the given syntax or else in the one that it shows."""
        syntax = syntax or _detect_syntax(start)
        return Template(syntax, "" if syntax == "plain" else start)

    # What the start names

    @cached_property
    def tags(self) -> frozenset[str]:
        """The texts that are syntax, wherever they stand in a later version."""
        return frozenset(found[0] for found in self._scan(self.start))

    @property
    def is_strict(self) -> bool:
        """Whether an engine reads all of the text, so that a stray brace can break it."""
        return self.syntax in ("jinja", "mustache") or self._has_escapes

    @cached_property
    def variables(self) -> dict[VariablePath, bool]:
        """Each value that the start reads, such as `("user", "tier")`, and whether it must exist.

        One that is missing is text if it stands in single braces, and is false in a condition.
        """
        names = filter(None, map(_slot_name, self._scan(self.start)))
        slots = {split_path(name): False for name in names}
        tags = self._engine_tags
        if self.syntax == "mustache":
            return slots | _find_mustache_variables(tags)
        with suppress(InputError):  # `check` reports it
            slots |= _find_jinja_variables(_parse_jinja("".join(tags))) if tags else {}
        return slots

    def find_columns(self, columns: Iterable[str]) -> dict[str, str]:
        """Map each variable to the column that it reads. A column's name may be dotted."""
        if not self.variables:
            return {}
        named = {split_path(str(column)): column for column in columns}
        found = {}
        for path in self.variables:
            if match := _match_column(path, named):
                found[".".join(path)] = named[match[0]]
            else:  # it may be an object whose parts are columns
                found |= {".".join(k): v for k, v in named.items() if k[: len(path)] == path}
        return found

    def read_values(self, values: Mapping[str, Any]) -> Iterator[Any]:
        """Yield the value of each variable that a row has."""
        row = RowValues(values)
        for path in self.variables:
            with suppress(LookupError):
                yield row.find(path)

    def read_columns(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the cells that the start reads, by name. Of an object, only those fields."""
        named = {split_path(str(column)): column for column in values}
        whole = {*self.find_columns(values).values()}
        found: dict[str, Any] = {}
        for path in self.variables:
            if match := _match_column(path, named):
                whole.discard(name := named[match[0]])
                value = values[name]
                for part in match[1]:
                    fields = value if isinstance(value := _read_cell(value), Mapping) else {}
                    if not (keys := [key for key in fields if split_path(str(key)) == (part,)]):
                        value = None if fields else value
                        break
                    name, value = f"{name}.{keys[0]}", fields[keys[0]]
                found |= {} if value is None else {name: value}
        return found | {name: value for name, value in values.items() if name in whole}

    def list_slots(self) -> list[str]:
        """List the names in single braces, without those that are notation, such as LaTeX's."""
        return [
            name
            for each in self._scan(self.start)
            if (name := _slot_name(each)) and not is_notation(self.start, each.start())
        ]

    def has_tags(self, text: str) -> bool:
        """Return whether a part of a prompt holds a tag that Jinja or mustache has to fill."""
        return any(_is_for_engine(each) and each[0] in self.tags for each in self._scan(text))

    def is_latex(self, found: re.Match[str]) -> bool:
        r"""Return whether braces are a command's argument, as in `\boxed{A}`, and so no slot."""
        if self.syntax == "plain" or not _SINGLE_SLOT.fullmatch(found[0]):
            return False
        start = found.start()
        return bool(_LATEX_COMMAND.search(found.string, max(0, start - 80), start))

    def _scan(self, text: str) -> Iterator[re.Match[str]]:
        """Yield whatever is written as a tag of this syntax, outside Jinja's raw blocks."""
        if self.syntax == "plain":
            return
        has_escapes = self.syntax != "format" or self._has_escapes
        is_raw = False
        for found in (_TAGS[self.syntax] if has_escapes else _SINGLE_SLOT).finditer(text):
            word = _block_word(found[0])
            if (is_raw and word != "endraw") or self.is_latex(found):
                continue
            is_raw = word == "raw"
            is_expression = self.syntax == "jinja" and found[0].startswith("{{")
            if not is_expression or found["header"] or _is_expression(found[0]):
                yield found

    @cached_property
    def _engine_tags(self) -> list[str]:
        return [each[0] for each in self._scan(self.start) if _is_for_engine(each)]

    @cached_property
    def _has_escapes(self) -> bool:
        return "{{" in self.start and _is_format_string(self.start)

    # Filling

    def check(self) -> None:
        """Raise `InputError` if the start is not valid in its syntax."""
        tags = self._engine_tags
        if self.syntax == "jinja" and tags:
            _compile_jinja("".join(tags))
        if self.syntax == "mustache":
            for tag in tags:
                if re.match(r"\{\{(>|#\s*(if|each|unless|with)\s|else\b)", tag):
                    raise InputError(
                        f"The start has {tag}, but Handlebars' helpers and partials cannot be "
                        "filled here. Write it in Jinja, or have --run-cmd fill it."
                    )
            _parse_mustache("".join(tags))

    def fill(self, text: str, values: Mapping[str, Any]) -> str:
        """Return a version of the start, or a part of one, filled with a row's `values`."""
        row, pieces, tags, end, is_raw = RowValues(values), [""], [], 0, False

        def literal(piece: str) -> str:
            if is_raw or (self.syntax == "format" and self._has_escapes):
                return piece
            return PLACEHOLDER.sub(
                lambda m: m[0] if self.is_latex(m) else str(values.get(m[1] or m[2], m[0])), piece
            )

        for found in self._scan(text):
            if (tag := found[0]) not in self.tags:
                continue
            pieces[-1] += literal(text[end : found.start()])
            end, is_raw = found.end(), _block_word(tag) == "raw"
            if _is_for_engine(found):
                tags.append(tag)
                pieces.append("")
            else:
                pieces[-1] += tag[0] if tag in ESCAPES else _fill_slot(found, row)
        pieces[-1] += literal(text[end:])
        if not tags:
            return pieces[0]
        render = _render_jinja if self.syntax == "jinja" else _render_mustache
        return render(pieces, tags, row)

    # Edits

    def check_edit(self, text: str) -> None:
        """Raise `Rejected` if `text` has lost, added or broken any of the start's syntax.

        A tag may be moved or repeated, but not into or out of a loop or a condition.
        """
        if self.syntax == "plain":
            return
        old, new = self._start_structure, self._structure(text)
        for (blocks, tag), count in old.items():
            if new[blocks, tag] < (count if _is_block(tag) else 1):
                where = f" inside {blocks[-1]}" if blocks else ""
                raise Rejected("placeholder_lost", f"{one_line(tag)!r} has to stay{where}")
        if self.is_strict and (added := [tag for blocks, tag in new if (blocks, tag) not in old]):
            raise Rejected("broken_template", f"{one_line(added[0])!r} is a new tag, or has moved")
        if self.syntax == "format":
            if self._has_escapes and not _is_format_string(text):
                raise Rejected("broken_template", "a brace that is text is written {{ or }}")
        elif self._count_stray_openers(text) > self._count_stray_openers(self.start):
            raise Rejected("broken_template", "text cannot hold {{, {% or {#, which open a tag")
        elif [t for _, t in new.elements() if _is_block(t)] and self._is_valid:
            try:
                Template(self.syntax, text).check()
            except InputError:
                raise Rejected("broken_template", "its tags no longer pair up") from None

    def find_outermost_block(self, text: str, position: int) -> int:
        """Return where the outermost loop or condition around a position opens, or the position."""
        for found, blocks in self._nest(text):
            if found.start() >= position:
                return text.rfind("\n", 0, blocks[0].start()) + 1 if blocks else position
        return position

    @cached_property
    def _is_valid(self) -> bool:
        try:
            self.check()
        except InputError:  # the user's own code may fill it with another engine
            return False
        return True

    @cached_property
    def _start_structure(self) -> Counter[tuple[tuple[str, ...], str]]:
        return self._structure(self.start)

    def _structure(self, text: str) -> Counter[tuple[tuple[str, ...], str]]:
        """Count each tag under the blocks that it is in. Spaces in a tag make no difference."""
        return Counter(
            (tuple(_normalise_tag(each[0]) for each in blocks), _normalise_tag(found[0]))
            for found, blocks in self._nest(text)
            if found[0] not in ESCAPES and (_is_for_engine(found) or self._counts_as_slot(found))
        )

    def _counts_as_slot(self, slot: re.Match[str]) -> bool:
        """Whether braces count as a slot. Beside a template's own tags, new ones are mere text."""
        if self.syntax == "format":
            return self._has_escapes or not is_notation(slot.string, slot.start())
        return slot[0].startswith("{{") or slot[0] in self.tags

    def _nest(self, text: str) -> Iterator[tuple[re.Match[str], tuple[re.Match[str], ...]]]:
        """Yield each tag with the tags that opened the blocks and branches around it."""
        found = list(self._scan(text))
        closed = {_block_word(each[0]) for each in found}
        blocks: list[list[re.Match[str]]] = []
        for each in found:
            yield each, tuple(tag for block in blocks for tag in block)
            word = _block_word(each[0])
            if word.startswith("end") or each[0].startswith("{{/"):
                del blocks[-1:]
            elif word in _BRANCHES and blocks:
                blocks[-1].append(each)
            elif each[0].startswith(("{{#", "{{^")) or (
                word and f"end{word}" in closed and not (word == "set" and "=" in each[0])
            ):
                blocks.append([each])

    def _count_stray_openers(self, text: str) -> int:
        outside, end, is_raw = [], 0, False
        for found in self._scan(text):
            outside.append("" if is_raw else text[end : found.start()])
            end, is_raw = found.end(), _block_word(found[0]) == "raw"
        rest = " ".join([*outside, text[end:]])
        return len(_OPENER.findall(rest)) if self.syntax == "jinja" else rest.count("{{")


def is_notation(text: str, position: int) -> bool:
    """Return whether the braces that open at a position belong to LaTeX or a shell."""
    return bool(_NOTATION.search(text[max(0, position - 80) : position]))


def _detect_syntax(text: str) -> str:
    if _JINJA_BLOCK.search(text) and "%}" in text:
        return "jinja"
    if _MUSTACHE_MARK.search(text):
        return "mustache"
    tags = [each for each in Template("jinja", text)._scan(text) if each[0].startswith("{{")]
    named = [each for each in tags if re.search(r"[^\W\d]", re.sub(_QUOTED, "", each[0]))]
    is_latex = (
        re.search(r"\\[A-Za-z]+\Z", text[max(0, m.start() - 40) : m.start()]) for m in named
    )
    return "format" if all(is_latex) else "jinja"  # \boxed{{answer}} is str.format's


def _is_format_string(text: str) -> bool:
    """Return whether `str.format` takes the text, and it has at least one named field."""
    try:
        fields = [name for _, name, _, _ in Formatter().parse(text) if name is not None]
    except ValueError:
        return False
    return bool(fields) and all(_SINGLE_SLOT.fullmatch(f"{{{name}}}") for name in fields)


def _slot_name(found: re.Match[str]) -> str | None:
    return found["field"] or found.groupdict().get("header")


def _is_for_engine(found: re.Match[str]) -> bool:
    return found[0] not in ESCAPES and not _slot_name(found)


def _block_word(tag: str) -> str:
    return found[1] if (found := _JINJA_BLOCK.match(tag)) else ""


def _is_block(tag: str) -> bool:
    return tag.startswith(("{%", "{{#", "{{^", "{{/"))


def _normalise_tag(tag: str) -> str:
    return re.sub(r"^\{\{\s*(.*?)\s*\}\}$", r"{{\1}}", " ".join(tag.split()))


def _fill_slot(found: re.Match[str], row: RowValues) -> str:
    name = _slot_name(found) or ""
    try:
        if name in row.values:
            value = row.values[name]
        elif is_notation(found.string, found.start()):
            return found[0]
        else:
            value = row.find(split_path(name))
    except LookupError:
        if found[0].startswith("{{"):
            raise UnfilledSlot(f"{name!r} is undefined") from None
        return found[0]
    value = repr(value) if found["conversion"] == "!r" else "" if value is None else value
    if not (spec := found["spec"]):
        return str(value)
    for convert in (lambda same: same, int, float):  # a table's cells are text
        with suppress(TypeError, ValueError):
            return format(convert(value), spec)
    raise UnfilledSlot(f"{one_line(str(value))!r} does not fit {found[0]}")


@lru_cache(maxsize=4_096)
def _is_expression(tag: str) -> bool:
    """Return whether double braces hold a Jinja expression, and not JSON or the like."""
    try:
        return bool(PLACEHOLDER.fullmatch(tag) or _parse_jinja(tag))
    except InputError:
        return False


# A row's values


def split_path(name: str) -> VariablePath:
    """Split `User.Tier` or `user[tier]` into parts that ignore case, spaces and underscores."""
    return tuple(re.sub(r"[\s_-]", "", part).casefold() for part in re.findall(r"[^.\[\]]+", name))


def _match_column(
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


def _read_cell(value: Any) -> Any:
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
        if not path or not (match := _match_column(path, self._columns)):
            raise LookupError(path)
        value = self._columns[match[0]]
        for part in match[1]:
            value = _read_cell(value)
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
                return _read_cell(obj.get(str(argument)))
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


def _parse_jinja(source: str) -> nodes.Template:
    from jinja2 import TemplateSyntaxError

    try:
        return _jinja().parse(source)
    except (TemplateSyntaxError, RecursionError) as error:
        raise _invalid("Jinja", error) from None


@lru_cache(maxsize=64)
def _compile_jinja(source: str) -> tuple[Any, frozenset[str], dict[str, set[str]]]:
    """Return the template, the names that it takes, and those of them that are used as data."""
    from jinja2 import TemplateSyntaxError, meta, nodes

    tree = _parse_jinja(source)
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


def _find_jinja_variables(tree: nodes.Template) -> dict[VariablePath, bool]:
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


def _render_jinja(pieces: Sequence[str], tags: Sequence[str], row: RowValues) -> str:
    tags = [
        # A raw block's text is data already, so only the marks that trim space remain.
        re.sub(r"^\{%([-+]?)\s*(?:end)?raw\s*([-+]?)%\}$", r"{#\1 \2#}", tag)
        for tag in tags
    ]
    template, names, uses = _compile_jinja(_interleave(pieces, tags, "{{{{ _texts[{}] }}}}".format))
    context: dict[str, Any] = {"_texts": [piece.strip() for piece in pieces]}
    for name in names - {"_texts"}:
        with suppress(KeyError):
            value = row.get(name)
            if name == "input" and f"{name}." in "".join(tags) and isinstance(value, str):
                value = row
            context[name] = _read_cell(value) if name in uses["data"] else value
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


def _find_mustache_variables(tags: Iterable[str]) -> dict[VariablePath, bool]:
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
def _parse_mustache(source: str) -> Any:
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


def _render_mustache(pieces: Sequence[str], tags: Sequence[str], row: RowValues) -> str:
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
        context[name] = _read_cell(value) if is_section or dot else context.get(name, value)
    renderer = Renderer(escape=lambda text: text, partials={}, missing_tags="strict")
    source = _interleave(pieces, tags, "{{{{_text{}}}}}".format)
    try:
        return str(renderer.render(_parse_mustache(source), context))
    except KeyNotFoundError as error:
        raise UnfilledSlot(f"{error.key!r} is undefined") from None


def _invalid(syntax: str, cause: object) -> InputError:
    return InputError(
        f"The start is not valid {syntax}: {one_line(str(cause), 200).rstrip('.')}. Correct it or, "
        "if its braces are plain text, add --template plain."
    )
