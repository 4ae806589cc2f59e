import pytest
from hypothesis import given
from hypothesis import strategies as st

from evograft import Artifact, Rejected
from evograft.operators.ask import parse_new_text
from evograft.operators.edits import insert_example, parse_edits

PROMPT = """\
Extract the customer\u2019s details.

## Dates
- Use “ISO” dates.
- Prefer  the due date.

## Email
- Copy the address.

Text: {input}
"""
ISO, DUE, COPY = "- Use “ISO” dates.", "- Prefer  the due date.", "- Copy the address."


def after(reply, text=PROMPT):
    start = Artifact({"prompt": text})
    return start.apply(parse_edits(start, reply, "prompt"))["prompt"]


def replace(old, new):
    return f"<replace><old>{old}</old><new>{new}</new></replace>"


@pytest.mark.parametrize(
    ("reply", "old", "new"),
    [
        ("I will use `<add>` here.\n<add>- A.</add>", COPY, f"{COPY}\n- A."),
        ("A <replace> won't do, so I <add> one.\n<add>- A.</add>", COPY, f"{COPY}\n- A."),
        ("<why>Not <add>- B.</add></why><add>- A.</add>", COPY, f"{COPY}\n- A."),
        ("<why>So.</why> `<add>- A.</add>`", COPY, f"{COPY}\n- A."),
        ("Rather than <no_edit/>:\n<add>- A.</add><add>- A.</add>", COPY, f"{COPY}\n- A."),
        ('<wrong_label case="3">Bad.</wrong_label><add>- A.</add>', COPY, f"{COPY}\n- A."),
        ("<add>\n  - A.\n    B.\n</add>", COPY, f"{COPY}\n  - A.\n    B."),
        ("<add> Use &lt;summary&gt;. </add>", COPY, f"{COPY}\nUse <summary>."),
        ("<add><![CDATA[Use <summary>.]]></add>", COPY, f"{COPY}\nUse <summary>."),
        ('<add after="## Dates">- A.</add>', DUE, f"{DUE}\n- A."),
        ('<add x="1" under="dates" part="prompt">- A.</add>', DUE, f"{DUE}\n- A."),
        ("<add section='Email'>- A.</add>", COPY, f"{COPY}\n- A."),
        ('<add after="Dates">## Sums\n- A.</add>', DUE, f"{DUE}\n\n## Sums\n- A."),
        ('<add after="Nowhere">- A.</add>', COPY, f"{COPY}\n- A."),
        (
            '<add after="Use "ISO"">- A.</add><add after="- Use">- B.</add>',
            ISO,
            f"{ISO}\n- A.\n- B.",
        ),
        (replace("customer's", "client's"), "customer\u2019s", "client's"),
        (replace("&quot;ISO&quot; dates.\n - Prefer the", "the"), f"{ISO[6:]}\n{DUE[:13]}", "the"),
        (replace(COPY, f"  {COPY}"), COPY, f"  {COPY}"),
        (replace(COPY, "\n    - A.\n      B.\n  "), COPY, "- A.\n  B."),
        ("<remove>- Prefer the due date.</remove>", f"{DUE}\n", ""),
        (f"<insert><after>{ISO}</after><new>  - A.</new></insert>", ISO, f"{ISO}\n  - A."),
        (f"<add>{COPY} Twice.</add>{replace(COPY, '- B.')}", COPY, f"- B.\n{COPY} Twice."),
        (replace("ISO", "US") + replace(ISO, "- Use “ISO” days."), ISO, "- Use “US” days."),
        (replace(ISO, "- A.") + f'<add after="{ISO}">- B.</add>', ISO, "- A.\n- B."),
        (
            f'<add after="{ISO}">- A.</add>' + replace(f"{ISO}\n{DUE}", f"{ISO}\n- B."),
            DUE,
            "- A.\n- B.",
        ),
        (f'<add after="{ISO}">- A.</add><remove>{ISO}\n{DUE}</remove>', f"{ISO}\n{DUE}", "- A."),
        (f"<rewrite>\n{PROMPT.replace('due', 'paid')}\n</rewrite>", "due", "paid"),
        ("<rewrite part='prompt'>\n```\nA: {input}\n```\n</rewrite>", PROMPT, "A: {input}\n"),
        (f"Here it is:\n```markdown\n{PROMPT.replace('due', 'paid')}```\nEnjoy!", "due", "paid"),
        (f"Old:\n```\n{PROMPT}```\nNew:\n```\n{PROMPT}More.\n```", "{input}", "{input}\nMore."),
        (
            "```\nFind who wrote.\n\nBe exact.\n{input}\n```",
            PROMPT,
            "Find who wrote.\n\nBe exact.\n{input}\n",
        ),
        ("```\nNever guess.\n```", COPY, f"{COPY}\nNever guess."),
        ("The improved prompt:\n```\nNever guess.\n```", COPY, f"{COPY}\nNever guess."),
        ("Add these:\n```\n- A.\n- B.\n- C.\n```", COPY, f"{COPY}\n- A.\n- B.\n- C."),
    ],
)
def test_an_edit_lands_where_it_was_meant(reply, old, new):
    assert old in PROMPT
    assert after(reply) == PROMPT.replace(old, new)


def test_a_fence_that_leaves_out_the_examples_replaces_the_prompt():
    text = insert_example("Rate the film.\n\nText: {text}", "a long review " * 50, "5")
    new = "Rate the film in digits.\n\nText: {text}"
    assert after(f"```\n{new}\n```", text) == new


def test_entities_stay_in_a_prompt_that_uses_them():
    assert (
        after("<add>And &lt;i&gt;.</add>", "Show &lt;b&gt;.") == "Show &lt;b&gt;.\nAnd &lt;i&gt;."
    )


def test_reasons_are_joined_and_parts_are_found_by_name_or_anchor():
    start = Artifact({"plan": "# Steps\nPlan.", "write": "Write.", "check": "Check."})
    reply = """<why>One. Two.</why> <add after="Steps">A.</add>
    <why>Three.</why> <rewrite part="write">B.</rewrite>"""
    diff = parse_edits(start, reply, "check")
    assert diff.changes == {"plan": "# Steps\nPlan.\nA.", "write": "B."}
    assert diff.reason == "One. Two. Three."
    assert len(parse_edits(start, f"<why>{'a ' * 900}</why><add>A.</add>", "plan").reason) == 600


def test_files_come_and_go():
    reply = '<delete part="a.md"/><add part="c.md">  C</add>'
    diff = parse_edits(Artifact({"a.md": "A\n", "b.md": "B\n"}), reply, "b.md", files=True)
    assert diff.changes == {"a.md": None, "c.md": "  C\n"}


@pytest.mark.parametrize(
    ("reply", "reason", "said"),
    [
        ("No edit is warranted.", "no_edit", "warranted"),
        ("The gold is off.\n\nI recommend no changes.", "no_edit", "gold is off"),
        ("<why>It is noise.</why>\n<no_edit/>", "no_edit", "It is noise."),
        ("<no_edit>It is noise.</no_edit>", "no_edit", "It is noise."),
        ("<why>It is noise.</why>", "no_edit", "It is noise."),
        ('<wrong_label case="3">A typo.</wrong_label> Case 3 is off.', "no_edit", "A typo."),
        ("<add>No edit needed.</add>", "no_edit", "No edit needed."),
        ("This is a labelling error.", "unreadable", "no edit"),
        ("The prompt is too vague about dates.", "unreadable", "no edit"),
        ("<add>- A.</add>\n<add>- B.", "unreadable", "never closed"),
        ("```\n- Copy the addresses.\n```", "unreadable", "fenced"),
        ("<rewrite>A.\n[... rest of the prompt unchanged ...]</rewrite>", "unreadable", "all"),
        (replace(ISO, "- A.") + replace(ISO, "- B."), "ambiguous", "two edits"),
        (replace("the", "a"), "ambiguous", "3 times"),
    ],
)
def test_a_reply_that_changes_nothing_says_why(reply, reason, said):
    with pytest.raises(Rejected) as caught:
        after(reply)
    assert (caught.value.reason, said in caught.value.detail) == (reason, True)


LINES = [f"Rule {word} holds." for word in ("one", "two", "three", "four")]


@given(st.permutations([(kind, line) for kind in ("add", "replace") for line in LINES]))
def test_edits_that_quote_the_original_may_come_in_any_order(edits):
    reply = "".join(
        f'<add after="{line}">Also {n}.</add>' if kind == "add" else replace(line, f"New {n}.")
        for kind, line in edits
        for n in [LINES.index(line)]
    )
    assert after(reply, "\n".join(LINES)) == "\n".join(f"New {n}.\nAlso {n}." for n in range(4))


NEW = PROMPT.replace("due", "paid").strip()


@pytest.mark.parametrize(
    "reply",
    [
        f"The text is in the `<new>` tags.\n<new>\n{NEW}\n</new>",
        f"<new>\n```text\n{NEW}\n```\n</new>",
        f"The dates were wrong.\n\nRevised:\n```\n{NEW}\n```\nIt gives:\n```json\n{{}}\n```",
        f"<new>{NEW}",
        NEW,
    ],
)
def test_a_whole_new_text(reply):
    assert parse_new_text(reply, PROMPT) == NEW


@pytest.mark.parametrize(
    ("reply", "reason"),
    [("Happy to help!", "unreadable"), ("", "unreadable"), ("No edit is warranted.", "no_edit")],
)
def test_a_remark_is_no_new_text(reply, reason):
    with pytest.raises(Rejected) as caught:
        parse_new_text(reply, PROMPT)
    assert caught.value.reason == reason
