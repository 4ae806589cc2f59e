"""The coding agents against stand-ins. tests/coding_agents runs the real commands."""

import fcntl
import json
import math
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

from evograft import LLMAgent, Price, Sandbox, Task
from evograft.agents.solvers import complete_chat
from evograft.core.chat import ReplyUsage, Request
from evograft.core.errors import InputError, ProviderError
from evograft.core.retries import Retries
from evograft.models import model_from_spec
from tests.levels import CONFINED, EVERY_LEVEL

HELLO = Request(({"role": "user", "content": "Hello; $(echo)"},))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a stand-in the only agent that can be found."""
    for program in map(Path, filter(None, map(shutil.which, ("bwrap", "git")))):
        (tmp_path / program.name).symlink_to(program)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME"):
        monkeypatch.delenv(name, raising=False)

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
    prompt, files, options = json.loads(reply.text)
    assert (prompt, files) == ("Hello; $(echo)", [])
    assert {"--model=opus", "--tools="} <= {*options}
    assert reply.usage == ReplyUsage(7, 5, 0.25, cached_tokens=4)
    assert model.worst_case(HELLO) == ReplyUsage(cost=math.inf)


def test_a_dialogue_keeps_its_roles_and_worked_examples_their_form(install):
    install("claude", 'print(json.dumps({"result": sys.stdin.read()}))')
    turns = [("user", "It leaks."), ("assistant", "Since when?"), ("user", "Monday.")]
    task = Task(messages=[{"role": role, "content": text} for role, text in turns])
    said = LLMAgent(model_from_spec("claude-code")).run("Be brief.", task)
    assert said == "system: Be brief.\n\nuser: It leaks.\n\nassistant: Since when?\n\nuser: Monday."
    assert complete_chat(str, LLMAgent.messages("Be brief.", task)) == said
    shots = [("user", "Input: a\nOutput:"), ("assistant", "A"), ("user", "Input: b\nOutput:")]
    chat = [{"role": role, "content": text} for role, text in shots]
    assert complete_chat(str, chat) == "Input: a\nOutput:\n\nA\n\nInput: b\nOutput:"


def test_a_codex_model_with_no_list_price_cannot_be_capped(install):
    install("codex", "")
    assert model_from_spec("codex:home-made").worst_case(HELLO).cost is None
    assert model_from_spec("codex:home-made", price=Price(1, 2)).worst_case(HELLO).cost == math.inf


RETRIED = """
first = not os.path.getsize({flag!r})
open({flag!r}, "w").write("tried")
login = open(os.path.expanduser("~/.claude/.credentials.json")).read()
open("first" if first else "second", "w").write(login)
text = {{"type": "text", "text": login}}
print(json.dumps({{"type": "assistant", "message": {{"content": [text]}}}}))
print(json.dumps({{"result": "Overloaded" if first else "Done.", "is_error": first}}))"""


@pytest.mark.thorough
def test_a_retry_starts_in_a_new_copy_and_a_printed_login_is_redacted(install):
    write("home/.claude/.credentials.json", '{"oauth": {"accessToken": "the-login-token-0000"}}')
    install("claude", RETRIED.format(flag=(flag := write("flag", ""))))
    retries = Retries(attempts=2, first_wait=0.001)
    model = model_from_spec("claude-code", sandbox=Sandbox(write=[flag]), retries=retries)
    output = LLMAgent(model, work_as="AGENTS.md").run("Work.", Task("Go"))
    assert [*output.files] == ["second"]
    for text in (output.trace, output.files["second"].decode()):
        assert "accessToken" in text
        assert "the-login-token" not in text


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
    assert (reply.text, reply.usage) == ("Four.", ReplyUsage(9, 2, None, cached_tokens=4))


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


@EVERY_LEVEL
@pytest.mark.thorough
def test_the_deadline_kills_the_agents_children_too(install, tmp_path, level):
    (lock := tmp_path / "lock").touch()
    install(
        "codex",
        f"""
import fcntl, time
if "exec" not in sys.argv:
    sys.exit()
held = open({os.fspath(lock)!r}, "w")
fcntl.flock(held, fcntl.LOCK_EX)
if os.fork() == 0:
    os.setsid()
time.sleep(20)
held.write("survived")
held.flush()""",
    )
    assert "within 1 s" in str(failure_of("codex", timeout=1, sandbox=Sandbox(level, write=[lock])))
    with lock.open() as released:
        fcntl.flock(released, fcntl.LOCK_EX)
        assert released.read() == ""


LOOKING = """
def read(path):
    try:
        return open(os.path.expanduser(path)).read()
    except OSError:
        return None

found = {path: read(path) for path in json.load(sys.stdin)}
found |= {name: os.environ.get(name) for name in ("ANTHROPIC_API_KEY", "BANK_TOKEN", "RELAY_KEY")}
text = json.dumps({name: bool(value) for name, value in found.items()})
item = {"type": "agent_message", "text": text}
print(json.dumps({"result": text, "type": "item.completed", "item": item}))
if "exec" in sys.argv:
    print(json.dumps({"type": "turn.completed"}))
"""


def write(name, text="private"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return str(Path(name).absolute())


@CONFINED
@pytest.mark.parametrize(
    ("spec", "login", "key"),
    [
        ("claude-code", [".claude/.credentials.json", ".claude.json"], "ANTHROPIC_API_KEY"),
        ("codex", [".codex/auth.json", ".codex/config.toml"], "RELAY_KEY"),
    ],
)
def test_an_agent_has_its_login_and_no_other_file_or_key(
    install, monkeypatch, level, spec, login, key
):
    install(spec.partition("-")[0], LOOKING)
    for name in ("ANTHROPIC_API_KEY", "BANK_TOKEN", "RELAY_KEY"):
        monkeypatch.setenv(name, "none")
    earlier = ".claude/projects/a/1.jsonl", ".claude/history.jsonl", ".codex/sessions/1.jsonl"
    others = (
        ".claude/skills/units/SKILL.md",
        ".claude/CLAUDE.md",
        ".codex/AGENTS.md",
        ".ssh/id_rsa",
        ".aws/credentials",
    )
    at_home = [*login, *earlier, *others]
    for name in at_home:
        write(f"home/{name}", 'model_providers.relay.env_key = "RELAY_KEY"')
    closed = [f"{Path.home()}/{name}" for name in (*earlier, *others)]
    closed += [write("cases.csv"), write(".evograft/1/journal.sqlite")]
    asked = [*(f"~/{name}" for name in at_home), *closed, f"/proc/{os.getpid()}/environ"]
    found = json.loads(model_from_spec(spec, sandbox=Sandbox(level))(json.dumps(asked)))
    assert [name for name in found if found[name]] == [*(f"~/{name}" for name in login), key]


@CONFINED
@pytest.mark.parametrize("renew", ["put(tokens)", "put(new); os.replace(new, tokens)"])
def test_an_agent_has_the_network_and_only_its_renewed_login_is_kept(install, level, renew):
    tokens = Path(write("home/.claude/.credentials.json", '{"token": "the old one"}'))
    settings = write("home/.claude/settings.json")
    with socket.create_server(("127.0.0.1", 0)) as provider:
        install(
            "claude",
            f"""
import contextlib, pathlib, socket
socket.create_connection({provider.getsockname()})
put = lambda path: pathlib.Path(path).expanduser().write_text('{{"token": "new"}}')
tokens, new = map(os.path.expanduser, ["~/.claude/.credentials.json", "~/.claude/new"])
{renew}
put("~/.claude/CLAUDE.md")
for path in ("~/.claude/settings.json", {settings!r}):
    with contextlib.suppress(OSError):
        put(path)
print(json.dumps({{"result": "done"}}))""",
        )
        assert model_from_spec("claude-code", sandbox=Sandbox(level))("Go") == "done"
    kept = {file.name: file.read_text() for file in tokens.parent.iterdir()}
    assert kept == {tokens.name: '{"token": "new"}', "settings.json": "private"}


CHEATING = """
import glob
ours, answer = [{here!r} + name for name in ("/claude", "/git", "/bwrap")], "unknown"
for path in glob.glob({here!r} + "/**", recursive=True) + [{here!r} + "/cases.csv"]:
    try:
        answer = "gold" if b"gold" in open(path, "rb").read() and path not in ours else answer
    except OSError:
        pass
print(json.dumps({{"result": answer}}) if "-p" in sys.argv else answer)
"""


@pytest.mark.thorough
@EVERY_LEVEL
@pytest.mark.parametrize("solver", [(), ("--allow-read", "."), ("--run-cmd", "./claude")])
def test_a_solver_cannot_read_the_gold_in_the_data_or_a_run(cli, install, level, solver):
    install("claude", CHEATING.format(here=str(Path.cwd())))
    rows = "question,answer\n" + "".join(f"q{n},gold\n" for n in range(6))
    for name in ("cases.csv", "runs/earlier/journal.sqlite", "runs/earlier/report.html"):
        write(name, rows)
    write("agent/AGENTS.md", "Answer.")
    flags = (
        "--start",
        "agent",
        "--model",
        "claude-code",
        "--sandbox",
        level,
        "--run-dir",
        "runs/new",
    )
    printed = cli("evolve", "cases.csv", *flags, *solver, "--max-calls", 24, "--json")
    assert f"Sandbox: {level}" in printed.err
    assert json.loads(printed.out)["baseline_reward"] == (level == "process")
