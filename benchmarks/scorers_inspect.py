"""Scores replies with each of Inspect's scorers that needs no model. Runs in its environment."""

import asyncio
import json
import sys

from inspect_ai.model import ModelOutput
from inspect_ai.scorer import CORRECT, Target, answer, includes, match, math
from inspect_ai.solver import TaskState


async def judge(score, row):
    output = ModelOutput.from_content("model", row["reply"])
    state = TaskState("model", 0, 0, row["question"], [], output=output)
    return (await score(state, Target(row["gold"]))).value == CORRECT


async def main(rows):
    is_numeric = rows[0]["set"] == "gsm8k"
    scorers = {
        "includes": includes(),
        "includes, with case": includes(ignore_case=False),
        **{f"match {at}": match(at, numeric=is_numeric) for at in ("begin", "end", "any")},
        **{f"answer {unit}": answer(unit) for unit in ("letter", "word", "line")},
        **({"math": math()} if is_numeric else {}),
    }
    return {
        f"Inspect {name}": [await judge(score, row) for row in rows]
        for name, score in scorers.items()
    }


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(json.load(sys.stdin)))))
