"""A simulated coder. It sees only the messages, reads no score, and has one rule for every caller.

It edits the program under the heading "current program", or else the last that the user showed. It
may borrow from the others, whether they are shown whole or as diffs. It answers with SEARCH/REPLACE
blocks if the prompt shows that format, and otherwise with the whole file. Asked for a plan, an
analysis, a rating, a review or a class, it says something that is of no use.
"""

import re
from dataclasses import dataclass

from benchmarks.programs.edits import changed

FENCED = re.compile(r"^(`{3,})[^`\n]*\n(.*?)^\1$", re.MULTILINE | re.DOTALL)
CURRENT = re.compile(r"^#+ (?:the )?current program$", re.MULTILINE | re.IGNORECASE)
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


CHATTER = Reply("There are several promising directions here. Shall I go through them?")


def programs_in(messages):
    """Every program that is shown, with the one to edit last."""
    sent = "\n".join(message["content"] for message in messages if message["role"] == "user")
    if not (programs := _whole_programs(sent)):
        return []
    *before, after = CURRENT.split(sent)
    named = _whole_programs(after) if before else []
    programs.remove(current := named[0] if named else programs[-1])
    diffs = [code for _, code in FENCED.findall(sent) if code.startswith("--- ")]
    return [*programs, *(_patched(current, diff) for diff in diffs), current]


def _whole_programs(text):
    blocks = [code.strip() + "\n" for _, code in FENCED.findall(text) if EDITABLE.search(code)]
    return [code for code in blocks if not code.startswith("--- ") and "\nclass " not in code]


def _patched(program, diff):
    """The coder only ever changes lines in place, so removed and added lines pair up."""
    lines = diff.splitlines()[2:]
    removed, added = ([line[1:] for line in lines if line[:1] == sign] for sign in "-+")
    changes = dict(zip(removed, added, strict=True))
    return "\n".join(changes.get(line, line) for line in program.split("\n"))


def reply_to(messages, random, habits=Habits()):
    if any(words in messages[-1]["content"] for words in ("Write no code", "reply APPROVED")):
        return Reply("APPROVED. Try other values.\nRating: 50")
    programs = programs_in(messages)
    if not programs or random.random() < habits.chatter:
        return CHATTER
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
