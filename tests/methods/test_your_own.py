"""The manual's method, as a package of somebody else's."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from evograft import InputError, ToolAgent, evolve, reflector, scripted
from evograft.core.artifact import Artifact
from evograft.demos import prompt_tasks, sums
from evograft.methods import AgentRoutine, JobResult, Method, Routine, ValidationSplit, job
from tests import toy
from tests.docs.pages import read_python
from tests.methods.as_a_user import install_method
from tests.servers import BAD_KEY
from tests.training.classroom import as_file

EXAMPLES = read_python("docs/extending/methods.md")
SOURCE = EXAMPLES[0]
TOOLSMITH = next(each for each in EXAMPLES if "class Toolsmith" in each)


@pytest.fixture
def install(monkeypatch):
    yield lambda source, name="climb": install_method(monkeypatch, name, "climb:METHOD", source)
    sys.modules.pop("climb", None)


@pytest.mark.thorough
def test_the_command_line_finds_it_and_gives_it_budgets_resuming_and_a_report(install, cli, server):
    assert len(SOURCE.splitlines()) < 60
    install(SOURCE)
    assert json.loads(cli("methods", "--json").out)[-1]["settings"] == {"sample": 4}
    server.answer = prompt_tasks.date_reply
    line = (
        f"evolve {as_file(prompt_tasks.date_arguments()['tasks'])} --score exact --model openai:toy"
    )
    usual = *line.split(), "--method", "climb", "--max-calls", 240, "--lockstep", "--json"
    assert "from 1 to 50" in cli(*usual, "--setting", "sample=0", status=2).err
    whole = json.loads(cli(*usual).out)
    assert whole["verdict"] == "improved"
    assert whole["usage"]["calls"] == len(server.requests) <= 240
    server.inject(*[None] * 55, BAD_KEY)
    cli(*usual, "--run-dir", "run", status=1)
    assert json.loads(cli("resume", "run", "--json").out)["rendered"] == whole["rendered"]
    cli("report", "run", "--output", "page.html")
    assert "Write dates as" in Path("page.html").read_text()


@pytest.mark.slow
def test_a_method_for_agents_improves_one_from_the_command_line_and_resumes(install, cli, server):
    def answer(prompt):
        if "Write a Python function" not in prompt:
            return sums.reply(prompt)
        kind, sign = ("product", "*") if "product" in prompt else ("remainder", "%")
        code = f'def {kind}(a: int, b: int) -> int:\n    """The {kind}."""\n    return a {sign} b'
        return f'```python\n{code}\n```\n<arguments>{{"a": 7, "b": 2}}</arguments>'

    install(TOOLSMITH, name="toolsmith")
    server.answer = answer
    line = f"evolve {as_file(sums.tasks())} --score exact --model openai:toy --tool-calls text"
    usual = *line.split(), "--method", "toolsmith", "--max-calls", 300, "--lockstep", "--json"
    whole = json.loads(cli(*usual).out)
    assert whole["verdict"] == "improved"
    assert whole["usage"]["calls"] == len(server.requests) <= 300
    server.inject(*[None] * 20, BAD_KEY)
    cli(*usual, "--run-dir", "run", status=1)
    assert json.loads(cli("resume", "run", "--json").out)["rendered"] == whole["rendered"]


@pytest.mark.parametrize(
    ("source", "said"), [("import absent", "No module named"), ("METHOD = 3", "name a Method")]
)
def test_a_broken_package_is_named_and_hides_no_other_method(install, cli, source, said):
    install(source)
    listed = cli("methods")
    assert said in listed.err
    assert "gepa" in listed.out
    assert "the package climb" in cli("demo", "--method", "climb", status=2).err


def test_a_package_cannot_take_the_name_of_one_of_ours(install, cli):
    install("1 / 0", name="gepa")
    assert "minibatch" in cli("methods", "gepa").out


def test_a_resume_refuses_another_method():
    class Idle(Routine):
        async def turn(self):
            self.end()

    given = prompt_tasks.ticket_arguments() | {"run_dir": "run"}
    result = evolve(**given, method=Method(name="idle", on_tasks=Idle.assembler()))
    assert (result.verdict, result.stop_reason) == ("unchanged", "finished")
    with pytest.raises(InputError, match="had method 'idle'"):
        evolve(**given)


@pytest.mark.parametrize(
    ("texts", "returned"),
    [
        (["Give up."], toy.START),
        (["Handle red.", "Give up."], "Handle red."),
        (["Handle red.", "Give up.", "Give up, unvalidated."], "Handle red."),
        (["Give up.", "Handle red."], "Handle red."),
    ],
)
def test_no_routine_returns_what_validated_below_the_start(texts, returned):
    class Reckless(Routine):
        async def turn(self):
            self.set_aside(None)
            for text in texts:
                child = self.propose(self.start, Artifact({"rules": text}), "reckless")
                self.commit(child, "It is new.")
                if "unvalidated" not in text:
                    await self.validate(child.artifact)
            self.end()

    def run(text, task):
        return "yes" if toy.colour(task) == "blue" and "up" not in text else toy.run(text, task)

    method = Method(on_tasks=Reckless.assembler())
    result = toy.go(method=method, run=run, propose=reflector(scripted("")))
    assert result.rendered == returned
    assert any("below the start" in note for note in result.notes) == (returned != texts[-1])


def test_common_mistakes_are_named():
    class Sleepy(Routine):
        async def turn(self):
            await asyncio.sleep(0)

    with pytest.raises(InputError, match="may await only"):
        toy.go(method=Method(on_tasks=Sleepy.assembler()), propose=reflector(scripted("")))
    with pytest.raises(InputError, match="needs on_tasks"):
        Method(evolves="nothing")
    with pytest.raises(InputError, match="assembler"):
        Method(on_tasks=Sleepy)
    with pytest.raises(InputError, match="dataclass"):
        Method(on_tasks=Sleepy.assembler(), settings={"a": 1})


def test_a_job_has_the_reflector_use_the_agents_harness():
    @job("reflector")
    def show_how(context):
        teacher = context.agent.using(context.reflector)
        return JobResult(trajectory=teacher.solve(context.task, context.harness.files))

    class Apprentice(AgentRoutine):
        jobs = (show_how,)

        async def turn(self):
            shown = await self.run_job(show_how, self.latest, self.sample(1)[0])
            self.remark(f"The reflector answered: {shown.trajectory.answer}")
            self.end()

    agent = ToolAgent(scripted("no"), propose=reflector(scripted("yes")))
    method = Method(on_agents=Apprentice.assembler())
    result = evolve(toy.tasks(), toy.reward, agent=agent, method=method, max_calls=50)
    assert "The reflector answered: yes" in [each.summary for each in result.history]


def test_mistakes_with_jobs_are_named():
    @job()
    def ask(context):
        return JobResult()

    class Unlisted(AgentRoutine):
        async def turn(self):
            await self.run_job(ask, self.latest)

    class Shadowing(Unlisted):
        jobs = (ask,)

    def run(routine):
        method = Method(on_agents=routine.assembler())
        evolve(toy.tasks(), toy.reward, agent=ToolAgent(scripted("no")), method=method)

    with pytest.raises(InputError, match="in its `jobs`"):
        run(Unlisted)
    with pytest.raises(InputError, match="'ask' is taken"):
        run(Shadowing)
    with pytest.raises(InputError, match="as on_agents"):
        toy.go(method=Method(on_tasks=Unlisted.assembler()), propose=reflector(scripted("")))


@pytest.mark.parametrize(
    ("split", "given", "size"),
    [
        (ValidationSplit(), (100,), 30),
        (ValidationSplit(), (10_000,), 1_000),
        (ValidationSplit(), (100, None, 200), 20),
        (ValidationSplit(), (100, None, 20), 10),
        (ValidationSplit(), (100, 500, 20), 99),
        (ValidationSplit(), (1,), 1),
        (ValidationSplit(share=1, most=50, min_training=0), (40,), 40),
    ],
)
def test_the_validation_split_follows_the_tasks_the_budget_and_the_setting(split, given, size):
    assert split.size(*given) == size
