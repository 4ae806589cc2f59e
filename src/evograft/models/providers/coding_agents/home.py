"""A temporary home for one call of a coding agent: the user's login, and none of their settings."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from evograft.core.secrets import (
    MIN_SECRET_CHARS,
    is_secret_name,
    parse_header_lines,
    remember_header_secrets,
    remember_secret,
)
from evograft.sandbox.levels import script_command

MAX_LOGIN_BYTES = 2**20
_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE")
_GENERAL_VARIABLES = re.compile(r"USER|LOGNAME|SHELL|TERM|DISABLE_\w+|(?i:(https?|all|no)_proxy)")
# Instructions, settings and histories. Other files may serve the login, as a key helper does.
_NOT_LINKED = re.compile(r".*\.(md|json|jsonl|toml|rules|log|lock|sqlite|db)([.-].*)?", re.I)
_SECRET_FIELD = re.compile(r"(token|secret|(api|access)_?key|authorization)$", re.I)
_PATH = re.compile(r"(?<![^\s\"'=])(~|\$HOME)?(/[^\s\"']+)")
_KEYCHAINS = "Library/Keychains"


class CloudLogin(NamedTuple):
    """A cloud login that a coding agent uses if the variable `switch` is set.

    `prefixes` begin the names of its variables, and `folder` in the home holds its credentials.
    """

    switch: str
    prefixes: tuple[str, ...]
    folder: str


class CodingAgentLogin(NamedTuple):
    """Where a coding agent keeps its login.

    Attributes:
        folder: The folder of settings, within the home.
        variable: The environment variable that names another such folder.
        tokens: The file of access tokens in that folder, which the agent may renew.
        variables: Matches the names of the variables that say how to reach the provider.
        clouds: The cloud logins that the agent can use.
    """

    folder: str
    variable: str
    tokens: str
    variables: re.Pattern[str]
    clouds: tuple[CloudLogin, ...] = ()

    def locate(self) -> Path:
        """Return the user's own folder of settings."""
        return Path(os.environ.get(self.variable) or Path.home() / self.folder).absolute()

    def is_login_variable(self, name: str) -> bool:
        patterns = self.variables, _GENERAL_VARIABLES
        return name in _CERTIFICATES or any(each.fullmatch(name) for each in patterns)


class AgentHome:
    """The home at `path`, given the part of the user's `settings` that the login needs.

    Attributes:
        folder: The agent's folder of settings within it.
        variables: The agent's environment variables.
        keys: The names of the variables that hold credentials, which its commands do not get.
        readable: The user's files that the sandbox must open to reading.
        writable: Those that it must open to writing, so that the login can be renewed.
    """

    def __init__(self, path: Path, login: CodingAgentLogin, settings: Mapping[str, Any]) -> None:
        self.path, self.folder, real = path, path / login.folder, login.locate()
        self._tokens = self.folder / login.tokens, real / login.tokens
        self.folder.mkdir(parents=True)
        text = "\n".join(_walk_texts(settings))
        mentioned = {*re.findall(r"\w+", text)}
        clouds = [c for c in login.clouds if os.environ.get(c.switch) or c.switch in mentioned]
        prefixes = tuple(prefix for cloud in clouds for prefix in cloud.prefixes)
        self.variables = {
            name: value
            for name, value in os.environ.items()
            if login.is_login_variable(name)
            or name.startswith(prefixes)
            or (name in mentioned and (is_secret_name(name) or "_" in name))
        }
        self.keys = _remember_keys({**self.variables, **settings.get("env", {})}, settings)
        self.variables["HOME"] = str(path)
        if os.environ.get(login.variable):
            self.variables[login.variable] = str(self.folder)

        paths = _PATH.findall(text)
        in_home = [_KEYCHAINS, *(c.folder for c in clouds)]
        in_home += [
            name[1:] for home, name in paths if home and os.path.isfile(Path.home() / name[1:])
        ]
        links = {path / name: Path.home() / name for name in in_home if ".." not in name}
        for entry in real.iterdir() if real.is_dir() else ():
            if entry.name == login.tokens or (
                entry.is_file() and not _NOT_LINKED.fullmatch(entry.name)
            ):
                links[self.folder / entry.name] = entry
        for link, target in links.items():
            if target.exists() and not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target)
        named = [*(name for home, name in paths if not home), *self.variables.values()]
        files = [*filter(os.path.isfile, named), *map(self.variables.get, _CERTIFICATES)]
        self.readable = [*links.values(), *(Path(f) for f in files if f and Path(f).is_absolute())]
        self.writable = [real / login.tokens, Path.home() / _KEYCHAINS]
        remember_login(settings)
        remember_login(read_json(real / login.tokens))

    def write_shell(self, *, offline: bool) -> Path:
        """Write a script that runs one command line with no key and, if `offline`, no network."""
        prefix = script_command("landlock.run_offline", "-I", "-S") if offline else []
        script = self.path / ".shell"
        script.write_text(
            f"#!/bin/sh\nunset BASH_ENV ZDOTDIR {' '.join(self.keys)}\n"
            f'exec {shlex.join([*prefix, "bash", "-c"])} "$1"\n'
        )
        script.chmod(0o700)
        return script

    def save_renewed_tokens(self) -> None:
        """Copy back a token file that has replaced our link, since renewal may void the old one."""
        own, real = self._tokens
        with suppress(OSError):
            if own.resolve() == own and (renewed := read_json(own)):
                # Write in place, since calls that are still running may open only this inode.
                with os.fdopen(os.open(real, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                    json.dump(renewed, file)
                    file.truncate()
        remember_login(read_json(real))


def read_json(file: Path, limit: int = MAX_LOGIN_BYTES) -> dict[str, Any]:
    """Return the object in a file. The agents, too, take one that is broken for an empty one."""
    with suppress(OSError, ValueError, RecursionError):
        if file.is_file() and file.stat().st_size < limit:
            return found if isinstance(found := json.loads(file.read_bytes()), dict) else {}
    return {}


def remember_login(fields: Mapping[str, Any]) -> None:
    """Have a login's keys redacted, since an agent may print them into its transcript."""
    for name, value in fields.items():
        if isinstance(value, Mapping):
            remember_login(value)
        elif _SECRET_FIELD.search(name) and len(str(value)) >= MIN_SECRET_CHARS:
            remember_secret(str(value))


def _remember_keys(variables: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    """Have the credentials among the variables redacted, and return those variables' names."""
    names = {*filter(is_secret_name, variables)}
    if headers := variables.get("ANTHROPIC_CUSTOM_HEADERS"):
        names.add("ANTHROPIC_CUSTOM_HEADERS")
        remember_header_secrets(parse_header_lines(str(headers)))
    with suppress(AttributeError, TypeError):  # Codex says what is wrong with its settings
        for provider in settings.get("model_providers", {}).values():  # these may have any name
            by_header = provider.get("env_http_headers", {})
            names |= variables.keys() & {provider.get("env_key"), *by_header.values()}
            remember_secret(variables.get(provider.get("env_key")))
            remember_header_secrets({h: variables.get(name, "") for h, name in by_header.items()})
    return sorted(filter(str.isidentifier, names))


def _walk_texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for each in [*value, *value.values()] if isinstance(value, Mapping) else value:
            yield from _walk_texts(each)
    else:
        yield str(value)
