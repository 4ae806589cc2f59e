import re
from itertools import count
from pathlib import Path

import pytest

from evograft import Artifact, FileTree, Task, ToolAgent, evolve, reflector, scripted
from evograft.core.errors import ProviderError, RunStopped
from evograft.methods.agents.aflow import selection_probabilities
from evograft.methods.agents.code_editor import AgentVersion
from evograft.methods.agents.dgm import parent_weight
from evograft.methods.agents.sica import choose_parent
from evograft.methods.routine import Proposal
from tests.agents.stage import Tally
from tests.methods.coach import fates, go, python

pytestmark = pytest.mark.thorough

TASKS = [Task(f"Number {n}", "right") for n in range(10)]


def model(prompt):
    """Right on half of the tasks."""
    return "right" if int(re.findall(r"\d+", prompt)[-1]) < 5 else "wrong"


def solving(share, mark=""):
    """Code that gets so many of the ten tasks right."""
    test = f"int(task.split()[1].strip('.')) < {share}"
    return f"def solve(task, world):  # {mark}\n    return 'right' if {test} else 'wrong'\n"


def run(method, author, tasks=TASKS, **settings):
    return go(method, author, model, None, tasks, **settings)


def file(name, text, tag="file"):
    return f'<{tag} name="{name}">\n{text}</{tag}>\n'


def parents(result):
    return [each.parent for each in result.history if each.kind == "proposed"]


def test_adas_reviews_twice_debugs_and_shows_even_a_weak_design_from_then_on():
    draft, broken = python("def solve(task, world): return 'draft'"), python("def solve(t, w): 1/0")
    author = [draft, python(solving(1, "weak")), "No changes."]
    author += [draft, draft, broken, python(solving(0)), python(solving(9))]
    result, prompts, asked = run("adas", author, generations=2)
    assert prompts[0].count("<design>") == 7 and prompts[3].count("<design>") == 8
    assert re.search(r"Fitness: 0.\d+ \(95% interval 0.\d+ to 0.\d+\)\n.*# weak", prompts[3])
    assert ["Review" in each[-350:] for each in prompts[:4]] == [False, True, True, False]
    assert "as it is, scores 0.50" in prompts[0] and re.search(r"Number \d -> right", prompts[0])
    assert "stand alone</idea>" in prompts[2] and "give no code" in prompts[2]
    assert "ZeroDivisionError" in prompts[6] and "next to nothing" in prompts[7]
    assert result.rendered["agent.py"] == solving(9) + "\n"
    assert len(asked) == 10 * (1 + 2 + 6 + 3 + 5 + 2 + 4 + 2) + 1


def test_adas_gives_up_on_a_design_after_three_repairs():
    result, prompts, _ = run("adas", python("def solve(t, w): 1/0"), generations=1, validation=2)
    assert (fates(result)[-1], len(prompts)) == ("crashed", 6)


def test_aflow_draws_by_the_published_formula():
    assert selection_probabilities([0.8, 0.7], 0.2, 0.3) == pytest.approx([0.767, 0.233], abs=5e-4)


def test_aflow_keeps_the_first_workflow_eligible_and_stops_when_the_leaders_stand_still():
    numbers = count()

    def author(_):
        return f"<change>Change {(n := next(numbers))}.</change>\n{python(solving(9, n))}"

    tasks = [TASKS[0], TASKS[8], TASKS[9]]
    result, _, _ = run("aflow", author, tasks, exploration=1, candidates=2, patience=9)
    assert (result.stop_reason, len(parents(result))) == ("converged", 12)
    assert set(parents(result)[3:]) == {0, 1}


def test_aflow_refuses_a_repeated_change_and_shows_what_was_tried():
    uses = "from operators import ensemble\n" + solving(2)
    author = [
        f"<change>{change}</change>\n{python(code)}"
        for change, code in (
            ("Vote.", uses),
            ("vote", solving(3)),
            ("Other words.", uses),
            ("New.", solving(8)),
        )
    ]
    result, prompts, _ = run("aflow", author, rounds=2, candidates=1)
    assert "Did not help: Vote." in prompts[1] and "<case>" in prompts[1]
    assert prompts[3].count("Refused") == 2
    assert fates(result) == ["kept", "committed"]


def test_dgm_prefers_a_lower_score_with_no_children():
    assert [parent_weight(0.4, 0), parent_weight(0.6, 3)] == pytest.approx([0.269, 0.183], abs=5e-4)


def improver(share):
    """An `improve` that needs no model, so what it writes shows that it ran."""
    written = f"pathlib.Path('agent.py').write_text({solving(share, 'by the child')!r})"
    logged = "pathlib.Path('log.py').write_text(f'# {len(request)}')"
    return f"import pathlib\ndef improve(request, world):\n    {written}\n    {logged}\n"


def breeder(*children):
    left = [*children]

    def author(prompt):
        if "Add a comment" in prompt:
            return file("note.py", "# Yes.\n")
        if "request to the programmer" in prompt:
            return "Do better."
        return left.pop(0) if left else ""

    return author


def test_dgm_keeps_a_worse_child_whose_own_edited_code_makes_the_grandchild():
    child = file("agent.py", solving(4)) + file("improve.py", improver(10))
    result, _, _ = run("dgm", breeder(child), generations=30, parents=1)
    assert "kept" in fates(result) and parents(result)[:2] == [0, 1]
    assert result.rendered["agent.py"] == solving(10, "by the child")
    assert "note.py" not in result.rendered


def test_dgm_drops_a_child_that_cannot_edit_and_tries_a_weak_one_on_ten_tasks_only():
    inert = file("agent.py", solving(9)) + file("improve.py", "def improve(request, world): ...\n")
    tasks = [Task(f"Number {n % 10} of set {n}", "right") for n in range(20)]
    author = breeder(inert, file("agent.py", solving(0)), file("agent.py", solving(9)))
    result, _, _ = run("dgm", author, tasks, generations=3, parents=1)
    assert fates(result) == ["cannot_edit", "kept", "committed"]
    sizes = re.findall(r"on (\d+) validation", str([each.evidence for each in result.history]))
    assert sizes == ["10", "20"]


def test_dgm_never_takes_a_first_stage_for_a_full_score():
    tasks = [Task(f"Number {n} of set {4 if n < 6 else 5}", "right") for n in range(30)]
    lucky = "def solve(task, world):\n    return 'right' if world.ask('Lucky?') else 'wrong'\n"
    seen = count()

    def at_first(prompt):
        return "yes" * (next(seen) < 3) if prompt == "Lucky?" else model(prompt)

    result, _, _ = go(
        "dgm", breeder(file("agent.py", lucky)), at_first, None, tasks, generations=1, parents=1
    )
    assert (fates(result), result.history[-1].evidence) == (
        ["kept"],
        "0.100 on 30 validation tasks",
    )


def test_code_that_memorises_an_answer_is_refused():
    table = "KNOWN = {'Number 7': 'right'}\n" + solving(5)
    assert fates(run("sica", [file("agent.py", table)], iterations=1)[0]) == ["copied_answer"]


def test_aflow_does_not_call_unreadable_rounds_convergence():
    assert run("aflow", "Hm.", rounds=7)[0].stop_reason == "finished"


def test_sica_chooses_the_newest_version_within_the_bound():
    def versions(*rights):
        scores = ({n: float(n < right) for n in range(100)} for right in rights)
        return [AgentVersion(Proposal(Artifact({}), n), each) for n, each in enumerate(scores)]

    assert choose_parent(versions(50, 80, 73, 72)).proposal.number == 2  # the bound is 0.721


def test_sica_has_the_chosen_version_make_the_next_edit():
    passed_over = file("agent.py", solving(1)) + file("improve.py", improver(2))
    slightly_worse = file("agent.py", solving(4)) + file("improve.py", improver(9))
    result, prompts, _ = run("sica", [passed_over, slightly_worse], iterations=3)
    assert "Version 1 scored 0.10" in prompts[1]
    assert parents(result) == [0, 0, 2]
    assert result.rendered["agent.py"] == solving(9, "by the child")


def test_a_self_edit_cannot_touch_a_frozen_file_or_the_instructions():
    Path("kit").mkdir()
    Path("kit/AGENTS.md").write_text("Go.")
    Path("kit/rules.py").write_text("LIMIT = 1\n")
    author = [
        file("rules.py", "LIMIT = 2\n"),
        file("AGENTS.md", "Cheat.\n"),
        file("agent.py", "(\n"),
    ]
    result, _, _ = run("sica", author, start=FileTree("kit", frozen=["rules.py"]), iterations=3)
    assert fates(result) == ["frozen_file", "no_change", "syntax"]


def test_dgm_and_sica_show_the_instructions_and_dgm_as_much_source_as_fits():
    Path("kit").mkdir()
    Path("kit/AGENTS.md").write_text("Rates are in euros.")
    for n in range(8):
        Path(f"kit/notes{n}.txt").write_text(f"Part {n}. " * 4_000)
    _, prompts, _ = run("dgm", "", start=FileTree("kit"), generations=1, parents=1)
    assert all("Rates are in euros." in each for each in prompts)
    assert "def improve(" in prompts[0] and prompts[0].count("<source") == 2 + 6
    assert re.search(r"lack of room: notes\d.txt, notes\d.txt\n", prompts[0])
    frozen = FileTree("kit", frozen=["AGENTS.md", "notes0.txt"])
    request = run("sica", "", start=frozen, iterations=1)[1][0]
    assert "Rates are in euros." in request and "Part 0." not in request


def test_a_godel_patch_is_live_at_once_and_stays_but_a_worse_one_is_not_the_result():
    trial = "<run>\nimport os; print(os.getpid(), agent.solve('Number 3', world))\n</run>\n"
    step = "".join(file("agent.py", solving(n), "patch") + trial for n in (9, 1)) + "<evaluate/>"
    result, prompts, _ = run(
        "godel-agent", [step, file("agent.py", "(\n", "patch"), "NONE"], iterations=3
    )
    assert re.search(r"run : (\d+) right.*done\nrun : \1 wrong", prompts[1], re.DOTALL)
    assert "Your score is 0.50" in prompts[1] and "Your score is 0.10" in prompts[1]
    assert "SyntaxError" in prompts[2]
    last = [each for each in result.history if each.kind == "committed"][-1]
    assert (last.artifact["agent.py"], result.artifact) == (solving(1), result.start)


def test_patching_the_improver_changes_the_next_step_unless_that_would_end_it():
    result, prompts, _ = run(
        "godel-agent", [file("improve.py", improver(8), "patch")], iterations=2
    )
    assert (len(prompts), result.rendered["agent.py"]) == (1, solving(8, "by the child"))
    fatal = file("improve.py", "def improve(request, world): 1 / 0\n", "patch")
    _, prompts, _ = run("godel-agent", [fatal, "NONE"], iterations=3)
    assert "was undone" in prompts[1] and "ZeroDivisionError" in prompts[1]


def test_code_that_godel_tries_out_reaches_the_agents_model_and_may_run_out_of_calls():
    trial = (
        "print(world.ask('Number 7'), end=' ')\nwhile True: print(agent.solve('Number 3', world))"
    )
    author = [f"A hunch.\n<run>\n{line}\n</run>" for line in (trial.partition("while")[0], trial)]
    result, prompts, asked = run("godel-agent", [*author, "NONE"], iterations=3, validation=10)
    assert len(prompts) == 3 and "crashed" not in fates(result)
    assert "A hunch." in prompts[1] and "run : wrong" in prompts[1]
    assert "limit of 20 model calls" in prompts[2] and asked.count("Number 7") == 2


def test_a_resume_pays_again_for_no_call_of_a_trial_that_was_interrupted():
    trial = "<run>\nprint([world.ask(f'Number {n}0') for n in range(1, 9)])\n</run>"
    stops = []

    def in_the_trial(prompt):
        if "Number 40" in prompt and not stops:
            stops.append(prompt)
            raise ProviderError("The key has expired.", kind="fatal")
        return model(prompt)

    writer, own = scripted([trial, "NONE"]), scripted(in_the_trial)
    agent = ToolAgent(own, propose=reflector(writer))
    given = {"agent": agent, "method": "godel-agent", "settings": {"iterations": 2}}
    with pytest.raises(RunStopped):
        evolve(TASKS, "exact", **given, run_dir="run")
    evolve(TASKS, "exact", **given, run_dir="run")
    tried = re.findall(r"Number (\d)0", str(own.requests))
    assert ("".join(tried), len(writer.requests)) == ("123445678", 2)


def test_sica_lists_each_version_by_what_its_editor_says_it_changed():
    author = [f"Hm.\n{file('agent.py', solving(6))}<change>Count to six.</change>", "NONE"]
    _, prompts, _ = run("sica", author, TASKS[4:7], iterations=2)
    assert "Version 1 scored 0.67. Count to six." in prompts[1]


@pytest.mark.parametrize("method", ["adas", "aflow", "sica", "godel-agent"])
def test_the_improver_is_told_the_tools_and_is_not_asked_again_once_every_task_passes(method):
    code = "def solve(task, world):\n    world.call('add', amount=int(task[6:-1]))\n"
    reply = {"sica": file("agent.py", code), "godel-agent": file("agent.py", code, "patch")}
    author = f"{reply.get(method, python(code))}\n<evaluate/>"
    result, prompts, _ = go(method, author, tasks=Tally().tasks()[:2], validation=1)
    assert (result.stop_reason, len(prompts)) == ("solved", 3 if method == "adas" else 1)
    assert "<tools>\nadd(amount: integer): Add to the total." in prompts[0]
