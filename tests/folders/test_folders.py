import json
import os
from pathlib import Path

import pytest
import skills_ref
from hypothesis import given
from hypothesis import strategies as st

from evograft import Artifact, FileTree, InputError, Rejected, Task, evolve, scorer
from evograft.strategies.tree import find_skill_faults
from tests import toy

pytestmark = pytest.mark.thorough

FRONT = "---\nname: units\ndescription: Converts units.\n---\n"
SCRIPT = """\
factor=$(grep "^$(cat) " references/factors.txt | cut -d' ' -f3)
echo "${factor:-unknown}"
"""
FACTORS = {"foot": "12", "yard": "36", "mile": "63360"}
LOGO = bytes(range(256))
SKILL_MD = f"{FRONT}\nRun scripts/convert.sh.\n\nBe brief.\n"


@pytest.fixture
def skill():
    files = {
        "SKILL.md": SKILL_MD.encode(),
        "scripts/convert.sh": SCRIPT.replace("$(cat)", "$(cut -d' ' -f1)").encode(),
        "references/factors.txt": b"# Inches\n\ninch is 1\n",
        "references/old.md": b"Obsolete.\n",
        "references/dos.txt": b"\xef\xbb\xbfcaf\xc3\xa9\r\n",
        "assets/logo.png": LOGO,
        "tests/expected.txt": b"for our eyes only\n",
        ".gitignore": b"*.tmp\n",
        ".env": b"KEY=1\n",
    }
    for name, data in files.items():
        Path("units", name).parent.mkdir(parents=True, exist_ok=True)
        Path("units", name).write_bytes(data)
    return Path("units")


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def reflect(prompt):
    if "<case>" not in prompt:  # the run's first request, which checks the model
        return "OK"
    unit = prompt.partition("Input: ")[2].split()[0]
    note = "\n  # new.sh replaces old.md" * (unit == "mile")  # so that the three are one edit
    edit = f'<add part="references/factors.txt">{unit} is {FACTORS[unit]}{note}</add>'
    if unit == "mile":
        edit += '<delete part="references/old.md"/><add part="scripts/new.sh">#!/bin/sh</add>'
    return edit


EVOLVE = "evolve", "units/cases.csv", "--start", "units", "--model", "openai:toy", "--no-examples"
RUN = *EVOLVE, "--run-cmd", "sh scripts/convert.sh", "--workers", 2, "--run-dir", "run"


@pytest.fixture
def server(skill, server):
    rows = [f"{u} $(touch pwned) {n},{gold}\n" for u, gold in FACTORS.items() for n in range(12)]
    (skill / "cases.csv").write_text("".join(["question,answer\n", *rows]))
    server.answer = reflect
    return server


def test_a_skill_improves_through_a_command_and_is_applied_over_the_users_edit(cli, server, skill):
    before = contents(skill)
    printed = cli(*RUN, "--frozen", "tests", "--max-calls", 150, "--lockstep")
    assert "0.000 -> 1.000" in printed.out
    assert "Sandbox: bubblewrap" in printed.err
    shown = "".join(request.prompt for request in server.requests)
    assert not any(text in shown for text in ("our eyes", "question,answer", "KEY=1"))
    assert "yard is 36" in toy.git("run", "show", "stable:references/factors.txt")

    (skill / "references/factors.txt").write_text("# In inches, mine\n\ninch is 1\n")
    (skill / "references/old.md").write_text("Needed after all.\n")
    edited = contents(skill)
    assert "old.md has changed" in cli("apply", "run", status=1).err
    cli("apply", "run", "--to", "copy")
    assert contents(skill) == edited
    assert contents(Path("copy"))["assets/logo.png"] == LOGO
    assert "mine" not in Path("copy/references/factors.txt").read_text()

    (skill / "references/old.md").write_text("Obsolete.\n")
    assert "+mile is 63360" in cli("apply", "run", "--dry-run").out
    assert (skill / "references/old.md").exists()
    cli("apply", "run")
    after = contents(skill)
    factors = after.pop("references/factors.txt").decode()
    assert all(text in factors for text in ("mine", "foot is 12", "yard is 36", "mile is 63360"))
    assert after.pop("scripts/new.sh") == b"#!/bin/sh\n"
    assert os.access(skill / "scripts/new.sh", os.X_OK)
    assert after == {
        k: v for k, v in before.items() if k[:12] not in ("references/f", "references/o")
    }
    assert skills_ref.validate(skill) == []
    assert "already holds" in cli("apply", "run").out
    assert json.loads(cli("resume", "run", "--max-calls", 160, "--json").out)["final_reward"] == 1


def test_a_command_scores_and_its_feedback_reaches_the_reflector(cli, server):
    Path("score.py").write_text(
        "import json, sys\ncase = json.load(sys.stdin)\n"
        "print(json.dumps({'reward': case['output'] == case['gold'], 'feedback': 'Look it up.'}))"
    )
    flags = "--score-cmd", "python -S score.py", "--max-calls", 30
    assert "Sandbox" in cli(*RUN, *flags, "--dry-run").out
    assert json.loads(cli(*RUN, *flags, "--json").out)["baseline_reward"] == 0
    assert "Feedback: Look it up." in server.requests[1].prompt


@pytest.mark.parametrize("command", ["sh scripts/convrt.sh", "no-such-agent", "cat | wc", " "])
def test_a_command_that_cannot_run_is_refused_before_any_call(cli, server, command):
    cli(*EVOLVE, "--run-cmd", command, status=2)
    assert not server.requests


def test_a_scorer_that_prints_no_reward_stops_the_run_until_it_is_mended(cli, server):
    Path("score.sh").write_text("echo fine")
    assert "has to print one" in cli(*RUN, "--score-cmd", "sh score.sh", status=1).err
    Path("score.sh").write_text("echo 1")
    assert "score.sh" in cli("resume", "run", "--max-calls", 30).out


def test_a_command_gets_a_fresh_copy_with_its_tasks_files_and_cannot_read_the_answers(cli, server):
    rows = []
    for n in range(10):
        Path(f"in/{n}").mkdir(parents=True)
        Path(f"in/{n}/data.txt").write_text(f"word{n}")
        rows.append(
            json.dumps({"question": f"q{n}", "answer": f"word{n}", "files": [f"in/{n}/data.txt"]})
        )
    Path("cases.jsonl").write_text("\n".join(rows))
    Path("agent.sh").write_text(
        f"cat in/*/* left {Path.cwd()}/cases.jsonl {Path.cwd()}/in/*/*; echo x > left"
    )
    flags = "--start", "units", "--run-cmd", "sh agent.sh", "--model", "openai:toy", "--json"
    flags += "--score", "exact"  # so that any further text shows
    result = json.loads(cli("evolve", "cases.jsonl", *flags, "--run-dir", "run").out)
    assert (result["baseline_reward"], result["stop_reason"]) == (1, "solved")
    Path("in/3/data.txt").write_text("changed")
    assert "tasks' files" in cli("resume", "run", status=2).err
    Path("in/3/data.txt").unlink()
    assert "'in/3/data.txt', which is not in" in cli("resume", "run", status=2).err


@pytest.mark.parametrize(("spec", "place"), [("claude-code", ".claude"), ("codex", ".agents")])
def test_a_coding_agent_finds_the_skill_where_it_looks(cli, skill, monkeypatch, spec, place):
    text = f"$(head -2 {place}/skills/units/SKILL.md | tail -1)"
    replies = {
        "claude": [{"result": text}],
        "codex": [
            {"type": "item.completed", "item": {"type": "agent_message", "text": text}},
            {"type": "turn.completed"},
        ],
    }
    Path("bin").mkdir()
    for name, lines in replies.items():
        Path("bin", name).write_text(
            "\n".join(["#!/bin/sh", "cat <<END", *map(json.dumps, lines), "END\n"])
        )
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")
    Path("cases.csv").write_text(
        "question,answer\n" + "".join(f"q{n},name: units\n" for n in range(6))
    )
    printed = cli("evolve", "cases.csv", "--start", "units", "--model", spec, "--json")
    assert json.loads(printed.out)["baseline_reward"] == 1


@pytest.mark.parametrize("asynchronous", [False, True])
def test_in_python_run_receives_a_staged_copy(skill, asynchronous):
    copies = []

    def run(folder, task):
        copies.append(folder)
        return "yes" if (folder / "notes.md").exists() else "no"

    async def run_async(folder, task):
        return run(folder, task)

    result = evolve(
        [Task(f"q{n}", "yes") for n in range(30)],
        scorer("exact"),
        run=run_async if asynchronous else run,
        propose=lambda files, *_: {
            "notes.md": files["references/old.md"],
            "references/old.md": None,
        },
        strategy=FileTree(skill),
        max_calls=60,
    )
    assert len(set(copies)) == len(copies)
    assert not any(copy.exists() for copy in copies)
    expected = contents(skill)
    expected["notes.md"] = expected.pop("references/old.md")
    del expected[".env"]
    assert contents(result.write_to("best")) == expected


def test_every_proposal_that_breaks_the_front_matter_is_counted(skill):
    broken = (SKILL_MD.replace("units\n", f"units\nversion{n}: 1\n") for n in range(999))
    result = evolve(
        [Task(f"q{n}", "yes") for n in range(30)],
        scorer("exact"),
        run=lambda *_: "no",
        propose=lambda *_: {"SKILL.md": next(broken)},
        strategy=FileTree(skill),
        n_workers=1,
        rounds=5,
    )
    assert result.outcomes() == {"invalid_skill": 5}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"../outside.md": "x"}, "bad_path"),
        ({"/tmp/outside.md": "x"}, "bad_path"),
        ({".claude/settings.json": "{}"}, "bad_path"),
        ({"assets/logo.png/x": "x"}, "bad_path"),
        ({"assets/logo.png": "x"}, "frozen_file"),
        ({"tests/expected.txt": "x"}, "frozen_file"),
        ({"tests/new.txt": "x"}, "frozen_file"),
        ({"SKILL.md": None}, "protected_text"),
        ({"SKILL.md": SKILL_MD.replace("units\n", "other\n")}, "invalid_skill"),
        (
            {"SKILL.md": SKILL_MD.replace("units\n", "units\nallowed-tools: Bash\n")},
            "invalid_skill",
        ),
        ({"more/SKILL.md": "No front matter."}, "invalid_skill"),
    ],
)
def test_an_edit_cannot_go_everywhere(skill, change, reason):
    tree = FileTree(skill, frozen="tests", protect="Be brief.")
    start = Artifact(tree.initial())
    with pytest.raises(Rejected) as rejection:
        tree.check(start.apply(tree.to_diff(start, change)))
    assert rejection.value.reason == reason


def finished(skill, changes):
    def run(folder, _):  # each change earns a share, or else the search may drop one as useless
        tried, start = contents(folder), contents(skill)
        return str(sum(tried.get(name) != start.get(name) for name in changes) / len(changes))

    return evolve(
        [Task(f"q{n}", "yes") for n in range(30)],
        lambda _, output: float(output),
        run=run,
        propose=lambda *_: changes,
        strategy=FileTree(skill),
        max_calls=60,
        asynchronous=False,
        run_dir="run",
    )


def test_an_edited_file_keeps_its_encoding_and_line_ends_when_tried_and_when_applied(cli, skill):
    (skill / ".env").unlink()
    (skill / "latin.txt").write_bytes(b"caf\xe9\n")
    result = finished(skill, {"references/dos.txt": "café\nthé\n", "latin.txt": "thé\n"})
    tried = contents(result.write_to("best"))
    assert tried["references/dos.txt"] == "\ufeffcafé\r\nthé\r\n".encode()
    assert tried["latin.txt"] == b"th\xe9\n"
    cli("apply", "run", "--to", skill)
    assert contents(skill) == tried


@pytest.mark.parametrize("mine", ["lib", "lib/x.txt"])
def test_a_file_of_the_users_in_the_way_of_a_new_one_stops_the_whole_apply(cli, skill, mine):
    (skill / ".env").unlink()
    finished(skill, {"a.txt": "new\n", "lib/x.txt": "new\n", "references/old.md": None})
    (skill / mine).parent.mkdir(exist_ok=True)
    (skill / mine).write_text("mine\n")
    before = contents(skill)
    assert "nothing was written" in cli("apply", "run", "--to", skill, status=1).err
    assert contents(skill) == before


def test_a_script_may_gain_a_line_that_it_has_already(skill):
    (skill / ".env").unlink()
    twice = {"scripts/convert.sh": (skill / "scripts/convert.sh").read_text() * 2}
    assert finished(skill, twice).verdict == "improved"


def test_a_copy_of_the_data_in_the_folder_is_refused(cli, server, skill):
    (skill / "cases.csv.bak").write_bytes((skill / "cases.csv").read_bytes())
    assert "cases.csv.bak holds at least" in cli(*RUN, status=2).err


def test_bad_folders_are_named(skill):
    with pytest.raises(InputError, match="not one"):
        FileTree(skill / "SKILL.md")
    with pytest.raises(InputError, match="matches no file"):
        FileTree(skill, frozen=["test"])


LINES = [
    "name: units", "name: Units", "name: un--its", f"name: {'u' * 65}", "description: Fine.",
    "description: a: b", "description: ''", f"description: {'d' * 1025}", "description: a --- b",
    "description: [a]", "description: &a b", "description: >\n  Folded.", "license: MIT",
    f"compatibility: {'c' * 501}", "metadata:\n  version: 1", "metadata: {a: b}", "version: 1",
    "---",
]  # fmt: skip


def test_what_we_take_for_valid_the_reference_validator_does_too(skill):
    @given(st.lists(st.sampled_from(LINES), max_size=2), st.booleans())
    def check(lines, described):
        head = ["---", "name: units", *["description: Fine."] * described, *lines, "---", "Body."]
        (skill / "SKILL.md").write_text(text := "\n".join(head))
        assert [*find_skill_faults(text, "units")] or not skills_ref.validate(skill)

    check()
    assert not [*find_skill_faults(SKILL_MD, "units")]
