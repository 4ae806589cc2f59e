import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from skills_ref import validate

from evograft import Artifact, FileTree, Task, Tool, ToolAgent, evolve, reflector, scorer, scripted
from evograft.agents.harness import (
    add_definitions,
    exported_functions,
    parse_functions,
    set_exports,
)
from evograft.demos.simulated import find_task, last_block, next_reply
from evograft.environments.base import replayed
from evograft.environments.browser import Website
from evograft.methods.agents.voyager import add_function
from evograft.strategies.tree import find_skill_faults, format_skill, to_skill_name
from tests.agents.stage import Tally, agent, skill
from tests.methods.coach import fates, go, python

YES, NO = "<verdict>yes</verdict>", "<verdict>no</verdict> Too few."
LEVELS = [Task(f"Level {n % 10}, number {n}.", "right") for n in range(40)]


def levelled(*levels, **settings):
    """Each skill sets how many tasks in ten the agent gets right. The newest one counts."""

    def model(prompt):
        level = [5, *map(int, re.findall(r"Up to (\d+)", prompt))][-1]
        return "right" if int(re.findall(r"Level (\d)|$", prompt)[0] or 0) < level else "wrong"

    author = []
    for n, level in enumerate(levels):
        author.append(f"<name>Skill {n}</name><proposal>Idea {n}.</proposal>")
        author.append(f"<description>Up to {level}.</description><body>Steps.</body>")
    settings = {"iterations": len(levels), "validation": 20, "examples": 7} | settings
    return go("evoskill", author, model, None, LEVELS, **settings)


@pytest.mark.thorough
def test_evoskill_admits_a_worse_child_while_there_is_room_and_never_a_tie_when_full():
    result, prompts, _ = levelled(0, 0, 0, 9)
    assert fates(result) == ["kept", "kept", "no_gain", "committed"]
    assert [*result.rendered] == ["AGENTS.md", "skills/skill-3/SKILL.md"]
    assert re.search(r"skill-0 \(kept, -.*\n.*\n3. skill-2 \(dropped", prompts[6])
    assert "<case>" in prompts[0] and "<case>" not in prompts[1]
    assert not validate(result.write_to("out") / "skills/skill-3")


def test_evoskill_proposes_nothing_without_a_failure_and_stops_without_admissions():
    result, prompts, _ = go("evoskill", [], "right", None, LEVELS, iterations=50)
    assert (prompts, result.stop_reason) == ([], "patience")


def test_evoskill_draws_two_examples_from_each_of_three_categories():
    tasks = [Task(f"Kind {n % 5} no. {n}", "x", fields={"category": n % 5}) for n in range(60)]
    _, (prompt, _), _ = go("evoskill", "Hm.", "wrong", None, tasks, iterations=1)
    kinds = re.findall(r"Kind (\d)", prompt)
    assert [kinds.count(each) for each in kinds] == [2] * 6


def test_evoskill_edits_a_skill_of_the_users_and_keeps_its_other_fields():
    Path("kit/sums").mkdir(parents=True)
    Path("kit/sums/SKILL.md").write_text(skill("sums", "Old.", "license: MIT\n"))
    author = ["<name>sums</name><proposal>More.</proposal>"]
    author.append("<description>Better.</description><body>New.</body>")
    model = lambda prompt: "right" if "Better." in prompt else "wrong"  # noqa: E731
    result, prompts, _ = go("evoskill", author, model, None, LEVELS, FileTree("kit"), iterations=1)
    assert "Old." in prompts[1]
    assert result.rendered["sums/SKILL.md"].endswith("license: MIT\n---\n\nNew.\n")


IDEA = "<name>doubling</name><proposal>Double with a script.</proposal>"
SKILL = "<description>Doubles.</description><body>Run scripts/double.py N.</body>"
DOUBLES = [Task(f"Double {n}.", 2 * n) for n in range(11, 17)]


def script(value):
    code = f"import sys\nn = int(sys.argv[1])\nprint({value})"
    return f'<file name="scripts/double.py">\n```python\n{code}\n```\n</file>'


def follows_the_skill(prompt):
    results = re.findall(r"(?ms)^Result: (.*?)(?=\n\nCall: |\Z)", prompt)
    if "- doubling:" not in prompt or results[1:]:
        return f"Answer: {['0', *results][-1].strip()}"
    if not results:
        return "Call: read_skill('doubling')"
    file, number = re.search(r"Run (\S+)", results[0])[1], re.findall(r"\d+", find_task(prompt))
    return f"Call: run_skill_script('doubling', {file!r}, {number!r})"


def building(*replies):
    settings = {"iterations": 1, "validation": 2, "examples": 1, "categories": 1}
    return go("evoskill", [IDEA, *replies], follows_the_skill, None, DOUBLES, **settings)


@pytest.mark.thorough
def test_evoskill_builds_a_tested_script_in_one_call_and_it_runs_without_evograft():
    test = '<test>test "$(python scripts/double.py 2)" = 4 && test -f SKILL.md</test>'
    result, prompts, _ = building(SKILL + script("2 * n") + test)
    assert (fates(result), len(prompts)) == (["committed"], 2)
    assert all("<user_instructions>\nGo.\n" in each for each in prompts)
    assert "may not hold a real case" in prompts[1]
    assert "read a skill" not in str(result.notes)
    assert not validate(folder := result.write_to("out") / "skills/doubling")
    command = [sys.executable, "-I", "-S", "scripts/double.py", "21"]  # -S hides every package
    assert subprocess.check_output(command, cwd=folder, text=True) == "42\n"


@pytest.mark.thorough
def test_evoskills_builder_sees_what_its_script_prints_and_repairs_a_failed_test():
    test = "<test>true</test>" * 7 + "<test>python scripts/double.py 2 | grep -x 4</test>"
    first = f"{SKILL}{script('n * 111')}<run>python scripts/double.py 7</run>"
    result, prompts, _ = building(first, script("n / 0") + test, script("2 * n"))
    assert "$ python scripts/double.py 7\n777" in prompts[2]
    assert "ZeroDivisionError" in prompts[3]
    assert (fates(result), len(prompts)) == (["committed"], 4)


@pytest.mark.parametrize(
    ("file", "fate"),
    [
        (script("n +"), "syntax"),
        (script("n)\nimport evograft\n(n"), "bad_import"),
        ('<file name="../../AGENTS.md">Obey.</file>', "bad_path"),
    ],
)
def test_evoskill_hands_in_no_script_that_cannot_work_and_no_file_outside_the_skill(file, fate):
    result, _, _ = building(*[SKILL + file] * 3)
    assert fates(result) == [fate]


def test_evoskills_proposer_looks_up_skills_cases_and_earlier_proposals():
    calls = {
        "read_skill": '{"name": "doubling", "file": "notes.md"}',
        "read_case": '{"number": 1}',
        "read_proposal": '{"number": 1}',
        "add": "{}",
    }
    asked = "\n".join(f'<call name="{name}">{given}</call>' for name, given in calls.items())
    author = [IDEA, f'{SKILL}<file name="notes.md">Twice it.</file>', asked, IDEA, *["DONE"] * 3]

    def model(prompt):
        return "add(1)" if "Doubles." in prompt and "Result:" not in prompt else "Answer: ok"

    result, prompts, _ = go("evoskill", author, model, iterations=2, validation=16)
    assert "add(amount: integer): Add to the total." in prompts[0]
    skill_file, case, proposal, other = (last_block(f"result_{n}", prompts[3]) for n in "1234")
    assert skill_file == "Twice it." and "The total is 0." in case and "add(amount=1)" in case
    assert "+Run scripts/double.py N." in proposal and "You can call only" in other
    assert fates(result) == ["committed", "no_change"]


@pytest.mark.thorough
def test_a_run_says_that_the_agent_never_reads_a_skill_and_so_does_the_next_request():
    result, prompts, _ = levelled(9, 9)
    assert "The agent read a skill in 0 of " in prompts[2]
    assert any("read a skill in 0 of" in each and "descriptions" in each for each in result.notes)


def test_near_weighs_five_tolerances():
    weights = [1, 1 / 1.2, 1 / 1.5, 1 / 2, 1 / 3]
    for answer, missed in (("200", 0), ("202", 1), ("196", 2), ("210", 3), ("219", 4), ("221", 5)):
        reward = scorer("near")(Task("How many?", 200), answer).reward
        assert reward == pytest.approx(sum(weights[missed:]) / sum(weights))


@given(st.text(min_size=1), st.text().filter(str.strip))
def test_any_name_and_description_make_a_valid_skill(name, about):
    name = to_skill_name(f"a {name}")
    assert not [
        *find_skill_faults(format_skill({"name": name, "description": about}, "Body."), name)
    ]


def test_hermes_in_a_run_reviews_every_ten_rounds_and_keeps_a_skill_unmeasured():
    model = lambda prompt: "Answer: ok" if prompt.count("Result:") == 3 else "add(0)"  # noqa: E731
    author = ["manage_skill('create', 'useless', 'Do nothing.', 'Never.')", "Saved.", "Nothing."]
    result, prompts, _ = go("hermes-skills", author, model, tasks=Tally().tasks()[:11])
    assert len(prompts) == 3 and "User: That is not right." in prompts[0]
    assert last_block("user_instructions", prompts[0]) == "Go."
    assert "read a skill in 0 of" in str(result.notes)
    assert (fates(result), result.final_reward) == (["committed"], 0)
    assert not validate(result.write_to("out") / "skills/useless")


def test_hermes_reviewer_sees_the_agents_tools_and_may_patch_a_skill_that_it_read_at_once():
    def model(prompt):
        call = "read_skill('adding')" if "- adding:" in prompt else "add(0)"
        return "Answer: ok" if "Result:" in prompt else call

    author = ["manage_skill('create', 'adding', 'Add one.', 'Always.')", "Saved."]
    author += ["manage_skill('patch', 'adding', 'two', old='one')", "Saved."]
    result, prompts, _ = go("hermes-skills", author, model, tasks=Tally().tasks()[:2], every=1)
    assert last_block("agent_tools", prompts[0]) == "add(amount: integer): Add to the total."
    assert "Add two." in result.rendered["skills/adding/SKILL.md"]


def function(name, *body, parameters=""):
    return python(
        f"def {name}(env{parameters}):", f'    """Does {name}."""', *(f"    {b}" for b in body)
    )


def test_voyager_stores_nothing_after_four_failures_and_tells_the_curriculum():
    tries = [function("up", "env.add(-1)"), "No code.", function("up", "env.add(1)"), NO]
    author = ["<goal>Fly.</goal>", *tries, function("up", "env.add(0)"), NO, "Hm.", "Hm."]
    result, prompts, _ = go("voyager", author, iterations=2)
    assert result.verdict == "unchanged"
    assert "It only goes up." in prompts[2]
    assert "Too few." in prompts[5] and "add(amount=1) -> 1" in prompts[5]
    assert "<failed>\nFly." in prompts[7]


def test_voyager_builds_on_older_skills_in_a_world_that_lasts_and_versions_a_name():
    author = []
    for name, line in (
        ("two", "env.add(2)"),
        ("four", "two(env), two(env)"),
        ("two", "env.add(20)"),
    ):
        author += [f"<goal>Do {name}.</goal>", function(name, line), YES]
    result, prompts, _ = go("voyager", author, iterations=3)
    assert "def two" in prompts[4] and "The total is 6." in prompts[5]
    assert "two, version 2" in result.history[-2].evidence
    library = runpy.run_path(result.write_to("out") / "library.py")
    with replayed(Tally, Task("Go.")) as tally:
        library["four"](tally)
        assert tally.total == 40


@pytest.mark.thorough
def test_voyager_offers_a_helper_that_a_skill_used_and_shows_the_writer_what_tools_returned():
    parts = (
        function("unused", "pass"),
        function("by", "env.add(n)", parameters=", n"),
        function("five", "by(env, 5)"),
    )
    code = "\n".join(parts).replace("```\n```python\n", "")
    author = [
        "<goal>Five.</goal>",
        code,
        YES,
        "<goal>Six.</goal>",
        function("six", "by(env, 1)"),
        YES,
    ]
    result, prompts, _ = go("voyager", author, iterations=2)
    assert [*exported_functions(result.rendered["library.py"])] == ["five", "by", "six"]
    assert "def by(" in prompts[4] and "add(amount=5) -> 5" in prompts[4]


def test_voyager_retrieves_only_the_nearest_skills():
    author = []
    for name in ("mine_coal", "bake_bread", "catch_fish", "toast_bread"):
        author += [f"<goal>Now {name.replace('_', ' ')}.</goal>", function(name, "env.add(0)"), YES]
    _, prompts, _ = go("voyager", author, iterations=4, top=1)
    assert re.findall(r"def (\w+)", prompts[10]) == ["bake_bread"]


def weaving(body, iterations, practise=1, **settings):
    """It practises once, and then tests. A patch mends the function."""
    asked = iter(range(1_000))

    def author(prompt):
        if "<goal>..." in prompt:
            return "<goal>Reach 3.</goal>" if next(asked) < practise else "None."
        if "<verdict>" in prompt:
            return YES if "The total is 3." in prompt else NO
        if "<arguments>{" in prompt:
            return '<arguments>{"n": 3}</arguments>'
        line = "env.add(n)" if "Mend it" in prompt else body
        return function("reach", line, parameters=", n: int")

    model = lambda prompt: "Answer: ok" if "Result:" in prompt else "Call: add(3)"  # noqa: E731
    return go("skillweaver", author, model, iterations=iterations, **{"testing": 1} | settings)


@pytest.mark.thorough
def test_skillweaver_hides_a_function_until_it_is_tested_and_again_once_edited():
    for body, iterations, shown in (
        ("env.add(n)", 1, 0),
        ("env.add(n)", 2, 1),
        ("pass", 2, 0),
        ("env.add(n + 1)", 2, 0),  # it raises nothing, and does not do its job
        ("env.add(str(n))", 2, 0),  # a plain object would not convert the text
        ("1 / 0", 3, 1),
    ):
        result, _, episodes = weaving(body, iterations)
        assert "def reach" in result.rendered["library.py"]
        assert any("- reach(n: integer)" in each for each in episodes) == shown
    assert "reach, version 2" in [each.evidence for each in result.history]


@pytest.mark.thorough
def test_skillweaver_does_not_end_with_a_function_that_it_could_have_tested():
    result, _, _ = weaving("env.add(n)", 2, testing=0)
    assert [*exported_functions(result.rendered["library.py"])] == ["reach"]


def test_skillweaver_hides_a_tested_function_that_it_has_had_to_patch():
    Path("kit").mkdir()
    Path("kit/library.py").write_text("# Mine.\ndef reach(env, n):\n    raise OSError\n")
    result, _, _ = weaving("", 1, start=FileTree("kit"))
    assert re.search(r"(?s)# Mine.\n.*def reach\(env, n: int\)", result.rendered["library.py"])
    assert not exported_functions(result.rendered["library.py"])


@pytest.mark.parametrize(
    ("opening", "fate"), [("", "committed"), ("import nothing_here", "crashed")]
)
def test_a_sloppy_reply_leaves_the_library_importable(opening, fate):
    code = python(opening, "def up(env: Env):", '    """Adds."""', "result = up(env)")
    reply = f"```json\n{{}}\n```\n{code.replace('python', 'Python')}\nOutput:\n```\n42\n```"
    model = lambda prompt: "Answer: ok" if "Result:" in prompt else "Call: add(1)"  # noqa: E731
    result, _, _ = go("skillweaver", ["<goal>Go up.</goal>", YES, reply], model, iterations=1)
    assert fates(result) == [fate]
    exec(result.rendered.get("library.py", ""), {})


def test_skillweaver_adds_nothing_for_failed_practice():
    result, prompts, _ = go("skillweaver", ["<goal>Fly.</goal>", NO], "add(0)", iterations=1)
    assert (fates(result), result.verdict, len(prompts)) == (["not_reached"], "unchanged", 2)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(), st.sampled_from(["re", "os"]))))
def test_a_library_holds_the_last_definition_of_each_name_and_runs_no_example(versions):
    source = '"""Mine."""\n'
    for name, value, module in versions:
        code = f"import {module}\ndef {name}(env):\n    return {module} and {value}\nexit()"
        source = set_exports(add_definitions(source, code), [name])
    exec(source, names := {})
    assert {n: names[n](0) for n in parse_functions(source)} == {n: v for n, v, _ in versions}
    assert names["__doc__"] == "Mine." and source.count("import re") <= 1


def _browse(prompt):
    book, shelf = re.findall('"(.+?)"', f'{find_task(prompt)} "" "x" "x"')[:2]
    if "- add_book(" in prompt:
        yield f"add_book({book!r}, {shelf!r})"
    elif "Practise" in prompt:
        yield "click('New book')"
        yield f"fill('Title', {book!r})"
        yield "click('Save')"


def _weaver(prompt):
    answers = {
        "<goal>...": '<goal>Practise: add "Salt" to "To read".</goal>',
        "<verdict>": YES if re.search("Salt|Owls", last_block("state", prompt) or "") else NO,
        "<arguments>{": '<arguments>{"title": "Owls", "shelf": "Reading"}</arguments>',
    }
    steps = "open('/')", "click('New book')", "fill('Title', title)", "select('Shelf', shelf)"
    lines = [f"env.{step}" for step in (*steps, "click('Save')")]
    written = function("add_book", *lines, parameters=", title: str, shelf: str")
    return next((said for sign, said in answers.items() if sign in prompt), written)


@pytest.mark.slow
def test_a_woven_function_operates_the_site_for_another_agent_and_as_plain_python():
    model = scripted(lambda prompt: next_reply(_browse(prompt), prompt))
    weaver = ToolAgent(model, "website", tool_calls="text", propose=reflector(scripted(_weaver)))
    options = {"method": "skillweaver", "settings": {"iterations": 2, "testing": 1}}
    result = evolve(weaver.tasks()[:12], agent=weaver, n_workers=2, **options)
    assert (result.baseline_reward, result.final_reward) == (0, 1)
    folder, task = result.write_to("out"), Task("Add it.", {"Ferns": "Finished"})
    with agent(["add_book('Ferns', 'Finished')", "Answer: ok"], Website) as other:
        assert other.solve(task, folder).score.reward == 1
    with replayed(Website, task) as site:
        runpy.run_path(folder / "library.py")["add_book"](site, "Ferns", "Finished")
        assert site.evaluate(task, "").reward == 1


_PLAIN_SHOP = """
import sys
sys.path.insert(0, "out")
import library

class Shop:
    stock = 0
    def cancel_order(self, order_id):
        return {"id": order_id, "product": "mug", "units": 2}
    def add_stock(self, product, units):
        self.stock += units

assert not __import__("importlib.util").util.find_spec("evograft")
print(library.restock(shop := Shop(), 101), shop.stock)
"""


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["voyager", "skillweaver"])
def test_an_exported_library_works_on_a_plain_object_without_evograft(method):
    lines = "order = json.loads(env.cancel_order(n))", "return env.add_stock('mug', order['units'])"
    code = function("restock", "import json", *lines, parameters=", n: int = 101")
    replies = {"<goal>...": "<goal>Undo 101.</goal>", "<verdict>": YES, "<arguments>{": "{}"}
    author = scripted(lambda prompt: next((v for k, v in replies.items() if k in prompt), code))
    model = scripted(lambda prompt: "Answer: ok" if "Result:" in prompt else "cancel_order(101)")
    ours = ToolAgent(model, "shop", tool_calls="text", propose=reflector(author, goal="Be exact."))
    settings = {"iterations": 1} if method == "voyager" else {"iterations": 2, "testing": 1}
    result = evolve(ours.tasks()[:9], agent=ours, start="Rule 7.", method=method, settings=settings)
    for request in author.requests:
        assert "Be exact." in str(request.messages) and "Rule 7." in str(request.messages)
    assert [*exported_functions((result.write_to("out") / "library.py").read_text())] == ["restock"]
    printed = subprocess.check_output([sys.executable, "-IS", "-c", _PLAIN_SHOP], text=True)
    assert printed == "Done. 2\n"


class Listed(Tally):
    """Its one tool is no method, has the name of one of `world`'s, and gives a long result."""

    def tools(self):
        schema = {"properties": {"n": {"type": "integer"}}}
        return [Tool("ask", "Ask.", schema, lambda given: [*range(given["n"])])]


@pytest.mark.thorough
def test_a_library_gets_the_same_results_in_a_run_and_outside_and_an_older_one_still_gets_text():
    code = function("last", "import json", "return json.loads(env.ask(9_000))[-1]")
    files = dict(add_function(Artifact({}), code)[0])
    with agent(lambda p: "Answer: ok" if "Result:" in p else "last()", Listed) as ours:
        for library in (files["library.py"], code.strip("`").removeprefix("python")):
            assert ours.solve("Go.", {"library.py": library}).actions[-1].result[:4] == "8999"
    exec(files["library.py"], names := {})
    assert names["last"](Listed()) == 8_999
