import pytest

from evograft import LLMAgent, SingleSlot, Task, evolve, scripted
from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import Rejected
from evograft.core.prompts import format_example
from evograft.operators.leakage import (
    find_leaking_lines,
    reject_copied_answers,
    reject_private_data,
)
from tests import toy

START = "Route the ticket. Escalate to help@example.com.\nError 418 means coffee."
SHOWN = [
    Task("Ticket 5120 was charged twice", "refund"),
    Task("Ticket 7 is late", "shipping"),
    Task("Where is AB-99231?", ["shipping", "delivery"]),
    Task("Broken on arrival", {"team": "returns", "urgent": True}, fields={"order": "ZX4471"}),
    Task("I get error 404", "not_found"),
    Task("I get error 418", "teapot"),
    Task("I paid 100 dollars, then 175 more, in 2019", "review"),
    Task("Sent on 03/04/2024", "2024-04-03"),
    Task("05/06/2024", "2024-06-05"),
    Task("Part 004217", "4217-A"),
    Task("My 2FA fails", "security"),
    Task("It said 503", "502"),
    Task("Mail ana@example.org or help@example.com about 4111 1111 1111 1111", "billing"),
    Task("Please ring me back", "callback", fields={"phone": "+44 20 7946 0958"}),
]
TASKS = [
    *SHOWN,
    Task("Error 404 again", "not_found"),
    Task("Too busy", "503"),
    Task("I owe 5120 in all", "billing"),
    Task("Ticket 51200 is a refund", "refund"),
]


def found(*lines, shown=SHOWN, tasks=TASKS):
    diff = Diff({"prompt": "\n".join([START, *lines])})
    return find_leaking_lines(Artifact({"prompt": START}), diff, shown, tasks)


@pytest.mark.parametrize(
    "line",
    [
        "Ticket 5120 means refund",
        "- If the input mentions 5120, answer Refund.",
        "refund: #5120",
        "Ticket 7 goes to shipping.",
        "AB-99231 is about delivery",
        "Anything with 99231 is shipping",
        "ZX4471 belongs to returns",
        "Ticket 5120 was charged twice: refund",
    ],
)
def test_a_line_that_ties_one_row_to_its_answer_is_refused(line):
    assert found(line)[line].reason == "copied_answer"


@pytest.mark.parametrize(
    "line",
    [
        "A double charge means refund",
        "A double charge, such as ticket 5120, means refund",
        "Ticket numbers look like 5120",
        "Error 404 means not_found",
        "Error 418 means teapot",
        "Payments over 100 dollars need review",
        "From $175, or above 175, or 175 or more, or between 150 and 175: review",
        "Payments made in 2019 need review",
        "Write 03/04/2024 as 2024-04-03",
        "Write 05/06/2024 as 2024-06-05",
        "Write 004217 as 4217-A",
        "2FA problems go to security",
        "7. Late parcels go to shipping",
        "The labels are refund, shipping, 502 and 503",
        "Send complaints to help@example.com",
        "An address looks like someone@example.net",
        format_example(
            "Broken on arrival\norder: ZX4471", '{"order": "ZX4471", "team": "returns"}'
        ),
    ],
)
def test_a_general_rule_or_a_worked_example_is_legal(line):
    assert found(line) == {}


@pytest.mark.parametrize(
    "line",
    [
        "For example, Ana@Example.org is billing",
        "Block the card 4111-1111-1111-1111",
        "Ring 020 7946 0958",
        "Input: Please ring me back",
    ],
)
def test_a_line_that_quotes_private_data_is_refused_without_repeating_it(line):
    rejection = found(line)[line]
    assert rejection.reason == "private_data"
    assert not any(character in rejection.detail for character in "@0123456789")


def test_only_the_bad_lines_of_a_proposal_are_named():
    lines = "Be brief.", "Ticket 5120 means refund", "Be kind.", "Thank ana@example.org"
    assert [*found(*lines)] == [lines[1], lines[3]]


def test_without_the_other_tasks_an_identifier_is_still_refused():
    with pytest.raises(Rejected, match="5120"):
        reject_copied_answers(Artifact({}), Diff({"a": "Ticket 5120 means refund"}), SHOWN[:1])


def test_rows_of_one_group_do_not_make_an_identifier_general():
    rows = [Task(f"Ticket 5120, message {n}", "refund", group="5120") for n in range(5)]
    assert found("Ticket 5120 means refund", shown=rows[:1], tasks=rows)


def test_a_run_refuses_identifiers_and_keeps_shared_terms():
    tasks = [Task(f"Ticket {5101 + n} got error 404", "missing") for n in range(30)]

    def outcomes(word):
        return toy.go(
            tasks=tasks,
            run=lambda prompt, _: "missing" if "404" in prompt else "no",
            propose=lambda _, task, *__: f"{task.prompt.split()[word]} means missing",
            rounds=3,
        )

    assert [*outcomes(1).outcomes()] == ["copied_answer"]
    assert "404 means missing" in outcomes(-1).rendered


def test_a_whole_artifact_may_hold_no_private_value_of_any_task():
    start = Artifact({"prompt": START})
    reject_private_data(start, Artifact({"prompt": f"{START} Or bo@example.net"}), TASKS)
    with pytest.raises(Rejected, match="an e-mail address"):
        reject_private_data(start, Artifact({"tool.py": "TO = 'ana@example.org'"}), TASKS)


@pytest.mark.parametrize("method", ["default", "promptbreeder", "gepa"])
def test_no_version_quotes_a_private_row(method):
    tasks = [Task(f"Refund user{n}@example.org", "yes") for n in range(30)]

    def answer(prompt):
        if prompt.endswith("Output:"):
            return "yes" if prompt.split("user")[-1][0] in "12" else "no"
        return f"<new>Be brief, {len(prompt)} times.</new>"

    result = evolve(
        tasks,
        toy.reward,
        agent=LLMAgent(scripted(answer)),
        strategy=SingleSlot("Answer."),
        method=method,
        max_calls=250,
        asynchronous=False,
    )
    assert result.history
    assert not any("@example" in decision.patch for decision in result.history)
    assert "private_data" not in result.outcomes()  # the rows are left out, and cost no proposal


def test_mem0_keeps_no_fact_with_a_rows_private_data():
    def answer(prompt):
        if "<exchange>" in prompt:
            return "<fact>Refunds get a yes.</fact><fact>ana@example.org gets a yes.</fact>"
        return "yes" if "Refunds get a yes." in prompt else "<add/>"

    result = evolve(
        [Task(f"Refund {n} for ana@example.org", "yes") for n in range(10)],
        lambda task, output: output == task.gold,
        agent=LLMAgent(scripted(answer)),
        strategy=SingleSlot("Answer."),
        method="mem0",
        settings={"embedder": "none"},
        max_calls=100,
    )
    assert result.rendered["memories"] == "Refunds get a yes."
    assert result.outcomes()["private_data"]
