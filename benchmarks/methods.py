"""Every method for prompts beside the default, at equal calls, by its sealed score.

    python -m benchmarks.methods               # on the simulated worlds
    python -m benchmarks.methods --real DATA   # on CLINC150, with a real local model

On the worlds, each call to the reflector yields at most one of the world's lessons. A rewrite that
is shown no failure gets one for a random task, and the critic, which has no answer, approves.
"""

import json
from functools import partial
from multiprocessing import Pool
from pathlib import Path
from random import Random
from statistics import fmean
from tempfile import TemporaryDirectory

from benchmarks.quality import count, header, parser_for, quality_of, row, seeds_of
from benchmarks.worlds import WORLDS, World
from evograft import LLMAgent, SingleSlot, Task, evolve, local_model, reflector, scorer, tasks_from
from evograft.demos.simulated import SimulatedReflector
from evograft.engine.result import format_outcomes
from evograft.methods.registry import METHODS, get_method

PLAIN = [name for name in METHODS if get_method(name).trains == "never"]
NAMES = [name for name in PLAIN if get_method(name).on_tasks]
ROWS = [("rules", 3000), ("diffuse", 3000), ("judged", 2000), ("easy", 800)]
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
INTENTS = "balance", "book_flight", "recipe", "weather"
INSTRUCTION = f"Label the input with one of these intents: {', '.join(INTENTS)}."
REFLECTION_TOKENS = 128
ON_WORLDS = {"mem0": {"embedder": "none"}}
ON_A_CPU = {"ace": {"batch": 16}, "mem0": {"batch": 16}}  # one call at a time would take hours


def simulated(name, calls, method, seed):
    world, random = World(WORLDS[name], seed, reply="rule"), Random(seed)
    tasks = tasks_from(world.rows, prompt="question", gold="answer")

    def lesson(prompt):
        return world.propose("", Task(prompt))

    author = SimulatedReflector(lesson, lambda _: lesson(random.choice(tasks).prompt))

    with TemporaryDirectory() as folder:
        result = evolve(
            tasks,
            world.reward,
            run=world.run,
            propose=reflector(author, examples=False),
            strategy=SingleSlot(world.start),
            method=method,
            settings=ON_WORLDS.get(method),
            max_calls=calls,
            seed=seed,
            run_dir=folder,
        )
    return {"quality": result.final_reward, "start": result.baseline_reward}


def on_worlds(options):
    header("Method", *(f"{name}, {calls:,} calls" for name, calls in ROWS))
    with Pool(options.jobs) as pool:
        for method in options.methods:
            runs = [pool.map(partial(simulated, *each, method), seeds_of(options)) for each in ROWS]
            if method == options.methods[0]:
                row("The start", *(f"{fmean(run['start'] for run in some):.3f}" for some in runs))
            row(method, *map(quality_of, runs))


def clinc_rows(data):
    splits = json.loads((data / "clinc150/data_full.json").read_text(encoding="utf-8"))
    pairs = [pair for split in splits.values() for pair in split]
    return [{"text": text, "label": label} for text, label in pairs if label in INTENTS]


def answering_model(tasks):
    model = local_model(MODEL)
    model.max_tokens = max(model.count_tokens(task.gold) for task in tasks) + 3
    return model


def on_clinc(options):
    """Finished runs in `--out` are read back, and stopped ones are resumed."""
    tasks = tasks_from(clinc_rows(options.real))
    author = reflector(local_model(MODEL, max_tokens=REFLECTION_TOKENS))
    agent = LLMAgent(answering_model(tasks), propose=author)
    header("Method", "Start", "Result", "Sealed tasks", "Verdict", "Calls", "Proposals", "Minutes")
    for method in options.methods:
        result = evolve(
            tasks,
            scorer("exact"),
            agent=agent,
            strategy=SingleSlot(INSTRUCTION),
            method=method,
            settings=ON_A_CPU.get(method),
            max_calls=options.calls,
            n_workers=16,
            call_timeout=3600,
            run_dir=options.out / f"{method}-{options.calls}",
        )
        scores = map("{:.2f}".format, (result.baseline_reward, result.final_reward))
        spend = (
            result.usage.calls,
            format_outcomes(result.outcomes()),
            f"{result.usage.seconds / 60:.1f}",
        )
        row(method, *scores, result.sealed_tasks, result.verdict, *spend)


def main():
    parser = parser_for(__doc__, seeds=10, jobs=2)
    parser.add_argument("--methods", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--real", type=Path, metavar="DATA")
    parser.add_argument("--calls", type=count, default=200, help="with the real model")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out/methods"))
    options = parser.parse_args()
    (on_clinc if options.real else on_worlds)(options)


if __name__ == "__main__":
    main()
