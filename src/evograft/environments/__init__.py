"""What an agent acts in: the base class, the bundled environments, and how to find one by name."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from evograft.core.errors import InputError, unknown_name
from evograft.core.paths import FileDependency, user_path
from evograft.core.secrets import redact_url
from evograft.dataloader import read_text
from evograft.dataloader.source import is_too_broad
from evograft.environments.base import Environment, EnvironmentFactory, replayed, tool
from evograft.environments.bfcl import BFCL
from evograft.environments.browser import Browser, Website
from evograft.environments.crafting import Crafting
from evograft.environments.gym import Gym
from evograft.environments.openenv import SCHEMES, OpenEnv
from evograft.environments.reasoning_gym import ReasoningGym, parse_dataset_spec
from evograft.environments.shop import Shop
from evograft.environments.textworld import TextWorld
from evograft.sandbox.settings import Sandbox

__all__ = [
    "BFCL",
    "Browser",
    "Crafting",
    "Environment",
    "Gym",
    "OpenEnv",
    "ReasoningGym",
    "Shop",
    "TextWorld",
    "Website",
    "replayed",
    "tool",
]

BUNDLED: dict[str, EnvironmentFactory] = {
    "shop": Shop,
    "crafting": Crafting,
    "website": Website,
    "textworld": TextWorld,
    "bfcl": BFCL,
}
_TAKE_AN_ARGUMENT: dict[str, Any] = {"bfcl": BFCL, "gym": Gym, "textworld": TextWorld}
_SPEC_FORMS = (
    "http://HOST:PORT",
    "bfcl:CATEGORY",
    "gym:ID",
    "reasoning-gym:NAME",
    "textworld:GAMES",
    "FILE.py",
    "FILE.py:NAME",
)


def parse_file_spec(spec: str) -> tuple[Path | None, str]:
    """Split `FILE.py` or `FILE.py:NAME` into the file and the name. Other specs give no file."""
    file, _, name = (spec, "", "") if spec.endswith(".py") else spec.rpartition(":")
    is_file = file.endswith(".py") and not spec.startswith(SCHEMES)
    return (user_path(file).absolute(), name) if is_file else (None, "")


def resolve_environment(given: Any, sandbox: Sandbox | None = None) -> EnvironmentFactory:
    """Return a function that makes the environment, from its class, a function or a spec.

    `sandbox` is the agent's, for an environment whose checker runs what the model wrote.
    """
    if not isinstance(given, str):
        if isinstance(given, Environment) or not callable(given):
            raise InputError(
                "Each episode needs an environment of its own. Give its class, or a function that "
                f"makes one, not {given!r:.60}."
            )
        return given  # type: ignore[no-any-return]
    if given.startswith(SCHEMES):
        return partial(OpenEnv, given)
    kind, colon, argument = given.partition(":")
    if colon and kind in _TAKE_AN_ARGUMENT:
        return partial(_TAKE_AN_ARGUMENT[kind], argument)
    if kind == "reasoning-gym":
        name, options = parse_dataset_spec(argument)
        options["sandbox"] = sandbox
        return partial(ReasoningGym, name, **options)
    file, name = parse_file_spec(given)
    if file:
        return _EnvironmentFileLoader(file, name)
    if given not in BUNDLED:
        raise unknown_name("environment", redact_url(given), [*BUNDLED, *_SPEC_FORMS])
    return BUNDLED[given]


class _EnvironmentFileLoader:
    """Makes environments from a file. A worker loads the file again, as it cannot import it."""

    def __init__(self, file: Path, name: str) -> None:
        self._file, self._name, self._make = file, name, _load_from_file(file, name)

    def __call__(self) -> Environment:
        return self._make()

    def __reduce__(self) -> tuple[Any, ...]:
        return _EnvironmentFileLoader, (self._file, self._name)

    def file_dependencies(self) -> list[FileDependency]:
        folder = self._file.parent
        return [FileDependency(folder, (self._file,) if is_too_broad(folder) else None)]


def _load_from_file(file: Path, name: str) -> EnvironmentFactory:
    source, module = read_text(file), ModuleType(f"{file.stem}_environment")
    module.__file__, sys.modules[module.__name__] = str(file), module
    sys.path.append(str(file.parent))  # for the modules beside it
    try:
        exec(compile(source, file, "exec", dont_inherit=True), names := vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} cannot be imported. {type(error).__name__}: {error}") from None
    if name:
        if name not in names:
            raise unknown_name(f"name in {file.name}", name, (n for n in names if n[0] != "_"))
        return resolve_environment(names[name])
    classes = (each for each in names.values() if isinstance(each, type))
    own = {c for c in classes if issubclass(c, Environment) and c.__module__ == module.__name__}
    if len(own) != 1:
        raise InputError(
            f"{file} defines {len(own)} subclasses of Environment. Name one: {file.name}:NAME."
        )
    return own.pop()
