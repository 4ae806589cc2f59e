"""What holds for both APIs: faults, retries, limits and keys."""

import pickle
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from email.utils import formatdate

import pytest

from evograft.core.chat import Request
from evograft.core.errors import InputError, ProviderError
from evograft.models import Retries, claude, model_from_spec, openai_compatible
from evograft.models.hosted import ConcurrencyLimiter
from tests import servers
from tests.servers import ModelServer, Response, error, rate_limit

HELLO = Request(({"role": "user", "content": "Hello"},))
QUICK = Retries(first_wait=0.001, longest_wait=0.01)


@pytest.fixture
def server(server):
    server.answer = str.upper
    return server


@pytest.fixture(params=["openai", "anthropic"])
def make(request, server):
    return lambda **settings: model_from_spec(f"{request.param}:m", **{"retries": QUICK} | settings)


def failure_of(model):
    with pytest.raises(ProviderError) as caught:
        model.send(HELLO)
    return caught.value


def test_each_fault_is_one_attempt_of_the_right_kind(make, server):
    spent = {"error_code": "enforced_spend_limit_reached"}
    cases = [
        (servers.QUOTA, "fatal", False),
        (servers.BAD_KEY, "fatal", False),
        (servers.FORBIDDEN, "fatal", False),
        (error(429, details=spent), "fatal", False),
        (error(400, "You have reached your specified API usage limits."), "fatal", False),
        (error(402), "fatal", False),
        (error(404, code="model_not_found"), "fatal", False),
        (error(400, "Model Not Exist"), "fatal", False),
        (Response(400, [{"error": {"message": "API key not valid."}}]), "fatal", False),
        (Response(200, {"error": {"code": 401}}), "fatal", False),
        (error(400, type="exceed_context_size_error"), "request", False),
        (error(413), "request", False),
        (error(500, headers={"x-should-retry": "false"}), "request", False),
        (error(402, headers={"Retry-After": "1"}), "transient", False),
        (error(429, "Quota exceeded for requests per minute."), "transient", False),
        (error(529), "transient", False),
        (Response(502, b"<html>Bad gateway</html>"), "transient", False),
        (servers.ERROR_IN_200, "transient", True),
        (Response(200, {"choices": [{"error": {"code": 502}}]}), "transient", True),
        (Response(200, {"choices": None, "content": None}), "transient", True),
        (Response(200, b"<html>"), "transient", True),
        (servers.DROP, "transient", True),
        (servers.CUT, "transient", True),
        (Response(200, b" " * (16 * 2**20 + 1)), "request", True),
    ]
    model = make()
    for number, (fault, kind, maybe_billed) in enumerate(cases, start=1):
        server.inject(fault)
        failure = failure_of(model)
        assert (failure.kind, failure.maybe_billed) == (kind, maybe_billed), failure
        assert len(server.requests) == number


@pytest.mark.parametrize("fault", [servers.STALL, servers.DRIP], ids=["stall", "drip"])
def test_the_deadline_covers_the_whole_request(make, server, fault):
    server.inject(fault)
    failure = failure_of(make(timeout=0.2))
    assert (failure.kind, failure.maybe_billed) == ("transient", True)
    assert "`timeout`" in str(failure)


def test_exhausted_quota_stops_at_once_and_is_named(make, server):
    server.inject(servers.QUOTA)
    with pytest.raises(ProviderError, match="add credit"):
        make()("hi")
    assert len(server.requests) == 1


def test_a_dead_server_is_given_up_on_and_was_not_paid():
    with ModelServer() as stopped:
        model = openai_compatible("m", base_url=stopped.url, retries=QUICK)
    with pytest.raises(ProviderError, match=r"connection to 127\.0\.0\.1") as caught:
        model("hi")
    assert not caught.value.maybe_billed


def test_retry_after_is_waited_for(server):
    arrivals = []

    def answer(_):
        arrivals.append(time.monotonic())
        return rate_limit(0.3) if len(arrivals) == 1 else "ok"

    server.answer = answer
    assert openai_compatible("m", retries=Retries(first_wait=0))("hi") == "ok"
    assert arrivals[1] - arrivals[0] >= 0.3


def test_every_way_of_asking_for_a_wait_is_read(server):
    server.inject(
        error(429, headers={"retry-after-ms": "1500", "Retry-After": "9"}),
        error(429, details=[{"retryDelay": "7s"}]),
        error(429, headers={"Retry-After": "soon"}),
        error(503, headers={"Retry-After": formatdate(time.time() + 3600, usegmt=True)}),
    )
    model = openai_compatible("m")
    waits = [failure_of(model).retry_after for _ in range(4)]
    assert waits == [1.5, 7, None, pytest.approx(3600, abs=120)]


def test_no_request_is_lost_when_a_fifth_of_them_fail(make, server):
    server.fault_rate = 0.2
    prompts = [f"task {n}" for n in range(96)]
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(make(), prompts)) == [prompt.upper() for prompt in prompts]
    assert len(server.requests) > server.answered == 96


def test_nothing_is_held_back_before_a_rate_limit(server):
    together = threading.Barrier(32, timeout=20)
    server.answer = lambda _: str(together.wait())
    server.inject(*[servers.SERVER_ERROR] * 5)
    with ThreadPoolExecutor(32) as pool:
        assert len(set(pool.map(openai_compatible("m", retries=QUICK), ["hi"] * 32))) == 32


def test_a_burst_of_rate_limits_cuts_the_cap_once_and_successes_restore_it():
    throttle = ConcurrencyLimiter()
    with suppress(ProviderError), ExitStack() as burst:
        for _ in range(8):
            burst.enter_context(throttle.slot())
        raise ProviderError("slow down", rate_limited=True)
    assert throttle._cap == 6
    for _ in range(15):
        with throttle.slot():
            pass
    assert 8 <= throttle._cap < 9


def test_after_a_rate_limit_requests_wait_their_turn(server):
    model, together = openai_compatible("m"), threading.Barrier(2, timeout=0.2)

    def answer(_):
        with suppress(threading.BrokenBarrierError):
            return f"met as {together.wait()}"
        return "alone"

    server.answer = answer
    server.inject(rate_limit())
    assert failure_of(model).rate_limited
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(model, "ab")) == ["alone", "alone"]


def test_a_refused_temperature_is_dropped_and_stays_dropped(make, server):
    server.inject(error(400, "Only the default is supported.", param="temperature"))
    model = make(temperature=0.0, extra_body={"top_p": 0.5})
    assert (model("a"), model("b")) == ("A", "B")
    assert [each.body.get("temperature") for each in server.requests] == [0.0, None, None]
    assert server.requests[-1].body["top_p"] == 0.5


def test_usage_is_the_servers_and_within_the_worst_case(make, server):
    model, request = make(max_tokens=7), Request(({"role": "user", "content": "ж" * 2000},))
    usage, worst = model.send(request).usage, model.worst_case(request)
    assert usage.tokens == server.tokens
    assert worst.input_tokens > 4000
    assert worst.output_tokens == usage.output_tokens == 7
    assert worst.cost is usage.cost is None


def test_half_a_surrogate_pair_breaks_neither_request_nor_reply(make, server):
    server.answer = lambda prompt: prompt + "\ud83d"
    assert make()("a\udc80") == "a??"


def test_keys_stay_out_of_errors_and_reprs(make, server):
    key, gateway_key = "sk-a-key-of-real-length", "a-gateway-key-as-well"
    model = make(api_key=f"{key}\n", headers={"api-key": gateway_key})
    server.inject(error(401, f"{key} and {gateway_key} are wrong"))
    shown = "".join(traceback.format_exception(failure_of(model))) + repr(model) + repr(vars(model))
    assert "_API_KEY" in shown
    assert key not in shown
    assert gateway_key not in shown
    assert server.requests[0].headers["authorization"] == f"Bearer {key}"


def test_a_used_model_pickles_as_its_settings(make):
    model = make(max_tokens=1)
    assert model("abcdef") == pickle.loads(pickle.dumps(model))("abcdef") == "ABCD"


def test_a_base_url_may_be_pasted_with_its_route_and_query(server):
    assert openai_compatible("m", base_url=f"{server.url}/chat/completions?v=1")("a") == "A"
    assert server.requests[0].path == "/v1/chat/completions?v=1"
    assert claude("m", base_url=f"{server.url}/")("a") == "A"


def test_a_missing_key_is_named_before_any_call(server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert openai_compatible("m")("needs none") == "NEEDS NONE"
    with pytest.raises(InputError, match="ANTHROPIC_API_KEY"):
        claude("m")
    monkeypatch.delenv("OPENAI_BASE_URL")
    with pytest.raises(InputError, match="OPENAI_API_KEY"):
        openai_compatible("m")


@pytest.mark.parametrize(
    "setting",
    [
        {"base_url": "localhost:8000"},
        {"api_key": "“quoted”"},
        {"timeout": 0},
        {"retries": 3},
        {"extra_body": {"n": 5}},
    ],
)
def test_a_bad_setting_is_named(server, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        openai_compatible("m", **setting)
