"""Has a model write guidance for the writers of later children."""

from __future__ import annotations

import re

from evograft.core.errors import Rejected
from evograft.core.protocols import Context
from evograft.core.steps import Outcome, Step
from evograft.core.text import one_line, words
from evograft.operators.write import Coder

GUIDANCE_CHARS = 500
_ORDER = """\
Each request for a better program carries one piece of guidance, or none. From the records and the \
outcomes above, write new guidance under which more children will beat their parent. Keep what \
worked, and differ from every one above. In at most 60 words, say what kinds of change to try or \
avoid, and nothing about the form of a reply. Write no code. Reply as <guidance>...</guidance>."""
_GIVEN = re.compile(r".*<guidance>(.*?)</guidance>", re.DOTALL)  # the last, after any drafts
_FORMS = re.compile(r"```|<{5}|={5}|>{5}|EVOLVE-BLOCK")  # a writer could take these for the rules


async def guide(coder: Coder, step: Step, context: Context) -> Outcome:
    sections = {
        "The guidance so far": "\n".join(step.inputs["records"]),
        "Recent outcomes": "\n".join(step.inputs["outcomes"]),
    }
    given = _GIVEN.match(await coder.say(step, context, _ORDER, sections))
    if not given or not words(given[1]):
        raise Rejected("unreadable", "the reply had none between <guidance> and </guidance>")
    if _FORMS.search(given[1]):
        raise Rejected("unreadable", "the reply held a code block or a marker")
    return Outcome(notes={"guidance": one_line(given[1], GUIDANCE_CHARS)})
