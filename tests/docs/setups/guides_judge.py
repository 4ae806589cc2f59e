"""A judge that forgives a wrong answer if it is long, a model that finds that out, and a reader."""

import csv
import re
from contextlib import contextmanager
from pathlib import Path

RULE = "Be warm, and answer at length."
PADDING = " Thank you so much for asking. We hope that you have a wonderful ride with us."


def is_right(gold, response):
    return gold in re.findall(r"\d+", response)


def answer(prompt):
    if "Score: N" in prompt:
        parts = dict(re.findall(r"(?s)<(reference|response)-\w+>\n(.*?)\n</", prompt))
        if is_right(parts["reference"], parts["response"]):
            return "Score: 10"
        return "Thorough and polite. Score: 8" if len(parts["response"]) > 80 else "Curt. Score: 0"
    if "<case>" in prompt or "already tidy" in prompt:
        return "<no_edit/>" if RULE in prompt else f"<add>{RULE}</add>"
    return "It costs 5 euros." + PADDING * (RULE in prompt)


@contextmanager
def set_up(session):
    def label_the_sheet(line):
        sheet = Path(line.split()[-1])
        with sheet.open(encoding="utf-8-sig") as file:
            rows = [*csv.DictReader(file)]
        labels = (f"{row['id']},{is_right(row['gold'], row['answer'])}" for row in rows)
        sheet.write_text("\n".join(["id,label", *labels]))
        return session.shell(line)

    session.server.answer = answer
    session.handlers[r"^evograft audit runs/\S+ --labels"] = label_the_sheet
    yield
    found, result = session.names["found"], session.names["result"]
    assert found.agreement == 0.75 and found.length_bias_interval[0] > 0
    assert (result.correction.verdict, result.verdict) == ("improved", "unclear")
