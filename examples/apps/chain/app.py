"""Answers a bike shop's customers: one request writes a search, and one reads what it finds."""

import re
import sys
from pathlib import Path

from openai import OpenAI

MODEL = "gpt-6.1-terra"
SEARCH_PROMPT = """You turn a customer's question into a search of our price list.
Reply with two or three search words and nothing else.
"""
client = OpenAI()


def ask(system, user):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return client.chat.completions.create(model=MODEL, messages=messages).choices[0].message.content


def search(query):
    def shared(line):
        return sum(word in line.lower() for word in re.findall(r"\w{4,}", query.lower()))

    best = max(Path("prices.txt").read_text().splitlines(), key=shared)
    return best if shared(best) else "Nothing was found."


question = sys.stdin.read()
found = search(ask(SEARCH_PROMPT, question))
print(ask(Path("prompts/answer.md").read_text(), f"Price list: {found}\nQuestion: {question}"))
