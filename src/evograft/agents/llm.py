"""`LLMAgent`, which makes one request for each task, and the layout of that request."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from unicodedata import normalize

from evograft.core.artifact import METHOD_KEY
from evograft.core.attachments import image_urls, message_text
from evograft.core.chat import Message
from evograft.core.errors import InputError, unknown_name
from evograft.core.prompts import (
    PLACEHOLDER,
    PromptLayout,
    find_input_columns,
    find_placeholders,
    get_fillable_fields,
    split_examples,
)
from evograft.core.task import SYSTEM_ROLES, Output, Task
from evograft.core.text import one_line
from evograft.core.workspace import OutputFiles
from evograft.models import Model
from evograft.models.providers.coding_agents import CodingAgent
from evograft.operators.reflect import reflector
from evograft.strategies.tree import INSTRUCTION_FILES, FolderVersion

MIN_AGENT_REQUESTS = 12  # that a cap on cost must cover, with nothing cached
WORK_AS = (*INSTRUCTION_FILES, "prompt")
# What stands before braces that are notation and not a slot, as in \boxed{x} or ${HOME}.
_NOTATION = re.compile(r"(\\[A-Za-z]+|[\^$])\Z")


class LLMAgent:
    """An agent that answers each task with one request, and supplies `run` and `propose`.

    Args:
        model: Answers the tasks. It also proposes the edits, unless `propose` is given.
        propose: Proposes the edits, as `reflector(another_model)` does.
        work_as: Has a coding agent work with its tools on a start that is one text, as it does on a
            folder. It loads the text as the file `AGENTS.md`, `CLAUDE.md` or `SKILL.md`. With
            `prompt`, it is sent the text together with each task.

    Example:
        evolve(tasks, scorer("exact"), agent=LLMAgent(openai_compatible("gpt-6.1-terra")))
    """

    def __init__(
        self, model: Model, *, propose: Callable[..., Any] | None = None, work_as: str | None = None
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(
                f"LLMAgent takes a model, such as openai_compatible(...), not {model!r:.60}. "
                "For a function of your own, pass run= and propose= to evolve."
            )
        if work_as not in (None, *WORK_AS):
            raise unknown_name("work_as", work_as, WORK_AS)
        if work_as and not isinstance(model, CodingAgent):
            raise InputError(f"work_as is for a coding agent, and {model.name} is not one.")
        self.model, self._work_as = model, work_as
        self.propose = propose or reflector(model)

    def run(self, rendered: str | Mapping[str, str], task: Task) -> str:
        """Return the model's answer to `task`, given `rendered` as its instructions."""
        if not (isinstance(self.model, CodingAgent) and self.works_in_a_folder(rendered)):
            return self.model.answer(self.messages(rendered, task)).strip()
        tree, chat = self._lay_out(rendered, task)
        stage = partial(tree.make_workspace, task=task, agent=self.model.program)
        reply = self.model.in_workspace(stage).chat(chat)
        state = reply.provider_state or {}
        files = OutputFiles.from_record(state.get("files", {}))
        return Output(reply.text.strip(), trace=state.get("trace"), files=files)

    def works_in_a_folder(self, rendered: object) -> bool:
        """Return whether the model is a coding agent that is given its tools and a copy."""
        is_folder = isinstance(rendered, FolderVersion)
        return isinstance(self.model, CodingAgent) and bool(is_folder or self._work_as)

    def first_text(self, rendered: str | Mapping[str, str], task: Task) -> str:
        """Return what a coding agent's first request for a task holds of ours, for an estimate."""
        tree, chat = self._lay_out(rendered, task)
        texts = tree.with_frozen()
        loaded = [name for name in texts if name in INSTRUCTION_FILES]
        loaded = loaded or [name for name in tree if name.endswith(".md")]
        return "\n\n".join([*map(texts.__getitem__, loaded), *map(message_text, chat)])

    def _lay_out(
        self, rendered: str | Mapping[str, str], task: Task
    ) -> tuple[FolderVersion, list[Message]]:
        """Return the folder that a coding agent works in, and the chat that it is sent."""
        task = replace(task, files=())  # they are in the folder, so the chat need not repeat them
        if isinstance(rendered, FolderVersion):
            return rendered, task.to_messages()
        if self._work_as in INSTRUCTION_FILES:
            texts = {self._work_as: as_template(rendered)}
            return FolderVersion.from_texts(texts), task.to_messages()
        return FolderVersion.from_texts({}), self.messages(rendered, task)

    @staticmethod
    def messages(rendered: str | Mapping[str, str], task: Task) -> list[Message]:
        """Return the chat that is sent for a task, with `{input}` and `{column}` filled in.

        If a slot places the input, the whole text becomes the user's last turn. Otherwise each
        worked example becomes a pair of turns before the task's, and the instructions open the
        first turn. Small models follow that far better than examples inside one message, or
        instructions in a system prompt. A task that is a chat keeps its own turns, and gets the
        instructions as the system prompt, as a chat app would send them.
        """
        text = as_template(rendered)
        instructions, examples = split_examples(text)
        values = _slot_values(task)
        placed = find_placeholders(instructions) & values.keys()
        if any(repeats_question(values[name], task) for name in placed):
            return task.to_messages(fill_slots(text, task))
        if task.messages:
            chat = task.to_messages(system=fill_slots(instructions, task))
            first = next(n for n, each in enumerate(chat) if each["role"] not in SYSTEM_ROLES)
            return [*chat[:first], *_as_turns(examples), *chat[first:]]
        questions = [prompt for prompt, _ in examples] + [task.prompt]
        questions = [f"Input: {each}\nOutput:" for each in questions]
        if instructions:
            questions[0] = f"{fill_slots(instructions, task)}\n\n{questions[0]}"
        solved = zip(questions[:-1], (answer for _, answer in examples), strict=True)
        return [*_as_turns(solved), *task.to_messages(questions[-1])]


def _as_turns(examples: Iterable[tuple[str, str]]) -> list[Message]:
    return [
        {"role": role, "content": text}
        for example in examples
        for role, text in zip(("user", "assistant"), example, strict=True)
    ]


def as_template(rendered: str | Mapping[str, str]) -> str:
    """Join several parts, or the files of a folder, into the one text whose slots are filled."""
    if isinstance(rendered, FolderVersion):
        rendered = {name: f"# {name}\n{text}" for name, text in rendered.items()}
    return rendered if isinstance(rendered, str) else "\n\n".join(rendered.values())


def fill_slots(text: str, task: Task) -> str:
    """Replace `{input}` and each `{column}` with the task's value, and leave other braces alone."""
    values = _slot_values(task)
    return PLACEHOLDER.sub(lambda found: values.get(found[1] or found[2], found[0]), text)


def _slot_values(task: Task) -> dict[str, str]:
    values = {**get_fillable_fields(task), "input": task.question}
    return {name: str(value) for name, value in values.items()}


def repeats_question(value: str, task: Task) -> bool:
    """Whether a column holds the task's input, which is that column's text, normalised."""
    return normalize("NFC", value) == normalize("NFC", task.question)


def check_attachments(agent: Any, tasks: Sequence[Task], rendered: object = None) -> None:
    """Refuse images and files that the agent's model cannot take, before anything is spent."""
    model = getattr(agent, "model", None)
    # A user's own `run` may read a file of any kind.
    is_ours = getattr(getattr(agent, "run", None), "__module__", "").startswith("evograft.agents.")
    if is_ours and not (isinstance(agent, LLMAgent) and agent.works_in_a_folder(rendered)):
        for file in dict.fromkeys(file for task in tasks for file in task.files):
            file.as_text_block()
    if isinstance(model, Model) and not model.reads_images:
        for task in tasks:
            if task.images or image_urls(task.messages):
                raise InputError(
                    f"The task {one_line(task.prompt)!r} has an image, and {model.name} cannot "
                    "take images. Use a model that can, through openai_compatible or claude."
                )


def check_cost_cap(agent: Any, rendered: object, max_cost: float | None) -> None:
    """Refuse a cap that one request of a coding agent could pass, since none can be cut short."""
    if max_cost is None or not isinstance(model := getattr(agent, "model", None), CodingAgent):
        return
    in_folder = isinstance(agent, LLMAgent) and agent.works_in_a_folder(rendered)
    each = model.cost(model.task_tokens if in_folder else model.plain_tokens, 0) or 0
    if max_cost < MIN_AGENT_REQUESTS * each:
        raise InputError(
            f"max_cost={max_cost:g} is too small to buy a result: one request of {model.name} "
            f"can cost ${each:.3f} or more. Raise it, or name a cheaper model, as in "
            f"{model.spec}:MODEL."
        )


def measured_layout(
    agent: Any, solver: Any, tasks: Sequence[Task], rendered: Any
) -> PromptLayout | None:
    """Return how `agent` sends `rendered` to its model, or None if the user's own code does that.

    The layout holds messages only if one chat, with its slots unfilled, stands for every request.
    """
    if not hasattr(agent, "model") or not isinstance(rendered, str | Mapping):
        return None
    texts = [rendered] if isinstance(rendered, str) else [*map(str, rendered.values())]
    columns = {name for task in tasks for name in task.fields} - {"input"}
    slots = {name for text in texts for name in find_placeholders(split_examples(text)[0])}
    fields = tuple(sorted(slots & columns))
    inputs = tuple(sorted(find_input_columns(tasks).intersection(fields))) if fields else ()
    layout = PromptLayout((), fields, inputs, solver and type(solver).__name__)
    is_llm_agent = getattr(type(agent), "run", None) is LLMAgent.run
    in_a_folder = is_llm_agent and agent.works_in_a_folder(rendered)
    names_its_method = not isinstance(rendered, str) and METHOD_KEY in rendered
    if not is_llm_agent or in_a_folder or names_its_method or any(t.messages for t in tasks):
        return layout
    slot = f"{{{inputs[0] if inputs else 'input'}}}"
    chat = agent.messages(rendered, Task(slot, fields=dict.fromkeys(inputs, slot)))
    return replace(layout, messages=tuple(chat))


def assumed_layout(texts: Iterable[str]) -> PromptLayout:
    """Guess the layout of a prompt file, which does not name its run's columns, from its slots."""
    names: set[str] = set()
    for text in texts:
        notation_ends = -1
        for found in PLACEHOLDER.finditer(split_examples(text)[0]):
            before = found.string[max(0, found.start() - 40) : found.start()]
            if _NOTATION.search(before) or found.start() == notation_ends:
                notation_ends = found.end()
            else:
                names.add(found[1] or found[2])
    return PromptLayout(fields=tuple(sorted(names - {"input"})))


def with_fields(task: Task, layout: PromptLayout, given: Mapping[str, Any]) -> Task:
    """Return the task with the `given` fields, or raise an error that names the missing ones."""
    fields = {**task.fields, **given, **dict.fromkeys(layout.input_fields, task.prompt)}
    if missing := [name for name in layout.fields if name not in fields]:
        slots = ", ".join(f"{{{name}}}" for name in missing)
        example = ", ".join(f"{name}=..." for name in missing)
        raise InputError(
            f"The prompt has no value for {slots}. Pass each by name, as in "
            f"agent(text, {example}). If one is plain text and no column, load the run's folder "
            "instead of the file."
        )
    return replace(task, fields=fields)
