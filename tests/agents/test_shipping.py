"""Every way to take a result out gives the chat that was scored."""

import json
from pathlib import Path

import pytest

from evograft import (
    Components,
    FileTree,
    InputError,
    LLMAgent,
    SelfRefine,
    SingleSlot,
    Task,
    load_agent,
    scripted,
)
from tests import toy

EXAMPLE = "<example>\nInput: a {today}\n\nb \nOutput: yes\n</example>"


class Recording:
    """A model that notes the chats that it is sent."""

    def __init__(self):
        self.chats = []

    def __call__(self, text):
        raise AssertionError("A chat was due.")

    def answer(self, messages):
        self.chats.append([*messages])
        return "yes"


def sent(source, *arguments, **fields):
    load_agent(source, model := Recording())(*arguments, **fields)
    return model.chats[0]


def measured(strategy, **more):
    tasks = [
        Task(f"mail {n}", "yes", fields={"email": f"mail {n}", "today": f"day {n}"})
        for n in range(30)
    ]
    agent = LLMAgent(scripted("yes"))
    return toy.go(
        tasks=tasks, agent=agent, run=None, strategy=strategy, max_calls=60, run_dir="run", **more
    )


def test_example_turns_are_shipped_as_the_chat_that_was_scored(cli, server):
    def answer(prompt):
        """Like a small model, it follows examples only when they are turns."""
        if "<case>" in prompt:
            return "<no_edit/>"
        return "yes" if "\n\nyes\n\n" in prompt else "no"

    server.answer = answer
    rows = "".join(f"{task.prompt},{task.gold}\n" for task in toy.tasks())
    Path("rows.csv").write_text(f"question,answer\n{rows}")
    Path("start.md").write_text("Be safe.\n")
    evolve = "evolve", "rows.csv", "--model", "openai:toy", "--max-calls", 200, "--lockstep"
    printed = cli(*evolve, "--start", "start.md", "--run-dir", "run").out
    assert "0.000 -> 1.000" in printed
    assert printed.endswith("evograft apply run --to chat.json\n")

    assert "--to chat.json" in cli("apply", "run", status=2).err
    assert Path("start.md").read_text() == "Be safe.\n"
    cli("apply", "run", "--to", "chat.json")
    assert "already holds" in cli("apply", "run", "--to", "chat.json").out
    assert cli("show", "run").out == Path("chat.json").read_text()
    chat = json.loads(Path("chat.json").read_text())
    scored = [request.body["messages"] for request in server.requests]
    filled = [
        [*chat[:-1], {**chat[-1], "content": chat[-1]["content"].format(input=task.prompt)}]
        for task in toy.tasks()
    ]
    assert len(chat) > 1
    assert sum(each in scored for each in filled) >= 18  # the sealed tasks
    assert sent("chat.json", "red item 0") == sent("run", "red item 0") == filled[0]

    again = json.loads(cli(*evolve, "--start", "chat.json", "--dry-run", "--json").out)
    assert again["prompt"].startswith("\n\n".join(each["content"] for each in chat[:-1]))
    cli("apply", "run", "--as-text")
    assert Path("start.md").read_text() == cli("show", "run", "--as-text").out


@pytest.mark.parametrize(
    "text",
    [
        "Today is {today}. Sort this: {email}",
        f"Sort this: {{{{ email }}}} on {{today}}\n{EXAMPLE}",
        f"Today is {{today}}.\n{EXAMPLE}\nBe brief.\n{EXAMPLE}",
        f"Input: is below.\n\nInput: is from {{today}}.\n{EXAMPLE}",
        "Today is {today}.\n<example>\nInput: a\n\nInput: b\nOutput: yes\n</example>",
        r"Today is {today}. Write \boxed{answer} or \frac{a}{b}.",
    ],
)
def test_load_agent_sends_the_measured_chat_or_names_the_missing_fields(text):
    result = measured(SingleSlot(text))
    task = Task("some text", fields={"email": "some text", "today": "Monday"})
    chat = LLMAgent(scripted("yes")).messages(text, task)
    for source in (result, "run"):
        assert sent(source, "some text", today="Monday") == chat
    for source in (result, "run", file := result.write_to("result")):
        assert sent(source, task) == chat
        with pytest.raises(InputError, match=r"no value for .*\{today\}"):
            sent(source, "some text")
    if "email" in text:
        with pytest.raises(InputError, match=r"no value for \{email\}"):
            sent(file, "some text", today="Monday")


def test_a_result_that_was_measured_with_a_solver_is_loaded_with_it():
    measured(SingleSlot("Be safe."), solver=SelfRefine(scripted("Fine."), rounds=1))
    with pytest.raises(InputError, match="SelfRefine"):
        sent("run", "some text")
    load_agent("run", SelfRefine(model := Recording(), rounds=1))("some text")
    assert model.chats[0] == LLMAgent(scripted("yes")).messages("Be safe.", Task("some text"))
    assert len(model.chats) > 1


def test_a_run_knows_which_braces_are_plain_text():
    measured(SingleSlot(text := "Answer as {label}."))
    assert sent("run", "some text") == LLMAgent(scripted("yes")).messages(text, Task("some text"))


@pytest.mark.parametrize("more", ["", f"\n{EXAMPLE}"])
@pytest.mark.parametrize("is_folder", [False, True])
def test_a_folder_or_several_parts_are_sent_as_they_were_joined(is_folder, more):
    texts = {"z.md": "First.", "a.md": f"Second.{more}"}
    Path("app").mkdir()
    for name, text in texts.items():
        Path("app", name).write_text(text)
    result = measured(FileTree("app") if is_folder else Components(texts))
    chat = LLMAgent(scripted("yes")).messages(result.rendered, Task("some text"))
    assert sent(result, "some text") == sent("run", "some text") == chat
