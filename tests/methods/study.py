"""Whole runs on tasks, whose reflector is a function of the prompt."""

from evograft import SingleSlot, Task, reflector
from evograft.demos.simulated import SimulatedReflector
from tests import toy

TEACHER = SimulatedReflector(lambda text: toy.rule(Task(text)), lambda prompt: "Be kind.")


def go(method, model=TEACHER, max_calls=300, **options):
    """Returns the result, the reflector's prompts, and the text and task of each rollout."""
    model, run = toy.Counted(model), toy.Counted(options.pop("run", toy.run))
    settings = options.pop("settings", {})
    usual = {"strategy": SingleSlot(toy.START), "held_out": [Task("red thing", "yes")]}
    result = toy.go(
        **usual | options,
        method=method,
        settings=settings,
        run=lambda rendered, task: run(rendered, task),
        propose=reflector(model),
        max_calls=max_calls,
    )
    return result, [prompt for (prompt,) in model.calls], run.calls


def decided(result, *kinds):
    return [each for each in result.history if each.kind in kinds]
