"""Makes a command's flags from the fields of a config, and reads `evograft.toml` for them."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import Field
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from evograft.build.inputs import names_a_file
from evograft.build.roles import FALLBACKS, find_api_base_provider, get_provider
from evograft.cli.output import PATH, say
from evograft.config import (
    SETTINGS_FILE,
    EvalRunConfig,
    Option,
    RunConfig,
    TaskRunConfig,
    flag_name,
    value_type,
)
from evograft.core.errors import InputError, unknown_name
from evograft.core.paths import user_path
from evograft.dataloader import read_text

Command = TypeVar("Command", bound=Callable[..., Any])

MAX_CHARS = 2_000_000  # of a settings file
OPENEVOLVE, FOLDER = "evograft.openevolve", "evograft.folder"  # keys of the context's `meta`
ROLE_FLAGS = {"api_base", "price", "reply_tokens", *FALLBACKS, *(f"{r}_setting" for r in FALLBACKS)}
_TYPES: dict[str, type] = {"boolean": bool, "integer": int, "float": float}
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}

_OF_A_SERVER = ("base_url", "api_key_env", "headers", "region", "project")


def flag(name: str, metavar: str, help: str, **more: Any) -> Callable[[Command], Command]:
    """Declare a flag that is no option of a run. A short form may follow, as in "output -o"."""
    return click.option(*f"--{name}".split(), metavar=metavar, help=help, **more)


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
            command = _parameter(each, option)(command)
        return command

    return decorate


def _parameter(each: Field[Any], option: Option) -> Callable[[Command], Command]:
    kind = PATH if option.path else value_type(each)
    if option.positional:
        return click.argument(flag_name(each), type=kind, required=each.default != ())
    name, *short = (option.flag or each.name).replace("_", "-").split()
    if kind is bool:
        spelling = f"--{name}/--no-{name}" if each.default is None else f"--{name}"
        return click.option(spelling, is_flag=True, default=None, help=option.help)
    help = option.help + " Repeatable." * option.repeatable
    if each.default and not option.repeatable:
        help += f" Default: {each.default}."
    return flag(
        " ".join([name, *short]), option.metavar, help, type=kind, multiple=option.repeatable
    )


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


def settings_flag(name: str, help: str) -> Callable[[Command], Command]:
    return flag(
        name, "FILE", help, type=PATH, is_eager=True, expose_value=False, callback=load_settings
    )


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
