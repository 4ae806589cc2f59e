"""Whole runs of an agent, whose model and reflector follow scripts."""

from evograft import SingleSlot, Task, ToolAgent, evolve, reflector, scripted
from tests.agents.stage import Tally, sent


def go(method, author, model="Answer: ok", environment=Tally, tasks=None, start=None, **settings):
    """Returns the result, the reflector's prompts and the agent's."""
    writer = ToolAgent(scripted(author))
    propose = reflector(writer.model)
    agent = ToolAgent(scripted(model), environment, tool_calls="text", propose=propose)
    result = evolve(
        tasks or agent.tasks(),
        None if environment else lambda task, output: output == task.gold_text,
        agent=agent,
        strategy=start or SingleSlot("Go."),
        held_out=[Task("Reach 99.", 99)],
        method=method,
        settings=settings,
        asynchronous=False,
        max_calls=5_000,
    )
    return result, sent(writer), sent(agent)


def python(*lines):
    return "```python\n" + "\n".join(lines) + "\n```"


def fates(result):
    return [d.reason for d in result.history if d.kind in ("rejected", "kept", "committed")]
