"""The peers on the `banking` task of `benchmarks.intents`, with the same real local model.

They learn from the same unsealed rows and are scored on the same sealed ones. That scoring is free
to them, whereas evograft pays for it out of the same budget. Each writes its proposals with its own
reflection prompt. This model is too weak to reflect, which handicaps them.
"""

import argparse
import secrets
import threading
from pathlib import Path

from benchmarks import peers
from benchmarks.drivers import Link
from benchmarks.intents import CALLS, START, accuracy, answering_model, rows_of, split_of
from benchmarks.quality import header, row
from evograft import LLMAgent, scorer

REFLECTION_TOKENS = 256
# So few calls cover only a few passes over a validation set, which favours the smaller one.
LEAN = [name for name, (_, settings) in peers.SETTINGS.items() if settings["validation"] < 0.3]


class Desk:
    """What a peer may ask of this process. It holds no sealed task."""

    def __init__(self, model, tasks):
        self._model, self._tasks, self._calls = model, {task.prompt: task for task in tasks}, []

    def run(self, rendered, prompt):
        self._calls.append(prompt)
        return LLMAgent(self._model).run(rendered, self._tasks[prompt])

    def reflect(self, prompt):
        self._calls.append(prompt)
        chat = [{"role": "user", "content": prompt}]
        return self._model.chat(chat, max_tokens=REFLECTION_TOKENS).text

    def reward(self, prompt, output):
        return scorer("exact")(self._tasks[prompt], output).reward

    def calls(self):
        return len(self._calls)


def evolved_by(system, model, tasks, seed):
    desk, key = Desk(model, tasks), secrets.token_hex()
    Link.register("desk", lambda: desk)
    server = Link(("127.0.0.1", 0), key.encode()).get_server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    rows = [{"question": task.prompt, "answer": task.gold} for task in tasks]
    link = {"port": server.address[1], "key": key, "start": START, "rows": rows}
    (mark,) = peers.run_peer(system, link=link, budgets=[CALLS], seed=seed)
    if mark is None:
        raise RuntimeError(f"{system} finished no iteration in {CALLS} calls.")
    return mark


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--systems", nargs="+", choices=peers.SETTINGS, default=LEAN)
    options = parser.parse_args()
    rows = rows_of("banking", options.data)
    peers.install()
    header("Peer", "Seed", "Start", "Result", "Reported", "Calls", "Minutes", "Prompt characters")
    for seed in options.seeds:
        unsealed, sealed = split_of(rows, seed)
        model = answering_model(unsealed)
        start = accuracy(START, sealed, model)
        for system in options.systems:
            mark = evolved_by(system, model, unsealed, seed)
            scores = start, accuracy(mark["rendered"], sealed, model), mark["reported"]
            spend = mark["calls"], f"{mark['seconds'] / 60:.1f}", len(mark["rendered"])
            row(system, seed, *map("{:.2f}".format, scores), *spend)


if __name__ == "__main__":
    main()
