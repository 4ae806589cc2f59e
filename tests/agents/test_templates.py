"""A prompt is filled in and sent as in production, and no edit breaks its template."""

import json
from pathlib import Path

import jinja2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evograft import (
    FileTree,
    InputError,
    LLMAgent,
    SelfRefine,
    SingleSlot,
    Task,
    evolve,
    load_agent,
    openai_compatible,
    scorer,
    scripted,
)
from evograft.core.errors import Rejected
from evograft.core.templates import Template

ROW = {
    "question": "Why?",
    "user": {"tier": "gold", "items": ["pen", "ink"]},
    "docs": '[{"title": "A"}, {"title": "B <&>"}]',
    "Customer Name": "Ada",
    "inputs.topic": "fees",
    "vip": "FALSE",
    "age": "42",
    "price": "3.14159",
    "note": None,
}
EXAMPLE = "<example>\nInput: 1 + 1\nOutput: 2\n</example>"
LOOP = "Use these:\n\n{% for d in docs %}\n- {{ d.title }}\n\n{% endfor %}\nQ: {{ question }}"


def sent(text, **more):
    chat = LLMAgent.messages(text, Task("Why?", fields=ROW), **more)
    return [(message["role"], message["content"]) for message in chat]


@pytest.mark.parametrize(
    ("template", "filled"),
    [
        ("{{ user.tier }} {{ user['items'][1] }} {{ user.items | join('+') }}", "gold ink pen+ink"),
        ("{{Question}} {{ QUESTION | upper }}", "Why? WHY?"),
        ("{{ inputs.question }} {{item.question}} {{ input.question }}", "Why? Why? Why?"),
        ("{{ inputs.topic }}: {{ Customer Name }}, {{ customer_name }}", "fees: Ada, Ada"),
        ("{% for d in docs -%}\n {{ loop.index }} {{ d.title }};{%- endfor %}", "1 A;2 B <&>;"),
        ("{% if vip %}yes{% elif age > 18 %}adult{% endif %}{{ note }}", "adult"),
        ("{% if age == '42' %}{{ absent | default('none') }}{% endif %}", "none"),
        ("{# why #}{% raw %}{{ age }} {age}{% endraw %} {{ age }}", "{{ age }} {age} 42"),
        ('{{ age }} {age} {{"a": 1}} {"b": {"c": 2}}', '42 42 {{"a": 1}} {"b": {"c": 2}}'),
        ("{{#docs}}\n- {{title}} ({{user.tier}})\n{{/docs}}\n.", "- A (gold)\n- B <&> (gold)\n."),
        ("{{^vip}}basic{{/vip}}{{! why }} {{{Question}}}", "basic Why?"),
        ("{{#user.items}}{{.}},{{/user.items}}", "pen,ink,"),
        ('Reply {{"age": {age}}} in \\boxed{{answer}}', 'Reply {"age": 42} in \\boxed{answer}'),
        ("{Question} {user.tier} {user[tier]} {Customer Name}", "Why? gold gold Ada"),
        ("{price:.2f} {age!r}", "3.14 '42'"),
        ('As {label}, {"a": 1} or \\text{Age}', 'As {label}, {"a": 1} or \\text{Age}'),
    ],
)
def test_a_template_is_filled_as_its_own_engine_would(template, filled):
    assert sent(template)[0][1] == filled


def test_a_prompt_is_the_system_message_and_examples_are_turns():
    assert sent(f"Be brief.\n{EXAMPLE}") == [
        ("system", "Be brief."),
        ("user", "1 + 1"),
        ("assistant", "2"),
        ("user", "Why?"),
    ]
    assert sent("") == [("user", "Why?")]
    assert sent("Be brief.", prompt_role="user") == [("user", "Be brief.\n\nInput: Why?\nOutput:")]
    assert sent("Q: {{ item.Question }}") == [("user", "Q: Why?")]


def test_a_value_is_never_read_as_a_template():
    text = "{{ 7 * 7 }} {% endfor %} {age} {{#x}}"
    for template in ("{{ q }}", "{q}", "{{#q}}{{q}}{{/q}}", "{{ q | trim }}"):
        assert LLMAgent.messages(template, Task(text, fields={"q": text, "age": 1})) == [
            {"role": "user", "content": text}
        ]


def rows(**more):
    return [Task(f"q{n}", "yes", fields=ROW | {"question": f"q{n}"} | more) for n in range(30)]


def run(start, tasks=None, answer="yes", propose=lambda *_: None, **more):
    agent = LLMAgent(scripted(answer), propose=propose)
    given = {"agent": agent, "strategy": SingleSlot(start), "max_calls": 60, "asynchronous": False}
    return evolve(tasks or rows(), scorer("exact"), **given | more)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ("{{ context }} {{ question }}", r"\{\{ context \}\} names no column.*question, user"),
        ("{context} {question}", r"\{context\} names no column"),
        ("Answer {questoin}", r"\{questoin\} names no column"),
        ("{% if history %}x{% endif %}", "history"),
        ("{{#history}}x{{/history}}", "history"),
        ("{{ user.level }}", "Task 1 .* no attribute 'level'"),
        ("{user.level}", r"Task 1 .* no value for \{user.level\}"),
        ("{% for c in question %}{{ c }}{% endfor %}", "a loop needs a list"),
        ("{% for d in docs %}{{ d }}", "not valid Jinja"),
        ("{{ question | shout }}", "not valid Jinja.*shout"),
        ("{{#docs}}{{title}}", "not valid mustache"),
        ("{{#if vip}}x{{/if}}", "Handlebars"),
        ("{% include 'other.j2' %}", "includes another"),
        ("{{ question.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_slot_that_cannot_be_filled_is_refused_before_any_call(start, cause):
    asked = []
    with pytest.raises(InputError, match=cause):
        run(start, answer=asked.append)
    assert not asked


def test_one_row_that_lacks_a_value_is_named():
    tasks = [*rows(), Task("last", "yes", fields={"question": "last"})]
    with pytest.raises(InputError, match=r"Task 31 \('last'\)"):
        run("{{ question }} {{ age }}", tasks)


@pytest.mark.thorough
def test_braces_that_are_text_are_sent_as_they_are():
    asked = []
    run("Write {{ name }}. {question}", answer=lambda p: asked.append(p) or "yes", template="plain")
    assert asked and all(prompt.startswith("Write {{ name }}. q") for prompt in asked)


@pytest.mark.parametrize(
    ("start", "edited"),
    [
        (LOOP, LOOP.replace("{% endfor %}", "")),
        (LOOP, LOOP.replace("- {{ d.title }}", "")),
        (LOOP, LOOP.replace("- {{ d.title }}", "") + "{{ d.title }}"),
        (LOOP, LOOP + "{% endfor %}"),
        (LOOP, LOOP + ' Reply {{"a": 1}}'),
        (LOOP, LOOP + " {# note"),
        (LOOP, LOOP + " {{ user.tier }}"),
        ("{{ user.tier }} x", "{{ user }} x"),
        ("{% if a %}{{ b }}{% else %}x{% endif %}", "{% if a %}x{% else %}{{ b }}{% endif %}"),
        ("{{#a}}x{{/a}} {{b}}", "{{#a}}x {{b}}"),
        ("{{#a}}x{{/a}} {{b}}", "{{#a}}x {{b}}{{/a}}"),
        ("{{#each a}}{{this}}{{/each}}", "{{this}}{{/each}}"),
        ('{q} as {{"a": 1}}', '{q} as {{"a": 1}} or {"b": 2}'),
        ('{q} as {{"a": 1}}', '{q} as {{"a": 1}} or {other}'),
        ("{user.tier} {price:.2f}", "{user.tier} {price}"),
    ],
)
def test_an_edit_that_breaks_or_loses_syntax_is_rejected(start, edited):
    with pytest.raises(Rejected):
        Template.read(start).check_edit(edited)


@pytest.mark.parametrize(
    ("start", "edited"),
    [
        (LOOP, "Q: {{question}}\n" + LOOP.replace("- ", "Title: ") + ' Reply {"a": {"b": 1}}.'),
        ("{% raw %}{{ a }}{% endraw %}{{ b }}", "{% raw %}{{ c }} {%{% endraw %}{{ b }}"),
        ("{{#a}}x{{/a}} {{b}}", "{{b}} first. {{#a}}y{{/a}}"),
        ("Sort {text}, \\boxed{x}", 'Sort {text} as {"label": ...} or {label}'),
        ("Be brief.", "Write {{name}} and {% tags %} as they are."),
    ],
)
def test_an_edit_of_the_text_around_tags_is_allowed(start, edited):
    assert Template.read(start).check_edit(edited) is None


@settings(max_examples=60)
@given(st.data())
def test_any_edit_that_is_allowed_renders_in_jinja_as_it_was_measured(data):
    words = [" rule ", "\n", "{", "}", "{{", "}}", "{%", "{#", "{% endfor %}", "{{ question }}", ""]
    text = LOOP
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(text)))
        end = start + data.draw(st.sampled_from([0, 0, 0, 2, 12]))
        text = text[:start] + data.draw(st.sampled_from(words)) + text[end:]
    template, values = Template.read(LOOP), {"docs": [{"title": "A"}], "question": "Why?"}
    try:
        template.check_edit(text)
    except Rejected:
        return
    theirs = jinja2.Template(text, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    assert template.fill(text, values) == theirs.render(values)


@pytest.mark.thorough
def test_a_run_commits_no_broken_template_whoever_fills_it():
    Path("app").mkdir()
    Path("app/prompt.j2").write_text(LOOP)
    broken = LOOP.replace("{% endfor %}", "Say yes.")
    for strategy, proposal in (
        (SingleSlot(LOOP), broken),
        (FileTree("app"), {"prompt.j2": broken}),
    ):
        result = evolve(
            rows(),
            lambda _, output: float("Say yes" in output),
            run=lambda text, _: text if isinstance(text, str) else (text / "prompt.j2").read_text(),
            propose=lambda *_, proposal=proposal: proposal,
            strategy=strategy,
            max_calls=60,
        )
        assert result.artifact == result.start
        assert result.outcomes()["placeholder_lost"]


@pytest.mark.thorough
def test_an_added_rule_goes_outside_the_loop():
    def answer(prompt):
        return "<add>Say yes.</add>" if "<case>" in prompt else ("no", "yes")["Say" in prompt]

    result = run(LOOP, agent=LLMAgent(scripted(answer)), max_calls=100)
    assert result.rendered.index("Say yes.") < result.rendered.index("{% for")


@pytest.mark.thorough
def test_what_a_model_writes_is_never_run_as_a_template():
    asked, draft = [], "{{ 6 * 7 }} {% if"
    solver = SelfRefine(scripted(lambda _: "Wrong. " + draft), rounds=1)
    run(LOOP, answer=lambda prompt: asked.append(prompt) or draft, solver=solver)
    assert any(draft in prompt and "- A" in prompt for prompt in asked)


@pytest.mark.thorough
def test_an_edit_cannot_read_another_part_of_a_nested_cell():
    asked = []
    tasks = rows(user={"tier": "gold", "verdict": "SECRET"})
    start = "{question} {user.tier}"
    for slot in ("{user.verdict}", "{user}", "{{ user.verdict }}"):
        edited = f"{start} {slot}"
        run(start, tasks, lambda p: asked.append(p) or "no", lambda *_, edited=edited: edited)
    assert asked and not any("SECRET" in prompt for prompt in asked)


def answer_by_rule(prompt):
    return "<add>Say yes.</add>" if "<case>" in prompt else "yes" if "Say yes" in prompt else "no"


def evolve_file(cli, server, start, *more):
    server.answer = answer_by_rule
    lines = (json.dumps({"question": f"q{n}", "answer": "yes", "tier": "gold"}) for n in range(30))
    Path("rows.jsonl").write_text("\n".join(lines))
    flags = "--model", "openai:toy", "--max-calls", 100, "--run-dir", "run", "--lockstep"
    cli("evolve", "rows.jsonl", "--start", start, *flags, *more)
    return [request.body["messages"] for request in server.requests]


@pytest.mark.thorough
@pytest.mark.parametrize("role", [None, "user"])
def test_a_hosted_model_gets_the_system_role_in_the_run_and_after_it(cli, server, role):
    Path("start.md").write_text("Be safe.\n")
    chats = evolve_file(cli, server, "start.md", *["--prompt-role", role] * bool(role))
    cli("apply", "run")
    model, given = openai_compatible("toy"), {"prompt_role": role}
    for agent in (load_agent("run", model), load_agent("start.md", model, **given)):
        shipped = []
        for n in range(30):
            assert agent(f"q{n}") == "yes"
            shipped.append(server.requests[-1].body["messages"])
        assert sum(chat in chats for chat in shipped) >= 9  # the sealed tasks
    assert [each["role"] for each in shipped[0]] == ["system", "user"][bool(role) :]
    assert role or shipped[0][1]["content"] == "q0"


@pytest.mark.thorough
@pytest.mark.parametrize("last", ["{input}", "Tier {{ tier }}.\n\n{{ Question }}"])
def test_a_start_that_is_a_chat_is_sent_and_written_back_as_one(cli, server, last):
    chat = [{"role": "system", "content": "Be safe."}, {"role": "user", "content": last}]
    Path("chat.json").write_text(json.dumps(chat))
    first = evolve_file(cli, server, "chat.json")[0]
    assert first[0] == chat[0]
    assert first[1]["content"].startswith("q" if last == "{input}" else "Tier gold.\n\nq")
    cli("apply", "run")
    system, user = json.loads(Path("chat.json").read_text())
    assert (system["content"].split("\n"), user) == (["Be safe.", "Say yes."], chat[1])
    assert load_agent("chat.json", openai_compatible("toy"))("q1", tier="a", question="q1") == "yes"


def test_a_chat_of_another_shape_is_refused(cli, server):
    Path("chat.json").write_text('{"messages": [{"role": "system", "content": "Be safe."}]}')
    Path("rows.csv").write_text("question,answer\n" + "".join(f"q{n},yes\n" for n in range(30)))
    flags = "--start", "chat.json", "--model", "openai:toy"
    assert "must be a JSON list" in cli("evolve", "rows.csv", *flags, status=2).err
