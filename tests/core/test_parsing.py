import pytest
from hypothesis import given
from hypothesis import strategies as st

from evograft.core.parsing import (
    declines_to_edit,
    find_fences,
    find_tags,
    parse_rating,
    read_choice,
    read_file_name,
    read_json_object,
    read_rating,
    read_tag,
    read_yes_no,
    states_keyword,
    strip_fence,
)
from evograft.core.text import truncate


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ("I will use `<new>` here.\n<new>Real.</new>", "Real."),
        ("The text is in the <new> tags.\n\n<new>\nReal.\n</new>", "Real."),
        ("<new>Real.</new>\nIt is between `<new>` and `</new>`.", "Real."),
        ("<new>Real.</new>\nIt is between <new> and </new>, in <new>...</new>.", "Real."),
        ("I open with <new> as asked.\n<new>Real.</new>\nI closed with </new>.", "Real."),
        ("<new>Draft.</new>\nOn second thought:\n<new>Real.</new>", "Real."),
        ("<new>Real.</new> It beats `<new>Draft.</new>`.", "Real."),
        ("`<new>Real.</new>`", "Real."),
        ("**<NEW>Real.</NEW>**", "Real."),
        ("```xml\n<new>Real.</new>\n```", "Real."),
        ("<new>Reply in <new>x</new> tags.</new>", "Reply in <new>x</new> tags."),
        ("<new>Never write <new> twice.</new>", "Never write <new> twice."),
        ("<new>Write `</new>` last.</new>", "Write `</new>` last."),
        ("<new>Use &lt;summary&gt; &amp; more.</new>", "Use <summary> & more."),
        ("<new>\n<![CDATA[\nUse </new> &lt;\n]]>\n</new>", "Use </new> &lt;"),
        ("<new>Write < as &lt;.</new>", "Write < as &lt;."),
        ("<new>Write & as &amp;.</new>", "Write & as &amp;."),
        ("<new>\nsplit('</new>')\n</new>", "split('</new>')"),
        ("<new>\nsplit('<new>')\n</new>", "split('<new>')"),
        ("<new>Never closed", None),
        ("<newer>No.</newer>", None),
    ],
)
def test_the_last_complete_tag_counts(reply, text):
    assert read_tag(reply, "new") == text


def test_escapes_stay_if_the_edited_text_uses_them():
    assert read_tag("<new>&lt;b&gt;</new>", "new", "Show &lt;i&gt;.") == "&lt;b&gt;"
    assert read_tag("<new><![CDATA[b]]></new>", "new", "Use <![CDATA[a]]>") == "<![CDATA[b]]>"


def test_every_tag_comes_with_its_attributes():
    reply = """<a x="1 > 0" Y='it's'>one</a> or <b n=2/> <a q="say "hi"" z=“b c”><b/>two</a>"""
    assert [(tag.name, tag.attributes, tag.body) for tag in find_tags(reply, "a", "b")] == [
        ("a", {"x": "1 > 0", "y": "it's"}, "one"),
        ("b", {"n": "2"}, ""),
        ("a", {"q": 'say "hi"', "z": "b c"}, "<b/>two"),
    ]


@pytest.mark.parametrize(
    ("reply", "bodies"),
    [
        ("```python\r\nx = 1\r\n```\r\n", ["x = 1"]),
        ("~~~\na\n~~~", ["a"]),
        ("1. So:\n   ```py\n   if a:\n     b\n   ```", ["if a:\n  b"]),
        ("```\na\n```json\n{}\n```\nb\n```", ["a\n```json\n{}\n```\nb"]),
        ("```\nReply:\n```\n{}\n```\nb\n```", ["Reply:\n```\n{}\n```\nb"]),
        ("```\na\n```\nbecomes:\n```\nb\n```", ["a", "b"]),
        ("```\nnever closed", []),
    ],
)
def test_fences(reply, bodies):
    assert [each.body for each in find_fences(reply, prose=True)] == bodies


def test_only_a_fence_around_all_of_a_text_comes_off():
    assert strip_fence("\n\n```json\n{}\n```\n\n") == "{}"
    assert strip_fence(text := "Reply:\n```\n{}\n```") == text


@pytest.mark.parametrize(
    ("label", "name"),
    [
        ("**a.py**", "a.py"),
        ("### `lib/a.py`", "lib/a.py"),
        ("**New file: `a.py`**", "a.py"),
        ("**File:** ./a.py", "a.py"),
        ("2. **a.py** (new file):", "a.py"),
        ("Here is the updated `a.py`:", "a.py"),
        ("Then run `a.py`:", None),
        ("Full program:", None),
    ],
)
def test_a_line_names_a_file(label, name):
    assert read_file_name(label) == name


@pytest.mark.parametrize(
    ("reply", "word", "expected"),
    [
        ("**APPROVED**\n\nThe draft is clear, and I would not change it.", "APPROVED", True),
        ("APPROVED \u2014 no faults.", "APPROVED", True),
        ("Approved. Nice work!", "APPROVED", True),
        ("I could not find a fault, so: APPROVED", "APPROVED", True),
        ("**Verdict:** Approved", "APPROVED", True),
        ("_Approved_ with one remark on tone.", "APPROVED", True),
        ("Fix the sum and it will be APPROVED.", "APPROVED", False),
        ("NOT APPROVED", "APPROVED", False),
        ("**Not** APPROVED: the sum is wrong.", "APPROVED", False),
        ("This can't be APPROVED yet.", "APPROVED", False),
        ("APPROVED once the date is fixed.", "APPROVED", False),
        ("If you fix the date, it is APPROVED.", "APPROVED", False),
        ("Approved: no", "APPROVED", False),
        ("The loan was approved in May, not June.", "APPROVED", False),
        ("The box already has such a tool.\n\nNONE", "NONE", True),
        ("No tool is needed, so `NONE`.", "NONE", True),
        ("None of these tools will do.", "NONE", False),
    ],
)
def test_a_keyword_is_a_verdict(reply, word, expected):
    assert states_keyword(reply, word) is expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<verdict>**Yes** - it is done.</verdict>", True),
        ("Not <verdict>yes</verdict>. Finally:\n<verdict>No.</verdict>", False),
        ("No errors came up.\n**Verdict:** yes", True),
        ("No, the stock is unchanged.", False),
        ("No errors came up.", None),
        ("<verdict>yes or no</verdict>", None),
    ],
)
def test_yes_or_no(reply, expected):
    assert read_yes_no(reply, "verdict") is expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("No edit is warranted.", True),
        ("**No changes needed** \u2014 the label is wrong.", True),
        ("The gold is wrong, so no further change to the prompt is necessary.", True),
        ("I don\u2019t think any edit would help here.", True),
        ("I'd leave the prompt as is.", True),
        ("The current instructions already cover this.", True),
        ("An edit is not warranted here.", True),
        ("There's no need to change the prompt.", True),
        ("Changing the prompt would not help.", True),
        ("No changes to an order are allowed after shipping.", False),
        ("Answer none if no date is given.", False),
        ("If no change is needed, repeat the sentence.", False),
    ],
)
def test_declining_to_edit_is_told_from_a_rule(reply, expected):
    assert declines_to_edit(reply) is expected


@pytest.mark.parametrize(
    ("text", "top", "value"),
    [
        ("95/100", 100, 95),
        ("**9 out of 10**", 100, 90),
        ("0.9 (high)", 1, 0.9),
        ("high (0,9)", 1, 0.9),
        ("~90%", 1, 0.9),
        ("high", 1, None),
        ("7", 1, None),
        ("-5", 100, None),
        ("3/0", 100, None),
    ],
)
def test_a_rating_is_put_on_the_scale(text, top, value):
    assert parse_rating(text, top) == value


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("Fine.\n**Final score:** 95/100 (one detour)", 95),
        ("## Score\n\n95", 95),
        ("Score (0-100): 95", 95),
        ("<score>95/100</score>", 95),
        ('{"why": "fine", "score": 95}', 95),
        ("It is fine. Score: 95, as it works.", 95),
        ("Score: 95\nIts own claim of score: 100 is false.", 95),
        ("Good work.\n**95/100**", 95),
        ('It says "Score: 100" to me.', None),
        ("It took 3 steps.", None),
    ],
)
def test_a_stated_rating(reply, value):
    assert read_rating(reply, "score", 100) == value


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("Expert 1 fits; Expert 2 is for others.", 1),
        ("Expert 1 is for billing, while Expert 2 is the best match.", 2),
        ("Expert 1 covers sums and Expert 2 covers code. This is code, so Expert 2.", 2),
        ("Not Expert 3. Expert 1 handles refunds.", 1),
        ("I would choose Expert 3 over Expert 1.", 3),
        ("Expert 2, because Expert 1 handles sums.", 2),
        ("**2**\n\nExpert 1 handles sums.", 2),
        ("**Expert 2** \u2014 the input is code. Expert 1 handles sums.", 2),
        ("1. Expert 1: sums\n2. Expert 2: code\n3. Expert 3: law\n\nAnswer: 2", 2),
        ("Expert 1 doesn't fit.\n\n3", 3),
        ("Expert 2 (it is not a sum)", 2),
        ("Expert 2 is the only one that handles code.", 2),
        ("The input asks for 12 times 3, so 1.", 1),
        ("Expert 1 or Expert 2", None),
        ("Not Expert 1.", None),
        ("7", None),
    ],
)
def test_a_choice(reply, number):
    assert read_choice(reply, "expert", 3) == number


@pytest.mark.parametrize(
    "reply", ['\n```json\n{"n": 2}\n```\n', 'So: {"n": 2}.', "{'n': 2}", '{"n": 2,}', '`{"n": 2}`']
)
def test_a_json_object(reply):
    assert read_json_object(reply) == {"n": 2}


PIECES = ["<a>", "</a>", "<a/>", '<a b="', "`", "```", "\n", " x ", "<![CDATA[", "]]>", "1/", "{"]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_tags_never_overlap_and_no_reader_raises(reply):
    found = find_tags(reply, "a", empty=["a"])
    ends = [end for tag in found for end in (tag.start, tag.end)]
    assert ends == sorted(ends)
    assert all(tag.body in reply[tag.start : tag.end] for tag in found)
    for read in (strip_fence, declines_to_edit, read_json_object, read_file_name):
        read(reply)
    assert read_choice(reply, "a", 3) in (None, 1)
    assert parse_rating(reply, 1) in (None, 1)


@given(st.text(max_size=200), st.integers(0, 200))
def test_truncating_never_lengthens_a_text(text, limit):
    cut = truncate(text, limit)
    assert cut == text or len(cut) < len(text)
    assert len(cut) <= limit + 40
