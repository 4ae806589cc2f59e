"""One task, with an environment of its own and the tools that a harness adds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from evograft.agents.llm import filled
from evograft.agents.tools.calls import Call
from evograft.agents.tools.context.ruler import LONGEST_PIECE
from evograft.agents.tools.context.turns import Opening, from_user
from evograft.agents.tools.experience import experience_block, guided_chat
from evograft.agents.tools.harness import CODE, LIBRARY, Harness, tool_file
from evograft.agents.tools.loop import HISTORIES, Conversation, Unfinished
from evograft.agents.tools.workshop import Workshop
from evograft.core.errors import Crashed, RunStopped
from evograft.core.task import Score, Task
from evograft.core.tools import Tool, result_text
from evograft.core.trajectory import Trajectory
from evograft.environments.base import Environment, minding, tool_from
from evograft.executors.sandbox.guest import WORLD
from evograft.executors.sandbox.host import Offer, Returned, Service

_SKILLS = "You have these skills. When one fits the task, read it first with read_skill."
_INTERPRETERS = {"py": "python", "sh": "sh"}


class Episode:
    def __init__(
        self,
        task: Task,
        harness: Harness,
        environment: Environment,
        conversation: Conversation,
        workshop: Workshop,
    ) -> None:
        self.task, self.harness, self.environment = task, harness, environment
        self.conversation, self._workshop = conversation, workshop
        self.basics = by_name([*map(self._stepping, environment.tools()), *workshop.tools])

    @cached_property
    def tools(self) -> dict[str, Tool]:
        """What a model wrote never replaces what the user gave."""
        return by_name([*self._written(), *self._for_skills()]) | self.basics

    @cached_property
    def lessons(self) -> list[str]:
        return self._workshop.lessons(self.harness, self.task.prompt)

    def solve(self) -> str:
        with suppress(Unfinished):
            if CODE not in self.harness.files:
                return self.act(self.task.prompt)
            values = self.task.prompt, WORLD
            answer = self._call((CODE, "solve"), values, {}, self.offer(self.tools)).value
            return "" if answer is None else result_text(answer)
        return ""

    def act(self, prompt: str) -> str:
        if not self.tools:
            return self.conversation.chat(self._lone_chat(prompt)).text.strip()
        return self.conversation.work(*self._opening(prompt), self.tools, self.lessons)

    def briefing(self, prompt: str) -> tuple[str, str, dict[str, Tool]]:
        """The instructions, the task with its lessons and what can be seen, and the tools."""
        instructions, task = self._opening(prompt)
        return instructions, experience_block(self.lessons) + task, self.tools

    def check_room(self) -> None:
        """Raises `TooLarge` if the first request would."""
        talk, prompt = self.conversation, self.task.prompt
        if self.tools:
            talk.history(Opening(*self._opening(prompt), self.tools, talk.speaker.native)).close()
        else:
            self._lone_chat(prompt)

    def seen(self) -> str:
        with minding("observe"):
            return str(self.environment.observe())

    def trajectory(self, answer: str, scored: bool = True) -> Trajectory:
        with minding("evaluate"):
            given = self.environment.evaluate(self.task, answer) if scored else None
            score = given if given is None or isinstance(given, Score) else Score(float(given))
        if score and not 0 <= score.reward <= 1:
            raise RunStopped(f"The environment's `evaluate` gave {score.reward}, not 0 to 1.")
        talk = self.conversation
        return Trajectory(answer, tuple(talk.actions), score, talk.rounds)

    def run_function(self, name: str, arguments: Mapping[str, Any]) -> Returned:
        """One of the library's. It has the environment's tools, and no model."""
        offer = Offer({"call": partial(self._use, self.basics)})
        return self._call((LIBRARY, name), [WORLD], arguments, offer)

    def offer(self, tools: Mapping[str, Tool]) -> Offer:
        services: dict[str, Service] = {
            "ask": self._ask,
            "act": self._act,
            "call": partial(self._use, tools),
        }
        return Offer(services, self.harness.instructions, [each.spec for each in tools.values()])

    def run_skill_script(self, name: str, file: str, arguments: Sequence[str] = ()) -> str:
        """Run a Python or shell script of a skill, and see what it prints."""
        files, interpreter = self.harness.skill_files(name), _INTERPRETERS.get(file[-2:])
        if file not in files or not interpreter:
            raise ValueError(f"Name a .py or .sh file among: {', '.join(files)}.")
        return self._workshop.host.script(files, [interpreter, f"./{file}", *arguments])

    def _opening(self, prompt: str) -> tuple[str, str]:
        harness, window = self.harness, self.conversation.window
        skills = f"{_SKILLS}\n{harness.skill_index()}" if harness.skills else ""
        own = filled(harness.instructions, Task(prompt, fields=self.task.fields)).strip()
        guidance = HISTORIES[window.template].guidance if self.tools else ""
        instructions = "\n\n".join(filter(None, [own, skills, guidance])).strip()
        seen = self.seen()
        if window.tokens:
            seen = self.conversation.ruler.cut(seen, min(window.tokens // 4, LONGEST_PIECE))
        return instructions, f"{prompt}\n\n{seen}".strip()

    def _lone_chat(self, prompt: str) -> list[dict[str, str]]:
        """The one request of an agent with no tools, with as many lessons as fit."""
        task, ruler = Task(prompt, fields=self.task.fields), self.conversation.ruler
        for number in range(len(self.lessons), -1, -1):
            block = experience_block(self.lessons[:number])
            if ruler.fits(chat := guided_chat(self.harness.instructions, task, block)):
                break
        ruler.require(chat)
        return chat

    def _stepping(self, tool: Tool) -> Tool:
        return replace(tool, use=partial(self.environment.step, tool.name))

    def _for_skills(self) -> Iterable[Tool]:
        harness = self.harness
        if harness.skills:
            yield tool_from(harness.read_skill)
        if any(f.endswith((".py", ".sh")) for s in harness.skills for f in harness.skill_files(s)):
            yield tool_from(self.run_skill_script)

    def _written(self) -> Iterable[Tool]:
        harness = self.harness
        for each in self._workshop.recall(harness, self.task.prompt):
            skip = each.name not in harness.tools
            use = partial(self._function if skip else self._tool, each.name)
            yield Tool(each.name, each.about, each.schema(skip), use)

    def _function(self, name: str, arguments: Mapping[str, Any]) -> str:
        value = self.run_function(name, arguments).value
        return f"{result_text(value)}\n{self.seen()}".strip()

    def _tool(self, name: str, arguments: Mapping[str, Any]) -> Any:
        return self._call((tool_file(name), name), (), arguments, Offer()).value

    def _call(
        self, place: tuple[str, str], values: Sequence[Any], named: Mapping[str, Any], offer: Offer
    ) -> Returned:
        return self._workshop.host.call(self.harness.files, place, values, named, offer)

    def _ask(self, prompt: str, temperature: float | None) -> tuple[bool, str]:
        if temperature is not None and not 0 <= temperature <= 2:
            raise Crashed("It asked for a temperature outside 0 to 2.")
        self.conversation.ruler.require(messages := [from_user(prompt)])
        return False, self.conversation.chat(messages, temperature=temperature).text

    def _act(self, prompt: str) -> tuple[bool, str]:
        return False, self.act(prompt)

    def _use(
        self, tools: Mapping[str, Tool], name: str, values: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[bool, str]:
        try:
            call = Call(name, tools[name].named(values, named) if name in tools else {})
        except ValueError as error:
            call = Call(name, {}, str(error))
        action = self.conversation.use(tools, call)
        return action.failed, action.result


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    return {each.name: each for each in tools}
