"""`--dry-run`: what a run would do, with no call."""

from __future__ import annotations

from evograft.agents import LLMAgent
from evograft.cli.output import put, put_json
from evograft.cli.wording import dollars
from evograft.core.chat import Request
from evograft.engine.plan import plan_of
from evograft.engine.run import Run
from evograft.models.local import LocalModel


def preview(run: Run, agent: LLMAgent, as_json: bool) -> None:
    plan, model = plan_of(run.split, run.limits), agent.model
    messages = agent.messages(run.render(run.start), run.split.unsealed[0])
    prompt = "\n\n".join(message["content"] for message in messages)
    cost: float | None = 0.0
    if not isinstance(model, LocalModel):
        cost = model.worst_case(Request(tuple(messages))).cost
    if as_json:
        put_json({"plan": plan, "limits": run.limits, "prompt": prompt, "max_prompt_cost": cost})
        return
    price = "has no known price (--price)" if cost is None else f"costs at most {dollars(cost)}"
    put(f"{plan}\nNo call was made. A first prompt, which {price}:\n\n{prompt}")
