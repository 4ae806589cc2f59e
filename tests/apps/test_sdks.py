"""The real SDKs, called by a Python `run`, are metered and get the provider's own replies."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from evograft import Price, Task, evolve
from evograft.core.chat import Reply, ToolCall
from evograft.core.errors import RunStopped
from evograft.models.proxy.apis import APIS
from tests import servers, toy
from tests.servers import Response

pytestmark = pytest.mark.thorough

USER = [{"role": "user", "content": "ping"}]
CALL = ToolCall("call_1", "search", '{"query": "é"}')


def measure(run, **options):
    outputs = []
    tasks = [Task(f"question {n} {'x' * n}") for n in range(4)]
    reward = lambda task, output: outputs.append(output) or 1  # noqa: E731
    return evolve(tasks, reward, run=run, propose=toy.propose, max_calls=60, **options), outputs


def stream_chat():
    import openai

    with openai.OpenAI().chat.completions.stream(model="m", messages=USER) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        call = stream.get_final_completion().choices[0].message.tool_calls[0]
    return "".join(pieces), call.function.name, json.loads(call.function.arguments)


def stream_responses():
    import openai

    with openai.OpenAI().responses.stream(model="m", input="ping") as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
        call = stream.get_final_response().output[-1]
    return "".join(pieces), call.name, json.loads(call.arguments)


def stream_messages():
    import anthropic

    with anthropic.Anthropic().messages.stream(model="m", messages=USER, max_tokens=9) as stream:
        text, call = "".join(stream.text_stream), stream.get_final_message().content[-1]
    return text, call.name, call.input


@pytest.mark.parametrize(
    ("api", "call"), [*zip(APIS, [stream_chat, stream_responses, stream_messages], strict=False)]
)
def test_each_sdk_rebuilds_text_and_tool_calls_from_a_stream(server, api, call):
    answer = api.write_answer("m", Reply("Looking.", "tool_calls", tool_calls=(CALL,)))
    server.answer = lambda prompt: Response(200, answer)
    _, outputs = measure(lambda *_: repr(call()))
    assert {*outputs} == {repr(("Looking.", "search", {"query": "é"}))}


def test_a_client_made_before_the_run_is_metered_traced_and_untouched_afterwards(server):
    import openai

    client, traces = openai.OpenAI(), []

    def ask(text):
        messages = [{"role": "user", "content": text}]
        return (
            client.chat.completions.create(model="m", messages=messages).choices[0].message.content
        )

    def run(text, task):
        ask("Warm up for the task.")
        return ask(f"{text}\n\n{task.prompt}")

    def reward(task, output):
        traces.append(output.trace)
        return float(output == task.gold)

    server.inject(servers.rate_limit(), servers.DROP)
    options = {"reflector": "openai:m", "start": "Be helpful.", "price": Price(1, 2)}
    options["reflector_settings"] = {"price": "1,2"}
    result = evolve(toy.tasks(30), reward, run=run, max_tokens=200_000, max_calls=300, **options)
    assert result.verdict == "improved"
    assert result.usage.tokens == server.tokens
    assert result.usage.cost > 0
    assert all("user: Warm up for" in each and "Request 2, to m:" in each for each in traces)
    assert "sk-" not in str(traces)
    ask("This is outside the run.")
    assert server.requests[-1].body.keys() == {"model", "messages"}


@pytest.mark.thorough
def test_other_libraries_can_stream_once_a_run_has_begun():
    import httpx2

    evolve(toy.tasks(10), toy.reward, run=lambda *_: "", propose=lambda *_: None, rounds=1)
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, text="weights"))

    async def download():
        async with httpx2.AsyncClient(transport=transport).stream("GET", "http://x/") as response:
            return await response.aread()

    with httpx2.Client(transport=transport).stream("GET", "http://x/") as response:
        assert response.read() == asyncio.run(download()) == b"weights"


@pytest.mark.parametrize("where", ["async", "thread"])
def test_requests_are_metered_from_coroutines_and_threads(server, where):
    import anthropic

    arguments = {"model": "m", "messages": USER, "max_tokens": 9}

    async def in_coroutines(text, task):
        async with anthropic.AsyncAnthropic() as client:
            both = await asyncio.gather(*(client.messages.create(**arguments) for _ in range(2)))
        return both[0].content[0].text

    def in_threads(text, task):
        create = anthropic.Anthropic().messages.create
        with ThreadPoolExecutor() as pool:
            return [*pool.map(lambda _: create(**arguments), range(2))][-1].content[0].text

    server.answer = lambda prompt: "pong"
    result, outputs = measure(in_coroutines if where == "async" else in_threads)
    assert {*outputs} == {"pong"}
    assert (result.usage.calls, result.usage.tokens) == (2 * len(outputs), server.tokens)


def test_a_resume_replays_the_requests_of_an_unfinished_call(server):
    import openai

    client = openai.OpenAI()

    def run(text, task):
        for step in ("first", "second"):
            messages = [{"role": "user", "content": f"{step} {task.prompt}"}]
            client.chat.completions.create(model="m", messages=messages, user=str(id(messages)))
        return "done"

    server.answer = lambda prompt: servers.QUOTA if prompt.startswith("second") else "pong"
    with pytest.raises(RunStopped, match="quota"):
        measure(run, run_dir="run", n_workers=1)
    server.answer = lambda prompt: "pong"
    result, outputs = measure(run, run_dir="run", n_workers=1)
    assert server.answered == 2 * len(outputs)
    assert result.usage.tokens == server.tokens


def test_an_sdk_that_is_imported_inside_run_is_metered_from_the_first_call(server):
    script = """
from evograft import Task, evaluate
def run(text, task):
    from openai import OpenAI
    return OpenAI().responses.create(model="m", input=task.prompt).output_text
print(evaluate([Task(f"red item {n}", "yes") for n in range(6)], "exact", run=run).usage.tokens)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == f"{server.tokens}\n", done.stderr
    assert server.answered == 6


@pytest.mark.slow
def test_dspy_inside_run_is_metered(server):
    import dspy

    lm = dspy.LM("openai/m", api_base=server.url, max_tokens=50)
    server.answer = lambda prompt: "pong"
    result, outputs = measure(lambda text, task: lm(task.prompt)[0], price=Price(1, 1))
    assert {*outputs} == {"pong"}
    assert (result.usage.tokens, result.usage.cost) == (
        server.tokens,
        pytest.approx(server.tokens / 1e6),
    )
