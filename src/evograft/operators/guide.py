"""Has a model write guidance for the writers of later children."""

from __future__ import annotations

import re

from evograft.core.errors import Rejected
from evograft.core.protocols import Context
from evograft.core.steps import Outcome, Step
from evograft.core.text import one_line, words
from evograft.operators.ask import required, unreadable
from evograft.operators.write import Coder

GUIDANCE_CHARS = 500
_ORDER = """\
Each request for a better program carries one piece of guidance, or none. From the records and the \
outcomes above, write new guidance under which more children will beat their parent. Keep what \
worked, and differ from every one above. In at most 60 words, say what kinds of change to try or \
avoid, and nothing about the form of a reply. Write no code. Reply as <guidance>...</guidance>."""
_FORMS = re.compile(r"```|<{5}|={5}|>{5}|EVOLVE-BLOCK")  # a writer could take these for the rules


async def guide(coder: Coder, step: Step, context: Context) -> Outcome:
    sections = {
        "The guidance so far": "\n".join(step.inputs["records"]),
        "Recent outcomes": "\n".join(step.inputs["outcomes"]),
    }
    return Outcome(notes={"guidance": await coder.ask_for(_read, step, context, _ORDER, sections)})


def _read(reply: str) -> str:
    if not words(given := required(reply, "guidance")):
        raise unreadable("guidance", reply)
    if _FORMS.search(given):
        raise Rejected("unreadable", "the reply held a code block or a marker")
    return one_line(given, GUIDANCE_CHARS)
