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
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, ClassVar, Self

from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import InputError, ProviderError
from evograft.core.secrets import redact_error, remember_secrets_in
from evograft.core.text import one_line
from evograft.models.anthropic_api import anthropic_tokens
from evograft.models.base import Model, check_timeout
from evograft.models.failures import Failure
from evograft.models.messages import LARGEST_REPLY, prompt_of, reply_too_large, tidied, too_slow
from evograft.models.prices import Price, Tokens, check_price, priced
from evograft.models.retries import Retries

_SIGNED_OUT = ("not logged in", "/login", "401 unauthorized", "invalid api key", "usage limit")


class CodingAgent(Model):
    spec: ClassVar[str]
    command: ClassVar[tuple[str, ...]]
    calls_tools = False

    def __init__(
        self,
        model: str = "",
        *,
        timeout: float = 600.0,
        price: Price | None = None,
        retries: Retries | None = None,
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
        return ProviderError(message, maybe_billed=True)

    def _run(self, prompt: str) -> tuple[str, str]:
        # Files, unlike pipes, neither fill up nor stay open in a child that outlives the agent.
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
            tempfile.TemporaryFile() as stdin,
            tempfile.TemporaryFile() as stdout,
            tempfile.TemporaryFile() as stderr,
        ):
            stdin.write(prompt.encode(errors="replace"))
            stdin.seek(0)
            streams: dict[str, Any] = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
            try:
                child = subprocess.Popen(
                    self._command, cwd=self._folder or scratch, start_new_session=True, **streams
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


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
