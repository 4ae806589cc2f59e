"""How often the bundled agent does a shop task with a real local model and no training."""

import argparse
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from random import Random
from statistics import fmean

from benchmarks.quality import count, header, row
from evograft import ToolAgent, local_model

INSTRUCTIONS = "You work in the back office of a shop."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--each", type=count, default=5, help="tasks of each kind")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--show", action="store_true", help="print every episode")
    options = parser.parse_args()
    agent = ToolAgent(local_model(options.model, max_tokens=48), "shop", max_steps=5)
    kinds = defaultdict(list)
    for task in agent.tasks():
        kinds[task.fields["category"]].append(task)
    header("Kind", "Done", "Episodes with a call that worked", "Calls of tools")
    for kind, every in sorted(kinds.items()):
        tasks = Random(options.seed).sample(every, options.each)
        with ThreadPoolExecutor(len(tasks)) as pool:
            runs = [*pool.map(lambda task: agent.solve(task, INSTRUCTIONS), tasks)]
        for task, run in zip(tasks, runs, strict=True) if options.show else ():
            print(task.prompt, [*map(str, run.actions)], repr(run.answer))
        done = sum(run.score.reward == 1 for run in runs)
        worked = sum(any(not each.failed for each in run.actions) for run in runs)
        row(kind, f"{done} of {len(runs)}", worked, f"{fmean(len(r.actions) for r in runs):.1f}")


if __name__ == "__main__":
    main()
