"""What is sealed. The agents here can only memorise, so their true gain is 0."""

import csv
import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evograft import AppendRules, InputError, SingleSlot, Task
from evograft.build import build
from evograft.config import TaskRunConfig
from evograft.core.prompts import format_example
from evograft.dataloader import tasks_from
from evograft.engine.balance import compare_rewards, estimate_power
from evograft.engine.result import summary_rows
from tests import toy
from tests.promises.folders import HERE
from tests.promises.killing import Snapshot
from tests.promises.test_folders import unpack

SYLLABLES = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"]
LONG = "Read the question with care, think it over step by step, and then reply with one word: "


def sentences(count, length=8, seed=0):
    random = Random(seed)
    return [
        " ".join("".join(random.sample(SYLLABLES, 3)) for _ in range(length)) for _ in range(count)
    ]


def prepared(tasks, start=toy.START, **changes):
    return build(TaskRunConfig(**toy.arguments(tasks=tasks, strategy=SingleSlot(start), **changes)))


def across(split, trait):
    return {*map(trait, split.sealed)} & {*map(trait, split.unsealed)}


def gold(task):
    return task.gold


def prompts(tasks):
    return {task.prompt for task in tasks}


def verdict(result):
    return dict(summary_rows(result))["Verdict"]


def write(rows, name="rows.csv"):
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0]])
        writer.writeheader()
        writer.writerows(rows)
    return name


@pytest.mark.parametrize(
    "vary",
    [
        "{}.".format,
        "{}!!".format,
        "Re: {}".format,
        "RE: Fwd: [EXTERNAL] {}?".format,
        '> "{}"'.format,
        "Hi team,\n{}\nThanks!".format,
        "<p>{}&nbsp;</p>".format,
        "{} \U0001f620".format,
        "{} #4711".format,
        "Urgent: {}".format,
        "{} Sent from Outlook".format,
        "Good morning, {}. Anna".format,
        lambda text: text.upper().replace(" ", ",  "),
        lambda text: text.replace(" ", "\u200b "),
        lambda text: text[:22] + text[23] + text[22] + text[24:],
        lambda text: text[1:],
    ],
)
def test_near_duplicates_stay_on_one_side(vary):
    texts = sentences(40)
    run = prepared([Task(form(text), n) for n, text in enumerate(texts) for form in (str, vary)])
    assert not across(run.split, gold)
    assert "near-duplicates (40 tasks) stay on one side" in run.plan
    assert "24 sealed, in 12 independent groups" in run.plan


@pytest.mark.parametrize(
    "form",
    [
        "{text}. Regards, {name}",
        "{text}\n\nThanks,\n{name} O'Neil\nAcme Ltd.",
        "Dear {name}, {text}? -- {name}",
        "{text}. Order {number}.",
        "Order {number}: {text}",
        "About my order {short} again: {text}",
        "{text} (ticket no. AB-{number}). Best wishes, {name}",
    ],
)
def test_copies_with_other_names_and_references_stay_on_one_side(form):
    random, names = Random(0), ["Anna", "Boris", "Chen", "Dana", "\xc9mile"]
    tasks = [
        Task(form.format(text=text, name=name, number=number, short=number // 10), n)
        for n, text in enumerate(sentences(24))
        for name, number in zip(names, random.sample(range(10_000, 99_999), 5), strict=True)
    ]
    split = prepared(tasks).split
    assert not across(split, gold)
    assert len({*split.groups}) == 7


def test_copies_with_other_references_need_no_rare_word():
    random = Random(0)
    texts = [" ".join(random.sample(SYLLABLES[:12], 7)) for _ in range(40)]
    tasks = [Task(f"{texts[n % 40]}. Order {48_000 + n}.", n % 40) for n in range(200)]
    assert not across(prepared(tasks).split, gold)


def test_long_texts_that_differ_in_a_few_words_stay_on_one_side():
    texts = sentences(40, length=40)
    edited = [" ".join(["new", *text.split()[1:20], "old", *text.split()[21:]]) for text in texts]
    tasks = [Task(text, n) for side in (texts, edited) for n, text in enumerate(side)]
    assert not across(prepared(tasks).split, gold)


@pytest.mark.parametrize(
    "texts",
    [
        [f"What is {a} {sign} {b}?" for a in range(5) for b in range(5) for sign in "+-*"],
        [f"What is half of {n}?" for k in range(11, 31) for n in (k, -k, k / 10)],
        [f"question {n}" for n in range(60)],
        [f"Where is my order {48_000 + n}?" for n in range(60)],
        [f"Who signed this? Regards, {word.title()}" for word in SYLLABLES],
        [f"{text}. They order {n} bolts." for text in sentences(20) for n in (1200, 1355, 40000)],
        [f"{text}?\n- Oslo\n- {a}" for text in sentences(20) for a in ("Rome", "Kyiv", "Bern")],
        [f"{text}. Halve {n}." for text in sentences(20) for n in (48_213, 51_877, 90_210)],
        [f"{LONG}{word}" for word in SYLLABLES],
        [f"Spell the word ca{a}{b} backwards for me." for a in "bdfgklmn" for b in "aeiouyst"],
        [f"{text} has {n} apples" for text in sentences(20, 20) for n in (2, 3, 4)],
        [f"Is {format(n, '06b').translate({48: '(', 49: ')'})} balanced?" for n in range(64)],
        [f"Decode: {format(n, '06b').translate({48: '.', 49: '!'})}" for n in range(64)],
        [f"Name this: {chr(0x1F600 + n)}" for n in range(60)],
        [f"क{vowel} {n}" for vowel in "ािी" for n in range(20)],
    ],
)
def test_instances_of_a_template_are_not_duplicates(texts):
    run = prepared([*map(Task, texts)])
    assert len({*run.split.groups}) == len(run.split.sealed) == round(0.3 * len(texts))
    assert "one side" not in run.plan


@pytest.mark.thorough
def test_memorising_near_duplicates_is_no_improvement():
    forms = "{}", "{}.", "{}!", "Re: {}"
    tasks = [Task(form.format(text), "yes") for text in sentences(25) for form in forms]

    def key(task):
        return task.prompt.removeprefix("Re: ").split()[0]

    result = toy.go(
        tasks=tasks,
        run=lambda rules, task: "yes" if key(task) in rules else "no",
        propose=lambda _, task, *__: f"Know {key(task)}.",
        max_calls=400,
    )
    assert (result.baseline_reward, result.final_reward) == (0, 0)


@pytest.mark.parametrize(
    "fields",
    [
        lambda n: {"customer_id": n + 1},
        lambda n: {"Patient ID": f"p{n}"},
        lambda n: {"userId": str(n + 1)},
        lambda n: {"userid": n + 1.0},
        lambda n: {"customer_code": f"CU{1000 + n}"},
        lambda n: {"patientnumber": n + 1},
        lambda n: {"subject": f"S{n}"},
        lambda n: {"thread": f"t{n}"},
        lambda n: {"store_id": n + 1},
        lambda n: {"kunde": f"K-{n:04}"},
        lambda n: {"from": f"person{n}@example.com"},
        lambda n: {"meta": {"account_id": n + 1}},
    ],
)
def test_repeated_identifiers_stay_on_one_side(fields):
    tasks = [Task(text, i // 8, fields=fields(i // 8)) for i, text in enumerate(sentences(200))]
    run = prepared(tasks)
    assert not across(run.split, gold)
    assert f"Tasks that share '{next(iter(fields(0)))}" in run.plan


def test_an_identifier_in_the_prompt_counts():
    tasks = [Task(f"Customer C-{100 + i // 8}: {t}", i // 8) for i, t in enumerate(sentences(200))]
    assert not across(prepared(tasks).split, gold)


@pytest.mark.parametrize(
    "fields",
    [
        lambda i: {"category": f"c{i % 25}"},
        lambda i: {"intent_id": i % 25},
        lambda i: {"store_id": i % 3},
        lambda i: {"customer_type": i % 12},
        lambda i: {"customer_country_code": f"c{i % 25}"},
        lambda i: {"subject": SYLLABLES[i % 25]},
        lambda i: {"labelled_on": str(date(2025, 1, 1) + timedelta(i))},
        lambda i: {"updatedAt": str(date(2025, 1, 1) + timedelta(i))},
        lambda i: {"age": 20 + i % 40},
        lambda i: {"customer_id": i + 1 if i % 2 else "n/a"},
        lambda i: {"birth_date": str(date(1980, 1, 1) + timedelta(i))},
    ],
)
def test_other_columns_change_nothing(fields):
    plain = [*map(Task, sentences(200))]
    run = prepared([replace(task, fields=fields(i)) for i, task in enumerate(plain)])
    assert prompts(run.split.sealed) == prompts(prepared(plain).split.sealed)
    assert len({*run.split.groups}) == 60


def test_an_identifier_that_would_join_everything_yields_to_the_customer():
    tasks = [
        Task(text, i // 4, fields={"agent_id": i % 21 + 1, "customer_id": i // 4 + 1})
        for i, text in enumerate(sentences(200))
    ]
    run = prepared(tasks)
    assert not across(run.split, gold)
    assert "not grouped by 'agent_id'" in run.plan


def test_a_dozen_groups_seal_enough_for_a_verdict():
    run = prepared([Task(f"item {n}", group=f"g{n % 12}") for n in range(96)])
    assert "48 sealed, in 6 independent groups.\nMore than the share is sealed" in run.plan


@pytest.mark.parametrize(
    ("column", "values", "cause"),
    [
        ("labeler_user_id", 6, "says who handled"),
        ("assigned_employee", 12, "says who handled"),
        ("annotator_id", 25, "says who handled"),
        ("account_id", 5, "has so few values"),
        ("customer_id", 11, "has so few values"),
    ],
)
def test_handlers_and_ids_with_few_values_do_not_group(column, values, cause):
    run = prepared([Task(t, fields={column: i % values + 1}) for i, t in enumerate(sentences(200))])
    assert len({*run.split.groups}) == 60
    assert f"not grouped by {column!r}, which {cause}" in run.plan


def test_a_few_customers_who_each_have_one_answer_are_refused():
    rows = [
        {"text": text, "label": "abcd"[i % 10 % 4], "customer_id": i % 10 + 1}
        for i, text in enumerate(sentences(80))
    ]
    with pytest.raises(InputError, match=r"no verdict: .*'customer_id'.*--group none"):
        prepared(tasks_from(rows))


def test_too_few_groups_are_refused_with_the_way_out():
    """Each text came from two of the 16 customers, which makes 8 groups."""
    rows = [
        {"text": text, "label": "a", "customer_id": i % 8 + first}
        for i, text in enumerate(sentences(80))
        for first in (1, 9)
    ]
    with pytest.raises(InputError, match=r"no verdict: .* 2 independent groups.*--group none"):
        toy.go(tasks=tasks_from(rows))
    assert not Path(".evograft").exists()
    assert len({*prepared(tasks_from(rows, group="none")).split.groups}) == 24


def test_too_few_tasks_get_the_reason_in_place_of_a_verdict():
    events = []
    result = toy.go(held_out=[Task("red other", "yes")], on_event=events.append)
    assert "There will be no verdict: 1 sealed task cannot" in events[0].message
    assert result.verdict == "unclear"
    assert "no verdict: 1 sealed task cannot" in verdict(result)


def questions_over_documents():
    questions = ["Who wrote it?", "When was it signed?", "What is it about?", "Is it valid?"]
    return [
        {"id": f"{n}-{k}", "question": question, "document": text, "answer": f"{n}"}
        for n, text in enumerate(sentences(50, 12))
        for k, question in enumerate(questions)
    ]


@pytest.mark.parametrize("start", ["Answer.", "Answer from {document}. Such as: Who wrote it?"])
def test_a_task_is_identified_by_all_of_its_input(start):
    run = prepared(tasks_from(questions_over_documents()), start)
    assert (len(run.split.sealed), len({*run.split.groups})) == (60, 15)
    assert not across(run.split, gold)
    assert "A task is its prompt together with 'document'." in run.plan


def test_a_column_that_the_model_is_not_sent_is_no_input(cli, server):
    line = "evolve", write(questions_over_documents()), "--model", "openai:toy", "--dry-run"
    assert "add --send document" in cli(*line, "--withhold", "document", status=2).err
    assert "in 15 independent groups" in cli(*line).out
    assert "in 15 independent groups" in cli(*line, "--start", "Use {document}").out


def test_a_duplicate_is_one_whatever_its_number_and_date():
    rows = [
        Task(text, n, fields={"id": f"{n}-{k}", "channel": f"c{k}"})
        for n, text in enumerate(sentences(30))
        for k in range(4)
    ]
    assert not across(prepared(rows, "Ticket {id} came by {channel}.").split, gold)


@pytest.mark.parametrize(
    "quote",
    [
        lambda text: format_example(text, "yes"),
        lambda text: f"- For instance, '{text.upper()}!' gets yes.",
        lambda text: json.dumps({"input": text.replace(" ", "\n")}),
        lambda text: " ".join(text.split()[:45]) + " [...]",
    ],
)
def test_a_task_that_the_start_quotes_is_never_sealed(quote):
    tasks = [Task(text, "yes") for text in sentences(90, 60)]
    start = "\n".join(quote(task.prompt) for task in tasks[:30])
    run = prepared(tasks, start)
    assert len(run.split.sealed) == 27
    assert not {*run.split.sealed} & {*tasks[:30]}
    assert "Never sealed: 30 tasks that the start quotes" in run.plan
    assert {*prepared(tasks[50:], start, held_out=tasks[10:50]).split.sealed} == {*tasks[30:50]}
    with pytest.raises(InputError, match=r"No task can be sealed.* holds at least"):
        prepared(tasks[50:], start, held_out=tasks[:30])


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y", "%m/%d/%y %I:%M %p", "%b %d, %Y", "%Y%m%d"],
)
def test_dated_tasks_seal_the_latest(form):
    days = [date(2023, 11, 1) + timedelta(n // 2) for n in range(200)]
    Random(0).shuffle(days)
    tasks = [
        Task(text, str(day), fields={"created_at": day.strftime(form)})
        for text, day in zip(sentences(200), days, strict=True)
    ]
    run = prepared(tasks)
    assert max(map(gold, run.split.unsealed)) < min(map(gold, run.split.sealed))
    assert len(run.split.sealed) == 60
    assert "the latest tasks by 'created_at'" in run.plan


@pytest.mark.parametrize("labels", ["abcd", "ab", "baaaa", "aaaab"])
def test_dates_that_part_the_labels_are_refused(labels):
    rows = [
        {"text": text, "label": labels[i * len(labels) // 200], "date": str(45_000 + i)}
        for i, text in enumerate(sentences(200))
    ]
    with pytest.raises(InputError, match=r"by 'date'.*few or none of the label.*--group none"):
        toy.go(tasks=tasks_from(rows))
    assert not Path(".evograft").exists()
    assert {*map(gold, prepared(tasks_from(rows, group="none")).split.sealed)} == {*labels}
    mixed = [{**row, "label": labels[i % len(labels)]} for i, row in enumerate(rows)]
    assert "the latest tasks by 'date'" in prepared(tasks_from(mixed)).plan


def test_a_spreadsheets_serial_numbers_are_dates():
    tasks = [Task(f"item {n}", n, fields={"Date": str(45_000 - n)}) for n in range(60)]
    assert {*map(gold, prepared(tasks).split.sealed)} == {*range(18)}


@settings(max_examples=25)
@given(st.lists(st.sampled_from(["ok", "ok", "ok", "fraud", None]), min_size=60, max_size=60))
def test_the_sides_do_not_depend_on_the_answers(answers):
    tasks = toy.tasks()
    labelled = [replace(task, gold=answer) for task, answer in zip(tasks, answers, strict=True)]
    assert prompts(prepared(labelled).split.sealed) == prompts(prepared(tasks).split.sealed)


@pytest.mark.thorough
def test_a_second_run_reuses_the_seal_and_says_so():
    first_split, first = prepared(toy.tasks()).split, toy.go(run_dir="first")
    assert (first.earlier_runs, verdict(first)) == (0, "improved")
    again = prepared(toy.tasks(), "Another start.", seed=5)
    assert prompts(again.split.sealed) == prompts(first_split.sealed)
    assert "The seal is reused: 1 earlier run" in again.plan
    toy.go(seed=5)
    third = toy.go(seed=6, run_dir="runs/third")
    assert (third.verdict, third.earlier_runs) == ("improved", 2)
    assert "2 earlier runs" in verdict(third)
    assert not any("item" in file.read_text() for file in Path(".evograft/splits").iterdir())


def test_a_grown_file_never_seals_what_was_trained_on():
    trained = prompts(prepared(toy.tasks()).split.unsealed)
    toy.go()
    grown = [replace(task, prompt=f"{task.prompt}.") for task in toy.tasks(130)[::-1]]
    run = prepared(grown, "Another start.")
    assert len(run.split.sealed) == 39
    assert not {text[:-1] for text in prompts(run.split.sealed)} & trained
    held = prepared(toy.tasks(130)[60:], "Another start.", held_out=toy.tasks())
    assert len(held.split.sealed) == 18
    assert not prompts(held.split.sealed) & trained


def test_with_every_task_trained_on_only_the_same_start_may_go_on():
    toy.go(held_out=[Task("red other", "yes")])
    assert len(build(TaskRunConfig(**toy.arguments())).split.sealed) == 18
    with pytest.raises(InputError, match=r"No task can be sealed.*delete \.evograft/splits"):
        toy.go(strategy=AppendRules("Handle red."))


@pytest.mark.thorough
def test_a_run_keeps_its_split_when_it_is_resumed():
    with pytest.raises(KeyboardInterrupt):
        toy.go(run_dir="run", on_event=toy.interrupt_after(20))
    before = build(TaskRunConfig(**toy.arguments(run_dir="run"))).split
    other = toy.go(held_out_frac=0.15)
    after = build(TaskRunConfig(**toy.arguments(run_dir="run"))).split
    assert (after.unsealed, after.sealed) == (before.unsealed, before.sealed)
    assert (other.earlier_runs, toy.go(run_dir="run").earlier_runs) == (0, 1)


def test_a_run_from_before_splits_were_recorded_counts():
    unpack(HERE / "format-1/prompt.tar.xz")
    Path(".evograft").mkdir()
    rows = Snapshot().facts["split"]["sealed"]
    Path("run").rename(".evograft/old")
    run = prepared(toy.tasks(), seed=3)
    assert {*run.split.sealed} == {toy.tasks()[row - 1] for row in rows}
    assert "The seal is reused: 1 earlier run" in run.plan


@pytest.mark.thorough
def test_other_tasks_and_temporary_folders_are_unrelated(tmp_path_factory):
    toy.go()
    assert toy.go(tasks=toy.tasks(colours=["pink", "grey"])).earlier_runs == 0
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    assert [toy.go(run_dir=elsewhere / name).earlier_runs for name in "ab"] == [0, 1]
    assert toy.go().earlier_runs == 1


def test_runs_at_the_same_time_are_all_recorded():
    with ThreadPoolExecutor(3) as pool:
        results = [*pool.map(lambda _: toy.go(max_calls=60), range(3))]
    assert max(result.earlier_runs for result in results) == 2
    assert toy.go(max_calls=60).earlier_runs == 3


def test_a_damaged_record_is_named():
    toy.go(max_calls=60)
    (file,) = Path(".evograft/splits").glob("*.json")
    file.write_text("{")
    with pytest.raises(InputError, match=f"{file.name} cannot be read"):
        toy.go()


def screening(rules, task):
    """It finds all fraud and misjudges a third of the rest, unless told to pass all."""
    number = int(task.prompt.split()[-1])
    return "ok" if "Always" in rules or (number % 12 and number % 3 != 1) else "fraud"


def skewed(count):
    return [Task(f"payment {n}", "ok" if n % 12 else "fraud") for n in range(count)]


@pytest.mark.thorough
def test_always_giving_the_common_label_is_no_improvement():
    result = toy.go(
        tasks=skewed(360), run=screening, propose=lambda *_: "Always pass.", max_calls=1_200
    )
    assert result.verdict != "improved"
    scores = {each.label: each for each in result.label_scores}
    assert scores["fraud"].baseline == 1
    assert result.baseline_reward == pytest.approx((1 + scores["ok"].baseline) / 2)
    assert [name for name, _ in summary_rows(result)].count("Label") == 2


@pytest.mark.thorough
def test_a_result_that_drops_the_rare_label_is_scored_by_label():
    """The tasks to learn from have no fraud, so the search has no reason to refuse the edit."""
    tasks = skewed(600)
    result = toy.go(
        tasks=[task for task in tasks[240:] if task.gold == "ok"],
        held_out=tasks[:240],
        run=screening,
        propose=lambda *_: "Always pass.",
        max_calls=2_600,
    )
    assert [(each.label, each.tasks, each.final) for each in result.label_scores] == [
        ("ok", 220, 1),
        ("fraud", 20, 0),
    ]
    assert (result.final_reward, result.verdict) == (0.5, "worse")


def test_one_common_answer_among_many_others_is_balanced_too():
    split = prepared(
        [Task(f"item {n}", "None." if n % 10 else f"name {n}") for n in range(200)]
    ).split
    assert split.labels == ["none", "(other answers)"]
    assert 2 * sum(task.gold == "None." for task in split.unsealed) == len(split.unsealed)


def test_a_label_with_no_sealed_task_leaves_no_verdict():
    held_out = [Task(f"payment {n}", "ok") for n in range(1201, 1401, 4)]
    plan = prepared(skewed(120), held_out=held_out, max_calls=600).plan
    assert "no verdict: the label 'fraud' has 0 sealed tasks" in plan


@pytest.mark.parametrize(
    "answer",
    [lambda n: "abcde"[n % 5], lambda n: n // 10 + n % 10, lambda n: "ab"[n % 2] if n else "typo"],
)
def test_even_labels_and_amounts_are_not_balanced(answer):
    split = prepared([Task(f"item {n}", answer(n)) for n in range(100)]).split
    assert (split.labels, len(split.unsealed)) == ([], 70)


@pytest.mark.parametrize(
    ("counts", "labels"),
    [
        ({"billing": 198, "shipping": 200, "biling": 2}, []),
        ({"ok": 98, "okk": 2}, []),
        ({"ok": 92, "fraud": 8}, ["ok", "fraud"]),
        ({"ok": 180, "fraud": 17, "frod": 3}, ["ok", "fraud"]),
    ],
)
def test_a_label_too_rare_to_measure_gets_no_weight_of_its_own(counts, labels):
    golds = [label for label, count in counts.items() for _ in range(count)]
    split = prepared([Task(f"item {n}", each) for n, each in enumerate(golds)]).split
    assert split.labels == labels
    rare = [task for task in split.unsealed if counts[task.gold] < 4]
    assert len(rare) == len({*rare})


def customers(count, labels):
    """Each has a task for every letter. Returns the tasks, their groups and the labels."""
    tasks = [Task("", label) for _ in range(count) for label in labels]
    return tasks, [i // len(labels) for i in range(len(tasks))], sorted({*labels})


@pytest.mark.parametrize("affected", [1, 0.5])
@pytest.mark.parametrize(("count", "labels"), [(20, "aaaaaabcde"), (30, "aabcdefgh"), (30, "aaab")])
@pytest.mark.thorough
def test_the_interval_holds_where_labels_share_groups(count, labels, affected):
    """A coin decides whether a customer is helped or hurt, so the true gain is 0.

    Every number of helped customers is tried, and counts with its exact probability.
    """
    seal, random, coverage = customers(count, labels), Random(0), 0
    for helped in [*range(count + 1)] * 10:
        effects = [(0, 1)] * helped + [(1, 0)] * (count - helped)
        rewards = [effects[group] if random.random() < affected else (1, 1) for group in seal[1]]
        gain = compare_rewards(*seal, dict(enumerate(rewards))).gain
        coverage += (gain.low <= 0 <= gain.high) * math.comb(count, helped) / 2**count / 10
    assert coverage >= 0.94


def test_groups_widen_the_interval_as_far_as_their_tasks_move_together():
    tasks, families, labels = customers(60, "aabcde")
    random, rows = Random(0), range(len(tasks))
    rewards = {row: random.choice([(0, 1), (1, 0)]) for row in rows}
    grouped, single = (
        compare_rewards(tasks, each, labels, rewards).gain for each in (families, rows)
    )
    assert grouped.high - grouped.low < 1.25 * (single.high - single.low)
    assert estimate_power(tasks, families, labels, rows) == pytest.approx(
        estimate_power(tasks, families, [], rows)
    )


def test_the_plan_says_what_gain_the_run_can_detect():
    plan = prepared(toy.tasks(200), max_calls=600).plan
    assert "interval of about +-0.18. The run can detect a gain of about 0.25" in plan
    assert "+-0.32" in prepared(toy.tasks(200), max_calls=200).plan
