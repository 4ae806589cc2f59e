from hypothesis import given
from hypothesis import strategies as st

from evograft import Artifact
from evograft.core.merge import EditComposer, diff_as_one_edit, three_way_merge

texts = st.lists(st.sampled_from(["", "a", "b", "c", "d"]), max_size=8).map("\n".join)
artifacts = st.dictionaries(st.sampled_from("xyz"), texts).map(Artifact)


def add(weave, number, before, after, on):
    pieces = [
        piece._replace(parts=frozenset({number})) for piece in diff_as_one_edit(before, after)
    ]
    return weave.add(before, pieces, on).get(number)


def woven(start, *versions):
    weave = EditComposer.of(start)
    overlaps = [
        add(weave, number, Artifact(start), Artifact(version), set())
        for number, version in enumerate(versions, 1)
    ]
    return weave, overlaps


@given(texts, texts)
def test_a_change_on_one_side_or_on_both_is_the_result(base, changed):
    assert three_way_merge(base, changed, base) == changed
    assert three_way_merge(base, base, changed) == changed
    assert three_way_merge(base, changed, changed) == changed


@given(st.integers(0, 9), st.integers(0, 9))
def test_replacements_merge_unless_they_are_on_one_line(first, second):
    def version(**changes):
        return "\n".join(changes.get(f"n{i}", f"line {i}") for i in range(10))

    ours, theirs = {f"n{first}": "ours"}, {f"n{second}": "theirs"}
    expected = None if first == second else version(**ours, **theirs)
    assert three_way_merge(version(), version(**ours), version(**theirs)) == expected


def test_two_insertions_at_one_spot_both_apply():
    assert three_way_merge("a\nz", "a\nb\nz", "a\nc\nz") == "a\nb\nc\nz"
    assert woven({"k": "a\nz"}, {"k": "a\nb\nz"}, {"k": "a\nc\nz"})[0].compose({1, 2}) == {
        "k": "a\nb\nc\nz"
    }


def test_an_insertion_that_is_already_there_is_not_repeated():
    assert three_way_merge("a", "a\nb\nmine", "a\nb") == "a\nb\nmine"


@given(artifacts, st.lists(artifacts, min_size=1, max_size=4))
def test_each_concurrent_edit_alone_gives_its_own_version(start, versions):
    weave, _ = woven(start, *versions)
    assert weave.compose(set()) == start
    for number, version in enumerate(versions, 1):
        assert weave.compose({number}) == version


@given(artifacts, st.lists(artifacts, min_size=1, max_size=4))
def test_edits_stack_and_come_off_again(start, versions):
    weave, chain = EditComposer.of(start), [start, *versions]
    for number, version in enumerate(versions, 1):
        add(weave, number, chain[number - 1], version, set(range(1, number)))
    for number in range(len(versions), 0, -1):
        assert weave.compose(set(range(1, number + 1))) == chain[number]
        weave.remove(number)
    assert weave.compose(set()) == start


def test_different_keys_fuse_and_one_new_key_twice_overlaps():
    weave, overlaps = woven({}, {"x": "1"}, {"y": "2"}, {"x": "3"})
    assert weave.compose({1, 2}) == {"x": "1", "y": "2"}
    assert [each.rivals for each in overlaps] == [set(), set(), {1}]


def test_a_change_to_an_edits_line_needs_it_and_is_stale_without_it():
    weave, _ = woven({"k": "a"}, {"k": "a\nb"})
    base = Artifact({"k": "a\nb"})
    assert add(weave, 2, base, Artifact({"k": "a\nB"}), {1}).needs == {1}
    weave.remove(2)
    weave.remove(1)
    assert add(weave, 3, base, Artifact({"k": "a\nB"}), set()) is None
    add(weave, 4, base, Artifact({"k": "a\nb\nc"}), set())
    assert weave.compose({4}) == {"k": "a\nc"}


def test_an_artifact_is_named_by_its_content():
    assert Artifact({"a": "1", "b": "2"}).id == Artifact({"b": "2", "a": "1"}).id
    assert Artifact({"a": "1"}).id != Artifact({"a": "2"}).id
