"""An open model is given tools, and its calls are read, by its own chat template."""

import json

import pytest

from evograft import Task, ToolAgent, evolve, load_agent, local_model, scorer
from evograft.core.chat import Request
from evograft.core.errors import InputError, ProviderError
from evograft.models import decoding
from evograft.training.updates import TrainExample, UpdateConfig
from tests.models.test_local import tiny_model, user
from tests.training.classroom import orders
from tests.training.test_learner import saved

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }} Put a call in <tool_call>.\n{% endif %}"
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}CALLS<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
OWN_CALLS = (
    "{% for call in each.tool_calls or [] %}[{{ call.function.name }} of "
    "{{ call.function.arguments.number }}]{% endfor %}"
)
CALL = '<tool_call>\n{"name": "double", "arguments": {"number": 21}}\n</tool_call>'
SPEC = {"name": "double", "description": "Double it.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": SPEC}]


def double(number: int) -> int:
    """Double it."""
    return 2 * number


@pytest.fixture
def make(tmp_path, monkeypatch):
    """The network's tokens are replaced by those of `script(prompt)`."""

    def make_model(script, kind="llama", calls=""):
        model = local_model(tiny_model(tmp_path / "model", kind))
        tokenizer = model.template.tokenizer
        tokenizer.chat_template = TEMPLATE.replace("CALLS", calls)

        def generate(_, job):
            return tokenizer.encode(script(tokenizer.decode(job.tokens)) + "<|im_end|>")

        monkeypatch.setattr(decoding.InferenceThread, "generate", generate)
        return model

    return make_model


@pytest.mark.parametrize(
    ("kind", "calls", "shown"), [("llama", "", CALL), ("qwen3", OWN_CALLS, "[double of 21]")]
)
def test_an_agent_calls_tools_in_the_models_own_format(make, kind, calls, shown):
    prompts = []

    def script(prompt):
        prompts.append(prompt)
        return "It is 42." if "tool\n42" in prompt else f"<think>Twice.</think>{CALL}"

    model = make(script, kind, calls)
    assert ToolAgent(model, tools=[double]).run("Be brief.", Task("Double 21.")) == "It is 42."
    assert '"description": "Double it."' in prompts[0]
    assert "Call:" not in prompts[0]
    assert f"assistant\n{shown}<|im_end|>" in prompts[1]
    reply = model.chat(user("Double 21."), tools=TOOLS)
    assert (reply.text, reply.reasoning, reply.finish_reason) == ("", "Twice.", "tool_calls")
    assert json.loads(reply.tool_calls[0].arguments) == {"number": 21}
    assert model.chat(user("Double 21.")).text == CALL  # no tool was offered


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_a_broken_call_stays_text_and_several_calls_have_their_own_ids(make, kind):
    broken = [CALL.replace("}}", "}"), "<tool_call>[1]</tool_call>", "<tool_call>{}</tool_call>"]
    replies = iter([*broken, f"Both.\n{CALL}\n{CALL}"])
    model = make(lambda _: next(replies), kind)
    for text in broken:
        reply = model.chat(user("Go."), tools=TOOLS)
        assert (reply.text, reply.tool_calls) == (text, ())
    reply = model.chat(user("Go."), tools=TOOLS)
    assert (reply.text, len({each.id for each in reply.tool_calls})) == ("Both.", 2)


def test_a_template_without_tools_leaves_them_to_the_prompt(tmp_path):
    model = local_model(tiny_model(tmp_path), max_tokens=1)
    assert not ToolAgent(model, tools=[double]).has_native_calls
    with pytest.raises(ProviderError, match="describe the tools in the prompt"):
        model.chat(user("Go."), tools=TOOLS)


def evolve_doubling(model, **options):
    tasks = [Task(f"Double 21, please ({n}).", 42) for n in range(12)]
    agent = ToolAgent(model, tools=[double], tool_calls=options.pop("tool_calls", "auto"))
    return evolve(tasks, scorer("number"), agent=agent, run_dir="run", **options)


def test_a_learner_trains_on_the_prompt_that_listed_the_tools(make):
    prompts, is_careful = set(), iter([True, False] * 100)

    def script(prompt):
        prompts.add(prompt)
        return "42" if "tool\n42" in prompt else CALL if next(is_careful) else "41"

    model = make(script)
    evolve_doubling(model, method="grpo", settings={"updates": 1, "batch": 1, "group": 4})
    ((_, examples),) = orders("run")
    assert {model.encode(Request(each.chat, each.tools))[0] for each in examples} <= prompts
    assert {each.reply for each in examples if each.advantage > 0} == {CALL, "42"}
    with pytest.raises(InputError, match="--tool-calls text"):
        evolve(
            agent=ToolAgent(model, "shop"), tasks=[Task("a"), Task("b")], method="early-experience"
        )


@pytest.mark.parametrize("tools", [(), (*TOOLS,)])
def test_an_adapter_is_used_with_the_kind_of_calls_that_it_was_trained_on(make, tools):
    prompts = []
    model = make(lambda prompt: prompts.append(prompt) or "42")
    update = UpdateConfig("supervised", 0.01)
    first, _ = saved(model, "first", update, [TrainExample(user("Go."), "42", tools=tools)])
    adapter, _ = saved(model, "adapter", update, parent=first)
    (adapter / "AGENTS.md").write_text("Be brief.")
    load_agent(adapter, ToolAgent(model, tools=[double]))("Double 21.")
    ToolAgent(local_model(adapter), tools=[double]).run("Be brief.", Task("Double 21."))
    assert [each.startswith("Tools:") for each in prompts] == [bool(tools)] * 2


def test_a_run_that_began_with_calls_in_text_keeps_them(make):
    prompts = []
    model = make(lambda prompt: prompts.append(prompt) or "41")
    evolve_doubling(model, tool_calls="text", max_calls=20)
    prompts.clear()
    evolve_doubling(model, max_calls=60)
    assert any("Call:" in each for each in prompts)
    assert not any(each.startswith("Tools:") for each in prompts)
