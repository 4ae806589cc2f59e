"""The folder that equips an agent: instructions, skills, functions, tools and code of its own."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import NamedTuple

from evograft.agents.tools.experience import lessons_in
from evograft.agents.tools.modules import Function, functions_in, offered, parsed
from evograft.core.artifact import INSTRUCTIONS
from evograft.core.errors import InputError, Rejected
from evograft.core.settings import real, settings_of, whole
from evograft.dataloader.source import Files
from evograft.strategies.skills import SKILL, front_matter

SKILLS, TOOLS, LIBRARY, CODE, RETRIEVAL = "skills", "tools", "library.py", "agent.py", "recall.json"
EXPERIENCE = "experience.md"


@dataclass(frozen=True)
class Retrieval:
    """Which functions and tools a task is offered: the `top` nearest, or all past `threshold`."""

    top: int = whole(5)
    threshold: float | None = real(None)
    embedder: str = "auto"


class Skill(NamedTuple):
    description: str
    folder: str  # with its closing slash, or empty


class Harness:
    def __init__(self, given: str | Mapping[str, str]) -> None:
        texts = given.with_frozen() if isinstance(given, Files) else given
        self.files = {INSTRUCTIONS: texts} if isinstance(texts, str) else dict(texts)
        self.instructions = self.files.get(INSTRUCTIONS, "")

    @cached_property
    def skills(self) -> dict[str, Skill]:
        found = {}
        for file, text in sorted(self.files.items()):
            if PurePosixPath(file).name == SKILL and (fields := front_matter(text)):
                skill = Skill(str(fields.get("description", "")), file.removesuffix(SKILL))
                found[str(fields.get("name") or PurePosixPath(file).parent.name)] = skill
        return found

    @cached_property
    def functions(self) -> dict[str, Function]:
        """Each takes the environment first."""
        return offered(self.files.get(LIBRARY, ""))

    @cached_property
    def tools(self) -> dict[str, Function]:
        """Each is alone in a file of its name."""
        found = {}
        for file, text in sorted(self.files.items()):
            if file == tool_file(name := PurePosixPath(file).stem):
                with suppress(KeyError):
                    found[name] = functions_in(text)[name]
        return found

    @cached_property
    def lessons(self) -> list[str]:
        return lessons_in(self.files.get(EXPERIENCE, ""))

    @cached_property
    def retrieval(self) -> Retrieval | None:
        if RETRIEVAL not in self.files:
            return None
        try:
            return settings_of(Retrieval, json.loads(self.files[RETRIEVAL]))
        except (ValueError, RecursionError) as error:
            raise Rejected("syntax", f'{RETRIEVAL} must be like {{"top": 5}}. {error}') from None

    def check(self) -> None:
        """For a folder that a user gives."""
        for file, text in self.files.items():
            if PurePosixPath(file).name == SKILL and not front_matter(text):
                raise InputError(f"{file} must open with plain YAML between two lines of ---.")
            try:
                if file in (LIBRARY, CODE, tool_file(PurePosixPath(file).stem)):
                    parsed(text)
            except Rejected as fault:
                raise InputError(f"{file} is not valid Python. {fault.detail}") from None
        if CODE in self.files and "solve" not in functions_in(self.files[CODE]):
            raise InputError(f"{CODE} must define solve(task, world).")
        try:
            used = self.skills, self.tools, self.retrieval
        except Rejected as fault:
            raise InputError(fault.detail) from None
        if not any(used) and self.files.keys().isdisjoint(
            (INSTRUCTIONS, CODE, LIBRARY, EXPERIENCE)
        ):
            raise InputError(
                f"The folder holds nothing that an agent reads. Add {INSTRUCTIONS}, a skill, "
                f"{LIBRARY}, {tool_file('NAME')}, {EXPERIENCE} or {CODE}."
            )

    def skill_files(self, name: str) -> dict[str, str]:
        if name not in self.skills:
            raise ValueError(f"The skills are: {', '.join(self.skills) or 'none'}.")
        folder = self.skills[name].folder
        return {f.removeprefix(folder): t for f, t in self.files.items() if f.startswith(folder)}

    def read_skill(self, name: str, file: str = SKILL) -> str:
        """Read a skill's instructions, or another of its files."""
        if file not in (files := self.skill_files(name)):
            raise ValueError(f"Its files are: {', '.join(files)}.")
        others = ", ".join(each for each in files if each != SKILL) if file == SKILL else ""
        return files[file] + (others and f"\n\nIts other files: {others}")

    def skill_index(self) -> str:
        return "\n".join(f"- {name}: {skill.description}" for name, skill in self.skills.items())


def tool_file(name: str) -> str:
    return f"{TOOLS}/{name}.py"
