"""Rollouts from a server that follows vLLM's protocol, and really loads each adapter."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.weights.grpo import by_plain_peft
from benchmarks.weights.vllm_server import VllmServer
from evograft import InputError, LLMAgent, RunStopped, evolve, load_agent, local_model, scorer
from evograft.demos import tiny_sums
from evograft.models import ProviderError, model_from_spec
from evograft.training.updates import UpdateConfig, user_message
from tests.models.test_local import tiny_model
from tests.training.classroom import demo, orders
from tests.training.test_learner import saved

pytestmark = pytest.mark.slow


def served(server, name=None, **settings):
    return model_from_spec(f"vllm:{name or server.name}", base_url=server.url, **settings)


def steps(run_dir):
    with closing(sqlite3.connect(f"{run_dir}/journal.sqlite")) as journal:
        return [
            json.loads(text) for (text,) in journal.execute("SELECT step FROM steps ORDER BY id")
        ]


def test_grpo_learns_from_samples_that_were_made_during_the_update_before():
    sealed = tiny_sums.tasks()[::3]
    with VllmServer(tiny_sums.folder()) as server:
        model = served(server, max_tokens=8)
        given = demo("grpo") | {"agent": LLMAgent(model), "n_workers": 64}
        result = evolve(**given, held_out=sealed, run_dir="run")
        assert result.verdict == "improved"
        folder, number = result.write_to("mine"), scorer("number")
        answer = load_agent("mine", model)
        assert sum(number(t, answer(t)).reward for t in sealed) / 34 == result.final_reward
    assert by_plain_peft(folder, result.rendered, sealed, number, 8) == result.final_reward
    loads = [body for path, body in server.requests if path == "/v1/load_lora_adapter"]
    assert len({each["lora_path"] for each in loads}) > len(server.adapters) == 4
    updates = orders("run")
    assert all(len(e.log_probs) == len(e.tokens) > 0 for _, batch in updates for e in batch)
    operators = [each["operator"] for each in steps("run")]
    trains = [n for n, each in enumerate(operators) if each == "train"]
    assert all(operators[n + 1] == "attempt" for n in trains[:-1])
    assert "attempt" not in operators[trains[-1] :]  # nothing is sampled that is not trained on
    turns = [each["note"]["turn"] for each in steps("run")[trains[1] :][:2]]
    assert turns[0] == turns[1]


def test_the_server_gives_what_the_local_model_gives_and_may_lose_an_adapter(tmp_path):
    local = local_model(tiny_model(tmp_path / "base"), max_tokens=5)
    adapter, _ = saved(local, "adapter", UpdateConfig("supervised", 0.02, epochs=5))
    chat = user_message("Look around.")
    with VllmServer(local.name, name="policy") as server:
        with pytest.raises(ProviderError, match="served_name") as caught:
            served(server, local.name)("Hello")
        assert caught.value.kind == "fatal"
        replies = []
        for name in (local.name, adapter, adapter):
            reply = served(server, name, served_name="policy", max_tokens=5).chat(chat)
            expected = local_model(name, max_tokens=5).chat(chat)
            assert (reply.tokens, reply.text) == (expected.tokens, expected.text)
            assert (reply.usage, len(reply.log_probs)) == (expected.usage, len(reply.tokens))
            replies.append(reply.tokens)
            server.adapters.clear()  # as a restart would
        assert replies[0] != replies[1]
        server.max_lora_rank = 4
        with pytest.raises(ProviderError, match="--max-lora-rank") as caught:
            served(server, adapter, served_name="policy")("Hello")
        assert caught.value.kind == "fatal"


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"runtime_lora": False}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        ({"max_lora_rank": 4}, "--max-lora-rank"),
        ({}, "ignores it"),
    ],
)
def test_a_server_that_will_not_apply_adapters_is_refused_before_a_sample(fault, said):
    with VllmServer(tiny_sums.folder(), **fault) as server:
        if not fault:
            generate = server.generate
            server.generate = lambda _, bodies: generate(server.name, bodies)
        with pytest.raises(InputError, match=said):
            evolve(**demo("grpo") | {"agent": LLMAgent(served(server))}, run_dir="run")
    assert len({str(body["prompt"]) for _, body in server.requests if "prompt" in body}) == 1
    assert not [*Path("run").rglob("*.safetensors")]


def test_a_restart_does_not_lose_the_oldest_adapter(tmp_path):
    local = local_model(tiny_model(tmp_path / "base"))
    folders = [saved(local, f"a{n}", UpdateConfig("supervised", 0.02))[0] for n in range(4)]
    with VllmServer(local.name) as server:
        model = served(server, max_tokens=2)
        first, *_ = [model.with_adapter(each)("Hello") for each in folders]
        server.adapters.clear()
        assert model.with_adapter(folders[0])("Hello") == first
        assert len(server.adapters) == 1


def test_a_server_with_another_model_stops_the_run_at_the_first_update():
    import torch

    with VllmServer(tiny_sums.folder()) as server:
        torch.manual_seed(0)
        for layer in server.network.model.layers:
            torch.nn.init.normal_(layer.mlp.down_proj.weight)
        given = demo("grpo", format=".*[0-4].*") | {"agent": LLMAgent(served(server, max_tokens=8))}
        with pytest.raises(RunStopped, match="Have it serve that model"):
            evolve(**given, run_dir="run")
    assert not [*Path("run").rglob("*.safetensors")]
