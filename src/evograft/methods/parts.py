"""What a method is, what it is given, and what it hands to the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import TYPE_CHECKING, Any, Literal

from evograft.agents.wrappers import Wrapper
from evograft.core.artifact import RECIPE, Artifact
from evograft.core.errors import InputError
from evograft.core.protocols import Operator, Search, Strategy
from evograft.core.records import dumps
from evograft.core.task import Task
from evograft.engine.finale import Epilogue
from evograft.operators.reflector import Reflector

if TYPE_CHECKING:
    from evograft.agents.tools.agent import ToolAgent
    from evograft.methods.weights.pupil import Pupil
    from evograft.operators.write import Coder
    from evograft.search.population.archive import Archive


@dataclass(frozen=True)
class Problem:
    strategy: Strategy
    start: Artifact
    tasks: Sequence[Task]  # the unsealed ones
    propose: Callable[..., Any]
    policies: Mapping[str, Any]
    seed: int
    method: str
    settings: Any  # an instance of the method's own
    answerer: Any = None  # the agent's model, if it is known
    agent: ToolAgent | None = None
    pupil: Pupil | None = None  # for a method that trains

    @property
    def home(self) -> str:
        """The key that takes new text when nothing names another."""
        return ["notes", *self.strategy.initial()][-1]

    @property
    def goal(self) -> str:
        return self.propose.goal if isinstance(self.propose, Reflector) else ""

    @property
    def model(self) -> Any:
        """For a method that writes its own prompts to the reflector."""
        if not isinstance(self.propose, Reflector):
            raise InputError(
                f"{self.method} has its own questions for a model, so it cannot use a plain "
                "propose function. Give propose=reflector(model), or agent=LLMAgent(model)."
            )
        return self.propose.model

    def as_recipe(self, texts: Mapping[str, str]) -> Artifact:
        """A result that is more than a prompt. It says how it is to be used."""
        return Artifact({**texts, RECIPE: dumps({"name": self.method, **vars(self.settings)})})


@dataclass(frozen=True)
class ProgramProblem:
    """`settings` is an instance of the method's own. `ensemble` pools programs, if it can."""

    coder: Coder
    settings: Any
    has_notes: bool = False
    ensemble: Callable[[Sequence[str]], str | None] | None = None


@dataclass(frozen=True)
class ProgramParts:
    """`operators` join `edit`, `rewrite` and `repair`. With `recalls`, they read its lessons."""

    archive: Archive[Any]
    operators: Mapping[str, Operator] = field(default_factory=dict)
    recalls: bool = False


@dataclass(frozen=True)
class Parts:
    """`wrapper` puts a recipe to use. With `searches` false, the run is only its measurement."""

    search: Search
    operators: Mapping[str, Operator]
    models: Mapping[str, Any]  # by role
    lookups: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    wrapper: Wrapper | None = None
    searches: bool = True
    epilogue: Callable[[], Epilogue] = Epilogue


@dataclass(frozen=True)
class NoSettings:
    pass


@dataclass(frozen=True, kw_only=True)
class Method:
    """An entry of `evograft methods`, with the functions that assemble it."""

    name: str = "unnamed"  # one that is found by a name takes that
    evolves: str = ""
    feedback: str = ""
    pick_when: str = ""
    departures: Sequence[str] = ()
    fidelity: Literal["mechanism", "reconstruction", "analogue"] = "mechanism"
    kind: Literal["search", "solver", "memory", "learner"] = "search"
    settings: type[Any] = NoSettings
    takes_notes: bool = False
    trains: Literal["never", "always", "if it can"] = "never"
    made_of: Callable[[Any], Sequence[str]] = lambda _: ()  # other methods, by its settings
    needs_gold: bool = True
    needs_tasks: bool = True  # or it makes up its own
    wrapper: Callable[[Any, Any], Wrapper] | None = None  # from a model and the settings
    on_tasks: Callable[[Problem], Parts] | None = None
    on_agents: Callable[[Problem], Parts] | None = None  # its start is a harness folder
    on_programs: Callable[[ProgramProblem], ProgramParts] | None = None

    def __post_init__(self) -> None:
        assemble = self.on_tasks or self.on_agents or self.on_programs
        if not callable(assemble) or isinstance(assemble, type):
            raise InputError("A Method needs on_tasks=YourRoutine.assembler(), or on_programs.")
        if not (isinstance(self.settings, type) and is_dataclass(self.settings)):
            raise InputError(f"A Method's settings are a dataclass, not {self.settings!r:.60}.")
