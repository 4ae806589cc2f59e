"""What every method for programs has to do."""

import json
import re
import subprocess
import sys
import threading
from itertools import count
from pathlib import Path

import pytest

from evograft import InputError, Memory
from evograft.methods.registry import METHODS, get_method
from tests.methods.lab import Talker, run
from tests.programs import toy
from tests.servers import STALL, ModelServer

NAMES = [name for name in METHODS if get_method(name).on_programs]
PACKING = Path(__file__).parents[2] / "examples" / "circle_packing" / "evograft.toml"


@pytest.fixture
def packer(monkeypatch):
    """It grows one circle a little more each time, into the room that the start leaves."""
    sizes = count(1)

    def answer(prompt):
        if "reply APPROVED" in prompt or "Write no code" in prompt:
            return "It looks sound."
        last = f"range(25)] + [(0.5, 0.905, {1 / 12 + next(sizes) / 1e4})]"
        return toy.fenced(re.sub(r"range\(2\d\)\].*", last, toy.current(prompt)).strip())

    with ModelServer(answer) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_packs_circles_through_a_kill_and_repeats_only_the_calls_in_flight(name, cli, packer):
    answer, waiting = packer.answer, threading.Event()
    packer.answer = lambda p: (waiting.set() or STALL) if packer.requests[9:] else answer(p)
    flags = f"--method {name} --model openai:toy --run-dir run --max-calls 30 --workers 2"
    command = [sys.executable, "-m", "evograft", "program", "-c", PACKING, *flags.split()]
    with subprocess.Popen([*command, "--embedder", "none"]) as process:
        reached = waiting.wait(90)
        process.kill()
    assert reached
    before = json.loads(cli("log", "run", "--all", "--json").out)["history"]
    packer.answer = answer
    result = json.loads(cli("resume", "run", "--json").out)
    after = json.loads(cli("log", "run", "--all", "--json").out)["history"]
    assert after[: len(before)] == before
    assert result["verdict"] == "improved"
    assert result["final_reward"] > result["baseline_reward"] == pytest.approx(26 / 12)
    assert 28 <= packer.answered <= len(packer.requests) <= result["usage"]["calls"] == 30


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in METHODS if get_method(n).trains == "never"])
def test_its_demo_improves_and_says_that_it_is_simulated(name, cli):
    printed = cli("demo", "--method", name, "--json", "--run-dir", "run")
    assert json.loads(printed.out)["verdict"] == "improved"
    assert "simulated" in printed.err
    cli("report", "run", "--output", "page.html")
    assert "simulated" in Path("page.html").read_text()


def test_the_list_of_methods_agrees_with_the_manual(cli):
    listed = json.loads(cli("methods", "--json").out)
    pages = (docs := Path(__file__).parents[2] / "docs").glob("reference/*methods.md")
    manual = "".join(page.read_text() for page in [*pages, docs / "guides/weights.md"])
    assert [each["name"] for each in listed] == [*METHODS]
    for each in listed:
        assert each.keys() >= {"kind", "evolves", "fidelity", "departures"}
        assert f"| `{each['name']}` |" in manual
        if each["name"] != "openevolve":  # which has a page of its own
            assert [
                name for name in each["settings"] if not re.search(f"`{name}[`=]", manual)
            ] == []
    assert "reconstruction" in cli("methods", "fm-agent").out
    assert "asi-evolve" in cli("methods", "asi", status=2).err


def test_what_a_method_is_said_to_have_shown_is_in_the_benchmarks(cli):
    shown = {each["name"]: each["evidence"] for each in json.loads(cli("methods", "--json").out)}
    page = (Path(__file__).parents[2] / "docs/benchmarks.md").read_text()
    trials = page.partition("### Live trials")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `([\w-]+)`.* \| (Improved|Unclear) \|", trials, re.M)
    for verdict, said in ("Improved", "a gain in a live"), ("Unclear", "no clear gain in a live"):
        claimed = {name for name in shown if said in shown[name]} - {"gepa"}  # it has a column
        assert claimed == {name for name, got in rows if got == verdict}
    assert all(f"`{name}`" in page for name in shown if "real model" in shown[name])
    assert "Shown    in simulation only" in cli("methods", "era").out


@pytest.mark.parametrize(
    ("method", "options", "said"),
    [
        ("era", {"settings": {"exploraton": 2}}, "exploration"),
        ("era", {"settings": {"exploration": -1}}, "exploration must"),
        ("asi-evolve", {"settings": {"judge": "yes"}}, "true or false"),
        ("asi-evolve", {"settings": {"sampling": "best"}}, "ucb1"),
        ("default", {"settings": {"rounds": 2}}, "takes no settings"),
        ("era", {"notes": "."}, "reads no notes"),
        ("mlevolve", {"notes": "missing"}, "no file or folder"),
    ],
)
def test_bad_settings_are_refused_before_a_call(method, options, said):
    with pytest.raises(InputError, match=said):
        run(method, model := Talker(), 1, **options)
    assert not model.prompts


@pytest.mark.thorough
def test_a_memory_is_saved_with_its_run_and_carried_to_another():
    Path("notes").mkdir()
    Path("notes/a.md").write_text("Large primes score well.")
    Path("notes/b.docx").write_bytes(b"PK")
    first, events = Talker(words=lambda _: "Primes beat squares."), []
    run("asi-evolve", first, 2, notes="notes", run_dir="first", on_event=events.append)
    assert "b.docx. Save it as PDF" in str(events)
    with Memory("first/memory.sqlite") as memory:
        assert {note.tags["kind"] for note in memory.notes()} == {"knowledge", "analysis"}
    run("loongflow", second := Talker(), 1, notes="first", goal="Do primes beat squares?")
    assert "Primes beat squares." in second.prompts[0]
    Path("notes").rename("moved")
    run("asi-evolve", first, 3, notes="notes", run_dir="first")
    assert "Large primes score well." in first.for_code[-1]


@pytest.mark.thorough
def test_advice_is_added_and_withdrawn_from_the_command_line(cli):
    run("default", model := Talker(), 1, run_dir="run")
    Path("idea.py").write_text("x = 2 ** 5\n")
    cli("advise", "run", "Think big.")
    assert "resume" in cli("advise", "run", "--file", "idea.py").err
    run("default", model, 2, run_dir="run")
    assert "Think big.\n\nx = 2 ** 5" in model.prompts[-1]
    assert "20,000" in cli("advise", "run", "x" * 20_000, status=2).err
    cli("advise", "run", "--replace")
    run("default", model, 3, run_dir="run")
    assert "Think big." not in model.prompts[-1]


def test_settings_may_be_a_table_in_the_settings_file(cli):
    table = '[setting]\njudge = true\nsampling = "worst"\n'
    Path("evograft.toml").write_text(f'initial = "a.py"\nevaluator = "b.py"\n{table}')
    Path("a.py").write_text("x = 1\n")
    Path("b.py").write_text("def evaluate(path):\n    return 1\n")
    with ModelServer(str) as server:
        model = "--model", "openai:toy", "--api-base", server.environment["OPENAI_BASE_URL"]
        refusal = cli("program", "--method", "asi-evolve", *model, "--dry-run", status=2).err
    assert "'worst'" in refusal
    assert "ucb1" in refusal
