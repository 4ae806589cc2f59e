import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from evograft import AppendRules, InputError, LLMAgent, SingleSlot, reflector, scorer, scripted
from evograft.core.artifact import Artifact
from evograft.core.settings import text_list, whole
from evograft.engine import resume
from evograft.engine.result import read_run
from evograft.methods import Method, Routine
from evograft.methods.routine import Proposal
from evograft.search import Head
from tests import toy
from tests.engine import killing
from tests.promises.killing import Snapshot


def interrupted(calls, **changes):
    with pytest.raises(KeyboardInterrupt):
        toy.go(run_dir="run", on_event=toy.interrupt_after(calls), **changes)


@pytest.mark.parametrize("stops", [(1,), (30, 70), (110,)])
def test_a_resumed_lockstep_run_is_the_uninterrupted_run(stops):
    def through(model):
        return {"agent": LLMAgent(model), "run": None, "propose": None}

    whole = toy.go(**through(scripted(toy.answer)))
    model = scripted(toy.answer)
    for calls in stops:
        interrupted(calls, **through(model))
    resumed = toy.go(run_dir="run", **through(model))
    assert (resumed.history, resumed.final_reward) == (whole.history, whole.final_reward)
    assert resumed.usage.calls == len(model.requests) == whole.usage.calls
    assert resumed.usage.tokens == whole.usage.tokens


@pytest.mark.thorough
def test_the_best_so_far_can_be_read_while_it_runs_and_two_writers_cannot_meet():
    seen = []

    def on_event(event):
        if event.decision and event.decision.kind == "committed" and not seen:
            seen.append(read_run(event.run_dir))
            with pytest.raises(InputError, match="being run already"):
                toy.go(run_dir="run")

    toy.go(run_dir="run", on_event=on_event)
    assert seen[0].state == "running"
    assert "Handle" in seen[0].best["rules"]


def test_a_finished_run_costs_nothing_more():
    first, run = toy.go(run_dir="run"), toy.Counted(toy.run)
    assert toy.go(run_dir="run", run=run) == first
    assert not run.calls


@pytest.mark.thorough
def test_a_raised_budget_extends_a_finished_run_and_says_that_the_seal_is_used():
    tasks = toy.tasks(160, [f"colour{i}" for i in range(16)])
    first = toy.go(tasks=tasks, run_dir="run", max_calls=60)
    second = toy.go(tasks=tasks, run_dir="run", max_calls=900)
    assert second.history[: len(first.history)] == first.history
    assert second.rendered.count("Handle") > first.rendered.count("Handle")
    assert first.usage.calls < second.usage.calls <= 900
    assert ["used before" in " ".join(each.notes) for each in (first, second)] == [False, True]
    assert toy.git("run", "show", "stable:rules") == second.rendered


def test_an_extension_that_changes_nothing_leaves_the_sealed_tasks_alone():
    first = toy.go(run_dir="run", max_calls=400)
    sealed = Snapshot().told("sealed")
    second = toy.go(run_dir="run", max_calls=800)
    assert second.artifact == first.artifact != first.start
    assert Snapshot().told("sealed") == sealed
    assert (second.final_reward, second.notes) == (first.final_reward, first.notes)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (
            {"tasks": [*toy.tasks(59), replace(toy.tasks()[59], gold="no")]},
            "60: its gold was 'yes'",
        ),
        ({"strategy": AppendRules(toy.START, max_chars=12)}, "max_chars=12"),
        ({"tasks": toy.tasks(61)}, "60 tasks, not 61"),
        ({"strategy": AppendRules("Other.")}, "start"),
        ({"seed": 1}, "seed"),
        ({"held_out_frac": 0.5}, "held-out share"),
        ({"reward": scorer("contains")}, "scorer"),
        ({"policies": {"selection": Head()}}, "policies"),
    ],
)
def test_a_change_that_would_falsify_the_evidence_is_refused_by_name(changes, named):
    interrupted(20)
    with pytest.raises(InputError, match=named):
        toy.go(run_dir="run", **changes)
    assert toy.go(run_dir="run").final_reward == 1


@pytest.mark.thorough
def test_another_model_is_refused_before_it_is_called():
    def through(model):
        return {"run": lambda text, task: model(f"{text}\n{task.prompt}")}

    interrupted(20, **through(scripted(toy.answer, name="big")))
    small = scripted(toy.answer, name="small")
    with pytest.raises(InputError, match="used the model big, and now uses small"):
        toy.go(run_dir="run", **through(small))
    assert not small.requests
    warm = scripted(toy.answer, name="big")
    warm.temperature = 0.7
    with pytest.raises(InputError, match=r"now uses big at temperature 0\.7"):
        toy.go(run_dir="run", **through(warm))
    assert toy.go(run_dir="run", **through(scripted(toy.answer, name="big"))).final_reward == 1


def test_a_model_that_joins_after_a_resume_is_named_in_the_result():
    def through(name):
        planner, solver = scripted("go", name="planner"), scripted(toy.answer, name=name)
        return {"run": lambda text, task: planner("?") and solver(f"{text}\n{task.prompt}")}

    interrupted(20, **through("big"))
    assert "small was first used after" in " ".join(toy.go(run_dir="run", **through("small")).notes)


def test_a_cap_that_bought_nothing_leaves_the_folder_as_new():
    model = scripted(toy.answer)
    through = {"agent": LLMAgent(model), "run": None, "propose": None, "run_dir": "run"}
    model.max_tokens = 100_000
    with pytest.raises(InputError, match="too small"):
        toy.go(**through, max_tokens=90_000)
    assert "too small" in read_run(Path("run")).fault
    model.max_tokens = 100
    result = toy.go(**through, max_tokens=90_000)
    assert (result.final_reward, result.notes) == (1, ())


def test_a_lost_ledger_is_rebuilt_with_the_same_hashes():
    interrupted(100)
    before = toy.git("run", "rev-parse", "dev")
    shutil.rmtree("run/ledger")
    toy.go(run_dir="run")
    assert before in toy.git("run", "rev-list", "dev")


def test_a_newer_format_is_refused():
    toy.go(run_dir="run")
    with closing(sqlite3.connect("run/journal.sqlite")) as journal:
        journal.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="Upgrade evograft"):
        toy.go(run_dir="run")


@pytest.mark.thorough
def test_saved_state_is_the_whole_state(monkeypatch):
    whole = toy.go(**killing.WORLD)
    save = resume.SearchRecorder._save

    def save_and_reload(self):
        save(self)
        self._search.restore(self._search.state())

    monkeypatch.setattr(resume, "SAVE_EVERY", 1)
    monkeypatch.setattr(resume.SearchRecorder, "_save", save_and_reload)
    assert toy.go(**killing.WORLD).history == whole.history


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_a_killed_run_resumes(seed, tmp_path):
    killing.check_kill(seed, tmp_path)


@pytest.mark.thorough
def test_a_full_disk_leaves_the_run_resumable(tmp_path):
    stopped = killing.start(tmp_path, lockstep=False, file_limit=400_000)
    assert "Check that its disk has room" in stopped.communicate()[1]
    assert killing.finish(tmp_path, lockstep=False).final_reward > 0.5


@pytest.mark.thorough
def test_a_torn_last_record_is_dropped_and_that_is_said(tmp_path):
    killing.kill_after(killing.start(tmp_path, lockstep=False), tmp_path, calls=60)
    with (tmp_path / "run/journal.sqlite-wal").open("r+b") as log:
        log.truncate(log.seek(0, 2) - 2_000)
    events = []
    result = toy.go(**killing.WORLD, run_dir=tmp_path / "run", on_event=events.append)
    assert result.final_reward > 0.5
    assert "last record was cut short" in events[0].message


@dataclass
class Ranking:
    ranked: list[tuple[float, Proposal]] = field(default_factory=list)


@dataclass(frozen=True)
class Sampling:
    sample: int = whole(4)
    colours: tuple[str, ...] = text_list()


class Ranker(Routine):
    async def turn(self):
        parent = self.state.ranked[-1][1] if self.state.ranked else self.start
        rule = f"Handle {toy.COLOURS[len(self.state.ranked) % 3]}."
        child = Artifact({key: f"{text}\n{rule}" for key, text in parent.artifact.items()})
        proposal = self.propose(parent, child, "ranker")
        rollouts = await self.run(child, range(self.settings.sample))
        self.state.ranked.append((sum(each.reward for each in rollouts), proposal))
        self.commit(proposal, "")


RANKER = {
    "method": Method(name="ranker", on_tasks=Ranker.assembler(Ranking), settings=Sampling),
    "strategy": SingleSlot(toy.START),
    "propose": reflector(scripted("")),
    "max_calls": 60,
}


def test_a_method_whose_state_has_nested_types_resumes():
    interrupted(20, **RANKER)
    assert toy.go(run_dir="run", **RANKER).history == toy.go(**RANKER).history


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (None, {"sample": 4}),
        ({"sample": 4}, None),
        ({"colours": "red, blue"}, {"sample": 4, "colours": ["red", "blue"]}),
    ],
)
def test_a_default_setting_may_be_spelled_out_on_a_resume(first, then):
    interrupted(20, **RANKER, settings=first)
    with pytest.raises(InputError, match="method's settings"):
        toy.go(run_dir="run", **RANKER, settings={"sample": 5})
    assert toy.go(run_dir="run", **RANKER, settings=then).final_reward == 1
