"""Edits and validates an agent's own code, for ADAS, AFlow, DGM, SICA and Gödel Agent."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from evograft.agents.harness import CODE, parse_functions, parse_statements
from evograft.agents.tool_loop import EpisodeLimitReached
from evograft.core.artifact import Artifact, Diff
from evograft.core.chat import Tool, format_tool_result
from evograft.core.errors import Crashed, InputError, Rejected
from evograft.core.parsing import (
    XmlTag,
    find_fences,
    find_tags,
    find_unclosed_tag,
    read_file_name,
    remove_tags,
    split_reasoning,
    strip_fence,
    unescape_xml,
)
from evograft.core.task import Rollout
from evograft.core.text import one_line, tag_block, truncate
from evograft.methods.agents.routine import AgentRoutine, JobContext, JobResult, diff_files, job
from evograft.methods.routine import Proposal, collect_scores, mean_score
from evograft.methods.seeds import seed
from evograft.operators.ask import REFLECTOR_ROLE, is_empty_answer, repair_request, unreadable_error
from evograft.operators.leakage import reject_copied_answers
from evograft.sandbox.guest import WORLD
from evograft.sandbox.host import HostServices, Service

_WORLD = """\
The agent is `solve(task, world)` in agent.py, which returns the answer to a task as text. It runs \
in a sandbox. A task that takes more than {steps} model calls fails.
- world.ask(prompt, temperature=None): the model's reply to that prompt alone, with no \
instructions and no tools.
- world.act(prompt): the model's answer under the user's instructions, whose text is \
world.instructions. It makes one call, and one more for each round of tool use."""
_TOOLS = (
    "- world.call(name, **arguments) calls one of these tools, and returns its result as text. "
    "What they change lasts for the whole task. world.tools has their JSON schemas."
)

DEPARTURES = (
    "It stops once a version fails no validation task.",
    "With a small budget it validates on fewer tasks.",
    "Code that writes down a validation task with its answer is refused.",
)
IMPROVER = "improve.py"
SMOKE_TEST_TASKS = 2
TOOLS_CHARS, COMMENT_CHARS = 40_000, 2_000
_PROBE = "Add a comment to agent.py that says what it does."

# The tags that each seed's request asks for, by the last words of that request. The first tag
# writes a file.
_TAGS_BY_REQUEST = {
    '<file name="NAME"> and a line </file>.': ("file",),
    "<evaluate/> scores you on the validation tasks.": ("patch", "read", "run", "evaluate"),
}
_EMPTY_TAGS = ("read", "evaluate")


@dataclass
class AgentVersion:
    """A version of the agent's code, with its validation rewards."""

    proposal: Proposal
    scores: dict[int, float]
    failures: str = ""  # a few failed cases, formatted for a prompt
    note: str = ""
    children: int = 0
    is_broken: bool = False  # it cannot edit, so it has no more children

    @property
    def score(self) -> float:
        return mean_score(self.scores)

    @property
    def artifact(self) -> Artifact:
        return self.proposal.artifact


@dataclass
class VersionArchive:
    """The state of a method that keeps every version."""

    versions: list[AgentVersion] = field(default_factory=list)


class VersionValidator:
    """Runs versions of an agent on a routine's validation tasks. `root` is the first version."""

    shown_failures, failure_chars = 3, 8_000

    def __init__(self, routine: AgentRoutine[Any], root: Artifact) -> None:
        self._routine, self.root = routine, Proposal(root)
        routine.baseline_artifact = root

    async def validate_root(self, count: int | None = None) -> AgentVersion:
        """Set `count` validation tasks aside, and run `root` on them.

        The seeds do not change what the start does, so the start gets this score as the result.
        """
        routine = self._routine
        routine.set_aside(count)
        version = self.version(self.root, await routine.run(self.root.artifact, routine.validation))
        routine.status.score = version.score
        return version

    def end_if_solved(self) -> bool:
        """End the search if the result fails no validation task, since nothing could replace it."""
        if is_solved := self._routine.status.score == 1:
            self._routine.end("solved")
        return is_solved

    async def run(self, artifact: Artifact, tasks: Sequence[int]) -> list[Rollout]:
        """Run code on tasks. Raise `Rejected` if it fails on the first two, to save the rest."""
        first = await self._routine.run(artifact, tasks[:SMOKE_TEST_TASKS])
        if first and all(each.status == "failed" for each in first):
            raise Rejected("crashed", first[0].error)
        return [*first, *await self._routine.run(artifact, tasks[SMOKE_TEST_TASKS:])]

    async def validate(self, proposal: Proposal, note: str = "") -> AgentVersion:
        """Validate and admit a proposal. One that crashes is rejected, and its version scores 0."""
        routine = self._routine
        try:
            rollouts = await self.run(proposal.artifact, routine.validation)
        except Rejected as error:
            routine.reject(proposal, one_line(error.detail, 300), error.reason)
            zeros = dict.fromkeys(routine.validation, 0.0)
            return AgentVersion(proposal, zeros, error.detail, note)
        routine.admit(proposal, collect_scores(rollouts))
        return self.version(proposal, rollouts, note)

    def version(
        self, proposal: Proposal, rollouts: Sequence[Rollout], note: str = ""
    ) -> AgentVersion:
        """Summarise a proposal's rollouts, with a random few of the failures."""
        failed = [each for each in rollouts if each.reward < 1]
        shown = self._routine.random.sample(failed, min(self.shown_failures, len(failed)))
        failures = truncate(self._routine.cases(shown), self.failure_chars)
        return AgentVersion(proposal, collect_scores(rollouts), failures, note)


class CodeEditor(VersionValidator):
    """Edits and validates versions of agent.py for an `AgentRoutine`. Create it in `setup`.

    `root` is the start, plus any file of `seeds` that the start lacks, and a default agent.py.
    With `self_editing`, a default improve.py is added too, and `improve` and `self_edit` work.

        def setup(self):
            self.code = CodeEditor(self, self_editing=True)
    """

    def __init__(
        self,
        routine: AgentRoutine[Any],
        seeds: Mapping[str, str] | None = None,
        self_editing: bool = False,
    ) -> None:
        start = routine.start.artifact
        given = routine.files(start)
        if CODE in given and CODE not in start:
            raise InputError(f"{routine.problem.method} edits {CODE}, so it cannot be frozen.")
        defaults = {CODE: seed(CODE)}
        if self_editing:
            defaults[IMPROVER] = seed(IMPROVER)
            routine.jobs = (*routine.jobs, improve)
        added = {f: text for f, text in {**defaults, **(seeds or {})}.items() if f not in given}
        super().__init__(routine, start.apply(Diff(added)))
        self.interface = _WORLD.format(steps=routine.agent.max_steps)  # describes it to a model

    async def describe(self) -> str:
        """Return `interface`, followed by the agent's tools."""
        if not self._routine.agent.has_tools:
            return f"{self.interface}\nThe user gave it no tools."
        tools = re.sub(r"(?m)^env\.", "", (await self._routine.observe(self.root.artifact, 0)).text)
        return f"{self.interface}\n{_TOOLS}\n{tag_block('tools', tools, TOOLS_CHARS)}"

    def edit(self, parent: Artifact, changes: Mapping[str, str | None]) -> Artifact:
        """Apply changes to Python files.

        Raise `Rejected` if one does not parse, `solve` is gone, or a validation answer is copied.
        """
        routine, tasks = self._routine, self._routine.problem.tasks
        for text in filter(None, changes.values()):
            parse_statements(text)
        routine.check(child := parent.apply(Diff(changes)))
        if "solve" not in parse_functions(child.get(CODE, "")):
            raise Rejected("unreadable", f"{CODE} has to define solve(task, world)")
        reject_copied_answers(parent, Diff(child), tasks[: len(routine.validation)], tasks)
        return child

    async def improve(
        self, artifact: Artifact, request: str, evaluates: bool = False
    ) -> tuple[JobResult, dict[str, str | None]]:
        """Run a version's own improve.py on a copy of its files, and return what that changed.

        With `evaluates`, it is offered a tool named `evaluate`, whose use shows in the trajectory.
        Then only a prompt that holds `request` goes to the reflector, and others to the agent.
        """
        more = {"evaluates": True} if evaluates else {}
        result = await self._routine.run_job(improve, artifact, request=request, **more)
        changes = diff_files(self._routine.files(artifact), result.files) if result.files else {}
        return result, changes

    async def check_can_edit(self, artifact: Artifact) -> None:
        """Raise `Rejected` unless a version makes a small edit that is asked of it."""
        result, changes = await self.improve(artifact, _PROBE)
        if not changes:
            raise Rejected("cannot_edit", result.error or "asked for an edit, it made none")

    async def self_edit(self, parent: AgentVersion, request: str) -> Artifact:
        """Have the parent's own code make the change that is requested, and return the child."""
        return (await self.write_child(parent, request))[0]

    async def write_child(self, parent: AgentVersion, request: str) -> tuple[Artifact, str]:
        """Return the child of `self_edit`, and what the model said of it."""
        request = f"{await self.describe()}\n\n{request}"
        result, changes = await self.improve(parent.artifact, request)
        if result.error:
            parent.is_broken = parent.proposal.number > 0
            raise Rejected("crashed", f"{IMPROVER}: {one_line(result.error, 300)}")
        if result.unreadable:
            raise Rejected("unreadable", result.unreadable)
        if not changes:
            raise Rejected("no_change", "it changed no Python file")
        return self.edit(parent.artifact, changes), result.comment


@job(REFLECTOR_ROLE)
def improve(context: JobContext, request: str, evaluates: bool = False) -> JobResult:
    """Call `improve` of improve.py in the sandbox, with the reflector behind `world`."""
    tool = Tool("evaluate", "", {}, lambda _: "Its result comes at the end of this step.")
    files, host = context.harness.files, context.agent.tool_runtime.host
    open_episode = partial(context.agent.episode, context.task, context.harness)
    with ExitStack() as stack:
        episode = stack.enter_context(open_episode(model=context.reflector))
        offer = episode.host_services({tool.name: tool} if evaluates else {})
        ask = ReplyNormalizer(offer.services["ask"], files)
        offer = replace(offer, services={**offer.services, "ask": ask})
        if evaluates:
            own = stack.enter_context(open_episode())
            offer = _route_trials(offer, own.host_services(own.tools), request)
        try:
            value, _, code = host.call(
                files, (IMPROVER, "improve"), (request, WORLD), {}, offer, edits=True
            )
        except Crashed as error:
            return JobResult(error=str(error))
        text = format_tool_result(value)
        if ask.error:
            return JobResult(text=text, unreadable=ask.error.detail)
        others = {name: body for name, body in files.items() if not name.endswith(".py")}
        trajectory = episode.trajectory("", scored=False)
        return JobResult(trajectory, text=text, files=others | code, comment=ask.comment)


def _route_trials(improver: HostServices, agent: HostServices, request: str) -> HostServices:
    """Send the calls of code that the improver tries out to the agent's own model and tools."""

    def serve(kind: str, first: str, *rest: Any) -> tuple[bool, str]:
        if (kind == "ask" and request in first) or (kind, first) == ("call", "evaluate"):
            return improver.services[kind](first, *rest)
        try:
            return agent.services[kind](first, *rest)
        except EpisodeLimitReached as error:  # a trial's failure is not that of improve.py
            return True, str(error)

    return replace(agent, services={kind: partial(serve, kind) for kind in agent.services})


class ReplyNormalizer:
    """Wraps `world.ask`, to rewrite replies in the exact form that the seed improve.py files read.

    The seeds cannot do this themselves: they run in the sandbox, where our parsers cannot be
    imported, and a stopped run resumes only if their text is unchanged. `error` is set if a reply
    is still unreadable after one request to repair it. `comment` is the last reply's prose.
    """

    def __init__(self, ask: Service, files: Collection[str]) -> None:
        self._ask, self._files = ask, files
        self.error: Rejected | None = None
        self.comment = ""

    def __call__(self, prompt: str, temperature: float | None) -> tuple[bool, str]:
        answer = self._ask(prompt, temperature)
        reply = split_reasoning(answer[1])[0]
        prose = remove_tags(reply, find_tags(reply, "file", "patch", "run"))
        self.comment = truncate(prose.strip(), COMMENT_CHARS)
        known = (names for end, names in _TAGS_BY_REQUEST.items() if str(prompt).endswith(end))
        if not (names := next(known, None)):  # the agent changed its request, and reads its own way
            return answer
        try:
            return False, normalize_reply(answer[1], names, self._files)
        except Rejected as error:
            answer = self._ask(f"{prompt}\n\n{repair_request(answer[1], error)}", temperature)
        try:
            return False, normalize_reply(answer[1], names, self._files)
        except Rejected as error:
            self.error = error
            return False, ""


def normalize_reply(reply: str, names: tuple[str, ...], files: Collection[str]) -> str:
    """Return the reply's actions, one tag each. The first of `names` is the tag for writing."""
    reply, write = split_reasoning(reply)[0].replace("\r\n", "\n"), names[0]
    found = find_tags(reply, *names, empty=_EMPTY_TAGS)
    prose = remove_tags(reply, found)
    if name := find_unclosed_tag(prose, *names):
        raise Rejected("unreadable", f"<{name}> is never closed")
    actions = [_format_action(tag) for tag in found if not tag.inline or tag.body]
    actions = actions or [*map(_format_action, found)]
    if not any(tag.name == write for tag in found):
        named = ((read_file_name(b.label, files, b.info), b.body) for b in find_fences(prose))
        written = [_format_action(XmlTag(write, {"name": n}, body, 0, 0)) for n, body in named if n]
        actions = written + actions
    if not actions and not is_empty_answer(reply):
        raise unreadable_error(f'<{write} name="...">...</{write}> or NONE', reply)
    return "\n".join(actions)


def _format_action(tag: XmlTag) -> str:
    name = next(filter(None, map(tag.attributes.get, ("name", "path", "file"))), "")
    name = name or (tag.body.strip() if tag.name == "read" else "")
    if not name and tag.name not in ("run", "evaluate"):
        raise Rejected("unreadable", f'<{tag.name}> needs name="its file"')
    opening = f'{tag.name} name="{name}"' if name else tag.name
    if tag.name in _EMPTY_TAGS:
        return f"<{opening}/>"
    # A body that is already in the exact form stays byte for byte.
    is_exact = re.fullmatch(r"(?s)\n(?!\s*(?:```|~~~|<!\[))(?!.*&[lg]t;)(.*\n)?", tag.body)
    text = tag.body[1:] if is_exact else _clean_source(tag.body)
    return f"<{opening}>\n{text}</{tag.name}>"


def _clean_source(body: str) -> str:
    """Return the Python in a tag's body, without a fence around it or XML escapes."""
    code = strip_fence(body).strip("\n").rstrip()
    with suppress(Rejected):
        parse_statements(code)
        return f"{code}\n"
    return strip_fence(unescape_xml(code)).strip("\n").rstrip() + "\n"
