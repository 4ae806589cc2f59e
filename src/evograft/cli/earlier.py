"""Takes the flags that `evolve --from` is not given from the earlier run's saved command."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from evograft.build.common import BOUNDS
from evograft.build.earlier import open_earlier
from evograft.config import DEFAULT_CALLS, TaskRunConfig, flag_name
from evograft.engine.inheritance import INHERITANCE
from evograft.storage.folder import read_fact

Flags = dict[str, Any]

_BASES = {"run_base": "run_cmd", "score_base": "score_cmd"}
_OF_ONE_RUN = {"start", "minimize", "margin"}  # a run that minimizes could not learn from new rows
_OF_A_JUDGE = "judge", "judge_setting", "labels"
# A flag that is given another value takes these saved flags with it.
_DEPENDENT = {
    "method": ("setting", "teacher", "teacher_setting", "trainer_setting"),
    "score": ("score_cmd", "choices", *_OF_A_JUDGE),
    "score_cmd": ("score", "choices", *_OF_A_JUDGE),
    "choices": ("score", "score_cmd", *_OF_A_JUDGE),
    "judge": ("score", "score_cmd", "choices"),
}


def inherit_flags(
    flags: Flags, run_dir: Path | None, override: Callable[[Flags, Flags], Flags]
) -> Flags:
    """Fill in the flags that neither the command line nor `evograft.toml` gives."""
    if not flags["from"]:
        return flags
    command: Flags = {}
    if run_dir and read_fact(run_dir, INHERITANCE, dict):  # the same command again, to resume
        command = read_fact(run_dir, "command", dict)
    command = command or open_earlier(flags["from"], run_dir).command or {}
    names = {flag_name(each) for each, _ in TaskRunConfig.options()}
    given = {
        name: flags[name] for name in names & flags.keys() if flags[name] not in (None, (), [])
    }
    given |= {base: flags[base] for base, name in _BASES.items() if name in given}
    inherited = {*names, *_BASES} - _OF_ONE_RUN
    saved = {name: v for name, v in command.items() if name in inherited and v is not None}
    for name in _list_outdated(saved, given):
        saved.pop(name, None)
    # The file is read again, since the user may have changed it. `build` knows any other start.
    if (start := command.get("start_file")) and Path(start).exists():
        saved["start"] = start
    return flags | override(saved, given)


def _list_outdated(saved: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    changed = [name for name, value in given.items() if _differs(value, saved.get(name))]
    outdated = [each for name in changed for each in _DEPENDENT.get(name, ())]
    if "data" in changed and Path(given["data"]).suffix != Path(saved.get("data", "")).suffix:
        outdated.append("sheet")
    caps = {name: saved[name] for name in BOUNDS if name in saved}
    if caps == {"max_calls": DEFAULT_CALLS}:  # it stood in for a limit, and will again if need be
        outdated.append("max_calls")
    return outdated


def _differs(given: Any, saved: Any) -> bool:
    return bool(saved != ([*given] if isinstance(given, tuple) else given))
