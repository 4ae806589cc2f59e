"""Adds the descriptions of an agent's tools to the folder that a run evolves."""

from __future__ import annotations

from collections.abc import Sequence

from evograft.agents.harness import Harness
from evograft.agents.tool_agent import ToolAgent
from evograft.core.errors import InputError
from evograft.core.task import Task
from evograft.core.tool_descriptions import format_descriptions, list_descriptions

MAX_SAMPLED, PATIENCE = 200, 8  # tasks: in all, and in a row that show no new tool


def collect_descriptions(agent: ToolAgent, unsealed: Sequence[Task], is_inherited: bool) -> str:
    """Return the file of descriptions. One that varies with the task is left to the environment.

    The tools may differ by task, so only those of unsealed tasks are listed.
    """
    if is_inherited:
        raise InputError(
            "The run in --from evolved no descriptions. To add them, `evograft apply` it, and give "
            "that as --start."
        )
    texts: dict[str, str] = {}
    varying, idle = set(), 0
    with agent:
        for task in unsealed[:MAX_SAMPLED] or [Task("")]:
            known = len(texts)
            with agent.episode(task, Harness("")) as episode:
                for tool in episode.base_tools.values():
                    for key, text in list_descriptions(tool).items():
                        if texts.setdefault(key, text) != text:
                            varying.add(key)
            if (idle := (idle + 1) * (len(texts) == known)) == PATIENCE:
                break
    if not texts.keys() - varying:
        raise InputError(
            "The agent has no tool whose description could evolve. Add --env or --mcp."
        )
    return format_descriptions({key: text for key, text in texts.items() if key not in varying})
