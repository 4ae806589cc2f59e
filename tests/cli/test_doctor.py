import json
import sys
from pathlib import Path

import pytest

from evograft import Sandbox
from tests.levels import NATIVE
from tests.servers import BAD_KEY, DROP, ModelServer, error, rate_limit


@pytest.fixture
def server(server):
    server.answer = lambda _: "ok"
    return server


@pytest.fixture
def doctor(cli):
    def checks(*arguments, settings=None, status=0):
        if settings:
            Path("evograft.toml").write_text(settings)
        report = json.loads(cli("doctor", "--json", *arguments, status=status).out)
        assert report["ok"] == (status == 0)
        assert all(bool(check["fix"]) == (check["status"] != "ok") for check in report["checks"])
        return {each["name"]: " ".join([*each.values()][1:]) for each in report["checks"]}

    return checks


@pytest.mark.thorough
def test_with_no_model_nothing_is_sent_and_a_missing_extra_is_only_a_note(
    doctor, server, monkeypatch
):
    monkeypatch.setitem(sys.modules, "dspy", None)
    checks = doctor()
    assert checks["git"].startswith("ok git version")
    assert f"A job ran at the level {Sandbox().chosen_level()}" in checks["sandbox"]
    assert checks["dspy"].startswith("note") and 'pip install ".[dspy]"' in checks["dspy"]
    assert checks["model"].startswith("note") and not server.requests


def test_the_flag_wins_and_each_model_gets_one_tiny_request(cli, server):
    Path("evograft.toml").write_text('model = "openai:a"\nreflector = "openai:b"')
    printed = cli("doctor", "--model", "openai:c")
    assert [each.body["model"] for each in server.requests] == ["c", "b"]
    assert "one tiny request to openai:c" in printed.err
    assert "openai:b answered one request" in printed.out
    assert " reasoning-gym  " in printed.out  # the longest name


@pytest.mark.parametrize(
    ("fault", "status", "said"),
    [
        (BAD_KEY, 1, "check OPENAI_API_KEY"),
        (DROP, 1, "The connection to 127.0.0.1"),
        (error(401, "Bad key dummy-openai-key-0000"), 1, "[redacted]"),
        (rate_limit(), 0, "waits and retries"),
    ],
)
def test_a_failing_model_is_not_retried(doctor, server, fault, status, said):
    server.inject(fault)
    assert said in doctor("--model", "openai:a", status=status)["model"]
    assert len(server.requests) == 1


@pytest.mark.thorough
def test_a_reasoning_model_passes_unless_its_limit_leaves_no_answer(doctor, server):
    def think(_):
        body = server.requests[-1].body
        if refused := next((name for name in ("temperature", "top_p") if name in body), None):
            return error(400, f"Unsupported parameter: '{refused}'.", param=refused)
        if (body.get("max_tokens") or body["max_completion_tokens"]) < 64:
            return error(400, "The output limit was reached before the message could finish.")
        return f"<think>{'Hmm. ' * 1000}</think>OK"

    server.answer = think
    assert doctor("--model", "openai:a")["model"].startswith("ok")
    settings = '[model]\nmodel = "openai:a"\ntemperature = 0.5\nextra_body = {top_p = 0.9}'
    found = doctor(settings=settings)["model"]
    assert found.startswith("note") and "top_p" in found
    found = doctor(settings='model = "openai:a"\nreply_tokens = 100', status=1)["model"]
    assert "before it answered" in found and "reasoning_effort" in found


@pytest.mark.thorough
def test_each_role_is_checked_at_its_own_address_with_its_own_key(doctor, server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "key-of-the-judge-0000")
    with ModelServer(faults=[BAD_KEY]) as other:
        checks = doctor(
            settings=f"""
            model = "openai:a"
            teacher = "gemini:t"
            [reflector]
            reasoning_effort = "high"
            [judge]
            model = "openai:j"
            base_url = "{other.url}"
            api_key_env = "JUDGE_KEY"
            """,
            status=1,
        )
    assert [each.body.get("reasoning_effort") for each in server.requests] == [None, "high"]
    assert [each.headers["authorization"] for each in other.requests] == [
        "Bearer key-of-the-judge-0000"
    ]
    assert checks["model"].startswith("ok") and checks["reflector"].startswith("ok")
    assert checks["judge"].startswith("problem") and "GEMINI_API_KEY" in checks["teacher"]


def test_a_cap_on_cost_needs_a_price(doctor, server):
    settings = 'model = "openai:home-made"\nmax_cost = 1\n'
    assert "max_cost cannot be kept" in doctor(settings=settings, status=1)["model"]
    assert doctor(settings=f'{settings}price = "1,2"')["model"].startswith("ok")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("max_call = 5", "Did you mean 'max_calls'"),
        ('data = "gone.csv"', "gone.csv, which does not exist"),
        ('initial = "gone.py"\niterations = 5', "gone.py, which does not exist"),
    ],
)
def test_bad_settings_would_stop_a_run(doctor, settings, said):
    assert said in doctor(settings=settings, status=1)["settings"]


def test_no_git_stops_a_run_but_no_bubblewrap_only_if_it_is_required(doctor, monkeypatch):
    monkeypatch.setenv("PATH", str(Path.cwd()))
    checks = doctor(status=1)
    assert checks["git"].startswith("problem") and "Install git" in checks["git"]
    assert checks["sandbox"].partition(" ")[2].startswith(f"A job ran at the level {NATIVE}")
    assert doctor(settings='sandbox = "bubblewrap"', status=1)["sandbox"].startswith("problem")
