import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from evograft.core.chat import Request
from evograft.core.errors import InputError, ProviderError
from evograft.models import decoding, local_model, model_from_spec

pytestmark = pytest.mark.slow

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def user(prompt):
    return ({"role": "user", "content": prompt},)


def plain_generate(name, prompts, limit):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    for prompt in prompts:
        given = tokenizer.apply_chat_template(
            [*user(prompt)], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = network.generate(**given, max_new_tokens=limit, do_sample=False)
        yield tokenizer.decode(tokens[0, given["input_ids"].shape[1] :], skip_special_tokens=True)


def overlapping_prompts(count):
    draw = random.Random(0)
    examples = [f"Input: {n} plus {n}\nOutput: {2 * n}\n" for n in range(5)]
    return [
        "".join(each for each in examples if draw.random() < 0.7)
        + f"Input: {n % 3} plus 7\nOutput:"
        for n in range(count)
    ]


def tiny_model(folder, kind="llama", **settings):
    """A network with random weights, large enough for every token to sway its output."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 32, "num_key_value_heads": 2, "max_position_embeddings": 512}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, initializer_range=0.5, **sizes, **tokens, **settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_batched_greedy_output_is_that_of_plain_generate():
    prompts = [*overlapping_prompts(5), "Name a colour.", "Name a colour."]
    with ThreadPoolExecutor(4) as pool:
        ours = list(pool.map(local_model(SMALL, max_tokens=8, device="cpu"), prompts))
    assert ours == list(plain_generate(SMALL, prompts, 8))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {}), ("qwen3", {}), ("gpt2", {}), ("mistral", {"sliding_window": 8}), ("bloom", {})],
)
def test_other_networks_match_too_with_32_threads_and_a_full_cache(
    tmp_path, monkeypatch, kind, settings
):
    monkeypatch.setattr(decoding, "CACHE_BYTES", 80_000)
    folder = tiny_model(tmp_path, kind, **settings)
    prompts = [*overlapping_prompts(40), "longer than the cache " * 90, *overlapping_prompts(4)]
    with ThreadPoolExecutor(32) as pool:
        ours = list(pool.map(local_model(folder, max_tokens=5, device="cpu"), prompts))
    assert ours == list(plain_generate(folder, prompts, 5))


def test_models_of_one_name_share_weights_and_prefixes(tmp_path, monkeypatch):
    from transformers import LlamaModel

    folder, computed, forward = tiny_model(tmp_path), [], LlamaModel.forward

    def counting(self, input_ids, **rest):
        computed.append(input_ids.numel())
        return forward(self, input_ids, **rest)

    local_model(folder, max_tokens=2)("shared " * 200 + "one")
    monkeypatch.setattr(LlamaModel, "forward", counting)
    copy = pickle.loads(pickle.dumps(local_model(folder, max_tokens=1)))
    usage = copy.chat(user("shared " * 200 + "two")).usage
    assert 0 < sum(computed) < 10 < 200 < usage.input_tokens
    assert usage == copy.worst_case(Request(user("shared " * 200 + "two")))
    assert usage.cost == 0


def test_a_failed_request_leaves_the_model_usable(tmp_path, monkeypatch):
    from transformers import LlamaModel

    model = local_model(tiny_model(tmp_path), max_tokens=3)
    before = model("hello")
    with pytest.raises(ProviderError, match="context window") as caught:
        model("word " * 600)
    assert caught.value.kind == "request"
    with monkeypatch.context() as patch, pytest.raises(ProviderError, match="ZeroDivision"):
        patch.setattr(LlamaModel, "forward", lambda *_, **__: 1 / 0)
        model("hello there")
    assert model("hello") == before
    assert len({model.chat(user("hello"), temperature=2).text for _ in range(4)}) > 1


def test_a_folder_that_cannot_be_loaded_is_refused(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match="Could not load"):
        local_model(tmp_path).load()
    with pytest.raises(ProviderError) as caught:
        local_model(tmp_path)("hello")
    assert caught.value.kind == "fatal"


def test_exit_in_mid_generation_is_clean_and_silent():
    local_model(SMALL).load()  # a download is allowed to show its progress
    program = f"""
import threading, time
from evograft.models import local_model
model = local_model({SMALL!r}, max_tokens=4000)
model.chat([dict(role="user", content="Hello")], max_tokens=2)
threading.Thread(target=model, args=["Tell a long story. " * 900], daemon=True).start()
time.sleep(0.5)
try:
    local_model("no-such/model").load()
except ValueError as error:
    print(error)
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, env=offline)
    assert (ended.returncode, ended.stderr) == (0, b"")
    assert b"Could not load the model 'no-such/model'" in ended.stdout


@pytest.mark.parametrize(
    ("cuda", "mps", "device"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_the_weights_go_to_the_gpu_that_there_is(tmp_path, monkeypatch, cuda, mps, device):
    import torch

    def refuse(network, target):
        raise RuntimeError(f"moved to {target}")

    model = local_model(tiny_model(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(torch.nn.Module, "to", refuse)
    with pytest.raises(InputError, match=f"moved to {device}"):
        model.load()


def test_reasoning_effort_reaches_the_chat_template(tmp_path):
    folder = tiny_model(tmp_path)
    tokenizer = local_model(folder).template.tokenizer

    def prompt(effort):
        model = model_from_spec(f"local:{folder}", reasoning_effort=effort)
        return model.encode(Request(user("Hi")))[0]

    unswitchable = local_model(folder, max_tokens=1, reasoning_effort="none")
    assert "ignores reasoning_effort" in unswitchable.chat(user("Hi")).notices[0]
    for switch in ("enable_thinking", "thinking"):
        tokenizer.chat_template = "{{ 'think' if SWITCH | default(true) else 'answer' }}".replace(
            "SWITCH", switch
        )
        assert [*map(prompt, (None, "none", "low"))] == ["think", "answer", "think"]
        assert not unswitchable.chat(user("Hi")).notices
    tokenizer.chat_template = "Reasoning: {{ reasoning_effort | default('medium') }}"
    assert [*map(prompt, (None, "high"))] == ["Reasoning: medium", "Reasoning: high"]


@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
def test_the_tokenizers_response_template_splits_off_reasoning(tmp_path, monkeypatch, field):
    model = local_model(tiny_model(tmp_path))
    tokenizer = model.template.tokenizer
    # Special tokens mark the reasoning, so plain decoding would merge it into the answer.
    thought = {"open": "<issue_start>", "close": "<issue_closed>", "content": "text"}
    answer = {"close": "<|im_end|>", "content": "text", "optional": False}
    fields = {field: thought, "content": answer}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}

    def read(written):
        tokens = tokenizer.encode(written, add_special_tokens=False)
        monkeypatch.setattr(decoding.InferenceThread, "generate", lambda *_: tokens)
        reply = model.chat(user("Capital?"))
        return reply.text, reply.reasoning, reply.finish_reason

    assert read("<issue_start>Rome?<issue_closed>Paris<|im_end|>") == ("Paris", "Rome?", "stop")
    assert read("Paris<|im_end|>") == ("Paris", "", "stop")
    assert read("<issue_start>Rome, or") == ("", "Rome, or", "length")
    tokenizer.chat_template += "<issue_start>"
    assert read("Rome?<issue_closed>Paris<|im_end|>") == ("Paris", "Rome?", "stop")
