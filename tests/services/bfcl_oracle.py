"""Damages BFCL's gold calls, and has BFCL's own runner score them. It imports nothing of evograft.

Usage: python bfcl_oracle.py PACKAGES ENTRIES_PER_CATEGORY. It prints a line of JSON for each case.
"""

import ast
import inspect
import json
import os
import random
import sys
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(sys.argv[1], "bfcl_eval")
sys.path.append(sys.argv[1])
BACKENDS = import_module("bfcl_eval.constants.executable_backend_config").CLASS_FILE_PATH_MAPPING
BFCL = vars(import_module("bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker"))
BFCL |= {"json": json, "BaseHandler": object}


def load(file, name):
    """Load one function, since its module imports the SDK of every model that BFCL knows."""
    body = [n for n in ast.parse((ROOT / file).read_text()).body if getattr(n, "name", "") == name]
    exec(compile(ast.Module(body, []), file, "exec"), BFCL)
    return BFCL[name]


def parse(call, classes):
    node = ast.parse(call, mode="eval").body
    method = next(getattr(each, node.func.id) for each in classes if hasattr(each, node.func.id))
    names = [*inspect.signature(method).parameters][1:]
    pairs = [*zip(names, node.args, strict=False), *((k.arg, k.value) for k in node.keywords)]
    return [node.func.id, {name: ast.literal_eval(value) for name, value in pairs}]


def damage(gold, kind, rng):
    turns = deepcopy(gold)
    calls = [call for turn in turns for call in turn]
    turn = rng.choice([each for each in turns if each])
    if kind == "dropped call":
        turn.pop(rng.randrange(len(turn)))
    elif kind == "wrong argument":
        arguments = rng.choice([given for _, given in calls if given] or [{"x": 0}])
        value = arguments[name := rng.choice([*arguments])]
        wrong = {str: lambda: f"{value} ls (x)", bool: lambda: not value, list: lambda: value[1:]}
        arguments[name] = wrong.get(type(value), lambda: 7)()
    elif kind == "wrong turn":
        rng.choice([t for t in turns if t is not turn] or [[]]).append(turn.pop())
    elif kind == "extra call":
        rng.choice(turns).append(rng.choice(calls))
    elif kind == "empty turn":
        turn.clear()
    elif kind == "early stop":
        del turns[rng.randrange(1, max(2, len(turns))) :]
    return turns


def main():
    evaluate = load("eval_checker/eval_runner.py", "_evaluate_single_multi_turn_entry")
    decode = load("model_handler/utils.py", "convert_to_function_call")
    handler = SimpleNamespace(decode_execute=lambda step, **_: decode(step))
    damages = "dropped call", "wrong argument", "wrong turn", "extra call", "empty turn"
    for file in sorted(ROOT.glob("data/*_multi_turn_*.json")):
        files = file, file.parent / "possible_answer" / file.name
        rows = [*zip(*(map(json.loads, f.read_text().splitlines()) for f in files), strict=True)]
        sample = random.Random(file.name).sample(rows, int(sys.argv[2]))
        # One gold calls a withheld function, and one makes 34 calls in its only turn.
        odd = [r for r in rows if r[0]["id"].endswith(("miss_func_49", "long_context_46"))]
        for entry, answer in sample + [row for row in odd if row not in sample]:
            name, rng = entry["id"], random.Random(entry["id"])
            classes = [getattr(import_module(BACKENDS[c]), c) for c in entry["involved_classes"]]
            gold = [[parse(call, classes) for call in turn] for turn in answer["ground_truth"]]
            for kind in "gold", *damages, "early stop":
                turns = damage(gold, kind, rng)
                if not os.fork():  # BFCL keeps its instances in globals
                    steps = [[[{f: json.dumps(given)}] for f, given in turn] for turn in turns]
                    category = name.rpartition("_")[0]
                    verdict = evaluate(
                        handler, name, steps, answer["ground_truth"], entry, "oracle", category
                    )
                    print(json.dumps([name, kind, turns, verdict["valid"]]), flush=True)
                    os._exit(0)
                assert os.wait()[1] == 0, (name, kind)


main()
