"""The limit on a reply, against mocks that keep providers' rules."""

import pytest

from evograft.core.chat import Reply
from evograft.models import CutOff, ProviderError, scripted
from tests.reasoning import Reasoner

HELLO = [{"role": "user", "content": "Hello"}]


def reasoner(thinks=0, **settings):
    return Reasoner(thinks, lambda _: "done", **settings)


def limits(model):
    return [bill.limit for bill in model.bills]


def test_the_default_leaves_room_for_the_reasoning_that_openai_advises():
    model = reasoner(25_000)
    assert model("?") == "done" and len(model.bills) == 1


def test_a_cut_off_is_asked_again_and_raises_the_limit_for_later_calls():
    model = reasoner(70_000)
    assert model("?") == model("?") == "done"
    assert limits(model) == [32_768, 65_536, 128_000, 128_000]


@pytest.mark.parametrize("limit", [100, 20_000])
def test_a_limit_that_the_user_set_is_never_raised(limit):
    given, assigned, asked = (
        reasoner(70_000, max_tokens=limit),
        reasoner(70_000),
        reasoner(70_000),
    )
    assigned.max_tokens = limit
    for model in (given, assigned):
        with pytest.raises(CutOff, match=f"{limit:,} tokens"):
            model("?")
    assert asked.chat(HELLO, max_tokens=limit).finish_reason == "length"
    assert limits(given) == limits(assigned) == limits(asked) == [limit]


def test_a_reply_that_never_ends_does_not_make_the_next_one_as_costly():
    model = reasoner(10**9)
    assert model.chat(HELLO).finish_reason == model.chat(HELLO).finish_reason == "length"
    assert limits(model) == [32_768, 65_536, 128_000, 32_768]


def test_a_servers_own_lower_limit_is_not_answered_with_a_higher_one():
    model, sent = reasoner(), []
    model.generate = lambda request: sent.append(1) or Reply("half", "length", model.usage(1, 500))
    assert model("?") == "half" and len(sent) == 1


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens is too large: {n}. This model supports at most 8192 completion tokens, "
        "whereas you provided {n}.",
        "max_tokens: {n} > 8192, which is the maximum allowed number of output tokens for m-1106",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "`max_tokens` must be less than or equal to `8192`",
        "it has a maxOutputTokens value of {n} but the supported range is from 1 (inclusive) to "
        "8193 (exclusive)",
        "The maximum tokens you requested exceeds the model limit of 8,192.",
        "max_completion_tokens must be between 1 and 8192",
        "max_output_tokens is too large",
    ],
)
def test_a_model_with_a_lower_limit_gets_it_and_keeps_it(message):
    model = reasoner(8_000, refuses=lambda n, _: n > 8192 and message.format(n=n))
    assert model("?") == "done"
    refused = len(model.refused)
    assert model("?") == "done"
    assert limits(model) == [8192, 8192] and len(model.refused) == refused <= 2


WINDOWS = [
    "This model's maximum context length is 8192 tokens. However, you requested {total} tokens "
    "({read} in the messages, {n} in the completion).",
    "'max_tokens' or 'max_completion_tokens' is too large: {n}. This model's maximum context "
    "length is 8192 tokens and your request has {read} input tokens ({n} > 8192 - {read}).",
    "This model's maximum context length is 8192 tokens. However, you requested {total} tokens.",
    "This endpoint's maximum context length is 8192 tokens. However, you requested about {total} "
    "tokens ({read} of text input, {n} in the output).",
    "input length and `max_tokens` exceed context limit: {read} + {n} > 8192, decrease input "
    "length or `max_tokens` and try again",
    "`inputs` tokens + `max_new_tokens` must be <= 8192. Given: {read} `inputs` tokens and {n} "
    "`max_new_tokens`",
    "max_tokens={n} cannot be greater than max_model_len=max_total_tokens=8192.",
    "This model's maximum context length is 8192 tokens. However, you requested {n} output tokens "
    "and your prompt contains at least 1 input tokens.",
]


def with_window(message, thinks):
    def refuses(n, read):
        return n + read > 8192 and message.format(n=n, read=read, total=n + read)

    return reasoner(thinks, refuses=refuses)


@pytest.mark.parametrize("message", WINDOWS)
def test_a_limit_shares_a_small_context_window_with_the_prompt(message):
    model = with_window(message, lambda prompt: 7_000 if len(prompt) < 100 else 2_000)
    assert [model(prompt) for prompt in ("?", "word " * 3_000, "?")] == ["done"] * 3
    assert len(model.refused) == 1 and len(model.bills) == 3


@pytest.mark.parametrize("message", WINDOWS)
def test_a_prompt_past_the_window_fails_alone(message):
    model = with_window(message, 7_000)
    with pytest.raises(ProviderError, match="8192") as failure:
        model("word " * 8_000)
    assert failure.value.kind == "request" and len(model.refused) < 8
    assert model("?") == "done"


def test_a_reply_that_fills_the_window_is_not_paid_for_twice():
    model = with_window(WINDOWS[0], 9_000)
    assert model.chat(HELLO).finish_reason == model.chat(HELLO).finish_reason == "length"
    assert len(model.bills) == 2


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        (
            "Request too large for m on tokens per min (TPM): Limit 9000, Requested {n}.",
            "transient",
        ),
        ("Add credits, or fewer max_tokens. You asked for {n}, but can only afford 9000.", "fatal"),
    ],
)
def test_a_limit_that_the_account_cannot_have_is_lowered(message, kind):
    def refuses(n, read):
        return n > 9_000 and ProviderError(message.format(n=n + read), kind)

    assert reasoner(3_000, refuses=refuses)("?") == "done"
    endless = reasoner(10**9, refuses=refuses)
    assert endless.chat(HELLO).finish_reason == "length" and len(endless.bills) <= 4


def test_a_rate_limit_lowers_a_limit_that_no_reply_has_needed():
    model = reasoner(10)
    model("?")
    errors = [ProviderError("Slow down.", rate_limited=True)]
    model.refuses = lambda *_: errors and errors.pop()
    model("?"), model("?")
    assert limits(model)[-1] == 4096


def test_a_users_limit_that_the_server_refuses_stops_everything():
    model = reasoner(max_tokens=9_000, refuses=lambda n, _: f"max_tokens: {n} > 8192")
    with pytest.raises(ProviderError, match="Lower the model's max_tokens") as failure:
        model("?")
    assert failure.value.kind == "fatal" and model.refused == [9_000]


def test_outside_a_run_a_notice_is_logged_once(caplog):
    model = scripted([Reply("a", notices=("It dropped the seed.",))] * 2)
    model("?"), model("?")
    assert caplog.text.count("It dropped the seed.") == 1
