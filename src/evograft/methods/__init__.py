"""Methods: presets that choose a search and its operators for the one engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from evograft.core.errors import InputError, unknown_name
from evograft.methods import default, default_program, openevolve
from evograft.methods.parts import Parts, Problem, ProgramParts, ProgramProblem

T = TypeVar("T")
METHODS: dict[str, Callable[[Problem], Parts]] = {"default": default.assemble}
PROGRAM_METHODS: dict[str, Callable[[ProgramProblem], ProgramParts]] = {
    "default": default_program.assemble,
    "openevolve": openevolve.assemble,
}


def method_named(name: str, among: Mapping[str, T]) -> T:
    if name in among:
        return among[name]
    if name in PROGRAM_METHODS:
        raise InputError(f"{name} evolves programs. Use `evograft program`, or evolve_program.")
    raise unknown_name("method", name, among)
