"""Trains with TRL, in an environment of its own. It reads its job as JSON, and prints the time."""

import json
import os
import sys
import time


def is_right(reply, gold):
    return float(reply.strip().strip(".").lower() == gold)


def match(completions, gold, **_):
    pairs = zip(completions, gold, strict=True)
    return [is_right(reply[0]["content"], wanted) for reply, wanted in pairs]


def main():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    job, answer, sys.stdout = json.load(sys.stdin), sys.stdout, sys.stderr
    torch.set_num_threads(job["threads"])
    config = GRPOConfig(
        output_dir=job["folder"],
        model_init_kwargs={"dtype": {"fp32": "float32", "bf16": "bfloat16"}[job["precision"]]},
        max_steps=job["updates"],
        per_device_train_batch_size=job["group"],
        gradient_accumulation_steps=job["batch"],
        num_generations=job["group"],
        max_completion_length=job["reply_tokens"],
        learning_rate=job["learning_rate"],
        lr_scheduler_type="constant",
        beta=job["kl"],
        seed=job["seed"],
        use_cpu=True,
        bf16=job["precision"] == "bf16",
        activation_checkpointing=False,  # as ours is on a CPU, and it is quicker
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(
        r=job["rank"],
        lora_alpha=2 * job["rank"],
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )
    rows = Dataset.from_list(job["rows"])
    trainer = GRPOTrainer(job["model"], match, config, train_dataset=rows, peft_config=lora)
    began = time.monotonic()
    trainer.train()
    seconds = time.monotonic() - began
    trainer.model.save_pretrained(job["folder"])
    print(seconds, file=answer, flush=True)


if __name__ == "__main__":
    main()
