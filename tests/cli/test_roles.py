"""Each role has its own model, address, key, price and sampling settings."""

import json
from pathlib import Path

import pytest

from evograft import InputError, Price, evolve, evolve_program
from evograft.build import build
from evograft.config import TaskRunConfig
from tests import toy
from tests.servers import ModelServer, error
from tests.training.classroom import as_file

KEY = "k-0123456789abcdef0123"
SHORT = "--max-calls", 40, "--lockstep", "--run-dir", "run", "--json"


@pytest.fixture
def other(monkeypatch):
    monkeypatch.setenv("OTHER", KEY)
    with ModelServer(toy.answer) as server:
        yield server


def sent(server, name):
    return {json.dumps(each.body.get(name)) for each in server.requests}


def by_flags(cli, data, url):
    settings = f"base_url={url}", "api_key_env=OTHER", "price=100,200", "temperature=0.9"
    flags = [word for each in settings for word in ("--reflector-setting", each)]
    model = "--model", "openai:small", "--price", "0,0", "--model-setting", "temperature=0"
    return json.loads(cli("evolve", data, *model, "--reflector", "openai:big", *flags, *SHORT).out)


def by_toml(cli, data, url):
    Path("evograft.toml").write_text(f"""
        data = "{data}"
        [model]
        model = "openai:small"
        price = [0, 0]
        temperature = 0
        [reflector]
        model = "openai:big"
        base_url = "{url}"
        api_key_env = "OTHER"
        price = "100,200"
        temperature = 0.9
    """)
    return json.loads(cli("evolve", *SHORT).out)


def by_python(cli, data, url):
    settings = {"base_url": url, "api_key": KEY, "price": Price(100, 200), "temperature": 0.9}
    result = evolve(
        data,
        model="openai:small",
        model_settings={"temperature": 0, "price": (0, 0)},
        reflector="openai:big",
        reflector_settings=settings,
        max_calls=40,
        asynchronous=False,
        run_dir="run",
    )
    return {"usage": vars(result.usage)}


@pytest.mark.parametrize("start", [by_flags, by_toml, by_python])
def test_the_solver_and_the_reflector_are_at_different_servers(start, cli, server, other):
    cost = start(cli, as_file(toy.tasks()), other.url)["usage"]["cost"]
    assert (sent(server, "model"), sent(server, "temperature")) == ({'"small"'}, {"0"})
    assert (sent(other, "model"), sent(other, "temperature")) == ({'"big"'}, {"0.9"})
    assert all(KEY in str(each.headers) for each in other.requests)
    assert not any(KEY in str(each.headers) for each in server.requests)
    assert 100e-6 * other.tokens <= cost <= 200e-6 * other.tokens
    assert not any(KEY.encode() in f.read_bytes() for f in Path("run").rglob("*") if f.is_file())


@pytest.mark.thorough
def test_a_resume_with_another_name_stays_at_the_roles_address(cli, server, other):
    by_flags(cli, as_file(toy.tasks()), other.url)
    before = len(other.requests)
    said = cli("resume", "run", "--max-calls", 80, "--reflector", "openai:next").err
    assert "keeps only the address and key of openai:big" in said
    assert {each.body["model"] for each in other.requests[before:]} == {"next"}
    assert '"next"' not in sent(server, "model")
    assert not any(KEY in str(each.headers) for each in server.requests)


def test_a_wrong_name_is_corrected_as_the_error_says(cli, server):
    data, answer = as_file(toy.tasks()), server.answer
    server.answer = lambda _: error(404, "No such model.")
    said = cli("evolve", data, "--model", "openai:typo", *SHORT, status=1).err
    assert "Repeat the command with --run-dir" in said
    server.answer = answer
    assert json.loads(cli("evolve", data, "--model", "openai:small", *SHORT).out)["final_reward"]


def test_a_flag_that_replaces_a_files_model_leaves_its_key_behind(cli, server, other):
    data = as_file(toy.tasks())
    Path("evograft.toml").write_text('[reflector]\nmodel = "anthropic:big"\napi_key_env = "OTHER"')
    cli("evolve", data, "--model", "openai:small", "--reflector", "openai:next", *SHORT)
    assert '"next"' in sent(server, "model")
    assert not any(KEY in str(each.headers) for each in server.requests)


@pytest.mark.thorough
def test_one_more_setting_leaves_a_role_at_its_address(cli, server, other):
    Path("evograft.toml").write_text(f"""
        data = "{as_file(toy.tasks())}"
        [model]
        model = "openai:small"
        base_url = "{other.url}"
        api_key_env = "OTHER"
        max_tokens = 77
    """)
    cli("evolve", "--model-setting", "max-tokens=88", *SHORT)
    assert other.requests[0].body["max_tokens"] == 88
    other.requests.clear()
    cli("resume", "run", "--max-calls", 80, "--model-setting", "max_tokens=")
    assert min(each.body["max_tokens"] for each in other.requests) > 88
    assert all(KEY in str(each.headers) for each in other.requests)
    assert not server.requests


@pytest.mark.slow
def test_a_setting_that_is_repeated_applies_to_the_new_model(cli, server, other):
    same = "--reflector-setting", f"base_url={other.url}"
    Path("evograft.toml").write_text(f'[reflector]\nmodel = "openai:big"\nbase_url = "{other.url}"')
    models = "--model", "openai:small", "--reflector", "openai:next"
    cli("evolve", as_file(toy.tasks()), *models, *same, *SHORT)
    assert (sent(server, "model"), sent(other, "model")) == ({'"small"'}, {'"next"'})


@pytest.mark.slow
def test_a_replaced_model_leaves_its_price_and_address_behind(cli, server, other, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    Path("evograft.toml").write_text(
        f'model = "anthropic:own"\nprice = "0,0"\napi_base = "{other.url}"'
    )
    printed = cli("evolve", as_file(toy.tasks()), "--model", "openai:gpt-6.1-terra", *SHORT)
    assert json.loads(printed.out)["usage"]["cost"] > 0
    assert not other.requests


@pytest.mark.slow
def test_the_price_of_a_programs_model_is_not_its_reflectors(server):
    given = {"model": "openai:own", "price": Price(0, 0), "reflector": "openai:gpt-6.1-terra"}
    server.answer = lambda prompt: "```python\nx = 2\n```"
    result = evolve_program("x = 1\n", lambda path: 1.0, iterations=1, sandbox="process", **given)
    assert result.usage.cost > 0


@pytest.mark.slow
def test_a_role_on_another_host_shares_no_key_or_price(cli, server, other, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    settings = {"base_url": other.url, "api_key": KEY, "headers": {"x-key": KEY}, "price": (0, 0)}
    result = evolve(
        as_file(toy.tasks()),
        model="openai:gpt-6.1-terra",
        model_settings=settings,
        reflector_settings={"base_url": server.url.replace("127.0.0.1", "localhost")},
        max_calls=40,
    )
    assert result.usage.cost > 0
    assert not any(KEY in str(each.headers) for each in server.requests)


@pytest.mark.slow
def test_a_shared_model_keeps_its_own_address_beside_api_base(cli, server, other):
    own = "--model", "openai:small", "--model-setting", f"base_url={other.url}"
    cli("evolve", as_file(toy.tasks()), *own, "--api-base", server.url, *SHORT)
    assert not server.requests


def test_anthropics_key_is_not_sent_to_a_roles_own_server(cli, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    own = "--model", "anthropic:kimi", "--model-setting", "base_url=https://models.invalid"
    printed = cli("evolve", as_file(toy.tasks()), *own, "--dry-run", status=2)
    assert "would be sent ANTHROPIC_API_KEY" in printed.err


def test_the_judge_is_a_model_of_its_own(cli, server, other):
    other.answer = lambda prompt: "Score: 7"
    judge = "--judge", "openai:strict", "--judge-setting", f"base_url={other.url}"
    printed = cli("evolve", as_file(toy.tasks()), "--model", "openai:small", *judge, *SHORT)
    assert "scorer 'judge'" in printed.err
    assert (sent(server, "model"), sent(other, "model")) == ({'"small"'}, {'"strict"'})


def test_a_role_with_no_model_shares_the_address_and_not_the_sampling(cli, server, other):
    settings = f"base_url={other.url}", "temperature=0", 'response_format={"type": "json_object"}'
    flags = [word for each in settings for word in ("--model-setting", each)]
    own = "--reflector-setting", "reasoning_effort=high"
    cli("evolve", as_file(toy.tasks()), "--model", "openai:small", *flags, *own, *SHORT)
    names = "temperature", "response_format", "reasoning_effort"
    kinds = {tuple(name for name in names if name in each.body) for each in other.requests}
    assert kinds == {("temperature", "response_format"), ("reasoning_effort",)}
    assert not server.requests


def test_the_teacher_fills_a_learners_models(server):
    given = {"env": "shop", "model": "openai:m", "teacher": "openai:wise", "judge": "openai:strict"}
    settings = build(TaskRunConfig(**given, method="agentevolver"), load_models=False).settings
    assert {settings.questioner.name, settings.navigator.name, settings.attributor.name} == {"wise"}
    assert settings.judge.name == "strict"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (f"--reflector-setting api_key={KEY}", "api_key_env=NAME"),
        (f"--reflector-setting api_key_env={KEY}", "names a variable, which is not set"),
        ("--reflector-setting api_key_env=MISSING_KEY", "MISSING_KEY, which is not set"),
        ("--model-setting base_url=https://models.invalid/v1", "would be sent OPENAI_API_KEY"),
        ("--model-setting temprature=0", "temperature"),
        ("--model-setting price=cheap", "dollars per million"),
        ("--teacher openai:wise", "default has no teacher"),
        ("--judge openai:strict --score exact", "Nothing would use the judge"),
    ],
)
def test_a_bad_setting_is_named_before_any_call(flags, said, cli, server):
    command = "evolve", as_file(toy.tasks()), "--model", "openai:small", "--dry-run"
    printed = cli(*command, *flags.split(), status=2)
    assert said in printed.err
    assert KEY not in printed.err
    assert not server.requests


def test_settings_need_a_named_model():
    with pytest.raises(InputError, match="Add judge="):
        toy.go(judge_settings={"temperature": 0})


@pytest.mark.parametrize(
    "setting", ["base_url={url}?api_key={key}", 'headers={{"x-api-key": "{key}"}}']
)
def test_a_key_inside_a_setting_is_not_saved(setting, cli, server):
    given = "--model-setting", setting.format(url=server.url, key=KEY)
    cli("evolve", as_file(toy.tasks()), "--model", "openai:small", *given, *SHORT)
    assert not any(KEY.encode() in f.read_bytes() for f in Path("run").rglob("*") if f.is_file())
    assert "add --model-setting" in cli("resume", "run", "--max-calls", 60, status=2).err
    cli("resume", "run", "--max-calls", 60, *given)


@pytest.mark.slow
def test_a_credential_in_a_header_of_any_name_is_not_saved(cli, server):
    headers = {
        "Helicone-Auth": "credential-0001",
        "X-Gateway": "Bearer credential-0002",
        "Cookie": "id=credential-0003; theme=dark",
    }
    given = "--model-setting", f"headers={json.dumps(headers)}"
    cli("evolve", as_file(toy.tasks()), "--model", "openai:small", *given, *SHORT)
    assert str(server.requests[0].headers).count("credential-") == 3
    assert not any(b"credential-" in f.read_bytes() for f in Path("run").rglob("*") if f.is_file())
