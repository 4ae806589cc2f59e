"""AgentEvolver in an environment with ids, labels, a first observation, feedback and a user."""

import json
import re
from pathlib import Path

import pytest

from evograft import (
    Environment,
    InputError,
    Score,
    SingleSlot,
    Task,
    ToolAgent,
    evolve,
    reflector,
    scripted,
    tool,
)
from evograft.demos.simulated import last_block

LESSON = "At a jar, add before you answer."
TASKS = [
    Task(f"Fill jar {n}.", fields={"jar": n, "wanted": 10 * n + 1, "turns": ["And hurry up."]})
    for n in range(1, 9)
]


class Jars(Environment):
    def create(self, task):
        self.total, self.turns = 10 * task.fields["jar"], ["And hurry up."]

    def observe(self):
        return f"The jar holds {self.total}."

    @tool
    def add(self, amount: int) -> int:
        """Add to the jar."""
        self.total += amount
        return self.total

    def respond(self, message):
        return self.turns.pop() if self.turns else None

    def evaluate(self, task, answer):
        return Score(float(self.total == task.fields["wanted"]), f"It ended at {self.total}.")


class ListedJars(Jars):
    def tasks(self):
        return TASKS


def add_as_asked(prompt):
    if "Result:" in prompt:
        return "Answer: Done"
    amount = re.search(r"Put (\d+) more", prompt.rpartition("Task:")[2])
    return f"Call: add({amount[1] if amount else 1})"


def forgetful(prompt):
    return add_as_asked(prompt) if LESSON in prompt or "Result:" in prompt else "Call: add(0)"


def teach(prompt):
    if "You have these tools" in prompt:
        return add_as_asked(prompt)
    if "<exploration>" in prompt:
        held = re.search(r"holds (\d+)", prompt)[1]
        query = f"<query>Put {int(held) + 2} more in.</query>"
        return f"<task>{query}<confidence>1</confidence><calls>add()</calls></task>"
    if "<verdict>" in prompt:
        return "<verdict>yes</verdict>"
    if reference := last_block("reference", prompt):
        done = reference.splitlines()[0] in last_block("attempt", prompt)
        return f"<done>{'yes' if done else 'no'}</done><score>{100 * done}</score>"
    return "<sound>1</sound>" if "<sound>" in prompt else f"<lesson>{LESSON}</lesson>"


def in_text(reply, name):
    model = scripted(reply, name=name)
    model.calls_tools = False
    return model


def said(model):
    return ["\n".join(m["content"] for m in each.messages) for each in model.requests]


def run(tasks=TASKS[:4], environment=Jars, solver=forgetful, calls=900, **settings):
    models = {role: in_text(teach, role) for role in ("questioner", "judge", "navigator")}
    settings = models | {"explorations": 3, "updates": 2, "embedder": "none"} | settings
    propose = reflector(in_text("", "unused"), goal="Keep the jars full.")
    agent = ToolAgent(in_text(solver, "agent"), environment, propose=propose)
    result = evolve(
        tasks, agent=agent, held_out=TASKS[6:], strategy=SingleSlot("Never spill."),
        method="agentevolver", settings=settings, max_calls=calls, asynchronous=False,
        run_dir="run",
    )  # fmt: skip
    return result, {role: said(settings[role]) for role in models} | {"agent": said(agent.model)}


def test_each_teacher_sees_the_users_words_the_first_observation_and_the_feedback():
    result, seen = run(batch=8)
    assert (result.baseline_reward, result.final_reward) == (0, 1)
    for role in ("questioner", "judge", "navigator"):
        assert seen[role]
        assert all("Never spill." in each and "The jar holds" in each for each in seen[role])
    assert all("Keep the jars full." in each for each in seen["judge"] + seen["navigator"])
    assert "Keep the jars full." in seen["questioner"][0]
    told = [each for each in seen["questioner"] if "<exploration>" in each] + seen["navigator"]
    assert all("add(amount: integer): Add to the jar." in each for each in told)
    assert all(("<solution>" in each) == ("more in." in each) for each in seen["navigator"])
    own = [each for each in seen["navigator"] if "Fill jar" in each]
    assert own and all("Feedback: It ended at" in e and "And hurry up." in e for e in own)
    made_up = [each for each in seen["agent"] if "more in." in each]
    assert any(LESSON in each for each in made_up)  # it shares a word with the observation alone
    assert not any("hurry" in each for each in made_up + seen["questioner"] + seen["judge"])


def test_a_right_agent_gets_full_marks_on_the_exported_tasks_with_or_without_evograft():
    run(updates=1)
    rows = [*map(json.loads, Path("run/tasks.jsonl").read_text().splitlines())]
    assert [[*row["starts_from"]] for row in rows] == [["jar"]] * 3
    for row in rows:  # as the docs say
        jars, asked = Jars(), int(row["prompt"].split()[1])
        jars.create(Task(fields=row["starts_from"]))
        ((name, arguments),) = row["answer"]
        assert getattr(jars, name)(**arguments) == 2 * asked - 2

    def grade(prompt):
        wanted = re.search(r"together do the task.*\nadd\(amount=(\d+)", prompt)
        done = wanted and f"(amount={wanted[1]}) -> {2 * int(wanted[1]) - 2}" in prompt
        return f"Score: {10 if done else 0}"

    for solver, score in (add_as_asked, 1), (forgetful, 0):
        agent = ToolAgent(in_text(solver, "agent"), Jars)
        result = evolve(
            "run/tasks.jsonl", agent=agent, judge=scripted(grade), max_calls=30, held_out_frac=0.6
        )
        assert result.baseline_reward == score
        assert not any("hurry" in each for each in said(agent.model))


def test_an_exported_task_starts_from_the_same_state_after_a_trip_through_csv():
    task = Task("Put 2 more in.", fields={"starts_from": '{"jar": 3}', "scorer": "judge"})
    trajectory = ToolAgent(in_text(add_as_asked, "agent"), Jars).solve(task)
    assert ([each.result for each in trajectory.actions], trajectory.score) == (["32"], None)


def test_with_no_tasks_it_starts_from_the_environments_own_but_never_from_a_sealed_one():
    result, seen = run([], ListedJars, explorations=8, updates=1)
    assert result.sealed_tasks == 2
    assert {*re.findall(r"holds (\d)0", "".join(seen["questioner"]))} <= {*"123456"}
    assert seen["questioner"]


def test_an_environment_that_can_neither_start_nor_list_tasks_is_refused():
    with pytest.raises(InputError, match=r"cannot start with no task: KeyError.*`create` reads"):
        run([])


def test_an_unreadable_score_is_counted_and_never_taken_for_zero():
    mute = in_text("Hard to say.", "judge")
    result, seen = run(judge=mute, originals=False, explorations=4, updates=50)
    assert result.stop_reason == "stalled"
    assert re.search(r"no readable score for (\d+) attempts of \1,", str(result.notes))
    assert not seen["navigator"]


def test_a_hosted_agent_that_succeeds_buys_one_episode_a_task_and_no_teacher():
    result, seen = run(solver=add_as_asked, questioning=False, updates=None)
    assert result.stop_reason == "patience"
    assert not (seen["navigator"] or seen["judge"] or seen["questioner"])
    assert len(seen["agent"]) <= 3 * (18 + 1 + 4)  # training, validation and sealed episodes


@pytest.mark.parametrize("given", [{"calls": 60}, {"calls": 200}, {"ratio": 0}])
def test_no_task_is_made_up_that_could_not_be_used(given):
    many = [Task(f"Fill jar {n}.", fields={"jar": n, "wanted": 10 * n + 1}) for n in range(10, 40)]
    result, seen = run(many, **given)
    assert not seen["questioner"]
    assert not any("could be made up" in note for note in result.notes)
