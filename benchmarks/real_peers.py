"""Drives gepa or DSPy for `benchmarks.real`, inside the peer's own environment.

Nothing here may import evograft. A job comes as JSON on standard input, and the answer is the last
line of standard output. A row is a pair of an input and its right answer.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.managers import BaseManager
from types import SimpleNamespace

WORKERS = 8
MINIBATCH = 10
VALIDATION = 0.3
TIMEOUT = 3600  # seconds; a request may wait behind many others on a CPU


class Link(BaseManager):
    """To the `Desk` of `benchmarks.real`, so that every system has the same scorer."""


def desk_at(port, key):
    Link.register("desk")
    link = Link(("127.0.0.1", port), key.encode())
    link.connect()
    return link.desk()


class GepaAdapter:
    propose_new_texts = None  # gepa uses its own reflection prompt

    def __init__(self, desk):
        self.desk, self.pool = desk, ThreadPoolExecutor(WORKERS)

    def evaluate(self, batch, candidate, capture_traces=False):
        from gepa import EvaluationBatch

        inputs = [text for text, _ in batch]
        outputs = [*self.pool.map(lambda text: self.desk.run(candidate["prompt"], text), inputs)]
        scores, feedback = zip(*map(self.desk.score, inputs, outputs), strict=True)
        records = [
            {"Inputs": text, "Generated Outputs": output, "Feedback": said}
            for text, output, said in zip(inputs, outputs, feedback, strict=True)
        ]
        return EvaluationBatch(outputs, [*scores], records)

    def make_reflective_dataset(self, candidate, eval_batch, components_to_update):
        return {"prompt": eval_batch.trajectories}


def gepa_search(link, start, rows, calls, seed):
    """Stops once the calls left could not validate another candidate."""
    import gepa

    desk, validation = desk_at(**link), round(VALIDATION * len(rows))
    iteration = MINIBATCH + 1 + MINIBATCH + validation
    result = gepa.optimize(
        {"prompt": start},
        trainset=rows[validation:],
        valset=rows[:validation],
        adapter=GepaAdapter(desk),
        reflection_lm=lambda prompt: desk.reflect(prompt),
        reflection_minibatch_size=MINIBATCH,
        stop_callbacks=lambda _: desk.calls() + iteration > calls,
        logger=SimpleNamespace(log=lambda message: print(message, file=sys.stderr)),
        use_wandb=False,
        use_mlflow=False,
        seed=seed,
    )
    return {"prompt": result.best_candidate["prompt"], "examples": 0}


def dspy_program(url, start):
    import dspy

    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=False)
    model = dspy.LM("openai/solver", "chat", api_base=url, api_key="none", timeout=TIMEOUT)
    dspy.configure(lm=model)
    return dspy.Predict(dspy.Signature("text -> answer", start))


def dspy_search(link, url, start, rows):
    import dspy

    desk = desk_at(**link)
    examples = [dspy.Example(text=text, answer=gold).with_inputs("text") for text, gold in rows]
    optimiser = dspy.BootstrapFewShot(
        metric=lambda example, said, trace=None: desk.score(example.text, said.answer)[0],
        metric_threshold=1.0,  # otherwise a partly right answer becomes an example
        max_errors=len(rows),  # by default, ten replies that it cannot parse end the search
    )
    program = optimiser.compile(dspy_program(url, start), trainset=examples)
    demos = [{"text": demo["text"], "answer": demo["answer"]} for demo in program.demos]
    return {"prompt": program.signature.instructions, "examples": len(demos), "demos": demos}


def dspy_answers(url, prompt, demos, inputs):
    """A reply that DSPy cannot parse, even after its own second request, is an empty answer."""
    import dspy
    from dspy.utils.exceptions import AdapterParseError

    program = dspy_program(url, prompt)
    program.demos = [dspy.Example(**demo) for demo in demos]

    def answer(text):
        try:
            return program(text=text).answer or ""
        except AdapterParseError:
            return ""

    with ThreadPoolExecutor(WORKERS) as pool:
        return [*pool.map(answer, inputs)]


if __name__ == "__main__":
    job = json.load(sys.stdin)
    drivers = {driver.__name__: driver for driver in (gepa_search, dspy_search, dspy_answers)}
    print(json.dumps(drivers[job.pop("driver")](**job)))
