"""`program --dry-run`: tries the evaluator on the start, and says what the run would cost."""

from __future__ import annotations

import math
from typing import cast

from evograft.cli.output import put, put_json
from evograft.cli.preview import request_of
from evograft.core.errors import InputError
from evograft.core.steps import EVALUATE
from evograft.engine.run import Run
from evograft.engine.wording import dollars
from evograft.evaluators.examiner import Examination
from evograft.evaluators.program import ProgramEvaluator
from evograft.operators.write import Write
from evograft.search.population.briefing import briefing, condensed
from evograft.search.population.members import EDIT, START, Choice, Member, Population
from evograft.search.population.search import Tuning

PROGRAMS_SHOWN = 3  # in a usual prompt: the parent and two others


def preview(run: Run, as_json: bool) -> None:
    evaluator = cast(ProgramEvaluator | Examination, run.world.effects[EVALUATE])
    with evaluator.cells:
        found = condensed(evaluator(run.start), Tuning.feedback_chars)
    if found.failure:
        raise InputError(f"The start fails its evaluation.\n{found.error}\n{evaluator.walls}")
    population = Population({START: Member(START, run.start, evaluation=found)})
    write = cast(Write, run.operators[EDIT])
    prompt = write.prompt(run.start, briefing(population, Choice(EDIT, START)))
    sent = len(write.goal) + len(prompt) + (PROGRAMS_SHOWN - 1) * run.start.size
    each = request_of(run.world.models[next(iter(write.writers))], sent, run.start.size)
    cost = None if math.isnan(each.cost) else each.cost
    if as_json:
        estimate = {"a call": {"calls": 1, "tokens": each.tokens, "cost": cost}}
        facts = {"plan": run.plan, "limits": run.limits, "estimate": estimate, "prompt": prompt}
        put_json(facts | {"metrics": found.metrics})
        return
    price = "an unknown cost" if cost is None else dollars(cost)
    put(f"{run.plan}\nThe start scores {found.score:.6g} on {found.objective}.")
    put(f"A call takes about {each.tokens:,} tokens and {price}, unless the model reasons first.")
    put(f"No call was made. A first prompt:\n\n{prompt}")
