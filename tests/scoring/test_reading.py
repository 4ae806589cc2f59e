"""Replies as models write them, scored by the scorer that a default run would choose."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from evograft import Task, scorer
from evograft.scoring import infer_scorer
from evograft.scoring.votes import majority_vote


def default_scorer(tasks):
    chosen = scorer(infer_scorer(tasks)).for_tasks(tasks)
    chosen.check(tasks)
    return chosen


def misread(gold, others, right, wrong, question="?"):
    """Return the replies that get the wrong reward, in a file of `gold` and `others`."""
    task = Task(question, gold)
    reward = default_scorer([task, *(Task("?", each) for each in others)])
    wanted = dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
    scores = {reply: reward(task, reply) for reply in wanted}
    return {r: score.feedback for r, score in scores.items() if score.reward != wanted[r]}


SUPPORT = ["refund", "shipping", "account", "other"] * 3
BANK = ["card_arrival", "card_not_working", "virtual_card_not_working", "exchange_rate"]
BANK += ["card_payment_wrong_exchange_rate", "Refund_not_showing_up", "reverted_card_payment?"]
SENTIMENT = ["positive", "negative", "neutral", "very positive"] * 3

LABELS = [
    (
        "refund",
        SUPPORT,
        [
            "Output: refund",
            "**Category:** Refund",
            "The category is refund.",
            '{"reason": "not shipping", "category": "refund"}',
            "<answer>refund</answer> Shipping was close.",
            "Sure! I'd be happy to help. This message falls under **refund**.",
            "The customer mentions shipping, but this is really about a refund.",
            "The customer wants a refund for the other item.",
            "Refund. The shipping was fine, and the account is in order.",
            "refund\n\nExplanation: the shipping delay is only background.",
            "It's not shipping, it's refund.",
            "This is a refund request rather than a shipping one.",
            "The options are refund, shipping, account and other. I would choose refund.",
            "Categories:\n- refund\n- shipping\n- account\n\nrefund",
            "- shipping: no\n- refund: yes\n- account: no",
            "Category: shipping\n\nWait, actually it's refund.",
            "Category: shipping. Sorry, I meant refund.",
            "Category: refund\n\nMessage: Where is my parcel?\nCategory: shipping",
            "## Category\nRefund\n\n## Reasoning\nThe account and shipping details do not matter.",
            "I would classify this as 'refund' because the shipping was not the complaint.",
            "Neither shipping nor account: refund.",
            "Refund is the best fit, although shipping is mentioned.",
            "The most appropriate category for this message is: refund (not shipping)",
            "Die Kategorie lautet refund, nicht shipping.",
            "La catégorie est « refund ».",
            "类别是refund\uff0c不是shipping。",
            "Label: REFUND\nConfidence: 0.9\nRunner-up: shipping",
            "Probably refund.",
            "While shipping is close, refund fits better.",
            "Sentiment: angry\nCategory: refund",
            "Answer: In short, this is a refund.",
            "Refund. Another option is shipping.",
        ],
        [
            "not refund",
            "This is not a refund.",
            "I don't think it's refund.",
            "refund or shipping",
            "refund, shipping",
            "refund/shipping",
            "Category: refund or shipping",
            "Category: refund shipping account",
            "Category: refund, shipping",
            "Category: refund (or possibly shipping)",
            "It could be refund, but it might also be shipping.",
            "This is either refund or account.",
            "The options are refund, shipping, account and other.",
            "- refund\n- shipping\n- account",
            "refund\nshipping",
            "refund shipping account other",
            "Category: billing. The customer may ask for a refund later.",
            "Category: shipping. A refund is not what they want.",
            "Category: refund. Oops, my mistake: shipping.",
            "I am sorry to hear that. Your refund will arrive within a week.",
            "You can ask the shop for a refund.",
            "refundable",
            "non-refund",
            "Refund is incorrect.",
        ],
    ),
    ("other", SUPPORT, ["Other.", "Category: other", "This is other."], ["Try the other card."]),
    (
        "yes",
        ["no", "yes", "no"],
        ["Yes, it does.", "**Yes** - there is no doubt.", "The answer is yes.", "Ja, das stimmt."],
        ["No.", "Yes and no.", "Yes or no?", "No, although some say yes.", "Eyes"],
    ),
    (
        "no",
        ["yes", "yes", "no"],
        ["No, it does not.", "No it doesn't", "So the answer is no.", "Nope."],
        ["I have no idea.", "Yes, no problem.", "I do not know."],
    ),
    (True, [False, True, False], ["True.", "Yes, it is.", "That is true."], ["That is not true."]),
    (
        "card_arrival",
        BANK,
        [
            "card arrival",
            "Card-Arrival",
            r"card\_arrival",
            "`card_arrival`",
            'The intent of this query is "Card Arrival".',
            "Based on the message, the customer is asking about card arrival.",
            "Intent: card_arrival\n\nThis is not card_not_working, as they have no card yet.",
        ],
        ["card", "card_arrival_time", "The intent is 'card_delivery'. It is about card arrival."],
    ),
    ("card_not_working", BANK, ["Card not working."], ["It is virtual card not working."]),
    (
        "exchange_rate",
        BANK,
        ["The category is exchange rate."],
        ["card payment wrong exchange rate", "The exchange rate depends on the market."],
    ),
    ("not spam", ["spam", "spam", "not spam"], ["This isn't spam.", "Not spam"], ["It is spam."]),
    ("환불", ["배송", "환불", "배송"], ["환불입니다."], ["환불이 아닙니다."]),
    ("payment_not_recognised", BANK, ["Payment not recognized"], []),
    ("reverted_card_payment?", BANK, ["reverted_card_payment", "Reverted card payment."], []),
    ("Refund_not_showing_up", BANK, ["It's refund not showing up"], ["refund"]),
    (
        "positive",
        SENTIMENT,
        ["The review is positive, with no negative remarks.", "More positive than negative."],
        ["Very positive!", "Not positive.", "Both positive and negative."],
    ),
    (
        "返金",
        ["配送", "返金", "配送"],
        ["返金です。", "配送ではなく、返金です。"],
        ["返金ではありません。"],
    ),
    ("C", ["C++", "C#", "C", "Go"] * 2, ["It is written in C."], ["It is C++."]),
]


@pytest.mark.parametrize(("gold", "others", "right", "wrong"), LABELS)
def test_a_label_is_a_choice_among_the_files_labels(gold, others, right, wrong):
    assert not misread(gold, others, right, wrong)


GAS = "Which gas do plants take in?\nA. Oxygen\nB. Vitamin C\nC. Carbon dioxide\nD. Helium"
OPTIONS = GAS.partition("\n")[2]
LETTERS = [
    (
        "C",
        GAS,
        [
            "B fails. The correct option is C.",
            "c",
            "C. Carbon dioxide",
            "c) carbon dioxide",
            "Answer: c",
            "Carbon dioxide",
            "Plants take in carbon dioxide.",
            "Plants take in carbon dioxide. They release oxygen.",
            "The gas is carbon dioxide, which they turn into oxygen.",
            "The correct answer is **C) Carbon dioxide**. Oxygen (A) is what they give off.",
            f"{OPTIONS}\n\nAnswer: C",
            f"{OPTIONS}\n\nC",
            f"C. Carbon dioxide\n\nThe options were:\n{OPTIONS}",
            "C\n\nExplanation:\nA. Plants release it.\nB. Not a gas.\nD. Inert.",
            "The correct answer is:\n\nC. Carbon dioxide\n\nA. It is released.\nD. It is inert.",
            "A) Oxygen - incorrect\nB) Vitamin C - wrong\nC) Carbon dioxide - correct",
            "A and B are wrong, and D is too light. That leaves C.",
            "A plant needs it for photosynthesis, so I would go with option C.",
            "Option C is correct. Option A is what animals take in.",
            "I first thought the answer is A, but the answer is C.",
            "Answer: A. Wait, no, plants release that. Answer: C",
            "Answer: C\n\nQuestion: Which is lightest?\nAnswer: D",
            r"So we get $\boxed{\text{C}}$.",
            "Die richtige Antwort ist C, nicht A.",
            "La respuesta correcta es la C.",
            "答案是C。A不对。",
            "正解はCです。",
            "ANSWER: (C)",
            "**C. Carbon dioxide**\n\n- **Oxygen**: released\n- **Helium**: inert",
            "Oxygen is released. Helium is inert. So carbon dioxide.",
        ],
        [
            "C is incorrect.",
            "B) Vitamin C",
            "Vitamin C",
            "The answer is B, vitamin C.",
            "A or C",
            "Answer: C D A",
            "Answer: C or D",
            "The answer is C and D.",
            "Both C and D are correct.",
            "C. Oxygen",
            "A. Carbon dioxide",
            OPTIONS,
            f"Answer:\n{OPTIONS}",
            "It is not C.",
            "The answer is A. C is a common mistake.",
            "It may be carbon dioxide or oxygen.",
            "At 20 °C they take in nitrogen.",
        ],
    ),
    (
        "A",
        GAS,
        ["A", "A.", "A is right.", "The answer is A because D is inert."],
        ["A gas.", OPTIONS],
    ),
    ("A", "?", ["Answer: A", "I think it's A"], ["A plant needs light.", "Answer: A cat"]),
    ("(K)", "?", ["K", "The answer is (K).", "(k)"], ["J", "OK", "K or J"]),
    (
        "(B)",
        "When?\nOptions:\n(A) 12/24/1937\n(B) 12/25/1937\n(C) 01/25/1938",
        ["Today is 12/24/1937, so tomorrow is 12/25/1937. So the answer is (B).", "12/25/1937"],
        ["12/24/1937"],
    ),
    (
        "B",
        "2 + 2?\nA) 2\nB) 4\nC) 14\nD) 40",
        ["4", "2 + 2 = 4", "The answer is 4."],
        ["14", "4.5"],
    ),
]


@pytest.mark.parametrize(("gold", "question", "right", "wrong"), LETTERS)
def test_an_option_is_given_by_its_letter_or_its_text(gold, question, right, wrong):
    assert not misread(gold, "ABD", right, wrong, question)


BOXES = "A shop sells 6 boxes at $4 each, over 2 days. What does it earn?"
NUMBERS = [
    (
        "24",
        [
            "The answer is 24 (6 boxes at $4).",
            "24 (6 boxes at $4)",
            "$24.00",
            "Twenty-four dollars.",
            "It earns $24 for 6 boxes.",
            "It earns $24 over the 2 days.",
            "The answer is 24 1-dollar bills.",
            "3 * 4 = 12\n24",
            "6 boxes at $4 each come to $24.",
            "So, after 2 days, the shop has earned 24 dollars from selling 6 boxes.",
            "It earns $24 because 3 + 3 boxes are sold.",
            "It earns $24, since 6 x 4 = 24.",
            "1. Count the boxes: 6.\n2. Multiply: 6 * $4 = $24.\n3. Report the total.",
            "Step 1: 3 boxes a day.\nStep 2: 3 * 4 = 12.\nStep 3: 12 * 2 = 24.\n\nThat is all.",
            "\\[ 6 \\times 4 = 24 \\]\n\nSo it earns \\(\\boxed{24}\\) dollars in 2 days.",
            r"\boxed{\$24}",
            r"\boxed{24 \text{ dollars}}",
            r"\boxed{x = 24}",
            "The shop earns **$24** in total, or $12 a day.",
            "**Answer: $24**\n\nCheck: 24 / 6 = 4.",
            "It earns $24.\n\nNote: with 10% tax it would be more.",
            "24\n\nEach of the 6 boxes brings in $4.",
            "It earns **$24**.\n\nHere's why: it sells 3 boxes a day, for $12.",
            "The answer is 20. Wait, that should be 24.",
            "The answer is 20. Oops, I made a mistake. 6 * 4 = 24.",
            "The answer is 12 a day. There are 2 days. Therefore, the answer is 24.",
            "The answer to step 1 is 12. The final answer is 24.",
            "Answer: 6 * 4 = 24",
            "Answer: 3 * 4 = 12 a day. In all it earns 12 * 2 = 24 dollars.",
            "It is 24, not 20.",
            "Not 20 but 24.",
            "The answer is 24, and 12 of that comes each day.",
            "The answer is: 24\nQuestion: 5 boxes?\nThe answer is: 20",
            "#### 24\nThe answer is: 24",
            "#### Step 1\n6 boxes\n#### Total\nIt earns $24.",
            '{"steps": 2, "answer": 24, "confidence": 0.9}',
            "Die Antwort lautet 24 Euro (6 Kisten).",
            "答案是24元\uff0c共6箱。",
            "\uff12\uff14",
            "It earns $24!",
            "It earns $24 and keeps 7 boxes.",
            "**Answer:** The shop earns $24.\n\nExplanation: it takes in $12 a day.",
            "24. It sells 3 boxes a day.",
            "The output of the shop is 6 boxes. The first option is $4 each. It earns $24.",
            "Boxes: 6\nPrice: $4\nTotal: $24",
            "Answer: 6 boxes are sold at $4. That is 6 * 4 = 24 dollars.",
            "It sells 6 boxes at $4. So the total is twenty-four dollars.",
            "Since 3 boxes go each day, the shop has $24 after 2 days.",
            "The answer is 24.\n\nQuestion: And for 5 boxes?\nSo the answer is 20.",
            "It earns $24.\n\n---",
        ],
        [
            "24 or 25",
            "21 22 23 24",
            "24 25 26",
            "It is 20 24.",
            "Answer: 24 25",
            "24\n25\n26",
            "22\n23\n24",
            "The answer is 24 or 25.",
            "The answer is 24, or maybe 20.",
            "Either 20 or 24.",
            "Between 20 and 24.",
            "20-24",
            "It is not 24.",
            "24 million",
            "-24",
            "2.4",
            "124",
            "The answer is 20. I ruled out 24.",
            "6 * 4 = 24. Then 24 * 2 = 48. So it earns $48.",
            "6 * 4 = 24, and then 24 +",
            "It earns $96 for 24 boxes.",
            r"\boxed{24} or \boxed{25}",
        ],
    ),
    ("4", ["It is 4."], ["4 billion", "The answer is 24 (6 boxes at $4).", "$4k", "4万"]),
    ("3", ["She gave 3 wrong answers."], ["3 is wrong."]),
    ("6", ["6"], ["It takes 2 days. Each box is $4. Next we multiply the 6 boxes by the"]),
    ("4000000000", ["4 billion", "$4 billion."], ["4"]),
    ("1200", ["1,200", "1 200", r"\boxed{1,\!200}", "1.2k", "one thousand two hundred"], ["1.2"]),
    ("Half of 48 is <<48/2=24>>24.\n#### 72", ["72 clips"], ["24"]),
    ("3.33", ["3.33", "about 3.33 kg"], ["3.3"]),
]


@pytest.mark.parametrize(("gold", "right", "wrong"), NUMBERS)
def test_a_number_is_the_one_that_answers_the_question(gold, right, wrong):
    assert not misread(gold, ["17", "250"], right, wrong, BOXES)


def test_a_truth_value_may_be_what_an_expression_evaluates_to():
    assert not misread("False", ["True", "False"] * 3, ["This evaluates to false."], ["True."])


def test_a_passive_verb_is_not_taken_for_an_unknown_label():
    reply = 'It is about "refund", the category of messages that should be escalated.'
    assert not misread("refund", SUPPORT, [reply], ["It mentions a refund. The label is blocked."])


def test_an_answer_in_bold_outranks_the_remarks_around_it():
    right = [
        "It earns **$24**. Each box costs $4, and the shop opens on 2 days.",
        "Each day brings 3 x 4 = 12.\n\nIt earns **24 dollars**. A seventh box would make it 28.",
        "**Day 1:** 12 dollars. It sells **6 boxes**. So it earns 24.",
    ]
    assert not misread("24", ["7"], right, ["It is **24** or **25**."], BOXES)
    assert not misread("refund", SUPPORT, ["Likely **refund**. `shipping` is possible too."], [])
    assert not misread("C", [*"ABD"], ["Plants eliminate the **carbon dioxide (C)**."], [], GAS)


def test_the_column_and_the_question_decide_how_a_number_is_read():
    assert not misread("1,125", ["2,5"], ["1,125", "1.125"], ["1125.5"])
    assert not misread("4", "12345" * 2, ["Rating: 4/5", "4 out of 5 stars"], ["5/5"])
    assert not misread("4", ["17"], ["$4 billion"], [], "What was the revenue, in billions?")


MIXED = [*map(str, range(97)), r"\frac{1}{2}", "unknown", "2024-03-01", "02134"]
OSLO = "What is the capital of Norway?"
OTHER_KINDS = [
    ("1200", MIXED, ["1,200", "The answer is $1,200."], ["1,201"]),
    (r"\frac{1}{2}", MIXED, ["0.5", "1/2", r"\boxed{\dfrac12}"], ["2", "1"]),
    ("unknown", MIXED, ["Unknown.", "The answer is unknown."], ["12", "It is not unknown."]),
    ("02134", MIXED, ["The code is 02134."], ["2134"]),
    (
        "2024-03-01",
        ["2023-12-31"],
        [
            "March 1, 2024",
            "It was on Friday, the 1st of March 2024.",
            "Am 1. März 2024.",
            "2024年3月1日です。",
            "The day after February 29, 2024 is **March 1, 2024**.",
            "2024-03-01T09:30:00Z",
        ],
        ["January 3, 2024", "March 2024", "03/01/2024", "March 1, 2024 or March 2, 2024"],
    ),
    ("01/03/2024", ["31/12/2023"], ["1 March 2024", "It is 01/03/2024."], ["January 3, 2024"]),
    ("2024-03-01 14:30", ["2023-12-31"], ["It is March 1, 2024 at 2:30 PM."], ["March 1, 2024"]),
    (
        "red, blue",
        ["green", "blue, green", "red"],
        [
            "blue, red",
            "Blue and red.",
            "- red\n- blue",
            '["blue", "red"]',
            "Red and blue, not green.",
        ],
        ["red", "red, blue, green", "red, blue, pink", "red or blue"],
    ),
    (["red", "blue"], [["green"], ["blue", "green"], ["red"]], ["blue, red"], ["red"]),
    ("A, C", ["B", "A", "B, C"], ["C, A", "The answers are A and C."], ["A", "A, B, C"]),
    ("Oslo, Norway", ["Bergen, Norway", "Lund, Sweden"], ["Oslo, Norway"], ["Norway, Oslo"]),
    ("ant bee cat", ["dog eel fox"], ["Answer: ant bee cat"], ["ant bee cat dog", "bee ant cat"]),
    ("] )", [") }"], ["] )", "The answer is ] )"], ["] ) )", ") ]"]),
    ("four", ["Oslo"], ["4", "There are four."], ["five"]),
    ("Marie Curie", ["Oslo"], ["It was found by Marie Curie and named later."], ["Marie"]),
    ("Virginia", ["Ohio"], ["It is in Virginia."], ["It is in West Virginia."]),
    ({"text": [], "answer_start": []}, ["Oslo"], ["The passage does not say."], ["Oslo"]),
]


@pytest.mark.parametrize(("gold", "others", "right", "wrong"), OTHER_KINDS)
def test_each_row_is_scored_by_its_own_kind(gold, others, right, wrong):
    assert not misread(gold, others, right, wrong)


@pytest.mark.parametrize(
    "gold",
    [
        ["Oslo", "Oslo, Norway"],
        '["Oslo", "Oslo, Norway"]',
        "['Oslo', 'Oslo, Norway']",
        "['Oslo' 'Oslo, Norway']",
        {"text": ["Oslo", "Oslo, Norway"], "answer_start": [3, 3]},
        '{"text": ["Oslo", "Oslo, Norway"], "answer_start": [3, 3]}',
        "{'text': array(['Oslo'], dtype=object), 'answer_start': array([3], dtype=int32)}",
    ],
)
def test_any_of_several_right_answers_is_right(gold):
    right = [
        "Oslo",
        "Oslo, Norway.",
        "The capital of Norway is Oslo.",
        "According to the passage, **Oslo** has been the capital since 1814.",
        "Oslo is the capital. It lies on a fjord.",
        "首都はOsloです。",
    ]
    wrong = [
        "Bergen",
        "Not Oslo.",
        "Oslo or Trondheim",
        "Oslo, Bergen",
        "Oslo, Trondheim, Stavanger",
        "The capital is Trondheim, which is smaller than Oslo.",
        "Answer: Trondheim. Oslo is only the largest city.",
        "Norway has fjords. Ships sail from Oslo in summer. Its winters are long.",
    ]
    assert not misread(gold, ['["Bergen"]', '["Lund", "Lund, Sweden"]'], right, wrong, OSLO)


SOLUTION = r"Since $3 \cdot 4 = 12$, the value is $\boxed{%s}$, as the working above has shown."
MATHEMATICS = [
    ("3", [], [r"\boxed{3^{4}}", r"\boxed{3\pi}", r"\boxed{\sqrt{3}}", "The answer is 3^4.", "3x"]),
    ("81", [r"\boxed{3^{4}}", "The answer is 3^4.", "9²"], [r"\boxed{3^{3}}"]),
    ("10", [r"\boxed{\binom{5}{2}}"], [r"\boxed{\pm 10}", r"\boxed{10!}"]),
    ("18", [], [r"\boxed{2\sqrt{18}}", r"\boxed{17, 18}"]),
    (SOLUTION % "12", [r"\boxed{12}", "It is 12."], ["3"]),
    (
        SOLUTION % r"\frac{\sqrt{2}}{2}",
        [
            r"So $x = 2$, and we get $\boxed{\dfrac{1}{\sqrt{2}}}$.",
            r"The answer is $\frac{\sqrt2}{2}$, as $x = 2$.",
            "The answer is sqrt(2)/2.",
            "√2/2",
        ],
        [r"\boxed{\sqrt{2}}", "2", r"$\frac{\sqrt{2}}{2}$ or $1$", "I cannot solve this."],
    ),
    (SOLUTION % "x^2+2x+1", [r"\boxed{(x+1)^2}", "It expands to x^2 + 2x + 1."], ["x^2+1"]),
    (SOLUTION % r"(3, \frac{\pi}{2})", [r"\boxed{\left(3,\pi/2\right)}"], [r"\boxed{(\pi/2, 3)}"]),
    (SOLUTION % "1, -2", [r"\boxed{-2, 1}", r"$\boxed{1}$ and $\boxed{-2}$"], [r"\boxed{1}"]),
    (SOLUTION % r"90^\circ", [r"\boxed{90}", "It is 90 degrees."], [r"\boxed{45^\circ}"]),
    (SOLUTION % r"\text{Evelyn}", [r"\boxed{\text{Evelyn}}", "It is Evelyn."], ["Carla"]),
    (r"2\pi", ["2π", r"\boxed{\pi + \pi}"], ["2"]),
]


@pytest.mark.thorough
@pytest.mark.parametrize(("gold", "right", "wrong"), MATHEMATICS)
def test_expressions_are_compared_by_their_value(gold, right, wrong):
    assert not misread(gold, ["7"], right, wrong)


@pytest.mark.thorough
def test_an_endless_computation_is_wrong_and_does_not_stop_other_threads():
    task, reward = Task("?", r"\frac{\sqrt{2}}{2}"), scorer("math")
    replies = [r"\boxed{9^{9^{9^9}}}", r"\boxed{1/\sqrt{2}}", "9^9^9^9", r"\boxed{\sqrt{0.5}}"]
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(lambda reply: reward(task, reply).reward, replies)] == [0, 1, 0, 1]


@pytest.mark.thorough
def test_a_reply_is_not_run_as_code(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for reply in (code, rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}}}}", f"${code}$"):
        assert scorer("math")(Task("?", r"\sqrt{2}"), reply).reward == 0
    assert not [*tmp_path.iterdir()]


def test_majority_votes_read_replies_as_the_scorers_do():
    replies = ["The answer is 24 (6 boxes at $4).", "It earns $24 for 6 boxes.", "4", "24 or 4"]
    assert majority_vote(replies, Task(BOXES)) == ("24", 0.5)
    replies = ["B fails. The correct option is C.", "Carbon dioxide", "(c)", "C is incorrect."]
    assert majority_vote(replies, Task(GAS)) == ("c", 0.75)
    replies = ["**Category:** Card arrival", "card_arrival", "The intent is 'card arrival'."]
    assert majority_vote(replies) == ("card arrival", 1)
