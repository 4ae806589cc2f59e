"""The process that holds BFCL. It runs as a script, with BFCL's packages and without evograft.

BFCL keeps its back ends in globals, and they change module-level state. So this process only loads
them, and forks for each connection. A fork answers requests until its connection closes.
"""

from __future__ import annotations

import json
import os
import re
import resource
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

SHOWN_CHARS = 600  # of each value in the feedback


class BfclEntries:
    """BFCL's multi-turn entries, with their back ends and their checker."""

    def __init__(self, packages: Path) -> None:
        from bfcl_eval.constants import default_prompts, executable_backend_config, type_mappings
        from bfcl_eval.eval_checker.multi_turn_eval import multi_turn_checker

        self._prompts, self._checker = default_prompts, multi_turn_checker
        data, backends = packages / "bfcl_eval" / "data", executable_backend_config
        self._entries, self._gold = (
            {row["id"]: row for file in folder.glob("*_multi_turn_*.json") for row in _read(file)}
            for folder in (data, data / "possible_answer")
        )

        def use_json_types(schema: dict[str, Any]) -> dict[str, Any]:
            if isinstance(schema.get("type"), str):
                schema["type"] = type_mappings.GORILLA_TO_OPENAPI[schema["type"]]
            return schema

        self._functions = {}
        for name in {name for row in self._entries.values() for name in row["involved_classes"]}:
            import_module(backends.CLASS_FILE_PATH_MAPPING[name])
            file = data / "multi_turn_func_doc" / backends.MULTI_TURN_FUNC_DOC_FILE_MAPPING[name]
            self._functions[name] = _read(file, object_hook=use_json_types)

    def tasks(self) -> list[tuple[str, str, str]]:
        """Return each entry's id, its first message, and the id of the first version of it.

        The categories vary the same scenarios, and a few scenarios are others in new words.
        """
        first: dict[str, str] = {}
        found = []
        for name in sorted(self._entries, key=lambda name: (int(name.rpartition("_")[2]), name)):
            base = f"multi_turn_base_{name.rpartition('_')[2]}"
            calls = str(sorted({c for turn in self._gold[base]["ground_truth"] for c in turn}))
            found.append((name, self._messages(name)[0], first.setdefault(calls, base)))
        return found

    def describe(self, name: str) -> dict[str, Any] | None:
        """Return the user's messages, each function with its first turn, and a limit on steps."""
        if not (entry := self._entries.get(name)):
            return None
        withheld = entry.get("missed_function", {})
        turns = {function: int(turn) for turn in withheld for function in withheld[turn]}
        functions = [each for kind in entry["involved_classes"] for each in self._functions[kind]]
        return {
            "messages": self._messages(name),
            "functions": [(turns.get(each["name"], 0), each) for each in functions],
            # BFCL's limit on a turn is too low for two entries, if each reply holds one call.
            "steps": sum(
                max(self._prompts.MAXIMUM_STEP_LIMIT + 1, 2 * len(calls))
                for calls in self._gold[name]["ground_truth"]
            ),
        }

    def call(self, name: str, call: str) -> str:
        entry, is_long = self._entries[name], "long_context" in name
        results, _ = self._checker.execute_multi_turn_func_call(
            [call], entry["initial_config"], entry["involved_classes"], "model", name, is_long
        )
        return str(results[0])

    def check(self, name: str, turns: list[list[str]]) -> str:
        """Return why BFCL fails these calls, or "" if it passes them."""
        gold = self._gold[name]["ground_truth"]
        steps = [[[call] for call in turn] for turn in turns]
        try:
            verdict = self._checker.multi_turn_checker(
                steps, gold[: len(turns)], self._entries[name], name.rpartition("_")[0], "model"
            )
        except RecursionError:
            return "The calls left a state that cannot be compared, such as a folder inside itself."
        if verdict["valid"]:
            # BFCL's runner fails an episode that ends before the last turn.
            is_short = len(turns) < len(gold)
            return f"The episode ended in turn {len(turns)} of {len(gold)}." if is_short else ""
        details = verdict["details"]
        if named := re.search(r"for turn (\d+)", verdict["error_message"]):
            turn = int(named[1])
        else:
            turn = len(verdict["execution_result"]) - 1
        faults = [
            f"{key} is {each['model']!r:.{SHOWN_CHARS}}, and should be "
            f"{each['ground_truth']!r:.{SHOWN_CHARS}}."
            for key, each in details.get("differences", {}).items()
        ]
        missing = details.get("missing_items", ())
        faults += [f"No call returned {each:.{SHOWN_CHARS}}." for each in missing]
        if turn and not gold[turn - 1] and turns[turn - 1]:
            faults.append("The turn before lacked a function or a detail, so it needed no call.")
        return "\n".join(
            [
                f"Turn {turn + 1} of {len(gold)} failed: {verdict['error_type']}.",
                f"The user said: {self._messages(name)[turn]}",
                f"Calls made: {'; '.join(turns[turn]) or 'none':.{2 * SHOWN_CHARS}}",
                f"Calls that pass: {'; '.join(gold[turn]):.{2 * SHOWN_CHARS}}",
                *faults,
            ]
        )

    def _messages(self, name: str) -> list[str]:
        more = self._prompts.DEFAULT_USER_PROMPT_FOR_ADDITIONAL_FUNCTION_FC
        return [turn[0]["content"] if turn else more for turn in self._entries[name]["question"]]


def _read(file: Path, **options: Any) -> list[Any]:
    return [json.loads(line, **options) for line in file.read_bytes().splitlines() if line]


def main(packages: str, cpu_seconds: int, memory_bytes: int) -> None:
    """Fork for each connection that arrives on standard input, until that closes."""
    sys.path.append(packages)
    entries, parent = BfclEntries(Path(packages)), socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    while received := socket.recv_fds(parent, 1, 1)[1]:
        with Connection(received[0]) as connection:
            if os.fork():
                continue
            parent.close()
            # A model chooses the arguments, such as the exponent of `power`.
            resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
            with suppress(ValueError):  # macOS has no such limit
                resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
            with suppress(EOFError, ConnectionError):
                while True:
                    method, *arguments = connection.recv()
                    connection.send(getattr(entries, method)(*arguments))
            os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
