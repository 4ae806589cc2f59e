"""`LLMAgent`, which makes one request for each task, and the layout of that request."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from evograft.core.artifact import METHOD_KEY
from evograft.core.attachments import image_urls, message_text
from evograft.core.chat import Message
from evograft.core.errors import InputError, unknown_name
from evograft.core.prompts import (
    PromptFormat,
    PromptLayout,
    find_input_columns,
    find_placeholders,
    holds_text,
    split_examples,
    split_last_turn,
)
from evograft.core.task import SYSTEM_ROLES, Output, Task
from evograft.core.templates import PLACEHOLDER, Template, is_notation, split_path
from evograft.core.text import one_line
from evograft.core.workspace import OutputFiles
from evograft.models import Model
from evograft.models.hosted import HostedModel
from evograft.models.open_weights import OpenWeightsModel
from evograft.models.providers.coding_agents import CodingAgent
from evograft.operators.reflect import reflector
from evograft.strategies.tree import INSTRUCTION_FILES, FolderVersion

MIN_AGENT_REQUESTS = 12  # that a cap on cost must cover, with nothing cached
WORK_AS = (*INSTRUCTION_FILES, "prompt")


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
        if type(self).messages is LLMAgent.messages:  # an agent's own knows its model's role
            vars(self)["messages"] = partial(self.messages, prompt_role=default_prompt_role(model))

    def run(self, rendered: str | Mapping[str, str], task: Task) -> str:
        """Return the model's answer to `task`, given `rendered` as its instructions."""
        if not (isinstance(self.model, CodingAgent) and self.works_in_a_folder(rendered)):
            return self.model.answer(self.request_messages(rendered, task)).strip()
        tree, chat = self._lay_out(rendered, task)
        stage = partial(tree.make_workspace, task=task, agent=self.model.program)
        reply = self.model.in_workspace(stage).chat(chat)
        state = reply.provider_state or {}
        files = OutputFiles.from_record(state.get("files", {}))
        return Output(reply.text.strip(), trace=state.get("trace"), files=files)

    def request_messages(self, rendered: str | Mapping[str, str], task: Task) -> list[Message]:
        """Return the chat that `run` sends for a task."""
        if self.works_in_a_folder(rendered):
            return self._lay_out(rendered, task)[1]
        return self.messages(rendered, task)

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
    def messages(
        rendered: str | Mapping[str, str], task: Task, prompt_role: str = "system"
    ) -> list[Message]:
        """Return the chat that is sent for a task, with its slots filled in.

        The instructions are the system prompt, each worked example is a pair of turns, and the
        task is the last turn. If a slot places the input, the whole text is that turn instead.

        Args:
            prompt_role: With `user`, the instructions open the first turn, and each input stands
                between `Input:` and `Output:`. Small models follow that far better. An agent's
                own `messages` defaults to its model's role, and in a run the run's role applies.
        """
        text = as_template(rendered)
        form = PromptFormat.read(text, task, prompt_role)
        return _lay_out_chat(text, task, form, partial(form.fill, task=task))


def default_prompt_role(model: object) -> str:
    """Return `system` for a hosted model. Others are small, or take only one text.

    An open model has one role wherever it runs, since its adapter was trained with that.
    """
    is_hosted = isinstance(model, HostedModel) and not isinstance(model, OpenWeightsModel)
    return "system" if is_hosted else "user"


def _lay_out_chat(
    text: str, task: Task, form: PromptFormat, fill: Callable[[str], str]
) -> list[Message]:
    body, turn = (text, None) if form.template.syntax == "plain" else split_last_turn(text)
    instructions, examples = split_examples(body)
    if any(form.template.has_tags(part) for example in examples for part in example):
        instructions, examples = body, []  # the template itself writes its examples
    if turn is None and form.places_input(instructions, task):
        return task.to_messages(fill(text))
    last = None if turn is None else fill(turn)
    if turn is not None and not form.places_input(f"{instructions}\n{turn}", task):
        last = f"{last}\n\n{task.question}"
    if task.messages or turn is not None or form.role == "system":
        chat = task.to_messages(last, system=fill(instructions))
        first = next(n for n, each in enumerate(chat) if each["role"] not in SYSTEM_ROLES)
        return [*chat[:first], *_as_turns(examples), *chat[first:]]
    questions = [prompt for prompt, _ in examples] + [task.prompt]
    questions = [f"Input: {each}\nOutput:" for each in questions]
    if instructions:
        questions[0] = f"{fill(instructions)}\n\n{questions[0]}"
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
    agent: Any, solver: Any, tasks: Sequence[Task], form: PromptFormat, rendered: Any
) -> PromptLayout | None:
    """Return how `agent` sends `rendered` to its model, or None if the user's own code does that.

    The layout holds messages only if one chat, with its slots unfilled, stands for every request.
    """
    if not hasattr(agent, "model") or not isinstance(rendered, str | Mapping):
        return None
    texts = [rendered] if isinstance(rendered, str) else [*map(str, rendered.values())]
    columns = {name for task in tasks for name in task.fields} - {"input"}
    slots = {name for text in texts for name in find_placeholders(split_examples(text)[0])}
    slots |= {*form.template.find_columns(columns).values()}
    fields = tuple(sorted(slots & columns))
    inputs = tuple(sorted(find_input_columns(tasks).intersection(fields))) if fields else ()
    layout = PromptLayout(
        (), fields, inputs, solver and type(solver).__name__, form.role, form.template.syntax
    )
    is_llm_agent = getattr(type(agent), "run", None) is LLMAgent.run
    in_a_folder = is_llm_agent and agent.works_in_a_folder(rendered)
    names_its_method = not isinstance(rendered, str) and METHOD_KEY in rendered
    if not is_llm_agent or in_a_folder or names_its_method or any(t.messages for t in tasks):
        return layout
    first = tasks[0] if tasks else Task()
    row = {k: "{input}" if holds_text(v, first.prompt) else v for k, v in first.fields.items()}
    is_placed = form.places_input(split_examples(text := as_template(rendered))[0], first)
    blank = Task("{input}", fields=row)
    if is_placed and split_last_turn(text)[1] is None:
        return replace(layout, messages=tuple(blank.to_messages(text)))
    return replace(layout, messages=tuple(_lay_out_chat(text, blank, form, str)))


def assumed_layout(texts: Iterable[str], role: str, syntax: str | None) -> PromptLayout:
    """Guess the layout of a prompt file, which does not name its run's columns, from its slots."""
    text = "\n\n".join(split_examples(each)[0] for each in texts)
    names = {
        found[1] or found[2]
        for found in PLACEHOLDER.finditer(text)
        if not is_notation(text, found.start())
    }
    template = Template.read(text, syntax)
    if template.syntax != "plain":  # leave out a loop's variables, and other optional ones
        needed = {path for path, is_needed in template.variables.items() if is_needed}
        names = {n for n in names if n in template.list_slots() or split_path(n) in needed}
    return PromptLayout(fields=tuple(sorted(names - {"input"})), role=role, syntax=template.syntax)


def with_fields(task: Task, layout: PromptLayout, given: Mapping[str, Any]) -> Task:
    """Return the task with the `given` fields, or raise an error that names the missing ones."""
    fields = {**task.fields, **given, **dict.fromkeys(layout.input_fields, task.prompt)}
    known = {split_path(name) for name in fields} if layout.syntax != "plain" else ()
    if missing := [n for n in layout.fields if n not in fields and split_path(n) not in known]:
        slots = ", ".join(f"{{{name}}}" for name in missing)
        example = ", ".join(f"{name}=..." for name in missing)
        raise InputError(
            f"The prompt has no value for {slots}. Pass each by name, as in "
            f"agent(text, {example}). If one is plain text and no column, load the run's folder "
            "instead of the file."
        )
    return replace(task, fields=fields)
