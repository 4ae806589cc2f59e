"""OpenEvolve's `config.yaml`. Every key is accepted, and those that nothing reads are listed."""

from __future__ import annotations

import os
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from evograft.core.errors import InputError
from evograft.core.text import one_line
from evograft.dataloader import read_text

MAX_CHARS = 500_000
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a section of keys",
}


class Config:
    def __init__(
        self, values: Mapping[str, Any], path: Path | None = None, prefix: str = ""
    ) -> None:
        self.path, self._values, self._prefix = path, values, prefix
        self._read: set[str] = set()
        self._parts: dict[str, list[Config]] = {}

    @classmethod
    def read(cls, path: Path) -> Config:
        import yaml

        if len(text := read_text(path)) > MAX_CHARS:
            raise InputError(f"{path} is past the limit of {MAX_CHARS:,} characters for settings.")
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
        return cls(values or {}, path)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None, kind: type | None = None) -> Any:
        """The value must be of the default's type, or of `kind`. A null gives the default."""
        self._read.add(key)
        if (value := self._values.get(key)) is None:
            return default
        kind = kind or type(default)
        if kind is object or type(value) is kind:
            return value
        if kind in (int, float) and type(value) in (int, float, str):
            with suppress(ValueError, OverflowError):  # YAML 1.1 takes `1e-3` for text
                if (number := float(value)) == kind(number):
                    return kind(number)
        if kind is str and type(value) in (int, float):
            return str(value)
        raise self.error(key, f"must be {_KINDS[kind]}, not {reprlib.repr(value)}")

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.path or 'config'}: {self._prefix}{key} {problem}.")

    def section(self, key: str) -> Config:
        part = Config(self.get(key, {}), self.path, f"{self._prefix}{key}.")
        return self._parts.setdefault(key, [part])[0]

    def entries(self, key: str) -> list[Config]:
        if not all(isinstance(each, dict) for each in self.get(key, [])):
            raise self.error(key, "must be a list of entries such as `- name: my-model`")
        parts = [Config(each, self.path, f"{self._prefix}{key}.") for each in self.get(key, [])]
        return self._parts.setdefault(key, parts)

    def api_key(self) -> str | None:
        """`${NAME}` stands for that environment variable, if it is the whole value."""
        key: str | None = self.get("api_key", kind=str)
        if not (variable := re.fullmatch(r"\$\{([^}]+)\}", key or "")):
            return key
        if variable[1] not in os.environ:
            raise self.error("api_key", f"names the variable {variable[1]}, which is not set")
        return os.environ[variable[1]]

    def _unread(self) -> Iterator[str]:
        for key, value in self._values.items():
            if key not in self._read and value is not None:
                yield f"{self._prefix}{key}"
            for part in self._parts.get(key, ()):
                yield from part._unread()

    def warning(self) -> str | None:
        unread = one_line(", ".join(dict.fromkeys(self._unread())), 1_000)
        return f"Warning: these settings have no effect here: {unread}." if unread else None
