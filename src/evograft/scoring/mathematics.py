"""Reads a reply for a mathematical expression, and compares it with the gold by `math-verify`."""

from __future__ import annotations

import atexit
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from evograft.core.errors import EvograftError
from evograft.scoring.reading import Expected, Reading
from evograft.scoring.replies import Mention, ReplyText, find_boxed, plain_text

MAX_EXPRESSION_CHARS = 1_000
_DELIMITED = re.compile(r"\$\$?([^$]{1,1000})\$|\\\((.{1,1000}?)\\\)|\\\[(.{1,1000}?)\\\]", re.S)
_TERM = (
    r"(?:\\[A-Za-z]+|sqrt|pi|sin|cos|tan|log|ln|[A-Za-z]{1,2}(?![A-Za-z])|[^A-Za-z\s*:$]|\*(?!\*))"
)
_PROSE = r"(?!(?:is|it|so|to|of|or|in|as|we|be|at|by|if|on|an|no|my|I|a)\b(?! ?[-+=^/]))"
_UNDELIMITED = re.compile(rf"(?i)(?<![\w'])(?:{_PROSE}{_TERM}++(?![A-Za-z]) ?)++")
_TO_LATEX = (
    (r"(?:(?<!\\)sqrt|√) ?(?:\(([^()]*)\)|(\w+))", r"\\sqrt{\1\2}"),
    (r"π|(?<![\\a-z])pi\b", r"\\pi "),
    (r"∞", r"\\infty "),
    (r"\*\*", "^"),
    (r"\^\(([^()]*)\)|\^(-?\d+)(?![\d^])", r"^{\1\2}"),
    (r"²", "^{2}"),
    (r"³", "^{3}"),
    (r"\u00d7|·|(?<=\d) ?x ?(?=\d)", r"\\times "),
    (r"\\[$]|^\$+|\$+$", ""),
)


class _MathProcess:
    """Keeps one `math_worker`, which starts when it is first needed and again if it is ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def compare(self, gold: str, answer: str) -> bool:
        with self._lock:
            if self._process and self._process.poll() is not None:
                self.close()
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            print(json.dumps([gold, answer]), file=process.stdin, flush=True)
            if not (verdict := process.stdout.readline()):
                self.close()
            return verdict == "1\n"

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()

    def _start(self) -> subprocess.Popen[str]:
        process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={
                "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                "PYTHONHASHSEED": "0",
                **{k: v for k, v in os.environ.items() if k.endswith("LD_LIBRARY_PATH")},
            },
            text=True,
        )
        if not process.stdout or process.stdout.readline() != "ready\n":
            process.communicate()
            raise EvograftError(
                "math-verify did not start, so expressions cannot be compared. "
                "Install it again: pip install --force-reinstall math-verify."
            )
        return process


_PROCESS = _MathProcess()
atexit.register(_PROCESS.close)


@lru_cache(maxsize=4096)
def are_equivalent(gold: str, answer: str) -> bool:
    """Return whether two expressions are equal. One that takes too long to compare is not."""
    if max(len(gold), len(answer)) > MAX_EXPRESSION_CHARS:
        return False
    gold, answer = _to_latex(gold), _to_latex(answer)
    return normalise_latex(gold) == normalise_latex(answer) or _PROCESS.compare(gold, answer)


def normalise_latex(latex: str) -> str:
    """Remove what changes only the look of an expression."""
    return re.sub(r"\s|\\(?:left|right|[,!;])|(?<=\\)[dt](?=frac)", "", latex)


def _to_latex(text: str) -> str:
    for pattern, replacement in _TO_LATEX:
        text = re.sub(pattern, replacement, text.strip())
    return text


def is_expression(text: str) -> bool:
    """Return whether a gold is mathematics, and not words, a code or a path."""
    if re.search(
        r"\\(?:[dt]?frac|sqrt|pi|infty|begin|left|cdot|times|circ|pm|cup|log)(?![a-z])", text
    ):
        return True
    has_operator = re.search(
        r"[\w)]\^[\w({-]|[√π]|sqrt\(|^\$.+\$$|\w ?[+=] ?\w|^[(\[].+,.+[)\]]$", text
    )
    return bool(
        has_operator and re.search(r"[\dπ]", text) and _UNDELIMITED.fullmatch(text.strip("$"))
    )


def expect_expression(gold: str) -> Expected:
    def read(reply: ReplyText) -> Reading:
        answers = read_expression(reply)
        return Reading(answers, len(answers) == 1 and are_equivalent(plain_text(gold), answers[0]))

    def is_bare(text: str) -> bool:
        return text == gold or bool(_UNDELIMITED.fullmatch(text) and not find_boxed(text))

    return Expected(gold, "a mathematical expression", read, is_bare)


def read_expression(reply: ReplyText) -> list[str]:
    """Return the expression that is boxed, or else stated as the answer, or else the last."""
    reply, text = reply.as_working(), reply.text
    boxes = find_boxed(text)
    delimited = [match.span(match.lastindex or 0) for match in _DELIMITED.finditer(text)]
    rest = _DELIMITED.sub(lambda match: "\n" * len(match[0]), text)
    plain = [
        (match.start(), match.start() + len(match[0].rstrip(" .,")))
        for match in _UNDELIMITED.finditer(rest)
        if re.search(r"[\d\\π^+]", match[0]) or len(match[0]) + 1 >= len(text)
    ]
    spans = boxes or sorted([*delimited, *plain])
    found = reply.keep_affirmed(Mention(*span, text[slice(*span)].strip()) for span in spans)
    if not spans:
        return [text[slice(*span)].strip(" .*") for span in reply.list_statements()][:1]
    if not found:
        return []
    between_boxes = text[boxes[-2][1] : boxes[-1][0]] if len(boxes) > 1 else ""
    if re.fullmatch(r"\}[$\s]*(?:,|,? ?and)[$\s]*\\boxed\{", between_boxes):
        return [", ".join(each.value for each in found[-2:])]  # two solutions, in a box each
    if re.search(r"^\}\W*or\W*boxed\{$", between_boxes):
        chosen = found[-2:]
    else:
        chosen = reply.read_stated(found) or reply.add_alternatives(found[-1], found)
    return [*dict.fromkeys(each.value for each in chosen)]
