"""What an app, a scorer or an evaluator gets when it calls a model from the sandbox."""

import json
import re
import sys
import textwrap
from pathlib import Path

import pytest

from evograft import Price, Task, evolve, evolve_program, openai_compatible
from evograft.core.errors import RunStopped
from evograft.models import Retries, claude
from tests import servers, toy
from tests.levels import CONFINED, EVERY_LEVEL
from tests.servers import ModelServer, Response

pytestmark = pytest.mark.thorough

KEY = "sk-the-real-key-0123456789abcdef"
# The standard library's client starts in a tenth of the time that an SDK takes.
CLIENT = """\
import http.client, json, os, sys
from urllib.parse import urlsplit

def post(path, body, key=None, prefix=None):
    url = urlsplit(os.environ["OPENAI_BASE_URL"])
    connection = http.client.HTTPConnection(url.netloc)
    headers = {"Authorization": f"Bearer {key or os.environ['OPENAI_API_KEY']}"}
    body = body if isinstance(body, str) else json.dumps(body)
    connection.request("POST", (url.path if prefix is None else prefix) + path, body, headers)
    response = connection.getresponse()
    return response.status, json.loads(response.read())

def ask(text, model="small", **more):
    messages = [{"role": "user", "content": text}]
    status, body = post("/chat/completions", {"model": model, "messages": messages, **more})
    return body["choices"][0]["message"]["content"] if status == 200 else f"{status} {body}"
"""


@pytest.fixture
def provider():
    with ModelServer(lambda prompt: "<no_edit/>" if "<case>" in prompt else "pong") as server:
        yield server


def hosted(server, name="writer", **settings):
    settings = {"price": Price(1, 2), "retries": Retries(first_wait=0.001), **settings}
    return openai_compatible(name, base_url=server.url, api_key=KEY, **settings)


def run_app(code, model, tasks=4, **options):
    """Return the result, and each answer. All are right, so the run only measures the start."""
    Path("app").mkdir(exist_ok=True)
    Path("app/client.py").write_text(CLIENT)
    Path("app/app.py").write_text(f"from client import *\n{textwrap.dedent(code)}")
    outputs = []
    result = evolve(
        [Task(f"question {n} {'x' * n}", "") for n in range(tasks)],
        lambda task, output: outputs.append(output) or 1,
        **{"start": "app", "run_cmd": "python app.py", "n_workers": 2, "max_calls": 60} | options,
        model=model,
    )
    return result, outputs


@EVERY_LEVEL
def test_a_request_reaches_the_provider_as_written_with_a_key_that_the_app_never_sees(
    provider, level
):
    code = "print(ask('ping', seed=7, tool_choice='none'), dict(os.environ))"
    result, outputs = run_app(code, hosted(provider), sandbox=level)
    assert all(each.startswith("pong") and "real-key" not in each for each in outputs)
    assert len({re.search(r"'OPENAI_API_KEY': '(.*?)'", each)[1] for each in outputs}) == len(
        outputs
    )
    sent = [each for each in provider.requests if each.body["model"] == "small"]
    assert len(sent) == len(outputs)
    messages = [{"role": "user", "content": "ping"}]
    assert sent[0].body == {
        "model": "small",
        "messages": messages,
        "seed": 7,
        "tool_choice": "none",
    }
    assert sent[0].headers["authorization"] == f"Bearer {KEY}"
    assert (result.usage.calls, result.usage.tokens) == (len(provider.requests), provider.tokens)


@CONFINED
def test_the_app_reaches_no_other_port_and_has_no_socket_that_could_leave(provider, level):
    code = f"""
        import socket
        def attempt(work):
            try:
                return work() and "open"
            except OSError:
                return "closed"
        other = "127.0.0.1", {provider.url.split(":")[2].removesuffix("/v1")}
        print(
            attempt(lambda: socket.create_connection(other)),
            attempt(lambda: socket.socket().sendto(b"x", 0x20000000, other)),
            ask("ping"),
        )
        if {level == "landlock"}:
            tied = socket.socket()
            assert tied.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16) == b"lo\\0"
            untie = lambda: tied.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"") or 1
            assert attempt(untie) == "closed"
            assert attempt(lambda: socket.socket(type=socket.SOCK_DGRAM)) == "closed"
            assert attempt(lambda: socket.socket(socket.AF_INET6)) == "closed"
    """
    assert {*run_app(code, hosted(provider), sandbox=level)[1]} == {"closed closed pong"}


def test_only_the_key_of_this_rollout_is_served_and_bad_requests_cost_nothing(provider):
    code = """
        body = {"model": "small", "messages": [{"role": "user", "content": "ping"}]}
        print(json.dumps([
            post("/chat/completions", body, key="another", prefix="/v1")[0],
            post("/chat/completions", body, prefix="/v1")[0],
            post("/chat/completions", body, key="written-into-the-app")[0],
            post("/files", {})[0],
            post("/chat/completions", "not JSON")[0],
            post("/chat/completions", {"model": "small"})[0],
            post("/chat/completions", body | {"max_tokens": -1})[0],
            post("/responses", {"model": "small", "input": "ping", "background": True})[0],
        ]))
    """
    _, outputs = run_app(code, hosted(provider))
    assert json.loads(outputs[0]) == [401, 200, 200, 404, 400, 400, 400, 400]
    assert sum(each.body["model"] == "small" for each in provider.requests) == 2 * len(outputs)


def test_passing_faults_are_retried_unseen_and_a_refusal_reaches_the_app_as_it_was(provider):
    too_long = servers.error(400, f"Too long for {KEY}.", code="context_length_exceeded")
    provider.answer = lambda prompt: too_long if prompt == "long" else "pong"
    provider.inject(None, *servers.PASSING_FAULTS)
    result, outputs = run_app("print(ask('ping'), ask('long'))", hosted(provider))
    assert all(re.match("pong 400 .*context_length_exceeded", each) for each in outputs)
    assert outputs
    assert KEY not in str(outputs)
    assert result.usage.tokens == provider.tokens


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(servers.QUOTA, "quota"), (servers.error(404, "No such model."), "model that the app named")],
)
def test_a_fault_that_the_app_swallows_still_stops_the_run(provider, fault, cause):
    provider.answer = lambda prompt: fault if prompt == "ping" else "OK"
    with pytest.raises(RunStopped, match=cause):
        run_app("print(ask('ping'))", hosted(provider))


def test_an_app_that_loops_cannot_pass_a_cap(provider):
    provider.answer = lambda prompt: "word " * 100_000
    code = "for n in range(50): print(ask(f'ping {n}')[:3])"
    with pytest.raises(RunStopped, match="max_tokens"):
        run_app(code, hosted(provider), max_calls=None, max_tokens=20_000)
    assert 0 < provider.tokens <= 20_000
    provider.answer, before = lambda prompt: "pong", len(provider.requests)
    result, outputs = run_app(code, hosted(provider), max_calls=30)
    assert len(provider.requests) - before == result.usage.calls <= 30
    assert not outputs  # a rollout that was refused a request is not scored


def test_a_reply_is_counted_even_if_the_app_did_not_wait_for_it(provider):
    code = """
        import threading, time
        threading.Thread(target=ask, args=["slow"], daemon=True).start()
        print(ask("ping"), time.sleep(0.05))
    """
    provider.answer = lambda prompt: provider.stopped.wait(0.4 * (prompt == "slow")) or "pong"
    result, _ = run_app(code, hosted(provider))
    assert any(each.prompt == "slow" for each in provider.requests)
    assert (result.usage.calls, result.usage.tokens) == (len(provider.requests), provider.tokens)


def test_embeddings_are_forwarded_and_priced(provider):
    vectors = {"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 1_000}}
    plain = provider.respond
    provider.respond = lambda r: Response(200, vectors) if "embeddings" in r.path else plain(r)
    code = (
        "print(post('/embeddings', {'model': 'text-embedding-3-small', 'input': 'a'})[1]['data'])"
    )
    result, outputs = run_app(code, hosted(provider, price=Price(0, 1e-9)))
    assert {*outputs} == {"[{'embedding': [0.5]}]"}
    assert result.usage.tokens == provider.tokens + 1_000 * len(outputs)
    assert result.usage.cost == pytest.approx(0.02e-3 * len(outputs))


def test_an_api_that_the_provider_lacks_is_translated_with_the_model_that_the_app_named(provider):
    model = claude("writer", base_url=provider.anthropic_url, api_key=KEY)
    assert {*run_app("print(ask('ping'))", model)[1]} == {"pong"}
    asked = {(each.path, each.body["model"]) for each in provider.requests if each.prompt == "ping"}
    assert asked == {("/v1/messages", "small")}


def test_another_model_answers_only_if_asked_to_or_with_a_note(provider):
    run_app("print(ask('ping'))", hosted(provider), replace_model=True)
    assert {each.body["model"] for each in provider.requests} == {"writer"}
    result, outputs = run_app("print(ask('ping'))", lambda prompt: "local")
    assert {*outputs} == {"local"}
    assert any("asked for small, and was answered by" in note for note in result.notes)


def test_an_edit_cannot_swap_in_a_dearer_model(provider):
    Path("app").mkdir()
    Path("app/app.py").write_text(f"{CLIENT}\nprint(ask('ping', 'small'))\n")
    swap = "<replace><old>'ping', 'small'</old><new>'ping', 'small-pro'</new></replace>"
    provider.answer = lambda prompt: swap if "<case>" in prompt else "pong"
    tasks = [Task(f"question {n} {'x' * n}", "right") for n in range(12)]
    options = {"start": "app", "run_cmd": "python app.py", "max_calls": 60, "n_workers": 2}
    outputs = []
    evolve(tasks, lambda _, output: outputs.append(output) or 0, model=hosted(provider), **options)
    assert any("An edit may not change the model" in each for each in outputs)
    assert "small-pro" not in {each.body["model"] for each in provider.requests}


def test_a_provider_that_is_slower_than_the_time_limit_is_not_blamed_on_the_app(provider):
    provider.answer = lambda prompt: provider.stopped.wait(1.2 * (prompt == "ping")) or "pong"
    with pytest.raises(RunStopped, match="Raise --timeout"):
        run_app("print(ask('ping'))", hosted(provider), tasks=30, timeout=1, n_workers=8)


def test_the_apps_own_virtual_environment_is_used(provider):
    import venv

    venv.create("app/.venv", symlinks=True)
    (next(Path("app/.venv/lib").iterdir()) / "site-packages/only_here.py").write_text("X = 'found'")
    assert {*run_app("import only_here; print(only_here.X)", hosted(provider))[1]} == {"found"}


def test_a_scoring_command_calls_the_judges_provider(provider):
    Path("score.py").write_text(f"{CLIENT}\nprint(float(ask('grade', 'grader') == 'pong'))")
    options = {"run": toy.run, "propose": toy.propose, "max_calls": 60}
    result = evolve(toy.tasks(6), score_cmd="python score.py", judge=hosted(provider), **options)
    assert result.final_reward == 1
    assert result.usage.tokens == provider.tokens > 0


EVALUATOR = f"""{CLIENT}
def evaluate(path):  # by the OpenAI API
    return {{"score": len(open(path).read()) * (ask("grade") == "pong")}}
"""


def test_an_evaluator_of_programs_calls_a_model_within_the_runs_caps(provider):
    Path("program.py").write_text("x = 1\n")
    Path("evaluator.py").write_text(EVALUATOR)
    provider.answer = lambda prompt: "pong" if prompt == "grade" else "```python\nx = 1000\n```"
    result = evolve_program("program.py", "evaluator.py", model=hosted(provider), max_calls=20)
    assert (result.baseline_reward, result.final_reward) == (6, 9)
    assert result.usage.calls == len(provider.requests) <= 20
    assert result.usage.tokens == provider.tokens


def test_a_program_whose_evaluator_names_no_client_gets_no_key(provider):
    Path("program.py").write_text("x = 1\n")
    code = "import os\ndef evaluate(path): return {'score': sum('KEY' in x for x in os.environ)}"
    Path("evaluator.py").write_text(code)
    result = evolve_program("program.py", "evaluator.py", model=hosted(provider), iterations=0)
    assert result.baseline_reward == 0


def test_a_dry_run_counts_the_apps_requests_and_sends_none(server, cli):
    Path("app.py").write_text(f"{CLIENT}\nprint(ask(ask(sys.stdin.read())))")
    Path("cases.csv").write_text(
        "question,answer\n" + "".join(f"question {n},{n}\n" for n in range(30))
    )
    options = "--run-cmd", f"{sys.executable} app.py", "--model", "openai:writer", "--price", "1,2"
    printed = cli("evolve", "cases.csv", *options, "--dry-run", "--json").out
    assert json.loads(printed)["estimate"]["sealed"]["calls"] == 2 * 2 * 9
    assert not server.requests


def dry_run(cli, code):
    Path("app.py").write_text(f"{CLIENT}\n{textwrap.dedent(code)}")
    Path("cases.csv").write_text(
        "question,answer\n" + "".join(f"question {n},{n}\n" for n in range(30))
    )
    options = "--run-cmd", f"{sys.executable} app.py", "--model", "openai:writer", "--price", "1,2"
    printed = cli("evolve", "cases.csv", *options, "--dry-run", "--json")
    return json.loads(printed.out), printed.err


def test_a_dry_run_answers_in_json_where_asked_and_shows_the_apps_first_request(server, cli):
    code = """
        team = json.loads(ask('Reply as JSON: {"team": "..."}. ' + sys.stdin.read()))["team"]
        json.loads(ask(team, response_format={"type": "json_object"})).get("any")
        step = {"type": "object", "properties": {"kind": {"enum": ["a"]}, "n": {"type": "integer"}}}
        steps = {"type": "array", "items": {"$ref": "#/$defs/Step"}}
        schema = {"type": "object", "properties": {"steps": steps}, "$defs": {"Step": step}}
        wanted = {"type": "json_schema", "json_schema": {"name": "plan", "schema": schema}}
        (first,) = json.loads(ask(team, response_format=wanted))["steps"]
        assert (first["kind"], first["n"] + 1, ask("Thanks.")) == ("a", 2, "OK")
    """
    shown, said = dry_run(cli, code)
    assert shown["estimate"]["sealed"]["calls"] == 4 * 2 * 9 and "Warning" not in said
    assert shown["prompt"].startswith('Reply as JSON: {"team": "..."}. question ')


def test_a_dry_run_says_that_the_app_failed_on_a_placeholder(server, cli):
    _, said = dry_run(cli, "print(ask(str(int(ask('How many?')))))")
    assert "failed on placeholder replies, after 1 request" in said and "ValueError" in said


def test_an_eval_runs_the_app_with_each_of_several_models(server, cli):
    Path("app.py").write_text(f"{CLIENT}\nprint(ask('ping'))")
    Path("cases.csv").write_text("question,answer\none thing,pong\nanother,pong\n")
    server.answer = lambda prompt: "pong"
    cli("eval", "cases.csv", "--run-cmd", "python app.py", "--model=openai:a", "--model=openai:b")
    asked = [each.body["model"] for each in server.requests if each.prompt == "ping"]
    assert sorted(asked) == ["a", "a", "b", "b"]


def test_an_eval_that_a_cap_cut_off_between_two_requests_repeats_neither(server, cli):
    Path("app.py").write_text(
        f"{CLIENT}\nq = sys.stdin.read()\nprint(*(ask(q + n) for n in 'ABC'))"
    )
    Path("cases.csv").write_text("question,answer\none thing,pong\nanother,pong\nthe last,pong\n")
    server.answer = lambda prompt: "pong"
    options = "cases.csv", "--run-cmd", "python app.py", "--model=openai:a", "--price=1,2", "--json"
    assert json.loads(cli("eval", *options, "--dry-run").out)["estimate"]["total"]["calls"] == 9
    cli("eval", *options, "--max-calls", 5, "--run-dir", "run")
    assert len(server.requests) == 5
    result = json.loads(cli("resume", "run", "--max-calls", 40, "--json").out)
    asked = [each.prompt for each in server.requests]
    assert len(asked) == len({*asked}) == 9
    assert result["scores"][0]["tokens"] == sum(len(each) // 4 + 2 for each in asked)


def test_an_app_may_fall_back_on_another_model_and_is_told_of_its_logs(provider):
    provider.answer = lambda prompt: servers.error(404, "No model.") if prompt == "a" else "pong"
    result, outputs = run_app("print('INFO', ask('a')[:3]); print(ask('b'))", hosted(provider))
    assert {*outputs} == {"INFO 404\npong"}
    assert all(any(text in note for note in result.notes) for text in ("No model", "log line"))


def test_installed_packages_are_not_mistaken_for_secret_files(provider):
    Path("app/node_modules/sdk/credentials").mkdir(parents=True)
    Path("app/node_modules/sdk/credentials/types.js").write_text("found")
    code = "print(open('node_modules/sdk/credentials/types.js').read())"
    assert {*run_app(code, hosted(provider))[1]} == {"found"}
