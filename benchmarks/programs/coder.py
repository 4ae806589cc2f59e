"""A simulated coder. It sees only the messages, reads no score, and has one rule for every caller.

It edits the last program that the user showed, and may borrow from the others. It answers with
SEARCH/REPLACE blocks if the prompt shows that format, and otherwise with the whole file. Asked for
a plan, an analysis, a rating or a review, it says something that is of no use.
"""

import re
from dataclasses import dataclass

from benchmarks.programs.edits import changed

FENCED = re.compile(r"^(`{3,})[^`\n]*\n(.*?)^\1$", re.MULTILINE | re.DOTALL)
EDITABLE = re.compile(r"EVOLVE-BLOCK-START\n(.*?)EVOLVE-BLOCK-END", re.DOTALL)
ASSIGNMENT = re.compile(r"^( *\S+) = (.+?)(  # .*)?$", re.MULTILINE)
BUG = re.compile(r"(?<= = )tuned\((.+?)\)(?=  #|$)")  # a call of a helper that does not exist
SEARCH = "<<<<<<< SEARCH"


@dataclass(frozen=True)
class Habits:
    """How often the coder does each thing."""

    chatter: float = 0.04
    misquote: float = 0.06
    bug: float = 0.1
    mend: float = 0.85
    borrow: float = 0.2
    large: float = 0.15


@dataclass(frozen=True)
class Reply:
    text: str
    program: str | None = None  # what the text amounts to, if it can be used


def programs_in(messages):
    sent = "\n".join(message["content"] for message in messages if message["role"] == "user")
    return [code.strip() + "\n" for _, code in FENCED.findall(sent) if EDITABLE.search(code)]


def reply_to(messages, random, habits=Habits()):
    if any(words in messages[-1]["content"] for words in ("Write no code", "reply APPROVED")):
        return Reply("APPROVED. Try other values.\nRating: 50")
    programs = programs_in(messages)
    if not programs or random.random() < habits.chatter:
        return Reply("There are several promising directions here. Shall I go through them?")
    *others, program = programs
    edits = _edits(_lines_of(program), [*map(_lines_of, others)], random, habits)
    for old, new in edits.items():
        program = program.replace(f"\n{old}\n", f"\n{new}\n")
    if not any(SEARCH in each["content"] for each in messages if each["role"] != "assistant"):
        return Reply(f"This should score better.\n\n```python\n{program}```\n", program)
    if random.random() < habits.misquote:
        edits = {old.replace(" = ", " := "): new for old, new in edits.items()}
        program = None
    blocks = [f"{SEARCH}\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n" for old, new in edits.items()]
    return Reply("\n".join(["This should score better.\n", *blocks]), program)


def _lines_of(program):
    """Each editable line, by the name that it assigns."""
    return {line[1]: line[0] for line in ASSIGNMENT.finditer(EDITABLE.search(program)[1])}


def _edits(lines, others, random, habits):
    """New lines, by the lines that they replace."""
    broken = [line for line in lines.values() if BUG.search(line)]
    if broken and random.random() < habits.mend:
        return {line: BUG.sub(r"\1", line) for line in broken}
    offers = [offer for other in others if (offer := _differences(lines, other))]
    if offers and random.random() < habits.borrow:
        offer = random.choice(offers)
        edits = dict(random.sample(offer, random.randint(1, -(-len(offer) // 2))))
    else:
        large = random.random() < habits.large
        size = random.randint(2, max(3, len(lines) // 2)) if large else random.choice([1, 1, 2])
        edits = {line: _changed(line, random) for line in random.sample([*lines.values()], size)}
    if random.random() < habits.bug:
        old = random.choice([*edits])
        edits[old] = _with_value(edits[old], lambda value, _: f"tuned({value})")
    return edits


def _differences(lines, other):
    pairs = [(line, other.get(name, line)) for name, line in lines.items()]
    return [(old, new) for old, new in pairs if old != new and not BUG.search(new)]


def _changed(line, random):
    return _with_value(BUG.sub(r"\1", line), lambda value, comment: changed(value, comment, random))


def _with_value(line, change):
    name, value, comment = ASSIGNMENT.match(line).groups("")
    return f"{name} = {change(value, comment)}{comment}"
