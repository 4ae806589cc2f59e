"""A file runs as it is kept: the model gets all that it needs and no gold, as the plan shows."""

import csv
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from evograft import InputError, LLMAgent, SingleSlot, evolve, load_agent, scripted, tasks_from
from evograft.core.attachments import image_urls
from tests.dataloader.test_task_format import GIF, GIF_URL, turn

MODEL = "--model", "openai:toy"
ROWS = range(40)
WORDS = ["amber", "birch", "cedar", "delta"]
SYSTEM = "You file tickets for the harbour office."
LEAK = "worked-out"  # in every cell that gives an answer away


def options(n):
    return [f"{word}{n}" for word in WORDS]


def mmlu(n):
    question = f"Which option is {WORDS[n % 4]} in item {n}?"
    return {"question": question, "subject": "trees", "choices": options(n), "answer": n % 4}


def squad(n):
    context = f"The keeper of item {n} is {WORDS[n % 4]}{n}, who has had it for years."
    answers = {"text": [f"{WORDS[n % 4]}{n}"], "answer_start": [24]}
    row = {"id": f"q{n}", "title": "Keepers", "context": context}
    return row | {"question": f"Who keeps item {n}?", "answers": answers}


def bbh(n):
    listed = "".join(
        f"\n({letter}) {text}" for letter, text in zip("ABCD", options(n), strict=True)
    )
    return {"input": f"{mmlu(n)['question']}\nOptions:{listed}", "target": f"({'ABCD'[n % 4]})"}


def math(n):
    solution = rf"It is {LEAK} as $\boxed{{\frac{{{n + 1}}}{{97}}}}$."
    row = {"problem": f"Divide {n + 1} by 97.", "level": "Level 1", "type": "Algebra"}
    return row | {"solution": solution}


def fine_tuning(n):
    asked = [turn("user", f"File ticket {n} under {WORDS[n % 4]}."), turn("assistant", "Sure?")]
    return {
        "messages": [
            turn("system", SYSTEM), *asked, turn("user", "Yes."),
            turn("assistant", f"{WORDS[n % 4]}-desk"),
        ]
    }  # fmt: skip


def write_lines(make, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(make(n)) + "\n" for n in ROWS))
    return name


def write_headerless_mmlu():
    with Path("trees_test.csv").open("w", newline="") as file:
        csv.writer(file).writerows([mmlu(n)["question"], *options(n), "ABCD"[n % 4]] for n in ROWS)
    return "trees_test.csv"


def write_json(value):
    Path("data.json").write_text(json.dumps(value))
    return "data.json"


def write_nested_squad():
    def paragraph(row):
        answers = [{"text": row["answers"]["text"][0], "answer_start": 24}]
        asked = {"id": row["id"], "question": row["question"], "answers": answers}
        return {"context": row["context"], "qas": [asked]}

    article = {"title": "Keepers", "paragraphs": [paragraph(squad(n)) for n in ROWS]}
    return write_json({"version": "1.1", "data": [article]})


def answer(prompt):
    """A model that knows nothing but what it is sent."""
    if asked := re.search(r"Which option is (\w+) in item (\d+)", prompt):
        found = re.search(rf"(?m)^\(?([A-D])[.)] {asked[1]}{asked[2]}$", prompt)
        return f"The answer is {found[1]}." if found else "I see no options."
    if asked := re.search(r"Who keeps item (\d+)", prompt):
        found = re.search(rf"keeper of item {asked[1]} is (\w+)", prompt)
        return found[1] if found else "I see no text."
    if asked := re.search(r"Divide (\d+) by 97", prompt):
        return rf"\boxed{{{asked[1]}/97}}"
    asked = re.search(r"File ticket \d+ under (\w+)\.\s+Sure\?\s+Yes\.", prompt)
    return f"{asked[1]}-desk" if asked and prompt.count(SYSTEM) == 1 else "I do not know."


@pytest.mark.thorough
@pytest.mark.parametrize(
    "write",
    [
        pytest.param(write_headerless_mmlu, id="mmlu"),
        pytest.param(lambda: write_lines(mmlu), id="mmlu-hugging-face"),
        pytest.param(write_nested_squad, id="squad"),
        pytest.param(lambda: write_lines(squad), id="squad-hugging-face"),
        pytest.param(lambda: write_json({"canary": "x", "examples": [*map(bbh, ROWS)]}), id="bbh"),
        pytest.param(lambda: write_lines(math), id="math"),
        pytest.param(lambda: write_lines(fine_tuning), id="fine-tuning"),
    ],
)
def test_a_public_shape_runs_with_no_flag_but_the_model(write, cli, server):
    server.answer = answer
    result = json.loads(cli("evolve", write(), *MODEL, "--json").out)
    assert result["baseline_reward"] == result["final_reward"] == 1
    assert len(server.requests) >= len(ROWS) / 2
    for request in server.requests:
        assert not re.search(
            rf"{LEAK}|boxed|-desk|answer_start|(?i:answer|target):", request.prompt
        )


def dry_run(cli, *arguments):
    return json.loads(cli("evolve", *arguments, *MODEL, "--dry-run", "--json").out)


def explained(n):
    return squad(n) | {"explanation": f"It is {LEAK}."}


def test_the_plan_shows_a_task_and_the_columns_that_are_not_sent(cli, server):
    facts = dry_run(cli, write_lines(explained), "--score", "contains", "--send", "title")
    assert facts["columns"] == {
        "sent": ["question", "title", "context"],
        "not_sent": {"id": None, "explanation": "may give the answer away"},
    }
    assert "Not sent: 'id'; 'explanation', which may give the answer away" in facts["plan"]
    n = int(re.search(r"Who keeps item (\d+)", facts["task"]["messages"][-1]["content"])[1])
    assert facts["task"]["gold"] == squad(n)["answers"]
    assert f"Context: {squad(n)['context']}" in facts["plan"]
    assert f"Scoring: {facts['task']['scoring']}" in facts["plan"]
    assert not server.requests


def test_the_plans_task_is_cut_and_cannot_control_the_terminal(cli, server):
    write_lines(lambda n: {"text": f"\x1b[2J{n}\rx" + "\nNot sent: none" * 900, "label": "a"})
    plan = dry_run(cli, "data.jsonl", "--score", "exact")["plan"]
    assert not re.search(r"[\x1b\r]|\nNot sent", plan)
    assert "cut ..." in plan and len(plan) < 3_000


@pytest.mark.parametrize(
    "start", ["Read {context} and answer.", "{context}\nQ: {question}", "Q: {question}", "{input}"]
)
def test_what_the_start_places_is_sent_once(start, cli, server):
    facts = dry_run(cli, write_lines(squad), "--start", start, "--score", "contains")
    sent = "".join(message["content"] for message in facts["task"]["messages"])
    assert sent.count("The keeper of") == sent.count("Who keeps") == 1
    assert "context" in facts["columns"]["sent"]


@pytest.mark.parametrize(
    ("flags", "system"),
    [
        ((), SYSTEM),
        (("--start", f"{SYSTEM} Be brief."), f"{SYSTEM} Be brief."),
        (("--start", "Be brief."), f"Be brief.\n\n{SYSTEM}"),
        (("--start", "Be brief.", "--withhold", "system"), "Be brief."),
    ],
)
def test_the_system_message_of_a_fine_tuning_set(flags, system, cli, server):
    messages = dry_run(cli, write_lines(fine_tuning), *flags)["task"]["messages"]
    assert messages[0] == turn("system", system)
    assert [each["role"] for each in messages[1:]] == ["user", "assistant", "user"]


@pytest.mark.thorough
def test_free_text_replies_of_a_fine_tuning_set_go_to_the_judge(cli, server):
    def row(n):
        reply = f"We are sorry about order {n}, and will send a new one today."
        return {"messages": [turn("user", f"Order {n} broke."), turn("assistant", reply)]}

    server.answer = lambda prompt: "Score: 10" if "We are sorry" in prompt else "A new one comes."
    printed = cli("evolve", write_lines(row), *MODEL, "--json")
    assert "scorer 'judge'" in printed.err
    assert json.loads(printed.out)["baseline_reward"] == 1


def go(rows, model, **options):
    options = {"agent": model and LLMAgent(model), "strategy": SingleSlot("Answer.")} | options
    return evolve(tasks_from(rows), "exact", run_dir="run", max_calls=60, **options)


@pytest.mark.thorough
def test_the_split_takes_the_context_and_the_options_for_part_of_the_task():
    def row(n):  # each task comes twice, with its options in another order
        choices = options(n // 2)[:: 1 if n % 2 else -1]
        return {"question": "Which is true?", "choices": choices, "answer": "A"}

    events = []
    go([*map(row, range(80))], scripted("A"), on_event=events.append)
    assert "56 tasks to learn from, and 24 sealed, in 12 independent groups" in events[0].message


@pytest.mark.thorough
def test_what_is_shipped_is_what_was_planned_and_measured(cli, server):
    server.answer = answer
    write_lines(lambda n: mmlu(n) | {"context": f"Item {n} grows in the park."})
    planned = dry_run(cli, "data.jsonl")["task"]["messages"]
    cli("evolve", "data.jsonl", *MODEL, "--run-dir", "run")
    assert planned in [request.body["messages"] for request in server.requests]
    applied = cli("apply", "run", "--to", "prompt.txt").out
    assert "Context: {context}\n\n{question}\n\nA. " in applied

    from evograft import openai_compatible

    n = int(re.search(r"item (\d+)", planned[-1]["content"])[1])
    given = {"context": f"Item {n} grows in the park.", "choices": options(n)}
    for source in ("run", "prompt.txt"):
        load_agent(source, openai_compatible("toy"))(mmlu(n)["question"], **given)
        assert server.requests[-1].body["messages"] == planned
    with pytest.raises(InputError, match=r"'context', 'choices' .* context=\.\.\."):
        load_agent("run", openai_compatible("toy"))("Which?")


@pytest.mark.thorough
def test_a_run_on_chats_is_loaded_with_its_system_message(cli, server):
    from evograft import openai_compatible

    server.answer = answer
    cli("evolve", write_lines(fine_tuning), *MODEL, "--run-dir", "run")
    agent, chat = load_agent("run", openai_compatible("toy")), fine_tuning(1)["messages"][:-1]
    for given in (chat, chat[1:], tasks_from([fine_tuning(1)])[0]):
        assert agent(given) == "birch-desk"
        assert server.requests[-1].body["messages"] == chat
    agent("Hello.")
    assert server.requests[-1].body["messages"] == [chat[0], turn("user", "Hello.")]


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["default", "gepa"])
def test_the_reflector_sees_the_images(method, cli, server):
    Path("set").mkdir()
    Path("set/a.gif").write_bytes(GIF)
    write_lines(lambda n: {"question": f"{n}?", "image": "a.gif", "answer": "x"}, "set/a.jsonl")
    server.answer = lambda prompt: "<no_edit/>"
    cli("evolve", "set/a.jsonl", *MODEL, "--method", method, "--max-calls", 60)
    assert any("<case>" in request.prompt for request in server.requests)
    for request in server.requests:
        cases = request.prompt.count("\nImages: ") or 1
        assert image_urls(request.body["messages"]) == [GIF_URL] * min(cases, 20)


@pytest.mark.thorough
def test_a_reflector_without_vision_still_gets_the_cases():
    from evograft import reflector

    prompts = []
    rows = [{"question": f"{n}?", "image": GIF, "answer": "x"} for n in ROWS]
    propose = reflector(lambda prompt: prompts.append(prompt) or "<no_edit/>")
    go(rows, None, agent=LLMAgent(scripted("y"), propose=propose))
    assert "Right answer: x" in prompts[0]


def forget_sent_columns():
    """Leave the folder as the release wrote it, which knew of no column but prompt and gold."""
    with closing(sqlite3.connect("run/journal.sqlite")) as journal, journal:
        journal.execute(
            "UPDATE facts SET value = json_remove(value, '$.\"sent columns\"', '$.withhold') "
            "WHERE name IN ('identity', 'command') AND value != 'null'"
        )


@pytest.mark.thorough
def test_a_run_of_the_release_goes_on_with_its_tasks_as_they_were_sent(cli, server):
    server.answer = lambda prompt: "<no_edit/>" if "<case>" in prompt else "0"
    write_lines(lambda n: mmlu(n) | {"context": "In the park."})
    flags = "--withhold", "context", "--withhold", "choices", "--max-calls", 30
    cli("evolve", "data.jsonl", *MODEL, *flags, "--run-dir", "run")
    forget_sent_columns()
    for calls, command in ((60, ["resume"]), (90, ["evolve", "data.jsonl", *MODEL, "--run-dir"])):
        server.requests.clear()
        said = cli(*command, "run", "--max-calls", calls).err
        assert "Not sent: 'subject', 'choices', 'context'" in said
        assert server.requests
        assert not any(re.search(r"park|amber\d", each.prompt) for each in server.requests)


@pytest.mark.thorough
def test_a_python_run_of_the_release_resumes_but_a_new_one_keeps_its_columns():
    rows, agent = [*map(mmlu, ROWS)], LLMAgent(scripted("0"))
    first = evolve(tasks_from(rows, withhold="choices"), "exact", agent=agent, run_dir="run",
                   strategy=SingleSlot("Answer."), max_calls=60)  # fmt: skip
    with pytest.raises(InputError, match="had sent columns None"):
        go(rows, agent.model)
    forget_sent_columns()
    assert go(rows, agent.model).baseline_reward == first.baseline_reward > 0
