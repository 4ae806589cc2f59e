"""What is particular to each API: the shapes of requests, replies and usage."""

import pytest

from evograft.core.chat import Request, ToolCall
from evograft.core.errors import CutOff, ProviderError
from evograft.models import Price, claude, openai_compatible
from tests.servers import ModelServer, Response, error

HELLO = ({"role": "user", "content": "Hello"},)
SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "f", "description": "F.", "parameters": SCHEMA}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}


@pytest.fixture
def server():
    with ModelServer() as running:
        yield running


@pytest.fixture
def gpt(server):
    return openai_compatible("gpt-4o", base_url=server.url, max_tokens=4096)


@pytest.fixture
def sonnet(server):
    return claude(
        "claude-sonnet-4-5", base_url=server.anthropic_url, api_key="none", max_tokens=4096
    )


def completion(finish_reason="stop", usage=None, **message):
    choice = {"message": {"content": None, **message}, "finish_reason": finish_reason}
    return Response(200, {"choices": [choice], "usage": usage})


def test_only_what_was_asked_for_is_sent(gpt, server):
    gpt("Hello")
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    required = {"model": "gpt-4o", "messages": [*HELLO], "max_tokens": gpt.max_tokens}
    assert server.requests[0].body == required | stream


def test_null_content_is_a_cut_off_or_empty_text(gpt, server):
    usage = {"prompt_tokens": 5, "completion_tokens": 9}
    server.inject(completion("length", usage), completion("length"), completion())
    assert gpt.chat(HELLO).usage.cost > 0
    with pytest.raises(CutOff, match="max_tokens"):
        gpt("Hello")
    assert gpt("Hello") == ""


@pytest.mark.parametrize(
    "message",
    [
        {"content": "9", "reasoning": "maybe 7"},
        {"content": "9", "reasoning_content": "maybe 7"},
        {"content": "<think>maybe 7</think>9"},
    ],
)
def test_reasoning_is_kept_apart(gpt, server, message):
    server.inject(completion(**message))
    reply = gpt.chat(HELLO)
    assert (reply.text, reply.reasoning) == ("9", "maybe 7")


def test_refusals_and_tool_calls_are_marked(gpt, server):
    server.inject(completion(refusal="No."), completion(tool_calls=[CALL]))
    assert gpt.chat(HELLO).finish_reason == "refusal"
    reply = gpt.chat(HELLO, tools=[TOOL])
    assert reply.finish_reason == "tool_calls"
    assert reply.tool_calls == (ToolCall("1", "f", '{"x": 1}'),)
    assert server.requests[1].body["tools"] == [TOOL]


def test_the_token_limit_is_renamed_once_and_never_dropped(gpt, server):
    server.inject(
        error(400, "'max_tokens' or 'max_completion_tokens' is too large.", param="max_tokens"),
        error(400, "Unsupported parameter: 'max_tokens'.", param="max_tokens"),
        None,
        error(400, "Unsupported parameter: 'max_completion_tokens'."),
    )
    with pytest.raises(ProviderError, match="too large"):
        gpt("a")
    assert gpt("b") == "ok"
    with pytest.raises(ProviderError, match="Unsupported"):
        gpt("c")
    limits = [[key for key in each.body if key.startswith("max_")] for each in server.requests]
    assert limits == [["max_tokens"]] * 2 + [["max_completion_tokens"]] * 2


@pytest.mark.parametrize(
    "cached", [{"prompt_tokens_details": {"cached_tokens": 800}}, {"prompt_cache_hit_tokens": 800}]
)
def test_cached_and_hidden_reasoning_tokens_are_charged(gpt, server, cached):
    usage = {"prompt_tokens": 1000, "completion_tokens": 10, "total_tokens": 1100, **cached}
    server.inject(completion(usage=usage), completion(usage=usage))
    own = openai_compatible("gpt-4o", base_url=server.url, price=Price(1, 2, cache_read=0.5))
    assert gpt.chat(HELLO).usage.cost == pytest.approx((200 * 2.5 + 800 * 1.25 + 100 * 10) / 1e6)
    assert own.chat(HELLO).usage.cost == pytest.approx((200 + 400 + 200) / 1e6)


def test_missing_usage_is_unknown(gpt, server):
    server.inject(completion(content="hi"))
    usage = gpt.chat(HELLO).usage
    assert usage.tokens is usage.cost is None


def test_a_model_listed_without_a_token_price_is_not_free(server):
    assert openai_compatible("mistral-ocr-2505", base_url=server.url).chat(HELLO).usage.cost is None


def test_anthropic_blocks_are_joined_and_cached_tokens_added(sonnet, server):
    content = [
        {"type": "thinking", "thinking": "hmm"},
        {"type": "text", "text": "a"},
        {"type": "something_new"},
        {"type": "text", "text": "b"},
        {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}},
    ]
    usage = {"input_tokens": 10, "output_tokens": 5}
    usage |= {"cache_read_input_tokens": 100, "cache_creation_input_tokens": 1000}
    server.inject(Response(200, {"content": content, "stop_reason": "tool_use", "usage": usage}))
    reply = sonnet.chat(HELLO)
    assert (reply.text, reply.reasoning, reply.usage.input_tokens) == ("ab", "hmm", 1110)
    assert reply.tool_calls == (ToolCall("1", "f", '{"x": 1}'),)
    assert reply.usage.cost == pytest.approx((10 * 3 + 100 * 0.3 + 1000 * 3.75 + 5 * 15) / 1e6)


def test_the_worst_case_allows_for_a_cache_write(sonnet):
    worst = sonnet.worst_case(Request(HELLO))
    assert worst.cost == pytest.approx((worst.input_tokens * 3.75 + 4096 * 15) / 1e6)


def test_anthropic_stop_reasons(sonnet, server):
    for reported, ours in {
        "max_tokens": "length",
        "model_context_window_exceeded": "length",
        "refusal": "refusal",
        "schema_enforcement_failed": "refusal",
        "something_new": "stop",
    }.items():
        server.inject(Response(200, {"content": [], "stop_reason": reported}))
        assert sonnet.chat(HELLO).finish_reason == ours


def test_a_tool_dialogue_is_translated_for_anthropic(sonnet, server):
    malformed = {"id": "2", "function": {"name": "f", "arguments": "{x"}}
    dialogue = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": None, "tool_calls": [CALL, malformed]},
        {"role": "tool", "tool_call_id": "1", "content": "one"},
        {"role": "tool", "tool_call_id": "2", "content": "two"},
    ]
    sonnet.chat(dialogue, tools=[TOOL], max_tokens=64_000)
    body = server.requests[0].body
    assert (body["system"], body["max_tokens"]) == ("Be brief.", 64_000)
    assert body["tools"] == [{"name": "f", "description": "F.", "input_schema": SCHEMA}]
    _, calls, results = body["messages"]
    assert [block["input"] for block in calls["content"]] == [{"x": 1}, {}]
    assert results["role"] == "user"
    assert [block["tool_use_id"] for block in results["content"]] == ["1", "2"]


def picture(size):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{'A' * size}"}}
    return [{"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]}]


def test_images_are_sent_in_each_apis_shape_and_in_order(gpt, sonnet, server):
    gpt.chat(picture(4))
    sonnet.chat(picture(4))
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What is it?"}]
    assert server.requests[0].body["messages"] == picture(4)
    assert server.requests[1].body["messages"] == [{"role": "user", "content": blocks}]


def test_an_image_reserves_a_fixed_number_of_tokens(gpt):
    small, large = (gpt.worst_case(Request(tuple(picture(size)))) for size in (4, 10**6))
    assert small == large
    assert 16_384 < small.input_tokens < 17_000


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("Invalid content type. image_url is only supported by certain models.", "fatal"),
        ("m is not a multimodal model", "fatal"),
        ("This model does not support image input.", "fatal"),
        ("You uploaded an unsupported image.", "request"),
    ],
)
def test_a_model_without_vision_stops_the_run_but_one_bad_image_does_not(
    gpt, server, message, kind
):
    server.inject(error(400, message))
    with pytest.raises(ProviderError) as caught:
        gpt.chat(picture(4))
    assert caught.value.kind == kind
    assert ("cannot take images" in str(caught.value)) == (kind == "fatal")
