"""A stopped run goes on after an upgrade that changes its search's state, choices or wording."""

import json
import sqlite3
from contextlib import closing
from itertools import count

import pytest

from evograft import InputError, LLMAgent, evolve, reflector, scripted
from evograft.core.steps import SearchDone
from evograft.demos import AGENTS, prompt_tasks, sums
from evograft.engine import resume
from evograft.methods import Method, routine
from evograft.methods.prompts import gepa
from evograft.methods.registry import METHODS, get_method
from evograft.methods.weights import sia
from evograft.operators import ask, programs
from evograft.search.edits.search import EditSearch
from evograft.search.population import PopulationSearch
from tests import toy
from tests.methods import lab
from tests.promises.folders import HERE
from tests.promises.killing import ASIDE, COLOURS, Snapshot
from tests.promises.test_folders import (
    assert_keeps_what_was_committed,
    check_killed,
    is_taken_up,
    resumed,
    unpack,
)

PLAIN = {name: get_method(name) for name in METHODS if get_method(name).trains == "never"}
ROUTINES = [n for n, m in PLAIN.items() if not m.on_programs and m.kind != "solver"]
POPULATIONS = [name for name, method in PLAIN.items() if method.on_programs]


def released(kind):
    return HERE / "format-1" / f"killed-{kind}.tar.xz"


def killed(monkeypatch, run, due):
    """Stops `run()` at the end of the first batch that is `due`, and saves nothing, as a kill."""
    turn = resume.SearchRecorder.transaction

    def or_die(self, budget):
        if due(Snapshot()):
            raise KeyboardInterrupt
        return turn(self, budget)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(resume.SearchRecorder, "transaction", or_die)
        patch.setattr(resume.SearchRecorder, "close", lambda _: None)
        run()
    return Snapshot()


def upgrade(monkeypatch):
    monkeypatch.setattr(resume, "VERSION", "later")


def draw_otherwise(monkeypatch):
    restore = routine.Routine.restore

    def changed(self, state):
        restore(self, state)
        self.random.seed(self.status.seed + 1)

    monkeypatch.setattr(routine.Routine, "restore", changed)


def assert_went_on(before):
    after = Snapshot()
    new = after.history[len(before.history) :]
    assert after.history[: len(before.history)] == before.history
    assert len(after.calls) > len(before.calls) and new and not after.open
    numbers = [each["edit"] for each in after.history if each["kind"] == "proposed"]
    assert len(numbers) == len({*numbers})
    assert all(is_taken_up(each, before, after) for each in before.undecided)
    return after


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "module", "name"), [("routine", gepa, "_REFLECT"), ("program", programs, "_SYSTEM")]
)
def test_a_paid_reply_is_used_though_its_request_is_worded_anew(
    kind, module, name, cli, server, monkeypatch
):
    monkeypatch.setattr(module, name, f"Reworded. {getattr(module, name)}")
    check_killed(released(kind), cli, server)
    assert any("Reworded." in request.prompt for request in server.requests)


@pytest.mark.slow
def test_a_reply_that_was_misread_is_read_again(cli, server, monkeypatch):
    monkeypatch.setattr(
        routine,
        "parse_new_text",
        lambda text, old: ask.parse_new_text(text.replace(ASIDE, ""), old),
    )
    before, after = check_killed(released("misread"), cli, server)
    first = next(
        each for each in after.history[len(before.history) :] if each["kind"] == "proposed"
    )
    assert first["patch"].count("Handle") == 2 and "as you ask" not in first["patch"]
    assert first["edit"] > max(each["edit"] or 0 for each in before.history)


@pytest.mark.slow
@pytest.mark.parametrize("saved", [False, True], ids=["killed", "saved"])
@pytest.mark.parametrize("name", ROUTINES)
def test_a_routine_goes_on_though_it_now_chooses_otherwise(name, saved, monkeypatch):
    def run():
        if PLAIN[name].on_agents:
            given = AGENTS.get(name, sums).arguments(name)
        else:
            given = prompt_tasks.date_arguments() | {"max_calls": 700}
        return evolve(**given | {"method": name}, run_dir="run")

    monkeypatch.setattr(resume, "SAVE_EVERY", 1 if saved else 10**6)
    before = killed(monkeypatch, run, lambda now: now.committed or now.undecided)
    upgrade(monkeypatch)
    draw_otherwise(monkeypatch)
    result = run()
    after = assert_went_on(before)
    commits = [each["artifact"] for each in after.committed]
    assert not commits or dict(result.artifact) == commits[-1]


@pytest.mark.thorough
def test_a_routine_whose_state_cannot_be_loaded_is_replayed_from_its_start(monkeypatch):
    def run():
        given = prompt_tasks.date_arguments() | {"max_calls": 700, "method": "gepa"}
        return evolve(**given, run_dir="run")

    monkeypatch.setattr(resume, "SAVE_EVERY", 1)
    before = killed(monkeypatch, run, lambda now: now.committed)
    with closing(sqlite3.connect("run/journal.sqlite")) as journal, journal:
        journal.execute("UPDATE facts SET value = replace(value, 'merge_due', 'gone')")
    upgrade(monkeypatch)
    run()
    assert_keeps_what_was_committed(before, assert_went_on(before))


def test_a_search_that_chooses_otherwise_with_no_upgrade_is_refused(monkeypatch):
    def run():
        return evolve(**prompt_tasks.date_arguments(), method="gepa", run_dir="run")

    before = killed(monkeypatch, run, lambda now: now.undecided)
    draw_otherwise(monkeypatch)
    with pytest.raises(InputError, match="does not repeat the choices"):
        run()
    assert Snapshot().steps == before.steps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in POPULATIONS), ("default", {"evolve_prompts": True})],
)
def test_a_population_is_rebuilt_from_its_steps(name, options, monkeypatch):
    model = lab.Talker()

    def run():
        return lab.run(name, model, 12, n_workers=2, embedder=None, run_dir="run", **options)

    before = killed(monkeypatch, run, lambda now: len(now.committed) > 1 and now.writing)
    upgrade(monkeypatch)
    refuse_first_state(monkeypatch, PopulationSearch)
    result = run()
    assert_keeps_what_was_committed(before, after := assert_went_on(before))
    assert result.iterations == len(model.for_code) == 12
    assert result.final_reward == 12
    told = [s["note"]["n"] for s in after.steps.values() if s["operator"] == "evaluate"]
    assert len(told) == len({*told})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["program", "quant"])
def test_a_finished_population_is_rebuilt_and_extended(kind, cli, server, monkeypatch):
    unpack(HERE / "format-1" / f"{kind}.tar.xz")
    before, server.answer = Snapshot(), lambda _: "```python\nx = -1\n```"
    refuse_first_state(monkeypatch, PopulationSearch)
    after = resumed(cli, server, before, "-i", before.facts["limits"]["iterations"] + 1)
    old, new = before.facts["result"], after.facts["result"]
    assert (new["rendered"], new["final_reward"]) == (old["rendered"], old["final_reward"])
    assert new["iterations"] == old["iterations"] + 1
    assert after.told("sealed") == before.told("sealed")
    assert "used before" not in str(new["notes"])


def refuse_first_state(monkeypatch, kind):
    """Its state has changed shape, and loading the old one fails when it is half done."""
    restore, loads = kind.restore, count()

    def changed(self, state):
        is_first = not next(loads)
        restore(self, state)
        if is_first:
            raise KeyError("an old field")

    monkeypatch.setattr(kind, "restore", changed)


class Heir:
    """In place of the default search's own recovery: it keeps the last commit, and stops."""

    def __init__(self, monkeypatch):
        self.told, self.past, self.state = [], [], None
        refuse_first_state(monkeypatch, EditSearch)
        monkeypatch.setattr(EditSearch, "recover", lambda *given: self.recover(*given))
        monkeypatch.setattr(EditSearch, "ask", lambda *_: SearchDone("solved"))
        monkeypatch.setattr(EditSearch, "tell", lambda _, *told: self.told.append(told) or [])
        monkeypatch.setattr(EditSearch, "best", lambda _: self.decisions("committed")[-1].artifact)

    def recover(self, search, past):
        self.past, self.state = past, search.state()

    def decisions(self, *kinds):
        return [d for each in self.past for d in each.decisions if not kinds or d.kind in kinds]


def on_colours(**changes):
    return toy.go(tasks=toy.tasks(120, COLOURS), run_dir="run", **changes)


@pytest.mark.parametrize("save_every", [1, 10**6])
def test_recover_gets_a_search_as_it_was_built_and_the_whole_past(save_every, monkeypatch):
    monkeypatch.setattr(resume, "SAVE_EVERY", save_every)
    built, build = [], EditSearch.__init__

    def noting(self, *given, **named):
        build(self, *given, **named)
        built.append(self.state())

    monkeypatch.setattr(EditSearch, "__init__", noting)
    before = killed(monkeypatch, on_colours, lambda now: now.committed)
    upgrade(monkeypatch)
    heir = Heir(monkeypatch)
    on_colours()
    assert heir.state == built[-1]
    assert [d.summary for d in heir.decisions()] == [each["summary"] for each in before.history]
    opened = [each.outcome is None for each in heir.past]
    assert opened == [False] * (len(before.steps) - len(before.open)) + [True] * len(before.open)
    assert [step for step, _ in heir.told] == [each.step for each in heir.past[-len(before.open) :]]


@pytest.mark.slow
def test_sealed_rollouts_are_kept_and_stay_unseen(cli, server, monkeypatch):
    unpack(released("sealed"))
    before, heir = Snapshot(), Heir(monkeypatch)
    result = json.loads(cli("resume", "run", "--json").out)
    assert heir.past and not heir.told
    assert "sealed" not in {each.step.operator for each in heir.past}
    assert Snapshot().told("sealed") == 2 * result["sealed_tasks"] > before.told("sealed")
    assert "used before" not in str(result["notes"])


@pytest.mark.thorough
@pytest.mark.parametrize("plain", [False, True], ids=["model", "function"])
def test_only_a_reply_that_measures_nothing_may_answer_another_request(plain, monkeypatch):
    asked = []

    def answer(prompt):
        asked.append(prompt)
        return toy.answer(prompt)

    def run():
        propose = reflector(answer if plain else scripted(answer), examples=False)
        return on_colours(agent=LLMAgent(scripted(answer)), run=None, propose=propose)

    def measures_and_writes(now):
        return now.writing and len(now.open) > len(now.writing)

    before = killed(monkeypatch, run, measures_and_writes)
    with closing(sqlite3.connect("run/journal.sqlite")) as journal, journal:
        journal.execute("UPDATE calls SET request = 'old ' || request")
    upgrade(monkeypatch)
    run()
    again = {step for _, step, *_ in Snapshot().calls[len(before.calls) :]}
    assert again & before.open.keys() == before.open.keys() - before.writing


@pytest.mark.slow
def test_a_learner_in_a_released_sia_run_has_to_beat_the_pair_that_was_committed(cli, server):
    before, after = check_killed(released("sia"), cli, server)
    measured = [
        step["artifact"]
        for step in after.steps.values()
        if step["operator"] == "measure" and step["note"].get("move") == 1
    ]
    assert "next move is grpo" in next(e["summary"] for e in after.history if "next move" in str(e))
    assert measured[:10] == [before.committed[-1]["artifact"]] * 10


class Harnesses(sia.Sia):
    """The default search takes both sides, so that nothing is trained."""

    other_choices = 0

    def build_move(self, name, start, seed=0):
        return super().build_move("default", start, seed + self.other_choices)


@pytest.mark.thorough
@pytest.mark.parametrize("save_every", [1, 10**6])
def test_sia_starts_a_move_again_from_what_it_committed(save_every, monkeypatch):
    monkeypatch.setattr(sia, "Sia", Harnesses)
    method = Method(on_tasks=sia.assemble, settings=sia.SiaSettings)

    def run():
        return on_colours(method=method, settings={"round": 60}, max_calls=900)

    monkeypatch.setattr(resume, "SAVE_EVERY", save_every)
    before = killed(monkeypatch, run, lambda now: now.committed)
    upgrade(monkeypatch)
    state, restore = EditSearch.state, EditSearch.restore
    monkeypatch.setattr(EditSearch, "state", lambda self: json.dumps({"new": state(self)}))
    monkeypatch.setattr(EditSearch, "restore", lambda s, new: restore(s, json.loads(new)["new"]))
    monkeypatch.setattr(Harnesses, "other_choices", 99)
    result = run()
    assert len(assert_went_on(before).committed) > len(before.committed)
    (text,) = before.committed[-1]["artifact"].values()
    assert {*text.splitlines()} < {*result.rendered.splitlines()}
