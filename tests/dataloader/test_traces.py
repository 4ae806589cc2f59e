"""OpenTelemetry traces as tasks.

The files in `traces/` were recorded from one script's calls to a loopback server: a plain chat, a
tool loop, an image and, where it is instrumented, the Responses API.

| File | Instrumentation of OpenAI's SDK |
|---|---|
| `events`, `console`, `empty` | opentelemetry-instrumentation-openai-v2 2.4b0, older conventions |
| `attributes`, `details` | The same, with the latest conventions on spans, and in events |
| `numbered` | opentelemetry-instrumentation-openai (OpenLLMetry) 0.47.3 |
| `openinference` | openinference-instrumentation-openai 0.1.81 |
"""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evograft import InputError, evolve
from evograft.dataloader import read_rows, tasks_from
from evograft.dataloader.files import read_table
from evograft.dataloader.traces import read_traces
from tests import toy

RECORDED = Path(__file__).parent / "traces"
PLAIN, TOOLS, IMAGE, RESPONSES = "Charged twice é", "Where is my refund?", "See", "Card lost"


def said(role, *parts):
    return {"role": role, "parts": [text(e) if isinstance(e, str) else e for e in parts]}


def text(content):
    return {"type": "text", "content": content}


def span(trace, asked, reply, start=0, end=None, status=0, **more):
    """A model call in the current conventions. `more` are further `gen_ai.` attributes."""
    asked = [said("user", asked)] if isinstance(asked, str) else asked
    reply = said("assistant", reply) if isinstance(reply, str) else reply
    values = {"operation.name": "chat", "input.messages": asked, "output.messages": [reply]} | more
    return {
        "traceId": f"{trace + 1:032x}",
        "spanId": f"{start + 1:016x}",
        "startTimeUnixNano": str((1_790_000_000 + start) * 10**9),
        "endTimeUnixNano": str((1_790_000_001 + (end or start)) * 10**9),
        "status": {"code": status},
        "attributes": [
            {"key": f"gen_ai.{k}", "value": {"stringValue": v if type(v) is str else json.dumps(v)}}
            for k, v in values.items()
        ],
    }


def write(*spans):
    """One line for each span, as a collector's batches may part a trace."""
    lines = (json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [e]}]}]}) for e in spans)
    Path("traces.json").write_text("\n".join(lines))
    return Path("traces.json")


def chats(path, **options):
    return [
        [each["content"] for each in row["messages"]] for row in read_table(path, **options).rows
    ]


@pytest.mark.parametrize(
    ("name", "questions"),
    [
        ("events.jsonl", [PLAIN, TOOLS, IMAGE]),
        ("console.json", [PLAIN, TOOLS]),
        ("attributes.jsonl", [PLAIN]),  # it records no content that is a list of parts
        ("details.jsonl", [PLAIN]),
        ("numbered.jsonl", [PLAIN, TOOLS, RESPONSES]),  # it records no message with an image
        ("openinference.jsonl", [PLAIN, TOOLS, IMAGE, RESPONSES]),
    ],
)
def test_each_instrumentation_gives_the_same_tasks(name, questions):
    tasks = tasks_from(read_rows(RECORDED / name))
    assert [task.question for task in tasks] == questions
    for task in tasks:
        assert (task.messages[0]["content"], task.gold) == ("Sort the ticket.", "billing")
        assert len(task.messages) == 2 and "billing" not in str(task.fields)
        assert ("[image]" in task.prompt) == (task.question == IMAGE)


def test_traces_without_content_name_the_variable():
    with pytest.raises(InputError, match=r"3 traces with no messages.*CAPTURE_MESSAGE_CONTENT="):
        read_rows(RECORDED / "empty.jsonl")


def test_a_chain_is_one_task_for_its_last_prompt_or_for_the_whole_app():
    rewrite = span(0, "Wher is it?", "location", system_instructions=[text("Write a query.")])
    answer = span(0, "Oslo. Wher is it?", "In Oslo.", 2, system_instructions="Answer.")
    embed = span(0, "location", "", 5, **{"operation.name": "embeddings"})
    path = write(answer, embed, rewrite, answer)
    assert chats(path) == [["Answer.", "Oslo. Wher is it?", "In Oslo."]]
    assert chats(path, for_app=True) == [["Wher is it?", "In Oslo."]]


def test_an_agents_span_gives_the_request_as_the_user_made_it():
    agent = span(0, "Hi", "Hello.", 0, 9, **{"operation.name": "invoke_agent"})
    call, result = {"type": "tool_call", "name": "look"}, {"type": "tool_call_response"}
    asked = [said("user", "Plan: Hi"), said("assistant", "Let me see.", call), said("user", result)]
    reply = said("assistant", {"type": "reasoning", "content": "Hm."}, "Hello.")
    path = write(agent, span(0, asked, reply, 1))
    assert chats(path) == [["Plan: Hi", "Hello."]]
    assert "In 1, the reply used tools" in read_table(path).trace_notes[0]
    assert chats(path, for_app=True) == chats(write(agent)) == [["Hi", "Hello."]]


def test_traces_that_would_give_a_wrong_task_are_left_out_and_counted():
    Path("private.png").write_bytes(b"\x89PNG")
    path = write(
        span(0, "Fine?", "Yes."),
        span(1, "Failed?", "Yes.", status=2),
        span(2, "Cut?", said("assistant", "Ye") | {"finish_reason": "length"}),
        span(3, "Calls?", said("assistant", {"type": "tool_call", "name": "look"})),
        span(4, "", "Yes.", **{"input.messages": '[{"role": "user", "parts": [{"ty'}),
        span(5, [said("user", "File?", {"type": "uri", "uri": "private.png"})], "Yes."),
    )
    assert chats(path) == [["Fine?", "Yes."]]
    assert read_table(path).trace_notes[0].partition("Left out: ")[2] == (
        "2 traces with no whole text as the last reply, 1 trace whose last call failed, 1 trace "
        "with messages that were recorded in part, 1 trace with audio, a file or a link."
    )


def test_a_chat_that_lost_its_first_attributes_is_not_a_task():
    lost = {"prompt.1.role": "user", "prompt.1.content": "Hi", "completion.0.content": "Hello."}
    with pytest.raises(InputError, match="recorded in part"):
        read_rows(write(span(0, "", "", **lost, **{"input.messages": "", "output.messages": ""})))


def test_the_turns_of_a_conversation_share_an_id():
    later = [said("user", "Hi"), said("assistant", "Hello."), said("user", "Bye")]
    named = span(3, "Other", "Yes.", 3, **{"conversation.id": "c-7"})
    path = write(
        span(0, "Hi", "Hello."), span(1, later, "Bye.", 1), span(2, "Hi", "Hey.", 2), named
    )
    first, second, other, given = (row["conversation_id"] for row in read_rows(path))
    assert first == second != other and given == "c-7"


@pytest.mark.thorough
@settings(max_examples=60)
@given(st.data(), st.sampled_from([None, 7, "", "[", [], [1], {}, {"a": 1}, 10**30]))
def test_a_damaged_export_gives_rows_or_an_input_error(data, junk):
    name = data.draw(st.sampled_from(["events.jsonl", "details.jsonl", "openinference.jsonl"]))
    holder = records = [*map(json.loads, (RECORDED / name).read_text().splitlines())]
    for _ in range(data.draw(st.integers(1, 14))):
        parent, key = (
            holder,
            data.draw(st.sampled_from([*(holder if type(holder) is dict else range(len(holder)))])),
        )
        if not (isinstance(holder := parent[key], dict | list) and holder):
            break
    parent[key] = junk
    with suppress(InputError):
        assert all(task.gold for task in tasks_from(read_traces(records, False)[0]))


@pytest.fixture
def logged():
    system = {"system_instructions": [text(toy.START)]}
    return write(*(span(n, e.prompt, e.gold, n, **system) for n, e in enumerate(toy.tasks())))


@pytest.mark.thorough
def test_a_run_starts_from_the_logged_prompt_and_says_what_its_gold_is(logged, cli, server):
    printed = cli("evolve", logged, "--model", "openai:toy", "--max-calls", 160, "--json")
    result = json.loads(printed.out)
    assert result["verdict"] == "improved" and [*result["start"].values()] == [toy.START]
    assert "traces.json: Each trace is a task" in printed.err and "60 in all" in printed.err
    assert "nobody has checked" in printed.err and "not accuracy" in result["notes"][0]


@pytest.mark.thorough
def test_an_app_gets_the_users_request_alone(logged):
    result = evolve(**toy.arguments(tasks=logged, run=(run := toy.Counted(toy.run))))
    assert result.verdict == "improved"
    assert {task.prompt for _, task in run.calls} <= {task.prompt for task in toy.tasks()}
