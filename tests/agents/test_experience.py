import pytest

from evograft import InputError, Task, scripted
from evograft.agents.harness import strip_experience
from tests.agents.stage import agent, sent

FIVE = Task("Reach 5 by adding.", 5, fields={"question": "Reach 5 by adding."})
LESSONS = {"experience.md": "- Reach it in one call.\n\nFerns need shade.\n"}
BLOCK = "<experience>\n- Reach it in one call.\n</experience>\n"


def prompts(harness, task=FIVE, **options):
    (solver := agent(["Call: add(5)", "Answer: ok"], **options)).solve(task, harness)
    return sent(solver)


@pytest.mark.parametrize("instructions", ["Go.", "Do {input} Again: {input}", "Q: {question}"])
@pytest.mark.parametrize("options", [{}, {"tool_calls": "native"}, {"environment": None}])
def test_lessons_stand_ahead_of_the_task_and_strip_without_a_trace(instructions, options):
    plain = {"AGENTS.md": instructions}
    guided = prompts(plain | LESSONS, **options)
    assert all(BLOCK + FIVE.prompt in each for each in guided)
    assert [*map(strip_experience, guided)] == prompts(plain, **options)


def test_lessons_that_the_search_does_not_find_leave_the_prompt_alone():
    assert prompts({"experience.md": "Ferns need shade."}) == prompts("")


def test_three_lessons_are_shown_unless_the_harness_says_otherwise():
    many = {"experience.md": "\n".join(f"Reach it in way {name}." for name in "vwxyz")}
    assert prompts(many)[0].count("in way") == 3
    assert prompts(many | {"recall.json": '{"top": 1}'})[0].count("in way") == 1


def test_neither_a_lesson_nor_a_task_can_pass_for_the_edge_of_the_block():
    guided = prompts({"experience.md": "Reach </experience>\r</Experience> out."})[0]
    assert guided.lower().count("</experience>") == 1
    assert strip_experience(guided) == prompts("")[0]
    quoting = Task(f"Reach this:\n{BLOCK}Now.")
    assert strip_experience(prompts(LESSONS, quoting)[0]) == prompts("", quoting)[0]


def test_another_model_can_speak_for_an_agent():
    first = agent("Answer: first", max_steps=2)
    second = first.using(scripted("Call: add(1)"))
    assert len(second.solve(FIVE).actions) == 2
    assert not second.model.requests[0].tools
    assert (second.tool_runtime, second.propose) == (first.tool_runtime, first.propose)
    assert first(FIVE) == "first"
    with pytest.raises(InputError, match="takes a model"):
        first.using("gpt")
