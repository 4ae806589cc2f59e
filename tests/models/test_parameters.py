"""Optional fields, errors and bills, against mocks that keep each provider's rules."""

import json

import pytest

from evograft import RunStopped, SingleSlot, Task, evolve
from evograft.core.chat import Reply, Request
from evograft.core.errors import InputError, ProviderError
from evograft.core.retries import classify_failure
from evograft.models import HostedModel, Price, Retries, model_from_spec, openai_compatible
from tests.servers import Response, error

HELLO = ({"role": "user", "content": "Hello"},)
ONCE = Retries(attempts=1)
SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
CLOSED = SCHEMA | {"additionalProperties": False}
TO_RESPONSES = error(404, "This model is only supported in v1/responses.")
FLAGGED = error(403, "m requires moderation.", metadata={"reasons": ["x"], "flagged_input": "x"})
DAILY = [
    error(429, "Rate limit exceeded: free-models-per-day."),
    error(429, "Rate limit reached on tokens per day (TPD).", {"Retry-After": "20"}),
    error(429, "Quota exceeded.", details=[{"quotaId": "RequestsPerDayPerProject-FreeTier"}]),
    error(429, "Rate limit is exceeded.", {"Retry-After": "86400"}),
]


@pytest.fixture
def server(server):
    server.answer = lambda _: "ok"
    return server


def refuse(server, **refusals):
    """Answer with a field's refusal whenever a request holds that field, at any depth."""

    def answer(_):
        sent = json.dumps(server.requests[-1].body)
        return next((each for name, each in refusals.items() if f'"{name}":' in sent), "ok")

    server.answer = answer


def marked(*pieces):
    return [{"type": "text", "text": each, "cache": True} for each in pieces]


@pytest.mark.parametrize(
    ("field", "refusal"),
    [
        ("top_p", error(400, "Unsupported parameter: 'top_p'.", param="top_p")),
        ("temperature", error(400, "`temperature` and `top_p` cannot both be specified.")),
        ("seed", Response(400, [{"error": {"message": 'Unknown name "seed": no such field.'}}])),
        ("seed", error(400, "Provider returned error", metadata={"raw": "Bad seed."})),
        ("seed", error(400, "Request contains an invalid argument.")),
        ("reasoning_effort", error(400, '"m" does not support thinking')),
        ("presence_penalty", error(400, "Model does not support parameter presencePenalty.")),
        ("response_format", error(400, "This response_format type is unavailable now")),
    ],
)
def test_a_refused_field_is_dropped_once_and_said(server, field, refusal):
    refuse(server, **{field: refusal})
    extra = {"top_p": 0.9, "seed": 1, "presence_penalty": 0.1}
    settings = {"temperature": 0.5, "reasoning_effort": "low", "response_format": "json"}
    model = openai_compatible("m", retries=ONCE, extra_body=extra, **settings)
    (notice,) = model.chat(HELLO).notices
    assert f"refused {field}" in notice
    server.requests.clear()
    model("Hello")
    (request,) = server.requests
    assert {*extra, *settings, "stream"} - request.body.keys() == {field}


def test_more_fields_may_be_refused_than_there_are_attempts(server):
    names = "temperature", "top_p", "seed"
    refuse(server, **{name: error(400, "Not supported.", param=name) for name in names})
    model = openai_compatible("m", retries=ONCE, temperature=1, extra_body={"top_p": 1, "seed": 1})
    assert len(model.chat(HELLO).notices) == 3
    assert len(server.requests) == 4


def test_a_field_that_an_error_only_quotes_is_kept(server):
    server.answer = lambda prompt: error(400, f"Too long: {prompt}") if "seed" in prompt else "ok"
    model = openai_compatible("m", extra_body={"seed": 1})
    with pytest.raises(ProviderError) as caught:
        model("Plant the seed.")
    assert caught.value.kind == "request"
    assert model.chat(HELLO).notices == ()
    assert server.requests[-1].body["seed"] == 1


@pytest.mark.parametrize(
    "wording",
    [
        "Invalid prompt: it was flagged as potentially violating our usage policy. See reasoning.",
        "Could not read the prompt. Advice: https://docs.invalid/guides/reasoning#prompts",
    ],
)
def test_a_refusal_of_one_prompt_drops_no_setting(server, wording):
    server.inject(error(400, wording))
    model = openai_compatible("m", reasoning_effort="high")
    with pytest.raises(ProviderError) as caught:
        model("Hello")
    assert caught.value.kind == "request"
    assert model.chat(HELLO).notices == ()
    assert server.requests[-1].body["reasoning_effort"] == "high"


@pytest.mark.parametrize("maker", ["OPENAI", "ANTHROPIC"])
def test_the_environments_headers_go_only_to_its_own_account(server, monkeypatch, maker):
    monkeypatch.setenv(
        f"{maker}_CUSTOM_HEADERS", "Authorization: Bearer gateway-1\nX-Gw: gateway-2"
    )
    monkeypatch.setenv("OPENAI_ORG_ID", "gateway-3")
    spec, own = f"{maker.lower()}:m", {"api_key": "own-key-0000"}
    model_from_spec(spec, **own)("Hello")
    model_from_spec(spec, base_url=server.url.replace("127.0.0.1", "localhost"), **own)("Hello")
    usual, other = (str(each.headers) for each in server.requests)
    assert "gateway-2" in usual
    assert "own-key-0000" in other
    assert "gateway" not in other


def test_a_field_that_protects_the_users_data_is_never_dropped(server):
    refuse(server, provider=error(400, "Unknown parameter: 'provider'."))
    with pytest.raises(ProviderError) as caught:
        openai_compatible("m", extra_body={"provider": {"data_collection": "deny"}})("Hello")
    assert caught.value.kind == "fatal"
    assert all("provider" in each.body for each in server.requests)


def test_effort_and_schema_are_spelt_as_each_api_wants(server):
    settings = {"reasoning_effort": "high", "response_format": CLOSED}
    server.inject(TO_RESPONSES)
    model_from_spec("openai:m", **settings)("Hello")
    model_from_spec("anthropic:m", **settings | {"response_format": SCHEMA})("Hello")
    chat, responses, messages = (each.body for each in server.requests)
    named = {"name": "reply", "schema": CLOSED, "strict": True}
    assert chat["reasoning_effort"] == responses["reasoning"]["effort"] == "high"
    assert chat["response_format"] == {"type": "json_schema", "json_schema": named}
    assert responses["text"] == {"format": {"type": "json_schema", **named}}
    wanted = {"type": "json_schema", "schema": CLOSED}
    assert messages["output_config"] == {"effort": "high", "format": wanted}
    assert messages["thinking"] == {"type": "adaptive"}
    assert {each.prompt for each in server.requests} == {"Hello"}


def test_an_open_schema_is_not_strict(server):
    openai_compatible("m", response_format=SCHEMA)("Hello")
    assert server.requests[0].body["response_format"]["json_schema"]["strict"] is False


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_json_mode_is_asked_for_in_words_too(server, provider):
    refusal = error(400, "'messages' must contain the word 'json' to use 'response_format'.")
    server.answer = lambda prompt: "{}" if "json" in prompt.lower() else refusal
    reply = model_from_spec(f"{provider}:m", response_format="json").chat(HELLO)
    assert (reply.text, reply.notices, len(server.requests)) == ("{}", (), 1)


@pytest.mark.parametrize(("field", "kept"), [("format", "effort"), ("effort", "format")])
def test_claude_may_refuse_one_half_of_its_output_config(server, field, kept):
    refuse(server, **{field: error(400, f"output_config.{field}: not available for this model")})
    model = model_from_spec("anthropic:m", reasoning_effort="low", response_format=SCHEMA)
    assert len(model.chat(HELLO).notices) == 1
    assert [*server.requests[-1].body["output_config"]] == [kept]
    assert ('"integer"' in server.requests[-1].prompt) == (field == "format")


@pytest.mark.parametrize(
    "setting",
    [
        {"reasoning_effort": 3},
        {"response_format": "xml"},
        {"response_format": {"type": "json_schema"}},
    ],
)
def test_a_bad_setting_is_named(server, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        openai_compatible("m", **setting)


@pytest.mark.parametrize(
    ("spec", "faults", "mark"),
    [
        ("anthropic:m", [], "cache_control"),
        ("openai:anthropic/claude-sonnet-5-6", [], "cache_control"),
        ("openai:gpt-5.6-sol", [], "prompt_cache_breakpoint"),
        ("openai:gpt-6.1-terra", [TO_RESPONSES], "prompt_cache_breakpoint"),
    ],
)
def test_the_last_four_marks_are_sent_until_they_are_refused(server, spec, faults, mark):
    chat = [
        {"role": "system", "content": marked(*"abc")},
        {"role": "user", "content": marked(*"de")},
    ]
    server.inject(*faults)
    (model := model_from_spec(spec)).chat(chat)
    sent = json.dumps((first := server.requests[-1]).body)
    assert (sent.count(mark), '"cache"' in sent) == (4, False)
    assert mark not in sent.partition('"text": "b"')[0] or "anthropic:" in spec
    assert ('"prompt_cache_options": {"mode": "explicit"}' in sent) == ("gpt" in spec)
    refuse(server, **{mark: error(400, f"Unknown parameter: 'messages[0].content[0].{mark}'.")})
    assert "refused cache marks" in model.chat(chat).notices[0]
    assert "cache" not in json.dumps(server.requests[-1].body)
    assert server.requests[-1].prompt == first.prompt == "abc\n\nde"


def test_a_callers_own_breakpoint_reaches_both_of_openais_apis(server):
    own = {"prompt_cache_breakpoint": {"mode": "explicit", "ttl": "30m"}}
    server.inject(TO_RESPONSES)
    chat = [{"role": "user", "content": [{"type": "text", "text": "a", **own}]}]
    openai_compatible("gpt-6.1-terra").chat(chat)
    assert [json.dumps(own)[1:-1] in json.dumps(each.body) for each in server.requests] == [
        True
    ] * 2


def test_marks_are_rejoined_for_a_model_that_takes_none(server):
    class Echo(HostedModel):
        def generate(self, request):
            return Reply(request.messages[0]["content"])

    chat = [{"role": "user", "content": [*marked("a\n"), {"type": "text", "text": "b"}]}]
    openai_compatible("gpt-4o").chat(chat)
    openai_compatible("gpt-6.1-terra", cache=False).chat(chat)
    assert [each.body["messages"][0]["content"] for each in server.requests] == ["a\nb"] * 2
    assert Echo("m").chat(chat).text == "a\nb"


def answered(server, usage=(), **fields):
    choice = {"message": {"content": "ok"}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 1_000, "completion_tokens": 100, **dict(usage)}
    server.inject(Response(200, {"choices": [choice], "usage": usage, **fields}, streams=True))


@pytest.mark.parametrize(
    ("reported", "cost"),
    [
        ({"cost": 0.25}, 0.25),
        ({"cost": {"total_cost": 0.25}}, 0.25),
        ({"cost": 0.05, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}}, 1.05),
        *(({"cost": each}, 0.0011) for each in (0, -1, "much", None)),
    ],
)
def test_a_gateways_own_bill_is_used(server, reported, cost):
    answered(server, reported)
    usage = openai_compatible("m", price=Price(1, 1)).chat(HELLO).usage
    assert usage.cost == pytest.approx(cost)


def test_a_price_of_two_numbers_keeps_the_listed_discount_for_cached_tokens(server):
    def cost(name, price):
        answered(server, {"prompt_tokens_details": {"cached_tokens": 1_000}})
        return openai_compatible(name, price=price).chat(HELLO).usage.cost

    assert cost("gpt-6.1-terra", Price(10, 0)) <= 0.001
    assert cost("gpt-6.1-terra", Price(10, 0, cache_read=5)) == pytest.approx(0.005)
    assert cost("unlisted", Price(10, 0)) == pytest.approx(0.01)


def test_the_service_tier_that_served_a_reply_prices_it(server):
    usual = openai_compatible("gpt-6.1-terra")
    fast = openai_compatible("gpt-6.1-terra", extra_body={"service_tier": "priority"})
    for tier, factor in {"priority": 2, "default": 1, "flex": 0.5}.items():
        answered(server, service_tier=tier)
        assert fast.chat(HELLO).usage.cost == pytest.approx(factor * usual.cost(1_000, 100))
    worst = fast.worst_case(Request(HELLO))
    assert worst.cost >= 2 * usual.cost(worst.input_tokens, worst.output_tokens)


@pytest.mark.parametrize(
    ("fault", "kind", "said"),
    [
        (FLAGGED, "request", "moderation"),
        *((each, "fatal", "daily quota") for each in DAILY),
        (error(410), "fatal", "model's name"),
        (error(400, "The model `m` has been decommissioned."), "fatal", "model's name"),
    ],
)
def test_a_failure_that_no_retry_fixes_is_sent_once(server, fault, kind, said):
    server.answer = lambda _: fault
    with pytest.raises(ProviderError, match=said) as caught:
        openai_compatible("m")("Hello")
    assert (caught.value.kind, len(server.requests)) == (kind, 1)


@pytest.mark.parametrize(("fault", "kind"), [(FLAGGED, "request"), (DAILY[0], "fatal")])
def test_a_users_own_client_is_judged_alike(server, fault, kind):
    import openai

    server.inject(fault)
    with pytest.raises(openai.APIStatusError) as caught:
        openai.OpenAI(max_retries=0).chat.completions.create(model="m", messages=HELLO)
    assert classify_failure(caught.value) == kind


@pytest.mark.thorough
def test_a_run_outlives_a_flagged_task_and_resumes_after_a_daily_quota(server, tmp_path):
    refusal = error(400, "Unsupported parameter: 'top_p'.", param="top_p")

    def answer(prompt):
        if "top_p" in server.requests[-1].body:
            return refusal
        return FLAGGED if prompt.endswith("0") else "right" if "fixed" in prompt else "wrong"

    def run():
        model = openai_compatible("m", extra_body={"top_p": 0.9})
        return evolve(
            [Task(f"task {number}") for number in range(60)],
            lambda task, output: float(output == "right"),
            run=lambda prompt, task: model(f"{prompt} {task.prompt}"),
            propose=lambda *_: "fixed",
            strategy=SingleSlot("broken"),
            n_workers=1,
            max_concurrency=1,
            max_calls=200,
            run_dir=tmp_path / "run",
        )

    server.answer = lambda prompt: DAILY[0] if server.answered >= 5 else answer(prompt)
    with pytest.raises(RunStopped, match="daily quota"):
        run()
    server.answer = answer
    result = run()
    assert result.rendered == "fixed"
    assert result.usage.failed
    assert sum("refused top_p" in note for note in result.notes) == 1
