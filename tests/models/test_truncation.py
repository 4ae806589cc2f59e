"""A server that silently truncates prompts, as Ollama does, stops the run."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from evograft import RunStopped, evolve
from evograft.models import ProviderError, model_from_spec
from tests import toy

ENGLISH = "The parcel left our warehouse on Monday, but it has not reached the customer. "
CHINESE = "包裹星期一就离开了仓库但是客户到现在还没有收到"


def text(tokens, unit=ENGLISH):
    """The server counts four bytes as a token."""
    return (unit * tokens).encode()[: 4 * tokens].decode(errors="ignore")


@pytest.fixture
def ollama():
    """Drops old messages, and then cuts to `cut`. Without `ps` it does not tell its window."""
    state = SimpleNamespace(window=4096, cut=4096, ps=True, cached=0, asked=0)

    def count(messages):
        sizes = [len(each["content"].encode()) // 4 for each in messages]
        while sum(sizes) > state.window and len(sizes) > 1:
            del sizes[0]
        return state.cut if sum(sizes) > state.window else sum(sizes) - state.cached

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            state.asked += 1
            loaded = [("other:latest", 2048), ("qwen3:latest", state.window)]
            models = [{"name": name, "context_length": size} for name, size in loaded]
            found = state.ps and self.path == "/api/ps"
            self.answer(*(200, {"models": models}) if found else (404, {}))

        def do_POST(self):
            sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            choice = {"message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}
            usage = {"prompt_tokens": count(sent["messages"]), "completion_tokens": 1}
            self.answer(200, {"choices": [choice], "usage": usage})

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.005,), daemon=True).start()
        state.url = f"http://127.0.0.1:{http.server_port}/v1"
        state.model = model_from_spec("openai:qwen3", base_url=state.url)
        yield state
        http.shutdown()


@pytest.mark.parametrize(
    ("window", "cut", "ps", "prompt"),
    [
        pytest.param(4096, 4096, True, text(4100), id="just over"),
        pytest.param(4096, 2050, True, text(4100), id="cut to half"),
        pytest.param(6000, 3002, True, text(6100, CHINESE), id="another window and script"),
        pytest.param(4096, 4096, False, text(5000), id="window not told"),
        pytest.param(4096, 2050, False, text(4100), id="half of a window not told"),
    ],
)
def test_a_truncated_prompt_is_refused_with_the_remedy(ollama, window, cut, ps, prompt):
    ollama.window, ollama.cut, ollama.ps = window, cut, ps
    with pytest.raises(ProviderError, match=r"OLLAMA_CONTEXT_LENGTH=(8192|16384)") as caught:
        ollama.model(prompt)
    assert caught.value.kind == "fatal"


def test_a_chat_is_refused_at_the_turn_that_loses_its_first_message(ollama):
    chat = [{"role": "user", "content": text(200)}]
    for _ in range(8):  # up to 3,700 tokens
        reply = ollama.model.chat(chat)
        chat += [
            {"role": "assistant", "content": reply.text},
            {"role": "user", "content": text(500)},
        ]
    with pytest.raises(ProviderError, match="truncated"):
        ollama.model.chat(chat)


@pytest.mark.parametrize("ps", [True, False])
def test_prompts_that_fit_raise_no_alarm(ollama, ps):
    ollama.window, ollama.ps = 16_384, ps
    for unit in (ENGLISH, CHINESE, "a b, ", " " * 39 + "x", "-" * 79 + "\n"):
        for tokens in (2048, 4096, 8194):
            assert ollama.model(text(tokens, unit)) == "ok"
    ollama.cached = 5990  # some releases count only the tokens that were not cached
    assert ollama.model(text(6000)) == "ok"
    assert ps or ollama.asked == 1


@pytest.mark.thorough
def test_a_run_stops_at_its_first_calls_and_resumes_with_a_larger_window(ollama, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", ollama.url)
    settings = {"start": text(5000), "model": "ollama:qwen3", "max_calls": 60, "run_dir": "run"}
    with pytest.raises(RunStopped, match="OLLAMA_CONTEXT_LENGTH"):
        evolve(toy.tasks(20), "exact", **settings)
    ollama.window = 32_768
    assert evolve(toy.tasks(20), "exact", **settings).final_reward == 0
