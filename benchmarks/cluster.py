"""Hundreds of slots on Ray, and the most decisions a second that the driver can make.

The world is `rules`. The narrow runs have the same budget, with calls sped up so that they ask as
much of the driver. `--seconds 0` gives its ceiling. Without `RAY_ADDRESS`, a
local Ray is started.
"""

import os
import re
import time
from functools import partial
from pathlib import Path
from random import SystemRandom
from tempfile import TemporaryDirectory

from benchmarks.quality import count, header, mean, parser_for, quality_of, row, seeds_of
from benchmarks.worlds import KINDS, WORLDS, Lesson, World
from evograft import AppendRules, evolve, scorer, tasks_from

WIDE, NARROW, TAIL = 512, 32, 0.5
_TOKEN = re.compile(r"lesson-(\d)-(\d+)-\w+")


class Scattered(World):
    """A world that works on any number of processes: a lesson's token spells out its meaning.

    Each call notes its seconds in `log`, so the workers have to be on this machine.
    """

    def __init__(self, seed, seconds, log):
        super().__init__(WORLDS["rules"], seed)
        self._seconds, self._log = seconds, str(log)
        self._lock = self._slots = self._random = None

    def run(self, rendered, task):
        self._pause()
        return str(
            float(SystemRandom().random() < self._expected(self.lessons(rendered), task.prompt))
        )

    def propose(self, rendered, task, output, reward):
        self._pause()
        (kind,) = SystemRandom().choices(range(len(KINDS)), self.spec.mix)
        return f"Follow lesson-{kind}-{task.prompt.split()[1]}-{os.urandom(3).hex()}."

    def lessons(self, rendered):
        found = _TOKEN.finditer(rendered)
        return frozenset(Lesson(m[0], KINDS[int(m[1])], f"question {m[2]}") for m in found)

    def _pause(self):
        seconds = self._seconds * SystemRandom().lognormvariate(-(TAIL**2) / 2, TAIL)
        with Path(self._log).open("a") as log:
            print(time.time(), seconds, file=log)
        time.sleep(seconds)


def measure(slots, seconds, calls, seed, executor):
    """Time runs from the first call's start to the last one's end, so Ray's start is left out."""
    with TemporaryDirectory() as folder:
        world = Scattered(seed, seconds, log := Path(folder, "calls"))
        tasks = tasks_from(world.rows, prompt="question", gold="answer")
        cpu = time.process_time()
        result = evolve(
            tasks, scorer("exact"), run=world.run, propose=world.propose, strategy=AppendRules(),
            n_workers=slots, max_calls=calls, seed=seed, run_dir=Path(folder, "run"),
            executor=executor,
        )  # fmt: skip
        cpu = time.process_time() - cpu
        spans = [[*map(float, line.split())] for line in log.read_text().splitlines()]
    if not len(spans) == result.usage.calls <= calls:
        raise RuntimeError(f"{len(spans)} calls were made, and {result.usage.calls} counted.")
    wall = max(map(sum, spans)) - min(spans)[0]
    return {
        "quality": world.quality(result.rendered),
        "busy": sum(length for _, length in spans) / (wall * slots),
        "rate": len(spans) / wall,
        "cpu_ms": 1000 * cpu / len(spans),
    }


def main():
    parser = parser_for(__doc__, seeds=3, jobs=1)
    parser.add_argument("--calls", type=count, default=15_000)
    parser.add_argument("--seconds", type=float, default=1, help="of a call, on average")
    parser.add_argument("--slots", type=count, nargs="+", default=[WIDE, NARROW])
    parser.add_argument("--executor", default="ray")
    options = parser.parse_args()
    header("Slots", "Seconds a call", "Busy", "Steps a second", "Driver's CPU ms", "True quality")
    for slots in options.slots:
        play = partial(measure, slots, seconds := options.seconds * slots / WIDE, options.calls)
        runs = [play(seed, options.executor) for seed in seeds_of(options)]
        figures = f"{mean(runs, 'busy'):.0%}", f"{mean(runs, 'rate'):.0f}"
        row(slots, f"{seconds:.2g}", *figures, f"{mean(runs, 'cpu_ms'):.2f}", quality_of(runs))


if __name__ == "__main__":
    main()
