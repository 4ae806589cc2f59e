"""A small coding agent. It reads a task on standard input, and works in the current folder."""

import json
import sys
from pathlib import Path

from openai import OpenAI
from tools import TOOLS, call_tool, describe_tool

MODEL = "gpt-6.1-terra"
MAX_STEPS = 30


def work(task: str) -> str:
    client = OpenAI()
    system = Path(__file__).with_name("prompt.md").read_text()
    messages = [{"role": "system", "content": system}, {"role": "user", "content": task}]
    tools = [describe_tool(each) for each in TOOLS]
    for _ in range(MAX_STEPS):
        reply = client.chat.completions.create(model=MODEL, messages=messages, tools=tools)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content or ""
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            try:
                result = call_tool(call.function.name, json.loads(call.function.arguments))
            except Exception as error:  # the model can try again
                result = f"{type(error).__name__}: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return "I ran out of steps."


if __name__ == "__main__":
    print(work(sys.stdin.read()))
