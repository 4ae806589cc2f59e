import os
from pathlib import Path

import dspy

from evograft.dataloader import read_rows
from evograft.integrations.dspy import Evograft


def metric(example, prediction, trace=None):
    return prediction.label == example.label


url = os.environ.get("OPENAI_BASE_URL")
dspy.configure(lm=dspy.LM("openai/gpt-6.1-terra", model_type="chat", api_base=url, max_tokens=500))
program = dspy.Predict(dspy.Signature("message -> label", Path("prompt.md").read_text()))
trainset = [dspy.Example(**row).with_inputs("message") for row in read_rows("messages.csv")]

optimiser = Evograft(metric, max_calls=200, run_dir="runs/dspy")
optimiser.compile(program, trainset=trainset).save("sorter.json")
result = optimiser.result
print(f"{result.verdict}: {result.baseline_reward:.2f} -> {result.final_reward:.2f}")
