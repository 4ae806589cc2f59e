"""The adapter for TextWorld, whose games are made, played and scored by its own code."""

from __future__ import annotations

import re
import shlex
import subprocess
import sys
import sysconfig
import threading
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from evograft.core.artifact import digest
from evograft.core.chat import Tool
from evograft.core.errors import InputError, check_number, missing_extra
from evograft.core.paths import cache_folder, user_path
from evograft.core.task import Score, Task, column_value
from evograft.environments.base import Environment

COOKING = "tw-cooking --recipe 1 --take 1 --cook --cut"
GAMES, MAX_GAMES = 100, 100_000
_SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
_COMMAND = re.compile(r"[a-z]{1,30}(?: [a-z0-9' -]{1,150})?")
# These chain commands, or speak to the interpreter, which can take moves back and write files.
_META_WORD = re.compile(
    r"^[oq]\b|\b(?:then|oops|undo|quit|save|restore|restart"
    r"|script|transcrip\w*|restrict|enable|disable)\b"
)
_BANNER = re.compile(r"(?m)^[ _|\\/$>]+$")
_PROMPT_LINE = re.compile(r"(?s)\n(?:Would you like to RESTART|>).*")
_LOADING = threading.Lock()  # TextWorld's parser is shared, and not safe for threads


class TextWorld(Environment):
    """TextWorld's games. The reward is the game's score, as a share of its highest.

    Args:
        games: A folder of `.z8` games, or the arguments of `tw-make` that make one from a seed.
        size: How many games to make. Each is made when it is first played, and kept in the cache.

    Example:
        ToolAgent(model, partial(TextWorld, "tw-treasure_hunter --level 5"))
    """

    max_steps = 50

    def __init__(self, games: str | Path = COOKING, *, size: int = GAMES) -> None:
        if not find_spec("textworld"):
            raise missing_extra("TextWorld", "textworld")
        check_number("size", size, 1, MAX_GAMES, whole=True)
        self._size, self._folder, self._arguments = size, user_path(games).absolute(), ""
        if not self._folder.is_dir():
            if not str(games).startswith(("tw-", "custom")):
                raise InputError(
                    f"{games} is no folder of games, and no arguments of tw-make, like {COOKING!r}."
                )
            self._arguments = str(games)
            self._folder = cache_folder("textworld", digest(f"{version('textworld')} {games}"))

    def tasks(self) -> list[Task]:
        names = [str(seed) for seed in range(1, self._size + 1)]
        if not self._arguments:
            names = sorted(each.stem for each in self._folder.glob("*.z8"))
        return [Task(f"Win the text game {name}.", fields={"game": name}) for name in names]

    def create(self, task: Task) -> None:
        import textworld

        wanted = textworld.EnvInfos(score=True, max_score=True, won=True, lost=True)
        wanted.command_templates = True
        file = self._find_game(str(column_value(task, "game", "")))
        with _LOADING:
            self._game: Any = textworld.start(str(file), wanted)
        self._game.seed(1)
        self._state = self._game.reset()
        self._templates = self._state["command_templates"]

    def observe(self) -> str:
        text = _BANNER.sub("", _PROMPT_LINE.sub("", self._state.feedback))
        return "\n".join(filter(None, map(str.strip, text.splitlines())))

    def tools(self) -> list[Tool]:
        forms = dict.fromkeys(re.sub(r"\{\w+\}", "X", each) for each in self._templates)
        example = 'play(command="look")'
        about = f"Type one command into the game, as in {example}. It knows: {', '.join(forms)}."
        return [Tool("play", about, _SCHEMA, lambda given: self._play(given.get("command")))]

    def evaluate(self, task: Task, answer: str) -> Score:
        state = self._state
        outcome = "won" if state["won"] else "lost" if state["lost"] else "not finished"
        said = f"The game was {outcome}, with {state['score']} of {state['max_score']} points."
        return Score(
            max(0, state["score"]) / state["max_score"], said, {"won": float(state["won"])}
        )

    def release(self) -> None:
        self._game.close()

    def _play(self, command: object) -> str:
        text = " ".join(str(command or "").lower().rstrip(". ").split())
        if not _COMMAND.fullmatch(text) or _META_WORD.search(text):
            raise ValueError("Give one command that acts in the game, in plain words.")
        self._state, _, self.done = self._game.step(text)
        return self.observe()

    def _find_game(self, name: str) -> Path:
        file = self._folder / f"{name}.z8"
        if self._arguments and name.isdecimal() and not file.exists():
            self._make_game(name)
        if file.parent != self._folder or not (
            file.exists() and file.with_suffix(".json").exists()
        ):
            raise InputError(
                f"{self._folder} has no game {name!r}, as a .z8 file with its .json beside it. "
                "Name one in the task's `game` column."
            )
        return file

    def _make_game(self, seed: str) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        script = f"{sysconfig.get_path('scripts')}/tw-make"
        with TemporaryDirectory(dir=self._folder) as scratch:
            made = Path(scratch, f"{seed}.z8")
            command = [sys.executable, script, *shlex.split(self._arguments), "--seed", seed]
            done = subprocess.run(
                [*command, "--output", made], capture_output=True, text=True, check=False
            )
            if done.returncode:
                cause = done.stderr.strip().rpartition("\n")[2]
                raise InputError(f"tw-make {self._arguments} failed. {cause}")
            for each in made.with_suffix(".json"), made:  # the game last, as its file means done
                each.replace(self._folder / each.name)
