"""Keys reach no model, run folder or message, and their redaction changes no score."""

import subprocess
from pathlib import Path

import pytest

from evograft import FileTree, InputError, RunStopped, Task, evolve_program, scripted
from evograft.core import secrets
from evograft.core.secrets import is_secret_file, redact, remember_env_secrets
from tests import servers, toy
from tests.programs import toy as programs

PRIVATE_KEY = "-----BEGIN RSA PRIVATE " + "KEY-----\nMARKERb3BlbnNzaC1rZXk\n"
SECRET_FILES = {
    **dict.fromkeys(
        [
            *["prod.env", ".env.local", "credentials.json", "id_rsa", "deploy/id_ed25519_work"],
            *["tls.pem", "Secrets.YAML", "client_secret_12.json", ".aws/config", "db-password.txt"],
            "secrets/db",
        ],
        b"MARKER",
    ),
    "notes.md": PRIVATE_KEY.encode("utf-16"),
    "account.json": f'{{"k": "{PRIVATE_KEY}"}}'.replace("\n", "\\n").encode(),
    "client.py": b'KEY = "sk-' + b'MARKER9fQ2x7Lm4Zp8Rt1Vw3"\n',
    "config.yaml": b"db:\n  password: MARKER7x9q\n",
    "settings.toml": b'url = "postgres://app:MARKER7x9q@db/app"\n',
}
ORDINARY_FILES = {
    "secrets.py": 'HEADER = "-----BEGIN PRIVATE KEY-----\\n" + body\ntoken = read_token(argv1)\n',
    "credentials.md": "Set OPENAI_API_KEY=sk-your-key-goes-right-here-123.\n",
    "cacert.pem": "-----BEGIN CERTIFICATE-----\nMIIB\n",
    "id_rsa.pub": "ssh-rsa AAAA\n",
    "keys.json": '{"password": "Password", "max_token": 100000000, "api_key": "${API_KEY}"}',
    "tokenizer.json": '{"eos_token": "<|endoftext|>"}',
    "app.env.ts": "export const task = 'risk-assessment-of-the-year-2024';\n",
    "environment.yml": "name: sk-learn-with-a-long-plain-name\n",
}


@pytest.fixture(autouse=True)
def with_no_secret_from_another_test(monkeypatch):
    monkeypatch.setattr(secrets, "_known", [])
    monkeypatch.setattr(secrets, "_short", frozenset())


def saved(folder="run"):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


def write_rows():
    rows = "".join(f"{task.prompt},{task.gold}\n" for task in toy.tasks(30))
    Path("rows.csv").write_text(f"question,answer\n{rows}")


@pytest.fixture
def app():
    for name, data in SECRET_FILES.items():
        (file := Path("app", name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    for name, text in ORDINARY_FILES.items():
        Path("app", name).write_text(text)
    Path("app/link.txt").symlink_to("prod.env")
    return Path("app")


def test_secret_files_are_told_from_ordinary_ones(app):
    found = {str(f.relative_to(app)) for f in app.rglob("*") if f.is_file() and is_secret_file(f)}
    assert found == {*SECRET_FILES, "link.txt"}


def test_secret_files_in_the_start_are_left_out_and_named(cli, server, app):
    write_rows()
    server.answer = lambda _: "no"
    flags = "--model", "openai:toy", "--max-calls", 40, "--run-dir", "run"
    printed = cli("evolve", "rows.csv", "--start", app, *flags)
    assert all(name in printed.err for name in SECRET_FILES)
    assert "read_token" in server.requests[0].prompt
    assert not any("MARKER" in request.prompt for request in server.requests)
    assert b"MARKER" not in saved()


def test_secret_files_of_a_task_are_left_out_or_refused(app):
    Path("skill").mkdir()
    Path("skill/a.md").write_text("Be safe.")
    copied = set()

    def go(files):
        return toy.go(
            tasks=[Task(f"q{n}", "yes", fields={"files": files}) for n in range(30)],
            run=lambda folder, _: copied.update(f.name for f in folder.glob("app/*")) or "yes",
            strategy=FileTree("skill"),
            max_calls=20,
        )

    assert "app/prod.env" in " ".join(go("app").notes)
    assert copied == {*ORDINARY_FILES}
    with pytest.raises(InputError, match="app/id_rsa"):
        go("app/id_rsa")


def test_git_does_not_stage_a_run_folder():
    subprocess.run(["git", "init", "-q"], check=True)
    for run_dir in (None, "runs/a"):
        toy.go(run_dir=run_dir, max_calls=20)
    staged = subprocess.run(["git", "add", "-An"], check=True, capture_output=True)
    assert not staged.stdout + staged.stderr


@pytest.mark.parametrize("key", ["sk-abc12345", "opensesame", "sk-1234"])
def test_a_short_key_that_a_server_repeats_is_redacted(cli, server, monkeypatch, key):
    write_rows()
    monkeypatch.setenv("OPENAI_API_KEY", key)
    server.inject(*[servers.error(401, f"Incorrect API key provided: {key}.")] * 20)
    failed = cli("evolve", "rows.csv", "--model", "openai:toy", "--run-dir", "run", status=1)
    cli("report", "run")
    assert "[redacted]" in failed.err
    assert key not in failed.err + cli("status", "run").out
    assert key.encode() not in saved()


def test_a_short_key_in_the_error_of_a_users_own_client_is_redacted(monkeypatch):
    def reward(*_):
        raise PermissionError("401: opensesame is no key")

    monkeypatch.setenv("ACME_API_KEY", "opensesame")
    with pytest.raises(RunStopped, match=r"\[redacted\] is no key"):
        toy.go(reward=reward, run_dir="run")
    assert b"opensesame" not in saved()


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("S3_KEY_PREFIX", "customer-support", False),
        ("CACHE_KEY", "customer_support_v2", False),
        ("TOKEN_URL", "https://auth.example.com/oauth/token", False),
        ("SECRET_NAME", "prod/CustomerSupport", False),
        ("OPENAI_API_KEY", "not-needed", False),
        ("COSMOS_PRIMARY_KEY", "9fQ2x7Lm4Zp8Rt1Vw3==", True),
        ("ENCRYPTION_KEY", "correct-horse-battery", True),
        ("PASSWORD_OF_DB", "correct-horse-battery", True),
    ],
)
def test_a_setting_is_told_from_a_secret(name, value, is_secret):
    remember_env_secrets({name: value})
    assert (redact(value) != value) == is_secret


@pytest.mark.thorough
def test_a_right_program_that_holds_a_settings_value_is_measured_as_written(monkeypatch):
    monkeypatch.setenv("S3_KEY_PREFIX", "customer-support")
    result = evolve_program(
        "x = ''\n",
        lambda path: float("-support" in Path(path).read_text()),
        model=scripted("```python\nx = 'customer-support'\n```"),
        iterations=1,
    )
    assert (result.rendered, result.final_reward) == ("x = 'customer-support'\n", 1)


def test_an_output_that_holds_a_secret_is_scored_as_it_is_and_saved_redacted(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", secret := "correct-horse-battery")
    result = toy.go(
        run=lambda *_: f"It is {secret}.",
        reward=lambda _, output: float(secret not in output),
        run_dir="run",
        max_calls=40,
    )
    assert result.final_reward == 0
    assert secret.encode() not in saved()


def test_a_proposal_that_holds_a_secret_is_rejected_and_not_altered(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", secret := "correct-horse-battery")
    result = toy.go(propose=lambda *given: f"{toy.propose(*given)} {secret}", max_calls=60)
    assert (result.rendered, [*result.outcomes()]) == (toy.START, ["private_data"])


@pytest.mark.parametrize("query", ["key=a-long-key-0123456789", "api-version=1&code=ab%2Bcd"])
@pytest.mark.thorough
def test_resume_asks_for_a_key_that_was_in_the_url(cli, server, query):
    Path("start.py").write_text("x = 0\n")
    Path("evaluator.py").write_text(programs.EVALUATOR)
    server.answer = programs.add_one
    url = f"{server.environment['OPENAI_BASE_URL']}?{query}"
    flags = "--model", "openai:toy", "--api-base", url, "--run-dir", "run"
    cli("program", "start.py", "evaluator.py", *flags, "-i", 1)
    assert "--api-base" in cli("resume", "run", "-i", 2, status=2).err
    assert len(server.requests) == 1
    cli("resume", "run", "-i", 2, "--api-base", url)
    assert len(server.requests) == 2
    assert query.rpartition("=")[2].encode() not in saved()
