"""GRPO on a real model, with its adapter scored again by plain `peft`.

python -m benchmarks.weights.grpo DATA [--seeds 0 1 2] [--server URL]

With `--server`, the samples come from that vLLM server.
"""

import argparse
from pathlib import Path

from benchmarks.weights import clinc
from evograft import LLMAgent, evolve
from evograft.models import model_from_spec


def by_plain_peft(adapter, instruction, tasks, reward, max_tokens):
    """Only the chat and the scorer are ours."""
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    network = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(
        network.peft_config["default"].base_model_name_or_path
    )
    total = 0
    for task in tasks:
        chat = LLMAgent.messages(instruction, task, "user")
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = network.generate(**given, max_new_tokens=max_tokens, do_sample=False)
        reply = tokenizer.decode(tokens[0, given["input_ids"].shape[1] :], skip_special_tokens=True)
        total += reward(task, reply).reward
    return total / len(tasks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--server")
    options = parser.parse_args()
    print("| Seed | Start | Result | 95% interval of the gain | Calls | Minutes | Plain peft |")
    for seed in options.seeds:
        given = clinc.arguments(options.data, {each: each for each in clinc.INTENTS}, seed)
        if url := options.server:
            given["agent"] = LLMAgent(
                model_from_spec(f"vllm:{clinc.MODEL}", base_url=url, max_tokens=5)
            )
        result = evolve(**given, method="grpo", settings={"updates": 16, "validation": 40})
        again = by_plain_peft(
            result.adapter, result.rendered, given["held_out"], given["reward"], 5
        )
        print(f"| {seed} | {clinc.figures(result)} | {again:.2f} |", flush=True)


if __name__ == "__main__":
    main()
