"""Episodes in which a user answers the agent."""

import pytest

from evograft import Task, Tool, tool
from evograft.core.task import Action
from evograft.environments import replayed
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
