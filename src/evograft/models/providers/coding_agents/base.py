"""What the coding agents share: one confined, watched run of a command for each request."""

from __future__ import annotations

import copy
import json
import math
import os
import re
import shutil
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from evograft.core.attachments import join_as_text
from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import InputError, ProviderError, RunStopped
from evograft.core.retries import Retries
from evograft.core.secrets import quote_error, redact, redact_error, remember_env_secrets
from evograft.core.task import TRACED_CHARS
from evograft.core.text import truncate
from evograft.core.workspace import Workspace
from evograft.dataloader.source import is_too_broad
from evograft.models.base import (
    MAX_REPLY_BYTES,
    Model,
    check_timeout,
    clean_reply,
    reply_size_error,
    timeout_error,
)
from evograft.models.prices import (
    ListPrice,
    Price,
    TokenCounts,
    check_price,
    price_tokens,
    with_cache_rates,
)
from evograft.models.providers.coding_agents.home import AgentHome, CodingAgentLogin
from evograft.sandbox.access import plan_access
from evograft.sandbox.levels import Level, confine, script_command
from evograft.sandbox.settings import Sandbox

POLL_SECONDS = 0.02
MAX_PRINTED_BYTES = 2**28  # an agent prints each piece of a streamed reply as an event
MAX_TRACE_CHARS = 100_000
STOP_SHARE = 0.5  # of a call's `max_cost`; the rest is for the request that passes this share
TASK_REQUESTS, STEP_TOKENS = 3, 150  # an estimate's requests for a task, and each one's output
PLAIN_INSTRUCTIONS = "Answer the user's message."
_NEEDS_THE_USER = re.compile(
    r"not logged in|/login|401 unauthorized|invalid api key|usage limit|quota exceeded"
    r"|insufficient.quota|credit balance|spend(ing)? (limit|cap)|error loading config"
    r"|model.{0,100}(not exist|not found|not supported)|unknown option|unexpected argument",
    re.I,
)
_DENIED = re.compile("permission denied|no such file|not found|not permitted|read-only file", re.I)


@dataclass(frozen=True)
class AgentCall:
    """One run of an agent's command. With no `workspace`, it is a plain question.

    `shell` is a script through which the agent must run its commands.
    """

    prompt: str
    workspace: Workspace | None
    home: AgentHome
    settings: Mapping[str, Any]
    shell: Path
    level: Level
    stop_cost: float | None


class JsonLines:
    """Reads the JSON objects that another process appends to a file, one to a line."""

    def __init__(self, file: Path) -> None:
        self._file, self._offset = file, 0

    def read_new(self) -> Iterator[dict[str, Any]]:
        with suppress(OSError), self._file.open("rb") as stream:
            stream.seek(self._offset)
            for line in stream:
                try:
                    event = json.loads(line)
                except (ValueError, RecursionError):
                    if not line.endswith(b"\n"):  # the rest is yet to be written
                        return
                    event = None
                self._offset += len(line)
                if isinstance(event, dict):
                    yield event


class AgentTranscript(ABC):
    """What an agent has done and spent so far, from the events that it prints.

    Attributes:
        requests: The model and the tokens of each request, by its id.
        steps: Its remarks and tool calls, as lines of a trace.
        continues: Whether its last reply called a tool, so that another request will follow.
    """

    def __init__(self, call: AgentCall, output: Path, price: Price | None) -> None:
        self.call, self._events, self._price = call, JsonLines(output), price
        self.requests: dict[str, tuple[str, TokenCounts]] = {}
        self.steps: list[str] = []
        self.notices: list[str] = []
        self.continues = False

    def update(self) -> None:
        for event in self._events.read_new():
            with suppress(AttributeError, LookupError, TypeError):  # a shape that we do not know
                self._read_event(event)

    def add_action(self, action: str, result: str) -> None:
        # Redact first, since a key that is cut in two would not be found.
        self.steps.append(" -> ".join(truncate(redact(t), TRACED_CHARS) for t in (action, result)))

    def usage(self) -> ReplyUsage:
        """Return the total of the requests so far, each at its own model's price."""
        each = [
            astuple(price_tokens(tokens, _choose_price(self._price, model)))
            for model, tokens in self.requests.values()
        ]
        totals: Any = (
            None if None in column else sum(column) for column in zip(*each, strict=True)
        )
        return ReplyUsage(*totals)

    @abstractmethod
    def _read_event(self, event: Mapping[str, Any]) -> None: ...


class CodingAgent(Model):
    """A model that runs a coding agent's command for each request.

    A request is a plain question, sent without the agent's tools and own instructions, unless
    `in_workspace` has given it a folder to work in. The command runs in the sandbox, with its login
    and the network. `sandbox` opens more to it, or sets the level. The sandbox's limits on time,
    memory and output do not apply.
    """

    spec: ClassVar[str]
    program: ClassVar[str]
    login: ClassVar[CodingAgentLogin]
    transcript_class: ClassVar[type[AgentTranscript]]
    plain_tokens: ClassVar[int]
    """The tokens that the command adds to a plain question."""
    task_tokens: ClassVar[int]
    """The tokens of its own instructions and tools, in each request for a task."""
    shared_tokens: ClassVar[int] = 0
    """Those of them that one task finds in the provider's cache, from the task before it."""
    reports_cost: ClassVar[bool] = False
    calls_tools = False
    is_remote = True

    def __init__(
        self,
        model: str = "",
        *,
        reasoning_effort: str | None = None,
        timeout: float = 600.0,
        price: Price | None = None,
        retries: Retries | None = None,
        sandbox: Sandbox | None = None,
    ) -> None:
        name = f"{self.spec}:{model}" if model else self.spec
        super().__init__(name, retries=retries or Retries(attempts=3))
        if not (found := shutil.which(self.program)):
            raise InputError(
                f"{self.spec} needs the `{self.program}` command. Install it, and log in."
            )
        if reasoning_effort is not None and not re.fullmatch("[a-z]+", str(reasoning_effort)):
            raise InputError(f'reasoning_effort must be like "low", not {reasoning_effort!r:.60}.')
        if not isinstance(sandbox, Sandbox | None):
            raise InputError(f"sandbox must be like Sandbox(read=[...]), not {sandbox!r:.60}.")
        self._path, self._model = str(Path(found).absolute()), model
        self.reasoning_effort = reasoning_effort
        self._timeout = check_timeout(timeout)
        self._own_price = check_price(price)
        self.sandbox, self._own_sandbox = sandbox or Sandbox(), sandbox
        self._hidden: Sequence[Path] = ()
        self._stage: Callable[[Path], Workspace] | None = None

    @abstractmethod
    def _read_settings(self) -> dict[str, Any]:
        """Return those of the user's settings that name the provider, the login and the model."""

    @abstractmethod
    def _resolve_model(self) -> str:
        """Return the name of the model that the command will use, for its list price."""

    @abstractmethod
    def _prepare(self, call: AgentCall) -> tuple[list[str], str]:
        """Fill in the call's home, and return the command's arguments and its standard input."""

    @abstractmethod
    def _read_answer(self, transcript: Any) -> str | None:
        """Return the final answer, or None if there is none. Raise an error that was reported."""

    def describe_sandbox(self) -> str:
        if (level := self.sandbox.chosen_level()) == "process":
            return f"Sandbox: process. {self.name} can read your files, the answers among them."
        text = f"Sandbox: {level}. {self.name} has its login and the network, but not your files."
        return text + " Its commands have no network." * self._is_offline(level)

    def in_workspace(self, stage: Callable[[Path], Workspace]) -> Self:
        """Return a copy of the agent that works, with its tools, in what `stage` writes.

        Each attempt gets a new copy. A reply's `provider_state` has the `trace`, and the record of
        the `files` that the agent left, so that a resume needs no new call to score them.
        """
        agent = copy.copy(self)
        agent._stage = stage
        return agent

    def cost(self, input_tokens: int, output_tokens: int) -> float | None:
        return self._find_price().cost(TokenCounts(input_tokens, output_tokens))

    def estimate(
        self, input_tokens: int, output_tokens: int, *, in_folder: bool = False, cached: bool = True
    ) -> ReplyUsage:
        """Estimate one call whose own text and final answer have so many tokens.

        A task in a folder is taken to need three requests, of which the first fills the cache.
        """
        tokens = TokenCounts(self.plain_tokens + input_tokens, output_tokens)
        if in_folder:
            first, later = self.task_tokens + input_tokens, TASK_REQUESTS - 1
            written = output_tokens + later * STEP_TOKENS
            cache = later * first + self.shared_tokens, first - self.shared_tokens
            tokens = TokenCounts(TASK_REQUESTS * first, written, *(cache if cached else ()))
        return price_tokens(tokens, self._find_price())

    def worst_case(self, request: Request) -> ReplyUsage:
        """Return an infinite cost, which asks the budget for a `max_cost` to keep to."""
        is_priced = self.reports_cost or self.cost(1, 1) is not None
        return ReplyUsage(cost=math.inf if is_priced else None)

    def smallest_hold(self, request: Request) -> ReplyUsage:
        """Return no hold, since a call keeps to whatever `max_cost` it is granted."""
        return ReplyUsage()

    def _find_price(self) -> Price | ListPrice:
        return _choose_price(self._own_price, self._resolve_model())

    def _is_offline(self, level: Level) -> bool:
        """Return whether the agent's commands lose the network. Seatbelt cannot be nested."""
        return level in ("bubblewrap", "landlock") and not self.sandbox.network

    def send(self, request: Request) -> Reply:
        if request.tools:
            raise ProviderError(f"{self.name} cannot be given tools. Use an API model.", "request")
        remember_env_secrets(os.environ)
        try:
            level, settings = self.sandbox.chosen_level(), self._read_settings()
        except InputError as error:
            raise ProviderError(f"{self.name} could not start. {error}", "fatal") from None
        with tempfile.TemporaryDirectory(prefix="evograft-", ignore_cleanup_errors=True) as folder:
            root = Path(folder).resolve()
            try:
                (root / "copy").mkdir()
                workspace = self._stage(root / "copy") if self._stage else None
                home = AgentHome(root / "home", self.login, settings)
                shell = home.write_shell(offline=self._is_offline(level))
            except OSError as error:
                raise RunStopped(f"A copy could not be staged: {error}.") from error
            prompt = join_as_text(request.messages)
            stop_cost = request.max_cost and STOP_SHARE * request.max_cost
            call = AgentCall(prompt, workspace, home, settings, shell, level, stop_cost)
            transcript = self.transcript_class(call, root / "stdout", self._own_price)
            try:
                self._run(call, root, transcript)
                return self._make_reply(transcript, root)
            except ProviderError as error:
                if transcript.requests:
                    error.usage, error.maybe_billed = transcript.usage(), True
                raise

    def _make_reply(self, transcript: AgentTranscript, root: Path) -> Reply:
        if (answer := self._read_answer(transcript)) is None:
            printed = (_read_end(root / name) for name in ("stderr", "stdout"))
            raise self._make_error(next(filter(None, printed), "it printed nothing"))
        if len(answer) > MAX_REPLY_BYTES:
            raise reply_size_error(self.name)
        reply = clean_reply(Reply(answer, usage=transcript.usage()))
        if not (workspace := transcript.call.workspace):
            return reply
        steps = transcript.steps[:-1] if transcript.steps[-1:] == [answer] else transcript.steps
        trace = "\n".join(steps).replace(f"{workspace.folder}/", "")
        state = {
            "trace": truncate(redact(trace.replace(str(workspace.folder), ".")), MAX_TRACE_CHARS),
            "files": workspace.collect().to_record(),
        }
        return replace(reply, provider_state=state, notices=tuple(transcript.notices))

    def _make_error(self, cause: str) -> ProviderError:
        message = f"{self.name} failed: {quote_error(cause)}"
        if _NEEDS_THE_USER.search(cause):
            fix = f"Run `{self.program}` to check its login, quota, model and version."
            return ProviderError(f"{message} {fix}", "fatal")
        if self.sandbox.level != "process" and _DENIED.search(cause):
            message += " It runs in the sandbox: --allow-read and --pass-env open more to it."
        return ProviderError(message, maybe_billed=True)

    def _make_cost_error(self, stop_cost: float | None) -> ProviderError:
        return ProviderError(
            f"{self.name} was stopped at ${stop_cost or 0:.4f}, this call's share of max_cost.",
            maybe_billed=True,
        )

    def _run(self, call: AgentCall, root: Path, transcript: AgentTranscript) -> None:
        """Run the command until it ends or is stopped. No process of it is left afterwards."""
        arguments, prompt = self._prepare(call)
        (root / "stdin").write_bytes(prompt.encode(errors="replace"))
        work = call.workspace.folder if call.workspace else root / "copy"
        prefix, environment = self._confine(call, root, work)
        command = [*prefix, self._path, *arguments]
        job = {"command": command, "env": environment, "folder": work, "stdin": root / "stdin"}
        # Files, unlike pipes, do not fill up.
        with (root / "stdout").open("wb") as stdout, (root / "stderr").open("wb") as stderr:
            reaper = subprocess.Popen(
                script_command("supervisor.run_and_reap", "-P"),
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                cwd=root,
                start_new_session=True,  # Ctrl-C goes to the run
            )
        assert reaper.stdin
        try:
            with suppress(BrokenPipeError):
                reaper.stdin.write(json.dumps(job, default=str).encode() + b"\n")
                reaper.stdin.flush()
            self._watch(reaper, transcript, root)
        finally:
            reaper.communicate(b"\n")
            transcript.update()
            call.home.save_renewed_tokens()

    def _confine(self, call: AgentCall, root: Path, work: Path) -> tuple[list[str], dict[str, str]]:
        """Return the prefix that confines the command, and the command's environment."""
        sandbox, home, workspace = self.sandbox, call.home, call.workspace
        readable, variables = (workspace.readable, workspace.environment) if workspace else ((), {})
        access = plan_access(
            [*map(Path, sandbox.read)],
            [*map(Path, sandbox.write)],
            self._hidden,
            network=True,
            project=False,
            tools=[*_list_program_paths(Path(self._path)), *home.readable, *readable],
            workspaces=[work, home.path, *home.writable],
        )
        inside = confine(call.level, access, root)
        # Claude Code ignores TMPDIR, and Codex installs no helpers if its home lies in that folder.
        temporary = dict.fromkeys(("TMPDIR", "CLAUDE_CODE_TMPDIR"), str(inside.scratch))
        return inside.command, {
            **sandbox.environment(),
            **variables,
            **home.variables,
            **temporary,
            **inside.environment,
        }

    def _watch(
        self, child: subprocess.Popen[bytes], transcript: AgentTranscript, root: Path
    ) -> None:
        deadline, stop_cost = time.monotonic() + self._timeout, transcript.call.stop_cost
        priced: object = None
        cost = 0.0
        while child.poll() is None:
            time.sleep(POLL_SECONDS)
            printed = max((root / name).stat().st_size for name in ("stdout", "stderr"))
            if printed > MAX_PRINTED_BYTES:
                raise reply_size_error(self.name)
            transcript.update()
            if stop_cost is not None and priced != transcript.requests:
                priced, cost = {**transcript.requests}, transcript.usage().cost or 0
            if stop_cost is not None and cost > stop_cost and transcript.continues:
                raise self._make_cost_error(stop_cost)
            if time.monotonic() > deadline:
                raise timeout_error(self.name, self._timeout)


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


def _read_end(file: Path) -> str:
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - 2**16))
        return redact_error(stream.read().decode(errors="replace")).strip()[-500:]


def _list_program_paths(program: Path) -> Iterator[Path]:
    """Yield the agent's installation, and the programs on the PATH with their libraries."""
    yield from (program, real := program.resolve())
    yield from (folder for folder in real.parents if folder.name == "node_modules")
    for folder in (*map(Path, os.get_exec_path()), real.parent):
        if folder.is_absolute() and folder.name in ("bin", "sbin") and not is_too_broad(folder):
            yield from (folder, folder.with_name("libexec"), folder.parent / "lib/node_modules")


def _choose_price(own: Price | None, model: str) -> Price | ListPrice:
    return with_cache_rates(own, ListPrice(model)) if own else ListPrice(model)
