"""Everything that a user's program may rely on, one item to a line.

After adding to it, write `surface.txt` again with `python -m tests.promises.surface`. A line that
has been released may gain an optional argument at its end. It may not otherwise change, or go.
"""

import inspect
import json
import re
import sys
from contextlib import chdir, redirect_stdout, suppress
from importlib import import_module
from io import StringIO
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from unittest.mock import patch

from evograft.cli import app
from evograft.integrations.mcp import _McpTools
from evograft.methods.registry import METHODS, get_method
from evograft.scoring import _SCORERS
from tests import toy
from tests.programs import toy as programs
from tests.servers import ModelServer
from tests.training.classroom import as_file

PINNED = Path(__file__).with_suffix(".txt")
MANUAL = Path(__file__).parents[2] / "docs/reference/api.md"
MODULES = re.findall(r"(?m)^\| `(evograft[\w.]*)` \|", MANUAL.read_text())
# Users get these from us, and never make one.
HANDED_OUT = {
    "Usage": "storage.calls",
    "Decision": "core.steps",
    "JudgeAudit": "core.calibration",
    "Disagreement": "core.calibration",
    "Correction": "engine.result_parts",
    "MustPassReport": "engine.result_parts",
    "Saving": "engine.result_parts",
    "Candidate": "engine.result",
    "ReplyUsage": "core.chat",
    "Attachment": "core.attachments",
    "Rollout": "core.task",
    "Trajectory": "core.task",
    "Action": "core.task",
    "Evaluation": "core.evaluation",
    "Population": "search.archive",
    "PopulationMember": "search.archive",
}
MEMBERS = {
    "Action": "tool arguments result failed",
    "AgentRoutine": "jobs needs_tools setup files commit_files solve act observe call_function "
    "call_tool run_job",
    "AgentVersion": "proposal artifact scores score note failures",
    "Archive": "choose admit held",
    "Artifact": "id apply",
    "Attachment": "name read_bytes",
    "Board": "edits pending head effects memory random",
    "Browser": "url hosts open click fill select",
    "Candidate": "number rendered metrics",
    "CodeEditor": "validate_root edit self_edit improve run validate version",
    "Decision": "kind reason summary evidence edit author effect artifact patch parent score",
    "Correction": "method labels baseline_reward final_reward gain_interval verdict skipped",
    "MustPassReport": "cases failing fixed noisy withheld unchecked",
    "Saving": "unit baseline final margin interval",
    "Disagreement": "row prompt answer label score feedback",
    "Edit": "id author summary patch tasks accepted",
    "Environment": "done max_steps tasks create observe tools unlisted_tools step respond evaluate "
    "release",
    "Evaluation": "metrics objectives failure error feedback score fitness",
    "Evograft": "compile",
    "Executor": "open call close",
    "Found": "id text tags score similarity bm25",
    "HostedModel": "generate usage calls_tools reads_images",
    "JobContext": "agent reflector harness task",
    "JobResult": "text trajectory score seen over error files",
    "JudgeAudit": "answers agreement agreement_interval kappa mean_score mean_label length_bias "
    "length_bias_interval disagreements",
    "LLMAgent": "run messages",
    "Learner": "assembler learn rollouts_per_update gate check_problem adapter next_batch "
    "sample_answers sample_replies build_chat update add_to_replay",
    "McpServer": "tools close",
    "Mem0": "add search facts update delete forget close",
    "PopulationMember": "number parent artifact evaluation",
    "Memory": "add extend update delete notes search get_ready close",
    "Model": "__call__ acall chat cost",
    "Output": "text trace data usage files",
    "PolicySample": "output examples reward trajectory",
    "Population": "best ranked working",
    "Reflexion": "__call__",
    "Reply": "text finish_reason usage reasoning tool_calls",
    "ReplyUsage": "input_tokens output_tokens tokens cost",
    "Request": "messages tools max_tokens temperature",
    "Result": "adapter metrics artifacts outcomes write_to",
    "Rollout": "task status output score reward",
    "Routine": "assembler begin turn in_flight set_aside validation training run validate ask "
    "ask_for cases rewrite check refuse_copying propose reject keep commit admit remark end best "
    "max_turns turns split sample latest catch_rejection",
    "Scorer": "__call__ check describe for_tasks",
    "SelfRefine": "__call__",
    "SkillKeeper": "__call__ stale wait",
    "Strategy": "initial render to_diff",
    "Task": "gold_text question to_messages",
    "Tool": "from_schema",
    "ToolAgent": "__call__ solve using",
    "ToolCall": "id name arguments",
    "TrainState": "practised",
    "Trajectory": "answer actions score",
    "Usage": "calls tokens cost seconds unmetered failed lost evaluations",
    "ValidationSplit": "size",
}
NEVER_MADE = {
    *HANDED_OUT, "AgentRoutine", "AgentVersion", "Archive", "Board", "Edit", "Found", "JobContext",
    "Learner", "Model", "PolicyGradientState", "PolicySample", "Request", "Routine", "Scorer",
    "TrainState",
}  # fmt: skip
# The rest of their arguments are for our own methods.
ARGUMENTS = {
    "Choice": "operator parent others recall",
    "Method": "name evolves feedback pick_when departures fidelity evidence settings on_tasks "
    "on_programs on_agents kind trains needs_gold needs_tasks",
    "ProgramParts": "archive",
    "Reply": "text finish_reason usage reasoning tool_calls",
    "TrainExample": "chat reply advantage worse",
    "sft_update": "learner examples",
}
COMMANDS = (
    "evolve tasks.csv --model openai:toy --dry-run",
    "evolve tasks.csv --model openai:toy --max-calls 40 --run-dir run --lockstep",
    *(f"{verb} run" for verb in ("status", "log --all", "diff", "show", "report", "cancel")),
    "apply run --to prompt.txt",
    "eval tasks.csv --model openai:toy --against Handle --slice answer",
    "program project/start.py project/evaluator.py --model openai:toy --dry-run",
    "program project/start.py project/evaluator.py --model openai:toy -i 1 --run-dir program",
    "advise program Hurry.",
    "methods gepa",
    "demo",
    "doctor",
)
NESTED = (
    "usage",
    "limits",
    "history",
    "checks",
    "final",
    "scores",
)  # the others are keyed by a user's names


def signature(thing, only=None):
    with suppress(TypeError, ValueError):
        found = inspect.signature(thing)
        kept = [
            each.replace(annotation=each.empty)
            for name, each in found.parameters.items()
            if name != "self" and name[0] != "_" and (not only or name in only.split())
        ]
        return re.sub(r"<(?:\w+ |built-in \w+ )[^>]*>", "...", str(inspect.Signature(kept)))
    return ""


def python():
    things = {
        f"{module}.{name}": getattr(import_module(module), name)
        for module in MODULES
        for name in import_module(module).__all__
    }
    things |= {name: resolve_name(f"evograft.{home}:{name}") for name, home in HANDED_OUT.items()}
    for path, thing in things.items():
        name = path.rpartition(".")[2]
        yield path + ("" if name in NEVER_MADE else signature(thing, ARGUMENTS.get(name)))
        for member in MEMBERS.get(name, "").split():
            declared = [vars(each).get("__annotations__", ()) for each in thing.__mro__]
            is_field = any(member in names for names in declared)
            yield f"{path}.{member}{'' if is_field else signature(getattr(thing, member))}"


def names():
    for name in METHODS:
        settings = vars(get_method(name).settings())
        yield f"method {name}: " + " ".join(f"{key}={value!r}" for key, value in settings.items())
    for name, kind in _SCORERS.items():
        yield f"scorer {name}{signature(kind)}"
    for name, tool in vars(_McpTools).items():
        if not name.startswith("_"):
            yield f"mcp {name}{signature(tool)}"


def flags():
    for name, command in {"itself": app.app, **app.app.commands}.items():
        for each in command.params:
            spelling = " ".join(each.opts + each.secondary_opts)
            yield f"evograft {name} {spelling}: {each.type.name}{', repeatable' * each.multiple}"


def keys_of(found, path=""):
    if isinstance(found, list):
        yield from keys_of(next(iter(found), None), path)
    elif found:
        for key, value in found.items():
            yield path + key
            if key in NESTED:
                yield from keys_of(value, f"{path}{key}.")


def json_fields():
    def answer(prompt):
        return (
            programs.add_one(prompt) if "current program" in prompt else toy.answer(f"a {prompt}")
        )

    with (
        TemporaryDirectory() as folder,
        chdir(folder),
        ModelServer(answer) as server,
        patch.dict("os.environ", server.environment),
    ):
        as_file(toy.tasks())
        programs.project(start_py=programs.START, evaluator_py=programs.EVALUATOR)
        for line in COMMANDS:
            with (
                patch.object(sys, "argv", ["evograft", *line.split(), "--json"]),
                redirect_stdout(StringIO()) as printed,
                suppress(SystemExit),
            ):
                app.run()
            command = line.split()[0] + " --dry-run" * line.endswith("--dry-run")
            yield f"{command} --json: {' '.join(keys_of(json.loads(printed.getvalue())))}"


def surface():
    return [line.strip() for part in (python, names, flags, json_fields) for line in part()]


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
