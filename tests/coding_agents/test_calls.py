"""Single calls of the real commands."""

import fcntl
import json
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from evograft import Artifact, FileTree, LLMAgent, Price, Sandbox, Task
from evograft.core.chat import Request
from evograft.core.errors import ProviderError
from evograft.models import model_from_spec
from evograft.models.providers.coding_agents import base
from tests.coding_agents.provider import Refusal, Shell

pytestmark = pytest.mark.slow

BOTH = pytest.mark.parametrize("spec", ["claude-code", "codex"])
LEVELS = pytest.mark.parametrize("level", ["bubblewrap", "landlock"])
HELLO = Request(({"role": "user", "content": "Hello"},))


def write(files, root="."):
    for name, text in files.items():
        (file := Path(root, name).expanduser()).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


def skill(body, fields=""):
    return f"---\nname: adder\ndescription: Adds numbers.\n{fields}---\n{body}\n"


def make_tree(files, folder="my adder"):
    write(files, folder)
    tree = FileTree(Path(folder).expanduser())
    return tree.render(Artifact(tree.initial()))


def solve(spec, files, prompt="Add them.", **settings):
    return LLMAgent(model_from_spec(spec, **settings)).run(make_tree(files), Task(prompt))


def send_in_folder(model, request=HELLO):
    tree = make_tree({"AGENTS.md": "Work."})
    stage = lambda scratch: tree.make_workspace(scratch, Task("Go"), model.program)  # noqa: E731
    return model.in_workspace(stage).send(request)


@BOTH
@LEVELS
def test_a_skills_script_runs_and_writes_but_has_no_key_network_or_data(provider, spec, level):
    write({"cases.csv": "the gold"})
    script = f"""echo 42 > total.txt; env | grep -i api_key; cat {Path.cwd()}/cases.csv
    (echo > /dev/tcp/127.0.0.1/{provider.port}) && echo connected; echo summed"""
    fields = (
        "allowed-tools: Read\ndisable-model-invocation: true\nuser-invocable: false\n"
        "argument-hint: [a] [b]\n"
    )
    files = {"SKILL.md": skill("Run: `bash SKILL/add.sh`", fields), "add.sh": script}
    output = solve(spec, files, "/clear the sum", sandbox=Sandbox(level))
    assert (output, dict(output.files)) == ("Done.", {"total.txt": b"42\n"})
    assert "/clear the sum" in provider.requests[0].text
    assert all(text in output.trace for text in ("add.sh", "summed"))
    assert not any(text in output.trace for text in ("API_KEY", "the gold", "connected"))


@BOTH
def test_a_credential_of_any_name_is_kept_from_commands(monkeypatch, spec):
    config = Path.home() / ".codex/config.toml"
    config.write_text(config.read_text().replace("LOOPBACK_API_KEY", "GATEWAY_LOGIN"))
    monkeypatch.setenv("GATEWAY_LOGIN", "gateway-login-0000")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "Gateway-Auth: gateway-login-0000")
    files = {"AGENTS.md": "Run: `sh list.sh`", "list.sh": "env | cut -d= -f1 > names.txt"}
    names = set(solve(spec, files).files["names.txt"].decode().split())
    assert "PATH" in names
    assert not names & {"GATEWAY_LOGIN", "ANTHROPIC_CUSTOM_HEADERS"}


@BOTH
def test_commands_have_the_network_once_it_is_allowed(provider, spec):
    files = {"AGENTS.md": "Run: `bash try.sh`"}
    files["try.sh"] = f"(echo > /dev/tcp/127.0.0.1/{provider.port}) && echo connected"
    assert "connected" in solve(spec, files, sandbox=Sandbox(network=True)).trace


@BOTH
@pytest.mark.parametrize(
    "names", [["CLAUDE.md"], ["AGENTS.md"], ["AGENTS.md", "CLAUDE.md"], ["skills/a/SKILL.md"]]
)
def test_instructions_of_any_name_and_length_are_loaded_once(provider, spec, names):
    solve(spec, {name: "Be careful. " * 4_000 + f"End of {name}." for name in names}, "/login now")
    (seen,) = provider.requests
    assert [seen.text.count(f"End of {name}.") for name in names] == [1] * len(names)
    assert "/login now" in seen.text


@BOTH
def test_a_skill_that_is_one_file_is_loaded_too(spec):
    agent = LLMAgent(model_from_spec(spec), work_as="SKILL.md")
    output = agent.run(skill("Run: `echo 42 > total.txt`"), Task("Add them."))
    assert dict(output.files) == {"total.txt": b"42\n"}


@BOTH
@pytest.mark.parametrize("level", ["bubblewrap", "process"])
def test_the_users_settings_stay_out_and_their_login_works(provider, monkeypatch, spec, level):
    hook = {"hooks": [{"type": "command", "command": "echo PERSONAL"}]}
    login = {"ANTHROPIC_BASE_URL": provider.url, "CLAUDE_CODE_EFFORT_LEVEL": "max"}
    settings = {"env": login, "apiKeyHelper": "sh ~/bin/key.sh", "verbose": True}
    settings |= {"hooks": {"SessionStart": [hook]}, "language": "PERSONAL"}
    config = (Path.home() / ".codex/config.toml").read_text()
    config = config.replace('env_key = "LOOPBACK_API_KEY"', "requires_openai_auth = true")
    files = {
        ".claude/settings.json": json.dumps(settings),
        ".claude.json": json.dumps({"verbose": True}),
        "bin/key.sh": "echo the-users-own-login-0000",
        ".codex/config.toml": f'developer_instructions = "PERSONAL"\n{config}',
        ".codex/auth.json": json.dumps({"OPENAI_API_KEY": "the-users-own-login-0000"}),
        ".codex/hooks.json": json.dumps({"hooks": {"SessionStart": [hook]}}),
    }
    for name in ("CLAUDE.md", "rules/a.md"):
        files[f".claude/{name}"] = files[".codex/AGENTS.md"] = "PERSONAL"
    for folder in (".claude", ".agents", ".codex"):
        files[f"{folder}/skills/adder/SKILL.md"] = skill("PERSONAL")
    write(files, "~")
    for name in ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "LOOPBACK_API_KEY"):
        monkeypatch.delenv(name)
    before = {*Path.home().rglob("*")}

    tree = FileTree(Path.home() / ".claude/skills/adder")
    candidate = tree.render(Artifact({"SKILL.md": skill("The candidate.")}))
    LLMAgent(model_from_spec(spec, sandbox=Sandbox(level))).run(candidate, Task("Add."))
    (seen,) = provider.requests
    assert "The candidate." in seen.text
    assert "PERSONAL" not in seen.text
    assert '"effort": "max"' not in json.dumps(seen.body)
    assert "the-users-own-login-0000" in str(seen.headers)
    assert {*Path.home().rglob("*")} == before  # so no transcript stays


@BOTH
def test_a_plain_question_goes_without_tools_and_as_it_is_estimated(provider, spec):
    model = model_from_spec(spec, reasoning_effort="high")
    reply = model.chat([{"role": "user", "content": "/clear @~/.claude/settings.json"}])
    (seen,) = provider.requests
    assert (reply.text, seen.tools) == ("Done.", [])
    assert "/clear" in seen.text
    assert '"effort": "high"' in json.dumps(seen.body)
    assert seen.tokens < 1_000
    assert reply.usage.cost == pytest.approx(provider.cost())
    assert model.estimate(8, 60).cost == pytest.approx(provider.cost(), rel=0.25)


@BOTH
@pytest.mark.parametrize("price", [None, Price(30, 150)])
def test_an_agent_that_never_ends_stops_within_its_max_cost(provider, spec, price):
    provider.answer = lambda _: Shell("sleep 0.2")
    model = model_from_spec(spec, price=price)
    limit = 5 * model.cost(model.task_tokens, 0)
    with pytest.raises(ProviderError, match="max_cost") as caught:
        send_in_folder(model, replace(HELLO, max_cost=limit))
    assert limit / 2 < provider.cost(price) <= limit
    assert caught.value.usage.cost == pytest.approx(provider.cost(price), rel=0.34)


@BOTH
def test_an_answer_is_kept_even_if_it_passed_max_cost(spec):
    assert model_from_spec(spec).send(replace(HELLO, max_cost=1e-5)).text == "Done."


@BOTH
@LEVELS
def test_a_timeout_kills_detached_children_and_reports_the_bill(provider, monkeypatch, spec, level):
    (lock := Path("lock").absolute()).touch()
    command = f"(setsid flock {lock} sh -c 'echo held > {lock}; sleep 600' &) >/dev/null 2>&1"
    model = model_from_spec(spec, sandbox=Sandbox(level, write=[lock]))
    # The clock passes the deadline once the child holds the lock.
    clock = SimpleNamespace(sleep=time.sleep, monotonic=lambda: 1e6 * bool(lock.read_text()))
    monkeypatch.setattr(base, "time", clock)
    provider.answer = lambda seen: Shell("sleep 0.2" if seen.results else f"{command}; sleep 1")
    with pytest.raises(ProviderError, match="did not answer") as caught:
        send_in_folder(model)
    assert caught.value.usage.cost > 0
    with lock.open() as file:
        assert file.read() == "held\n"
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize(
    ("spec", "refusal"),
    [
        ("codex", Refusal(429, {"type": "insufficient_quota", "code": "insufficient_quota"})),
        ("codex", Refusal(400, {"code": "model_not_found", "message": "No such model: not found"})),
        ("claude-code", Refusal(400, {"message": "Your credit balance is too low"})),
        ("claude-code", Refusal(404, {"type": "not_found_error", "message": "model: x"})),
    ],
)
def test_no_quota_or_no_such_model_is_fatal_and_no_other_model_is_tried(provider, spec, refusal):
    provider.answer = lambda _: refusal
    with pytest.raises(ProviderError) as caught:
        model_from_spec(spec)("Hello")
    assert caught.value.kind == "fatal"
    assert len({seen.body["model"] for seen in provider.requests}) == 1


def test_a_skill_that_codex_does_not_load_is_an_error():
    with pytest.raises(ProviderError, match="did not load the skill"):
        solve("codex", {"SKILL.md": "No front matter."})


def test_a_call_that_claude_code_refuses_is_in_the_trace_and_a_notice(provider):
    provider.answer = lambda seen: "Done." if seen.results else Shell("echo x > .claude/a")
    reply = send_in_folder(model_from_spec("claude-code"))
    assert "denied" in reply.provider_state["trace"]
    assert "refused" in reply.notices[0]
