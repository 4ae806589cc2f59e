"""The default search keeps what works, finds what does not, and tells a reflector what it needs."""

import json
import re
from itertools import cycle

import pytest

from evograft import FileTree, LLMAgent, SingleSlot, Task, evolve, reflector, scorer, scripted
from tests import toy

RULES = [f"Follow rule {name}." for name in "abcde"]
FIELDS = [f"field{n}" for n in range(10)]


def share_of_rules(text, task):
    return str(sum(rule in text for rule in RULES) / len(RULES))


def graded(**changes):
    usual = {"tasks": toy.tasks(70), "reward": lambda _, output: float(output), "n_workers": 8}
    return toy.go(**usual | {"run": share_of_rules, "max_calls": 600} | changes)


def instructions(request):
    return re.search(r"(?s)<instructions>\n(.*?)\n</instructions>", request)[1]


def replies(*texts):
    """A reflector that says these in turn, and then has nothing to add."""
    said = iter(texts)
    return scripted(lambda _: next(said, "<no_edit/>"))


def asked(model):
    return [request.messages[0]["content"] for request in model.requests]


def fates(result):
    return {each.summary: each.reason for each in result.history if each.patch}


@pytest.mark.thorough
@pytest.mark.parametrize("joint", ["\n", " "])
def test_five_rules_that_each_add_a_fifth_are_all_learned(joint):
    def propose(text, *_):
        return f"{text}{joint}{next(rule for rule in RULES if rule not in text)}"

    assert graded(propose=propose, strategy=SingleSlot(toy.START)).final_reward == 1


def test_six_wrong_fields_of_ten_are_all_fixed_and_solved_means_full_reward():
    def run(text, task):
        known = [*FIELDS[:4], *(name for name in FIELDS if f"Mind {name}." in text)]
        return json.dumps({name: "right" if name in known else "wrong" for name in FIELDS})

    def reflect(request):
        missing = [name for name in FIELDS[4:] if f"Mind {name}." not in instructions(request)]
        return f"<add>Mind {missing[0]}.</add>" if missing else "<no_edit/>"

    tasks = [Task(f"form {n}", dict.fromkeys(FIELDS, "right")) for n in range(60)]
    result = graded(tasks=tasks, run=run, reward=scorer("json"), propose=reflector(reflect))
    assert (result.baseline_reward, result.final_reward) == (pytest.approx(0.4), 1)
    assert result.stop_reason == "solved"


def test_a_gain_short_of_full_reward_is_a_gain():
    result = graded(
        run=lambda text, _: "0.86" if "Round." in text else "0.71", propose=lambda *_: "Round."
    )
    assert fates(result) == {'Add "Round."': "committed"}
    assert (result.verdict, result.stop_reason != "solved") == ("improved", True)


@pytest.mark.thorough
@pytest.mark.parametrize(("kinds", "least"), [(77, 0.9), (200, 0.5)])
def test_more_budget_never_does_worse_where_there_are_many_causes(kinds, least):
    tasks = toy.tasks(2_000, [f"kind{n}" for n in range(kinds)])
    small, large = (toy.go(tasks=tasks, n_workers=8, max_calls=calls) for calls in (750, 3_000))
    assert 0.2 < small.final_reward <= large.final_reward >= least
    dropped = [each for each in large.history if each.reason in ("no_gain", "reverted")]
    assert not [each for each in dropped if "No trial ran it" in each.evidence]


@pytest.mark.thorough
def test_among_many_narrow_edits_none_is_dropped_for_a_harm_that_it_does_not_do():
    tasks = toy.tasks(2_000, [f"kind{n}" for n in range(200)])
    outcomes = toy.go(tasks=tasks, n_workers=8, max_calls=1_500, seed=1).outcomes()
    assert outcomes["committed"] > 50
    assert outcomes.get("no_gain", 0) + outcomes.get("reverted", 0) <= 3


@pytest.mark.parametrize("seed", range(4))
def test_of_two_edits_with_one_effect_the_shorter_wins(seed):
    forms = ["Be safe.\nSay no.\nSay yes.", "Be safe.\nSay yes."]
    offers = cycle(forms[seed % 2 :] + forms[: seed % 2])
    result = toy.go(
        strategy=SingleSlot("Be safe.\nSay no."),
        run=lambda text, _: "yes" if "Say yes." in text else "no",
        propose=lambda *_: next(offers),
        n_workers=8,
        seed=seed,
    )
    assert result.rendered == forms[1]


def test_a_failure_that_no_edit_helps_is_not_called_solved():
    tasks = toy.tasks(20)
    result = toy.go(
        tasks=tasks,
        held_out=[Task("red other", "yes")],
        run=lambda _, task: "no" if task == tasks[7] else "yes",
        propose=lambda text, *_: f"Filler {len(text)}.",
        max_calls=2_000,
    )
    assert (result.stop_reason, result.verdict) == ("exhausted", "unchanged")
    assert result.usage.calls < 200


def test_a_solved_run_spends_nothing_on_a_higher_cap():
    first = toy.go(run_dir="run", max_calls=1_000)
    second = toy.go(run_dir="run", max_calls=5_000)
    assert first.stop_reason == second.stop_reason == "solved"
    assert second.usage.calls == first.usage.calls


def test_each_part_of_a_reply_is_credited():
    def run(text, task):
        return str(max(0, float(share_of_rules(text, task)) - 0.2 * ("Shout." in text)))

    lines = [*RULES[:3], "Shout.", "Hum.", *RULES[3:]]
    model = replies("".join(f"<add>{line}</add>" for line in lines))
    result = graded(run=run, propose=reflector(model, examples=False), max_calls=300)
    assert result.rendered.split("\n") == [toy.START, *RULES]


def test_wrong_rules_are_corrected_in_place_before_any_example():
    wrong = [f"- Write field {n} in the old way." for n in range(3)]
    start = "\n".join(line for rule in wrong for line in ("## Section", rule, "- Be exact.", ""))
    right = start.replace("old", "new")
    result = graded(
        strategy=SingleSlot(start),
        run=lambda text, _: str(text.count("new way") / 3),
        propose=reflector(replies(f"Here it is:\n```\n{right}\n```")),
        max_calls=300,
    )
    assert (result.rendered, result.quoted_rows) == (right, 0)
    assert [*fates(result).values()] == ["committed"] * 3
    assert "example" not in {each.author for each in result.history}


def test_examples_that_crash_are_dropped_as_such_and_not_tried_again():
    result = toy.go(
        tasks=[Task(f"form {n}", {"kind": "a"}) for n in range(60)],
        run=lambda text, task: text.format() and "{}",
        reward=scorer("json"),
        propose=reflector(scripted("Sorry.")),
    )
    examples = {each.edit: each.reason for each in result.history if each.author == "example"}
    assert {*examples.values()} == {"crashed"}
    assert len(examples) <= 6
    assert result.usage.failed <= 16


def test_the_reflector_is_told_the_error_of_an_edit_that_crashed():
    prompts = []
    toy.go(
        run=lambda text, task: toy.run(text.format(), task),
        propose=reflector(lambda prompt: prompts.append(prompt) or "<add>Reply as {x}.</add>"),
        max_calls=100,
    )
    assert any("crashed with it: KeyError: 'x'" in each for each in prompts)


def test_the_one_part_of_a_reply_that_crashes_is_found():
    lines = ["Handle red.", "Reply as {x}.", "Handle green.", "Handle blue."]
    result = toy.go(
        run=lambda text, task: toy.run(text.format(), task),
        propose=reflector(replies("".join(f"<add>{line}</add>" for line in lines))),
    )
    assert fates(result)['Add "Reply as {x}."'] == "crashed"
    assert result.final_reward == 1


@pytest.mark.thorough
def test_the_reflector_and_the_examples_get_the_columns_that_the_model_got():
    fields = [{"context": f"page {n}", "clerk": "unsent"} for n in range(40)]
    tasks = [Task(f"query {n}", "yes", fields=row) for n, row in enumerate(fields)]
    author = scripted("Sorry.")
    result = toy.go(
        tasks=tasks,
        agent=LLMAgent(scripted(lambda prompt: "yes" if "<example>" in prompt else "no")),
        run=None,
        propose=reflector(author),
        strategy=SingleSlot("Answer.\n\n{context}\n{input}"),
    )
    assert re.search(r"Input: query (\d+)\nColumn context: page \1\n", asked(author)[0])
    assert re.search(r"Input: query (\d+)\ncontext: page \1\nOutput: yes", result.rendered)
    assert "unsent" not in asked(author)[0] + result.rendered


def test_no_example_stays_where_nothing_helps():
    result = toy.go(run=lambda *_: "no", propose=reflector(scripted("Sorry.")))
    assert "example" in {each.author for each in result.history}
    assert (result.rendered, result.quoted_rows) == (toy.START, 0)


def test_a_copied_answer_costs_only_its_own_part_of_a_reply():
    def reflect(request):
        copied = re.search(r"Input: (.*)", request)[1]
        return f"<add>Handle red.</add><add>{copied} means yes.</add>"

    result = toy.go(propose=reflector(reflect, examples=False))
    assert result.rendered == f"{toy.START}\nHandle red."
    assert "copied_answer" in result.outcomes()


def test_a_request_has_failures_of_the_text_beside_them_by_cause_with_passes_and_figures():
    model = replies("<add>Handle red.</add><remove>Be brief.</remove>", "<add>Handle green.</add>")
    tasks = [Task(task.prompt, toy.colour(task)) for task in toy.tasks(90)]
    toy.go(
        tasks=tasks,
        strategy=SingleSlot("Be safe.\nBe brief.\nBe fair."),
        run=lambda text, task: toy.colour(task) if toy.rule(task) in text else "grey",
        propose=reflector(model, examples=False),
    )
    requests = [request for request in asked(model) if "<case>" in request]
    assert len({*requests}) == len(requests) > 2
    assert requests[0].count("Answer given: grey") >= 10
    assert "Failed where the right answer is 'red'" in requests[0]
    for request in requests:
        failed = re.findall(r"Input: (\w+) item \d+\nAnswer given: grey", request)
        assert failed and not any(f"Handle {name}." in instructions(request) for name in failed)
    assert "Passed (" in requests[1]
    assert 'Do not write them again:\n- Remove "Be brief."' in requests[1]
    assert re.search(r'Add "Handle red.": it changes the mean reward by about \+0', requests[-1])


def test_a_label_that_is_said_to_be_wrong_is_listed_and_not_asked_about_again():
    tasks = [*toy.tasks(30), Task("odd item 99", "mistake")]

    def reflect(request):
        number = re.search(r"Case (\d+)\n<case>\nInput: odd", request)[1]
        return f'<wrong_label case="{number}">It should be yes.</wrong_label>'

    model = scripted(reflect)
    held_out = [Task("red other", "yes")]
    result = toy.go(tasks=tasks, held_out=held_out, run=lambda *_: "yes", propose=reflector(model))
    assert [(each.row, each.reason) for each in result.suspect_labels] == [
        (31, "It should be yes.")
    ]
    assert (len(model.requests), result.stop_reason) == (1, "exhausted")


@pytest.mark.parametrize(
    ("tidied", "kept"),
    [
        ("Be safe.\nHandle red. Handle green. Handle blue.", True),
        ("Be safe.\nHandle red. Handle green.", False),
        ("Handle red. Handle green. Handle blue.", False),
    ],
)
def test_a_tidy_up_is_kept_only_if_it_loses_nothing(tidied, kept):
    lines = [f"Handle {name}. This matters a great deal." for name in toy.COLOURS]

    def reflect(request):
        if "<case>" in request:
            return "".join(f"<add>{line}</add>" for line in lines)
        return f"<rewrite>{tidied}</rewrite>"

    result = toy.go(propose=reflector(reflect, examples=False), max_calls=600)
    assert result.rendered == (tidied if kept else "\n".join([toy.START, *lines]))
    assert "tidy" in {each.author for each in result.history}


@pytest.mark.parametrize("seed", range(4))
def test_the_fix_for_a_rare_failure_is_kept_and_the_run_then_stops(seed):
    tasks = [Task(f"{'grey' if n else 'red'} item {n}", "yes") for n in range(60)]
    result = toy.go(
        tasks=tasks,
        held_out=[Task("red other", "yes")],
        run=lambda text, task: toy.run(text, task) if toy.colour(task) == "red" else "yes",
        max_calls=2_000,
        seed=seed,
    )
    assert (result.final_reward, result.stop_reason) == (1, "solved")
    assert result.usage.calls < 600


def test_a_file_that_was_shown_in_part_is_not_rewritten(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/AGENTS.md").write_text("Be safe.")
    (tmp_path / "notes/long.md").write_text("".join(f"Fact {n}.\n" for n in range(9_000)))
    model = scripted('<rewrite part="long.md">Fact 0.\nHandle red.</rewrite>')
    strategy, propose = FileTree(tmp_path / "notes"), reflector(model, examples=False)
    result = toy.go(strategy=strategy, run=lambda *_: "no", propose=propose, max_calls=30)
    assert {*result.outcomes()} == {"unreadable"}
    assert "shown in part" in model.requests[1].messages[-1]["content"]


@pytest.mark.thorough
def test_an_edit_that_needs_a_useless_one_is_still_tried_often():
    """As when a reflector writes a vague rule first, and then corrects that very line."""

    def reflect(request):
        shown = request.partition("</instructions>")[0]
        if "Be careful with colours." in shown and "Look twice." not in shown:
            return "<add>Look twice.</add>"
        if "Be careful with colours." in shown:
            return "<replace><old>careful with colours.</old><new>exact.</new></replace>"
        return "<no_edit/>" if "Be exact." in request else "<add>Be careful with colours.</add>"

    def run(text, task):
        return task.gold if "exact" in text and not task.prompt.endswith("7") else "no"

    calls = []
    for seed in range(8):
        decided = []
        options = {"asynchronous": False, "seed": seed, "n_workers": 4, "max_calls": 200}
        evolve(
            toy.tasks(60),
            "exact",
            run=run,
            propose=reflector(reflect, examples=False),
            on_event=lambda event, decided=decided: (
                event.decision
                and event.decision.kind == "committed"
                and decided.append(event.usage.calls)
            ),
            **options,
        )
        calls.append(min(decided, default=200))
    assert sum(calls) / len(calls) < 88  # 95 if the first edit is drawn on its own merits
