import asyncio
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from evograft.core.chat import Reply, Request
from evograft.core.errors import CutOff, InputError, ProviderError
from evograft.core.metering import current_meter
from evograft.models import Price, Retries, local_model, model_from_spec, scripted

HELLO = ({"role": "user", "content": "Hello"},)


@pytest.fixture
def retries_metered():
    seen = []

    class Meter:
        def send(self, endpoint, request, *, retry):
            seen.append(retry)
            if len(seen) > 3:
                raise OverflowError("over budget")
            return endpoint.send(request)

    token = current_meter.set(Meter())
    yield seen
    current_meter.reset(token)


def test_a_script_is_a_string_a_list_or_a_function():
    assert scripted("yes")("?") == "yes"
    assert scripted(str.upper)("abc") == "ABC"
    model = scripted(["one", KeyError("two")])
    assert model("Hello") == "one"
    with pytest.raises(KeyError):
        model("again")
    with pytest.raises(ProviderError, match="ran out after 2 requests"):
        model("again")
    assert model.requests[0].messages == HELLO


def test_threads_each_get_a_line_of_their_own():
    lines = [f"{n:03}" for n in range(200)]
    with ThreadPoolExecutor(16) as pool:
        assert sorted(pool.map(scripted(lines), lines)) == lines


def test_scripted_usage_is_priced_and_within_the_worst_case():
    model = scripted(lambda _: "x" * 100, max_tokens=5, price=Price(input=1e6, output=2e6))
    reply = model.chat(HELLO)
    assert (reply.finish_reason, reply.usage.tokens, reply.usage.cost) == ("length", 7, 12)
    assert model.worst_case(Request(HELLO)) == reply.usage
    assert scripted("free").chat(HELLO).usage.cost == 0


@pytest.mark.parametrize(
    ("written", "answer"),
    [("<think>maybe 7</think>9", "9"), ("maybe 7</think>9", "9"), ("<think>maybe 7", "")],
)
def test_reasoning_is_kept_apart(written, answer):
    reply = scripted(written).chat(HELLO)
    assert (reply.text, reply.reasoning) == (answer, "maybe 7")


def test_only_a_cut_off_with_no_answer_raises():
    assert scripted([Reply("half an ans", "length")])("?") == "half an ans"
    with pytest.raises(CutOff, match="max_tokens"):
        scripted([Reply("<think>hmm", "length")])("?")


def test_only_transient_failures_are_retried():
    assert scripted([ProviderError("busy", retry_after=3600), "ok"])("?") == "ok"
    for kind in ("request", "fatal"):
        with pytest.raises(ProviderError, match="no"):
            scripted([ProviderError("no", kind), "ok"])("?")


def test_every_attempt_goes_through_the_meter_and_its_errors_come_out(retries_metered):
    model = scripted([ProviderError("busy"), "one", "two", "never"])
    assert model("?") == "one"
    assert asyncio.run(model.acall("?")) == "two"
    with pytest.raises(OverflowError):
        model("?")
    assert retries_metered == [False, True, False, False]


def test_default_waits_outlast_a_rate_limit_but_not_a_dead_server():
    policy = Retries()

    def total(error):
        return sum(policy.wait_after(n, error) for n in range(1, policy.attempts))

    assert total(ProviderError("dead")) < 60 < total(ProviderError("slow down", rate_limited=True))
    assert policy.wait_after(1, ProviderError("come back tomorrow", retry_after=86_400)) == 60


def test_a_scripted_model_pickles():
    assert pickle.loads(pickle.dumps(scripted("yes")))("?") == "yes"


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda: scripted("a")(list(HELLO)), "model.chat"),
        (lambda: scripted("a").chat("Hello"), r"model\(prompt\)"),
        (lambda: scripted("a").chat(HELLO, max_tokens=0), "max_tokens"),
        (lambda: scripted("a").chat(HELLO, temperature=float("nan")), "temperature"),
        (lambda: scripted("a").chat([{"role": "user", "content": [{"type": "image"}]}]), "text"),
        (lambda: scripted(lambda _: None)("?"), "must be text"),
        (lambda: scripted("a", price=(1, 2)), r"Price\(input"),
        (lambda: Price(-1, 2), "per million"),
        (lambda: Retries(attempts=0), "at least one"),
        (lambda: model_from_spec("gpt-4o"), "openai:NAME"),
        (lambda: model_from_spec("local:"), "local:HUB_ID_OR_FOLDER"),
        (lambda: model_from_spec("openai:m", max_token=5), "Did you mean 'max_tokens'"),
        (lambda: local_model("./no/such/folder"), "config.json"),
    ],
)
def test_mistakes_name_their_remedy(mistake, remedy):
    with pytest.raises(InputError, match=remedy):
        mistake()


def test_without_third_party_packages_scripts_work_and_the_rest_name_what_is_missing():
    program = """
from evograft.models import model_from_spec, scripted
print(scripted("works")("?"))
for spec in ("local:m", "anthropic:m", "openai:m"):
    try:
        model_from_spec(spec)
    except ValueError as error:
        print(error)
"""
    source = sys.modules["evograft"].__path__[0] + "/.."
    printed = subprocess.check_output([sys.executable, "-SE", "-c", program], cwd=source, text=True)
    for expected in ("works", '".[local]"', '".[anthropic]"', "pip install openai"):
        assert expected in printed
