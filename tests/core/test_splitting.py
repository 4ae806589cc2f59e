from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evograft import Artifact
from evograft.core.merge import EditComposer, apply_hunks, split_diff

LINES = ["", "# Dates", "- Use ISO dates.", "- Use US dates.", "Say:", "  more", "```", "Be kind."]
texts = st.lists(st.sampled_from(LINES), max_size=9).map("\n".join)
artifacts = st.dictionaries(st.sampled_from(["a.md", "b.md", "c.py"]), texts).map(Artifact)


def alone(before, after):
    """Each part applied by itself."""
    before, after = (Artifact(x if isinstance(x, dict) else {"k": x}) for x in (before, after))
    pieces = split_diff(before, after)
    parts = sorted({part for piece in pieces for part in piece.parts})
    versions = [apply_hunks(before, [each for each in pieces if n in each.parts]) for n in parts]
    return [dict(each) if "k" not in each else each["k"] for each in versions]


@given(artifacts, artifacts)
def test_the_parts_add_up_to_the_change_and_any_two_weave_as_they_apply(before, after):
    pieces = [
        p._replace(parts=frozenset(n + 1 for n in p.parts)) for p in split_diff(before, after)
    ]
    weave = EditComposer.of(before)
    parts = weave.add(before, pieces, set())
    assert all(not (each.needs or each.rivals) for each in parts.values())
    assert weave.compose(parts.keys()) == apply_hunks(before, pieces) == after
    for chosen in map(set, [(), *combinations(parts, 1), *combinations(parts, 2)]):
        assert weave.compose(chosen) == apply_hunks(before, [p for p in pieces if p.parts & chosen])


@pytest.mark.parametrize(
    ("before", "after", "parts"),
    [
        ("A.\nB.", "```\nA.\nB.\n```", ["```\nA.\nB.\n```"]),
        (
            "- Dates are DD/MM.\n- Keep secrets.",
            "- Dates are MM/DD.",
            ["- Dates are MM/DD.\n- Keep secrets.", "- Dates are DD/MM."],
        ),
        ("A.", "A.\nB.\nC.", ["A.\nB.", "A.\nC."]),
        ("A.", "A.\n\n## New\n- b\n- c", ["A.\n\n## New\n- b", "A.\n\n## New\n- c"]),
        ("A.", "A.\nA rule that is\nwrapped.", ["A.\nA rule that is\nwrapped."]),
        ("A.", "A.\n- b\n  - c.\n  - d.", ["A.\n- b\n  - c.\n  - d."]),
        ("A.", "A.\n```\nx.\n\ny.\n```", ["A.\n```\nx.\n\ny.\n```"]),
        (
            "- Write dates as D/M.\n- Give totals net.",
            "- Write dates as ISO.\n- Give totals gross.",
            [
                "- Write dates as ISO.\n- Give totals net.",
                "- Write dates as D/M.\n- Give totals gross.",
            ],
        ),
        (
            "Give net totals.\nBe kind.\nBe brief.",
            "Be kind.\nBe brief.\nGive gross totals.",
            ["Be kind.\nBe brief.\nGive gross totals."],
        ),
    ],
)
def test_a_part_makes_sense_alone(before, after, parts):
    assert alone(before, after) == parts


def test_a_new_file_goes_with_the_line_that_names_it():
    after = {"SKILL.md": "A.\nRun fix.py.\nBe kind.", "fix.py": "x = 1.\ny = 2."}
    assert alone({"SKILL.md": "A."}, after) == [
        after | {"SKILL.md": "A.\nRun fix.py."},
        {"SKILL.md": "A.\nBe kind."},
    ]


def test_a_reply_of_very_many_changes_has_a_bounded_number_of_parts():
    def rules(count):
        return "\n".join(f"Rule {n}." for n in range(count))

    assert [len(alone("", rules(count))) for count in (100, 5_000)] == [32, 1]
