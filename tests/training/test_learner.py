"""Losses and gradients, against calculations that share no code with the learner."""

import math
from dataclasses import replace
from pathlib import Path

import pytest

from evograft import Rejected, local_model
from evograft.core.chat import Request
from evograft.training.trainer import TrainBatch, Trainer
from evograft.training.updates import (
    TokenizedExample,
    TrainerSettings,
    TrainExample,
    UpdateConfig,
    UpdateJob,
    user_message,
)
from tests.models.test_local import tiny_model

pytestmark = pytest.mark.slow

EPISODE = (
    *user_message("Look around."),
    {"role": "assistant", "content": "Call: look()"},
    *user_message("Result: a door that nobody should be trained to write"),
)
EXAMPLES = [
    TrainExample(EPISODE[:1], "Call: look()", advantage=1.5, ceiling=0.6),
    TrainExample(EPISODE, "Answer: a door", advantage=0.7, ceiling=0.28),
    TrainExample(EPISODE[:1], "Call: leave the room", advantage=-1.2),
    TrainExample(user_message("Something else."), "No.", advantage=0.0),
]


@pytest.fixture(params=["llama"])
def model(request, tmp_path):
    own = {"mistral": {"sliding_window": 8}, "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32}}
    settings = own.get(request.param, {})
    return local_model(tiny_model(tmp_path / "base", request.param, **settings), device="cpu")


def saved(model, name, update, examples=EXAMPLES, parent=None, replay=(), **settings):
    with Trainer(model, replay, TrainerSettings(**settings)) as trainer:
        trained = trainer(TrainBatch(update, examples, 0, parent))
    Path(name).mkdir()
    trained.save(Path(name))
    return Path(name).resolve(), trained.loss


def plain(model, adapter=None):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model.name)
    return PeftModel.from_pretrained(network, adapter, is_trainable=True) if adapter else network


def reply_log_probs(model, network, example, temperature=1.0, reply=None):
    import torch

    tokenizer, prompt = model.template.tokenizer, model.encode(Request(example.chat))[1]
    tokens = [*prompt, *tokenizer.encode(reply or example.reply), tokenizer.eos_token_id]
    every = (network(torch.tensor([tokens])).logits[0] / temperature).log_softmax(-1)
    return [every[place - 1, tokens[place]] for place in range(len(prompt), len(tokens))]


def trained(network):
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def step_by_hand(optimiser, network, loss):
    import torch

    optimiser.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(trained(network), 1.0)
    optimiser.step()


def gradients_taken(monkeypatch):
    """As they stand before each step's clipping."""
    import torch

    taken, clip = [], torch.nn.utils.clip_grad_norm_

    def spy(parameters, most):
        parameters = [*parameters]
        taken.append(torch.cat([each.grad.flatten() for each in parameters]))
        return clip(parameters, most)

    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", spy)
    return taken


def assert_alike(ours, theirs):
    assert theirs.norm() > 0
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.fixture
def parent(model):
    """An adapter that differs from the base, with no optimiser's state."""
    folder, _ = saved(model, "parent", UpdateConfig("policy", 0.005))
    (folder / "optimiser.safetensors").unlink()
    return folder


@pytest.mark.parametrize("model", ["llama", "mistral"], indirect=True)
def test_the_policy_loss_and_its_gradient_match_a_calculation_token_by_token(
    model, parent, monkeypatch
):
    import torch

    taken = gradients_taken(monkeypatch)
    update = UpdateConfig("policy", 0.01, epochs=2, beta=0.05, cap=3, temperature=0.9)
    _, ours = saved(model, "child", update, parent=parent)
    network, base, branches = plain(model, parent), plain(model), set()
    optimiser = torch.optim.AdamW(trained(network), 0.01, weight_decay=0)
    with torch.no_grad():
        before = [reply_log_probs(model, network, each, 0.9) for each in EXAMPLES]
        anchors = [reply_log_probs(model, base, each, 0.9) for each in EXAMPLES]
    for _ in range(2):
        terms = []
        for each, olds, anchor in zip(EXAMPLES, before, anchors, strict=True):
            news = reply_log_probs(model, network, each, 0.9)
            for new, old, reference in zip(news, olds, anchor, strict=True):
                ratio, gain = (new - old).exp(), each.advantage
                if gain > 0 and ratio > 1 + each.ceiling:
                    ratio = 1 + each.ceiling
                    branches.add(each.ceiling)
                elif gain < 0 and not 0.8 <= ratio <= 3:
                    ratio = 0.8 if ratio < 0.8 else 3
                    branches.add("floor")
                u = (reference - new).exp()
                terms.append(-ratio * gain + 0.05 * (u - u.log() - 1))
        step_by_hand(optimiser, network, loss := sum(terms) / len(terms))
    assert branches == {0.6, 0.28, "floor"}
    assert ours == pytest.approx(loss.item(), rel=1e-2)
    assert_alike(taken[0], taken[2])
    assert_alike(taken[1], taken[3])


def test_samples_of_an_older_adapter_are_weighted_by_a_truncated_ratio(model, parent, monkeypatch):
    import torch

    network, sampler = plain(model, parent), plain(model)
    with torch.no_grad():
        sampled = [torch.stack(reply_log_probs(model, sampler, each)) for each in EXAMPLES]
    stale = [replace(e, log_probs=(*p.tolist(),)) for e, p in zip(EXAMPLES, sampled, strict=True)]
    taken = gradients_taken(monkeypatch)
    saved(model, "child", UpdateConfig("policy", 0.01), stale, parent)
    now = [torch.stack(reply_log_probs(model, network, each)) for each in EXAMPLES]
    ratios = (torch.cat(now).detach() - torch.cat(sampled)).exp()
    gains = torch.tensor([each.advantage for each in stale for _ in each.log_probs])
    loss = -(ratios.clamp(max=2) * gains * torch.cat(now)).mean()
    step_by_hand(torch.optim.SGD(trained(network)), network, loss)
    assert ratios.min() < 0.8 < 2 < ratios.max()
    assert_alike(*taken)


@pytest.mark.parametrize("model", ["opt"], indirect=True)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_model_with_dropout_is_trained_without_it(model, checkpointing):
    import torch

    _, ours = saved(model, "child", UpdateConfig("supervised", 0.01), checkpointing=checkpointing)
    logs = [each for example in EXAMPLES for each in reply_log_probs(model, plain(model), example)]
    assert ours == pytest.approx(-torch.stack(logs).mean().item(), rel=1e-4)


def test_a_float16_model_keeps_the_gradient_of_a_large_batch(model, monkeypatch):
    import torch

    from evograft.training.lora import LoraTrainer

    taken = gradients_taken(monkeypatch)
    texts = [TokenizedExample((5, 6), (7,) * 4, advantage=1), TokenizedExample((5,), (8,) * 4)]
    config = UpdateConfig("policy", 0.01)
    job = UpdateJob(config, texts[:1] + texts[1:] * 250_000, (), 0, None, None, None, "")
    for dtype in (torch.float16, torch.float32):
        LoraTrainer(plain(model).to(dtype).eval, TrainerSettings())(job)
    assert (taken[0] - taken[1]).norm() < 0.02 * taken[1].norm()


def test_a_negative_advantage_costs_at_most_its_cap():
    import torch

    from evograft.training.losses import token_losses

    new = torch.tensor([0.5, 2.0, 5.0]).log().requires_grad_()
    example, update = replace(EXAMPLES[0], advantage=-2), UpdateConfig("policy", 1, cap=3)
    losses = token_losses(new, torch.zeros(3), None, example, update)
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([1.6, 4, 6])
    assert new.grad.tolist() == pytest.approx([0, 4, 0])


def test_a_supervised_step_with_replay_mixes_the_two_losses(model, parent, monkeypatch):
    import torch

    taken, new, old = gradients_taken(monkeypatch), EXAMPLES[:3], EXAMPLES[3:]
    update = UpdateConfig("supervised", 0.01, batch=3, replay=0.25)
    _, ours = saved(model, "child", update, new, parent, replay=old)
    network = plain(model, parent)
    fresh, replayed = (
        -torch.stack([p for each in part for p in reply_log_probs(model, network, each)]).mean()
        for part in (new, old)
    )
    step_by_hand(torch.optim.SGD(trained(network)), network, 0.75 * fresh + 0.25 * replayed)
    assert ours == pytest.approx(fresh.item(), rel=1e-4)
    assert_alike(*taken)


def test_a_preference_starts_at_ln_2_and_has_the_published_gradient(model, parent, monkeypatch):
    import torch

    taken, pair = gradients_taken(monkeypatch), replace(EXAMPLES[1], worse="Answer: a wall")
    _, ours = saved(
        model, "child", UpdateConfig("preference", 0.01, batch=1, beta=0.1), [pair], parent
    )
    network = plain(model, parent)
    good, bad = (
        sum(reply_log_probs(model, network, pair, reply=each)) for each in (pair.reply, pair.worse)
    )
    margin = (good - good.detach()) - (bad - bad.detach())
    step_by_hand(torch.optim.SGD(trained(network)), network, -(0.1 * margin).sigmoid().log())
    assert ours == pytest.approx(math.log(2), abs=1e-4)
    assert_alike(*taken)


def test_two_updates_with_the_optimiser_saved_between_equal_one_of_two_steps(model, parent):
    from safetensors.torch import load_file

    once = UpdateConfig("supervised", 0.01)
    whole, _ = saved(model, "whole", replace(once, epochs=2), parent=parent)
    half, _ = saved(model, "half", once, parent=parent)
    resumed, _ = saved(model, "resumed", once, parent=half)
    (half / "optimiser.safetensors").unlink()
    afresh, _ = saved(model, "afresh", once, parent=half)

    def distance(other):
        sides = [load_file(each / "adapter_model.safetensors") for each in (whole, other)]
        return sum((sides[0][name] - sides[1][name]).norm() for name in sides[0])

    assert distance(resumed) < 0.01 * distance(afresh)


def test_adapters_answer_side_by_side_and_leave_the_base_alone(model):
    from concurrent.futures import ThreadPoolExecutor

    model.max_tokens = 4
    before = model("Say it.")
    folders = [
        saved(
            model,
            word,
            UpdateConfig("supervised", 0.02, epochs=25),
            [TrainExample(user_message("Say it."), word)],
        )
        for word in ("north", "south")
    ]
    every = [model, *(local_model(folder, max_tokens=4) for folder, _ in folders)] * 4
    with ThreadPoolExecutor(12) as pool:
        assert [*pool.map(lambda each: each("Say it."), every)] == [before, "north", "south"] * 4


def test_examples_past_the_window_are_refused(model):
    with pytest.raises(Rejected, match="context window"):
        saved(
            model,
            "child",
            UpdateConfig("policy", 0.01),
            [TrainExample(user_message("word " * 600), "a")],
        )
