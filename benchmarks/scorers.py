"""How often the default scorers agree with a reader, on a real model's free-form replies.

    python -m benchmarks.scorers answer replies.jsonl --model SPEC \\
        --banking77 test.csv --gsm8k test.jsonl --commonsenseqa validation.jsonl
    python -m benchmarks.scorers compare replies.jsonl

Between the two, a reader adds `right` to each row: whether the reply commits to the gold answer.
"""

import argparse
import json
import random
from pathlib import Path

from benchmarks import peers
from evograft import Task, scorer
from evograft.dataloader import read_rows
from evograft.models import model_from_spec
from evograft.scoring import infer_scorer

ROWS = 100  # of each set
REPLY_TOKENS = {"banking77": 120, "commonsenseqa": 140, "gsm8k": 380}


def draw_questions(banking77, commonsenseqa, gsm8k, seed):
    """No prompt asks for a format. CommonsenseQA's options are lines of its question."""
    draw, tickets = random.Random(seed), read_rows(banking77)
    labels = sorted({row["category"] for row in tickets})
    system = f"You sort a bank's customer messages into these categories: {', '.join(labels)}."
    for row in draw.sample(tickets, ROWS):
        asked = f'A customer wrote: "{row["text"]}"\n\nWhich category is that, and why? Be brief.'
        yield _row("banking77", row["text"], row["category"], asked, system) | {"labels": labels}
    for row in draw.sample(read_rows(commonsenseqa), ROWS):
        asked = f"{row['question']}\n\nWhich option is best, and why? Be brief."
        yield _row("commonsenseqa", row["question"], row["answer"][0], asked)
    for row in draw.sample(read_rows(gsm8k), ROWS):
        gold = row["answer"].rpartition("####")[2].strip()
        yield _row("gsm8k", row["question"], gold, row["question"])


def _row(name, question, gold, asked, system="You are a helpful assistant."):
    chat = [{"role": "system", "content": system}, {"role": "user", "content": asked}]
    return {"set": name, "question": question, "gold": gold, "messages": chat}


def answer(path, spec, questions):
    """Saves each reply as it comes, and goes on after those that the file has."""
    done = len(read_rows(path)) if path.exists() else 0
    models = {
        name: model_from_spec(spec, temperature=0.7, max_tokens=limit)
        for name, limit in REPLY_TOKENS.items()
    }
    for row in list(questions)[done:]:
        reply = models[row["set"]].chat(row["messages"]).text
        with path.open("a") as file:
            print(json.dumps(row | {"reply": reply}), file=file)


def judge_by_default(rows):
    """Each label occurs three times, as it would in the whole file."""
    tasks = [Task(row["question"], row["gold"]) for row in rows]
    whole = tasks + [Task(label, label) for label in rows[0].get("labels", ())] * 3
    reward = scorer(infer_scorer(whole)).for_tasks(whole)
    return [reward(task, row["reply"]).reward == 1 for task, row in zip(tasks, rows, strict=True)]


def judge_by_math_verify(rows):
    from math_verify import StringExtractionConfig, parse, verify

    if rows[0]["set"] == "gsm8k":
        return [verify(parse(row["gold"]), parse(row["reply"])) for row in rows]
    config = [StringExtractionConfig(strings=tuple(rows[0].get("labels", "ABCDE")))]
    return [verify(parse(row["gold"], config), parse(row["reply"], config)) for row in rows]


def compare(rows, with_inspect=True):
    """Returns, for each set and scorer, the rows where it differs from the reader."""
    table = {}
    for name in dict.fromkeys(row["set"] for row in rows):
        numbers = [number for number, row in enumerate(rows) if row["set"] == name]
        some = [rows[number] for number in numbers]
        verdicts = {"evograft": judge_by_default(some), "math-verify": judge_by_math_verify(some)}
        verdicts["always wrong"] = [False] * len(some)
        if with_inspect:
            verdicts |= peers.run_module("inspect-ai", "benchmarks.scorers_inspect", some)
        table[name] = {
            judge: [n for n, right in zip(numbers, said, strict=True) if right != rows[n]["right"]]
            for judge, said in verdicts.items()
        }
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["answer", "compare"])
    parser.add_argument("replies", type=Path)
    for name in ("model", *REPLY_TOKENS):
        parser.add_argument(f"--{name}")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if given.step == "answer":
        questions = draw_questions(given.banking77, given.commonsenseqa, given.gsm8k, given.seed)
        answer(given.replies, given.model, questions)
        return
    peers.install(peers.SCORER_VERSIONS)
    rows = read_rows(given.replies)
    for name, judges in compare(rows).items():
        count = sum(row["set"] == name for row in rows)
        for judge, wrong in sorted(judges.items(), key=lambda each: len(each[1])):
            shown = wrong if judge == "evograft" else ""
            print(f"{name:14} {judge:30} {count - len(wrong):3} of {count} {shown}")


if __name__ == "__main__":
    main()
