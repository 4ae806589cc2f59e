"""The guards against leaks recognise a chat by what the user asked, as they do a prompt."""

from pathlib import Path

from evograft import SingleSlot, Task
from evograft.build import build
from evograft.config import TaskRunConfig
from evograft.dataloader.task_files import find_data_copies
from tests import toy
from tests.engine.test_split import across, prepared, sentences

QUESTIONS = sentences(60)


def chat(question, system="You are a support agent.", gold="yes", after=()):
    turns = [("system", system), ("user", question), *after]
    return Task(gold=gold, messages=[{"role": role, "content": text} for role, text in turns])


def asked(task):
    return task.messages[1]["content"]


def test_a_chat_that_the_start_quotes_is_not_sealed():
    after = ("assistant", "Since when?"), ("user", "Last week.")
    tasks = [chat(each, after=after * (n % 2)) for n, each in enumerate(QUESTIONS)]
    split = prepared(tasks, "Examples:\n" + "\n".join(QUESTIONS[:20])).split
    assert split.sealed
    assert not {*map(asked, split.sealed)} & {*QUESTIONS[:20]}


def test_one_question_under_two_system_prompts_stays_on_one_side():
    tasks = [chat(each, f"Today is 2026-01-0{day}.") for each in QUESTIONS for day in (1, 2)]
    assert not across(prepared(tasks).split, asked)


def test_chats_that_differ_only_in_their_context_are_different_tasks():
    tasks = [chat("Summarise the document.", system=each) for each in QUESTIONS]
    assert len(build(TaskRunConfig(**toy.arguments(tasks=tasks))).split.sealed) == 18


def test_a_rule_that_copies_a_chats_answer_is_refused():
    result = toy.go(
        tasks=[chat(each, gold=f"team {n}") for n, each in enumerate(QUESTIONS)],
        strategy=SingleSlot("Route it."),
        run=lambda text, task: task.gold if task.question in text else "no",
        propose=lambda text, task, *_: f'{text}\nIf asked "{task.question}", reply {task.gold}',
        max_calls=80,
    )
    assert set(result.outcomes()) == {"copied_answer"}


def test_an_export_of_chats_is_found():
    (export := Path("export.csv").resolve()).write_text("".join(f"{q},yes\n" for q in QUESTIONS))
    assert find_data_copies((), [*map(chat, QUESTIONS)], [Path.cwd()], []) == [export]
