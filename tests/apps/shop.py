"""A simulated model for the apps in examples/apps, which does only what its prompts say."""

import json
import re
import shutil
from pathlib import Path

from tests.servers import ModelServer, Response

ROOT = Path(__file__).parents[2]
APPS, NODE_MODULES = ROOT / "examples/apps", ROOT / ".ci/apps/node_modules"
TERMS = {
    "deposit": "security", "late": "overdue", "helmet": "headgear", "toddler": "junior",
    "key": "replacement", "hotel": "service", "insurance": "waiver", "puncture": "roadside",
}  # fmt: skip
ANCHORS = "search words and nothing else.", "Give two or three search words."


def copy_app(name):
    shutil.copy(APPS / "cases.csv", "cases.csv")
    return Path(shutil.copytree(APPS / name, name))


def write_query(instructions, question):
    rules = re.findall(r"For (\w+), search for (\w+)\.", instructions)
    return next((term for word, term in rules if word in question), "unknown")


def reflect(request):
    """Teach the text that the trace shows to have written the query, and no other."""
    cited = re.search(
        r"(?:search of our price list|price list by keyword).*\[as in (.+)\]", request
    )
    asked = " ".join(re.findall(r"^Input: (.*)", request.partition("\nPassed (")[0], re.M))
    rules = [f"For {word}, search for {term}." for word, term in TERMS.items() if word in asked]
    rules = [rule for rule in rules if rule not in request]
    if not (cited and rules):
        return "<no_edit/>"
    anchor = next(each for each in ANCHORS if each in request)
    return f'<add part="{cited[1]}" after="{anchor}">{chr(10).join(rules)}</add>'


def answer(prompt):
    if "<case>" in prompt:
        return reflect(prompt)
    if found := re.search(r"(?:Price list: |\n\n)(?:[^\n]* (\d+) euros|Nothing was)", prompt):
        return f"That is {found[1]} euros." if found[1] else "I do not know."
    instructions, _, question = prompt.rpartition("\n\n")
    return write_query(instructions, question)


class ShopServer(ModelServer):
    def __init__(self, **options):
        super().__init__(answer, **options)

    def respond(self, request):
        response, body = super().respond(request), request.body
        is_answer = isinstance(response, Response) and response.status == 200
        if is_answer and body.get("tools") and body["input"][-1].get("role") == "user":
            tool = body["tools"][0]
            query = write_query(tool["description"], request.prompt.rpartition("\n\n")[2])
            call = {"name": tool["name"], "arguments": json.dumps({"query": query})}
            response.body["output"] = [{"type": "function_call", "call_id": "call_1", **call}]
        if is_answer and "output" in response.body:  # LangChain needs every field
            response.body.update(id="resp_1", model=body["model"], created_at=0)
            for item in response.body["output"]:
                item.update(id="item_1", role="assistant")
                for part in item.get("content", ()):
                    part["annotations"] = []
        return response
