"""The manual's provider, installed as another package would install it."""

import json
import pickle
import sys
import traceback
import urllib.request
from pathlib import Path

import pytest

from evograft import InputError
from evograft.models import (
    HostedModel,
    Price,
    ProviderError,
    Reply,
    Request,
    Retries,
    model_from_spec,
)
from tests import servers, toy
from tests.docs.pages import read_python
from tests.servers import ModelServer, Response, error, rate_limit
from tests.training.classroom import as_file

SOURCE = read_python("docs/extending/providers.md")[0]
KEY = "acme-7f3a9c1e5b2d8046"
HELLO = Request(({"role": "user", "content": "Hello"},))


class AcmeServer(ModelServer):
    def respond(self, request):
        body = {"messages": request.body["messages"], "max_tokens": request.body["limit"]}
        response = super().respond(servers.Received("/v1/messages", request.headers, body))
        if "stop_reason" not in str(response):  # an injected fault
            return response
        answer, usage = response.body, response.body["usage"]
        return Response(
            200,
            {
                "text": answer["content"][0]["text"],
                "truncated": answer["stop_reason"] == "max_tokens",
                "tokens_in": usage["input_tokens"],
                "tokens_out": usage["output_tokens"],
            },
        )


@pytest.fixture
def install(tmp_path, monkeypatch):
    def as_pip_would(source=SOURCE, name="acme"):
        (info := Path("site/acme-1.0.dist-info")).mkdir(parents=True)
        (info / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[evograft.providers]\n{name} = acme:AcmeModel\n")
        Path("site/acme.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "site")

    yield as_pip_would
    sys.modules.pop("acme", None)


@pytest.fixture
def acme(install, monkeypatch):
    install()
    with AcmeServer(str.upper) as server:
        monkeypatch.setenv("ACME_BASE_URL", server.anthropic_url)
        monkeypatch.setenv("ACME_API_KEY", KEY)
        yield server


def send_and_fail(model):
    with pytest.raises(ProviderError) as caught:
        model.send(HELLO)
    return caught.value


@pytest.mark.thorough
def test_the_command_line_estimates_meters_caps_retries_and_resumes_it(acme, cli):
    acme.answer = toy.answer
    line = f"evolve {as_file(toy.tasks())} --score exact --model acme:large --reply-tokens 50"
    usual = *line.split(), "--max-calls", 150, "--lockstep", "--json"
    assert "price" in cli(*usual, "--max-cost", 1, status=2).err
    usual = *usual, "--price", "2,2"
    assert json.loads(cli(*usual, "--dry-run").out)["estimate"]["total"]["cost"] > 0
    assert not acme.requests

    whole = json.loads(cli(*usual).out)
    assert whole["verdict"] == "improved"
    assert (whole["usage"]["calls"], whole["usage"]["tokens"]) == (acme.answered, acme.tokens)
    assert whole["usage"]["cost"] == pytest.approx(acme.tokens * 2e-6)

    paid = acme.answered
    acme.inject(rate_limit(), *[None] * 40, error(401, f"{KEY} is wrong."))
    assert KEY not in cli(*usual, "--run-dir", "run", status=1).err
    assert json.loads(cli("resume", "run", "--json").out)["rendered"] == whole["rendered"]
    assert 40 < acme.answered - paid <= 150
    assert not any(KEY.encode() in f.read_bytes() for f in Path("run").rglob("*") if f.is_file())

    before = acme.tokens
    capped = json.loads(cli(*line.split(), "--price", "2,2", "--max-cost", 0.03, "--json").out)
    assert capped["usage"]["cost"] == pytest.approx((acme.tokens - before) * 2e-6)
    assert 0 < capped["usage"]["cost"] <= 0.03


def test_its_replies_are_limited_priced_cleaned_and_within_the_worst_case(acme):
    model = pickle.loads(pickle.dumps(model_from_spec("acme:m", max_tokens=6, price=Price(1, 2))))
    acme.answer = lambda _: "<think>hm</think>" + "x" * 100
    reply, worst = model.send(HELLO), model.worst_case(HELLO)
    assert (reply.text, reply.reasoning, reply.finish_reason) == ("x" * 7, "hm", "length")
    assert reply.usage.cost == model.cost(2, 6) < worst.cost
    assert reply.usage.tokens == acme.tokens < worst.tokens
    assert model_from_spec("acme:gpt-4o").cost(1000, 1000) > 0


class UrllibModel(HostedModel):
    def generate(self, request):
        body = json.dumps({"messages": request.messages, "limit": request.max_tokens}).encode()
        with urllib.request.urlopen(self.name, body) as response:
            return Reply(json.load(response)["text"])


@pytest.mark.parametrize("client", ["httpx", "urllib"])
def test_its_clients_errors_are_classified_as_ours_are(acme, client):
    model = model_from_spec("acme:m") if client == "httpx" else UrllibModel(acme.url)
    for fault, kind, maybe_billed, text in [
        (servers.QUOTA, "fatal", False, "add credit"),
        (error(401, f"{KEY} is wrong."), "fatal", False, "key was refused"),
        (error(400, "Too long."), "request", False, "400: Too long."),
        (error(501), "request", False, "501"),
        (error(503), "transient", False, "503"),
        (error(504), "transient", True, "504"),
        (servers.DROP, "transient", True, "connection"),
        (servers.CUT, "transient", True, "connection"),
        (Response(200, b"<html>"), "transient", True, "connection"),
        (Response(200, {}), "fatal", True, "KeyError: 'text' ("),
    ]:
        acme.inject(fault)
        failure = send_and_fail(model)
        assert (failure.kind, failure.maybe_billed) == (kind, maybe_billed), failure
        assert text in str(failure)
        assert KEY not in "".join(traceback.format_exception(failure))
    acme.inject(rate_limit(7))
    failure = send_and_fail(model)
    assert (failure.rate_limited, failure.retry_after) == (True, 7)


def test_a_refused_connection_is_free_and_a_slow_reply_is_cut_off(acme):
    with ModelServer() as stopped:
        models = UrllibModel(stopped.url), model_from_spec("acme:m", base_url=stopped.url)
    assert [(f.kind, f.maybe_billed) for f in map(send_and_fail, models)] == [
        ("transient", False)
    ] * 2
    acme.inject(servers.DRIP)
    assert "`timeout`" in str(send_and_fail(model_from_spec("acme:m", timeout=0.2)))
    acme.inject(servers.SERVER_ERROR)
    assert model_from_spec("acme:m", retries=Retries(longest_wait=0))("a") == "A"


def test_what_it_did_not_declare_or_cannot_return_is_refused():
    class Careless(HostedModel):
        def generate(self, request):
            return "text"

    assert "Careless.generate returned 'text'" in str(send_and_fail(Careless("m")))
    with pytest.raises(ProviderError, match="cannot be given tools"):
        Careless("m").chat(HELLO.messages, tools=[{"type": "function"}])
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(InputError, match="cannot take images"):
        Careless("m").chat([{"role": "user", "content": [image]}])


@pytest.mark.parametrize(
    ("source", "spec", "said"),
    [
        ("import absent", "acme:m", "package acme, cannot be loaded.*No module named 'absent'"),
        ("AcmeModel = 3", "acme:m", "package acme, is 3.*subclass of HostedModel"),
        ("AcmeModel = lambda: 3", "acme:m", "package acme, is.*takes a model's name"),
        ("AcmeModel = lambda name: name", "acme:m", "package acme, returned 'm'"),
        ("AcmeModel = lambda name: {}['URL']", "acme:m", r"KeyError: 'URL' \(acme.py, line 1"),
        (SOURCE, "acme:m", "^No API key was found. Set ACME_API_KEY"),
        (SOURCE, "acme", "Write acme:NAME"),
        (SOURCE, "acne:m", "Did you mean 'acme'.*install the package"),
    ],
    ids=range(8),
)
def test_a_broken_or_unknown_provider_is_named_with_the_fix(install, source, spec, said):
    install(source)
    with pytest.raises(InputError, match=said):
        model_from_spec(spec)


def test_a_package_cannot_take_a_built_in_name(install, server):
    install("1 / 0", name="openai")
    assert model_from_spec("openai:m").name == "m"
