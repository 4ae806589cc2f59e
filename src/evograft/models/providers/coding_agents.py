"""The providers for Claude Code and Codex, which are called through their command lines."""

from __future__ import annotations

import atexit
import copy
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple, Self

from evograft.core.chat import Reply, Request
from evograft.core.errors import InputError, ProviderError
from evograft.core.retries import Retries
from evograft.core.secrets import is_secret_name, redact_error, remember_env_secrets
from evograft.core.text import one_line
from evograft.dataloader.source import is_too_broad
from evograft.models.base import (
    MAX_REPLY_BYTES,
    Model,
    check_timeout,
    clean_reply,
    join_messages,
    reply_size_error,
    timeout_error,
)
from evograft.models.hosted import ErrorResponse
from evograft.models.prices import Price, TokenCounts, check_price, price_tokens
from evograft.models.providers.anthropic import parse_anthropic_tokens
from evograft.sandbox.access import plan_access
from evograft.sandbox.levels import confine
from evograft.sandbox.settings import Sandbox

MAX_LOGIN_BYTES = 2**20
_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE")
_GENERAL_VARIABLES = re.compile(r"USER|LOGNAME|SHELL|TERM|DISABLE_\w+|(?i:(https?|all|no)_proxy)")
# Not `skills`: an installed copy of the skill that evolves would shadow every candidate.
_EXTENSIONS = ("agents", "commands", "hooks", "plugins", "rules", "prompts", "local")
# Histories and logs are left out, since they quote earlier tasks.
_HISTORIES = re.compile(r".*(\.jsonl|\.log|\.lock|\.sqlite.*|\.db.*)")
_KEYCHAINS = "Library/Keychains"
_SIGNED_OUT = re.compile("not logged in|/login|401 unauthorized|invalid api key|usage limit", re.I)
_DENIED = re.compile("permission denied|no such file|not found|not permitted|read-only file", re.I)


class CloudLogin(NamedTuple):
    """A cloud login that a coding agent uses if the variable `switch` is set.

    `prefixes` begin the names of its variables, and `folder` in the home holds its credentials.
    """

    switch: str
    prefixes: tuple[str, ...]
    folder: str


class CodingAgentLogin(NamedTuple):
    """Where a coding agent keeps its login and its settings.

    Attributes:
        folder: The folder of settings, within the home.
        variable: The environment variable that names another such folder.
        tokens: The file of access tokens in that folder, which the agent may renew.
        prefixes: How the names of the agent's environment variables begin.
        state: A file in the home that the agent rewrites freely.
        clouds: The cloud logins that the agent can use.
    """

    folder: str
    variable: str
    tokens: str
    prefixes: tuple[str, ...]
    state: str | None = None
    clouds: tuple[CloudLogin, ...] = ()


class CodingAgent(Model):
    """A model that runs a coding agent's command for each request.

    The command runs in the sandbox, with its login and the network. `sandbox` opens more to it, or
    sets the level. The sandbox's limits on time, memory and output do not apply.
    """

    spec: ClassVar[str]
    command: ClassVar[tuple[str, ...]]
    login: ClassVar[CodingAgentLogin]
    no_sandbox_options: ClassVar[tuple[str, ...]] = ()
    """Options that turn the agent's own sandbox off, where it cannot start inside ours."""
    calls_tools = False

    def __init__(
        self,
        model: str = "",
        *,
        timeout: float = 600.0,
        price: Price | None = None,
        retries: Retries | None = None,
        sandbox: Sandbox | None = None,
    ) -> None:
        name = f"{self.spec}:{model}" if model else self.spec
        super().__init__(name, retries=retries or Retries(attempts=3))
        program, *options = self.command
        if not (found := shutil.which(program)):
            raise InputError(f"{self.spec} needs the `{program}` command. Install it, and log in.")
        self._command = [str(Path(found).absolute()), *options]
        self._command += [f"--model={model}"] if model else []
        self._timeout = check_timeout(timeout)
        self._price = check_price(price)
        self._folder: Path | None = None
        if not isinstance(sandbox, Sandbox | None):
            raise InputError(f"sandbox must be like Sandbox(read=[...]), not {sandbox!r:.60}.")
        self.sandbox, self._own_sandbox = sandbox or Sandbox(), sandbox
        self._hidden: Sequence[Path] = ()

    def describe_sandbox(self) -> str:
        if (level := self.sandbox.chosen_level()) == "process":
            return f"Sandbox: process. {self.name} can read your files, the answers among them."
        text = f"Sandbox: {level}. {self.name} has its login and the network, but not your files."
        if self.no_sandbox_options and level != "bubblewrap" and not self.sandbox.network:
            text += (
                " If it has to run commands, add --allow-network, which turns its own sandbox off."
            )
        return text

    def with_folder(self, folder: Path) -> Self:
        """Return a copy of the agent that starts in this folder rather than in an empty one."""
        agent = copy.copy(self)
        agent._folder = folder
        return agent

    def send(self, request: Request) -> Reply:
        if request.tools:
            raise ProviderError(f"{self.name} cannot be given tools. Use an API model.", "request")
        remember_env_secrets(os.environ)
        output, errors = self._run(join_messages(request))
        try:
            return clean_reply(self._parse_reply(output))
        except (AttributeError, LookupError, TypeError, ValueError):
            raise self._make_error(errors or output or "it printed nothing") from None

    @abstractmethod
    def _parse_reply(self, output: str) -> Reply: ...

    def _make_error(self, cause: str) -> ProviderError:
        message = f"{self.name} failed: {one_line(redact_error(cause), 500)}"
        if _SIGNED_OUT.search(cause):
            return ProviderError(f"{message} Run `{self.command[0]}` to check its login.", "fatal")
        if self.sandbox.level != "process" and _DENIED.search(cause):
            message += " It runs in the sandbox: --allow-read and --pass-env open more to it."
        return ProviderError(message, maybe_billed=True)

    def _run(self, prompt: str) -> tuple[str, str]:
        # Files, unlike pipes, neither fill up nor stay open in a child that outlives the agent.
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
            tempfile.TemporaryFile() as stdin,
            tempfile.TemporaryFile() as stdout,
            tempfile.TemporaryFile() as stderr,
            self._confine(work := Path(self._folder or scratch).resolve()) as (command, variables),
        ):
            stdin.write(prompt.encode(errors="replace"))
            stdin.seek(0)
            streams: dict[str, Any] = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
            try:
                child = subprocess.Popen(
                    command, cwd=work, env=variables, start_new_session=True, **streams
                )
            except OSError as error:
                raise ProviderError(f"{self.name} could not start: {error}", "fatal") from None

            def kill() -> None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)

            atexit.register(kill)  # a daemon thread never reaches its `finally`
            try:
                self._wait_for(child, stdout, stderr)
            finally:
                kill()
                atexit.unregister(kill)
                child.wait()
            return _read_output(stdout), _read_output(stderr)

    @contextmanager
    def _confine(self, work: Path) -> Iterator[tuple[list[str], dict[str, str] | None]]:
        """Yield the whole command and its environment, for one call that works in `work`.

        The agent gets a temporary home with links to the user's settings. Nothing that it adds
        there is kept, except renewed tokens.
        """
        sandbox, login = self.sandbox, self.login
        try:
            level = sandbox.chosen_level()
        except InputError as error:
            raise ProviderError(f"{self.name} could not start. {error}", "fatal") from None
        if level == "process":
            yield self._command, None
            return
        # Without its own sandbox, the agent's commands have the network, so the user must allow it.
        options = self.no_sandbox_options if level != "bubblewrap" and sandbox.network else ()
        real = Path(os.environ.get(login.variable) or Path.home() / login.folder).absolute()
        with tempfile.TemporaryDirectory(prefix="evograft-", ignore_cleanup_errors=True) as folder:
            home = Path(folder).resolve() / "home"
            readable, variables = _make_home(home, login, real)
            access = plan_access(
                [*map(Path, sandbox.read)],
                [*map(Path, sandbox.write)],
                self._hidden,
                network=True,
                project=False,
                tools=[*_list_program_paths(Path(self._command[0])), *readable],
                workspaces=[work, home, real / login.tokens, Path.home() / _KEYCHAINS],
            )
            inside = confine(level, access, home.parent)
            # Claude Code ignores TMPDIR.
            variables |= dict.fromkeys(("TMPDIR", "CLAUDE_CODE_TMPDIR"), str(inside.tmp))
            environment = {**sandbox.environment(), **variables, **inside.environment}
            try:
                yield [*inside.command, *self._command, *options], environment
            finally:
                _save_renewed_tokens(home / login.folder / login.tokens, real / login.tokens)

    def _wait_for(self, child: subprocess.Popen[Any], *outputs: IO[bytes]) -> None:
        deadline = time.monotonic() + self._timeout
        while True:
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.1)
            if any(os.fstat(output.fileno()).st_size > MAX_REPLY_BYTES for output in outputs):
                raise reply_size_error(self.name)
            if child.returncode is not None:
                return
            if time.monotonic() > deadline:
                raise timeout_error(self.name, self._timeout)


class ClaudeCode(CodingAgent):
    spec, command = "claude-code", ("claude", "-p", "--output-format", "json")
    login = CodingAgentLogin(
        ".claude",
        "CLAUDE_CONFIG_DIR",
        ".credentials.json",
        ("ANTHROPIC_", "CLAUDE_", "MAX_THINKING_", "MAX_MCP_", "MCP_", "BASH_", "API_TIMEOUT_"),
        state=".claude.json",
        clouds=(
            CloudLogin("CLAUDE_CODE_USE_BEDROCK", ("AWS_",), ".aws"),
            CloudLogin(
                "CLAUDE_CODE_USE_VERTEX", ("GOOGLE_", "CLOUD_ML_", "VERTEX_"), ".config/gcloud"
            ),
            CloudLogin("CLAUDE_CODE_USE_FOUNDRY", ("AZURE_",), ".azure"),
        ),
    )

    def _parse_reply(self, output: str) -> Reply:
        result = json.loads(output)
        if result.get("is_error") or result.get("subtype", "success") != "success":
            cause = str(result.get("result") or result.get("subtype"))
            if status := result.get("api_error_status"):
                response = ErrorResponse.parse(int(status), cause, {})
                raise response.to_error(self.name, "the `claude` login")
            raise self._make_error(cause)
        usage = price_tokens(parse_anthropic_tokens(result.get("usage") or {}), self._price)
        if self._price is None:
            usage = replace(usage, cost=result.get("total_cost_usd"))
        return Reply(result["result"], usage=usage)


class Codex(CodingAgent):
    spec = "codex"
    command = ("codex", "exec", "--json", "--skip-git-repo-check", "--ephemeral", "-")
    login = CodingAgentLogin(".codex", "CODEX_HOME", "auth.json", ("OPENAI_", "CODEX_"))
    no_sandbox_options = ("--sandbox=danger-full-access",)

    def _parse_reply(self, output: str) -> Reply:
        events = [json.loads(line) for line in output.split("\n") if line.startswith("{")]
        last = {event["type"]: event for event in events}
        # Codex has recovered from an `error` that comes before a completed turn.
        if "turn.failed" in last or "turn.completed" not in last:
            error = (last.get("turn.failed") or last["error"]).get("error") or last["error"]
            raise self._make_error(str(error["message"]))
        items = [event["item"] for event in events if event["type"] == "item.completed"]
        answers = [item["text"] for item in items if item["type"] == "agent_message"]
        used, tokens = last["turn.completed"].get("usage"), None
        if used:
            cached = used.get("cached_input_tokens") or 0
            tokens = TokenCounts(used["input_tokens"], used["output_tokens"], cached)
        return Reply(answers[-1], usage=price_tokens(tokens, self._price))


def confine_agents(
    models: Iterable[object], sandbox: Sandbox, hidden: Sequence[Path] = ()
) -> list[str]:
    """Give a run's sandbox to the coding agents among its models, and return lines for its plan.

    An agent that was given its own sandbox keeps it. The paths in `hidden` stay hidden even inside
    a folder that is opened to the agents.
    """
    agents = [model for model in models if isinstance(model, CodingAgent)]
    for agent in agents:
        agent.sandbox = agent._own_sandbox or sandbox
        agent._hidden = [path.absolute() for path in hidden]
    return [*dict.fromkeys(agent.describe_sandbox() for agent in agents)]


def _read_output(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def _make_home(
    home: Path, login: CodingAgentLogin, real: Path
) -> tuple[list[Path], dict[str, str]]:
    """Link the settings in `real` into a new home. Return the paths and variables they need."""
    (own := home / login.folder).mkdir(parents=True)
    settings = [*_list_settings(real)]
    links = {own / path.name: path for path in settings}
    mentioned = _read_setting_words(settings)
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
        or _GENERAL_VARIABLES.fullmatch(name)
        or (name in mentioned and (is_secret_name(name) or "_" in name))
    }
    named = [Path(v) for n, v in variables.items() if os.path.isfile(v) or n in _CERTIFICATES]
    variables["HOME"] = str(home)
    if login.variable in variables:
        variables[login.variable] = str(own)
    return [*links.values(), *filter(Path.is_absolute, named)], variables


def _list_settings(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir() if folder.is_dir() else ():
        if entry.name in _EXTENSIONS or (entry.is_file() and not _HISTORIES.fullmatch(entry.name)):
            yield entry


def _read_setting_words(settings: Sequence[Path]) -> set[str]:
    """Return the words in the settings, since one may name the variable that holds a key."""
    files = (path for path in settings if path.stem in ("config", "settings") and path.is_file())
    return {word for file in files for word in re.findall(r"\w+", file.read_text(errors="replace"))}


def _list_program_paths(program: Path) -> Iterator[Path]:
    """Yield the agent's installation, and the programs on the PATH with their libraries."""
    yield from (program, real := program.resolve())
    yield from (folder for folder in real.parents if folder.name == "node_modules")
    for folder in (*map(Path, os.get_exec_path()), real.parent):
        if folder.is_absolute() and folder.name in ("bin", "sbin") and not is_too_broad(folder):
            yield from (folder, folder.with_name("libexec"), folder.parent / "lib/node_modules")


def _save_renewed_tokens(own: Path, real: Path) -> None:
    """Copy back a token file that has replaced our link, since renewal may void the old one."""
    with suppress(OSError, ValueError, RecursionError):
        replaced = own.resolve() == own and own.is_file() and own.stat().st_size < MAX_LOGIN_BYTES
        if replaced and isinstance(json.loads(data := own.read_bytes()), dict):
            # Write in place, since calls that are still running may open only this inode.
            with os.fdopen(os.open(real, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(data)
                file.truncate()
