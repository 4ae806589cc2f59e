"""The simulated provider stands in for Ollama too, and each role sends its own settings."""

from contextlib import contextmanager


@contextmanager
def set_up(session):
    session.monkeypatch.setenv("OLLAMA_HOST", session.server.anthropic_url)
    session.server.answer = lambda prompt, rest=session.server.answer: (
        "Red." if prompt.startswith("Name a") else rest(prompt)
    )
    yield
    sent = {each.body["model"]: each.body for each in session.server.requests}
    assert sent["qwen3"]["temperature"] == 0
    assert sent["claude-sonnet-5-6"]["output_config"] == {"effort": "high"}
