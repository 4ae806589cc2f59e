"""Majority votes, for tasks with no gold answer. They read replies as the scorers do."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Sequence

from evograft.core.parsing import split_reasoning
from evograft.core.task import Task
from evograft.scoring.base import unwrap_text
from evograft.scoring.choice import read_option
from evograft.scoring.labels import label_key, list_options
from evograft.scoring.mathematics import normalise_latex
from evograft.scoring.number import find_numbers, read_result
from evograft.scoring.replies import ReplyText, find_boxed


def majority_vote(replies: Sequence[str], task: Task | None = None) -> tuple[str, float]:
    """Return the commonest answer and its share of all the replies. Empty replies do not vote."""
    votes = Counter(filter(None, (extract_answer(reply, task) for reply in replies)))
    answer, count = votes.most_common(1)[0] if votes else ("", 0)
    return answer, count / max(1, len(replies))


def extract_answer(output: str, task: Task | None = None) -> str:
    """Return a reply's answer in a form that equal answers share, or "" if it hedges."""
    reply = ReplyText(split_reasoning(output)[0])
    text = reply.text
    if options := list_options(task) if task else {}:
        return _only(read_option(reply, options)).lower()
    boxes = find_boxed(text)
    stated = next((text[slice(*span)] for span in [*boxes[-1:], *reply.list_statements()]), "")
    part = unwrap_text(stated.strip(" \n:*") or text)[-1]
    is_letter = re.match(r"\(?[a-z](?:[).]|$| or\b)", part)
    if is_letter and (letters := read_option(reply, dict.fromkeys(string.ascii_uppercase, ""))):
        return _only(letters).lower()
    # With no gold to show that a number is wanted, `4 wheels` and `4 legs` are different answers.
    is_number = re.search(r"\d", part) and (stated or not re.fullmatch(r"\S+ [^\W\d]+", part))
    if is_number and (numbers := read_result(reply, task.question if task else "", find_numbers)):
        return _only([normalise_latex(each.value) for each in numbers])
    return label_key(re.split(r",? (?:because|since) ", part)[0])


def _only(answers: Sequence[str]) -> str:
    return answers[0] if len(answers) == 1 else ""
