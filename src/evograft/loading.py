"""`load_agent`: answers new inputs with a run's result."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from evograft.agents import LLMAgent
from evograft.agents.harness import Harness
from evograft.agents.llm import assumed_layout, default_prompt_role, with_fields
from evograft.agents.solvers import PROMPT, SolverWrapper, as_task, complete_chat
from evograft.agents.tool_agent import ToolAgent
from evograft.build.prompt_format import ROLE_KEY, SYNTAX_KEY
from evograft.core.artifact import ADAPTER_CONFIG, ADAPTER_WEIGHTS, INSTRUCTIONS_FILE, METHOD_KEY
from evograft.core.errors import InputError, unknown_name
from evograft.core.paths import user_path
from evograft.core.prompts import (
    PROMPT_ROLES,
    PromptFormat,
    PromptLayout,
    chat_role,
    chat_to_prompt,
)
from evograft.core.settings import parse_settings
from evograft.core.task import Task
from evograft.core.templates import SYNTAXES, UnfilledSlot
from evograft.dataloader import read_text
from evograft.dataloader.cells import get_cell, is_chat
from evograft.dataloader.columns import ColumnFinder
from evograft.dataloader.source import EditableFiles, SourceSnapshot, read_source
from evograft.dataloader.task_format import TaskFormat, find_source
from evograft.engine.result import AGENT_FILE, Result, read_run
from evograft.engine.resume import read_identity
from evograft.methods.registry import get_method
from evograft.models.open_weights import OpenWeightsModel, check_adapter
from evograft.storage.folder import JOURNAL


def load_agent(
    source: Result | str | os.PathLike[str],
    model: Any,
    *,
    prompt_role: str | None = None,
    template: str | None = None,
) -> Callable[..., str]:
    """Return a function from an input to its answer, which sends what `LLMAgent` sent in the run.

    `source` is a result, a run's folder, or the file or folder that either was written to. For an
    agent that had tools, `model` is a `ToolAgent` that has them too. The function takes the values
    of the prompt's other slots by name, as in `agent(text, today="2026-01-31")`, and raises
    `InputError` if one is missing. A text file does not say how it was sent, so give it the
    `prompt_role` and `template` that the run was given, if any.

    It also takes the columns that the run sent with each input, as in `agent(text, context=...)`,
    and a list of messages as the input.
    """
    if not callable(model):
        raise InputError(
            f"load_agent takes a model, such as openai_compatible(...), not {model!r:.60}."
        )
    if prompt_role not in (None, *PROMPT_ROLES):
        raise unknown_name("prompt role", prompt_role, PROMPT_ROLES)
    if template not in (None, *SYNTAXES):
        raise unknown_name("template syntax", template, SYNTAXES)
    found, adapter, measured = _read(source)
    if measured and measured.messages and measured.solver not in (None, type(model).__name__):
        raise InputError(
            f"This result was measured with the solver {measured.solver}, and a model alone would "
            f"answer differently. Load it with that: load_agent(source, {measured.solver}(model))."
        )
    if adapter:
        model = _with_adapter(model, adapter)
    if measured and measured.messages and not isinstance(model, ToolAgent):
        found = _measured_text(found, measured)
    elif not measured and isinstance(found, str) and (prompt := chat_to_prompt(found)):
        found, prompt_role = prompt, prompt_role or chat_role(found)
    elif not measured and (isinstance(source, Result) or (user_path(source) / JOURNAL).exists()):
        folder = source.run_dir if isinstance(source, Result) else user_path(source)
        recorded = read_identity(folder)
        prompt_role = prompt_role or recorded.get(ROLE_KEY, "user")
        template = template or recorded.get(SYNTAX_KEY, "plain")
    answer, prompts = _answerer(found, model), _prompts(found)
    role = prompt_role or default_prompt_role(getattr(model, "model", model))
    layout = measured or assumed_layout(prompts, role, template)

    def agent(task: str | Task | list[Any], /, **fields: Any) -> str:
        # A slot that is given the input itself gets its context and options too, as in the run.
        same = (name for name in layout.fields if fields.get(name) == task)
        slots = layout if measured else replace(layout, input_fields=(*same,))
        task = with_fields(_as_measured(task, fields, layout, bool(measured)), slots, fields)
        form = PromptFormat.read("\n\n".join(prompts), task, layout.role, layout.syntax)
        try:
            return answer(form.attach(task))
        except UnfilledSlot as error:
            raise InputError(
                f"The prompt cannot be filled: {error}. Pass each value by name, as in "
                "agent(text, name=...)."
            ) from None

    return agent


def _as_measured(task: Any, fields: Mapping[str, Any], layout: PromptLayout, known: bool) -> Task:
    """Join an input with its context, options and attachments, as the run's rows were joined."""
    form = TaskFormat.from_record(layout.task_format) if layout.task_format else None
    if isinstance(task, Task):
        if not known or not (source := find_source(task)) or source.format == form:
            return task
        cell = get_cell(source.row, source.format.prompt)
        form = form or TaskFormat(source.format.prompt)
        made = form.make_input(cell, {**source.row, **fields}, source.folder)
        return source.keep_additions(task, made)
    if isinstance(task, list) and is_chat(task):
        form = replace(form or TaskFormat("input"), is_chat=True)
    elif not (form and form.prompt in form.images):
        as_task(task)
    if not known and (row := {k: v for k, v in fields.items() if k not in layout.fields}):
        # A file does not name its run's columns, so they are inferred as they were in the run.
        name = "prompt" if "input" in row else "input"
        form = ColumnFinder([row | {name: task}]).infer_format(name, None)
    return form.make_input(task, fields, Path()) if form else as_task(task)


def _measured_text(found: str | Mapping[str, str], layout: PromptLayout) -> str:
    """Return the prompt. `LLMAgent` joined a folder or several parts, so read the chat."""
    if isinstance(found, str):
        return found
    if len(layout.messages) > 1:
        return str(chat_to_prompt(json.dumps(layout.messages)))
    return layout.messages[0]["content"]


def _prompts(found: str | Mapping[str, str]) -> list[str]:
    """Return the texts whose braces are slots. In an agent's other files, they may be code."""
    if isinstance(found, str):
        return [found]
    if isinstance(found, EditableFiles):
        return [*found.values()] if [*found] == [INSTRUCTIONS_FILE] else []
    return [found[PROMPT]] if PROMPT in found else [v for k, v in found.items() if k != METHOD_KEY]


def _answerer(found: str | Mapping[str, str], model: Any) -> Callable[[Task], str]:
    if isinstance(model, ToolAgent) or isinstance(found, EditableFiles):
        agent = model if isinstance(model, ToolAgent) else ToolAgent(model)
        if not isinstance(found, str | EditableFiles):
            raise InputError("This result is not a text or a folder. Load it with a plain model.")
        Harness(found).check()
        return partial(agent, harness=found)
    if isinstance(found, str) and isinstance(model, SolverWrapper):
        return partial(model, instructions=found)
    if isinstance(found, str):
        return lambda task: complete_chat(model, LLMAgent.messages(found, task)).strip()
    if METHOD_KEY not in found:
        raise InputError("This result has several parts. Give them to your own `run` function.")
    try:
        settings = dict(json.loads(found[METHOD_KEY]))
        method = get_method(settings.pop("name"))
    except (KeyError, TypeError, ValueError):
        method = None
    wrapper = None
    if method and method.wrapper:
        wrapper = method.wrapper(model, parse_settings(method.settings, settings))
    if not wrapper or wrapper.needs - found.keys() or {*map(type, found.values())} != {str}:
        raise InputError("That is not a result as evograft wrote it. Write it again.")
    return partial(wrapper, instructions=found)


def _with_adapter(model: Any, adapter: Path) -> Any:
    if isinstance(model, ToolAgent):
        return model.using(_with_adapter(model.model, adapter))
    if not isinstance(model, OpenWeightsModel):
        raise InputError("This result holds an adapter. Load it with the local_model it was for.")
    return model.with_adapter(check_adapter(adapter))


def _read(source: Any) -> tuple[str | Mapping[str, str], Path | None, PromptLayout | None]:
    """Read the instructions and, where they are known, the adapter and the layout."""
    if isinstance(source, Result):
        return source.rendered, source.adapter, source.layout
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Give a result, a run's folder or a file, not {source!r:.60}.")
    if not (path := user_path(source)).is_dir():
        return _in_file(path), None, None
    if not (path / JOURNAL).exists():
        adapter = path if (path / ADAPTER_CONFIG).exists() else None
        if adapter and (path / AGENT_FILE).exists():
            return _in_file(path / AGENT_FILE), adapter, None
        folder = read_source(path, (), [path / ADAPTER_CONFIG, path / ADAPTER_WEIGHTS])
        return folder.render(folder.texts), adapter, None
    if (result := (run := read_run(path)).result) is None or result.sandbox:
        raise InputError(f"{path} holds no finished run of a prompt. See `evograft status`.")
    texts = result.artifact.harness
    found = SourceSnapshot("", True, texts).render(texts) if run.is_folder else result.rendered
    return found, result.adapter, result.layout


def _in_file(path: Path) -> str | Mapping[str, str]:
    if not (text := read_text(path)).strip():
        raise InputError(f"{path} is empty. Write the result again.")
    if f'"{METHOD_KEY}"' not in text:
        return text
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Write the result again.") from None
    return found if isinstance(found, dict) else text
