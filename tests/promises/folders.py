"""Makes a small run of each kind, with its inputs and what the commands said of it.

`python -m tests.promises.folders` writes those that the present format lacks. A released one is
never written again. The models are simulated, but for the learners' tiny network.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from contextlib import chdir
from itertools import count
from pathlib import Path

from evograft.demos import prompt_tasks, shop_agent, tiny_sums
from evograft.storage.journal import FORMAT
from tests import toy
from tests.ml.tables import CLASSIFIER, rings
from tests.programs import toy as programs
from tests.promises.killing import COLOURS, KILLED, Trap
from tests.quant.market import MOMENTUM, prices
from tests.servers import BAD_KEY, ModelServer
from tests.training.classroom import as_file

HERE = Path(__file__).parent
ORIGIN = Path("/tmp/evograft-fixture")  # a run's folder names its inputs by absolute paths
READINGS = "status", "log --all", "diff", "show"
_EDIT = "<replace><old>no</old><new>yes</new></replace>"
_numbers = count(1)
KINDS = {
    "prompt": ("evolve tasks.csv --no-examples --max-calls 100", toy.answer),
    "stopped": ("evolve tasks.csv --no-examples --max-calls 200", toy.answer),
    "routine": (
        "evolve dates.csv --score exact --method gepa --max-calls 60",
        prompt_tasks.date_reply,
    ),
    "recipe": (
        "evolve dates.csv --score exact --method mem0 --setting embedder=none --max-calls 60",
        prompt_tasks.date_reply,
    ),
    "folder": (
        "evolve tasks.csv --start skill --run-cmd 'cat word.txt' --max-calls 60",
        lambda _: _EDIT,
    ),
    "agent": (
        "evolve --env shop --method evoskill --tool-calls text --max-calls 300",
        shop_agent.reply,
    ),
    "program": (
        "program project/start.py project/evaluator.py -i 3",
        lambda _: programs.fenced(f"x = {next(_numbers)}"),
    ),
    "memory": (
        "program project/start.py project/evaluator.py --method asi-evolve --embedder none -i 2",
        lambda _: programs.fenced(f"x = {next(_numbers)}"),
    ),
    "ml": ("ml rings.csv --target label -i 1", lambda _: programs.fenced(CLASSIFIER)),
    "quant": ("quant prices.csv -i 1", lambda _: programs.fenced(MOMENTUM)),
    "learner": (
        "evolve sums.csv --model local:model --method supervised --max-calls 200 "
        "--setting rank=1 --setting learning_rate=0.01",
        str,
    ),
}


def _write_inputs():
    for name, tasks in (
        ("dates", prompt_tasks.date_arguments()["tasks"]),
        ("sums", tiny_sums.demonstrations()),
        ("serials", tiny_sums.sums_and_serial_numbers()[60:140]),
    ):
        Path(as_file(tasks)).rename(f"{name}.csv")
    Path(as_file(toy.tasks(120, COLOURS))).rename("colours.csv")
    as_file(toy.tasks())
    programs.project(word_txt="no").rename("skill")
    programs.project(start_py=programs.START, evaluator_py=programs.EVALUATOR)
    rings(60).to_csv("rings.csv", index=False)
    prices(200).to_csv("prices.csv")


def make(kind, archive):
    line, answer, *_ = (KINDS | KILLED)[kind]
    trap = Trap(KILLED[kind]) if kind in KILLED else None

    def evograft(words):
        command = [sys.executable, "-m", "evograft", *shlex.split(words), "--json"]
        with subprocess.Popen(
            command, env=os.environ | server.environment, stdout=subprocess.PIPE
        ) as process:
            if trap and words.startswith(line):
                trap.kill(process)
            return process.stdout.read()

    model_folder = tiny_sums.folder().absolute() if "local:" in line else None
    ORIGIN.mkdir()
    with chdir(ORIGIN), ModelServer(trap or answer) as server:
        _write_inputs()
        if model_folder:
            shutil.copytree(model_folder, "model")
        if kind == "stopped":
            server.inject(*[None] * 110, *[BAD_KEY] * 10)
        model = "" if model_folder else "--model openai:toy"
        workers = "" if trap else "--workers 2"
        evograft(f"{line} {model} {workers} --lockstep --run-dir run")
        said = {verb: json.loads(evograft(f"{verb} run")) for verb in READINGS}
        Path("said.json").write_text(json.dumps(said))
        named = {word.split("/")[0] for word in line.split()} - {"model"}
        with tarfile.open(archive, "w:xz") as tar:
            for name in sorted(filter(os.path.exists, {"run", "said.json", *named})):
                tar.add(name, filter=lambda each: each.replace(uname="", gname="", deep=False))
    shutil.rmtree(ORIGIN)


if __name__ == "__main__":
    (folder := HERE.absolute() / f"format-{FORMAT}").mkdir(exist_ok=True)
    for kind in KINDS | KILLED:
        if not (archive := folder / f"{kind}.tar.xz").exists():
            make(kind, archive)
