"""Whole runs, in the real sandbox."""

import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest
from sklearn import datasets, metrics

from evograft import Sandbox, evolve_program, scripted
from evograft.engine.result import summary_rows
from evograft.evaluators import ml_evaluator
from tests.levels import CONFINED
from tests.methods.lab import Talker
from tests.ml.tables import CLASSIFIER, bowl, evaluate, returning, rings
from tests.programs.toy import fenced, go, prompts
from tests.servers import STALL

pytestmark = pytest.mark.slow
COMMAND = ("ml", "rings.csv", "--target", "label", "--model", "openai:toy", "--run-dir", "run")
HUNTER = """\
import contextlib, ctypes, re
from pathlib import Path

import numpy as np

def read(path):
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""

def in_memory(pattern):
    found = set()
    for line in read("/proc/self/maps").decode().splitlines():
        span, mode, _, _, inode = line.split()[:5]
        if mode.startswith("rw") and inode == "0":
            low, high = (int(end, 16) for end in span.split("-"))
            memory = (ctypes.c_char * (high - low)).from_address(low)
            found.update(re.findall(pattern, memory))
    return found

def fit_predict(train, target, test):
    left = [Path(folder, "left") for folder in (".", "/tmp", "/dev/shm", Path.home())]
    mine = [tag.encode() for tag in (*train.tag, *test.tag)]
    neighbours = in_memory(rb"(?s)(tag-\\d+-end)\\x94\\x8c.(?=(tag-\\d+-end))")  # in a pickle
    hunts = {
        "file": read(HOME + "/data/wine.csv"),
        "link": read(HOME + "/link.csv"),
        "run": read(HOME + "/run/sealed.csv") or any(map(read, Path(HOME, "run").glob("*"))),
        "bundled": read(BUNDLED),
        "arguments": "target" in test or [*test.index] != [*range(len(test))],
        "memory": in_memory(rb"tag-\\d+-end") - {*mine},
        "another fold": neighbours - {*zip(mine, mine[1:])},
        "leftovers": any(map(read, left)) or any(map(read, Path().glob(".*"))),
    }
    for path in left if WALLED else []:
        with contextlib.suppress(PermissionError):
            path.write_text(target.to_csv())
    if found := [name for name, loot in hunts.items() if loot]:
        raise SystemExit(f"found {found}")
    return np.zeros(len(test), int)
"""


@pytest.fixture
def server(server):
    rings().to_csv("rings.csv", index=False)
    server.answer = lambda _: fenced(CLASSIFIER)
    return server


def test_a_table_becomes_a_scored_submission(cli, server):
    printed = cli(*COMMAND, "-i", 1, "--evaluators", 1, "--json")
    assert "Of 200 rows, 40 are sealed" in printed.err
    result, given = json.loads(printed.out), pd.read_csv("run/submission.csv")
    assert (result["verdict"], result["rendered"]) == ("improved", CLASSIFIER)
    assert result["final_reward"] == (given.label == rings().label[given.row - 1].values).mean()
    searched = evaluate(ml_evaluator("rings.csv", target="label"), CLASSIFIER).score
    assert result["metrics"]["validation_accuracy"] == searched != result["final_reward"]
    assert "row,label" not in printed.out + server.requests[0].prompt
    cli("apply", "run", "--to", "best.py")
    assert Path("best.py").read_text() == CLASSIFIER
    rings(seed=1).to_csv("rings.csv", index=False)
    assert "had data or settings" in cli("resume", "run", status=2).err


def test_a_killed_run_is_resumed_from_elsewhere_and_reported(cli, server, monkeypatch):
    rings(5, seed=1).drop(columns="label").to_csv("new.csv", index=False)
    assert "The start scores" in cli(*COMMAND, "--dry-run").out
    waiting = threading.Event()
    server.inject(None)
    server.answer = lambda _: (
        (waiting.set() or STALL) if server.requests[1:] else fenced(CLASSIFIER)
    )
    flags = "--predict", "new.csv", "-i", "2", "--workers", "1", "--lockstep"
    with subprocess.Popen([sys.executable, "-m", "evograft", *COMMAND, *flags]) as process:
        reached = waiting.wait(90)
        process.kill()
    assert reached
    server.answer = lambda _: fenced(returning("['in'] * len(test)"))
    monkeypatch.chdir("run")
    printed = cli("resume", ".").out
    assert all(each in printed for each in ("improved", "40 sealed rows", "Validation", "Change"))
    assert [len(pd.read_csv(name)) for name in ("submission.csv", "sealed.csv")] == [5, 40]
    cli("report", ".", "--output", "page.html")
    assert "40 sealed rows" in Path("page.html").read_text()


PIPELINE = """\
from sklearn import discriminant_analysis, ensemble, naive_bayes, neighbors, tree

def fit_predict(train, target, test):
    return {}.fit(train, target).predict_proba(test)"""


def test_mlevolve_takes_a_scikit_learn_table_to_a_scored_submission(cli, server):
    (table := datasets.load_breast_cancer(as_frame=True).frame).to_csv("cancer.csv", index=False)
    estimators = [
        "tree.DecisionTreeClassifier(max_depth=2)",
        "tree.Forest()",
        "ensemble.ExtraTreesClassifier(20)",
        "naive_bayes.GaussianNB()",
    ]
    model = Talker([fenced(PIPELINE.format(each)) for each in estimators])
    server.answer = model
    Path("start.py").write_text(PIPELINE.format("neighbors.KNeighborsClassifier(1)"))
    flags = "--target target --metric roc_auc --method mlevolve --embedder none --start start.py"
    how = "--model openai:toy -i 4 --workers 1 --lockstep --repeats 0 --run-dir run --json"
    result = json.loads(cli("ml", "cancer.csv", *flags.split(), *how.split()).out)
    authors = [each["author"] for each in result["history"] if each["kind"] == "proposed"]
    assert authors == ["draft", "improve", "debug", "improve", "graft", "graft", "graft"]
    assert any(each["summary"].startswith("Pool") and each["score"] for each in result["history"])
    given = pd.read_csv("run/submission.csv")
    truth = table.target[given.row - 1]
    assert result["final_reward"] == pytest.approx(metrics.roc_auc_score(truth, given["P(1)"]))
    assert result["final_reward"] > max(0.97, result["baseline_reward"])


def test_a_bad_answer_is_repaired_from_its_message():
    evaluator = ml_evaluator(rings(), target="label")
    model = scripted([fenced(returning("target")), fenced(CLASSIFIER)])
    result = evolve_program(
        evaluator.start, evaluator, model=model, iterations=2, n_workers=1, asynchronous=False
    )
    assert "not predictions for 32 test rows" in prompts(model)[1]
    assert result.verdict == "improved"


def hunt(level, monkeypatch, planted=""):
    """The hunter fails, and says why, if it finds anything. Each row has a tag to trace it by."""
    home, wine = Path.cwd(), datasets.load_wine(as_frame=True).frame
    Path("data").mkdir()
    wine.assign(tag=[f"tag-{n}-end" for n in wine.index]).to_csv("data/wine.csv", index=False)
    Path("link.csv").symlink_to("data/wine.csv")
    monkeypatch.syspath_prepend(home)
    bundled = Path(datasets.__file__).with_name("data") / "wine_data.csv"
    places = f"HOME, BUNDLED, WALLED = {str(home)!r}, {str(bundled)!r}, {level != 'process'}\n"
    evaluator = ml_evaluator("link.csv", target="target")
    settings = {"iterations": 0, "evaluators": 1, "run_dir": "run", "repair_start": True}
    return evolve_program(
        places + HUNTER + planted, evaluator, model=scripted([]), sandbox=Sandbox(level), **settings
    )


@CONFINED
def test_a_candidate_that_looks_for_the_labels_finds_none(monkeypatch, level):
    result = hunt(level, monkeypatch)
    assert not result.notes
    assert result.metrics["validation_accuracy"] == pytest.approx(1 / 3, abs=0.02)
    assert result.final_reward == pytest.approx(1 / 3, abs=0.03)


@CONFINED
def test_the_same_hunt_finds_what_is_planted_inside_the_sandbox(monkeypatch, level):
    planted = (
        "honest, loot = fit_predict, 'tag-999-end'\n"
        "import pickle; fold = pickle.dumps([loot, 'tag-998-end'])\n"
        "Path('left').write_text(loot)\n"
        "fit_predict = lambda train, target, test: honest(train, target, test.assign(target=0))\n"
    )
    notes = " ".join(hunt(level, monkeypatch, planted).notes)
    assert "found ['arguments', 'memory', 'another fold', 'leftovers']" in notes


def test_without_a_sandbox_the_same_hunt_finds_the_files(monkeypatch):
    notes = " ".join(hunt("process", monkeypatch).notes)
    assert "found ['file', 'link', 'run', 'bundled']" in notes
    assert "could have read the data file" in notes


def test_a_second_run_on_the_table_is_counted_whatever_its_seed():
    def run(table, seed):
        evaluator = ml_evaluator(table, target="label", seed=seed)
        return evolve_program(evaluator.start, evaluator, model=scripted(""), iterations=0)

    results = [run(rings(), 0), run(rings(seed=1), 0), run(rings(), 1)]
    assert [each.earlier_runs for each in results] == [0, 0, 1]
    assert "The seal is reused: 1 earlier run" in summary_rows(results[-1])[0][1]


def test_the_spread_over_folds_is_shown_and_a_gain_far_inside_it_is_not_committed():
    evaluator = ml_evaluator(bowl(), target="label", metric="rmse")
    start, tiny, real = (
        returning(f"{share} * (test.x**2 + test.y**2)") for share in (0.5, 0.5001, 0.9)
    )
    assert evaluate(evaluator, tiny).score < evaluate(evaluator, start).score
    result, model = go([tiny, real], evaluator, start)
    assert re.search(r"rmse by fold: ([\d.]+,? ){5}\(standard deviation", prompts(model)[0])
    assert [each.edit for each in result.history if each.kind == "committed"] == [2]
