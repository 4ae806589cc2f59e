"""Works out a first `evograft.toml` from what a user already has."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from evograft.cli.draft import draft_cases
from evograft.cli.flags import SPEC
from evograft.cli.flags.config import NAME, names_a_file
from evograft.cli.init_template import CASES, InitOptions, create, settings_text
from evograft.cli.output import put
from evograft.core.errors import InputError, unknown_name
from evograft.core.paths import user_path
from evograft.core.text import format_count, one_line
from evograft.dataloader import infer_columns, read_rows, read_text, tasks_from
from evograft.dataloader.files import EXTENSIONS
from evograft.dataloader.source import walk_files
from evograft.scoring import SCORER_NAMES, infer_scorer, scorer

AGENT_FILES = ("SKILL.md", "AGENTS.md", "CLAUDE.md")
CASE_NAMES = ("cases", "evals", "tasks")
FEW_CASES = 30
_SPEC = re.compile(r"(openai|anthropic|local):.+|(claude-code|codex)(:.*)?")  # a key may come later


def set_up(
    project: InitOptions, target: str | None, draft: int | None, sandbox: str | None
) -> None:
    if (taken := os.path.lexists(NAME)) and draft is None:
        raise InputError(f"{NAME} exists, and init overwrites nothing. Edit it, or move it away.")
    if project.score not in (None, *SCORER_NAMES):
        raise unknown_name("scorer", project.score, SCORER_NAMES)
    if project.model and not _SPEC.fullmatch(project.model):
        raise InputError(f"{project.model!r} does not name a model. Write {SPEC}")
    project = _located(project, target, drafting=draft is not None)
    settings_text(project)  # what cannot be written is refused before anything is spent
    fault = None
    if draft is not None:
        fault = draft_cases(project, draft, sandbox)
        project = replace(project, data=CASES)
    project = _inferred(project) if project.data else project
    if taken:
        put(f'{NAME} was left as it is. It needs data = "{CASES}" to use the drafts.')
    else:
        with create(NAME) as file:
            file.write(settings_text(project))
        put(f"Wrote {NAME}. {_next_step(project)}")
    if fault:
        raise fault


def _located(project: InitOptions, target: str | None, drafting: bool) -> InitOptions:
    """With `data` and `start` settled."""
    if target is None and project.start is None and not (drafting and project.goal):
        target = _target_here()
    data, start = None, project.start
    if target is not None:
        if not os.path.exists(target := os.path.expanduser(target)):  # noqa: PTH111
            raise InputError(f"There is no file or folder {target}. Check the path.")
        if not Path(target).is_dir() and Path(target).suffix.lower() in EXTENSIONS:
            data = target
        elif start is not None:
            raise InputError(f"{target} is not a file of tasks, so it is the start. Drop --start.")
        else:
            start = target
    if data and drafting:
        raise InputError(f"{data} holds cases already. To draft some, name a folder or a prompt.")
    if drafting and (project.prompt or project.gold or project.sheet):
        raise InputError("Drafts have their own columns. Leave out --prompt, --gold and --sheet.")
    path = user_path(start) if start and names_a_file(start, Path()) else None
    if path and not path.is_dir():
        read_text(path)
    if start and not (data or drafting):
        data = _cases_for(path)
    return replace(project, data=data, start=start, start_path=path)


def _target_here() -> str:
    if any(map(os.path.isfile, AGENT_FILES)):
        return "."
    tables = [file.name for file in sorted(Path().iterdir()) if _is_table(file)]
    if len(tables) != 1:
        found = f"several files of tasks ({one_line(', '.join(tables), 200)})"
        raise InputError(
            f"This folder has {found if tables else 'no file of tasks and no SKILL.md'}. "
            "Name what to use, as in `evograft init tickets.csv` or `evograft init my-skill`."
        )
    return tables[0]


def _is_table(file: Path) -> bool:
    return file.suffix.lower() in EXTENSIONS and file.is_file() and not file.name.startswith(".")


def _cases_for(start: Path | None) -> str | None:
    """The nearest file with a usual name: in the start's folder, or else in the current one."""
    inside = walk_files(start, ()) if start and start.is_dir() else ()
    files = chain(inside, sorted(Path().iterdir()))
    return next((str(f) for f in files if f.stem.lower() in CASE_NAMES and _is_table(f)), None)


def _inferred(project: InitOptions) -> InitOptions:
    rows = read_rows(str(project.data), sheet=project.sheet)
    try:
        prompt, gold = infer_columns(rows, project.prompt, project.gold)
        tasks = tasks_from(rows, prompt=prompt, gold=gold)
        if project.score not in (None, "judge"):
            scorer(str(project.score)).check(tasks)
    except InputError as error:
        raise InputError(f"{project.data}: {error}") from None
    score = project.score
    with suppress(InputError):
        score = score or infer_scorer(tasks)
    shown = f"gold {gold!r}" if gold else "no gold"
    rows_of = f"{project.data} has {format_count(len(tasks), 'row')}"
    put(f"{rows_of}: prompt {prompt!r}, {shown}, scorer {score or 'judge'!r}.")
    if score is None:
        put("No plain scorer clearly fits, so a model will grade, at one more call for each trial.")
    if len(tasks) < FEW_CASES:
        put(f"With fewer than {FEW_CASES} cases, expect the verdict to be unclear.")
    return replace(project, prompt=prompt, gold=gold, score=score or "judge")


def _next_step(project: InitOptions) -> str:
    if project.data:
        return "Next: `evograft doctor`, `evograft evolve --dry-run`, then `evograft evolve`."
    return (
        f'It has no cases yet. Write {CASES}, with lines like {{"input": "...", "answer": "..."}}, '
        "or repeat this command with --draft 40 --model SPEC."
    )
