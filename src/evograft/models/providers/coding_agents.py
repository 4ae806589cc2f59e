"""Claude Code and Codex, called through their command lines."""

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
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple, Self

from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import InputError, ProviderError
from evograft.core.retries import Retries
from evograft.core.secrets import is_secret_name, redact_error, remember_env_secrets
from evograft.core.text import one_line
from evograft.dataloader.source import is_too_broad
from evograft.models.base import (
    LARGEST_REPLY,
    Model,
    check_timeout,
    clean_reply,
    join_messages,
    reply_size_error,
    timeout_error,
)
from evograft.models.hosted import ErrorResponse
from evograft.models.prices import Price, TokenCounts, check_price, price_tokens
from evograft.models.providers.anthropic import anthropic_tokens
from evograft.sandbox.access import plan_access
from evograft.sandbox.levels import Level, confine
from evograft.sandbox.settings import Sandbox

LARGEST_TOKENS = 2**20  # bytes
_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE")
_GENERAL = re.compile(r"USER|LOGNAME|SHELL|TERM|DISABLE_\w+|(?i:(https?|all|no)_proxy)")
# Not `skills`: an installed copy of the skill that evolves would shadow every candidate.
_EXTENSIONS = ("agents", "commands", "hooks", "plugins", "rules", "prompts", "local")
_RECORDS = re.compile(r".*(\.jsonl|\.log|\.lock|\.sqlite.*|\.db.*)")  # they quote earlier tasks
_KEYCHAINS = "Library/Keychains"

_SIGNED_OUT = ("not logged in", "/login", "401 unauthorized", "invalid api key", "usage limit")
_DENIED = ("permission denied", "no such file", "not found", "not permitted", "read-only file")


class CloudLogin(NamedTuple):
    """A provider whose login the agent uses if the variable `switch` is set."""

    switch: str
    prefixes: tuple[str, ...]
    folder: str


class CodingAgentLogin(NamedTuple):
    """The agent's settings lie in `folder` of the home, or where `variable` says.

    It may renew the file `tokens` there. `state` is a file of the home that it rewrites freely.
    `prefixes` begin the names of its environment variables.
    """

    folder: str
    variable: str
    tokens: str
    prefixes: tuple[str, ...]
    state: str | None = None
    clouds: tuple[CloudLogin, ...] = ()


@contextmanager
def confine_command(
    program: Path,
    login: CodingAgentLogin,
    sandbox: Sandbox,
    level: Level,
    work: Path,
    hidden: Sequence[Path],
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
            or (name in mentioned and (is_secret_name(name) or "_" in name))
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
        if folder.is_absolute() and folder.name in ("bin", "sbin") and not is_too_broad(folder):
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


class CodingAgent(Model):
    """Runs in the sandbox with its login and the network. `sandbox` opens more, or sets the level.

    The limits of `sandbox` on time, memory and output do not apply to it.
    """

    spec: ClassVar[str]
    command: ClassVar[tuple[str, ...]]
    login: ClassVar[CodingAgentLogin]
    without_own_sandbox: ClassVar[tuple[str, ...]] = ()
    """Options for where its own sandbox cannot start inside ours."""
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
        said = f"Sandbox: {level}. {self.name} has its login and the network, but not your files."
        if self.without_own_sandbox and level != "bubblewrap" and not self.sandbox.network:
            said += (
                " If it has to run commands, add --allow-network, which turns its own sandbox off."
            )
        return said

    def with_folder(self, folder: Path) -> Self:
        """The same agent, started in this folder rather than in an empty one."""
        (moved := copy.copy(self))._folder = folder
        return moved

    def send(self, request: Request) -> Reply:
        if request.tools:
            raise ProviderError(f"{self.name} cannot be given tools. Use an API model.", "request")
        remember_env_secrets(os.environ)
        output, complaints = self._run(join_messages(request))
        try:
            return clean_reply(self._reply(output))
        except (AttributeError, LookupError, TypeError, ValueError):
            raise self._failed(complaints or output or "it printed nothing") from None

    @abstractmethod
    def _reply(self, output: str) -> Reply: ...

    def _failed(self, cause: str) -> ProviderError:
        message = f"{self.name} failed: {one_line(redact_error(cause), 500)}"
        if any(sign in cause.lower() for sign in _SIGNED_OUT):
            return ProviderError(f"{message} Run `{self.command[0]}` to check its login.", "fatal")
        if self.sandbox.level != "process" and any(sign in cause.lower() for sign in _DENIED):
            message += " It runs in the sandbox: --allow-read and --pass-env open more to it."
        return ProviderError(message, maybe_billed=True)

    @contextmanager
    def _launch(self, work: Path) -> Iterator[tuple[list[str], dict[str, str] | None]]:
        """The whole command and its environment."""
        try:
            level = self.sandbox.chosen_level()
        except InputError as error:
            raise ProviderError(f"{self.name} could not start. {error}", "fatal") from None
        if level == "process":
            yield self._command, None
            return
        # Without its own sandbox, its commands have the network, so the user has to allow that.
        is_off = level != "bubblewrap" and self.sandbox.network
        options = self.without_own_sandbox if is_off else ()
        program = Path(self._command[0])
        with confine_command(
            program, self.login, self.sandbox, level, work, self._hidden
        ) as launch:
            yield [*launch[0], *self._command, *options], launch[1]

    def _run(self, prompt: str) -> tuple[str, str]:
        # Files, unlike pipes, neither fill up nor stay open in a child that outlives the agent.
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
            tempfile.TemporaryFile() as stdin,
            tempfile.TemporaryFile() as stdout,
            tempfile.TemporaryFile() as stderr,
            self._launch(work := Path(self._folder or scratch).resolve()) as (command, variables),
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
                self._watch(child, stdout, stderr)
            finally:
                kill()
                atexit.unregister(kill)
                child.wait()
            return _read(stdout), _read(stderr)

    def _watch(self, child: subprocess.Popen[Any], *outputs: IO[bytes]) -> None:
        deadline = time.monotonic() + self._timeout
        while True:
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.1)
            if any(os.fstat(output.fileno()).st_size > LARGEST_REPLY for output in outputs):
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

    def _reply(self, output: str) -> Reply:
        result = json.loads(output)
        if result.get("is_error") or result.get("subtype", "success") != "success":
            cause = str(result.get("result") or result.get("subtype"))
            if status := result.get("api_error_status"):
                raise ErrorResponse.read(int(status), cause, {}).error(
                    self.name, "the `claude` login"
                )
            raise self._failed(cause)
        usage = price_tokens(anthropic_tokens(result.get("usage") or {}), self._price)
        if self._price is None:
            usage = ReplyUsage(
                usage.input_tokens, usage.output_tokens, result.get("total_cost_usd")
            )
        return Reply(result["result"], usage=usage)


class Codex(CodingAgent):
    spec = "codex"
    command = ("codex", "exec", "--json", "--skip-git-repo-check", "--ephemeral", "-")
    login = CodingAgentLogin(".codex", "CODEX_HOME", "auth.json", ("OPENAI_", "CODEX_"))
    without_own_sandbox = ("--sandbox=danger-full-access",)

    def _reply(self, output: str) -> Reply:
        events = [json.loads(line) for line in output.split("\n") if line.startswith("{")]
        last = {event["type"]: event for event in events}
        # An `error` before a completed turn is one that Codex got over.
        if "turn.failed" in last or "turn.completed" not in last:
            error = (last.get("turn.failed") or last["error"]).get("error") or last["error"]
            raise self._failed(str(error["message"]))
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
    """Gives a run's sandbox to the coding agents among its models, and returns lines for its plan.

    An agent that was given a sandbox keeps it. `hidden` stays out of their reach even inside a
    folder that is opened to them.
    """
    agents = [model for model in models if isinstance(model, CodingAgent)]
    for agent in agents:
        agent.sandbox = agent._own_sandbox or sandbox
        agent._hidden = [path.absolute() for path in hidden]
    return [*dict.fromkeys(agent.describe_sandbox() for agent in agents)]


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
