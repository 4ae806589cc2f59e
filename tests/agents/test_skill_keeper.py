"""Hermes Agent's skill creation."""

import threading
from pathlib import Path

import pytest
from skills_ref import validate

from evograft import SkillKeeper, scripted
from tests.agents.stage import agent, sent, skill

DAY = 86_400
OWN = "metadata:\n  written-by: agent\n"
CREATE = "manage_skill('create', 'counting', 'Add once.', 'For totals: --- any')"


def working(*rounds):
    return agent([reply for n in rounds for reply in [*["add(1)"] * n, "Answer: ok"]])


def given(name, more=""):
    (folder := Path("kit/skills", name)).mkdir(parents=True)
    (folder / "SKILL.md").write_text(skill(name, "Step one.", more))
    return folder / "SKILL.md"


def test_the_tenth_round_brings_one_review_after_the_reply_and_apart_from_it():
    replied, solver, replies = threading.Event(), working(4, 5, 1, 0), [CREATE, "Saved."]
    reviewer = scripted(lambda _: replied.wait(30) and replies.pop(0))
    for _ in range(2):  # the count is kept in the folder
        (keeper := SkillKeeper(solver, "kit", reviewer=reviewer))("Go.")
        keeper.wait()
    assert not reviewer.requests
    assert keeper("Count on.") == "ok"
    replied.set()
    keeper.wait()
    keeper("Go.")
    keeper.wait()
    assert len(reviewer.requests) == 2
    assert "Count on.\nadd(amount=1) -> 1" in reviewer.requests[0].messages[1]["content"]
    assert not validate(Path("kit/skills/counting"))
    assert "- counting: For totals" in sent(solver)[-1]
    assert "Saved." not in str(sent(solver))


def test_managing_a_skill_resets_the_count_and_zero_turns_reviews_off():
    reviewer = scripted("Nothing.")
    busy = agent([*["add(1)"] * 9, CREATE, "add(1)", "Answer: ok"])
    for solver, every in ((busy, 10), (working(12), 0)):
        (keeper := SkillKeeper(solver, "kit", reviewer=reviewer, every=every))("Go.")
        keeper.wait()
    assert not reviewer.requests
    assert Path("kit/skills/counting/SKILL.md").exists()


@pytest.mark.parametrize(
    ("calls", "said"),
    [
        (["manage_skill('patch', 'own', 'Two.', old='one.')"], "Read SKILL.md first"),
        (["read_skill('users')", "manage_skill('delete', 'users')"], "user's own"),
        (["read_skill('pinned')", "manage_skill('rewrite', 'pinned', 'New.')"], "pinned"),
        (["manage_skill('create', 'a--b', 'Text.', 'About.')"], "single hyphens"),
        ([f"manage_skill('create', '{'a' * 65}', 'Text.', 'About.')"], "64 characters"),
        (["manage_skill('write_file', 'own', 'Text.', file='../../agent.py')"], "cannot be the"),
        (
            [
                "read_skill('own')",
                "manage_skill('patch', 'own', 'allowed-tools: Bash\\nname:', old='name:')",
            ],
            "cannot be added",
        ),
    ],
)
def test_what_may_not_be_done_changes_nothing(calls, said):
    files = [given("own", OWN), given("users"), given("pinned", f"{OWN}  pinned: true\n")]
    before = [each.read_text() for each in files]
    SkillKeeper(solver := agent([*calls, "Answer: ok"]), "kit")("Go.")
    assert said in sent(solver)[-1].rpartition("Result:")[2]
    assert [each.read_text() for each in files] == before
    assert len([*Path("kit").rglob("[!.]*.*")]) == 4


def test_a_skill_is_patched_given_files_and_deleted():
    file = given("own", OWN)
    calls = ["read_skill('own')", "manage_skill('patch', 'own', 'two.', old='one.')"]
    calls += [f"manage_skill('write_file', 'own', 'Text.', file='{name}.md')" for name in "ab"]
    calls += ["manage_skill('remove_file', 'own', file='a.md')", "Answer: ok"]
    calls += ["read_skill('own')", "manage_skill('delete', 'own')", "Answer: ok"]
    (keeper := SkillKeeper(agent(calls), "kit"))("Go.")
    assert "Step two." in file.read_text()
    assert sorted(each.name for each in file.parent.iterdir()) == ["SKILL.md", "b.md"]
    keeper("Go.")
    assert not file.exists()


def test_unused_skills_go_stale_and_are_archived_but_pinned_ones_stay():
    kept = [given("pinned", f"{OWN}  pinned: true\n"), given("users"), given("busy", OWN)]
    idle, now = given("idle", OWN), [1_000 * DAY]
    solver = agent(lambda prompt: "Answer: ok" if "Result:" in prompt else "read_skill('busy')")
    keeper = SkillKeeper(solver, "kit", clock=lambda: now[0])
    for days, stale in ((0, []), (29, []), (2, []), (6, ["idle"]), (28, ["idle"]), (26, [])):
        now[0] += days * DAY
        keeper("Go.")
        assert keeper.stale == stale
    assert all(each.exists() for each in kept)
    assert not idle.exists()
    assert "Step one." in Path("kit/.archive/idle/SKILL.md").read_text()
    assert "- idle" not in sent(solver)[-1]


def test_a_new_skill_never_takes_the_folder_of_one_with_another_name():
    (file := given("refunds")).write_text(mine := skill("policy", "Mine."))
    calls = ["read_skill('policy')", "manage_skill('create', 'refunds', 'New.', 'About.')"]
    SkillKeeper(agent([*calls, "Answer: ok"]), "kit")("Go.")
    assert file.read_text() == mine
