import pytest
from hypothesis import given
from hypothesis import strategies as st

from evograft import Components, LLMAgent, Output, Score, SingleSlot, Task, reflector, scripted
from evograft.core.chat import Reply
from evograft.operators.edits import insert_example
from tests import toy

TEXT = "Be safe.\nBe brief.\nBe brief or else."
TASK = Task("ticket 8841", "refund")
FENCED = 'Reply as JSON:\n```json\n{"a": 1}\n```\nNothing else.'


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Use numbers.", f"{TEXT}\nUse numbers."),
        ("Réponds en français.", f"{TEXT}\nRéponds en français."),
        ("<think>Shout?</think><why>x</why><add>Use numbers.</add>", f"{TEXT}\nUse numbers."),
        ("<remove>Be safe.</remove>", "Be brief.\nBe brief or else."),
        ("<replace><old>safe</old><new>kind</new></replace>", TEXT.replace("safe", "kind")),
        (f"Here:\n```\n{FENCED}\n```", FENCED),
        ("```python\r\nx = 1\r\n```", f"{TEXT}\nx = 1"),
        (f"{TEXT}\nMore.", f"{TEXT}\nMore."),
        ("Happy to help!", None),
        ("<add>Never closed", None),
        ("<remove>Be brief</remove>", None),
        ("<add>Fine.</add><remove>Be sure.</remove>", None),
    ],
)
def test_a_reply_edits_the_text(reply, expected):
    assert reflector(scripted(reply))(TEXT, TASK, "", 0.0) == expected


@given(st.lists(st.sampled_from(["<add>", "</add>", "<why>", "```\n", "\n", "x y", "<old>"])))
def test_without_a_removal_no_reply_loses_the_start(pieces):
    edited = reflector(lambda prompt: "".join(pieces))(TEXT, TASK, "", 0.0)
    assert edited is None or TEXT in edited


def reflected(model, **changes):
    return toy.go(propose=reflector(model, examples=False, goal="Sort by colour."), **changes)


def prompts(model):
    return [request.messages[-1]["content"] for request in model.requests]


@pytest.mark.thorough
def test_it_sees_the_goal_several_failures_their_feedback_and_what_was_rejected():
    model = scripted("Shout loudly.")
    result = reflected(model, reward=lambda *_: Score(0, "Wrong shade.", trace="a" * 10**6 + "z"))
    first, *later = prompts(model)
    assert "Sort by colour." in first
    assert first.count("Feedback: Wrong shade.") >= 10
    assert "characters cut" in first
    assert "az" in first
    assert len(first) < 40_000
    assert 'Add "Shout loudly.": it changes the mean reward by about' in later[-1]
    assert len({first, *later}) == len(model.requests)
    assert result.stop_reason in ("stalled", "max_calls")
    assert result.outcomes()["duplicate"] == len(model.requests) - 1


def test_a_french_start_stays_french():
    lesson = "Réponds « oui » sans détour."
    model = scripted(f"<add>{lesson}</add>")
    result = reflected(
        model,
        strategy=SingleSlot("Classe ce message."),
        run=lambda text, _: "yes" if lesson in text else "no",
    )
    assert "in the language that the instructions are written in" in prompts(model)[0]
    assert result.rendered == f"Classe ce message.\n{lesson}"
    assert lesson in toy.git(result.run_dir, "log", "--patch", "stable")


def test_chatter_gets_one_counted_repair():
    model, run = scripted("Happy to help!"), toy.Counted(toy.run)
    result = reflected(model, run=run, rounds=1, n_workers=1)
    assert result.outcomes() == {"unreadable": 1}
    assert len(model.requests) == 2
    assert result.usage.calls == len(run.calls) + 2


def test_a_repair_shows_the_nearest_line():
    model = scripted(["<remove>Be save.</remove>", "<add>Mind it.</add>"])
    reflected(model, rounds=1, n_workers=1)
    assert "the nearest line is 'Be safe.'" in prompts(model)[1]


@pytest.mark.parametrize("wrap", [reflector, lambda model: lambda *_: model("Improve it.")])
def test_a_cut_off_reply_makes_no_candidate(wrap):
    propose = wrap(scripted(lambda _: Reply("Handle red. And", "length")))
    result = toy.go(tasks=[Task(t.prompt) for t in toy.tasks()], propose=propose, rounds=1)
    assert result.outcomes() == {"cut_off": 4}
    assert "max_tokens" in result.history[0].summary
    assert result.usage.tokens > 0


@pytest.mark.parametrize(
    ("line", "copied"),
    [("{} means yes", True), ("For example, {} gives yes", False), ("Answer yes or no", False)],
)
def test_a_copied_answer_is_rejected(line, copied):
    result = toy.go(propose=lambda _, task, *__: line.format(task.prompt.title()), rounds=1)
    assert ("copied_answer" in result.outcomes()) == copied


@pytest.mark.thorough
def test_examples_make_progress_where_reflection_does_not():
    def run(text, task):
        return "yes" if f"Input: {toy.colour(task)}" in text else "no"

    useless = scripted("Sorry.")
    result = toy.go(run=run, propose=reflector(useless), max_calls=300)
    assert result.final_reward == 1
    assert result.rendered.startswith(f"{toy.START}\n\n<example>")
    assert {d.author for d in result.history if d.kind == "committed"} == {"example"}


def test_feedback_steers_an_edit_to_its_component():
    result = reflected(
        scripted(toy.answer),
        strategy=Components({"plan": "Plan.", "write": "Write."}),
        run=lambda parts, task: toy.run(parts["plan"], task),
        reward=lambda task, output: Score(toy.reward(task, output), component="plan"),
    )
    assert (result.final_reward, result.rendered["write"]) == (1, "Write.")


def test_a_plain_function_can_be_the_reflectors_model():
    assert reflected(toy.answer).final_reward == 1


def test_instructions_go_before_examples_and_both_before_the_input():
    text = insert_example("Rate it.\n\nText: {text}", "good", "5")
    assert reflector(scripted("Use digits."))(text, TASK, "", 0) == (
        "Rate it.\nUse digits.\n\n<example>\nInput: good\nOutput: 5\n</example>\n\nText: {text}"
    )


def test_the_agent_sends_examples_as_turns():
    text = insert_example("Label it.", "a\nb", "c") + "\nBe brief."
    assert [message["content"] for message in LLMAgent.messages(text, TASK, "user")] == [
        "Label it.\nBe brief.\n\nInput: a\nb\nOutput:",
        "c",
        "Input: ticket 8841\nOutput:",
    ]


def test_the_agent_fills_a_template_and_keeps_other_braces():
    task = Task("hi {x}", "gold", fields={"text": "hi {x}", "x": "1"})
    (message,) = LLMAgent.messages('Reply as {"a": 1}, {label}. {text}', task)
    assert message["content"] == 'Reply as {"a": 1}, {label}. hi {x}'


def test_the_agent_stands_in_for_run_and_propose():
    agent = LLMAgent(scripted(toy.answer))
    result = toy.go(agent=agent, run=None, propose=None, strategy=SingleSlot(), max_calls=400)
    assert result.final_reward == 1


def test_it_sees_a_chat_and_the_names_of_attachments_only_if_there_are_any(tmp_path):
    (tmp_path / "terms.txt").write_text("Thirty days.")
    chat = [
        {"role": "user", "content": "Where is my parcel?"},
        {"role": "assistant", "content": "It was lost."},
        {"role": "user", "content": "What now?"},
    ]
    model = scripted("<no_edit/>")
    for task in (TASK, Task(messages=chat, gold="refund", files=[tmp_path / "terms.txt"])):
        reflector(model)(TEXT, task, "", 0.0)
    plain, rich = prompts(model)
    assert all(message["content"] in rich for message in chat)
    assert "not shown here: terms.txt\n" in rich
    assert "Attached" not in plain


def test_it_sees_the_trace_of_an_output():
    model = scripted("<no_edit/>")
    reflected(model, run=lambda *_: Output("no", trace="Searched twice."), max_calls=40)
    assert "Answer given: no\n" in prompts(model)[0]
    assert "Trace: Searched twice." in prompts(model)[0]


def test_a_task_with_an_attachment_is_not_made_a_worked_example(tmp_path):
    (tmp_path / "terms.txt").write_text("Thirty days.")
    tasks = [Task(each.prompt, "yes", files=[tmp_path / "terms.txt"]) for each in toy.tasks()]
    result = toy.go(tasks=tasks, run=lambda *_: "no", propose=reflector(scripted("Sorry.")))
    assert {each.author for each in result.history} - {""} == {"reflect"}
