"""Our GRPO beside TRL's `GRPOTrainer`, with the same model, rows, reward and hyperparameters.

    python -m benchmarks.weights.versus_trl DATA [--seeds 0 1 2] [--precision bf16]

TRL's time is that of its updates alone. Ours is that of the whole run, with validation and both
sealed scores.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from benchmarks import peers
from benchmarks.weights import clinc, trl_peer
from evograft import LLMAgent, evolve, local_model

SETTINGS = {"updates": 12, "batch": 4, "group": 8, "learning_rate": 3e-4, "rank": 8, "kl": 0.001}
REPLY_TOKENS = 5


def reward(task, output):
    return trl_peer.is_right(output, task.gold)


def make_agent(name, precision):
    return LLMAgent(local_model(name, max_tokens=REPLY_TOKENS, precision=precision))


def run_peer(given, instruction, precision):
    """Returns the sealed score of TRL's adapter, and the seconds that it trained for."""
    import torch

    layout = given["agent"].messages
    rows = [{"prompt": layout(instruction, task), "gold": task.gold} for task in given["tasks"]]
    with TemporaryDirectory() as folder:
        job = SETTINGS | {"model": clinc.MODEL, "rows": rows, "seed": given["seed"]}
        job |= {"reply_tokens": REPLY_TOKENS, "precision": precision, "folder": folder}
        job["threads"] = torch.get_num_threads()
        seconds = peers.run_module("trl", trl_peer.__name__, job)
        agent = make_agent(folder, precision)
        with ThreadPoolExecutor(32) as pool:
            rewards = pool.map(lambda t: reward(t, agent.run(instruction, t)), given["held_out"])
            return fmean(rewards), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    options = parser.parse_args()
    peers.install(peers.TRAINING_VERSIONS)
    print("| Seed | Start | Ours | TRL | Seconds, ours | TRL's |")
    for seed in options.seeds:
        given = clinc.arguments(options.data, {each: each for each in clinc.INTENTS}, seed)
        given |= {"agent": make_agent(clinc.MODEL, options.precision), "reward": reward}
        given["agent"].model.load()
        began = time.monotonic()
        ours = evolve(**given, method="grpo", settings=SETTINGS | {"validation": 40})
        seconds = time.monotonic() - began
        score, its_seconds = run_peer(given, ours.rendered, options.precision)
        scores = f"{ours.baseline_reward:.2f} | {ours.final_reward:.2f} | {score:.2f}"
        print(f"| {seed} | {scores} | {seconds:.0f} | {its_seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
