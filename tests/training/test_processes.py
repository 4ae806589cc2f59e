"""Updates in several processes, at lower precisions, and the estimate of their memory."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from evograft import InputError, RunStopped, evolve, local_model
from evograft.demos import tiny_sums
from evograft.training.trainer import TrainBatch, Trainer
from evograft.training.updates import TrainerSettings, TrainExample, UpdateConfig, user_message
from tests import toy
from tests.models.test_local import tiny_model
from tests.training.classroom import as_file, demo, orders
from tests.training.test_learner import EXAMPLES

pytestmark = pytest.mark.slow

PAIRS = [replace(each, worse="Something worse") for each in EXAMPLES[:3]]
UPDATES = [
    (UpdateConfig("supervised", 0.01, batch=3, replay=0.25), EXAMPLES),  # the last step has one
    (UpdateConfig("policy", 0.01, epochs=2, beta=0.05, replay=0.25), EXAMPLES),
    (UpdateConfig("preference", 0.01, batch=2, beta=0.1), PAIRS),
]


def train_in_turn(model, name, **settings):
    """Returns each update's loss and files. Each goes on from the one before."""
    from safetensors.torch import load_file

    parent, results = None, []
    with Trainer(model, EXAMPLES[1:], TrainerSettings(**settings)) as trainer:
        for number, (config, examples) in enumerate(UPDATES):
            trained = trainer(TrainBatch(config, examples, number, parent))
            (parent := Path(f"{name}{number}").resolve()).mkdir()
            trained.save(parent)
            files = {each.name: load_file(each) for each in parent.glob("*.safetensors")}
            results.append((trained.loss, files))
    return results


def trainers(parent=None):
    children = psutil.Process(parent).children(recursive=True)
    alive = (each for each in children if each.status() != psutil.STATUS_ZOMBIE)
    return [each for each in alive if "evograft.training.processes" in each.cmdline()]


@pytest.mark.parametrize(
    "settings",
    [
        {"checkpointing": True, "pass_tokens": 1},
        {"processes": 2, "pass_tokens": 50},
        {"processes": 2, "fsdp": True, "checkpointing": True},
    ],
    ids=str,
)
def test_every_way_to_compute_an_update_gives_that_of_one_process(tmp_path, settings):
    import torch

    model = local_model(tiny_model(tmp_path / "base", tie_word_embeddings=True), device="cpu")
    usual, others = train_in_turn(model, "one"), train_in_turn(model, "other", **settings)
    for (loss, files), (other_loss, other_files) in zip(usual, others, strict=True):
        assert other_loss == pytest.approx(loss, rel=1e-3)
        assert len(files) == 2
        for name, tensors in files.items():
            assert tensors.keys() == other_files[name].keys()
            for part in ("lora_B.weight", "exp_avg", "exp_avg_sq"):
                if keys := [key for key in tensors if key.endswith(part)]:
                    ours, theirs = (
                        torch.cat([side[key].flatten() for key in keys])
                        for side in (tensors, other_files[name])
                    )
                    assert (ours - theirs).norm() < 1e-3 * ours.norm()
    assert not trainers()


@pytest.mark.parametrize("precision", ["bf16", "4bit"])
def test_a_base_of_lower_precision_learns_and_gives_a_plain_adapter(precision):
    from safetensors.torch import load

    model = local_model(tiny_sums.folder(), precision=precision, max_tokens=4)
    question = "What is 1 plus 1?"
    assert model(question) != "7"
    config, examples = (
        UpdateConfig("supervised", 0.02, epochs=12),
        [TrainExample(user_message(question), "7")],
    )
    trained = Trainer(model)(TrainBatch(config, examples, 0))
    trained.save(Path())
    weights = load(trained.files["adapter_model.safetensors"])
    assert {str(each.dtype) for each in weights.values()} == {"torch.float32"}
    assert model.with_adapter(Path.cwd())(question) == "7"
    stored = {str(each.dtype) for each in model.loaded().network.model.layers.parameters()}
    assert {"bf16": "torch.bfloat16", "4bit": "torch.uint8"}[precision] in stored


def test_a_kill_of_a_process_or_of_the_run_in_mid_update_loses_only_that_update(cli):
    flags = f"evolve {as_file(tiny_sums.tasks())} --method grpo --model local:{tiny_sums.folder()}"
    flags += " --score number --lockstep --max-calls 2000 --reply-tokens 8 --json"
    flags += " --setting updates=4 --setting epochs=20 --setting learning_rate=0.0002"
    flags += " --trainer-setting processes=2"
    whole = json.loads(cli(*flags.split(), "--run-dir", "whole").out)

    def start(*arguments, until):
        command = [sys.executable, "-m", "evograft", *arguments]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        while process.poll() is None and len(orders("run")) < until:
            time.sleep(0.01)
        return process, trainers(process.pid)

    process, (_, second) = start(*flags.split(), "--run-dir", "run", until=2)
    second.kill()
    assert "A resume repeats only this update" in " ".join(process.communicate()[1].split())
    process, group = start("resume", "run", until=3)
    process.kill()
    process.communicate()
    assert len(group) == 2
    _, left = psutil.wait_procs(group, timeout=20)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in left)
    resumed = json.loads(cli("resume", "run", "--json").out)
    assert resumed["history"] == whole["history"]  # which names each adapter by its hash
    assert resumed["usage"]["calls"] == whole["usage"]["calls"]


def test_a_process_that_cannot_load_the_model_says_why(tmp_path):
    model = local_model(tiny_model(tmp_path / "base"))
    (tmp_path / "base/model.safetensors").write_text("broken")
    with pytest.raises((InputError, RunStopped), match="Could not load the model"):
        train_in_turn(model, "other", processes=2)
    assert not trainers()


@pytest.fixture
def seven_billion(tmp_path):
    """The shape of Qwen2.5-7B, with no weights."""
    from transformers import AutoConfig

    folder = tiny_model(tmp_path / "large")
    (folder / "model.safetensors").unlink()
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
    sizes |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}
    AutoConfig.for_model("qwen2", dtype="bfloat16", **sizes).save_pretrained(folder)
    return folder


def test_a_dry_run_estimates_memory_and_a_run_that_cannot_fit_does_not_start(cli, seven_billion):
    flags = f"evolve {as_file(tiny_sums.tasks())} --method grpo --model vllm:{seven_billion}"
    flags += " --api-base http://127.0.0.1:9/v1"

    def weights(more):
        plan = json.loads(cli(*f"{flags} {more} --dry-run --json".split()).out)["plan"]
        return float(plan.partition("(weights ")[2].partition(",")[0])

    assert weights("") == round(7_615_616_512 * 2 / 2**30, 1)
    assert weights("--model-setting precision=fp32") == 28.4
    assert weights("--model-setting precision=4bit") == 5.2
    assert 7.1 < weights("--trainer-setting processes=2 --trainer-setting fsdp=true") < 10.5
    flags = flags.replace("vllm:", "local:").partition(" --api-base")[0]
    refused = cli(*flags.split(), "--trainer-setting", "gpu_memory=16", status=2).err
    assert "precision=4bit" in refused
    assert not Path(".evograft/runs").exists()


def test_the_memory_that_is_free_on_the_gpus_decides(cli, seven_billion, monkeypatch):
    import torch

    free = [80 * 2**30, 12 * 2**30]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda number: (free[number], free[0]))
    flags = f"evolve {as_file(tiny_sums.tasks())} --method grpo --model local:{seven_billion}"

    def said(more, status=0):
        done = cli(*f"{flags} {more}".split(), status=status)
        return " ".join((done.err if status else done.out).split())

    assert "There is 80.0 GB" in said("--dry-run")
    flags += " --trainer-setting processes=2"
    assert "only 12.0 GB" in said("", status=2)
    assert "would be refused" in said("--dry-run")
    assert "2 can be seen" in said("--trainer-setting processes=3", status=2)
    elsewhere = "--trainer-setting processes=3 --trainer-setting gpu_memory=141 --dry-run"
    assert "There is 141.0 GB" in said(elsewhere)
    assert "device must be like" in said("--model-setting device=gpu --dry-run", status=2)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"fsdp": True}, "Add processes"),
        ({"processes": 0}, "processes must"),
        ({"checkpointing": "yes"}, "true or false"),
        ({"gpus": 2}, "processes"),
    ],
)
def test_bad_trainer_settings_are_refused(settings, said):
    with pytest.raises(InputError, match=said):
        evolve(**demo("grpo"), trainer_settings=settings)


def test_trainer_settings_need_a_learner():
    with pytest.raises(InputError, match="trains no weights"):
        evolve(
            toy.tasks(9),
            toy.reward,
            run=toy.run,
            propose=toy.propose,
            trainer_settings={"fsdp": False},
        )
