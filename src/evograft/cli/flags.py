"""Makes a command's flags from the fields of a config, and a config from their values.

A typed flag overrides `evograft.toml`, and both override the command that a run has saved.
"""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import Field
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from evograft.build.common import BOUNDS
from evograft.build.earlier import open_earlier
from evograft.build.inputs import names_a_file
from evograft.build.roles import FALLBACKS, find_api_base_provider, get_provider
from evograft.cli.output import PATH, say
from evograft.config import (
    DEFAULT_CALLS,
    SETTINGS_FILE,
    EvalRunConfig,
    Option,
    ProgramRunConfig,
    RunConfig,
    TaskRunConfig,
    flag_name,
    value_type,
)
from evograft.core.errors import InputError, unknown_name
from evograft.core.paths import user_path
from evograft.core.secrets import REDACTED, redact_url
from evograft.dataloader import read_text
from evograft.engine.inheritance import INHERITANCE
from evograft.environments import parse_file_spec
from evograft.storage.folder import read_fact

Flags = dict[str, Any]
Command = TypeVar("Command", bound=Callable[..., Any])

MAX_CHARS = 2_000_000  # of a settings file
DEFAULT_MARK = " Default: "  # begins the last sentence of a flag's help
SETTINGS_HELP = "The file of settings. Default: evograft.toml, if there is one."
OPENEVOLVE, FOLDER = "evograft.openevolve", "evograft.folder"  # keys of the context's `meta`
ROLE_FLAGS = {"api_base", "price", "reply_tokens", *FALLBACKS, *(f"{r}_setting" for r in FALLBACKS)}
_TYPES: dict[str, type] = {"boolean": bool, "integer": int, "float": float}
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}
_MAY_HOLD_KEYS = ("api_base", "env", "mcp", *(f"{role}_setting" for role in FALLBACKS))
_OF_A_SERVER = ("base_url", "api_key_env", "headers", "region", "project")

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


def flag(name: str, metavar: str, help: str, **more: Any) -> Callable[[Command], Command]:
    """Declare a flag that is no option of a run. A short form may follow, as in "output -o"."""
    return click.option(*f"--{name}".split(), metavar=metavar, help=help, **more)


run_dir_flag = flag(
    "run-dir", "DIR", "The run's folder. One that exists is resumed. Default: under .evograft.",
    type=PATH,
)  # fmt: skip


def config_flags(
    *configs: type[RunConfig], leave_out: Collection[str] = (), only_resumable: bool = False
) -> Callable[[Command], Command]:
    """Give a command a parameter for each option of the configs. One not given is None."""

    def decorate(command: Command) -> Command:
        shared = {each.name for each, _ in RunConfig.options()}  # these are listed last
        declared = {
            flag_name(each): (each, option)
            for config in configs
            for each, option in sorted(config.options(), key=lambda pair: pair[0].name in shared)
            if each.name not in leave_out and (option.resume or not only_resumable)
        }
        for each, option in reversed(declared.values()):
            # On a resume, a flag that is left out keeps its saved value.
            command = _parameter(each, option, shows_default=not only_resumable)(command)
        return command

    return decorate


def task_flags(*names: str) -> Callable[[Command], Command]:
    """Give a command these flags of `evolve`, in this order."""
    declared = {flag_name(each): (each, option) for each, option in TaskRunConfig.options()}

    def decorate(command: Command) -> Command:
        for name in reversed(names):
            command = _parameter(*declared[name])(command)
        return command

    return decorate


def _parameter(
    each: Field[Any], option: Option, shows_default: bool = True
) -> Callable[[Command], Command]:
    kind = PATH if option.path else value_type(each)
    if option.positional:
        return click.argument(flag_name(each), type=kind, required=each.default != ())
    name, *short = (option.flag or each.name).replace("_", "-").split()
    help, _, default = option.help.partition(DEFAULT_MARK)
    if type(each.default) in (int, float, str) and each.default != "":
        default = f"{each.default}."
    help += " Repeatable." * option.repeatable
    help += DEFAULT_MARK + default if default and shows_default else ""
    if kind is bool:
        spelling = f"--{name}/--no-{name}" if each.default is None else f"--{name}"
        return click.option(spelling, is_flag=True, default=None, help=help)
    spelling = " ".join([name, *short])
    return flag(spelling, option.metavar, help, type=kind, multiple=option.repeatable)


def saved_flags(config: type[RunConfig], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return flags as a run's folder keeps them, so that it can be resumed from anywhere.

    Paths become absolute, and defaults are written out, since a later release may change them.
    """

    def portable(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: portable(each) for name, each in value.items()}
        if isinstance(value, tuple | list):
            return [*map(portable, value)]
        return os.path.abspath(value) if isinstance(value, Path) else value  # noqa: PTH100

    saved: dict[str, Any] = portable(dict(flags))
    for each, _ in config.options():
        # An OpenEvolve project has defaults of its own, and a named executor overrides a cluster.
        has_default = type(each.default) in (int, float, str) and each.name != "executor"
        if saved.get(flag_name(each)) is None and has_default and not flags.get("yaml"):
            saved[flag_name(each)] = each.default
    return saved


def base_folder(name: str) -> Path:
    """Return the folder that paths inside this flag's value are relative to."""
    context = click.get_current_context()
    from_file = context.get_parameter_source(name) is ParameterSource.DEFAULT_MAP
    return Path(context.meta[FOLDER] if from_file else ".").resolve()


def load_settings(context: click.Context, _: click.Parameter | None, path: Path | None) -> None:
    """Make the values of a settings file the command's defaults, so that a flag still wins."""
    if path and path.suffix.lower() in (".yaml", ".yml") and context.command.name == "program":
        context.meta[OPENEVOLVE] = path
        return
    if path is None and not Path(SETTINGS_FILE).is_file():
        return
    path = path or Path(SETTINGS_FILE)
    parameters = {
        each.opts[0].lstrip("-").replace("-", "_"): each
        for each in context.command.params
        if each.name != "config"
    }
    defaults: dict[str, Any] = {}
    ignored = []
    for key, value in _flatten_roles(_read_toml(path)):
        name = key.strip().lower().replace("-", "_")
        if name in _settings_of_sibling(context.command.name):
            ignored.append(name)
            continue
        if name not in parameters:
            raise InputError(f"{path}: {unknown_name('setting', key, parameters)}")
        parameter = parameters[name]
        if parameter.name in defaults:
            raise InputError(f"{path} sets {name} twice. Keep one.")
        if name.endswith("setting") and isinstance(value, dict):
            value = [f"{each}={json.dumps(given, default=str)}" for each, given in value.items()]
        values = value if parameter.multiple and isinstance(value, list) else [value]
        kind = _TYPES.get(parameter.type.name, str)
        if not all(type(each) is kind or (type(each), kind) == (int, float) for each in values):
            raise InputError(f"{path}: {key} must be {_WANTED[kind]}, not {value!r:.60}.")
        if parameter.type is PATH or (
            name in ("start", "against") and names_a_file(value, path.parent)
        ):
            values = [str(path.parent / user_path(each)) for each in values]
        defaults[str(parameter.name)] = values if parameter.multiple else values[0]
    context.default_map, context.meta[FOLDER] = defaults, path.parent
    exceptions = f", except {', '.join(ignored)}" * bool(ignored)
    say(f"Using the settings in {path}{exceptions}.")


def _settings_of_sibling(command: str | None) -> set[str]:
    """`evolve` and `eval` read one file. Each passes over the settings that are for the other."""
    evolve, measure = (
        {flag_name(e) for e, _ in c.options()} for c in (TaskRunConfig, EvalRunConfig)
    )
    siblings = {"evolve": measure - evolve, "eval": (evolve - measure) | {"run_dir"}}
    return siblings.get(command or "", set())


def _flatten_roles(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Split a table such as `[reflector]` into its `model` and its other settings."""
    for key, value in settings.items():
        if (role := key.strip().lower()) in FALLBACKS and isinstance(value, dict):
            if "model" in value:
                yield role, value.pop("model")
            yield f"{role}_setting", value
        else:
            yield key, value


def override_flags(earlier: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """Lay the flags that were typed over those of a file or a saved run.

    A role's settings are replaced one by one, so that a new temperature does not lose its address.
    A model that is replaced loses them, since they may hold another's price. One of the same
    provider keeps the address and its key, or a corrected name would send the tasks elsewhere.
    """
    kept, merged = dict(earlier), {}
    for role in FALLBACKS:
        name, old = f"{role}_setting", earlier.get(role)
        if old and typed.get(role, old) != old:
            is_gone = get_provider(old) not in (
                get_provider(typed.get(each, earlier.get(each))) for each in FALLBACKS
            )
            stale = [name, *(("price", "reply_tokens") if role == "model" else ())]
            stale += ["api_base"] * is_gone * (get_provider(old) == find_api_base_provider(earlier))
            dropped = {each: kept.pop(each) for each in stale if kept.get(each)}
            server = [each for each in dropped.get(name, ()) if _setting_name(each) in _OF_A_SERVER]
            if server and get_provider(old) == get_provider(typed[role]):
                kept[name] = server
                say(f"The {role} {typed[role]} keeps only the address and key of {old}.")
            elif dropped:
                say(f"The settings of {old} do not apply to the {role} {typed[role]}.")
        if name in typed:
            given = *(kept.get(name) or ()), *typed[name]
            latest = {_setting_name(each): each for each in given}
            merged[name] = [
                each for each in latest.values() if each.partition("=")[1:] != ("=", "")
            ]
    return {**kept, **typed, **merged}


def _setting_name(assignment: str) -> str:
    return assignment.partition("=")[0].strip().replace("-", "_")


def override_file(
    flags: Mapping[str, Any], file: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Apply `override_flags` to a command's flags, which click has filled in from the file."""
    context = click.get_current_context()
    roles = {name: value for name, value in flags.items() if name in ROLE_FLAGS}
    typed = {
        name: value
        for name, value in roles.items()
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }
    in_file = {
        name: value for name, value in (file or context.default_map or {}).items() if name in roles
    }
    return {**flags, **dict.fromkeys(in_file), **override_flags(in_file, typed)}


def settings_flag(
    name: str = "config", help: str = SETTINGS_HELP, load: Callable[..., None] = load_settings
) -> Callable[[Command], Command]:
    return flag(name, "FILE", help, type=PATH, is_eager=True, expose_value=False, callback=load)


def _read_toml(path: Path) -> dict[str, Any]:
    import tomllib

    if len(text := read_text(path)) > MAX_CHARS:
        raise InputError(f"{path} is past the limit of {MAX_CHARS:,} characters for settings.")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Write each setting as name = "text" or name = 5, '
            "with straight quotes."
        ) from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{path} holds a value that is too deep or too long. Flatten it."
        ) from None


def inherit_flags(flags: Flags, run_dir: Path | None) -> Flags:
    """For `--from`, take the flags that are not given from the earlier run's saved command."""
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
    return flags | override_saved(saved, given)


def _list_outdated(saved: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    as_saved = {name: [*v] if isinstance(v, tuple) else v for name, v in given.items()}
    changed = [name for name, value in as_saved.items() if value != saved.get(name)]
    outdated = [each for name in changed for each in _DEPENDENT.get(name, ())]
    if "data" in changed and Path(given["data"]).suffix != Path(saved.get("data", "")).suffix:
        outdated.append("sheet")
    caps = {name: saved[name] for name in BOUNDS if name in saved}
    if caps == {"max_calls": DEFAULT_CALLS}:  # it stood in for a limit, and will again if need be
        outdated.append("max_calls")
    return outdated


def parse_options(config: type[TaskRunConfig | ProgramRunConfig], flags: Flags) -> Flags:
    """Return a config's arguments, with the command to save. A key in a URL is not saved."""
    if click.get_current_context().default_map:
        flags = override_file(flags)
    return config.parse_flags(flags) | {"command": _redact_keys(saved_flags(config, flags))}


def make_task_config(flags: Flags, run_dir: Path | None) -> TaskRunConfig:
    return TaskRunConfig(**parse_options(TaskRunConfig, flags), run_dir=run_dir)


def make_eval_config(flags: Flags, run_dir: Path | None) -> EvalRunConfig:
    """The flags of the roles are under `per_model`, once for each model."""
    command, models = _redact_keys(saved_flags(EvalRunConfig, flags)), flags["per_model"]
    command["per_model"] = [*map(_redact_keys, command["per_model"])]
    own: Flags = {"command": command, "per_model": [*map(TaskRunConfig.parse_flags, models)]}
    return EvalRunConfig(**EvalRunConfig.parse_flags(flags) | own, run_dir=run_dir)


def _redact_keys(command: Flags) -> Flags:
    for name in _MAY_HOLD_KEYS:
        if saved := command.get(name):
            command[name] = (
                redact_url(saved) if isinstance(saved, str) else [*map(redact_url, saved)]
            )
    return command


def locate_paths(flags: Flags) -> Flags:
    """Say what the paths inside the flags of a run on tasks are relative to."""
    base = base_folder("env")
    if flags["env"] and parse_file_spec(flags["env"])[0]:
        flags["env"] = str(base / user_path(flags["env"]))
    kind, _, games = (flags["env"] or "").partition(":")
    if kind == "textworld" and games and os.path.isdir(path := base / user_path(games)):
        flags["env"] = f"{kind}:{path}"
    flags["mcp"] = [_locate_server(each, base_folder("mcp")) for each in flags["mcp"]]
    flags["run_base"] = str(base_folder("run_cmd"))
    flags["score_base"] = str(base_folder("score_cmd"))
    return flags


def override_saved(command: Flags, changed: Flags) -> Flags:
    """Apply `override_flags` to a saved command. A key that it left out has to be given again."""
    flags = override_flags(command, changed)
    for name in _MAY_HOLD_KEYS:
        if REDACTED in str(saved := flags.get(name)):
            shown = saved if isinstance(saved, str) else ", ".join(saved or ())
            raise InputError(
                f"This run used {shown}, and its folder keeps no key. Give that again with its "
                f"key: add --{name.replace('_', '-')} to this command."
            )
    return flags


def _locate_server(server: str, base: Path) -> str:
    """Make the files that an MCP server's command names absolute."""
    try:
        words = shlex.split(server)
    except ValueError as error:
        raise InputError(f"--mcp is a command or a URL. {error}.") from None
    if "://" in server and len(words) == 1:
        return server
    return shlex.join(str(base / word) if os.path.isfile(base / word) else word for word in words)
