"""A long reply is waited for, a dead one is not, and either is accounted for."""

from itertools import chain, repeat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evograft.core.chat import Request, ToolCall
from evograft.core.errors import ProviderError
from evograft.models import Price, Retries, model_from_spec, openai_compatible
from evograft.models.providers import streaming
from tests import servers
from tests.servers import STALL, ModelServer, Response, Stream, error, to_events

pytestmark = pytest.mark.thorough

HELLO = ({"role": "user", "content": "Hello"},)
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
NO_WAIT = Retries(first_wait=0)
TO_RESPONSES = error(404, "This model is only supported in v1/responses.")
ANSWERS = {
    "chat": servers._completion("four", False, 7, 9),
    "responses": servers._response("four", False, 7, 9),
    "messages": servers._message("four", False, 7, 9),
}


@pytest.fixture
def server(server):
    server.answer = lambda _: "ok"
    return server


@pytest.fixture(params=ANSWERS)
def api(request):
    return request.param


@pytest.fixture
def make(api, server):
    def make(**options):
        spec = "anthropic:m" if api == "messages" else "openai:m"
        model = model_from_spec(spec, retries=NO_WAIT, **options)
        if api == "responses":
            server.inject(TO_RESPONSES)
            model("Hello")
            server.requests.clear()
        return model

    return make


@pytest.fixture
def events(api):
    return to_events(ANSWERS[api])


@pytest.fixture
def clock(monkeypatch):
    """Makes each piece that arrives take 100 seconds."""
    now = [0.0]
    limit = streaming.ResponseReader._limit

    def slowly(chunks):
        for line in (line for chunk in chunks for line in chunk.splitlines(keepends=True)):
            now[0] += 100 * line.startswith((b"data", b":"))
            yield line

    monkeypatch.setattr(streaming, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(streaming.ResponseReader, "_limit", lambda r, c: limit(r, slowly(c)))
    return now


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def chat_stream(*deltas):
    usage = {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
    return Stream([*deltas, {"choices": [{"finish_reason": "stop"}]}, usage])


def test_a_reply_of_many_minutes_is_waited_for_and_its_usage_is_exact(make, server, events, clock):
    model = make(timeout=150)
    clock[0] = 0
    server.inject(Stream(chain.from_iterable((b": busy\n\n", {"type": "ping"}, e) for e in events)))
    reply = model.chat(HELLO)
    assert (reply.text, reply.usage.input_tokens, reply.usage.output_tokens) == ("four", 7, 9)
    assert clock[0] >= 900
    assert [each.body["stream"] for each in server.requests] == [True]


def test_no_deadline_of_the_client_cuts_a_reply_that_keeps_coming(server):
    server.inject(chat_stream(*[delta(content="a"), 0.05] * 50))
    assert openai_compatible("m", timeout=2)("Hello") == "a" * 50


@pytest.mark.parametrize("filler", [b": busy\n\n", {"type": "ping"}])
def test_keep_alives_are_not_waited_for_for_ever(make, server, events, clock, filler):
    model = make(timeout=150)
    server.inject(Stream(chain(events[:1], repeat(filler))))
    with pytest.raises(ProviderError, match="`timeout`"):
        model.send(Request(HELLO))


def test_an_endless_reply_is_cut_by_its_time_or_its_size(server, clock, monkeypatch):
    server.inject(Stream(repeat(delta(content="a"))), Stream(repeat(delta(content="a" * 999))))
    with pytest.raises(ProviderError, match="7,200 s"):
        openai_compatible("m").send(Request(HELLO))
    monkeypatch.setattr(streaming, "MAX_STREAM_BYTES", 10_000)
    with pytest.raises(ProviderError, match="MiB") as caught:
        openai_compatible("m").send(Request(HELLO))
    assert caught.value.maybe_billed


def test_a_stream_that_goes_silent_gets_three_attempts(server):
    server.answer = lambda _: Stream([delta(content="a"), STALL])
    with pytest.raises(ProviderError, match="`timeout`"):
        openai_compatible("m", timeout=0.3, retries=NO_WAIT)("Hello")
    assert len(server.requests) == 3


@pytest.mark.parametrize("end", [[], [{"type": "error", "error": {"type": "overloaded_error"}}]])
def test_half_a_reply_is_no_answer_and_gets_three_attempts(make, server, events, end):
    model = make()
    server.answer = lambda _: Stream(events[:2] + end)
    with pytest.raises(ProviderError) as caught:
        model("Hello")
    assert (caught.value.kind, caught.value.maybe_billed) == ("transient", True)
    assert len(server.requests) == 3


def test_a_reply_is_complete_at_its_last_event(make, server, events):
    model = make(timeout=86_400)
    server.inject(Stream([*events, STALL]))
    assert model("Hello") == "four"


def test_a_server_may_ignore_stream(make, api, server):
    model = make()
    server.inject(Response(200, ANSWERS[api]))
    reply = model.chat(HELLO)
    assert (reply.text, reply.usage.tokens, reply.notices) == ("four", 16, ())


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "Unrecognized request argument supplied: stream_options"),
        error(400, "Your organization must be verified to stream this model.", param="stream"),
        Response(422, {"detail": [{"loc": ["body", "stream_options"], "msg": "Not permitted"}]}),
        Response(400, [{"error": {"message": "Request contains an invalid argument."}}]),
    ],
)
def test_a_server_that_refuses_to_stream_is_asked_once_for_free(server, refusal):
    server.answer = lambda _: refusal if "stream_options" in server.requests[-1].body else "ok"
    model = openai_compatible("m", retries=Retries(attempts=1))
    replies = [model.chat(HELLO) for _ in range(2)]
    assert [each.body.get("stream") for each in server.requests] == [True, None, None]
    assert sum(each.usage.tokens for each in replies) == server.tokens
    assert "refused streaming" in replies[0].notices[0]


def test_claude_takes_a_high_limit_from_a_gateway_that_does_not_stream(server):
    server.inject(error(400, "Streaming is not supported."))
    assert model_from_spec("anthropic:m", max_tokens=32_768)("Hello") == "ok"
    assert [each.body.get("stream") for each in server.requests] == [True, None]


def test_a_stream_without_usage_is_charged_its_bound_and_is_the_last(server):
    server.inject(Stream(to_events(ANSWERS["chat"], with_usage=False)))
    model = openai_compatible("m", price=Price(1, 1))
    first, second = model.chat(HELLO), model.chat(HELLO)
    assert first.text == "four"
    assert 16e-6 < first.usage.cost <= model.worst_case(Request(HELLO)).cost
    assert "upper bound" in first.notices[0]
    assert second.usage.tokens == server.tokens
    assert "stream" not in server.requests[1].body


@pytest.mark.parametrize("index", [{}, {"index": 0}])
def test_calls_are_told_apart_without_their_indices(server, index):
    def piece(**call):
        return delta(tool_calls=[call | index])

    signed = {"extra_content": {"google": {"thought_signature": "s"}}}
    server.inject(
        chat_stream(
            piece(id="a", function={"name": "f", "arguments": '{"x"'}),
            piece(function={"arguments": ": 1}"}),
            piece(**signed),
            piece(id="b", function={"name": "f", "arguments": "{}"}),
        )
    )
    reply = openai_compatible("m").chat(HELLO, tools=[TOOL])
    assert reply.tool_calls == (ToolCall("a", "f", '{"x": 1}'), ToolCall("b", "f", "{}"))
    first, second = reply.provider_state["turn"]["tool_calls"]
    assert signed.items() <= first.items()
    assert "extra_content" not in second


def test_the_pieces_of_each_block_of_reasoning_are_joined(server):
    text = {"type": "reasoning.text", "index": 0}
    pieces = [text | {"text": "a"}, text | {"text": "b"}, text | {"signature": "s"}]
    pieces += [text | {"text": "c"}, *[{"type": "reasoning.encrypted", "data": "d"}] * 2]
    server.inject(chat_stream(*(delta(reasoning_details=[each]) for each in pieces)))
    turn = openai_compatible("m").chat(HELLO, tools=[TOOL]).provider_state["turn"]
    assert turn["reasoning_details"] == [text | {"text": "ab", "signature": "s"}, *pieces[3:]]


def test_arguments_that_were_cut_off_are_not_made_to_look_whole(server):
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {"x": "long"}}
    events = to_events(ANSWERS["messages"] | {"content": [call], "stop_reason": "max_tokens"})
    server.inject(Stream(events[:3] + events[4:]))
    reply = model_from_spec("anthropic:m", max_tokens=9).chat(HELLO, tools=[TOOL])
    assert (reply.finish_reason, reply.tool_calls[0].arguments) == ("length", '{"x": ')


def test_text_arrives_whole_however_it_is_split():
    with ModelServer() as server:
        model = openai_compatible("m", base_url=server.url)

        @settings(max_examples=40, derandomize=True, deadline=None)
        @given(st.text("a é\n\u2028😀:", min_size=1), st.integers(1, 5))
        def check(text, size):
            text = f"[{text}]"
            units = text.encode("utf-16-le")
            cuts = (units[at : at + 2 * size] for at in range(0, len(units), 2 * size))
            pieces = (cut.decode("utf-16-le", "surrogatepass") for cut in cuts)
            server.inject(chat_stream(*(delta(content=each) for each in pieces)))
            assert model("Hello") == text

        check()
