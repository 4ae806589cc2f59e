"""The short specs, against loopback servers that check each service's route and credentials."""

import json
import pickle
import socket
import struct
import sys
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote
from zlib import crc32

import pytest

from evograft import InputError
from evograft.models import Price, ProviderError, Retries, model_from_spec

KEY = "key-of-this-service-0000"
USAGE = {
    "prompt_tokens": 1000,
    "completion_tokens": 100,
    "input_tokens": 1000,
    "output_tokens": 100,
}
ANSWER = {
    "choices": [{"message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}],
    "content": [{"type": "text", "text": "ok"}],
    "stop_reason": "end_turn",
    "usage": USAGE,
}
EVENTS = [
    {"type": "message_start", "message": {"content": [], "usage": USAGE}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "ok"}},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": USAGE},
    {"type": "message_stop"},
]
CLAUDE = "claude-sonnet-5-6"


def aws_frame(event):
    """Encode an event as Bedrock's binary stream does."""
    fields = {b":event-type": b"chunk", b":message-type": b"event"}
    head = b"".join(
        struct.pack(f">B{len(k)}sBH", len(k), k, 7, len(v)) + v for k, v in fields.items()
    )
    payload = json.dumps({"bytes": b64encode(json.dumps(event).encode()).decode()}).encode()
    lengths = struct.pack(">II", 16 + len(head) + len(payload), len(head))
    frame = lengths + struct.pack(">I", crc32(lengths)) + head + payload
    return frame + struct.pack(">I", crc32(frame))


@pytest.fixture(autouse=True)
def with_the_secrets_of_other_providers(monkeypatch):
    for maker in ("OPENAI", "ANTHROPIC"):
        for name in ("API_KEY", "ADMIN_KEY", "AUTH_TOKEN", "ORG_ID", "PROJECT_ID"):
            monkeypatch.setenv(f"{maker}_{name}", "foreign-0000-0000")
        headers = "Authorization: Bearer foreign-1111\nX-Gateway-Key: foreign-2222"
        monkeypatch.setenv(f"{maker}_CUSTOM_HEADERS", headers)
        monkeypatch.setenv(f"{maker}_BASE_URL", "not an address")


@pytest.fixture(autouse=True)
def with_loopback_only(monkeypatch):
    resolve, refused = socket.getaddrinfo, []

    def guarded(host, *rest, **named):
        if host != "127.0.0.1":
            refused.append(host)
            raise socket.gaierror(f"{host} is not loopback")
        return resolve(host, *rest, **named)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not refused


@pytest.fixture
def service():
    """Answers 404 off `route`, and 401 unless a header starts as `credential` says."""
    state = SimpleNamespace(seen=[], tokens=[], credential=("Authorization", f"Bearer {KEY}"))

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_POST(self):
            sent, (name, start) = (
                self.rfile.read(int(self.headers["Content-Length"])),
                state.credential,
            )
            if self.path == "/token":
                status, body = state.tokens.pop(0)
            elif unquote(self.path) != state.route:
                status, body = 404, {"message": f"No route {self.path}"}
            elif not self.headers.get(name, "").startswith(start):
                status, body = 401, {"message": "Wrong credentials"}
            else:
                status, body = 200, ANSWER
                state.seen.append(SimpleNamespace(headers=self.headers, body=json.loads(sent)))
            kind, data = "application/json", json.dumps(body).encode()
            if status == 200 and self.path.endswith("invoke-with-response-stream"):
                kind, data = "application/vnd.amazon.eventstream", b"".join(map(aws_frame, EVENTS))
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(data)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.005,), daemon=True).start()
        state.url = f"http://127.0.0.1:{http.server_port}"
        yield state
        http.shutdown()
    assert not [each.headers.items() for each in state.seen if "foreign" in str(each.headers)]


def ask(spec, **settings):
    model = model_from_spec(spec, retries=Retries(attempts=1), **settings)
    reply = pickle.loads(pickle.dumps(model)).chat([{"role": "user", "content": "Hello"}])
    assert reply.text == "ok"
    return reply.usage.cost


def list_price(provider, model):
    from genai_prices import Usage, calc_price

    usage = Usage(input_tokens=1000, output_tokens=100)
    return pytest.approx(float(calc_price(usage, model, provider_id=provider).total_price))


@pytest.mark.parametrize(
    ("spec", "variable", "seller"),
    [
        ("gemini:gemini-3.8-flash", "GEMINI_API_KEY", "google"),
        ("gemini:gemini-3.8-flash", "GOOGLE_API_KEY", "google"),
        ("openrouter:openai/gpt-6.1-terra", "OPENROUTER_API_KEY", "openrouter"),
    ],
)
def test_a_service_has_its_own_key_address_and_price(service, monkeypatch, spec, variable, seller):
    provider, _, name = spec.partition(":")
    with pytest.raises(InputError, match=f"{provider.upper()}_API_KEY"):
        model_from_spec(spec)
    monkeypatch.setenv(variable, KEY)
    monkeypatch.setenv(f"{provider.upper()}_BASE_URL", f"{service.url}/v1")
    service.route = "/v1/chat/completions"
    assert ask(spec, headers={"x-gateway-key": "mine"}) == list_price(seller, name)
    assert service.seen[0].headers["X-Gateway-Key"] == "mine"
    assert ask(spec, price=Price(1, 10)) == pytest.approx(0.002)
    service.credential = "Authorization", "Bearer another"
    with pytest.raises(ProviderError, match=variable):
        ask(spec)


@pytest.mark.parametrize(
    ("spec", "host", "url"),
    [
        ("gemini:m", "", "https://generativelanguage.googleapis.com/v1beta/openai"),
        ("openrouter:m", "", "https://openrouter.ai/api/v1"),
        ("ollama:m", "", "http://127.0.0.1:11434/v1"),
        ("ollama:m", "0.0.0.0", "http://127.0.0.1:11434/v1"),
        ("ollama:m", ":8080", "http://127.0.0.1:8080/v1"),
        ("ollama:m", "gpu-box", "http://gpu-box:11434/v1"),
        ("ollama:m", "https://gpu-box/", "https://gpu-box/v1"),
    ],
)
def test_the_usual_address(monkeypatch, spec, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert model_from_spec(spec, api_key=KEY)._server.url == url


def test_wrong_settings_are_refused_before_any_request(monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", KEY)
    with pytest.raises(InputError, match="not an address of gemini"):
        model_from_spec("gemini:m", base_url="https://openrouter.ai/api/v1")
    with pytest.raises(InputError, match="Did you mean 'temperature'"):
        model_from_spec("gemini:m", temprature=1)
    with pytest.raises(InputError, match="AZURE_OPENAI_ENDPOINT"):
        model_from_spec("azure:m", api_key=KEY)
    for extra, module in (("bedrock", "boto3"), ("vertex", "google.auth")):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(InputError, match=rf"pip install .*\[{extra}\]"):
            model_from_spec(f"{extra}:m")


def test_ollama_needs_no_key_and_is_free_except_in_the_cloud(service, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", service.url.removeprefix("http://"))
    service.route, service.credential = "/v1/chat/completions", ("Host", "")
    assert ask("ollama:gpt-oss:20b") == 0
    assert service.seen[0].body["model"] == "gpt-oss:20b"
    assert ask("ollama:gpt-oss:120b-cloud") is None


DATED = "/openai/deployments/gpt-6.1-terra/chat/completions?api-version=2024-10-21"


@pytest.mark.parametrize("variable", ["AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"])
@pytest.mark.parametrize(
    ("path", "version", "route"),
    [("/", "", "/openai/v1/chat/completions"), ("", "2024-10-21", DATED), (DATED, "", DATED)],
)
def test_azure_takes_either_route_and_credential(
    service, monkeypatch, variable, path, version, route
):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", service.url + path)
    monkeypatch.setenv("OPENAI_API_VERSION", version)
    monkeypatch.setenv(variable, KEY)
    service.route = route
    if variable.endswith("KEY"):
        service.credential = "api-key", KEY
    assert ask("azure:gpt-6.1-terra") == list_price("azure", "gpt-6.1-terra")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "route"),
    [
        (f"us.anthropic.{CLAUDE}", f"/model/us.anthropic.{CLAUDE}/invoke-with-response-stream"),
        ("global.openai.gpt-6.1-terra", "/openai/v1/chat/completions"),
    ],
)
def test_bedrock_signs_requests_or_sends_a_token(service, monkeypatch, name, route):
    spec, service.route = f"bedrock:{name}", route
    with pytest.raises(InputError, match="AWS_REGION"):
        model_from_spec(spec, base_url=service.url)
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    with pytest.raises(ProviderError, match="No credentials") as caught:
        ask(spec, base_url=service.url)
    assert caught.value.kind == "fatal"

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "MADEUP")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-secret-0000")
    service.credential = "Authorization", "AWS4-HMAC-SHA256 Credential=MADEUP/"
    assert ask(spec, base_url=service.url) == list_price("aws", name)
    assert "/eu-west-1/bedrock/" in service.seen[0].headers["Authorization"]

    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", KEY)
    service.credential = "Authorization", f"Bearer {KEY}"
    assert ask(spec, base_url=service.url)


def write_service_account(token_uri):
    from cryptography.hazmat.primitives import serialization as formats
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(
        formats.Encoding.PEM, formats.PrivateFormat.PKCS8, formats.NoEncryption()
    )
    account = {"type": "service_account", "project_id": "shop", "client_email": "a@example.com"}
    account |= {"private_key": pem.decode(), "token_uri": token_uri}
    Path("account.json").write_text(json.dumps(account))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "route"),
    [
        (CLAUDE, f"publishers/anthropic/models/{CLAUDE}:streamRawPredict"),
        ("gemini-3.8-flash", "endpoints/openapi/chat/completions"),
    ],
)
def test_vertex_signs_in_and_stops_when_it_no_longer_can(service, monkeypatch, name, route):
    spec, url = f"vertex:{name}", f"{service.url}/v1"
    service.route = f"/v1/projects/shop/locations/global/{route}"
    with pytest.raises(ProviderError, match="gcloud auth") as caught:
        ask(spec, base_url=url)
    assert caught.value.kind == "fatal"
    assert ask(spec, base_url=url, api_key=KEY, project="shop") == list_price("google", name)

    write_service_account(f"{service.url}/token")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "account.json")
    service.tokens = [(200, {"access_token": KEY, "expires_in": 0})] * 2
    service.tokens.append((400, {"error": "invalid_grant"}))
    model = model_from_spec(spec, base_url=url)
    assert model("Hello") == "ok"
    assert service.seen[-1].body.get("model") == (None if name == CLAUDE else f"google/{name}")
    with pytest.raises(ProviderError, match=r"gcloud auth.*invalid_grant") as caught:
        model("Hello")
    assert caught.value.kind == "fatal"
