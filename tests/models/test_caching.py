import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.caching import prose
from evograft import ToolAgent, claude, openai_compatible
from evograft.core.attachments import content_parts, message_text
from evograft.core.chat import Reply, Request
from evograft.models import caching
from evograft.models.caching import PromptCache, report_first_token
from tests.caching_server import CachingServer, blocks_of, joined
from tests.servers import Received, rate_limit

CLAUDE, GPT, OLDER_GPT = MODELS = "claude-sonnet-5-6", "gpt-6.1-terra", "gpt-5.5"


def document(seed, lines=120):
    random = Random(seed)
    return "\n".join(prose(random, 100) for _ in range(lines))


SKILL = document(0)


@pytest.fixture
def provider():
    with CachingServer() as server:
        yield server


def connect(provider, name, **options):
    options["api_key"] = "dummy-key-0000"
    if name.startswith("claude"):
        return claude(name, base_url=provider.anthropic_url, **options)
    return openai_compatible(name, base_url=provider.url, **options)


def user(text):
    return [{"role": "user", "content": text}]


def bill_directly(server, model, texts, marked=(), **body):
    """The tokens that one request reads and writes."""
    key = "cache_control" if model.startswith("claude") else "prompt_cache_breakpoint"
    parts = [{"text": text, **({key: {}} if n in marked else {})} for n, text in enumerate(texts)]
    before, body = server.counts.copy(), {"model": model, "messages": user(parts), **body}
    if server.respond(Received("/v1/messages", {}, body)).status != 200:
        return "refused"
    return tuple(server.counts[kind] - before[kind] for kind in ("read", "written"))


def test_the_provider_keeps_anthropics_rules():
    server, long = CachingServer(), "x" * 8_000
    server.clock = lambda: 0
    assert bill_directly(server, CLAUDE, [long, "a"]) == (0, 0)
    assert bill_directly(server, CLAUDE, [long[:4_000], "a"], [0]) == (0, 0)
    assert bill_directly(server, CLAUDE, [long, *"abcd"], range(5)) == "refused"
    assert bill_directly(server, CLAUDE, [long, "a"], [0]) == (0, 2_000)
    assert bill_directly(server, CLAUDE, [long, *["four"] * 19], [19]) == (2_000, 19)
    assert bill_directly(server, CLAUDE, [long, *["five"] * 20], [20]) == (0, 2_020)
    assert bill_directly(server, CLAUDE, [long[:4], long[4:]], [1]) == (0, 2_000)
    server.clock = lambda: 301
    inner = []  # a request that arrives before the first has begun to answer

    def overlap(prompt):
        server.answer = lambda prompt: "ok"
        inner.append(bill_directly(server, CLAUDE, [long, "b"], [0]))
        return "ok"

    server.answer = overlap
    assert (bill_directly(server, CLAUDE, [long, "a"], [0]), inner) == ((0, 4_000), [(0, 2_000)])


def test_the_provider_keeps_openais_rules():
    server, long = CachingServer(), "x" * 8_000
    assert [bill_directly(server, GPT, [long, end]) for end in "ab"] == [(0, 2_000)] * 2
    explicit = {"prompt_cache_options": {"mode": "explicit"}}
    assert bill_directly(server, GPT, [long, "c"], **explicit) == (0, 0)
    assert bill_directly(server, GPT, [long, "c"], [0], **explicit) == (0, 2_000)
    assert bill_directly(server, GPT, [long, "d"], [0], **explicit) == (2_000, 0)
    assert bill_directly(server, GPT, [long, "e"], [1], **explicit) == (0, 2_000)
    assert bill_directly(server, OLDER_GPT, [long, "a"], [0]) == "refused"
    assert [bill_directly(server, OLDER_GPT, [long, end]) for end in "ab"] == [(0, 0), (1_920, 0)]


LAYOUTS = {
    "one message": lambda skill, task: user(f"{skill}\n\nQuestion: {task}\nAnswer:"),
    "one line": lambda skill, task: user(f"{skill} Question: {task}".replace("\n", " ")),
    "a system prompt": lambda skill, task: [{"role": "system", "content": skill}, *user(task)],
    "examples as turns": lambda skill, task: [
        *user(f"{skill}\n\nInput: 1\nOutput:"),
        {"role": "assistant", "content": "2"},
        *user(f"Input: {task}\nOutput:"),
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MODELS)
def test_a_shared_prefix_is_read_from_the_cache_and_the_text_stays(provider, name, layout):
    model, chats = connect(provider, name), [LAYOUTS[layout](SKILL, str(n)) for n in range(5)]
    used = [model.chat(chat).usage for chat in chats]
    assert all(each.cached_tokens > 0.93 * each.input_tokens for each in used[2:])
    assert sum(each.cost for each in used) == pytest.approx(provider.bill)
    assert sum(each.saved for each in used) == pytest.approx(provider.uncached - provider.bill)
    read = [joined(blocks_of(request.body)) for request in provider.requests]
    assert read == ["\n\n".join(map(message_text, chat)) for chat in chats]


@pytest.mark.parametrize("layout", ["one message", "a system prompt"])
@pytest.mark.parametrize("name", [CLAUDE, GPT])
def test_a_new_version_is_written_at_once_if_earlier_ones_were_reused(provider, name, layout):
    model, lines = connect(provider, name), SKILL.split("\n")
    for version in range(4):
        skill = "\n".join([lines[0], f"Rule {version}.", *lines[1:]])
        used = [model.chat(LAYOUTS[layout](skill, f"{version}/{n}")).usage for n in range(3)]
    assert [each.written_tokens > 2_900 for each in used] == [True, False, False]
    assert [each.cached_tokens > 2_900 for each in used] == [False, True, True]


@pytest.mark.parametrize("name", [CLAUDE, GPT])
def test_requests_sent_together_pay_for_one_write(provider, name):
    model, provider.latency = connect(provider, name), 0.02
    with ThreadPoolExecutor(8) as pool:
        [*pool.map(model, (f"{SKILL}\nQuestion {n}" for n in range(8)))]
    assert provider.counts["written"] // 2_900 == 1
    assert provider.counts["read"] // 2_900 >= 6  # the first may go out before a second is seen


@pytest.mark.parametrize("name", [CLAUDE, GPT])
def test_nothing_is_written_that_no_request_shares(provider, name):
    model = connect(provider, name)
    provider.answer = lambda prompt: "ok" if len(provider.requests) % 2 == 0 else rate_limit(0)
    for n in range(3):  # each is sent twice, but a retry is no repeat
        model(f"Question {n}\n{SKILL}")
    assert (len(provider.requests), provider.counts["written"]) == (6, 0)


@pytest.mark.parametrize("name", [CLAUDE, GPT])
def test_caching_can_be_switched_off(provider, name):
    model = connect(provider, name, cache=False)
    for n in range(3):
        model(f"{SKILL}\nQuestion {n}")
    assert provider.bill == provider.uncached


def test_a_prefix_that_has_expired_is_no_repeat(provider, monkeypatch):
    provider.clock = lambda: 400 * len(provider.requests)
    monkeypatch.setattr(caching, "time", SimpleNamespace(monotonic=provider.clock))
    model = connect(provider, CLAUDE)
    for n in range(4):
        model(f"{SKILL}\nQuestion {n}")
    assert provider.bill == provider.uncached


@pytest.mark.thorough
@pytest.mark.parametrize("forgets", [False, True])
def test_writes_that_are_never_read_soon_stop(provider, forgets):
    """Either each prefix comes just twice, or the provider charges for entries and drops them."""
    model = connect(provider, CLAUDE)
    for n in range(150):
        model(f"{SKILL if forgets else document(n // 2)}\nQuestion {n}")
        if forgets:
            provider.entries.clear()
    assert provider.bill < (1.025 if forgets else 1.005) * provider.uncached


@pytest.mark.parametrize("name", MODELS)
def test_a_tool_loop_reads_its_earlier_steps(provider, name):
    def look_up(key: str) -> str:
        """Return a page."""
        return f"PAGE\n{document(key, 20)}"

    def answer(prompt):
        step = prompt.count("PAGE")
        return "done" if step == 3 else ("look_up", {"key": f"{len(provider.requests)}"})

    provider.answer = answer
    with ToolAgent(connect(provider, name), tools=[look_up]) as agent:
        for n in range(4):
            before = provider.counts.copy()
            assert agent(f"Task {n}", SKILL) == "done"
    last = provider.counts - before
    assert last["input"] - last["read"] < 3 * 560 + 4 * 128  # each page is paid for once
    assert last["written"] < 2 * 560 + 100  # and the last is not written
    for request in provider.requests:  # signed thinking needs the same blocks in every step
        assert any(block.text == SKILL for block in blocks_of(request.body))


def test_a_request_waits_only_until_the_write_has_begun_to_answer():
    cache, began, ended = PromptCache(), threading.Event(), threading.Event()

    def ask(n, send):
        return cache.send(Request(tuple(user(f"{SKILL}\nQuestion {n}"))), send)

    def write(request):
        report_first_token()
        began.set()
        return Reply(str(ended.wait(20)))

    ask(0, lambda request: Reply(""))
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(ask, 1, write)
        began.wait()
        ask(2, lambda request: Reply(str(ended.set())))
    assert writer.result().text == "True"


def test_short_requests_and_a_callers_own_marks_are_left_alone():
    own = [{"type": "text", "text": SKILL, "cache_control": {"type": "ephemeral"}}]
    cache, sent = pickle.loads(pickle.dumps(PromptCache())), []
    for content in ["Be brief.\nHello."] * 3 + [[*own, {"type": "text", "text": SKILL}]] * 3:
        cache.send(request := Request(tuple(user(content))), lambda r: sent.append(r) or Reply(""))
        assert sent[-1] == request


PIECES = st.sampled_from([SKILL[:2_500], "é" * 900, "\n", " \n\n ", "\r\n", "end", "\ud800"])
TEXTS = st.lists(PIECES, max_size=5).map("".join)
PARTS = st.lists(TEXTS.filter(str.strip).map(lambda t: {"type": "text", "text": t}), max_size=2)
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "assistant", "tool"]), "content": TEXTS | PARTS}
)


@settings(max_examples=40)
@given(st.lists(MESSAGES, min_size=1, max_size=4))
def test_marks_change_no_text_and_leave_no_blank_part(chat):
    cache = PromptCache()

    def check(sent):
        assert [*map(message_text, sent.messages)] == [*map(message_text, messages)]
        changed = (new for new, old in zip(sent.messages, messages, strict=True) if new != old)
        parts = [part for each in changed for part in content_parts(each["content"])]
        assert all(part["text"].strip() for part in parts)
        assert sum("cache" in part for part in parts) <= 4
        return Reply("")

    for n in range(8):
        messages = (*user(f"{SKILL[:3_000]}\n" * (n // 3) + "go"), *chat[: n + 1], *user(str(n)))
        cache.send(Request(messages), check)
