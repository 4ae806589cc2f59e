"""The seven designs that ADAS starts from. Each becomes a `solve`."""

from typing import Any


def chain_of_thought(task: str, world: Any) -> Any:
    """Reason first, and then answer."""
    working = world.ask(f"{task}\n\nWork through this one step at a time.")
    return world.act(f"{task}\n\nYour working: {working}")


def self_consistency(task: str, world: Any) -> Any:
    """Reason five times over, and go with the majority."""
    prompt = f"{task}\n\nWork through this, and put your conclusion alone on the last line."
    ends = [world.ask(prompt, temperature=0.8).strip().rpartition("\n")[2] for _ in range(5)]
    return world.act(f"{task}\n\nThe most common conclusion: {max(ends, key=ends.count)}")


def self_refinement(task: str, world: Any) -> Any:
    """Draft, criticise, and answer in the light of both."""
    draft = world.ask(task)
    faults = world.ask(f"{task}\n\nA draft: {draft}\n\nName its faults, if it has any.")
    return world.act(f"{task}\n\nA draft: {draft}\nIts review: {faults}")


def debate(task: str, world: Any) -> Any:
    """Two sides argue for two rounds, and a third decides."""
    views: list[str] = []
    for _ in range(2):
        heard = f"\n\nSaid so far: {views}" if views else ""
        views = [world.ask(f"As {who}: {task}{heard}") for who in ("an expert", "a sceptic")]
    return world.act(f"{task}\n\nThe last word of two debaters: {views}")


def step_back(task: str, world: Any) -> Any:
    """Name the principles at work, and then apply them."""
    principles = world.ask(f"{task}\n\nDo not solve it. What general principles bear on it?")
    return world.act(f"{task}\n\nPrinciples to apply: {principles}")


def quality_diversity(task: str, world: Any) -> Any:
    """Find three unlike approaches, and choose among them."""
    ways: list[str] = []
    for _ in range(3):
        ways.append(world.ask(f"{task}\n\nSolve it in a way unlike any of these: {ways}"))
    return world.act(f"{task}\n\nThree attempts: {ways}")


def role_assignment(task: str, world: Any) -> Any:
    """Choose the right specialist, and answer as one."""
    role = world.ask(f"{task}\n\nIn a few words, what kind of specialist is best placed for it?")
    return world.act(f"{task}\n\nWork as this specialist would: {role}")
