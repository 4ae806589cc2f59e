"""Episodes in which a user answers the agent."""

import json
import re
from pathlib import Path

import pytest

from evograft import (
    ContextWindow,
    InputError,
    RunStopped,
    ScriptedUser,
    SimulatedUser,
    Task,
    Tool,
    evolve,
    scripted,
    tasks_from,
    tool,
)
from evograft.agents.context import TokenCounter
from evograft.core.chat import Reply, ToolCall
from evograft.core.errors import ProviderError
from evograft.core.task import Action, Output, Rollout, Score, Trajectory
from evograft.environments import replayed
from evograft.operators.reflect import format_case
from evograft.training.policy import PolicyModel, record_calls
from tests.agents.stage import Tally, agent, sent


class Asking(Tally):
    """The user asks for more, and only then can the total be doubled."""

    def create(self, task):
        self.total, self.heard = 0, []

    def tools(self):
        double = Tool("double", "Double it.", {}, lambda _: self.add(self.total))
        return super().tools() + [double] * bool(self.heard)

    def respond(self, message):
        self.heard.append(message)
        return "Now double it." if len(self.heard) == 1 else None


def test_a_reply_goes_to_the_user_and_the_tools_are_listed_again_also_in_a_replay():
    ours = agent(["Call: add(2)", "Answer: What next?", "Call: double()", "Answer: 4"], Asking)
    task = Task("Reach 2.", 4)
    done = ours.solve(task)
    assert (done.answer, done.score.reward) == ("4", 1)
    assert done.actions[1] == Action("respond", {"message": "What next?"}, "Now double it.")
    assert ["- double()" in each for each in sent(ours)] == [False, False, True, True]
    assert ours.model.requests[2].messages[-1] == {"role": "user", "content": "Now double it."}
    with replayed(Asking, task, done.actions) as again:
        assert (again.total, again.heard) == (4, ["What next?"])


class WithTool(Tally):
    @tool
    def respond(self, message: str) -> str:
        """Post a message."""
        self.total += 1
        return "Posted."


class WithHelper(Tally):
    def respond(self, status):
        return f"HTTP {status}"


@pytest.mark.parametrize(("environment", "total"), [(WithTool, 1), (WithHelper, 0)])
def test_a_tool_or_a_helper_named_respond_is_not_the_user(environment, total):
    done = agent(["Call: respond('a')", "Answer: done"], environment).solve("Post.")
    assert (done.answer, len(done.actions)) == ("done", 1)
    with replayed(environment, Task("Post."), done.actions) as again:
        assert again.total == total


@pytest.mark.parametrize(("given", "steps"), [(None, 23), (20, 20), (2, 2)])
def test_the_environment_sets_the_default_limit_on_steps(given, steps):
    ours = agent("Call: add(1)", type("Long", (Tally,), {"max_steps": 23}), max_steps=given)
    assert len(ours.solve("Go on.").actions) == ours.max_steps == steps


def said(trajectory):
    return [each.result for each in trajectory.actions if each.tool == "respond"]


@pytest.mark.parametrize(
    ("cell", "turns"),
    [
        (["a", "b"], ["a", "b"]),
        ('["a", "", "b"]', ["a", "b"]),
        ("['a', 'b']", ["a", "b"]),
        ([{"role": "user", "content": "a"}, {"role": "assistant", "content": "x"}], ["a"]),
        ([[{"role": "user", "content": "a"}], [{"from": "human", "value": "b"}]], ["a", "b"]),
        ("Go.", ["Go."]),
        (7, ["7"]),
        ("", []),
    ],
)
def test_a_script_is_read_from_a_column_in_any_usual_shape(cell, turns):
    ours = agent("Well?", None, user=ScriptedUser("later"))
    assert said(ours.solve(Task("Go.", fields={"Later ": cell}))) == turns


@pytest.mark.parametrize("passes", [None, " "])
def test_a_turn_that_the_environment_takes_skips_no_message_of_the_script(passes):
    own = iter([passes, "Logged."])
    environment = type("Desk", (Tally,), {"respond": lambda self, message: next(own, passes)})
    ours = agent("Well?", environment, user=ScriptedUser("later"))
    task = Task("Go.", fields={"later": ["one", "two", "three"]})
    assert said(ours.solve(task)) == ["one", "Logged.", "two", "three"]


def test_a_column_that_is_also_the_prompt_is_sent_one_turn_at_a_time():
    (task,) = tasks_from([{"turns": ["one", "two"], "answer": "x"}], prompt="turns")
    ours = agent("Well?", None, user=ScriptedUser("turns"))
    assert said(ours.solve(task)) == ["two"]
    assert sent(ours) == ["one", "one\nWell?\ntwo"]


SECRET = "You want 7, but say so only when asked."


@pytest.mark.parametrize(
    "task",
    [
        Task("Hello.", 7, fields={"scenario": SECRET}),
        *tasks_from([{"question": "Hello.", "answer": 7, "scenario": SECRET}], send=["scenario"]),
        *tasks_from([{"answer": 7, "scenario": SECRET}], prompt="scenario"),
        Task("", 7, fields={"scenario": SECRET}),
    ],
)
def test_a_simulated_user_answers_a_question_from_a_scenario_that_the_agent_never_sees(task):
    def play(prompt):
        assert SECRET in prompt
        return "<end/>" if "Done" in prompt else "Seven." if "How many?" in prompt else "Hello."

    replies = ["Answer: How many?", "Call: add(7)", "Answer: Done"]
    ours = agent(replies, user=SimulatedUser(scripted(play), "scenario"), max_steps=3)
    with record_calls() as trained_on:
        done = ours.using(PolicyModel(ours.model)).solve(task, "Serve {input} {scenario}")
    assert (done.answer, done.score.reward, said(done)) == ("Done", 1, ["Seven."])
    assert "Serve Hello." in sent(ours)[0] and not any("want 7" in each for each in sent(ours))
    assert [each.reply for each in trained_on] == replies


@pytest.mark.parametrize("tool_calls", ["text", "native"])
@pytest.mark.parametrize("template", ["thinking", "clipping", "memory", "linear"])
def test_no_template_drops_or_cuts_a_turn_of_the_users(template, tool_calls):
    turns = [f"Wish {n}: " + "please " * 25 for n in range(4)]
    call = "add(1)" if tool_calls == "text" else Reply("", tool_calls=(ToolCall("c", "add", "{}"),))
    calls, talk = (12, "words " * 400) if template in ("clipping", "memory") else (1, "Done.")
    marker = scripted("\n".join(f"{n} remove" for n in range(99)))
    window = ContextWindow(template, 1_500, marker, embedder=None)
    options = {"context": window, "tool_calls": tool_calls, "max_steps": 99}
    ours = agent([*[call] * calls, talk] * 5, user=ScriptedUser("later"), **options)
    assert said(ours.solve(Task("Go.", fields={"later": turns}))) == [t.strip() for t in turns]
    assert len(ours.model.requests) == 5 * (calls + 1)
    for number, (request, text) in enumerate(zip(ours.model.requests, sent(ours), strict=True)):
        assert TokenCounter(ours.model, 1_500).fits(request.messages, request.tools)
        assert all(each.strip() in text for each in turns[: number // (calls + 1)])
    assert bool(marker.requests) == (template == "clipping")


@pytest.mark.thorough
def test_an_agents_own_code_talks_to_the_user_through_act_and_through_what_it_returns():
    task = Task("Go.", fields={"later": ["More.", "Again."]})
    with agent("Answer: ok", user=ScriptedUser("later")) as ours:
        code = "def solve(task, world):\n    return {}"
        assert (
            said(ours.solve(task, {"agent.py": code.format("world.act(task)")}))
            == task.fields["later"]
        )
        done = ours.solve(task, {"agent.py": code.format("task.split()[-1] + world.add(1)")})
    assert done.answer == "Again.3" and done.actions[3].arguments == {"message": "More.2"}


def test_mistakes_in_setting_up_a_user_name_their_cause():
    with pytest.raises(InputError, match=r"No task has the user's column, 'latter'.*later"):
        agent("ok", user=ScriptedUser("latter")).solve(Task("Go.", fields={"later": "x"}))
    with pytest.raises(InputError, match="A list in 'later' cannot be read"):
        agent("ok", user=ScriptedUser("later")).solve(Task("Go.", fields={"later": '["a", b]'}))
    with pytest.raises(InputError, match="A tool is named respond"):
        agent("ok", WithTool, user=ScriptedUser("later")).solve("Go.")
    with pytest.raises(InputError, match="ScriptedUser or"):
        agent("ok", user="later")
    with pytest.raises(RunStopped, match="`respond` gave 5"):
        agent("ok", type("Odd", (Tally,), {"respond": lambda self, message: 5})).solve("Go.")


def test_a_trace_that_is_too_long_for_the_reflector_keeps_every_turn_of_the_users():
    calls = [Action("log", {}, "noise " * 100)] * 40
    actions = (*calls, Action("respond", {"message": "Fine?"}, "Mind\nthe gap."), *calls)
    score = Score(0, trace=Output.from_trajectory(Trajectory("", actions)).trace)
    case = format_case(Task("Go."), Rollout(0, "ok", "", score))
    assert len(case) < 2_500 and "respond(message='Fine?') -> Mind the gap.\n" in case


def converse(prompt):
    """The user, the reflector and the agent, which has to ask for a code and repeat it."""
    if "<scenario>" in prompt:
        code = re.findall(r"code (\w+)", prompt)[0]
        return f"It is {code}" if "Which one?\n</assistant>\n\nWrite" in prompt else "<end/>"
    assert "code" not in prompt
    if "<case>" in prompt:
        return "<add>Ask for it.</add>"
    told = re.findall(r"It is (\w+)", prompt)
    return told[0] if told else "Which one?" if "Ask for it." in prompt else "No idea."


ROWS = [{"question": f"Help {n}", "context": f"code k{n}", "answer": f"k{n}"} for n in range(24)]


@pytest.mark.thorough
def test_a_simulated_users_calls_are_counted_and_capped_from_the_command_line(cli, server):
    server.answer = converse
    Path("rows.json").write_text(json.dumps(ROWS))
    flags = "evolve rows.json --model openai:small --user openai:actor --user-scenario context"
    result = json.loads(cli(*flags.split(), "--max-calls=120", "--json").out)
    assert (result["baseline_reward"], result["final_reward"]) == (0, 1)
    assert result["usage"]["calls"] == len(server.requests) <= 120
    plan = cli(*flags.split(), "--prompt=context", "--dry-run")
    assert (
        "[the user's first message]" in plan.out + plan.err and "code k" not in plan.out + plan.err
    )
    refused = cli(*flags.split(), "--prompt=context", "--solver=self-refine", status=2)
    assert "would pass 'context' on" in refused.err
    assert "slot for 'context'" in cli(*flags.split(), "--start=Use {context}", status=2).err


@pytest.mark.thorough
def test_a_resume_does_not_pay_the_simulated_user_again():
    def play(prompt):
        if "It is" in prompt and not failed:  # in the middle of an episode
            failed.append(prompt)
            return ProviderError("The key was revoked.", "fatal")
        return converse(prompt)

    def run():
        ours = agent(converse, None, user=SimulatedUser(user, "context"))
        options = {"start": "Ask for it.", "max_calls": 60, "n_workers": 1, "run_dir": "run"}
        return evolve(tasks_from(ROWS), "exact", agent=ours, **options)

    failed, user = [], scripted(play)
    with pytest.raises(RunStopped):
        run()
    first, second = user.requests
    assert run().baseline_reward == 1
    assert user.requests[2].messages == second.messages != first.messages
