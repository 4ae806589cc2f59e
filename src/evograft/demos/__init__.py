"""Small offline problems with simulated models. The methods know nothing of them."""

from __future__ import annotations

from typing import Any

from evograft.config import ProgramRunConfig, TaskRunConfig
from evograft.demos import crafting_agent, prompt_tasks, shop_agent, sine, sums
from evograft.methods.registry import get_method

SIMULATED = "The model in this demo is simulated. The engine, the ledger and the figures are real."
TINY = (
    "The model in this demo is a tiny network, built on the spot, and any teacher is simulated. "
    "Its gradients, the engine and the figures are real."
)
AGENTS = {
    "evoskill": shop_agent,
    "hermes-skills": shop_agent,
    "skillweaver": shop_agent,
    "voyager": crafting_agent,
}


def learner_arguments(method: str) -> dict[str, Any]:
    from evograft.demos import tiny_shop, tiny_sums

    in_the_shop = {
        "agentevolver": tiny_shop.arguments,
        "early-experience": tiny_shop.with_demonstrations,
    }
    return in_the_shop[method]() if method in in_the_shop else tiny_sums.arguments(method)


def demo_config(name: str, **options: Any) -> TaskRunConfig | ProgramRunConfig:
    """Return the config of a method's demo, with any further options."""
    method = get_method(name)
    if method.trains != "never":
        # These two make up most of the demo's hundred sums, and only the others can be scored.
        options |= {"held_out_frac": 0.8} if name in ("r-zero", "agent0") else {}
        return TaskRunConfig(**learner_arguments(name) | options, method=name, demo_caveat=TINY)
    options |= {"method": name, "demo_caveat": SIMULATED}
    if name == "eevee":
        return TaskRunConfig(**prompt_tasks.date_arguments() | options)
    if method.on_tasks:
        return TaskRunConfig(**prompt_tasks.ticket_arguments(name) | options)
    if method.on_agents:
        return TaskRunConfig(**AGENTS.get(name, sums).arguments(name) | options)
    return ProgramRunConfig(**sine.arguments() | options)
