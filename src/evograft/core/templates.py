"""Reads a prompt as a Jinja, mustache or `str.format` template, fills it, and checks edits of it.

Only the tags of the start are syntax. All other text, such as an edit or a solver's draft, reaches
the template engine as data, so nothing that a model wrote is ever compiled.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from string import Formatter
from typing import Any

from evograft.core.errors import InputError, Rejected
from evograft.core.rendering import (
    RowValues,
    UnfilledSlot,
    VariablePath,
    compile_jinja,
    find_jinja_variables,
    find_mustache_variables,
    match_column,
    parse_jinja,
    parse_mustache,
    read_cell,
    render_jinja,
    render_mustache,
    split_path,
)
from evograft.core.text import one_line

SYNTAXES = ("jinja", "mustache", "format", "plain")
PLACEHOLDER = re.compile(r"\{\{\s*([^\W\d]\w*)\s*\}\}|\{([^\W\d]\w*)\}")
"""`{name}` or `{{ name }}`, which are filled in every syntax if a column has exactly that name."""

ESCAPES = ("{{", "}}")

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
        found = list(self._scan(self.start))
        slots = {split_path(name): False for each in found if (name := _slot_name(each))}
        tags = [each[0] for each in found if _is_for_engine(each)]
        if self.syntax == "mustache":
            return slots | find_mustache_variables(tags)
        with suppress(InputError):  # `check` reports it
            slots |= find_jinja_variables(parse_jinja("".join(tags))) if tags else {}
        return slots

    def find_columns(self, columns: Iterable[str]) -> dict[str, str]:
        """Map each variable to the column that it reads. A column's name may be dotted."""
        if not self.variables:
            return {}
        named = {split_path(str(column)): column for column in columns}
        found = {}
        for path in self.variables:
            if match := match_column(path, named):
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
            if match := match_column(path, named):
                whole.discard(name := named[match[0]])
                value = values[name]
                for part in match[1]:
                    fields = value if isinstance(value := read_cell(value), Mapping) else {}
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
    def _has_escapes(self) -> bool:
        return "{{" in self.start and _is_format_string(self.start)

    # Filling

    def check(self) -> None:
        """Raise `InputError` if the start is not valid in its syntax."""
        tags = [each[0] for each in self._scan(self.start) if _is_for_engine(each)]
        if self.syntax == "jinja" and tags:
            compile_jinja("".join(tags))
        if self.syntax == "mustache":
            for tag in tags:
                if re.match(r"\{\{(>|#\s*(if|each|unless|with)\s|else\b)", tag):
                    raise InputError(
                        f"The start has {tag}, but Handlebars' helpers and partials cannot be "
                        "filled here. Write it in Jinja, or have --run-cmd fill it."
                    )
            parse_mustache("".join(tags))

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
        render = render_jinja if self.syntax == "jinja" else render_mustache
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
            (tuple(_tidy(each[0]) for each in blocks), _tidy(found[0]))
            for found, blocks in self._nest(text)
            if found[0] not in ESCAPES and (_is_for_engine(found) or self._is_kept(found))
        )

    def _is_kept(self, slot: re.Match[str]) -> bool:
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


def _tidy(tag: str) -> str:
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
        return bool(PLACEHOLDER.fullmatch(tag) or parse_jinja(tag))
    except InputError:
        return False
