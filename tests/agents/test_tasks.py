"""Tasks that hold a chat, images and files."""

import base64
import pickle
from dataclasses import replace
from pathlib import Path

import pytest

from evograft import (
    ContextWindow,
    InputError,
    LLMAgent,
    RunStopped,
    SelfRefine,
    SingleSlot,
    Task,
    ToolAgent,
    claude,
    evolve,
    load_agent,
    openai_compatible,
    scorer,
    scripted,
)
from evograft.agents.harness import strip_experience
from evograft.core.prompts import format_example
from evograft.models import Model
from evograft.storage.folder import open_journal
from tests import toy
from tests.agents.stage import Tally, agent
from tests.servers import error

CHAT = [
    {"role": "system", "content": "The customer is Ana."},
    {"role": "user", "content": "My kettle leaks."},
    {"role": "assistant", "content": "Since when?"},
    {"role": "user", "content": "Since Monday."},
]


def png(mark):
    return b"\x89PNG\r\n\x1a\n" + str(mark).encode()


def encoded(mark):
    return base64.b64encode(png(mark)).decode()


def image_part(mark):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(mark)}"}}


def text_part(text):
    return {"type": "text", "text": text}


def pictures(count=60):
    """One prompt for all, so that only the image tells the tasks apart."""
    colours = [toy.COLOURS[n % 3] for n in range(count)]
    return [
        Task("What is in this picture?", "yes", images=[png(f"{c} {n}")])
        for n, c in enumerate(colours)
    ]


def colour(task):
    return task.images[0].read_bytes()[8:].decode().split()[0]


def on_pictures(**changes):
    usual = {
        "tasks": pictures(),
        "run": lambda text, task: "yes" if f"Handle {colour(task)}." in text else "no",
        "propose": lambda text, task, *_: f"Handle {colour(task)}.",
    }
    return toy.go(**usual | changes)


class TextOnly(Model):
    def send(self, request):
        raise AssertionError("Nothing may be sent.")


def test_a_chat_is_sent_as_turns_after_the_instructions_and_examples():
    text = f"Be kind to {{name}}.\n{format_example('Hi', 'Hello')}"
    assert LLMAgent.messages(text, Task(messages=CHAT, fields={"name": "Ana"})) == [
        {"role": "system", "content": "Be kind to Ana.\n\nThe customer is Ana."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello"},
        *CHAT[1:],
    ]
    assert LLMAgent.messages("Reply to: {input}", Task(messages=CHAT)) == [
        *CHAT[:3],
        {"role": "user", "content": "Reply to: Since Monday."},
    ]


def test_the_prompt_of_a_chat_is_its_transcript():
    task = replace(Task(messages=CHAT[1:]), gold="Replace it.")
    assert task.prompt == "user: My kettle leaks.\n\nassistant: Since when?\n\nuser: Since Monday."
    assert (task.question, task.to_messages()) == ("Since Monday.", CHAT[1:])


@pytest.mark.parametrize("make", [LLMAgent, lambda model: ToolAgent(model, Tally)])
def test_both_providers_get_the_turns_and_the_image(server, make):
    server.answer = lambda prompt: "A crack."
    task = Task(messages=CHAT, images=[png("crack")])
    for model in (openai_compatible("toy"), claude("toy")):
        assert make(model).run("Be kind.", task) == "A crack."
    openai, anthropic = (request.body for request in server.requests)
    system = "Be kind.\n\nThe customer is Ana."
    assert openai["messages"][:3] == [{"role": "system", "content": system}, *CHAT[1:3]]
    assert anthropic["system"] == system
    assert [turn["role"] for turn in anthropic["messages"]] == ["user", "assistant", "user"]
    source = {"type": "base64", "media_type": "image/png", "data": encoded("crack")}
    for body, part in (
        (openai, image_part("crack")),
        (anthropic, {"type": "image", "source": source}),
    ):
        image, text = body["messages"][-1]["content"]
        assert image == part
        assert text["text"].startswith("Since Monday.")


@pytest.mark.parametrize("context", ["linear", ContextWindow("memory", 4_000)])
def test_every_request_of_an_episode_keeps_the_chat_and_its_images(context):
    chat = [{"role": "user", "content": [text_part("Look."), image_part(1)]}, *CHAT[2:]]
    replies = ["Note: start", "Call: add(amount=2)", "Answer: done"][context == "linear" :]
    tally = agent(replies, context=context)
    assert tally.solve(Task(gold=2, messages=chat, images=[png(2)])).score.reward == 1
    assert len(tally.model.requests) == len(replies)
    for request in tally.model.requests:
        assert [*request.messages[:2]] == chat[:2]
        assert request.messages[2]["content"][0] == image_part(2)


def test_lessons_can_be_taken_out_of_a_chat_again():
    plain = agent("Fine.", None)
    plain.solve(Task(messages=CHAT), {"experience.md": "Ask about the kettle since Monday."})
    *earlier, last = plain.model.requests[0].messages
    assert earlier == CHAT[:3]
    assert last["content"] != strip_experience(last["content"]) == "Since Monday."


def test_a_solvers_critic_sees_the_images_too():
    model = scripted(["A cat.", "APPROVED"])
    chat = [{"role": "user", "content": [image_part(1), text_part("Name it.")]}]
    assert SelfRefine(model)(Task(messages=chat, images=[png(2)])) == "A cat."
    assert [*model.requests[1].messages[0]["content"][:2]] == [image_part(1), image_part(2)]


def test_a_text_file_is_put_in_the_message_and_a_binary_one_is_refused():
    Path("terms.txt").write_text("No refunds.")
    Path("terms.zip").write_bytes(b"PK\0\xff")
    (message,) = LLMAgent.messages("", Task("May I?", files=["terms.txt"]))
    assert message["content"] == '<file name="terms.txt">\nNo refunds.\n</file>\n\nMay I?'
    with pytest.raises(InputError, match=r"terms\.zip is not text"):
        LLMAgent.messages("", Task("May I?", files=["terms.zip"]))


def test_a_model_that_cannot_take_images_refuses_them(server):
    task = pictures()[0]
    with pytest.raises(InputError, match="images"):
        LLMAgent(TextOnly("small")).run("", task)
    with pytest.raises(InputError, match="plain function from text to text cannot be sent images"):
        SelfRefine(lambda prompt: "A cat.")(task)
    with pytest.raises(InputError, match="images"):
        evolve(pictures(), scorer("exact"), agent=LLMAgent(TextOnly("small")), max_calls=100)
    server.answer = lambda prompt: error(400, "This model does not support image input.")
    with pytest.raises(RunStopped, match="cannot take images"):
        evolve(pictures(), scorer("exact"), agent=LLMAgent(openai_compatible("toy")), max_calls=100)


def test_tasks_with_one_prompt_and_different_images_are_different_tasks():
    result = on_pictures(run_dir="run")
    assert (result.verdict, result.final_reward) == ("improved", 1)
    assert on_pictures(run_dir="run") == result
    changed = [*pictures()[:-1], replace(pictures()[-1], images=[png("red again")])]
    with pytest.raises(InputError, match="had another task 60: an image"):
        on_pictures(tasks=changed, run_dir="run")


@pytest.mark.thorough
def test_questions_about_one_image_stay_on_one_side():
    tasks = [
        replace(task, prompt=prompt)
        for task in pictures()
        for prompt in ("Is it a toy?", "Would you buy it?")
    ]
    on_pictures(tasks=tasks, run_dir="run")
    with open_journal(Path("run")) as journal:
        split = journal.fact("split")
    sealed, unsealed = (
        {tasks[n - 1].images for n in split[side]} for side in ("sealed", "unsealed")
    )
    assert len(sealed) > 10
    assert not sealed & unsealed


def test_a_changed_turn_is_a_changed_task():
    def chats(greeting):
        opening = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": greeting}]
        return [
            Task(gold="yes", messages=[*opening, {"role": "user", "content": task.prompt}])
            for task in toy.tasks()
        ]

    def go(greeting):
        model = scripted(lambda prompt: "<no_edit/>" if "<case>" in prompt else "yes")
        settings = {"strategy": SingleSlot("Agree."), "max_calls": 100, "run_dir": "run"}
        return evolve(chats(greeting), scorer("exact"), agent=LLMAgent(model), **settings), model

    result, model = go("Hello")
    load_agent(result, model)(chats("Hello")[0])
    assert {len(request.messages) for request in model.requests} == {4}
    with pytest.raises(InputError, match="had another task 1"):
        go("Good day")


def test_a_task_of_plain_text_has_only_the_attributes_that_stored_runs_digested():
    assert vars(replace(Task("a", "b"), group="c")) == {
        "prompt": "a",
        "gold": "b",
        "group": "c",
        "fields": {},
    }


def test_an_image_file_is_read_late_checked_and_pickled_whole():
    Path("a.png").write_bytes(png(1))
    task = Task("What?", images="a.png")
    sent = pickle.dumps(task)
    Path("a.png").write_bytes(png(2))
    assert pickle.loads(sent) == task
    assert pickle.loads(sent).images[0].read_bytes() == png(1)
    with pytest.raises(InputError, match="has changed since its task was made"):
        task.to_messages()


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"prompt": "Hi", "messages": CHAT}, "a prompt or messages, not both"),
        ({"messages": "Hi"}, "must be a list like"),
        ({"messages": CHAT[:3]}, "must end with the user's message"),
        ({"messages": [{"role": "human", "content": "Hi"}]}, "role of a message"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "list of text parts"),
        ({"messages": CHAT[3:] * 10_001}, "limit of 10,000 messages"),
        ({"images": ["missing.png"]}, "not a file"),
        ({"images": [b"BM"]}, "not a PNG, JPEG, GIF or WebP"),
        ({"images": [png("x" * 20_000_000)]}, "limit of 20,000,000 bytes"),
        ({"images": ["https://example.com/a.png"]}, "download the image first"),
        ({"images": ["data:image/png;base64,a"]}, "not valid base64"),
        ({"images": [7]}, "a path, bytes or a data: URL"),
        ({"files": [".env"]}, "holds a key"),
        ({"files": ["a.txt", "./a.txt"]}, "same name"),
    ],
)
def test_a_bad_task_names_the_fix(given, said):
    Path(".env").write_text("A=1")
    Path("a.txt").write_text("a")
    with pytest.raises(InputError, match=said):
        Task(**given)
