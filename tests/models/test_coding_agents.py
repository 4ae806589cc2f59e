import fcntl
import json
import os
import sys

import pytest

from evograft.core.chat import ReplyUsage, Request
from evograft.core.errors import InputError, ProviderError
from evograft.models import model_from_spec

HELLO = Request(({"role": "user", "content": "Hello; $(echo)"},))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a stand-in the only command that can be found."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def write(name, program):
        (tmp_path / name).write_text(f"#!{sys.executable} -S\nimport json, os, sys\n{program}\n")
        (tmp_path / name).chmod(0o755)

    return write


def printing(*objects):
    return "\n".join(f"print({json.dumps(each)!r})" for each in objects)


def failure_of(spec, **settings):
    with pytest.raises(ProviderError) as caught:
        model_from_spec(spec, **settings).send(HELLO)
    return caught.value


def test_a_missing_command_is_named(install):
    with pytest.raises(InputError, match="`claude` command"):
        model_from_spec("claude-code")


def test_claude_code_reads_the_prompt_in_an_empty_folder(install):
    install(
        "claude",
        """
seen = json.dumps([sys.stdin.read(), os.listdir(), sys.argv[1:]])
usage = {"input_tokens": 3, "cache_read_input_tokens": 4, "output_tokens": 5}
print(json.dumps({"result": seen, "is_error": False, "total_cost_usd": 0.25, "usage": usage}))""",
    )
    model = model_from_spec("claude-code:opus")
    reply = model.send(HELLO)
    options = ["-p", "--output-format", "json", "--model=opus"]
    assert json.loads(reply.text) == ["Hello; $(echo)", [], options]
    assert reply.usage == ReplyUsage(7, 5, 0.25)
    assert model.worst_case(HELLO) == ReplyUsage(None, None, None)


@pytest.mark.parametrize(
    ("result", "kind"),
    [
        ({"api_error_status": 529, "result": "Overloaded"}, "transient"),
        ({"api_error_status": 401, "result": "Refused"}, "fatal"),
        ({"result": "Not logged in"}, "fatal"),
    ],
)
def test_claude_code_can_fail_with_subtype_success(install, result, kind):
    install("claude", printing({"subtype": "success", "is_error": True, **result}))
    failure = failure_of("claude-code")
    assert failure.kind == kind
    assert result["result"] in str(failure)


def test_codex_answers_with_its_last_message(install):
    items = [("agent_message", "Looking."), ("agent_message", "Four."), ("reasoning", "Done.")]
    events = [{"type": "item.completed", "item": {"type": k, "text": text}} for k, text in items]
    usage = {"input_tokens": 9, "cached_input_tokens": 4, "output_tokens": 2}
    passing = {"type": "error", "message": "Reconnecting"}
    install("codex", printing(passing, *events, {"type": "turn.completed", "usage": usage}))
    reply = model_from_spec("codex").send(HELLO)
    assert (reply.text, reply.usage) == ("Four.", ReplyUsage(9, 2, None))


@pytest.mark.parametrize(
    "program",
    [
        printing({"type": "turn.failed", "error": {"message": "it broke"}}),
        printing({"type": "error", "message": "it broke"}),
        "sys.exit('it broke')",
    ],
)
def test_codex_failures_give_their_cause(install, program):
    install("codex", program)
    assert "it broke" in str(failure_of("codex"))


def test_the_deadline_kills_the_agents_children_too(install, tmp_path):
    lock = tmp_path / "lock"
    install(
        "codex",
        f"""
import fcntl, time
held = open({os.fspath(lock)!r}, "w")
fcntl.flock(held, fcntl.LOCK_EX)
os.fork()
time.sleep(20)
held.write("survived")
held.flush()""",
    )
    assert "within 1 s" in str(failure_of("codex", timeout=1))
    with lock.open() as released:
        fcntl.flock(released, fcntl.LOCK_EX)
        assert released.read() == ""
