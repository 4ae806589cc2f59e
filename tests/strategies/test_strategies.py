import pytest

from evograft import (
    AppendRules,
    Artifact,
    Components,
    Diff,
    FileTree,
    InputError,
    KeyedRules,
    SingleSlot,
    Task,
)
from tests import toy

RULES = ["Handle blue.", "Handle green.", "Handle red."]


def test_single_slot_merges_concurrent_whole_texts():
    result = toy.go(
        strategy=SingleSlot(toy.START), propose=lambda text, task, *_: f"{text}\n{toy.rule(task)}"
    )
    assert sorted(result.rendered.split("\n")) == [toy.START, *RULES]


def test_append_rules_keeps_one_copy_of_a_lesson():
    spellings = iter(["{}", "- {}", "  {}  "] * 100)
    result = toy.go(propose=lambda _, task, *__: next(spellings).format(toy.rule(task)))
    assert result.rendered.count("Handle") == 3
    assert result.outcomes()["duplicate"] > 0


def test_keyed_rules_replace_by_topic():
    result = toy.go(
        strategy=KeyedRules({"red": "Ignore it."}),
        propose=lambda _, task, *__: f"{toy.colour(task).title()}: {toy.rule(task)}",
    )
    assert result.rendered == "Blue: Handle blue.\nGreen: Handle green.\nred: Handle red."


def test_components_are_a_mapping_and_their_edits_fuse():
    def run(parts, task):
        return toy.run(parts[toy.colour(task)], task)

    result = toy.go(
        strategy=Components(dict.fromkeys(toy.COLOURS, "Think.")),
        run=run,
        propose=lambda parts, task, *_: {toy.colour(task): toy.rule(task)},
    )
    assert result.rendered == {name: f"Handle {name}." for name in toy.COLOURS}
    assert '"red": "Handle red."' in result.write_to("out/parts.json").read_text()


def test_a_users_own_strategy():
    class Tags:
        def initial(self):
            return {}

        def render(self, artifact):
            return sorted(artifact.values())

        def to_diff(self, artifact, reply):
            return Diff({f"../.git/{reply}": reply})

    result = toy.go(strategy=Tags())
    assert result.rendered == RULES
    toy.git(result.run_dir, "fsck", "--strict")


@pytest.mark.parametrize(
    ("strategy", "reply", "reason"),
    [
        (SingleSlot("Rate {text} from 1 to 5"), "Rate from 1 to 3", "placeholder_lost"),
        (SingleSlot("Rate it from 1 to 5", protect="1 to 5"), "Rate it", "protected_text"),
        (SingleSlot("Un cafe\u0301", protect="café"), "Un thé", "protected_text"),
        (AppendRules(max_chars=10), "A very long lesson.", "too_long"),
        (Components({"plan": ""}), {"plna": "x"}, "unknown_key"),
        (Components({"plan": ""}), "no name here", "unreadable"),
        (SingleSlot("Same."), "Same.", "no_change"),
        (SingleSlot("Same."), None, "no_proposal"),
    ],
)
def test_a_bad_proposal_is_named_and_never_run(strategy, reply, reason):
    run = toy.Counted(toy.run)
    result = toy.go(strategy=strategy, run=run, propose=lambda *_: reply, rounds=1)
    assert result.outcomes() == {reason: 4}
    assert result.verdict == "unchanged"
    assert all(rendered == result.rendered for rendered, _ in run.calls)


def test_the_cap_holds_for_edits_together():
    run = toy.Counted(toy.run)
    result = toy.go(strategy=AppendRules(max_chars=27), run=run)
    assert result.rendered.count("Handle") == 2
    assert max(len(rendered) for rendered, _ in run.calls) <= 27


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SingleSlot("a", protect="b"), "not in the start"),
        (lambda: SingleSlot("abc", max_chars=2), "raise max_chars"),
        (lambda: SingleSlot("a" * 1_000_001), "1,000,000"),
        (lambda: SingleSlot(None), "map names to texts"),
        (lambda: Components({}), "named texts"),
    ],
)
def test_a_bad_start_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_a_task_s_own_files_go_into_its_copy_of_a_folder_and_replace_nothing(tmp_path):
    (folder := tmp_path / "skill").mkdir()
    for file in (folder / "notes.md", tmp_path / "notes.md", tmp_path / "bill.txt"):
        file.write_text(file.parent.name)
    tree, task = FileTree(folder), Task("Total?", files=[tmp_path / "bill.txt"])
    tree.check_tasks([task])
    with tree.render(Artifact(tree.initial())).staged(task) as copy:
        assert (copy / "bill.txt").read_text() == tmp_path.name
    with pytest.raises(InputError, match=r"notes\.md, is also part of the folder"):
        tree.check_tasks([Task("Total?", files=[tmp_path / "notes.md"])])
