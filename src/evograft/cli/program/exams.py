"""What the commands for our own evaluators share."""

from pathlib import Path
from typing import Any

from evograft.cli.detach import detachable
from evograft.cli.flags import Command, flag, for_any_evaluator
from evograft.cli.flags.config import CONFIG_FLAG
from evograft.cli.output import json_flag


def exam_flags(command: Command) -> Any:
    start = flag("start", "FILE", "A program of yours, in place of the plain one.")
    config = flag("config", "FILE", "Settings, in place of evograft.toml.", **CONFIG_FLAG)
    return start(for_any_evaluator(config(json_flag(detachable(command)))))


def begin_exam(evaluator: str, own: dict[str, Any], shared: dict[str, Any]) -> None:
    """`own` are the arguments of the function `evaluator`, and `shared` those of `exam_flags`."""
    from evograft.cli.program.job import ProgramFlags, begin

    exam = {
        name: str(value.expanduser().absolute()) if isinstance(value, Path) else value
        for name, value in own.items()
        if value is not None
    }
    how = [shared.pop(name) for name in ("run_dir", "dry_run", "as_json")]
    begin(ProgramFlags(shared.pop("start") or "", evaluator, exam, **shared), *how)
