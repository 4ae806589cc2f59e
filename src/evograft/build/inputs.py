"""Turns the files, model specs and commands that a `TaskRunConfig` names into objects."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import fields, replace
from itertools import islice
from pathlib import Path
from typing import Any

from evograft.agents import LLMAgent
from evograft.agents.context import ContextWindow
from evograft.agents.tool_agent import CODE_SECONDS, ToolAgent
from evograft.agents.users import ColumnUser, ScriptedUser, SimulatedUser
from evograft.build import rows
from evograft.build.common import (
    SANDBOX_OPTIONS,
    Notify,
    as_recorded,
    make_proxy,
    make_sandbox,
    names_a_client,
)
from evograft.build.prompt_format import choose_format, is_sent_by_us, read_start_text
from evograft.build.roles import USES_DEFAULT_MODEL, get_provider, make_role
from evograft.config import DEFAULT_START, MAX_TASKS, SETTINGS_FILE, TaskRunConfig
from evograft.core.artifact import INSTRUCTIONS_FILE, Artifact, digest
from evograft.core.errors import InputError, RunStopped
from evograft.core.paths import matches_patterns, user_path
from evograft.core.prompts import find_placeholders
from evograft.core.protocols import Strategy
from evograft.core.task import Task
from evograft.core.text import as_list, format_count, one_line
from evograft.dataloader import read_text
from evograft.dataloader.source import is_too_broad
from evograft.dataloader.task_files import find_attachments, find_data_copies
from evograft.dataloader.task_format import TaskFormat, find_source
from evograft.dataloader.traces import UNCHECKED_GOLD
from evograft.engine.result import read_run
from evograft.engine.resume import read_identity
from evograft.environments import parse_file_spec
from evograft.environments.base import needs_judge, replayed
from evograft.evaluators.commands import CommandLine, CommandScorer, CommandSolver
from evograft.methods.registry import resolve_methods
from evograft.models.providers.coding_agents import CodingAgent, confine_agents
from evograft.models.providers.local import LocalModel
from evograft.operators.reflect import reflector
from evograft.sandbox.settings import Sandbox
from evograft.scoring import Scorer, infer_scorer, is_for_labels, scorer
from evograft.strategies import FileTree, SingleSlot
from evograft.strategies.tree import INSTRUCTION_FILES, SKILL_FILE, find_untracked_texts

SPARE_TOKENS = 3  # after the longest label: room for a quote, a full stop and the end of the turn
SENTENCE_TOKENS = 32  # the same, where a sentence that gives the label is right too
TEXT_SUFFIXES = (".md", ".txt", ".prompt", ".j2", ".jinja", ".json", ".yaml", ".yml", ".xml")
_COLUMN_OPTIONS = ("prompt", "gold", "group", "sheet", *rows.FORMAT_OPTIONS)
_USER_OPTIONS = ("user_turns", "user_scenario", "user", "user_settings")
_TOOL_OPTIONS = ("max_steps", "tool_calls", "context", "window")


def names_a_file(start: str, folder: Path) -> bool:
    """Tell a path from a prompt. What looks like a path is one, so that a typo is not evolved."""
    return (
        (bool(start.strip()) and os.path.exists(folder / user_path(start)))
        or ("/" in start and len(start.split()) == 1)
        or ("\n" not in start and start.lower().endswith(TEXT_SUFFIXES))
    )


class TaskInputs:
    """The tasks, strategy, agent and reward of a run, whether they were given or named.

    `config` has what was inferred on the way. `resources` are open while the run goes, a change in
    the digests of `watched` is noted on a resume, and `plan` holds lines for the run's plan.
    """

    def __init__(self, config: TaskRunConfig, notify: Notify) -> None:
        self.config, self._notify = config, notify
        self.resources: list[AbstractContextManager[Any]] = []
        self.watched: dict[str, str] = {}
        self.plan: list[str] = []
        self.caveats: list[str] = []  # for the result's notes
        self._methods = resolve_methods(config.method, config.settings or {})
        self._trains = self._methods[0].trains == "always"
        self._data, self._held_out_file = map(_as_path, (config.tasks, config.held_out))
        self._cases_file = _as_path(config.must_pass)
        self._is_list = self._data is None and config.tasks is not TaskRunConfig.tasks
        self._makes_agent = config.agent is None and config.run is None
        if self._is_list and not config.changed("model", "reflector"):
            self._makes_agent = False  # a forgotten `agent=` should not start a download
        if config.judge and not (config.reward or config.score_cmd or config.env):
            self.config = config = config.with_inferred(reward="judge")
        if config.choices and not (config.reward or config.score_cmd):
            self.config = config = config.with_inferred(reward="choice")
        self._refuse_unused_options()
        if self._makes_agent or config.start is not None:
            self._read_start()
        self._format: TaskFormat | None = None  # of the data file
        self._data_files: list[Path] = []
        self._read_tasks()
        if not (config.reward or config.score_cmd) and any(map(needs_judge, self.all_tasks)):
            self.config = self.config.with_inferred(reward="judge")
        has_start = config.start is not None or config.strategy is not None
        if self._makes_agent and not (has_start or rows.keeps_plain_tasks(config)):
            self._start_from_system_message()
        self.models = self._make_models()
        self.model: Any = self.models.get("model")
        self.reflector: Any = self.models.get("reflector")
        self.propose = config.propose or self._make_proposer()
        tool_agent = self._make_tool_agent() if self._makes_agent else None
        given = tool_agent or config.agent
        if not self.tasks and isinstance(given, ToolAgent):
            self._find_starting_tasks(given)
        self.strategy = self._make_strategy(tool_agent)
        if isinstance(self.strategy, FileTree) and read_identity(config.folder):
            self.strategy = self.strategy.keep_editable(read_run(config.folder).start)
        if isinstance(given, ToolAgent) and given.user:
            self._hide_user_column(given.user)
        self._fit_tasks(tool_agent)
        if not config.env:
            self._infer_scorer()
        self.agent = config.agent
        if config.run_cmd:
            self.agent = self._make_command_solver(config.run_cmd)
        elif self._makes_agent:
            self.agent = tool_agent or LLMAgent(
                self.models["model"], propose=self.propose, work_as=self._choose_work_as()
            )
        self.reward = self._make_reward()
        if self._makes_agent:
            hidden = self.private_paths() + [Path(str(self.config.start))] * self.config.is_folder
            self.plan += confine_agents(self.models.values(), make_sandbox(config), hidden)

    @property
    def all_tasks(self) -> list[Task]:
        return [*self.tasks, *self.must_pass, *(self.held_out or ())]

    def with_teachers(self, settings: Any) -> Any:
        """Fill the method's settings that take a model with the teacher, and the judge."""
        names = [each.name for each in fields(settings) if "model" in each.metadata]
        method = self._methods[0].name
        if "teacher" in self.models and not names:
            raise InputError(
                f"{method} has no teacher. To have edits written by it, use --reflector."
            )
        is_judged = self.config.reward == "judge" or self.config.score_cmd
        if "judge" in self.models and not is_judged and "judge" not in names:
            raise InputError("Nothing would use the judge. Add --score judge, or leave it out.")
        unset = [name for name in names if getattr(settings, name) is None]
        teacher = self.models.get("teacher")
        return replace(settings, **{name: self.models.get(name, teacher) for name in unset})

    def announce(self, has_reward: bool) -> None:
        """Say which columns, scorer and model are used, where they may have been inferred."""
        config = self.config
        if not self.tasks:
            method = self._methods[0].name
            self._notify(f"No task was given to learn from, so {method} makes up its own.")
        elif not self._is_list:
            named = config.score_cmd or ("function" if callable(config.reward) else config.reward)
            scoring = f"scorer {named!r}" if named else "scored by the environment"
            scoring = scoring if has_reward else "so it measures agreement"
            gold = f"gold {config.gold!r}" if config.gold else "no gold"
            origin = f"prompt {config.prompt!r}, {gold}" if self._data else "the environment's own"
            count = format_count(len(self.tasks), "row" if self._data else "task")
            self._notify(f"{count}: {origin}, {scoring}.")
        if self._makes_agent and not config.model:
            self._notify(USES_DEFAULT_MODEL)

    def load_models(self, unsealed: Sequence[Task], settings: Any) -> None:
        """Load the local models, and cut the replies of one whose answers are all short."""
        config, model = self.config, self.model
        for each in self.models.values():
            if isinstance(each, LocalModel):
                each.load()
        is_ours = isinstance(config.model, str | None) and isinstance(self.agent, LLMAgent)
        has_own_cap = config.reply_tokens or "max_tokens" in (config.model_settings or {})
        if not (is_ours and isinstance(model, LocalModel)) or has_own_cap:
            return
        answers: Iterable[str] = ()
        spare = SPARE_TOKENS
        if not self._methods[0].needs_gold:  # so not even the gold's length may shape its training
            answers = getattr(settings, "labels", ())
        elif config.reward == "exact" and not getattr(settings, "format", ""):
            answers = {task.gold_text for task in unsealed}
        elif is_for_labels(self.reward) and not getattr(settings, "format", ""):
            answers, spare = {task.gold_text for task in unsealed}, SENTENCE_TOKENS
        if answers:
            # On a CPU, longer replies would take most of the run's time.
            model.max_tokens = max(map(model.count_tokens, answers)) + spare
            self._notify(
                f"Replies are cut at {model.max_tokens} tokens, past any answer (--reply-tokens)."
            )

    def _refuse_unused_options(self) -> None:
        """Refuse an option that describes something which was given ready-made."""
        config = self.config
        if config.reward and config.score_cmd:
            raise InputError("Give either --score or --score-cmd.")
        if config.choices and config.reward != "choice":
            raise InputError("--choices is for --score choice. Leave one of them out.")
        if config.replace_model and not config.run_cmd:
            raise InputError("--replace-model is for the requests of --run-cmd. Leave it out.")
        if config.user_turns and config.user_scenario:
            raise InputError("Give either --user-turns or --user-scenario.")
        if config.changed("user", "user_settings") and not config.user_scenario:
            raise InputError("The user's model needs a part to play. Add --user-scenario COL.")
        agent = ["model", "model_settings", "reply_tokens", "run_cmd", "env", "mcp"]
        agent += [*_TOOL_OPTIONS, *_USER_OPTIONS]
        agent += [] if config.score_cmd else ["sandbox", *SANDBOX_OPTIONS]
        agent += [] if config.run else ["price"]  # `run` may use an SDK
        proposer = ["examples"] if config.reward == "judge" else ["examples", "goal", "reflector"]
        reads_a_file = self._held_out_file or self._cases_file
        own_proposer = config.propose or not (self._makes_agent or config.reflector)
        for given, what, names in (
            (config.agent or config.run, "your own agent= or run=", agent),
            (own_proposer, "your own agent= or propose=", proposer),
            (config.strategy, "your own strategy=", ["start", "protect", "frozen"]),
            (self._is_list and not reads_a_file, "a list of tasks", _COLUMN_OPTIONS),
        ):
            if given and (unused := config.changed(*names)):
                raise InputError(f"{unused[0]}= has no effect with {what}. Leave it out.")

    def _read_start(self) -> None:
        config = self.config
        if config.resumed or config.strategy is not None:
            return
        if not isinstance(config.start, str | os.PathLike | None):
            raise InputError(
                f"start must be a text, a file or a folder, not {config.start!r:.60}. "
                "Give a strategy as strategy=."
            )
        start = DEFAULT_START if config.start is None else os.fspath(config.start)
        if start.strip() and os.path.isdir(user_path(start)):
            folder = str(user_path(start).resolve())
            self.config = config.with_inferred(start=folder, start_file=folder, is_folder=True)
            return
        if config.frozen:
            raise InputError("--frozen is for the files of a folder. In a text, use --protect.")
        file = None
        if isinstance(config.start, os.PathLike) or names_a_file(start, Path()):
            try:
                text, file = read_text(start), str(user_path(start).resolve())
            except InputError as error:
                if os.path.lexists(start):
                    raise
                raise InputError(
                    f"{error} If that is the prompt itself, put it in a file."
                ) from None
            start, role = read_start_text(config, text)
            config = config.with_inferred(prompt_role=config.prompt_role or role)
        self.config = config.with_inferred(start=start, start_file=file, is_folder=False)

    def _read_tasks(self) -> None:
        config, needed = self.config, self._methods[0].needs_tasks and not self.config.env
        if needed and not (self._is_list or self._data):
            raise InputError(
                "Name a file of tasks, as in `evograft evolve cases.csv`, or give --env."
            )
        self.tasks = self._read_file(self._data, True) if self._data else []
        if self._is_list:
            self.tasks = _check_tasks("tasks", config.tasks, needed)
        self.held_out = self._read_file(self._held_out_file, False) if self._held_out_file else None
        if config.held_out is not None and not self._held_out_file:
            self.held_out = _check_tasks("held_out", config.held_out, True)
        self.must_pass: list[Task] = []
        if self._cases_file:
            unweighted = replace(self.config, weight=None, slices=())
            self.must_pass, _, table = rows.read_tasks(
                self._cases_file, unweighted, False, self._format
            )
            self._data_files += table.files
        elif config.must_pass is not None:
            # A run tells its tasks apart by identity, and these may be among the others too.
            self.must_pass = [*map(copy, _check_tasks("must_pass", config.must_pass, True))]

    def _read_file(self, path: Path, is_data: bool) -> list[Task]:
        tasks, form, table = rows.read_tasks(path, self.config, is_data, self._format)
        self._data_files += [file for file in table.files if file not in self._data_files]
        if table.split:
            which = "tasks" if is_data else "held-out tasks"
            self.plan.append(f"The {which} are the split {table.split!r} of {path}.")
        self.plan += table.trace_notes
        if table.trace_notes and not self.caveats:
            self.plan.append(UNCHECKED_GOLD)
            self.caveats.append(UNCHECKED_GOLD)
        if is_data or not self._data:
            self.config = self.config.with_inferred(prompt=form.prompt, gold=form.gold)
        if is_data:
            self._format = form
        return tasks

    def _start_from_system_message(self) -> None:
        """Start from the system message that every row has, since that is the prompt in use."""
        if system := rows.find_shared_system(self.all_tasks):
            template = self.config.template or "plain"  # its slots were filled in long ago
            self.config = self.config.with_inferred(start=system, template=template)
            self.plan.append("The start is the system message that every row has.")

    def _fit_tasks(self, tool_agent: ToolAgent | None) -> None:
        """Leave out of the tasks what the start supplies, and note which columns are sent."""
        config, texts = self.config, read_start(self.strategy)
        is_folder = isinstance(self.strategy, FileTree)
        start = slots = "\n\n".join(texts.values())
        if is_folder and (tool_agent or isinstance(config.agent, ToolAgent)):
            slots = texts.get(INSTRUCTIONS_FILE, "")
        elif is_folder:
            model = self.model or getattr(config.agent, "model", None)
            slots = "" if model is None or isinstance(model, CodingAgent) else start
        if config.run_cmd or (self._makes_agent and self._choose_work_as() in INSTRUCTION_FILES):
            slots = ""  # nothing fills them
        system = rows.find_shared_system(self.all_tasks)
        drops_system = bool(system and system.strip() in start)
        syntax = choose_format(config)[1] or ("plain" if SKILL_FILE in texts else None)
        named = rows.StartSlots(slots, syntax, is_sent_by_us(config))
        fit = rows.StartFitter(
            named, self.all_tasks, drops_system=drops_system, is_folder=is_folder
        )
        if rows.keeps_plain_tasks(config):
            after = len(self.tasks) + 1
            self.tasks = rows.as_first_sent(self.tasks, 1, config.folder)
            self.held_out = self.held_out and rows.as_first_sent(
                self.held_out, after, config.folder
            )
        else:
            self._reformat(fit)
        self.columns = rows.describe_columns(self.tasks or self.all_tasks, named, is_folder)
        self.plan += rows.format_columns(self.columns)
        if rows.find_shared_system(self.all_tasks):
            self.plan.append(
                "Every row's own system message is sent after the start. To have the start take "
                "its place, add --withhold system."
            )

    def _reformat(self, change: Callable[[TaskFormat], TaskFormat]) -> None:
        self.tasks = rows.reformat(self.tasks, change)
        self.must_pass = rows.reformat(self.must_pass, change)
        self.held_out = self.held_out and rows.reformat(self.held_out, change)

    def _infer_scorer(self) -> None:
        """A method that needs no gold goes by whichever tasks have some, or else has no scorer."""
        if self.config.reward or self.config.score_cmd or not self._makes_agent:
            return
        sides = [self.tasks or self.held_out or []]
        if not self._methods[0].needs_gold:
            both = self.held_out or [], self.tasks
            sides = [side for side in both if any(task.gold_text for task in side)]
        if sides and sides[0]:
            # A run keeps the scorer that it began with, even if this release would choose another.
            began_with = str(read_identity(self.config.folder).get("scorer")).partition("(")[0]
            is_inferable = began_with in ("exact", "number", "choice", "json")
            name = began_with if is_inferable else self._choose_scorer(sides[0])
            self.config = self.config.with_inferred(reward=name)

    def _choose_scorer(self, tasks: Sequence[Task]) -> str:
        """A chat's free-text reply is graded by a judge, unless that would be a small model."""
        try:
            return infer_scorer(tasks)
        except InputError:
            judge, source = self.config.reflector or self.config.model, find_source(tasks[0])
            is_local = isinstance(judge, LocalModel) or get_provider(judge) == "local"
            if judge and not is_local and source and source.format.gold_is == "reply":
                return "judge"
            raise

    def _make_models(self) -> dict[str, Any]:
        """Make the model of each role that is in use. Without one, a role is the reflector."""
        config = self.config
        used = ["model", "reflector"] if self._makes_agent else []
        used += ["user"] * bool(config.user_scenario)
        for role in ("reflector", "judge", "teacher"):
            if getattr(config, role) or (used and config.changed(f"{role}_settings")):
                used.append(role)
            elif config.changed(f"{role}_settings"):
                raise InputError(f"{role}_settings are for a model that is named. Add {role}=.")
        return {role: make_role(config, role) for role in dict.fromkeys(used)}

    def _make_proposer(self) -> Any:
        config = self.config
        # A script ignores examples, and an answer alone does not show an agent what to do.
        usual = not (config.run_cmd or config.needs_tool_agent)
        usual = usual and not (config.score_cmd and isinstance(self.model, CodingAgent))
        examples = usual if config.examples is None else config.examples
        goal = config.goal or None
        return self.reflector and reflector(self.reflector, goal=goal, examples=examples)

    def _make_tool_agent(self) -> ToolAgent | None:
        config = self.config
        needs_ours = any(
            each.on_agents and not (config.run_cmd and each.takes_command) for each in self._methods
        )
        if not (config.needs_tool_agent or needs_ours):
            for name in config.changed(*_TOOL_OPTIONS):
                raise InputError(f"--{name.replace('_', '-')} is for an agent. Add --env or --mcp.")
            return None
        if config.run_cmd:
            raise InputError(
                "--env, --mcp, user turns and the methods for agents, except dgm and sica, use "
                "evograft's own agent. Drop --run-cmd."
            )
        calls: Any = config.tool_calls or "auto"
        template: Any = config.context or "linear"
        agent = ToolAgent(
            self.model,
            config.env,
            mcp=[*config.mcp],
            max_steps=config.max_steps,
            tool_calls=calls,
            context=ContextWindow(template, config.window, config.reflector and self.reflector),
            sandbox=make_sandbox(config, timeout=CODE_SECONDS),
            propose=self.propose,
            user=self._make_user(),
        )
        agent.tool_runtime.hidden += self.private_paths()
        if config.env:
            self.tasks = self.tasks or agent.tasks()
            if not self.tasks and self._methods[0].needs_tasks:
                raise InputError(f"{config.env} has no tasks of its own. Name a file of them too.")
            if not agent.has_evaluate:
                self._infer_scorer()
            if file := isinstance(config.env, str) and parse_file_spec(config.env)[0]:
                self.watched[file.name] = digest(read_text(file))
        return agent

    def _make_user(self) -> ColumnUser | None:
        if column := self.config.user_scenario:
            return SimulatedUser(self.models["user"], column)
        return ScriptedUser(self.config.user_turns) if self.config.user_turns else None

    def _hide_user_column(self, user: ColumnUser) -> None:
        user.check(self.all_tasks)
        if user.column in find_placeholders("\n".join(read_start(self.strategy).values())):
            raise InputError(
                f"The start has a slot for {user.column!r}, which the agent may not see. Remove it."
            )
        self._reformat(user.withhold)
        self.plan.append(f"The agent talks to a {user}, and is never shown that column itself.")

    def _find_starting_tasks(self, agent: ToolAgent) -> None:
        """Take the environment's own tasks, if it cannot be set up without one."""
        try:
            with replayed(agent.environment, Task("")):
                return
        except (RunStopped, InputError) as error:
            self.tasks = agent.tasks()
            if not self.tasks:
                raise InputError(
                    f"The environment cannot start with no task: {error.__cause__ or error!r}. "
                    "Give it `tasks()`, or give tasks with the columns that its `create` reads."
                ) from None
        self.plan.append("The environment needs a task to start from, so its own are used.")

    def _make_strategy(self, tool_agent: ToolAgent | None) -> Strategy:
        config = self.config
        if config.strategy is not None:
            return config.strategy
        if not config.is_folder:
            if config.run_cmd and (method := self._methods[0]).takes_command and method.on_agents:
                raise InputError(
                    f"With --run-cmd, {method.name} has the agent edit its own files. "
                    "Give their folder as --start."
                )
            return SingleSlot(str(config.start or ""), protect=config.protect)
        can_open_files = tool_agent or config.run_cmd or isinstance(self.model, CodingAgent)
        if self._makes_agent and not can_open_files:
            if self._attachments():
                raise InputError(
                    "A plain model cannot open the files that tasks name. Add --run-cmd."
                )
            self._notify(
                "With no --run-cmd, the folder's texts are sent as one prompt, and no script runs."
            )
        # What holds answers or does the scoring does not evolve, even if it lies in the folder.
        folder, scoring = Path(str(config.start)), config.score_cmd
        scripts = CommandLine(scoring, Path(config.score_base).resolve()).files if scoring else []
        excluded = [*self.private_paths(), *self._attachments(), *scripts, folder / SETTINGS_FILE]
        frozen = as_list(config.frozen)
        is_untracked = find_untracked_texts(user_path(folder), frozen)
        return FileTree(
            folder,
            frozen=frozen,
            exclude=[*excluded, *self._copies_in_start(folder, excluded)],
            task_files=self._data_folder,
            protect=config.protect,
            _recorded=read_run(config.folder).start if config.resumed else None,
            _is_untracked=as_recorded(is_untracked, config.folder, frozen),
        )

    def _choose_work_as(self) -> str | None:
        """Give a coding agent its tools for a text that is its own file, or is scored by files."""
        config, name = self.config, Path(self.config.start_file or "").name
        if config.is_folder or not isinstance(self.models["model"], CodingAgent):
            return None
        if name in INSTRUCTION_FILES:
            return name
        return "prompt" if config.score_cmd else None

    def _make_reward(self) -> Any:
        config = self.config
        if config.score_cmd:
            command = CommandLine(config.score_cmd, base := Path(config.score_base).resolve())
            sandbox, hidden = make_sandbox(config), [config.folder]
            if config.run_cmd or isinstance(self.models.get("model"), CodingAgent):
                # The scorer may run what the agent wrote, which must not find the answers.
                hidden = self.private_paths()
                hidden += self._copies_in_reach("--score-cmd", command, sandbox, hidden, [base])
            pool = command.make_pool(sandbox, [base], hidden)
            proxy = make_proxy(config, self._list_models("judge", "model", "reflector"))
            return self._sandboxed(CommandScorer(command, pool, proxy, base))
        if config.reward == "judge":
            if not (judge := self.models.get("judge", self.reflector)):
                raise InputError('The judge needs a model. Give judge="openai:NAME".')
            return scorer("judge", model=judge, rubric=config.goal or None)
        reward = scorer(config.reward) if isinstance(config.reward, str) else config.reward
        if choices := [*config.choices]:  # repeat the flag for labels that hold commas
            reward = scorer("choice", choices=choices if choices[1:] else choices[0].split(","))
        return reward.for_tasks(self.all_tasks) if isinstance(reward, Scorer) else reward

    def _make_command_solver(self, line: str) -> Any:
        config, tree = self.config, self.strategy if isinstance(self.strategy, FileTree) else None
        folder = Path(str(config.start)) if config.is_folder else None
        command = CommandLine(
            line, Path(config.run_base).resolve(), folder, tree.names if tree else set()
        )
        attached = dict.fromkeys(
            path if path.parent == self._data_folder else path.parent
            for path in self._attachments()
        )
        # With the original out of sight, nothing can read it in place of the copy by mistake.
        hidden = [*self.private_paths(), *filter(None, [folder]), *attached]
        sandbox = make_sandbox(config)
        pool = command.make_pool(
            sandbox, (), [*hidden, *self._copies_in_reach("--run-cmd", command, sandbox, hidden)]
        )
        name = Path(config.start_file or "prompt.txt").name
        texts = [*(tree.render(read_start(tree)).with_frozen() if tree else {}).values()]
        texts = texts or [str(config.start)]
        models = self._list_models("model", "reflector", "judge")
        models = [self.model, *models] if self._trains else models
        proxy = make_proxy(config, models, texts, replaces=config.replace_model or self._trains)
        scripts = map(Path.read_bytes, (file for file in command.files if file.suffix))
        if names_a_client([*map(str.encode, texts), *scripts]):
            self.plan.append(
                f"The command's model requests {proxy.router.describe()}. Each is a call, so with "
                "several for a task, expect fewer rollouts."
            )
        return self._sandboxed(CommandSolver(command, pool, proxy, name, self.propose))

    def _list_models(self, *roles: str) -> list[Any]:
        """Return the models of these roles that the user named, or else the default one."""
        made = [role for role in roles if role in self.models]
        return [self.models[role] for role in [r for r in made if getattr(self.config, r)] or made]

    def _sandboxed(self, user: CommandSolver | CommandScorer) -> CommandSolver | CommandScorer:
        """Have the run hold a command's sandbox open, and watch its scripts."""
        if not self.resources:
            self.plan.append(user.pool.sandbox.describe())
        self.resources.append(user.pool)
        self.watched |= user.command.digests()
        return user

    @property
    def _data_folder(self) -> Path:
        data = self._data.resolve() if self._data else Path.cwd()
        return data if data.is_dir() else data.parent

    def private_paths(self) -> list[Path]:
        """Return the paths that hold gold answers."""
        others = self.config.folder, self.config.from_run, _as_path(self.config.labels)
        return [*self._data_files, *(user_path(each).resolve() for each in others if each)]

    def _attachments(self) -> list[Path]:
        tasks = self.all_tasks if self.config.is_folder else []
        return [
            path for task in tasks for path in find_attachments(task, self._data_folder).values()
        ]

    def _copies_in_start(self, folder: Path, excluded: Sequence[Path]) -> list[Path]:
        """Find and name the copies of the data that the split never reads, such as a workbook."""
        copies = {
            name: file
            for file in find_data_copies((), self.all_tasks, [folder], excluded)
            if not matches_patterns(name := file.relative_to(folder).as_posix(), self.config.frozen)
            and (matches_patterns(name, [".*"]) or not _is_text(file))
        }
        if copies:
            names = one_line(", ".join(copies), 2_000)
            self._notify(f"Left out as copies of the data (--frozen FILE keeps one): {names}.")
        return [*copies.values()]

    def _copies_in_reach(
        self,
        flag: str,
        command: CommandLine,
        sandbox: Sandbox,
        hidden: Sequence[Path],
        also: Sequence[Path] = (),
    ) -> list[Path]:
        """Find and name the copies of the data in the folders that the command can read."""
        data = self._data_files
        allowed = [Path(path).resolve() for path in (*sandbox.read, *sandbox.write)]
        above = {folder for file in data for folder in file.parents}
        imported = [path for entry in sys.path if (path := Path(entry).resolve()) in above]
        folders = [
            home.resolve() for home in (*command.homes, *imported, *also) if not is_too_broad(home)
        ]
        folders += filter(Path.is_dir, allowed)
        copies = find_data_copies(
            data, self.all_tasks, folders, [*hidden, *command.files, *allowed]
        )
        if copies and sandbox.chosen_level() != "process":
            names = one_line(", ".join(map(str, copies)), 2_000)
            self._notify(
                f"Hidden from {flag} as copies of the data (--allow-read FILE opens one): {names}."
            )
        return copies


def read_start(strategy: Strategy) -> Artifact:
    if isinstance(strategy, type) or not isinstance(strategy, Strategy):
        raise InputError(
            'strategy must be an object such as SingleSlot("..."), with initial, render and '
            f"to_diff, not {strategy!r:.60}."
        )
    texts = strategy.initial()
    if not isinstance(texts, Mapping) or not all(
        isinstance(part, str) for pair in texts.items() for part in pair
    ):
        raise InputError(f"A strategy's initial() must map names to texts, not be {texts!r:.60}.")
    return Artifact(texts)


def _as_path(given: Any) -> Path | None:
    return user_path(given) if isinstance(given, str | os.PathLike) and given else None


def _is_text(file: Path) -> bool:
    try:
        read_text(file)
    except InputError:
        return False
    return True


def _check_tasks(name: str, tasks: Any, needed: bool) -> list[Task]:
    if not isinstance(tasks, Iterable):
        raise InputError(f"{name} must be a list of Task. Make one with tasks_from(rows).")
    listed = list(islice(tasks, MAX_TASKS + 1))
    if needed and not listed:
        raise InputError(f"{name} is empty. Give it at least one task.")
    if len(listed) > MAX_TASKS:
        raise InputError(f"{name} is past the limit of {MAX_TASKS:,} tasks. Take a sample.")
    for task in listed:
        if not isinstance(task, Task) or not isinstance(task.prompt, str):
            raise InputError(
                f"{name} holds {task!r:.60}, which is not a Task with a text prompt. "
                "Make tasks with tasks_from(rows)."
            )
        if isinstance(task.group, Mapping):  # other tools take an id, the prompt and a dict
            raise InputError(
                f"{name} holds {task!r:.60}, whose group is a dict. Write Task(prompt, gold), "
                "with other columns in fields=."
            )
    return listed
