"""Claude Code and Codex, asked for one answer through their command lines."""

from __future__ import annotations

import atexit
import copy
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, ClassVar, Self

from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import InputError, ProviderError
from evograft.core.secrets import redact_error, remember_secrets_in
from evograft.core.text import one_line
from evograft.executors.sandbox.settings import Sandbox
from evograft.models.agent_home import Cloud, Login, confined
from evograft.models.anthropic_api import anthropic_tokens
from evograft.models.base import Model, check_timeout
from evograft.models.failures import Failure
from evograft.models.messages import LARGEST_REPLY, prompt_of, reply_too_large, tidied, too_slow
from evograft.models.prices import Price, Tokens, check_price, priced
from evograft.models.retries import Retries

_SIGNED_OUT = ("not logged in", "/login", "401 unauthorized", "invalid api key", "usage limit")
_DENIED = ("permission denied", "no such file", "not found", "not permitted", "read-only file")


class CodingAgent(Model):
    """Runs in the sandbox with its login and the network. `sandbox` opens more, or sets the level.

    The limits of `sandbox` on time, memory and output do not apply to it.
    """

    spec: ClassVar[str]
    command: ClassVar[tuple[str, ...]]
    login: ClassVar[Login]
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

    def working_in(self, folder: Path) -> Self:
        """The same agent, started in this folder rather than in an empty one."""
        (moved := copy.copy(self))._folder = folder
        return moved

    def send(self, request: Request) -> Reply:
        if request.tools:
            raise ProviderError(f"{self.name} cannot be given tools. Use an API model.", "request")
        remember_secrets_in(os.environ)
        output, complaints = self._run(prompt_of(request))
        try:
            return tidied(self._reply(output))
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
        with confined(program, self.login, self.sandbox, level, work, self._hidden) as launch:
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
                raise reply_too_large(self.name)
            if child.returncode is not None:
                return
            if time.monotonic() > deadline:
                raise too_slow(self.name, self._timeout)


class ClaudeCode(CodingAgent):
    spec, command = "claude-code", ("claude", "-p", "--output-format", "json")
    login = Login(
        ".claude",
        "CLAUDE_CONFIG_DIR",
        ".credentials.json",
        ("ANTHROPIC_", "CLAUDE_", "MAX_THINKING_", "MAX_MCP_", "MCP_", "BASH_", "API_TIMEOUT_"),
        state=".claude.json",
        clouds=(
            Cloud("CLAUDE_CODE_USE_BEDROCK", ("AWS_",), ".aws"),
            Cloud("CLAUDE_CODE_USE_VERTEX", ("GOOGLE_", "CLOUD_ML_", "VERTEX_"), ".config/gcloud"),
            Cloud("CLAUDE_CODE_USE_FOUNDRY", ("AZURE_",), ".azure"),
        ),
    )

    def _reply(self, output: str) -> Reply:
        result = json.loads(output)
        if result.get("is_error") or result.get("subtype", "success") != "success":
            cause = str(result.get("result") or result.get("subtype"))
            if status := result.get("api_error_status"):
                raise Failure.read(int(status), cause, {}).error(self.name, "the `claude` login")
            raise self._failed(cause)
        usage = priced(anthropic_tokens(result.get("usage") or {}), self._price)
        if self._price is None:
            usage = ReplyUsage(
                usage.input_tokens, usage.output_tokens, result.get("total_cost_usd")
            )
        return Reply(result["result"], usage=usage)


class Codex(CodingAgent):
    spec = "codex"
    command = ("codex", "exec", "--json", "--skip-git-repo-check", "--ephemeral", "-")
    login = Login(".codex", "CODEX_HOME", "auth.json", ("OPENAI_", "CODEX_"))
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
            tokens = Tokens(used["input_tokens"], used["output_tokens"], cached)
        return Reply(answers[-1], usage=priced(tokens, self._price))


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
