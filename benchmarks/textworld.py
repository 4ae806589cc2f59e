"""Four methods improve a real model as an agent in TextWorld, at equal calls.

    python -m benchmarks.textworld AGENT_URL REFLECTOR_URL [--methods default ace]

Both are OpenAI-compatible addresses. A run that is already under `--out` is resumed.
"""

import argparse
from functools import partial
from pathlib import Path

from benchmarks.quality import count, header, row
from evograft import ToolAgent, evaluate, evolve, openai_compatible
from evograft.environments import TextWorld

GAMES = "custom --world-size 1 --nb-objects 2 --quest-length 2"
START = "You are playing a text game. Keep making calls until the game says that you have won."
TRAINING, SEALED = 40, 24
# The published sizes would not finish one iteration within the budget.
SETTINGS = {
    "default": {},
    "ace": {"validation": 8, "retries": 1},
    "evoskill": {"validation": 8, "iterations": 1},
    "agentevolver": {"validation": 8, "embedder": "none"},
}
SLOW = {"n_workers": 4, "call_timeout": 3600}


def model_at(url, name, **settings):
    return openai_compatible(name, base_url=url, api_key="none", timeout=3600, **settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent_url")
    parser.add_argument("reflector_url")
    parser.add_argument("--methods", nargs="+", choices=SETTINGS, default=[*SETTINGS])
    parser.add_argument("--calls", type=count, default=160)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out/textworld"))
    options = parser.parse_args()
    one_line = {"temperature": 0, "max_tokens": 32, "extra_body": {"stop": ["\n"]}}
    agent = ToolAgent(
        model_at(options.agent_url, "agent", **one_line),
        partial(TextWorld, GAMES, size=TRAINING + SEALED),
        max_steps=5,
        tool_calls="text",
    )
    training, sealed = (tasks := agent.tasks())[:TRAINING], tasks[TRAINING:]
    header("Method", "Start", "Result", "Interval of the gain", "Calls")
    for method in options.methods:
        out = options.out / method
        result = evolve(
            training,
            agent=agent,
            start=START,
            held_out=sealed,
            method=method,
            settings=SETTINGS[method],
            reflector=model_at(options.reflector_url, method),
            max_calls=options.calls,
            run_dir=out / "run",
            **SLOW,
        )
        # A run can afford only a few of the sealed games, so all are measured outside its budget.
        if not (written := out / "result").exists():
            result.write_to(written)
        measured = evaluate(
            sealed, agent=agent, start=START, against=written, run_dir=out / "eval", **SLOW
        )
        scores = f"{measured.baseline_reward:.2f}", f"{measured.final_reward:.2f}"
        interval = "{:+.2f} to {:+.2f}".format(*measured.gain_interval)
        row(f"`{method}`", *scores, interval, result.usage.calls)


if __name__ == "__main__":
    main()
