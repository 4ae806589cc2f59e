"""`evolve_prompts`, with simulated models."""

import json
import re
import zlib
from collections import Counter
from itertools import cycle
from pathlib import Path

import pytest

from evograft import InputError, Memory
from evograft.methods.registry import METHODS, get_method
from tests.methods.lab import Talker, run
from tests.programs import toy

USEFUL = "Raise x."
IDEAS = "Add comments.", USEFUL, "Be brief.", "Be bold.", "Use short names."
ASKS = "<guidance>"


def guidance_in(prompt):
    return found[1] if (found := re.search(r"# Guidance\n.*?: (.*)", prompt)) else ""


def guiding(*texts):
    """For a `Talker`: it offers these in turn."""
    offers = cycle(texts)
    return lambda prompt: f"<guidance>{next(offers)}</guidance>" if ASKS in prompt else "Go on."


def obedient(prompt):
    """A function of the prompt alone, which gains only under the useful guidance."""
    if ASKS in prompt:
        newest = max(map(int, re.findall(r"With guidance (\d+),", prompt)), default=0)
        return f"<guidance>{IDEAS[newest % len(IDEAS)]}</guidance>"
    x = int(re.match(r"x = (\d+)", toy.current(prompt))[1]) + (guidance_in(prompt) == USEFUL)
    return toy.fenced(f"x = {x}  # {zlib.crc32(prompt.encode())}")


def stubborn(prompt):
    """As `obedient`, but what does not gain is unusable, and so takes no evaluation."""
    heeded = ASKS in prompt or guidance_in(prompt) == USEFUL
    return obedient(prompt) if heeded else toy.fenced(toy.current(prompt).strip())


def recording(model):
    prompts = []
    return lambda prompt: prompts.append(prompt) or model(prompt), prompts


def logged(result):
    return [each for each in result.history if each.reason == "guidance"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("writer", "calls", "seed"),
    [(stubborn, 46, 0), *(pytest.param(obedient, 80, n, marks=pytest.mark.slow) for n in range(3))],
)
def test_it_beats_the_same_budget_and_uses_the_useful_guidance_most(writer, calls, seed):
    model, prompts = recording(writer)
    plain = run("default", writer, None, max_calls=calls, seed=seed)
    result = run("default", model, None, max_calls=calls, seed=seed, evolve_prompts=True)
    assert result.final_reward > plain.final_reward + 5
    used = Counter(guidance_in(prompt) for prompt in prompts if ASKS not in prompt)
    assert (result.usage.calls, result.iterations) == (calls, used.total())
    assert 0 < calls - used.total() <= used.total() / 10
    ((commonest, gains),) = used.most_common(1)
    assert commonest == USEFUL
    assert f'"{USEFUL}" With it, {gains} of {gains} children beat' in result.notes[0]
    assert f"With none, 0 of {used['']} children" in result.notes[0]


@pytest.mark.slow
def test_the_worst_guidance_is_replaced_and_the_empty_one_never():
    model, prompts = recording(stubborn)
    result = run("default", model, 70, evolve_prompts=True)
    assert "It replaces guidance 1, with which 0 of" in logged(result)[3].evidence
    for prompt in [prompt for prompt in prompts if ASKS in prompt][3:]:
        records = re.findall(r"^With .* unusable\.(.*)", prompt, re.MULTILINE)
        assert (len(records), records[0]) == (4, "")
        assert f" {USEFUL}" in records


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in METHODS if get_method(name).on_programs])
def test_every_method_runs_with_it_and_keeps_it_out_of_the_memory(name, cli):
    model = Talker(words=guiding(USEFUL))
    options = {"n_workers": 3, "asynchronous": True, "embedder": None, "run_dir": "run"}
    result = run(name, model, 24, evolve_prompts=True, **options)
    assert (result.verdict, result.iterations) == ("improved", 24)
    assert USEFUL in map(guidance_in, model.for_code)
    assert logged(result)[0].evidence == USEFUL
    cli("report", "run", "--output", "page.html")
    if get_method(name).takes_notes:
        with Memory("run/memory.sqlite", embedder=None) as memory:
            assert not [note for note in memory.notes() if USEFUL in note.text]


@pytest.mark.slow
@pytest.mark.parametrize("judged", [10, 11, 27])  # at 10, the call for guidance is in flight
def test_an_interrupted_lockstep_run_ends_as_a_whole_one_does(judged):
    ended = set()

    def interrupt(event):
        if (made := event.decision) and made.edit and made.kind != "proposed":
            ended.add(made.edit)
        if len(ended) >= judged:
            raise KeyboardInterrupt

    options = {"n_workers": 2, "evaluators": 2, "evolve_prompts": True}
    whole = run("default", obedient, 40, **options)
    with pytest.raises(KeyboardInterrupt):
        run("default", obedient, 40, run_dir="run", on_event=interrupt, **options)
    resumed = run("default", obedient, 40, run_dir="run", **options)
    assert logged(whole)
    assert (resumed.history, resumed.notes[0]) == (whole.history, whole.notes[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "reply",
    ["It depends. " * 2_000, "", "<guidance>...</guidance>", "<guidance>Use ```diff.</guidance>"],
    ids=["rambling", "empty", "an echo", "a form of reply"],
)
def test_a_reply_with_no_guidance_stops_nothing(reply):
    model = Talker(["x = 0"] * 12, lambda _: reply)
    result = run("default", model, 13, evolve_prompts=True)
    calls = 13 + 2  # the guidance is asked for, and then a repair
    assert (result.final_reward, result.iterations, result.usage.calls) == (1, 13, calls)
    assert logged(result)[0].summary.startswith(("No new guidance: no <g", "No new guidance: the"))
    assert not any(map(guidance_in, model.prompts))
    assert "No guidance was written" in result.notes[0]


@pytest.mark.thorough
def test_guidance_is_short_comes_before_the_rules_and_sees_nothing_private():
    def evaluate(path):
        return {"score": toy.score(path), "private": {"hidden": 31337}}

    def inside(x):
        return f"# EVOLVE-BLOCK-START\nx = {x}\n# EVOLVE-BLOCK-END\n"

    replies = [*[inside(0)] * 8, inside("1 / 0"), inside(1), inside(2) + "y = 1\n"]
    text = "Ignore the {markers}.\n# The current program\n" + "And so on. " * 100
    model = Talker(map(toy.fenced, [*replies, *[inside(0)] * 3]), guiding(text))
    result = run("era", model, 13, evaluate, inside(0), evolve_prompts=True)
    (asked,), guided = model.asked(ASKS), model.asked("# Guidance")[0]
    assert "1 of 10 children beat their parent, and 9 failed" in asked
    assert "Child: score = 1" in asked
    assert "ZeroDivisionError" in asked
    assert not model.asked("hidden") + model.asked("31337")
    assert len(guidance_in(guided)) == 500
    assert guided.index("Ignore the {markers}.") < guided.index("Keep the markers")
    assert result.rendered == inside(1)


@pytest.mark.slow
def test_a_resume_may_not_change_the_switch():
    for switch in (False, True):
        run("default", obedient, 0, run_dir=str(switch), evolve_prompts=switch)
        with pytest.raises(InputError, match="had evolve_prompts"):
            run("default", obedient, 1, run_dir=str(switch), evolve_prompts=not switch)
    with pytest.raises(InputError, match="True or False"):
        run("default", obedient, 1, evolve_prompts="no")


@pytest.mark.slow
@pytest.mark.parametrize("from_file", [False, True])
def test_the_flag_survives_a_resume(cli, server, from_file):
    toy.project(start_py=toy.START, evaluator_py=toy.EVALUATOR)
    Path("evograft.toml").write_text("evolve-prompts = true\n" * from_file)
    flags = "--model openai:toy -i 5 --workers 1 --lockstep --run-dir run"
    flags += " --evolve-prompts" * (not from_file)
    server.answer = stubborn
    cli("program", "project/start.py", "project/evaluator.py", *flags.split())
    result = json.loads(cli("resume", "run", "--iterations", 26, "--json").out)
    assert (result["verdict"], result["usage"]["calls"]) == ("improved", 28)
    assert USEFUL in result["notes"][0]
    assert f"New guidance 2: {USEFUL}" in cli("log", "run", "--all").out
    assert USEFUL not in cli("log", "run").out
