"""Puts a run's result to use, with no run."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from evograft.agents import LLMAgent
from evograft.agents.tools.agent import ToolAgent
from evograft.agents.tools.harness import Harness
from evograft.agents.wrappers import as_task, chat_with
from evograft.core.artifact import ADAPTER_CONFIG, ADAPTER_WEIGHTS, RECIPE
from evograft.core.errors import InputError
from evograft.core.settings import settings_of
from evograft.core.task import Task
from evograft.dataloader import read_text
from evograft.dataloader.source import Files, Source, read_source
from evograft.engine.result import PARTS, Result
from evograft.engine.stored import read_run
from evograft.ledger.folder import JOURNAL
from evograft.methods.registry import method_named
from evograft.models.local import LocalModel
from evograft.models.local.adapters import adapter_at


def load_agent(source: Result | str | os.PathLike[str], model: Any) -> Callable[[str | Task], str]:
    """A function from an input to its answer, which uses `model` as `LLMAgent` does in a run.

    `source` is a result, a run's folder, or the file or folder that either was written to. For an
    agent that had tools, `model` is a `ToolAgent` that has them too.
    """
    if not callable(model):
        raise InputError(
            f"load_agent takes a model, such as openai_compatible(...), not {model!r:.60}."
        )
    found, adapter = (
        (source.rendered, source.adapter) if isinstance(source, Result) else _read(source)
    )
    if adapter:
        model = _with_adapter(model, adapter)
    if isinstance(model, ToolAgent) or isinstance(found, Files):
        agent = model if isinstance(model, ToolAgent) else ToolAgent(model)
        if not isinstance(found, str | Files):
            raise InputError("This result is not a text or a folder. Load it with a plain model.")
        Harness(found).check()
        return partial(agent, harness=found)
    if isinstance(found, str):
        return lambda task: chat_with(model, LLMAgent.messages(found, as_task(task))).strip()
    if RECIPE not in found:
        raise InputError("This result has several parts. Give them to your own `run` function.")
    try:
        settings = dict(json.loads(found[RECIPE]))
        method = method_named(settings.pop("name"))
    except (KeyError, TypeError, ValueError):
        method = None
    wrapper = (
        method and method.wrapper and method.wrapper(model, settings_of(method.settings, settings))
    )
    if not wrapper or wrapper.needs - found.keys() or {*map(type, found.values())} != {str}:
        raise InputError("That is not a result as evograft wrote it. Write it again.")
    return partial(wrapper, instructions=found)


def _with_adapter(model: Any, adapter: Path) -> Any:
    if isinstance(model, ToolAgent):
        return model.using(_with_adapter(model.model, adapter))
    if not isinstance(model, LocalModel):
        raise InputError("This result holds an adapter. Load it with the local_model it was for.")
    return model.steered(adapter_at(adapter))


def _read(source: Any) -> tuple[str | Mapping[str, str], Path | None]:
    """The instructions, and the adapter if there is one."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Give a result, a run's folder or a file, not {source!r:.60}.")
    if not (path := Path(source).expanduser()).is_dir():
        return _in_file(path), None
    if not (path / JOURNAL).exists():
        adapter = path if (path / ADAPTER_CONFIG).exists() else None
        if adapter and (path / PARTS).exists():
            return _in_file(path / PARTS), adapter
        folder = read_source(path, (), [path / ADAPTER_CONFIG, path / ADAPTER_WEIGHTS])
        return folder.render(folder.texts), adapter
    if (result := (run := read_run(path)).result) is None or result.sandbox:
        raise InputError(f"{path} holds no finished run of a prompt. See `evograft status`.")
    texts = result.artifact.harness
    return Source("", True, texts).render(
        texts
    ) if run.is_folder else result.rendered, result.adapter


def _in_file(path: Path) -> str | Mapping[str, str]:
    if not (text := read_text(path)).strip():
        raise InputError(f"{path} is empty. Write the result again.")
    if f'"{RECIPE}"' not in text:
        return text
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Write the result again.") from None
    return found if isinstance(found, dict) else text
