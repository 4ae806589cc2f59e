"""`evograft doctor`: checks the set-up by trying each part of it."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import click

from evograft.build.inputs import names_a_file
from evograft.build.roles import FALLBACKS, make_model, model_shorthands, resolve_role
from evograft.cli.flags import ROLE_FLAGS, SETTINGS_HELP, flag, load_settings, override_flags
from evograft.cli.output import PATH, json_flag, put, put_json, say
from evograft.cli.run import evolve, program
from evograft.config import DEFAULT_MODEL, SETTINGS_FILE, TaskRunConfig
from evograft.core.chat import Request
from evograft.core.errors import EvograftError, InputError, ProviderError
from evograft.core.secrets import remember_env_secrets
from evograft.core.text import one_line
from evograft.dataloader import read_text
from evograft.engine.result import format_dollars
from evograft.models.providers.coding_agents import confine_agents
from evograft.models.providers.local import LocalModel
from evograft.sandbox.levels import describe_gaps
from evograft.sandbox.pool import SandboxPool
from evograft.sandbox.settings import Sandbox
from evograft.storage.folder import require_git

Status = Literal["ok", "note", "problem"]
TomlSettings = Mapping[str, Any]

SECONDS = 60.0  # for the sandbox's job, and for a model's reply
# It has no limit of its own, which reasoning would use up. JSON mode needs the word in the prompt.
GREETING = Request(({"role": "user", "content": "Reply with the word OK, as text or JSON."},))
_OTEL = "opentelemetry", "opentelemetry.exporter", "opentelemetry.exporter.otlp"
EXTRAS = {
    "anthropic": ("anthropic:NAME models", ("anthropic",)),
    "bedrock": ("bedrock:NAME models", ("anthropic", "boto3")),
    "vertex": ("vertex:NAME models", ("anthropic", "google", "google.auth")),
    "local": ("local models", ("torch", "transformers")),
    "mcp": ("`evograft mcp`", ("mcp",)),
    "dspy": ("the DSPy optimiser", ("dspy",)),
    "train": ("training", ("peft", "accelerate")),
    "4bit": ("precision=4bit", ("bitsandbytes",)),
    "memory": ("search by meaning", ("sentence_transformers",)),
    "ml": ("`evograft ml`", ("pandas", "sklearn")),
    "quant": ("`evograft quant`", ("pandas",)),
    "ray": ("--executor ray", ("ray",)),
    "browser": ("websites as environments", ("playwright",)),
    "gym": ("--env gym:ID", ("gymnasium",)),
    "reasoning-gym": ("--env reasoning-gym:NAME", ("reasoning_gym",)),
    "textworld": ("--env textworld", ("textworld",)),
    "mlflow": ("`evograft export --to mlflow`", ("mlflow",)),
    "otel": ("`evograft export --to otel`", _OTEL),
}


@click.command()
@flag("model", "SPEC", "A model to check with one short request, in place of that in the settings.")
@flag("config", "FILE", SETTINGS_HELP, type=PATH)
@json_flag
def doctor(model: str | None, config: Path | None, as_json: bool) -> int:
    """Check git, the sandbox, the extras, the settings and the models.

    It exits with 1 only for what would stop a run.
    """
    checks = []
    for check in run_checks(model, config):
        checks.append(check)
        if not as_json:
            head = f"{check.status:<9}{check.name:<{max(map(len, EXTRAS))}}  "
            lead = f"\n{' ' * len(head)}Fix: " if check.status == "problem" else " "
            put(f"{head}{check.detail}{lead}{check.fix}".rstrip())
    ready = all(check.status != "problem" for check in checks)
    if as_json:
        put_json({"ok": ready, "checks": checks})
    else:
        put("\nNothing here would stop a run." if ready else "\nA run would stop at each problem.")
    return 0 if ready else 1


@dataclass(frozen=True)
class DoctorCheck:
    """The outcome of one check. A `problem` would stop a run, and a `note` would not."""

    name: str
    status: Status
    detail: str
    fix: str = ""


def run_checks(spec: str | None, config: Path | None) -> Iterator[DoctorCheck]:
    remember_env_secrets(os.environ)
    settings, found = _check_settings(config)
    yield _check_git()
    yield _check_sandbox(settings)
    yield from map(_check_extra, EXTRAS)
    yield found
    yield from _check_roles(spec, settings)


def _check_roles(spec: str | None, settings: TomlSettings) -> Iterator[DoctorCheck]:
    """Check each role that has a model or settings of its own, as a run would make it."""
    flags = override_flags(settings, {"model": spec} if spec else {})
    chosen = {name: flags[name] for name in ROLE_FLAGS & flags.keys()}
    try:
        config = TaskRunConfig(**TaskRunConfig.parse_flags(chosen))
    except InputError as error:
        yield DoctorCheck("model", "problem", str(error), "Correct the settings.")
        return
    reflector_writes = bool("initial" in settings and config.reflector)
    if not (config.model or reflector_writes):
        default = "A run would use a small local one, which needs the `local` extra."
        fix = f"To check one, pass --model SPEC or set model in {SETTINGS_FILE}."
        yield DoctorCheck("model", "note", f"None is set, so nothing was sent. {default}", fix)
    checked = []
    for role in FALLBACKS:
        if not (getattr(config, role) or getattr(config, f"{role}_settings")):
            continue
        try:
            given, own = resolve_role(config, role)
        except InputError as error:
            yield DoctorCheck(role, "problem", str(error), "Correct the settings.")
            continue
        if role == "reflector" and reflector_writes and not config.model:
            own = model_shorthands(config) | own
        is_named = given != DEFAULT_MODEL or getattr(config, role)
        if is_named and (given, own) not in checked:
            checked.append((given, own))
            yield _check_model(role, given, own, settings)


def _check_git() -> DoctorCheck:
    fix = "Install git, as in `apt install git` or `brew install git`."
    try:
        command = [require_git(), "--version"]
        done = subprocess.run(command, capture_output=True, timeout=SECONDS, check=True)
    except InputError:
        return DoctorCheck(
            "git", "problem", "It is not on the PATH, and a run's ledger needs it.", fix
        )
    except (OSError, subprocess.SubprocessError) as error:
        return DoctorCheck("git", "problem", f"It does not run: {error}", fix)
    return DoctorCheck("git", "ok", one_line(done.stdout.decode(errors="replace")))


def _check_sandbox(settings: TomlSettings) -> DoctorCheck:
    try:
        with (
            SandboxPool(Sandbox(settings.get("sandbox"), SECONDS)) as pool,
            pool.borrow() as process,
        ):
            ended = process.run([sys.executable, "-c", "print(6 * 7)"])
        fault = "" if ended.stdout.strip() == "42" else f"A job failed. {ended.why} {ended.stderr}"
    except (EvograftError, OSError) as error:
        fault = str(error)
    if fault:
        unused = "data" in settings and not {"run_cmd", "score_cmd"} & settings.keys()
        fix = 'Fix that, or set sandbox = "process" to run code with your own access.'
        return DoctorCheck("sandbox", "note" if unused else "problem", one_line(fault, 500), fix)
    ran = f"A job ran at the level {pool.level}"
    if pool.level == "process":
        weak = f"{ran}, where candidates can reach your files and the network."
        return DoctorCheck("sandbox", "note", weak, "Take sandbox out of the settings.")
    if gap := describe_gaps(pool.level):
        return DoctorCheck(
            "sandbox", "note", f"{ran}.{gap}", "Install bubblewrap, or a newer kernel."
        )
    return DoctorCheck("sandbox", "ok", f"{ran}.")


def _check_extra(name: str) -> DoctorCheck:
    purpose, modules = EXTRAS[name]
    if all(map(find_spec, modules)):
        return DoctorCheck(name, "ok", f"The extra is installed, for {purpose}.")
    fix = f'In your clone: pip install ".[{name}]"'
    return DoctorCheck(name, "note", f"Missing, and only for {purpose}.", fix)


def _check_settings(config: Path | None) -> tuple[TomlSettings, DoctorCheck]:
    """Read the settings file as `evograft evolve` or `evograft program` would."""
    if config is None and not os.path.isfile(SETTINGS_FILE):
        return {}, DoctorCheck(
            "settings", "note", f"There is no {SETTINGS_FILE} here.", "Run `evograft init`."
        )
    path = config or Path(SETTINGS_FILE)
    try:
        for_program = re.search(r"^\s*(initial|evaluator)\s*=", read_text(path), re.MULTILINE)
        load_settings(context := click.Context(program if for_program else evolve), None, path)
    except InputError as error:
        return {}, DoctorCheck("settings", "problem", str(error), f"Correct {path}.")
    settings = context.default_map or {}
    for name in ("data", "held_out", "must_pass", "initial", "start"):
        value = settings.get(name)
        is_path = value is not None and (name != "start" or names_a_file(value, Path()))
        if is_path and not os.path.lexists(str(value)):
            lost = f"{name} is {value}, which does not exist."
            return settings, DoctorCheck(
                "settings", "problem", lost, f"Create it, or correct {path}."
            )
    return settings, DoctorCheck(
        "settings", "ok", f"{path} can be read, and the files it names exist."
    )


def _check_model(
    role: str, spec: str, own: Mapping[str, Any], settings: TomlSettings
) -> DoctorCheck:
    timeout = None if spec.startswith("local:") else SECONDS
    try:
        model = make_model(spec, {"timeout": timeout, **own}, role)
        confine_agents([model], Sandbox(settings.get("sandbox")))
        loading = " Its weights are downloaded if need be." if isinstance(model, LocalModel) else ""
        say(f"Sending one tiny request to {spec}.{loading}")
        reply = model.send(GREETING)
    except InputError as error:
        return DoctorCheck(role, "problem", str(error), "Do that, or choose another model.")
    except ProviderError as error:
        if error.rate_limited:
            return DoctorCheck(
                role, "note", str(error), "A run waits and retries. Try again shortly."
            )
        fix = "Check the model's name, its key, its base URL and that its server is up."
        return DoctorCheck(role, "problem", str(error), fix)
    used, bound = reply.usage, model.worst_case(GREETING)
    tokens = "unknown tokens" if used.tokens is None else f"{used.tokens:,} tokens"
    cost = "an unknown cost" if used.cost is None else _format_cost(used.cost)
    said = f"{spec} answered one request: {tokens}, {cost}."
    if reply.finish_reason == "length" and not reply.text.strip():
        cut = f"{spec} used its whole limit on tokens before it answered: {tokens}, {cost}."
        fix = f"Raise the {role}'s max_tokens (reply_tokens), or lower its reasoning_effort."
        return DoctorCheck(role, "problem", cut, fix)
    for cap, known in (
        ("max_tokens", None not in (used.tokens, bound.tokens)),
        ("max_cost", None not in (used.cost, bound.cost)),
    ):
        if cap in settings and not known:
            priced = 'Set its price = "IN,OUT", in USD per million tokens, or cap max_calls alone.'
            fix = priced if None not in (used.tokens, bound.tokens) else "Cap max_calls alone."
            return DoctorCheck(role, "problem", f"{said} {cap} cannot be kept with it.", fix)
    if reply.notices:
        fix = f"A run goes on all the same. Check the {role}'s settings."
        return DoctorCheck(role, "note", " ".join([said, *reply.notices]), fix)
    return DoctorCheck(role, "ok", said)


def _format_cost(cost: float) -> str:
    return "under $0.0001" if 0 < cost < 1e-4 else format_dollars(cost)
