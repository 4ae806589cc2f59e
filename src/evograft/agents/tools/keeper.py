"""Hermes Agent's skill creation in a user's own program, with no run."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp

from evograft.agents.tools.agent import ToolAgent
from evograft.agents.tools.curator import Curator, counted_on, is_own
from evograft.agents.tools.harness import Harness
from evograft.agents.wrappers import as_task
from evograft.core.artifact import INSTRUCTIONS
from evograft.core.errors import InputError, check_number
from evograft.core.records import dumps, rebuild
from evograft.core.task import Task
from evograft.core.threads import in_thread
from evograft.core.trajectory import Trajectory
from evograft.dataloader import read_text
from evograft.dataloader.source import read_source
from evograft.ledger.folder import put_file
from evograft.models import Model
from evograft.strategies.skills import SKILL

HOUR, DAY = 3_600, 86_400
IDLE, UPKEEP_EVERY, STALE_AFTER, ARCHIVED_AFTER = 2 * HOUR, 7 * DAY, 30 * DAY, 90 * DAY
USAGE, ARCHIVE = ".usage.json", ".archive"


@dataclass
class _Usage:
    rounds: int = 0
    active: float = 0.0
    kept_up: float = 0.0
    used: dict[str, float] = field(default_factory=dict)
    stale: list[str] = field(default_factory=list)


class SkillKeeper:
    """Call it with a task. It answers with the skills in `folder`, and writes new ones there.

    After `every` rounds of tool calls, `reviewer` looks for a lesson in the background. One
    process at a time may keep a folder.
    """

    def __init__(
        self,
        agent: ToolAgent,
        folder: str | os.PathLike[str],
        *,
        reviewer: Model | None = None,
        every: int = 10,
        clock: Callable[[], float] = time.time,
    ) -> None:
        if not isinstance(agent, ToolAgent) or not isinstance(reviewer, Model | None):
            raise InputError("SkillKeeper takes a ToolAgent, and a model as its reviewer.")
        check_number("every", every, 0, 1_000_000, whole=True)
        self._agent, self._reviewer = agent, reviewer or agent.model
        self._folder, self._every, self._clock = Path(folder).expanduser(), every, clock
        if self._folder.exists() and not self._folder.is_dir():
            raise InputError(f"{folder} is a file. Name a folder for the skills.")
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / INSTRUCTIONS).touch()
        self._lock = threading.RLock()
        self._reviews: list[Future[None]] = []
        file = self._folder / USAGE
        try:
            self._usage = rebuild(_Usage, json.loads(read_text(file)) if file.exists() else {})
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{file} is damaged. Delete it: no skill is lost.") from None

    @property
    def stale(self) -> list[str]:
        """The skills that had gone unused for 30 days at the last upkeep."""
        return [*self._usage.stale]

    def __call__(self, task: str | Task) -> str:
        task, usage = as_task(task), self._usage
        with self._lock:
            self._keep_up(self._clock())
            curator = Curator(before := self._files())
        trajectory = curator.converse(self._agent, task)
        with self._lock:
            usage.active, usage.rounds = self._clock(), counted_on(usage.rounds, trajectory)
            for action in trajectory.actions:
                if action.tool.endswith("_skill") and not action.failed:
                    usage.used[str(action.arguments.get("name"))] = usage.active
            if self._every and usage.rounds >= self._every:
                usage.rounds = 0
                self._reviews.append(in_thread(lambda: self._review(task, trajectory)))
            self._save(before, curator.files)
        return trajectory.answer

    def wait(self) -> None:
        """Until the reviews have ended. Call it before you exit. It raises what they raised."""
        while self._reviews:
            self._reviews.pop(0).result()

    def _review(self, task: Task, trajectory: Trajectory) -> None:
        with self._lock:
            curator = Curator(before := self._files())
        curator.review(self._reviewer, task.prompt, trajectory)
        with self._lock:
            self._save(before, curator.files)

    def _files(self) -> dict[str, str]:
        return dict(read_source(self._folder, (), ()).texts)

    def _save(self, before: Mapping[str, str], after: Mapping[str, str]) -> None:
        """A file that somebody else has changed meanwhile is left to them."""
        now = self._files()
        for name in {*before, *after}:
            if after.get(name) != before.get(name) == now.get(name):
                file = self._folder / name
                if name in after:
                    file.parent.mkdir(parents=True, exist_ok=True)
                    put_file(file, after[name])
                else:
                    file.unlink()
        for name in Harness(after).skills:
            self._usage.used.setdefault(name, self._clock())
        put_file(self._folder / USAGE, dumps(self._usage))

    def _keep_up(self, now: float) -> None:
        usage = self._usage
        if now - usage.active < IDLE or now - usage.kept_up < UPKEEP_EVERY:
            return
        usage.kept_up, usage.stale, files = now, [], self._files()
        for name, skill in Harness(files).skills.items():
            if not skill.folder or not is_own(files[skill.folder + SKILL]):
                continue
            if (unused := now - usage.used.get(name, now)) >= ARCHIVED_AFTER:
                (archive := self._folder / ARCHIVE).mkdir(exist_ok=True)
                folder = self._folder / skill.folder
                taken = (archive / folder.name).exists()
                folder.rename(Path(mkdtemp(dir=archive) if taken else archive, folder.name))
                del usage.used[name]
            elif unused >= STALE_AFTER:
                usage.stale.append(name)
