"""OpenEvolve's `Config`, which scripts build and evaluators in the sandbox import."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from evograft.core.errors import InputError
from evograft.core.paths import user_path
from evograft.core.text import one_line

MAX_CONFIG_CHARS = 500_000
_SECTIONS = ("llm", "prompt", "database", "evaluator", "evolution_trace")


class LLMModelConfig(SimpleNamespace):
    """An entry of `config.llm.models`, such as `LLMModelConfig(name="my-model", weight=1)`."""


class Config(SimpleNamespace):
    """The settings of a `config.yaml` as attributes. It holds only those that were given.

    Example:
        config = Config.from_yaml("config.yaml")
        config.database.num_islands = 3
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{"path": None} | settings)
        for name in _SECTIONS:
            if isinstance(section := settings.get(name) or {}, Mapping):
                values: dict[str, Any] = {"models": []} if name == "llm" else {}
                values |= {str(key): value for key, value in section.items()}
                setattr(self, name, SimpleNamespace(**values))
        if isinstance(models := getattr(self.llm, "models", None), list):
            self.llm.models = [LLMModelConfig(**m) if isinstance(m, dict) else m for m in models]

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Config:
        return cls(**{str(key): value for key, value in settings.items()})

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Config:
        return cls.from_dict(read_settings(file := user_path(path)) | {"path": file})

    def to_dict(self) -> dict[str, Any]:
        plain = {name: _to_plain(value) for name, value in vars(self).items() if name != "path"}
        return {name: value for name, value in plain.items() if value != {}}


def _to_plain(value: Any) -> Any:
    if isinstance(value, SimpleNamespace):
        return {name: _to_plain(each) for name, each in vars(value).items() if each != []}
    return [*map(_to_plain, value)] if isinstance(value, list) else value


def read_settings(path: Path) -> dict[str, Any]:
    """Read a `config.yaml`. Its readers load only now, since every sandbox imports this module."""
    import yaml

    from evograft.dataloader import read_text

    if len(text := read_text(path)) > MAX_CONFIG_CHARS:
        raise InputError(
            f"{path} is past the limit of {MAX_CONFIG_CHARS:,} characters for settings."
        )
    try:
        values = yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(
            f"{path} is not valid YAML: {where}{error.problem}. Indent with spaces, and put "
            "straight quotes around text that holds a colon."
        ) from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {one_line(str(error), 200)}.") from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path} must hold settings such as `max_iterations: 50`.")
    return values or {}
