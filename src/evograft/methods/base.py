"""Defines `Method`, the problem that a method is given, and the parts that it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from evograft.agents.llm import as_template
from evograft.agents.solvers import SolverWrapper
from evograft.core.artifact import INSTRUCTIONS_FILE, METHOD_KEY, Artifact
from evograft.core.errors import InputError, Rejected
from evograft.core.prompts import (
    LAST_TURN_START,
    PromptFormat,
    find_column_slots,
    find_input_columns,
    find_placeholders,
    read_template,
    split_last_turn,
)
from evograft.core.protocols import Operator, Search, Strategy
from evograft.core.serialization import dumps
from evograft.core.task import Task
from evograft.core.templates import Template
from evograft.core.text import tag_block
from evograft.engine.final_eval import ResultExtras
from evograft.models.providers.coding_agents import CodingAgent
from evograft.operators.reflect import Reflector
from evograft.strategies.tree import INSTRUCTION_FILES, SKILL_FILE, FileTree, FolderVersion

if TYPE_CHECKING:
    from evograft.agents.tool_agent import ToolAgent
    from evograft.evaluators.commands import CommandSolver
    from evograft.methods.weights.policy import TrainablePolicy
    from evograft.operators.programs import ProgramWriter
    from evograft.search.archive import Archive
    from evograft.search.edits.inherited import InheritedEdits

PROMPT_SUFFIXES = (
    ".j2", ".jinja", ".jinja2", ".mustache", ".hbs", ".handlebars", ".prompt", ".prompty", ".tmpl",
    ".md", ".txt", ".yaml", ".yml",
)  # fmt: skip
BRIEFING_CHARS = 60_000
_BRIEFING = (
    "This is from the owner of the assistant that you are improving. It is background: do not "
    "carry it out yourself, and write nothing that contradicts it without evidence."
)


@dataclass(frozen=True)
class TaskProblem:
    """What a method on tasks is given: the start, the tasks, the models and its settings."""

    strategy: Strategy
    start: Artifact
    tasks: Sequence[Task]  # never the sealed ones
    propose: Callable[..., Any]
    policies: Mapping[str, Any]
    seed: int
    method: str  # the method's name
    settings: Any  # an instance of `Method.settings`
    agent_model: Any = None  # the model that answers tasks, if it is known
    agent: ToolAgent | None = None
    trainable: TrainablePolicy | None = None  # for a method that trains
    prompt_role: str = "user"
    syntax: str | None = None  # of the start as a template, if it is not to be detected
    inherited: InheritedEdits | None = None  # from the run that this one starts from
    command: CommandSolver | None = None  # the user's own agent, from `run_cmd`

    @property
    def default_key(self) -> str:
        """The part of the artifact that takes new text, unless an edit names another."""
        return ["notes", *self.strategy.initial()][-1]

    @property
    def has_reflector(self) -> bool:
        """Whether `propose` is a model's, and not a plain function of the user's."""
        return isinstance(self.propose, Reflector)

    @property
    def goal(self) -> str:
        """What the user told the reflector that the assistant is for, if anything."""
        return self.propose.goal if isinstance(self.propose, Reflector) else ""

    @cached_property
    def instructions(self) -> str:
        """The start's text. Of a folder, that is its files of instructions, frozen ones too."""
        rendered = self.strategy.render(self.start.harness)
        if not isinstance(rendered, FolderVersion):
            return self._start_template
        files = rendered.with_frozen(ignored=False)  # other frozen files may hold tests
        names = [INSTRUCTIONS_FILE] if self.agent else INSTRUCTION_FILES
        texts = [files[name] for name in names if name in files]
        if not (texts or self.agent) and self.default_key.lower().endswith(PROMPT_SUFFIXES):
            texts = [files[self.default_key]]
        return "\n\n".join(dict.fromkeys(texts))

    def briefing(self, instructions: str | None = None) -> str:
        """Return the user's goal and instructions in tags, to open a request to an improver.

        Each is cut in the middle to `BRIEFING_CHARS`. `Routine.ask` sends this by itself, and a job
        that calls the reflector has it as `context.briefing`. `instructions` replaces the start's.
        """
        shown = self.instructions if instructions is None else instructions
        texts = {"user_goal": self.goal, "user_instructions": shown}
        blocks = [tag_block(tag, text, BRIEFING_CHARS) for tag, text in texts.items()]
        return "\n".join([_BRIEFING, *filter(None, blocks)]) if any(blocks) else ""

    @property
    def model(self) -> Any:
        """The reflector's model, for a method that has prompts of its own."""
        if not isinstance(self.propose, Reflector):
            raise InputError(
                f"{self.method} has its own questions for a model, so it cannot use a plain "
                "propose function. Give propose=reflector(model), or agent=LLMAgent(model)."
            )
        return self.propose.model

    def check(self, artifact: Artifact) -> None:
        """Raise `Rejected` if an artifact breaks the strategy's rules or names a new column."""
        if check := getattr(self.strategy, "check", None):
            check(artifact)
        if self._other_columns:
            self.refuse_new_columns(self._template(self.strategy.render(artifact)))
        for key, template in self._part_templates.items():
            if (text := artifact.get(key, "")) == self.start[key]:
                continue
            if key in artifact or template.has_tags(template.start):
                template.check_edit(text)
            if split_last_turn(template.start)[1] and not split_last_turn(text)[1]:
                raise Rejected("placeholder_lost", f"{LAST_TURN_START!r} and its end have to stay")

    def refuse_new_columns(self, text: str) -> None:
        """Raise `Rejected` if `text` names a column that the start does not: it may be the gold."""
        known = find_column_slots(self._start_template, self._other_columns)
        if new := find_column_slots(text, self._other_columns).keys() - known:
            raise Rejected("new_column", f"{min(new)!r} brings in a column, which no edit may do")

    def restrict_fields(self, task: Task, rendered: Any) -> Task:
        """Return the task as `run` gets it, so that no new placeholder can read another column.

        Edits are checked for new columns, but text that a solver adds, such as a draft, is not. Our
        agents fill only the start's placeholders. A user's own `run` may fill any, so the other
        columns that the text names are removed.
        """
        if task.fields and not self.agent:
            others = task.fields.keys() - self._input_columns - {"input"}
            others -= {*find_column_slots(self._start_template, others).values()}
            new = {*find_column_slots(self._template(rendered), others).values()}
            task = replace(task, fields={k: v for k, v in task.fields.items() if k not in new})
        return self.prompt_format.attach(task)

    @cached_property
    def prompt_format(self) -> PromptFormat:
        """How evograft's agents fill in and send each version of the prompt."""
        template = read_template(self._start_template, self._syntax)
        named = {*template.find_columns(self._other_columns | {"input"}).values()}
        named |= find_placeholders(self._start_template) | self._input_columns
        return PromptFormat(template, self.prompt_role, frozenset(named))

    @property
    def _syntax(self) -> str | None:
        """A skill's braces are text, since no agent that loads a skill fills them."""
        return self.syntax or ("plain" if SKILL_FILE in self.start else None)

    @cached_property
    def _part_templates(self) -> dict[str, Template]:
        """The template of each part of the start. A folder's code has none."""
        is_folder = isinstance(self.strategy, FileTree)
        return {
            key: read_template(text, self._syntax)
            for key, text in self.start.harness.items()
            if not is_folder
            or (key.lower().endswith(PROMPT_SUFFIXES) and not key.endswith(INSTRUCTION_FILES))
        }

    def _template(self, rendered: Any) -> str:
        """Return the text whose placeholders are filled. A folder used as files has none."""
        if isinstance(rendered, FolderVersion):
            if self.agent:
                return rendered.with_frozen().get(INSTRUCTIONS_FILE, "")
            if self.agent_model is None or isinstance(self.agent_model, CodingAgent):
                return ""
        is_text = isinstance(rendered, str) or (
            isinstance(rendered, Mapping) and all(isinstance(v, str) for v in rendered.values())
        )
        return as_template(rendered) if is_text else str(rendered)

    @cached_property
    def _start_template(self) -> str:
        return self._template(self.strategy.render(self.start.harness))

    @cached_property
    def _input_columns(self) -> set[str]:
        return find_input_columns(self.tasks)

    @cached_property
    def _other_columns(self) -> set[str]:
        columns = {name for task in self.tasks for name in task.fields}
        return columns - self._input_columns - {"input"}

    def make_solver_artifact(self, texts: Mapping[str, str]) -> Artifact:
        """Return `texts` with the method's name and settings, from which its solver is rebuilt."""
        return Artifact({**texts, METHOD_KEY: dumps({"name": self.method, **vars(self.settings)})})


@dataclass(frozen=True)
class ProgramProblem:
    """What a method on programs is given."""

    coder: ProgramWriter
    settings: Any  # an instance of `Method.settings`
    has_notes: bool = False
    ensemble: Callable[[Sequence[str]], str | None] | None = None  # combines several programs


@dataclass(frozen=True)
class ProgramParts:
    """What a method on programs returns: its `Archive`, as in `ProgramParts(MyArchive())`."""

    archive: Archive[Any]
    operators: Mapping[str, Operator] = field(default_factory=dict)  # beside the usual three
    recalls: bool = False  # whether prompts show lessons from the run's memory


@dataclass(frozen=True)
class MethodParts:
    """What a method on tasks returns: its search, with the operators and models that it uses."""

    search: Search
    operators: Mapping[str, Operator]
    models: Mapping[str, Any]  # by role
    lookups: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    wrapper: SolverWrapper | None = None  # the solver that its artifacts need
    searches: bool = True  # if not, the whole budget goes to the final evaluation
    result_extras: Callable[[], ResultExtras] = ResultExtras


@dataclass(frozen=True)
class NoSettings:
    """The settings of a method that has none."""


@dataclass(frozen=True, kw_only=True)
class Method:
    """A method: its entry in `evograft methods`, its settings, and the functions that assemble it.

    Give `on_tasks` for a `Routine`, `on_agents` for an `AgentRoutine`, or `on_programs` for an
    `Archive`. `settings` is a frozen dataclass with defaults. `evolves`, `feedback`, `pick_when`,
    `departures` (from the published method), `fidelity` and `evidence` (what it has been shown
    to do) describe the method to users.

        METHOD = Method(evolves="a prompt", settings=ClimbSettings, on_tasks=Climb.assembler())
    """

    name: str = "unnamed"  # the registry replaces it with the name that was looked up
    evolves: str = ""
    feedback: str = ""
    pick_when: str = ""
    departures: Sequence[str] = ()
    fidelity: Literal["mechanism", "reconstruction", "analogue"] = "mechanism"
    evidence: str = ""
    kind: Literal["search", "solver", "memory", "learner"] = "search"
    settings: type[Any] = NoSettings
    takes_notes: bool = False
    trains: Literal["never", "always", "if it can"] = "never"
    submethods: Callable[[Any], Sequence[str]] = lambda _: ()  # names, given the settings
    needs_gold: bool = True
    needs_tasks: bool = True  # false if it generates its own
    takes_command: bool = False  # whether it equips or trains the agent of `run_cmd` too
    wrapper: Callable[[Any, Any], SolverWrapper] | None = None  # given a model and the settings
    on_tasks: Callable[[TaskProblem], MethodParts] | None = None
    on_agents: Callable[[TaskProblem], MethodParts] | None = None  # the start is a harness folder
    on_programs: Callable[[ProgramProblem], ProgramParts] | None = None

    def __post_init__(self) -> None:
        assemble = self.on_tasks or self.on_agents or self.on_programs
        if not callable(assemble) or isinstance(assemble, type):
            raise InputError(
                "A Method needs on_tasks or on_agents, as YourRoutine.assembler(), or on_programs."
            )
        if not (isinstance(self.settings, type) and is_dataclass(self.settings)):
            raise InputError(f"A Method's settings are a dataclass, not {self.settings!r:.60}.")
