"""Every method reads a reply in a chat model's style, and repairs or rejects what it cannot."""

import pytest

from evograft import Rejected, SelfRefine, Task, scripted
from evograft.methods import parse_arguments, parse_code, parse_function
from evograft.methods.agents.code_editor import normalize_reply
from evograft.methods.weights.agentevolver import parse_judge_reward, parse_tasks
from evograft.operators.ask import is_empty_answer
from tests.methods import coach, study

SOLVE = "def solve(task, world):\n    return 'right'\n"
TOOL = 'def double(n: int):\n    """Doubles a number."""\n    return 2 * n\n'
NEED = '<need>Double.</need><arguments>\n\n```json\n{"n": 2}\n```\n\n</arguments><result>4</result>'
TASKS = [Task(f"Number {n}", "right") for n in range(4)]
REPAIR = "Your earlier reply could not be used"


def fenced(code):
    return f"```python\n{code}```"


def test_the_code_is_told_from_a_snippet_and_a_test():
    snippet, test = fenced("def f(x): ...\n"), fenced("def test_it():\n    assert solve(1, 2)\n")
    assert parse_code(f"{snippet}\nAll:\n{fenced(SOLVE)}\n{test}\n{snippet}", "solve") == SOLVE
    assert parse_function(f"{fenced(TOOL)}\nA test:\n{test}\n{snippet}")[1] == TOOL
    assert parse_arguments(NEED) == {"n": 2}


@pytest.mark.parametrize(
    "reply",
    [
        '<{0} name="agent.py">\n{1}</{0}>',
        'I use `<{0}>`.\n<{0} name="agent.py">\n\n```python\n{1}```\n\n</{0}>',
        "  <{0} name='agent.py'><![CDATA[\n{1}]]></{0}>",
        '```xml\n<{0} name="agent.py">\n{1}</{0}>\n```',
        "The change:\n\n**agent.py**\n```python\n{1}```\nThat is all.",
    ],
)
@pytest.mark.parametrize("tag", ["file", "patch"])
def test_a_file_is_read_in_any_dress(reply, tag):
    assert (
        normalize_reply(reply.format(tag, SOLVE), (tag,), [])
        == f'<{tag} name="agent.py">\n{SOLVE}</{tag}>'
    )


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["sica", "godel-agent"])
def test_a_self_edit_is_repaired_once_and_then_rejected(method):
    author = ["Hm.", "Hm.", "Hm.", f"**agent.py**\n\n{fenced(SOLVE)}"]
    result, prompts, _ = coach.go(method, author, "wrong", None, TASKS, iterations=2)
    assert [REPAIR in each for each in prompts] == [False, True, False, True]
    assert coach.fates(result) == ["unreadable", "committed"]
    assert result.rendered["agent.py"] == SOLVE


@pytest.mark.thorough
def test_alita_reads_none_after_a_sentence():
    author = ["The model can do this alone.\n\nNONE", "Hm.", "Hm."]
    result, prompts, _ = coach.go("alita", author, "wrong", None, TASKS[:2], repairs=1)
    assert (coach.fates(result), len(prompts)) == (["unreadable"], 3)


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["gepa", "promptbreeder", "skillopt", "ace", "mem0", "eevee"])
def test_chatter_gets_one_repair_and_then_a_line_in_the_history(method):
    result, prompts, _ = study.go(method, lambda _: "Happy to help!", 150)
    assert any(REPAIR in each for each in prompts)
    assert not any(each.count(REPAIR) > 1 for each in prompts)
    assert "unreadable" in result.outcomes()
    assert "Happy" not in str(result.rendered)


def test_a_repaired_reply_is_used_and_a_refusal_gets_no_repair():
    def model(prompt):
        return study.TEACHER(prompt) if REPAIR in prompt else "Happy to help!"

    assert study.go("gepa", model, 150)[0].outcomes()["committed"]
    result, prompts, _ = study.go("gepa", lambda _: "No edit is warranted.", 60)
    assert set(result.outcomes()) == {"no_edit"}
    assert not any(REPAIR in each for each in prompts)


def test_approval_with_a_remark_ends_self_refine():
    model = scripted(["A draft", "**APPROVED**\n\nIt scans well."])
    assert SelfRefine(model)("Write a haiku.") == "A draft"


def test_agentevolver_reads_scores_and_confidences_with_remarks():
    assert parse_judge_reward("<done>**Yes**, fully</done>\n<score>95/100</score>", []) == 0.95
    task = "<task><query>Q</query><confidence>{}</confidence><calls>go()</calls></task>"
    assert [each.confidence for each in parse_tasks(task.format("0.9 (high)"))] == [0.9]
    with pytest.raises(Rejected):
        parse_tasks(task.format("high"))


@pytest.mark.parametrize(("done", "score"), [("perhaps", 90), ("yes", "good")])
def test_an_unreadable_grade_is_not_zero(done, score):
    with pytest.raises(Rejected):
        parse_judge_reward(f"<done>{done}</done><score>{score}</score>", [])


@pytest.mark.parametrize(
    "reply", ["I see no lesson.", "Nothing here is worth remembering.", "No tool is needed."]
)
def test_having_nothing_to_give_is_an_answer(reply):
    assert is_empty_answer(reply)
