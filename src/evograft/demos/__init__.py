"""Small offline problems with simulated models. The methods know nothing of them."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from evograft.build.prepare import prepare_program
from evograft.build.tasks import prepare
from evograft.demos import crafting_agent, date_formats, shop_agent, sine, sums, tickets
from evograft.engine.run import Run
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


def for_a_learner(method: str) -> dict[str, Any]:
    from evograft.demos import tiny_shop, tiny_sums

    in_the_shop = {
        "agentevolver": tiny_shop.arguments,
        "early-experience": tiny_shop.with_demonstrations,
    }
    return in_the_shop[method]() if method in in_the_shop else tiny_sums.arguments(method)


def demo_of(method: str, run_dir: Path | None) -> Run:
    if get_method(method).trains != "never":
        # These two make up most of the demo's hundred sums, and only the others can be scored.
        more: dict[str, Any] = {"held_out_frac": 0.8} if method in ("r-zero", "agent0") else {}
        run = prepare(**for_a_learner(method), **more, method=method, run_dir=run_dir)
        return _as_demo(run, TINY)
    if get_method(method).on_tasks:
        problem = date_formats.arguments() if method == "eevee" else tickets.arguments(method)
        run = prepare(**problem, method=method, run_dir=run_dir)
    elif get_method(method).on_agents:
        run = prepare(**AGENTS.get(method, sums).arguments(method), method=method, run_dir=run_dir)
    else:
        run = prepare_program(**sine.arguments(), method=method, run_dir=run_dir)
    return _as_demo(run, SIMULATED)


def _as_demo(run: Run, caveat: str) -> Run:
    """A demo is no run of the user's project, so its split is not recorded there."""
    return replace(run, caveats=[caveat, *run.caveats], split=replace(run.split, earlier=None))
