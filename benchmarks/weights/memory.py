"""The estimate of an update's memory, beside the peak of the tensors that it allocates on a CPU.

python -m benchmarks.weights.memory
"""

import argparse
from itertools import accumulate
from random import Random

from benchmarks.weights import clinc
from evograft import local_model
from evograft.models.providers.local import copy_sharing_weights
from evograft.training.checks import GB, estimate_memory
from evograft.training.lora import LoraTrainer
from evograft.training.trainer import Trainer
from evograft.training.updates import TokenizedExample, TrainerSettings, UpdateConfig, UpdateJob

TOKENS = 1_024


def measure(model, settings):
    """The text is all reply, which is the worst case."""
    from torch.profiler import profile

    text = TokenizedExample((1,), tuple(Random(0).choices(range(1_000), k=TOKENS - 1)), advantage=1)
    job = UpdateJob(UpdateConfig("policy", 1e-4), [text], (), 0, None, None, None, model.name)
    train = LoraTrainer(lambda: copy_sharing_weights(network), settings)
    network = model.loaded().network
    with profile(profile_memory=True) as traced:
        train(job)
    events = [e for e in traced.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Precision | Checkpointing | Estimate, GB | Peak, GB |")
    model = local_model(clinc.MODEL, precision="bf16", device="cpu")
    for checkpointing in (True, False):
        settings = TrainerSettings(checkpointing=checkpointing)
        estimate = estimate_memory(Trainer(model, (), settings), 8, TOKENS, TOKENS)
        sizes = (estimate.adapter + estimate.activations) / GB, measure(model, settings) / GB
        print(f"| bf16 | {checkpointing} | {sizes[0]:.2f} | {sizes[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
