"""What a coding agent has in the sandbox: its program, its login, and a home for one call."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from evograft.core.secrets import names_a_secret
from evograft.dataloader.source import is_broad
from evograft.executors.sandbox.access import plan_access
from evograft.executors.sandbox.levels import Level, confine
from evograft.executors.sandbox.settings import Sandbox

LARGEST_TOKENS = 2**20  # bytes
_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE")
_GENERAL = re.compile(r"USER|LOGNAME|SHELL|TERM|DISABLE_\w+|(?i:(https?|all|no)_proxy)")
# Not `skills`: an installed copy of the skill that evolves would shadow every candidate.
_EXTENSIONS = ("agents", "commands", "hooks", "plugins", "rules", "prompts", "local")
_RECORDS = re.compile(r".*(\.jsonl|\.log|\.lock|\.sqlite.*|\.db.*)")  # they quote earlier tasks
_KEYCHAINS = "Library/Keychains"


class Cloud(NamedTuple):
    """A provider whose login the agent uses if the variable `switch` is set."""

    switch: str
    prefixes: tuple[str, ...]
    folder: str


class Login(NamedTuple):
    """The agent's settings lie in `folder` of the home, or where `variable` says.

    It may renew the file `tokens` there. `state` is a file of the home that it rewrites freely.
    `prefixes` begin the names of its environment variables.
    """

    folder: str
    variable: str
    tokens: str
    prefixes: tuple[str, ...]
    state: str | None = None
    clouds: tuple[Cloud, ...] = ()


@contextmanager
def confined(
    program: Path, login: Login, sandbox: Sandbox, level: Level, work: Path, hidden: Sequence[Path]
) -> Iterator[tuple[list[str], dict[str, str]]]:
    """The words to put before the agent's command, and its environment.

    The home has links to the user's settings, and nothing that the agent adds to it is kept.
    """
    with tempfile.TemporaryDirectory(prefix="evograft-", ignore_cleanup_errors=True) as folder:
        root = Path(folder).resolve()
        (own := root / "home" / login.folder).mkdir(parents=True)
        home, real = own.parent, Path(os.environ.get(login.variable) or Path.home() / login.folder)
        settings = [*_settings_in(real := real.absolute())]
        links = {own / path.name: path for path in settings}
        mentioned = _words_in(settings)
        clouds = [c for c in login.clouds if os.environ.get(c.switch) or c.switch in mentioned]
        for name in (_KEYCHAINS, *(cloud.folder for cloud in clouds)):
            if (Path.home() / name).exists():
                links[home / name] = Path.home() / name
        for link, target in links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            if target.name == login.state:
                shutil.copyfile(target, link)
            else:
                link.symlink_to(target)
        if login.state:
            with suppress(FileNotFoundError):
                shutil.copyfile(Path.home() / login.state, home / login.state)

        prefixes = (*login.prefixes, *(prefix for cloud in clouds for prefix in cloud.prefixes))
        variables = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(prefixes)
            or name in _CERTIFICATES
            or _GENERAL.fullmatch(name)
            or (name in mentioned and (names_a_secret(name) or "_" in name))
        }
        named = [Path(v) for n, v in variables.items() if os.path.isfile(v) or n in _CERTIFICATES]
        tools = [*_programs(program), *links.values(), *filter(Path.is_absolute, named)]
        write = [work, home, real / login.tokens, Path.home() / _KEYCHAINS]
        access = plan_access(
            [*map(Path, sandbox.read)],
            [*map(Path, sandbox.write)],
            hidden,
            network=True,
            project=False,
            tools=tools,
            workspaces=write,
        )
        inside = confine(level, access, root)
        variables |= {"HOME": str(home), "TMPDIR": str(inside.tmp)}
        variables |= {login.variable: str(own)} if login.variable in variables else {}
        variables |= {"CLAUDE_CODE_TMPDIR": str(inside.tmp)}  # it does not go by TMPDIR
        try:
            yield inside.command, {**sandbox.environment(), **variables, **inside.environment}
        finally:
            _keep_renewed(own / login.tokens, real / login.tokens)


def _settings_in(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir() if folder.is_dir() else ():
        if entry.name in _EXTENSIONS or (entry.is_file() and not _RECORDS.fullmatch(entry.name)):
            yield entry


def _words_in(settings: Sequence[Path]) -> set[str]:
    """The agent's settings may name a variable that holds its key, as Codex's `env_key` does."""
    files = (path for path in settings if path.stem in ("config", "settings") and path.is_file())
    return {word for file in files for word in re.findall(r"\w+", file.read_text(errors="replace"))}


def _programs(program: Path) -> Iterator[Path]:
    """The agent's installation, and the programs on the PATH with their libraries."""
    yield from (program, real := program.resolve())
    yield from (folder for folder in real.parents if folder.name == "node_modules")
    for folder in (*map(Path, os.get_exec_path()), real.parent):
        if folder.is_absolute() and folder.name in ("bin", "sbin") and not is_broad(folder):
            yield from (folder, folder.with_name("libexec"), folder.parent / "lib/node_modules")


def _keep_renewed(own: Path, real: Path) -> None:
    """A renewal may void the old tokens, so a file that has replaced our link must not be lost."""
    with suppress(OSError, ValueError, RecursionError):
        replaced = own.resolve() == own and own.is_file() and own.stat().st_size < LARGEST_TOKENS
        if replaced and isinstance(json.loads(data := own.read_bytes()), dict):
            # In place, since the calls that are still running may open only that very file.
            with os.fdopen(os.open(real, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(data)
                file.truncate()
