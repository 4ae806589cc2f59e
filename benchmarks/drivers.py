"""Drives a peer through its public API, inside the peer's own environment.

Nothing here may import evograft. A job comes as JSON on standard input, and the answer is the last
line of standard output.

A peer checks its budget only between iterations, so it overshoots. Its driver therefore leaves a
mark after each one: the spend so far, and the result if it had stopped there. Neither peer plans
for its budget, so the last mark within any budget is its result at that budget.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from types import SimpleNamespace

from benchmarks.capable import CAPABLE
from benchmarks.worlds import WORLDS, World


class Metered:
    """A mixin for a world, which keeps track of what a run spends."""

    def __init__(self, spec, seed, **changes):
        super().__init__(spec, seed, **changes)
        self.appends, self.slots = self.spec.reply == "rule", self.spec.slots
        self.began, self.sizes = time.monotonic(), []

    def run(self, rendered, task):
        self.sizes.append(len(rendered))
        return super().run(rendered, task)

    def spend(self):
        seconds = time.monotonic() - self.began
        busy = self.busy_s / seconds / self.slots
        return {"calls": self.calls, "seconds": seconds, "busy": busy, "chars": fmean(self.sizes)}


def world_named(name, seed, **changes):
    kind, spec = CAPABLE.get(name) or (World, WORLDS[name])
    return type(kind.__name__, (Metered, kind), {})(spec, seed, **changes)


def drive_agentdescent(work, budget, seed, validation, workers):
    import agentdescent as peer

    marks = []

    def run(rendered, task):
        if marks:  # a round's report lacks the head, but the next round opens by running it
            marks[-1].setdefault("rendered", rendered)
        return work.run(rendered, task)

    def spent(info):
        marks.append(work.spend() | {"reported": info.held_out_reward})
        return marks[-1]["calls"] >= budget

    rows = enumerate(work.rows)
    tasks = [peer.Task(str(n), row["question"], {"gold": row["answer"]}) for n, row in rows]
    work.began = time.monotonic()
    result = peer.evolve(
        tasks,
        work.reward,
        run=run,
        propose=work.propose,
        strategy=peer.AppendRules(work.start) if work.appends else peer.SingleSlot(work.start),
        held_out_frac=validation,
        n_workers=workers,
        max_concurrency=workers,
        eval_concurrency=work.slots,
        rounds=budget,
        stop_when=spent,
        seed=seed,
    )
    if result.error:
        raise RuntimeError(result.error)
    marks[-1]["rendered"] = result.rendered
    return marks


class GepaAdapter:
    def __init__(self, work):
        self.work, self.pool = work, ThreadPoolExecutor(work.slots)
        if hasattr(work, "model"):  # then gepa writes to that with its own prompt
            self.propose_new_texts = None

    def evaluate(self, batch, candidate, capture_traces=False):
        from gepa import EvaluationBatch

        outputs = [*self.pool.map(lambda task: self.work.run(candidate["prompt"], task), batch)]
        scores = [*map(self.work.reward, batch, outputs)]
        return EvaluationBatch(outputs, scores, [*zip(batch, outputs, scores, strict=True)])

    def make_reflective_dataset(self, candidate, eval_batch, components_to_update):
        records = [
            {"input": task.prompt, "output": output, "right answer": task.gold, "score": score}
            for task, output, score in eval_batch.trajectories
        ]
        return {"prompt": records}

    def propose_new_texts(self, candidate, reflective_dataset, components_to_update):
        worst = min(reflective_dataset["prompt"], key=lambda record: record["score"])
        text, task = candidate["prompt"], SimpleNamespace(prompt=worst["input"])
        reply = self.work.propose(text, task, worst["output"], worst["score"])
        return {"prompt": f"{text}\n{reply}" if self.work.appends else reply}


def drive_gepa(work, budget, seed, validation, selection, minibatch=None):
    import gepa as peer

    marks = []

    def spent(state):
        result = peer.GEPAResult.from_state(state)
        reported = result.val_aggregate_scores[result.best_idx]
        best = {"rendered": result.best_candidate["prompt"], "reported": reported}
        marks.append(work.spend() | best)
        return marks[-1]["calls"] >= budget

    tasks = [SimpleNamespace(prompt=row["question"], gold=row["answer"]) for row in work.rows]
    cut = len(tasks) - (validation if validation >= 1 else round(validation * len(tasks)))
    work.began = time.monotonic()
    peer.optimize(
        {"prompt": work.start},
        trainset=tasks[:cut],
        valset=tasks[cut:],
        adapter=GepaAdapter(work),
        reflection_lm=getattr(work, "model", None),
        reflection_minibatch_size=minibatch,
        candidate_selection_strategy=selection,
        stop_callbacks=spent,
        logger=SimpleNamespace(log=lambda message: None),
        track_best_outputs=False,
        use_wandb=False,
        use_mlflow=False,
        seed=seed,
    )
    return marks


def serve(peer, settings, budgets, seed, world, changes):
    """The peer's last mark within each budget, or None where it had nothing to show yet."""
    work = world_named(world, seed, **changes)
    drive = {"agentdescent": drive_agentdescent, "gepa": drive_gepa}[peer]
    marks = drive(work, max(budgets), seed, **settings)
    marks = [mark | {"quality": work.quality(mark["rendered"])} for mark in marks]
    return [next((m for m in marks[::-1] if m["calls"] <= budget), None) for budget in budgets]


if __name__ == "__main__":
    job = json.load(sys.stdin)
    print(json.dumps([serve(**each) for each in job] if isinstance(job, list) else serve(**job)))
