"""The client of environments that run as OpenEnv services."""

from __future__ import annotations

import json
import logging
import math
import time
import zlib
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from evograft.core.chat import Tool, format_tool_result
from evograft.core.errors import InputError, RunStopped, unknown_name
from evograft.core.metering import current_meter, notify_run
from evograft.core.retries import TRANSIENT_STATUSES
from evograft.core.secrets import quote_error, redact_error, redact_url, remember_header_secrets
from evograft.core.task import Score, Task, column_value
from evograft.core.text import truncate
from evograft.environments.base import Environment

SCHEMES = "http://", "https://", "ws://", "wss://"
SEEDS, MAX_TASKS = 100, 10_000  # for a server that lists no tasks, and of each split
CONNECT_SECONDS, REPLY_SECONDS, SESSION_WAIT_SECONDS = 30, 300, 1_800
POLL_SECONDS, QUIET_SECONDS = 0.02, 5
MAX_MESSAGE_BYTES, OBSERVATION_CHARS = 2**26, 30_000
_PROMPT_KEYS = "prompt", "question", "instruction", "problem", "query"
_GOAL = "Use the tools to earn the highest total reward."
# By server, the episodes that wait for a session. Without an order, newer ones would take them all.
_WAITING: defaultdict[str, deque[object]] = defaultdict(deque)


class ServerRefusal(ValueError):
    """The server answered a message with an error, which has one of OpenEnv's codes."""

    def __init__(self, error: Mapping[str, Any]) -> None:
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.get("errors", ()))
        super().__init__(redact_error("; ".join(faults) or str(error.get("message"))))
        self.code = error.get("code")


class OpenEnv(Environment):
    """An environment on an OpenEnv server. Each episode has a session of its own there.

    Args:
        url: The server's address. The other options may follow it, as in `#returns=-1,1&level=2`.
        returns: The total rewards that score 0 and 1. Without it, one outside 0 to 1 stops the run.
        headers: Sent with each request, as for a token.
        **options: Passed to each `reset`. `split` also chooses the server's tasks.

    Example:
        ToolAgent(model, partial(OpenEnv, "http://localhost:8000", returns=(-1, 1)))
    """

    def __init__(
        self,
        url: str,
        *,
        returns: tuple[float, float] | None = None,
        headers: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        address, _, fragment = url.strip().partition("#")
        redact_url(url)
        self._headers = dict(headers or {})
        remember_header_secrets(self._headers)
        try:
            parts = urlsplit(address)
            is_valid = parts.hostname and parts.port != 0 and f"{parts.scheme}://" in SCHEMES
        except ValueError:
            is_valid = False
        if not is_valid or (parts.username and parts.password is None):
            raise InputError(
                "Give the environment's address as http://HOST:PORT. A key may be in "
                "USER:PASSWORD@HOST or in ?token=KEY."
            )
        self._url = parts._replace(path=parts.path.rstrip("/").removesuffix("/ws"))
        self._server = f"The environment at {parts.netloc.rpartition('@')[2]}"
        self._options = {k: _parse_value(v) for k, v in parse_qsl(fragment, True)} | options
        self._returns = _parse_returns(self._options.pop("returns", returns))
        self._tools: list[Tool] = []
        self._rewards: list[float] = []
        self._session = ExitStack()
        self._is_over = False  # by a step's own `done`

    def tasks(self) -> list[Task]:
        try:
            self._read_action_schema()
            listed = self._list_tasks()
        except (ConnectionError, RunStopped) as error:
            raise InputError(str(error)) from None
        return listed or [
            Task(f"{_GOAL} This is episode {n}.", fields={"seed": n}) for n in range(SEEDS)
        ]

    def create(self, task: Task) -> None:
        schema = self._read_action_schema()
        # The address may change on a resume, so the action's name stands for the environment.
        settings = [schema.get("title"), self._returns or (0.0, 1.0), self._options]
        self._run_identity = redact_error(f"OpenEnv {json.dumps(settings, default=str)}")
        try:
            first = self._start_session(self._reset_arguments(task))
            self._observation, self.done = _describe(first["observation"]), bool(first.get("done"))
            self._tools = self._list_tools(schema)
        except BaseException as error:
            self.release()
            if isinstance(error, ServerRefusal):
                raise RunStopped(f"{self._server} could not start an episode: {error}") from None
            raise

    def observe(self) -> str:
        return self._observation

    def tools(self) -> list[Tool]:
        return self._tools

    def evaluate(self, task: Task, answer: str) -> Score:
        total, (worst, best) = round(math.fsum(self._rewards), 9), self._returns or (0, 1)
        if not (self._returns or 0 <= total <= 1):
            raise RunStopped(
                f"{self._server} gave a total reward of {total:g}, which is not from 0 to 1. End "
                "its address with the totals that score 0 and 1, as in #returns=-10,10, and start "
                "again. To clip such totals and keep this run, resume it with #returns=0,1."
            )
        # Where steps are penalised, an agent that gave up at once would have the best total.
        gave_up = not self._is_over and total <= 0
        scaled = 0.0 if gave_up else min(1.0, max(0.0, (total - worst) / (best - worst)))
        feedback = f"The total reward was {total:g}." if self._rewards else "No step had a reward."
        if not self._is_over:
            feedback += " The agent stopped before the environment ended the episode."
        return Score(scaled, feedback, {"return": total})

    def release(self) -> None:
        self._session.close()

    def _list_tasks(self) -> list[Task]:
        """Use OpenEnv's task API, all of which is optional. A spec's answer is left behind."""
        name = quote((self._fetch("list_environments") or [""])[0], safe="")
        splits = {s["name"]: s.get("type") for s in (name and self._fetch(f"{name}/splits")) or ()}
        chosen = [split for split, kind in splits.items() if kind == "train"] or [*splits]
        if splits and (wanted := self._options.get("split")) is not None:
            if str(wanted) not in splits:
                raise unknown_name("split", wanted, splits)
            chosen = [str(wanted)]
        tasks = []
        for split in chosen:
            listed = self._fetch(f"{name}/task_range", split=split, start=0, stop=MAX_TASKS)
            listed = listed or self._fetch(f"{name}/tasks", split=split) or {"tasks": []}
            for index, spec in enumerate(listed["tasks"][:MAX_TASKS]):
                texts = map(spec.get, _PROMPT_KEYS) if isinstance(spec, dict) else ()
                prompt = next((each for each in texts if each and isinstance(each, str)), None)
                prompt = prompt or f"{_GOAL} This is task {index} of {split}."
                tasks.append(Task(prompt, fields={"split": split, "index": index}))
        return tasks

    def _reset_arguments(self, task: Task) -> dict[str, Any]:
        """The server drops the arguments that its `reset` does not take."""
        arguments = self._options | {str(k): v for k, v in task.fields.items() if v != ""}
        for name in "seed", "index":
            if (value := column_value(task, name)) not in (None, ""):
                arguments[name] = _parse_value(str(value))
        return {"seed": zlib.crc32(task.prompt.encode()) >> 1} | arguments

    def _start_session(self, arguments: Mapping[str, Any]) -> Any:
        """Connect and reset, in turn with the other episodes if the server is full."""
        waiting = _WAITING[self._address("ws", "ws")]
        if not waiting and (first := self._try_reset(arguments)):
            return first
        waiting.append(self)
        began, notice = time.monotonic(), f"{self._server} has no free session, so episodes wait."
        deadline, tell_at = began + SESSION_WAIT_SECONDS, began + QUIET_SECONDS
        try:
            while (now := time.monotonic()) < deadline:
                if waiting[0] is not self:
                    began, deadline = now, now + SESSION_WAIT_SECONDS
                elif first := self._try_reset(arguments):
                    return first
                if now > tell_at:
                    (notify_run if current_meter.get() else _log_once)(notice)
                    tell_at = now + QUIET_SECONDS
                time.sleep(min(1, POLL_SECONDS + (now - began) / 10))
        finally:
            waiting.remove(self)
        raise ConnectionError(f"{notice} None came free in {SESSION_WAIT_SECONDS} s.")

    def _try_reset(self, arguments: Mapping[str, Any]) -> Any:
        """Return the first observation, or None if the server has no free session."""
        from websockets.exceptions import WebSocketException
        from websockets.sync.client import connect

        try:
            connection = connect(
                self._address("ws", "ws"),
                additional_headers=self._headers,
                open_timeout=CONNECT_SECONDS,
                ping_timeout=None,  # a slow step can block the server's event loop
                max_size=MAX_MESSAGE_BYTES,
            )
            self._socket = self._session.enter_context(connection)
        except (OSError, WebSocketException) as error:
            raise self._lost("did not open a session", error) from None
        try:
            return self._exchange("reset", arguments)
        except ServerRefusal as refusal:
            if refusal.code != "CAPACITY_REACHED":
                raise
        self.release()
        return None

    def _list_tools(self, schema: Mapping[str, Any]) -> list[Tool]:
        fields = {k: v for k, v in schema.get("properties", {}).items() if k != "metadata"}
        is_generic = schema.get("title") in ("Action", "ListToolsAction")
        if is_generic or fields.keys() >= {"tool_name", "arguments"}:
            try:
                listed = self._exchange("step", {"type": "list_tools"})["observation"]
            except ServerRefusal:  # a server with an action class of its own takes only calls
                request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
                listed = self._exchange("mcp", request).get("result", {})
            return [
                Tool(
                    each["name"],
                    each.get("description") or "",
                    each.get("input_schema") or each.get("inputSchema") or {"type": "object"},
                    partial(self._call_tool, each["name"]),
                )
                for each in listed.get("tools", ())
            ]
        about = schema.get("description") or "Take one action in the environment."
        return [Tool("act", about, {**schema, "properties": fields}, self._act)]

    def _act(self, action: Mapping[str, Any]) -> str:
        observation, reward = self._step(action)
        self._observation = _describe(observation)
        return f"{self._observation}{reward}".strip() or "Done."

    def _call_tool(self, name: str, arguments: Mapping[str, Any]) -> str:
        action = {"type": "call_tool", "tool_name": name, "arguments": dict(arguments)}
        observation, reward = self._step(action)
        error, result = observation.get("error"), observation.get("result", observation)
        if isinstance(error, dict) and error.get("error_type") == "transport_error":
            raise self._lost(f"could not call {name}", error.get("message"))
        if error:
            raise ValueError(error.get("message") if isinstance(error, dict) else error)
        if isinstance(result, dict) and {"content", "is_error"} <= result.keys():  # FastMCP's
            parts = (p.get("text", f"[{p.get('type')}, not shown]") for p in result["content"])
            result = "\n".join(parts) or result.get("data")
        return format_tool_result(result) + reward

    def _step(self, action: Mapping[str, Any]) -> tuple[Any, str]:
        """Return the observation, and a line that gives any reward."""
        try:
            reply = self._exchange("step", dict(action))
        except ServerRefusal as refusal:
            # The server closes the session if it cannot put a validator's error into JSON.
            self.done = refusal.code == "SESSION_ERROR"
            if self.done and "serialize" not in str(refusal):
                raise self._lost("ended the session", refusal) from None
            raise ValueError("The action is not valid." if self.done else refusal) from None
        self.done = self._is_over = bool(reply.get("done"))
        reward = reply.get("reward")
        self._rewards += [] if reward is None else [float(reward)]
        return reply["observation"], f"\nReward: {reward:g}" if reward else ""

    def _exchange(self, kind: str, data: Any) -> Any:
        from websockets.exceptions import ConnectionClosed

        try:
            with suppress(ConnectionClosed):  # a full server says so, and closes at once
                self._socket.send(json.dumps({"type": kind, "data": data}, default=str))
            reply = json.loads(self._socket.recv(REPLY_SECONDS))
        except (ConnectionClosed, OSError, ValueError) as error:
            self.release()  # a late reply must not be taken for that of the next message
            raise self._lost("gave no answer", error) from None
        if reply["type"] == "error":
            raise ServerRefusal(reply["data"])
        return reply["data"]

    def _read_action_schema(self) -> Any:
        schemas = self._fetch("schema")
        if not (isinstance(schemas, dict) and isinstance(schemas.get("action"), dict)):
            raise RunStopped(
                f"{self._server} has no /schema, so it is not a server of OpenEnv 0.2 or later. "
                "Check the address. For an MCP server, use --mcp."
            )
        return schemas["action"]

    def _fetch(self, path: str, **body: Any) -> Any:
        """Return the JSON at a path, or None if the server has no such thing."""
        import httpx2

        method, address = "POST" if body else "GET", self._address("http", path)
        try:
            reply = _http_client().request(
                method, address, json=body or None, headers=self._headers
            )
        except httpx2.HTTPError as error:
            raise self._lost("cannot be reached. Start it, or check the address", error) from None
        if reply.status_code in TRANSIENT_STATUSES:
            raise self._lost(f"failed on /{path}", reply.status_code)
        if reply.status_code in (401, 403):
            raise RunStopped(f"{self._server} answered {reply.status_code}. Give it a valid key.")
        with suppress(ValueError):
            return reply.json() if reply.is_success else None
        return None

    def _address(self, scheme: str, path: str) -> str:
        scheme += "s" * (self._url.scheme in ("https", "wss"))
        return self._url._replace(scheme=scheme, path=f"{self._url.path}/{path}").geturl()

    def _lost(self, what: str, cause: object) -> ConnectionError:
        detail = quote_error(str(cause) or type(cause).__name__, 300)
        return ConnectionError(f"{self._server} {what} ({detail}).")


@cache
def _http_client() -> Any:
    import httpx2

    timeout = httpx2.Timeout(REPLY_SECONDS, connect=CONNECT_SECONDS)
    # A kept connection could be closed by the server just as an episode starts to use it.
    return httpx2.Client(timeout=timeout, limits=httpx2.Limits(max_keepalive_connections=0))


@cache
def _log_once(notice: str) -> None:
    logging.getLogger("evograft").warning(notice)


def _describe(observation: Mapping[str, Any]) -> str:
    """Write an observation. Its metadata can hold the answer, so that is only a last resort."""
    own = {name: value for name, value in observation.items() if name != "metadata"}
    shown = own or observation.get("metadata") or {}
    lines = (f"{k}: {format_tool_result(v)}" for k, v in shown.items() if v not in (None, ""))
    return truncate("\n".join(lines), OBSERVATION_CHARS)


def _parse_value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


def _parse_returns(given: Any) -> tuple[float, float] | None:
    if given is None:
        return None
    with suppress(ValueError, TypeError):
        worst, best = map(float, given.split(",") if isinstance(given, str) else given)
        if -math.inf < worst < best < math.inf:
            return worst, best
    raise InputError(f"returns is the worst total reward and the best, as -1,1, not {given!r:.60}.")
