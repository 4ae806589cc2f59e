"""Tool loops against mocks that demand each turn back as they sent it, as the providers do."""

import hashlib
import json

import pytest

from evograft import ContextWindow, RunStopped, SingleSlot, Task, ToolAgent, evolve
from evograft.core.errors import ProviderError
from evograft.models import Retries, model_from_spec
from tests.agents.stage import Tally
from tests.servers import QUOTA, Response, error

pytestmark = pytest.mark.thorough

THREE = Task("Reach 3.", 3)
STEPS = 3


class Provider:
    """Calls `add(1)` until a result is 3. `accepted` holds the bodies that it did not refuse."""

    spec, thinking_tokens = "openai:m", 20

    def __init__(self, server):
        self.server, self.accepted, self.issued = server, [], {}
        server.respond = self.respond

    def respond(self, request):
        self.server.requests.append(request)
        if "short of room" in request.prompt:
            return self.reply(request, None, "1 compress: x\n2 remove")
        if refusal := self.check(request):
            return refusal
        self.accepted.append(request.body)
        last = json.dumps((request.body.get("messages") or request.body["input"])[-1])
        totals = [n for n in range(1, STEPS + 1) if f"total={n}" in last.partition("<rec")[0]]
        if totals == [STEPS]:
            return self.reply(request, None, "Done.")
        return self.reply(request, f"call_{len(self.accepted)}", "<think>One.</think>Note: adding")

    def model(self, **settings):
        return model_from_spec(self.spec, retries=Retries(first_wait=0), **settings)


class ChatProvider(Provider):
    def reply(self, request, call, text):
        message = {"role": "assistant", "content": text}
        if call:
            function = {"name": "add", "arguments": '{"amount": 1}'}
            message["tool_calls"] = [{"id": call, "type": "function", "function": function}]
            self.sign(message, call)
            self.issued[call] = message
        usage = {"prompt_tokens": 9, "completion_tokens": self.thinking_tokens}
        body = {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}
        return Response(200, body, streams=True)

    def check(self, request):
        for message in request.body["messages"]:
            if "provider_state" in message:
                return error(400, "Unknown name 'provider_state'.")
            if (calls := message.get("tool_calls")) and message != self.issued.get(calls[0]["id"]):
                return self.refusal
        return None


class Gemini(ChatProvider):
    message = "Function call is missing a thought_signature in functionCall parts."
    refusal = Response(400, [{"error": {"message": message}}])

    def sign(self, message, call):
        message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": f"s{call}"}}


class DeepSeek(ChatProvider):
    refusal = error(400, "The `reasoning_content` in the thinking mode must be passed back.")

    def sign(self, message, call):
        message["reasoning_content"] = f"Thinking about {call}."

    def check(self, request):
        turns = [each for each in request.body["messages"] if each["role"] == "assistant"]
        lacks = any("reasoning_content" not in each for each in turns)
        return self.refusal if lacks else super().check(request)


class Claude(Provider):
    spec = "anthropic:m"

    def reply(self, request, call, text):
        blocks = [{"type": "text", "text": text}]
        if call:
            signature = self.sign(request.body, request.body["messages"])
            self.issued[call] = blocks = [
                {"type": "thinking", "thinking": "Hmm.", "signature": signature},
                {"type": "redacted_thinking", "data": "secret"},
                *blocks,
                {"type": "tool_use", "id": call, "name": "add", "input": {"amount": 1}},
            ]
        usage = {"input_tokens": 9, "output_tokens": self.thinking_tokens}
        body = {"content": blocks, "stop_reason": "end_turn", "usage": usage}
        return Response(200, body, streams=True)

    def sign(self, body, before):
        return "signed"

    def check(self, request):
        for message in request.body["messages"]:
            if (call := message["content"][-1].get("id")) and message["content"] != self.issued.get(
                call
            ):
                return error(400, "Expected `thinking` or `redacted_thinking`, found `tool_use`.")
        return None


class BindingClaude(Claude):
    """Takes a turn without its thinking, but not thinking whose conversation has changed."""

    def sign(self, body, before):
        return hashlib.sha256(json.dumps([body.get("system"), before]).encode()).hexdigest()

    def check(self, request):
        messages = request.body["messages"]
        for at, message in enumerate(messages):
            signature = message["content"][0].get("signature")
            if signature and signature != self.sign(request.body, messages[:at]):
                return error(400, "Invalid `signature` in `thinking` block. It is bound elsewhere.")
        return None


class Gpt(Provider):
    spec = "openai:gpt-6.1-terra"
    refusal = error(
        400,
        "Function tools with reasoning_effort are not supported in /v1/chat/completions. To use "
        "function tools, use /v1/responses or set reasoning_effort to 'none'.",
        param="reasoning_effort",
    )

    def reply(self, request, call, text):
        if "messages" in request.body:
            return ChatProvider.reply(self, request, None, text)
        content = [{"type": "output_text", "text": text}]
        items = [{"type": "message", "role": "assistant", "content": content}]
        if call:
            arguments = {"name": "add", "arguments": '{"amount": 1}'}
            self.issued[call] = items = [
                {"type": "reasoning", "id": f"rs_{call}", "summary": [], "encrypted_content": "e"},
                items[0] | {"phase": "commentary"},
                {"type": "function_call", "id": f"fc_{call}", "call_id": call, **arguments},
            ]
        usage = {"input_tokens": 9, "output_tokens": self.thinking_tokens}
        return Response(200, {"output": items, "status": "completed", "usage": usage}, streams=True)

    def check(self, request):
        if "messages" in (body := request.body):
            return self.refusal
        assert (body["store"], body["tools"][0]["strict"]) == (False, False)
        assert "previous_response_id" not in body
        for at, item in enumerate(items := body["input"]):
            is_call = item.get("type") == "function_call"
            if is_call and items[at - 2 : at + 1] != self.issued.get(item["call_id"]):
                return error(400, "Item was provided without its required 'reasoning' item.")
        return None


class LabelledTally(Tally):
    def step(self, name, arguments):
        return f"total={super().step(name, arguments)}"


PROVIDERS = [Gemini, DeepSeek, Claude, Gpt]


def solve(provider, template="linear", tokens=None, **options):
    window = ContextWindow(template, tokens, recall=0)
    return ToolAgent(provider.model(), LabelledTally, context=window, **options).solve(THREE)


@pytest.mark.parametrize("kind", PROVIDERS)
@pytest.mark.parametrize("template", ["linear", "thinking", "clipping", "memory"])
def test_each_turn_goes_back_as_it_came(server, kind, template):
    done = solve(provider := kind(server), template)
    assert (done.answer, done.score.reward, done.rounds) == ("Done.", 1, STEPS)
    assert len(server.requests) - len(provider.accepted) == (kind is Gpt)
    assert all(body["tools"] for body in provider.accepted)
    assert f"call_{STEPS}" in json.dumps(provider.accepted[-1])


@pytest.mark.parametrize("kind", [*PROVIDERS, BindingClaude])
@pytest.mark.parametrize("template", ["clipping", "memory"])
@pytest.mark.parametrize("thinking_tokens", [150, 5_000])
def test_a_history_that_was_cut_to_fit_is_still_accepted(server, kind, template, thinking_tokens):
    (provider := kind(server)).thinking_tokens = thinking_tokens
    assert solve(provider, template, 1_000).score.reward == 1


def test_reasoning_that_goes_back_counts_towards_the_window(server):
    (provider := DeepSeek(server)).thinking_tokens = 5_000
    assert solve(provider, "linear", 1_000).rounds == 1


def test_thinking_is_left_out_only_once_its_conversation_has_changed(server):
    provider = BindingClaude(server)
    assert solve(provider).score.reward == 1
    assert len(server.requests) == len(provider.accepted)
    assert solve(provider, "memory").score.reward == 1
    assert len(server.requests) > len(provider.accepted)


@pytest.mark.parametrize("kind", PROVIDERS)
def test_calls_that_were_recorded_without_their_state_are_sent_as_text(server, kind):
    call = {"id": "old", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    chat = [
        {"role": "user", "content": "Reach 3."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "old", "content": "total=3"},
    ]
    reply = kind(server).model().chat(chat, tools=[{"function": {"name": "add"}}])
    assert reply.text == "Done."
    assert reply.notices == (reply.notices[0],) and "as text" in reply.notices[0]


def run(provider, folder):
    agent = ToolAgent(provider.model(), LabelledTally, propose=lambda *_: None)
    tasks = [Task(f"Reach 3, try {n}.", 3) for n in range(12)]
    strategy = SingleSlot("Add.")
    return evolve(tasks, agent=agent, strategy=strategy, n_workers=1, max_calls=60, run_dir=folder)


@pytest.mark.parametrize("kind", PROVIDERS)
def test_a_resume_sends_back_the_state_of_replies_that_it_replays(server, kind, tmp_path):
    provider = kind(server)
    check = provider.check
    provider.check = lambda request: QUOTA if "total=2" in request.prompt else check(request)
    with pytest.raises(RunStopped, match="credit"):
        run(provider, tmp_path / "run")
    provider.check, paid = check, len(provider.accepted)
    result = run(provider, tmp_path / "run")
    assert result.baseline_reward == 1
    assert not any("refused" in note for note in result.notes)
    assert [body for body in provider.accepted[paid:] if body in provider.accepted[:paid]] == []


@pytest.mark.parametrize("message", ["A thought_signature is corrupted.", "Bad turn order."])
def test_a_refusal_of_our_own_history_is_never_scored(server, tmp_path, message):
    provider = Gemini(server)
    provider.check = lambda request: error(400, message) if "total=" in request.prompt else None
    with pytest.raises(RunStopped, match=r"tool_calls=.text"):
        run(provider, tmp_path / "run")


def test_an_overflow_in_a_tool_loop_is_the_candidates_and_is_sent_once(server):
    provider, overflow = Gemini(server), error(400, "The context is 9 tokens, 2 in the functions.")
    provider.check = lambda request: overflow if "total=" in request.prompt else None
    with pytest.raises(ProviderError) as caught:
        solve(provider)
    assert (caught.value.kind, len(server.requests)) == ("request", 2)


def test_the_effort_is_kept_on_the_responses_api(server):
    model = Gpt(server).model(extra_body={"reasoning_effort": "high"})
    assert ToolAgent(model, LabelledTally).solve(THREE).score.reward == 1
    assert server.requests[-1].body["reasoning"] == {"effort": "high"}
    assert "reasoning_effort" not in server.requests[-1].body


def test_a_gateway_without_the_responses_api_stops_the_run(server):
    server.inject(Gpt.refusal, error(404, "No such route."))
    with pytest.raises(ProviderError, match='reasoning_effort="none"') as caught:
        ToolAgent(model_from_spec("openai:m"), Tally).solve(THREE)
    assert caught.value.kind == "fatal"


@pytest.mark.parametrize(
    ("message", "native_again"),
    [("m does not support tools", False), ("Invalid schema for function 'add'.", True)],
)
def test_a_change_to_calls_in_text_is_said(server, message, native_again):
    server.answer = lambda _: "Done."
    server.inject(error(400, message))
    agent = ToolAgent(model := model_from_spec("openai:m"), Tally)
    agent.solve(THREE)
    agent.solve(THREE)
    assert ["tools" in each.body for each in server.requests] == [True, False, native_again]
    assert "describes its tools in the prompt" in model.chat(THREE.to_messages()).notices[0]
