import json
import re
from pathlib import Path

import pytest

from evograft import Environment, InputError, SingleSlot, Task, ToolAgent, evolve, scripted, tool
from evograft.agents.context import TEMPLATES, ContextWindow
from evograft.agents.harness import strip_experience
from evograft.core.chat import Reply, ToolCall
from tests.agents.stage import Tally, agent, sent

FIVE = Task("Reach 5.", 5)
WALK = Task("Walk to the door, and give it what it asks for.", "7926")


class Corridor(Environment):
    """Only the door at the end says which locker matters."""

    def create(self, task):
        self.place = 0

    @tool
    def walk(self) -> str:
        """Go on."""
        self.place += 1
        if self.place == 199:
            return "The door wants the code of locker 102."
        return f"Locker {100 + self.place} has code {self.place * 3963 % 10_000:04}."

    def evaluate(self, task, answer):
        return answer == task.gold


def walker(prompt):
    if "<steps>" in prompt:
        return "\n".join(f"{n} remove" for n in re.findall(r"^\[(\d+)\]", prompt, re.MULTILINE))
    if not (wanted := re.search(r"code of locker (\d+)", prompt)):
        return "Call: walk()"
    code = re.search(rf"Locker {wanted[1]} has code (\d+)", prompt)
    return f"Answer: {code[1] if code else 'forgotten'}"


def walked(template, **options):
    window = ContextWindow(template, 600, **options)
    solver = agent(walker, Corridor, max_steps=200, context=window)
    return solver.solve(WALK), solver


def largest(model, count=lambda text: len(text) / 3):
    def size(request):
        parts = [request.tools, *(each.get("tool_calls") for each in request.messages)]
        texts = [each["content"] or "" for each in request.messages]
        return sum(map(count, [*texts, *(json.dumps(part) for part in parts if part)]))

    return max(map(size, model.requests))


@pytest.mark.parametrize("template", ["memory", "clipping"])
def test_200_steps_stay_in_a_small_window_and_an_early_fact_is_recalled(template):
    done, solver = walked(template)
    assert (len(done.actions), done.answer, done.score.reward) == (199, "7926", 1)
    assert largest(solver.model) <= 600
    assert len(sent(solver)) < 400
    without_recall, _ = walked(template, recall=0)
    assert (len(without_recall.actions), without_recall.answer) == (199, "forgotten")


def test_a_linear_episode_ends_when_it_overflows_and_is_scored_as_it_stands():
    done, solver = walked("linear")
    assert 2 < len(done.actions) < 20 and done.score.reward == 0
    assert largest(solver.model) <= 600
    solver = agent(["Call: add(5)", *["Call: add(0)"] * 19], context=ContextWindow(tokens=300))
    assert solver.solve(FIVE).score.reward == 1 and len(sent(solver)) < 10


def test_notes_carry_state_and_cost_no_step():
    def summing(prompt):
        codes = re.findall(r"(?:has code|Sum) (\d+)", prompt)
        total = sum(map(int, codes))
        if "Locker 110" in prompt:
            return f"Answer: {total}"
        return f"<notes>Sum {total}</notes>\nCall: walk()"

    solver = agent(summing, Corridor, context=ContextWindow("memory", 600, recall=0))
    assert solver(WALK) == str(sum(n * 3963 % 10_000 for n in range(1, 11)))
    assert len(sent(solver)) == 11


def test_the_oldest_notes_make_way_and_can_be_recalled():
    notes = [f"Note: Filler number {n} goes here.\nCall: add(0)" for n in range(12)]
    replies = ["Note: To reach it, knock.", *notes, "Answer: ok"]
    solver = agent(replies, context=ContextWindow("memory", 600))
    assert solver(FIVE) == "ok"
    assert "<notes>\nTo reach it, knock.\n</notes>" in sent(solver)[1]
    recalled, _, kept = sent(solver)[-1].rpartition("<notes>")
    assert "knock" in recalled and "knock" not in kept and "number 11" in kept


@pytest.mark.parametrize("template", ["memory", "thinking"])
def test_arguments_and_answers_are_never_taken_for_notes_or_reasoning(template):
    def echo(text: str) -> None: ...

    text = "a\nNote: b\n<notes>c</notes> <think>d</think>"
    replies = [f'Call: echo("""{text}""")', f"Answer: {text}"]
    done = agent(replies, None, tools=[echo], context=template).solve("Go.")
    assert (done.actions[0].arguments["text"], done.answer) == (text, text)


def test_reasoning_is_asked_for_and_left_out_of_the_history():
    replies = ["<think>Hush.</think>Call: add(2)", "So. <think>\nadd(9)</think>\nCall: add(3)", ""]
    solver = agent(replies, context="thinking")
    assert solver.solve(FIVE).score.reward == 1
    first, _, last = sent(solver)
    assert "<think>" in first and "add(2)" in last
    assert "Hush" not in last and "add(9)" not in last


def clipped(marker):
    window = ContextWindow("clipping", 700, scripted(marker), recall=0)
    (solver := agent("Call: walk()", Corridor, max_steps=8, context=window)).solve(WALK)
    assert len(sent(solver)) == 8 and len(window.model.requests) == 1
    return sent(solver)[-1]


def test_steps_are_kept_removed_and_compressed_as_marked():
    last = clipped("1 keep\n[2]: Remove\n3 compress: dull\n4 remove\n5 remove\n99 remove")
    assert "[1] Result: Locker 101" in last and "[3] Result: dull" in last
    assert "Locker 102" not in last and "Locker 103" not in last


def test_an_unreadable_marking_drops_the_oldest_steps():
    last = clipped("Hm?")
    assert "Locker 101" not in last and "Locker 106" in last and "Locker 107" in last


def flooded(template, tool_calls, harness=""):
    def read(page: str) -> str:
        filler = "Nothing of note is here. " * 40
        return f"{filler}The parrot is named Quill. {filler}"

    page = "long " * 200
    calls = tuple(ToolCall(f"c{n}", "read", json.dumps({"page": page})) for n in range(2))
    reply = Reply("", tool_calls=calls) if tool_calls == "native" else f"Call: read({page!r})"
    model = scripted(lambda prompt: reply)
    model.count_tokens = lambda text: len(text) // 2
    window = ContextWindow(template, 900)
    solver = ToolAgent(model, tools=[read], max_steps=4, tool_calls=tool_calls, context=window)
    return solver.solve("Name the parrot.", harness), solver


@pytest.mark.parametrize("tool_calls", ["native", "text"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_no_request_passes_the_window_and_lessons_change_nothing_else(template, tool_calls):
    lessons = "\n".join(f"Parrot {n} {'talks ' * 15}" for n in range(3))
    done, guided = flooded(template, tool_calls, {"experience.md": lessons})
    assert largest(guided.model, guided.model.count_tokens) <= 900
    assert "<experience>" in sent(guided)[0]
    assert [*map(strip_experience, sent(guided))] == sent(flooded(template, tool_calls)[1])
    if template in ("memory", "clipping"):
        assert done.rounds == 4
        assert "Quill" in sent(guided)[1].partition("<recalled>")[2]


@pytest.mark.parametrize("template", ["memory", "clipping"])
def test_native_calls_keep_their_results(template):
    call = Reply("Note: One more.", tool_calls=(ToolCall("c", "add", '{"amount": 1}'),))
    solver = agent([*[call] * 5, "Done."], tool_calls="native", context=template)
    assert solver.solve(FIVE).score.reward == 1
    *_, asked, told = solver.model.requests[-1].messages
    assert asked["tool_calls"][0]["id"] == told["tool_call_id"] and "5" in told["content"]


def test_an_observation_is_cut_to_4096_tokens_in_any_window():
    class Wordy(Tally):
        def observe(self):
            return "seen " * 5_000

        @tool
        def read(self) -> str:
            return f"start {'word ' * 5_000}end"

    solver = agent(["Call: read()", "Answer: ok"], Wordy, context=ContextWindow(tokens=100_000))
    solver.model.count_tokens = lambda text: len(text.split())
    assert solver.solve(FIVE).actions[0].result.count("word") == 5_000
    last = sent(solver)[-1]
    assert 4_000 < last.count("word") <= 4_096 and 4_000 < last.count("seen") <= 4_096
    assert "Result: start" in last and last.endswith("end")


def test_an_embedder_recalls_what_shares_no_word_with_the_task():
    def by_theme(texts):
        return [[bool(re.search("Walk to|101", text)), 0.1] for text in texts]

    window = ContextWindow("memory", recall=2, embedder=by_theme)
    (solver := agent("Call: walk()", Corridor, max_steps=9, context=window)).solve(WALK)
    assert "(step 1) walk() -> Locker 101" in sent(solver)[-1]


@pytest.mark.parametrize("environment", [Tally, None])
def test_an_opening_that_does_not_fit_is_refused_with_the_fix(environment):
    solver = agent([], environment, context=ContextWindow(tokens=300))
    with pytest.raises(InputError, match=r"instructions.*it has 300.*--window"):
        solver.solve(FIVE, "Be thorough. " * 100)
    with pytest.raises(InputError, match="--window"):
        evolve([Task(f"{n} " * 300, n) for n in range(20)], lambda *_: 1, agent=solver)
    assert not Path(".evograft").exists()


def test_instructions_that_outgrow_the_window_lose_and_the_run_goes_on():
    def replies(prompt):
        return f"<add>{'Try harder. ' * 100}</add>" if "<why>" in prompt else "Answer: no"

    solver = agent(replies, context=ContextWindow(tokens=400))
    result = evolve(solver.tasks(), agent=solver, strategy=SingleSlot("Go."), max_calls=30)
    assert result.rendered == "Go." and any("<why>" in each for each in sent(solver))


def test_a_resume_can_tell_one_context_from_another():
    contexts = [*TEMPLATES, ContextWindow(tokens=900), ContextWindow("memory", recall=1)]
    names = [agent([], context=each).check(FIVE, scores=True) for each in contexts]
    assert names[0] == "Tally, 20 steps, tools: add" and len(set(names)) == len(contexts)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: agent([], context="clip"), "Did you mean 'clipping'"),
        (lambda: agent([], context=600), "context must be like"),
        (lambda: ContextWindow(tokens=10), "from 256"),
        (lambda: ContextWindow(model="gpt"), "window's model"),
        (lambda: ContextWindow(recall=-1), "recall"),
        (lambda: ContextWindow(embedder=3), "embedder"),
    ],
)
def test_a_faulty_context_is_named(make, said):
    with pytest.raises(InputError, match=said):
        make()
