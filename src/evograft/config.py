"""Every option of a run, declared once.

The arguments of `evolve` and `evolve_program`, the commands' flags, the keys of `evograft.toml`,
the MCP server's settings, what `evograft resume` may change and what a resumed run has to keep are
all derived from these fields. To add an option, add a field and read it in `build/`.
"""

from __future__ import annotations

import inspect
import json
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, MISSING, Field, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from evograft.core.errors import UNBOUNDED, InputError, check_number
from evograft.core.evaluation import DEFAULT_THRESHOLDS, Direction
from evograft.core.paths import user_path
from evograft.core.text import as_list

if TYPE_CHECKING:
    from evograft.agents.solvers import SolverWrapper
    from evograft.core.protocols import Executor, Strategy
    from evograft.core.task import Task
    from evograft.engine.run import Event
    from evograft.evaluators.results import MetricsConfig
    from evograft.methods.base import Method
    from evograft.models import Price
    from evograft.operators.program_evaluation import CodeJudgeConfig
    from evograft.sandbox.settings import Sandbox
    from evograft.search.population import PopulationConfig
    from evograft.strategies.program import Program

PathLike = str | os.PathLike[str]

DEFAULT_CALLS = 600  # for a run on tasks that is given no limit
DEFAULT_ITERATIONS = 100  # the same for a program
DEFAULT_LABELS = 40  # sealed answers that the user is asked to label
DEFAULT_MODEL = "local:HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_START = "You are a helpful assistant."
SETTINGS_FILE = "evograft.toml"
MAX_TASKS = 1_000_000
MAX_WORKERS = 1_024
MODEL_SPECS = (
    "PROVIDER:NAME, for openai, anthropic, gemini, openrouter, ollama, azure, bedrock, vertex, "
    "local, vllm or an installed provider; or claude-code or codex."
)
_COUNT, _AMOUNT = (1, UNBOUNDED), (1e-9, UNBOUNDED)


@dataclass(frozen=True)
class Option:
    """How one field of a config appears on the command line, and what it accepts."""

    metavar: str
    help: str
    flag: str = ""  # if it is not the field's name; a short form may follow, as in "iterations -i"
    parse: Callable[[Any], Any] | None = None  # from the flag's value to the field's
    span: tuple[float, float] | None = None  # the least and the greatest number
    positional: bool = False
    repeatable: bool = False
    path: bool = False  # relative to `evograft.toml`, and saved as an absolute path
    resume: bool = False  # `evograft resume` may change it
    identity: str = ""  # the name under which a resumed run has to keep its value


def option(default: Any, metavar: str, help: str, **details: Any) -> Any:
    """Declare a field that is also a flag. `details` are the other fields of `Option`."""
    return field(default=default, metadata={"option": Option(metavar, help, **details)})


def internal(default: Any) -> Any:
    """Declare a field that the commands and integrations set, and `evolve` does not accept."""
    return field(default=default, metadata={"internal": True})


def flag_name(each: Field[Any]) -> str:
    """Return a field's key in `evograft.toml` and in a saved command."""
    named = each.metadata["option"].flag if "option" in each.metadata else ""
    return named.split()[0] if named else each.name


def value_type(each: Field[Any]) -> type:
    """Return the type of a flag's values, from the first alternative of the field's annotation."""
    name = str(each.type).split(" | ")[0].removeprefix("Sequence[").removesuffix("]")
    return {"bool": bool, "int": int, "float": float}.get(name, str)


def check_function(name: str, function: Any, *parameters: str) -> None:
    """Raise `InputError` unless `function` can be called with those positional arguments."""
    call = f"{name}({', '.join(parameters)})"
    if not callable(function):
        raise InputError(f"{name} must be a function, {call}, not {function!r:.60}.")
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError as error:
        raise InputError(f"{name} is called as {call}, which it cannot take: {error}.") from None
    except ValueError:
        return  # some built-in functions have no signature


def parse_assignments(given: Iterable[str]) -> dict[str, Any]:
    """Read `NAME=VALUE` pairs. A value is read as TOML or JSON, or else as the text that it is."""
    import tomllib

    settings: dict[str, Any] = {}
    for each in given:
        name, equals, value = map(str.strip, each.partition("="))
        if not equals:
            raise InputError(f"A setting is NAME=VALUE, like rounds=3, not {each!r:.60}.")
        found = value
        with suppress(ValueError, RecursionError):
            found = json.loads(value) if value.startswith(("{", "[")) else value
        with suppress(ValueError, RecursionError):
            found = tomllib.loads(f"value = {value}")["value"]
        settings[name.replace("-", "_")] = found
    return settings


def parse_price(text: str) -> Price:
    from evograft.models import Price

    try:
        rates = [*map(float, text.split(","))]
    except ValueError:
        rates = []
    if not 2 <= len(rates) <= 4:
        raise InputError(
            f"--price takes dollars per million input and output tokens, like 0.5,2, not {text!r}. "
            "The prices of cache reads and writes may follow."
        )
    return Price(*rates)


def role_settings(role: str) -> Any:
    """Declare the settings of a role's model, which are passed to its provider."""

    def parse(given: Iterable[str]) -> dict[str, Any]:
        if "api_key" in (settings := parse_assignments(given)):
            raise InputError(
                f"The {role}'s key would be saved with the command. Export it, and name the "
                "variable: api_key_env=NAME."
            )
        return settings

    about = "base_url, api_key_env, price, temperature, reasoning_effort, response_format..."
    return option(
        None, "NAME=VALUE", f"For the {role}: {about}",
        flag=f"{role}_setting", parse=parse, repeatable=True, resume=True,
    )  # fmt: skip


def _parse_objectives(given: Sequence[str]) -> dict[str, str]:
    objectives = {}
    for text in given:
        direction, _, name = text.partition(":")
        if direction not in ("max", "min") or not name:
            raise InputError(f"--objective is like max:accuracy or min:seconds, not {text!r}.")
        objectives[name] = direction
    return objectives


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The options of every run. `TaskRunConfig` and `ProgramRunConfig` add those of each kind."""

    goal: str = option("", "TEXT", "What the prompt or program is for.")
    frozen: Iterable[str] = option(
        (), "GLOB", "Files of a folder that are not edited.", repeatable=True
    )

    # Models
    model: Any = option(None, "SPEC", f"{MODEL_SPECS} A small local one by default.")
    model_settings: Mapping[str, Any] | None = role_settings("model")
    reflector: Any = option(None, "SPEC", "Another model to write the edits.", resume=True)
    reflector_settings: Mapping[str, Any] | None = role_settings("reflector")
    api_base: str | None = option(
        None, "URL", "The server of every OpenAI-compatible model.", resume=True
    )
    reply_tokens: int | None = option(None, "N", "The longest answer of the model.", resume=True)
    price: Price | None = option(
        None,
        "IN,OUT",
        "The model's USD per million tokens. Those of cache reads and writes may follow.",
        parse=parse_price,
        resume=True,
    )

    # Limits
    max_calls: int | None = option(None, "N", "Cap on calls.", span=_COUNT, resume=True)
    max_tokens: int | None = option(None, "N", "Cap on the run's tokens.", span=_COUNT, resume=True)
    max_cost: float | None = option(
        None, "USD", "Cap on the run's cost.", span=_AMOUNT, resume=True
    )
    max_seconds: float | None = option(
        None, "S", "Cap on the run's time.", span=_AMOUNT, resume=True
    )
    patience: int | None = option(
        None, "N", "Stop after N rounds or iterations with no gain.", span=_COUNT, resume=True
    )
    call_timeout: float | None = option(
        None,
        "S",
        "Abandon a call after this. By default, after 600 with no model request in progress.",
        span=_AMOUNT,
        resume=True,
    )

    # The search
    method: str | Method = option("default", "NAME", "One that `evograft methods` lists.")
    settings: Mapping[str, Any] | None = option(
        None, "NAME=VALUE", "One of the method's own.", flag="setting", parse=parse_assignments,
        repeatable=True,
    )  # fmt: skip
    proposer: str | None = option(
        None, "KIND", "model writes a change in one reply. agent works in a copy, with tools.",
        identity="proposer",
    )  # fmt: skip
    proposer_steps: int = option(
        40, "N", "The model calls of evograft's own agent, for one proposal.", span=(1, 1_000),
        resume=True,
    )  # fmt: skip
    seed: int = option(0, "N", "For the split and the search.", span=(0, 2**64), identity="seed")
    asynchronous: bool = option(
        True, "", "Slower, but repeatable.", flag="lockstep", parse=operator.not_
    )

    # The sandbox. The options after `sandbox` override the fields of a `Sandbox` given there.
    sandbox: Sandbox | str | None = option(
        None, "LEVEL", "bubblewrap, landlock, seatbelt, or process for no confinement."
    )
    timeout: float | None = option(
        None, "S", "The time for one job in the sandbox: 300, or 30 for an agent's code.",
        resume=True,
    )  # fmt: skip
    memory: float | None = option(
        None, "MB", "The memory for one job in the sandbox: 4096.", resume=True
    )
    allow_read: Sequence[PathLike] = option(
        (), "PATH", "Let the sandbox read there.", repeatable=True, path=True, resume=True
    )
    allow_write: Sequence[PathLike] = option(
        (), "PATH", "Let the sandbox write there.", repeatable=True, path=True, resume=True
    )
    allow_network: bool = option(False, "", "Let the sandbox use the network.")
    pass_env: Sequence[str] = option(
        (), "NAME", "Pass an environment variable to the sandbox.", repeatable=True, resume=True
    )

    # Where it runs
    executor: str | Executor = option(
        "threads", "NAME", "Where calls run: threads, or ray.", resume=True
    )
    pool: Sequence[str] = option(
        (), "POOL.NAME=N", "For ray, such as evaluations.cpus=4.", repeatable=True, resume=True
    )
    ship: Sequence[PathLike] = option(
        (), "PATH", "Copy it to a cluster's nodes.", repeatable=True, path=True, resume=True
    )
    run_dir: PathLike | None = None
    on_event: Callable[[Event], None] | None = None

    command: Mapping[str, Any] | None = internal(None)  # the flags to save for `evograft resume`
    resumed: bool = internal(False)  # the start is then the saved one: its file may have changed
    demo_caveat: str = internal("")  # says what is simulated; a demo's split is not recorded

    def __post_init__(self) -> None:
        """Accept a list as one value, any iterable or None, and a command or a file as a path."""
        for each, declared in self.options():
            value = getattr(self, each.name)
            if declared.repeatable and not declared.parse:
                value = each.default if value is None else tuple(as_list(value))
            elif str(each.type) == "str | None" and isinstance(value, os.PathLike):
                value = os.fspath(value)
            object.__setattr__(self, each.name, value)

    @classmethod
    def options(cls) -> Iterator[tuple[Field[Any], Option]]:
        """Yield each field that is also a flag."""
        return (
            (each, each.metadata["option"]) for each in fields(cls) if "option" in each.metadata
        )

    @classmethod
    def parse_flags(cls, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments that a command's flags stand for, leaving out those not given."""
        arguments = {}
        for each in fields(cls):
            value = flags.get(flag_name(each)) if each.metadata else None
            is_empty = value in (None, (), []) or (value == "" and each.default == ())
            if is_empty or (value is False and each.default is not None):
                continue
            parse = each.metadata["option"].parse if "option" in each.metadata else None
            arguments[each.name] = parse(value) if parse else value
        return arguments

    def changed(self, *names: str) -> list[str]:
        """Return those of the named options that are not at their defaults."""
        defaults = {each.name: each.default for each in fields(self)}
        return [name for name in names if getattr(self, name) != defaults[name]]

    def check(self) -> None:
        """Raise `InputError` for a number out of its span, or a value of the wrong type."""
        for each, declared in self.options():
            if (value := getattr(self, each.name)) is None and each.default is None:
                continue
            if declared.span:
                check_number(each.name, value, *declared.span, whole=value_type(each) is int)
            if value_type(each) is bool and value not in (True, False):
                raise InputError(f"{each.name} must be True or False, not {value!r:.60}.")
            is_text = isinstance(value, str) or (each.name == "env" and callable(value))
            if each.type == "str | None" and not is_text:
                raise InputError(f"{each.name} must be a text, not {value!r:.60}.")

    def identity(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values that a resumed run has to keep, given those that it has recorded.

        A run that was saved before an option existed counts as having used its default.
        """
        return {
            declared.identity: getattr(self, each.name)
            for each, declared in self.options()
            if declared.identity
            and (not recorded or declared.identity in recorded or self.changed(each.name))
        }

    def with_inferred(self, **values: Any) -> Self:
        """Return a copy with values that were worked out, which the saved command keeps too."""
        keys = {each.name: flag_name(each) for each in fields(self)}
        saved = {keys[name]: value for name, value in values.items()}
        return replace(self, **values, command=self.command and {**self.command, **saved})

    @property
    def folder(self) -> Path:
        """The run's folder. `build` chooses one first, if none was given."""
        return user_path(self.run_dir or "")


@dataclass(frozen=True)
class TaskRunConfig(RunConfig):
    """The options of `evolve` and `evograft evolve`."""

    tasks: Iterable[Task] | PathLike = option(
        (),
        "DATA",
        "A file of tasks, or a Hugging Face folder.",
        flag="data",
        positional=True,
        path=True,
    )
    reward: Callable[[Task, str], Any] | str | None = option(
        None, "NAME",
        "auto, exact, contains, number, near, f1, choice, math, date, set, assert, regex, json or "
        "judge. By default, the gold answers decide.",
        flag="score",
    )  # fmt: skip
    _: KW_ONLY

    # Your own functions and objects, in place of those that the options below would make
    run: Any = None
    propose: Any = None
    agent: Any = None
    strategy: Strategy | None = None
    policies: Mapping[str, Any] | None = None

    # Tasks
    prompt: str | None = option(None, "COL", "The column of inputs.")
    gold: str | None = option(None, "COL", "The column of right answers.")
    send: Sequence[str] = option(
        (), "COL", "Send this column too, beside those that the plan lists.", repeatable=True
    )
    withhold: Sequence[str] = option((), "COL", "Do not send this column.", repeatable=True)
    gold_is: str | None = option(
        None, "KIND", "How a gold names its option: label, text, index0 or index1. Inferred."
    )
    group: str | None = option(
        None, "COL", "Rows that share its value stay on one side. Inferred, unless none."
    )
    weight: str | None = option(None, "COL", "The column that says how much each row counts.")
    slices: Sequence[str] = option(
        (), "COL", "Report a score for each value of this column.", flag="slice", repeatable=True
    )
    sheet: str | None = option(None, "NAME", "The sheet of a workbook, or the split of a folder.")
    held_out: Iterable[Task] | PathLike | None = option(
        None, "FILE", "Your own sealed tasks.", path=True
    )
    held_out_frac: float = option(0.3, "SHARE", "The share to seal.")

    # Goals beyond the mean
    must_pass: Iterable[Task] | PathLike | None = option(
        None, "FILE", "Cases that the result may not break.", path=True
    )
    minimize: str | None = option(
        None, "length|cost", "Seek the shortest or the cheapest version that is no worse."
    )
    margin: float = option(
        0.05, "X", "With --minimize, a smaller loss of score counts as no worse.", span=(0.001, 0.5)
    )

    # What evolves, and how it is used
    start: PathLike | None = option(
        None, "TEXT|FILE|FOLDER", f'What to improve. By default, "{DEFAULT_START}"'
    )
    from_run: PathLike | None = option(
        None, "RUN", "Start from an earlier run, with its split, its edits and its options.",
        flag="from", path=True,
    )  # fmt: skip
    protect: Sequence[str] = option((), "TEXT", "Text that no edit may touch.", repeatable=True)
    template: str | None = option(
        None, "SYNTAX", "The start's syntax: jinja, mustache, format or plain. Usually detected."
    )
    prompt_role: str | None = option(
        None, "ROLE", "Send the prompt as system (the default) or user (for a local model)."
    )
    examples: bool | None = option(None, "", "Propose failed tasks as examples.")
    solver: str | SolverWrapper | None = option(
        None, "NAME", "Answer every task with self-refine, reflexion or ttt."
    )
    run_cmd: str | None = option(
        None, "CMD", "Your app. It reads a task in a copy of the start, and prints the answer.",
        identity="--run-cmd",
    )  # fmt: skip
    replace_model: bool = option(
        False, "", "Answer the command's requests with --model, whichever model they name.",
        identity="--replace-model",
    )  # fmt: skip
    choices: Sequence[str] = option(
        (), "A,B,...", "Every label or letter that a reply may pick. It implies --score choice.",
        repeatable=True,
    )  # fmt: skip
    score_cmd: str | None = option(
        None, "CMD", "Reads a task, its answer and its folder as JSON, and prints a reward."
    )

    # Further models, which are the reflector by default
    judge: Any = option(None, "SPEC", "The model that grades answers. It implies --score judge.")
    judge_settings: Mapping[str, Any] | None = role_settings("judge")
    labels: Any = option(
        None, "FILE", "Answers that you have labelled, to correct the judge by.", path=True
    )
    label_count: int = DEFAULT_LABELS  # how many are asked for, if `labels` is a function
    teacher: Any = option(None, "SPEC", "The model that a learner learns from.", resume=True)
    teacher_settings: Mapping[str, Any] | None = role_settings("teacher")
    trainer_settings: Mapping[str, Any] | None = option(
        None, "NAME=VALUE", "For a learner's updates: processes, fsdp, checkpointing...",
        flag="trainer_setting", parse=parse_assignments, repeatable=True, resume=True,
    )  # fmt: skip

    # An agent with tools
    env: str | None = option(
        None,
        "NAME|FILE|URL",
        "An agent's environment: FILE.py, an OpenEnv server's URL, shop, crafting, website, "
        "bfcl, textworld, reasoning-gym:NAME or gym:ID.",
        resume=True,
    )
    mcp: Sequence[str] = option(
        (), "CMD|URL", "An MCP server whose tools the agent may use.", repeatable=True, resume=True
    )
    max_steps: int | None = option(
        None, "N", "The agent's model calls for one task: the environment's, or 20."
    )
    tool_calls: str | None = option(
        None, "HOW", "native or text. By default, native where the model has them."
    )
    context: str | None = option(
        None, "NAME", "What the agent sees of its past: linear, thinking, clipping or memory."
    )
    window: int | None = option(None, "N", "The most tokens in one of the agent's requests.")
    evolve_descriptions: bool = option(
        False, "", "Evolve the descriptions of the agent's tools and their parameters too."
    )
    user_turns: str | None = option(None, "COL", "The column of the user's later messages.")
    user_scenario: str | None = option(
        None, "COL", "The column from which a model plays the user. The agent never sees it."
    )
    user: Any = option(None, "SPEC", "The model that plays the user. By default, the reflector.")
    user_settings: Mapping[str, Any] | None = role_settings("user")

    # Limits
    rounds: int | None = option(
        None, "N", "Stop after N x workers proposals.", span=_COUNT, resume=True
    )
    target_reward: float | None = option(
        None, "X", "Stop once unsealed tasks score this.", span=(0, 1), resume=True
    )
    n_workers: int | None = option(
        None, "N", "Calls in flight: 8, or 16 for a local model.", flag="workers",
        span=(1, MAX_WORKERS), resume=True,
    )  # fmt: skip
    max_concurrency: int | None = option(
        None, "N", "Calls in flight, if not as many as workers.", span=(1, MAX_WORKERS), resume=True
    )

    start_file: str | None = internal(None)  # where `start` was read from
    is_folder: bool = internal(False)  # `start` is then its path
    run_base: str = internal(".")  # the folder that paths in `run_cmd` are relative to
    score_base: str = internal(".")  # the same for `score_cmd`
    is_audit: bool = internal(False)  # the run only grades `labels`
    answer_column: str | None = internal(None)  # of those
    label_column: str | None = internal(None)
    measures_only: bool = internal(False)  # it is one variant of an eval, so nothing is split

    @property
    def needs_tool_agent(self) -> bool:
        return bool(self.env or self.mcp or self.user_turns or self.user_scenario)


@dataclass(frozen=True, kw_only=True)
class EvalRunConfig(TaskRunConfig):
    """The options of `evaluate` and `evograft eval`. Those that only steer a search are hidden."""

    start: PathLike | None = option(
        None, "TEXT|FILE|FOLDER", f'What to measure. By default, "{DEFAULT_START}"'
    )
    against: PathLike | None = option(
        None, "TEXT|FILE|FOLDER", "Another version, which is compared with the start."
    )
    model: Any = option((), "SPEC", f"{MODEL_SPECS} A small local one by default.", repeatable=True)
    price: Any = option((), "IN,OUT", "Each model's USD per million tokens.", repeatable=True)
    reflector: Any = option(None, "SPEC", "The judge, if none is named.", resume=True)
    fail_under: float | None = option(
        None, "X", "Exit with 1 if a score is lower. With --against, the score of that version.",
        span=(0, 1),
    )  # fmt: skip

    per_model: Sequence[Mapping[str, Any]] = internal(())  # each model's own options
    starts: Sequence[Mapping[str, Any]] = internal(())  # what a resumed run had inferred for each

    @classmethod
    def options(cls) -> Iterator[tuple[Field[Any], Option]]:
        return (pair for pair in super().options() if pair[0].name in _EVAL_OPTIONS)


_EVAL_OPTIONS = {
    "tasks", "reward", "start", "against", "fail_under", "goal", "frozen", "seed", "asynchronous",
    "prompt", "gold", "send", "withhold", "gold_is", "group", "weight", "slices", "sheet",
    "template", "prompt_role", "solver", "run_cmd", "replace_model", "choices", "score_cmd",
    "model", "model_settings", "reflector", "reflector_settings", "judge", "judge_settings",
    "api_base", "reply_tokens", "price", "env", "mcp", "max_steps", "tool_calls", "context",
    "window", "max_calls", "max_tokens", "max_cost", "max_seconds", "call_timeout", "n_workers",
    "max_concurrency", "sandbox", "timeout", "memory", "allow_read", "allow_write",
    "allow_network", "pass_env", "executor", "pool", "ship", "user_turns", "user_scenario", "user",
    "user_settings",
}  # fmt: skip


@dataclass(frozen=True)
class ProgramRunConfig(RunConfig):
    """The options of `evolve_program`, and of `evograft program`, `ml` and `quant`."""

    start: PathLike | Program = option(
        MISSING, "INITIAL", "A file or a folder.", flag="initial", parse=user_path,
        positional=True, path=True,
    )  # fmt: skip
    evaluate: Any = option(
        (), "EVALUATOR", "A Python file or a command.", flag="evaluator", positional=True
    )
    _: KW_ONLY

    # A repository's own commands, in place of an evaluator
    test: str | None = option(None, "CMD", "The tests, which every candidate has to pass.")
    bench: str | None = option(None, "CMD", "The benchmark to speed up. Its output has to stay.")
    check_cmd: str | None = option(
        None, "CMD", "Checks the benchmark's output, if that may change.", flag="check"
    )
    held_out_bench: str | None = option(None, "CMD", "One with other inputs, for the verdict.")
    editable: Sequence[str] = option(
        (), "FILE", "A file that --bench would freeze by default.", repeatable=True
    )

    objectives: Mapping[str, Direction] | None = option(
        None, "max:NAME|min:NAME", "The first decides.", flag="objective", parse=_parse_objectives,
        repeatable=True,
    )  # fmt: skip
    private: Iterable[str] = option(
        (), "NAME", "A metric that no prompt may show.", repeatable=True
    )
    thresholds: Sequence[float] = option(
        DEFAULT_THRESHOLDS, "X", "The score that passes a stage.", flag="threshold", repeatable=True
    )
    repeats: int = option(
        3, "N", "Rechecks of a noisy winner.", span=(0, 1_000), identity="repeats"
    )
    cases: PathLike | Iterable[Any] | None = option(
        None, "FILE", "Rows to score one by one. Some are sealed.", path=True
    )
    allow_shortcuts: Iterable[str] = option(
        (), "KIND", "caching, inputs, nan or tolerance.", flag="allow_shortcut", repeatable=True
    )
    repair_start: bool = option(False, "", "If the start fails, have it repaired.")
    notes: PathLike | Iterable[PathLike] = option(
        (), "PATH", "Notes, papers or an earlier run.", repeatable=True, path=True
    )
    embedder: str | Callable[[list[str]], Any] | None = option(
        "auto", "MODEL", "Searches the notes: a hub id, a folder, or none for keywords.",
        parse=lambda name: None if name.lower() == "none" else name,
    )  # fmt: skip
    evolve_prompts: bool = option(
        False, "", "Evolve guidance for the model too.", identity="evolve_prompts"
    )

    # Limits
    iterations: int | None = option(
        None, "N", "Programs to ask the model for.", flag="iterations -i", span=(0, UNBOUNDED),
        resume=True,
    )  # fmt: skip
    target_score: float | None = option(
        None, "X", "Stop once the best program reaches it.", flag="target_score -t", resume=True
    )
    n_workers: int = option(
        4, "N", "Calls in flight.", flag="workers", span=(1, MAX_WORKERS // 2), resume=True
    )
    evaluators: int | None = option(
        None, "N", "Evaluations at once. Use 1 when timing.", span=(1, MAX_WORKERS // 2),
        resume=True,
    )  # fmt: skip

    base: str = internal(".")  # the folder that paths in `evaluate` are relative to
    hidden: Sequence[Path] = internal(())  # files that no candidate may read
    # What an OpenEvolve project can set besides
    metrics: MetricsConfig | None = internal(None)
    population: PopulationConfig | None = internal(None)
    program_options: Mapping[str, Any] | None = internal(None)
    judges: Any = internal(None)
    review: CodeJudgeConfig | None = internal(None)
    file_suffix: str = internal("")
    make_writer: Callable[..., Any] | None = internal(None)
