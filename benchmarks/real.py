"""evograft beside gepa, DSPy and random examples, on a real model and three public tasks.

    python -m benchmarks.real DATA URL [--tasks banking77] [--systems start gepa]

URL is the model's OpenAI-compatible address, such as http://127.0.0.1:8080/v1. `docs/benchmarks.md`
says how to serve the model, and what DATA holds. Results already in `--out` are read back: delete
a task's folder for a system to measure it again.
"""

import argparse
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from statistics import fmean, stdev

from benchmarks import peers
from benchmarks.quality import count, header, row
from benchmarks.real_meter import Meter, load, save
from benchmarks.real_peers import TIMEOUT, WORKERS, Link
from benchmarks.real_tasks import BENCHMARKS
from evograft import LLMAgent, SingleSlot, evolve, openai_compatible, reflector
from evograft.core.prompts import split_examples
from evograft.models import unmetered
from evograft.operators.edits import insert_example

CALLS = 300
SEED = 0
SYSTEMS = "start", "dspy", "gepa", "evograft", "random"
NAMES = {"start": "The start", "dspy": "DSPy", "random": "Random examples"}


def model_at(url, role):
    return openai_compatible(role, base_url=url, api_key="none", timeout=TIMEOUT)


def run_driver(peer, driver, **job):
    return peers.run_module(peer, "benchmarks.real_peers", {"driver": f"{peer}_{driver}", **job})


def result_of(prompt):
    return {"prompt": prompt, "examples": len(split_examples(prompt)[1])}


class Desk:
    """What a peer may ask of this process. It holds no test row."""

    def __init__(self, tasks, reward, meter, url):
        self._tasks, self._reward = {task.prompt: task for task in tasks}, reward
        self._agent, self._reflector = LLMAgent(model_at(url, "solver")), model_at(url, "reflector")
        self._meter = meter

    @unmetered()  # or evograft's run on another task would pay for a peer's requests
    def run(self, prompt, text):
        return self._agent.run(prompt, self._tasks[text])

    @unmetered()
    def reflect(self, prompt):
        return self._reflector.chat([{"role": "user", "content": prompt}]).text

    def score(self, text, output):
        score = self._reward(self._tasks[text], output)
        return score.reward, score.feedback

    def calls(self):
        return self._meter.calls


def link_to(desk):
    class OwnLink(Link):
        """A registry belongs to a class, and tasks run side by side."""

    OwnLink.register("desk", lambda: desk)
    key = secrets.token_hex()
    server = OwnLink(("127.0.0.1", 0), key.encode()).get_server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return {"port": server.address[1], "key": key}


class Comparison:
    """The systems on one task. Each has a folder, with its calls, its result and its record."""

    def __init__(self, name, options):
        self.options, self.folder = options, options.out / name
        self.start, self.reward = BENCHMARKS[name].start, BENCHMARKS[name].reward
        self.training, self.test = BENCHMARKS[name].split(options.data)

    def measure(self, system):
        result, record = (self.folder / system / name for name in ("result.json", "record.json"))
        if not result.exists():
            save(result, self.search(system))
        if not record.exists():
            save(record, load(result) | self.score(system, load(result)))

    def meter(self, log, **settings):
        return Meter(self.options.url, log, self.options.parallel, **settings)

    def search(self, system):
        log = self.folder / system / "search.jsonl"
        if not (log.parent / "run").exists():  # only evograft resumes a stopped search
            log.unlink(missing_ok=True)
        meter = self.meter(log, cap=CALLS)
        with meter.listening() as url:
            if system == "start":
                result = result_of(self.start)
            elif system == "random":
                result = self.random_examples()
            elif system == "evograft":
                result = self.evolved(url)
            else:
                result = self.peer_result(system, meter, url)
        return result | {"search": meter.spend()}

    def random_examples(self):
        prompt, kept = self.start, load(self.folder / "evograft/result.json")["examples"]
        for task in Random(SEED).sample(self.training, kept):
            prompt = insert_example(prompt, task.prompt, task.gold)
        return result_of(prompt)

    def evolved(self, url):
        result = evolve(
            self.training,
            self.reward,
            agent=LLMAgent(model_at(url, "solver"), propose=reflector(model_at(url, "reflector"))),
            strategy=SingleSlot(self.start),
            max_calls=CALLS,
            call_timeout=TIMEOUT,
            seed=SEED,
            run_dir=self.folder / "evograft/run",
        )
        reported = {"start": result.baseline_reward, "result": result.final_reward}
        return result_of(result.rendered) | {"reported": reported, "stopped": result.stop_reason}

    def peer_result(self, peer, meter, url):
        link = link_to(Desk(self.training, self.reward, meter, url))
        rows = [(task.prompt, task.gold) for task in self.training]
        job = {"calls": CALLS, "seed": SEED} if peer == "gepa" else {"url": url}
        return run_driver(peer, "search", link=link, start=self.start, rows=rows, **job)

    def score(self, system, result):
        log = self.folder / system / "test.jsonl"
        log.unlink(missing_ok=True)
        meter = self.meter(log, cache=self.options.out / "cache")
        with meter.listening() as url, ThreadPoolExecutor(WORKERS) as pool:
            if system == "dspy":
                program = {"prompt": result["prompt"], "demos": result["demos"]}
                inputs = [task.prompt for task in self.test]
                outputs = run_driver("dspy", "answers", url=url, inputs=inputs, **program)
            else:
                agent = LLMAgent(model_at(url, "solver"))
                run = unmetered()(agent.run)
                outputs = [*pool.map(lambda task: run(result["prompt"], task), self.test)]
        scores = [score.reward for score in map(self.reward, self.test, outputs)]
        return {"scores": scores, "outputs": outputs, "test": meter.spend()}


def difference(record, ours):
    """The mean of the differences on each row, and its standard error."""
    if ours is None or record is ours:
        return ""
    gaps = [theirs - our for theirs, our in zip(record["scores"], ours["scores"], strict=True)]
    return f"{fmean(gaps):+.2f} ± {stdev(gaps) / len(gaps) ** 0.5:.2f}"


def print_table(out, tasks):
    spend = "Calls", "Input tokens", "Output tokens"
    header("Task", "System", "Score", "Less evograft", "Examples", *spend, "Tokens per test row")
    for task in tasks:
        paths = {system: out / task / system / "record.json" for system in SYSTEMS}
        records = {system: load(path) for system, path in paths.items() if path.exists()}
        for system, record in records.items():
            search, test = record["search"], record["test"]
            row(
                task,
                NAMES.get(system, system),
                f"{fmean(record['scores']):.2f}",
                difference(record, records.get("evograft")),
                record["examples"],
                *(f"{search[name]:,}" for name in ("calls", "input_tokens", "output_tokens")),
                f"{test['input_tokens'] / len(record['scores']):,.0f}",
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("url")
    parser.add_argument("--tasks", nargs="+", choices=BENCHMARKS, default=[*BENCHMARKS])
    parser.add_argument("--systems", nargs="*", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--out", type=Path, default=peers.HERE / "out" / "real")
    parser.add_argument(
        "--parallel", type=count, default=1, help="requests that each task has at the server"
    )
    options = parser.parse_args()
    systems = [system for system in SYSTEMS if system in options.systems]
    if "random" in systems and "evograft" not in systems:
        for task in options.tasks:
            if not (options.out / task / "evograft/result.json").exists():
                parser.error("random takes as many examples as evograft kept: add evograft.")
    try:
        comparisons = [Comparison(task, options) for task in dict.fromkeys(options.tasks)]
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing. docs/benchmarks.md says where to get it.")
    peers.install({peer: each for peer, each in peers.REAL_VERSIONS.items() if peer in systems})
    with ThreadPoolExecutor(len(comparisons)) as pool:  # the server batches the tasks' requests
        runs = [pool.submit(lambda each: [*map(each.measure, systems)], c) for c in comparisons]
    print_table(options.out, options.tasks)
    for run in runs:
        run.result()


if __name__ == "__main__":
    main()
