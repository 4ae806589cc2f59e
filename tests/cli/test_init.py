import json
import tomllib
from itertools import count
from pathlib import Path

import pytest

from evograft.dataloader import read_rows
from tests.servers import BAD_KEY, rate_limit

MODEL = ("--model", "openai:gpt-4o-mini")
SUMS = "question,answer\n" + "".join(f"What is {n} + 1?,{n + 1}\n" for n in range(40))


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def settings():
    return tomllib.loads(Path("evograft.toml").read_text())


@pytest.fixture
def server(server):
    numbers = count()

    def draft(prompt):
        cases = [{"input": f"Double {n}.", "answer": 2 * n} for n in map(next, [numbers] * 20)]
        return "\n".join(map(json.dumps, cases)) if "test cases" in prompt else "2"

    server.answer = draft
    return server


@pytest.fixture
def skill():
    write("my skill/SKILL.md", "---\nname: doubler\ndescription: Doubles.\n---\nDouble it.\n")
    return "my skill"


def test_a_data_file_gives_settings_that_evolve_runs(cli, server):
    write("sums.csv", SUMS)
    assert "40 rows: prompt 'question', gold 'answer', scorer 'number'" in cli("init", *MODEL).out
    assert (settings()["data"], settings()["max_calls"]) == ("sums.csv", 600)
    assert not server.requests
    assert json.loads(cli("evolve", "--max-calls", 20, "--json").out)["sealed_tasks"]


def test_awkward_values_come_back_as_they_were(cli):
    odd = 'a "b" \\ \x7f\x1b é 😀\nmax_calls = 1'
    write(name := '~it\'s "x".jsonl', json.dumps({odd: "hi", "answer": "yes"}))
    cli("init", name, "--prompt", odd, "--goal", odd, "--start", odd)
    found = settings()
    assert found["prompt"] == found["goal"] == found["start"] == odd
    assert (found["data"], found["max_calls"]) == (f"./{name}", 600)


def test_free_text_is_left_to_a_judge(cli):
    write("a.csv", "question,answer\nWhy?,Because of many things that take a while to tell\n")
    assert "a model will grade" in cli("init", "a.csv").out
    assert settings()["score"] == "judge"


def test_a_folder_gets_its_cases_and_commented_commands(cli, server, skill):
    write(f"{skill}/evals/cases.csv", SUMS)
    cli("init", skill, *MODEL)
    assert (settings()["start"], settings()["data"]) == (skill, f"{skill}/evals/cases.csv")
    assert "Double it." in json.loads(cli("evolve", "--dry-run", "--json").out)["prompt"]
    lines = Path("evograft.toml").read_text().splitlines()
    every = tomllib.loads("\n".join(line.removeprefix("# ") for line in lines if " = " in line))
    assert {"run_cmd", "score_cmd", "frozen", "max_cost"} <= every.keys() - settings().keys()


def test_drafts_fill_in_for_a_folder_with_no_cases(cli, server, skill):
    assert "no cases yet" in cli("init", skill, *MODEL).out
    before = Path("evograft.toml").read_text()
    printed = cli("init", skill, "--draft", 30, "--goal", "Arithmetic", *MODEL)
    assert "at most 4 calls" in printed.err
    assert f"Spent 2 calls, {server.tokens:,} tokens and $0.000" in printed.out
    assert "only as good as the drafts" in printed.out
    rows = read_rows("cases.jsonl")
    assert len(rows) == 30 and all("model-labelled" in row["origin"] for row in rows)
    assert all(text in server.requests[1].prompt for text in ("Arithmetic", "Double it.", "ble 19"))
    assert Path("evograft.toml").read_text() == before
    cli("evolve", "--dry-run")


def test_duplicates_and_junk_are_dropped_and_the_cap_holds(cli, server):
    server.answer = lambda prompt: (
        '```json\n[{"input": "Hi there", "answer": "a"}, {"answer": "b", "input": "hi  THERE!"}'
        ',{"input": "x", "answer": ""}, {"input": "y"}, {"input": "z", "answer": 0}, {"input": "cu'
    )
    server.inject(rate_limit())
    assert "Drafted 2 of 5" in cli("init", "--goal", "Greet", "--draft", 5, *MODEL).out
    assert [row["input"] for row in read_rows("cases.jsonl")] == ["Hi there", "z"]
    assert len(server.requests) == 3


def test_what_was_paid_for_survives_a_later_failure(cli, server, skill):
    server.inject(None, BAD_KEY)
    printed = cli("init", skill, "--draft", 60, *MODEL, status=1)
    assert "Drafted 20 of 60" in printed.out and "OPENAI_API_KEY" in printed.err
    assert len(read_rows(settings()["data"])) == 20 and len(server.requests) == 2


def test_a_draft_that_gives_nothing_leaves_nothing(cli, server):
    server.answer = lambda prompt: "I would rather not."
    printed = cli("init", "--goal", "Greet", "--draft", 5, *MODEL, status=1)
    assert "Spent 3 calls" in printed.out and "no usable case" in printed.err
    assert not [*Path().iterdir()]


def test_no_key_or_hidden_file_reaches_the_model(cli, server, skill, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "LEAK-from-the-environment")
    for name in (".env", ".git/config", "secrets.txt", "prod.env", "app.json", "../outside.md"):
        write(f"{skill}/{name}", "LEAK")
    Path(skill, "link.md").symlink_to("../outside.md")
    write(
        f"{skill}/run.py",
        'shown("LEAK-from-the-environment", "sk-LEAK0123456789ab", "db://me:LEAK@host")\n'
        'password = "LEAK-1234"\n',
    )
    write(f"{skill}/deploy.py", "-----BEGIN RSA PRIVATE KEY-----\nLEAK\n")
    write(f"{skill}/client.py", 'connect("sk-LEAK0123456789abcdef")')
    cli("init", skill, "--draft", 5, *MODEL)
    (request,) = server.requests
    assert "shown(" in request.prompt and "LEAK" not in request.prompt


@pytest.mark.parametrize(
    ("existing", "arguments", "said"),
    [
        ("evograft.toml", ["sums.csv"], "overwrites nothing"),
        ("cases.jsonl", ["--goal", "x", "--draft", 5, *MODEL], "overwrites nothing"),
        ("more.csv", [], "several files of tasks (more.csv, sums.csv)"),
        ("p.md", ["typo.csv"], "no file or folder typo.csv"),
        ("p.md", ["sums.csv", "--start", "typo.md"], "Cannot read typo.md"),
        ("p.md", ["sums.csv", "--gold", "answr"], "Did you mean 'answer'"),
        ("p.md", ["sums.csv", "--score", "choice"], "cannot be scored"),
        ("p.md", ["sums.csv", "--goal", "dummy-openai-key-0000"], "secret key"),
        ("p.md", ["sums.csv", "--model", "gpt-5"], "does not name a model"),
        ("p.md", ["sums.csv", "--draft", 5, *MODEL], "holds cases already"),
        ("p.md", ["p.md", "--draft", 5], "--model"),
        ("p.md", ["p.md", "--draft", 201, *MODEL], "from 1 to 200"),
        (".env", [".env", "--draft", 5, *MODEL], "not sent"),
    ],
)
def test_bad_input_changes_and_spends_nothing(cli, server, existing, arguments, said):
    write("sums.csv", SUMS)
    write(existing, "mine")
    assert said in cli("init", *arguments, status=2).err
    assert {file.name for file in Path().iterdir()} == {"sums.csv", existing}
    assert Path(existing).read_text() == "mine" and not server.requests
