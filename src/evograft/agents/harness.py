"""Reads and edits an agent's folder: its instructions, skills, functions, tools and lessons.

Model-written code is handled here as text alone. Only the sandbox imports it.
"""

from __future__ import annotations

import ast
import json
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from evograft.agents.llm import LLMAgent
from evograft.core.artifact import INSTRUCTIONS_FILE
from evograft.core.attachments import add_text
from evograft.core.chat import Message
from evograft.core.errors import InputError, Rejected
from evograft.core.parsing import parse_module
from evograft.core.prompts import PromptFormat, holds_text
from evograft.core.settings import parse_settings, real, whole
from evograft.core.task import Task
from evograft.core.text import one_line
from evograft.core.tool_descriptions import DESCRIPTIONS_FILE, parse_descriptions
from evograft.dataloader.source import EditableFiles
from evograft.strategies.tree import PINS_SUFFIX, SKILL_FILE, read_front_matter

# The files and folders of a harness, beside its instructions.
SKILLS, TOOLS, LIBRARY, CODE, RETRIEVAL = "skills", "tools", "library.py", "agent.py", "recall.json"
EXPERIENCE = "experience.md"
LESSONS_SHOWN, LESSON_CHARS = 3, 1_000
PORTABLE = "@_text_results\n"  # decorates a library function that also works on a plain object

_EXPERIENCE_BLOCK = re.compile(r"<experience>\n(?:- [^\n]*\n)+</experience>\n")
_EXPERIENCE_TAG = re.compile(r"<(?=[\s/]*experience)", re.IGNORECASE)
_JSON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_DEFINITIONS = (
    ast.Import,
    ast.ImportFrom,
    ast.FunctionDef,
    ast.ClassDef,
    ast.Assign,
    ast.AnnAssign,
)


@dataclass(frozen=True)
class RetrievalSettings:
    """Which functions and tools a task is offered: the `top` nearest, or all above `threshold`."""

    top: int = whole(5)
    threshold: float | None = real(None)
    embedder: str = "auto"


class SkillInfo(NamedTuple):
    """Says when a skill applies, and where its files are."""

    description: str
    folder: str  # with its closing slash, or empty


class Harness:
    """The files that an agent works from. A plain text stands for its instructions."""

    def __init__(self, given: str | Mapping[str, str]) -> None:
        texts = given.with_frozen() if isinstance(given, EditableFiles) else given
        self.files = {INSTRUCTIONS_FILE: texts} if isinstance(texts, str) else dict(texts)
        self.instructions = self.files.get(INSTRUCTIONS_FILE, "")

    @cached_property
    def skills(self) -> dict[str, SkillInfo]:
        found = {}
        for file, text in sorted(self.files.items()):
            if PurePosixPath(file).name == SKILL_FILE and (fields := read_front_matter(text)):
                skill = SkillInfo(str(fields.get("description", "")), file.removesuffix(SKILL_FILE))
                found[str(fields.get("name") or PurePosixPath(file).parent.name)] = skill
        return found

    @cached_property
    def functions(self) -> dict[str, FunctionInfo]:
        """The library's functions, each of which takes the environment as its first argument."""
        return exported_functions(self.files.get(LIBRARY, ""))

    @cached_property
    def tools(self) -> dict[str, FunctionInfo]:
        """The tools, each of which is the function in the file of its name."""
        found = {}
        for file, text in sorted(self.files.items()):
            if file == tool_file(name := PurePosixPath(file).stem):
                with suppress(KeyError):
                    found[name] = parse_functions(text)[name]
        return found

    @cached_property
    def lessons(self) -> list[str]:
        lines = self.files.get(EXPERIENCE, "").split("\n")
        return [*filter(None, (one_line(line, LESSON_CHARS).removeprefix("- ") for line in lines))]

    @cached_property
    def descriptions(self) -> dict[str, str]:
        """What the agent is told of the user's tools, in place of their own descriptions."""
        return parse_descriptions(self.files.get(DESCRIPTIONS_FILE, "{}"))

    @cached_property
    def retrieval(self) -> RetrievalSettings | None:
        if RETRIEVAL not in self.files:
            return None
        try:
            return parse_settings(RetrievalSettings, json.loads(self.files[RETRIEVAL]))
        except (ValueError, RecursionError) as error:
            raise Rejected("syntax", f'{RETRIEVAL} must be like {{"top": 5}}. {error}') from None

    def check(self) -> None:
        """Refuse a user's folder that is malformed, or that holds nothing an agent reads."""
        for file, text in self.files.items():
            if PurePosixPath(file).name == SKILL_FILE and not read_front_matter(text):
                raise InputError(f"{file} must open with plain YAML between two lines of ---.")
            try:
                if file in (LIBRARY, CODE, tool_file(PurePosixPath(file).stem)):
                    parse_statements(text)
            except Rejected as fault:
                raise InputError(f"{file} is not valid Python. {fault.detail}") from None
        if CODE in self.files and "solve" not in parse_functions(self.files[CODE]):
            raise InputError(f"{CODE} must define solve(task, world).")
        try:
            used = self.skills, self.tools, self.retrieval, self.descriptions
        except Rejected as fault:
            raise InputError(fault.detail) from None
        if not any(used) and not self.files.keys() & {INSTRUCTIONS_FILE, CODE, LIBRARY, EXPERIENCE}:
            raise InputError(
                f"The folder holds nothing that an agent reads. Add {INSTRUCTIONS_FILE}, a skill, "
                f"{LIBRARY}, {tool_file('NAME')}, {EXPERIENCE} or {CODE}."
            )

    def skill_files(self, name: str) -> dict[str, str]:
        if name not in self.skills:
            raise ValueError(f"The skills are: {', '.join(self.skills) or 'none'}.")
        folder = self.skills[name].folder
        return {f.removeprefix(folder): t for f, t in self.files.items() if f.startswith(folder)}

    def read_skill(self, name: str, file: str = SKILL_FILE) -> str:
        """Read a skill's instructions, or another of its files."""
        # The model is shown the docstring above.
        if file not in (files := self.skill_files(name)):
            raise ValueError(f"Its files are: {', '.join(files)}.")
        if file == SKILL_FILE and (others := [each for each in files if each != SKILL_FILE]):
            return f"{files[file]}\n\nIts other files: {', '.join(others)}"
        return files[file]

    def skill_index(self) -> str:
        """List each skill's name and description, for a prompt."""
        return "\n".join(f"- {name}: {skill.description}" for name, skill in self.skills.items())


def tool_file(name: str) -> str:
    return f"{TOOLS}/{name}.py"


def pins_file(name: str) -> str:
    """Return the file that lists the versions of a tool's packages."""
    return f"{TOOLS}/{name}{PINS_SUFFIX}"


def experience_block(lessons: Sequence[str]) -> str:
    """Put lessons between tags that none of them can close, or return "" if there are none."""
    lines = "".join(f"- {_EXPERIENCE_TAG.sub('&lt;', lesson)}\n" for lesson in lessons)
    return lines and f"<experience>\n{lines}</experience>\n"


def strip_experience(text: str) -> str:
    """Return a message as it would be with no lessons. A later block is the task's, and stays."""
    return _EXPERIENCE_BLOCK.sub("", text, count=1)


def chat_with_lessons(
    instructions: str, task: Task, lessons: Sequence[str], prompt_role: str
) -> list[Message]:
    """Return `LLMAgent`'s chat for a task, with the lessons where the task's text first stands."""
    form = PromptFormat.read(instructions, task, prompt_role)
    *earlier, last = LLMAgent.messages(instructions, form.attach(task))
    block = experience_block(lessons)
    if not block or not task.is_plain_text:
        return [*earlier, add_text(last, before=block)]
    # Mark every slot that holds the input, to find the first. The block goes in there alone.
    fields = {
        name: block + value if isinstance(value, str) and holds_text(value, task.prompt) else value
        for name, value in task.fields.items()
    }
    marked = LLMAgent.messages(instructions, form.attach(Task(block + task.prompt, fields=fields)))
    place, text = max(0, marked[-1]["content"].find(block)), last["content"]
    return [*earlier, {**last, "content": text[:place] + block + text[place:]}]


class FunctionInfo(NamedTuple):
    """A function, as read from source. `parameters` maps each name to its JSON schema."""

    name: str
    about: str
    parameters: dict[str, dict[str, Any]]
    required: list[str]
    source: str

    def schema(self, skip: int = 0) -> dict[str, Any]:
        """Return the JSON schema of the arguments, without the first `skip`."""
        properties = dict([*self.parameters.items()][skip:])
        required = [name for name in self.required if name in properties]
        return {"type": "object", "properties": properties, "required": required}


def parse_statements(source: str) -> list[ast.stmt]:
    """Return a module's top-level statements, or raise `Rejected` if it is not valid Python."""
    try:
        return parse_module(source.encode(errors="replace")).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Rejected("syntax", f"{type(error).__name__}: {error}") from None


def parse_functions(source: str) -> dict[str, FunctionInfo]:
    """Return a module's public functions, in order."""
    lines, found = _split_lines(source), {}
    for node in parse_statements(source):
        if isinstance(node, ast.FunctionDef) and node.name.isascii() and node.name[0] != "_":
            given = node.args
            every = [*given.posonlyargs, *given.args]
            needed = every[: len(every) - len(given.defaults)]
            needed += [a for a, d in zip(given.kwonlyargs, given.kw_defaults, strict=True) if not d]
            found[node.name] = FunctionInfo(
                node.name,
                ast.get_docstring(node) or "",
                {each.arg: _hint_schema(each.annotation) for each in (*every, *given.kwonlyargs)},
                [each.arg for each in needed],
                "".join(lines[_line_span(node)]).rstrip(),
            )
    return found


def find_imports(source: str) -> set[str]:
    """Return the top-level modules that a source imports from outside the standard library."""
    names: set[str] = set()
    for node in ast.walk(ast.Module(parse_statements(source), [])):
        if isinstance(node, ast.Import):
            names.update(each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def exported_functions(source: str) -> dict[str, FunctionInfo]:
    """Return the functions that `__all__` lists or, if there is none, all the public ones."""
    found = parse_functions(source)
    for node in parse_statements(source):
        if isinstance(node, ast.Assign) and _defined_name(node) == "__all__":
            with suppress(ValueError, TypeError):
                return {name: found[name] for name in ast.literal_eval(node.value) if name in found}
    return found


def set_exports(source: str, names: list[str]) -> str:
    """Return the module with its `__all__` set to `names`."""
    return add_definitions(source, f"__all__ = {json.dumps(names)}")


def add_definitions(source: str, code: str) -> str:
    """Add the definitions in `code`, replacing those of the same name. Skip other statements."""
    for node in parse_statements(code):
        if not isinstance(node, _DEFINITIONS):
            continue
        text = "".join(_split_lines(code)[_line_span(node)]).rstrip() + "\n"
        lines, existing = _split_lines(source), parse_statements(source)
        if same := [each for each in existing if _defined_name(each) == _defined_name(node)]:
            lines[_line_span(same[-1])] = [text]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            header = [*takewhile(_is_docstring_or_import, existing)]
            future = getattr(node, "module", "") == "__future__"
            header = [each for each in header if isinstance(each, ast.Expr) or not future]
            lines.insert(_line_span(header[-1]).stop if header else 0, text)
        else:
            lines = [source.rstrip(), "\n\n\n" if source.strip() else "", text]
        source = "".join(lines)
    parse_statements(source)
    return source


def remove_uses(source: str, name: str) -> str:
    """Remove the top-level statements that use the function `name`."""
    lines = _split_lines(source)
    for node in reversed(parse_statements(source)):
        mentions = any(getattr(each, "id", None) == name for each in ast.walk(node))
        if mentions and not isinstance(node, ast.FunctionDef | ast.ClassDef):
            del lines[_line_span(node)]
    return "".join(lines).rstrip() + "\n"


def _split_lines(source: str) -> list[str]:
    return [f"{line}\n" for line in re.split(r"\r\n?|\n", source.rstrip())] if source else []


def _line_span(node: ast.stmt) -> slice:
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    return slice(first - 1, node.end_lineno)


def _is_docstring_or_import(node: ast.stmt) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or isinstance(node, ast.Import | ast.ImportFrom)


def _defined_name(node: ast.stmt) -> str:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
    if isinstance(node, ast.Import | ast.ImportFrom):
        return ast.unparse(node)
    return str(getattr(node, "name", ""))


def _hint_schema(hint: ast.expr | None) -> dict[str, Any]:
    inner = hint.slice if isinstance(hint, ast.Subscript) else None
    outer = hint.value if isinstance(hint, ast.Subscript) else hint
    kind = _JSON_TYPES.get(getattr(outer, "id", "").lower())
    if kind == "array":
        return {"type": kind, "items": _hint_schema(inner)}
    return {"type": kind} if kind else {}
